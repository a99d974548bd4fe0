"""The receiver's half of a message: matching it to a receive, and reading its pieces. outbox.py has the protocol."""

import pickle
from collections.abc import Iterable, Sequence

from ..algorithms.schedule import Copy
from ..errors import Error, MismatchError, PeerFailedError, StaleHandleError, UnreachableError
from ..kernels import copies
from ..node.membership import Membership
from ..sharing.memory import HOST, Memory
from ..sharing.pairs import PairMappings
from . import notes
from .clocks import Clocks
from .fold import Array
from .links import Link
from .mover import Mover
from .notes import ANY_SOURCE, NOTE, Message
from .pair_routes import PairRoutes

#: A run of a message that can be read: its number, start and bytes; its serial, offset and mark; and enclosed data.
Piece = tuple[int, int, int, int, int, int, Array | None]
_NO_OFFER, _OFFERED, _CLAIMED = range(3)


class Arrival:
    """A message that has been announced. Its envelope is the context, tag, dtype, bytes and details of its note."""

    __slots__ = ("envelope", "is_cleared", "link", "missing", "number", "offer", "pieces")

    def __init__(self, link: Link, number: int, envelope: tuple[int, int, int, int, bytes], missing: int) -> None:
        self.link, self.number, self.envelope, self.missing = link, number, envelope, missing
        self.pieces: list[Piece] = []  # an offer is the only one
        self.offer, self.is_cleared = _NO_OFFER, False


class Receive:
    __slots__ = ("after", "array", "arrival", "error", "is_done", "marks", "message")

    def __init__(self, message: Message, array: object) -> None:
        self.message, self.array, self.is_done = message, array, False
        self.after = 0  # this rank's mark from which the array may be written
        self.marks: list[tuple[int, int]] = []  # each with its rank; from then on the array holds the message
        self.arrival: Arrival | None = None
        self.error: Error | None = None


