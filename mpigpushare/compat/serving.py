"""Serving a method through a Group, staged, or not on GPU memory at all. For direct calls see direct/methods.py."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from mpi4py.MPI import PROC_NULL

from ..errors import Error
from ..node import cuda_aware, launcher, mpi
from . import buffered, deferred_access, requests, staging, statistics, translation
from . import comm_group as comm_groups
from .buffers import is_on_gpu
from .comm_group import CommGroup
from .copying import Copies
from .methods import EXPOSING, Arguments, Fill, Method, Mode
from .original import Function, Original
from .specs import READ, WRITTEN, Message
from .staging import StagedCall, StandIn
from .statistics import STAGED, clock, record

_BUFFERS = ("buf", "recvbuf", "memory")


def grouped(
    original: Original, method: Method, find: Callable[[Any], CommGroup] = operator.attrgetter("_comm_group")
) -> Function:
    """For a blocking collective of a Comm. Ranks with host buffers must vote too."""
    name, function, places = original.name, original.function, original.places(method.parameters)

    def serve(comm: Any, *args: Any, **kwargs: Any) -> Any:
        comm_group = find(comm)
        if not _any_on_gpu(places, args, kwargs):
            comm_group.decline()
            return function(comm, *args, **kwargs)
        began, arguments = clock(), original.bind(args, kwargs)
        reason = comm_group.attempt(translation.translate(name, method, comm, arguments), began)
        return stage(original, method, comm, arguments, reason) if reason else None

    return serve


def grouped_if_intra(original: Original, method: Method) -> Function:
    """For a blocking collective of mpi4py's own classes, since other ranks may make the call through a Comm."""
    as_grouped, as_staged = grouped(original, method, comm_groups.of), staged(original, method)

    def serve(comm: Any, *args: Any, **kwargs: Any) -> Any:
        return (as_grouped if comm and comm.Is_intra() else as_staged)(comm, *args, **kwargs)

    return serve


