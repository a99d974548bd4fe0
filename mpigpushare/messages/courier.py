"""Messages of bytes for a front end that does its own matching, and has a Group for nothing else.

It checks nothing and keeps nothing between calls, so each message may have a new tag. No call waits for a rank.
"""

from collections.abc import Callable

from ..arrays.operand import Operand
from ..arrays.view import Layout, View
from ..calls.worker import Worker
from ..cuda import streams
from . import headers
from .calls import Messages
from .transfer import Peers, Receive, Send, Transfer

#: An array of bytes, their number, and their layout.
Bytes = tuple[View, int, Layout]


class Courier:
    """It serves one thread at a time."""

    def __init__(self, worker: Worker, messages: Messages) -> None:
        self._worker, self._messages, self._endpoint, self._counters = (
            worker,
            messages,
            messages.endpoint,
            worker.counters,
        )
        self._peers = Peers(range(worker.membership.world.size), headers.IN_GROUP)
        self._unposted: list[Receive] = []
        self._rings, self.is_time_sliced = worker.membership.control.rings, worker.membership.is_time_sliced
        if not self._counters.is_prepared:
            self._counters.prepare()

    def send(self, data: Bytes, array: object, peer: int, tag: int, stream: int) -> Send:
        """Send GPU memory from this point of a stream. `array` keeps the memory."""
        send = Send(Operand.of_view(array, data[0]), peer, tag, self._peers)
        send.link = self._endpoint.links[peer]
        with self._worker.lock, self._messages, self._worker.context():
            self._admit(stream)
            self._endpoint.poll()
            self._endpoint.outbox.begin((send,), stream)
        return send

    def mark(self, stream: int) -> int:
        """Return the mark that passes when a stream has got here."""
        with self._worker.lock, self._worker.context():
            self._admit(stream)
            return self._counters.enter(stream).mark(stream)

    def has_passed(self, mark: int) -> bool:
        return self._counters.has_passed(mark)

    def receive(self, data: Bytes, array: object, peer: int, tag: int, after: int) -> Receive:
        """Receive into memory that may be written from a mark on. The next `advance` begins that."""
        receive = Receive(Operand.of_view(array, data[0]), peer, tag, self._peers)
        receive.after = after
        self._unposted.append(receive)
        return receive

    def advance(self) -> None:
        """Queue, in one launch, the copies that can start at once."""
        with self._worker.lock, self._messages, self._worker.context():
            self._admit(0)
            while self._unposted:
                self._endpoint.inbox.post(self._unposted.pop())
            self._endpoint.advance_in_call()

    def has_ended(self, transfer: Transfer, due: set[Callable[[], None]]) -> bool:
        """Say whether a message is complete, on the GPU too. If `advance` might help, add that to what is `due`."""
        if not transfer.is_done:
            due.add(self.advance)
            return False
        has_ended = self._counters.have_passed(transfer.marks)
        self._admit(0)  # it may have been the watchdog that let the marks pass
        return has_ended

    def look_after(self, due: set[Callable[[], None]]) -> None:
        """Add `advance` to what is `due` if anything is under way, or has come: a full ring holds up its sender."""
        if self._unposted or self._endpoint.is_pending() or self._rings.has_news():
            due.add(self.advance)

    def _admit(self, stream: int) -> None:
        if self._worker.health.alarm[0]:
            self._worker.health.check()
        if stream > streams.LEGACY_DEFAULT:
            self._worker.streams.admit(stream)
