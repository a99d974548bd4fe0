"""Where the bytes of a direct call lie: in its buffers, or in scratch memory."""

import functools

from ...arrays import dtypes
from ...arrays.view import Shape, View, contiguous_view
from ...cuda.device import Gpu
from ...seam import Bytes
from ...sharing import legacy
from ...sharing.memory import Memory
from ..nests import Nest
from ..regions import Region

_MOST_IDLE_BYTES = 256 << 20
_SMALLEST = 1 << 16
_BYTE = dtypes.BY_NAME["uint8"]


def numbers(array: object, address: int, shape: Shape, dtype: str, on_gpu: bool) -> Region:
    """Return a contiguous part of an array."""
    return Region(contiguous_view(address, shape, dtypes.BY_NAME[dtype], on_gpu), array)


@functools.lru_cache(1024)
def nested(address: int, nest: Nest) -> Bytes:
    """Return a message on a GPU that is one nest."""
    lengths, strides = [nest.width], [1]
    for length, stride, _ in nest.axes:
        lengths.insert(0, length)
        strides.insert(0, stride)
    view = View(address + nest.offset, tuple(lengths), tuple(strides), _BYTE, True)
    return view, view.nbytes, view.layout


def flat(address: int, nbytes: int, on_gpu: bool) -> Bytes:
    return contiguous_view(address, (nbytes,), _BYTE, on_gpu), nbytes, ()


_idle: list[Memory] = []


def take_scratch(gpu: Gpu, nbytes: int) -> Memory:
    """Return device memory for a message that is packed."""
    size = max(1 << (nbytes - 1).bit_length(), _SMALLEST) if nbytes <= _MOST_IDLE_BYTES else nbytes
    for index, memory in enumerate(_idle):
        if memory.size == size and memory.gpu is gpu:
            return _idle.pop(index)
    return legacy.allocate(gpu, size)


def give_back(scratch: Memory) -> None:
    _idle.append(scratch)
    while sum(memory.size for memory in _idle) > _MOST_IDLE_BYTES:
        del _idle[0]
