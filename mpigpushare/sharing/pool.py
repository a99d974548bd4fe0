"""The pool from which results are cut: a few large blocks, which peers keep mapped."""

import bisect
import collections
import threading
import weakref
from collections.abc import Callable, Hashable

from ..errors import CudaError
from ..node.segment import round_up
from .memory import Holder

MOST_BYTES = 128 << 20  # of all blocks together
BLOCK_BYTES = 2 << 20  # every block is a multiple, so that exporting one exposes nothing else
_GROWTH_BYTES = 32 << 20
_ALIGNMENT = 512


class Runs:
    """The free runs of a block of memory."""

    def __init__(self, size: int) -> None:
        self.size, self.free = size, [[0, size]]  # starts and ends, in order

    def is_idle(self) -> bool:
        return self.free == [[0, self.size]]

    def take(self, nbytes: int) -> int | None:
        for run in self.free:
            start, end = run
            if start + nbytes < end:
                run[0] += nbytes
                return start
            if start + nbytes == end:
                self.free.remove(run)
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        free = self.free
        first = last = bisect.bisect(free, [start, end])
        if first and free[first - 1][1] == start:
            first, start = first - 1, free[first - 1][0]
        if last < len(free) and free[last][0] == end:
            last, end = last + 1, free[last][1]
        free[first:last] = [[start, end]]


class _Block(Runs):
    def __init__(self, holder: Holder, arena: Hashable, size: int) -> None:
        super().__init__(size)
        self.holder, self.arena = holder, arena


class Lease:
    """A run of a block, which is the holder's until this is gone."""

    def __init__(self, holder: Holder, start: int) -> None:
        self.holder, self.ptr = holder, holder.memory.ptr + start


class _Run(weakref.ref[Lease]):
    __slots__ = ("block", "end", "start")
    block: _Block
    start: int
    end: int


class Pool:
    """Blocks belong to an arena, such as a stream. A run serves only that again, so no reader is overtaken."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self._lock = threading.RLock()  # a started call may make its result on a thread of ours
        self._leased: dict[int, _Run] = {}
        self._taken_back = 0
        self._returned: collections.deque[_Run] = collections.deque()

    def count_returns(self) -> int:
        """Return how many runs have come back so far."""
        with self._lock:
            return self._taken_back + len(self._returned)

    def lease(
        self, arena: Hashable, nbytes: int, allocate: Callable[[int], Holder], returns: int | None = None
    ) -> Lease | None:
        """Return a run, from a new block if need be; None if the pool has no room for it.

        Given an earlier count of `returns`, the run has been free since then.
        """
        nbytes = round_up(nbytes or 1, _ALIGNMENT)
        with self._lock:
            if returns is not None and returns < self._taken_back:
                return None
            self._take_back(returns)
            for block in self.blocks:
                if block.arena == arena and (start := block.take(nbytes)) is not None:
                    return self._lease(block, start, nbytes)
            size = self._make_room(arena, nbytes)
        if not size:
            return None
        try:
            block = _Block(allocate(size), arena, size)
        except CudaError:  # the array's library may have room in its own pool
            return None
        with self._lock:
            self.blocks.append(block)
            return self._lease(block, block.take(nbytes) or 0, nbytes)

    def trim(self) -> None:
        """Let go of the idle blocks."""
        with self._lock:
            self._take_back()
            self.blocks = [block for block in self.blocks if not block.is_idle()]

    def close(self) -> None:
        """Let go of every block. Each lasts until the results in it are gone."""
        for run in self._leased.values():
            del run.block
        self.blocks, self._leased, self._returned = [], {}, collections.deque()

    def _make_room(self, arena: Hashable, nbytes: int) -> int:
        """Return the size for a new block, or 0. Blocks grow with their arena, so that many results lie in few."""
        in_use = [block for block in self.blocks if not block.is_idle()]
        spare = min(sum(block.size for block in in_use if block.arena == arena), _GROWTH_BYTES)
        least, room = round_up(nbytes, BLOCK_BYTES), MOST_BYTES - sum(block.size for block in in_use)
        if least > min(room, MOST_BYTES // 2):  # a loop has two results alive at once
            return 0
        size = min(max(least, spare), room)
        if sum(block.size for block in self.blocks) + size > MOST_BYTES:
            self.blocks = in_use
        return size

    def _lease(self, block: _Block, start: int, nbytes: int) -> Lease:
        lease = Lease(block.holder, start)
        run = _Run(lease, self._returned.append)  # no Python code, which could swallow a Ctrl-C
        run.block, run.start, run.end = block, start, start + nbytes
        self._leased[id(run)] = run
        return lease

    def _take_back(self, returns: int | None = None) -> None:
        while self._returned and self._taken_back != returns:
            self._taken_back += 1
            run = self._leased.pop(id(self._returned.popleft()))
            run.block.give_back(run.start, run.end)
