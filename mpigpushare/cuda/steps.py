"""Stream operations, packed once so that queueing one is a single driver call.

A step takes a stream handle. Its GPU's context must be current, and it serves one thread at a time.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

from . import driver

Step = Callable[[int], None]
#: A write or a wait, for `batch`.
WordOperation = bytes

_WAIT, _WRITE = 1, 2  # CUstreamBatchMemOpType, on 32-bit words
_AT_LEAST, _ANY_BIT = 0, 2  # CUstreamWaitValue_flags
_OPERATION = struct.Struct("<I4xQQI20x")  # CUstreamBatchMemOpParams
_BATCH_LIMIT = 255
_LAUNCH = struct.Struct("<7I4xQ16x")  # CUlaunchConfig, with no attributes
_LONGEST_PITCH = 2**31 - 1


def write(address: int, value: int) -> WordOperation:
    """Store a word, after a system-wide fence over the stream's earlier work."""
    return _OPERATION.pack(_WRITE, address, value, 0)


def wait_for_bit(address: int, bit: int) -> WordOperation:
    return _OPERATION.pack(_WAIT, address, bit, _ANY_BIT)


def wait_for_count(address: int, count: int) -> WordOperation:
    """Wait until a counter has reached a value; it may wrap."""
    return _OPERATION.pack(_WAIT, address, count, _AT_LEAST)


def batch(operations: Sequence[WordOperation]) -> Step:
    return functools.partial(queue_batch, operations)


def queue_batch(operations: Sequence[WordOperation], stream: int) -> None:
    if len(operations) > _BATCH_LIMIT:
        queue_batch(operations[:_BATCH_LIMIT], stream)
        queue_batch(operations[_BATCH_LIMIT:], stream)
    elif status := driver.entry_point("cuStreamBatchMemOp")(stream, len(operations), b"".join(operations), 0):
        raise driver.failure("cuStreamBatchMemOp", status)


def launch(function: int, blocks: int, threads: int, argument: bytes, stream: int) -> None:
    """Launch a kernel that takes one structure by value."""
    config = _LAUNCH.pack(blocks, 1, 1, threads, 1, 1, 0, stream)
    if status := driver.entry_point("cuLaunchKernelEx")(
        config, function, ctypes.byref(ctypes.c_char_p(argument)), None
    ):
        raise driver.failure("cuLaunchKernelEx", status)


def copy(target: int, source: int, nbytes: int) -> Step:
    return functools.partial(queue_copy, target, source, nbytes)


def queue_copy(target: int, source: int, nbytes: int, stream: int) -> None:
    if status := driver.entry_point("cuMemcpyAsync")(target, source, nbytes, stream):
        raise driver.failure("cuMemcpyAsync", status)


def copy_rows(target: int, source: int, width: int, pitch: int, height: int) -> Step:
    """Copy rows of bytes between the host and a GPU. On both sides they begin `pitch` apart."""
    if height == 1 or pitch > _LONGEST_PITCH:
        return chain([copy(target + row * pitch, source + row * pitch, width) for row in range(height)])
    cu = driver.bindings()
    rows = cu.CUDA_MEMCPY2D()
    rows.srcMemoryType = rows.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    rows.srcDevice, rows.dstDevice = source, target
    rows.srcPitch = rows.dstPitch = pitch
    rows.WidthInBytes, rows.Height = width, height
    return lambda stream: driver.call("cuMemcpy2DAsync", rows, stream)


def record(event: int, stream: int) -> None:
    if status := driver.entry_point("cuEventRecord")(event, stream):
        raise driver.failure("cuEventRecord", status)


def wait_for_event(event: int, stream: int) -> None:
    driver.call("cuStreamWaitEvent", stream, event, 0)


def graph(executable: int) -> Step:
    submit = driver.entry_point("cuGraphLaunch")

    def step(stream: int) -> None:
        if status := submit(executable, stream):
            raise driver.failure("cuGraphLaunch", status)

    return step


def fill(address: int, word: int, count: int) -> Step:
    return lambda stream: driver.call("cuMemsetD32Async", address, word, count, stream)


def chain(steps: Sequence[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]

    def step(stream: int) -> None:
        for each in steps:
            each(stream)

    return step
