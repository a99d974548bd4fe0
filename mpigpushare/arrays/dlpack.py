"""DLPack capsules, read and written in place."""

import ctypes
from typing import Any

from . import dtypes
from .view import View, c_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPIED = 1, 2

_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_content = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):  # DLTensor
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):  # DLManagedTensorVersioned
    _fields_ = (("head", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


def read(array: Any, stream: int) -> View:
    """Describe an array, and have its producer make `stream` wait for it."""
    device = int(array.__dlpack_device__()[0])
    if device not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise TypeError(f"the array is on DLPack device type {device}, which is neither the CPU nor a CUDA GPU")
    options = {"stream": stream or 1} if device in (CUDA, CUDA_MANAGED) else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**options)
    tensor, flags = _open(capsule)
    dtype = dtypes.from_dlpack(tensor.code, tensor.bits, tensor.lanes)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = c_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    # The capsule is never consumed, so its own destructor gives the memory back.
    readonly = bool(flags & (_READ_ONLY | _IS_COPIED))
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, shape, strides, dtype, device != CPU, readonly, None, capsule, bool(flags & _IS_COPIED))


def address_of(array: Any) -> tuple[int, int | None]:
    """Return the address of an array whose export orders no streams, and its GPU's ordinal or None."""
    capsule = array.__dlpack__()
    tensor = _Tensor.from_address(_content(capsule, b"dltensor"))
    return (tensor.data or 0) + tensor.byte_offset, None if tensor.device_type == CPU else tensor.device_id


def write(view: View, keep: object, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """Return a capsule that keeps `keep` alive.

    NumPy makes it, without touching the memory, and it is then relabelled. So its deleter is C code,
    which is safe to run on any thread and while the interpreter exits.
    """
    if view.dtype.dlpack_code < 0:
        raise BufferError(f"DLPack has no dtype for {view.dtype.name}")
    carrier: Any = view.ndarray(keep)
    try:
        capsule = carrier.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy before 2.1
        capsule = carrier.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = view.dtype.dlpack_code
    if view.dtype.name == dtypes.FLOAT4_PAIR:
        tensor.bits, tensor.lanes = 4, 2
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    if _is_valid(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_content(capsule, b"dltensor_versioned"))
        return managed.tensor, managed.flags
    return _Tensor.from_address(_content(capsule, b"dltensor")), 0
