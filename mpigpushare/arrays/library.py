"""What mpigpushare needs of an array library, and how any array is read by its protocols."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..cuda.device import Gpu
from . import dlpack, dtypes
from .dtypes import DType
from .view import Key, Shape, View, c_strides


class Library:
    """Arrays of no known library. Subclasses add the short cuts that their library allows."""

    #: Whether a result is used on its call's stream, so that its memory can go back to a pool when it is dropped.
    pools = True
    #: Whether the library has a current stream, rather than one for each array.
    has_current_stream = False
    #: Whether programs tell its allocator of the streams that use an array. A result must then come from that.
    tracks_streams = False

    def key(self, array: Any) -> Key | None:
        """Quickly return something that is equal only for arrays with equal Views, or None."""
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
                    f"a {type(array).__name__} is not an array: it has neither DLPack, "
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

    def forget_history(self, array: Any) -> None:
        """Make an earlier call's result a plain array again, since it is about to be overwritten."""

    def root(self, array: Any) -> object | None:
        """Return the array that this one is a view of, if the library's arrays are worth mapping."""
        return None

    def memory(self, array: Any) -> object:
        """Return what keeps the array's memory, but not its root, alive."""
        return array

    def can_lose_memory(self, array: Any) -> bool:
        """Say whether the memory can be freed although what `memory` returned is held."""
        return True

    def allocator(self, dtype: DType, gpu: Gpu | None) -> Callable[[Shape], Any] | None:
        """Return a function that makes a new array of any shape on a GPU or the host, if the library can."""
        return None

    def allocating_on(self, stream: int, gpu: Gpu) -> contextlib.AbstractContextManager[object]:
        """Return a context in which new GPU arrays belong to a stream. Only for a library that `tracks_streams`."""
        raise NotImplementedError

    def wrapper(self, dtype: DType, gpu: Gpu) -> Callable[[int, Shape, int, object], Any]:
        """Return a function that makes a GPU array from its address, shape and bytes, and what keeps them.

        Only for a library that `pools` and has an `allocator`.
        """
        raise NotImplementedError

    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        """Convert a NumPy array or SharedArray, which `stream` completes, to the library's type."""
        return result


class NumPy(Library):
    def key(self, array: Any) -> Key:
        interface = array.__array_interface__
        ptr, readonly = interface["data"]
        return ptr, array.shape, interface["strides"], array.dtype, "read-only" if readonly else None  # no GPU's number

    def is_on_heap(self, array: Any) -> bool:
        base = array.base
        return base is None or (type(base) is np.ndarray and base.base is None)

    def read(self, array: Any, stream: int) -> View:
        ptr, readonly = array.__array_interface__["data"]
        return View(ptr, array.shape, array.strides, dtypes.of(array.dtype), False, readonly)

    def allocator(self, dtype: DType, gpu: Gpu | None) -> Callable[[Shape], Any]:
        return functools.partial(np.empty, dtype=dtype.numpy)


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
        return ". Every rank passes an x; away from the root of bcast or scatter it gives the shape and dtype"
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    return ". For several arrays at once, allreduce, reduce and bcast take a list" * is_many


def _from_interface(interface: dict[str, Any], on_gpu: bool, dtype: DType | None = None) -> View:
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    fields = interface.get("descr") or ()
    dtype = dtype or dtypes.of(fields if len(fields) > 1 or any(field[0] for field in fields) else interface["typestr"])
    shape = tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or c_strides(shape, dtype.itemsize)))
    ptr, readonly = interface["data"]
    return View(int(ptr or 0), shape, strides, dtype, on_gpu, bool(readonly), interface.get("stream"))
