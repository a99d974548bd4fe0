"""What mpigpushare needs of an array library, and how any array is read by its protocols."""

import contextlib
import ctypes
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..cuda import pointers
from ..cuda.device import Gpu
from . import dlpack, dtypes
from .dtypes import ALIGNMENT, DType
from .operand import Operand
from .view import Shape, View, c_strides


class Library:
    """Arrays of no known library. Subclasses add the short cuts that their library allows."""

    #: Whether the library has a current stream, rather than one for each array.
    has_current_stream = False
    #: Whether an array may be freed while work on it is queued. Else it is held until that has finished.
    frees_in_order = False
    #: Whether a result is used only on its call's stream, or on streams that the program has put behind that.
    stays_on_stream = True
    #: Whether programs tell its allocator of the streams that use an array. A result must then come from that.
    tracks_streams = False
    #: Whether its arrays always lie in a primary context, and share one stream in a call.
    is_known = False
    #: Whether `read` may queue work on its stream.
    orders_streams = True
    #: Whether it has `needs_gradient`.
    has_gradients = False
    #: Whether it has `empty`.
    allocates = False

    def glance(self, array: Any, ordinal: int) -> Operand | None:
        """Describe an array that has memory, surely pageable or on this GPU, unless it takes `read` to do so."""
        return None

    def run_on_gpu(self, array: Any) -> tuple[int, int, DType, int] | None:
        """Return the address, bytes, dtype and GPU of a writable array that is one run of the library's own memory."""
        return None

    def read(self, array: Any, stream: int) -> View:
        if hasattr(array, "__dlpack__"):
            return dlpack.read(array, stream)
        if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
            return _from_interface(interface, on_gpu=True)
        if not hasattr(array, "__array_interface__"):
            try:
                array = memoryview(array)
            except TypeError:
                raise TypeError(
                    f"this {type(array).__name__} is not an array: it has neither DLPack, "
                    "__cuda_array_interface__, __array_interface__ nor the buffer protocol" + _hint(array)
                ) from None
        host = np.asarray(array)
        view = _from_interface(host.__array_interface__, on_gpu=False, dtype=dtypes.of(host.dtype))
        return view._replace(keep=host, readonly=view.readonly or isinstance(array, np.generic))

    def current_stream(self, array: Any, gpu: Gpu) -> Callable[[], int] | None:
        """Return a function that gives the stream on which the library would now work on such an array."""
        interface = None if hasattr(array, "__dlpack__") else getattr(array, "__cuda_array_interface__", None)
        stream = interface and interface.get("stream")
        return (lambda: int(stream)) if stream else None

    def is_on_heap(self, array: Any) -> bool:
        """Say whether the array surely lies in host memory that its library has allocated."""
        return False

    def foreign_address(self, array: Any) -> int:
        """Return the array's address if its library may have a context of its own that is not current; else 0."""
        interface = getattr(array, "__cuda_array_interface__", None) if type(self) is Library else None
        return int(interface["data"][0] or 0) if interface else 0

    def needs_gradient(self, array: Any) -> bool:
        """Say whether autograd has to record what is done with the array."""
        return False

    def is_result_with_history(self, array: Any) -> bool:
        """Say whether the array is read-only just because autograd has recorded that a call made it."""
        return False

    def forget_history(self, array: Any) -> None:
        """Make such an array a plain one again, since it has been overwritten."""

    def root(self, array: Any) -> object | None:
        """Return the array that this one is a view of, if the library's arrays are worth mapping."""
        return None

    def memory(self, array: Any) -> object:
        """Return what keeps the array's memory, but not its root, alive."""
        return array

    def bytes_held(self, array: Any) -> int:
        """Return how much `memory` keeps. Only if the array has a `root`."""
        return int(array.nbytes)

    def can_lose_memory(self, array: Any) -> bool:
        """Say whether the memory can be freed although what `memory` returned is held."""
        return True

    def has_views(self, array: Any) -> bool:
        """Say whether `first_rows` works."""
        return hasattr(array, "__getitem__")

    def first_rows(self, array: Any, rows: int) -> Any:
        return array[:rows]

    def are_of_graphs(self, arrays: Sequence[Any]) -> list[bool]:
        """Say for each of some GPU arrays whether it may have been allocated for a CUDA graph."""
        return [False for _ in arrays]

    def empty(self, shape: Shape, dtype: DType, gpu: Gpu | None) -> Any:
        """Return a new array on the host, or on a GPU whose context is current."""
        raise NotImplementedError

    def allocating_on(self, stream: int, gpu: Gpu) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the arrays of `empty` belong to a stream. Only if it `tracks_streams`."""
        raise NotImplementedError

    def record_stream(self, array: Any, stream: int, gpu: Gpu) -> None:
        """Tell the allocator that an array is used on another stream than its own, if it `tracks_streams`."""

    def wrap(self, ptr: int, shape: Shape, dtype: DType, gpu: Gpu, keep: object) -> Any:
        """Return a GPU array over memory that `keep` keeps, or None if it takes `adopt` to make one."""
        return None

    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        """Convert a NumPy array or SharedArray, which `stream` completes, to the library's type."""
        return result


