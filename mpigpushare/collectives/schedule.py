"""One rank's share of a collective, round by round, for the CPU and the GPU alike.

A round takes the same window of every move. A rank copies into its staging the pieces that their executor
cannot reach, the executors run their tasks, and it copies out what they left for it. Consecutive rounds
use different halves of the staging. If nothing is staged there is one round.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..kernels import Task
from .calls import Access
from .moves import Move, Piece

X, OUT = 0, 1
_SLICE_UNIT = 512
_SLOT_UNIT = 128

Accesses = Sequence[tuple[Access | None, Access | None]]


class Copy(NamedTuple):
    offset: int  # in the array, counted in C order
    nbytes: int
    staging: int  # address


class Round(NamedTuple):
    copy_in: list[Copy]
    tasks: list[Task]
    copy_out: list[Copy]


class Schedule:
    def __init__(self, moves: Sequence[Move], rank: int, executor_of: Sequence[int], accesses: Accesses) -> None:
        self._rank, self._executor_of, self._accesses = rank, executor_of, accesses
        self.executors = sorted(set(executor_of))
        self.longest = max((move.nbytes for move in moves), default=0)
        #: The ranks that stage, and the slots that a half of their staging needs.
        self.stagers: set[int] = set()
        self.slots = 1
        #: The (rank, X or OUT) that this rank reaches where they lie, and the ranks whose staging it uses.
        self.direct: set[tuple[int, int]] = set()
        self.staged: set[int] = set()
        #: The moves in which this rank has a part, with its own staged pieces.
        self._moves: list[tuple[Move, list[tuple[int, Piece]]]] = []
        for move in moves:
            workers = self.executors if move.home is None else [executor_of[move.home]]
            own = []
            for side, pieces in enumerate((move.sources, move.targets)):
                for piece in pieces:
                    # Only two cases differ: the piece's own rank executes, or another does.
                    if any(self._is_staged(piece, side, worker) for worker in workers[:2]):
                        self.stagers.add(piece.rank)
                        self.slots = max(self.slots, piece.slot + 1)
                        own += [(side, piece)] * (piece.rank == rank)
                    if rank in workers and self._is_staged(piece, side, rank):
                        self.staged.add(piece.rank)
                    elif rank in workers:
                        self.direct.add((piece.rank, side))
            if own or rank in workers:
                self._moves.append((move, own))

    def staging_needed(self) -> int:
        """Return the size of a half with which one round is enough."""
        return self.slots * -(-self.longest // _SLOT_UNIT) * _SLOT_UNIT

    def window(self, half: int) -> int:
        return half // self.slots // _SLOT_UNIT * _SLOT_UNIT if self.stagers else max(self.longest, 1)

    def count(self, half: int) -> int:
        return -(-self.longest // self.window(half))

    def rounds(self, direct: dict[tuple[int, int], int], staging: dict[int, int], half: int) -> Iterator[Round]:
        """Give the rounds in addresses, from those of the arrays and of each rank's staging."""
        window, rank = self.window(half), self._rank
        for number in range(self.count(half)):
            start, base = number * window, (number & 1) * half
            copies: tuple[list[Copy], list[Copy]] = [], []
            tasks = []
            for move, own in self._moves:
                for worker, skip, nbytes in self._slices(move, min(window, move.nbytes - start)):
                    for side, piece in own:
                        if self._is_staged(piece, side, worker):
                            address = staging[rank] + base + piece.slot * window + skip
                            _append(copies[side], Copy(piece.offset + start + skip, nbytes, address))
                    if worker == rank:
                        sources, targets = (
                            [
                                staging[piece.rank] + base + piece.slot * window + skip
                                if self._is_staged(piece, side, rank)
                                else direct[piece.rank, side] + piece.offset + start + skip
                                for piece in pieces
                            ]
                            for side, pieces in enumerate((move.sources, move.targets))
                        )
                        tasks.append(Task(nbytes, sources, targets))
            yield Round(copies[X], tasks, copies[OUT])

    def _is_staged(self, piece: Piece, side: int, worker: int) -> bool:
        access = self._accesses[piece.rank][side]
        return access is Access.PACKED or (access is Access.PRIVATE and worker != piece.rank)

    def _slices(self, move: Move, nbytes: int) -> Iterator[tuple[int, int, int]]:
        """Give (executor, offset, length) for a window of a move."""
        workers = self.executors if move.home is None else [self._executor_of[move.home]]
        share = -(-nbytes // (len(workers) * _SLICE_UNIT)) * _SLICE_UNIT
        for index, worker in enumerate(workers):
            if nbytes > 0 and index * share < nbytes:
                yield worker, index * share, min(share, nbytes - index * share)


def _append(copies: list[Copy], copy: Copy) -> None:
    last = copies[-1] if copies else None
    if last and (last.offset + last.nbytes, last.staging + last.nbytes) == (copy.offset, copy.staging):
        copies[-1] = last._replace(nbytes=last.nbytes + copy.nbytes)
    else:
        copies.append(copy)
