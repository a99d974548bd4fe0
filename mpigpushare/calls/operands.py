"""Reading and checking a call's arrays. Nothing here involves another rank."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.schedule import Copy
from ..arrays import dtypes
from ..arrays.frameworks import LIBRARIES
from ..arrays.view import Glance, Shape, View, c_strides, contiguous_view, ndarray_at
from ..cuda import streams
from ..kernels import copies
from ..node.membership import Membership
from ..sharing import exports, legacy
from ..sharing.exports import Place
from ..transport import copying
from ..transport.counters import Counters
from .streams import CAPTURED


class Operand:
    """An array as a call sees it. This holds the array."""

    # Most arrays leave these as they are.
    layout: copies.Layout = ()
    is_packed = False  # kernels and ufuncs cannot take it as it lies
    is_pinned = False  # it is in host memory, on which a stream may be at work
    needs_care = False  # it has a stream of its own, or has to be held, or handed back; see `Worker.hand_back`
    has_history = False
    place: Place | None = None  # if the driver has been asked

    def __init__(self, array: Any, glance: Glance) -> None:
        self.array = array
        self.ptr, self.shape, self.strides, self.dtype, self.nbytes, self.on_gpu, self.readonly = glance
        if self.strides or self.ptr & 15:
            self.layout = layout_of(self.shape, self.strides, self.dtype.itemsize) if self.strides else ()
            self.is_packed = bool(self.layout or self.ptr % self.dtype.alignment)

    @property
    def view(self) -> View:
        if self.place:
            return self.place.view
        strides = self.strides or c_strides(self.shape, self.dtype.itemsize)
        return View(self.ptr, self.shape, strides, self.dtype, self.on_gpu, self.readonly)

    def locate(self, membership: Membership) -> Place:
        return self.place or exports.locate(self.view, membership)

    def span(self) -> tuple[int, int]:
        """Return the lowest byte's address, and that after the highest."""
        low, high = _geometry(self.layout)[:2] if self.layout else (0, self.nbytes)
        return self.ptr + low, self.ptr + high


class _Geometry(NamedTuple):
    low: int
    high: int
    overlaps_itself: bool


def read(membership: Membership, array: Any, stream: int) -> Operand:
    """Find out what an array is, and where."""
    if glance := (library := LIBRARIES[type(array)]).glance(array, membership.ordinal):
        return Operand(array, glance)
    gpu = membership.gpu
    if gpu and library.orders_streams and streams.is_capturing(gpu, stream):
        raise ValueError(CAPTURED)
    place = exports.locate(library.read(array, stream), membership)
    operand = of_view(array, view := place.view)
    operand.place, operand.is_pinned = place, place.pinned
    operand.needs_care = not library.frees_in_order or view.keep is not None or view.stream not in (None, stream)
    return operand


def of_view(array: Any, view: View) -> Operand:
    strides = None if view.contiguous else view.strides
    return Operand(array, (view.ptr, view.shape, strides, view.dtype, view.nbytes, view.on_gpu, view.readonly))


def check_writable(out: Operand, remedy: str) -> None:
    if out.readonly:
        if not LIBRARIES[type(out.array)].is_result_with_history(out.array):
            raise ValueError(
                "out cannot be written: it is read-only, a JAX array, or a tensor that requires grad or is lazily "
                f"conjugated. {remedy} to get a new array, or pass tensor.detach()"
            )
        out.has_history = out.needs_care = True
    if out.layout and _geometry(out.layout).overlaps_itself:
        raise ValueError("out has elements that share memory, as a broadcast array does")


def in_list(error: TypeError | ValueError, which: str) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{which}: {error}")


def share_memory(first: Operand, second: Operand) -> bool:
    distance = second.ptr - first.ptr
    if not first.nbytes or not second.nbytes:
        return False
    if not first.layout and not second.layout:
        return -second.nbytes < distance < first.nbytes
    (low, high), (other_low, other_high) = first.span(), second.span()
    if low >= other_high or other_low >= high:
        return False
    return _meet(first.layout or (first.nbytes,), second.layout or (second.nbytes,), distance)


