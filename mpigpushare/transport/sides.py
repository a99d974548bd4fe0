"""What the two ranks of an exchange that repeats tell each other once, so that standing.py need send nothing.

A rank's *side* is all that one call sends to and receives from one peer. It is described in a SIDE note, the peer maps
it and answers ACCEPT, and RETIRE ends it. Two ranks that have read all of each other's notes know the same pairings.
"""

import operator
import pickle
from collections.abc import Sequence
from typing import NamedTuple

from ..cuda.steps import Step
from ..errors import StaleHandleError, UnreachableError
from ..kernels import copies
from ..node.membership import Membership
from ..sharing.pairs import PairMappings
from ..sharing.registrations import Registration
from . import notes
from .clocks import PAIRS_AT, Clocks
from .links import Link, Links
from .notes import Message
from .pair_flags import Move, PairFlags, Place
from .pair_routes import PairRoutes

#: Calls are numbered from 1 to below this.
NUMBERS = 1 << 16
MOST_CALLS = 256
_LONGEST_LAYOUT = (0,) * 7  # as of four axes
_MOST_WORDS = len(copies.task(0, 0, 0, _LONGEST_LAYOUT, _LONGEST_LAYOUT)) + len(copies.Pair._fields)  # of a message
_MOST_NOTE_BYTES = 256  # likewise


class _End(NamedTuple):
    envelope: tuple[int, int, int, int]  # context, tag, dtype and bytes
    serial: int
    offset: int
    layout: copies.Layout


class _Side(NamedTuple):
    """Its ends are in the order in which they match."""

    sends: list[_End]
    receives: list[_End]
    scratch: int  # the serial of its rank's


class Peer:
    def __init__(self, link: Link, own_tokens: memoryview, their_tokens: memoryview) -> None:
        self.link, self.own_tokens, self.their_tokens = link, own_tokens, their_tokens
        self.rounds = self.token = 0
        self.traffic = self.moves = -1  # the rings' part of a token, and their `moves` when it was read
        self.new: dict[int, _Side] = {}  # its sides, by the numbers of their calls, until they are answered
        self.mapped: dict[int, _Side] = {}
        self.accepted: set[int] = set()  # the numbers of this rank's calls


class Pairing:
    """A side of this rank's and one of a peer's that fits it. It keeps the peer's memory mapped."""

    def __init__(self, rank: int, moves: list[Move], scratch: int | None, claims: object) -> None:
        """`scratch` is the peer's, if the two count their arrivals."""
        self.rank, self.moves, self.scratch, self._claims = rank, moves, scratch, claims


class Standing:
    """One rank's call. Its number is 0 once it has been retired."""

    def __init__(self, number: int, registrations: Sequence[Registration], receives: Sequence[Message]) -> None:
        self.number, self.registrations = number, list(dict.fromkeys(registrations))
        self.keys = {(message.context, message.tag) for message in receives}
        self.messages: dict[Peer, tuple[list[Message], list[Message]]] = {}  # sends and receives, as they match
        self.own_moves: list[Move] = []  # of the messages to itself
        #: For the peers that have any, by the number of their call; as of a version.
        self.pairings: dict[Peer, dict[int, Pairing]] = {}
        self.version = -1
        self.programs: dict[tuple[Pairing | None, ...], Step] = {}
        self.unagreed: dict[Peer, Pairing | None] = {}  # None for each peer


