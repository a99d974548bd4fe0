"""For `run --stats` alone: counts of the calls that have no GPU buffer, and of waits."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

from . import buffers, statistics
from .comm import Comm, Intercomm
from .methods import STAGED
from .original import Function, Original

_PICKLING = (
    *("send", "bsend", "ssend", "isend", "ibsend", "issend", "recv", "irecv", "sendrecv"),
    *("bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan", "exscan"),
    *("neighbor_allgather", "neighbor_alltoall"),
)
_WAITING = ("Barrier", "barrier", "Probe", "Mprobe", "Wait", "Waitall", "Waitany", "Waitsome")


class _Thread(threading.local):
    is_within = False  # a counted call, whose own calls are not the program's


_thread = _Thread()


def count() -> None:
    """Wrap the methods of our communicators, and the waits of all requests."""
    with_buffers = {name for owner, methods in STAGED.items() if issubclass(owner, MPI.Comm) for name in methods}
    for base in (Comm, Intercomm, MPI.Request):
        for kind in _family(base):
            for name in (*with_buffers, *_PICKLING, *_WAITING):
                if hasattr(kind, name) and (kind is base or name in vars(kind)):
                    original, method = Original(kind, name), getattr(kind, name)
                    original.put(_counting(name, method.__func__ if inspect.ismethod(method) else method), kind)


def _family(base: type[object]) -> Iterator[type]:
    yield base
    for kind in base.__subclasses__():
        yield from _family(kind)


def _counting(name: str, function: Function) -> Function:
    route = "" if name in _WAITING else statistics.HOST
    reason = "pickled" if name in _PICKLING else ""

    def counted(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_within:
            return function(owner, *args, **kwargs)
        nbytes = _host_bytes((*args, *kwargs.values())) if route and not reason else 0
        began, _thread.is_within = statistics.clock(), True
        try:
            return function(owner, *args, **kwargs)
        finally:
            _thread.is_within = False
            if nbytes is not None:
                statistics.record(name, route, nbytes, began, reason)

    return counted


def _host_bytes(arguments: tuple[Any, ...]) -> int | None:
    """Return the size of a call's buffers, or None if one is on a GPU: that call counts itself."""
    if any(map(buffers.is_on_gpu, arguments)):
        return None
    nbytes = 0
    for argument in arguments:
        with contextlib.suppress(TypeError, ValueError, BufferError):
            nbytes += MPI.buffer(buffers.buffer_of(argument)).nbytes
    return nbytes
