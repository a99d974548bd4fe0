"""A message as its rank knows it, and the notes by which two ranks move it.

MESSAGE   to the receiver: its context, tag, dtype and size; and, if all of it is parked, where and from which mark.
OFFER     the same, but the place is the sender's own array, which it must not change until the answer.
PIECE     a run of a message that was not parked when it was announced.
WITHDRAW  the offer no longer stands.
CLAIM     to the sender: the receiver is about to take the offer.
CLEAR     a receive has matched, and can read pieces.
TAKEN     a place has been read, or will have been at a mark.
REFUSE    the receive did not fit, and the message is dropped.
GRANT     the ticket of some memory, before the first note that names its serial.
FORGET    a grant has been revoked.
PROBE     the serial of GPU memory with a known pattern, and ROUTE the answer: whether it could be read.
  SIDE, ACCEPT and RETIRE are of exchanges that repeat; see sides.py.
"""

import pickle
import struct
import zlib
from typing import NamedTuple

from ..arrays import dtypes
from ..arrays.view import View
from ..kernels import copies

MESSAGE, OFFER, PIECE, WITHDRAW, CLAIM, CLEAR, TAKEN, REFUSE, GRANT, FORGET, PROBE, ROUTE = range(12)
SIDE, ACCEPT, RETIRE = range(12, 15)
#: Kind, bytes of the details that follow, context, number, tag, dtype, bytes, and a place: serial, offset and mark.
#: A PIECE has its message's number for a tag, and its start for a dtype.
NOTE = struct.Struct("<2HI7q")
#: The serial of data that comes with its note, from another node.
ENCLOSED = -1
ANY_SOURCE = -1
#: The contexts of a Group and of its `node`. Those of its plans are higher by multiples of two.
IN_GROUP, ON_NODE = 0, 1

_NAMES = list(dtypes.BY_NAME)
_LONGEST_NAME = 500


class Message(NamedTuple):
    """One array that is sent or received. It does not hold the array."""

    view: View
    nbytes: int
    layout: copies.Layout
    peer: int  # its rank in the Group that the user made
    context: int
    tag: int
    dtype: int  # a number that is equal in every process
    details: bytes  # an opaque dtype's name
    is_pinned: bool  # a host array on which a stream may be at work

    @classmethod
    def of(cls, view: View, peer: int, context: int, tag: int, is_pinned: bool) -> "Message":
        name, layout = view.dtype.name, () if view.contiguous else copies.layout_of(view.axes())
        if name in dtypes.BY_NAME:
            return cls(view, view.nbytes, layout, peer, context, tag, _NAMES.index(name), b"", is_pinned)
        number, details = ~zlib.crc32(name.encode()), pickle.dumps((name[:_LONGEST_NAME], view.dtype.itemsize, ()))
        return cls(view, view.nbytes, layout, peer, context, tag, number, details, is_pinned)

    def details_of_offer(self) -> bytes:
        if not self.layout:
            return self.details
        return pickle.dumps((self.view.dtype.name[:_LONGEST_NAME], self.view.dtype.itemsize, self.layout))

    def contents(self) -> str:
        return contents(self.nbytes, self.dtype, self.details)

    def with_tag(self) -> str:
        return f" with tag {self.tag}" * (self.tag > 0)


def note(kind: int, number: int = 0, details: bytes = b"", serial: int = 0, mark: int = 0) -> bytes:
    """Return a note that announces no data."""
    return NOTE.pack(kind, len(details), 0, number, 0, 0, 0, serial, 0, mark) + details


def layout_in(details: bytes) -> copies.Layout:
    return tuple(pickle.loads(details)[2]) if details else ()


def contents(nbytes: int, dtype: int, details: bytes) -> str:
    """Return such as '100 elements of float32'."""
    name, itemsize = (
        (_NAMES[dtype], dtypes.BY_NAME[_NAMES[dtype]].itemsize) if dtype >= 0 else pickle.loads(details)[:2]
    )
    return f"{nbytes // itemsize} element{'s' * (nbytes != itemsize)} of {name}"
