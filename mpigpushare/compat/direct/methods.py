"""mpi4py's methods as a direct communicator serves them. On any other they are served `otherwise`."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .. import serving, spans
from ..buffers import is_on_gpu
from ..methods import STAGED, Arguments, Method, Mode
from ..original import Function, Original
from . import collectives, host, messages, operations, probes
from .channel import Channel, channels, open_on
from .messages import EMPTY
from .operations import Operation, Persistent, Several, Started, request_for

_SENDS = {name: Original(MPI.Comm, f"I{name.lower()}") for name in ("Send", "Bsend", "Ssend", "Rsend")}
_isend, _wait = _SENDS["Send"].function, Original(MPI.Request, "Wait").function
_PROBES: dict[str, Function] = {
    **dict.fromkeys(("Probe", "probe"), probes.probe),
    **dict.fromkeys(("Iprobe", "iprobe"), probes.iprobe),
    "Mprobe": probes.mprobe,
    "Improbe": probes.improbe,
}
_UNPICKLING = ("recv", "irecv", "sendrecv", "mprobe", "improbe")
#: The methods that are neither staged nor refused, by the class that defines them.
OTHERS: dict[type, tuple[str, ...]] = {
    MPI.Comm: (*_PROBES, "mprobe", "improbe"),
    MPI.Message: ("Probe", "Iprobe", "probe", "iprobe", "recv", "irecv"),
}

#: Takes the channel, the communicator and the arguments.
_Serve = Callable[[Channel, Any, Arguments], Any]


def make(comm: MPI.Intracomm, waits: bool) -> None:
    """Make a communicator direct. Collective. If it `waits`, and its ranks use GPUs, their Groups are made at once."""
    if (channel := open_on(comm, waits)) and not collectives.why_not(channel):
        channel.reductions = collectives.group_for(channel, channel.number)
        channel.reductions.start(channel.hub.group.gpu)
        operations.until(channel.reductions.is_settled.is_set)


def served(owner: type, original: Original, otherwise: Function) -> Function:
    """Return a method of a communicator or of Message."""
    name, method = original.name, STAGED.get(owner, {}).get(original.name)
    if owner is MPI.Message:
        return _matching(original, otherwise) if "probe" in name.lower() else probes.receiving(original, otherwise)
    if not issubclass(owner, MPI.Comm):
        return otherwise
    if name in _PROBES or name in _UNPICKLING:
        return _probing(original, otherwise)
    if not method:
        return otherwise
    kind = (name[1:] if method.mode is Mode.NONBLOCKING else name.removesuffix("_init")).lower()
    if method.mode is not Mode.PERSISTENT and kind.capitalize() in _SENDS:
        return _sending(original, _SENDS[kind.capitalize()], otherwise)
    if name in ("Recv", "Irecv"):
        return _receiving(otherwise) if name == "Recv" else _posting(otherwise)
    if name == "Sendrecv":
        return _exchanging(_by_name(original, functools.partial(_exchange, original), otherwise), otherwise)
    if method.is_message:
        serve = functools.partial(_exchange if kind.startswith("sendrecv") else _persistent_message, original)
    elif method.mode is Mode.BLOCKING:
        return otherwise
    else:
        serve = functools.partial(_collective, original, method, kind)
    return _by_name(original, serve, otherwise)


def _by_name(original: Original, serve: _Serve, otherwise: Function) -> Function:
    def method(comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if channels and (channel := channels.get(comm.handle)):
            return serve(channel, comm, original.bind_all(args, kwargs))
        return otherwise(comm, *args, **kwargs)

    return method


def _sending(original: Original, isend: Original, otherwise: Function) -> Function:
    label, plain = (original.name, 1), original.function
    finish = request_for if original.name == isend.name else operations.wait

    def method(comm: MPI.Comm, buf: Any, dest: int, tag: int = 0) -> Any:
        if not channels or not (channel := channels.get(comm.handle)):
            return otherwise(comm, buf, dest, tag)
        if is_on_gpu(buf):
            return finish(messages.send_from_gpu(channel, isend, buf, dest, tag, label))
        if dest == MPI.PROC_NULL or host.nbytes(buf):
            return plain(comm, buf, dest, tag)
        return finish(messages.send(channel, isend, buf, dest, tag, label))

    return method


def _posting(otherwise: Function) -> Function:
    def method(comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> Any:
        if channels and (channel := channels.get(comm.handle)):
            return request_for(messages.receive(channel, buf, source, tag, ("Irecv", 1)))
        return otherwise(comm, buf, source, tag)

    return method


def _receiving(otherwise: Function) -> Function:
    def method(
        comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None
    ) -> Any:
        if not channels or not (channel := channels.get(comm.handle)):
            return otherwise(comm, buf, source, tag, status)
        if not is_on_gpu(buf):
            return messages.receive_on_host(channel, buf, source, tag, status)
        return operations.wait(messages.receive(channel, buf, source, tag, ("Recv", 1)), status)

    return method


def _exchanging(in_general: Function, otherwise: Function) -> Function:
    """The short way of `Sendrecv`, for host buffers."""

    def method(
        comm: MPI.Comm,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = MPI.ANY_SOURCE,
        recvtag: int = MPI.ANY_TAG,
        status: Any = None,
    ) -> Any:
        if not channels or not (channel := channels.get(comm.handle)):
            return otherwise(comm, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)
        if is_on_gpu(sendbuf) or is_on_gpu(recvbuf) or (dest != MPI.PROC_NULL and not host.nbytes(sendbuf)):
            return in_general(comm, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)
        if source != MPI.PROC_NULL:  # raise before anything is sent
            host.nbytes(recvbuf)
        sending = _isend(comm, sendbuf, dest, sendtag)
        try:
            messages.receive_on_host(channel, recvbuf, source, recvtag, status)
        except BaseException:
            operations.let_go(operations.Plain(sending))  # which holds its buffer
            raise
        _wait(sending)
        return None

    return method


def _probing(original: Original, otherwise: Function) -> Function:
    probe = _PROBES.get(original.name)

    def method(comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if not channels or not (channel := channels.get(comm.handle)):
            return otherwise(comm, *args, **kwargs)
        if probe:
            return probe(channel, *args, **kwargs)
        return probes.unpickling(channel, original, otherwise, (comm, *args), kwargs)

    return method


def _matching(original: Original, otherwise: Function) -> Function:
    """For the class methods of Message, which take the communicator as an argument."""
    probe = {"Probe": probes.mprobe, "Iprobe": probes.improbe}.get(original.name)

    def method(kind: type, comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(comm, MPI.Comm) or not (channel := channels.get(comm.handle)):
            return otherwise(kind, comm, *args, **kwargs)
        if probe:
            return probe(channel, *args, **kwargs)
        return probes.unpickling(channel, original, otherwise, (kind, comm, *args), kwargs)

    return method


def _exchange(original: Original, channel: Channel, comm: MPI.Comm, arguments: Arguments) -> Any:
    name, get = original.name, arguments.get
    dest, sendtag = arguments["dest"], get("sendtag", 0)
    source, recvtag, replaces = get("source", MPI.ANY_SOURCE), get("recvtag", MPI.ANY_TAG), "buf" in arguments
    x, out = (arguments["buf"],) * 2 if replaces else (arguments["sendbuf"], get("recvbuf"))
    if source != MPI.PROC_NULL:  # raise before anything is sent
        spans.of(out, True) if is_on_gpu(out) else host.nbytes(out)
    counts = dest != MPI.PROC_NULL and is_on_gpu(x)
    sending = messages.send(channel, _SENDS["Send"], x, dest, sendtag, (name, counts), replaces)
    both = Several([sending, messages.receive(channel, out, source, recvtag, (name, not counts))], reports=True)
    return request_for(both) if name.startswith("I") else operations.wait(both, get("status"))


def _persistent_message(original: Original, channel: Channel, comm: MPI.Comm, arguments: Arguments) -> MPI.Prequest:
    """Each start is a nonblocking call. The token is made on the communicator, which it keeps alive."""
    name, buf, held = original.name, arguments["buf"], list[MPI.Datatype]()
    if is_receive := name == "Recv_init":
        peer, tag = arguments.get("source", MPI.ANY_SOURCE), arguments.get("tag", MPI.ANY_TAG)
    else:
        peer, tag = arguments["dest"], arguments.get("tag", 0)
    if peer != MPI.PROC_NULL:
        spans.of(buf, is_receive) if is_on_gpu(buf) else host.nbytes(buf)
    token: MPI.Prequest = original.function(comm, EMPTY, peer, tag)
    if peer == MPI.PROC_NULL:
        return token
    spec = host.hold(buf, held)

    def start() -> Started:
        if is_receive:
            return messages.receive(channel, spec, peer, tag, (name, 1))
        return messages.send(channel, _SENDS[name.removesuffix("_init")], spec, peer, tag, (name, 1))

    assert channel.peers
    operations.persistent[token.handle] = Persistent(start, functools.partial(host.free, held))
    return token


def _collective(
    original: Original, method: Method, kind: str, channel: Channel, comm: Any, arguments: Arguments
) -> Any:
    name, is_persistent = original.name, method.mode is Mode.PERSISTENT
    reason = collectives.why_not(channel)
    if not reason and kind in collectives.COPYING:
        # Ranks may start persistent collectives in any order, so each has a number of its own.
        number = channel.next_number("persistent") if is_persistent else channel.number
        token = operations.alone().Barrier_init() if is_persistent else None  # an older MPI raises here
        copying = collectives.Copying(channel, kind, method, comm, arguments, number)
        if token:
            operations.persistent[token.handle] = Persistent(functools.partial(copying.start, name), copying.close)
            return token
        try:
            return request_for(copying.start(name))
        finally:
            copying.close()
    if reason or kind not in collectives.REDUCING:
        return _leave_to_mpi(original, method, comm, arguments, reason or "a Group has no such reduction")
    if is_persistent:
        return _persistent_reduction(original, method, kind, channel, arguments)
    channel.reductions = channel.reductions or collectives.group_for(channel, channel.number)
    started = collectives.reduce(channel.reductions, channel.number, name, kind, method, channel, arguments)
    return (
        _leave_to_mpi(original, method, comm, arguments, started) if isinstance(started, str) else request_for(started)
    )


def _persistent_reduction(original: Original, method: Method, kind: str, channel: Channel, arguments: Arguments) -> Any:
    """MPI's own request serves for the starts that are left to MPI."""
    number = channel.next_number("persistent")
    lazy, held = collectives.group_for(channel, number), list[MPI.Datatype]()
    request = _leave_to_mpi(original, method, channel.comm, arguments.copy(), "it has no Group yet, or can have none")
    arguments = {parameter: host.hold(value, held) for parameter, value in arguments.items()}

    def start() -> Operation | None:
        started = collectives.reduce(lazy, number, original.name, kind, method, channel, arguments)
        return None if isinstance(started, str) else started

    def close() -> None:
        lazy.close()
        host.free(held)

    operations.persistent[request.handle] = Persistent(start, close)
    return request


def _leave_to_mpi(original: Original, method: Method, comm: MPI.Comm, arguments: Arguments, reason: str) -> Any:
    if any(is_on_gpu(arguments.get(parameter)) for parameter in method.parameters):
        return serving.stage(original, method, comm, arguments, reason)
    return original.function(comm, **arguments)
