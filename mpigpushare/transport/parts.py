"""What a transport that works in rounds is given."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..algorithms.moves import Counts, Kind, longest_move, moves_of
from ..algorithms.schedule import REGION_SHIFT, Executors, Share, Task
from ..algorithms.tasks import executor_tasks
from ..arrays.view import View
from ..sharing.mappings import Mappings


class Part(NamedTuple):
    """One x and its out. A call has one part, or one for each array of a list. Pairs are of X and OUT."""

    nbytes: int  # of x, or in a ragged call of one row
    views: tuple[View | None, View | None]  # this rank's; None where it reads or writes nothing
    accesses: tuple[Sequence[int], Sequence[int]]  # every rank's
    offsets: tuple[Sequence[int], Sequence[int]]  # every rank's: in its region, or else its address


def shares_of(
    kind: Kind,
    parts: Sequence[Part],
    counts: Counts | None,
    mappings: Mappings,
    homes: Collection[int],
    sender: int | None,
) -> list[Share]:
    """Return what a schedule needs of each part. `homes` and `sender` are as for `moves_of`."""
    size = len(parts[0].accesses[0])
    return [
        Share(
            moves_of(kind, size, part.nbytes, counts, homes, sender),
            longest_move(kind.pattern, size, part.nbytes, counts),
            part.accesses,
            mappings.addresses(part.accesses, part.offsets, REGION_SHIFT),
        )
        for part in parts
    ]


def unstaged_tasks(
    kind: Kind, rank: int, parts: Sequence[Part], shares: Sequence[Share], counts: Counts | None, executors: Executors
) -> list[Task]:
    """Return an executor's tasks, if it can reach every array where that lies."""
    own = zip(parts, shares, strict=True)
    return [
        task
        for part, share in own
        for task in executor_tasks(kind, rank, *share.addresses, part.nbytes, counts, executors)
    ]
