"""The receiver's half of a message: checking it, and reading its pieces. outbox.py has the protocol."""

import itertools
import pickle
from collections.abc import Iterable, Sequence

from ..algorithms.schedule import Copy
from ..calls.worker import Worker
from ..errors import Error, MismatchError, PeerFailedError, StaleHandleError
from ..kernels import copies
from ..sharing.ledger import Ticket
from ..sharing.memory import HOST, Memory
from ..transport.reducer import HostArray
from . import headers
from .headers import HEADER, TAKEN
from .links import Link
from .matching import Matching
from .probes import Probes
from .transfer import Arrival, Piece, Receive
from .unpinned import Unpinned

_MOST_COMPANIONS, _COMPANION_BYTES = 32, 1 << 20


class Inbox:
    def __init__(self, worker: Worker, unpinned: Unpinned, probes: Probes) -> None:
        self._counters, self._mappings, self._unpinned, self._probes = (
            worker.counters,
            worker.mappings,
            unpinned,
            probes,
        )
        self._labels, self._label = worker.membership.world.labels, worker.membership.world.label
        self.matching = Matching()
        #: The receives that have a message and are not done; and those that have pieces to read, or owe a CLEAR.
        self.matched: dict[Receive, None] = {}
        self.ready: dict[Receive, None] = {}
        #: By sender and number, the messages of which pieces are still to come.
        self.incomplete: dict[tuple[int, int], Arrival] = {}

    def post(self, receive: Receive) -> None:
        if arrival := self.matching.message_for(receive):
            self._match(receive, arrival)

    def on_message(self, link: Link, header: Sequence[int], details: bytes) -> None:
        arrival = Arrival(link, header, details)
        if arrival.missing:
            self.incomplete[link.peer, arrival.number] = arrival
        if receive := self.matching.receive_for(arrival):
            self._match(receive, arrival)

    def on_piece(self, link: Link, header: Sequence[int], data: HostArray | None) -> None:
        _, _, _, number, message, start, nbytes, block, offset, mark = header
        if not (arrival := self.incomplete.get((link.peer, message))):  # it was refused
            link.post(headers.header(headers.TAKEN, number))
            return
        arrival.pieces.append((number, start, nbytes, block, offset, mark, data))
        arrival.missing -= nbytes
        if arrival.receive:
            self.ready[arrival.receive] = None
        if not arrival.missing:
            arrival.receive = None
            del self.incomplete[link.peer, message]

    def on_grant(self, link: Link, block: int, ticket: Ticket) -> None:
        link.tickets[block] = ticket
        link.addresses.pop(block, None)

    def deliver(self, receives: Iterable[Receive], stream: int | None) -> bool:
        """Read the pieces that are there. Without a stream, only once their marks have passed. Say if any were."""
        batch, emptied, has_moved = _Batch(), list[Receive](), False
        for receive in receives:
            if receive not in self.ready or not (arrival := receive.arrival):
                continue
            if arrival.missing and not arrival.is_cleared:
                has_moved |= self._clear(receive, arrival)
            while arrival.pieces and self._read(receive, arrival.link, arrival.pieces[-1], stream, batch):
                arrival.pieces.pop()
                has_moved = True
            if not arrival.pieces and (not arrival.missing or arrival.is_cleared):
                emptied.append(receive)
        if batch.tasks:
            self._queue(batch, stream)
        for receive in emptied:  # last, since other threads read `is_done` without the lock, and then the marks
            del self.ready[receive]
            if receive.arrival and not receive.arrival.missing:
                del self.matched[receive]
                receive.is_done = True
        return has_moved

    def with_companions(self, receives: Sequence[Receive], stream: int | None) -> Sequence[Receive]:
        """Add a few small requests that were begun on a stream and have their data, so that one launch reads all."""
        if stream is None or not len(receives) < len(self.ready) <= _MOST_COMPANIONS:
            return receives
        others = [each for each in self.ready if each.user_stream == stream and not each.is_awaited]
        return [*receives, *filter(self._is_small_and_there, others)]

    def address(self, link: Link, block: int) -> tuple[int, bool]:
        """Return where queued copies find a peer's block, or 0; and whether that is in host memory."""
        if link.has_probe:
            self._probes.answer(link)
        if block <= 0:
            return 0, True
        memory = self.memory(link, block)
        return link.addresses.setdefault(block, (self._unpinned.address(memory), memory.kind == HOST))

    def memory(self, link: Link, block: int) -> Memory:
        try:
            return self._mappings.attach(link.local, link.tickets[block])
        except StaleHandleError:
            raise PeerFailedError(f"rank {self._labels[link.peer]} is gone, and its message with it") from None

    def refuse(self, arrival: Arrival, error: Error) -> None:
        """Drop a message, and tell its sender why."""
        link = arrival.link
        self.incomplete.pop((link.peer, arrival.number), None)
        link.post(headers.header(headers.REFUSE, arrival.number, pickle.dumps(error)))
        while arrival.pieces:
            link.post(headers.header(headers.TAKEN, arrival.pieces.pop()[0]))

    def close(self) -> None:
        self.matching.posted, self.matched, self.ready, self.incomplete = {}, {}, {}, {}

    def _match(self, receive: Receive, arrival: Arrival) -> None:
        receive.arrival = arrival
        is_alike = receive.nbytes == arrival.nbytes and headers.code_of(receive.array.dtype)[0] == arrival.code
        if (not is_alike or self._probes.is_strict) and (error := self._fault(receive, arrival, is_alike)):
            self.refuse(arrival, error)
            receive.error, receive.is_done = error, True
            return
        self.matched[receive] = self.ready[receive] = None
        if arrival.missing:
            arrival.receive = receive

    def _fault(self, receive: Receive, arrival: Arrival, is_alike: bool) -> Error | None:
        if is_alike:
            return self._probes.strict_fault(arrival.link) if receive.array.on_gpu else None
        sent = headers.contents(arrival.nbytes, arrival.code, arrival.details) + headers.with_tag(receive.tag)
        expected = headers.contents(receive.nbytes, *headers.code_of(receive.array.dtype))
        return MismatchError(
            f"rank {self._labels[arrival.link.peer]} sent {sent}, but rank {self._label}'s receive is for {expected}. "
            "Nothing was written, and the message is dropped"
        )

    def _is_small_and_there(self, receive: Receive) -> bool:
        if receive.nbytes > _COMPANION_BYTES or not receive.array.on_gpu or not (arrival := receive.arrival):
            return False
        marks = [receive.after, *(piece[5] for piece in arrival.pieces)]
        return not arrival.missing and self._counters.have_passed(marks)

    def _clear(self, receive: Receive, arrival: Arrival) -> bool:
        """Pieces that could not be read yet would take the room that other receivers need."""
        if self._counters.has_passed(receive.after):
            arrival.is_cleared = True
            arrival.link.post(headers.header(headers.CLEAR, arrival.number))
        return arrival.is_cleared

    def _read(self, receive: Receive, link: Link, piece: Piece, stream: int | None, batch: "_Batch") -> bool:
        """Add a piece to the batch, or else read it now. Return False if it is too early for that."""
        number, start, nbytes, block, offset, mark, _ = piece
        out, address = receive.array, 0
        if out.on_gpu:
            address, is_on_host = (not link.has_probe and link.addresses.get(block)) or self.address(link, block)
        if (not address or stream is None) and not self._counters.have_passed((receive.after, mark)):
            return False
        if not address:
            self._read_now(receive, link, piece, stream)
            return True
        batch.tasks.append(copies.task(nbytes, address + offset, out.ptr, (), out.layout, 0, start))
        batch.marks.append(mark)
        batch.pieces.append((receive, link, number))
        batch.is_over_pcie &= is_on_host
        return True

    def _read_now(self, receive: Receive, link: Link, piece: Piece, stream: int | None) -> None:
        number, start, nbytes, block, offset, _, data = piece
        if nbytes:
            if receive.array.on_gpu and stream is not None:
                self._counters.enter(stream)
                self._counters.finish(stream)
            if data is not None:
                self._unpinned.copy(receive.array, Copy(start, nbytes, data.ctypes.data), False, True)
            else:
                memory = self.memory(link, block)
                self._unpinned.copy(receive.array, Copy(start, nbytes, memory.ptr + offset), memory.kind != HOST, True)
        link.post(HEADER.pack(TAKEN, 0, 0, number, 0, 0, 0, 0, 0, 0))

    def _queue(self, batch: "_Batch", stream: int | None) -> None:
        stream = self._counters.messages_stream if stream is None else stream
        counter = self._counters.enter(stream)
        counter.wait(batch.marks, stream)
        mark = counter.copy(batch.tasks, stream, batch.is_over_pcie)
        for receive, link, number in batch.pieces:
            link.post(HEADER.pack(TAKEN, 0, 0, number, 0, 0, 0, 0, 0, mark))
            receive.marks = [*itertools.filterfalse(self._counters.has_passed, receive.marks), mark]


class _Batch:
    """The pieces that one launch reads, each with its task, the mark from which it is there, and its number."""

    is_over_pcie = True

    def __init__(self) -> None:
        self.tasks: list[copies.CopyTask] = []
        self.marks: list[int] = []
        self.pieces: list[tuple[Receive, Link, int]] = []
