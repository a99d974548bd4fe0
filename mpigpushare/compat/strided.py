"""The bytes of a message as strided blocks, and the GPU copies that pack and unpack them.

A block has strides in the buffer and in the packed message, so a million structs take as many blocks as one.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays.view import Layout
from ..kernels import copies

#: One loop: its length, its stride in the buffer, and its stride in the packed message.
Axis = tuple[int, int, int]


class StridedBlock(NamedTuple):
    """Runs of `width` bytes. The loops visit them in the order of the message."""

    offset: int  # of the first, in the buffer
    position: int  # of the first, in the packed message
    width: int
    axes: tuple[Axis, ...] = ()  # innermost first


StridedBlocks = tuple[StridedBlock, ...]


class Placed(NamedTuple):
    """Blocks that are placed in a buffer, and their bytes."""

    blocks: StridedBlocks
    offset: int
    nbytes: int


def contiguous(nbytes: int) -> StridedBlocks:
    return (StridedBlock(0, 0, nbytes),) if nbytes else ()


def is_contiguous(blocks: StridedBlocks) -> bool:
    """Say whether a message is at most one run of the buffer, as it lies."""
    return not blocks or (len(blocks) == 1 and not blocks[0].axes)


def repeated(blocks: StridedBlocks, nbytes: int, count: int, stride: int) -> StridedBlocks:
    """Return `count` copies of a message of `nbytes`, which begin `stride` apart in the buffer."""
    if count <= 1:
        return blocks if count == 1 else ()
    found = []
    for offset, position, width, axes in blocks:
        length, inner_stride, inner_step = axes[-1] if axes else (width, 1, 1)
        if stride != length * inner_stride or nbytes != length * inner_step:
            found.append(StridedBlock(offset, position, width, (*axes, (count, stride, nbytes))))
        elif axes:
            found.append(
                StridedBlock(offset, position, width, (*axes[:-1], (length * count, inner_stride, inner_step)))
            )
        else:
            found.append(StridedBlock(offset, position, width * count))
    return tuple(found)


def joined(parts: Sequence[Placed]) -> StridedBlocks:
    """Return the message that is one part after another."""
    if len(parts) == 1 and not parts[0].offset:
        return parts[0].blocks
    found: list[StridedBlock] = []
    start, end = 0, None  # of the part in the message; of the last block in the buffer and the message, if it is a run
    for blocks, shift, nbytes in _merged(parts):
        for offset, position, width, axes in blocks:
            offset, position = offset + shift, position + start
            if not axes and end == (offset, position):
                last = found.pop()
                offset, position, width = last.offset, last.position, last.width + width
            found.append(StridedBlock(offset, position, width, axes))
            end = None if axes else (offset + width, position + width)
        start += nbytes
    return tuple(found)


def of_runs(starts: NDArray[np.int64], widths: NDArray[np.int64]) -> StridedBlocks:
    """Return the message that is one run after another, as `joined` would, but quickly if they are many."""
    starts, widths = starts[widths > 0], widths[widths > 0]
    firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + widths)[:-1]))
    starts, widths = starts[firsts], np.add.reduceat(widths, firsts)
    fields = zip(starts.tolist(), (widths.cumsum() - widths).tolist(), widths.tolist(), itertools.repeat(()))
    runs: list[StridedBlock] = list(map(tuple.__new__, itertools.repeat(StridedBlock), fields))
    is_regular = (np.diff(starts, 2) == 0) & (widths[2:] == widths[1:-1]) & (widths[2:] == widths[:-2])
    found, done = [], 0
    for first, last in np.flatnonzero(np.diff(is_regular, prepend=False, append=False)).reshape(-1, 2).tolist():
        first, stop = max(first, done), last + 2
        offset, position, width, _ = runs[first]
        found += runs[done:first]
        found.append(StridedBlock(offset, position, width, ((stop - first, runs[first + 1].offset - offset, width),)))
        done = stop
    return (*found, *runs[done:])


def span(blocks: StridedBlocks) -> tuple[int, int]:
    """Return the offset of the lowest byte, and that after the highest."""
    lows, highs = [], []
    for low, _, width, axes in blocks:
        high = low + width
        for length, stride, _ in axes:
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        lows.append(low)
        highs.append(high)
    return min(lows, default=0), max(highs, default=0)


def window(blocks: StridedBlocks, start: int, stop: int) -> StridedBlocks:
    """Return the message that is the bytes from `start` to `stop` of another. It may cut an element."""
    found: list[StridedBlock] = []
    for offset, position, width, axes in blocks:
        if not axes:
            first, end = max(position, start), min(position + width, stop)
            found += [StridedBlock(offset + first - position, first - start, end - first)] if first < end else []
            continue
        inner, (length, stride, step) = axes[:-1], axes[-1]
        reach = width + sum([(axis[0] - 1) * axis[2] for axis in inner])
        first = min(max(-((position - start) // step), 0), length)  # the turns of the loop that lie wholly inside
        end = max(min((stop - position - reach) // step + 1, length), first)
        if first < end:
            whole = (*inner, (end - first, stride, step)) if end - first > 1 else inner
            found.append(StridedBlock(offset + first * stride, position + first * step - start, width, whole))
        cut = [
            StridedBlock(offset + i * stride, position + i * step, width, inner)
            for i in (first - 1, end)
            if 0 <= i < length
        ]
        found += window(tuple(cut), start, stop)
    return tuple(found)


def tasks(blocks: StridedBlocks, buffer: int, packed: int, unpack: bool) -> list[copies.CopyTask]:
    """Return the copies from the buffer at one address to the packed message at another, or with `unpack` back."""
    found = []
    for offset, position, width, axes in blocks:
        layout: Layout = (width,) if axes else ()
        packed_layout, nbytes, is_dense = layout, width, True
        for length, stride, step in axes:
            layout, packed_layout = (*layout, length, stride), (*packed_layout, length, step)
            nbytes, is_dense = nbytes * length, is_dense and step == nbytes
        if is_dense:
            packed_layout = ()
        if unpack:
            found.append(copies.task(nbytes, packed + position, buffer + offset, packed_layout, layout))
        else:
            found.append(copies.task(nbytes, buffer + offset, packed + position, layout, packed_layout))
    return found


def _merged(parts: Iterable[Placed]) -> Iterator[Placed]:
    """Make one loop of equal parts that are equally far apart."""
    for (blocks, nbytes), alike in itertools.groupby(parts, operator.itemgetter(0, 2)):
        offsets, first = [part.offset for part in alike] if blocks else [], 0
        while first < len(offsets):
            stop = min(first + 2, len(offsets))
            stride = offsets[stop - 1] - offsets[first]
            while stop < len(offsets) and offsets[stop] - offsets[stop - 1] == stride:
                stop += 1
            yield Placed(repeated(blocks, nbytes, stop - first, stride), offsets[first], (stop - first) * nbytes)
            first = stop
