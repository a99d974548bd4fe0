"""Device memory from CUDA's virtual memory management, shared by file descriptor."""

import os

from ..cuda import memory as cuda
from ..cuda.device import Gpu
from .deferred import Cleanup
from .ledger import Ticket, fetch_descriptor
from .memory import VMM, Memory, new_identity


def allocate(gpu: Gpu, nbytes: int) -> Memory:
    ptr, size, fd = cuda.create_virtual(gpu, max(nbytes, 1))
    cleanup = Cleanup(gpu)
    cleanup.callback(os.close, fd)
    cleanup.callback(cuda.close_virtual, gpu, ptr, size)
    memory = Memory(VMM, ptr, size, gpu, gpu.device, new_identity(), fd, device_ptr=ptr, cleanup=cleanup)
    cleanup.follow(memory)
    memory.index(ptr)
    return memory


def attach(ticket: Ticket, gpu: Gpu) -> Memory:
    fd = fetch_descriptor(ticket)
    try:
        ptr = cuda.open_virtual(gpu, fd, ticket.size)
    finally:
        os.close(fd)
    cleanup = Cleanup(gpu)
    cleanup.callback(cuda.close_virtual, gpu, ptr, ticket.size)
    return Memory(VMM, ptr, ticket.size, gpu, ticket.owner, imported=True, device_ptr=ptr, cleanup=cleanup)
