"""What is measured: a collective on arrays of one size and type, and the bytes that it moves."""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROOT = 0

REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan", "exscan")
_COPIES = ("allgather", "allgatherv", "gather", "gatherv", "scatter", "scatterv", "bcast", "alltoall", "alltoallv")
COLLECTIVES = (*REDUCTIONS, *_COPIES)
OF_ANY_LENGTH = ("allgatherv", "gatherv", "scatterv", "alltoallv")  # measured with equal lengths
IN_PLACE = ("allreduce", "reduce", "scan", "bcast", "alltoall")
_UNSPLIT = ("allreduce", "reduce", "scan", "exscan", "bcast")

INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
DTYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), *INEXACT)
#: Each reduction, with the kinds of dtype that it takes.
OPS = {
    **dict.fromkeys(("sum", "prod"), "biufc"),
    **dict.fromkeys(("min", "max"), "biuf"),
    "avg": "fc",
    **dict.fromkeys(("band", "bor", "bxor"), "biu"),
    **dict.fromkeys(("land", "lor"), "biuf"),
}
MODES = ("alone", "queued", "after-kernel")


def numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    return np.dtype(name)


def format_size(nbytes: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes % unit == 0:
            return f"{nbytes // unit} {name}"
    return f"{nbytes} B"


@dataclass(frozen=True)
class Case:
    """As in nccl-tests, `size` is the bytes of the larger of one rank's two arrays."""

    collective: str
    dtype: str
    op: str | None
    size: int
    in_place: bool
    ranks: int

    @property
    def itemsize(self) -> int:
        return numpy_type(self.dtype).itemsize

    @property
    def count(self) -> int:
        """Elements of the whole array or, where that has a piece for each rank, of one piece."""
        return max(1, self.size // self.itemsize // (1 if self.collective in _UNSPLIT else self.ranks))

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the input and of the result."""
        piece, stacked, joined = (self.count,), (self.ranks, self.count), (self.ranks * self.count,)
        match self.collective:
            case "reduce_scatter" | "scatter":
                return stacked, piece
            case "allgather" | "gather":
                return piece, stacked
            case "allgatherv" | "gatherv":
                return piece, joined
            case "scatterv":
                return joined, piece
            case "alltoall":
                return stacked, stacked
            case "alltoallv":
                return joined, joined
        return piece, piece

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shapes[0]) * self.itemsize

    @property
    def output_bytes(self) -> int:
        return math.prod(self.shapes[1]) * self.itemsize

    @property
    def nbytes(self) -> int:
        return max(self.input_bytes, self.output_bytes)

    def sends(self, rank: int) -> bool:
        return rank == ROOT or self.collective not in ("bcast", "scatter", "scatterv")

    def receives(self, rank: int) -> bool:
        if self.collective == "exscan":
            return rank > 0
        return rank == ROOT or self.collective not in ("reduce", "gather", "gatherv")

    @property
    def moved_bytes(self) -> int:
        """The least traffic over all ranks: each input read once, and each result written once."""
        ranks = range(self.ranks)
        writers = sum(map(self.receives, ranks)) - (self.collective == "bcast" and self.in_place)
        readers = sum(map(self.sends, ranks)) - (self.collective == "exscan")
        return readers * self.input_bytes + writers * self.output_bytes

    @property
    def bus_factor(self) -> float:
        """Bus bandwidth over algorithm bandwidth, as nccl-tests define it."""
        if self.collective in ("reduce", "scan", "exscan", "bcast"):
            return 1.0
        return (2 if self.collective == "allreduce" else 1) * (self.ranks - 1) / self.ranks
