"""An executor's tasks as a function of a call's lengths and offsets, so that a new shape costs no new schedule.

Each word of a task is a base, plus an array's offset, plus a multiple of the segments' length. The first and the
last are worked out once. The sums are made by `map`, since a loop in Python would cost more than the launch.
"""

import itertools
from collections.abc import Callable, Sequence
from operator import add, itemgetter, mul, sub

from .moves import Counts, Kind, Move, moves_of
from .schedule import Executors, slice_bytes

#: Every rank's offset of x, then of out, and then a zero.
Offsets = Sequence[int]


def unit_moves(kind: Kind, size: int, executors: Executors, rank: int) -> list[Move]:
    """Return the moves in which an executor has a part, for segments of one byte."""
    homes = [home for home, executor in enumerate(executors.of) if executor == rank]
    moves = moves_of(kind, size, size if kind.pattern.scatters else 1, None, homes)
    return [move for move in moves if move.home is None or move.home in homes]


class TaskWords:
    """The words of some moves' tasks: for each a length, its sources' addresses, and its targets'."""

    def __init__(
        self,
        kind: Kind,
        moves: Sequence[Move],
        ends: Sequence[tuple[int, bool]],
        counts: Counts | None,
        slice_of: tuple[int, int] = (0, 1),
    ) -> None:
        """`ends` has the base of each rank's x and then out, and whether its offset counts.

        A move that has no home is cut into slices, of which `slice_of` has this executor's index and their number.
        """
        size = len(ends) // 2
        self.count = len(moves)
        self.sources, self.targets = (len(moves[0].sources), len(moves[0].targets)) if moves else (0, 0)
        self._segments = size if kind.pattern.scatters and not counts else 1
        self._slice_of = slice_of if slice_of[1] > 1 and moves and moves[0].home is None else None
        words = [end for move in moves for end in (None, *move.sources, *(size + r for r in move.targets))]
        self._bases = [0 if end is None else ends[end][0] for end in words]
        self._offsets = _picker([end if end is not None and ends[end][1] else 2 * size for end in words])
        self._factors = self._by_word([(move.nbytes, move.source_offset, move.target_offset) for move in moves])
        if counts:
            # The segments that these moves need to know of, in the order in which each out has them.
            cells = [(move.sources[0], move.targets[0] * kind.pattern.scatters) for move in moves]
            columns = [(s, r) for r in sorted({r for _, r in cells}) for s in range(size)]
            self._firsts, self._lasts = (_picker([s * counts.width + r + last for s, r in columns]) for last in (0, 1))
            self._column_starts = _picker([place - s for place, (s, _) in enumerate(columns)])
            places, many = {cell: place for place, cell in enumerate(columns)}, len(columns)
            self._ragged = _picker(self._by_word([range(places[cell], 3 * many, many) for cell in cells]))

    def words(self, offsets: Offsets, nbytes: int, counts: Counts | None) -> tuple[list[int], int]:
        """Return the words, and the tasks' bytes or more. `nbytes` is of x, or with `counts` of one row."""
        factors: Sequence[int] = self._factors
        if counts:
            firsts = self._firsts(counts.starts)
            rows = list(map(sub, self._lasts(counts.starts), firsts))
            ends = list(itertools.accumulate(rows, initial=0))
            factors = self._ragged([*rows, *firsts, *map(sub, ends, self._column_starts(ends))])
            unit, total = nbytes, nbytes * ends[-1]
        elif self._slice_of:
            index, slices = self._slice_of
            each = slice_bytes(nbytes, slices)
            unit, total = 1, max(min(each, nbytes - index * each), 0)
            factors = [total, *[index * each] * (self.sources + self.targets)]
        else:
            unit = nbytes // self._segments
            total = unit * self.count
        addresses = map(add, self._bases, self._offsets(offsets))
        return list(map(add, addresses, map(mul, factors, itertools.repeat(unit)))), total

    def _by_word(self, by_move: Sequence[Sequence[int]]) -> list[int]:
        """Spread a value for each move's length, sources and targets over its task's words."""
        return [
            each for own, reads, writes in by_move for each in (own, *[reads] * self.sources, *[writes] * self.targets)
        ]


def _picker(places: Sequence[int]) -> Callable[[Sequence[int]], Sequence[int]]:
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]
