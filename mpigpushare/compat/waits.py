"""Waiting for the GPU, interruptibly and while MPI makes progress."""

import functools
from collections.abc import Callable

from ..cuda import contexts, streams
from ..cuda.device import Gpu
from ..node import waiting
from .buffers import Source

_idle_events: dict[Gpu, list[int]] = {}
_can_record_all = functools.cache(streams.can_record_all)
_idle_test = functools.lru_cache(64)(streams.idle_test)


def for_stream(gpu: Gpu, stream: int, check: Callable[[], None] | None = None) -> None:
    """Like MPI's own calls, it has no deadline."""
    with gpu.current():
        waiting.until(_idle_test(stream), None, _awaited, check)


def for_source(gpu: Gpu, source: Source) -> None:
    """Wait for the work that may be queued on an array."""
    if not source:
        _for_all_streams(gpu)
        return
    for_stream(gpu, stream := source())
    if stream > streams.LEGACY_DEFAULT:
        with gpu.current():
            if not streams.readiness_test()(stream):  # a blocking stream also waits for the legacy one
                for_stream(gpu, streams.LEGACY_DEFAULT)


def _for_all_streams(gpu: Gpu) -> None:
    """Poll an event where the driver can: the other way takes a second thread, which is slow to wake."""
    if not _can_record_all() or not gpu.in_use():
        waiting.for_gpu(gpu, None)
        return
    if foreign := contexts.current_foreign(gpu):
        waiting.for_context(gpu, foreign, None)
    idle = _idle_events.setdefault(gpu, [])
    try:
        event = idle.pop()
    except IndexError:
        event = streams.create_event(gpu)
    try:
        streams.record_all(gpu, event)
        waiting.until(functools.partial(streams.has_happened, gpu, event), None, _awaited)
    finally:
        idle.append(event)


def _awaited() -> str:
    return "an MPI call on a GPU array is waiting for its stream"
