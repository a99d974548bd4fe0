"""GPU memory in which a blocking collective packs the messages that are not one run."""

from ..cuda.device import Gpu
from ..sharing import deferred, legacy
from ..sharing.memory import Holder, Memory

#: A larger scratch serves one call, and peers do not map it.
MOST_KEPT_BYTES = 256 << 20
_LEAST_BYTES = 2 << 20

#: One for each GPU is enough: a process is in one call through a Group at a time, which is complete on return.
_kept: dict[Gpu, Holder] = {}


def take(gpu: Gpu, nbytes: int) -> Memory:
    """Return GPU memory for the present call."""
    if (holder := _kept.get(gpu)) and nbytes <= holder.memory.size:
        return holder.memory
    if nbytes > MOST_KEPT_BYTES:
        return legacy.allocate(gpu, nbytes)
    del holder
    drop(gpu)
    deferred.collect()
    _kept[gpu] = Holder(legacy.allocate(gpu, max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)))
    return _kept[gpu].memory


def kept_bytes(gpu: Gpu) -> int:
    return holder.memory.size if (holder := _kept.get(gpu)) else 0


def drop(gpu: Gpu) -> None:
    """It is freed once the GPU's work has finished, and peers have unmapped it."""
    _kept.pop(gpu, None)
