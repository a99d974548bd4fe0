"""mpi4py's message specifications, such as `[array, (counts, displacements), datatype]`, on GPU arrays."""

import enum
import functools
import itertools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ..arrays.dtypes import DType
from ..kernels import copies
from . import buffers, strided, typemaps
from .buffers import GpuArray
from .strided import Placed, StridedBlocks
from .typemaps import PitchedRows, Typemap


class Form(enum.IntEnum):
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


#: Those of a point-to-point message.
READ, WRITTEN = Use(Form.SIMPLE, 1, True, False, ()), Use(Form.SIMPLE, 1, False, True, ())
#: Its offset in bytes, its length in elements, and its datatype.
RankBlock = tuple[int, int, MPI.Datatype]
#: Likewise, with a Typemap.
Typed = tuple[int, int, Typemap]

_SEQUENCES = list, tuple
_NULL = "message: datatype is null; to move a type that this MPI lacks, pass [array, MPI.BYTE]"


class Message:
    """A specification on a GPU array. Its bytes stay known after its datatypes have been freed."""

    run = 0  # its address, if its bytes are known to follow each other there

    def __init__(self, array: GpuArray, start: int, tail: tuple[Any, ...], typed: list[Typed], nbytes: int) -> None:
        """`start` is the offset of the address that MPI takes, and `tail` what follows that address in a specification
        that leaves nothing to infer. The blocks of the simple form are joined into one, unless some are unused.
        """
        self.array, self.start, self.tail = array, start, tail
        self.typed, self.nbytes = typed, nbytes

    @functools.cached_property
    def strided(self) -> StridedBlocks:
        """All its bytes, in order. Offsets count from `array.ptr`."""
        return joined(self.typed)

    @property
    def rows(self) -> list[PitchedRows]:
        """The bytes of each block, by address."""
        rows: list[PitchedRows] = []
        for offset, length, typemap in self.typed:
            _extend(rows, typemap.rows(length), offset)
        return rows

    def tasks(self, packed: int, nbytes: int, unpack: bool) -> list[copies.CopyTask]:
        """Return the copies that pack its first bytes at an address, or unpack them from there."""
        if self.run:
            return [copies.task(nbytes, packed, self.run) if unpack else copies.task(nbytes, self.run, packed)]
        first = self.strided if nbytes == self.nbytes else strided.window(self.strided, 0, nbytes)
        return strided.tasks(first, self.array.ptr, packed, unpack)


def parse(spec: Any, use: Use) -> Message:
    """Follow mpi4py's rules, and raise what it raises."""
    form, blocks, _, writes, unused = use
    if isinstance(spec, _SEQUENCES):
        if form is Form.BARE:
            raise TypeError("expecting a buffer, not a message specification")
        if not 2 <= len(spec) <= 4:
            raise ValueError("message: expecting 2 to 4 items")
        array, items = buffers.read(spec[0]), spec[1:]
    else:
        array, items = buffers.read(spec), ()
    if writes and array.readonly:
        raise BufferError("the GPU array cannot be written: it is read-only, a JAX array or requires grad")
    if form is not Form.SIMPLE:
        return _of_blocks(array, *PARSERS[form](array, items, blocks), unused)
    start, count, datatype, typemap = _counted(array, items, blocks)
    length, nbytes = count * blocks, count * blocks * typemap.size
    if unused or not typemap.plain or not 0 <= nbytes <= array.nbytes - start:
        parts = blocks_of(start, count, datatype, blocks) if unused else [(start, length, datatype)]
        return _of_blocks(array, parts, start, (count, datatype), unused)
    message = Message(array, start, (count, datatype), [(start, length, typemap)], nbytes)
    message.run = array.ptr + start
    return message


def _of_blocks(
    array: GpuArray, blocks: list[RankBlock], start: int, tail: tuple[Any, ...], unused: Sequence[int]
) -> Message:
    typed: list[Typed] = []
    nbytes = first = 0
    is_run = True
    for index, (offset, length, datatype) in enumerate(blocks):
        if length < 0:
            raise ValueError(f"message: negative count {length}")
        if length and index not in unused and (typemap := typemaps.of(datatype)).size:
            first = first if nbytes else offset
            is_run = is_run and typemap.plain and offset == first + nbytes
            nbytes += length * typemap.size
            typed.append((offset, length, typemap))
        else:
            typed.append((offset, 0, _NOTHING))
    lowest, highest = (first, first + nbytes) if is_run else _span(typed)
    if lowest < 0 or highest > array.nbytes:
        _check_bounds(array, lowest, highest)
    message = Message(array, start, tail, typed, nbytes)
    if nbytes and is_run:
        message.run = array.ptr + first
    elif nbytes and len(typed) == 1 and strided.is_contiguous(message.strided):
        message.run = array.ptr + message.strided[0].offset
    return message


def _span(blocks: Sequence[Typed]) -> tuple[int, int]:
    """Return the offset of the lowest byte of some blocks, and that after the highest."""
    ends = [offset + end for offset, length, typemap in blocks if length for end in typemap.span(length)]
    return min(ends), max(ends)


def each_block(message: Message, use: Use) -> list[Typed]:
    """Return a message's blocks. Those of the simple form may have been joined into one."""
    if use.form is not Form.SIMPLE or use.blocks == len(message.typed):
        return message.typed
    count, (start, length, typemap) = message.tail[0], message.typed[0]
    step = count * typemap.extent
    return [(start + index * step, length and count, typemap) for index in range(use.blocks)]


