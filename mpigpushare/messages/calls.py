"""A Group's point-to-point calls: read, post, and wait. Only the two ranks of a message take part."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..arrays.operand import Operand
from ..arrays.view import Shape
from ..calls.operands import Snapshot
from ..calls.worker import Worker
from ..errors import Error, TimeoutError, agreed
from ..node import waiting
from . import entries, headers
from .endpoint import Endpoint
from .entries import Entry, Exchange
from .signals import Signals
from .transfer import Arrival, NullTransfer, Peers, Receive, Send, Transfer

_PATIENCE = 0.2  # seconds for which a call that is about to raise waits for news of its own sends


class Messages:
    """A Group and its `node` have one between them. The holder of the worker's lock enters it to use the endpoint.

    For the context of its calls, see `Worker.use_stream`.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker, self._counters, self.endpoint = worker, worker.counters, Endpoint(worker)
        self._outbox, self._inbox, self._links = self.endpoint.outbox, self.endpoint.inbox, self.endpoint.links
        self.reader, self.signals = entries.EntryReader(worker), Signals(worker.membership, worker.counters)

    def __enter__(self) -> None:
        self.endpoint.is_in_call = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.endpoint.is_in_call = False
        self._worker.note_pending()

    def exchange(self, name: str, peers: Peers, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any) -> None:
        """Send and receive, and wait until all is done or queued."""
        with self._worker:
            self._worker.tidy(stream, (sends or receives or [[None]])[0][0])
            exchange = self._read(peers, sends, receives, stream, name == "exchange")
            with self:
                self._carry_out(exchange)

    def sendrecv(self, name: str, peers: Peers, send: Entry, source: Any, stream: Any) -> Any:
        """Send, and receive a new array like the one that is sent."""
        with self._worker:
            self._worker.tidy(stream, send[0])
            exchange = self._read(peers, (send,), (), stream, False)
            template = exchange if exchange.sends else self._read_template(peers, send[0], stream)
            like, handle = template.sends[0].array, template.stream or 0
            out = self._new(like, like.shape, handle, stream is None)
            receiving = self._read(peers, (), ((out, source, send[2]),), handle, False)
            if exchange.sends:
                exchange.receives = receiving.receives
            with self:
                self._carry_out(exchange if exchange.sends else receiving)
        return LIBRARIES[type(like.array)].adopt(out, like.array, handle)

    def recv_new(self, name: str, peers: Peers, entry: Entry, stream: Any) -> Any:
        """Wait until a message is announced, and receive it in a new array like the entry's but for its shape."""
        given, source, tag = entry
        with self._worker:
            self._worker.tidy(stream, given)
            template = self._read_template(peers, given, stream)
            like, handle = template.sends[0].array, template.stream or 0
            try:
                probe = entries.probe(peers, like, source, tag)
            except (TypeError, ValueError) as error:
                raise agreed(error) from None
            if not probe:
                return None
            with self:
                arrival = self._await_announcement(probe)
            shape = headers.shape_of(like.dtype, arrival.nbytes, arrival.code, arrival.details)
            out = self._new(like, shape, handle, stream is None)
            exchange = self._read(peers, (), ((out, source, tag),), handle, False)
            with self:
                self._carry_out(exchange)
        return LIBRARIES[type(given)].adopt(out, given, handle)

    def isend(self, peers: Peers, entry: Entry, stream: Any) -> Send | NullTransfer:
        with self._worker, self:
            exchange = self._read(peers, (entry,), (), stream, False)
            if not exchange.sends:
                return NullTransfer("isend to")
            (send,) = exchange.sends
            send.owner, send.held, send.user_stream, send.source = self, send.array, exchange.stream, exchange.source
            send.has_request = True
            self._post(exchange)
            if self._outbox.landing:
                self._outbox.advance()
        return send

    def irecv(self, peers: Peers, entry: Entry, stream: Any) -> Receive | NullTransfer:
        with self._worker, self:
            exchange = self._read(peers, (), (entry,), stream, False)
            if not exchange.receives:
                return NullTransfer("irecv from", entry[0], operator.index(entry[1]))
            (receive,) = exchange.receives
            receive.owner, receive.held, receive.user_stream = self, receive.array, exchange.stream
            receive.source = exchange.source
            self._post(exchange)
            if exchange.stream is not None and not exchange.has_pinned:
                receive.after = self._counters.mark_start(exchange.stream)
        return receive

    def wait(self, transfer: Transfer, stream: int | None) -> None:
        """Wait for an isend or an irecv, and put a stream behind it."""
        is_ordered = transfer.is_done and (stream is None or self._counters.is_behind(stream, transfer.marks))
        if is_ordered and not self._worker.health.alarm[0]:
            return
        with self._worker, self, self._worker.context():
            if not transfer.is_done:
                transfer.is_awaited = True
                self.endpoint.complete(*_as_lists(transfer), stream, None)
            if stream is not None and not self._counters.is_behind(stream, transfer.marks):
                self._order_after(transfer.marks, stream)

    def hurry(self, transfer: Transfer) -> None:
        worker = self._worker
        if worker.lock.acquire(False):
            try:
                with worker.context():
                    worker.advance()
                    if not transfer.is_done:
                        self.endpoint.check(*_as_lists(transfer))
            finally:
                worker.lock.release()

    def catch_up(self) -> None:
        """Read the headers that have come, unless another thread is at work: a send may have been refused by now."""
        if self.endpoint.may_have_news() and self._worker.lock.acquire(False):
            try:
                if not self.endpoint.is_in_call and not self._worker.health.alarm[0]:
                    with self:
                        self.endpoint.poll()
            finally:
                self._worker.lock.release()

    def answer(self, send: Send) -> bool:
        """Note that a send's request is complete, and say whether it is the one to raise the send's error."""
        send.has_request = False
        if send in self._outbox.refused:
            with contextlib.suppress(ValueError):  # a request has no lock, so another thread's call may have raised it
                self._outbox.refused.remove(send)
                return True
        return False

    def signal(self, action: Callable[[int, int | None], None], peer: int, stream: Any) -> None:
        """Run a notify or a wait."""
        worker, counters = self._worker, self._counters
        with worker:
            try:
                handle: int | None = worker.streams.current() if stream is None else stream_handle(stream)
                if handle is not None and (counters.is_prepared or worker.membership.gpu_in_use()):
                    worker.use_stream(handle)
                else:
                    handle = None
            except (Error, TypeError, ValueError) as error:
                raise agreed(error) from None  # nothing was counted, so the Group still works
            with worker.context():
                action(peer, handle)

    def raise_refusal(self, remark: str, also: Sequence[BaseException] = ()) -> None:
        """Raise the errors of the sends that have been refused, but for those whose requests will."""
        refused = [send for send in self._outbox.refused if not send.has_request]
        if errors := [*also, *(send.error for send in refused if send.error)]:
            for send in refused:
                self.answer(send)
            texts = list(dict.fromkeys(map(str, errors)))  # a rank's own message is refused by itself
            more = [f"So were {len(texts) - 3} more"] if len(texts) > 3 else []
            raise agreed(type(errors[0])(". ".join(filter(None, (*texts[:3], *more, remark)))))  # type: ignore[arg-type]

    def _after_collective(self) -> None:
        self._worker.advance()
        if self._outbox.refused:
            self.raise_refusal("This call has been carried out")

    def _read(
        self, peers: Peers, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any, are_lists: bool
    ) -> Exchange:
        """If this raises, the Group still works."""
        try:
            exchange = self.reader.read(peers, sends, receives, stream, are_lists)
        except Exception as error:
            raise agreed(error) from None
        self._worker.after_collective = self._after_collective
        return exchange

    def _read_template(self, peers: Peers, like: Any, stream: Any) -> Exchange:
        """Read the array that a new one is to be like, as a send that is never posted."""
        return self._read(peers, ((like, 0, 0),), (), stream, False)

    def _new(self, like: Operand, shape: Shape, stream: int, is_current: bool) -> Any:
        try:
            return self._worker.results.new(like, shape, stream, is_current).array
        except Exception as error:
            raise agreed(error) from None

    def _await_announcement(self, probe: Receive) -> Arrival:
        endpoint, matching = self.endpoint, self._inbox.matching

        def may_end() -> object:
            endpoint.advance_in_call()
            return matching.peek(probe) or self._has_refusal()

        while not (arrival := matching.peek(probe)):
            endpoint.wait(may_end, lambda: endpoint.awaited((), (probe,)))
            self.raise_refusal("This call has not been made")
        return arrival

    def _carry_out(self, exchange: Exchange) -> None:
        sends, receives, stream = exchange.sends, exchange.receives, exchange.stream
        for each in (*sends, *receives):
            each.is_awaited = True
        self._post(exchange)
        may_end = None if sends else lambda: self._has_refusal() and not any(each.arrival for each in receives)
        self.endpoint.complete(sends, receives, stream, may_end)
        errors = []
        for receive in receives:
            if receive.error:
                errors.append(receive.error)
            elif not receive.arrival:
                self._inbox.matching.cancel(receive)
        if exchange.to_hand_back:
            self._worker.hand_back(exchange.to_hand_back, [self._counters.foreground.latest], stream, not errors)
        if errors:
            self._await_answers(sends)
        if errors or self._outbox.refused:
            is_made = not receives or receives[0].arrival
            if errors or not is_made or any(send.error for send in sends):
                self.raise_refusal("" if is_made else "This call has not been made", errors)

    def _post(self, exchange: Exchange) -> None:
        self.endpoint.poll()
        if self._outbox.refused:
            self.raise_refusal("This call has not been made")
        sends, stream = exchange.sends, exchange.stream
        try:
            if stream is not None and (exchange.to_hand_back or exchange.has_pinned):
                self._follow_producers(exchange, stream)
            for send in sends:
                send.link = self._links[send.rank]
            if sends:
                self._outbox.begin(sends, stream)
        except Exception as error:  # nothing has been posted
            self._worker.health.check()
            raise agreed(error) from None
        if exchange.receives and (self._outbox.waiting or self._outbox.cleared) and sends:
            for index in entries.entangled(exchange):
                self._take_snapshot(exchange, sends[index], stream)
        for receive in exchange.receives:
            self._inbox.post(receive)

    def _follow_producers(self, exchange: Exchange, stream: int) -> None:
        self._worker.follow_producers(exchange.to_hand_back, stream)
        if exchange.has_pinned:
            mark = self._counters.enter(stream).mark(stream)
            for each in (*exchange.sends, *exchange.receives):
                each.after = mark

    def _take_snapshot(self, exchange: Exchange, send: Send, stream: int | None) -> None:
        """Send from a copy of an array that a receive is about to overwrite."""
        if send.sent < send.nbytes:
            if not send.array.on_gpu:
                self._counters.wait_on_cpu([send.after])
            send.array = snapshot = Snapshot(self._worker.membership, send.array)
            send.after = snapshot.fill(self._counters, stream or 0)
            exchange.to_hand_back = [*exchange.to_hand_back, snapshot]

    def _order_after(self, marks: Sequence[int], stream: int) -> None:
        """Put this stream, and those of later calls, behind marks."""
        counter = self._counters.enter(stream)
        if not all(map(counter.has_given, marks)) and not self._counters.have_passed(marks):
            counter.mark(stream, marks)

    def _has_refusal(self) -> bool:
        return any(not send.has_request for send in self._outbox.refused) if self._outbox.refused else False

    def _await_answers(self, sends: Sequence[Send]) -> None:
        """Give the receivers a moment, so that a mistake that both ranks have made is raised once."""

        def are_answered() -> bool:
            self.endpoint.advance_in_call()
            return not any(send in sends for send, _, _ in self._outbox.untaken.values())

        with contextlib.suppress(TimeoutError):
            waiting.until(are_answered, _PATIENCE)


def _as_lists(transfer: Transfer) -> tuple[Sequence[Send], Sequence[Receive]]:
    if isinstance(transfer, Send):
        return (transfer,), ()
    assert isinstance(transfer, Receive)
    return (), (transfer,)
