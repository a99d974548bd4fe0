"""Call: one rank's side of a collective, as far as it can know it alone."""

import copy
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ..algorithms.moves import Kind
from ..arrays.view import Loan, Shape, View, contiguous_view
from ..cuda.steps import Step
from ..sharing.registrations import Registration
from ..transport.parts import Extent, Launcher
from . import ragged
from .agreement import RECORD, Description
from .results import Room
from .table import digest_of, result_shape

#: A contiguous array's address, shape and bytes.
Flat = tuple[int, Shape, int]


class Arguments(NamedTuple):
    """A call as the user made it. `op` and `root` are None where the collective has none."""

    name: str
    x: Any
    out: Any
    op: Any = None
    root: Any = None
    counts: tuple[int, ...] | None = None


class Item(NamedTuple):
    """One x and its out."""

    kind: Kind
    shape: Shape  # of x, or in a ragged call of one row
    nbytes: int  # likewise
    views: tuple[View | None, View | None]  # None where this rank reads or writes nothing


class Call:
    """One that `repeats` can serve the next call on the same arrays, and holds none of them.

    One that `resizes` can also serve contiguous arrays of other shapes in the same memory.
    """

    # These, and `kind` and `send`, are of a call on one array.
    extent: Extent
    bound: int  # the most bytes of x for which the choices hold
    places: tuple[int, int, int, int]  # the access and offset of x and of out

    def __init__(self, name: str, rank: int = 0, size: int = 0) -> None:
        self.name, self.record, self._rank, self._size = name, b"", rank, size
        self.is_list = self.has_result = self.uses_stream = self.has_repeated = self.resizes = False
        self.repeats, self.attachment = True, b""
        self.kind: Kind | None = None
        self.send: Callable[[int, int, int], None] | None = None  # takes an inline x's address and bytes, and a stream
        self.room: Room | None = None  # for a ragged result, whose length is not known yet
        self.source: Callable[[], int] | None = None  # gives the current stream of the arrays' library
        self.reason: str | None = None  # why this rank's arrays are not used where they lie
        self._items: list[Item] = []
        self._flats: tuple[Flat, Flat | None] | None = None
        self.before: list[Step] = []  # to run before the ranks agree
        self.early: Step | None = None  # while they do, across nodes
        self.first: list[Step] = []  # after that, and before the program
        self.after: list[Step] = []
        self.loans: list[Loan] = []
        #: What must still hold for the call to serve again. A check takes x and out.
        self.registrations: list[Registration] = []
        self.checks: list[Callable[[Any, Any], bool]] = []
        self.pageable: list[int] = []  # addresses; once one is pinned, a stream may be at work on it
        #: By the accesses of all ranks and the bound, and shared with the calls that this one is resized to.
        self.launchers: dict[object, Launcher | None] = {}
        #: By the records of all ranks.
        self.programs: dict[bytes, Step] = {}

    @property
    def items(self) -> list[Item]:
        if self._flats:  # most resized calls never need them
            kind, _, _, views = self._items[0]
            x, out = (
                view and flat and contiguous_view(flat[0], tuple(flat[1]), kind.dtype, view.on_gpu)
                for view, flat in zip(views, self._flats, strict=True)
            )
            shape = tuple(self._flats[0][1][kind.pattern.ragged :])
            self._items, self._flats = [Item(kind, shape, self.extent[0], (x, out))], None
        return self._items

    def resized(self, x: Flat, out: Flat | None, counts: tuple[int, ...] | None, room: Room | None) -> "Call | None":
        """Return the same call on other arrays; None if their shapes do not suit each other. This is a hot path."""
        kind, (ptr, shape, nbytes), (x_access, x_offset, out_access, out_offset) = self.kind, x, self.places
        assert kind
        views, pattern, attached, unit = self._items[0].views, kind.pattern, 0, nbytes
        call = object.__new__(Call)
        call.__dict__ = self.__dict__.copy()
        if pattern.ragged:
            if not out or not shape or not out[1] or out[1][1:] != (row := shape[1:]):
                return None
            numbers = ragged.attachment(
                counts, self._size, shape[0], ragged.room_for(room.rows) if room else out[1][0], -1
            )
            call.attachment, call.room, attached = struct.pack(f"{len(numbers)}q", *numbers), room, hash(numbers)
            shape, unit = row, math.prod(row) * kind.dtype.itemsize
        elif pattern.scatters or pattern.gathers:
            if result_shape(kind, tuple(shape), self._rank, self._size) != (out[1] if out and views[1] else None):
                return None
        elif views[1] and (not out or out[1] != shape):
            return None
        if views[0]:
            x_offset += ptr - views[0].ptr
            if self.send:
                call.before = [functools.partial(self.send, ptr, nbytes)]
        if views[1] and out:
            out_offset += out[0] - views[1].ptr
        if self.pageable:
            call.pageable = [ptr, out[0]] if out and out[0] and out[0] != ptr else [ptr]
        call.record = RECORD.pack(kind.digest, hash(shape), x_access, x_offset, out_access, out_offset, attached)
        call.extent = unit, nbytes if views[0] else 0, out[2] if out and views[1] else 0
        call._flats, call.programs, call.has_repeated, call.early = (x, out), {}, False, None
        return call

    def starts_at(self, x: int, out: int) -> bool:
        """Say whether the arrays are used at the addresses that their library gives, as pinned memory may not be."""
        return all(not view or view.ptr == ptr for view, ptr in zip(self._items[0].views, (x, out), strict=True))

    def without_room(self) -> "Call":
        call = copy.copy(self)
        call.room = None
        return call

    def fill_room(self, out: Flat) -> None:
        """Take for out the result that has been made in the room."""
        self.extent = *self.extent[:2], out[2]
        if self._flats:
            self._flats = self._flats[0], out
            return
        item = self._items[0]
        x, room = item.views
        assert room
        self._items = [item._replace(views=(x, contiguous_view(*out[:2], item.kind.dtype, room.on_gpu)))]

    def description(self) -> Description:
        if not self.kind and not self.is_list:
            return Description(self.name)
        terms: list[tuple[str, object]] = [("x", f"a list of {len(self.items)}" if self.is_list else "one array")]
        for index, (kind, shape, _, _) in enumerate(self.items):
            of = f" of x[{index}]" if self.is_list else ""
            terms += (
                (f"dtype{of}", kind.dtype.name),
                ("a row's shape" if kind.pattern.ragged else f"shape{of}", shape),
            )
        terms += [(term, getattr(item.kind, term)) for item in self.items[:1] for term in ("op", "root")]
        return Description(self.name, tuple(terms))


def without_arrays(name: str, access: int = 0) -> Call:
    """Return a call such as a barrier."""
    call = Call(name)
    call.record = RECORD.pack(digest_of(name), 0, access, 0, 0, 0, 0)
    return call
