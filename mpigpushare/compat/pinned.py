"""A pool of pinned host memory. Allocating it takes milliseconds, and freeing it waits for the whole GPU."""

import collections
import functools
import threading
from typing import NamedTuple

from ..cuda import memory
from ..cuda.device import Gpu
from ..errors import CudaError
from ..node import waiting
from ..settings import log

MOST_IDLE_BYTES = 1 << 30
_SMALLEST = 1 << 16


class Block(NamedTuple):
    address: int
    size: int
    gpu: Gpu  # in whose context it was allocated; any may use it


_lock = threading.Lock()
_idle: collections.deque[Block] = collections.deque()  # the longest unused first


def take(gpu: Gpu, nbytes: int) -> Block | None:
    """Return None if the driver refuses."""
    step = max(1 << nbytes.bit_length() >> 3, _SMALLEST)  # four sizes for each power of two
    size = -(-nbytes // step) * step
    with _lock:
        for block in reversed(_idle):
            if block.size == size:
                _idle.remove(block)
                return block
    _shrink()
    try:
        return Block(memory.allocate_pinned(gpu, size), size, gpu)
    except CudaError as error:
        _warn(str(error))
        return None


def give_back(block: Block) -> None:
    with _lock:
        _idle.append(block)


def _shrink() -> None:
    """Only before an allocation, so that a program's steady state frees nothing."""
    surplus = []
    with _lock:
        idle = sum(block.size for block in _idle)
        while idle > MOST_IDLE_BYTES:
            surplus.append(_idle.popleft())
            idle -= surplus[-1].size
    for block in surplus:
        waiting.for_gpu(block.gpu, None)
        memory.free_pinned(block.gpu, block.address)


@functools.cache
def _warn(reason: str) -> None:
    log.warning("MPI messages are staged in pageable memory, which is slower (%s); check the free host memory", reason)