class NumPy(Library):
    is_known = frees_in_order = allocates = True
    orders_streams = False

    def glance(self, array: Any, ordinal: int) -> Operand | None:
        try:
            ptr = ctypes.addressof(ctypes.c_char.from_buffer(array))  # a fifth of the time of `__array_interface__`
        except (TypeError, ValueError):  # it is strided, read-only or empty
            return None
        if ordinal >= 0 and not pointers.is_pageable(ptr):
            return None
        operand = Operand(array, ptr, array.shape, dtypes.of_numpy(array.dtype), array.nbytes, False)
        if ptr % ALIGNMENT:
            operand.lay_out(None)
        return operand

    def current_stream(self, array: Any, gpu: Gpu) -> None:
        return None

    def is_on_heap(self, array: Any) -> bool:
        base = array.base
        return base is None or (type(base) is np.ndarray and base.base is None)

    def read(self, array: Any, stream: int) -> View:
        ptr, readonly = array.__array_interface__["data"]
        return View(ptr, array.shape, array.strides, dtypes.of(array.dtype), False, readonly)

    def empty(self, shape: Shape, dtype: DType, gpu: Gpu | None) -> Any:
        return np.empty(shape, dtype.numpy)


class Masked(Library):
    def read(self, array: Any, stream: int) -> View:
        raise TypeError(
            "a masked array is not supported, since its hidden values would count; pass x.filled(value) with a "
            "value that does no harm, or x.data and the mask as two arrays"
        )


def stream_handle(stream: Any) -> int:
    """Accept a stream of CuPy, PyTorch, Numba or cuda.core, or a raw handle."""
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if not hasattr(stream, "__index__") or operator.index(stream) < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return operator.index(stream)


def _hint(value: object) -> str:
    if value is None:
        return ". Every rank passes an x; away from the root of bcast, scatter or scatterv it gives the shape and dtype"
    if isinstance(value, int | float | complex):
        return ". Only ordinary calls of allreduce, reduce, scan and exscan take a number; pass numpy.array(number)"
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    return ". For several arrays at once, the ragged calls, allreduce, reduce and bcast take a list" if is_many else ""


def _from_interface(interface: dict[str, Any], on_gpu: bool, dtype: DType | None = None) -> View:
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    fields = interface.get("descr") or ()
    dtype = dtype or dtypes.of(fields if len(fields) > 1 or any(field[0] for field in fields) else interface["typestr"])
    shape = tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or c_strides(shape, dtype.itemsize)))
    ptr, readonly = interface["data"]
    return View(int(ptr or 0), shape, strides, dtype, on_gpu, bool(readonly), interface.get("stream"))
