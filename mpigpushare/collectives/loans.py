"""Which of this rank's arrays its peers may keep mapped between eager calls.

Memory from `group.empty` is lent at once. An ordinary array is lent when it comes back while still alive,
since mapping a temporary would cost more than staging it. A loan holds the memory, so that it cannot be
freed under a mapping, and watches the array, so that it ends when the user lets go.
"""

import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any

from ..sharing import deferred, exports, ledger
from ..sharing.ledger import Ticket
from .operands import Operand

MAX_LOANS = 4096
MAX_ORDINARY_BYTES = 32 << 30
IDLE_CALLS = 8192  # a loan that has not been used for this many calls ends


@dataclass
class _Loan:
    ticket: Ticket
    watched: "weakref.ref[Any]"
    nbytes: int
    used: int


class Loans:
    def __init__(self) -> None:
        self.now = 0  # the number of the current call
        self._swept = 0
        #: Serials of ended loans, which peers have yet to hear of.
        self.revoked: list[int] = []
        self._loans: dict[int, _Loan] = {}
        self._seen: dict[int, tuple[weakref.ref[Any], int]] = {}

    def lend(self, operand: Operand) -> Ticket | None:
        memory = operand.place.memory
        assert memory
        holder = memory.holder() if memory.holder else None
        watched = holder or operand.library.root(operand.array)
        if watched is None:
            return None
        loan = self._loans.get(id(watched))
        if loan and (loan.watched() is not watched or loan.ticket.identity != memory.identity):
            self._end(id(watched))
            loan = None
        if not loan:
            nbytes = 0 if holder else operand.view.nbytes
            if not (holder or self.has_come_back(watched)) or not self._has_room(nbytes):
                return None
            ticket = exports.grant(memory, None if holder else operand.library.memory(operand.array))
            if ticket.refusal:  # staging still works
                ledger.revoke(ticket)
                return None
            loan = self._loans[id(watched)] = _Loan(ticket, weakref.ref(watched, deferred.note_change), nbytes, 0)
        loan.used = self.now
        return loan.ticket

    def has_come_back(self, root: object) -> bool:
        """Note an array, and say whether an earlier call had it too."""
        key = id(root)
        if (seen := self._seen.get(key)) and seen[0]() is root:
            return seen[1] < self.now
        with contextlib.suppress(TypeError):  # it cannot be watched, so it is never lent
            self._seen[key] = weakref.ref(root, functools.partial(self._seen.pop, key)), self.now
        return False

    def is_sweep_due(self) -> bool:
        return self.now - self._swept > IDLE_CALLS // 2

    def sweep(self, everything: bool = False) -> None:
        self._swept = self.now
        for key, loan in list(self._loans.items()):
            if everything or loan.watched() is None or self.now - loan.used > IDLE_CALLS:
                self._end(key)

    def _has_room(self, nbytes: int) -> bool:
        lent = sum(loan.nbytes for loan in self._loans.values())
        return len(self._loans) < MAX_LOANS and lent + nbytes <= MAX_ORDINARY_BYTES

    def _end(self, key: int) -> None:
        ticket = self._loans.pop(key).ticket
        ledger.revoke(ticket)
        self.revoked.append(ticket.serial)
