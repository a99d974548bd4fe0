"""Parts of a call's buffers, and scratch memory, as arrays for a Group."""

import functools
from typing import Any

from ...arrays import dtypes
from ...arrays.frameworks import LIBRARIES
from ...arrays.library import Library
from ...arrays.view import Key, Shape, View, contiguous_view
from ...cuda.device import Gpu
from ...kernels import copies
from ...seam import Bytes
from ...sharing import legacy
from ...sharing.memory import Memory
from ..nests import Nest

_MOST_IDLE_BYTES = 256 << 20
_SMALLEST = 1 << 16
_BYTE = dtypes.BY_NAME["uint8"]


class Region:
    """A Group maps it or not as it would the array in which it lies."""

    __slots__ = ("array", "view")

    def __init__(self, view: View, array: Any) -> None:
        self.view, self.array = view, array

    @property
    def nbytes(self) -> int:
        return self.view.nbytes


class _Regions(Library):
    def key(self, array: Region) -> Key:
        view = array.view
        return view.ptr, view.shape, view.strides, view.dtype, view.on_gpu

    def read(self, array: Region, stream: int) -> View:
        return array.view

    def root(self, array: Region) -> object | None:
        return LIBRARIES[type(array.array)].root(array.array)

    def memory(self, array: Region) -> object:
        return LIBRARIES[type(array.array)].memory(array.array)

    def can_lose_memory(self, array: Region) -> bool:
        return LIBRARIES[type(array.array)].can_lose_memory(array.array)


LIBRARIES[Region] = _Regions()


@functools.lru_cache(1024)
def numbers(address: int, shape: Shape, dtype: str, on_gpu: bool) -> View:
    return contiguous_view(address, shape, dtypes.BY_NAME[dtype], on_gpu)


@functools.lru_cache(1024)
def nested(address: int, nest: Nest) -> Bytes:
    """Return a message on a GPU that is one nest."""
    lengths, strides = [nest.width], [1]
    for length, stride, _ in nest.axes:
        lengths.insert(0, length)
        strides.insert(0, stride)
    view = View(address + nest.offset, tuple(lengths), tuple(strides), _BYTE, True)
    return view, view.nbytes, copies.layout_of(view.axes())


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
