"""Reading and checking a call's arrays. Nothing here involves another rank."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import View, contiguous_view
from ..cuda import streams
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing import exports, legacy
from ..sharing.exports import Place
from .calls import RAGGED, REDUCING, ROOTED, UNSPLIT, Call, make_call, op_name, root_number
from .lane import Lane
from .packing import GpuPacker
from .schedule import Copy


class Arguments(NamedTuple):
    """A call as the user made it."""

    name: str
    x: Any
    out: Any
    op: Any = None
    root: Any = None
    counts: tuple[tuple[int, ...], ...] = ()


class Operand(NamedTuple):
    place: Place
    array: Any
    library: Library
    packed: bool  # it cannot be used where it lies

    @property
    def view(self) -> View:
        return self.place.view


class Operands(NamedTuple):
    call: Call
    x: Operand | None  # None where the collective does not read or write on this rank
    out: Operand | None
    before: list[Step]  # to run before the ranks agree
    after: list[Step]
    reusable: bool  # for another call on arrays at the same addresses


def read(membership: Membership, array: Any, stream: int) -> Operand:
    library = LIBRARIES[type(array)]
    place = exports.locate(library.read(array, stream), membership)
    return Operand(place, array, library, not place.view.plain)


def call_of(membership: Membership, arguments: Arguments, x: View) -> Call:
    name, _, _, op, root, counts = arguments
    op = op_name(op) if name in REDUCING else None
    root = root_number(root) if name in ROOTED else None
    if name in RAGGED and not x.shape:
        raise ValueError(f"{name} needs an array with at least one axis")
    return make_call(name, x.dtype, x.shape, op, root, membership.world.size, counts)


def examine(membership: Membership, lane: Lane, arguments: Arguments, stream: int, planned: bool = False) -> Operands:
    """`arguments.out` must be there if this rank has a result."""
    rank, size = membership.world.rank, membership.world.size
    x: Operand | None = read(membership, arguments.x, stream)
    assert x
    call, out = call_of(membership, arguments, x.view), None
    if (shape := call.result_shape(rank, size)) is not None:
        out = x if arguments.out is arguments.x else read(membership, arguments.out, stream)
        _check_out(call, shape, out.view)
    x = x if call.reads(rank) else None
    if planned and x and x.view.is_copy and x.view.on_gpu:
        raise ValueError("a plan needs x's own memory, and can read this only as a copy; try x.resolve_conj()")

    before: list[Step] = []
    after: list[Step] = []
    present = [operand for operand in (x, out) if operand]
    if gpu := membership.gpu:
        for producer in {operand.view.stream for operand in present if operand.view.stream}:
            before.append(functools.partial(streams.order, gpu, producer))
            after.append(functools.partial(streams.order, gpu, then=producer))
    if any(operand.place.pinned for operand in present):
        before.append(lane.finish)

    reusable = not after
    if x and out and x.view.overlaps(out.view) and not _may_alias(call, rank, x.view, out.view):
        if call.name == "alltoall" and _same_layout(x.view, out.view):
            x = x._replace(packed=True)  # each round stages what it is about to overwrite
        else:
            x, snapshot = _snapshot(membership, x)
            before.append(lane.ordered(snapshot) if x.view.on_gpu and not planned else snapshot)
            reusable = False
    return Operands(call, x, out, before, after, reusable)


def _check_out(call: Call, shape: tuple[int, ...], out: View) -> None:
    assert call.dtype
    if out.readonly:
        raise ValueError(
            "out cannot be written: it is read-only, a JAX array, or a tensor that requires grad or is lazily "
            "conjugated. Leave it out to get a new array, or pass tensor.detach()"
        )
    if out.dtype != call.dtype:
        raise TypeError(f"out must have x's dtype, {call.dtype.name}, not {out.dtype.name}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape} for this {call.name}, not {out.shape}")
    if out.overlaps_itself():
        raise ValueError("out has elements that share memory, as a broadcast array does")


def _same_layout(x: View, out: View) -> bool:
    return x.ptr == out.ptr and x.axes() == out.axes()


def _may_alias(call: Call, rank: int, x: View, out: View) -> bool:
    """Say whether each byte that x and out share is read and written by the same move, which reads first."""
    if call.name in UNSPLIT:
        return _same_layout(x, out)
    if not x.contiguous or not out.contiguous:
        return False
    if call.name in ("allgather", "gather"):
        return x.ptr == out.ptr + rank * x.nbytes
    if call.name == "allgatherv":
        return x.ptr == out.ptr + sum(call.counts[0][:rank]) * call.nbytes
    return call.name in ("reduce_scatter", "scatter") and out.ptr == x.ptr + rank * out.nbytes


def _snapshot(membership: Membership, x: Operand) -> tuple[Operand, Step]:
    """Return a private copy of x, and the step that fills it."""
    view = x.view
    keep: Any
    if view.on_gpu:
        gpu = membership.need_gpu()
        keep = legacy.allocate(gpu, view.nbytes)
        ptr = keep.ptr
        copy = GpuPacker(view, gpu).step(Copy(0, view.nbytes, ptr), unpack=False)

        def fill(stream: int) -> None:
            with gpu.current():
                copy(stream)

    else:
        keep = np.empty(view.shape, view.dtype.storage)
        ptr = keep.ctypes.data

        def fill(stream: int) -> None:
            np.copyto(keep, view.ndarray())

    private = contiguous_view(ptr, view.shape, view.dtype, view.on_gpu)._replace(keep=(keep, view.keep))
    return Operand(Place(private, None, x.place.kind), x.array, x.library, not private.plain), fill
