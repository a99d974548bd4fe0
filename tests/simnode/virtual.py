"""Virtual memory management. Each physical allocation is a file, so that its descriptor can travel."""

import os
import struct

from . import addresses, devices, memory, pages, streams
from .addresses import GRANULE, VIRTUAL, Region
from .state import Refused, api, node, violation

_HEADER = struct.Struct("<8s3Q")  # mark, host, GPU, size
_MARK = b"simvmm\0\0"
_DESCRIPTOR = 1  # CUmemAllocationHandleType

physical = {}


class Physical:
    def __init__(self, fd, gpu, size, *, exportable, foreign):
        self.fd, self.gpu, self.size, self.exportable, self.foreign = fd, gpu, size, exportable, foreign
        self.handle = next(streams.handles)
        physical[self.handle] = self


def _find(handle):
    if handle not in physical:
        raise violation(f"{handle:#x} is not an allocation handle", "INVALID_VALUE")
    return physical[handle]


def _whole(address, size):
    region = addresses.starting_at(address, VIRTUAL)
    if region.size != size:
        raise violation("a call named only part of a mapping", "INVALID_VALUE")
    return region


def _duplicate(fd):
    try:
        return os.dup(fd)
    except OSError:
        raise Refused("OPERATING_SYSTEM") from None


@api()
def cuMemGetAllocationGranularity(properties, option):
    return GRANULE


@api("CUmemGenericAllocationHandle")
def cuMemCreate(size, properties, flags):
    streams.forbid_in_capture("memory was allocated")
    gpu = devices.gpu_of(properties.location.id)
    memory.check_room(gpu, size)
    if size % GRANULE:
        raise Refused("INVALID_VALUE")
    try:
        fd = pages.memfd("simnode-vmm")
    except OSError:
        raise Refused("OPERATING_SYSTEM") from None
    os.ftruncate(fd, pages.PAGE + size)
    os.pwrite(fd, _HEADER.pack(_MARK, pages.HOST, gpu, size), 0)
    memory.soil(pages.map_file(fd, pages.PAGE, size))
    exportable = int(properties.requestedHandleTypes) == _DESCRIPTOR
    return Physical(fd, gpu, size, exportable=exportable, foreign=False).handle


@api()
def cuMemRelease(handle):
    os.close(_find(handle).fd)
    del physical[handle]


@api()
def cuMemExportToShareableHandle(handle, kind, flags):
    if int(kind) != _DESCRIPTOR or not _find(handle).exportable or node.export_refused:
        raise Refused("INVALID_VALUE")
    return _duplicate(_find(handle).fd)


@api("CUmemGenericAllocationHandle")
def cuMemImportFromShareableHandle(fd, kind):
    try:
        mark, host, gpu, size = _HEADER.unpack(os.pread(fd, _HEADER.size, 0))
    except (OSError, struct.error):
        raise Refused("INVALID_VALUE") from None
    if mark != _MARK or node.open_refused:
        raise Refused("INVALID_VALUE")
    if host != pages.HOST:
        raise violation("a descriptor from another node was imported", "INVALID_VALUE")
    if devices.denied(gpu):
        raise Refused("INVALID_DEVICE")
    return Physical(_duplicate(fd), gpu, size, exportable=False, foreign=True).handle


@api("CUdeviceptr")
def cuMemAddressReserve(size, alignment, address, flags):
    if not size or size % GRANULE:
        raise Refused("INVALID_VALUE")
    return addresses.reserve(size)


@api()
def cuMemAddressFree(address, size):
    span = addresses.reservations.find(address)
    if span is None or (span.start, span.size) != (address, size) or addresses.regions.find(address, size):
        raise violation("addresses were freed that are mapped, or are not one reservation", "INVALID_VALUE")
    addresses.reservations.remove(span)


@api()
def cuMemMap(address, size, offset, handle, flags):
    source, span = _find(handle), addresses.reservations.find(address)
    if offset or size != source.size or span is None or address + size > span.end:
        raise Refused("INVALID_VALUE")
    if addresses.regions.find(address, size):
        raise Refused("INVALID_VALUE")
    data = pages.map_file(source.fd, pages.PAGE, size)
    region = Region(address, data, VIRTUAL, source.gpu, devices.current())
    region.accessors, region.foreign = set(), source.foreign
    addresses.regions.add(region)


@api()
def cuMemSetAccess(address, size, descriptions, count):
    region = _whole(address, size)
    for description in descriptions[:count]:
        context = devices.primary(description.location.id)
        if context.gpu not in region.accessors:
            context.connect(region.gpu, "INVALID_DEVICE")
            region.accessors.add(context.gpu)


@api()
def cuMemUnmap(address, size):
    streams.forbid_in_capture("memory was unmapped")
    region = _whole(address, size)
    addresses.unmap(region)
    for gpu in region.accessors:
        context = devices.primary(devices.visible.index(gpu))
        streams.drain_to_free(context)
        context.disconnect(region.gpu)
