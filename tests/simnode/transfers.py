"""Copies, fills, and waits and writes on single words."""

import ctypes
import struct

import numpy as np

from . import addresses, memory, pages, streams
from .addresses import Access
from .state import Refused, api, as_wait, blocking_call, poll, violation

_WAIT, _WRITE = 1, 2
_UNIFIED = 4  # CUmemorytype
_OPERATION = struct.Struct("<I4xQI4xI20x")  # CUstreamBatchMemOpParams
_CONDITIONS = (
    lambda found, value: (found - value) % (1 << 32) < 1 << 31,
    lambda found, value: found == value,
    lambda found, value: found & value,
)


def _side(access, address, size, write):
    """Return the bytes at one end of a copy, and whether they are "device", "pinned" or "pageable"."""
    if not isinstance(address, int):
        return np.frombuffer(address, np.uint8, size), "pageable"
    address = memory.device_address(address)
    region = addresses.regions.find(address)
    if region or addresses.is_device_address(address):
        data = access.bytes(address, size, write=write)
        return data, "pinned" if region.kind in addresses.HOST_KINDS else "device"
    if not pages.is_mapped(address, size):
        raise violation(f"a copy touches {address:#x}, which is no memory", "INVALID_VALUE")
    return pages.at(address, size), "pageable"


@api()
def cuMemcpyAsync(target, source, size, handle):
    stream = streams.for_work(handle)
    if not size:
        return
    access = Access(stream.context, "a copy")
    (to, to_kind), (from_, from_kind) = _side(access, target, size, True), _side(access, source, size, False)
    if to.ctypes.data != from_.ctypes.data and np.may_share_memory(to, from_):
        violation("a copy's source and target overlap")
    # The driver blocks for a copy into pageable memory, and for one between host buffers. It reads
    # pageable memory before it returns.
    blocks = to_kind == "pageable" or "device" not in (to_kind, from_kind)
    if from_kind == "pageable" and not blocks and not stream.capture:
        from_ = from_.copy()
    work = stream.submit(lambda: np.copyto(to, from_), access.regions)
    if blocks and work:
        with blocking_call:
            work.wait()


@api()
def cuMemcpy2DAsync(rows, handle):
    stream, width, height = streams.for_work(handle), rows.WidthInBytes, rows.Height
    if {int(rows.srcMemoryType), int(rows.dstMemoryType)} != {_UNIFIED} or not height:
        raise Refused("NOT_SUPPORTED")
    access, sides, kinds = Access(stream.context, "a copy of rows"), [], []
    for address, pitch, write in ((rows.dstDevice, rows.dstPitch, True), (rows.srcDevice, rows.srcPitch, False)):
        if not width <= pitch < 1 << 31:
            raise Refused("INVALID_VALUE")
        data, kind = _side(access, int(address), (height - 1) * pitch + width, write)
        sides.append(np.lib.stride_tricks.as_strided(data, (height, width), (pitch, 1)))
        kinds.append(kind)
    work = stream.submit(lambda: np.copyto(*sides), access.regions)
    if "pageable" in kinds and work:
        with blocking_call:
            work.wait()


@api()
def cuMemsetD32Async(address, word, count, handle):
    stream = streams.for_work(handle)
    access = Access(stream.context, "a fill")
    words = access.words(address, count, write=True)
    stream.submit(lambda: words.fill(word), access.regions)


def queue_batch(handle, count, packed, flags):
    """cuStreamBatchMemOp."""
    if flags or not 0 < count < 256:
        raise Refused("INVALID_VALUE")
    operations = _OPERATION.iter_unpack(ctypes.string_at(packed, count * _OPERATION.size))
    stream = streams.for_work(handle)
    access, ready = Access(stream.context, "a stream wait or write"), []
    for kind, address, value, flags in operations:
        if kind not in (_WAIT, _WRITE) or flags >= (len(_CONDITIONS) if kind == _WAIT else 1):
            raise Refused("NOT_SUPPORTED")
        word = memoryview(access.flags(address, 1, write=kind == _WRITE))
        ready.append((word, value, _CONDITIONS[flags] if kind == _WAIT else None))

    def run():
        for word, value, condition in ready:
            if condition:
                _await(word, value, condition)
            else:
                word[0] = value

    stream.submit(as_wait(run) if any(condition for *_, condition in ready) else run, access.regions)


def _await(word, value, condition):
    poll(lambda: condition(word[0], value))
