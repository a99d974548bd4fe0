"""Worker: what a Group's collectives and messages share, and who may work on them when.

The locks, in the order in which they are taken:
  1. `compat.requests.lock`: of mpi4py's requests, in the calls of a `Comm`.
  2. `Worker.lock`: of the requests' state and the counters. A call holds it throughout, and a second thread's call is
     refused. A thread that only advances requests never waits for it, and waits for no rank while it has it.
  3. `deferred.lock`: of the process's tables of memory.
"""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from ..arrays.frameworks import LIBRARIES
from ..arrays.operand import Operand
from ..arrays.view import Loan
from ..cuda import captures, driver, streams
from ..errors import Error
from ..node import callers, process, progress, waiting
from ..node.membership import Membership
from ..settings import log
from ..sharing import deferred, registrations
from ..sharing.mappings import Mappings
from ..transport.counters import Counters
from .results import Results
from .statistics import Statistics
from .streams import Streams

_TIDY_EVERY = 256
_AWAY_SECONDS, _MOST_SPARED = 0.0003, 4
_NO_THREAD = -1
_AS_IT_IS = contextlib.nullcontext()


class Backlog(Protocol):
    """The started collectives, or the messages. The holder of `Worker.lock` may use it."""

    #: Counts what it has done.
    moves: int

    def is_pending(self) -> bool: ...

    def advance(self) -> None:
        """Do what can be done at once, on a communication stream, unless this thread is at work on it already."""

    def is_waiting_for_gpu(self) -> bool:
        """Say whether it will go on without any other rank's call."""


