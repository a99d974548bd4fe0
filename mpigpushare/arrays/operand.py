"""Operand: an array as a call sees it."""

import functools
from typing import Any, Self

from . import dtypes
from .dtypes import DType
from .view import Layout, Shape, View, c_strides


class Operand:
    """This holds the array."""

    # Most arrays leave these as they are.
    strides: Shape | None = None  # unless it is contiguous
    layout: Layout = ()
    is_packed = False  # kernels and ufuncs cannot take it as it lies
    readonly = False
    is_pinned = False  # it is in host memory, on which a stream may be at work
    needs_hand_back = False  # it has a stream of its own, or has to be held, or handed back; see `Worker.hand_back`
    has_history = False
    is_of_graph = False  # a graph's pool frees and reuses its memory, so it is neither held nor mapped
    place: Any = None  # a `Place`, if the driver has been asked

    def __init__(self, array: Any, ptr: int, shape: Shape, dtype: DType, nbytes: int, on_gpu: bool) -> None:
        self.array = array
        self.ptr = ptr
        self.shape = shape
        self.dtype = dtype
        self.nbytes = nbytes
        self.on_gpu = on_gpu

    @classmethod
    def of_view(cls, array: Any, view: View) -> Self:
        operand = cls(array, view.ptr, view.shape, view.dtype, view.nbytes, view.on_gpu)
        operand.readonly = view.readonly
        operand.lay_out(None if view.contiguous else view.strides)
        return operand

    def lay_out(self, strides: Shape | None) -> None:
        """Note how the array lies, if it may be strided or unaligned."""
        self.strides = strides
        self.layout = _layout_of(self.shape, strides, self.dtype.itemsize) if strides else ()
        self.is_packed = bool(self.layout or self.ptr % self.dtype.alignment)

    @property
    def view(self) -> View:
        if self.place:
            return self.place.view  # type: ignore[no-any-return]
        strides = self.strides or c_strides(self.shape, self.dtype.itemsize)
        return View(self.ptr, self.shape, strides, self.dtype, self.on_gpu, self.readonly)

    def span(self) -> tuple[int, int]:
        """Return the lowest byte's address, and that after the highest."""
        low, high = _span_of(self.layout) if self.layout else (0, self.nbytes)
        return self.ptr + low, self.ptr + high


def view_of(layout: Layout) -> View:
    """Return the bytes of an array that has a layout, at address 0."""
    return _bytes((*layout[-2:0:-2], layout[0]), (*layout[-1:0:-2], 1))


@functools.lru_cache(1024)
def _layout_of(shape: Shape, strides: Shape, itemsize: int) -> Layout:
    return _bytes((*shape, itemsize), (*strides, 1)).layout


@functools.lru_cache(1024)
def _span_of(layout: Layout) -> tuple[int, int]:
    return view_of(layout).span()


def _bytes(shape: Shape, strides: Shape) -> View:
    return View(0, shape, strides, dtypes.BY_NAME["uint8"], False)