class Inbox:
    def __init__(
        self, membership: Membership, clocks: Clocks, mover: Mover, mappings: PairMappings, routes: PairRoutes
    ) -> None:
        self._clocks, self._mover, self._mappings, self._routes = clocks, mover, mappings, routes
        self._rank, self._labels, self._label = clocks.rank, membership.world.labels, membership.world.label
        #: What has found no match, by context and tag, each in its order.
        self.posted: dict[tuple[int, int], list[Receive]] = {}
        self.unexpected: dict[tuple[int, int], list[Arrival]] = {}
        self.matched: dict[Receive, None] = {}  # until they are done
        self._incomplete: dict[tuple[int, int], Arrival] = {}  # by sender and number, while more notes may concern them

    def post(self, receive: Receive) -> None:
        _, _, _, peer, context, tag, _, _, _ = receive.message
        if arrivals := self.unexpected.get(key := (context, tag)):
            for index, arrival in enumerate(arrivals):
                if peer == arrival.link.peer or peer == ANY_SOURCE:
                    del arrivals[index]
                    if not arrivals:
                        del self.unexpected[key]
                    self._match(receive, arrival)
                    return
        self.posted.setdefault(key, []).append(receive)

    def cancel(self, receive: Receive) -> None:
        """Take back a receive that has found no match."""
        (receives := self.posted[key := receive.message[4:6]]).remove(receive)
        if not receives:
            del self.posted[key]

    def on_message(self, link: Link, note: Sequence[int], details: bytes) -> None:
        kind, _, context, number, tag, dtype, nbytes, serial, offset, mark = note
        arrival = Arrival(link, number, (context, tag, dtype, nbytes, details), 0 if serial else nbytes)
        if serial or not nbytes:
            arrival.pieces.append((number, 0, nbytes, serial, offset, mark, None))
        if kind == notes.OFFER or arrival.missing:
            arrival.offer, self._incomplete[link.peer, number] = _OFFERED if serial else _NO_OFFER, arrival
        if receives := self.posted.get(key := (context, tag)):
            for index, receive in enumerate(receives):
                if (peer := receive.message.peer) == link.peer or peer == ANY_SOURCE:
                    del receives[index]
                    if not receives:
                        del self.posted[key]
                    self._match(receive, arrival)
                    return
        self.unexpected.setdefault(key, []).append(arrival)

    def on_piece(self, link: Link, note: Sequence[int], data: Array | None) -> None:
        _, _, _, number, message, start, nbytes, serial, offset, mark = note
        if not (arrival := self._incomplete.get((link.peer, message))):  # it was refused
            link.post(notes.note(notes.TAKEN, number))
            return
        arrival.pieces.append((number, start, nbytes, serial, offset, mark, data))
        arrival.missing -= nbytes
        if not arrival.missing:
            del self._incomplete[link.peer, message]

    def on_withdrawal(self, link: Link, number: int) -> None:
        if (arrival := self._incomplete.get((link.peer, number))) and arrival.offer:
            self._decline(arrival)

    def on_forget(self, link: Link, serial: int) -> None:
        del link.tickets[serial]
        self._mappings.detach(link.local, serial)
        for arrival in self._incomplete.values():
            if arrival.offer and arrival.link is link and arrival.pieces[0][3] == serial:
                self._decline(arrival)

    def claim(self, receives: Iterable[Receive], stream: int | None) -> bool:
        """Claim the offers that can be taken now. If there are any, fence and read the rings before `deliver`."""
        has_claimed = False
        for receive in receives if self._incomplete else ():
            if not (arrival := receive.arrival) or arrival.offer != _OFFERED:
                continue
            link, (_, _, _, serial, _, mark, _), on_gpu = arrival.link, arrival.pieces[0], receive.message.view.on_gpu
            if not self._can_take(arrival, serial, on_gpu):
                self._decline(arrival)
                continue
            is_due = (on_gpu and stream is not None) or self._is_ready(receive, link, mark)
            if is_due and link.post_now(notes.note(notes.CLAIM, arrival.number)):
                arrival.offer, has_claimed = _CLAIMED, True
        return has_claimed

    def deliver(self, receives: Iterable[Receive], stream: int | None) -> bool:
        """Read the pieces that are there, without a stream in the background. Say whether anything was done."""
        tasks: list[copies.Task] = []
        waits: list[tuple[int, int]] = []
        queued: list[tuple[Receive, Link, int]] = []
        finished: list[Receive] = []
        on_host, has_read = True, False
        for receive in receives:
            if not (arrival := receive.arrival) or receive.is_done:
                continue
            # Pieces that could not be read yet would take the room that other receivers need.
            if arrival.missing and not arrival.is_cleared and self._clocks.has_passed(self._rank, receive.after):
                arrival.is_cleared = has_read = True
                arrival.link.post(notes.note(notes.CLEAR, arrival.number))
            if not (pieces := arrival.pieces) or arrival.offer == _OFFERED:
                continue
            link, (view, _, layout, *_) = arrival.link, receive.message
            if view.on_gpu and link.probe:
                self._routes.try_route(link)
            while pieces:
                number, start, nbytes, serial, offset, mark, data = pieces[-1]
                memory = self._memory(link, serial) if serial > 0 else None
                address = memory and view.on_gpu and self._mover.address(memory)
                if (not address or stream is None) and not self._is_ready(receive, link, mark):
                    break
                pieces.pop()
                has_read = True
                if memory and address:
                    theirs = notes.layout_in(arrival.envelope[4]) if arrival.offer else ()
                    tasks.append(copies.task(nbytes, address + offset, view.ptr, theirs, layout, 0, start))
                    waits.append((link.local, mark))
                    queued.append((receive, link, number))
                    on_host = on_host and memory.kind == HOST
                    continue
                if nbytes:
                    if view.on_gpu and stream is not None:
                        self._clocks.finish(stream)
                    place = data.ctypes.data if data is not None else memory.ptr + offset if memory else 0
                    self._mover.copy_now(view, Copy(start, nbytes, place), bool(memory and memory.kind != HOST), True)
                link.post(notes.note(notes.TAKEN, number))
            if not pieces and not arrival.missing:
                finished.append(receive)
                del self.matched[receive]
                if arrival.offer:
                    del self._incomplete[link.peer, arrival.number]
        if tasks:
            if stream is not None:
                self._clocks.hold(waits, stream)
            mark = self._mover.queue(tasks, on_host, stream)
            for receive, link, number in queued:
                link.post(NOTE.pack(notes.TAKEN, 0, 0, number, 0, 0, 0, 0, 0, mark))
                receive.marks.append((self._rank, mark))
        for receive in finished:
            receive.is_done = True  # last, since other threads read it without the lock, and then the marks
        return has_read

    def refuse(self, arrival: Arrival, error: Error) -> None:
        """Drop a message, and tell its sender why."""
        link = arrival.link
        self._incomplete.pop((link.peer, arrival.number), None)
        link.post(notes.note(notes.REFUSE, arrival.number, pickle.dumps(error)))
        for number, *_ in () if arrival.offer else arrival.pieces:
            link.post(notes.note(notes.TAKEN, number))
        arrival.pieces, arrival.offer = [], _NO_OFFER

    def close(self) -> None:
        self.posted, self.matched, self._incomplete = {}, {}, {}

    def _match(self, receive: Receive, arrival: Arrival) -> None:
        message, (_, _, dtype, nbytes, details), link = receive.message, arrival.envelope, arrival.link
        receive.arrival = arrival
        if dtype != message.dtype or nbytes != message.nbytes:
            receive.error = MismatchError(
                f"rank {self._labels[link.peer]} sent {notes.contents(nbytes, dtype, details)}{message.with_tag()}, "
                f"but rank {self._label}'s receive is for {message.contents()}. "
                "Nothing was written, and the message is dropped"
            )
        elif self._routes.is_strict and message.view.on_gpu:
            receive.error = self._routes.strict_fault(link)
        if receive.error:
            receive.is_done = True
            self.refuse(arrival, receive.error)
        else:
            self.matched[receive] = None

    def _decline(self, arrival: Arrival) -> None:
        arrival.pieces, arrival.offer, arrival.missing = [], _NO_OFFER, arrival.envelope[3]

    def _can_take(self, arrival: Arrival, serial: int, on_gpu: bool) -> bool:
        link = arrival.link
        ticket = link.tickets[serial]
        if ticket.kind != HOST and not (on_gpu and self._clocks.address and self._routes.try_route(link)):
            return False
        try:
            self._mappings.attach(link.local, ticket)
        except (StaleHandleError, UnreachableError):
            return False
        return True

    def _is_ready(self, receive: Receive, link: Link, mark: int) -> bool:
        return self._clocks.has_passed(self._rank, receive.after) and self._clocks.has_passed(link.local, mark)

    def _memory(self, link: Link, serial: int) -> Memory:
        try:
            return self._mappings.attach(link.local, link.tickets[serial])
        except StaleHandleError:
            raise PeerFailedError(f"rank {self._labels[link.peer]} is gone, and its message with it") from None
