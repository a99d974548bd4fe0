"""What MPI sees in place of a call's GPU buffers: copies in host memory, or device pointers if it takes those.

Only the bytes of a message are written back: other requests and kernels may be at work in the gaps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.frameworks import keeper
from ..arrays.view import flat_at, ndarray_at
from ..cuda import steps
from ..node import cuda_aware
from . import buffers, copying, pinned, specs, statistics
from .copying import Copies, QueuedWork
from .methods import Arguments, Fill, Method
from .original import Original
from .specs import WRITTEN, Message, Use
from .typemaps import PitchedRows

_MOST_DOWNLOADS = 64  # beyond that, it is quicker to read the gaps too
_MOST_PINNED_GAP_BYTES = 16 << 20
_MOST_COUNT = 2**31 - 1  # before MPI 4
_BYTE = np.dtype(np.uint8)
_start = Original(MPI.Prequest, "Start").function


class StandIn:
    """What stands in for one GPU buffer, or for all of a call's."""

    nbytes = 0
    #: Whether it writes to a GPU array.
    receives = False
    has_parcels = False  # that it may have to take
    amends_status = False  # so it is unloaded whenever it is reported as complete, and must write only once
    #: What MPI takes in the buffer's place.
    spec: Any
    #: The work that has to finish before the buffer is written.
    earlier_work: QueuedWork | None = None

    # These belong to `requests`, while one is open on it.
    request: MPI.Request
    thread: int
    is_active: bool
    status: MPI.Status | None = None  # from its completion until it is unloaded
    is_freed = False  # by the user; the request is then ours to complete
    is_disguised = False  # its request is a persistent one, which the program takes for a nonblocking one
    is_posted = False  # it is a direct receive that has not yet been told its parcel, or that there is none
    #: A persistent request's name, route and reason, for the statistics.
    starts_as: tuple[str, str, str] | None = None

    def load(self, copies: Copies) -> None:
        """Read what is to be sent, after the work queued on the GPU memory; now, or as `copies` is left."""

    def start(self, request: MPI.Request) -> None:
        """Start its persistent request, once it is loaded."""
        _start(request)

    def count(self, began: float) -> None:
        """Add a start to the statistics."""
        if self.starts_as and self.nbytes:
            name, route, reason = self.starts_as
            statistics.record(name, route, self.nbytes, began, reason)

    def match(self) -> None:
        """If it `is_posted` and has its status, find its parcel. This needs `requests.lock`."""

    def awaited(self) -> str:
        """If it `is_posted`, say whom it is waiting for."""
        return ""

    def has_left(self) -> bool:
        """Say whether what it sends has been read."""
        return True

    def unload(self, status: MPI.Status | None, copies: Copies) -> Exception | None:
        """Write what was received; now, or as `copies` is left. Return an error that MPI knows nothing of."""
        return None

    def release(self) -> None:
        """Note that those copies are complete."""

    def close(self) -> None:
        """Give memory back, once MPI and the GPU have finished with it. It may be called again."""


class StagedCall(StandIn):
    """All GPU buffers of a call. Making one replaces them in `arguments`."""

    def __init__(self, method: Method, owner: Any, arguments: Arguments, as_pointers: bool) -> None:
        self._parts: list[StandIn] = []
        uses = method.uses(owner, arguments)
        try:
            for parameter in method.parameters:
                if not buffers.is_on_gpu(spec := arguments.get(parameter)):
                    continue
                arguments[parameter] = None
                if use := uses.get(parameter):
                    message, counted = specs.parse(spec, use), method.fill is Fill.COUNTED
                    part = _Pointer(message) if as_pointers else host_copy(message, use, counted, method.is_message)
                    self._parts.append(part)
                    arguments[parameter] = part.spec
                    self.nbytes += part.nbytes
                    self.receives |= part.receives
        except Exception:
            self.close()
            raise

    def load(self, copies: Copies) -> None:
        for part in self._parts:
            part.starts_as = self.starts_as
            part.load(copies)

    def unload(self, status: MPI.Status | None, copies: Copies) -> None:
        for part in self._parts:
            part.unload(status, copies)

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()


def for_message(spec: Any, use: Use) -> tuple[StandIn, str]:
    """Return the stand-in for the buffer of one send or receive, and its route."""
    message = specs.parse(spec, use)
    if cuda_aware.is_on():
        return _Pointer(message), statistics.CUDA_AWARE
    return host_copy(message, use, use.writes), statistics.STAGED


def host_copy(message: Message, use: Use, counted: bool, may_pack: bool = True) -> StandIn:
    """Return the host copy of one buffer. If it is `counted`, a status will say how much of it was written."""
    gpu, nbytes = message.array.gpu, message.nbytes
    if may_pack and nbytes and (message.run or copying.has_kernel(gpu)):
        tail = message.tail if message.run and message.tail[1].is_predefined else (nbytes, MPI.BYTE)
        if tail[0] <= _MOST_COUNT and (block := pinned.take(gpu, nbytes)):
            return _Packed(message, block, tail, use, counted)
    return _Mirror(message, use, counted)


def fill(stand_in: StandIn) -> None:
    """Load one stand-in."""
    with Copies() as copies:
        stand_in.load(copies)


