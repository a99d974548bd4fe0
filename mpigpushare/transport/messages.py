"""One rank's messages in a Group: reading the notes, advancing sends and receives, and waiting for them."""

import collections
import contextlib
import operator
import pickle
import threading
import time
from collections.abc import Callable, Sequence

from ..errors import TimeoutError, name_ranks
from ..node import waiting
from ..node.cycles import Wait
from ..node.membership import Membership
from ..node.progress import Progress
from ..node.segment import fence
from ..sharing import deferred
from ..sharing.pairs import PairMappings
from . import notes
from .clocks import Clocks
from .fold import Array
from .inbox import Inbox, Receive
from .links import Link, Links
from .mover import Mover
from .notes import ANY_SOURCE, NOTE
from .outbox import DONE, LEAVING, OFFERED, Outbox, Send
from .pair_routes import PairRoutes
from .sides import Sides
from .stream_order import StreamOrder

#: For so long a call's receives wait for each other, so that one launch reads them all; and then for ever longer.
GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 0.001, 0.02
_ARRIVAL = operator.attrgetter("arrival")
#: Ranks, whether any one of them would do, and what they are to do.
_Awaited = tuple[list[int], bool, str]
_AS_IT_IS = contextlib.nullcontext()


class Messages:
    """The holder of `lock` may use its parts. While a call `is_in_call`, nothing advances them in the background."""

    def __init__(self, membership: Membership, order: StreamOrder, progress: Progress) -> None:
        self._membership, self._control, self._health = membership, membership.control, membership.control.health
        self.lock, self.is_in_call, self._progress = threading.RLock(), False, progress
        self.links, self.clocks = Links(membership), Clocks(membership, order)
        self.mappings, self._mover = PairMappings(membership.gpu), Mover(membership, self.clocks)
        parts = membership, self.clocks, self._mover, self.mappings
        routes = PairRoutes(*parts)
        self.outbox, self.inbox = Outbox(*parts, routes), Inbox(*parts, routes)
        self.sides = Sides(membership, self.links, self.clocks, self.mappings, routes)
        self._rings, self._ranks = membership.control.rings, membership.ranks
        self._held: collections.deque[tuple[int, object]] = collections.deque()
        self._moves = self._moves_seen = 0
        waiting.progress.append(self.advance_in_background)
        progress.jobs.append(self.advance_in_background)
        self._control.cycles.under_way.append(self._is_under_way)

    def poll(self) -> None:
        """Act on the notes that have come."""
        for writer, data in self._rings.read():
            self._read(self.links[self._ranks[writer]], data, None)
        if self.links.spans_nodes:
            for peer, data, enclosed in self.links.from_other_nodes():
                self._read(self.links[peer], data, enclosed)

    def advance(
        self, sends: Sequence[Send], receives: Sequence[Receive], stream: int | None, together: bool = False
    ) -> None:
        """Do what can be done at once: for these on a stream, if there is one, and for all others in the background.

        The receives that are to be read `together` are left until all have matched.
        """
        inbox, outbox = self.inbox, self.outbox
        self.poll()
        if stream is not None:
            self._move(sends, () if together and not all(map(_ARRIVAL, receives)) else receives, stream)
        if inbox.matched or outbox.active:
            own = () if stream is None else {*sends, *receives}
            others = [each for each in outbox.active.values() if each not in own]
            self._move(others, [each for each in inbox.matched if each not in own], None)
        if self.links.backlogged:
            self._moves += self.links.flush()
        if outbox.active or outbox.landing:
            outbox.settle()

    def complete(
        self,
        sends: Sequence[Send],
        receives: Sequence[Receive],
        stream: int | None,
        may_end: Callable[[], object] = int,
    ) -> None:
        """Wait until these are done, or until `may_end`. The stream is None if they are of host arrays."""
        inbox, outbox = self.inbox, self.outbox
        due = (since := time.monotonic()) + GATHER_SECONDS

        def ready() -> object:
            nonlocal due
            if is_due := (now := time.monotonic()) > due:  # a sender may be waiting for what has come to be read
                due = now + min(now - since, _LONGEST_GATHER_SECONDS)
            self.advance(sends, receives, stream, together=not is_due)
            for receive in receives:
                if not receive.is_done:
                    return may_end()
            for send in sends:
                if send.state != DONE:
                    break
            else:
                return True
            if inbox.matched and stream is not None and not deferred.plans:
                # Their senders may be held up as this one is. A plan's work could be waiting for this stream.
                self._move((), list(inbox.matched), stream)
            outbox.withdraw(sends)
            return False

        if not ready():
            self.wait(ready, lambda: self._awaited(sends, receives))

    def wait(self, ready: Callable[[], object], awaited: Callable[[], _Awaited]) -> None:
        """Wait for other ranks. `awaited` names them."""
        health, cycles = self._health, self._control.cycles
        labels, since = self._membership.world.labels, time.monotonic()

        def text() -> str:
            ranks, for_any, what = awaited()
            who = name_ranks(labels[rank] for rank in set(ranks)) if ranks else "the GPU"
            if for_any and len(ranks) > 1:
                who = "any rank" if self._membership.world.rank in ranks else f"one of {who}"
            return f"rank {self._membership.world.label} is waiting for {who} to {what}"

        def describe() -> Wait | None:
            ranks, for_any, _ = awaited()
            return Wait(near, text(), for_any) if (near := self._on_node(ranks, for_any)) else None

        def check() -> None:
            self._check(ready, awaited)
            cycles.look(since, describe)

        try:
            waiting.until(ready, self._control.timeout, text, check)
        except TimeoutError as error:
            health.abandon(error)
            raise
        finally:
            cycles.leave()

    def check_peers(self, sends: Sequence[Send], receives: Sequence[Receive]) -> None:
        """Raise if these can never be done, because a rank that they need has left."""

        def ready() -> bool:
            self.advance((), (), None)
            return all(send.state == DONE for send in sends) and all(receive.is_done for receive in receives)

        self._check(ready, lambda: self._awaited(sends, receives))

    def advance_in_background(self) -> bool:
        """Advance whatever is under way, unless a call is doing so. Say whether there is more to do."""
        if self._health.alarm[0] or not (self.is_pending() or self._rings.has_news()):
            return False
        if not self.lock.acquire(False):
            return True
        if self.is_in_call:
            self.lock.release()
            return True
        self.is_in_call, moves = True, self._moves
        try:
            with self.context():
                self.advance((), (), None)
            if self._moves != moves and self.is_pending():
                self._progress.hurry()
        except BaseException as error:
            self._health.fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.is_in_call = False
            self.lock.release()
        return self.is_pending()

    def is_pending(self) -> bool:
        return bool(
            self.outbox.active
            or self.outbox.landing
            or self.inbox.posted
            or self.inbox.matched
            or self.links.backlogged
            or (self.links.spans_nodes and self.links.is_moving())
        )

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Return what makes the GPU's context current, if messages have used it."""
        if self.clocks.is_current() or (gpu := self._membership.need_gpu()).was_reset():
            return _AS_IT_IS
        return gpu.current()

    def hold(self, arrays: object, mark: int) -> None:
        """Keep arrays until a mark of this rank's, for libraries that do not free in a stream's order."""
        self.let_go()
        self._held.append((mark, arrays))

    def let_go(self) -> None:
        while self._held and self.clocks.has_passed(self.clocks.rank, self._held[0][0]):
            self._held.popleft()

    def tidy(self) -> None:
        """Have peers unmap what this rank has revoked."""
        self.let_go()
        while self.mappings.revoked:
            serial = self.mappings.revoked.popleft()
            self.sides.retire_closed()  # first, so that no peer has a side in memory that it has forgotten
            for link in self.links.values():
                if serial in link.told:
                    link.told.remove(serial)
                    link.post(notes.note(notes.FORGET, serial=serial))

    def trim(self) -> None:
        self.poll()
        self.outbox.reclaim()
        self.outbox.parking.trim()
        self._mover.trim()
        self.mappings.trim()
        self.tidy()

    def close(self) -> None:
        """Let go of all but the links, once this rank's GPU work has finished."""
        waiting.progress.remove(self.advance_in_background)
        self._control.cycles.under_way.clear()
        self.links.keep = self.links.sending and self.outbox.parking.blocks
        self.mappings.drop()
        self.outbox.close()
        self.inbox.close()
        self.sides.close()
        self._held.clear()
        self._mover.trim()
        self.clocks.close()

    def _check(self, ready: Callable[[], object], awaited: Callable[[], _Awaited]) -> None:
        # Ask `ready` last: what a rank did before it left or failed still counts.
        if ((left := self._gone(awaited)) or self._health.alarm[0]) and not ready():
            if left := [rank for rank in self._gone(awaited) if rank in left and not self._is_serving(rank)]:
                self._health.report_departure(left)
            self._health.check()

    def _gone(self, awaited: Callable[[], _Awaited]) -> list[int]:
        """Return the ranks of the node that have left, if that keeps a wait from ever ending."""
        health = self._health
        if not health.anyone_departed() and not any(health.closing):
            return []
        ranks, for_any, _ = awaited()
        others = [rank for rank in self._on_node(ranks, for_any) if rank != self.clocks.rank]
        left = [rank for rank in others if health.closing[rank] or health.departed([rank])]
        return left if left == others or not for_any else []

    def _on_node(self, ranks: Sequence[int], for_any: bool) -> list[int]:
        """Return the awaited ranks as the node numbers them; none if a rank of another node would do."""
        near = [self._ranks.index(rank) for rank in ranks if rank in self._ranks]
        return near if len(near) == len(ranks) or not for_any else []

    def _move(self, sends: Sequence[Send], receives: Sequence[Receive], stream: int | None) -> None:
        if self.outbox.active:
            self._moves += self.outbox.push(sends, stream)
        if self.inbox.matched:
            if self.inbox.claim(receives, stream):
                fence()
                self.poll()
            self._moves += self.inbox.deliver(receives, stream)

    def _read(self, link: Link, data: bytes, enclosed: Array | None) -> None:
        self._moves, at, end = self._moves + 1, 0, len(data)
        while at < end:
            note = NOTE.unpack_from(data, at)
            kind, at = note[0], at + NOTE.size + note[1]
            if kind == notes.TAKEN:
                self.outbox.on_taken(link, note[3], note[9])
                continue
            details = data[at - note[1] : at]
            if kind <= notes.OFFER:
                self.inbox.on_message(link, note, details)
            elif kind == notes.PIECE:
                self.inbox.on_piece(link, note, enclosed)
            elif kind == notes.WITHDRAW:
                self.inbox.on_withdrawal(link, note[3])
            elif kind in (notes.CLAIM, notes.CLEAR):
                self.outbox.on_answer(kind, note[3])
            elif kind == notes.REFUSE:
                self.outbox.on_refusal(note[3], details)
            elif kind == notes.GRANT:
                ticket = pickle.loads(details)
                link.tickets[ticket.serial] = ticket
            elif kind == notes.FORGET:
                self.inbox.on_forget(link, note[7])
            elif kind == notes.PROBE:
                link.probe = note[7]
            elif kind == notes.ROUTE:
                link.reads_ours = bool(note[3])
            else:
                self.sides.on_note(link, kind, note[3], details)

    def _awaited(self, sends: Sequence[Send], receives: Sequence[Receive]) -> _Awaited:
        """Say whose calls these are waiting for."""
        unmatched = [each.message for each in receives if not each.arrival]
        if named := [message for message in unmatched if message.peer != ANY_SOURCE]:
            others = [
                tag
                for (context, tag), arrivals in self.inbox.unexpected.items()
                if context == named[0].context and any(each.link.peer == named[0].peer for each in arrivals)
            ]
            hint = f", though it has sent one with tag {others[0]}" if others else ""
            return [message.peer for message in named], False, f"send a message{named[0].with_tag()}{hint}"
        if unsent := [each for each in sends if each.state < LEAVING or (each.state != DONE and each.link.backlog)]:
            ranks = list(dict.fromkeys(each.link.peer for each in unsent))
            lack_room = any(each.state < OFFERED for each in unsent)
            holders = {send.link.peer for send, _, _ in self.outbox.parked.values() if lack_room} - set(ranks)
            return [*ranks, *holders], bool(holders), f"receive a message{unsent[0].message.with_tag() * (not holders)}"
        if unmatched:
            anyone = self._ranks if unmatched[0].context == notes.ON_NODE else range(self._membership.world.size)
            return list(anyone), True, f"send a message{unmatched[0].with_tag()}"
        senders = [
            each.arrival.link.peer for each in receives if each.arrival and each.arrival.missing and not each.is_done
        ]
        return senders, False, "send the rest of a message" if senders else "finish the work before a message"

    def _is_serving(self, rank: int) -> bool:
        """Say whether a rank that is closing still has pieces to send here."""
        is_there = not self._health.departed([rank])
        return is_there and any(each.arrival and each.arrival.link.local == rank for each in self.inbox.matched)

    def _is_under_way(self) -> bool:
        """Say whether something has moved since the last time, or will as soon as a GPU has caught up."""
        if not self.lock.acquire(False):
            return True
        try:
            has_moved, self._moves_seen, outbox = self._moves != self._moves_seen, self._moves, self.outbox
            marks = [(self.clocks.rank, each.after) for each in outbox.active.values()]
            marks += [mark for each in outbox.active.values() for mark in each.marks]
            marks += [(self.clocks.rank, each.after) for each in self.inbox.matched]
            marks += [each[:2] for each in outbox.draining if outbox.active]
            is_arriving = any(
                each.arrival and (each.arrival.pieces or each.arrival.link.local < 0) for each in self.inbox.matched
            )
            return has_moved or is_arriving or not all(self.clocks.has_passed(*mark) for mark in marks)
        finally:
            self.lock.release()
