"""New arrays for results, from a pool that peers keep mapped where that saves staging."""

import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..arrays.library import NumPy
from ..arrays.view import Shape, View, contiguous_view
from ..cuda import streams
from ..errors import CudaError
from ..node.membership import Membership
from ..sharing import array as arrays
from ..sharing import deferred
from ..sharing.array import SharedArray, SharedArrays
from ..sharing.memory import DEVICE, HOST, Holder
from .operands import Operand

MAX_BLOCKS = 256
IDLE_BYTES = 32 << 20  # of idle blocks, besides those of the last few results
_RECENT = 4
_SMALLEST = 1 << 16

#: Takes the stream on which the array will be written.
Maker = Callable[[int], Any]


@dataclass(eq=False)
class _Block:
    holder: Holder
    use: tuple[str, int, int]  # kind, size and stream
    leased: int = 0


class _Lease:
    """Lives as long as the array. The block then serves the same stream again, so no reader is overtaken."""

    __slots__ = ("block", "pool")

    def __init__(self, block: _Block, pool: "weakref.ref[_Idle]") -> None:
        self.block, self.pool = block, pool

    def __del__(self) -> None:
        if (idle := self.pool()) is not None:
            idle.append(self.block)


class _Idle(list[_Block]):
    """Unlike a plain list, it can be referred to weakly."""


class _Thread(threading.local):
    """The handle of the per-thread default stream means another stream in each thread."""

    numbers = itertools.count(-1, -1)

    def __init__(self) -> None:
        self.stream = next(self.numbers)


_thread = _Thread()


class Results:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._idle = _Idle()
        self._blocks = self._leases = self._leases_at_last_look = 0

    def maker(self, like: Operand, shape: Shape, for_peers: bool, foreign_stream: bool) -> Maker:
        """Return what makes arrays of x's library, dtype and place.

        The library's own allocator orders reuse by its current stream, so it cannot serve a `foreign_stream`.
        """
        membership, library, dtype, on_gpu = self._membership, like.library, like.view.dtype, like.view.on_gpu
        template = contiguous_view(0, shape, dtype, on_gpu)
        own = library.allocator(shape, dtype, membership.gpu if on_gpu else None)
        shared = isinstance(library, SharedArrays)
        if not on_gpu and not shared:
            own = own or NumPy().allocator(shape, dtype, None)
        if own and not (on_gpu and template.nbytes and (for_peers or foreign_stream)):
            allocate = own
            return lambda stream: allocate()
        kind = like.place.memory.kind if shared and like.place.memory else DEVICE if on_gpu else HOST
        size, layout = _size_class(template.nbytes), template[1:]
        wrap = library.wrapper(template, membership.need_gpu()) if own else None

        def make(stream: int) -> Any:
            keep: _Lease | Holder | None = self._lease(kind, size, stream) if library.pools else None
            if not keep and own and not foreign_stream:
                return own()
            keep = keep or arrays.allocate(membership, kind, template.nbytes)
            memory = (keep.block.holder if isinstance(keep, _Lease) else keep).memory
            return (
                wrap(memory.ptr, keep) if wrap else SharedArray(View(memory.ptr, *layout), memory, keep, membership.gpu)
            )

        return make

    def age(self) -> None:
        """Called now and then. If the pool has not been used since, its blocks no longer count as recent."""
        if self._leases == self._leases_at_last_look:
            self._leases += _RECENT
        self._leases_at_last_look = self._leases
        self.shrink()

    def shrink(self, everything: bool = False) -> None:
        kept = 0
        for block in sorted(self._idle, key=lambda block: -block.leased):
            if not everything and self._leases - block.leased < _RECENT:
                continue
            kept += block.holder.memory.size
            if everything or kept > IDLE_BYTES:
                self._idle.remove(block)
                self._blocks -= 1

    def close(self) -> None:
        """Results that are still alive will free their blocks."""
        self._idle = _Idle()

    def _lease(self, kind: str, size: int, stream: int) -> _Lease | None:
        use = kind, size, _thread.stream if stream == streams.PER_THREAD_DEFAULT else stream
        self._leases += 1
        for block in reversed(self._idle):
            if block.use == use:
                self._idle.remove(block)
                break
        else:
            self.shrink(everything=self._blocks >= MAX_BLOCKS)
            if self._blocks >= MAX_BLOCKS:
                return None
            deferred.collect()
            try:
                block = _Block(arrays.allocate(self._membership, kind, size), use)
            except CudaError:  # the library may have room in its own pool
                return None
            self._blocks += 1
        block.leased = self._leases
        return _Lease(block, weakref.ref(self._idle))


def _size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share blocks."""
    unit = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return -(-max(nbytes, 1) // unit) * unit
