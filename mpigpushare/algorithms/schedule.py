"""One rank's share of a call's moves, in addresses, for the CPU and the GPU alike.

If every executor can reach the arrays where they lie, the share is a list of tasks (tasks.py). Otherwise it is rounds,
each of which takes a window of every move. A rank copies into its staging the runs that their executor cannot reach,
the executors run their tasks, and it copies out what they left for it. Consecutive rounds use different halves of
the staging. The arrays of a list follow each other through the windows. What an executor cannot reach on a rank's GPU
at all takes a detour, through a second staging in host memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .moves import OUT, Move, Pattern, X

# An array's access: these bits, and above them its region. Zero stands for no array.
ON_HOST, ON_GPU = 1, 2
PRIVATE = 4  # no peer has it mapped
PACKED = 8 | PRIVATE  # even its own rank cannot use it where it lies
IN_VMM = 16
REGION_SHIFT = 8

_STRIDED = PACKED & ~PRIVATE
_SLICE_UNIT = 512
_WINDOW_UNIT = 128

#: A length in bytes, the addresses to read, in rank order, and the addresses to write.
Task = tuple[int, Sequence[int], Sequence[int]]
#: Of ranks: one that would read and write, and the one whose GPU memory it is.
Pairs = frozenset[tuple[int, int]]


class Executors(NamedTuple):
    """Which ranks carry out the moves."""

    of: Sequence[int]  # each rank's
    ranks: Sequence[int]
    unusable: int = _STRIDED  # with any of these bits an array is staged, even for its own rank
    detours: Pairs = frozenset()

    def stages(self, access: int, owner: int, executor: int) -> bool:
        is_private = access & PRIVATE and owner != executor
        return bool(access & self.unusable or is_private or (executor, owner) in self.detours)

    def takes_detour(self, pattern: Pattern, side: int, rank: int, access: int) -> bool:
        is_cut_off = any((executor, rank) in self.detours for executor in self.ranks)
        return bool(access) and is_cut_off and not self.is_local(pattern, side, rank)

    def needs_staging(self, pattern: Pattern, side: int, rank: int, access: int) -> bool:
        return bool(access & self.unusable or (access & PRIVATE and not self.is_local(pattern, side, rank)))

    def is_local(self, pattern: Pattern, side: int, rank: int) -> bool:
        """Say whether no other rank touches this rank's X or OUT."""
        if self.of[rank] != rank or self.unusable & PRIVATE:
            return False
        return len(self.ranks) == 1 or side == (OUT if pattern.scatters else X if pattern.gathers else None)


def everyone(size: int, unusable: int = 0) -> Executors:
    return Executors(range(size), range(size), _STRIDED | unusable)


def anyone(rank: int, size: int) -> Executors:
    """Return the executors as a rank sees them if it may have to do all, or may do nothing."""
    return Executors((rank,) * size, (rank,), PACKED)


class Share(NamedTuple):
    """One array of a call, as the schedule needs it. Pairs are of X and OUT, each by rank."""

    moves: Sequence[Move]
    longest: int  # of all ranks' moves
    accesses: tuple[Sequence[int], Sequence[int]]
    addresses: tuple[Sequence[int], Sequence[int]]


class Copy(NamedTuple):
    offset: int  # in the array, counted in C order
    nbytes: int
    staging: int  # address
    array: int = 0  # its place in a list


class Round(NamedTuple):
    copy_in: list[Copy]
    tasks: list[Task]
    copy_out: list[Copy]


def chain_tasks(share: Share, rank: int, chunk: int) -> list[list[Task]]:
    """Return a rank's tasks in each round of a scan that passes from rank to rank, a chunk behind the one before."""
    (x, out), starts = share.addresses, range(0, share.longest, chunk)
    sources = (out[rank - 1], x[rank]) if rank else (x[rank],)
    own: list[list[Task]] = [
        [(min(chunk, share.longest - at), [each + at for each in sources], [out[rank] + at])] for at in starts
    ]
    return [*[[]] * rank, *own, *[[]] * (len(x) - 1 - rank)]


