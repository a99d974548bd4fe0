"""mpi4py's methods as a direct communicator serves them. On any other they are served `otherwise`."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .. import requests, serving, staging, statistics
from ..buffers import is_on_gpu
from ..methods import STAGED, Arguments, Method, Mode
from ..original import Function, Original
from . import collectives, host, messages, probes, reductions
from .communicators import DirectComm, by_handle
from .messages import SENDS, DirectReceive
from .parcel import message_of

_PROBES: dict[str, Function] = {
    **dict.fromkeys(("Probe", "probe"), probes.probe),
    **dict.fromkeys(("Iprobe", "iprobe"), probes.iprobe),
    "Mprobe": probes.mprobe,
    "Improbe": probes.improbe,
}
_UNPICKLING = ("recv", "irecv", "sendrecv", "mprobe", "improbe")
_ibarrier, _barrier_init = (Original(MPI.Comm, name).function for name in ("Ibarrier", "Barrier_init"))
#: The methods that are neither staged nor refused, by the class that defines them.
OTHERS: dict[type, tuple[str, ...]] = {
    MPI.Comm: (*_PROBES, "mprobe", "improbe"),
    MPI.Message: ("Probe", "Iprobe", "probe", "iprobe", "recv", "irecv"),
}

#: Takes the DirectComm, the communicator and the arguments.
_Serve = Callable[[DirectComm, Any, Arguments], Any]


def served(owner: type, original: Original, otherwise: Function) -> Function:
    """Return a method of a communicator or of Message."""
    name, method = original.name, STAGED.get(owner, {}).get(original.name)
    if owner is MPI.Message:
        return _matching(original, otherwise) if "probe" in name.lower() else probes.receiving(original, otherwise)
    if not issubclass(owner, MPI.Comm):
        return otherwise
    if name in _PROBES or name in _UNPICKLING:
        return _probing(original, otherwise)
    if not method or (method.mode is Mode.BLOCKING and not method.is_message):
        return otherwise
    kind = (name[1:] if method.mode is Mode.NONBLOCKING else name.removesuffix("_init")).lower()
    if kind.capitalize() in SENDS and method.mode is not Mode.PERSISTENT:
        return _sending(original, kind.capitalize(), otherwise)
    if name in ("Recv", "Irecv"):
        return _receiving(otherwise) if name == "Recv" else _posting(otherwise)
    if kind.startswith("sendrecv"):
        return _by_name(original, functools.partial(_exchange, name), otherwise)
    if method.is_message:
        return _by_name(original, functools.partial(_persistent_message, original, method), otherwise)
    return _by_name(original, functools.partial(_collective, original, method, kind), otherwise)


def _by_name(original: Original, serve: _Serve, otherwise: Function) -> Function:
    def method(comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if by_handle and (direct := by_handle.get(comm.handle)):
            return serve(direct, comm, original.bind_all(args, kwargs))
        return otherwise(comm, *args, **kwargs)

    return method


def _sending(original: Original, kind: str, otherwise: Function) -> Function:
    name, plain = original.name, original.function

    def method(comm: MPI.Comm, buf: Any, dest: int, tag: int = 0) -> Any:
        if not by_handle or not (direct := by_handle.get(comm.handle)):
            return otherwise(comm, buf, dest, tag)
        if not is_on_gpu(buf) and (dest not in direct.peers or host.nbytes(buf)):
            return plain(comm, buf, dest, tag)
        request = messages.send(direct, kind, buf, dest, tag, name)
        return messages.wait(request, None) if name == kind else request

    return method


def _posting(otherwise: Function) -> Function:
    def method(comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> Any:
        if by_handle and (direct := by_handle.get(comm.handle)):
            return messages.receive(direct, buf, source, tag, "Irecv")
        return otherwise(comm, buf, source, tag)

    return method


def _receiving(otherwise: Function) -> Function:
    def method(
        comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None
    ) -> Any:
        if not by_handle or not (direct := by_handle.get(comm.handle)):
            return otherwise(comm, buf, source, tag, status)
        _check_status(status)
        return messages.wait(messages.receive(direct, buf, source, tag, "Recv"), status)

    return method


def _probing(original: Original, otherwise: Function) -> Function:
    probe = _PROBES.get(original.name)

    def method(comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if not by_handle or not (direct := by_handle.get(comm.handle)):
            return otherwise(comm, *args, **kwargs)
        if probe:
            return probe(direct, *args, **kwargs)
        return probes.unpickling(direct, original, otherwise, (comm, *args), kwargs)

    return method


def _matching(original: Original, otherwise: Function) -> Function:
    """For the class methods of Message, which take the communicator as an argument."""
    probe = {"Probe": probes.mprobe, "Iprobe": probes.improbe}.get(original.name)

    def method(kind: type, comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(comm, MPI.Comm) or not (direct := by_handle.get(comm.handle)):
            return otherwise(kind, comm, *args, **kwargs)
        if probe:
            return probe(direct, *args, **kwargs)
        return probes.unpickling(direct, original, otherwise, (kind, comm, *args), kwargs)

    return method


def _check_status(status: Any) -> None:
    if status is not None and not isinstance(status, MPI.Status):
        raise TypeError(f"status must be an MPI.Status or None, not {status!r}")


def _exchange(name: str, direct: DirectComm, comm: MPI.Comm, arguments: Arguments) -> Any:
    """Serve Sendrecv and its kin. A nonblocking one sends a copy, so the request of its receive can stand for both."""
    get, dest, is_blocking = arguments.get, arguments["dest"], not name.startswith("I")
    source, replaces = get("source", MPI.ANY_SOURCE), "buf" in arguments
    x, out = (arguments["buf"],) * 2 if replaces else (arguments["sendbuf"], get("recvbuf"))
    _check_status(get("status"))
    if source != MPI.PROC_NULL and not message_of(out, True):  # raise before anything is sent
        host.nbytes(out)
    sending = messages.send(direct, "Send", x, dest, get("sendtag", 0), name, replaces or not is_blocking)
    try:
        if not is_blocking:
            requests.await_copy(sending)
        receiving = messages.receive(direct, out, source, get("recvtag", MPI.ANY_TAG), name)
        if is_blocking:
            messages.wait(receiving, get("status"))
            return messages.wait(sending, None)
    finally:
        requests.abandon(sending)
    return receiving


def _persistent_message(original: Original, method: Method, direct: DirectComm, comm: Any, arguments: Arguments) -> Any:
    name, buf = original.name, arguments["buf"]
    if name != "Recv_init":
        dest, kind = arguments["dest"], name.removesuffix("_init")
        if dest in direct.peers and (request := messages.send_init(direct, kind, buf, dest, arguments.get("tag", 0))):
            return request
        return _leave_to_mpi(
            original, method, comm, arguments, "small, or buffered" if dest in direct.peers else messages.FAR
        )
    source, tag = arguments.get("source", MPI.ANY_SOURCE), arguments.get("tag", MPI.ANY_TAG)
    if source not in direct.peers and source != MPI.ANY_SOURCE:
        return _leave_to_mpi(original, method, comm, arguments, messages.FAR)
    started = DirectReceive(direct, buf, (source, tag), name, unpickles=False)
    return requests.track_persistent(original.function(comm, started.spec, source, tag), started, (name, "", ""))


def _collective(
    original: Original, method: Method, kind: str, direct: DirectComm, comm: Any, arguments: Arguments
) -> Any:
    began = statistics.clock()
    started: collectives.DirectCollective | None = None
    if not (reason := collectives.why_not(direct)):
        reason = "a reduction that a Group does not have"
        if kind in collectives.COPYING:
            started = collectives.Copying(direct, kind, method, comm, arguments)
        elif kind in reductions.KINDS:
            started = reductions.make(direct, kind, arguments)
    if not started:
        return _leave_to_mpi(original, method, comm, arguments, reason)
    try:
        if method.mode is Mode.PERSISTENT:
            return requests.track_persistent(_barrier_init(comm), started, (original.name, statistics.DIRECT, ""))
        staging.fill(started)
    except BaseException:
        started.close()
        raise
    started.announce()
    if started.nbytes:
        statistics.record(original.name, statistics.DIRECT, started.nbytes, began)
    return requests.track(_ibarrier(comm), started)


def _leave_to_mpi(original: Original, method: Method, comm: MPI.Comm, arguments: Arguments, reason: str) -> Any:
    if any(is_on_gpu(arguments.get(parameter)) for parameter in method.parameters):
        return serving.stage(original, method, comm, arguments, reason)
    return original.function(comm, **arguments)
