"""How ranks agree on a call: each posts a record, and all compare the bytes.

A record has what must be equal, as two digests, and what may differ: the access and offset of x and of out. Counts,
and the places of a list's arrays, are attached to it, and it has their digest too. Only if the records disagree do
the ranks exchange descriptions, from which each words the same error.
"""

import collections
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import MismatchError, PeerFailedError, agreed, name_ranks
from ..node.control import RECORD_BYTES

KIND, SHAPE, X_ACCESS, X_OFFSET, OUT_ACCESS, OUT_OFFSET, ATTACHED, ZERO = range(FIELDS := RECORD_BYTES // 8)
RECORD = struct.Struct(f"{ZERO}q8x")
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


def judge(descriptions: Sequence[Description], labels: Sequence[int], own_error: Exception | None = None) -> None:
    """Raise, on every rank alike, unless all are making the same call with good arguments."""
    if own_error:
        raise agreed(own_error)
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
