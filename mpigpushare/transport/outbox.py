"""The sender's half of a message. The notes are in notes.py, and marks in clocks.py.

A message is announced at once, so that it keeps its place in the order. Its data goes one of three ways:
  parked     The sender copies all of it to its buffer, at once or when there is room, and is done. The room is used
             again when the mark of the receiver's TAKEN has passed.
  in pieces  Without room it waits for CLEAR. Then it parks piece after piece, in a block that only matched messages
             may use, so unmatched ones cannot hold it up.
  in place   It makes an OFFER of its array, and waits for TAKEN and that mark. If the receiver is slow to come:
               sender:   post WITHDRAW, fence, read the ring. If there is no CLAIM, park the message after all.
               receiver: post CLAIM, fence, read the ring. If there is a WITHDRAW, answer CLEAR and not TAKEN.
             One of the two sees the other's note, so the array is never read after the sender has gone on.
"""

import collections
import functools
import pickle
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..algorithms.choice import PINNED_STAGING_BYTES
from ..algorithms.schedule import Copy
from ..arrays.view import flat_at
from ..errors import Error
from ..kernels import copies
from ..node.membership import Membership
from ..node.segment import fence
from ..sharing.memory import DEVICE, HOST
from ..sharing.pairs import PairMappings
from ..sharing.registrations import Registration
from . import notes, packing, parking
from .clocks import Clocks
from .links import Link
from .mover import Mover
from .notes import NOTE, Message
from .pair_routes import PairRoutes
from .parking import Parking, Spot

IN_PLACE_BYTES = 1 << 20  # beyond it a second copy costs more than waiting for the receiver
OFFER_SECONDS = 0.001  # for which an offer stands once the sender has nothing else to wait for

NEW, WAITING, CLEARED, OFFERED, WITHDRAWING, CLAIMED, LEAVING, DONE = range(8)
_BYTE = np.dtype(np.uint8)


class Send:
    # Most sends leave these as they are.
    state, number, sent = NEW, 0, 0
    stream: int | None = None  # of an isend
    after = 0  # this rank's mark from which the array may be read
    registration: Registration | None = None  # if the array may be offered
    place = 0, 0  # the serial and offset of an offer
    until = 0.0  # when an offer is withdrawn
    error: Error | None = None
    has_request = is_told = False  # whether one is open, which is to raise the error; and whether it has

    def __init__(self, message: Message, array: object, link: Link) -> None:
        self.message, self.array, self.link = message, array, link
        self.marks: list[tuple[int, int]] = []  # each with its rank; from then on the array may be changed


#: A run that has been parked: its send, its spot, its start in the message and its bytes.
_Piece = tuple[Send, Spot | None, int, int]


