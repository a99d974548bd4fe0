"""How ranks agree on a call: each posts a record, and all compare the bytes.

A record begins with a *key*: a digest of all that must be equal, what its rank `needs` first, and the algorithm that
it proposes. Then come remarks, the mark from which its arrays are ready, and the places of x and of out at two words
each. Counts, and the places of a list's arrays, are attached to it. Only if the digests differ do the ranks exchange
descriptions, from which each words the same error.
"""

import collections
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import MismatchError, PeerFailedError, agreed, name_ranks
from ..node.control import RECORD_BYTES

FIELDS, KEY, REMARKS, MARK, PLACES = RECORD_BYTES // 8, 0, 1, 2, 3
RECORD = struct.Struct("7q8x")  # the last word is for an answer
#: Of one x and its out: for each a region, and an offset in it.
NO_PLACES = 0, 0, 0, 0
PLACES_BYTES = 8 * len(NO_PLACES)

#: The algorithms, from the least direct to the most.
ORDERING, ROUNDS, INLINE, EXECUTORS, AHEAD, ONE_SHOT, PACKETS = range(1, 8)
ALGORITHM_BITS = 7
#: What has to be seen to first: memory to map; a ragged call's lengths; the algorithm's own set-up.
NEWS, UNSIZED, SET_UP = 8, 16, 32
SIGNATURE_BITS = -64
#: The remarks: some array is staged; is in VMM memory.
STAGED, VMM_ARRAY = 1, 2
#: Agrees with no record. A rank posts it to make all exchange descriptions.
NO_RECORD = bytes(RECORD_BYTES)
_MOST_DIFFERENCES = 4


class Board(Protocol):
    """Where a Group's ranks post: on one node, its control page. All methods but `attach` are collective."""

    def attach(self, words: Sequence[int]) -> None: ...
    def post(self, record: bytes) -> None: ...
    def meet(self) -> None: ...
    def records(self) -> bytes | memoryview: ...
    def attachments(self) -> Sequence[int]: ...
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
