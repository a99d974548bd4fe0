"""Devices, streams, graphs and memory, as in cupy.cuda."""

# ruff: noqa: F401
from . import memory, runtime
from ._execution import Device, ExternalStream, Graph, Stream, _context, get_current_stream
from .memory import (
    BaseMemory,
    ManagedMemory,
    Memory,
    MemoryAsync,
    MemoryPointer,
    MemoryPool,
    PooledMemory,
    UnownedMemory,
    alloc,
    get_allocator,
    malloc_async,
    malloc_managed,
    set_allocator,
    using_allocator,
)
