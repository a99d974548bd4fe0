"""Allocating, exporting and mapping memory, which we do in the given GPU's primary context."""

import contextlib
import os
from typing import Any

from . import contexts, driver
from .device import Gpu

_LAZY_PEER_ACCESS = 1
_PORTABLE_AND_MAPPED = 3


def allocate(gpu: Gpu, nbytes: int) -> int:
    return int(gpu.call("cuMemAlloc", nbytes))


def free(gpu: Gpu, address: int) -> None:
    gpu.release("cuMemFree", address)


def allocate_pinned(gpu: Gpu, nbytes: int) -> int:
    """Allocate private host memory that every GPU can copy to and from."""
    return int(gpu.call("cuMemHostAlloc", nbytes, _PORTABLE_AND_MAPPED))


def free_pinned(gpu: Gpu, address: int) -> None:
    gpu.release("cuMemFreeHost", address)


def extent(gpu: Gpu, address: int) -> tuple[int, int]:
    """Return the start and size of the allocation around an address."""
    with _in_context_of(gpu, address):
        start, size = driver.call("cuMemGetAddressRange", address)
    return int(start), int(size)


def export_legacy(gpu: Gpu, start: int) -> bytes:
    with _in_context_of(gpu, start):
        return driver.handle_bytes(driver.call("cuIpcGetMemHandle", start))


def open_legacy(gpu: Gpu, token: bytes) -> int:
    """Map another process's allocation, enabling peer access until its last mapping closes."""
    return int(gpu.call("cuIpcOpenMemHandle", driver.handle_from("CUipcMemHandle", token), _LAZY_PEER_ACCESS))


def close_legacy(gpu: Gpu, start: int) -> None:
    gpu.release("cuIpcCloseMemHandle", start)


def create_virtual(gpu: Gpu, nbytes: int) -> tuple[int, int, int]:
    """Allocate exportable VMM memory. Return its address, its rounded size and its descriptor."""
    cu = driver.bindings()
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _by_descriptor()
    _locate(properties, gpu)
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    granularity = int(gpu.call("cuMemGetAllocationGranularity", properties, minimum))
    size = -(-nbytes // granularity) * granularity
    handle = gpu.call("cuMemCreate", size, properties, 0)
    try:
        with contextlib.ExitStack() as undo:
            fd = int(gpu.call("cuMemExportToShareableHandle", handle, _by_descriptor(), 0))
            undo.callback(os.close, fd)
            os.set_inheritable(fd, False)
            address = _map(gpu, handle, size)
            undo.pop_all()
            return address, size, fd
    finally:
        gpu.call("cuMemRelease", handle)  # the mapping and the descriptor keep the memory


def open_virtual(gpu: Gpu, fd: int, size: int) -> int:
    handle = gpu.call("cuMemImportFromShareableHandle", fd, _by_descriptor())
    try:
        return _map(gpu, handle, size)
    finally:
        gpu.call("cuMemRelease", handle)


def close_virtual(gpu: Gpu, address: int, size: int) -> None:
    gpu.release("cuMemUnmap", address, size)
    gpu.release("cuMemAddressFree", address, size)


def register(gpu: Gpu, address: int, size: int) -> int:
    """Pin whole pages of host memory and return their address for kernels."""
    gpu.call("cuMemHostRegister", address, size, _PORTABLE_AND_MAPPED)
    try:
        return int(gpu.call("cuMemHostGetDevicePointer", address, 0))
    except BaseException:
        unregister(gpu, address)
        raise


def unregister(gpu: Gpu, address: int) -> None:
    gpu.release("cuMemHostUnregister", address)


def _in_context_of(gpu: Gpu, address: int) -> contextlib.AbstractContextManager[None]:
    return driver.pushed(contexts.foreign_owner(gpu, address) or gpu.context)


def _by_descriptor() -> Any:
    return driver.bindings().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _locate(description: Any, gpu: Gpu) -> None:
    description.location.type = driver.bindings().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = gpu.ordinal


def _map(gpu: Gpu, handle: Any, size: int) -> int:
    cu = driver.bindings()
    access = cu.CUmemAccessDesc()
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _locate(access, gpu)
    with contextlib.ExitStack() as undo:
        address = int(gpu.call("cuMemAddressReserve", size, 0, 0, 0))
        undo.callback(gpu.call, "cuMemAddressFree", address, size)
        gpu.call("cuMemMap", address, size, 0, handle, 0)
        undo.callback(gpu.call, "cuMemUnmap", address, size)
        gpu.call("cuMemSetAccess", address, size, [access], 1)
        undo.pop_all()
    return address
