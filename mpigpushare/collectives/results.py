"""New arrays for results: from a pool that peers keep mapped where that saves staging, else from x's library."""

import collections
import itertools
import math
import threading
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import NumPy
from ..arrays.view import Key, Shape, contiguous_view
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


class _Thread(threading.local):
    """The handle of the per-thread default stream means another stream in each thread."""

    numbers = itertools.count(-1, -1)

    def __init__(self) -> None:
        self.stream = next(self.numbers)


_thread = _Thread()


class Results:
    def __init__(self, membership: Membership) -> None:
        self.membership, self.pool = membership, Pool()
        #: The runs of dropped results that the pool may not have yet, by stream; and where those of new ones will go.
        self.held_back: dict[int, collections.deque[Any]] = {}
        self.returns: collections.deque[Any] | None = None
        #: While a started collective runs on another stream, the one on which it was started.
        self.home: int | None = None
        #: The bytes of the latest ragged result, by those of a row and the rough size that was expected.
        self.last_ragged: dict[tuple[int, int], int] = {}

    def trim(self) -> None:
        """Free all idle blocks. Freeing waits for the GPU, so what was held back can go too."""
        for dropped in self.held_back.values():
            self.pool.give_back([dropped.popleft() for _ in range(len(dropped))])
        self.pool.shrink(everything=True)


class Maker:
    """Makes arrays of an x's library, dtype and place, in any shape. It does not hold that x."""

    def __init__(self, results: Results, like: Operand, for_peers: bool, foreign_stream: bool) -> None:
        """The library's own allocator orders reuse by its current stream, so it cannot serve a `foreign_stream`."""
        membership, library, is_shared = results.membership, like.library, isinstance(like.library, SharedArrays)
        self.results, self.library, self.dtype, self.on_gpu = results, library, like.view.dtype, like.view.on_gpu
        self.own = library.allocator(self.dtype, membership.gpu if self.on_gpu else None)
        if not self.on_gpu and not is_shared:
            self.own = self.own or NumPy().allocator(self.dtype, None)
        wraps = self.own and self.on_gpu and library.pools
        self._wrap = library.wrapper(self.dtype, membership.need_gpu()) if wraps else None
        self._prefers_own, self._foreign_stream = not (self.on_gpu and (for_peers or foreign_stream)), foreign_stream
        self.kind = like.place.memory.kind if is_shared and like.place.memory else DEVICE if self.on_gpu else HOST

    def __call__(self, shape: Shape, stream: int) -> Any:
        """Return an array that will be written on a stream."""
        own, nbytes = self.own, math.prod(shape) * self.dtype.itemsize
        if own and self.on_gpu and self._foreign_stream and self.library.tracks_streams:
            gpu, home = self.results.membership.need_gpu(), self.results.home
            with self.library.allocating_on(stream if home is None else home, gpu):
                result = own(shape)
            if home is not None:  # whose work so far may still use that memory
                streams.order(gpu, home, stream)
            return result
        if own and (self._prefers_own or not nbytes):
            return own(shape)
        if lease := self.lease(nbytes, stream):
            return self.wrap(lease.ptr, shape, nbytes, lease.holder, lease)
        if own and not self._foreign_stream:
            return own(shape)
        holder = arrays.allocate(self.results.membership, self.kind, nbytes)
        return self.wrap(holder.memory.ptr, shape, nbytes, holder, holder)

    def lease(self, nbytes: int, stream: int) -> Lease | None:
        arena = self.kind, _thread.stream if stream == streams.PER_THREAD_DEFAULT else stream
        results = self.results
        return results.pool.lease(arena, nbytes, self._allocate, results.returns) if self.library.pools else None

    def wrap(self, ptr: int, shape: Shape, nbytes: int, holder: Holder, keep: object) -> Any:
        if self._wrap:
            return self._wrap(ptr, shape, nbytes, keep)
        view = contiguous_view(ptr, tuple(shape), self.dtype, self.on_gpu)
        return SharedArray(view, holder.memory, keep, self.results.membership.gpu)

    def _allocate(self, nbytes: int) -> Holder:
        deferred.collect()
        return arrays.allocate(self.results.membership, self.kind, nbytes)


class Room:
    """Where a ragged result will lie, offered before its length is known. It stands for out until then."""

    def __init__(self, maker: Maker, row: Shape, expected: int, stream: int) -> None:
        """Make room for twice the `expected` bytes, or twice the last result of a call like this."""
        self._maker, self._row, self._row_bytes = maker, row, math.prod(row) * maker.dtype.itemsize
        self._lease, nbytes = None, _MOST_ROOM
        self._likeness = self._row_bytes.bit_length(), expected.bit_length() // 4
        if needs_address := maker.on_gpu or not maker.own:  # no peer needs that of ordinary host memory
            nbytes = min(max(2 * expected, 2 * maker.results.last_ragged.get(self._likeness, 0), _LEAST_ROOM), nbytes)
            self._lease = maker.lease(nbytes, stream) if expected <= nbytes else None
        #: That it holds; -1 if there is no room at all.
        self.rows = nbytes // (self._row_bytes or 1) if self._lease or not needs_address else -1
        self.key: Key = self._lease.ptr if self._lease else 0, (self.rows, *row), None, maker.dtype, Room

    def operand(self) -> Operand:
        maker, memory = self._maker, self._lease.holder.memory if self._lease else None
        view = contiguous_view(self.key[0], (0, *self._row), maker.dtype, maker.on_gpu)
        is_pinned = bool(memory and not maker.on_gpu and memory.device_ptr)
        place = Place(view, memory, maker.kind if memory else pointers.PAGEABLE, is_pinned)
        return Operand(None, maker.library, view, _LEAST_ROOM, False, place)

    def expect(self, rows: int) -> None:
        """Note a result that did not fit, so that the next room is large enough."""
        self._maker.results.last_ragged[self._likeness] = rows * self._row_bytes

    def take(self, rows: int) -> tuple[Any, tuple[int, Shape, int]]:
        """Return the result, and its address, shape and bytes."""
        maker, lease, shape = self._maker, self._lease, (rows, *self._row)
        maker.results.last_ragged[self._likeness] = nbytes = rows * self._row_bytes
        if lease and (nbytes or not maker.own):
            lease.shrink(nbytes)
            return maker.wrap(lease.ptr, shape, nbytes, lease.holder, lease), (lease.ptr, shape, nbytes)
        assert maker.own
        result = maker.own(shape)
        key = LIBRARIES[type(result)].key(result)
        return result, (key[0] if key else 0, shape, nbytes)
