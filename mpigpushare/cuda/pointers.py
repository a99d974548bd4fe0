"""What the driver knows about an address."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from . import driver

# CUpointer_attribute
_MEMORY_TYPE, _BUFFER_ID, _IS_MANAGED, _DEVICE_ORDINAL, _IS_LEGACY_IPC_CAPABLE, _MEMPOOL = 2, 7, 8, 9, 10, 17
_HOST_POINTER = 4
_HOST, _DEVICE = 1, 2  # CUmemorytype

PAGEABLE = "ordinary host memory"
PINNED = "pinned host memory"
MANAGED = "managed memory"
POOLED = "memory of a stream-ordered (async) pool"
VIRTUAL = "virtual-memory-managed memory (such as PyTorch's expandable segments)"
PLAIN = "device memory"


class Pointer(NamedTuple):
    kind: str
    ordinal: int | None  # None for memory that belongs to no one GPU
    buffer_id: int


class _Query:
    def __init__(self, *attributes: int) -> None:
        count = len(attributes)
        self.values = (ctypes.c_uint64 * count)()
        self._keys = (ctypes.c_int * count)(*attributes)
        self._slots = (ctypes.c_void_p * count)(*(ctypes.addressof(self.values) + 8 * i for i in range(count)))
        self.arguments = (count, ctypes.addressof(self._keys), ctypes.addressof(self._slots))


def inspect(address: int) -> Pointer:
    """Classify an address of this process. Never ask this about memory imported from another."""
    query = _Query(_MEMORY_TYPE, _BUFFER_ID, _IS_MANAGED, _DEVICE_ORDINAL, _IS_LEGACY_IPC_CAPABLE, _MEMPOOL)
    if status := driver.entry_point("cuPointerGetAttributes")(*query.arguments, address):
        raise driver.failure("cuPointerGetAttributes", status)
    memory_type, buffer_id, managed, ordinal, exportable, pool = query.values
    if managed:
        return Pointer(MANAGED, None, buffer_id)
    if memory_type != _DEVICE:
        return Pointer(PINNED if memory_type == _HOST else PAGEABLE, None, buffer_id)
    return Pointer(PLAIN if exportable else POOLED if pool else VIRTUAL, ordinal, buffer_id)


def host_address(address: int) -> int:
    """Return the CPU's address for pinned memory, which may differ from the kernels'."""
    query = _Query(_HOST_POINTER)
    driver.entry_point("cuPointerGetAttributes")(*query.arguments, address)
    return int(query.values[0]) or address


def identity_test(address: int, buffer_id: int) -> Callable[..., bool]:
    """Return a quick test, which ignores its arguments, of whether an address still lies in the same allocation."""
    return _test(address, _BUFFER_ID, buffer_id)


def pageable_test(address: int) -> Callable[..., bool]:
    """Return a test of the same form, of whether an address is still unknown to the driver. It needs no context."""
    return _test(address, _MEMORY_TYPE, 0)


def _test(address: int, attribute: int, value: int) -> Callable[..., bool]:
    ask, query = driver.entry_point("cuPointerGetAttributes"), _Query(attribute)
    count, keys, slots = query.arguments
    return lambda *_: not ask(count, keys, slots, address) and query.values[0] == value
