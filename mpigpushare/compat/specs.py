"""mpi4py's message specifications, such as `[array, (counts, displacements), datatype]`, on GPU arrays."""

import enum
import itertools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from . import buffers, nests, typemaps
from .buffers import GpuArray
from .nests import Nests, Part
from .typemaps import Rows


class Form(enum.Enum):
    SIMPLE = enum.auto()  # one count, for each block
    VECTOR = enum.auto()  # a count and a displacement for each block
    GENERAL = enum.auto()  # and a datatype for each
    BARE = enum.auto()  # a buffer, and no specification


class Use(NamedTuple):
    """What one call does with one of its buffers."""

    form: Form
    blocks: int
    reads: bool
    writes: bool
    unused: tuple[int, ...]  # the blocks that MPI neither reads nor writes


class Block(NamedTuple):
    offset: int  # in bytes
    length: int  # in elements
    datatype: MPI.Datatype


class Message(NamedTuple):
    array: GpuArray
    blocks: list[Block]  # those of the simple form are joined into one, unless some are unused
    start: int  # the offset of the address that MPI takes
    tail: tuple[Any, ...]  # what follows that address in a specification that leaves nothing to infer
    unused: tuple[int, ...]
    nbytes: int  # when packed
    #: Whether its bounds hold for any array with the same key. Outside the array they depend on its base.
    follows_from_key: bool

    @property
    def parts(self) -> list[Part]:
        """The bytes of each block, in order."""
        found = [Part((), 0, 0)] * len(self.blocks)
        for index, (offset, length, datatype) in enumerate(self.blocks):
            if length and index not in self.unused:
                typemap = typemaps.of(datatype)
                found[index] = Part(typemap.nests(length), offset, length * typemap.size)
        return found

    @property
    def nests(self) -> Nests:
        """All its bytes, in order. Offsets count from `array.view.ptr`, and outlive the datatypes."""
        return nests.joined(self.parts)

    @property
    def rows(self) -> list[Rows]:
        """The bytes of each block, by address."""
        rows: list[Rows] = []
        for index, (offset, length, datatype) in enumerate(self.blocks):
            if length and index not in self.unused:
                _extend(rows, typemaps.of(datatype).rows(length), offset)
        return rows


def parse(spec: Any, use: Use) -> Message:
    """Follow mpi4py's rules, and raise what it raises."""
    form, blocks, _, writes, unused = use
    items = list(spec) if isinstance(spec, list | tuple) else [spec]
    if form is Form.BARE and items[0] is not spec:
        raise TypeError("expecting a buffer, not a message specification")
    if (items[0] is not spec or form is Form.GENERAL) and not 2 <= len(items) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    array = buffers.read(items[0])
    if writes and array.view.readonly:
        raise BufferError("the GPU array cannot be written: it is read-only, a JAX array or requires grad")
    parts, start, tail = PARSERS[form](array, items[1:], blocks)
    if unused and form is Form.SIMPLE:
        parts = blocks_of(start, tail[0], tail[1], blocks)
    nbytes = lowest = highest = 0
    for index, (offset, length, datatype) in enumerate(parts):
        if length < 0:
            raise ValueError(f"message: negative count {length}")
        if length and index not in unused and (typemap := typemaps.of(datatype)).size:
            low, high = typemap.span(length)
            nbytes += length * typemap.size
            lowest, highest = min(lowest, offset + low), max(highest, offset + high)
    if is_outside := lowest < 0 or highest > array.view.nbytes:
        _check_bounds(array, lowest, highest)
    is_pointer = type(array.array) is MPI.buffer  # whose key names its allocation
    return Message(array, parts, start, tail, unused, nbytes, is_pointer or not (is_outside or array.is_bare))


def blocks_of(start: int, count: int, datatype: MPI.Datatype, blocks: int) -> list[Block]:
    """Return each block of a message of the simple form."""
    step = count * typemaps.of(datatype).extent
    return [Block(start + index * step, count, datatype) for index in range(blocks)]


_Parsed = tuple[list[Block], int, tuple[Any, ...]]


def _simple(array: GpuArray, items: list[Any], blocks: int) -> _Parsed:
    count, displacement, datatype = _unpack(array, items, (list, tuple))
    extent, nbytes = typemaps.of(datatype).extent, array.view.nbytes
    displacement = 0 if displacement is None else operator.index(displacement)
    if displacement < 0:
        raise ValueError(f"message: negative displacement {displacement}")
    if not 0 <= (offset := displacement * extent) <= nbytes:
        raise ValueError(f"message: displacement {displacement} out of bounds")
    if count is None:
        count, rest = divmod(_entries(nbytes - offset, extent), max(blocks, 1))
        if rest:
            raise ValueError(
                f"message: cannot infer count, number of entries {count * blocks + rest} "
                f"is not a multiple of required number of blocks {blocks}"
            )
    count = operator.index(count)
    return [Block(offset, count * blocks, datatype)], offset, (count, datatype)


