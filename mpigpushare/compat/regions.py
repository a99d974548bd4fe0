"""A part of a call's buffer, or of scratch memory, as an array for a Group."""

from typing import Any

from ..arrays.dtypes import DType
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.operand import Operand
from ..arrays.view import Shape, View, contiguous_view
from ..cuda.device import Gpu
from .buffers import GpuArray


class Region:
    """A Group maps it or not as it would the array in which it lies. Without a `buffer` it lies in the scratch."""

    def __init__(self, buffer: GpuArray | None, address: int, shape: Shape, dtype: DType, nbytes: int) -> None:
        self.buffer, self.address, self.shape = buffer, address, shape
        self.dtype, self.nbytes = dtype, nbytes

    @property
    def array(self) -> Any:
        return self.buffer and self.buffer.array


class Refusal:
    """Stands for an array that this rank could not pack, so that the Group raises on every rank."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Regions(Library):
    is_known = frees_in_order = True  # the calls that make one wait for their work

    def glance(self, array: Region, ordinal: int) -> Operand | None:
        if not array.nbytes or (array.buffer and not array.buffer.is_plain):
            return None
        operand = Operand(array, array.address, array.shape, array.dtype, array.nbytes, True)
        if array.address % array.dtype.itemsize:
            operand.lay_out(None)
        return operand

    def read(self, array: Region, stream: int) -> View:
        view = contiguous_view(array.address, array.shape, array.dtype, True)
        return view._replace(readonly=array.buffer.readonly, keep=array.buffer.keep) if array.buffer else view

    def current_stream(self, array: Region, gpu: Gpu) -> None:
        return None

    def root(self, array: Region) -> object | None:
        return LIBRARIES[type(array.array)].root(array.array)

    def memory(self, array: Region) -> object:
        return LIBRARIES[type(array.array)].memory(array.array)

    def bytes_held(self, array: Region) -> int:
        return LIBRARIES[type(array.array)].bytes_held(array.array)

    def can_lose_memory(self, array: Region) -> bool:
        return LIBRARIES[type(array.array)].can_lose_memory(array.array)


class _Refusals(Library):
    def read(self, array: Refusal, stream: int) -> View:
        raise array.error


LIBRARIES[Region], LIBRARIES[Refusal] = _Regions(), _Refusals()
