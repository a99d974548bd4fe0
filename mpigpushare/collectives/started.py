"""The collectives that have been started, which are carried out in their order.

They take the steps of a blocking call, on whichever thread comes first. In a `wait` or a later collective the program's
thread goes on at once, and leaves the waiting to streams. Any other thread goes on only when the marks have passed.
Their work goes on a communication stream, but that of a small call on the stream that waits for it.
"""

import collections
import contextlib
import time
from collections.abc import Callable

from ..calls.worker import Worker
from ..cuda import streams
from ..errors import Error, TimeoutError
from ..node import mpi, progress, waiting
from ..node.cycles import Wait
from .call import Call
from .pauses import ForMarks, Pause, Section

OVERLAP_BYTES = 4 << 20  # from here on, running beside the program's kernels is worth another wait


class Queue:
    """A Group and its `node` have one between them. It is a Job of their Worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._counters, self.health = worker, worker.counters, worker.health
        self._membership, self._control = worker.membership, worker.membership.control
        self.gpu = worker.membership.need_gpu
        self.pending: collections.deque[Call] = collections.deque()
        self.moves, self._since = 0, 0.0
        self._is_stepping = False
        #: Whether a large call that is waited for runs beside the program's kernels, unless the GPU is time-sliced.
        self.overlaps = True
        worker.backlogs.append(self)

    def start(self, call: Call) -> None:
        """Add a call, within the worker's admission. Post it, if that holds up no other stream."""
        foreground, user_stream = self._counters.foreground, call.user_stream
        before = foreground.latest
        self.pending.append(call)
        if len(self.pending) == 1 and user_stream in (None, foreground.stream):
            self._step(call, user_stream, True)
        if user_stream is not None and not call.is_done:
            call.after = foreground.latest if foreground.latest != before else self._counters.mark_start(user_stream)
        self._worker.note_pending()

    def wait(self, call: Call, stream: int | None) -> None:
        """Carry out the calls up to one, and put a stream behind that. Other threads may make calls meanwhile."""
        worker = self._worker
        waiter = worker.note_waiter()
        try:
            if self.health.alarm[0] and not call.error and call.is_done:
                self.health.check()
            with worker.context():
                self._complete(call, stream)
                if stream is not None and not call.error:
                    self._counters.wait(call.marks, stream)
        except BaseException as error:
            self.health.report(error)
            raise
        finally:
            worker.forget_waiter(waiter)

    def catch_up(self) -> None:
        """Carry out all that have been started. Their errors are for their requests."""
        try:
            last = self.pending[-1]  # a plan's call has no lock, so another thread may end them at any time
        except IndexError:
            return
        with self._worker.context():
            self._complete(last, None)

    def hurry(self, call: Call) -> None:
        self._worker.advance()
        if not call.is_done:
            if self._needs_this_thread():
                self._complete(call, None)
            progress.hurry()
            time.sleep(0)  # a section needs the GIL

    def keep_going(self) -> None:
        """Go on with the calls that no other thread can, in a wait for a plan's ranks."""
        if self.pending and self._needs_this_thread():
            self.catch_up()

    def is_pending(self) -> bool:
        return bool(self.pending)

    def advance(self) -> None:
        while self.pending and not self._is_stepping:
            if pause := self._go_on(first := self.pending[0], None, False):
                self._look_at(first, pause)
                return

    def is_waiting_for_gpu(self) -> bool:
        pause = self.pending[0].pause if self.pending else None
        if isinstance(pause, Section):
            return not ((awaited := self._control.background_wait) and awaited().ranks)
        return isinstance(pause, ForMarks)

    def awaited(self) -> Wait | None:
        """Say for whom the first call is waiting, if that is known."""
        with contextlib.suppress(IndexError):
            pause = self.pending[0].pause
            describe = self._control.background_wait if isinstance(pause, Section) else pause and pause.awaited
            return describe() if describe else None
        return None

    def _complete(self, call: Call, stream: int | None) -> None:
        """Wait without the lock, unless this thread has it for a call of its own."""
        lock = self._worker.lock
        while not call.is_done:
            if not lock.acquire(False):
                self._await_other_thread(lambda: call.is_done or self._worker.is_free())
                continue
            try:
                if call.is_done:
                    return
                first = self.pending[0]
                pause = self._go_on(first, stream if first is call and self._suits(call, stream) else None, True)
                if not self.pending:
                    self._worker.note_pending()
            finally:
                lock.release()
            if pause:
                self._wait_in(first, pause)

    def _go_on(self, call: Call, stream: int | None, may_wait: bool) -> Pause | None:
        """Take the steps of the first call that need no wait on the CPU. Return its pause, unless it is done."""
        while not call.is_done:
            pause = call.pause
            if (
                self.health.alarm[0]
                and not (isinstance(pause, Section) and pause.has_begun())
                and not (pause and pause.ready())
            ):
                self._fail(call)
            elif pause and not (may_wait and pause.is_optional) and not pause.ready():
                return pause
            else:
                self._step(call, stream, may_wait)
        return None

    def _step(self, call: Call, stream: int | None, may_wait: bool) -> None:
        self._is_stepping, self.moves, self._since = True, self.moves + 1, time.monotonic()
        try:
            if call.user_stream is not None:
                call.stream, call.may_wait = self._counters.collectives_stream if stream is None else stream, may_wait
            call.pause = next(call.steps, None)
            if isinstance(call.pause, Section) and call.user_stream is not None:  # it runs without the lock
                call.stream, call.may_wait = self._counters.collectives_stream, True
            if not call.pause:
                self._end(call, None)
        except BaseException as error:
            self._end(call, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._is_stepping = False

    def _fail(self, call: Call) -> None:
        try:
            self.health.check()
        except Exception as error:
            self._end(call, error)

    def _end(self, call: Call, error: BaseException | None) -> None:
        if error:
            call.error = error
            self.health.report(error)
            call.steps.close()
        elif call.user_stream is not None:
            call.marks = [self._counters.last_collective]
        self.pending.popleft()
        call.pause, call.is_done = None, True

    def _wait_in(self, call: Call, pause: Pause) -> None:
        """Wait for a pause to end. If that fails, so has the Group, and the call ends with its next step."""
        if isinstance(pause, Section):
            pause.wait()
            self._await_other_thread(lambda: call.pause is not pause or pause.ready())
            return
        if not self._control.spin(pause.ready):
            with contextlib.suppress(Error):
                self._control.wait_for(
                    lambda: call.pause is not pause or pause.ready(), pause.awaited, self.health.makes_no_calls
                )

    def _await_other_thread(self, ready: Callable[[], object]) -> None:
        """The other thread's own waits have the deadline."""
        if ready():
            return
        cycles, since = self._control.cycles, time.monotonic()
        try:
            waiting.until(ready, check=lambda: cycles.look(since, lambda: self.awaited() or Wait((), "")))
        finally:
            cycles.leave()

    def _look_at(self, call: Call, pause: Pause) -> None:
        """See to a pause at which no thread waits: run it if it is a section, and fail the Group if it cannot end."""
        if isinstance(pause, Section):
            if not self._needs_this_thread():
                pause.begin()
            return
        timeout = self._control.timeout
        try:
            self._control.check(pause.ready, pause.awaited, self.health.makes_no_calls)
            if timeout is not None and time.monotonic() > self._since + timeout:
                raise TimeoutError(waiting.overdue(pause.awaited().text, timeout))
        except Exception as error:
            self._end(call, error)

    def _needs_this_thread(self) -> bool:
        """Say whether calls may use an MPI that lets no thread of ours call it."""
        return len(self._membership.ranks) < self._membership.world.size and not mpi.is_thread_multiple()

    def _suits(self, call: Call, stream: int | None) -> bool:
        """Say whether a call gains nothing from the communication stream."""
        if stream != call.user_stream or stream == streams.PER_THREAD_DEFAULT:
            return False
        return call.nbytes < OVERLAP_BYTES or self._membership.is_time_sliced or not self.overlaps
