"""The receiver's half of a message: checking it, and reading its pieces. outbox.py has the protocol."""

import pickle
from collections.abc import Iterable, Sequence

from ..algorithms.schedule import Copy
from ..calls.worker import Worker
from ..errors import Error, MismatchError, PeerFailedError, StaleHandleError
from ..kernels import copies
from ..sharing.memory import HOST, Memory
from ..transport.reducer import Array
from . import headers
from .headers import HEADER
from .links import Link
from .matching import Matching
from .probes import Probes
from .transfer import Arrival, Piece, Receive
from .unpinned import Unpinned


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
        arrival = Arrival(link, header, details, next(self.matching.order))
        if arrival.missing:
            self.incomplete[link.peer, arrival.number] = arrival
        if receive := self.matching.receive_for(arrival):
            self._match(receive, arrival)

    def on_piece(self, link: Link, header: Sequence[int], data: Array | None) -> None:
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

    def deliver(self, receives: Iterable[Receive], stream: int | None) -> bool:
        """Read the pieces that are there. Without a stream, only once their marks have passed. Say if any were."""
        tasks: list[copies.Task] = []
        queued: list[tuple[Receive, Link, Piece]] = []
        emptied: list[Receive] = []
        over_pcie, has_moved = True, False
        for receive in receives:
            if receive not in self.ready or not (arrival := receive.arrival):
                continue
            link, out, pieces = arrival.link, receive.array, arrival.pieces
            if arrival.missing and not arrival.is_cleared:
                has_moved |= self._clear(receive, arrival)
            if link.has_probe and out.on_gpu:
                self._probes.answer(link)
            while pieces:
                _, start, nbytes, block, offset, mark, _ = piece = pieces[-1]
                memory = self._memory(link, block) if block > 0 else None
                address = memory and out.on_gpu and self._unpinned.address(memory)
                if (not address or stream is None) and not self._counters.have_passed((receive.after, mark)):
                    break
                if memory and address:
                    tasks.append(copies.task(nbytes, address + offset, out.ptr, (), out.layout, 0, start))
                    queued.append((receive, link, piece))
                    over_pcie = over_pcie and memory.kind == HOST
                else:
                    self._read_now(receive, link, piece, memory, stream)
                pieces.pop()
                has_moved = True
            if not pieces and (arrival.is_cleared or not arrival.missing):
                emptied.append(receive)
        if tasks:
            self._queue(tasks, queued, over_pcie, stream)
        for receive in emptied:  # last, since other threads read `is_done` without the lock, and then the marks
            del self.ready[receive]
            if receive.arrival and not receive.arrival.missing:
                del self.matched[receive]
                receive.is_done = True
        return has_moved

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
        receive.arrival, link = arrival, arrival.link
        error: Error | None = None
        code, details = headers.code_of(receive.array.dtype)
        if code != arrival.code or receive.nbytes != arrival.nbytes:
            sent = headers.contents(arrival.nbytes, arrival.code, arrival.details) + headers.with_tag(receive.tag)
            error = MismatchError(
                f"rank {self._labels[link.peer]} sent {sent}, but rank {self._label}'s receive is for "
                f"{headers.contents(receive.nbytes, code, details)}. Nothing was written, and the message is dropped"
            )
        elif self._probes.is_strict and receive.array.on_gpu:
            error = self._probes.strict_fault(link)
        if error:
            self.refuse(arrival, error)
            receive.error, receive.is_done = error, True
            return
        self.matched[receive] = self.ready[receive] = None
        if arrival.missing:
            arrival.receive = receive

    def _clear(self, receive: Receive, arrival: Arrival) -> bool:
        """Pieces that could not be read yet would take the room that other receivers need."""
        if self._counters.has_passed(receive.after):
            arrival.is_cleared = True
            arrival.link.post(headers.header(headers.CLEAR, arrival.number))
        return arrival.is_cleared

    def _read_now(self, receive: Receive, link: Link, piece: Piece, memory: Memory | None, stream: int | None) -> None:
        number, start, nbytes, _, offset, _, data = piece
        if nbytes:
            if receive.array.on_gpu and stream is not None:
                self._counters.enter(stream)
                self._counters.finish(stream)
            place = data.ctypes.data if data is not None else memory.ptr + offset if memory else 0
            self._unpinned.copy(receive.array, Copy(start, nbytes, place), bool(memory and memory.kind != HOST), True)
        link.post(headers.header(headers.TAKEN, number))

    def _queue(
        self, tasks: list[copies.Task], queued: list[tuple[Receive, Link, Piece]], over_pcie: bool, stream: int | None
    ) -> None:
        stream = self._counters.messages_stream if stream is None else stream
        counter = self._counters.enter(stream)
        counter.wait([piece[5] for _, _, piece in queued], stream)
        mark = counter.copy(tasks, stream, over_pcie)
        for receive, link, piece in queued:
            link.post(HEADER.pack(headers.TAKEN, 0, 0, piece[0], 0, 0, 0, 0, 0, mark))
            receive.marks = (
                (*(each for each in receive.marks if not self._counters.has_passed(each)), mark)
                if receive.marks
                else (mark,)
            )

    def _memory(self, link: Link, block: int) -> Memory:
        try:
            return self._mappings.attach(link.local, link.tickets[block])
        except StaleHandleError:
            raise PeerFailedError(f"rank {self._labels[link.peer]} is gone, and its message with it") from None
