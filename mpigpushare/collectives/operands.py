"""Reading and checking a call's arrays. Nothing here involves another rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.moves import Kind
from ..algorithms.schedule import Copy
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import Shape, View, contiguous_view
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing import exports, legacy, registrations
from ..sharing.exports import Place
from ..sharing.registrations import Registration
from ..transport.packing import GpuPacker


class Operand(NamedTuple):
    array: Any
    library: Library
    view: View
    nbytes: int
    packed: bool  # it cannot be used where it lies
    place: Place
    registration: Registration | None = None


def read(membership: Membership, array: Any, stream: int) -> Operand:
    """Find out what an array is, and where. One in a registered allocation needs no question to the driver."""
    library = LIBRARIES[type(array)]
    view = library.read(array, stream)
    nbytes = view.nbytes
    registration = registrations.find(view.ptr) if view.on_gpu and nbytes else None
    if registration and (memory := registration.memory) and memory.owner and memory.gpu is membership.gpu:
        place = Place(view, memory, memory.kind)
    else:
        place, registration = exports.locate(view, membership), None
        view = place.view
    return Operand(array, library, view, nbytes, not view.plain, place, registration)


def read_out(membership: Membership, array: Any, stream: int) -> Operand:
    """Read an array that is about to be overwritten."""
    LIBRARIES[type(array)].forget_history(array)
    return read(membership, array, stream)


def check_out(kind: Kind, shape: Shape, out: Operand) -> None:
    check_writable(out, "Leave it out")
    view = out.view
    if view.dtype.name != kind.dtype.name:
        raise TypeError(f"out must have x's dtype, {kind.dtype.name}, not {view.dtype.name}")
    if view.shape != shape:
        raise wrong_shape(kind, shape, view.shape)


def check_writable(out: Operand, remedy: str) -> None:
    if out.view.readonly:
        raise ValueError(
            "out cannot be written: it is read-only, a JAX array, or a tensor that requires grad or is lazily "
            f"conjugated. {remedy} to get a new array, or pass tensor.detach()"
        )
    if out.packed and out.view.overlaps_itself():
        raise ValueError("out has elements that share memory, as a broadcast array does")


def wrong_shape(kind: Kind, shape: Shape, found: Shape) -> ValueError:
    return ValueError(f"out must have shape {shape} for this {kind.name}, not {found}")


def in_list(error: TypeError | ValueError, which: str) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{which}: {error}")


def overlap(x: Operand, out: Operand) -> bool:
    """Say whether the spans from lowest to highest byte meet."""
    if x.packed or out.packed:
        return x.view.overlaps(out.view)
    return bool(x.nbytes and out.nbytes) and -out.nbytes < out.view.ptr - x.view.ptr < x.nbytes


def same_layout(x: Operand, out: Operand) -> bool:
    return x is out or (x.view.ptr == out.view.ptr and x.view.axes() == out.view.axes())


def may_alias(kind: Kind, rank: int, x: Operand, out: Operand) -> bool:
    """Say whether each byte that x and out share is read and written by the same move, which reads first."""
    pattern = kind.pattern
    if not pattern.scatters and not pattern.gathers:
        return same_layout(x, out)
    if pattern.scatters == pattern.gathers or pattern.ragged or not x.view.contiguous or not out.view.contiguous:
        return False
    segment, whole = (x, out) if pattern.gathers else (out, x)
    return segment.view.ptr == whole.view.ptr + rank * segment.nbytes


def entangled(pairs: Sequence[tuple[Operand | None, Operand | None]], outs: str = "out") -> set[int]:
    """Return the places in a list of each x that shares memory with another's out. Two outs may share none."""
    spans = sorted(
        (*operand.view.span(), side, index, operand.view)
        for index, pair in enumerate(pairs)
        for side, operand in enumerate(pair)
        if operand and operand.nbytes and (side or operand is not pair[1])
    )
    found: set[int] = set()
    reaching: list[tuple[int, int, int, View]] = []
    for low, high, side, index, view in spans:
        reaching = [each for each in reaching if each[0] > low]
        for _, other_side, other, other_view in reaching:
            if other != index and (side or other_side) and np.shares_memory(view.ndarray(), other_view.ndarray()):
                if side and other_side:
                    raise ValueError(f"{outs}[{min(index, other)}] and {outs}[{max(index, other)}] share memory")
                found.add(other if side else index)
        reaching.append((high, side, index, view))
    return found


def snapshot(membership: Membership, x: Operand) -> tuple[Operand, Step]:
    """Return a private copy of x, and the step that fills it."""
    view = x.view
    keep: Any
    if view.on_gpu:
        gpu = membership.need_gpu()
        keep = legacy.allocate(gpu, x.nbytes)
        ptr, fill = keep.ptr, GpuPacker(view, gpu).step(Copy(0, x.nbytes, keep.ptr), unpack=False)
    else:
        keep = np.empty(view.shape, view.dtype.storage)
        ptr = keep.ctypes.data

        def fill(stream: int) -> None:
            np.copyto(keep, view.ndarray())

    private = contiguous_view(ptr, view.shape, view.dtype, view.on_gpu)._replace(keep=(keep, view.keep))
    place = Place(private, None, "a copy of an x that overlaps out")
    return Operand(x.array, x.library, private, x.nbytes, not private.plain, place), fill
