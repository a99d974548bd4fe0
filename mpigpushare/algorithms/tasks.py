"""A rank's tasks in a call whose arrays it can all reach where they lie. `xs` and `outs` have each rank's address."""

from collections.abc import Sequence

from .moves import OUT, Counts, Kind, X, moves_of
from .schedule import Executors, Task, slice_bytes


class Role:
    """What one rank does in the calls of a kind: its part as one of the executors, or without them its own result."""

    def __init__(self, kind: Kind, rank: int, size: int, executors: Executors | None) -> None:
        self._kind, self._rank, self._executors, pattern = kind, rank, executors, kind.pattern
        #: Where an array is one move that is not divided: from which rank up to which it reads, and writes.
        self._ends: tuple[int, int, int, int] | None = None
        if not (pattern.scatters or pattern.gathers) and (not executors or list(executors.ranks) == [rank]):
            for _, sources, targets in self.tasks([r for r in range(size) for _ in (X, OUT)], (1,), None):
                self._ends = sources[0], sources[-1] + 1, targets[0], targets[-1] + 1

    def tasks(self, addresses: Sequence[int], units: Sequence[int], counts: Counts | None) -> list[Task]:
        """`addresses` has for each rank in turn those of its xs, and of its outs. `units` are as `nbytes` below."""
        count, width = len(units), 2 * len(units)
        if self._ends:
            x, x_end, out, out_end = self._ends
            reads, writes = addresses[x * width : x_end * width], addresses[out * width + count : out_end * width]
            return [(nbytes, reads[at::width], writes[at::width]) for at, nbytes in enumerate(units) if nbytes]
        found: list[Task] = []
        for at, nbytes in enumerate(units):
            xs, outs = addresses[at::width], addresses[at + count :: width]
            if self._executors:
                found += sliced(self._kind, self._rank, xs, outs, nbytes, counts, self._executors)
            else:
                found += pulled(self._kind, self._rank, xs, outs[self._rank], nbytes, counts)
        return found


def pulled(kind: Kind, rank: int, xs: Sequence[int], out: int, nbytes: int, counts: Counts | None) -> list[Task]:
    """Return the tasks by which a rank works out its own result, and nobody else's."""
    tasks: list[Task] = []
    for length, sources, x_at, targets, out_at, _, _, _ in moves_of(kind, len(xs), nbytes, counts, (rank,)):
        if rank in targets:
            terms = sources[: rank + 1] if kind.pattern.prefix else sources
            tasks.append((length, [xs[each] + x_at for each in terms], (out + out_at,)))
    return tasks


def sliced(
    kind: Kind,
    rank: int,
    xs: Sequence[int],
    outs: Sequence[int],
    nbytes: int,
    counts: Counts | None,
    executors: Executors,
) -> list[Task]:
    """Return an executor's share of all ranks' results: the moves of the ranks that it serves, or a slice of each."""
    tasks: list[Task] = []
    homes = [home for home, executor in enumerate(executors.of) if executor == rank]
    for length, sources, x_at, targets, out_at, home, _, _ in moves_of(kind, len(xs), nbytes, counts, homes):
        start, size = 0, length
        if home is None:
            start = (each := slice_bytes(length, len(executors.ranks))) * executors.ranks.index(rank)
            size = min(each, length - start)
        if size > 0 and (home is None or home in homes):
            reads, writes = [xs[r] + x_at + start for r in sources], [outs[r] + out_at + start for r in targets]
            tasks.append((size, reads, writes))
    return tasks
