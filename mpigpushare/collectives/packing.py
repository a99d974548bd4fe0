"""Copying a run of an array's bytes, counted in C order, to or from contiguous memory."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from .. import kernels
from ..arrays.view import View, ndarray_at
from ..cuda import steps
from ..cuda.device import Gpu
from .fold import Action, Array
from .schedule import Copy

_BLOCKS_PER_MULTIPROCESSOR = 8


def _units(view: View) -> tuple[int, list[tuple[int, int]]]:
    """Return the widest unit in which the array can be moved, and its axes in that unit."""
    (inner, _), *outer = view.axes()
    unit = math.gcd(8, view.dtype.itemsize, view.ptr, *(stride for _, stride in outer))
    return unit, [(inner // unit, unit)] * (inner > unit or not outer) + outer


class GpuPacker:
    """Making one loads its kernel, so that copying cannot fail for want of it."""

    def __init__(self, view: View, gpu: Gpu) -> None:
        self._view, self._most = view, gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._kernel = None
        if not view.contiguous:
            self._unit, self._axes = _units(view)
            words = kernels.words_for(2 * len(self._axes))
            self._kernel = kernels.load(gpu, kernels.Variant("strided", f"uint{8 * self._unit}", words=words))

    def step(self, copy: Copy, unpack: bool) -> steps.Step:
        """For a strided array the staging must be memory that kernels can use."""
        if not self._kernel:
            ends = self._view.ptr + copy.offset, copy.staging
            return steps.copy(*(ends if unpack else ends[::-1]), nbytes=copy.nbytes)
        run = range(copy.offset // self._unit, (copy.offset + copy.nbytes) // self._unit)
        blocks = min(-(-len(run) // kernels.THREADS), self._most)
        return self._kernel.strided(blocks, self._view.ptr, copy.staging, run, self._axes, unpack)


class HostPacker:
    def __init__(self, view: View) -> None:
        self._unit, axes = _units(view)
        lengths, strides = zip(*reversed(axes), strict=True)
        self._array = ndarray_at(view.ptr, lengths, np.dtype(f"u{self._unit}"), strides)

    def actions(self, copy: Copy, unpack: bool) -> Iterator[Action]:
        start, count = copy.offset // self._unit, copy.nbytes // self._unit
        staging, done = ndarray_at(copy.staging, (count,), self._array.dtype), 0
        for box in _boxes(self._array, start, start + count):
            flat = staging[done : done + box.size].reshape(box.shape)
            done += box.size
            yield (functools.partial(np.copyto, box, flat) if unpack else functools.partial(np.copyto, flat, box))


def _boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Cover a run of the flattened array with a few views, in order."""
    if start >= stop:
        return
    inner = array.size // len(array)
    first, last = -(-start // inner), stop // inner  # the whole rows
    if first > last:
        yield from _boxes(array[last], start - last * inner, stop - last * inner)
        return
    if start % inner:
        yield from _boxes(array[first - 1], start % inner, inner)
    if first < last:
        yield array[first:last]
    if stop % inner:
        yield from _boxes(array[last], 0, stop % inner)
