"""Messages of bytes for a front end that does its own matching, and has a Group for nothing else.

It checks nothing and keeps nothing between calls, so each message may have a new tag. No call waits for a rank.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ..arrays.view import View
from ..cuda import streams
from ..kernels import copies
from ..sharing import registrations
from ..transport import notes, outbox
from ..transport.inbox import Receive
from ..transport.notes import Message
from ..transport.outbox import Send
from .point_to_point import PointToPoint

#: An array of bytes, their number, and their layout.
Bytes = tuple[View, int, copies.Layout]
Transfer = Send | Receive
_TIDY_EVERY = 16
_Result = TypeVar("_Result")


class Courier:
    """It serves one thread at a time. A message is offered in place until its receiver comes."""

    def __init__(self, calls: PointToPoint) -> None:
        self._calls, self._messages, self._clocks = calls, calls.messages, calls.messages.clocks
        self._gpu, self._health = calls._membership.need_gpu(), calls._health
        self._is_current, self._order = self._gpu.current_test(), calls._order
        self._unposted: list[Receive] = []
        self._entries, self._rings = 0, calls._membership.control.rings
        self.is_time_sliced = calls._membership.is_time_sliced
        self._clocks.prepare()

    def send(self, data: Bytes, array: object, peer: int, tag: int, stream: int) -> Send:
        """Send GPU memory from this point of a stream. `array` is the memory as the Group can read and keep it."""
        send = Send(Message(*data, peer, notes.IN_GROUP, tag, 0, b"", False), array, self._messages.links[peer])
        self._run(self._send, send, stream)
        return send

    def mark(self, stream: int) -> int:
        """Return the mark that passes when a stream has got here."""
        return self._run(self._mark, stream)

    def has_passed(self, mark: int) -> bool:
        return self._clocks.has_passed(self._clocks.rank, mark)

    def receive(self, data: Bytes, array: object, peer: int, tag: int, after: int) -> Receive:
        """Receive into memory that may be written from a mark on. The next `advance` begins that."""
        receive = Receive(Message(*data, peer, notes.IN_GROUP, tag, 0, b"", False), array)
        receive.after = after
        self._unposted.append(receive)
        return receive

    def advance(self) -> None:
        """Queue, in one launch, the copies that can start at once."""
        self._run(self._advance)

    def has_ended(self, transfer: Transfer, due: set[Callable[[], None]]) -> bool:
        """Say whether a message is complete, on the GPU too. If `advance` might help, add that to what is `due`."""
        if not (transfer.state == outbox.DONE if isinstance(transfer, Send) else transfer.is_done):
            due.add(self.advance)
            return False
        for rank, mark in transfer.marks:
            if not self._clocks.has_passed(rank, mark):
                break
        else:
            transfer.marks.clear()
        if self._health.alarm[0]:  # it may have been the watchdog that let the marks pass
            self._health.check()
        return not transfer.marks

    def look_after(self, due: set[Callable[[], None]]) -> None:
        """Add `advance` to what is `due` if anything is under way, or has come: a full ring holds up its sender."""
        if self._unposted or self._messages.is_pending() or self._rings.has_news():
            due.add(self.advance)

    def _send(self, send: Send, stream: int) -> None:
        self._enter(stream)
        self._messages.poll()
        if send.message.nbytes > outbox.IN_PLACE_BYTES:
            registrations.now += 1
            self._calls._lend(send, stream, True)
        self._messages.outbox.begin((send,), stream)

    def _mark(self, stream: int) -> int:
        self._enter(stream)
        return self._clocks.tick(stream)

    def _enter(self, stream: int) -> None:
        self._entries += 1
        if registrations.dead or not self._entries % _TIDY_EVERY:
            self._calls._tidy_if_due()
        if stream > streams.LEGACY_DEFAULT:
            self._order.admit(stream)
        self._clocks.enter(stream)

    def _advance(self) -> None:
        messages = self._messages
        while self._unposted:
            messages.inbox.post(self._unposted.pop())
        messages.advance((), (), None)

    def _run(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        if not self._is_current():
            with self._gpu.current():
                return self._run(action, *arguments)
        if self._health.alarm[0]:
            self._health.check()
        messages = self._messages
        with messages.lock:
            messages.is_in_call = True
            try:
                return action(*arguments)
            finally:
                messages.is_in_call = False
