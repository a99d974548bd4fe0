"""The stream on which messages are copied, so that a wait for a request is not also one for kernels queued since."""

import functools
import threading
import weakref

from ..cuda import driver, steps, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from . import waits
from .buffers import Source

_SPINS = range(16)


class _Thread(threading.local):
    def __init__(self, gpu: Gpu) -> None:
        self.is_current, self.is_capturing = gpu.current_test(), streams.capture_test()
        self.event = streams.create_event(gpu)
        self.record = steps.record(self.event)
        weakref.finalize(self.record, streams.destroy_event, gpu, self.event).atexit = False


class CopyStream:
    """One for each GPU. Any thread may use it, whatever its current context."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.handle = gpu, streams.create_stream(gpu)
        self._thread, self._wait_for_event = _Thread(gpu), driver.entry_point("cuStreamWaitEvent")
        self._query = driver.entry_point("cuStreamQuery")

    def follow(self, source: Source) -> None:
        """Put what is queued from now on behind the work on an array.

        The CPU does not wait for that work: where ranks time-slice a GPU, the next copy would miss this rank's turn.
        """
        thread = self._thread
        if (
            not source
            or not thread.is_current()
            or ((stream := source()) > streams.LEGACY_DEFAULT and thread.is_capturing(stream))
        ):
            waits.for_source(self.gpu, source)
            return
        thread.record(stream)
        if status := self._wait_for_event(self.handle, thread.event, 0):
            raise driver.failure("cuStreamWaitEvent", status)

    def run_after(self, source: Source, step: Step) -> None:
        """Queue a step behind the work on an array, and wait for both."""
        if not self._thread.is_current():
            with self.gpu.current():
                return self.run_after(source, step)
        if source:
            stream = source()
        else:
            stream = self.handle
            waits.for_source(self.gpu, source)
        step(stream)
        self._wait(stream)

    def queue(self, step: Step, stream: int | None = None) -> None:
        """Queue a step on this stream, or on another of its GPU."""
        if not self._thread.is_current():
            with self.gpu.current():
                return self.queue(step, stream)
        step(self.handle if stream is None else stream)

    def finish(self, stream: int | None = None) -> None:
        """Wait until every stream can see what was queued on this one, or on another of its GPU."""
        stream = self.handle if stream is None else stream
        if self._thread.is_current():
            self._wait(stream)
        else:
            waits.for_stream(self.gpu, stream)

    def is_idle(self, stream: int) -> bool:
        """Say whether a stream of its GPU is known to have no work."""
        return self._thread.is_current() and not self._query(stream)

    def _wait(self, stream: int) -> None:
        query = self._query
        for _ in _SPINS:
            if not query(stream):
                return
        waits.for_stream(self.gpu, stream)


of = functools.cache(CopyStream)
