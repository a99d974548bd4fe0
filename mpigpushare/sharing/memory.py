"""One allocation or mapping of this process, and the index of them by address."""

import bisect
import itertools
import weakref
from dataclasses import dataclass, field

from ..cuda.device import Device, Gpu
from ..errors import CudaError
from . import deferred

DEVICE, VMM, HOST = "device", "vmm", "host"

new_identity = itertools.count(1).__next__
_starts: list[int] = []
_by_start: dict[int, "weakref.ref[Memory]"] = {}


@dataclass(eq=False)
class Memory:
    kind: str
    ptr: int
    size: int
    gpu: Gpu | None  # on which it is mapped
    owner: Device | None  # on which it lies
    identity: int = 0  # with the kind, never reused in the process that allocated it
    fd: int | None = None
    imported: bool = False
    device_ptr: int | None = None  # for kernels; host memory has one once it is pinned
    refusal: str | None = None  # why it could not be pinned
    cleanup: deferred.Cleanup = field(default_factory=deferred.Cleanup)
    is_open: bool = True
    holder: "weakref.ref[Holder] | None" = None
    token: bytes = b""  # the driver's IPC handle, if that was fetched in advance
    is_prompt: bool = False  # whether it is freed without a further call; then only views keep its holder

    def index(self, start: int) -> None:
        """Let `find` know this memory at one of its addresses."""
        with deferred.lock:
            if start not in _by_start:
                bisect.insort(_starts, start)
            _by_start[start] = weakref.ref(self)
        self.cleanup.callback(_forget, start)

    def kernel_address(self) -> int:
        if self.device_ptr is None:
            raise CudaError(f"this shared host memory cannot be used on the GPU: {self.refusal}")
        return self.device_ptr


class Holder:
    """Stands for the user's interest in an allocation. Registrations hold the Memory, and watch this."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        memory.holder = weakref.ref(self)


def find(address: int) -> tuple[Memory, int] | None:
    """Return the memory of ours around an address, and the offset in it."""
    with deferred.lock:
        position = bisect.bisect_right(_starts, address)
        if not position:
            return None
        start = _starts[position - 1]
        memory = _by_start[start]()
    return (memory, address - start) if memory and address < start + memory.size else None


def _forget(start: int) -> None:
    with deferred.lock:
        if _by_start.pop(start, None):
            del _starts[bisect.bisect_left(_starts, start)]
