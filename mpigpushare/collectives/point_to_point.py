"""A Group's point-to-point calls: describe, post, and wait. Only the two ranks of a message take part."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..arrays.view import Shape
from ..cuda import streams
from ..errors import Error, TimeoutError, agreed
from ..node import waiting
from ..node.progress import Progress
from ..sharing import deferred, registrations
from ..sharing.registrations import Registration
from ..transport import notes, outbox, parking, slow_links
from ..transport.inbox import Receive
from ..transport.messages import Messages
from ..transport.outbox import DONE, Send
from ..transport.sides import Standing
from ..transport.signals import Signals
from ..transport.standing import Standings
from . import access, exchanges, operands
from .engine import Engine, acquire
from .exchanges import Entry, Exchange, Peers
from .results import Maker, Results

_MOST_KEPT = 4096  # arrays of calls that may repeat
_TIDY_EVERY = 256
_COLLECTS = 4  # calls after a grant has been revoked, by which its peers have probably unmapped it
_ARRAY = operator.itemgetter(0)  # of an entry
_PATIENCE = 0.2  # seconds for which a call that is about to raise waits for news of its own sends


class PointToPoint:
    """A Group and its `node` have one between them."""

    def __init__(self, engine: Engine, progress: Progress, started: Sequence[object]) -> None:
        """While there are `started` collectives, the engine's lock is theirs."""
        membership = self._membership = engine.membership
        self._engine, self._order, self._health = engine, engine.order, membership.control.health
        self._progress, self._started, self._beside_started = progress, started, threading.RLock()
        self.messages = messages = Messages(membership, engine.order, progress)
        self._clocks, self._outbox, self._inbox = messages.clocks, messages.outbox, messages.inbox
        self.signals, self._results = Signals(membership, messages.clocks), Results(membership)
        self._standings, self._has_news = (
            Standings(membership, engine.order, messages),
            membership.control.rings.has_news,
        )
        self._spans_nodes = messages.links.spans_nodes
        self._exchanges: dict[Hashable, Exchange] = {}
        self._makers: dict[Hashable, tuple[Maker, Shape]] = {}
        self._weight = self._calls = self._collects = 0
        self._version, self._links_version = deferred.version, slow_links.version
        #: Called at the first message.
        self.on_use: Callable[[], object] | None = None
        if engine.statistics:
            self._outbox.count = functools.partial(engine.statistics.count, "send")

    def exchange(self, name: str, peers: Peers, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any) -> None:
        """Send and receive, and wait until all is done or queued."""
        with self:
            exchange, handle = self._find(name, peers, sends, receives, stream)
            if exchange.may_stand and handle is not None and not self._started:
                exchange, sends, receives = self._stand(exchange, sends, receives, handle)
            if sends or receives:
                with self.messages.context():
                    self._exchange(exchange, sends, receives, handle, name != "send")

    def sendrecv(self, peers: Peers, send: Entry, source: Any, stream: Any) -> Any:
        """Send, and receive a new array like the one that is sent."""
        x, _, tag = send
        with self:
            try:
                handle = self._order.resolve(stream, x)
                self._order.admit(handle)
                key: Any = LIBRARIES[type(x)].key(x), type(x), stream is None
                if not (found := self._makers.get(key)):
                    _, (like,), _ = exchanges.describe(self._membership, self._order, peers, [send], (), stream, False)
                    found = Maker(self._results, like, False, stream is not None), like.view.shape
                    if key[0]:
                        self._weigh(1)
                        self._makers[key] = found
                out = found[0](found[1], handle)
            except Exception as error:
                raise agreed(error) from None
        self.exchange("sendrecv", peers, (send,), ((out, source, tag),), handle)
        return LIBRARIES[type(x)].adopt(out, x, handle)

    def begin(self, name: str, peers: Peers, entry: Entry, stream: Any) -> tuple[Send | Receive, Exchange]:
        """Post an isend or an irecv."""
        sends, receives = ((entry,), ()) if name == "isend" else ((), (entry,))
        with self:
            exchange, handle = self._find(name, peers, sends, receives, stream)
            with self.messages.context():
                own_sends, own_receives = self._post(exchange, sends, receives, handle, True)
                if own_receives and handle is not None and not exchange.has_pinned:
                    own_receives[0].after = self._clocks.tick(handle)
                for send in own_sends:
                    send.has_request, send.stream = True, handle
                    if self._outbox.landing:
                        self._outbox.settle()
            return own_sends[0] if own_sends else own_receives[0], exchange

    def finish(self, operation: Send | Receive, exchange: Exchange, array: object, stream: Any) -> None:
        """Wait for an isend or an irecv, and order it on a stream."""
        with self:
            handle = None
            if exchange.uses_stream:
                try:
                    handle = (exchange.source or self._order.current)() if stream is None else stream_handle(stream)
                    self._order.admit(handle)
                except (TypeError, ValueError) as error:
                    raise agreed(error) from None
            self._tidy_if_due()
            with self.messages.context():
                if handle is not None:
                    self._clocks.enter(handle)
                self.messages.complete(*_as_lists(operation), handle)
                if handle is not None:
                    self._clocks.order_after(operation.marks, handle)
                    if isinstance(operation, Send) and operation.stream != handle:  # its pool follows that stream
                        self.messages.hold(array, self._clocks.latest)
                if not exchange.repeats:
                    self._hand_back(exchange, (array, exchange), handle)

    def test(self, operation: Send | Receive) -> bool:
        """Say whether an isend or an irecv is complete, on the GPU too."""
        with self, self.messages.context():
            self.messages.advance((), (), None)
            sends, receives = _as_lists(operation)
            self._outbox.withdraw(sends)
            is_complete = self.is_complete(operation)
            self._health.check()  # it may have been the watchdog that let the marks pass
            if not is_complete:
                self.messages.check_peers(sends, receives)
            return is_complete

    def answer(self, send: Send) -> None:
        """Note that a send's request is complete, and whether it is the one to raise the send's error."""
        with self.messages.lock:
            send.has_request = False
            if send in self._outbox.refused:
                self._outbox.refused.remove(send)
                send.is_told = True

    def is_complete(self, operation: Send | Receive) -> bool:
        is_done = operation.state == DONE if isinstance(operation, Send) else operation.is_done
        return is_done and all(self._clocks.has_passed(*mark) for mark in operation.marks)

    def signal(self, action: Callable[[int, int | None], None], peer: int, stream: Any) -> None:
        """Run a notify or a wait."""
        clocks = self._clocks
        with self:
            try:
                handle: int | None = self._order.current() if stream is None else stream_handle(stream)
                if handle is not None and (clocks.is_prepared or self._membership.gpu_in_use()):
                    self._order.admit(handle)
                    if not clocks.is_prepared:
                        clocks.prepare()
                else:
                    handle = None
            except (Error, TypeError, ValueError) as error:
                raise agreed(error) from None  # nothing was counted, so the Group still works
            self.messages.is_in_call = False  # requests go on while this waits
            with self.messages.context():
                action(peer, handle)

    def after_collective(self) -> None:
        """Advance the messages, and raise if one of this rank's has been refused."""
        messages = self.messages
        messages.advance_in_background()
        if self._outbox.refused or messages.mappings.revoked:
            with messages.lock:
                messages.tidy()
                self.raise_refusal("This call has been carried out")

    def __enter__(self) -> None:
        """Admit one thread to a Group that still works."""
        lock, messages = self._beside_started if self._started else self._engine.lock, self.messages
        if not lock.acquire(False):
            acquire(lock)
        if self._health.alarm[0]:
            lock.release()
            self._health.check()
        messages.lock.acquire()
        messages.is_in_call, self._lock = True, lock

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Fail the Group if this rank has fallen out of step."""
        messages, lock = self.messages, self._lock
        if error:
            self._health.report(error)
        messages.is_in_call = False
        messages.lock.release()
        lock.release()
        if messages.is_pending():
            self._progress.need()

    def raise_refusal(self, remark: str, also: Sequence[Error] = ()) -> None:
        """Raise the errors of the sends that have been refused, but for those whose requests will."""
        errors = [*also, *(send.error for send in self._outbox.refused if send.error and not send.has_request)]
        if errors:
            self._outbox.refused = [send for send in self._outbox.refused if send.has_request]
            texts = list(dict.fromkeys(map(str, errors)))  # a rank's own message is refused by itself
            more = [f"So were {len(texts) - 3} more"] * (len(texts) > 3)
            raise agreed(type(errors[0])(". ".join(filter(None, (*texts[:3], *more, remark)))))

    def trim(self) -> None:
        """Let go of the empty blocks of the buffer, and of all that is cached. Collective on the node."""
        control, messages = self._membership.control, self.messages
        if self._clocks.is_prepared:
            self._health.drain(self._membership.need_gpu())
        for _ in range(2):  # first the senders let go, and then the receivers
            control.exchange()
            with self, messages.context():
                self._forget()
                messages.trim()
        self._results.trim()

    def close(self) -> None:
        with self.messages.lock:
            self.messages.close()
            self._forget()
            self._results.pool.close()

    def _find(
        self, name: str, peers: Peers, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any
    ) -> tuple[Exchange, int | None]:
        """Return a call, and its stream's handle if it uses one. If this raises, the Group still works."""
        order = self._order
        try:
            try:
                entries = *sends, *receives
                keys = [LIBRARIES[type(array)].key(array) for array in map(_ARRAY, entries)]
                exchange = self._exchanges.get(key := (peers.context, len(sends), *keys, *map(_address, entries)))
            except Exception:  # `describe` will say what is wrong, if anything is
                exchange, keys = None, [None]
            if exchange and exchange.checks and not all(check() for check in exchange.checks):
                exchange = None
            if not exchange:
                if are_lists := name == "exchange":
                    sends, receives = exchanges.entries(sends, "sends"), exchanges.entries(receives, "receives")
                exchange, _, _ = exchanges.describe(self._membership, order, peers, sends, receives, stream, are_lists)
                exchange.repeats &= all(keys)
                exchange.may_stand &= exchange.repeats
                if exchange.repeats:
                    self._weigh(len(keys))
                    self._exchanges[key] = exchange
                if exchange.uses_stream:
                    self._clocks.prepare()
                if self.on_use:
                    self.on_use()
            handle = None
            if exchange.uses_stream:
                if (source := exchange.source or order.current) is not order.current and exchange.repeats:
                    order.see(source)
                handle = source() if stream is None else stream_handle(stream)
                if handle > streams.LEGACY_DEFAULT:
                    order.admit(handle)
        except Exception as error:
            raise agreed(error) from None
        registrations.now += 1
        if name[0] != "i":  # freeing waits for the GPU
            self._tidy_if_due()
        if self._has_news() or self._spans_nodes:
            with self.messages.context():
                self.messages.poll()
        if self._outbox.refused:
            self.raise_refusal("This call has not been made")
        return exchange, handle

    def _stand(
        self, exchange: Exchange, sends: Sequence[Entry], receives: Sequence[Entry], stream: int
    ) -> tuple[Exchange, Sequence[Entry], Sequence[Entry]]:
        """Queue what can be of a call that repeats, by the shortcut, and return the rest of it."""
        if self._links_version != slow_links.version:  # large messages may have to take another route
            self._links_version = slow_links.version
            self.messages.sides.retire_all()
        if (standing := exchange.standing) and not (
            standing.number and all(map(Registration.use, standing.registrations))
        ):
            self.messages.sides.retire(standing)
            standing = exchange.standing = None
            exchange.calls = 0
        if not standing:
            exchange.calls += 1
            if exchange.calls > 1 and exchange.calls.bit_count() == 1:
                with self.messages.context():
                    exchange.standing = self._describe_sides(exchange, (*sends, *receives), stream)
            return exchange, sends, receives
        left = self._standings.run(standing, stream)
        if self._outbox.count:
            for message in exchange.sends:
                if message.peer not in left:
                    self._outbox.count("copied once", "", message.nbytes)
        if not left:
            return exchange, (), ()
        rest = Exchange(exchange.source)
        rest.sends, rest.receives = (
            [m for m in each if m.peer in left] for each in (exchange.sends, exchange.receives)
        )
        sends = [entry for entry, message in zip(sends, exchange.sends, strict=True) if message.peer in left]
        receives = [entry for entry, message in zip(receives, exchange.receives, strict=True) if message.peer in left]
        return rest, sends, receives

    def _describe_sides(self, exchange: Exchange, entries: Sequence[Entry], stream: int) -> Standing | None:
        membership = self._membership
        found = [
            access.registration_of_kept(operands.read(membership, entry[0], stream), membership.gpu)
            for entry in entries
        ]
        registered = list(filter(None, found))
        return self.messages.sides.describe(exchange.sends, exchange.receives, registered) if all(found) else None

    def _exchange(
        self, exchange: Exchange, sends: Sequence[Entry], receives: Sequence[Entry], stream: int | None, may_offer: bool
    ) -> None:
        own_sends, own_receives = self._post(exchange, sends, receives, stream, may_offer)
        may_end = int if own_sends else lambda: self._has_refusal() and not any(each.arrival for each in own_receives)
        self.messages.complete(own_sends, own_receives, stream, may_end)
        errors = []
        for receive in own_receives:
            if receive.error:
                errors.append(receive.error)
            elif not receive.arrival:
                self._inbox.cancel(receive)
        if stream is not None and (marks := [mark for send in own_sends if send.place[0] for mark in send.marks]):
            self._clocks.order_after(marks, stream)
        if not exchange.repeats:
            self._hand_back(exchange, (sends, receives, exchange), stream)
        if errors:
            self._await_answers(own_sends)
        if errors or self._outbox.refused:
            is_made = not own_receives or own_receives[0].arrival
            if errors or not is_made or any(send.error for send in own_sends):
                self.raise_refusal("" if is_made else "This call has not been made", errors)

    def _post(
        self, exchange: Exchange, sends: Sequence[Entry], receives: Sequence[Entry], stream: int | None, may_offer: bool
    ) -> tuple[list[Send], list[Receive]]:
        links = self.messages.links
        own_sends = [Send(each, entry[0], links[each.peer]) for each, entry in zip(exchange.sends, sends)]  # noqa: B905
        own_receives = [Receive(each, entry[0]) for each, entry in zip(exchange.receives, receives)]  # noqa: B905
        try:
            if stream is not None:
                self._clocks.enter(stream)
                if not exchange.repeats:
                    self._follow_producers(exchange, (*own_sends, *own_receives), stream)
            for index, send in enumerate(own_sends):
                if send.message.nbytes > outbox.IN_PLACE_BYTES and index not in exchange.entangled:
                    self._lend(send, stream, may_offer)
            if own_sends:
                self._outbox.begin(own_sends, stream)
        except Exception as error:  # nothing has been posted
            self._health.check()
            raise agreed(error) from None
        for index in exchange.entangled:
            if (send := own_sends[index]).sent < send.message.nbytes:
                self._snapshot(send, stream)
        for receive in own_receives:
            self._inbox.post(receive)
        return own_sends, own_receives

    def _follow_producers(self, exchange: Exchange, operations: Sequence[Send | Receive], stream: int) -> None:
        for producer in exchange.producers:
            streams.order(self._membership.need_gpu(), producer, stream)
        if exchange.has_pinned:
            if exchange.entangled:
                self._clocks.finish(stream)
            mark = self._clocks.tick(stream)
            for operation in operations:
                operation.after = mark

    def _hand_back(self, exchange: Exchange, arrays: object, stream: int | None) -> None:
        """Keep the arrays of a library that does not free in a stream's order, and put their own streams after ours."""
        if stream is not None:
            self.messages.hold(arrays, self._clocks.latest)
            for producer in exchange.producers:
                streams.order(self._membership.need_gpu(), stream, producer)
            if exchange.loans:
                self._clocks.finish(stream)
        exchange.end_loans()

    def _lend(self, send: Send, stream: int | None, may_offer: bool) -> None:
        """Have a large array offered in place, if it is kept. A blocking send must not wait while the buffer lasts."""
        view = send.message.view
        if send.link.local < 0 or view.is_copy or not (may_offer or send.message.nbytes > parking.BUFFER_BYTES):
            return
        send.registration = (view.on_gpu and registrations.find(view.ptr)) or access.registration_of_kept(
            operands.read(self._membership, send.array, stream or 0), self._membership.gpu
        )

    def _snapshot(self, send: Send, stream: int | None) -> None:
        """Send from a copy of an array that a receive is about to overwrite."""
        copy, fill = operands.snapshot(self._membership, operands.read(self._membership, send.array, stream or 0))
        fill(stream or 0)
        send.message = send.message._replace(view=copy.view, layout=())
        if stream is not None and copy.view.on_gpu:
            send.after = self._clocks.tick(stream)

    def _has_refusal(self) -> bool:
        return any(not send.has_request for send in self._outbox.refused) if self._outbox.refused else False

    def _await_answers(self, sends: Sequence[Send]) -> None:
        """Give the receivers a moment, so that a mistake that both ranks have made is raised once."""

        def are_answered() -> bool:
            self.messages.advance((), (), None)
            return not any(send in sends for send, _, _ in self._outbox.parked.values())

        with contextlib.suppress(TimeoutError):
            waiting.until(are_answered, _PATIENCE, str)

    def _tidy_if_due(self) -> None:
        """Release what the user has let go of."""
        self._calls += 1
        is_round = not self._calls % _TIDY_EVERY
        if is_round or registrations.dead or self._version != deferred.version or self.messages.mappings.revoked:
            registrations.sweep()
            if self.messages.mappings.revoked:
                self._collects = _COLLECTS
            self.messages.tidy()
            if is_round:
                self._results.pool.age()
            self._version = deferred.version
            self._collect()
        elif self._collects:
            self._collects -= 1
            self._collect()

    def _collect(self) -> None:
        self.messages.is_in_call = False  # requests go on while this waits for the GPU
        try:
            deferred.collect()
        finally:
            self.messages.is_in_call = True

    def _weigh(self, weight: int) -> None:
        self._weight += weight
        if self._weight > _MOST_KEPT:
            self._forget()

    def _forget(self) -> None:
        self._exchanges, self._makers, self._weight = {}, {}, 0
        self.messages.sides.retire_all()


def _address(entry: Entry) -> tuple[Any, ...]:
    """Return an entry's rank and tag, with their types: 1.0 equals 1, but is no rank."""
    return *entry[1:], type(entry[1]), type(entry[-1])


def _as_lists(operation: Send | Receive) -> tuple[Sequence[Send], Sequence[Receive]]:
    return ((operation,), ()) if isinstance(operation, Send) else ((), (operation,))


def peers_of(engine: Engine, whole: Engine) -> Peers:
    """Return the ranks of a Group, or of its `node`."""
    if engine is whole:
        return Peers(range(whole.membership.world.size), notes.IN_GROUP)
    return Peers(whole.membership.ranks, notes.ON_NODE)
