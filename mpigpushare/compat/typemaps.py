"""Which bytes of a buffer a datatype covers, and in which order.

A datatype is decoded in time that follows its description. Only for one that cannot be is MPI asked to pack it.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from . import strided
from .once import once
from .strided import Placed, StridedBlocks

_MOST_KEPT = 64  # counts of one datatype
_FEW_BLOCKS = 64  # up to here a loop in Python is quicker than NumPy
_MOST_DESCRIPTIONS = 1024
_LONGEST_DESCRIPTION = 256  # blocks of one that is kept

Offsets = NDArray[np.int64]


class PitchedRows(NamedTuple):
    """`height` runs of `width` bytes, which begin `pitch` apart."""

    offset: int
    width: int
    pitch: int = 0
    height: int = 1

    @property
    def end(self) -> int:
        return self.offset + (self.height - 1) * self.pitch + self.width


class Typemap:
    """It does not hold the datatype, which the user may free while a request is pending.

    Datatypes that were made alike have the same one, unless their description is long.
    """

    def __init__(self, element: StridedBlocks, size: int, extent: int) -> None:
        self.element, self.size, self.extent = element, size, extent
        self.low, self.high = strided.span(element)
        #: Whether a message is the buffer's first bytes, as they lie.
        self.plain = size == extent and element == strided.contiguous(size)
        self._rows: dict[int, list[PitchedRows]] = {}

    def strided(self, count: int) -> StridedBlocks:
        """Return the bytes of `count` elements, in order."""
        return strided.repeated(self.element, self.size, count, self.extent)

    def span(self, count: int) -> tuple[int, int]:
        """Return the offset of the lowest byte of one or more elements, and that after the highest."""
        reach = (count - 1) * self.extent
        return self.low + min(reach, 0), self.high + max(reach, 0)

    def rows(self, count: int) -> list[PitchedRows]:
        """Return the bytes of `count` elements, by address."""
        if not count or not self.size:
            return []
        if self.plain:
            return [PitchedRows(0, count * self.size)]
        if (rows := self._rows.get(count)) is None:
            if len(self._rows) >= _MOST_KEPT:
                self._rows.clear()
            rows = self._rows[count] = _rows_of(self.strided(count))
        return rows

    def first_bytes(self, nbytes: int) -> list[PitchedRows]:
        """Return where a message of this length goes. It may end within an element."""
        if self.plain or not nbytes:
            return [PitchedRows(0, nbytes)] if nbytes else []
        return _rows_of(strided.window(self.strided(-(-nbytes // self.size)), 0, nbytes))


def of(datatype: MPI.Datatype) -> Typemap:
    """A derived datatype carries its own, since a handle is reused once it is freed."""
    if known := _predefined.get(datatype.handle):
        return known
    if datatype.is_predefined:
        return _predefined.setdefault(datatype.handle, _asked(datatype))
    typemap = datatype.Get_attr(keyval())
    if not isinstance(typemap, Typemap):
        datatype.Set_attr(keyval(), typemap := _decoded(datatype))
    return typemap


@once
def keyval() -> int:
    """Return the key of the attribute in which `of` leaves a derived datatype's Typemap."""
    return MPI.Datatype.Create_keyval()


_predefined: dict[int, Typemap] = {}
_described: dict[Hashable, Typemap] = {}


def _decoded(datatype: MPI.Datatype) -> Typemap:
    if datatype.is_predefined:
        return of(datatype)
    old, combiner, parameters = datatype.decode()
    parts = parameters.get("datatypes", (old,))
    try:
        if combiner not in _CONSTRUCTORS:
            return _asked(datatype)
        parameters["datatypes"] = typemaps = [*map(_decoded, parts)]
    finally:
        for each in parts:
            each.free()
    size, extent = datatype.Get_size(), datatype.Get_extent()[1]
    key = combiner, extent, *[tuple(each) if type(each) is list else each for each in parameters.values()]
    if typemap := _described.get(key):
        return typemap
    typemap = Typemap(_CONSTRUCTORS[combiner](typemaps[0], parameters) if size else (), size, extent)
    low, length = datatype.Get_true_extent()
    if size and not low <= typemap.low < typemap.high <= low + length:  # this MPI reads it in a way of its own
        typemap = _asked(datatype)
    if max(len(typemap.element), len(parameters.get("displacements", ()))) <= _LONGEST_DESCRIPTION:
        if len(_described) >= _MOST_DESCRIPTIONS:
            _described.clear()
        _described[key] = typemap
    return typemap