class Sides:
    def __init__(
        self, membership: Membership, links: Links, clocks: Clocks, mappings: PairMappings, routes: PairRoutes
    ) -> None:
        self._membership, self._links, self._clocks = membership, links, clocks
        self._mappings, self._routes = mappings, routes
        self._peers: dict[Link, Peer] = {}
        self._own: dict[int, Standing] = {}
        self._flags: PairFlags | None = None
        #: Changes with anything that bears on the pairings.
        self.version = 0
        self._number = 0

    def describe(
        self, sends: Sequence[Message], receives: Sequence[Message], registered: Sequence[Registration]
    ) -> Standing | None:
        """Tell a call's peers of it, given the registration of each array. Return None if it cannot stand."""
        messages, ends = (*sends, *receives), dict[int, _End]()
        if not self._can_stand(messages):
            return None
        for message, registration in zip(messages, registered, strict=True):
            if not (memory := registration.memory) or not (ticket := self._mappings.ticket(registration)):
                return None
            self._links[message.peer].tell(ticket)
            ends[id(message)] = _End(_envelope(message), ticket.serial, message.view.ptr - memory.ptr, message.layout)
        xs, outs = (_with(each, self._membership.world.rank) for each in (sends, receives))
        if list(map(_envelope, xs)) != list(map(_envelope, outs)):
            return None
        while not self._number or self._number in self._own:
            self._number = (self._number + 1) % NUMBERS
        own = self._own[self._number] = Standing(self._number, registered, receives)
        self._number = (self._number + 1) % NUMBERS
        own.own_moves = [(x.nbytes, _place(x), _place(out)) for x, out in zip(xs, outs, strict=True)]
        scratch = self._routes.scratch_ticket()
        for rank in sorted({message.peer for message in messages} - {self._membership.world.rank}):
            own.messages[self._peer(link := self._links[rank])] = xs, outs = _with(sends, rank), _with(receives, rank)
            side = _Side([ends[id(x)] for x in xs], [ends[id(out)] for out in outs], scratch.serial)
            own.unagreed[self._peer(link)] = None
            link.tell(scratch)
            link.post(notes.note(notes.SIDE, own.number, pickle.dumps(side)))
        return own

    def update(self, own: Standing) -> None:
        """Map the new sides of a call's peers, and find those that fit."""
        for peer in own.messages:
            while peer.new:
                self._accept(peer, *peer.new.popitem())
        own.version = self.version
        for peer, (sends, receives) in own.messages.items():
            envelopes = list(map(_envelope, receives)), list(map(_envelope, sends))
            for number, side in peer.mapped.items() if own.number in peer.accepted else ():
                fits = tuple([end.envelope for end in ends] for ends in side[:2]) == envelopes
                if fits and number not in (pairings := own.pairings.setdefault(peer, {})):
                    pairings[number] = self._pair(peer.link.local, sends, receives, side)

    def program(self, pairings: Sequence[Pairing], own_moves: list[Move]) -> Step:
        rank = self._clocks.rank
        scratch = {each.rank: each.scratch for each in pairings if each.scratch}
        scratch[rank] = self._clocks.scratch().ptr + PAIRS_AT
        step = self._pair_flags().step({rank: own_moves} | {each.rank: each.moves for each in pairings}, scratch)
        assert step
        return step

    def retire(self, own: Standing) -> None:
        if self._own.pop(own.number, None):
            for peer in own.messages:
                peer.accepted.discard(own.number)
                peer.link.post(notes.note(notes.RETIRE, own.number))
            own.number, own.pairings, own.programs = 0, {}, {}

    def retire_closed(self) -> None:
        """Retire the calls whose arrays are gone."""
        for own in [own for own in self._own.values() if not all(each.memory for each in own.registrations)]:
            self.retire(own)

    def retire_all(self) -> None:
        for own in list(self._own.values()):
            self.retire(own)

    def on_note(self, link: Link, kind: int, number: int, details: bytes) -> None:
        peer, self.version = self._peer(link), self.version + 1
        if kind == notes.SIDE:
            peer.new[number] = pickle.loads(details)
        elif kind == notes.ACCEPT and number in self._own:
            peer.accepted.add(number)
        elif kind == notes.RETIRE:
            peer.new.pop(number, None)
            peer.mapped.pop(number, None)
            for own in self._own.values():
                if own.pairings.get(peer, {}).pop(number, None):
                    own.programs.clear()
                    own.pairings = {each: pairings for each, pairings in own.pairings.items() if pairings}

    def close(self) -> None:
        for own in self._own.values():
            own.number, own.pairings, own.programs = 0, {}, {}
        self._own, self._peers = {}, {}
        if self._flags:
            self._flags.close()

    def _can_stand(self, messages: Sequence[Message]) -> bool:
        """Say whether a call fits one launch and one note, whatever its peers' sides, and has routes to them."""
        room = copies.copier(self._membership.need_gpu()).room // _MOST_WORDS
        if len(messages) > min(room, self._membership.control.rings.capacity // _MOST_NOTE_BYTES):
            return False
        return bool(self._clocks.address and len(self._own) < MOST_CALLS) and all(
            message.peer != notes.ANY_SOURCE
            and len(message.layout) <= len(_LONGEST_LAYOUT)
            and self._routes.reaches(self._links[message.peer], message.nbytes) is not False
            for message in messages
        )

    def _peer(self, link: Link) -> Peer:
        if link not in self._peers:
            self._peers[link] = Peer(link, *self._membership.control.rings.tokens(link.local))
        return self._peers[link]

    def _pair_flags(self) -> PairFlags:
        if not self._flags:
            first = self._clocks.first_pair_word
            self._flags = PairFlags(self._membership, self._clocks.words[first:], self._clocks.address + 4 * first)
        return self._flags

    def _accept(self, peer: Peer, number: int, side: _Side) -> None:
        link, flags = peer.link, self._pair_flags()
        if not self._routes.try_route(link):
            return
        ends = (*side.sends, *side.receives) if flags.shares_gpu(link.local) else side.sends
        try:
            for serial in {side.scratch, *(end.serial for end in ends)}:
                self._mappings.attach(link.local, link.tickets[serial])
        except (StaleHandleError, UnreachableError):
            return
        flags.add(link.local)
        peer.mapped[number], self.version = side, self.version + 1
        link.post(notes.note(notes.ACCEPT, number))

    def _pair(self, rank: int, sends: Sequence[Message], receives: Sequence[Message], side: _Side) -> Pairing:
        claims = []

        def address(serial: int) -> int:
            claims.append(found := self._mappings.claims[rank, serial])
            return found[1].ptr

        def place(end: _End) -> Place:
            return address(end.serial) + end.offset, end.layout

        moves = [(out.nbytes, place(end), _place(out)) for out, end in zip(receives, side.sends, strict=True)]
        if not self._pair_flags().shares_gpu(rank):
            return Pairing(rank, moves, None, claims)
        moves += [(x.nbytes, _place(x), place(end)) for x, end in zip(sends, side.receives, strict=True)]
        return Pairing(rank, moves, address(side.scratch) + PAIRS_AT, claims)


def _with(messages: Sequence[Message], rank: int) -> list[Message]:
    return sorted((message for message in messages if message.peer == rank), key=operator.attrgetter("tag"))


def _envelope(message: Message) -> tuple[int, int, int, int]:
    return message.context, message.tag, message.dtype, message.nbytes


def _place(message: Message) -> Place:
    return message.view.ptr, message.layout
