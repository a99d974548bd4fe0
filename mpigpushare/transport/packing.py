"""Copying a run of an array's bytes, counted in C order, to or from contiguous memory."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from .. import kernels
from ..algorithms.choice import BLOCK_BYTES
from ..algorithms.moves import OUT
from ..algorithms.schedule import Copy, Task
from ..arrays.view import View, flat_at, ndarray_at
from ..cuda import steps
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..kernels import copies
from ..sharing.memory import Memory
from .fold import Action, Array

KERNEL_COPY_BYTES = 1 << 20  # up to here a kernel starts sooner than a memcpy, and a graph can hold it
_MOST_MEMCPYS, MOST_PINNED_MEMCPYS = 2, 8  # those to pinned memory need no context switch
BOUNCE_BYTES = 2 << 20

_BYTE = np.dtype(np.uint8)


def _units(view: View) -> tuple[int, list[tuple[int, int]]]:
    """Return the widest unit in which the array can be moved, and its axes in that unit."""
    (inner, _), *outer = view.axes()
    unit = math.gcd(8, view.dtype.itemsize, view.ptr, *(stride for _, stride in outer))
    return unit, [(inner // unit, unit)] * (inner > unit or not outer) + outer


class GpuPacker:
    """Copies runs of one GPU array. Making one loads its kernel, so that copying cannot fail for want of it."""

    def __init__(self, view: View, gpu: Gpu) -> None:
        self._view, self._copier = view, copies.copier(gpu)
        self._layout = () if view.contiguous else copies.layout_of(view.axes())
        if self._layout:
            self._copier.prepare(len(copies.task(0, 0, 0, self._layout)))

    def step(self, copy: Copy, unpack: bool) -> Step:
        """Return the step that copies a run. For a strided array the staging must be memory that kernels can use."""
        if not self._layout:
            ends = self._view.ptr + copy.offset, copy.staging
            return steps.copy(*(ends if unpack else ends[::-1]), nbytes=copy.nbytes)
        if unpack:
            task = copies.task(copy.nbytes, copy.staging, self._view.ptr, (), self._layout, 0, copy.offset)
        else:
            task = copies.task(copy.nbytes, self._view.ptr, copy.staging, self._layout, (), copy.offset)
        return self._copier.step([task])


class GpuCopies:
    """Copies runs of a call's arrays, many of them by one launch of `copier` where that is quicker."""

    def __init__(
        self, gpu: Gpu, views: Sequence[tuple[View | None, View | None]], copier: kernels.Kernel | None, pinned: bool
    ) -> None:
        self._gpu, self._views, self._copier, self._pinned = gpu, views, copier, pinned
        self.uses_memcpy = False

    def steps(self, side: int, runs: Sequence[Copy]) -> list[Step]:
        """Return the steps that copy runs of X to the staging, or of OUT from it."""
        found: list[Step] = []
        tasks: list[Task] = []
        for run in runs:
            view = self._views[run.array][side]
            assert view
            if view.plain:
                ends = (view.ptr + run.offset,), (run.staging,)
                tasks.append((run.nbytes, ends[side], ends[1 - side]))
            else:
                found.append(GpuPacker(view, self._gpu).step(run, unpack=side == OUT))
                self.uses_memcpy |= view.contiguous
        if not tasks:
            return found
        nbytes = sum([task[0] for task in tasks])
        are_many = len(tasks) > (MOST_PINNED_MEMCPYS if self._pinned else _MOST_MEMCPYS)
        if self._copier and (are_many or (nbytes <= KERNEL_COPY_BYTES and not self._pinned)):
            blocks = min(max(-(-nbytes // BLOCK_BYTES), len(tasks)), 4 * self._gpu.multiprocessors)
            return [*found, self._copier.slices(blocks, tasks)]
        self.uses_memcpy = True
        return found + [steps.copy(target[0], source[0], length) for length, source, target in tasks]


def unpinned_copies(gpu: Gpu, view: View, run: Copy, unpack: bool, bounce: Memory | None) -> list[Step]:
    """Return the steps that copy a run of a GPU array to or from host memory that kernels cannot use.

    A strided one passes through `bounce`, on the GPU.
    """
    packer = GpuPacker(view, gpu)
    if view.contiguous:
        return [packer.step(run, unpack)]
    assert bounce
    found: list[Step] = []
    for start in range(0, run.nbytes, BOUNCE_BYTES):
        piece = Copy(run.offset + start, min(BOUNCE_BYTES, run.nbytes - start), bounce.ptr)
        if unpack:
            found += steps.copy(piece.staging, run.staging + start, piece.nbytes), packer.step(piece, True)
        else:
            found += packer.step(piece, False), steps.copy(run.staging + start, piece.staging, piece.nbytes)
    return found


def host_copies(view: View, run: Copy, unpack: bool) -> list[Action]:
    """Return the actions that copy a run of a host array to the staging, or with `unpack` from it."""
    if not view.contiguous:
        return list(_HostPacker(view).actions(run, unpack))
    ends = flat_at(view.ptr + run.offset, run.nbytes, _BYTE), flat_at(run.staging, run.nbytes, _BYTE)
    return [functools.partial(np.copyto, *(ends if unpack else ends[::-1]))]


class _HostPacker:
    def __init__(self, view: View) -> None:
        self._unit, axes = _units(view)
        lengths, strides = zip(*reversed(axes), strict=True)
        self._array = ndarray_at(view.ptr, lengths, np.dtype(f"u{self._unit}"), strides)

    def actions(self, copy: Copy, unpack: bool) -> Iterator[Action]:
        start, count = copy.offset // self._unit, copy.nbytes // self._unit
        staging, done = flat_at(copy.staging, copy.nbytes, self._array.dtype), 0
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