class Outbox:
    def __init__(
        self, membership: Membership, clocks: Clocks, mover: Mover, mappings: PairMappings, routes: PairRoutes
    ) -> None:
        self._clocks, self._mover, self._mappings, self._routes = clocks, mover, mappings, routes
        self._rank, self.parking = clocks.rank, Parking(membership, mappings)
        self._membership = membership
        #: Takes a route, why there is no faster one, and bytes.
        self.count: Callable[[str, str, int], None] | None = None
        self.active: dict[int, Send] = {}  # by number, until they are DONE
        self.parked: dict[int, tuple[Send, Spot | None, int]] = {}  # by number, with a mark, until they are TAKEN
        self.refused: list[Send] = []  # until their errors have been raised
        self.landing: list[tuple[_Piece, int]] = []  # for other nodes, until they are in host memory
        self.draining: collections.deque[tuple[int, int, Spot]] = collections.deque()  # until a rank's mark passes
        self._numbers = 0

    @functools.cached_property
    def _is_time_sliced(self) -> bool:
        return self._membership.is_time_sliced

    def begin(self, sends: Sequence[Send], stream: int | None) -> None:
        """Announce NEW sends in their order, and park those that there is room for. If this raises, none is."""
        for send in sends:
            if send.registration:
                self._consider_offer(send, send.registration)
        pieces, mark = self._park(sends, stream)
        if len(pieces) == len(sends) and all([piece[3] == piece[0].message.nbytes for piece in pieces]):  # noqa: C419
            for piece in pieces:
                self._post(piece, mark)
            return
        parked = {piece[0]: piece for piece in pieces}
        if stream is not None and not mark:
            mark = self._clocks.tick(stream)
        for send in sends:
            if send.message.view.on_gpu:
                send.after = mark
            if send in parked:
                self._post(parked[send], mark)
            else:
                self._announce(send)

    def push(self, sends: Sequence[Send], stream: int | None) -> bool:
        """Park what there is room for by now, without a stream in the background. Say whether there was any."""
        for send in sends:
            if send.state == WITHDRAWING:  # the ring has been read since, and had no CLAIM
                send.state = WAITING
        pieces, mark = self._park(sends, stream)
        for piece in pieces:
            self._post(piece, mark)
        return bool(pieces)

    def withdraw(self, sends: Iterable[Send]) -> None:
        """Take back the offers that have stood for long enough. The ring must be read before the next `push`."""
        for send in sends:
            if send.state == OFFERED:
                send.until = send.until or time.monotonic() + OFFER_SECONDS
                if time.monotonic() > send.until and send.link.post_now(notes.note(notes.WITHDRAW, send.number)):
                    fence()
                    send.state = WITHDRAWING

    def settle(self) -> None:
        """Post the pieces that have landed, and finish the sends whose last notes have left."""
        while self.landing and self._clocks.has_passed(self._rank, self.landing[0][1]):
            self._post_piece(*self.landing.pop(0))
        for send in list(self.active.values()):
            if send.state != LEAVING or send.link.backlog or any(piece[0] is send for piece, _ in self.landing):
                continue
            if send.message.view.on_gpu or all(self._clocks.has_passed(*each) for each in send.marks):
                self._finish(send)

    def reclaim(self) -> None:
        """Free the room that receivers have read."""
        draining, has_passed = self.draining, self._clocks.has_passed
        for _ in range(len(draining)):
            rank, mark, (block, start, end) = entry = draining.popleft()
            if has_passed(rank, mark):
                block.give_back(start, end)
            else:
                draining.append(entry)

    def on_taken(self, link: Link, number: int, mark: int) -> None:
        if found := self.parked.pop(number, None):
            _, spot, own_mark = found
            if spot:  # a refused piece may not even have been written yet
                self.draining.append((link.local, mark, spot) if mark else (self._rank, own_mark, spot))
        elif send := self.active.get(number):
            send.marks.append((link.local, mark))
            send.state = LEAVING
            if self.count:
                self.count("copied once", "", send.message.nbytes)

    def on_answer(self, kind: int, number: int) -> None:
        """Take a CLAIM or a CLEAR. Either may be for a send that has gone on meanwhile."""
        if send := self.active.get(number):
            if kind == notes.CLEAR and send.state < LEAVING:
                send.state = CLEARED
            elif kind == notes.CLAIM and send.state in (OFFERED, WITHDRAWING):
                send.state = CLAIMED

    def on_refusal(self, number: int, details: bytes) -> None:
        if send := next((send for send in self.unreceived() if send.number == number), None):
            send.error = pickle.loads(details)
            self.refused.append(send)
            self._finish(send)

    def unreceived(self) -> list[Send]:
        return list(dict.fromkeys((*self.active.values(), *(each[0] for each in self.parked.values()))))

    def close(self) -> None:
        self.active, self.parked, self.refused, self.landing, self.parking.blocks = {}, {}, [], [], {}
        self.draining.clear()

    def _consider_offer(self, send: Send, registration: Registration) -> None:
        message, link, memory, send.registration = send.message, send.link, registration.memory, None
        if not memory or link.local < 0 or (message.layout and memory.kind == HOST):
            return
        if memory.kind != HOST and (self._routes.reaches(link, message.nbytes) is False or not self._clocks.address):
            return
        if (ticket := self._mappings.ticket(registration)) and not ticket.refusal:
            link.tell(ticket)
            send.state, send.place = OFFERED, (ticket.serial, message.view.ptr - memory.ptr)

    def _park(self, sends: Sequence[Send], stream: int | None) -> tuple[list[_Piece], int]:
        """Copy to the buffer. Return the pieces, and the mark from which those of GPU arrays are there."""
        pieces: list[_Piece] = []
        tasks: list[copies.Task] = []
        on_host, clocks, prefers_host = True, self._clocks, self._is_time_sliced and _suit_copy_engines(sends)
        try:
            for send in sends:
                if send.state > CLEARED:
                    continue
                message, start = send.message, send.sent
                view, nbytes = message.view, message.nbytes - start
                if not nbytes:
                    pieces.append((send, None, 0, 0))
                    continue
                if (stream is None or not view.on_gpu) and not clocks.has_passed(self._rank, send.after):
                    continue
                on_gpu = view.on_gpu and not prefers_host
                on_gpu = on_gpu and bool(clocks.address and self._routes.reaches(send.link, message.nbytes))
                if not (spot := self._take(DEVICE if on_gpu else HOST, nbytes, send.state == CLEARED)):
                    continue
                memory, nbytes = spot[0].memory, min(nbytes, spot[2] - spot[1])
                pieces.append((send, spot, start, nbytes))
                if address := memory.ptr if on_gpu else view.on_gpu and self._mover.address(memory):
                    tasks.append(copies.task(nbytes, view.ptr, address + spot[1], message.layout, (), start))
                    on_host = on_host and not on_gpu
                    continue
                if stream is not None and view.on_gpu:
                    clocks.finish(stream)
                self._mover.copy_now(view, Copy(start, nbytes, memory.ptr + spot[1]), False, unpack=False)
            return pieces, self._mover.queue(tasks, on_host, stream) if tasks else 0
        except Exception:
            self.draining.extend((self._rank, 0, spot) for _, spot, _, _ in pieces if spot)
            raise

    def _take(self, kind: str, nbytes: int, is_matched: bool) -> Spot | None:
        """Return room for all of the bytes; or for a piece, if the rest would fit too or a receive is waiting."""
        take = self.parking.take
        if spot := take(kind, nbytes, (0,)):
            return spot
        self.reclaim()
        spot = take(kind, nbytes, (0, 1)) or self.parking.take_part(kind, nbytes)
        return spot or (take(kind, min(nbytes, parking.PIECE_BYTES), (2,)) if is_matched else None)

    def _announce(self, send: Send) -> None:
        """Post the note of a send that is not parked."""
        _, nbytes, _, _, context, tag, dtype, details, _ = send.message
        send.number = self._numbers = number = self._numbers + 1
        self.active[number] = send
        if send.state == OFFERED:
            kind, details = notes.OFFER, send.message.details_of_offer()
        else:
            kind, send.state = notes.MESSAGE, WAITING
        send.link.post(
            NOTE.pack(kind, len(details), context, number, tag, dtype, nbytes, *send.place, send.after) + details
        )

    def _post(self, piece: _Piece, mark: int) -> None:
        send, spot, start, nbytes = piece
        view, total, _, _, context, tag, dtype, details, _ = send.message
        link, send.sent, serial, offset = send.link, start + nbytes, 0, 0
        if not view.on_gpu or not spot:
            mark = 0
        elif mark:
            send.marks.append((self._rank, mark))
        if self.count and spot and send.sent == total:
            self.count(*self._routes.describe(link, view.on_gpu, spot[0].memory.kind, total, start > 0), total)
        if send.state != NEW or nbytes < total or (link.local < 0 and spot):
            if send.state == NEW:
                self._announce(send)
            if link.local < 0:
                self.landing.append((piece, mark))
            else:
                self._post_piece(piece, mark)
            if send.sent == total:
                send.state = LEAVING
            return
        if spot:
            serial, offset = (ticket := spot[0].ticket).serial, spot[1]
            if serial not in link.told:
                link.tell(ticket)
        send.number = self._numbers = number = self._numbers + 1
        self.parked[number] = send, spot, mark
        head = NOTE.pack(notes.MESSAGE, len(details), context, number, tag, dtype, total, serial, offset, mark)
        link.post(head + details)
        if link.backlog:
            send.state = LEAVING
            link.when_written(functools.partial(self._finish, send))
        else:
            send.state, send.array = DONE, None

    def _post_piece(self, piece: _Piece, mark: int) -> None:
        send, spot, start, nbytes = piece
        assert spot
        self._numbers = number = self._numbers + 1
        self.parked[number], head = (send, spot, mark), (notes.PIECE, 0, 0, number, send.number, start, nbytes)
        if send.link.local < 0:
            data = flat_at(spot[0].memory.ptr + spot[1], nbytes, _BYTE)
            send.link.post(NOTE.pack(*head, notes.ENCLOSED, 0, 0), data)
        else:
            send.link.tell(spot[0].ticket)
            send.link.post(NOTE.pack(*head, spot[0].ticket.serial, spot[1], mark))

    def _finish(self, send: Send) -> None:
        self.active.pop(send.number, None)
        send.state, send.array = DONE, None


def _suit_copy_engines(sends: Sequence[Send]) -> bool:
    """Say whether sends cost less through host memory than a context switch would."""
    if len(sends) > packing.MOST_PINNED_MEMCPYS or any(send.message.layout for send in sends):
        return False
    return sum([send.message.nbytes for send in sends]) <= PINNED_STAGING_BYTES
