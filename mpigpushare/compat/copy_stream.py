"""The stream on which messages are copied, so that a wait for a request is not also one for kernels queued since."""

from ..cuda import contexts, driver, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..cuda.streams import LEGACY_DEFAULT
from . import waits
from .buffers import Source
from .once import once

_SPINS = range(16)


class CopyStream:
    """One for each GPU. Any thread may use it, whatever its current context."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.handle = gpu, streams.create_stream(gpu)
        self._query = driver.entry_point("cuStreamQuery")

    def wait_for(self, source: Source) -> None:
        """Wait for the work that may be queued on an array."""
        if source and contexts.is_current(self.gpu) and (stream := source()) <= LEGACY_DEFAULT:
            if self._query(stream):
                self._wait(stream)
        else:
            waits.for_source(self.gpu, source)

    def run_after(self, source: Source, step: Step) -> None:
        """Queue a step behind the work on an array, and wait for both."""
        if source:
            stream = source()
        else:
            stream = self.handle
            waits.for_source(self.gpu, source)
        self.queue(step, stream)
        self.finish(stream)

    def queue(self, step: Step, stream: int | None = None) -> None:
        """Queue a step on this stream, or on another of its GPU."""
        with self.gpu.current():
            step(self.handle if stream is None else stream)

    def finish(self, stream: int | None = None) -> None:
        """Wait until every stream can see what was queued on this one, or on another of its GPU."""
        stream = self.handle if stream is None else stream
        if contexts.is_current(self.gpu):
            self._wait(stream)
        else:
            waits.for_stream(self.gpu, stream)

    def is_idle(self, stream: int) -> bool:
        """Say whether a stream of its GPU is known to have no work."""
        return contexts.is_current(self.gpu) and not self._query(stream)

    def _wait(self, stream: int) -> None:
        query = self._query
        for _ in _SPINS:
            if not query(stream):
                return
        waits.for_stream(self.gpu, stream)


of = once(CopyStream)
