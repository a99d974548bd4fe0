"""The end of the process: peers are told, and a failure ends the whole job with a non-zero status.

Left to itself, a rank that fails waits in MPI_Finalize for ranks that are waiting for it.
"""

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..errors import Error, TimeoutError, name_ranks
from ..settings import log
from . import mpi, mpi_bootstrap, process, time_slicing, waiting, watchdog
from .blocking import flush
from .bootstrap import Bootstrap
from .health import Health

#: After a timeout, how long MPI_Finalize may wait for the rank that was late.
PATIENCE = 20
_TOP_LEVELS = ("__main__", "runpy")

#: Each open Group, and how it finishes its queued work and tells its peers that this rank is leaving.
#: That returns whether they may yet ask for this process's memory.
open_groups: dict[Health, Callable[[], bool]] = {}
_timed_out: list[Health] = []  # closed, while some rank had not
_status = 0
_exits_by_choice = False  # then mpi4py aborts at once, before a peer that fails can give the job its own status
_dead: set[process.Identity] = set()  # of the Groups that are closed
_provider: type[Bootstrap] = mpi_bootstrap.MpiBootstrap  # of the newest Group
_previous_hook = sys.excepthook


def install(provider: type[Bootstrap]) -> None:
    """Take charge of the end of the process. Called before a Group is made."""
    global _provider
    _provider = provider
    _install_hooks()
    if mpi.is_running():
        mpi.before_finalize(_at_finalize)
        mpi.before_abort(note_abort)


@functools.cache
def _install_hooks() -> None:
    _register()
    os.register_at_fork(after_in_child=_refuse_in_child)
    threading.excepthook = functools.partial(_on_uncaught_in_thread, threading.excepthook)


def note_closed(health: Health) -> None:
    """Forget a Group, but for what bears on how the process must end."""
    del open_groups[health]
    _timed_out[:] = [each for each in (*_timed_out, health) if each.timed_out and each.present()]
    _dead.update(health.dead)


def status_for(error: BaseException) -> int:
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def fail_at_exit(status: int = 1) -> None:
    """Have the process end the job when it exits, with the first status that was given."""
    global _status
    _status = _status or status


def is_failing() -> bool:
    return bool(_status)


def note_abort(status: int) -> None:
    """The job will be aborted at exit, as by `sys.exit(1)` under `python -m mpi4py`: wait for no other rank."""
    global _exits_by_choice
    if status and not _status and not process.forked:
        cause = sys.exception() or SystemExit(status)
        _exits_by_choice = isinstance(cause, SystemExit)
        for health in list(open_groups):
            health.abandon(cause)
        fail_at_exit(status)


@functools.cache
def _register() -> None:
    atexit.register(_at_exit)


def _on_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    _previous_hook(kind, error, traceback)
    if error is _uncaught():  # else someone has only had it printed
        _note_uncaught(error)


def _uncaught() -> BaseException | None:
    """Return the exception that has ended the program, if one has.

    Python notes that as the last one. So do test runners and C extensions, but not from the program's top level.
    """
    traceback = getattr(sys, "last_traceback", None)
    if not traceback or traceback.tb_frame.f_back or traceback.tb_frame.f_globals.get("__name__") not in _TOP_LEVELS:
        return None
    return getattr(sys, "last_value", None)


def _on_uncaught_in_thread(previous: Callable[[Any], object], uncaught: Any) -> None:
    """Fail at exit for an error of ours that only one thread saw. Python would go on and exit with 0."""
    previous(uncaught)
    if isinstance(uncaught.exc_value, Error) and not process.forked:
        fail_at_exit()


def _note_uncaught(error: BaseException) -> None:
    if not (open_groups or mpi.has_started()) or hasattr(sys, "ps1") or sys.flags.inspect or process.forked:
        return
    for health in list(open_groups):
        health.abandon(error)
    fail_at_exit(status_for(error))
    _register()


def _leave() -> list[Health]:
    """Leave every open Group. Return those whose ranks may yet ask for this process's memory."""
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

    def awaited() -> str:
        return f"rank {health.labels[health.rank]} is exiting before {_names_of_present(health)}"

    try:
        waiting.until(lambda: health.failed or not health.present(), health.timeout, awaited)
    except TimeoutError:
        log.info("%s, which can map no more of its memory", awaited())
    except KeyboardInterrupt as error:
        fail_at_exit(status_for(error))


def _names_of_present(health: Health) -> str:
    return name_ranks(health.labels[rank] for rank in health.present())


def _at_finalize() -> None:
    if process.forked:
        return
    _leave()
    if _finalize_would_hang():
        flush()
        mpi.abort_now(_status or 1)


def _finalize_would_hang() -> bool:
    """Say whether a process has died that MPI_Finalize would wait for."""
    dead, has_peers = _dead.union(*(health.dead for health in open_groups)), mpi.world_size() > 1
    return any(each in process.joined_by_mpi or (has_peers and each.job == process.me.job) for each in dead)


def _at_exit() -> None:
    if process.forked:
        _end_child()
        return
    if error := _uncaught():  # someone may have replaced the hook
        _note_uncaught(error)
    for health in _leave():
        if not _status:
            _stay(health)
    watchdog.retire()
    if _finalize_would_hang():
        fail_at_exit()
    if mpi_bootstrap.is_stuck():
        log.error("a rank never came to make or split a Group, so MPI cannot be finalised")
        fail_at_exit()
    if _status:
        flush()
        if not _exits_by_choice:
            _provider.abort(_status)
        return
    time_slicing.report()
    if mpi.world_size() > 1:
        _bound_finalize()


def _end_child() -> None:
    """End a forked child before mpi4py finalises MPI in the parent's name, which would hang the job.

    The status that was meant is not known.
    """
    if mpi.finalizes_at_exit():
        log.error("a process forked from a rank must end with os._exit, as multiprocessing's do; exiting with status 1")
        flush()
        os._exit(1)


def _bound_finalize() -> None:
    """Put a deadline on MPI_Finalize. It runs after the last line of Python, so only a signal can."""
    late = [health for health in (*_timed_out, *open_groups) if health.timed_out and health.present()]
    if late or mpi_bootstrap.any_unanswered():
        who = _names_of_present(late[0]) if late else "the other ranks"
        log.warning("a wait has timed out; the job is ended in %d s if it is still waiting for %s", PATIENCE, who)
        flush()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)


def _refuse_in_child() -> None:
    for health in open_groups:
        health.refuse("a Group cannot be used in a forked process")


# From the import on, because a rank may raise before it has made the Group that the others are making.
sys.excepthook = _on_uncaught