def deliver(stand_in: StandIn, status: MPI.Status | None) -> None:
    """Write what was received, and wait until every stream can see it."""
    with Copies() as copies:
        error = stand_in.unload(status, copies)
    stand_in.release()
    if error:
        raise error


def complete(stand_in: StandIn, status: MPI.Status | None) -> None:
    deliver(stand_in, status)
    stand_in.close()


def upload(message: Message, write: Callable[[Any], object], nbytes: int) -> None:
    """Fill the first bytes of a message through a host copy, given what writes them to a specification."""
    staged, status = host_copy(message, WRITTEN, True), MPI.Status()
    write(staged.spec)
    status.Set_elements(MPI.BYTE, nbytes)
    complete(staged, status)


class _Packed(StandIn):
    """A message's bytes in pinned memory, one after another as on the wire. The GPU packs and unpacks them."""

    def __init__(
        self, message: Message, block: pinned.PinnedBlock, tail: tuple[Any, ...], use: Use, counted: bool
    ) -> None:
        self._message, self._blocks, self._address = message, [block], block.address
        self._reads, self._counted = use.reads, counted
        self.nbytes, self.receives, self.spec = message.nbytes, use.writes, [block.buffer, *tail]

    def load(self, copies: Copies) -> None:
        message = self._message
        if self.starts_as:
            message.array.refresh()
        if self._reads:
            copies.download(message, self._address)
        else:
            self.earlier_work = copies.queued_work(message.array)

    def unload(self, status: Any, copies: Copies) -> None:
        if self.earlier_work:
            self.earlier_work.wait()
        if self.receives and 0 < (nbytes := arrived(status) if self._counted else self.nbytes) <= self.nbytes:
            copies.upload(self._message, self._address, nbytes)

    def close(self) -> None:
        while self._blocks:
            pinned.give_back(self._blocks.pop())
            del self._message


def arrived(status: MPI.Status) -> int:
    """Return the bytes of a message that was received. If it was truncated, Open MPI gives those that were sent."""
    return 0 if status.Is_cancelled() else status.Get_elements(MPI.BYTE)


class _Mirror(StandIn):
    """A host copy with the layout of its buffer, so that the call keeps its counts, datatypes and operation."""

    def __init__(self, message: Message, use: Use, counted: bool) -> None:
        self._rows, self._array, self._start = message.rows, message.array, message.start
        self.nbytes, self.receives, self._reads = message.nbytes, use.writes, use.reads
        self._typemap = message.typed[0][2] if counted and use.writes else None
        self._low = min([message.start, *(each.offset for each in self._rows)])
        # MPI's address must lie inside the copy, since NumPy would move an empty slice at its end.
        length = max([message.start + 1, *(each.end for each in self._rows)]) - self._low
        # Pageable memory costs nothing where it is not touched, as around the faces of a large grid.
        pins = self.nbytes and length <= self.nbytes + _MOST_PINNED_GAP_BYTES
        self._block = pinned.take(self._array.gpu, length) if pins else None
        self._host = flat_at(self._block.address, length, _BYTE) if self._block else np.empty(length, _BYTE)
        self._address = self._block.address if self._block else self._host.ctypes.data
        start = self._host[message.start - self._low :]
        self.spec = [start, *message.tail] if message.tail else start

    def load(self, copies: Copies) -> None:
        if not (rows := self._rows):
            return
        if self.starts_as:
            self._array.refresh()
        self.earlier_work = copies.queued_work(self._array)
        if self._reads:
            self.earlier_work.wait()  # a copy to pageable memory would block in the driver
            if len(rows) > _MOST_DOWNLOADS:
                first = min(each.offset for each in rows)
                rows = [PitchedRows(first, max(each.end for each in rows) - first)]
            copies.run(self._array.gpu, self._copy(rows, to_gpu=False))

    def unload(self, status: MPI.Status | None, copies: Copies) -> None:
        rows = self._rows if self.receives else []
        if self._typemap and status is not None and (nbytes := arrived(status)) != self.nbytes:
            nbytes *= nbytes < self.nbytes
            rows = [PitchedRows(self._start + each.offset, *each[1:]) for each in self._typemap.first_bytes(nbytes)]
        if self.earlier_work:
            self.earlier_work.wait()
        if rows:
            copies.run(self._array.gpu, self._copy(rows, to_gpu=True))

    def close(self) -> None:
        if block := self._block:
            self._block = None
            pinned.give_back(block)

    def _copy(self, rows: Sequence[PitchedRows], to_gpu: bool) -> steps.Step:
        device, host = self._array.ptr, self._address - self._low
        target, source = (device, host) if to_gpu else (host, device)
        return steps.chain([steps.copy_rows(target + at, source + at, *shape) for at, *shape in rows])


class _Pointer(StandIn):
    """The GPU memory itself, for an MPI that takes it but knows nothing of streams."""

    def __init__(self, message: Message) -> None:
        self._array, self.nbytes = (array := message.array), message.nbytes
        keep = keeper(array.array), array.keep
        start = ndarray_at(array.ptr + message.start, (array.nbytes - message.start,), _BYTE, keep=keep)
        self.spec = [start, *message.tail] if message.tail else start

    def load(self, copies: Copies) -> None:
        if self.starts_as:
            self._array.refresh()
        copies.queued_work(self._array).wait()
