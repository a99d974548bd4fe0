"""Request: a call that has not been waited for. And all of a Group's, which must be complete when it closes."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..arrays.library import stream_handle
from ..errors import Error, MismatchError, agreed, is_agreed
from ..node.progress import Progress
from ..settings import log
from ..tracing import traced
from ..transport import leaving
from ..transport.inbox import Receive
from ..transport.notes import ANY_SOURCE
from ..transport.outbox import Send
from . import ragged
from .crossing import Crossing
from .engine import Engine
from .exchanges import Entry, Exchange, Peers
from .point_to_point import PointToPoint
from .started import Call, Queue, Started
from .table import COLLECTIVES, ROOTED, root_number

_WITHOUT_ARRAYS = ("barrier", "fence")
_MOST_LOSSES = 3


class Request:
    """A send, a receive or a collective under way. Complete it with `wait`, or with a `test` that is true."""

    def __init__(self, requests: "Requests", pending: "_Message | _Collective") -> None:
        self._requests, self._pending = requests, pending
        self._watch: _Watch | None = requests.watch(self, pending)
        #: The other streams of its arrays, and with those the `stream` that it was given.
        self._crossing: Crossing | None = None
        self._stream: Any = None
        #: Gives the result its history for autograd, and returns it.
        self._record: Callable[[Any], Any] | None = None

    @property
    def source(self) -> int | None:
        """The rank from which a complete receive has come; else None."""
        return None if self._watch else self._pending.source()

    def wait(self, stream: Any = None) -> Any:
        """Wait for the other ranks, order the call on a stream, and return its result.

        The stream is by default the one that the call was given, or else the current one.
        """
        if self._watch or not self._requests.is_closed:
            if self._crossing:
                with self._crossing.around(self._stream if stream is None else stream) as own_stream:
                    self._pending.wait(own_stream)
            else:
                self._pending.wait(stream)
        return self._complete()

    def test(self) -> bool:
        """Say whether the call is complete, on the GPU too. This waits for no rank."""
        if self._watch and not self._pending.test():
            return False
        self._complete()
        return True

    def __repr__(self) -> str:
        return f"<Request for {self._pending}, {'open' if self._watch else 'complete'}>"

    def _complete(self) -> Any:
        if self._watch:
            self._requests.open.discard(self._watch)
            self._watch = None
        result = self._pending.outcome()
        if self._record:
            result = self._record(result)
            self._record = lambda _: result
        return result


class _Message:
    def __init__(
        self, calls: PointToPoint, peers: Peers, operation: Send | Receive, exchange: Exchange, array: Any, stream: Any
    ) -> None:
        self._calls, self._peers, self.operation, self._exchange, self._stream = (
            calls,
            peers,
            operation,
            exchange,
            stream,
        )
        self._array = array

    def wait(self, stream: Any) -> None:
        self._calls.finish(self.operation, self._exchange, self._array, self._stream if stream is None else stream)

    def test(self) -> bool:
        return self._calls.test(self.operation)

    def has_ended(self) -> bool:
        return self._calls.is_complete(self.operation)

    def give_up(self) -> None:
        if isinstance(self.operation, Send):
            self.operation.has_request = False

    def outcome(self) -> Any:
        self._exchange.end_loans()
        if isinstance(operation := self.operation, Send):
            if operation.has_request:
                self._calls.answer(operation)
            if operation.is_told and operation.error:
                raise agreed(operation.error)
            return None
        if operation.error:
            raise agreed(operation.error)
        return self._array

    def source(self) -> int | None:
        arrival = self.operation.arrival if isinstance(self.operation, Receive) else None
        return self._peers.ranks.index(arrival.link.peer) if arrival else None

    def __str__(self) -> str:
        message = self.operation.message
        peer = "any rank" if message.peer == ANY_SOURCE else f"rank {self._peers.ranks.index(message.peer)}"
        return f"{'isend to' if isinstance(self.operation, Send) else 'irecv from'} {peer}{message.with_tag()}"


class _Collective:
    def __init__(self, queue: Queue, started: Started) -> None:
        self._queue, self._started, self._health = queue, started, started.engine.membership.control.health

    def wait(self, stream: Any) -> None:
        started, handle = self._started, None
        if self._health.alarm[0] and not started.error:
            self._health.check()
        if started.handle is not None:
            order, stream = started.engine.order, started.stream if stream is None else stream
            handle = started.source() if stream is None else stream_handle(stream)
            if handle != started.handle or started.is_done:  # else running it finds out
                order.admit(handle)
        self._queue.run_until(started, handle)
        if handle is not None and not started.error:
            if self._health.alarm[0]:
                self._health.check()
            self._queue.order(started, handle)

    def test(self) -> bool:
        has_ended = self._queue.has_ended(self._started)
        if self._health.alarm[0] and not self._started.error:  # it may have been the watchdog that let it end
            self._health.check()
        return has_ended

    def has_ended(self) -> bool:
        return self._started.is_done and self._queue.has_ended(self._started)

    def give_up(self) -> None:
        pass

    def outcome(self) -> Any:
        self._queue.release(self._started)
        if self._started.error:
            self._health.raised |= not is_agreed(self._started.error)
            raise self._started.error
        return self._started.result

    def source(self) -> None:
        return None

    def __str__(self) -> str:
        return f"start({self._started.arguments[0]!r})"


class _Watch(weakref.ref[Request]):
    __slots__ = ("pending",)
    pending: _Message | _Collective
    __hash__ = object.__hash__


class Requests:
    """A Group and its `node` have one between them."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._membership = engine, engine.membership
        self.progress = Progress(engine.membership.gpu_in_use)
        self.queue = Queue(engine, self.progress)
        self.point_to_point = PointToPoint(engine, self.progress, self.queue.pending)
        self.point_to_point.on_use = self._wrap_calls
        self.is_closed = False
        self.open: set[_Watch] = set()
        self._dropped: collections.deque[_Watch] = collections.deque()  # appending runs no Python code
        self._orphans: list[_Message | _Collective] = []  # dropped, and holding their arrays until they end
        self._first_dropped, self._count_dropped = "", 0
        self._misuses: list[str] = []
        self._losses: list[str] = []

    def message(self, name: str, peers: Peers, entry: Entry, stream: Any) -> Request:
        operation, exchange = self.point_to_point.begin(name, peers, entry, stream)
        return Request(self, _Message(self.point_to_point, peers, operation, exchange, entry[0], stream))

    def start(
        self, name: Any, engine: Engine, x: Any, out: Any, op: Any, root: Any, counts: Any, stream: Any
    ) -> Request:
        """Start a collective. A bad argument is raised when it runs, so that the other ranks hear of it."""
        health, order, handle, source = self._membership.control.health, engine.order, None, engine.order.current
        if health.alarm[0]:
            health.check()
        try:
            arguments, counts = _normalized(name, x, out, op, root, counts)
            if self._membership.gpu_in_use() and name != "barrier":
                source = order.source(x, out) or order.current
                handle = source() if stream is None else stream_handle(stream)
                order.admit(handle)
                self.point_to_point.messages.clocks.follow(handle)
            started = Started(engine, arguments, counts, stream, handle)
            started.source = source
        except Exception as error:
            return self.refuse(name, engine, error)
        self._add(started)
        return Request(self, _Collective(self.queue, started))

    def refuse(self, name: Any, engine: Engine, error: Exception) -> Request:
        """Take the place of a collective that this rank cannot start."""
        self._membership.control.health.check()
        started = Started(engine, (str(name), None, None, None, None), None, None, None)
        started.error = error
        self._add(started)
        if name not in (*COLLECTIVES, *_WITHOUT_ARRAYS):
            raise error
        return Request(self, _Collective(self.queue, started))

    def _add(self, started: Started) -> None:
        if self.point_to_point.on_use:
            self._wrap_calls()
        self.queue.add(started)

    def watch(self, request: Request, pending: _Message | _Collective) -> _Watch:
        if self._dropped or self._orphans:
            self.note_dropped()
        watch = _Watch(request, self._dropped.append)
        watch.pending = pending
        self.open.add(watch)
        return watch

    def note_dropped(self) -> None:
        while self._dropped:
            self.open.discard(watch := self._dropped.popleft())
            watch.pending.give_up()
            self._orphans.append(watch.pending)
            if not self._count_dropped:
                self._first_dropped = str(watch.pending)
                log.error("rank %s has dropped its request for %s. Wait for every request", self._label, watch.pending)
            self._count_dropped += 1
        self._orphans = [pending for pending in self._orphans if not pending.has_ended()]

    def hand_over(self, how: int) -> None:
        """Deliver what can be, as the Group ends, and note what the program has left undone."""
        self.progress.stop()
        self.note_dropped()
        problems = []
        if names := sorted(str(watch.pending) for watch in self.open):
            problems.append(f"its request for {names[0]} still open{_and_more(len(names))}")
        if self._count_dropped:
            problems.append(f"its request for {self._first_dropped} dropped{_and_more(self._count_dropped)}")
        self._misuses = [f"rank {self._label} ended the Group with {each}; wait for every request" for each in problems]
        with self.point_to_point, (messages := self.point_to_point.messages).context():
            self._losses = leaving.hand_over(messages, self._membership, how)

    def leftovers(self) -> Error | None:
        """Return the error for what the program has left undone, once the node's ranks have handed over."""
        losses = list(
            dict.fromkeys((*self._losses, *leaving.unreceived(self.point_to_point.messages, self._membership)))
        )
        text = ". ".join((*self._misuses, *losses[:_MOST_LOSSES])) + _and_more(len(losses) - _MOST_LOSSES + 1)
        return (MismatchError if losses else Error)(text) if text else None

    def close(self) -> None:
        """Let go of everything, once the progress thread has stopped and this rank's GPU work has finished."""
        self.is_closed = True
        self.queue.close()
        self.point_to_point.close()
        self.progress.jobs.clear()
        self.open, self._orphans, self.point_to_point.on_use = set(), [], None
        for engine in (self.engine, self.engine.node):
            vars(engine).pop("call", None)
            engine.catch_up = int

    @property
    def _label(self) -> int:
        return self._membership.world.label

    def _wrap_calls(self) -> None:
        """From now on, collectives come after those that have been started, and look after the messages."""
        self.point_to_point.on_use = None
        for engine in (self.engine, self.engine.node):
            engine.call, engine.catch_up = functools.partial(self._call, traced(engine.run)), self.queue.catch_up

    def _call(self, run: Callable[..., Any], *arguments: Any) -> Any:
        if self.queue.pending:
            self.queue.catch_up()
        result = run(*arguments)
        if self._dropped:
            self.note_dropped()
        self.queue.let_go()
        self.point_to_point.after_collective()
        return result


def _normalized(name: Any, x: Any, out: Any, op: Any, root: Any, counts: Any) -> tuple[Call, Any]:
    """Check the collective's name, and drop the arguments that it does not have."""
    if name in _WITHOUT_ARRAYS:
        return (name, None, None, None, None), None
    if not isinstance(name, str) or not (collective := COLLECTIVES.get(name)):
        raise ValueError(f"start takes {', '.join((*COLLECTIVES, *_WITHOUT_ARRAYS))}, not {name!r}")
    pattern = collective.pattern
    counts = ragged.counts_of(() if counts is None else counts) if pattern.ragged and pattern.scatters else None
    return (name, x, out, op if pattern.folds else None, root_number(root) if name in ROOTED else None), counts


def _and_more(count: int) -> str:
    return f", and {count - 1} more" * (count > 1)
