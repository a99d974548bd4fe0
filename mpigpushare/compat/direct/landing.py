"""The buffer that MPI gets for a receive into a GPU array, when a note is expected.

It needs room for the message all the same, since the sender may pass host memory. So it is pageable, which costs
nothing until it is written.
"""

import numpy as np
from mpi4py import MPI

from ...cuda import steps
from ...sharing.memory import Memory
from ..copy_stream import CopyStream
from ..spans import Span
from ..staging import StandIn, arrived
from . import places

#: Those that have never been written, with their addresses, by the bit length of their size.
_untouched: dict[int, list[tuple[MPI.buffer, int]]] = {}


class Landing(StandIn):
    """Its methods but the first are called under the lock."""

    _scratch: Memory | None = None
    #: Whether nothing has been written to it, nor will be.
    is_untouched = False

    def __init__(self, span: Span) -> None:
        self._span, self._bits = span, (span.nbytes - 1).bit_length()
        try:
            self._room = _untouched[self._bits].pop()
        except LookupError:
            buffer = MPI.buffer(np.empty(1 << self._bits, np.uint8))
            self._room = buffer, buffer.address
        self.spec = [self._room[0], *span.tail]

    def unload(self, status: MPI.Status | None) -> CopyStream | None:
        span, address = self._span, self._room[1]
        if status is None or not 0 < (nbytes := arrived(status)) <= span.nbytes:
            return None
        span.comes_through_host = True
        if not span.is_contiguous:  # a kernel cannot read pageable memory
            self._scratch = places.take_scratch(span.stream.gpu, nbytes)
            span.stream.queue(steps.copy(self._scratch.ptr, address, nbytes))
            address = self._scratch.ptr
        span.stream.queue(span.copy(address, nbytes, True))
        return span.stream

    def close(self) -> None:
        if self._scratch:
            places.give_back(self._scratch)
        if self.is_untouched:
            _untouched.setdefault(self._bits, []).append(self._room)
