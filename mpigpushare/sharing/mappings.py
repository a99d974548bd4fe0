"""Mappings: the memory that a Group's ranks have granted each other, and its addresses in this process.

A grant of the user's memory ends when its array dies, and no rank has to make a call for that:
  1. The owner's progress thread revokes the grant, and wakes its peers.
  2. Each peer's unmaps it once its queued work has finished, clears its claim, and wakes the owner.
  3. The owner lets go of the memory when all claims are clear.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from ..errors import CudaError, UnreachableError
from ..node import progress, watchdog
from ..node.membership import Membership
from ..node.process import Identity
from ..settings import log
from . import deferred, exports, host, ledger, registrations
from .imports import Claim
from .ledger import Ticket
from .memory import HOST, Memory
from .registrations import Registration

#: Says whether the GPU work that was queued when it was made has finished.
Test = Callable[[], bool]

_RANK_BITS = 8
_open: set["weakref.ref[Mappings]"] = set()  # a WeakSet would run Python code when one dies
_to_wake: set[Identity] = set()


class Mappings:
    """A *region* is a number by which all ranks of a node know a grant. All Groups share one mapping of each."""

    def __init__(self, membership: Membership) -> None:
        self._control, self._membership = membership.control, membership
        self._peers = {member.process for member in membership.neighbours} - {membership.member.process}
        #: Where each region begins in this process. Offsets in region 0 are addresses.
        self.bases = {0: 0}
        #: Those that peers have yet to map, by an `update` before this rank's next call.
        self.unannounced: list[Registration] = []
        #: Gives a Test, or None while this rank may be about to queue work for a call that its peers have left.
        self.queued_work: Callable[[], Test | None] = lambda: None
        self._grants: dict[Registration, Ticket] = {}
        self._named: list[Registration] = []  # by the call that is under way
        self._postponed: list[tuple[Registration, Ticket]] = []  # until that call ends
        self._claims: dict[int, Claim] = {}  # by region
        self._lent: set[int] = set()  # the regions of peers' arrays
        self._leaving: list[tuple[Test, Claim]] = []
        _open.add(weakref.ref(self, _open.discard))

    def region(self, registration: Registration) -> int:
        """Return a registration's region, which lasts at least until `end_call`; 0 if it cannot be exported."""
        self._named.append(registration)  # before the grant is read, which `withdraw` removes before it reads this
        if not (ticket := self._grants.get(registration)):
            with deferred.lock:
                if not (memory := registration.memory) or (ticket := self.ticket(registration)).refusal:
                    self.revoke(registration)
                    return 0
                self.bases[ticket.serial << _RANK_BITS | self._control.rank] = self._address(
                    memory, registration.is_staging
                )
            self.unannounced.append(registration)
        return ticket.serial << _RANK_BITS | self._control.rank

    def ticket(self, registration: Registration) -> Ticket:
        """Grant an open registration, for a peer that is told of it by other means than `update`."""
        with deferred.lock:
            if registration not in self._grants:
                assert registration.memory
                self._grants[registration] = exports.grant(registration.memory, registration.keep)
                registration.users.add(self)
            return self._grants[registration]

    def attach(self, rank: int, ticket: Ticket) -> Memory:
        """Return the memory of a rank's ticket, which stays mapped until that is revoked."""
        if (claim := self._claims.get(region := ticket.serial << _RANK_BITS | rank)) and claim.memory:
            return claim.memory
        memory = (claim := Claim(ticket)).map(self._membership.gpu)
        self._claims[region] = claim
        return memory

    def tickets(self) -> list[Ticket]:
        """Return those of this rank's grants and claims."""
        return [*self._grants.copy().values(), *(claim.ticket for claim in self._claims.copy().values())]

    def addresses(
        self, accesses: Sequence[Sequence[int]], offsets: Sequence[Sequence[int]], shift: int
    ) -> tuple[list[int], list[int]]:
        """Return where every rank's x and out lie here, given regions above `shift`. Unmapped ones mean nothing."""
        xs, outs = (
            [self.bases.get(access >> shift, 0) + offset for access, offset in zip(*side, strict=True)]
            for side in zip(accesses, offsets, strict=True)
        )
        return xs, outs

    def end_call(self) -> None:
        """Note that every rank has queued its work for a call, or never will."""
        if self.unannounced:
            self.undo_news()
        self._named = []
        if self._postponed:
            with deferred.lock:
                while self._postponed:
                    self._revoke(*self._postponed.pop())

    def withdraw(self, registration: Registration) -> None:
        """Revoke a grant: now, or if a call has named it when that ends. The caller holds `deferred.lock`."""
        registration.users.discard(self)
        if ticket := self._grants.pop(registration, None):
            self._postponed.append((registration, ticket))  # first, since `end_call` looks without the lock
            if registration not in self._named:
                self._revoke(*self._postponed.pop())

    def revoke(self, registration: Registration) -> None:
        """Take back a grant, and close a registration of the user's that no other Group has granted."""
        with deferred.lock:
            self.withdraw(registration)
            if registration.anchor is not None and not registration.users:
                registrations.close(registration)

    def refuse(self, registration: Registration) -> NoReturn:
        """Raise for memory of the library's own that has no region."""
        refusal = self.ticket(registration).refusal
        self.revoke(registration)
        raise UnreachableError(refusal or "the driver would not export the staging")

    def update(self, mapped_ranks: Collection[int], uses_gpu: bool) -> None:
        """Map what the ranks have granted; of GPU memory, only that of the `mapped_ranks`. Collective.

        If that fails on any rank, every new grant is undone.
        """
        new = [(ticket, each) for each in self.unannounced if (ticket := self._grants.get(each))]
        offers = self._control.gather([(ticket, each.is_staging, each.anchor is not None) for ticket, each in new])

        def attach() -> None:
            for rank, granted in enumerate(offers):
                for ticket, is_staging, is_lent in granted if rank != self._control.rank else ():
                    if (uses_gpu or not is_staging) if ticket.kind == HOST else rank in mapped_ranks:
                        self._attach_region(rank, ticket, is_staging, is_lent)

        try:
            self._control.confirm(attach, "map a peer's array")
        except BaseException:
            self.undo_news()
            raise
        self.unannounced.clear()

    def undo_news(self) -> None:
        """Take back the grants that peers have not mapped."""
        with deferred.lock:
            while self.unannounced:
                self.revoke(self.unannounced.pop())

    def trim(self) -> None:
        """Revoke the grants of the user's arrays."""
        with deferred.lock:
            for registration in [each for each in self._grants if each.anchor is not None]:
                self.revoke(registration)

    def forget_revoked(self) -> None:
        """Let go of the mappings that peers have revoked, for the next `deferred.collect`."""
        with deferred.lock:
            self._leaving = []
            for region, claim in list(self._claims.items()):
                if not ledger.is_valid(claim.ticket):
                    self._forget(region)

    def drop(self) -> None:
        """Revoke every grant, and let go of every mapping."""
        with deferred.lock:
            for registration in list(self._grants):
                self.revoke(registration)
            self.end_call()
            self._claims, self._lent, self._leaving, self.unannounced, self.bases = {}, set(), [], [], {0: 0}
            self.queued_work = lambda: None

    def _address(self, memory: Memory, is_staging: bool) -> int:
        """Staging is for kernels, even in host memory. Arrays in host memory are for the CPU."""
        if is_staging and (gpu := self._membership.gpu):
            host.pin(memory, gpu)
            return memory.kernel_address()
        return memory.ptr

    def _attach_region(self, rank: int, ticket: Ticket, is_staging: bool, is_lent: bool) -> None:
        region = ticket.serial << _RANK_BITS | rank
        self.bases[region] = self._address(self.attach(rank, ticket), is_staging)
        if is_lent:
            self._lent.add(region)
            progress.start()

    def _revoke(self, registration: Registration, ticket: Ticket) -> None:
        ledger.revoke(ticket)
        self.bases.pop(ticket.serial << _RANK_BITS | self._control.rank, None)
        if registration.has_died and not self._control.health.alarm[0]:
            registration.revoked.append(ticket)
        if registration.is_lent:
            _to_wake.update(self._peers)
            progress.need(_release)

    def _forget(self, region: int) -> Claim:
        self._lent.discard(region)
        self.bases.pop(region, None)
        return self._claims.pop(region)

    def _unmap_revoked(self) -> bool:
        """Step 2. Say whether there is more to do."""
        if revoked := [region for region in self._lent.copy() if not ledger.is_valid(self._claims[region].ticket)]:
            if not (is_finished := self.queued_work()):
                return True
            self._leaving += [(is_finished, self._forget(region)) for region in revoked]
        while self._leaving and self._leaving[0][0]():
            _, claim = self._leaving.pop(0)
            try:
                claim.end()
            except CudaError as error:
                log.warning("could not release shared memory: %s", error)
            _to_wake.add(claim.ticket.process)
        return bool(self._leaving)


def _release() -> bool:
    """Take the steps that are due in all of this process's Groups. Say whether there is more to do."""
    if not deferred.lock.acquire(False):  # its holder may be waiting for the GPU
        return True
    try:
        registrations.sweep()
        ledger.retire()
        # Unmapping waits for all of this process's GPU work, and keeps its other threads from queueing any.
        if not all(plan.is_answered() for plan in deferred.plans.copy()):
            return True
        return any([mappings._unmap_revoked() for reference in _open.copy() if (mappings := reference())])  # noqa: C419
    finally:
        deferred.lock.release()
        while _to_wake:
            watchdog.tell(_to_wake.pop(), "revoked")


progress.duties.append(_release)
watchdog.services["revoked"] = progress.wake
