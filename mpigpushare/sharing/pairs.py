"""PairMappings: memory that a rank grants to single peers, and what it maps of theirs. Nothing here is collective."""

import collections

from ..cuda.device import Gpu
from . import deferred, exports, ledger, registrations
from .imports import Claim
from .ledger import Ticket
from .memory import Memory
from .registrations import Registration


class PairMappings:
    """A grant ends with its registration, at any time. A peer that finds it revoked gets the data another way."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._grants: dict[Registration, Ticket] = {}
        #: The serials of the grants that have ended, of which peers have yet to be told.
        self.revoked: collections.deque[int] = collections.deque()
        self.claims: dict[tuple[int, int], tuple[Claim, Memory]] = {}  # by rank and serial

    def ticket(self, registration: Registration) -> Ticket | None:
        """Return the ticket of a registration, unless that has closed."""
        if not (ticket := self._grants.get(registration)):
            with deferred.lock:
                if registration.memory:
                    ticket = self._grants[registration] = exports.grant(registration.memory, registration.keep)
                    registration.users.add(self)
        return ticket

    def grant(self, memory: Memory) -> Ticket:
        """Grant memory of the library's own, until `revoke`."""
        ticket = self._grants[Registration(memory, None)] = exports.grant(memory)
        return ticket

    def revoke(self, ticket: Ticket) -> None:
        self.withdraw(next(registration for registration, each in self._grants.copy().items() if each is ticket))

    def withdraw(self, registration: Registration) -> None:
        with deferred.lock:
            if ticket := self._grants.pop(registration, None):
                ledger.revoke(ticket)
                self.revoked.append(ticket.serial)
                registration.users.discard(self)
                if not registration.users:
                    registrations.close(registration)

    def attach(self, rank: int, ticket: Ticket) -> Memory:
        """Return the memory of a peer's ticket, which stays mapped until `detach`."""
        if not (found := self.claims.get((rank, ticket.serial))):
            claim = Claim(ticket)
            found = self.claims[rank, ticket.serial] = claim, claim.map(self._gpu)
        return found[1]

    def detach(self, rank: int, serial: int) -> None:
        self.claims.pop((rank, serial), None)

    def trim(self) -> None:
        """Revoke the grants of the user's memory."""
        for registration in self._grants.copy():
            if registration.anchor is not None:
                self.withdraw(registration)

    def drop(self) -> None:
        """Revoke every grant, and let go of every mapping."""
        for registration in self._grants.copy():
            self.withdraw(registration)
        self.claims.clear()