def _vector(old: Typemap, given: dict[str, Any], unit: int) -> StridedBlocks:
    length = given["blocklength"]
    return strided.repeated(old.strided(length), length * old.size, given["count"], given["stride"] * unit)


def _indexed(old: Typemap, given: dict[str, Any], unit: int) -> StridedBlocks:
    starts = given["displacements"]
    lengths = given.get("blocklengths") or [given["blocklength"]] * len(starts)
    if old.plain and len(starts) > _FEW_BLOCKS:
        return strided.of_runs(np.array(starts) * unit, np.array(lengths) * old.size)
    blocks = {length: old.strided(length) for length in set(lengths)}
    return strided.joined(
        [Placed(blocks[n], start * unit, n * old.size) for n, start in zip(lengths, starts, strict=True)]
    )


def _struct(_: Typemap, given: dict[str, Any]) -> StridedBlocks:
    fields = zip(given["datatypes"], given["blocklengths"], given["displacements"], strict=True)
    return strided.joined([Placed(each.strided(length), start, length * each.size) for each, length, start in fields])


def _section(old: Typemap, sizes: list[int], picks: list[list[tuple[range, int]]], order: int) -> StridedBlocks:
    """Return a part of an array. Each axis has picks: the starts of some blocks, and the length of each."""
    found, nbytes, stride, axes = old.element, old.size, old.extent, list(zip(sizes, picks, strict=True))
    for size, picked in reversed(axes) if order == MPI.ORDER_C else axes:
        parts = []
        for starts, length in picked:
            block = strided.repeated(found, nbytes, length, stride)
            blocks = strided.repeated(block, length * nbytes, len(starts), starts.step * stride)
            parts.append(Placed(blocks, starts.start * stride, len(starts) * length * nbytes))
        found, nbytes, stride = strided.joined(parts), sum([part.nbytes for part in parts]), stride * size
    return found


def _subarray(old: Typemap, given: dict[str, Any]) -> StridedBlocks:
    picks = [[(range(at, at + 1), length)] for at, length in zip(given["starts"], given["subsizes"], strict=True)]
    return _section(old, given["sizes"], picks, given["order"])