def staged(original: Original, method: Method) -> Function:
    """MPI gets the same call on host copies, so other ranks need not know."""
    function, places = original.function, original.places(method.parameters)
    might_be_direct = original.title.partition(".")[0] in ("Comm", "Intracomm", "Topocomm", "Message") and (
        method.is_message or method.mode is not Mode.BLOCKING
    )

    def serve(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _any_on_gpu(places, args, kwargs):
            reason = _REASONS[type(owner)] if might_be_direct else "only MPI can do it"
            return stage(original, method, owner, original.bind(args, kwargs), reason)
        return function(owner, *args, **kwargs)

    is_one_way = original.title.startswith("Comm.") and method.is_message and not (method.send and method.receive)
    if is_one_way and original.name != buffered.NAME:
        return _sending(original, method) if method.send else _receiving(original, method)
    return deferred_access.ending(original, serve) if method.mode is Mode.END else serve


def refused(original: Original, remedy: str) -> Function:
    function, places = original.function, original.places(name for name in _BUFFERS if name in original.parameters)

    def serve(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if not _any_on_gpu(places, args, kwargs):
            return function(owner, *args, **kwargs)
        if "memory" in original.parameters and cuda_aware.is_on():
            return stage(original, EXPOSING, owner, original.bind(args, kwargs), "")
        raise refusal(original.title, remedy)

    return serve


def refusal(title: str, remedy: str) -> Error:
    return Error(f"{title} cannot take GPU memory: {remedy}")


def _any_on_gpu(places: list[tuple[int, str]], args: tuple[Any, ...], kwargs: Arguments) -> bool:
    for position, name in places:  # noqa: SIM110, a generator would cost a third of a host call
        if is_on_gpu(args[position] if position < len(args) else kwargs.get(name)):
            return True
    return False


def stage(
    original: Original,
    method: Method,
    owner: Any,
    arguments: Arguments,
    reason: str,
    name: str = "",
) -> Any:
    """Make a call on host copies of its GPU buffers, or on their device pointers if MPI takes those.

    The statistics count it under its own name, or under another.
    """
    if method.mode is Mode.BLOCKING and method.fill is Fill.COUNTED and arguments.get("status") is None:
        arguments["status"] = MPI.Status()
    began, as_pointers = clock(), method.takes_pointers and cuda_aware.is_on()
    label = name or original.name, statistics.CUDA_AWARE if as_pointers else STAGED, reason
    kind = buffered.RenewedSend if original.name == buffered.NAME and buffered.RESTARTS_ARE_WRONG else StagedCall
    staged = kind(method, owner, arguments, as_pointers)
    request = _call(method.mode, staged, label, began, functools.partial(original.function, owner, **arguments))
    if method.mode is Mode.BLOCKING:
        staging.complete(staged, arguments.get("status"))
    elif method.mode is Mode.EPOCH:
        deferred_access.hold_for_epoch(owner, arguments["target_rank"], staged)
    elif method.mode is Mode.BEGIN:
        deferred_access.hold_until_end(owner, staged, arguments["buf"])
    return request


def _call(mode: Mode, staged: StandIn, label: tuple[str, str, str], began: float, call: Function, *args: Any) -> Any:
    """Load a stand-in, make MPI's call on it, and look after the request if there is one."""
    try:
        if mode is Mode.PERSISTENT:  # each of its starts is loaded and counted
            return requests.track_persistent(call(*args), staged, label)
        with Copies() as copies:
            staged.load(copies)
        result = call(*args)
    except Exception:
        staged.close()
        raise
    if mode is Mode.NONBLOCKING:
        requests.track(result, staged)
    record(label[0], label[1], staged.nbytes, began, label[2])
    return result


def send(
    isend: Function, comm: MPI.Comm, message: Message, dest: int, tag: int, label: tuple[str, str, str]
) -> MPI.Request:
    """Start a staged send with a method of mpi4py's."""
    began, staged = clock(), staging.host_copy(message, READ, False)
    request: MPI.Request = _call(Mode.NONBLOCKING, staged, label, began, isend, comm, staged.spec, dest, tag)
    return request


def _sending(original: Original, method: Method) -> Function:
    name, function, mode = original.name, original.function, method.mode

    def serve(comm: MPI.Comm, buf: Any, dest: int, tag: int = 0) -> Any:
        if not is_on_gpu(buf):
            return function(comm, buf, dest, tag)
        if dest == PROC_NULL:
            return stage(original, method, comm, {"buf": buf, "dest": dest, "tag": tag}, _REASONS[type(comm)])
        began, (staged, route) = clock(), staging.for_message(buf, READ)
        result = _call(mode, staged, (name, route, _REASONS[type(comm)]), began, function, comm, staged.spec, dest, tag)
        if mode is Mode.BLOCKING:
            staged.close()
        return result

    return serve


def _receiving(original: Original, method: Method) -> Function:
    name, function, mode = original.name, original.function, method.mode

    def serve(comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, *rest: Any) -> Any:
        if not is_on_gpu(buf):
            return function(comm, buf, source, tag, *rest)
        if source == PROC_NULL:
            return stage(original, method, comm, original.bind((buf, source, tag, *rest), {}), _REASONS[type(comm)])
        began, (staged, route) = clock(), staging.for_message(buf, WRITTEN)
        label = name, route, _REASONS[type(comm)]
        result = _call(mode, staged, label, began, function, comm, staged.spec, source, tag, *rest)
        if mode is Mode.BLOCKING:
            staging.complete(staged, *rest)
        return result

    def recv(comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG, status: Any = None) -> Any:
        return serve(comm, buf, source, tag, MPI.Status() if status is None else status)

    return recv if mode is Mode.BLOCKING else serve


class _Reasons(dict[type, str]):
    """For each class of communicator, why a call that `direct` might keep on the GPUs is staged."""

    is_flag_given = False

    def __missing__(self, kind: type) -> str:
        job = launcher.detect()
        spans_nodes = job and 0 < job.local_size < (job.size or mpi.world_size())
        reason = "no --direct, or another node" if spans_nodes else statistics.NOT_DIRECT
        reason = "the communicator is not direct" if self.is_flag_given else reason
        return self.setdefault(kind, "an intercommunicator" if issubclass(kind, MPI.Intercomm) else reason)


_REASONS = _Reasons()


def note_direct_flag() -> None:
    """Have no call blame the lack of --direct, as one on COMM_SELF would."""
    _REASONS.is_flag_given = True
    _REASONS.clear()
