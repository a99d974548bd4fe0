"""Streams and events, as plain integer handles."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

from . import driver
from .device import Gpu

LEGACY_DEFAULT = 1
PER_THREAD_DEFAULT = 2
_NON_BLOCKING = 1
_DISABLE_TIMING, _INTERPROCESS = 2, 4


@contextlib.contextmanager
def private_stream(gpu: Gpu) -> Iterator[int]:
    """Lend a stream that waits for none of the user's work, with the GPU's context current."""
    with gpu.current():
        stream = int(driver.call("cuStreamCreate", _NON_BLOCKING))
        try:
            yield stream
        finally:
            driver.call("cuStreamDestroy", stream)


def context_of(gpu: Gpu, stream: int) -> int:
    """A default stream is taken to be the primary context's."""
    return int(gpu.call("cuStreamGetCtx", stream))


def belongs_to(gpu: Gpu, stream: int) -> bool:
    if (context := context_of(gpu, stream)) == gpu.context:
        return True
    with driver.pushed(context):  # a green context, or another GPU's
        return int(driver.call("cuCtxGetDevice")) == int(gpu.handle)


def is_capturing(gpu: Gpu, stream: int) -> bool:
    if stream != PER_THREAD_DEFAULT:
        return stream > LEGACY_DEFAULT and is_captured(stream)
    with gpu.current():
        return is_captured(stream)


def is_captured(stream: int) -> bool:
    """Like `is_capturing`, but a default stream is that of the current context."""
    found = ctypes.c_int()
    if status := driver.entry_point("cuStreamIsCapturing")(stream, ctypes.addressof(found)):
        raise driver.failure("cuStreamIsCapturing", status)
    return found.value != 0


def identity(stream: int) -> int | None:
    """Return a number that, unlike its handle, no later stream gets; or None while the stream is being captured.

    It must not be a default stream.
    """
    found = ctypes.c_ulonglong()
    address = ctypes.addressof(found)
    if status := driver.entry_point("cuStreamIsCapturing")(stream, address):
        raise driver.failure("cuStreamIsCapturing", status)
    if found.value:
        return None
    if status := driver.entry_point("cuStreamGetId")(stream, address):
        raise driver.failure("cuStreamGetId", status)
    return found.value


def is_idle(gpu: Gpu, stream: int) -> bool:
    with gpu.current():
        return driver.is_done("cuStreamQuery", stream)


def idle_test(stream: int) -> Callable[[], bool]:
    """Return a quick `is_idle`, for use while the stream's context is current."""
    ask = driver.entry_point("cuStreamQuery")

    def test() -> bool:
        if (status := ask(stream)) and status != driver.NOT_READY:
            raise driver.failure("cuStreamQuery", status)
        return not status

    return test


def null() -> int:
    """Return the handle of the default stream, for a library that has no current one."""
    return 0


def create_stream(gpu: Gpu) -> int:
    """Return a stream that waits for none of the user's work."""
    return int(gpu.call("cuStreamCreate", _NON_BLOCKING))


def destroy_stream(gpu: Gpu, stream: int) -> None:
    """Work that is queued still completes."""
    gpu.release("cuStreamDestroy", stream)


def synchronize(gpu: Gpu, stream: int) -> None:
    gpu.call("cuStreamSynchronize", stream)


def synchronize_all(gpu: Gpu) -> None:
    gpu.call("cuCtxSynchronize")


def instantiate(gpu: Gpu, queue: Callable[[int], None]) -> int:
    """Return an executable graph of what a function queues on a stream."""
    with private_stream(gpu) as stream:
        driver.call(
            "cuStreamBeginCapture", stream, driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        with contextlib.ExitStack() as afterwards:
            try:
                queue(stream)
            finally:
                graph = driver.call("cuStreamEndCapture", stream)
                afterwards.callback(driver.call, "cuGraphDestroy", graph)
            return int(driver.call("cuGraphInstantiate", graph, 0))


def destroy_graph(gpu: Gpu, executable: int) -> None:
    """Launches that are in flight still complete."""
    gpu.release("cuGraphExecDestroy", executable)


def create_event(gpu: Gpu, *, interprocess: bool = False) -> int:
    return int(gpu.call("cuEventCreate", _DISABLE_TIMING | (_INTERPROCESS if interprocess else 0)))


@contextlib.contextmanager
def timed_events(gpu: Gpu, count: int) -> Iterator[list[int]]:
    """Lend events that note when they happen."""
    events: list[int] = []
    try:
        events.extend(int(gpu.call("cuEventCreate", 0)) for _ in range(count))
        yield events
    finally:
        for event in events:
            destroy_event(gpu, event)


def seconds_between(gpu: Gpu, first: int, then: int) -> float:
    return float(gpu.call("cuEventElapsedTime", first, then)) / 1000


def export_event(gpu: Gpu, event: int) -> bytes:
    return driver.handle_bytes(gpu.call("cuIpcGetEventHandle", event))


def open_event(gpu: Gpu, token: bytes) -> int:
    return int(gpu.call("cuIpcOpenEventHandle", driver.handle_from("CUipcEventHandle", token)))


def destroy_event(gpu: Gpu, event: int) -> None:
    gpu.release("cuEventDestroy", event)


def record(gpu: Gpu, event: int, stream: int) -> None:
    gpu.call("cuEventRecord", event, stream)


def can_record_all() -> bool:
    """Say whether the driver and its bindings are for CUDA 12.5 or later, as `record_all` needs."""
    return hasattr(driver.bindings(), "cuCtxRecordEvent") and bool(driver.call("cuDriverGetVersion") >= 12050)


def record_all(gpu: Gpu, event: int) -> None:
    """Have an event follow all the work that this process has queued on a GPU, on any stream."""
    gpu.call("cuCtxRecordEvent", gpu.context, event)


def wait_for(gpu: Gpu, event: int, stream: int) -> None:
    gpu.call("cuStreamWaitEvent", stream, event, 0)


def has_happened(gpu: Gpu, event: int) -> bool:
    with gpu.current():
        return driver.is_done("cuEventQuery", event)


@contextlib.contextmanager
def event_in(context: int) -> Iterator[int]:
    """Lend an event of a context. Waits that have been queued for it outlast it."""
    with driver.pushed(context):
        event = int(driver.call("cuEventCreate", _DISABLE_TIMING))
    try:
        yield event
    finally:
        driver.call("cuEventDestroy", event)


@contextlib.contextmanager
def event_behind(gpu: Gpu, stream: int) -> Iterator[int]:
    """Lend an event that follows what has been queued on a stream, of any context."""
    with event_in(context := context_of(gpu, stream)) as event:
        with driver.pushed(context):
            driver.call("cuEventRecord", event, stream)
        yield event


def order(gpu: Gpu, first: int, then: int) -> None:
    """Put what is queued on one stream before what will be queued on another."""
    if (first or LEGACY_DEFAULT) != (then or LEGACY_DEFAULT):
        with event_behind(gpu, first) as event, driver.pushed(context_of(gpu, then)):
            driver.call("cuStreamWaitEvent", then, event, 0)