def stagers(
    pattern: Pattern, executors: Executors, x: Sequence[int], out: Sequence[int], detours: bool = False
) -> set[int]:
    """Return the ranks that need staging, or else that of `detours`, from each rank's accesses."""
    needs = executors.takes_detour if detours else executors.needs_staging
    return {
        rank
        for side, accesses in ((X, x), (OUT, out))
        for rank, access in enumerate(accesses)
        if needs(pattern, side, rank, access)
    }


def staging_needed(pattern: Pattern, size: int, shares: Sequence[Share]) -> int:
    """Return the size of a half with which one round is enough."""
    return _slots(pattern, size) * sum(_padded(share.longest) for share in shares)


def rounds(
    pattern: Pattern,
    shares: Sequence[Share],
    executors: Executors,
    rank: int,
    staging: Mapping[int, int],
    half: int,
    detour: Mapping[int, int] | None = None,
) -> list[Round]:
    """Return the rounds, which are equally many on every rank. `staging` and `detour` have the stagers' addresses."""

    def staging_of(owner: int, executor: int) -> int:
        return (detour if detour and (executor, owner) in executors.detours else staging)[owner]

    total = sum(_padded(share.longest) for share in shares)
    window = min(half // _slots(pattern, len(executors.of)) // _WINDOW_UNIT * _WINDOW_UNIT, total)
    found, lag, stages = [Round([], [], []) for _ in range(-(-total // window))], 0, executors.stages
    for array, (moves, longest, accesses, addresses) in enumerate(shares):
        for move in moves:
            sides = (
                (move.sources, move.source_offset, move.source_slot * window, accesses[X], addresses[X]),
                (move.targets, move.target_offset, move.target_slot * window, accesses[OUT], addresses[OUT]),
            )
            for number, executor, start, nbytes in _pieces(move, executors, lag, window):
                this, base, ends = found[number], (number & 1) * half + (lag + start) % window, []
                for copies, (ranks, offset, slot, access, address) in zip(
                    (this.copy_in, this.copy_out), sides, strict=True
                ):
                    if rank in ranks and stages(access[rank], rank, executor):
                        _append(copies, Copy(offset + start, nbytes, staging_of(rank, executor) + base + slot, array))
                    if executor == rank:
                        staged, direct = base + slot, offset + start
                        ends.append(
                            [
                                staging_of(r, rank) + staged if stages(access[r], r, rank) else address[r] + direct
                                for r in ranks
                            ]
                        )
                if ends:
                    this.tasks.append((nbytes, ends[X], ends[OUT]))
        lag += _padded(longest)
    return found


def _pieces(move: Move, executors: Executors, lag: int, window: int) -> Iterator[tuple[int, int, int, int]]:
    """Cut a move by round and executor. Give each piece's round, executor, start in the move and length."""
    ranks, start = executors.ranks if move.home is None else (executors.of[move.home],), 0
    while start < move.nbytes:
        number, skip = divmod(lag + start, window)
        end = min(start + window - skip, move.nbytes)
        each = slice_bytes(end - start, len(ranks))
        for executor, first in zip(ranks, range(start, end, each), strict=False):
            yield number, executor, first, min(each, end - first)
        start = end


def _slots(pattern: Pattern, size: int) -> int:
    return size * (pattern.scatters + pattern.gathers) or 1 + pattern.exclusive


def _padded(nbytes: int) -> int:
    return -(-nbytes // _WINDOW_UNIT) * _WINDOW_UNIT


def slice_bytes(nbytes: int, executors: int) -> int:
    return -(-nbytes // (executors * _SLICE_UNIT)) * _SLICE_UNIT


def _append(copies: list[Copy], copy: Copy) -> None:
    if copies:
        offset, nbytes, staging, array = copies[-1]
        if (offset + nbytes, staging + nbytes, array) == (copy.offset, copy.staging, copy.array):
            copies[-1] = Copy(offset, nbytes + copy.nbytes, staging, array)
            return
    copies.append(copy)
