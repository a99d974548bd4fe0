"""The left fold on the CPU. It must match kernels/element.cuh bit for bit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithms.moves import Kind
from ..arrays.dtypes import DType
from ..cuda.steps import Step

Array = NDArray[Any]
Action = Callable[[], object]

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


class Folder:
    """Folds flat arrays of one element type's storage. For one thread at a time."""

    def __init__(self, dtype: DType, op: str | None, scratch: NDArray[np.uint8], weights: Sequence[int] = ()) -> None:
        """Make one that works in `scratch`, of 2 * CHUNK_BYTES. No operation is a copy.

        For avg, `weights` says how many ranks each source stands for: as their sum, or for half types,
        where that could overflow, as their scaled sum.
        """
        self._dtype, self._op, self._weights = dtype, op, weights if op == "avg" else ()
        self._half = dtype.kind == "f" and dtype.itemsize == 2
        wide = np.dtype(np.float32) if self._half else dtype.storage
        self._total, self._spare = scratch.view(wide).reshape(2, -1)
        self._plain = not self._half and op not in ("avg", "scaled_sum", "land", "lor")

    def prepare(self, sources: Sequence[Array], targets: Sequence[Array], prefix: bool = False) -> Action:
        """Return what folds the sources into every target, or with `prefix` the first i + 1 into target i.

        A target may be one of the sources. Call it with NumPy's floating-point warnings off.
        """
        if len(sources[0]) <= len(self._total) and len(targets) == 1 and not prefix and self._plain:
            if len(sources) == 1:
                return functools.partial(np.copyto, targets[0], sources[0])
            if len(sources) == 2 and self._op:
                return functools.partial(_UFUNCS[self._op], *sources, out=targets[0])
        return functools.partial(self._run, sources, targets, prefix)

    def _run(self, sources: Sequence[Array], targets: Sequence[Array], prefix: bool) -> None:
        length, step = len(sources[0]), len(self._total)
        if self._op is None and len(targets) == 1:
            step = max(length, 1)
        for start in range(0, length, step):
            part = slice(start, start + step)
            self._chunk([source[part] for source in sources], [target[part] for target in targets], prefix)

    def _chunk(self, sources: list[Array], targets: list[Array], prefix: bool) -> None:
        total, count = self._total[: len(sources[0])], len(sources)
        running = self._widen(sources, 0, total)
        if prefix:
            self._finish(running, 1, targets[0])
        for index in range(1, count):
            # The last step can write a target itself, since every source has been read by then.
            result = targets[0] if self._plain and not prefix and index == count - 1 else total
            running = _UFUNCS[self._op or "bor"](running, self._widen(sources, index, self._spare), out=result)
            if prefix:
                self._finish(running, index + 1, targets[index])
        if not prefix:
            if running is not targets[0]:
                self._finish(running, count, targets[0])
            for target in targets[1:]:
                np.copyto(target, targets[0])

    def _widen(self, sources: list[Array], index: int, room: Array) -> Array:
        source = sources[index]
        if not self._half:
            return source
        room = room[: len(source)]
        if self._dtype.name == "bfloat16":
            np.left_shift(source, 16, out=room.view(np.uint32), dtype=np.uint32)
        else:
            np.copyto(room, source)
        if self._weights:
            room *= _scale(self._weights[index])
        return room

    def _finish(self, running: Array, terms: int, target: Array) -> None:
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


def quietly(kind: Kind, step: Step) -> Step:
    """Return a step in which an overflow is a result like any other, as on a GPU.

    A warning that the user has turned into an error would stop one rank.
    """
    if not kind.fold or kind.element.kind not in "fc":
        return step

    def run(stream: int) -> None:
        with np.errstate(all="ignore"):
            step(stream)

    return run


def _scale(terms: int) -> int:
    """Return the power of two by which a scaled sum is divided."""
    return 1 << (terms - 1).bit_length()
