"""element.cuh in NumPy. It shares no code with the package's own reduction."""

import numpy as np

_COMBINE = {
    "sum": lambda a, b: a + b,
    "avg": lambda a, b: a + b,
    "scaled_sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "min": lambda a, b: np.where((a < b) | (a != a), a, b),
    "max": lambda a, b: np.where((a > b) | (a != a), a, b),
    "band": lambda a, b: a & b,
    "bor": lambda a, b: a | b,
    "bxor": lambda a, b: a ^ b,
    "land": lambda a, b: ((a != 0) & (b != 0)).astype(a.dtype),
    "lor": lambda a, b: ((a != 0) | (b != 0)).astype(a.dtype),
}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64))
HALVES, REALS, COMPLEXES = ("float16", "bfloat16"), ("float32", "float64"), ("complex64", "complex128")


def compiles(element, operation):
    """Say whether element.cuh has this arithmetic."""
    if element in COMPLEXES:
        return operation == "prod"
    if element in HALVES + REALS:
        return operation in _COMBINE and operation not in ("band", "bor", "bxor")
    return element in (*INTEGERS, "bool") and operation in _COMBINE


def storage(element):
    return np.dtype("uint16" if element == "bfloat16" else element)


class Accumulator:
    """The running reduction, from the left, of runs of bytes."""

    def __init__(self, element, operation):
        self.element, self.operation, self.total, self.terms = element, operation, None, 0

    def add(self, data):
        term = data.view(storage(self.element))
        if self.element == "bfloat16":
            term = (term.astype(np.uint32) << 16).view(np.float32)
        elif self.element == "float16":
            term = term.astype(np.float32)
        with np.errstate(all="ignore"):
            self.total = self._combine(self.total, term) if self.terms else term.copy()
        self.terms += 1

    def result(self):
        total = self.total
        with np.errstate(all="ignore"):
            if self.operation == "avg":
                total = (total / total.dtype.type(self.terms)).astype(total.dtype)
            elif self.operation == "scaled_sum":
                total = (total / total.dtype.type(1 << (self.terms - 1).bit_length())).astype(total.dtype)
            elif self.operation in ("land", "lor"):
                total = (total != 0).astype(total.dtype)
            if self.element == "bfloat16":
                bits = total.view(np.uint32)
                total = np.where(total != total, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
            return total.astype(storage(self.element), copy=False).view(np.uint8)

    def _combine(self, a, b):
        if self.element not in COMPLEXES:
            return _COMBINE[self.operation](a, b)
        product = np.empty_like(a)  # spelled out: NumPy's own product may fuse
        product.real, product.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
        return product
