"""Host copies of a call's GPU buffers, which are all that MPI sees.

A copy has the layout of its buffer, so the call keeps its counts, datatypes and operation. Only the bytes
of the message are written back: other requests and kernels may be at work in the gaps.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.frameworks import LIBRARIES
from ..arrays.view import ndarray_at
from ..cuda import steps, streams
from ..cuda.device import Gpu
from . import buffers, pinned, specs, typemaps, waits
from .methods import Arguments, Fill, Method, Mode
from .specs import Use
from .typemaps import Rows

_MOST_DOWNLOADS = 64  # beyond that, it is quicker to read the gaps too
_MOST_PINNED_GAP_BYTES = 16 << 20


class Staging:
    """Making one replaces the GPU buffers in `arguments`."""

    def __init__(self, method: Method, owner: Any, arguments: Arguments) -> None:
        self.counted = method.fill is Fill.COUNTED
        self._is_persistent = method.mode is Mode.PERSISTENT
        self._mirrors: list[_Mirror] = []
        uses = method.uses(owner, arguments)
        try:
            for parameter in method.parameters:
                if not buffers.is_on_gpu(spec := arguments.get(parameter)):
                    continue
                arguments[parameter] = None
                if use := uses.get(parameter):
                    self._mirrors.append(mirror := _Mirror(spec, use, self.counted))
                    arguments[parameter] = mirror.spec
        except Exception:
            self.close()
            raise
        self.empty = not any(mirror.rows for mirror in self._mirrors)
        self.receives = any(mirror.use.writes for mirror in self._mirrors)

    def load(self) -> None:
        """Wait for the work queued on the buffers, and read what is to be sent."""
        for mirror in self._mirrors:
            mirror.load(ask_again=self._is_persistent)

    def deliver(self, status: MPI.Status | None) -> None:
        """Write what was received, and wait until every stream can see it."""
        nbytes = None
        if self.counted and status is not None:
            nbytes = 0 if status.Is_cancelled() else status.Get_elements(MPI.BYTE)
        for mirror in self._mirrors:
            if mirror.use.writes:
                mirror.deliver(nbytes)

    def close(self) -> None:
        """Once MPI has finished with the copies."""
        while self._mirrors:
            self._mirrors.pop().close()


class _Mirror:
    def __init__(self, spec: Any, use: Use, counted: bool) -> None:
        message = specs.parse(spec, use)
        self.use, self.rows, self._array = use, message.rows, message.array
        self._start = message.start
        self._low = min([message.start, *(each.offset for each in self.rows)])
        nbytes = max([message.start, *(each.end for each in self.rows)]) - self._low
        gaps = nbytes - sum(each.width * each.height for each in self.rows)
        self._datatype: MPI.Datatype | None = None
        if counted and use.writes:
            _, count, datatype = message.blocks[0]
            self._typemap = typemaps.of(datatype)
            self._capacity = count * self._typemap.size
            self._datatype = datatype if datatype.is_predefined else datatype.Dup()
        # Pageable memory costs nothing where it is not touched, as around the faces of a large grid.
        self._block = pinned.take(self._array.gpu, nbytes) if nbytes and gaps <= _MOST_PINNED_GAP_BYTES else None
        byte = np.dtype(np.uint8)
        self._host = ndarray_at(self._block.address, (nbytes,), byte) if self._block else np.empty(nbytes, byte)
        self._address = self._host.ctypes.data
        start = self._host[message.start - self._low :]
        self.spec = [start, *message.tail] if message.tail else start

    def load(self, ask_again: bool) -> None:
        if not self.rows:
            return
        # Other arrays name their stream, or order it before ours, only at the moment when they are read.
        if ask_again and not LIBRARIES[type(self._array.array)].has_current_stream:
            self._array = self._array._replace(source=buffers.read(self._array.array).source)
        waits.for_source(self._array.gpu, self._array.source)
        if self.use.reads:
            rows = self.rows
            if len(rows) > _MOST_DOWNLOADS:
                first = min(each.offset for each in rows)
                rows = [Rows(first, self._low + len(self._host) - first)]
            self._copy(rows, to_gpu=False)

    def deliver(self, nbytes: int | None) -> None:
        rows = self.rows
        if nbytes is not None and self._datatype is not None and nbytes < self._capacity:
            arrived = self._typemap.first_bytes(nbytes, self._datatype)
            rows = [Rows(self._start + each.offset, *each[1:]) for each in arrived]
        if rows:
            self._copy(rows, to_gpu=True)

    def close(self) -> None:
        if self._block:
            pinned.give_back(self._block)
        if self._datatype is not None:
            self._datatype.free()

    def _copy(self, rows: Sequence[Rows], to_gpu: bool) -> None:
        gpu, device, host = self._array.gpu, self._array.view.ptr, self._address - self._low
        target, source = (device, host) if to_gpu else (host, device)
        stream, block = _stream(gpu), self._block
        self._block = None  # it is never reused if the wait is interrupted
        with gpu.current():
            for offset, width, pitch, height in rows:
                steps.copy_rows(target + offset, source + offset, width, pitch, height)(stream)
            waits.for_stream(gpu, stream)
        self._block = block


@functools.cache
def _stream(gpu: Gpu) -> int:
    """Copies have their own, so that a wait for a request is not also one for the kernels queued since."""
    return streams.create_stream(gpu)
