"""Device memory shared by legacy CUDA IPC."""

from ..cuda import memory as cuda
from ..cuda import pointers
from ..cuda.device import Gpu
from .deferred import Cleanup
from .ledger import Ticket
from .memory import DEVICE, Memory


def allocate(gpu: Gpu, nbytes: int) -> Memory:
    size, cleanup = max(nbytes, 1), Cleanup(gpu)
    ptr = cuda.allocate(gpu, size)
    cleanup.callback(cuda.free, gpu, ptr)
    memory = Memory(DEVICE, ptr, size, gpu, gpu.device, device_ptr=ptr, cleanup=cleanup)
    cleanup.follow(memory)
    memory.identity = pointers.inspect(ptr).buffer_id
    memory.index(ptr)
    return memory


def around(gpu: Gpu, address: int, buffer_id: int) -> Memory:
    """Describe another library's allocation. A handle names all of it, so peers need the offset too."""
    start, size = cuda.extent(gpu, address)
    return Memory(DEVICE, start, size, gpu, gpu.device, buffer_id, device_ptr=start)


def attach(ticket: Ticket, gpu: Gpu) -> Memory:
    """Open in the context of the GPU that will use it: a mapping made under the owner's would fault."""
    ptr, cleanup = cuda.open_legacy(gpu, ticket.token), Cleanup(gpu)
    cleanup.callback(cuda.close_legacy, gpu, ptr)
    return Memory(DEVICE, ptr, ticket.size, gpu, ticket.owner, imported=True, device_ptr=ptr, cleanup=cleanup)
