"""Copying runs of an array's bytes, counted in C order, to or from contiguous memory. `step` chooses how on a GPU."""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..algorithms.schedule import Copy
from ..arrays.view import View, flat_at, ndarray_at
from ..cuda import steps
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..kernels import copies
from ..sharing.memory import Memory
from .reducer import HostArray

#: Memcpys need no context switch, but each is a call of the driver, while one kernel makes any number of copies.
MOST_MEMCPYS = 8
BOUNCE_BYTES = 2 << 20
#: A shorter memcpy of pinned memory costs a time-sliced rank a context switch, unless it is of rows.
_LEAST_FLAT_BYTES = 4 << 10
_CONTIGUOUS = len(copies.task(0, 0, 0))


def task(view: View, run: Copy, unpack: bool) -> copies.CopyTask:
    """Return the copy of a run of a GPU array to memory that kernels can use, or with `unpack` from there."""
    layout = view.layout
    if unpack:
        return copies.task(run.nbytes, run.staging, view.ptr, (), layout, 0, run.offset)
    return copies.task(run.nbytes, view.ptr, run.staging, layout, (), run.offset)


def suit_copy_engines(tasks: Sequence[copies.CopyTask]) -> bool:
    """Say whether copies to or from pinned memory are better made by memcpys, which need no context switch."""
    return len(tasks) <= MOST_MEMCPYS and sum(map(len, tasks)) == _CONTIGUOUS * len(tasks)


def step(gpu: Gpu, tasks: Sequence[copies.CopyTask], over_pcie: bool = False) -> Step:
    """Return the step that makes copies: as a rule in one launch."""
    if not over_pcie or not suit_copy_engines(tasks):
        return copies.copier(gpu).step(tasks)
    return functools.partial(by_memcpys, tasks, True)


def by_memcpys(tasks: Sequence[copies.CopyTask], may_time_slice: bool, stream: int) -> None:
    """Queue contiguous copies to or from pinned memory without a kernel."""
    for nbytes, _, source, target in tasks:
        if may_time_slice and nbytes < _LEAST_FLAT_BYTES and not nbytes % 2:
            steps.copy_rows(target, source, nbytes // 2, nbytes // 2, 2)(stream)
        else:
            steps.queue_copy(target, source, nbytes, stream)


def _units(view: View) -> tuple[int, list[tuple[int, int]]]:
    """Return the widest unit in which the array can be moved, and its axes in that unit."""
    (inner, _), *outer = view.axes()
    unit = math.gcd(8, view.dtype.itemsize, view.ptr, *(stride for _, stride in outer))
    return unit, ([(inner // unit, unit)] if inner > unit or not outer else []) + outer


def unpinned_copies(gpu: Gpu, view: View, run: Copy, unpack: bool, bounce: Memory | None) -> list[Step]:
    """Return the steps that copy a run of a GPU array to or from host memory that kernels cannot use.

    A strided one passes through `bounce`, on the GPU.
    """
    if view.contiguous:
        ends = view.ptr + run.offset, run.staging
        return [steps.copy(*(ends if unpack else ends[::-1]), nbytes=run.nbytes)]
    assert bounce
    found: list[Step] = []
    for start in range(0, run.nbytes, BOUNCE_BYTES):
        piece = Copy(run.offset + start, min(BOUNCE_BYTES, run.nbytes - start), bounce.ptr)
        if unpack:
            found += steps.copy(piece.staging, run.staging + start, piece.nbytes), step(gpu, [task(view, piece, True)])
        else:
            found += step(gpu, [task(view, piece, False)]), steps.copy(run.staging + start, piece.staging, piece.nbytes)
    return found


def flat_on_host(address: int, run: Copy, unpack: bool) -> None:
    if unpack:
        ctypes.memmove(address + run.offset, run.staging, run.nbytes)
    else:
        ctypes.memmove(run.staging, address + run.offset, run.nbytes)


def on_host(view: View, run: Copy, unpack: bool) -> None:
    """Copy a run of a host array to the staging, or with `unpack` from it."""
    if view.contiguous:
        flat_on_host(view.ptr, run, unpack)
        return
    unit, axes = _units(view)
    lengths, strides = zip(*reversed(axes), strict=True)
    array = ndarray_at(view.ptr, lengths, np.dtype(f"u{unit}"), strides)
    staging, start, done = flat_at(run.staging, run.nbytes, array.dtype), run.offset // unit, 0
    for box in _boxes(array, start, start + len(staging)):
        flat = staging[done : done + box.size].reshape(box.shape)
        np.copyto(*((box, flat) if unpack else (flat, box)))
        done += box.size


def _boxes(array: HostArray, start: int, stop: int) -> Iterator[HostArray]:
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
