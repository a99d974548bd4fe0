"""New arrays for results: from a pool that peers keep mapped where that saves staging, else from x's library."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library, NumPy
from ..arrays.operand import Operand
from ..arrays.view import Shape, contiguous_view
from ..cuda import contexts, streams
from ..node.membership import Membership
from ..sharing import array as arrays
from ..sharing import deferred
from ..sharing.array import SharedArray, SharedArrays
from ..sharing.memory import DEVICE, HOST, Holder
from ..sharing.pool import Pool
from . import operands

_NUMPY = NumPy()


class _Thread(threading.local):
    """The handle of the per-thread default stream means another stream in each thread."""

    numbers = itertools.count(-1, -1)

    def __init__(self) -> None:
        self.stream = next(self.numbers)


_thread = _Thread()


class PoolState(NamedTuple):
    """The start of a call whose result is made later, when the program's stream may have gone on, or gone."""

    arena: int
    returns: int  # to the pool


class Results:
    def __init__(self, membership: Membership) -> None:
        self._membership, self.pool = membership, Pool()

    def new(self, like: Operand, shape: Shape, stream: int, is_current: bool, for_peers: bool = False) -> Operand:
        """Return an array of an x's library, dtype and place, which belongs to a stream. `adopt` it when it is written.

        A library's allocator orders reuse by its current stream, so it serves only if the stream `is_current`.
        """
        library, membership = LIBRARIES[type(like.array)], self._membership
        if not like.on_gpu and not isinstance(library, SharedArrays):
            return operands.read(
                membership, (library if library.allocates else _NUMPY).empty(shape, like.dtype, None), 0
            )
        if like.on_gpu and library.allocates:
            if library.tracks_streams and not is_current:
                with library.allocating_on(stream, membership.need_gpu()):
                    return self._own(library, like, shape)
            if library.tracks_streams or (is_current and not for_peers) or 0 in shape:
                return self._own(library, like, shape)
        kind, nbytes = _kind_for(like), math.prod(shape) * like.dtype.itemsize
        if lease := self._lease(library, kind, nbytes, stream):
            return self._wrapped(library, like, shape, lease.ptr, lease.holder, lease)
        return self._own(library, like, shape) if library.allocates and is_current else self._fresh(like, shape)

    def new_for_graph(self, like: Operand, shape: Shape, stream: int, is_current: bool) -> Operand:
        """Like `new`, but never from the pool, whose order of reuse knows nothing of replays."""
        library = LIBRARIES[type(like.array)]
        if library.tracks_streams or not like.on_gpu:
            return self.new(like, shape, stream, is_current)
        return self._own(library, like, shape) if library.allocates and is_current else self._fresh(like, shape)

    def pool_state(self, stream: int) -> PoolState:
        return PoolState(_arena_of(stream), self.pool.count_returns())

    def new_since(self, pool_state: PoolState, like: Operand, shape: Shape, own_stream: Callable[[], int]) -> Operand:
        """Like `new`, in memory that the program has not used since a moment. This leaves its stream alone.

        If the library `tracks_streams`, the array belongs to a stream of our own, and has to be told of the program's.
        """
        library = LIBRARIES[type(like.array)]
        if not like.on_gpu and not isinstance(library, SharedArrays):
            return self.new(like, shape, 0, False)
        if library.tracks_streams:
            return self.new(like, shape, own_stream(), False)
        kind, nbytes = _kind_for(like), math.prod(shape) * like.dtype.itemsize
        allocate = functools.partial(self._allocate, kind)
        if library.stays_on_stream and (
            lease := self.pool.lease((kind, pool_state.arena), nbytes, allocate, pool_state.returns)
        ):
            return self._wrapped(library, like, shape, lease.ptr, lease.holder, lease)
        return self._fresh(like, shape)

    def _fresh(self, like: Operand, shape: Shape) -> Operand:
        holder = self._allocate(_kind_for(like), math.prod(shape) * like.dtype.itemsize)
        return self._wrapped(LIBRARIES[type(like.array)], like, shape, holder.memory.ptr, holder, holder)

    def _own(self, library: Library, like: Operand, shape: Shape) -> Operand:
        with (gpu := self._membership.need_gpu()).current():
            return operands.read(self._membership, library.empty(shape, like.dtype, gpu), 0)

    def _lease(self, library: Library, kind: str, nbytes: int, stream: int) -> Any:
        """A run that may have been read on any stream is written only behind all the work in the context."""
        allocate = functools.partial(self._allocate, kind)
        if library.stays_on_stream:
            return self.pool.lease((kind, _arena_of(stream)), nbytes, allocate)
        if not streams.can_record_all() or not (lease := self.pool.lease((kind, None), nbytes, allocate)):
            return None
        contexts.follow(gpu := self._membership.need_gpu(), gpu.context, stream)
        return lease

    def _wrapped(
        self, library: Library, like: Operand, shape: Shape, ptr: int, holder: Holder, keep: object
    ) -> Operand:
        gpu, dtype = self._membership.gpu, like.dtype
        if gpu and like.on_gpu and (array := library.wrap(ptr, shape, dtype, gpu, keep)) is not None:
            return Operand(array, ptr, shape, dtype, math.prod(shape) * dtype.itemsize, True)
        shared = SharedArray(contiguous_view(ptr, shape, dtype, like.on_gpu), holder.memory, keep, gpu)
        return operands.read(self._membership, shared, 0)

    def _allocate(self, kind: str, nbytes: int) -> Holder:
        deferred.collect()
        return arrays.allocate(self._membership, kind, nbytes)


def _arena_of(stream: int) -> int:
    return _thread.stream if stream == streams.PER_THREAD_DEFAULT else stream


def _kind_for(like: Operand) -> str:
    """Return the kind of memory for a result. That of a SharedArray lies in the same."""
    if isinstance(like.array, SharedArray) and like.place and like.place.memory:
        return str(like.place.memory.kind)
    return DEVICE if like.on_gpu else HOST
