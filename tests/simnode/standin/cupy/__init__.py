"""A stand-in for CuPy on the simulated node: as much of it as the package, its tests and its examples use."""

import functools
import types

import numpy as np

from . import _dlpack, cuda
from ._array import compute, ndarray, upload

__version__ = "14.0.0+simulated"

_COMPUTED = "sum prod min max mean std all any dot vdot inner outer where clip cumsum argmax roll diff \
concatenate stack tile allclose isclose array_equal count_nonzero tensordot einsum round argsort"
_UPLOADED = ("arange", "linspace", "eye", "identity")
_PASSED_ON = ("dtype", "pi", "e", "inf", "nan", "newaxis", "finfo", "iinfo", "result_type")


def __getattr__(name):
    found = getattr(np, name, None)
    if isinstance(found, np.ufunc) or name in _COMPUTED.split():
        return functools.partial(compute, found)
    if name in _UPLOADED:
        return _uploading(found)
    if name in _PASSED_ON or (isinstance(found, type) and issubclass(found, np.generic)):
        return found
    raise AttributeError(f"the stand-in for CuPy has no {name}")


def _uploading(function):
    return lambda *arguments, **options: upload(function(*arguments, **options))


def flatnonzero(array):
    """The result's length depends on the data, so this waits for the stream, as CuPy does."""
    return upload(np.flatnonzero(array.get()))


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    result = empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype, order)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float, order="C"):
    result = empty(shape, dtype, order)
    result.view(f"V{result.itemsize}").fill(np.void(result.itemsize))
    return result


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, dtype, order)


def _like(make):
    return lambda array, dtype=None: make(array.shape, array.dtype if dtype is None else dtype)


empty_like, zeros_like, ones_like = map(_like, (empty, zeros, ones))


def asarray(source, dtype=None):
    """As in CuPy, an array of another device than the current one is copied."""
    if isinstance(source, ndarray):
        pass
    elif (interface := getattr(source, "__cuda_array_interface__", None)) is not None:
        memory = cuda.UnownedMemory(interface["data"][0], 0, source)
        if interface.get("stream"):
            cuda.ExternalStream(interface["stream"]).synchronize()
        pointer = cuda.MemoryPointer(memory, 0)
        source = ndarray(interface["shape"], interface["typestr"], pointer, interface.get("strides"))
    elif hasattr(source, "__cupy_get_ndarray__"):
        source = source.__cupy_get_ndarray__()
    else:
        return upload(np.asarray(source, dtype))
    if source.data.device_id != cuda.runtime.getDevice():
        source = source.copy()
    return source if dtype is None else source.astype(dtype, copy=False)


def array(source, dtype=None):
    return asarray(source, dtype).copy()


def asnumpy(source, stream=None, order="C", out=None):
    if hasattr(source, "__cuda_array_interface__"):
        return (source if isinstance(source, ndarray) else asarray(source)).get(stream, order, out)
    return np.asarray(source)


def from_dlpack(source):
    kind, device = source.__dlpack_device__()
    if kind not in (_dlpack.CUDA, _dlpack.CUDA_MANAGED):
        raise BufferError(f"CuPy cannot take DLPack device type {kind}")
    stream = cuda.get_current_stream(device).ptr or 1
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
    except TypeError:
        capsule = source.__dlpack__(stream=stream)
    outline, device = _dlpack.consume(capsule)
    memory = cuda.UnownedMemory(outline.ctypes.data if outline.size else 0, outline.nbytes, outline, device)
    return ndarray(outline.shape, outline.dtype, cuda.MemoryPointer(memory, 0), outline.strides)


def get_default_memory_pool():
    return cuda.memory.default_pool


linalg = types.SimpleNamespace(norm=functools.partial(compute, np.linalg.norm))
