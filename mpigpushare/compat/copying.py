"""Copies between a call's GPU arrays and what stands in for them, and waits for the work queued on those arrays.

A wait is interruptible, lets MPI make progress, and like MPI's own has no deadline.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Protocol, Self

from ..algorithms.choice import PINNED_STAGING_BYTES
from ..cuda import contexts, driver, steps, streams
from ..cuda.device import Gpu
from ..errors import CudaError
from ..kernels import copies
from ..node import waiting
from ..seam import Parcels
from ..transport.copying import MOST_MEMCPYS, by_memcpys
from .buffers import GpuArray
from .once import once
from .specs import Message

_SPINS = range(64)
_can_record_all = functools.cache(streams.can_record_all)


class CopyStream:
    """Our stream on a GPU, so that a wait for a request is not also one for kernels queued since.

    Any thread may use it, with the GPU's context current.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.handle = gpu, streams.create_stream(gpu)
        self.idle_events: list[int] = []
        self.has_mps = bool(gpu.attribute("MPS_ENABLED"))
        #: For more small copies than these, one launch is quicker. Without MPS it may cost a context switch.
        self.most_memcpys = 2 if self.has_mps else MOST_MEMCPYS

    def behind_all(self) -> int:
        """Put the stream behind all of the GPU's work, and return it."""
        if event := self.record(None):
            steps.wait_for_event(event, self.handle)
            self.idle_events.append(event)
        return self.handle

    def record(self, source: int | None) -> int:
        """Return one of the events, behind a stream's work or all of the GPU's. An old driver waits, and gives 0."""
        if source is None and not _can_record_all():
            waiting.for_gpu(self.gpu, None)
            return 0
        try:
            event = self.idle_events.pop()
        except IndexError:
            event = streams.create_event(self.gpu)
        if source is None:
            streams.record_all(self.gpu, event)
        else:
            steps.record(event, source)
        return event


stream_of = once(CopyStream)


class QueuedWork:
    """The work that has been queued on a stream so far, or on all of a GPU's."""

    def __init__(self, own: CopyStream, source: int | None) -> None:
        self._idle_events, self._event = own.idle_events, own.record(source)

    def wait(self) -> None:
        if event := self._event:
            _poll("cuEventQuery", event)
            is_first, self._event = self._event, 0
            if is_first:  # else another thread has given it back
                self._idle_events.append(event)


class Marked(Protocol):
    mark: int


class Copies:
    """The copies of one call on so many buffers. Leaving it waits for them, but for those to the eager buffer.

    Within it the context of the GPU that it was last asked about is current.
    """

    own: CopyStream  # of that GPU
    _gpu: Gpu | None = None
    _undo: contextlib.ExitStack | None = None
    _foreign = 0  # the program's own context, if that was current

    def __init__(self, buffers: int = 1) -> None:
        self._buffers = buffers
        #: By stream, the tasks for its launch. Memcpys are queued at once.
        self._tasks: dict[int, list[copies.CopyTask]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._gpu:
            self._leave(not error)

    def use(self, gpu: Gpu) -> None:
        """Go on with a GPU."""
        if gpu is self._gpu:
            return
        if self._gpu:
            self._leave(True)
        self._gpu, self.own = gpu, stream_of(gpu)
        self._earlier_work: dict[int | None, QueuedWork] = {}
        self._parcels: dict[tuple[Parcels, int], list[tuple[list[copies.CopyTask], bool, Marked]]] = {}
        self._is_behind_all = False
        if driver.current_context() != gpu.context:
            self._foreign, self._undo = contexts.current_foreign(gpu), contextlib.ExitStack()
            self._undo.enter_context(gpu.current())

    def stream(self, array: GpuArray) -> int:
        """Return a stream whose new work comes after that on an array."""
        if (source := self._source(array)) is not None:
            return source
        if not self._is_behind_all:
            self._is_behind_all = bool(self.own.behind_all())
        return self.own.handle

    def queued_work(self, array: GpuArray) -> QueuedWork:
        source = self._source(array)
        return self._earlier_work.get(source) or self._earlier_work.setdefault(source, QueuedWork(self.own, source))

    def download(self, message: Message, address: int) -> None:
        """Pack a message in pinned memory, after the work on its array."""
        self._copy(message, address, message.nbytes, False, self.stream(message.array), True)

    def upload(self, message: Message, address: int, nbytes: int, is_on_host: bool = True) -> None:
        """Unpack the first bytes of a message, on whose array there is no work."""
        self.use(message.array.gpu)
        self._copy(message, address, nbytes, True, self.own.handle, is_on_host)

    def pack_parcel(self, parcels: Parcels, message: Message, address: int, is_on_host: bool, parcel: Marked) -> None:
        """Pack a message in the eager buffer, after the work on its array. Its parcel will get the copy's mark."""
        key, tasks = (parcels, self.stream(message.array)), message.tasks(address, message.nbytes, False)
        self._parcels.setdefault(key, []).append((tasks, is_on_host, parcel))

    def run(self, gpu: Gpu, step: steps.Step) -> None:
        """Queue a step that can start at once, and wait for it."""
        self.use(gpu)
        step(self.own.handle)
        finish(self.own.handle)

    def _source(self, array: GpuArray) -> int | None:
        """Return the stream on which work on an array is queued, or None for any. Wait for the program's contexts."""
        self.use(array.gpu)
        if not self._foreign and not array.owner:
            return array.source() if array.source else None
        for context in {self._foreign, array.owner} - {0}:
            waiting.for_context(array.gpu, context, None)
        return contexts.primary_stream(array.gpu, array.source()) if array.source else None

    def _copy(self, message: Message, address: int, nbytes: int, unpack: bool, stream: int, is_on_host: bool) -> None:
        tasks, gpu = message.tasks(address, nbytes, unpack), message.array.gpu
        queued = self._tasks.setdefault(stream, [])
        is_one_of_many = self._buffers > self.own.most_memcpys and nbytes <= PINNED_STAGING_BYTES
        if not message.run or ((is_one_of_many or not is_on_host) and has_kernel(gpu)):
            queued += tasks
        else:
            by_memcpys(tasks, not self.own.has_mps, stream)

    def _leave(self, is_whole: bool) -> None:
        try:
            if is_whole and self._parcels:
                self._queue_parcels()
            for stream, tasks in self._tasks.items():
                if tasks and is_whole:
                    copies.copier(self.own.gpu).step(tasks)(stream)
                finish(stream)
        finally:
            self._gpu, self._tasks, self._foreign = None, {}, 0
            if self._undo:
                self._undo.close()

    def _queue_parcels(self) -> None:
        for (parcels, stream), parts in self._parcels.items():
            task_lists, are_on_host, marked = zip(*parts, strict=True)
            mark = parcels.copy([*itertools.chain(*task_lists)], stream, all(are_on_host))
            for parcel in marked:
                parcel.mark = mark


def finish(stream: int, check: Callable[[], None] | None = None) -> None:
    """Wait for a stream of the current context."""
    _poll("cuStreamQuery", stream, check)


@functools.cache
def has_kernel(gpu: Gpu) -> bool:
    try:
        copies.copier(gpu).prepare(1)
    except CudaError:  # there is no compiler; the driver can copy rows
        return False
    return True


def _poll(name: str, handle: int, check: Callable[[], None] | None = None) -> None:
    query = driver.entry_point(name)
    for _ in _SPINS:
        if not query(handle):
            return
    waiting.until(lambda: driver.is_done(name, handle), check=check)
