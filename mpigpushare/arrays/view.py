"""An array reduced to what a collective needs: an address and a layout."""

import ctypes
import math
import types
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType

Shape = tuple[int, ...]
#: The bytes of a strided array's innermost run, and then the length and stride of each axis outside that, innermost
#: first. A contiguous array's is empty.
Layout = tuple[int, ...]
MAX_DIMENSIONS = 64
_FIRST_PAGE = 4096
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(_FIRST_PAGE))


class Loan:
    """An export that must end when its call is complete: JAX refuses to donate an array that has one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def end(self) -> None:
        """Nothing may read the array any more, on the CPU or on a stream."""
        self._capsule = None


class View(NamedTuple):
    ptr: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    on_gpu: bool  # as the protocol has it; sharing.exports.locate asks the pointer
    readonly: bool = False
    stream: int | None = None  # where the producer's own work on it is queued, if it says
    keep: object = None  # what must live for the address to stay valid, besides the array
    is_copy: bool = False  # made by reading the array, whose later changes it does not see

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        shape, itemsize = self.shape, self.dtype.itemsize
        if self.strides == ((itemsize,) if len(shape) == 1 else c_strides(shape, itemsize)):
            return True
        return not self.nbytes or len(self.axes()) == 1

    @property
    def plain(self) -> bool:
        """Whether kernels and ufuncs can take it as it lies."""
        return self.contiguous and self.ptr % self.dtype.alignment == 0

    @property
    def layout(self) -> Layout:
        if self.contiguous:
            return ()
        (run, _), *outer = self.axes()
        return run, *(word for axis in outer for word in axis)

    def axes(self) -> list[tuple[int, int]]:
        """Return (length, stride) of the bytes in C order, innermost first, merged where they can be."""
        axes = [(self.dtype.itemsize, 1)]
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            inner_length, inner_stride = axes[-1]
            if stride == inner_length * inner_stride:
                axes[-1] = (inner_length * length, inner_stride)
            elif length != 1:
                axes.append((length, stride))
        return axes

    def overlaps(self, other: "View") -> bool:
        """Say whether the spans from lowest to highest byte meet."""
        if not self.nbytes or not other.nbytes:
            return False
        (low, high), (other_low, other_high) = self.span(), other.span()
        return low < other_high and other_low < high

    def overlaps_itself(self) -> bool:
        reach = 0
        for stride, length in sorted((abs(stride), length) for length, stride in self.axes() if length > 1):
            if stride <= reach:
                return self.nbytes > 0
            reach += stride * (length - 1)
        return False

    def ndarray(self, keep: object = None) -> NDArray[Any]:
        """Return a NumPy array over the address, which owns nothing but `keep`."""
        return ndarray_at(self.ptr, self.shape, self.dtype.storage, self.strides, keep, self.readonly)

    def span(self) -> tuple[int, int]:
        """Return the lowest byte's address, and that after the highest."""
        reaches = [(length - 1) * stride for length, stride in self.axes()]
        return self.ptr + sum(min(r, 0) for r in reaches), self.ptr + sum(max(r, 0) for r in reaches) + 1


def c_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def contiguous_view(ptr: int, shape: Shape, dtype: DType, on_gpu: bool) -> View:
    return View(ptr, shape, c_strides(shape, dtype.itemsize), dtype, on_gpu)


def flat_at(address: int, nbytes: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a flat NumPy array over host memory, in a fifth of the time that `ndarray_at` takes."""
    return np.frombuffer(_ADDRESS_SPACE, dtype, nbytes // dtype.itemsize, address - _FIRST_PAGE)


def ndarray_at(
    ptr: int,
    shape: Shape,
    dtype: np.dtype[Any],
    strides: Shape | None = None,
    keep: object = None,
    readonly: bool = False,
) -> NDArray[Any]:
    # NumPy takes a null address, which empty arrays have, as a request for something else.
    interface = {
        "version": 3,
        "data": (ptr or 256, readonly),
        "shape": shape,
        "strides": strides,
        "typestr": dtype.str,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, keep=keep))
