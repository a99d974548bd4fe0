"""Which bytes of a buffer a datatype covers. MPI itself is asked, so every constructor works."""

import functools
import os
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

_MOST_KEPT = 64
_LARGEST_TRIED_IN_ORDER = 1 << 20
_SCANNED_AT_ONCE = 1 << 18

Offsets = NDArray[np.int64]


class Rows(NamedTuple):
    """`height` runs of `width` bytes, which begin `pitch` apart."""

    offset: int
    width: int
    pitch: int = 0
    height: int = 1

    @property
    def end(self) -> int:
        return self.offset + (self.height - 1) * self.pitch + self.width


class Typemap:
    """It does not hold the datatype, which the user may free while a request is pending."""

    def __init__(self, datatype: MPI.Datatype) -> None:
        self.size, self.extent = datatype.Get_size(), datatype.Get_extent()[1]
        self._low, span = datatype.Get_true_extent() if self.size else (0, 0)
        self._dense = self.size == span == self.extent
        #: Whether a message is the buffer's first bytes, as they lie.
        self.plain = self._dense and not self._low and (datatype.is_predefined or _is_in_order(datatype))
        self._runs = np.array([[self._low], [self._low + span]]) if self.size == span else _runs(datatype, self.size)
        self._kept: dict[int, list[Rows]] = {}

    def rows(self, count: int) -> list[Rows]:
        """Return the bytes of `count` elements."""
        if not count or not self.size:
            return []
        if self._dense:
            return [Rows(self._low, count * self.size)]
        if (rows := self._kept.get(count)) is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            starts, ends = (self._runs[:, None, :] + self.extent * np.arange(count)[:, None]).reshape(2, -1)
            rows = self._kept[count] = _as_rows(*_merged(starts, ends))
        return rows

    def first_bytes(self, nbytes: int, datatype: MPI.Datatype) -> list[Rows]:
        """Return where a message of this length goes. It may end within an element."""
        if self.plain or not nbytes:
            return [Rows(0, nbytes)] if nbytes else []
        count, rest = divmod(nbytes, self.size)
        starts, ends = _runs(datatype, rest) + count * self.extent if rest else self._runs[:, :0]
        return self.rows(count) + _as_rows(starts, ends)


def of(datatype: MPI.Datatype) -> Typemap:
    """A derived datatype carries its own, since a handle is reused once it is freed."""
    if datatype.is_predefined:
        if datatype.handle not in _predefined:
            _predefined[datatype.handle] = Typemap(datatype)
        return _predefined[datatype.handle]
    typemap = datatype.Get_attr(_keyval())
    if not isinstance(typemap, Typemap):
        datatype.Set_attr(_keyval(), typemap := Typemap(datatype))
    return typemap


_predefined: dict[int, Typemap] = {}


@functools.cache
def _keyval() -> int:
    return MPI.Datatype.Create_keyval()


def _unpacked(datatype: MPI.Datatype, packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return one element, from its lowest byte to its highest, with zeros in the gaps."""
    low, span = datatype.Get_true_extent()
    shifted = datatype.Create_hindexed([1], [-low])
    whole = shifted.Create_resized(0, span).Commit()
    try:
        element = np.zeros(span, np.uint8)
        whole.Unpack(packed, 0, element, MPI.COMM_SELF)
        return element
    finally:
        whole.Free()
        shifted.Free()


def _is_in_order(datatype: MPI.Datatype) -> bool:
    if not 0 < datatype.size <= _LARGEST_TRIED_IN_ORDER:
        return False
    packed = np.frombuffer(os.urandom(datatype.size), np.uint8)
    return np.array_equal(_unpacked(datatype, packed), packed)


def _runs(datatype: MPI.Datatype, nbytes: int) -> Offsets:
    """Return the starts and the ends of the runs that the first bytes of a message fill in one element."""
    packed = np.zeros(datatype.size, np.uint8)
    packed[:nbytes] = 1
    filled, edges = _unpacked(datatype, packed).view(bool), [np.empty(0, np.int64)]
    for start in range(0, len(filled), _SCANNED_AT_ONCE):  # an element may be most of a large array
        if (part := filled[start : start + _SCANNED_AT_ONCE]).any():
            edges.append(np.flatnonzero(np.diff(part, prepend=False, append=False)) + start)
    starts, ends = (np.concatenate(edges) + datatype.true_lb).reshape(-1, 2).T
    return np.array(_merged(starts, ends))


def _merged(starts: Offsets, ends: Offsets) -> tuple[Offsets, Offsets]:
    """Sort runs, and join those that touch."""
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    breaks = starts[1:] > ends[:-1]
    return starts[np.append(True, breaks)], ends[np.append(breaks, True)]


def _as_rows(starts: Offsets, ends: Offsets) -> list[Rows]:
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
        Rows(int(starts[first]), int(widths[first]), int(pitches[stop - 1]) if stop > first + 1 else 0, stop - first)
        for first, stop in zip(firsts, [*firsts[1:], len(starts)], strict=True)
    ]
