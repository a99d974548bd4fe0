"""Parcels: messages of bytes, for a front end that does its own matching and has a Group for nothing else.

A parcel lies whole in its sender's eager buffer before it is announced, so its receiver needs nothing more of the
sender. The front end makes the copies out of the buffer, and says when they are complete.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..algorithms.choice import PINNED_STAGING_BYTES
from ..algorithms.schedule import Copy
from ..arrays import dtypes
from ..arrays.operand import Operand
from ..arrays.view import flat_at
from ..calls.worker import Worker
from ..cuda.device import Gpu, visible
from ..errors import CudaError
from ..kernels import copies
from ..node import waiting
from ..sharing.memory import HOST
from ..transport.reducer import HostArray
from . import headers
from .buffer import SMALL, Spot
from .calls import Messages
from .headers import HEADER
from .matching import Envelope
from .transfer import Arrival, Peers, Send

_BYTE = dtypes.BY_NAME["uint8"]
_NO_ARRAY = Operand(None, 0, (0,), _BYTE, 0, False)


class Parcels:
    """Any thread may use it. The Group is made without a GPU, since the program may not have chosen one yet."""

    def __init__(self, worker: Worker, messages: Messages) -> None:
        self._worker, self._counters = worker, worker.counters
        self._endpoint, self._outbox, self._inbox = messages.endpoint, messages.endpoint.outbox, messages.endpoint.inbox
        self._links, self._buffer = messages.endpoint.links, messages.endpoint.outbox.buffer
        self._peers = Peers(range(worker.membership.world.size), headers.IN_GROUP)
        self.gpu: Gpu | None = None
        self.is_time_sliced = functools.cache(self._is_time_sliced)

    def take_gpu(self, gpu: Gpu) -> bool:
        """Say whether this is the rank's GPU, which the first one becomes."""
        if not self.gpu:
            with self._worker.lock:
                if not self.gpu:
                    self._worker.membership.take_gpu(gpu)
                    self._counters.prepare()
                    self.gpu = gpu
        return gpu is self.gpu

    def reserve(self, nbytes: int, readers: Sequence[int], is_from_gpu: bool, is_needed: bool) -> Spot | None:
        """Return room for a parcel. If it `is_needed`, host memory is taken without bound."""
        with self._worker.lock:
            self._check()
            self._endpoint.poll()
            on_gpu = is_from_gpu and not (nbytes <= PINNED_STAGING_BYTES and self.is_time_sliced(self.gpu))
            for reader in readers if on_gpu else ():
                on_gpu &= self._endpoint.probes.reads_gpu(self._links[reader], nbytes)
            try:
                spot = self._buffer.take(on_gpu, SMALL, nbytes) or self._buffer.find_whole(on_gpu, nbytes, False)
            except (CudaError, MemoryError):
                spot = None
            return spot or (self._buffer.find_whole(False, nbytes, True) if is_needed else None)

    def cancel(self, spot: Spot, mark: int) -> None:
        """Give back room that will not be announced."""
        with self._worker.lock:
            self._buffer.draining.append((mark, spot))

    def address(self, spot: Spot) -> tuple[int, bool]:
        """Return where queued copies find some room, or 0; and whether that is in host memory."""
        block, start, _ = spot
        if block.memory.kind != HOST:
            return block.memory.ptr + start, False
        with self._worker.lock:
            base = self._endpoint.unpinned.address(block.memory)
        return base and base + start, True

    def copy(self, tasks: Sequence[copies.CopyTask], stream: int, is_over_pcie: bool) -> int:
        """Queue copies to the buffer, and return their mark. The GPU's context must be current."""
        with self._worker.lock:
            self._worker.streams.admit(stream)
            return self._counters.enter(stream).copy(tasks, stream, is_over_pcie)

    def announce(
        self, context: int, tag: int, readers: Sequence[int], nbytes: int, spot: Spot | None, mark: int
    ) -> None:
        """Tell ranks of a parcel that is there from a mark on. An empty one has no spot."""
        outbox = self._outbox
        with self._worker.lock:
            if spot and len(readers) > 1:
                outbox.readers[spot] = len(readers)
            for reader in readers:
                send = Send(_NO_ARRAY, reader, context, self._peers)
                send.link, send.number, send.is_done = self._links[reader], next(outbox.numbers), True
                block, start = outbox.note_untaken(send, spot, mark)
                send.link.post(
                    HEADER.pack(headers.MESSAGE, 0, context, send.number, tag, 0, nbytes, block, start, mark)
                )
            self._note_backlog()

    def find(self, envelope: Envelope, takes: bool = True) -> Arrival:
        """Return the oldest parcel with a context, a tag and a sender. It must have been announced, or be about to."""
        matching = self._inbox.matching
        if not self._has_come(envelope):
            self._worker.membership.control.wait(
                lambda: self._has_come(envelope), lambda: envelope[2:], "send a message"
            )
        with self._worker.lock:
            found = matching.take(envelope) if takes else matching.unexpected[envelope][0]
        assert found
        return found

    def await_marks(self, marks: Sequence[int]) -> None:
        if not self._counters.have_passed(marks):
            waiting.until(lambda: self._counters.have_passed(marks), check=self._check)
        self._check()  # it may have been the watchdog that let them pass

    def have_passed(self, marks: Sequence[int]) -> bool:
        return self._counters.have_passed(marks)

    def on_gpu(self, arrival: Arrival) -> tuple[int, bool]:
        """Wait for a parcel's bytes. Return where copies on this rank's GPU find them, or 0; and if in host memory."""
        _, _, _, block, offset, mark, _ = arrival.pieces[0]
        link = arrival.link
        if link.has_probe or not (found := link.addresses.get(block)):
            with self._worker.lock:
                found = self._inbox.address(link, block)
        self.await_marks((mark,))
        return found[0] and found[0] + offset, found[1]

    def on_host(self, arrival: Arrival) -> HostArray:
        """Wait for a parcel's bytes, and return them or a copy."""
        _, _, nbytes, block, offset, mark, _ = arrival.pieces[0]
        self.await_marks((mark,))
        with self._worker.lock:
            memory = self._inbox.memory(arrival.link, block)
            if memory.kind == HOST:
                return flat_at(memory.ptr + offset, nbytes, _BYTE.storage)
            data = np.empty(nbytes, np.uint8)
            target = Operand(data, data.ctypes.data, data.shape, _BYTE, nbytes, False)
            self._endpoint.unpinned.copy(target, Copy(0, nbytes, memory.ptr + offset), True, True)
            return data

    def release(self, arrivals: Sequence[Arrival]) -> None:
        """Tell the senders that parcels will be read no more."""
        with self._worker.lock:
            for arrival in arrivals:
                arrival.link.post(HEADER.pack(headers.TAKEN, 0, 0, arrival.number, 0, 0, 0, 0, 0, 0))
            self._note_backlog()

    def _is_time_sliced(self, gpu: Gpu) -> bool:
        """A wrong guess costs only speed."""
        return self._peers.size > len(visible()) and not gpu.attribute("MPS_ENABLED")

    def _note_backlog(self) -> None:
        if self._links.backlogged:
            self._worker.note_pending()

    def _has_come(self, envelope: Envelope) -> bool:
        with self._worker.lock:
            if envelope not in self._inbox.matching.unexpected:
                self._endpoint.advance()
            return envelope in self._inbox.matching.unexpected

    def _check(self) -> None:
        if self._worker.health.alarm[0]:
            self._worker.health.check()
