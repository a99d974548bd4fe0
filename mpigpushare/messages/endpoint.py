"""One rank's messages in a Group: reading the headers, advancing sends and receives, and waiting for them."""

import operator
import pickle
import time
from collections.abc import Callable, Sequence

from ..calls.worker import Worker
from ..errors import name_ranks
from ..node.cycles import Wait
from ..transport.reducer import HostArray
from . import headers
from .headers import ANY_SOURCE, HEADER, with_tag
from .inbox import Inbox
from .links import Link, Links
from .outbox import Outbox
from .probes import Probes
from .transfer import Receive, Send
from .unpinned import Unpinned

#: For so long a call's receives wait for each other, so that one launch reads them all; and then for ever longer.
GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 0.001, 0.02
_ARRIVAL, _IS_DONE = operator.attrgetter("arrival"), operator.attrgetter("is_done")


class Endpoint:
    """A Job of the Group's Worker. While a call `is_in_call`, nothing else advances it."""

    def __init__(self, worker: Worker) -> None:
        self._membership = membership = worker.membership
        self._control, self._health, self._counters = membership.control, worker.health, worker.counters
        self.links, self.unpinned = Links(membership), Unpinned(membership, worker.counters)
        self.probes = Probes(worker, self.unpinned)
        self.outbox, self.inbox = (
            Outbox(worker, self.unpinned, self.probes),
            Inbox(worker, self.unpinned, self.probes),
        )
        self._rings, self._ranks = membership.control.rings, membership.ranks
        self.moves, self.is_in_call = 0, False
        worker.backlogs.append(self)

    def poll(self) -> None:
        """Act on the headers that have come."""
        if self._rings.has_news():
            for writer, data in self._rings.read():
                self._read(self.links[self._ranks[writer]], data, None)
        if self.links.spans_nodes:
            for peer, data, enclosed in self.links.from_other_nodes():
                self._read(self.links[peer], data, enclosed)

    def may_have_news(self) -> bool:
        return self._rings.has_news() or self.links.spans_nodes

    def advance(self) -> None:
        if not self.is_in_call and not self._health.alarm[0]:
            self.is_in_call = True
            try:
                self.advance_in_call()
            finally:
                self.is_in_call = False

    def advance_in_call(self) -> None:
        self.poll()
        self._advance_others()

    def _advance_others(self) -> None:
        """Do what can be done at once for the transfers that no call is waiting for."""
        outbox, inbox = self.outbox, self.inbox
        if outbox.waiting or outbox.cleared or outbox.landing:
            self.moves += outbox.advance()
        if inbox.ready:
            self.moves += inbox.deliver([each for each in inbox.ready if not each.is_awaited], None)
        if self.links.backlogged:
            self.moves += self.links.flush()

    def complete(
        self, sends: Sequence[Send], receives: Sequence[Receive], stream: int | None, may_end: Callable[[], bool] | None
    ) -> None:
        """Wait until these are done, or `may_end`. They must be `is_awaited`. The stream is None for host arrays."""
        since = due = 0.0

        def is_complete() -> bool:
            nonlocal since, due
            self.poll()
            is_due = all(map(_ARRIVAL, receives))
            if not is_due and (now := time.monotonic()) > due:  # a sender may be waiting for its room
                is_due, since = bool(due), since or now
                due = now + max(min(now - since, _LONGEST_GATHER_SECONDS), GATHER_SECONDS)
            if is_due and receives:
                self.moves += self.inbox.deliver(self.inbox.with_companions(receives, stream), stream)
            if not all(map(_IS_DONE, sends)):
                self.moves += self.outbox.push([each for each in sends if not each.is_done], stream)
            if all(map(_IS_DONE, receives)) and all(map(_IS_DONE, sends)):
                return True
            self._advance_others()
            return bool(may_end and may_end())

        if not self._control.spin(is_complete, 20):
            self.wait(is_complete, lambda: self.awaited(sends, receives))

    def wait(self, ready: Callable[[], object], awaited: Callable[[], Wait]) -> None:
        self._control.wait_for(ready, awaited, self._has_left)

    def check(self, sends: Sequence[Send], receives: Sequence[Receive]) -> None:
        """Raise if these can never be done, because a rank that they need has left."""

        def ready() -> bool:
            self.advance()
            return all(each.is_done for each in (*sends, *receives))

        self._control.check(ready, lambda: self.awaited(sends, receives), self._has_left)

    def is_pending(self) -> bool:
        if self.inbox.matching.posted or self.inbox.matched or self.links.backlogged:
            return True
        outbox = self.outbox
        return bool(
            outbox.waiting or outbox.cleared or outbox.landing or (self.links.spans_nodes and self.links.is_moving())
        )

    def is_waiting_for_gpu(self) -> bool:
        outbox = self.outbox
        unsent = [*outbox.waiting.values(), *outbox.cleared.values()]
        marks = [mark for each in unsent for mark in (each.after, *each.marks)] + [
            each[0] for each in outbox.buffer.draining if unsent
        ]
        is_arriving = any(each.receive and each.link.local < 0 for each in self.inbox.incomplete.values())
        return bool(self.inbox.ready or outbox.landing) or is_arriving or not self._counters.have_passed(marks)

    def awaited(self, sends: Sequence[Send], receives: Sequence[Receive]) -> Wait:
        """Say whose calls these are waiting for."""
        unmatched = [each for each in receives if not each.arrival]
        if named := [each for each in unmatched if each.rank != ANY_SOURCE]:
            first = named[0]
            others = [
                each.tag
                for each in self.inbox.matching.arrivals()
                if (each.context, each.link.peer) == (first.peers.context, first.rank)
            ]
            hint = f", though it has sent one with tag {others[0]}" if others else ""
            return self.describe([each.rank for each in named], f"send a message{with_tag(first.tag)}{hint}")
        if unsent := [each for each in sends if not each.is_done and (each.sent < each.nbytes or each.link.backlog)]:
            ranks, lack_room = (
                list(dict.fromkeys(each.rank for each in unsent)),
                any(each.sent < each.nbytes for each in unsent),
            )
            holders = {send.rank for send, _, _ in self.outbox.untaken.values() if lack_room} - set(ranks)
            return self.describe(
                [*ranks, *holders], f"receive a message{'' if holders else with_tag(unsent[0].tag)}", bool(holders)
            )
        if unmatched:
            return self.describe(unmatched[0].peers.ranks, f"send a message{with_tag(unmatched[0].tag)}", True)
        senders = [
            each.arrival.link.peer for each in receives if each.arrival and each.arrival.missing and not each.is_done
        ]
        return self.describe(senders, "send the rest of a message" if senders else "finish the work before a message")

    def describe(self, ranks: Sequence[int], what: str, for_any: bool = False) -> Wait:
        """Describe a wait for ranks of the whole Group, of which with `for_any` one would do."""
        world = self._membership.world
        who = name_ranks(world.labels[rank] for rank in set(ranks)) if ranks else "the GPU"
        if for_any and len(ranks) > 1:
            who = "any rank" if world.rank in ranks else f"one of {who}"
        near = [self._ranks.index(rank) for rank in ranks if rank in self._ranks]
        text = f"rank {world.label} is waiting for {who} to {what}"
        return Wait(near if len(near) == len(ranks) or not for_any else [], text, for_any)

    def trim(self) -> None:
        self.poll()
        self.outbox.buffer.trim()
        self.unpinned.trim()

    def close(self) -> None:
        """Let go of all but the links, once this rank's GPU work has finished."""
        self.links.keep = self.links.sending and self.outbox.buffer.blocks
        self.outbox.close()
        self.inbox.close()
        self.probes.close()
        self.unpinned.trim()

    def _has_left(self, rank: int) -> bool:
        """A rank that is closing still sends the pieces that it owes."""
        if self._health.makes_no_calls(rank):
            return True
        is_serving = (each.arrival and each.arrival.link.local == rank for each in self.inbox.matched)
        return bool(self._health.closing[rank]) and not any(is_serving)

    def _read(self, link: Link, data: bytes, enclosed: HostArray | None) -> None:
        self.moves, at, end = self.moves + 1, 0, len(data)
        while at < end:
            header = HEADER.unpack_from(data, at)
            kind, number, start = header[0], header[3], at + HEADER.size
            at = start + header[1]
            if kind == headers.TAKEN:
                self.outbox.on_taken(number, header[9])
            elif kind == headers.MESSAGE:
                self.inbox.on_message(link, header, data[start:at])
            elif kind == headers.PIECE:
                self.inbox.on_piece(link, header, enclosed)
            elif kind == headers.CLEAR:
                self.outbox.on_clear(number)
            elif kind == headers.REFUSE:
                self.outbox.on_refusal(number, data[start:at])
            elif kind == headers.GRANT:
                self.inbox.on_grant(link, header[7], pickle.loads(data[start:at]))
            elif kind == headers.PROBE:
                link.has_probe = True
            else:
                self.probes.on_answer(link, bool(number))
