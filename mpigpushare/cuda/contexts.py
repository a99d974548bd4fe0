"""Contexts that the program has made itself, as PyCUDA does. All of our work is in a GPU's primary context.

The two share their addresses but no streams, so work in one is put behind the other's by an event.
"""

import contextlib
from collections.abc import Callable, Iterator

from ..errors import CudaError
from . import driver, pointers, streams
from .device import Gpu


def current_foreign(gpu: Gpu) -> int:
    """Return the calling thread's context if it is on this GPU but not the primary one; else 0."""
    context = driver.current_context()
    return context if context != gpu.retained and context and is_foreign(gpu, context) else 0


def foreign_owner(gpu: Gpu, address: int) -> int:
    """Return the context in which some memory was allocated, if it is on this GPU but not the primary one; else 0."""
    context = pointers.context_of(address)
    return context if context and is_foreign(gpu, context) else 0


def is_foreign(gpu: Gpu, context: int) -> bool:
    if (gpu.is_retained or gpu.in_use()) and context == gpu.context:
        return False
    with driver.pushed(context):
        return int(driver.call("cuCtxGetDevice")) == int(gpu.handle)


def primary_stream(gpu: Gpu, stream: int) -> int:
    """Return a stream of the primary context: this one, or in place of a foreign context's the default one."""
    if stream > streams.PER_THREAD_DEFAULT and is_foreign(gpu, streams.context_of(gpu, stream)):
        return streams.LEGACY_DEFAULT
    return stream


def follow(gpu: Gpu, context: int, stream: int) -> None:
    """Put a stream of the primary context behind all the work that has been queued in a foreign one."""
    with _event_behind(context) as event:
        streams.wait_for(gpu, event, stream)


def precede(gpu: Gpu, stream: int, context: int) -> None:
    """Put all that will be queued in a foreign context behind a stream of the primary one."""
    with streams.event_behind(gpu, stream) as event:
        driver.call("cuCtxWaitEvent", context, event)


@contextlib.contextmanager
def completion_test(context: int) -> Iterator[Callable[[], bool]]:
    """Lend a test of whether the work that has been queued in a foreign context so far has finished."""
    with _event_behind(context) as event:
        yield lambda: driver.is_done("cuEventQuery", event)


@contextlib.contextmanager
def _event_behind(context: int) -> Iterator[int]:
    if not streams.can_record_all():
        raise CudaError(
            f"the program has made a CUDA context of its own, which needs a driver for CUDA 12.5 or later, not "
            f"{driver.version()}; or use the primary context, as `import pycuda.autoprimaryctx` does"
        )
    with streams.event_in(context) as event:
        driver.call("cuCtxRecordEvent", context, event)
        yield event
