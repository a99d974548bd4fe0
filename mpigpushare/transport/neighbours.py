"""A planned exchange on GPUs: one launch of kernels/copies.cu, which copies from array to array, and stream waits.

Each pair of ranks with messages between them has two flags for each rank, READY and DONE, in host memory.

On one GPU, the later of the two copies both ways. So no rank needs a turn on a time-sliced GPU but its own:
  1. Each rank's kernel clears its DONE, and counts its arrival. The second to arrive copies, and sets both DONEs.
  2. Each rank's stream waits for its DONE.
Between GPUs, which may share no atomics, each pulls what it receives:
  1. Each rank's stream clears its DONE, sets the other's READY, and waits for its own READY.
  2. Its kernel clears that READY, copies, and sets the other's DONE.
  3. Its stream waits for its DONE.
The values are constants, so a graph can replay all of it. An array that the peer cannot map has a stand-in that it can,
which one more launch fills before, or empties after.
"""

import contextlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays.view import ndarray_at
from ..cuda import steps
from ..cuda.steps import Step
from ..kernels import copies
from ..node.membership import Membership
from ..node.segment import round_up
from ..sharing import host, legacy
from ..sharing.ledger import Ticket
from ..sharing.memory import Memory
from ..sharing.pairs import PairMappings
from ..sharing.pool import BLOCK_BYTES
from ..sharing.registrations import Registration
from . import scratch
from .abort import Abort
from .notes import Message
from .replay import Replay

_READY, _DONE = 0, 1
_FLAG_WORDS = 8  # of one rank's flags for one peer
_LINE_WORDS = 32
_ARRIVALS_AT, _STAND_INS_AT = 2 << 10, 4 << 10  # in a rank's scratch, after the counters


class End(NamedTuple):
    """This rank's end of a message."""

    message: Message
    name: Hashable  # equal at both ends
    is_send: bool
    registration: Registration | None  # None if it is not to be used where it lies


class _Place(NamedTuple):
    ticket: Ticket
    offset: int
    layout: copies.Layout


