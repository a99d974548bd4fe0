"""The element types, and their names in NumPy, PyTorch and DLPack."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np


class DType(NamedTuple):
    name: str
    kind: str  # NumPy's letter: b, i, u, f or c
    itemsize: int
    dlpack_code: int

    @property
    def storage(self) -> np.dtype[Any]:
        """A NumPy type that holds the same bits."""
        return np.dtype("uint16" if self.name == "bfloat16" else self.name)

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's own type. Without ml_dtypes, bfloat16 is two opaque bytes."""
        return _numpy_bfloat16() if self.name == "bfloat16" else self.storage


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
_BY_NUMPY = {dtype.storage: dtype for dtype in BY_NAME.values() if dtype.name != "bfloat16"}


def of(dtype: Any) -> DType:
    """Accept a name, a NumPy or PyTorch dtype, or anything that NumPy takes for one."""
    if isinstance(dtype, np.dtype) and dtype in _BY_NUMPY:  # asking for its name takes microseconds
        return _BY_NUMPY[dtype]
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, str) and dtype in BY_NAME:
        name = dtype
    else:
        dtype = np.dtype(dtype)
        name = dtype.name if dtype.isnative else dtype.str
    if name not in BY_NAME:
        raise TypeError(f"dtype {dtype} is not supported; use one of {', '.join(BY_NAME)}, in native byte order")
    return BY_NAME[name]


def from_dlpack(code: int, bits: int, lanes: int) -> DType:
    for dtype in BY_NAME.values():
        if (dtype.dlpack_code, 8 * dtype.itemsize, 1) == (code, bits, lanes):
            return dtype
    raise TypeError(f"the DLPack dtype with code {code}, {bits} bits and {lanes} lanes is not supported")


@functools.cache
def _numpy_bfloat16() -> np.dtype[Any]:
    dtype: Any = "V2"
    with contextlib.suppress(ImportError):
        from ml_dtypes import bfloat16 as dtype  # type: ignore[no-redef,unused-ignore]
    return np.dtype(dtype)  # type: ignore[no-any-return,unused-ignore]
