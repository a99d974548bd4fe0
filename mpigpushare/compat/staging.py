"""What MPI sees in place of a call's GPU buffers: copies in host memory, or device pointers if it takes those.

Only the bytes of a message are written back: other requests and kernels may be at work in the gaps.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.frameworks import LIBRARIES, keeper
from ..arrays.view import flat_at, ndarray_at
from ..cuda import steps
from ..cuda.device import Gpu
from ..errors import CudaError
from ..kernels import copies
from . import buffers, copy_stream, pinned, spans, specs, typemaps, waits
from .copy_stream import CopyStream
from .methods import Arguments, Fill, Method, Mode
from .spans import Span
from .specs import Use
from .typemaps import Rows

_MOST_DOWNLOADS = 64  # beyond that, it is quicker to read the gaps too
_MOST_PINNED_GAP_BYTES = 16 << 20
_MOST_REUSABLE = 256
_MOST_COUNT = 2**31 - 1  # before MPI 4
_BYTE = np.dtype(np.uint8)


class StandIn:
    """What stands in for one GPU buffer, or for all of a call's."""

    nbytes: int
    #: Whether it has to be unloaded.
    receives: bool
    # These belong to `requests`, while one is open on it.
    request: MPI.Request
    thread: int
    is_active: bool
    is_freed = False  # by the user; the request is then ours to complete
    #: A persistent request's name, route and reason, for the statistics.
    starts_as: tuple[str, str, str] | None = None

    def load(self) -> None:
        """Wait for the work queued on the GPU memory, and read what is to be sent."""

    def unload(self, status: MPI.Status | None) -> CopyStream | None:
        """Write what was received. Return a stream on which that is still under way."""
        return None

    def close(self) -> None:
        """Give memory back, once MPI and the GPU have finished with it."""


class Staging(StandIn):
    """All GPU buffers of a call. Making one replaces them in `arguments`."""

    def __init__(self, method: Method, owner: Any, arguments: Arguments, as_pointers: bool) -> None:
        self._parts: list[Packed | _Mirror | _Pointer] = []
        uses = method.uses(owner, arguments)
        try:
            for parameter in method.parameters:
                if not buffers.is_on_gpu(spec := arguments.get(parameter)):
                    continue
                arguments[parameter] = None
                if use := uses.get(parameter):
                    self._parts.append(part := _Pointer(spec, use) if as_pointers else host_copy(spec, use, method))
                    arguments[parameter] = part.spec
        except Exception:
            self.close()
            raise
        self.nbytes = sum(part.nbytes for part in self._parts)
        self.receives = any(part.receives for part in self._parts)

    def load(self) -> None:
        for part in self._parts:
            part.load()

    def unload(self, status: MPI.Status | None) -> None:
        for part in self._parts:
            if part.receives and (stream := part.unload(status)):
                stream.finish()

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()


def host_copy(spec: Any, use: Use, method: Method) -> "Packed | _Mirror":
    """Return the host copy of one buffer."""
    counted = method.fill is Fill.COUNTED
    array = buffers.buffer_of(spec)
    # Some arrays name their stream, or order it before ours, only at the moment when they are read.
    asks_again = method.mode is Mode.PERSISTENT and not LIBRARIES[type(array)].has_current_stream
    if method.is_message and not asks_again and (found := packed(spec, spans.of(spec, use.writes), use.reads, counted)):
        return found
    least_pinned = pinned.SMALLEST if method.mode is Mode.EPOCH else 1  # an epoch may have thousands of small accesses
    return _Mirror(spec, use, counted, asks_again, least_pinned)


def can_pack(span: Span) -> bool:
    return span.nbytes > 0 and span.tail[0] <= _MOST_COUNT and (span.is_contiguous or _has_kernel(span.stream.gpu))


def packed(spec: Any, span: Span, reads: bool, counted: bool = True) -> "Packed | None":
    """Return a message's packed copy, unless it is empty or cannot have one."""
    if can_pack(span):
        block = pinned.take(span.stream.gpu, span.nbytes)
        return block and Packed(spec, span, block, reads, counted)
    return None


def reusable(spec: Any, span: Span) -> "Packed | None":
    """Return the packed copy of one send or receive. If it is small, closing it leaves it in `span.idle`."""
    if (copy := packed(spec, span, not span.writes)) and span.nbytes <= pinned.SMALLEST and span.keep is None:
        if len(_reusable) >= _MOST_REUSABLE:
            with contextlib.suppress(IndexError):
                while True:
                    _reusable.pop().retire()
        copy.home = span.idle
        _reusable.append(copy)
    return copy


