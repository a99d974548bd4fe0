"""Allocation, legacy IPC and registered host memory."""

import ctypes
from os import getpid
from pathlib import Path

import numpy as np

from . import addresses, devices, pages, streams
from .addresses import IMPORTED, MANAGED, PINNED, PLAIN, POOLED, REGISTERED, Region, Span
from .state import Refused, api, lock, node, violation

_MARK = b"simalloc"
_DIRTY_BYTES = 1 << 20
_imports = {}  # by context and token


def bytes_on(gpu):
    """Return the device memory that this process has allocated and still maps."""
    return sum(region.size for region in allocations() if region.gpu == gpu)


def allocations():
    return [each for each in list(addresses.regions.all) if each.gpu is not None and not each.foreign]


def check_room(gpu, size):
    if size <= 0:
        raise Refused("INVALID_VALUE")
    if bytes_on(gpu) + size > node.memory:
        raise Refused("OUT_OF_MEMORY")


def soil(data):
    """New memory is not promised to be zero. Only its ends are touched, so that huge arrays stay sparse."""
    data[:_DIRTY_BYTES] = data[-_DIRTY_BYTES:] = 0xA5


def _allocate(size, kind):
    context = devices.current()
    check_room(context.gpu, size)
    block = pages.Block.create(_MARK, size, context.gpu)
    soil(block.data)
    if kind in (MANAGED, PINNED):
        gpu = context.gpu if kind == MANAGED else None
        region = addresses.regions.add(Region(block.data.ctypes.data, block.data, kind, gpu, context))
    else:
        region = addresses.place(block.data, kind, context.gpu, context)
    region.block = block
    return region.start


def _free(region):
    addresses.unmap(region)
    importers = region.block.header[1:]
    if holders := [int(process) for process in importers[importers != 0] if _is_running(process)]:
        region.block.header[0] = 0
        violation(f"memory was freed while processes {holders} had it mapped")
    else:
        region.block.discard()


def _is_running(process):
    try:
        return bool(Path(f"/proc/{process}/cmdline").read_bytes())  # a zombie's is empty
    except OSError:
        return False


@api("CUdeviceptr")
def cuMemAlloc(size):
    streams.forbid_in_capture("memory was allocated")
    return _allocate(size, PLAIN)


@api("CUdeviceptr")
def cuMemAllocManaged(size, flags):
    streams.forbid_in_capture("memory was allocated")
    return _allocate(size, MANAGED)


@api("CUdeviceptr")
def cuMemAllocAsync(size, stream):
    streams.for_work(stream)
    return _allocate(size, POOLED)


@api()
def cuMemHostAlloc(size, flags):
    streams.forbid_in_capture("memory was allocated")
    return _allocate(size, PINNED)


@api()
def cuMemFree(address):
    devices.current()
    streams.forbid_in_capture("memory was freed")
    region = addresses.starting_at(address, PLAIN, MANAGED, POOLED)
    streams.drain_to_free(region.context)
    _free(region)


@api()
def cuMemFreeHost(address):
    streams.forbid_in_capture("memory was freed")
    region = addresses.starting_at(address, PINNED)
    streams.drain_to_free(region.context)
    _free(region)


@api()
def cuMemGetInfo():
    return node.memory - bytes_on(devices.current().gpu), node.memory


@api("CUdeviceptr")
def cuMemGetAddressRange(address):
    context, region = devices.current(), addresses.regions.find(address)
    if region is None or (region.kind in (PLAIN, IMPORTED) and region.context is not context):
        raise Refused("NOT_FOUND")
    return region.start, region.size


@api("CUipcMemHandle")
def cuIpcGetMemHandle(address):
    region = addresses.regions.find(address)
    if region is None or region.kind != PLAIN or node.export_refused:
        raise Refused("INVALID_VALUE")
    devices.current(region.context)
    return region.block.token


@api("CUdeviceptr")
def cuIpcOpenMemHandle(handle, flags):
    context, token = devices.current(), ctypes.string_at(handle.getPtr(), 64)
    streams.forbid_in_capture("a handle was opened")
    if flags != 1:
        raise Refused("INVALID_VALUE")
    with lock, pages.Block.open(_MARK, token) as block:
        if node.open_refused or devices.denied(block.gpu):
            raise Refused("INVALID_VALUE")
        if not block.alive:
            violation("a stale handle was opened")
        if (region := _imports.get((context, token))) is None:
            context.connect(block.gpu, "PEER_ACCESS_UNSUPPORTED")
            region = _imports[context, token] = addresses.place(block.data, IMPORTED, block.gpu, context)
            region.block, region.token, region.opens = block, token, 0
            region.slot = 1 + np.flatnonzero(block.header[1:] == 0)[0]
            block.header[region.slot] = getpid()
        region.opens += 1
        return region.start


@api()
def cuIpcCloseMemHandle(address):
    streams.forbid_in_capture("a handle was closed")
    region = addresses.starting_at(address, IMPORTED)
    context = devices.current(region.context)
    with lock:
        region.opens -= 1
        if region.opens:
            return
        del _imports[context, region.token]
        context.disconnect(region.gpu)
    addresses.unmap(region)  # the driver does not promise the wait below, so work on this memory must have ended
    streams.drain_to_free(context)
    region.block.header[region.slot] = 0


@api()
def cuDevicePrimaryCtxReset(device):
    """Owners may free what it had mapped. All else that was made in it stays here, but any use is a violation."""
    with lock:
        context = devices.end_primary(device)
        for region in [each for each in _imports.values() if each.context is context]:
            region.block.header[region.slot] = 0


@api()
def cuMemHostRegister(address, size, flags):
    context = devices.current()
    streams.forbid_in_capture("memory was registered")
    if node.register_refused:
        raise Refused("NOT_SUPPORTED")
    if not size or addresses.is_device_address(address) or not pages.is_mapped(address, size):
        raise Refused("INVALID_VALUE")
    with lock:
        if addresses.registrations.find(address, size):
            raise Refused("HOST_MEMORY_ALREADY_REGISTERED")
        region = addresses.place(pages.pin(address, size), REGISTERED, None, context)
        region.host_start = address
        addresses.registrations.add(Span(address, size)).region = region


@api()
def cuMemHostUnregister(address):
    context = devices.current()
    streams.forbid_in_capture("memory was unregistered")
    registration = addresses.registrations.find(address)
    if registration is None or registration.start != address:
        raise Refused("HOST_MEMORY_NOT_REGISTERED")
    if not pages.is_mapped(address, registration.size):
        violation("host memory was unmapped while it was registered")
    addresses.registrations.remove(registration)
    addresses.unmap(registration.region)
    streams.drain_to_free(context)


@api("CUdeviceptr")
def cuMemHostGetDevicePointer(address, flags):
    devices.current()
    address = device_address(address)
    region = addresses.regions.find(address)
    if region is None or region.kind not in addresses.HOST_KINDS:
        raise Refused("INVALID_VALUE")
    return address


def device_address(address):
    """Translate an address in registered host memory; return any other as it is."""
    registration = addresses.registrations.find(address)
    return address - registration.start + registration.region.start if registration else address
