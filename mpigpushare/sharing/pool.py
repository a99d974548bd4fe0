"""The pool from which results are cut: a few large blocks, which peers keep mapped."""

import bisect
import collections
import weakref
from collections.abc import Callable, Hashable, Iterable

from ..errors import CudaError
from ..node.segment import round_up
from .memory import Holder

MAX_BLOCKS = 256
IDLE_BYTES = 32 << 20  # of idle blocks, besides those of the last few results
BLOCK_BYTES = 2 << 20  # every block is a multiple, so that exporting one exposes nothing else
_GROWTH_BYTES = 32 << 20
_SMALL_BYTES = 1 << 20  # a smaller result, if it is kept, must not keep the block of larger ones
_RECENT = 4
_ALIGNMENT = 512


class Runs:
    """The free runs of a block of memory."""

    def __init__(self, size: int) -> None:
        self.size, self.free = size, [(0, size)]  # in order

    def is_idle(self) -> bool:
        return self.free == [(0, self.size)]

    def take(self, nbytes: int) -> int | None:
        for index, (start, end) in enumerate(self.free):
            if end - start >= nbytes:
                self.free[index : index + 1] = [(start + nbytes, end)] * (end - start > nbytes)
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        free = self.free
        first = last = bisect.bisect(free, (start, end))
        if first and free[first - 1][1] == start:
            first, start = first - 1, free[first - 1][0]
        if last < len(free) and free[last][0] == end:
            last, end = last + 1, free[last][1]
        free[first:last] = [(start, end)]


class _Block(Runs):
    def __init__(self, holder: Holder, arena: Hashable, size: int) -> None:
        super().__init__(size)
        self.holder, self.arena = holder, arena
        self.leased = 0  # the number of its latest lease


class Lease:
    """A run of a block, which is the holder's until this is gone."""

    __slots__ = ("__weakref__", "holder", "ptr", "run")
    holder: Holder
    ptr: int
    run: "_Run"

    def shrink(self, nbytes: int) -> None:
        """Give back all but the first bytes. Nothing may have been queued on the rest."""
        run, nbytes = self.run, round_up(nbytes or 1, _ALIGNMENT)
        if nbytes < run.nbytes:
            run.block.give_back(run.start + nbytes, run.start + run.nbytes)
            run.nbytes = nbytes


class _Run(weakref.ref[Lease]):
    __slots__ = ("block", "nbytes", "start")
    block: _Block
    start: int
    nbytes: int


Returns = collections.deque[_Run]


class Pool:
    """Blocks belong to an arena, such as a stream. A run serves only that again, so no reader is overtaken."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self._leased: dict[int, _Run] = {}
        self._returned: collections.deque[_Run] = collections.deque()
        self._leases = self._leases_at_last_look = 0

    def lease(
        self, arena: Hashable, nbytes: int, allocate: Callable[[int], Holder], returns: Returns | None = None
    ) -> Lease | None:
        """Return a run, from a new block if need be. Return None if there can be no more blocks.

        With `returns`, the run goes there when its lease is gone, and is not used again before `give_back`.
        """
        returns = self._returned if returns is None else returns
        nbytes = -(-(nbytes or 1) // _ALIGNMENT) * _ALIGNMENT
        self._leases, arena = self._leases + 1, (arena, nbytes < _SMALL_BYTES)
        last = self._returned[-1] if self._returned else None
        if last is not None and last.nbytes == nbytes and last.block.arena == arena:  # as in a loop
            del self._leased[id(last := self._returned.pop())]
            if last.nbytes == nbytes and last.block.arena == arena:  # unless another has just been returned
                return self._lease(last.block, last.start, nbytes, returns)
            last.block.give_back(last.start, last.start + last.nbytes)
        self._take_back()
        for block in self.blocks:
            # A small result would keep a large block from being freed.
            suits = (
                block.free
                and block.arena == arena
                and (block.size <= max(4 * nbytes, _GROWTH_BYTES) or not block.is_idle())
            )
            if suits and (start := block.take(nbytes)) is not None:
                return self._lease(block, start, nbytes, returns)
        self.shrink(everything=len(self.blocks) >= MAX_BLOCKS)
        if len(self.blocks) >= MAX_BLOCKS:
            return None
        # Blocks grow with what is in use, so that many results lie in few. Similar sizes fit each other's.
        in_use = sum(run.nbytes for run in self._leased.values() if run.block.arena == arena)
        factor = 16 if nbytes < _SMALL_BYTES else 1  # mapping a block takes as long as a hundred small calls
        spare = min(factor * in_use, max(_GROWTH_BYTES, min(factor * in_use // 4, 4 * _GROWTH_BYTES), in_use // 8))
        size = round_up(max(nbytes, spare // nbytes * nbytes), max(BLOCK_BYTES, 1 << max(nbytes.bit_length() - 4, 0)))
        try:
            block = _Block(allocate(size), arena, size)
        except CudaError:  # the array's library may have room in its own pool
            return None
        self.blocks.append(block)
        return self._lease(block, block.take(nbytes) or 0, nbytes, returns)

    def give_back(self, runs: Iterable[_Run]) -> None:
        self._returned.extend(runs)

    def age(self) -> None:
        """Free idle blocks, now and then. If the pool has not been used since, none counts as recent any more."""
        if self._leases == self._leases_at_last_look:
            self._leases += _RECENT
        self._leases_at_last_look = self._leases
        self.shrink()

    def shrink(self, everything: bool = False) -> None:
        """Free the idle blocks beyond those that the pool keeps."""
        self._take_back()
        kept = 0
        for block in sorted(filter(_Block.is_idle, self.blocks), key=lambda block: -block.leased):
            if everything or self._leases - block.leased >= _RECENT:
                kept += block.size
                if everything or kept > IDLE_BYTES:
                    self.blocks.remove(block)

    def close(self) -> None:
        """Let go of every block. Each lasts until the results in it are gone."""
        for run in self._leased.values():
            del run.block
        self.blocks, self._leased, self._returned = [], {}, collections.deque()

    def _lease(self, block: _Block, start: int, nbytes: int, returns: Returns) -> Lease:
        lease = Lease()
        run = lease.run = _Run(lease, returns.append)  # no Python code, which could swallow a Ctrl-C
        run.block, run.start, run.nbytes, block.leased = block, start, nbytes, self._leases
        lease.holder, lease.ptr, self._leased[id(run)] = block.holder, block.holder.memory.ptr + start, run
        return lease

    def _take_back(self) -> None:
        while self._returned:
            run = self._leased.pop(id(self._returned.popleft()))
            run.block.give_back(run.start, run.start + run.nbytes)