class Packed(StandIn):
    """A message's bytes in pinned memory, one after another as on the wire. The GPU packs and unpacks them."""

    #: Where it waits for the next message, if it does.
    home: "list[Packed] | None" = None

    def __init__(self, spec: Any, span: Span, block: pinned.Block, reads: bool, counted: bool) -> None:
        #: Keeps the memory that is still to be written.
        self.array = buffers.buffer_of(spec)
        self._span, self._block, self._counted, self._stream = span, block, counted, span.stream
        self.nbytes, self.receives, self.spec = span.nbytes, span.writes, [block.buffer, *span.tail]
        self._download = span.copy(block.address, span.nbytes, False) if reads else None
        self._upload: steps.Step | None = None

    def load(self) -> None:
        if self._download:
            self._stream.run_after(self._span.source, self._download)
        else:
            self._stream.wait_for(self._span.source)

    def unload(self, status: Any) -> CopyStream | None:
        if self._counted and (nbytes := arrived(status)) != self.nbytes:
            if not 0 < nbytes < self.nbytes:
                return None
            step = self._span.copy(self._block.address, nbytes, True)
        else:
            step = self._upload = self._upload or self._span.copy(self._block.address, self.nbytes, True)
        self._stream.queue(step)
        return self._stream

    def close(self) -> None:
        self.array = None
        if (home := self.home) is None:
            pinned.give_back(self._block)
        else:
            home.append(self)

    def retire(self) -> None:
        """Give its memory back, now or when it is closed."""
        home, self.home = self.home, None
        with contextlib.suppress(ValueError):
            (home or []).remove(self)
            self.close()


_reusable: list[Packed] = []


def arrived(status: MPI.Status) -> int:
    """Return the bytes of a message that was received. If it was truncated, Open MPI gives those that were sent."""
    return 0 if status.Is_cancelled() else status.Get_elements(MPI.BYTE)


class _Mirror(StandIn):
    """A host copy with the layout of its buffer, so that the call keeps its counts, datatypes and operation."""

    def __init__(self, spec: Any, use: Use, counted: bool, asks_again: bool, least_pinned: int) -> None:
        message = specs.parse(spec, use)
        self._rows, self._array, self._start = message.rows, message.array, message.start
        self.nbytes, self.receives, self._reads, self._asks_again = message.nbytes, use.writes, use.reads, asks_again
        self._typemap = typemaps.of(message.blocks[0].datatype) if counted and use.writes else None
        self._low = min([message.start, *(each.offset for each in self._rows)])
        # MPI's address must lie inside the copy, since NumPy would move an empty slice at its end.
        length = max([message.start + 1, *(each.end for each in self._rows)]) - self._low
        # Pageable memory costs nothing where it is not touched, as around the faces of a large grid.
        pins = self.nbytes and least_pinned <= length <= self.nbytes + _MOST_PINNED_GAP_BYTES
        self._block = pinned.take(self._array.gpu, length) if pins else None
        self._host = flat_at(self._block.address, length, _BYTE) if self._block else np.empty(length, _BYTE)
        self._address = self._block.address if self._block else self._host.ctypes.data
        start = self._host[message.start - self._low :]
        self.spec = [start, *message.tail] if message.tail else start

    def load(self) -> None:
        if not (rows := self._rows):
            return
        if self._asks_again:
            self._array = self._array._replace(source=buffers.read(self._array.array).source)
        stream = copy_stream.of(self._array.gpu)
        stream.wait_for(self._array.source)  # a copy to pageable memory would block in the driver
        if self._reads:
            if len(rows) > _MOST_DOWNLOADS:
                first = min(each.offset for each in rows)
                rows = [Rows(first, max(each.end for each in rows) - first)]
            stream.queue(self._copy(rows, to_gpu=False))
            stream.finish()

    def unload(self, status: MPI.Status | None) -> CopyStream | None:
        rows = self._rows
        if self._typemap and status is not None and (nbytes := arrived(status)) != self.nbytes:
            nbytes *= nbytes < self.nbytes
            rows = [Rows(self._start + each.offset, *each[1:]) for each in self._typemap.first_bytes(nbytes)]
        if not rows:
            return None
        (stream := copy_stream.of(self._array.gpu)).queue(self._copy(rows, to_gpu=True))
        return stream

    def close(self) -> None:
        if self._block:
            pinned.give_back(self._block)

    def _copy(self, rows: Sequence[Rows], to_gpu: bool) -> steps.Step:
        device, host = self._array.view.ptr, self._address - self._low
        target, source = (device, host) if to_gpu else (host, device)
        return steps.chain([steps.copy_rows(target + at, source + at, *shape) for at, *shape in rows])


class _Pointer(StandIn):
    """The GPU memory itself, for an MPI that takes it but knows nothing of streams."""

    receives = False

    def __init__(self, spec: Any, use: Use) -> None:
        message = specs.parse(spec, use)
        self._array, self.nbytes, view = message.array, message.nbytes, message.array.view
        keep = keeper(self._array.array), view.keep
        start = ndarray_at(view.ptr + message.start, (view.nbytes - message.start,), _BYTE, keep=keep)
        self.spec = [start, *message.tail] if message.tail else start

    def load(self) -> None:
        array = self._array
        if not LIBRARIES[type(array.array)].has_current_stream:
            array = buffers.read(array.array)
        waits.for_source(array.gpu, array.source)


def complete(stand_in: StandIn, status: MPI.Status | None) -> None:
    """Write what was received, wait until every stream can see it, and give the memory back."""
    if stand_in.receives and (stream := stand_in.unload(status)):
        stream.finish()
    stand_in.close()


@functools.cache
def _has_kernel(gpu: Gpu) -> bool:
    try:
        copies.copier(gpu).prepare(1)
    except CudaError:  # there is no compiler; the driver can copy rows
        return False
    return True
