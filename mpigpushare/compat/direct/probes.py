"""Probes on a direct communicator, which report the bytes that a note stands for; and the methods that unpickle."""

from typing import Any

from mpi4py import MPI

from .. import serving
from ..buffers import is_on_gpu
from ..methods import STAGED
from ..original import Function, Original, assign
from . import messages, operations
from .channel import Channel, channels
from .hub import Announcement
from .messages import Receive
from .operations import lock

_iprobe, _improbe = (Original(MPI.Comm, name).function for name in ("Iprobe", "Improbe"))
_irecv = Original(MPI.Message, "Irecv").function

#: By the handle of a note that a probe has matched.
matched: dict[int, tuple[Channel, Announcement]] = {}


def iprobe(channel: Channel, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> bool:
    found = MPI.Status()
    with lock:
        if not _iprobe(channel.comm, source, tag, found):
            return False
        if channel.is_note(found):
            if not (announcement := channel.announcement(found, None, takes=False)):
                return False
            found.Set_elements(MPI.BYTE, announcement[0])
    _report(found, status)
    return True


def probe(channel: Channel, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> bool:
    operations.until(lambda: iprobe(channel, source, tag, status))
    return True


def improbe(channel: Channel, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> Any:
    found = MPI.Status()
    with lock:
        # Once MPI has matched a note it cannot be given back, so first see that its announcement can be told.
        if not iprobe(channel, source, tag, found):
            return None
        source, tag = (source, tag) if source == MPI.PROC_NULL else (found.source, found.tag)
        if (message := _improbe(channel.comm, source, tag, found)) is None:
            return None
        if (announcement := _take(channel, found)) and announcement[0]:
            matched[message.handle] = channel, announcement
            found.Set_elements(MPI.BYTE, announcement[0])
    _report(found, status)
    return message


def mprobe(channel: Channel, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> Any:
    found = [None]

    def has_matched() -> bool:
        found[0] = improbe(channel, source, tag, status)
        return found[0] is not None

    operations.until(has_matched)
    return found[0]


def receiving(original: Original, otherwise: Function) -> Function:
    """For the methods of Message that receive."""
    name = original.name

    def start(message: MPI.Message, buf: Any) -> Receive:
        channel, announcement = matched[handle := message.handle]
        receive = Receive(channel, buf, (name, 1))
        del matched[handle]
        return receive.take(_irecv, message, announcement)

    def serve(message: MPI.Message, *args: Any, **kwargs: Any) -> Any:
        if not (channels or matched) or (name.islower() and message.handle not in matched):
            return otherwise(message, *args, **kwargs)
        if name.islower():
            raise messages.not_a_pickle()
        arguments = original.bind_all(args, kwargs)
        if message.handle not in matched:
            if is_on_gpu(arguments["buf"]):
                return serving.stage(original, STAGED[MPI.Message][name], message, arguments, messages.FROM_HOST)
            return otherwise(message, *args, **kwargs)
        if name == "Irecv":
            return operations.request_for(start(message, arguments["buf"]))
        return operations.wait(start(message, arguments["buf"]), arguments.get("status"))

    return serve


def unpickling(channel: Channel, original: Original, otherwise: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Serve a method that receives or matches a pickle, and may find an empty message in place of one."""
    owner, *rest = args
    arguments = original.bind(tuple(rest), kwargs)
    if original.name == "irecv" and not is_on_gpu(buf := arguments.get("buf")):
        receive = Receive(channel, buf, ("irecv", 1), unpickles=True)
        source, tag = arguments.get("source", MPI.ANY_SOURCE), arguments.get("tag", MPI.ANY_TAG)
        return operations.request_for(receive.post(original.function, source, tag))
    if original.name != "irecv" and arguments.get("status") is None:
        arguments["status"] = MPI.Status()
    result = otherwise(owner, **arguments)
    has_found = result is not None or original.name in ("recv", "sendrecv")
    if has_found and (announcement := _take(channel, arguments["status"])) and announcement[0]:
        raise messages.not_a_pickle()
    return result


def _take(channel: Channel, status: MPI.Status) -> Announcement | None:
    """Return the announcement of a message that MPI has matched, if it is a note."""
    if not channel.is_note(status):
        return None
    found: list[Announcement | None] = [None]

    def has_come() -> object:
        with lock:
            found[0] = channel.announcement(status, None)
        return found[0]

    operations.until(has_come)
    return found[0]


def _report(found: MPI.Status, status: Any) -> None:
    if status is not None:
        assign(status, found)
