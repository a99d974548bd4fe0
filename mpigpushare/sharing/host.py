"""Shared host memory. Each process pins its own mapping and gets its own address for kernels."""

import os
from collections.abc import Sequence

from ..cuda import memory as cuda
from ..cuda.device import Gpu
from ..errors import CudaError
from ..node import segment
from . import deferred
from .ledger import Ticket, fetch_descriptor
from .memory import HOST, Memory, new_identity


def allocate(nbytes: int, numa_nodes: Sequence[int | None] = ()) -> Memory:
    pages, fd = segment.create(nbytes, numa_nodes=numa_nodes)
    memory = over(pages)
    memory.identity, memory.fd = new_identity(), fd
    memory.cleanup.follow(memory).callback(os.close, fd)
    memory.index(memory.ptr)
    return memory


def attach(ticket: Ticket) -> Memory:
    memory = over(segment.adopt(fetch_descriptor(ticket)))
    memory.imported = True
    return memory


def over(pages: segment.Segment, nbytes: int = 0) -> Memory:
    """Describe a segment, or its first whole pages."""
    memory = Memory(HOST, pages.address, nbytes or pages.size, None, None)
    memory.cleanup.callback(lambda: pages)  # keeps them mapped until they are unpinned
    return memory


def pin(memory: Memory, gpu: Gpu) -> bool:
    """Make the memory usable by kernels. If that is refused it still serves the CPU, and keeps the reason."""
    with deferred.lock:
        if memory.device_ptr is None:
            try:
                address = cuda.register(gpu, memory.ptr, memory.size)
            except CudaError as error:
                memory.refusal = f"the driver refused to pin it ({error}); check the limit on locked memory"
                return False
            memory.gpu, memory.device_ptr, memory.refusal = gpu, address, None
            memory.cleanup.gpus.add(gpu)
            memory.cleanup.callback(cuda.unregister, gpu, memory.ptr)
            if address != memory.ptr:
                memory.index(address)
    return True
