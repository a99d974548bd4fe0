"""The end of the process: peers are told, and a failure ends the whole job with a non-zero status.

Left to itself, a rank that fails waits in MPI_Finalize for ranks that are waiting for it.
"""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..errors import Error, TimeoutError, name_ranks
from ..settings import log
from . import messages, process, waiting, watchdog
from .health import Health

#: After a failure, how long peers get to say what happened before MPI_Abort ends them.
_GRACE = 0.5
#: After a timeout, how long MPI_Finalize may wait for the rank that was late.
PATIENCE = 20
#: Under `python -m mpi4py`, how long this process may serve its peers at exit: an abort may be pending.
_BRIEF_STAY = 5.0

#: Each open Group, and how it finishes its queued work and tells its peers that this rank is leaving.
#: That returns whether they may yet ask for this process's memory.
open_groups: dict[Health, Callable[[], bool]] = {}
_timed_out: list[Health] = []  # closed, while some rank had not
_status = 0
_saw_death = False  # MPI_Finalize would wait for the dead rank
_previous_hook = sys.excepthook


@functools.cache
def install() -> None:
    """Called by the first Group."""
    from mpi4py import MPI

    _register()
    # MPI_Finalize waits for the other ranks. It deletes this attribute first.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_at_finalize), True)
    os.register_at_fork(after_in_child=_refuse_in_child)
    threading.excepthook = functools.partial(_on_uncaught_in_thread, threading.excepthook)


def note_closed(health: Health) -> None:
    global _saw_death
    del open_groups[health]
    _timed_out[:] = [each for each in (*_timed_out, health) if each.timed_out and each.present()]
    _saw_death |= health.someone_died


def status_for(error: BaseException) -> int:
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def fail_at_exit(status: int = 1) -> None:
    global _status
    _status = _status or status


@functools.cache
def _register() -> None:
    atexit.register(_at_exit)


def _on_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    _previous_hook(kind, error, traceback)
    _note_uncaught(error)


def _on_uncaught_in_thread(previous: Callable[[Any], object], uncaught: Any) -> None:
    """Python lets the process go on and exit with 0, which must not hide a failure that only this thread saw."""
    previous(uncaught)
    if isinstance(uncaught.exc_value, Error) and not process.forked:
        fail_at_exit()


def _note_uncaught(error: BaseException) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not mpi.Is_initialized() or hasattr(sys, "ps1") or sys.flags.inspect or process.forked:
        return
    for health in list(open_groups):
        health.abandon(error)
    fail_at_exit(status_for(error))
    _register()


def _leave() -> list[Health]:
    """Return the Groups whose ranks may yet ask for this process's memory."""
    serving = []
    for health, leave in list(open_groups.items()):
        try:
            if leave():
                serving.append(health)
        except BaseException as error:
            log.error("could not finish a Group's queued work: %r", error)
            fail_at_exit(status_for(error))
        if (failure := health.failure()) and not health.raised:
            log.error("%s", failure)
            health.raised = True
            fail_at_exit()
    return serving


def _stay(health: Health) -> None:
    """Go on handing out memory until the node's other ranks have left too."""
    limit = _BRIEF_STAY if "mpi4py.run" in sys.modules else health.timeout

    def awaited() -> str:
        return f"rank {health.labels[health.rank]} is exiting before {_names_of_present(health)}"

    try:
        waiting.until(lambda: health.failed or not health.present(), limit, awaited)
    except TimeoutError:
        log.info("%s, which can map no more of its memory", awaited())
    except KeyboardInterrupt as error:
        fail_at_exit(status_for(error))


def _names_of_present(health: Health) -> str:
    return name_ranks(health.labels[rank] for rank in health.present())


def _at_finalize(*_: Any) -> None:
    from mpi4py import MPI

    if process.forked:
        return
    _leave()
    if _someone_died():
        _flush()
        time.sleep(_GRACE)
        MPI.COMM_WORLD.Abort(_status or 1)


def _someone_died() -> bool:
    return _saw_death or any(health.someone_died for health in open_groups)


def _at_exit() -> None:
    from mpi4py import MPI

    if process.forked:
        _end_child()
        return
    # Someone may have replaced the hook. Test runners set these too, but not from the program's own top level.
    top = getattr(sys, "last_traceback", None)
    if top and top.tb_frame.f_globals.get("__name__") in ("__main__", "runpy"):
        _note_uncaught(sys.last_value or Exception())
    for health in _leave():
        if not _status:
            _stay(health)
    watchdog.retire()
    if _someone_died():
        fail_at_exit()
    if _status:
        _abort()
    elif not MPI.Is_finalized() and MPI.COMM_WORLD.Get_size() > 1:
        _bound_finalize()


def _end_child() -> None:
    """mpi4py would finalise MPI in the parent's name, and hang the job. The status that was meant is not known."""
    import mpi4py
    from mpi4py import MPI

    finalizes = mpi4py.rc.initialize if mpi4py.rc.finalize is None else mpi4py.rc.finalize
    if finalizes and not MPI.Is_finalized():
        log.error("a process forked from a rank must end with os._exit, as multiprocessing's do; exiting with status 1")
        _flush()
        os._exit(1)


def _abort() -> None:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

    _flush()
    if MPI.Is_finalized():
        os._exit(_status)
    if MPI.COMM_WORLD.Get_size() > 1:
        time.sleep(_GRACE)
        set_abort_status(_status)
    elif not hasattr(sys, "last_value"):  # else Python's own status is not zero
        set_abort_status(_status)


def _bound_finalize() -> None:
    """MPI_Finalize runs after the last line of Python, so only a signal can put a deadline on it."""
    late = [health for health in (*_timed_out, *open_groups) if health.timed_out and health.present()]
    if late or messages.any_unanswered():
        who = _names_of_present(late[0]) if late else "the other ranks"
        log.warning("a wait has timed out; the job is ended in %d s if it is still waiting for %s", PATIENCE, who)
        _flush()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _refuse_in_child() -> None:
    for health in open_groups:
        health.refuse("a Group cannot be used in a forked process")


# From the import on, because a rank may raise before it has made the Group that the others are making.
sys.excepthook = _on_uncaught
