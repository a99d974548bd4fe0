"""Request: a call that has not been waited for. And all of a Group's, which must be complete when it closes."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

from ..arrays.library import stream_handle
from ..errors import is_agreed
from ..settings import log
from .crossing import Crossing
from .operation import Operation
from .worker import Worker

_LEAST_ORPHANS = 16


class Request:
    """A call under way, from `Group.isend`, `Group.irecv` or `Group.start`.

    Complete it with `wait`, or with a `test` that is true, and leave its arrays alone until then. One that is dropped,
    or still open at `Group.close`, is carried out if it can be, and `close` raises.
    """

    #: The other streams of its arrays.
    _crossing: Crossing | None = None
    #: Gives the result its history for autograd, and returns it.
    _record: Callable[[Any], Any] | None = None
    _result: Any = None
    _error: BaseException | None = None

    def __init__(self, requests: "Requests", operation: Operation, stream: Any) -> None:
        self._requests, self._operation, self._stream = requests, operation, stream
        self._watch: _Watch | None = requests.watch(self, operation)

    @property
    def source(self) -> int | None:
        """The rank from which a complete receive has come; else None."""
        return None if self._watch else self._operation.peer()

    def wait(self, stream: Any = None) -> Any:
        """Wait for the other ranks, order the call on a stream, and return its result.

        Args:
            stream: By default the one that the call was given, or else the current one.

        Raises:
            Error, TypeError, ValueError: What the blocking call would have raised.
        """
        stream = self._stream if stream is None else stream
        if self._watch or not self._requests.is_closed:
            if self._crossing:
                with self._crossing.around(stream) as own_stream:
                    self._wait_on(own_stream)
            else:
                self._wait_on(stream)
        if not self._error:
            return self._result
        try:
            raise self._error
        finally:
            del self  # else a cycle through the traceback would keep the caller's arrays

    def test(self) -> bool:
        """Say whether the call is complete, on the GPU too. This waits for no rank, and raises what `wait` would."""
        operation, worker = self._operation, self._requests.worker
        if self._watch:
            if not operation.is_done:
                operation.hurry()
            is_complete = operation.is_done and worker.counters.have_passed(operation.marks)
            if worker.health.alarm[0] and not operation.error:  # it may have been the watchdog that let them pass
                worker.health.check()
            if not is_complete:
                return False
            self._complete(None)
        if self._error:
            raise self._error
        return True

    def __repr__(self) -> str:
        return f"<Request for {self._operation}, {'open' if self._watch else 'complete'}>"

    def _wait_on(self, stream: Any) -> None:
        operation, worker, handle = self._operation, self._requests.worker, None
        if operation.user_stream is not None:
            handle = operation.source() if stream is None else stream_handle(stream)
        # The alarm comes last: it may have been the watchdog that let the marks pass.
        if not (operation.is_done and worker.counters.have_passed(operation.marks)) or worker.health.alarm[0]:
            if handle is not None:
                worker.streams.admit(handle)
            operation.wait(handle)
        elif operation.is_captured and handle is not None:
            operation.wait(handle)
        if self._watch:
            self._complete(handle)

    def _complete(self, stream: int | None) -> None:
        operation, watch, self._watch = self._operation, self._watch, None
        self._requests.open.discard(watch)
        if operands := operation.release(
            stream == operation.user_stream
        ):  # libraries reuse memory in that stream's order
            self._requests.worker.hand_back(operands, operation.marks, stream, not operation.error)
        try:
            self._result = operation.outcome(stream)
            if self._record:
                self._result, self._record = self._record(self._result), None
        except Exception as error:
            self._error = error
            if is_agreed(error):  # the program may go on, and these frames would keep its arrays
                error.__traceback__ = error.__context__ = None


class _Watch(weakref.ref[Request]):
    __slots__ = ("operation",)
    operation: Operation
    __hash__ = object.__hash__


class Requests:
    """A Group and its `node` have one between them."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.is_closed = worker, False
        self.open: set[_Watch | None] = set()
        self.dropped: collections.deque[_Watch] = collections.deque()  # appending runs no Python code
        self._orphans: list[Operation] = []  # dropped, and holding their arrays until they end
        self._most_orphans = 0
        self._first_dropped, self._count_dropped = "", 0

    def watch(self, request: Request, operation: Operation) -> _Watch:
        if self.dropped or self._orphans:
            self.note_dropped()
        watch = _Watch(request, self.dropped.append)
        watch.operation = operation
        self.open.add(watch)
        return watch

    def note_dropped(self) -> None:
        while self.dropped:
            self.open.discard(watch := self.dropped.popleft())
            watch.operation.give_up()
            self._orphans.append(watch.operation)
            if not self._count_dropped:
                self._first_dropped = str(watch.operation)
                log.error(
                    "rank %s has dropped its request for %s. Wait for every request", self._label, watch.operation
                )
            self._count_dropped += 1
        if not _LEAST_ORPHANS < len(self._orphans) <= self._most_orphans:
            have_passed = self.worker.counters.have_passed
            self._orphans = [each for each in self._orphans if not (each.is_done and have_passed(each.marks))]
            self._most_orphans = 2 * len(self._orphans)

    def misuses(self) -> list[str]:
        """Say what the program has left undone, as the Group ends."""
        self.note_dropped()
        problems = []
        if names := sorted(str(watch.operation) for watch in self.open if watch):
            problems.append(f"its request for {names[0]} still open{and_more(len(names))}")
        if self._count_dropped:
            problems.append(f"its request for {self._first_dropped} dropped{and_more(self._count_dropped)}")
        return [f"rank {self._label} ended the Group with {each}; wait for every request" for each in problems]

    def close(self) -> None:
        self.is_closed, self.open, self._orphans = True, set(), []

    @property
    def _label(self) -> int:
        return self.worker.membership.world.label


def and_more(count: int) -> str:
    return f", and {count - 1} more" if count > 1 else ""
