"""What the lower floors ask about the MPI that the program has loaded, if any. Importing this does not load it."""

import ctypes
import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from ..errors import LaunchError
from . import launcher, waiting

#: After a failure, how long peers get to say what happened before MPI_Abort ends them.
LAST_WORDS = 0.5
#: Reserved on a Bootstrap's communicator, for the notice that a rank has given up.
NOTICE_TAG = 32767
_OPERATIONS = ("sum", "prod", "min", "max", "land", "lor", "band", "bor", "bxor")


def op_name(op: Any) -> str:
    """Translate an MPI.Op to the name of an operation."""
    mpi = loaded()
    if not mpi or not isinstance(op, mpi.Op):
        raise TypeError(f"op must be a name such as 'sum' or an MPI.Op, not {op!r}")
    for name in _OPERATIONS:
        if op == getattr(mpi, name.upper()):
            return name
    raise ValueError(f"of MPI's operations only {', '.join(map(str.upper, _OPERATIONS))} are supported")


def rank_name(rank: int) -> str | None:
    """Return "PROC_NULL" or "ANY_SOURCE" if the MPI that the program has loaded gives a number that meaning."""
    mpi = loaded()
    return next((name for name in ("PROC_NULL", "ANY_SOURCE") if mpi and rank == getattr(mpi, name)), None)


def library() -> str:
    """Name the MPI that mpi4py has loaded, and its file."""
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps if "/libmpi." in line or "/libmpich." in line]
    return f"{name} {'.'.join(map(str, version))}" + (f" ({paths[0]})" if paths else "")


def functions() -> tuple[ctypes.CDLL, str]:
    """Return the MPI's own functions, with its description of itself."""
    from mpi4py import MPI

    return ctypes.CDLL(MPI.__file__), MPI.Get_library_version()  # look-ups in the extension reach the library behind it


def check_launcher() -> None:
    """Refuse a job that has fallen apart into smaller worlds, where every sum would be wrong."""
    from mpi4py import MPI

    started, seen = launcher.detect(), world_size()
    if not started or (least := started.size or max(started.local_size, started.rank + 1)) <= seen:
        return
    if started.name == launcher.TORCHRUN:
        remedy = f"Start it with mpiexec -n {started.size} instead, since torchrun does not join processes into MPI"
    elif started.name == launcher.SRUN and "CRAY MPICH" in MPI.Get_library_version():
        remedy = "Start it with srun and the site's default plugin: no --mpi and no SLURM_MPI_TYPE, or cray_shasta"
    elif started.name == launcher.SRUN:
        remedy = f"Start it with srun --mpi={'pmix' if MPI.get_vendor()[0] == 'Open MPI' else 'pmi2'}"
    else:
        remedy = "Start it with that library's own mpiexec, or point MPI4PY_LIBMPI at the launcher's libmpi"
    count = started.size or f"at least {least}"
    raise LaunchError(
        f"{started.name} started {count} ranks, but MPI sees only {seen}. mpi4py loaded {library()}. {remedy}"
    )


def has_started() -> bool:
    """Say whether MPI has been initialised, even if it has been finalised since."""
    return bool((mpi := loaded()) and mpi.Is_initialized())


def is_running() -> bool:
    """Say whether MPI can be called."""
    return bool((mpi := loaded()) and mpi.Is_initialized() and not mpi.Is_finalized())


def may_call() -> bool:
    """Say whether this thread may call MPI now. A thread of ours runs beside the program's, at any time."""
    if not is_running():
        return False
    if waiting.thread.is_background:
        return is_thread_multiple()
    return bool((mpi := loaded()).Query_thread() >= mpi.THREAD_SERIALIZED or mpi.Is_thread_main())


def is_thread_multiple() -> bool:
    return is_running() and bool(loaded().Query_thread() >= loaded().THREAD_MULTIPLE)


def world_size() -> int:
    """Return the size of COMM_WORLD, or 0 if MPI is not running."""
    return int(loaded().COMM_WORLD.Get_size()) if is_running() else 0


def finalizes_at_exit() -> bool:
    """Say whether mpi4py will call MPI_Finalize when the process exits."""
    if not is_running():
        return False
    import mpi4py

    return bool(mpi4py.rc.initialize if mpi4py.rc.finalize is None else mpi4py.rc.finalize)


@functools.cache
def before_finalize(callback: Callable[[], None]) -> None:
    """Have MPI_Finalize call a function once, before it waits for the other ranks."""
    from mpi4py import MPI

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: callback()), True)


@functools.cache
def before_abort(callback: Callable[[int], None]) -> None:
    """Call a function with the status when mpi4py's runner, or ours, decides to abort the job at exit."""
    from mpi4py import MPI

    set_status = MPI._set_abort_status

    def note_and_set(status: int) -> None:
        callback(status)
        set_status(status)

    MPI._set_abort_status = note_and_set


def abort_now(status: int) -> None:
    """End the whole job from a process that is not exiting."""
    time.sleep(LAST_WORDS)
    loaded().COMM_WORLD.Abort(status)


def loaded() -> Any:
    return sys.modules.get("mpi4py.MPI")


def _progress() -> None:
    """Let MPI move messages: a peer may be late only because it is receiving from this rank."""
    if may_call():
        _own_iprobe()(loaded().COMM_WORLD, loaded().ANY_SOURCE, NOTICE_TAG)


@functools.cache
def _own_iprobe() -> Callable[..., bool]:
    """Return mpi4py's own. That of `run --direct` takes a lock, whose holder may need one that the waiter has."""
    iprobe: Callable[..., bool] = inspect.unwrap(loaded().Comm.Iprobe)
    return iprobe


waiting.progress.append(_progress)
