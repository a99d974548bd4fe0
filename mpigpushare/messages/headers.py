"""The headers by which two ranks move a message.

MESSAGE   to the receiver: its context, tag, dtype, size and shape; if it is in the buffer, where and from which mark.
PIECE     a run of a message that was not there when it was announced.
CLEAR     to the sender: a receive has matched, and can read pieces.
TAKEN     a place has been read, or will have been at a mark.
REFUSE    the receive did not fit, and the message is dropped.
GRANT     the ticket of a block, before the first header that names it.
PROBE     a block of GPU memory with a known pattern, and ROUTE the answer: whether it could be read.
"""

import functools
import pickle
import struct
import zlib

from ..arrays import dtypes
from ..arrays.dtypes import DType
from ..arrays.view import Shape

MESSAGE, PIECE, CLEAR, TAKEN, REFUSE, GRANT, PROBE, ROUTE = range(8)
#: Kind, bytes of the details that follow, context, number, tag, dtype, bytes, and a place: block, offset and mark.
#: A PIECE has its message's number for a tag, and its start for a dtype.
HEADER = struct.Struct("<2HI7q")
#: The block of data that comes with its header, from another node.
ENCLOSED = -1
ANY_SOURCE = -1
#: The contexts of a Group and of its `node`. Those of its plans are higher by multiples of two.
IN_GROUP, ON_NODE = 0, 1

_NAMES = list(dtypes.BY_NAME)
_LONGEST_NAME = 500


def header(kind: int, number: int = 0, details: bytes = b"", block: int = 0, mark: int = 0) -> bytes:
    """Return a header that announces no data."""
    return HEADER.pack(kind, len(details), 0, number, 0, 0, 0, block, 0, mark) + details


@functools.lru_cache(256)
def code_of(dtype: DType) -> tuple[int, bytes]:
    """Return a number that is equal in every process, and the details that name an opaque dtype."""
    if dtype.name in _NAMES:
        return _NAMES.index(dtype.name), b""
    return ~zlib.crc32(dtype.name.encode()), pickle.dumps((dtype.name[:_LONGEST_NAME], dtype.itemsize))


def shape_details(shape: Shape) -> bytes:
    """Return what follows the details of the dtype, unless the array has one axis."""
    return struct.pack(f"{len(shape) + 1}q", len(shape), *shape)


def shape_of(dtype: DType, nbytes: int, code: int, details: bytes) -> Shape:
    """Return the shape of a message, which is flat unless it has this dtype."""
    own_code, of_dtype = code_of(dtype)
    if code != own_code or len(details) == len(of_dtype):
        return (nbytes // dtype.itemsize,)
    return tuple(memoryview(details[len(of_dtype) :]).cast("q")[1:])


def contents(nbytes: int, code: int, details: bytes) -> str:
    """Return such as '100 elements of float32'."""
    name, itemsize = (_NAMES[code], dtypes.BY_NAME[_NAMES[code]].itemsize) if code >= 0 else pickle.loads(details)
    return f"{nbytes // itemsize} element{'s' if nbytes != itemsize else ''} of {name}"


def with_tag(tag: int) -> str:
    return f" with tag {tag}" if tag > 0 else ""
