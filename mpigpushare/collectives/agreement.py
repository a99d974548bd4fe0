"""How ranks agree on a call: each posts a record, and all compare the bytes.

A record has a digest of all that must be equal; the *way* in which its rank offers to carry the call out; the places of
x and of out, at two words each; and the mark from which those are ready. Counts, and the places of a list's arrays, are
attached to it. Only if the digests differ do the ranks exchange descriptions, from which each words the same error.
"""

import collections
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import MismatchError, PeerFailedError, agreed, name_ranks
from ..node.control import RECORD_BYTES

FIELDS, SIGNATURE, WAY, PLACES, MARK = RECORD_BYTES // 8, 0, 1, 2, 6
PLACES_BYTES = 32  # of one x and its out
HEAD = "16s48x"  # the digest and the way
RECORD = struct.Struct("7q8x")  # the last word is for an answer

#: The ways. Those after ROUNDS are in on_gpus.py, and a place is then a region and an offset in it.
ORDERING, INLINE, ROUNDS, SLICED, PULL, AHEAD, PACKETS = range(1, 8)
WAY_BITS = 7
#: With a way: some array is staged; is in VMM memory.
STAGED, VMM_ARRAY = 8, 16
#: With a way, what has to be seen to first: memory to map, and a ragged call's lengths.
NEWS, COUNTS = 32, 64
#: Why there is no way yet: it depends on those lengths; the GPUs' routes have not been tried; there is a bad argument.
UNSIZED, SET_UP, REFUSED = 128, 256, 512
IRREGULAR = NEWS | COUNTS | UNSIZED | SET_UP | REFUSED

#: Agrees with no record. A rank posts it to make all exchange descriptions.
NO_RECORD = bytes(RECORD_BYTES)
_MOST_DIFFERENCES = 4


class Link(Protocol):
    """Where a Group's ranks post: on one node, its control page. All methods but `attach` are collective."""

    def attach(self, data: bytes) -> None: ...
    def exchange(self, record: bytes) -> bytes: ...
    def attachments(self) -> bytes: ...
    def gather(self, value: object) -> list[Any]: ...


class Description(NamedTuple):
    """What a rank says of its call in words."""

    name: str = ""
    terms: tuple[tuple[str, object], ...] = ()  # what must be equal, by name
    extra: Any = None  # what may differ, in a call that is not a collective of arrays
    problem: str | None = None  # why this rank cannot make the call


def judge(descriptions: Sequence[Description], labels: Sequence[int]) -> None:
    """Raise, on every rank alike, unless all are making the same call with good arguments."""
    if problems := {labels[rank]: each.problem for rank, each in enumerate(descriptions) if each.problem}:
        first = next(iter(problems.values()))
        raise agreed(PeerFailedError(f"{name_ranks(problems)} could not make the call: {first}"))
    if len({each[:2] for each in descriptions}) == 1:
        return
    if len({each.name for each in descriptions}) > 1:
        what, terms = "calls", [{"the call": each.name} for each in descriptions]
    else:
        what, terms = f"calls of {descriptions[0].name}", [dict[str, Any](each.terms) for each in descriptions]
    differences = []
    for term in (term for term in terms[0] if all(term in each for each in terms)):
        ranks = collections.defaultdict(list)
        for rank, each in enumerate(terms):
            ranks[each[term]].append(labels[rank])
        if len(ranks) > 1:
            sides = ", ".join(f"{value} on {name_ranks(those)}" for value, those in ranks.items())
            differences.append(f"{term} is {sides}")
    listed = "; ".join(differences[:_MOST_DIFFERENCES])
    raise agreed(MismatchError(f"the ranks' {what} differ: {listed}. Nothing was written"))
