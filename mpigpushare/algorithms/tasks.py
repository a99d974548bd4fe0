"""A rank's tasks in a call whose arrays it can all reach where they lie. `xs` and `outs` have each rank's address."""

import itertools
from collections.abc import Iterable, Sequence

from .moves import Counts, Kind, moves_of
from .schedule import Executors, Task, slice_bytes

#: Tasks as a kernel takes them: their words in a row, how many each has, and its numbers of sources and targets.
Rows = tuple[list[int], int, int, int]


def rows_of(tasks: Sequence[Task]) -> Rows:
    sources, targets = (len(tasks[0][1]), len(tasks[0][2])) if tasks else (0, 0)
    words: list[int] = []
    for length, reads, writes in tasks:
        words += (length, *reads, *writes)
    return words, 1 + sources + targets, sources, targets


class Executor:
    """A rank's part in the calls of a kind, as one of their executors."""

    def __init__(self, kind: Kind, rank: int, size: int, executors: Executors) -> None:
        self._kind, self._rank, self._executors, pattern = kind, rank, executors, kind.pattern
        #: Unless the array is divided: of which ranks it reads all of x, and writes all of out.
        self._whole: tuple[Sequence[int], Sequence[int]] | None = None
        if not (pattern.scatters or pattern.gathers) and list(executors.ranks) == [rank]:
            for move in moves_of(kind, size, 1, None, ()):  # at most one
                self._whole = move.sources, move.targets

    def rows(self, addresses: list[int], units: Sequence[int], counts: Counts | None) -> Rows:
        """`addresses` has for each rank in turn those of its xs, and of its outs. `units` are as `nbytes` below."""
        count, width = len(units), 2 * len(units)
        if self._whole:
            sources, targets = self._whole
            reads = [addresses[rank * width : rank * width + count] for rank in sources]
            writes = [addresses[rank * width + count : rank * width + width] for rank in targets]
            words = list(itertools.chain(*zip(units, *reads, *writes, strict=True)))
            return words, 1 + len(reads) + len(writes), len(reads), len(writes)
        found: list[Task] = []
        for at, nbytes in enumerate(units):
            xs, outs = addresses[at::width], addresses[at + count :: width]
            found += executor_tasks(self._kind, self._rank, xs, outs, nbytes, counts, self._executors)
        return rows_of(found)


class Puller:
    """How a rank works out its own result in the calls of a kind, and nobody else's."""

    def __init__(self, kind: Kind, rank: int, size: int) -> None:
        self._pattern, self._rank, self._size = kind.pattern, rank, size
        self._column = rank if kind.pattern.scatters else 0  # of a ragged call's counts
        #: The ranks whose xs it reads.
        self.sources = range(rank + 1 - kind.pattern.exclusive if kind.pattern.prefix else size)
        if kind.pattern.from_root and kind.root is not None:
            self.sources = range(kind.root, kind.root + 1)

    def rows(self, xs: Sequence[int], out: int, nbytes: int, counts: Counts | None) -> Rows:
        """`xs` are those of the `sources`. `nbytes` is of x, or with `counts` of one row."""
        pattern = self._pattern
        if counts:
            start, width = self.sources.start * counts.width + self._column, counts.width
            stop = self.sources.stop * width
            return _gathered(xs, counts.starts[start:stop:width], counts.starts[start + 1 : stop : width], nbytes, out)
        if pattern.scatters:
            nbytes //= self._size
            xs = [x + self._rank * nbytes for x in xs]
        if pattern.gathers:
            return _gathered(xs, [0] * self._size, [1] * self._size, nbytes, out)
        return [nbytes, *xs, out], 2 + len(xs), len(xs), 1

    def rows_of_list(
        self, xs: Sequence[int], offsets: Sequence[int], outs: Iterable[int], units: Sequence[int]
    ) -> Rows:
        """Each source has the arrays of its list at these offsets from its x."""
        reads = [map(x.__add__, offsets) for x in xs]
        return list(itertools.chain(*zip(units, *reads, outs, strict=True))), 2 + len(xs), len(xs), 1

    def rows_of_ragged_list(self, xs: Sequence[int], outs: Iterable[int], units: Sequence[int], counts: Counts) -> Rows:
        """Each source has the arrays of its list one after another from its x, each rounded up to 128 bytes."""
        end, words = self._size if self._pattern.scatters else 1, list[int]()
        lengths = [counts.starts[source * counts.width + end] for source in self.sources]
        for out, unit in zip(outs, units, strict=True):
            words += self.rows(xs, out, unit, counts)[0]
            xs = [x + (rows * unit + 127 & -128) for x, rows in zip(xs, lengths, strict=True)]
        return words, 3, 1, 1


def _gathered(xs: Sequence[int], firsts: Sequence[int], lasts: Sequence[int], unit: int, out: int) -> Rows:
    """Return the copies of a run of rows from each x, one after another."""
    words: list[int] = []
    for x, first, last in zip(xs, firsts, lasts, strict=True):
        length = (last - first) * unit
        words += length, x + first * unit, out
        out += length
    return words, 3, 1, 1


def executor_tasks(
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