class Worker:
    """A Group and its `node` have one between them. Entering it admits a thread to a Group that still works."""

    def __init__(self, membership: Membership) -> None:
        self.membership, self.health = membership, membership.control.health
        self.counters, self.results = Counters(membership), Results(membership)
        self.streams = Streams(membership, self.counters)
        self.mappings = Mappings(membership.on_node())
        self.statistics = Statistics(membership.world) if log.isEnabledFor(logging.INFO) else None
        self.backlogs: list[Backlog] = []
        #: Set once the Group has had messages.
        self.after_collective: Callable[[], None] | None = None
        self.lock = threading.RLock()
        #: The thread that is in a call, or 0; and those that wait for a started collective.
        self.caller = 0
        self.waiters: set[int] = set()
        self._finish_earlier: Callable[[], None] | None = None
        self._undo: contextlib.ExitStack | None = None  # as the call ends
        self._held: collections.deque[tuple[Sequence[int], object]] = collections.deque()
        self._death_seen, self._moves_seen, self._is_stopped = deferred.last_death[0], 0, False
        self._noted, self._looks_spared = 0.0, 0
        self._has_news = membership.control.rings.has_news
        waiting.progress.append(self.advance)
        membership.control.cycles.under_way.append(self._is_under_way)

    def __enter__(self) -> None:
        if self.caller or self.waiters or not callers.thread.token or self.health.alarm[0]:
            self._check_caller(is_alone=True)
            self.health.check()
            if waiting.thread.is_background:
                callers.unfinished.add(threading.get_ident())
                self._until_exit().callback(callers.unfinished.discard, threading.get_ident())
        self._take_lock()
        registrations.now += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Fail the Group if this rank has fallen out of step."""
        if error:
            self.health.report(error)
        undo, self._undo, self.caller = self._undo, None, 0
        self.lock.release()
        if undo:
            undo.close()

    def admit(self) -> None:
        """Enter, even if the Group has failed."""
        self._check_caller(is_alone=True)
        self._take_lock()

    def note_waiter(self) -> int:
        """Add this thread to the `waiters`, and return it."""
        if self.caller or self.waiters or not callers.thread.token:
            self._check_caller(is_alone=False)
            if waiting.thread.is_background:
                callers.unfinished.add(threading.get_ident())
        self.waiters.add(waiter := threading.get_ident())
        return waiter

    def forget_waiter(self, waiter: int) -> None:
        self.waiters.discard(waiter)
        callers.unfinished.discard(waiter)

    def put_calls_behind(self, finish_earlier: Callable[[], None]) -> None:
        """Have every later call begin with a wait for calls that the program has made, but that have yet to enter."""
        self._finish_earlier = finish_earlier
        self.waiters.add(_NO_THREAD)  # which sends each call through `_check_caller`, at no cost to other Groups

    def has_caller(self, thread: int) -> bool:
        return thread == self.caller or thread in self.waiters

    def use_stream(self, stream: int) -> None:
        """Get ready for work on a stream, within a call. Whoever has used the GPU before makes its context current."""
        self.streams.admit(stream)
        if not self.counters.is_prepared:
            self.counters.prepare()
            self._until_exit().enter_context(self.context())

    def is_free(self) -> bool:
        """Say whether no other thread has the lock."""
        if is_free := self.lock.acquire(False):
            self.lock.release()
        return is_free

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Return what makes the GPU's context current, if the Group has used it."""
        if (
            not self.counters.is_prepared
            or driver.current_context() == (gpu := self.counters.gpu).context
            or process.forked
            or gpu.was_reset()
        ):
            return _AS_IT_IS
        waiting.spare_captures()
        return gpu.current()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Like `context`, for allocating and mapping: a started call may be taken on while a graph is captured."""
        with self.context(), captures.relaxed() if self.counters.is_prepared else _AS_IT_IS:
            yield

    def tidy(self, stream: Any, *arguments: Any) -> None:
        """Free what the user has let go of, unless a call with these arguments is being captured in a graph."""
        if self._death_seen is not deferred.last_death[0] or registrations.dead or not registrations.now % _TIDY_EVERY:
            registrations.sweep()
            if not self.streams.is_captured(stream, *arguments):
                self._death_seen = deferred.last_death[0]
                deferred.collect()

    def follow_producers(self, operands: Sequence[Operand], stream: int) -> None:
        """Put a stream behind those that the arrays name as their own."""
        for each in operands:
            if each.place and (producer := each.place.view.stream):
                streams.order(self.counters.gpu, producer, stream)

    def hand_back(
        self, operands: Sequence[Operand], marks: Sequence[int], stream: int | None, is_written: bool
    ) -> None:
        """Give arrays back to their libraries, once a stream is behind the marks of their call."""
        views = [each.place.view for each in operands if each.place]
        loans = [view.keep for view in views if isinstance(view.keep, Loan)]
        if stream is not None:
            for producer in {view.stream for view in views if view.stream}:
                streams.order(self.counters.gpu, stream, producer)
            if loans:  # their library may then write over them on any stream
                self.counters.finish(stream)
            elif not self.counters.have_passed(marks):
                self._held.append((marks, operands))
                progress.need(self._let_go)
        for loan in loans:
            loan.end()
        for each in operands:
            if each.has_history and is_written:
                LIBRARIES[type(each.array)].forget_history(each.array)

    def note_pending(self) -> bool:
        """Have the progress thread advance what is under way, and say whether anything is. This needs the lock."""
        for backlog in self.backlogs:
            if backlog.is_pending() and not self._is_stopped:
                self._noted = time.monotonic()
                callers.unfinished.add(self)
                progress.need(self._advance_if_left)
                return True
        callers.unfinished.discard(self)
        return False

    def advance(self) -> bool:
        """Advance the requests, unless another thread is at work on them. Say whether there is more to do."""
        if self not in callers.unfinished and not self._has_news():
            return False
        if not self.lock.acquire(False):
            return True
        was_raised, moves = self.health.raised, self._count_moves()
        try:
            if not self._is_stopped:
                with self.context(), deferred.needing_no_wait(False) if deferred.has_promised() else _AS_IT_IS:
                    for backlog in self.backlogs:
                        backlog.advance()
        except BaseException as error:
            self.health.fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            if not waiting.thread.is_background:
                self.health.raised = was_raised  # the program has seen nothing
            if (is_pending := self.note_pending()) and self._count_moves() != moves:
                progress.hurry()
            self.lock.release()
        return is_pending and not self.health.alarm[0]

    def stop(self) -> None:
        """Advance nothing in the background any more."""
        self._is_stopped = True
        if self.lock.acquire(timeout=1):  # else another thread of the program's is in a call
            self.lock.release()
        callers.unfinished.discard(self)

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        self.stop()
        if self.statistics:
            self.statistics.report()
        waiting.progress.remove(self.advance)
        self.membership.control.cycles.under_way.clear()
        self.backlogs.clear()
        self.after_collective = None
        self._held.clear()
        self.mappings.drop()
        self.results.pool.close()
        self.counters.close()

    def _take_lock(self) -> None:
        """Become the `caller`. If Ctrl-C comes during the wait or just after it, `__exit__` will not run."""
        self.caller = threading.get_ident()
        try:
            self.lock.acquire()
        except BaseException as error:
            self.caller = 0
            with contextlib.suppress(RuntimeError):
                self.lock.release()
            self.health.report(error)
            raise

    def _check_caller(self, is_alone: bool) -> None:
        if self.has_caller(threading.get_ident()):
            raise Error(
                "this Group was called from within one of its own calls, as by a signal handler; have the handler set "
                "a flag, and make the call afterwards"
            )
        if self._finish_earlier:
            self._finish_earlier()
        if is_alone and self.caller:
            raise Error(
                "another thread is in a call on this Group; use it from one thread at a time, or give each its own"
            )
        if not callers.thread.token:
            callers.note_thread()

    def _advance_if_left(self) -> bool:
        """While the program is making calls it does the work itself, and would only have to wait for the lock."""
        if time.monotonic() < self._noted + _AWAY_SECONDS and self._looks_spared < _MOST_SPARED:
            self._looks_spared += 1
            return True
        self._looks_spared = 0
        return self.advance()

    def _until_exit(self) -> contextlib.ExitStack:
        self._undo = self._undo or contextlib.ExitStack()
        return self._undo

    def _let_go(self) -> bool:
        with contextlib.suppress(IndexError):  # the Group may be closed meanwhile
            while self.counters.have_passed(self._held[0][0]):
                self._held.popleft()
        return bool(self._held)

    def _count_moves(self) -> int:
        return sum([backlog.moves for backlog in self.backlogs])

    def _is_under_way(self) -> bool:
        """Say whether something has moved since the last time, or will as soon as a GPU has caught up."""
        if not self.lock.acquire(False):
            return True
        try:
            moves, self._moves_seen = self._moves_seen, self._count_moves()
            return moves != self._moves_seen or any(backlog.is_waiting_for_gpu() for backlog in self.backlogs)
        finally:
            self.lock.release()
