"""Collectives that have been started, and run later, in their order.

Starting one only marks its place on the stream. It runs as any call does, on whichever thread comes to it first: the
program's, in a wait or a later collective, or after a moment the progress thread. So a rank never holds up a collective
that it has started, whatever it does meanwhile. It runs on a stream of our own, unless that would gain nothing.
"""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..cuda import steps, streams
from ..cuda.steps import Step
from ..node import mpi, waiting
from ..node.progress import Progress
from ..sharing import deferred
from ..transport.stream_order import calling, let_others_queue, unqueued
from .engine import Engine

OVERLAP_BYTES = 4 << 20  # from here on, running beside the program's kernels is worth two more events
_HEAD_START = 0.0003  # seconds for which the progress thread leaves a collective to a wait that may follow at once

#: The name, x, out, op and root.
Call = tuple[str, Any, Any, Any, Any]


class Started:
    # Until it has run.
    is_done = False
    source: Callable[[], int]  # gives the current stream of its arrays' library
    result: Any = None
    error: BaseException | None = None
    frees: Sequence[Any] = ()  # the pool's runs of results that were dropped before the start
    event = 0  # at first of the start, and then of the end; 0 if it has none, or no longer

    def __init__(self, engine: Engine, arguments: Call, counts: Any, stream: Any, handle: int | None) -> None:
        """`handle` is that of `stream`, or of the current one; None if no GPU is in use."""
        self.engine, self.arguments, self.counts, self.stream, self.handle = engine, arguments, counts, stream, handle
        self.due = time.monotonic() + _HEAD_START