def _vector(array: GpuArray, items: list[Any], blocks: int) -> _Parsed:
    counts, displacements, datatype = _unpack(array, items, (tuple,))
    extent = typemaps.of(datatype).extent
    if counts is None:
        each, rest = divmod(_entries(array.view.nbytes, extent), max(blocks, 1))
        counts = [each + (block < rest) for block in range(blocks)]
    counts = _integers([counts] * blocks if isinstance(counts, numbers.Integral) else counts, blocks)
    if displacements is None:
        displacements = [0, *itertools.accumulate(counts)][:blocks]
    elif isinstance(displacements, numbers.Integral):
        displacements = [int(displacements) * block for block in range(blocks)]
    displacements = _integers(displacements, blocks)
    parts = [Block(start * extent, count, datatype) for start, count in zip(displacements, counts, strict=True)]
    return parts, 0, (counts, displacements, datatype)


def _general(array: GpuArray, items: list[Any], blocks: int) -> _Parsed:
    *layout, datatypes = items
    counts, offsets = layout[0] if len(layout) == 1 else layout or (None, None)
    if counts is None and offsets is None:
        counts, offsets = [1] * blocks, [0] * blocks
    counts, offsets = _integers(counts, blocks), _integers(offsets, blocks)
    _check_length(datatypes, blocks)
    if not all(isinstance(each, MPI.Datatype) for each in datatypes):
        raise TypeError(f"message: expecting a sequence of MPI.Datatype, not {datatypes!r}")
    return list(map(Block, offsets, counts, datatypes)), 0, (counts, offsets, datatypes)


def _bare(array: GpuArray, items: list[Any], blocks: int) -> _Parsed:
    return [Block(0, array.view.nbytes, MPI.BYTE)], 0, ()


PARSERS = {Form.SIMPLE: _simple, Form.VECTOR: _vector, Form.GENERAL: _general, Form.BARE: _bare}


def _unpack(array: GpuArray, items: list[Any], pairs: tuple[type, ...]) -> tuple[Any, Any, MPI.Datatype]:
    """Return the counts, the displacements and the datatype. A value of a type in `pairs` holds the first two."""
    counts = displacements = datatype = None
    if len(items) == 3:
        counts, displacements, datatype = items
    elif len(items) == 1 and isinstance(items[0], MPI.Datatype | str):
        datatype = items[0]
    elif items:
        counts, datatype = (*items, None)[:2]
        if isinstance(counts, pairs):
            counts, displacements = counts  # type: ignore[misc]
    if datatype is None:
        dtype = array.view.dtype
        datatype = MPI.BFLOAT16_T if dtype.name == "bfloat16" else "V" if dtype.kind == "V" else dtype.storage.char
    if not isinstance(datatype, MPI.Datatype):
        datatype = MPI.Datatype.fromcode(datatype)
    if not datatype:
        raise ValueError("message: datatype is null; to move a type that this MPI lacks, pass [array, MPI.BYTE]")
    return counts, displacements, datatype


def _entries(nbytes: int, extent: int) -> int:
    if nbytes and (extent <= 0 or nbytes % extent):
        raise ValueError(
            f"message: cannot infer count, buffer length {nbytes} is not a multiple of datatype extent {extent}"
        )
    return nbytes and nbytes // extent


def _integers(values: Any, length: int) -> list[int]:
    _check_length(values, length)
    return list(map(operator.index, values))


def _check_length(values: Sequence[Any], length: int) -> None:
    if len(values) != length:
        raise ValueError(f"expecting {length} items, got {len(values)}")


def _extend(rows: list[Rows], more: list[Rows], offset: int) -> None:
    for each in more:
        start = each.offset + offset
        if rows and rows[-1].height == each.height == 1 and rows[-1].end == start:
            rows[-1] = Rows(rows[-1].offset, rows[-1].width + each.width)
        else:
            rows.append(Rows(start, *each[1:]))


def _check_bounds(array: GpuArray, low: int, high: int) -> None:
    """As in C, a message may run past the view that gives its address. It must stay within the view's base."""
    first, last = buffers.reach(array)
    if low < first or high > last:
        raise ValueError(f"message: it covers bytes {low} to {high} of a GPU array of {array.view.nbytes} bytes")
