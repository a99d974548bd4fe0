"""The libraries known by name. None is imported before one of its arrays has been seen."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..cuda import pointers, streams
from ..cuda.device import Gpu, visible
from . import activity, dlpack, dtypes
from .dtypes import ALIGNMENT, DType
from .library import Library, Masked, NumPy
from .operand import Operand
from .view import Loan, Shape, View

#: An attribute of the autograd nodes of our calls.
HISTORY = "mpigpushare_call"

_UNTRACEABLE = (
    "this call cannot be traced by JAX. Under jit, grad and vmap, use the Group's collectives of fixed shape, "
    "sendrecv or exchange"
)


class CuPy(Library):
    is_known = has_current_stream = frees_in_order = allocates = True
    orders_streams = False

    def __init__(self) -> None:
        self._cupy = cupy = sys.modules["cupy"]
        get = cupy.cuda.get_current_stream
        self._sources = functools.cache(lambda ordinal: lambda: get(ordinal).ptr)
        self._unowned = cupy.cuda.UnownedMemory

    def glance(self, array: Any, ordinal: int) -> Operand | None:
        data = array.data
        if data.device_id != ordinal or type(data.mem) is self._unowned or not (nbytes := array.nbytes):
            return None
        operand = Operand(array, data.ptr, array.shape, dtypes.of_numpy(array.dtype), nbytes, True)
        if not array._c_contiguous or data.ptr % ALIGNMENT:  # `flags` would take as long as all the rest
            operand.lay_out(array.strides)
        return operand

    def run_on_gpu(self, array: Any) -> tuple[int, int, DType, int] | None:
        data = array.data
        if not array._c_contiguous or type(data.mem) is self._unowned or data.device_id < 0:
            return None
        return data.ptr, array.nbytes, dtypes.of_numpy(array.dtype), data.device_id

    def read(self, array: Any, stream: int) -> View:
        return View(array.data.ptr, array.shape, array.strides, dtypes.of(array.dtype), True)

    def current_stream(self, array: Any, gpu: Gpu) -> Callable[[], int]:
        return self._sources(gpu.ordinal)

    def root(self, array: Any) -> object:
        base = array.base
        return array if base is None else base

    def memory(self, array: Any) -> object:
        return array.data

    def bytes_held(self, array: Any) -> int:
        return max(int(array.data.mem.size), int(array.nbytes))

    def can_lose_memory(self, array: Any) -> bool:
        return isinstance(array.data.mem, self._unowned)

    def are_of_graphs(self, arrays: Sequence[Any]) -> list[bool]:
        return [isinstance(each.data.mem, self._cupy.cuda.MemoryAsync) for each in arrays]

    def empty(self, shape: Shape, dtype: DType, gpu: Gpu | None) -> Any:
        return self._cupy.ndarray(shape, dtype.numpy) if gpu else np.empty(shape, dtype.numpy)

    def wrap(self, ptr: int, shape: Shape, dtype: DType, gpu: Gpu, keep: object) -> Any:
        memory = self._unowned(ptr, math.prod(shape) * dtype.itemsize, keep, gpu.ordinal)
        return self._cupy.ndarray(shape, dtype.numpy, self._cupy.cuda.MemoryPointer(memory, 0))


class PyTorch(Library):
    is_known = has_current_stream = has_gradients = frees_in_order = tracks_streams = allocates = True
    orders_streams = False

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._sources = functools.cache(self._source)

    def glance(self, array: Any, ordinal: int) -> Operand | None:
        on_gpu = array.is_cuda
        is_here = array.get_device() == ordinal if on_gpu else array.is_cpu
        if not is_here or array.layout is not self._torch.strided or array.is_conj() or array.is_neg():
            return None
        ptr, nbytes, dtype = array.data_ptr(), array.nbytes, dtypes.of_torch(array.dtype)
        if not ptr or not nbytes or not (on_gpu or ordinal < 0 or pointers.is_pageable(ptr)):
            return None
        operand = Operand(array, ptr, tuple(array.shape), dtype, nbytes, on_gpu)
        operand.readonly = array.requires_grad
        if not array.is_contiguous() or ptr % ALIGNMENT:
            operand.lay_out(tuple([stride * dtype.itemsize for stride in array.stride()]))
        return operand

    def run_on_gpu(self, array: Any) -> tuple[int, int, DType, int] | None:
        seen = array.is_cuda and self.glance(array, ordinal := array.get_device())
        return (seen.ptr, seen.nbytes, seen.dtype, ordinal) if seen and not seen.layout and not seen.readonly else None

    def read(self, array: Any, stream: int) -> View:
        if array.layout is not self._torch.strided or array.device.type not in ("cpu", "cuda"):
            raise TypeError(
                f"only dense tensors on the CPU or a CUDA GPU are supported, not {array.layout} on {array.device}"
            )
        dtype, readonly, copy, producer = dtypes.of(array.dtype), array.requires_grad, None, None
        if array.is_conj() or array.is_neg():
            copy = array = array.detach().resolve_conj().resolve_neg()
            readonly = True
            producer = (self._torch.cuda.current_stream(array.device).cuda_stream or 1) if array.is_cuda else None
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        view = View(array.data_ptr(), tuple(array.shape), strides, dtype, array.is_cuda, readonly)
        return view if copy is None else view._replace(stream=producer, keep=copy, is_copy=True)

    def current_stream(self, array: Any, gpu: Gpu) -> Callable[[], int] | None:
        return self._sources(gpu) if array.is_cuda else None

    def _source(self, gpu: Gpu) -> Callable[[], int]:
        if raw := getattr(self._torch._C, "_cuda_getCurrentRawStream", None):  # thirty times quicker
            return functools.partial(raw, gpu.ordinal)
        return lambda: self._torch.cuda.current_stream(gpu.ordinal).cuda_stream

    def needs_gradient(self, array: Any) -> bool:
        return bool(array.requires_grad and self._torch.is_grad_enabled())

    def is_result_with_history(self, array: Any) -> bool:
        return hasattr(array.grad_fn, HISTORY) and not array.is_conj() and not array.is_neg()

    def forget_history(self, array: Any) -> None:
        if self._torch.is_grad_enabled():  # else it stays, as after PyTorch's own writes
            array.detach_()

    def root(self, array: Any) -> object:
        base = array._base
        return array if base is None else base

    def memory(self, array: Any) -> object:
        return array.untyped_storage()

    def bytes_held(self, array: Any) -> int:
        return int(array.untyped_storage().nbytes())

    def are_of_graphs(self, arrays: Sequence[Any]) -> list[bool]:
        cuda = self._torch.cuda
        if cuda.get_allocator_backend() != "native":
            return [True for _ in arrays]
        private = [each for each in cuda.memory_snapshot() if any(each["segment_pool_id"])]
        spans = [range(each["address"], each["address"] + each["total_size"]) for each in private]
        return [any(array.data_ptr() in span for span in spans) for array in arrays]

    def empty(self, shape: Shape, dtype: DType, gpu: Gpu | None) -> Any:
        torch = self._torch
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=gpu.ordinal if gpu else "cpu")

    @contextlib.contextmanager
    def allocating_on(self, stream: int, gpu: Gpu) -> Iterator[None]:
        with self._torch.cuda.device(gpu.ordinal), self._torch.cuda.stream(self._stream(stream, gpu)):
            yield
        if stream == streams.PER_THREAD_DEFAULT:  # which PyTorch cannot tell from that of another thread
            streams.order(gpu, streams.LEGACY_DEFAULT, stream)

    def record_stream(self, array: Any, stream: int, gpu: Gpu) -> None:
        if array.is_cuda:
            array.record_stream(self._stream(stream, gpu))

    def _stream(self, handle: int, gpu: Gpu) -> Any:
        cuda, is_default = self._torch.cuda, handle <= streams.PER_THREAD_DEFAULT
        return cuda.default_stream(gpu.ordinal) if is_default else cuda.ExternalStream(handle, gpu.ordinal)


class Jax(Library):
    """It is not `is_known`, since `jax_calls` has to see a call on a constant of a function that is being traced."""

    stays_on_stream = False

    def glance(self, array: Any, ordinal: int) -> None:
        if activity.is_tracing():  # even on a constant, the call would be left out of the function's runs
            raise TypeError(_UNTRACEABLE)

    def current_stream(self, array: Any, gpu: Gpu) -> None:
        return None

    def read(self, array: Any, stream: int) -> View:
        view = super().read(array, stream)
        return view._replace(readonly=True, keep=Loan(view.keep))  # its DLPack export cannot say that it is read-only

    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        jax = sys.modules["jax"]
        if isinstance(result, np.ndarray):
            return jax.device_put(result, like.device)
        is_complete = streams.is_idle(visible()[result.__dlpack_device__()[1]], stream)  # as after the end of a Loan
        return jax.numpy.from_dlpack(result if is_complete else _Pending(result, stream))


class Tracers(Jax):
    """Those that `jax_calls` has not taken."""

    def read(self, array: Any, stream: int) -> View:
        raise TypeError(_UNTRACEABLE)


class Numba(Library):
    is_known = frees_in_order = True  # as far as for its own kernels, which hold no array either
    orders_streams = False

    def glance(self, array: Any, ordinal: int) -> Operand | None:
        """Making its interface takes longer than the rest of a small call."""
        if (
            not hasattr(array, "device_ctypes_pointer")
            or not (nbytes := int(array.nbytes))
            or not array.is_c_contiguous()
        ):
            return None
        ptr = array.device_ctypes_pointer.value
        if (found := pointers.inspect(ptr)).kind != pointers.PLAIN or found.ordinal != ordinal or ptr % ALIGNMENT:
            return None
        return Operand(array, ptr, tuple(array.shape), dtypes.of_numpy(array.dtype), nbytes, True)

    def root(self, array: Any) -> object:
        return array

    def memory(self, array: Any) -> object:
        return getattr(array, "gpu_data", array)

    def current_stream(self, array: Any, gpu: Gpu) -> Callable[[], int]:
        handle = (
            int(getattr(array, "stream", 0) or 0) or streams.LEGACY_DEFAULT
        )  # its interface takes ten times as long
        return lambda: handle

    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        if isinstance(result, np.ndarray):
            return result
        cuda = sys.modules["numba.cuda"]
        interface = {**result.__cuda_array_interface__, "stream": stream if stream > 1 else None}
        adopted = cuda.from_cuda_array_interface(interface, owner=result, sync=False)
        adopted.dtype = like.dtype  # it does not read a record's fields from the interface
        return adopted


class ArrayApi(Library):
    """Any other library that follows the array API standard."""

    stays_on_stream = False

    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        pending = result if isinstance(result, np.ndarray) else _Pending(result, stream)
        return like.__array_namespace__().from_dlpack(pending)


class Lists(Library):
    """Lists and tuples of arrays, which some collectives take. They are not arrays themselves."""

    has_gradients = True

    def needs_gradient(self, array: Any) -> bool:
        kinds = {kind for kind in set(map(type, array)) if LIBRARIES[kind].has_gradients}
        return bool(kinds) and any(LIBRARIES[type(each)].needs_gradient(each) for each in array)

    def memory(self, array: Any) -> object:
        return [keeper(each) for each in array]

    def first_rows(self, array: Any, rows: int) -> Any:
        return [LIBRARIES[type(each)].first_rows(each, rows) for each in array]

    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        return [LIBRARIES[type(x)].adopt(each, x, stream) for each, x in zip(result, like, strict=True)]


class _Pending:
    """Hands a GPU array to a DLPack consumer, whose stream is made to wait for the one that completes it."""

    def __init__(self, array: Any, stream: int) -> None:
        self._array, self._stream = array, stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        device, ordinal = self.__dlpack_device__()
        if device == dlpack.CUDA and stream != -1:
            streams.order(visible()[ordinal], self._stream, stream or streams.LEGACY_DEFAULT)
        return self._array.__dlpack__(stream=stream, **options)


class _Libraries(dict[type, Library]):
    """The library of each array type."""

    def __missing__(self, kind: type) -> Library:
        bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
        packages = {package for package, _ in bases}
        library: type[Library] = Library
        if issubclass(kind, np.ndarray):
            library = Masked if ("numpy", "MaskedArray") in bases else NumPy
        elif issubclass(kind, list | tuple):
            library = Lists
        elif ("cupy", "ndarray") in bases:
            library = CuPy
        elif ("torch", "Tensor") in bases:
            library = PyTorch
        elif packages & {"jax", "jaxlib"}:
            library = Tracers if ("jax", "Tracer") in bases else Jax
        elif "numba" in packages:
            library = Numba
        elif hasattr(kind, "__array_namespace__") and not issubclass(kind, np.generic):
            library = ArrayApi
        return self.setdefault(kind, library())


LIBRARIES = _Libraries()


def flattened(*given: Any) -> list[Any]:
    """Return the arrays among some arguments, each of which may be a list or None."""
    arrays: list[Any] = []
    for each in given:
        if isinstance(each, (list, tuple)):
            arrays += each
        elif each is not None:
            arrays.append(each)
    return arrays


def keeper(array: Any) -> object:
    """Return what keeps an array and its present memory, of which a tensor lets go when its `data` is set."""
    return array, LIBRARIES[type(array)].memory(array)
