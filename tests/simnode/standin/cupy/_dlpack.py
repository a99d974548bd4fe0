"""DLPack by way of NumPy, which makes and consumes the capsules; only their labels are changed here."""

import ctypes
import types

import numpy as np

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_UINT, _BFLOAT = 1, 4
_VERSIONED_HEAD = 32

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int),
        ("device_id", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("code", ctypes.c_uint8),
    )


def _tensor(capsule):
    name = _name(capsule)
    return _Tensor.from_address(_pointer(capsule, name) + _VERSIONED_HEAD * name.endswith(b"versioned"))


def export(outline, device, max_version):
    bfloat = outline.dtype.name == "bfloat16"
    options = {"max_version": max_version} if max_version else {}
    capsule = (outline.view(np.uint16) if bfloat else outline).__dlpack__(**options)
    tensor = _tensor(capsule)
    tensor.device_type, tensor.device_id = device
    if bfloat:
        tensor.code = _BFLOAT
    if not outline.size:
        tensor.data = None
    return capsule


def consume(capsule):
    """Return an array that owns the capsule and must never be read, and its device's ordinal."""
    tensor = _tensor(capsule)
    if tensor.device_type not in (CUDA, CUDA_MANAGED):
        raise BufferError(f"CuPy cannot take DLPack device type {tensor.device_type}")
    device, bfloat = tensor.device_id, tensor.code == _BFLOAT
    tensor.device_type = CPU
    if bfloat:
        tensor.code = _UINT
    outline = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **options: capsule))
    if bfloat:
        import ml_dtypes

        outline = outline.view(ml_dtypes.bfloat16)
    return outline, device
