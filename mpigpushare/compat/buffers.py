"""Telling GPU buffers from host buffers, and reading the former. Host buffers never initialise CUDA."""

import array as stdlib_array
import ctypes
import itertools
import mmap
import os
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays import dlpack, dtypes
from ..arrays.dtypes import DType
from ..arrays.frameworks import LIBRARIES, CuPy, Jax, Numba, PyTorch
from ..arrays.view import View, c_strides, contiguous_view
from ..cuda import contexts, driver, pointers, streams
from ..cuda import memory as cuda
from ..cuda.device import Gpu, already_used, visible
from ..errors import CudaError, Error
from ..sharing import memory as memories

#: Gives the stream on which work on an array is queued. None stands for any stream of its GPU.
Source = Callable[[], int] | None

_WORTH_MAPPING = 4 << 20  # bytes
_BYTE = dtypes.BY_NAME["uint8"]
_SEQUENCES = (list, tuple)
_ON_HOST = (bytes, bytearray, stdlib_array.array, mmap.mmap, int, type(None), type(MPI.IN_PLACE), type(MPI.BOTTOM))

_large_arrays: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # by id


class GpuArray:
    """It is contiguous, in C or Fortran order."""

    is_bare = False  # a pointer, of which nothing else is known
    is_plain = False  # writable memory of its GPU, which its library has allocated
    readonly = False
    keep: object = None
    owner = 0  # the context of its memory, if the program has made that

    def __init__(self, array: Any, ptr: int, nbytes: int, dtype: DType, gpu: Gpu, source: Source) -> None:
        self.array, self.ptr, self.nbytes = array, ptr, nbytes
        self.dtype, self.gpu, self.source = dtype, gpu, source
        self._refuse_capture()

    def refresh(self) -> None:
        """Read it again if it names its stream, or orders that before ours, only at the moment when it is read."""
        if not self.is_bare and not LIBRARIES[type(self.array)].has_current_stream:
            self.source = read(self.array).source
        else:
            self._refuse_capture()

    def _refuse_capture(self) -> None:
        if self.source and (stream := self.source()) and streams.is_capturing(self.gpu, stream):
            raise ValueError("mpi4py's calls wait for the GPU, and cannot be captured in a CUDA graph; a Group's can")


def buffer_of(spec: Any) -> Any:
    """Return the buffer in one of mpi4py's message specifications."""
    return spec[0] if isinstance(spec, _SEQUENCES) and spec else spec


def is_on_gpu(spec: Any) -> bool:
    """Say whether a specification names GPU memory. One that mpi4py would reject does not."""
    if isinstance(spec, _SEQUENCES) and spec:
        if spec[0] is None or spec[0] is MPI.BOTTOM:
            _refuse_absolute_addresses(spec)
        spec = spec[0]
    return _TESTS[type(spec)](spec)


def read(array: Any) -> GpuArray:
    """Describe a buffer that `is_on_gpu`."""
    library = LIBRARIES[type(array)]
    if run := library.run_on_gpu(array):
        ptr, nbytes, dtype, ordinal = run
        gpu = visible()[ordinal]
        found = GpuArray(array, ptr, nbytes, dtype, gpu, library.current_stream(array, gpu))
        found.is_plain = True
        return found
    if type(array) is MPI.buffer:
        return _bare(array, View(array.address, (array.nbytes,), (1,), _BYTE, True, array.readonly))
    if not visible():
        raise CudaError(f"a GPU array was passed to MPI, but {driver.absence()}")
    if not isinstance(library, CuPy) and not _says_gpu(array):
        return _bare(array, _read_disguised(array))
    view = view_of(array)
    if not view.contiguous and not view._replace(shape=view.shape[::-1], strides=view.strides[::-1]).contiguous:
        raise BufferError("the GPU array is not contiguous; pass a contiguous copy, or its base with a datatype")
    if isinstance(library, CuPy):
        ordinal = array.data.device_id
    else:
        ordinal = array.__dlpack_device__()[1] if hasattr(array, "__dlpack_device__") else -1
    gpu = visible()[ordinal] if ordinal >= 0 else _gpu_at(view.ptr)
    found = _of_view(array, view, gpu, library.current_stream(array, gpu) or _legacy_default)
    found.owner = (address := library.foreign_address(array)) and contexts.foreign_owner(gpu, address)
    return found


