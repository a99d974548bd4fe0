"""PeerMappings: the registrations that a Group's ranks have granted each other, and their addresses here."""

import threading
import weakref
from collections.abc import Collection, Sequence

from ..node.membership import Membership
from . import deferred, exports, ledger, registrations
from .imports import Claim
from .ledger import Ticket
from .memory import HOST
from .registrations import Registration

SERIAL_SHIFT = 8  # an array's access has its grant's serial from this bit up

_open: set["weakref.ref[PeerMappings]"] = set()  # a WeakSet would run Python code when one dies


class PeerMappings:
    """Only the holder of `lock` changes them, so a grant that a call has named lasts until the call is queued.

    All Groups of a process share one mapping of each allocation.
    """

    def __init__(self, membership: Membership, lock: "threading.RLock") -> None:
        self._control, self._gpu, self._lock = membership.control, membership.gpu, lock
        #: Whether the ranks must `update` before this one's next call.
        self.has_news = False
        self._grants: dict[Registration, Ticket] = {}
        self._unannounced: list[Registration] = []
        self._closed: list[Registration] = []
        self._has_revoked = False
        self._claims: dict[tuple[int, int], Claim] = {}  # by rank and serial
        self._bases = [{0: 0} for _ in range(self._control.size)]  # by serial
        _open.add(weakref.ref(self, _open.discard))

    def serial(self, registration: Registration) -> int:
        """Return the serial by which peers know a registration; 0 if it cannot be exported."""
        if not (ticket := self._grants.get(registration)):
            with deferred.lock:
                if not registration.memory:
                    return 0
                ticket = exports.grant(registration.memory, registration.keep)
                if ticket.refusal:  # staging still works
                    ledger.revoke(ticket)
                    if not registration.users:
                        registrations.close(registration)
                    return 0
                registration.users.add(self)
                self._bases[self._control.rank][ticket.serial] = registration.memory.ptr
            self._grants[registration], self.has_news = ticket, True
            self._unannounced.append(registration)
        return ticket.serial

    def base(self, rank: int, access: int) -> int:
        """Return the address here from which an array's offset counts. Of another rank's, it must be mapped."""
        return self._bases[rank][access >> SERIAL_SHIFT]

    def addresses(
        self, accesses: Sequence[Sequence[int]], offsets: Sequence[Sequence[int]], unless: int = 0
    ) -> tuple[list[int], list[int]]:
        """Return where every rank's x and out lie in this process. Those that are not mapped mean nothing.

        `unless` has the bits of the accesses that are not wanted.
        """
        x, out = (
            [
                0 if access & unless else bases[access >> SERIAL_SHIFT] + offset
                for bases, access, offset in zip(self._bases, *side, strict=True)
            ]
            for side in zip(accesses, offsets, strict=True)
        )
        return x, out

    def withdraw(self, registration: Registration) -> None:
        """Revoke the grant of a closed registration: now, or at the next `update` if another thread is in a call."""
        self._closed.append(registration)
        self.has_news = True
        with deferred.visiting:
            if self._lock.acquire(False):
                try:
                    self._revoke_closed()
                finally:
                    self._lock.release()

    def update(self, mapped_ranks: Collection[int], may_free: bool) -> None:
        """Unmap what the ranks have revoked, and map what they have granted. Collective.

        Of GPU memory only that of the `mapped_ranks` is mapped. If mapping fails, every new grant is undone.
        """
        control, self.has_news = self._control, False
        self._revoke_closed()
        new = [(self._grants[each], each.is_for_first_rank) for each in self._unannounced if each in self._grants]
        tickets, revocations = zip(*control.gather((new, self._has_revoked)), strict=True)
        self._has_revoked = False
        try:
            if any(revocations):
                control.confirm(lambda: drop_revoked(may_free), "unmap a peer's memory")
                if may_free:  # the claims are clear, so the owners can let go
                    deferred.collect()
            if any(tickets):
                control.confirm(lambda: self._map(tickets, mapped_ranks), "map a peer's array")
        except BaseException:
            self.undo_news()
            raise
        self._unannounced.clear()

    def undo_news(self) -> None:
        """Take back the grants that peers have not mapped."""
        while self._unannounced:
            self._revoke(self._unannounced.pop())

    def drop(self) -> None:
        """Revoke every grant, and let go of every mapping."""
        for registration in list(self._grants):
            self._revoke(registration)
        self._unannounced, self._closed, self._claims = [], [], {}
        self._bases = [{0: 0} for _ in self._bases]
        self.has_news = self._has_revoked = False

    def _revoke(self, registration: Registration) -> None:
        if ticket := self._grants.pop(registration, None):
            ledger.revoke(ticket)
            self._bases[self._control.rank].pop(ticket.serial, None)
            self.has_news = self._has_revoked = True
            with deferred.lock:
                registration.users.discard(self)
                if not registration.users:
                    registrations.close(registration)

    def _revoke_closed(self) -> None:
        while self._closed:
            self._revoke(self._closed.pop())

    def _map(self, tickets: Sequence[Sequence[tuple[Ticket, bool]]], mapped_ranks: Collection[int]) -> None:
        for rank, granted in enumerate(tickets):
            for ticket, is_for_first_rank in granted if rank != self._control.rank else ():
                if ticket.kind == HOST or (rank in mapped_ranks and not (is_for_first_rank and self._control.rank)):
                    claim = Claim(ticket)
                    self._bases[rank][ticket.serial] = claim.map(self._gpu).ptr
                    self._claims[rank, ticket.serial] = claim

    def _drop_revoked(self) -> None:
        if self._lock.acquire(False):  # else its own next call comes here
            try:
                for rank, serial in [key for key, claim in self._claims.items() if not ledger.is_valid(claim.ticket)]:
                    del self._claims[rank, serial], self._bases[rank][serial]
            finally:
                self._lock.release()


def drop_revoked(may_free: bool) -> None:
    """Let go of revoked grants in all of this process's Groups, since an idle one would hold them for ever."""
    for reference in _open.copy():
        if mappings := reference():
            with deferred.visiting:
                mappings._drop_revoked()
    if may_free:
        deferred.collect()
