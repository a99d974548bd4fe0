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
#: Blocks up to this size are cut from slabs, which are never freed.
SMALL_BYTES = 1 << 16
_SLAB_BYTES, _LEAST_BYTES = 1 << 18, 64


class PinnedBlock(NamedTuple):
    address: int
    size: int
    gpu: Gpu  # in whose context it was allocated; any may use it
    buffer: MPI.buffer


#: By size. Each operation on it is atomic.
_idle: dict[int, list[PinnedBlock]] = {}


def take(gpu: Gpu, nbytes: int) -> PinnedBlock | None:
    """Return None if the driver refuses."""
    if nbytes <= SMALL_BYTES:
        size = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)
    else:
        step = max(1 << nbytes.bit_length() >> 3, SMALL_BYTES)  # four sizes for each power of two
        size = -(-nbytes // step) * step
    try:
        return _idle[size].pop()
    except LookupError:
        _shrink()
    total = min(_SLAB_BYTES, 256 * size) if size <= SMALL_BYTES else size
    try:
        address = memory.allocate_pinned(gpu, total)
    except CudaError as error:
        _warn(str(error))
        return None
    first, *others = [
        PinnedBlock(at, size, gpu, MPI.buffer.fromaddress(at, size)) for at in range(address, address + total, size)
    ]
    _idle.setdefault(size, []).extend(others)
    return first


def give_back(block: PinnedBlock) -> None:
    _idle.setdefault(block.size, []).append(block)


def idle_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in _idle.copy().items() if size > SMALL_BYTES)


def _shrink() -> None:
    """Free what is idle beyond the bound. Only before an allocation, so that a steady state frees nothing."""
    for blocks in [blocks for size, blocks in _idle.copy().items() if size > SMALL_BYTES]:
        with contextlib.suppress(IndexError):
            while idle_bytes() > MOST_IDLE_BYTES:
                block = blocks.pop()
                waiting.for_gpu(block.gpu, None)
                memory.free_pinned(block.gpu, block.address)


@functools.cache
def _warn(reason: str) -> None:
    log.warning("MPI messages are staged in pageable memory, which is slower (%s); check the free host memory", reason)
