"""The reduction in rank order on the CPU. It must match kernels/element.cuh bit for bit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.dtypes import DType

HostArray = NDArray[Any]

CHUNK_BYTES = 256 << 10  # the running total stays in the cache

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "scaled_sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}


class Reducer:
    """Reduces flat arrays of one element type's storage. For one thread at a time."""

    def __init__(self, dtype: DType, op: str | None, scratch: NDArray[np.uint8], weights: Sequence[int] = ()) -> None:
        """Make one that works in `scratch`, of 2 * CHUNK_BYTES. No operation is a copy.

        For avg, `weights` says how many ranks each source stands for: as their sum, or for half types,
        where that could overflow, as their scaled sum.
        """
        self._dtype, self._op, self._weights = dtype, op, weights if op == "avg" else ()
        self.storage = dtype.storage
        self._half = dtype.is_half
        wide = np.dtype(np.float32) if self._half else dtype.storage
        self._total, self._spare = scratch.view(wide).reshape(2, -1)
        self._ufunc = _UFUNCS[op or "bor"]
        self._plain = not self._half and op not in ("avg", "scaled_sum", "land", "lor")

    def run(self, sources: Sequence[HostArray], targets: Sequence[HostArray], prefix: bool = False) -> None:
        """Reduce the sources into every target, or with `prefix` the first i + 1 into target i.

        A target may be one of the sources. NumPy's floating-point warnings must be off: as on a GPU an overflow is a
        result like any other, and a warning that the user has turned into an error would stop one rank.
        """
        if len(sources[0]) <= len(self._total):
            self._chunk(sources, targets, prefix)
            return
        length, step = len(sources[0]), len(self._total)
        if self._op is None and len(targets) == 1:
            step = max(length, 1)
        for start in range(0, length, step):
            part = slice(start, start + step)
            self._chunk([source[part] for source in sources], [target[part] for target in targets], prefix)

    def _chunk(self, sources: Sequence[HostArray], targets: Sequence[HostArray], prefix: bool) -> None:
        total = self._total[: len(sources[0])]
        running = self._widen(sources, 0, total) if self._half else sources[0]
        if self._plain and not prefix and len(sources) > 1:
            for term in sources[1:-1]:
                running = self._ufunc(running, term, out=total)
            self._ufunc(running, sources[-1], out=targets[0])  # every other source has been read by now
        else:
            for index in range(1, len(sources)):
                if prefix:
                    self._finish(running, index, targets[index - 1])
                term = self._widen(sources, index, self._spare) if self._half else sources[index]
                running = self._ufunc(running, term, out=total)
            self._finish(running, len(sources), targets[-1 if prefix else 0])
        for target in () if prefix else targets[1:]:
            np.copyto(target, targets[0])

    def _widen(self, sources: Sequence[HostArray], index: int, room: HostArray) -> HostArray:
        source = sources[index]
        room = room[: len(source)]
        if self._dtype.name == "bfloat16":
            np.left_shift(source, 16, out=room.view(np.uint32), dtype=np.uint32)
        else:
            np.copyto(room, source)
        if self._weights:
            room *= _scale(self._weights[index])
        return room

    def _finish(self, running: HostArray, terms: int, target: HostArray) -> None:
        if self._op == "avg":
            running = np.divide(
                running, running.dtype.type(sum(self._weights) or terms), out=self._spare[: len(running)]
            )
        elif self._op == "scaled_sum":
            running = np.divide(running, running.dtype.type(_scale(terms)), out=self._spare[: len(running)])
        elif self._op in ("land", "lor"):
            running = np.not_equal(running, 0, out=self._spare[: len(running)])
        if self._dtype.name == "bfloat16":  # to nearest, ties to even
            bits = running.view(np.uint32)
            running = np.where(np.isnan(running), 0x7FFF, (bits + (0x7FFF + (bits >> 16 & 1))) >> 16)
        np.copyto(target, running, casting="unsafe")


def _scale(terms: int) -> int:
    """Return the power of two by which a scaled sum is divided."""
    return 1 << (terms - 1).bit_length()
