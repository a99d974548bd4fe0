"""Python's numbers in reductions. Each travels as a host array with no axes, and its result is a number again."""

from typing import Any

import numpy as np

from .frameworks import LIBRARIES
from .library import NumPy

DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class _Scalar(np.ndarray[Any, Any]):
    """An array that stands for a number."""


class _Scalars(NumPy):
    def adopt(self, result: Any, like: Any, stream: int) -> Any:
        return result.item()


LIBRARIES[_Scalar] = _Scalars()


def as_array(number: complex, op: str) -> Any:
    """As in Python, a sum of bools is an int, and an average of either is a float."""
    kind: type = type(number)
    if kind is int and number not in range(-(1 << 63), 1 << 63):
        raise ValueError("an int must fit 64 bits, with its sign; pass a float")
    if op == "avg" and kind in (bool, int):
        kind = float
    elif op in ("sum", "prod") and kind is bool:
        kind = int
    return np.array(number, DTYPES[kind]).view(_Scalar)
