"""Waiting for the GPU, interruptibly and while MPI makes progress."""

import functools
import threading
from collections.abc import Callable

from ..cuda import streams
from ..cuda.device import Gpu
from ..node import waiting
from .buffers import Source


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_current: dict[Gpu, Callable[[], bool]] = {}


_thread = _Thread()
_idle_test = functools.lru_cache(64)(streams.idle_test)


def for_stream(gpu: Gpu, stream: int, check: Callable[[], None] | None = None) -> None:
    """Like MPI's own calls, it has no deadline."""
    tests = _thread.is_current
    if (tests.get(gpu) or tests.setdefault(gpu, gpu.current_test()))():
        waiting.until(_idle_test(stream), None, _awaited, check)
    else:
        with gpu.current():
            waiting.until(_idle_test(stream), None, _awaited, check)


def for_source(gpu: Gpu, source: Source) -> None:
    """Wait for the work that may be queued on an array."""
    if not source:
        waiting.for_gpu(gpu, None)
        return
    for_stream(gpu, stream := source())
    if stream > streams.LEGACY_DEFAULT:
        with gpu.current():
            if not streams.readiness_test()(stream):  # a blocking stream also waits for the legacy one
                for_stream(gpu, streams.LEGACY_DEFAULT)


def _awaited() -> str:
    return "an MPI call on a GPU array is waiting for its stream"