def of_block(whole: Message, block: Typed, datatype: MPI.Datatype) -> Message:
    """Return the message that is one block of another."""
    offset, length, typemap = block
    message = Message(whole.array, offset, (length, datatype), [block], length * typemap.size)
    if typemap.plain:
        message.run = whole.array.ptr + offset
    return message


def joined(blocks: Sequence[Typed]) -> StridedBlocks:
    """Return the bytes of some blocks, in order."""
    return strided.joined([Placed(typemap.strided(n), offset, n * typemap.size) for offset, n, typemap in blocks])


def blocks_of(start: int, count: int, datatype: MPI.Datatype, blocks: int) -> list[RankBlock]:
    """Return each block of a message of the simple form."""
    step = count * typemaps.of(datatype).extent
    return [(start + index * step, count, datatype) for index in range(blocks)]


_Parsed = tuple[list[RankBlock], int, tuple[Any, ...]]
_NOTHING = Typemap((), 0, 0)


def _simple(array: GpuArray, items: Sequence[Any], blocks: int) -> _Parsed:
    start, count, datatype, _ = _counted(array, items, blocks)
    return [(start, count * blocks, datatype)], start, (count, datatype)


def _counted(array: GpuArray, items: Sequence[Any], blocks: int) -> tuple[int, int, MPI.Datatype, Typemap]:
    """Return the offset, the count of each block and the datatype of the simple form."""
    count, displacement, datatype = _unpack(array, items, _SEQUENCES) if items else (None, None, None)
    datatype, typemap = _type_of(array.dtype) if datatype is None else (datatype, typemaps.of(datatype))
    extent, offset = typemap.extent, 0
    if displacement is not None:
        if operator.index(displacement) < 0:
            raise ValueError(f"message: negative displacement {displacement}")
        if not 0 <= (offset := operator.index(displacement) * extent) <= array.nbytes:
            raise ValueError(f"message: displacement {displacement} out of bounds")
    if count is None:
        count, rest = divmod(_entries(array.nbytes - offset, extent), blocks or 1)
        if rest:
            raise ValueError(
                f"message: cannot infer count, number of entries {count * blocks + rest} "
                f"is not a multiple of required number of blocks {blocks}"
            )
    return offset, operator.index(count), datatype, typemap


def _vector(array: GpuArray, items: Sequence[Any], blocks: int) -> _Parsed:
    counts, displacements, datatype = _unpack(array, items, (tuple,))
    extent = typemaps.of(datatype).extent
    if counts is None:
        each, rest = divmod(_entries(array.nbytes, extent), max(blocks, 1))
        counts = [each + (block < rest) for block in range(blocks)]
    counts = _integers([counts] * blocks if isinstance(counts, numbers.Integral) else counts, blocks)
    if displacements is None:
        displacements = [0, *itertools.accumulate(counts)][:blocks]
    elif isinstance(displacements, numbers.Integral):
        displacements = [int(displacements) * block for block in range(blocks)]
    displacements = _integers(displacements, blocks)
    parts = [(start * extent, count, datatype) for start, count in zip(displacements, counts, strict=True)]
    return parts, 0, (counts, displacements, datatype)


def _general(array: GpuArray, items: Sequence[Any], blocks: int) -> _Parsed:
    if not items:
        raise ValueError("message: expecting 2 to 4 items")
    *layout, datatypes = items
    counts, offsets = layout[0] if len(layout) == 1 else layout or (None, None)
    if counts is None and offsets is None:
        counts, offsets = [1] * blocks, [0] * blocks
    counts, offsets = _integers(counts, blocks), _integers(offsets, blocks)
    _check_length(datatypes, blocks)
    if not all(isinstance(each, MPI.Datatype) for each in datatypes):
        raise TypeError(f"message: expecting a sequence of MPI.Datatype, not {datatypes!r}")
    return list(zip(offsets, counts, datatypes, strict=True)), 0, (counts, offsets, datatypes)


def _bare(array: GpuArray, items: Sequence[Any], blocks: int) -> _Parsed:
    return [(0, array.nbytes, MPI.BYTE)], 0, ()


PARSERS = {Form.SIMPLE: _simple, Form.VECTOR: _vector, Form.GENERAL: _general, Form.BARE: _bare}


def _unpack(array: GpuArray, items: Sequence[Any], pairs: tuple[type, ...]) -> tuple[Any, Any, MPI.Datatype]:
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
        datatype = _type_of(array.dtype)[0]
    if not isinstance(datatype, MPI.Datatype):
        datatype = MPI.Datatype.fromcode(datatype)
    if not datatype:
        raise ValueError(_NULL)
    return counts, displacements, datatype


@functools.lru_cache(256)
def _type_of(dtype: DType) -> tuple[MPI.Datatype, Typemap]:
    code = "V" if dtype.kind == "V" else dtype.storage.char
    if not (datatype := MPI.BFLOAT16_T if dtype.name == "bfloat16" else MPI.Datatype.fromcode(code)):
        raise ValueError(_NULL)
    return datatype, typemaps.of(datatype)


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


def _extend(rows: list[PitchedRows], more: list[PitchedRows], offset: int) -> None:
    for each in more:
        start = each.offset + offset
        if rows and rows[-1].height == each.height == 1 and rows[-1].end == start:
            rows[-1] = PitchedRows(rows[-1].offset, rows[-1].width + each.width)
        else:
            rows.append(PitchedRows(start, *each[1:]))


def _check_bounds(array: GpuArray, low: int, high: int) -> None:
    """As in C, a message may run past the view that gives its address. It must stay within the view's base."""
    first, last = buffers.reach(array)
    if low < first or high > last:
        raise ValueError(f"message: it covers bytes {low} to {high} of a GPU array of {array.nbytes} bytes")
