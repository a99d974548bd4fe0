"""The GPU memory of one point-to-point message. What is worked out for it is kept for the next such message."""

from collections.abc import Hashable
from typing import Any

from mpi4py import MPI

from ..arrays.frameworks import LIBRARIES
from ..cuda import steps
from ..seam import Bytes
from . import copy_stream, keys, nests, specs
from .buffers import buffer_of
from .nests import Nests
from .specs import Form, Message, Use

_MOST_KEPT = 1 << 16  # nests in all, where a span counts as `_LEAST_WEIGHT` more
_LEAST_WEIGHT = 32
_MOST_STEPS = 16
_NOT_ARRAYS = {list, tuple, MPI.buffer}


class Span:
    """Where a message's bytes lie, in their order. It holds neither the array nor a derived datatype."""

    def __init__(self, message: Message, writes: bool) -> None:
        array, tail = message.array, message.tail
        self.stream, self.source = copy_stream.of(array.gpu), array.source
        self.address, self.nests, self.nbytes = array.view.ptr, message.nests, message.nbytes
        self.writes, self.is_contiguous = writes, nests.is_contiguous(self.nests)
        #: The count and the datatype with which MPI takes the packed message.
        self.tail = tail if self.is_contiguous and tail[1].is_predefined else (self.nbytes, MPI.BYTE)
        self.keep = array.view.keep
        #: The address of its first byte; and its datatype, unless that is derived.
        self.start = self.address + (self.nests[0].offset if self.nests else 0)
        self.predefined: MPI.Datatype | None = tail[1] if tail[1].is_predefined else None
        #: All of it as a Group's message, once that has been worked out.
        self.whole: Bytes | None = None
        #: Whether the last direct receive into it got its bytes from MPI, so that the next had better be pinned.
        self.comes_through_host = False
        #: Its host copies that are not in use.
        self.idle: list[Any] = []
        self._steps: dict[tuple[int, int, bool], steps.Step] = {}

    def wait_for_source(self) -> None:
        self.stream.wait_for(self.source)

    def first(self, nbytes: int) -> Nests:
        """Return the first bytes of the message."""
        return self.nests if nbytes == self.nbytes else nests.window(self.nests, 0, nbytes)

    def copy(self, packed: int, nbytes: int, unpack: bool) -> steps.Step:
        """Return the step that packs the first bytes of the message at an address, or unpacks them from there."""
        try:
            return self._steps[packed, nbytes, unpack]
        except KeyError:
            pass
        if self.is_contiguous:
            step = steps.copy(self.start, packed, nbytes) if unpack else steps.copy(packed, self.start, nbytes)
        else:
            step = nests.launches(self.stream.gpu, nests.tasks(self.first(nbytes), self.address, packed, unpack))
        if len(self._steps) >= _MOST_STEPS:
            self._steps.clear()
        self._steps[packed, nbytes, unpack] = step
        return step


_kept: dict[Hashable, Span] = {}
_weight = 0


def of(spec: Any, writes: bool, blocks: int = 1) -> Span:
    """Read the specification of a message in a GPU array."""
    key = keys.of_message(spec) if (kind := type(spec)) in _NOT_ARRAYS else LIBRARIES[kind].key(spec)
    try:
        return _kept[key, writes, blocks]
    except KeyError:
        pass
    message = specs.parse(spec, Use(Form.SIMPLE, blocks, not writes, writes, ()))
    span = Span(message, writes)
    if key and (buffer_of(spec) is spec or keys.is_plain(spec[1:])) and _follows_from_key(message):
        _keep((key, writes, blocks), span)
    return span


def _follows_from_key(message: Message) -> bool:
    array = message.array
    has_stream = array.is_bare or LIBRARIES[type(array.array)].has_current_stream  # else it names its own each time
    return message.follows_from_key and has_stream and array.view.keep is None


def _keep(key: Hashable, span: Span) -> None:
    global _weight
    if _weight > _MOST_KEPT:
        _kept.clear()
        _weight = 0
    _kept[key] = span
    _weight += len(span.nests) + _LEAST_WEIGHT
