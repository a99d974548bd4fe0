"""The end of the process: peers are told, and a failure ends the whole job with a non-zero status."""

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType

from ..settings import log
from . import process
from .health import Health

#: After a failure, how long peers get to say what happened before MPI_Abort ends them.
_GRACE = 0.5

#: Each open Group, and how it finishes its queued work and tells its peers that this rank is leaving.
open_groups: dict[Health, Callable[[], None]] = {}
_status = 0


@functools.cache
def install() -> None:
    from mpi4py import MPI

    previous = sys.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if not hasattr(sys, "ps1") and not sys.flags.inspect and not process.forked:
            for health in list(open_groups):
                health.abandon(error)
            fail_at_exit(130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = on_uncaught
    atexit.register(_at_exit)
    # MPI_Finalize waits for the other ranks. It deletes this attribute first.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _leave()), True)
    os.register_at_fork(after_in_child=_refuse_in_child)


def fail_at_exit(status: int = 1) -> None:
    global _status
    _status = _status or status


def _leave() -> None:
    if process.forked:
        return
    for health, leave in list(open_groups.items()):
        try:
            leave()
        except Exception as error:
            log.error("could not finish a Group's queued work: %s", error)
            fail_at_exit()
        if (failure := health.failure()) and not health.raised:
            log.error("%s", failure)
            health.raised = True
            fail_at_exit()
        if health.someone_died:  # MPI_Finalize would wait for it
            fail_at_exit()


def _at_exit() -> None:
    from mpi4py import MPI

    _leave()
    if not _status or process.forked:
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if MPI.Is_finalized():
        os._exit(_status)
    if MPI.COMM_WORLD.Get_size() > 1:
        time.sleep(_GRACE)
    from mpi4py.run import set_abort_status

    set_abort_status(_status)


def _refuse_in_child() -> None:
    for health in open_groups:
        health.refuse("a Group cannot be used in a forked process")
