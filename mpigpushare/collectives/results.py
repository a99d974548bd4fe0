"""New arrays for results: from a pool that peers keep mapped where that saves staging, else from x's library."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import NumPy
from ..arrays.view import Shape, View, contiguous_view
from ..cuda import pointers, streams
from ..node.membership import Membership
from ..sharing import array as arrays
from ..sharing import deferred
from ..sharing.array import SharedArray, SharedArrays
from ..sharing.exports import Place
from ..sharing.memory import DEVICE, HOST, Holder
from ..sharing.pool import Lease, Pool
from .operands import Operand

_LEAST_ROOM, _MOST_ROOM = 64 << 10, 64 << 20  # beside a larger result, a second agreement costs nothing

#: Takes the stream on which the array will be written.
Maker = Callable[[int], Any]


class Room(NamedTuple):
    """Where a ragged result will lie, offered before its length is known."""

    rows: int  # that it holds; -1 if there is none
    out: Operand
    take: Callable[[int], tuple[Any, View]]  # makes the result of so many rows


class _Thread(threading.local):
    """The handle of the per-thread default stream means another stream in each thread."""

    numbers = itertools.count(-1, -1)

    def __init__(self) -> None:
        self.stream = next(self.numbers)


_thread = _Thread()


class Results:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self.pool = Pool()
        self._last_ragged = 0  # bytes

    def maker(self, like: Operand, shape: Shape, for_peers: bool, foreign_stream: bool) -> Maker:
        """Return what makes arrays of x's library, dtype and place.

        The library's own allocator orders reuse by its current stream, so it cannot serve a `foreign_stream`.
        """
        own, nbytes = self._allocator(like, shape), math.prod(shape) * like.view.dtype.itemsize
        if own and not (like.view.on_gpu and nbytes and (for_peers or foreign_stream)):
            return lambda stream: own()
        kind, pools, wrap = _memory_kind(like), like.library.pools, self._wrapper(like, shape, bool(own))
        allocate = functools.partial(self._allocate, kind)

        def make(stream: int) -> Any:
            if pools and (lease := self.pool.lease(_arena(kind, stream), nbytes, allocate)):
                return wrap(lease.ptr, lease.holder, lease)
            if own and not foreign_stream:
                return own()
            holder = arrays.allocate(self._membership, kind, nbytes)
            return wrap(holder.memory.ptr, holder, holder)

        return make

    def room(self, like: Operand, expected: int, stream: int) -> Room:
        """Return room for a ragged result of about the `expected` bytes, or as long as the last one."""
        dtype, row, on_gpu = like.view.dtype, like.view.shape[1:], like.view.on_gpu
        row_bytes, kind, lease = math.prod(row) * dtype.itemsize, _memory_kind(like), None
        is_ordinary = not on_gpu and not isinstance(like.library, SharedArrays)  # no peer needs its address
        nbytes = _MOST_ROOM if is_ordinary else min(max(2 * expected, 2 * self._last_ragged, _LEAST_ROOM), _MOST_ROOM)
        if not is_ordinary and like.library.pools and expected <= nbytes:
            lease = self.pool.lease(_arena(kind, stream), nbytes, functools.partial(self._allocate, kind))
        view = contiguous_view(lease.ptr if lease else 0, (0, *row), dtype, on_gpu)
        memory = lease.holder.memory if lease else None
        place = Place(
            view, memory, kind if lease else pointers.PAGEABLE, bool(memory and not on_gpu and memory.device_ptr)
        )

        def take(rows: int) -> tuple[Any, View]:
            shape, self._last_ragged = (rows, *row), rows * row_bytes
            own = self._allocator(like, shape)
            if not lease or (own and not self._last_ragged):
                assert own
                return (result := own()), LIBRARIES[type(result)].read(result, stream)
            lease.shrink(self._last_ragged)
            return self._wrapper(like, shape, bool(own))(lease.ptr, lease.holder, lease), view._replace(shape=shape)

        rows = nbytes // (row_bytes or 1) if lease or is_ordinary else -1
        return Room(rows, Operand(None, like.library, view, nbytes, False, place), take)

    def note_ragged(self, nbytes: int) -> None:
        """Remember a result that did not fit, so that the next has room."""
        self._last_ragged = nbytes

    def _allocator(self, like: Operand, shape: Shape) -> Callable[[], Any] | None:
        dtype, on_gpu = like.view.dtype, like.view.on_gpu
        own = like.library.allocator(shape, dtype, self._membership.gpu if on_gpu else None)
        return own if own or on_gpu or isinstance(like.library, SharedArrays) else NumPy().allocator(shape, dtype, None)

    def _wrapper(self, like: Operand, shape: Shape, is_native: bool) -> Callable[[int, Holder, Lease | Holder], Any]:
        """Return what makes an array from its address, its block and what keeps it."""
        template, gpu = contiguous_view(0, shape, like.view.dtype, like.view.on_gpu), self._membership.gpu
        if is_native:
            wrap = like.library.wrapper(template, self._membership.need_gpu())
            return lambda ptr, holder, keep: wrap(ptr, keep)
        layout = template[1:]
        return lambda ptr, holder, keep: SharedArray(View(ptr, *layout), holder.memory, keep, gpu)

    def _allocate(self, kind: str, nbytes: int) -> Holder:
        deferred.collect()
        return arrays.allocate(self._membership, kind, nbytes)


def _memory_kind(like: Operand) -> str:
    if isinstance(like.library, SharedArrays) and like.place.memory:
        return like.place.memory.kind
    return DEVICE if like.view.on_gpu else HOST


def _arena(kind: str, stream: int) -> tuple[str, int]:
    return kind, _thread.stream if stream == streams.PER_THREAD_DEFAULT else stream