def lie_apart(arrays: Iterable[Operand]) -> bool:
    """Say whether no array begins before another has ended. If one does, they may still share no memory."""
    spans = [each.span() if each.layout else (each.ptr, each.ptr + each.nbytes) for each in arrays]
    bounds = list(itertools.chain(*sorted(spans)))
    return bounds == sorted(bounds)


def entangled(pairs: Sequence[tuple[Operand | None, Operand | None]], outs: str = "out") -> set[int]:
    """Return the places in a list of each x that shares memory with another's out. Two outs may share none."""
    spans = [
        (*operand.span(), side, index)
        for index, pair in enumerate(pairs)
        for side, operand in enumerate(pair)
        if operand and operand.nbytes and (side or operand is not pair[1])
    ]
    found: set[int] = set()
    reaching: list[tuple[int, int, int]] = []
    for low, high, side, index in sorted(spans):
        reaching = [each for each in reaching if each[0] > low]
        for _, other_side, other in reaching:
            first, second = pairs[index][side], pairs[other][other_side]
            if other != index and (side or other_side) and first and second and share_memory(first, second):
                if side and other_side:
                    raise ValueError(f"{outs}[{min(index, other)}] and {outs}[{max(index, other)}] share memory")
                found.add(other if side else index)
        reaching.append((high, side, index))
    return found


class Snapshot(Operand):
    """A private copy of an array, which is yet to be filled."""

    needs_care = True

    def __init__(self, membership: Membership, x: Operand) -> None:
        self._source, memory = x, legacy.allocate(membership.need_gpu(), x.nbytes) if x.on_gpu else None
        host = None if memory else np.empty(x.shape, x.dtype.storage)
        ptr = memory.ptr if memory else host.ctypes.data if host is not None else 0
        super().__init__(x.array, (ptr, x.shape, None, x.dtype, x.nbytes, x.on_gpu, False))
        view = contiguous_view(ptr, x.shape, x.dtype, x.on_gpu)._replace(keep=(memory, host, x))
        self.place = Place(view, None, "a copy of an x that overlaps out")

    def task(self) -> copies.Task:
        return copies.task(self.nbytes, self._source.ptr, self.ptr, self._source.layout)

    def fill(self, counters: Counters, stream: int) -> int:
        """Copy the array, and return the mark from which the copy is there."""
        if self.on_gpu:
            return counters.enter(stream).copy([self.task()], stream)
        copying.on_host(self._source.view, Copy(0, self.nbytes, self.ptr), unpack=False)
        return 0


@functools.lru_cache(1024)
def layout_of(shape: Shape, strides: Shape, itemsize: int) -> copies.Layout:
    view = _bytes((*shape, itemsize), (*strides, 1))
    return () if view.contiguous else copies.layout_of(view.axes())


@functools.lru_cache(1024)
def _geometry(layout: copies.Layout) -> _Geometry:
    view = _view_of(layout)
    return _Geometry(*view.span(), view.overlaps_itself())


@functools.lru_cache(4096)
def _meet(first: copies.Layout, second: copies.Layout, distance: int) -> bool:
    views, origin = (_view_of(first), _view_of(second)), 1 << 56
    arrays = [
        ndarray_at(origin + at, v.shape, v.dtype.storage, v.strides) for at, v in zip((0, distance), views, strict=True)
    ]
    return bool(np.shares_memory(arrays[0], arrays[1]))


def _view_of(layout: copies.Layout) -> View:
    return _bytes((*layout[-2:0:-2], layout[0]), (*layout[-1:0:-2], 1))


def _bytes(shape: Shape, strides: Shape) -> View:
    return View(0, shape, strides, dtypes.BY_NAME["uint8"], False)