def view_of(array: Any) -> View:
    """Elements that a Group does not know, such as records, are opaque: a datatype can still describe them."""
    try:
        return LIBRARIES[type(array)].read(array, streams.LEGACY_DEFAULT)
    except TypeError:
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None or interface.get("mask") is not None:
            raise
    itemsize, shape = np.dtype(interface["typestr"]).itemsize, tuple(interface["shape"])
    strides, (address, readonly) = interface.get("strides") or c_strides(shape, itemsize), interface["data"]
    return View(address or 0, shape, tuple(strides), DType(f"V{itemsize}", "V", itemsize, -1), True, bool(readonly))


def reach(array: GpuArray) -> tuple[int, int]:
    """Return the offsets in bytes between which a message must lie: those of the array's base.

    A bare pointer says nothing by its length, as in C, so it reaches through its allocation.
    """
    start, size = array.ptr, array.nbytes
    if array.is_bare and array.ptr:
        found = memories.find(array.ptr)
        start, size = (array.ptr - found[1], found[0].size) if found else cuda.extent(array.gpu, array.ptr)
    elif (root := LIBRARIES[type(array.array)].root(array.array)) is not None:
        base = view_of(root)
        start, size = base.ptr, base.nbytes
    return min(start - array.ptr, 0), max(start + size - array.ptr, array.nbytes)


def is_temporary(array: Any) -> bool:
    """Note an array, and say whether it is new, large and outside `cupy_allocator`, which would spare it a copy."""
    library = LIBRARIES[type(array)]
    if not isinstance(library, CuPy) or array.nbytes < _WORTH_MAPPING:
        return False
    root = library.root(array)
    if _large_arrays.get(id(root)) is root:
        return False
    _large_arrays[id(root)] = root
    return not ((found := memories.find(array.data.ptr)) and found[0].holder)


def owns_host_memory(array: np.ndarray[Any, Any]) -> bool:
    base = array.base
    return (base if isinstance(base, np.ndarray) else array).flags.owndata


def _legacy_default() -> int:
    return streams.LEGACY_DEFAULT


def _says_gpu(array: Any) -> bool:
    if isinstance(LIBRARIES[type(array)], PyTorch):
        return bool(array.is_cuda)
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def _points_at_host(array: Any) -> bool:
    """Say whether an object that calls itself a GPU array lies in ordinary host memory, as those of test suites do."""
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is not None:  # mpi4py says what is wrong with a malformed one, but knows neither records nor dates
        plain = {"descr": None, "shape": tuple(interface["shape"]), "typestr": interface["typestr"].split("[")[0]}
        array = types.SimpleNamespace(__cuda_array_interface__={**interface, **plain})
    address = MPI.buffer(array).address
    if driver.is_initialized():
        return bool(address) and pointers.is_pageable(address)
    return not address or _is_readable(address)  # without cuda-bindings, the driver may be in use all the same


def _is_readable(address: int) -> bool:
    """Have the kernel read a byte, where this process would crash."""
    ends = os.pipe()
    try:
        return os.write(ends[1], ctypes.c_char.from_address(address)) == 1
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)


def _is_device_address(address: int) -> bool:
    """Pinned and managed memory that is passed as a host buffer is one."""
    if not driver.is_initialized():
        return False
    if found := memories.find(address):
        return found[0].kind != memories.HOST
    return pointers.inspect(address).ordinal is not None


def _is_disguised(buffer: Any) -> bool:
    """Say whether a host buffer was made from a device pointer, as with MPI.buffer.fromaddress."""
    if not driver.is_initialized():
        return False
    try:
        address = MPI.buffer(buffer).address
    except (TypeError, ValueError, BufferError):
        return False
    return _is_device_address(address)


