"""Copies between a call's GPU arrays and what stands in for them, and waits for the work queued on those arrays.

A wait is interruptible, lets MPI make progress, and like MPI's own has no deadline.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from ..algorithms.choice import PINNED_STAGING_BYTES
from ..cuda import driver, steps, streams
from ..cuda.device import Gpu
from ..errors import CudaError
from ..kernels import copies
from ..node import waiting
from ..seam import Parcels
from ..transport import copying
from .buffers import GpuArray
from .once import once

_SPINS = range(64)
_can_record_all = functools.cache(streams.can_record_all)


class CopyStream:
    """Our stream on a GPU, so that a wait for a request is not also one for kernels queued since.

    Any thread may use it, with the GPU's context current.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.handle = gpu, streams.create_stream(gpu)
        self.idle_events: list[int] = []
        self._has_mps = bool(gpu.attribute("MPS_ENABLED"))

    def behind(self, source: int | None) -> int:
        """Return a stream whose new work comes after that of another; or with None, after all of the GPU's."""
        if source is not None:
            return source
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

    def queue(self, tasks: Sequence[copies.Task], stream: int, is_over_pcie: bool) -> None:
        """Queue copies. A memcpy needs no compiler, and costs a time-sliced rank no context switch."""
        is_one_launch = len(tasks) > 1 and (not is_over_pcie or self._has_mps or len(tasks) > copying.MOST_MEMCPYS)
        if is_one_launch and is_over_pcie:
            is_one_launch = sum([task[0] for task in tasks]) <= PINNED_STAGING_BYTES
        if (is_one_launch and has_kernel(self.gpu)) or not copying.are_contiguous(tasks):
            copies.copier(self.gpu).step(tasks)(stream)
        else:
            copying.by_memcpys(tasks, is_over_pcie and not self._has_mps)(stream)


stream_of = once(CopyStream)


class Moment:
    """The work that has been queued on an array so far. Making one needs the GPU's context."""

    def __init__(self, gpu: Gpu, source: int | None) -> None:
        self._stream = stream_of(gpu)
        self._events = [self._stream.record(source)]

    def wait(self) -> None:
        for event in filter(None, self._events.copy()):
            _poll("cuEventQuery", event)
            try:
                self._stream.idle_events.append(self._events.pop())
            except IndexError:  # another thread has
                break


class Marked(Protocol):
    mark: int


class Copies:
    """The copies of one call. They take one launch and one wait for each stream."""

    def __init__(self) -> None:
        #: By GPU and stream, which is None for any and -1 for ours: tasks, and whether all of those cross PCIe.
        self._tasks: dict[tuple[Gpu, int | None], tuple[list[copies.Task], bool]] = {}
        self._moments: dict[tuple[Gpu, int | None], Moment] = {}
        self._parcels: dict[tuple[Parcels, int | None], list[tuple[list[copies.Task], bool, Marked]]] = {}

    def moment(self, array: GpuArray) -> Moment:
        if not (moment := self._moments.get(key := (array.gpu, array.stream()))):
            with array.gpu.current():
                moment = self._moments[key] = Moment(*key)
        return moment

    def download(self, array: GpuArray, tasks: list[copies.Task]) -> None:
        """Add copies to pinned memory that come after the work on an array."""
        self._tasks.setdefault((array.gpu, array.stream()), ([], True))[0].extend(tasks)

    def upload(self, gpu: Gpu, tasks: list[copies.Task], is_over_pcie: bool = True) -> None:
        """Add copies that can start at once."""
        if earlier := self._tasks.get((gpu, -1)):
            earlier[0].extend(tasks)
            tasks, is_over_pcie = earlier[0], earlier[1] and is_over_pcie
        self._tasks[gpu, -1] = tasks, is_over_pcie

    def park(
        self, parcels: Parcels, array: GpuArray, tasks: list[copies.Task], is_over_pcie: bool, parcel: "Marked"
    ) -> None:
        """Add copies to the eager buffer that come after the work on an array. Their parcel will get their mark."""
        self._parcels.setdefault((parcels, array.stream()), []).append((tasks, is_over_pcie, parcel))

    def run(self) -> None:
        """Make the copies. Wait until every stream can see them, but for those to the eager buffer."""
        for (parcels, source), parts in self._parcels.items():
            task_lists, are_over_pcie, marked = zip(*parts, strict=True)
            assert parcels.gpu
            with parcels.gpu.current():
                stream = stream_of(parcels.gpu).behind(source)
                mark = parcels.copy([*itertools.chain(*task_lists)], stream, all(are_over_pcie))
            for parcel in marked:
                parcel.mark = mark
        for (gpu, source), (tasks, is_over_pcie) in self._tasks.items():
            own = stream_of(gpu)
            with gpu.current():
                own.queue(tasks, stream := own.handle if source == -1 else own.behind(source), is_over_pcie)
                finish(stream)


def run(gpu: Gpu, step: steps.Step) -> None:
    """Queue a step that can start at once, and wait for it."""
    with gpu.current():
        step(stream := stream_of(gpu).handle)
        finish(stream)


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
    waiting.until(lambda: driver.is_done(name, handle), None, str, check, warns=False)
