"""The process's progress thread, which advances requests and lets go of memory while the program is elsewhere.

It queues no waits on a GPU, only work that can start at once, and it waits for no other rank.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from ..settings import log
from . import waiting

#: Does what it can, and says whether it has more to do.
Job = Callable[[], bool]

_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.005
_IDLE_NAPS = 100  # after which the thread sleeps until it is woken, which costs as much as a few calls

#: Each runs whenever the thread is woken.
duties: list[Job] = []
_wakes: "queue.SimpleQueue[object]" = queue.SimpleQueue()
#: Takes any one argument and runs no Python code, so it can be a weak reference's callback.
wake = _wakes.put
_jobs: set[Job] = set()
_is_asleep, _naps = True, 0
_unstarted: list[threading.Thread] = []


def start() -> None:
    """Start the thread, unless it runs already or the interpreter is exiting."""
    with contextlib.suppress(IndexError, RuntimeError):
        _unstarted.pop().start()


def need(job: Job) -> None:
    """Have a job run in a moment, and again until it has no more to do."""
    _jobs.add(job)
    if _is_asleep:
        start()
        wake(None)


def hurry() -> None:
    """Note that the jobs are of use. While they are not, the thread takes the GIL ever less often."""
    global _naps
    _naps = 0


def _run() -> None:
    global _is_asleep, _naps
    waiting.thread.is_background, idle_naps = True, 0
    while True:
        _is_asleep = idle_naps > _IDLE_NAPS  # before the jobs are read: whoever adds one later sees this
        nap = min(_SHORTEST_NAP * (1 + _naps // 4), _LONGEST_NAP)
        _naps += 1
        with contextlib.suppress(queue.Empty):
            _wakes.get(timeout=None if _is_asleep and not _jobs else nap)
            while not _wakes.empty():
                _wakes.get()
            _jobs.update(duties)
            _is_asleep, _naps = False, 0
        idle_naps = 0 if _jobs else idle_naps + 1
        _run_jobs()


def _run_jobs() -> None:
    for job in _jobs.copy():
        _jobs.discard(job)
        try:
            waiting.spare_captures()
            if job():
                _jobs.add(job)
        except Exception:  # requests still advance in the program's own calls
            log.exception("the progress thread failed")


def _make_thread() -> None:
    global _is_asleep
    _is_asleep = True
    _jobs.clear()
    _unstarted[:] = [threading.Thread(target=_run, name="mpigpushare-progress", daemon=True)]


_make_thread()
os.register_at_fork(after_in_child=_make_thread)