def _is_disguised_array(array: np.ndarray[Any, Any]) -> bool:
    return not array.flags.owndata and not owns_host_memory(array) and _is_disguised(array)


def _of_view(array: Any, view: View, gpu: Gpu, source: Source) -> GpuArray:
    found = GpuArray(array, view.ptr, view.nbytes, view.dtype, gpu, source)
    found.readonly, found.keep = view.readonly, view.keep
    return found


def _bare(buffer: Any, view: View) -> GpuArray:
    found = _of_view(buffer, view, gpu := _gpu_at(view.ptr), None)
    found.is_bare, found.owner = True, view.ptr and contexts.foreign_owner(gpu, view.ptr)
    return found


def _read_disguised(buffer: Any) -> View:
    raw = MPI.buffer(buffer)
    try:
        dtype = dtypes.known(dtypes.of(np.asarray(memoryview(buffer)).dtype))
    except TypeError:
        dtype = _BYTE
    view = contiguous_view(raw.address, (raw.nbytes // dtype.itemsize,), dtype, True)
    return view._replace(readonly=raw.readonly)


def _gpu_at(address: int) -> Gpu:
    if (found := memories.find(address)) and found[0].gpu:
        return found[0].gpu
    ordinal = pointers.inspect(address).ordinal if address else None
    return (already_used() or visible()[0]) if ordinal is None else visible()[ordinal]


def _refuse_absolute_addresses(spec: Any) -> None:
    """With MPI.BOTTOM the addresses are in the datatypes, or are the displacements of an Alltoallw."""
    if not driver.is_initialized():
        return
    if isinstance(spec[-1], MPI.Datatype):
        placed = [(0, spec[-1])]
    elif isinstance(spec[-1], _SEQUENCES) and all(isinstance(each, MPI.Datatype) for each in spec[-1]):
        starts = spec[2] if len(spec) == 4 else spec[1][1] if len(spec) == 3 and spec[-1] else None
        placed = list(zip(itertools.repeat(0) if starts is None else starts, spec[-1], strict=False))
    else:
        return
    for start, datatype in placed:
        if datatype and any(_is_device_address(int(start) + offset) for offset in _landmarks(datatype)):
            raise Error("MPI.BOTTOM with addresses of GPU memory is not supported; pass the array, and offsets in it")


def _landmarks(datatype: MPI.Datatype) -> list[int]:
    """Return an offset in each of the buffers that a datatype may span."""
    low, length = datatype.Get_true_extent()
    if not length:
        return []
    found = [low, low + length - 1]
    if datatype.combiner in (MPI.COMBINER_STRUCT, MPI.COMBINER_HINDEXED, MPI.COMBINER_HINDEXED_BLOCK):
        old, _, parts = datatype.decode()
        found += parts["displacements"]
        for each in (old, *parts.get("datatypes", ())):
            each.free()
    return [offset for offset in found if offset >= 0]


class _Tests(dict[type, Callable[[Any], bool]]):
    """For each type of buffer, the quickest test of whether one is on a GPU."""

    def __missing__(self, kind: type) -> Callable[[Any], bool]:
        def test(buffer: Any) -> bool:
            if _says_gpu(buffer):
                return isinstance(LIBRARIES[kind], Jax | Numba) or not _points_at_host(buffer)
            return _is_disguised(buffer)

        if issubclass(kind, _ON_HOST):
            return self.setdefault(kind, lambda buffer: False)
        if issubclass(kind, np.ndarray):
            return self.setdefault(kind, _is_disguised_array)
        if kind is MPI.buffer:
            return self.setdefault(kind, lambda buffer: _is_device_address(buffer.address))
        if isinstance(LIBRARIES[kind], CuPy):
            return self.setdefault(kind, lambda buffer: True)
        if isinstance(LIBRARIES[kind], PyTorch):
            return self.setdefault(kind, lambda tensor: tensor.is_cuda or _is_disguised(tensor))
        return self.setdefault(kind, test)


_TESTS = _Tests()
