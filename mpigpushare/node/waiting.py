"""The one loop in which the CPU waits, and threads for the calls that would block it."""

import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..cuda import captures, contexts, device, streams
from ..cuda.device import Gpu
from ..errors import CudaError, TimeoutError
from ..settings import log

WARN_AFTER = 60.0
_SPINS = 40
_YIELD_FOR, _BACKGROUND_YIELD_FOR = 0.01, 0.0003
_LONGEST_NAP = 0.001

_Result = TypeVar("_Result")


class _Thread(threading.local):
    #: Whether it works beside the program's own threads, and should leave them the CPU and the GIL.
    is_background = False
    spares_captures = False


thread = _Thread()
#: Each is called again and again during a wait, so that requests keep moving. The waiter may hold `deferred.lock`,
#: so none may wait for a lock that is taken before that one.
progress: list[Callable[[], object]] = []
#: The inbox of each thread that has finished a Background call, and waits for another.
_idle: "list[queue.SimpleQueue[Background[Any]]]" = []
os.register_at_fork(after_in_child=_idle.clear)
_yield = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, it lets the watchdog thread run


def until(
    ready: Callable[[], object],
    timeout: float | None = None,
    awaited: Callable[[], str] | None = None,
    check: Callable[[], None] | None = None,
    naps: bool = True,
) -> None:
    """Wait until `ready`, interruptibly and while MPI makes progress.

    `awaited` says who is waiting for what, for the error and for a warning. `check` may raise.
    Unless it `naps` it keeps a core busy, as MPI must in order to move large messages.
    """
    for _ in range(_SPINS):
        if ready():
            return
    start, warned = time.monotonic(), False
    while True:
        for _ in range(8):
            _yield()
            if ready():
                return
        for advance in progress.copy():
            advance()
        if check:
            check()
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout and not ready():
            raise TimeoutError(overdue(awaited() if awaited else "this process is waiting", timeout))
        if waited > WARN_AFTER and awaited and not warned:
            warned = True
            log.warning("after %.0f s, %s", waited, awaited())
        if (waited > _YIELD_FOR and naps) or (waited > _BACKGROUND_YIELD_FOR and thread.is_background):
            time.sleep(min(waited / 200, _LONGEST_NAP))


def overdue(awaited: str, timeout: float) -> str:
    """Word a timeout. Its cause is not known: a rank may be slow, stuck in other work, or in another call."""
    return f"after {timeout:g} s, {awaited}. Find out what is holding that up, or give Group a longer timeout"


def spare_captures() -> None:
    """Keep a thread of ours from spoiling the graphs that the program is capturing, once the package has found a GPU.

    Any of its work may reach the driver, if only by dropping the last reference to an array.
    """
    if thread.is_background and not thread.spares_captures and device.any_known():
        with contextlib.suppress(CudaError):  # the driver has failed, and the captures with it
            captures.relax()
            thread.spares_captures = True


def for_gpu(gpu: Gpu, timeout: float | None) -> None:
    """Wait for all of this process's work on a GPU. The driver's own wait has no deadline and ignores Ctrl-C."""
    if gpu.was_reset():
        return
    if foreign := contexts.current_foreign(gpu):
        for_context(gpu, foreign, timeout)
    if not gpu.in_use():
        return
    background = Background(lambda: streams.synchronize_all(gpu))
    until(background.is_done, timeout, lambda: f"this process is waiting for its work on {gpu.device}")
    background.result()


def for_context(gpu: Gpu, context: int, timeout: float | None) -> None:
    """Wait for the work in a context of the program's own."""
    with contexts.completion_test(context) as is_done:
        until(is_done, timeout, lambda: f"this process is waiting for its work on {gpu.device}")


class Background(Generic[_Result]):
    """A blocking call on another thread, which the caller can stop waiting for. The threads are reused."""

    def __init__(self, call: Callable[[], _Result]) -> None:
        self._call, self._is_done = call, False
        self._result: _Result
        self._errors: list[Exception] = []
        try:
            inbox = _take_thread()
        except RuntimeError:  # the interpreter is exiting
            self._run()
            self._is_done = True
        else:
            inbox.put(self)

    def is_done(self) -> bool:
        return self._is_done

    def result(self) -> _Result:
        """Return or raise what the finished call did."""
        if self._errors:
            raise self._errors.pop()
        return self._result

    def _run(self) -> None:
        try:
            self._result = self._call()
        except Exception as error:
            self._errors.append(error)


def _take_thread() -> "queue.SimpleQueue[Background[Any]]":
    if sys.is_finalizing():
        raise RuntimeError("no other thread can run")
    try:
        return _idle.pop()
    except IndexError:
        inbox: queue.SimpleQueue[Background[Any]] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(inbox,), name="mpigpushare-background", daemon=True).start()
    return inbox


def _serve(inbox: "queue.SimpleQueue[Background[Any]]") -> None:
    """Run the calls that arrive, until some other thread is idle already."""
    thread.is_background = is_kept = True
    while is_kept:
        background = inbox.get()
        spare_captures()
        background._run()
        if is_kept := not _idle:
            _idle.append(inbox)
        background._is_done = True
        del background
