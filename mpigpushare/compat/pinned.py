"""A pool of pinned host memory. Allocating it takes milliseconds, and freeing it waits for the whole GPU."""

import contextlib
import functools
from typing import NamedTuple

from mpi4py import MPI

from ..cuda import memory
from ..cuda.device import Gpu
from ..errors import CudaError
from ..node import waiting
from ..settings import log

MOST_IDLE_BYTES = 1 << 30
SMALLEST = 1 << 16


class Block(NamedTuple):
    address: int
    size: int
    gpu: Gpu  # in whose context it was allocated; any may use it
    buffer: MPI.buffer


#: By size. Each operation on it is atomic.
_idle: dict[int, list[Block]] = {}


def take(gpu: Gpu, nbytes: int) -> Block | None:
    """Return None if the driver refuses."""
    if nbytes <= SMALLEST:
        size = SMALLEST
    else:
        step = max(1 << nbytes.bit_length() >> 3, SMALLEST)  # four sizes for each power of two
        size = -(-nbytes // step) * step
    try:
        return _idle[size].pop()
    except LookupError:
        _shrink()
    try:
        address = memory.allocate_pinned(gpu, size)
    except CudaError as error:
        _warn(str(error))
        return None
    return Block(address, size, gpu, MPI.buffer.fromaddress(address, size))


def give_back(block: Block) -> None:
    _idle.setdefault(block.size, []).append(block)


def idle_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in _idle.copy().items())


def _shrink() -> None:
    """Free what is idle beyond the bound. Only before an allocation, so that a steady state frees nothing."""
    for blocks in list(_idle.values()):
        with contextlib.suppress(IndexError):
            while idle_bytes() > MOST_IDLE_BYTES:
                block = blocks.pop()
                waiting.for_gpu(block.gpu, None)
                memory.free_pinned(block.gpu, block.address)


@functools.cache
def _warn(reason: str) -> None:
    log.warning("MPI messages are staged in pageable memory, which is slower (%s); check the free host memory", reason)