def _darray(old: Typemap, given: dict[str, Any]) -> StridedBlocks:
    picks, grid = [], given["psizes"]
    for axis, (size, how, block) in enumerate(zip(given["gsizes"], given["distribs"], given["dargs"], strict=True)):
        if how == MPI.DISTRIBUTE_NONE or block == MPI.DISTRIBUTE_DFLT_DARG:
            block = 1 if how == MPI.DISTRIBUTE_CYCLIC else -(-size // grid[axis])
        coordinate = given["rank"] // math.prod(grid[axis + 1 :]) % grid[axis]
        starts = range(coordinate * block, size, grid[axis] * block)
        picks.append([(starts[:-1], block), (starts[-1:], min(block, size - starts[-1]))])
    return _section(old, given["gsizes"], picks, given["order"])


#: From the first old datatype and what `decode` gives, to the bytes of an element that has some.
_CONSTRUCTORS: dict[str, Callable[[Typemap, dict[str, Any]], StridedBlocks]] = {
    **dict.fromkeys(("DUP", "RESIZED"), lambda old, given: old.element),
    "CONTIGUOUS": lambda old, given: old.strided(given["count"]),
    "VECTOR": lambda old, given: _vector(old, given, old.extent),
    "HVECTOR": lambda old, given: _vector(old, given, 1),
    **dict.fromkeys(("INDEXED", "INDEXED_BLOCK"), lambda old, given: _indexed(old, given, old.extent)),
    **dict.fromkeys(("HINDEXED", "HINDEXED_BLOCK"), lambda old, given: _indexed(old, given, 1)),
    "STRUCT": _struct,
    "SUBARRAY": _subarray,
    "DARRAY": _darray,
}


def _asked(datatype: MPI.Datatype) -> Typemap:
    """Have MPI pack an element whose bytes hold their own offsets, one digit at a time."""
    size, extent, (low, length) = datatype.Get_size(), datatype.Get_extent()[1], datatype.Get_true_extent()
    if not size or (size == length and datatype.is_predefined):
        return Typemap(strided.contiguous(size), size, extent)
    offsets, digits = np.zeros(size, np.int64), np.empty(size, np.uint8)
    shifted = datatype.Create_hindexed([1], [-low]).Commit()
    try:
        for shift in range(0, length.bit_length(), 8):
            element = np.resize(np.arange(256, dtype=np.uint8), -(-length >> shift)).repeat(1 << shift)
            whole = shifted.Create_resized(0, element.size).Commit()
            whole.Pack(element, digits, 0, MPI.COMM_SELF)
            whole.Free()
            offsets |= digits.astype(np.int64) << shift
    finally:
        shifted.Free()
    return Typemap(strided.of_runs(offsets + low, np.ones_like(offsets)), size, extent)


def _rows_of(message: StridedBlocks) -> list[PitchedRows]:
    """Forget the order of the bytes, so that a transposed array is one run."""
    if strided.is_contiguous(message):
        return [PitchedRows(block.offset, block.width) for block in message]
    runs = [block for block in message if not block.axes]
    starts = [np.array([block.offset for block in runs], np.int64)]
    ends = [starts[0] + np.array([block.width for block in runs], np.int64)]
    for offset, _, width, axes in [block for block in message if block.axes]:
        offset += sum([(length - 1) * stride for length, stride, _ in axes if stride < 0])
        loops = sorted([(abs(stride), length) for length, stride, _ in axes], reverse=True)
        while loops and loops[-1][0] <= width:
            pitch, height = loops.pop()
            width += (height - 1) * pitch
        if len(message) == 1 and len(loops) <= 1:
            return [PitchedRows(offset, width, *(loops[0] if loops else ()))]
        firsts = np.array([offset])
        for pitch, height in loops:
            firsts = np.add.outer(firsts, pitch * np.arange(height)).ravel()
        starts.append(firsts)
        ends.append(firsts + width)
    return _as_rows(*_merged(np.concatenate(starts), np.concatenate(ends)))


def _merged(starts: Offsets, ends: Offsets) -> tuple[Offsets, Offsets]:
    """Sort runs, and join those that touch."""
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    breaks = starts[1:] > ends[:-1]
    return starts[np.append(True, breaks)], ends[np.append(breaks, True)]


def _as_rows(starts: Offsets, ends: Offsets) -> list[PitchedRows]:
    """Group sorted runs that are equally long and equally far apart."""
    if not len(starts):
        return []
    widths, pitches = ends - starts, np.diff(starts, prepend=0)
    changes = np.flatnonzero((widths[1:] != widths[:-1]) | (pitches[1:] != pitches[:-1])) + 1
    firsts = [0]
    for index in changes.tolist():
        if index != firsts[-1] + 1 or widths[index] != widths[index - 1]:  # a second row sets the pitch
            firsts.append(index)
    return [
        PitchedRows(
            int(starts[first]), int(widths[first]), int(pitches[stop - 1]) if stop > first + 1 else 0, stop - first
        )
        for first, stop in zip(firsts, [*firsts[1:], len(starts)], strict=True)
    ]
