"""An allocator for CuPy whose blocks are ours, so that peers can keep them mapped under its temporaries."""

import functools
import importlib
from typing import Any

from ..cuda.device import visible
from ..errors import CudaError
from ..node.segment import round_up
from . import deferred, legacy, registrations
from .memory import Holder
from .pool import BLOCK_BYTES

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, at which CuPy's pool frees its idle blocks and tries again


class _OddSizeError(Exception):
    """The pool has asked for a block of a size that few other arrays could use."""


def cupy_allocator(size: int) -> Any:
    """Allocate `size` bytes for CuPy from a pool whose blocks peers keep mapped, so that temporaries are not staged.

    The pool is separate from CuPy's default one. Its idle blocks are freed when one of its allocations runs out of
    memory, or by `Group.trim`.

    Example:
        >>> import cupy
        >>> cupy.cuda.set_allocator(mgs.cupy_allocator)  # before you allocate
    """
    pool = _pool()
    while True:
        try:
            return pool.malloc(size)
        except _OddSizeError:
            pass
        pool.malloc(_block_bytes(size))  # dropped at once, it stays in the pool, which splits it


def trim() -> None:
    """Let go of the blocks in which no array lies."""
    if _pool.cache_info().currsize:
        _pool().free_all_blocks()


@functools.cache
def _pool() -> Any:
    return importlib.import_module("cupy").cuda.MemoryPool(_allocate_block)


def _block_bytes(nbytes: int) -> int:
    """Round up to a multiple of the smallest block, and by at most an eighth more."""
    return round_up(nbytes, max(BLOCK_BYTES, 1 << max(nbytes.bit_length() - 4, 0)))


def _allocate_block(nbytes: int) -> Any:
    if nbytes != _block_bytes(nbytes):
        raise _OddSizeError
    cuda = importlib.import_module("cupy").cuda
    gpu = visible()[cuda.runtime.getDevice()]
    for is_last in (False, True):
        try:
            holder = Holder(legacy.allocate(gpu, nbytes))
            break
        except CudaError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            if is_last:
                raise cuda.runtime.CUDARuntimeError(_OUT_OF_MEMORY) from None
        registrations.sweep()
        deferred.collect(surely=True)
    return cuda.MemoryPointer(cuda.UnownedMemory(holder.memory.ptr, nbytes, holder, gpu.ordinal), 0)
