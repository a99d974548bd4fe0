"""Probes on a direct communicator, which report the bytes of a message's parcel; and the methods that unpickle."""

from typing import Any

from mpi4py import MPI

from ...node import waiting
from ...seam import Arrival
from .. import requests, serving, staging
from ..buffers import is_on_gpu
from ..methods import STAGED
from ..original import Function, Original, assign
from ..requests import lock
from . import messages
from .communicators import DirectComm, by_handle
from .messages import DirectReceive

_iprobe, _improbe = (Original(MPI.Comm, name).function for name in ("Iprobe", "Improbe"))
_irecv = Original(MPI.Message, "Irecv").function

#: By the handle of an empty message that a probe has matched.
matched: dict[int, tuple[DirectComm, Arrival]] = {}


def iprobe(direct: DirectComm, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> bool:
    found = MPI.Status()
    with lock:
        if not _iprobe(direct.comm, source, tag, found):
            return False
        if direct.has_parcel(found):
            found.Set_elements(MPI.BYTE, direct.parcel(found, takes=False).nbytes)
    _report(found, status)
    return True


def probe(direct: DirectComm, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> bool:
    waiting.until(lambda: iprobe(direct, source, tag, status))
    return True


def improbe(direct: DirectComm, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> Any:
    found = MPI.Status()
    with lock:
        if (message := _improbe(direct.comm, source, tag, found)) is None:
            return None
        if arrival := _take(direct, found):
            matched[message.handle] = direct, arrival
            found.Set_elements(MPI.BYTE, arrival.nbytes)
    _report(found, status)
    return message


def mprobe(direct: DirectComm, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> Any:
    found = [None]

    def has_matched() -> bool:
        found[0] = improbe(direct, source, tag, status)
        return found[0] is not None

    waiting.until(has_matched)
    return found[0]


def receiving(original: Original, otherwise: Function) -> Function:
    """For the methods of Message that receive."""
    name = original.name

    def serve(message: MPI.Message, *args: Any, **kwargs: Any) -> Any:
        if not (by_handle or matched) or (name.islower() and message.handle not in matched):
            return otherwise(message, *args, **kwargs)
        if name.islower():
            raise messages.not_a_pickle()
        arguments = original.bind_all(args, kwargs)
        if message.handle not in matched:
            if is_on_gpu(arguments["buf"]):
                return serving.stage(original, STAGED[MPI.Message][name], message, arguments, messages.FROM_HOST)
            return otherwise(message, *args, **kwargs)
        request = _receive_matched(message, arguments["buf"], name)
        return request if name == "Irecv" else messages.wait(request, arguments.get("status"))

    return serve


def unpickling(direct: DirectComm, original: Original, otherwise: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Serve a method that receives or matches a pickle, and may find an empty message in place of one."""
    owner, *rest = args
    arguments = original.bind(tuple(rest), kwargs)
    if original.name == "irecv" and not is_on_gpu(buf := arguments.get("buf")):
        source, tag = arguments.get("source", MPI.ANY_SOURCE), arguments.get("tag", MPI.ANY_TAG)
        return messages.receive(direct, buf, source, tag, "irecv", original.function)
    if original.name != "irecv" and arguments.get("status") is None:
        arguments["status"] = MPI.Status()
    result = otherwise(owner, **arguments)
    if result is not None or original.name in ("recv", "sendrecv"):
        with lock:
            arrival = _take(direct, arguments["status"])
        if arrival:
            direct.parcels.release((arrival,))
            raise messages.not_a_pickle()
    return result


def _receive_matched(message: MPI.Message, buf: Any, name: str) -> MPI.Request:
    direct, arrival = matched[handle := message.handle]
    staging.fill(started := DirectReceive(direct, buf, (MPI.ANY_SOURCE, MPI.ANY_TAG), name, unpickles=False))
    started.arrival = arrival
    del matched[handle]
    return requests.track_open(_irecv(message, started.spec), started)


def _take(direct: DirectComm, status: MPI.Status) -> Arrival | None:
    """Return the parcel of a message that MPI has matched, unless that has no bytes."""
    if not direct.has_parcel(status):
        return None
    if not (arrival := direct.parcel(status)).nbytes:
        direct.parcels.release((arrival,))
    return arrival if arrival.nbytes else None


def _report(found: MPI.Status, status: Any) -> None:
    if status is not None:
        assign(status, found)
