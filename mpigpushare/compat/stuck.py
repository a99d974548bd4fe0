"""Warning of a call that has waited for a minute. Its thread may be inside MPI, so the watchdog does that."""

import threading
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ..node import waiting, watchdog
from ..settings import configure_logging, log
from .original import Function, Original

#: By thread: the method that it is in, the arguments, and once the watchdog has seen it since when.
_calls: dict[int, list[Any]] = {}
#: By thread, while it waits in Python and knows for whom.
details: dict[int, Callable[[], str]] = {}
_PEERS = {"dest": "receive", "source": "send"}
_is_watching = False
_who = "this rank"


def watched(original: Original, function: Function) -> Function:
    """Wrap a method that may block."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if not _is_watching:
            _watch()
        thread = threading.get_ident()
        call = [original, args, kwargs]
        if _calls.setdefault(thread, call) is not call:  # it is a part of another
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            del _calls[thread]

    return method


def _watch() -> None:
    global _is_watching, _who
    _is_watching = True
    if MPI.Is_initialized() and not MPI.Is_finalized():
        _who = f"rank {MPI.COMM_WORLD.Get_rank()}"
    watchdog.chores.append(_look)
    watchdog.start()


def _look() -> bool:
    for thread, call in _calls.copy().items():
        if len(call) == 3:
            call.append(time.monotonic())
        elif (waited := time.monotonic() - call[3]) > waiting.WARN_AFTER:
            call[3] = float("inf")
            configure_logging()
            whom = describe() if (describe := details.get(thread)) else _peers_of(*call[:3])
            log.warning("after %.0f s, %s is waiting in %s%s", waited, _who, call[0].title, whom and f" for {whom}")
    return False


def _peers_of(original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    arguments, found = dict(zip(original.parameters, args[1:], strict=False), **kwargs), []
    for parameter in _PEERS.keys() & original.parameters:
        if (rank := arguments.get(parameter, MPI.ANY_SOURCE)) != MPI.PROC_NULL:
            found.append(f"{peer(rank)} to {_PEERS[parameter]}")
    return " and for ".join(sorted(found))


def peer(rank: int) -> str:
    return "any rank" if rank == MPI.ANY_SOURCE else f"rank {rank} of its communicator"
