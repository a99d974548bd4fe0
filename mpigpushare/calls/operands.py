"""Reading and checking a call's arrays. Nothing here involves another rank."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..algorithms.schedule import Copy
from ..arrays.frameworks import LIBRARIES
from ..arrays.operand import Operand, view_of
from ..arrays.view import Layout, contiguous_view, ndarray_at
from ..cuda import streams
from ..kernels import copies
from ..node.membership import Membership
from ..sharing import exports, legacy
from ..sharing.exports import Place
from ..transport import copying
from ..transport.counters import Counters

_ADDRESS = operator.attrgetter("ptr")


def read(membership: Membership, array: Any, stream: int) -> Operand:
    """Find out what an array is, and where."""
    return LIBRARIES[type(array)].glance(array, membership.ordinal) or inspect(membership, array, stream)


def inspect(membership: Membership, array: Any, stream: int) -> Operand:
    """Read an array for which a glance is not enough, and ask the driver about its memory."""
    gpu, library = membership.gpu, LIBRARIES[type(array)]
    if gpu and library.orders_streams and streams.is_capturing(gpu, stream):
        raise ValueError(
            f"a call on a {type(array).__name__} cannot be captured in a CUDA graph; capture a plan of it instead"
        )
    place = exports.locate(library.read(array, stream), membership)
    operand = Operand.of_view(array, view := place.view)
    operand.place, operand.is_pinned = place, place.pinned
    operand.needs_hand_back = not library.frees_in_order or view.keep is not None or view.stream not in (None, stream)
    return operand


def locate(operand: Operand, membership: Membership) -> Place:
    place: Place = operand.place or exports.locate(operand.view, membership)
    return place


def check_writable(out: Operand, remedy: str) -> None:
    if out.readonly:
        if not LIBRARIES[type(out.array)].is_result_with_history(out.array):
            raise ValueError(
                "out cannot be written: it is read-only, a JAX array, or a tensor that requires grad or is lazily "
                f"conjugated. {remedy} to get a new array, or pass tensor.detach()"
            )
        out.has_history = out.needs_hand_back = True
    if out.layout and _overlaps_itself(out.layout):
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
    end = 0
    for each in sorted(arrays, key=_ADDRESS):
        start, stop = each.span() if each.layout else (each.ptr, each.ptr + each.nbytes)
        if start < end:
            return False
        end = stop
    return True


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

    needs_hand_back = True

    def __init__(self, membership: Membership, x: Operand) -> None:
        self._source, memory = x, legacy.allocate(membership.need_gpu(), x.nbytes) if x.on_gpu else None
        self.memory = memory
        host = None if memory else np.empty(x.shape, x.dtype.storage)
        ptr = memory.ptr if memory else host.ctypes.data if host is not None else 0
        super().__init__(x.array, ptr, x.shape, x.dtype, x.nbytes, x.on_gpu)
        view = contiguous_view(ptr, x.shape, x.dtype, x.on_gpu)._replace(keep=(memory, host, x))
        self.place = Place(view, None, "a copy of an x that overlaps out")

    def task(self) -> copies.CopyTask:
        return copies.task(self.nbytes, self._source.ptr, self.ptr, self._source.layout)

    def fill(self, counters: Counters, stream: int) -> int:
        """Copy the array, and return the mark from which the copy is there."""
        if self.on_gpu:
            return counters.enter(stream).copy([self.task()], stream)
        copying.on_host(self._source.view, Copy(0, self.nbytes, self.ptr), unpack=False)
        return 0


@functools.lru_cache(1024)
def _overlaps_itself(layout: Layout) -> bool:
    return view_of(layout).overlaps_itself()


@functools.lru_cache(4096)
def _meet(first: Layout, second: Layout, distance: int) -> bool:
    views, origin = (view_of(first), view_of(second)), 1 << 56
    arrays = [
        ndarray_at(origin + at, v.shape, v.dtype.storage, v.strides) for at, v in zip((0, distance), views, strict=True)
    ]
    return bool(np.shares_memory(arrays[0], arrays[1]))
