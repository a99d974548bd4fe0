"""Deferred release. An object's death only enqueues; the library's calls do the work, after the GPU has finished.

No Python code runs at the death itself, since Python swallows a Ctrl-C that lands in a finaliser.
"""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from ..arrays import activity
from ..cuda import captures
from ..cuda.device import Gpu
from ..errors import CudaError, TimeoutError
from ..node import process, waiting
from ..settings import log

_BRIEF_WAIT = 0.5

#: Guards every table of this floor. Never taken by the watchdog.
lock = threading.RLock()
#: Its one item is another object whenever memory has fallen due, so that a call need compare only that.
last_death: collections.deque[object] = collections.deque([None], maxlen=1)
#: Each is run at every `collect`, and may let go of more.
sweeps: list[Callable[[], None]] = []
#: The open plans on GPU arrays.
plans: set["QueuedPlan"] = set()
_followers: dict[int, "_Follower"] = {}  # a weak reference that dies first calls nothing
_due: collections.deque["_Follower"] = collections.deque()
_inherited: list["_Follower"] = []
_is_collecting = False


class _Thread(threading.local):
    #: For the cleanups that it makes.
    is_finished: Callable[[], bool] | None = None


_thread = _Thread()


class QueuedPlan(Protocol):
    def is_answered(self) -> bool:
        """Say whether the other ranks have queued all that this rank's calls of the plan wait for."""


class Cleanup(contextlib.ExitStack):
    """What to undo when an object is gone, and the GPUs whose work must finish first."""

    def __init__(self, gpu: Gpu | None = None) -> None:
        super().__init__()
        self.gpus = {gpu} if gpu else set()
        #: Says whether the work that concerns it has finished, where that is known without a wait. See prompt.py.
        self.is_finished = _thread.is_finished
        self.witness: weakref.ref[object] | None = None
        self.event: int | None = None

    def follow(self, owner: object, *, is_memory: bool = True) -> "Cleanup":
        """Fall due when an object dies. If that `is_memory`, `last_death` changes then too."""
        # The newer reference is called first, so whoever sees the change finds the work due.
        change = weakref.ref(owner, last_death.append) if is_memory else None
        follower = _Follower(owner, _due.append)
        follower.cleanup, follower.change = self, change
        _followers[id(follower)] = follower
        return self


class _Follower(weakref.ref[object]):
    __slots__ = ("change", "cleanup")
    change: weakref.ref[object] | None
    cleanup: Cleanup


def run_unless_busy(action: Callable[[], object]) -> None:
    """Run a function under `lock`, unless another thread has that. Its holder may be waiting for the GPU."""
    if lock.acquire(False):
        try:
            action()
        finally:
            lock.release()


@contextlib.contextmanager
def needing_no_wait(is_promised: bool) -> Iterator[None]:
    """Promise that what this thread allocates or claims will be kept until all work on it has finished.

    False suspends such a promise.
    """
    before, _thread.is_finished = _thread.is_finished, at_once if is_promised else None
    try:
        yield
    finally:
        _thread.is_finished = before


def has_promised() -> bool:
    return _thread.is_finished is not None


def at_once() -> bool:
    """The `is_finished` of memory that needs no wait."""
    return True


def is_locked_here() -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def is_behind() -> bool:
    """Say whether anything is due."""
    return bool(_due)


def due() -> list[Cleanup]:
    """Return what is due. Any thread may ask."""
    return [follower.cleanup for follower in _due.copy()]


def collect_finished() -> None:
    """Free and unmap whatever is due and known to be finished, unless another thread is at work on the tables."""
    global _is_collecting
    if not _due or not lock.acquire(False):
        return
    was_collecting, _is_collecting = _is_collecting, True
    try:
        # Freeing waits for the GPU all the same, and keeps this process's other threads from queueing work.
        if not was_collecting and all(plan.is_answered() for plan in plans.copy()):
            for _ in range(len(_due)):
                if (is_finished := _due[0].cleanup.is_finished) and is_finished():
                    _close_first()
                else:
                    _due.rotate(-1)
    finally:
        _is_collecting = was_collecting
        lock.release()


def collect(*, surely: bool = False) -> None:
    """Free and unmap whatever is due. This waits for the GPU if some of it is GPU memory.

    A plan's work may be waiting for a rank that is waiting for this one. So while there are plans it waits
    only briefly, and else leaves all for later, unless it must `surely` be done now. A thread of ours leaves all
    too: it cannot tell whether the program is capturing a graph, which the wait would spoil.
    """
    global _is_collecting
    if process.forked or captures.thread.is_adding or (waiting.thread.is_background and not surely):
        return
    with lock:
        if _is_collecting:  # its wait is advancing a request
            return
        try:
            _is_collecting = True
            _collect(is_brief=bool(plans) and not surely)
        finally:
            _is_collecting = False


def _collect(is_brief: bool) -> None:
    while True:
        for sweep in sweeps:
            sweep()
        if not (count := len(_due)):
            return
        gpus = set[Gpu]().union(*(_due[i].cleanup.gpus for i in range(count)))
        if any(map(activity.captured_stream, gpus)):  # a wait would spoil the graph
            return
        try:
            for gpu in gpus:
                waiting.for_gpu(gpu, _BRIEF_WAIT if is_brief else process.timeout())
        except TimeoutError:
            if is_brief:
                return
            raise
        for _ in range(count):
            _close_first()


def _close_first() -> None:
    try:
        _followers.pop(id(_due.popleft())).cleanup.close()
    except CudaError as error:
        log.warning("could not release shared memory: %s", error)


def _start_afresh() -> None:
    """A forked child undoes nothing of its parent's."""
    global _due, _is_collecting, lock
    _inherited.extend(_followers.values())
    _followers.clear()
    _due, _is_collecting, lock = collections.deque(), False, threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