class Queue:
    """A Group and its `node` have one between them."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._membership, self._order, self._progress = engine.membership, engine.order, progress
        self._control, self._spans_nodes = engine.membership.control, engine.node is not engine
        self.pending: collections.deque[Started] = engine.pending
        self._turn, self._is_in_background = threading.Lock(), False
        self._events: list[int] = []  # that are free
        self._records: dict[int, Step] = {}  # of every event
        self._lingering: list[Started] = []  # whose arrays a library could reuse before they have been read
        progress.jobs.append(self._run_in_background)
        self._control.cycles.under_way.append(self._is_under_way)

    def add(self, started: Started) -> None:
        if started.handle is not None:
            started.event = self._events.pop() if self._events else self._new_event()
            self._record(started.event, started.handle)
            if dropped := started.engine.describer.results.held_back.get(started.handle):
                started.frees = [dropped.popleft() for _ in range(len(dropped))]
            self.let_go()
        self.pending.append(started)
        self._progress.need()

    def run_until(self, started: Started, stream: int | None = None) -> None:
        """Return when a collective has run. The program is about to wait for it on `stream`."""
        while not started.is_done:
            if self._turn.acquire(False):
                try:
                    if not started.is_done:
                        self._run(first := self.pending[0], stream, first is started)
                finally:
                    self._turn.release()
            else:
                self._wait_for_turn(started)

    def catch_up(self, unless: Callable[[], bool] | None = None) -> None:
        """Run all that have been started. With `unless` leave that to the progress thread, and wait for either."""
        for started in self.pending.copy():
            if unless:
                self._wait_unless(started, unless)
            else:
                self.run_until(started)

    def has_ended(self, started: Started) -> bool:
        """Say whether a collective is complete, on the GPU too, and hurry it if not."""
        if not started.is_done:
            self._hurry(started)
            time.sleep(0)  # the progress thread needs the GIL
        return started.is_done and (
            not started.event or streams.has_happened(self._membership.need_gpu(), started.event)
        )

    def order(self, started: Started, stream: int) -> None:
        """Put a stream behind a collective that has run."""
        if calling:
            let_others_queue()
        if not started.event:
            if stream != started.handle or stream == streams.PER_THREAD_DEFAULT:
                self._order.follow_collectives(stream)
            return
        streams.wait_for(self._membership.need_gpu(), started.event, stream)
        if stream == started.handle:
            self.release(started)
        elif started not in self._lingering:
            self._lingering.append(started)

    def let_go(self) -> None:
        """Stop holding the arrays of collectives that were waited for on other streams, once they have ended."""
        for started in [each for each in self._lingering if self.has_ended(each)] if self._lingering else ():
            self._lingering.remove(started)
            self.release(started)

    def release(self, started: Started) -> None:
        if started.event and started not in self._lingering:
            self._events.append(started.event)
            started.event, started.handle = 0, -1

    def close(self) -> None:
        """Let go of everything, once the progress thread has stopped."""
        self.pending.clear()
        self._lingering.clear()
        while self._records:
            streams.destroy_event(self._membership.need_gpu(), self._records.popitem()[0])

    def _hurry(self, started: Started) -> None:
        started.due = 0.0
        self._progress.hurry()
        if self._spans_nodes and not mpi.is_thread_multiple():
            self.run_until(started)

    def _wait_unless(self, started: Started, unless: Callable[[], bool]) -> None:
        """The progress thread's own waits have the deadline."""
        if not unless():
            self._hurry(started)
            waiting.until(lambda: started.is_done or unless(), None, str, self._control.health.check, warns=False)

    def _run_in_background(self) -> bool:
        if self._spans_nodes and not mpi.is_thread_multiple():
            return False
        if self._turn.acquire(False):
            try:
                self._is_in_background = True
                while self.pending and self.pending[0].due < time.monotonic():
                    self._progress.hurry()
                    self._run(self.pending[0], None, False)
            finally:
                self._is_in_background = False
                self._turn.release()
        return bool(self.pending)

    def _run(self, started: Started, waiter: int | None, is_awaited: bool) -> None:
        """Run the first collective. `waiter` is a stream that may be used, if it is the collective's own."""
        engine, stream = started.engine, started.handle
        try:
            if isinstance(started.error, Exception):  # it could not even be started
                engine.refuse(started.error)
            elif stream is None:
                started.result = engine.run(*started.arguments, started.stream, started.counts)
            elif stream == waiter and self._gains_nothing_aside(started):
                if started.frees:  # they are the aside's, which will follow this call
                    engine.describer.results.pool.give_back(started.frees)
                started.result = engine.run(*started.arguments, started.stream, started.counts)
                if is_awaited:
                    self._events.append(started.event)
                    started.event = 0
                else:
                    self._record(started.event, stream)
            else:
                self._run_aside(started, stream)
        except BaseException as error:
            started.error = error
            self._control.health.report(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.pending.popleft()
            started.is_done = True

    def _gains_nothing_aside(self, started: Started) -> bool:
        """A plan that has been called since may wait for a rank that first waits for this collective."""
        x = started.arguments[1]
        if deferred.plans or started.handle == streams.PER_THREAD_DEFAULT:
            return False
        if started.stream is None and started.handle != started.source():
            return False
        return getattr(x, "nbytes", 0) < OVERLAP_BYTES or self._membership.is_time_sliced

    def _run_aside(self, started: Started, handle: int) -> None:
        """Run a collective on the aside.

        A new result is made now, but the aside follows only the work before the start. So the results that the program
        drops are held back, until a start on their stream has put the aside behind their readers.
        """
        x, aside, results = started.arguments[1], self._order.aside, started.engine.describer.results
        streams.wait_for(self._membership.need_gpu(), started.event, aside)
        if x is not None and not LIBRARIES[type(x)].key(x):  # its library may work on it as it is read, on any stream
            self._order.wait_for(started.event)
        results.pool.give_back(started.frees)
        try:
            unqueued.add(started)
            results.returns, results.home = results.held_back.setdefault(handle, collections.deque()), handle
            started.result = started.engine.run(*started.arguments, aside, started.counts)
        finally:
            unqueued.remove(started)
            results.returns = results.home = None
        self._record(started.event, aside)

    def _wait_for_turn(self, started: Started) -> None:
        """Wait for the progress thread, whose own waits have the deadline."""
        control, since = self._control, time.monotonic()

        def describe() -> Any:
            return (wait := control.background_wait) and wait()

        try:
            waiting.until(
                lambda: started.is_done or not self._turn.locked(),
                None,
                str,
                lambda: control.cycles.look(since, describe),
                warns=False,
            )
        except BaseException as error:
            control.health.report(error)
            raise
        finally:
            control.cycles.leave()

    def _is_under_way(self) -> bool:
        wait = self._control.background_wait
        return self._is_in_background and not (wait and wait())

    def _new_event(self) -> int:
        event = streams.create_event(gpu := self._membership.need_gpu())
        self._records[event], self._is_current = steps.record(event), gpu.current_test()
        return event

    def _record(self, event: int, stream: int) -> None:
        if not waiting.thread.is_background and self._is_current():
            self._records[event](stream)
        else:
            streams.record(self._membership.need_gpu(), event, stream)