class Neighbours:
    """Making one is collective. Unless the GPUs are `mapped`, the senders' stand-ins lie in host memory."""

    def __init__(self, membership: Membership, ends: Sequence[End], mapped: bool, owned: contextlib.ExitStack) -> None:
        self._membership, self._gpu, control = membership, membership.need_gpu(), membership.control
        self._rank, size = control.rank, control.size
        self._ends = [end for end in ends if end.message.nbytes]
        self._peers = sorted({end.message.peer for end in self._ends} - {self._rank})
        counts = mapped and membership.overrides.flags == "auto"
        self._near = {peer for peer in self._peers if counts and membership.members[peer].device == self._gpu.device}
        self._mappings = PairMappings(self._gpu)
        owned.callback(self._mappings.drop)
        self._tasks: tuple[list[copies.Task], ...] = [], [], []  # to fill stand-ins, between the ranks, to empty them
        self._here: dict[tuple[Hashable, bool], tuple[int, copies.Layout]] = {}

        # In host memory: the abort word, each rank's progress, and each rank's flags for each peer.
        self._flags_at = _LINE_WORDS * (1 + size)
        count = self._flags_at + size * size * _FLAG_WORDS
        page, claim = scratch.host_memory(membership, 4 * count, self._gpu, "its flags")
        self._words, self._base = ndarray_at(page.ptr, (count,), np.dtype("u4"), keep=claim), page.kernel_address()
        self._abort = Abort(self._words)
        self._words[[self._flag(self._rank, peer, _DONE) for peer in self._peers]] = 1

        offers = control.confirm(lambda: self._offer(mapped), "allocate its scratch")
        #: Whether every rank's copies fit one launch. If not, there is no `step`.
        self.fits = all(control.confirm(lambda: self._connect(offers), "map a peer's array"))
        self.route = "between neighbours" + ", staged" * bool(self._tasks[0] or self._tasks[2])
        control.health.queues.append(self)
        owned.callback(self._close)

    def step(self) -> Step:
        """Return this rank's work, which can be captured."""
        if not self._ends:
            return steps.chain([])
        rank, copier, (fill, between, empty) = self._rank, copies.copier(self._gpu), self._tasks
        guard = copies.Guard(self._base, self._scratch.ptr, self._base + 4 * _LINE_WORDS * (1 + rank))
        far = [peer for peer in self._peers if peer not in self._near]
        opening = [
            *(steps.write(self._address(rank, peer, _DONE), 0) for peer in far),
            *(steps.write(self._address(peer, rank, _READY), 1) for peer in far),
            *(steps.wait_for_bit(self._address(rank, peer, _READY), 1) for peer in far),
        ]
        closing = [steps.wait_for_bit(self._address(rank, peer, _DONE), 1) for peer in self._peers]
        queued = steps.chain(
            [
                *([copier.step(fill)] if fill else []),
                *([steps.batch(opening)] if opening else []),
                copier.step(between, guard, pairs=self._pairs),
                *([steps.batch(closing)] if closing else []),
                *([copier.step(empty)] if empty else []),
            ]
        )
        how = Replay(self._gpu, True, False, False)
        return how.capturable(how.graph(queued), queued)

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        late = [peer for peer in self._peers if not self._words[self._flag(self._rank, peer, _DONE)]]
        return (int(self._words[_LINE_WORDS * (1 + self._rank)]), late) if late else None

    def release(self) -> bool:
        if not self._abort.set():
            return True
        was_waiting = bool(self.stall())
        self._words[[self._flag(self._rank, peer, flag) for peer in self._peers for flag in (_READY, _DONE)]] = 1
        return was_waiting

    def _offer(self, mapped: bool) -> tuple[Ticket, dict[tuple[Hashable, bool], _Place]]:
        """Make stand-ins where they are needed. Return the scratch, and the places that peers are to use."""
        places: dict[tuple[Hashable, bool], _Place] = {}
        replaced: list[tuple[End, int]] = []
        at = _STAND_INS_AT
        for end in self._ends:
            message, key = end.message, (end.name, end.is_send)
            self._here[key] = message.view.ptr, message.layout
            is_own = message.peer == self._rank
            if (not end.is_send and message.peer not in self._near) or (is_own and end.registration):
                continue
            memory = end.registration.memory if end.registration and mapped else None
            ticket = end.registration and memory and self._mappings.ticket(end.registration)
            if memory and ticket and not ticket.refusal:
                places[key] = _Place(ticket, message.view.ptr - memory.ptr, message.layout)
            else:
                replaced.append((end, at))
                at += round_up(message.nbytes, 256)
        self._scratch = stand_ins = legacy.allocate(self._gpu, round_up(at if mapped else _STAND_INS_AT, BLOCK_BYTES))
        scratch.upload(self._membership, self._scratch.ptr, bytes(_STAND_INS_AT))
        own = ticket = self._mappings.grant(self._scratch)
        if replaced and not mapped:
            ticket = self._mappings.grant(stand_ins := host.allocate(at))
        for (message, name, is_send, _), offset in replaced:
            places[name, is_send], address = _Place(ticket, offset, ()), self._address_in(stand_ins) + offset
            self._here[name, is_send] = address, ()
            if is_send:
                self._tasks[0].append(copies.task(message.nbytes, message.view.ptr, address, message.layout))
            else:
                self._tasks[2].append(copies.task(message.nbytes, address, message.view.ptr, (), message.layout))
        return own, places

    def _connect(self, offers: Sequence[tuple[Ticket, dict[tuple[Hashable, bool], _Place]]]) -> bool:
        """Map what this rank may copy, and load the kernels. Say whether that fits one launch."""
        rank, copier, pairs = self._rank, copies.copier(self._gpu), {peer: n for n, peer in enumerate(self._peers, 1)}
        for message, name, is_send, _ in self._ends:
            if is_send and message.peer not in self._near:
                continue
            if message.peer == rank:
                theirs = self._here[name, True]
            else:
                ticket, offset, layout = offers[message.peer][1][name, not is_send]
                theirs = self._address_in(self._mappings.attach(message.peer, ticket)) + offset, layout
            source, target = (self._here[name, True], theirs) if is_send else (theirs, self._here[name, False])
            pair = pairs.get(message.peer, 0)
            self._tasks[1].append(copies.task(message.nbytes, source[0], target[0], source[1], target[1], pair=pair))
        self._pairs = [self._pair(peer, offers[peer][0]) for peer in self._peers]
        if fits := copier.fits(self._tasks[1], len(self._pairs)):
            self.step()
        return fits

    def _pair(self, peer: int, peers_scratch: Ticket) -> copies.Pair:
        rank, theirs = self._rank, self._address(peer, self._rank, _DONE)
        if peer not in self._near:
            return copies.Pair(self._address(rank, peer, _READY), 0, theirs, theirs)
        lower = self._scratch if rank < peer else self._mappings.attach(peer, peers_scratch)
        own = self._address(rank, peer, _DONE)
        return copies.Pair(own, lower.ptr + _ARRIVALS_AT + 4 * max(rank, peer), own, theirs)

    def _address_in(self, memory: Memory) -> int:
        host.pin(memory, self._gpu)  # unless kernels can use it already
        return memory.kernel_address()

    def _flag(self, rank: int, peer: int, flag: int) -> int:
        return self._flags_at + (rank * self._membership.control.size + peer) * _FLAG_WORDS + flag

    def _address(self, rank: int, peer: int, flag: int) -> int:
        return self._base + 4 * self._flag(rank, peer, flag)

    def _close(self) -> None:
        if self in (queues := self._membership.control.health.queues):
            queues.remove(self)
