"""The element types, and their names in NumPy, PyTorch and DLPack."""

import contextlib
import functools
import importlib
import math
from typing import Any, NamedTuple

import numpy as np

#: It is enough for every type.
ALIGNMENT = 16


class DType(NamedTuple):
    """One that is not in BY_NAME is opaque: its elements can be copied, but not combined."""

    name: str
    kind: str  # NumPy's letter: b, i, u, f or c; V if it is opaque
    itemsize: int
    dlpack_code: int
    native: "np.dtype[Any] | None" = None  # of an opaque one, if NumPy has it

    @property
    def alignment(self) -> int:
        return self.itemsize if self.kind != "V" else math.gcd(self.itemsize, 8)

    @property
    def storage(self) -> np.dtype[Any]:
        """A NumPy type that holds the same bits."""
        return _storage(self.name if self.kind != "V" and self.name != "bfloat16" else self.itemsize)

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's own type. Without ml_dtypes, bfloat16 and float8 are opaque bytes."""
        if self.native is not None:
            return self.native
        return _of_ml_dtypes(self.name, self.itemsize) if self.is_of_ml_dtypes else self.storage

    @property
    def is_half(self) -> bool:
        """Whether it is float16 or bfloat16, which are reduced as float32."""
        return self.kind == "f" and self.itemsize == 2

    @property
    def is_of_ml_dtypes(self) -> bool:
        return self.name == "bfloat16" or self.name in _DLPACK_CODES


@functools.lru_cache(256)
def _storage(name_or_size: str | int) -> np.dtype[Any]:
    if isinstance(name_or_size, str):
        return np.dtype(name_or_size)
    return np.dtype(f"u{name_or_size}" if name_or_size in (1, 2, 4, 8) else f"V{name_or_size}")


BY_NAME = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "b", 1, 6),
        *(DType(f"int{8 * size}", "i", size, 0) for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", "u", size, 1) for size in (1, 2, 4, 8)),
        *(DType(f"float{8 * size}", "f", size, 2) for size in (2, 4, 8)),
        DType("bfloat16", "f", 2, 4),
        *(DType(f"complex{8 * size}", "c", size, 5) for size in (8, 16)),
    )
}
# DLPack's codes from 7 on.
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_DLPACK_CODES = {f"float8_{name}": code for code, name in enumerate(_FLOAT8, 7)}
#: Each of its bytes holds two numbers.
FLOAT4_PAIR = "float4_e2m1fn_x2"
_TORCH_CODES = {"complex32": 5, FLOAT4_PAIR: 17}


def of(dtype: Any) -> DType:
    """Return the type for a name, a NumPy or PyTorch dtype, or anything that NumPy takes for one."""
    if isinstance(dtype, np.dtype):
        return of_numpy(dtype)
    if type(dtype).__module__ == "torch":
        return of_torch(dtype)
    if isinstance(dtype, str) and dtype in _DLPACK_CODES:
        return DType(dtype, "V", 1, _DLPACK_CODES[dtype])
    return BY_NAME[dtype] if isinstance(dtype, str) and dtype in BY_NAME else of(np.dtype(dtype))


def known(dtype: DType) -> DType:
    """Return a type, unless it is opaque."""
    if dtype.kind == "V":
        raise TypeError(f"dtype {dtype.name} is not supported; use one of {', '.join(BY_NAME)}, in native byte order")
    return dtype


@functools.cache
def from_dlpack(code: int, bits: int, lanes: int) -> DType:
    eights = (DType(name, "V", 1, number) for name, number in _DLPACK_CODES.items())
    for dtype in (*BY_NAME.values(), *eights):
        if (dtype.dlpack_code, 8 * dtype.itemsize, 1) == (code, bits, lanes):
            return dtype
    raise TypeError(f"the DLPack dtype with code {code}, {bits} bits and {lanes} lanes is not supported")


@functools.lru_cache(256)
def of_numpy(dtype: np.dtype[Any]) -> DType:
    """Asking NumPy for a name takes microseconds."""
    if dtype.hasobject or dtype.kind == "T" or not dtype.itemsize:
        raise TypeError(f"dtype {dtype} is not supported: its elements are not bytes of a fixed size")
    name = _spelling(dtype)
    return BY_NAME.get(name) or DType(name, "V", dtype.itemsize, _DLPACK_CODES.get(name, -1), dtype)


def _spelling(dtype: np.dtype[Any]) -> str:
    """Name a type so that equal ones have one name, which `str` does not give records."""
    if dtype.subdtype:
        return f"{_spelling(dtype.base)}{list(dtype.shape)}"
    if not dtype.names or not (fields := dtype.fields):
        return str(dtype)
    parts = ", ".join(f"{name!r}: {_spelling(fields[name][0])} at {fields[name][1]}" for name in dtype.names)
    return f"{{{parts}}} in {dtype.itemsize} bytes"


@functools.cache
def of_torch(dtype: Any) -> DType:
    if (name := str(dtype).removeprefix("torch.")).startswith("q"):
        raise TypeError(f"dtype {dtype} is not supported: a quantized tensor is more than its bytes")
    return BY_NAME.get(name) or DType(name, "V", dtype.itemsize, (_DLPACK_CODES | _TORCH_CODES).get(name, -1))


@functools.cache
def _of_ml_dtypes(name: str, itemsize: int) -> np.dtype[Any]:
    dtype: Any = f"V{itemsize}"
    with contextlib.suppress(ImportError, AttributeError):
        dtype = getattr(importlib.import_module("ml_dtypes"), name)
    return np.dtype(dtype)  # type: ignore[no-any-return,unused-ignore]
