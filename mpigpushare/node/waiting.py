"""The one loop in which the CPU waits."""

import ctypes
import threading
import time
from collections.abc import Callable

from ..cuda import streams
from ..cuda.device import Gpu
from ..errors import TimeoutError
from ..settings import log

WARN_AFTER = 60.0
_SPINS = 40
_YIELD_FOR = 0.01
_LONGEST_NAP = 0.001
_UNUSED_TAG = 32767

_yield = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, it lets the watchdog thread run


def until(
    ready: Callable[[], object],
    timeout: float | None,
    awaited: Callable[[], str],
    check: Callable[[], None] | None = None,
) -> None:
    """Wait until `ready`, interruptibly and while MPI makes progress.

    `awaited` says who is waiting for what, for the warning and the error. `check` may raise.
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
        _progress_mpi()
        if check:
            check()
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout and not ready():
            raise TimeoutError(overdue(awaited(), timeout))
        if waited > WARN_AFTER and not warned:
            warned = True
            log.warning("after %.0f s, %s", waited, awaited())
        if waited > _YIELD_FOR:
            time.sleep(min(waited / 200, _LONGEST_NAP))


def overdue(awaited: str, timeout: float) -> str:
    return (
        f"after {timeout:g} s, {awaited}. Check that every rank makes the same calls in the same order, "
        "or give Group a longer timeout"
    )


def for_gpu(gpu: Gpu, timeout: float | None) -> None:
    """Wait for all of this process's work on a GPU. The driver's own wait has no deadline and ignores Ctrl-C."""
    outcome: list[Exception | None] = []

    def synchronize() -> None:
        try:
            streams.synchronize_all(gpu)
        except Exception as error:
            outcome.append(error)
        else:
            outcome.append(None)

    try:
        threading.Thread(target=synchronize, name="mpigpushare-synchronize", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        synchronize()
    until(lambda: outcome, timeout, lambda: f"this process is waiting for its work on {gpu.device}")
    if outcome[0]:
        raise outcome[0]


def _progress_mpi() -> None:
    """A peer may be late only because it is receiving from this rank, which needs this rank inside MPI."""
    from mpi4py import MPI

    if not MPI.Is_finalized() and (MPI.Query_thread() >= MPI.THREAD_SERIALIZED or MPI.Is_thread_main()):
        MPI.COMM_WORLD.Iprobe(MPI.ANY_SOURCE, _UNUSED_TAG)
