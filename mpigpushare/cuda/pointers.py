"""What the driver knows about an address."""

import ctypes
import threading
from collections.abc import Callable
from typing import NamedTuple

from . import driver

# CUpointer_attribute
_MEMORY_TYPE, _BUFFER_ID, _IS_MANAGED, _DEVICE_ORDINAL, _IS_LEGACY_IPC_CAPABLE, _MEMPOOL = 2, 7, 8, 9, 10, 17
_CONTEXT, _HOST_POINTER = 1, 4
_HOST, _DEVICE = 1, 2  # CUmemorytype

_ZEROS = bytes(48)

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
        self.bytes = memoryview(self.values).cast("B")
        self.words = self.bytes.cast("Q")
        self._keys = (ctypes.c_int * count)(*attributes)
        self._slots = (ctypes.c_void_p * count)(*(ctypes.addressof(self.values) + 8 * i for i in range(count)))
        self.arguments = (count, ctypes.addressof(self._keys), ctypes.addressof(self._slots))


class _Queries(threading.local):
    """Making a query costs more than asking it."""

    def __init__(self) -> None:
        self.everything = _Query(
            _MEMORY_TYPE, _BUFFER_ID, _IS_MANAGED, _DEVICE_ORDINAL, _IS_LEGACY_IPC_CAPABLE, _MEMPOOL
        )
        self.memory_type = _Query(_MEMORY_TYPE)


_queries = _Queries()


def inspect(address: int) -> Pointer:
    """Classify an address of this process. Never ask this about memory imported from another."""
    query = _queries.everything
    query.bytes[:] = _ZEROS  # the driver writes only as much of a value as its type has
    if status := driver.entry_point("cuPointerGetAttributes")(*query.arguments, address):
        raise driver.failure("cuPointerGetAttributes", status)
    memory_type, buffer_id, managed, ordinal, exportable, pool = query.words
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


def context_of(address: int) -> int:
    """Return the context in which some memory was allocated, or 0 if it belongs to none."""
    query = _Query(_CONTEXT)
    driver.entry_point("cuPointerGetAttributes")(*query.arguments, address)
    return int(query.values[0])


def is_pageable(address: int) -> bool:
    """Say whether an address is unknown to the driver. This needs no context."""
    query = _queries.memory_type
    return not driver.entry_point("cuPointerGetAttributes")(*query.arguments, address) and not query.words[0]


def identity_test(address: int, buffer_id: int) -> Callable[[], bool]:
    """Return a quick test of whether an address still lies in the same allocation."""
    ask, query = driver.entry_point("cuPointerGetAttributes"), _Query(_BUFFER_ID)
    count, keys, slots = query.arguments
    return lambda: not ask(count, keys, slots, address) and query.words[0] == buffer_id
