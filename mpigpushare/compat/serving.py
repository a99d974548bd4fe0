"""The three ways to serve a method: through a Group, staged, or not on GPU memory at all."""

import operator
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from mpi4py.MPI import PROC_NULL

from ..errors import Error
from ..node import cuda_aware, launcher, mpi
from . import comm_group as comm_groups
from . import deferred_access, keys, requests, spans, staging, statistics, translation
from .buffers import is_on_gpu
from .comm_group import CommGroup, remember, translations
from .methods import EXPOSING, Arguments, Fill, Method, Mode
from .original import Function, Original
from .staging import Packed, Staging
from .statistics import STAGED, clock, record

_BUFFERS = ("buf", "recvbuf", "memory")
_get_status = Original(MPI.Request, "Get_status").function


def grouped(
    original: Original, method: Method, find: Callable[[Any], CommGroup] = operator.attrgetter("_comm_group")
) -> Function:
    """For a blocking collective of a Comm. Ranks with host buffers must vote too."""
    name, function, places = original.name, original.function, original.places(method.parameters)
    has_neighbours = name.startswith("Neighbor")

    def serve(comm: Any, *args: Any, **kwargs: Any) -> Any:
        comm_group = find(comm)
        if not _any_on_gpu(places, args, kwargs):
            comm_group.decline()
            return function(comm, *args, **kwargs)
        began, arguments, key = clock(), original.bind(args, kwargs), keys.of(name, args, kwargs)
        place = comm_group.place_among_neighbours(comm) if has_neighbours else comm_group.place
        if not (translated := translations.get((place, key))):
            translated = translation.translate(name, method, comm, arguments)
            is_general = isinstance(translated, str) or translated.follows_from_key
            if key is not None and is_general and keys.is_sound(arguments, method.parameters):
                remember((place, key), translated)
        reason = comm_group.attempt(translated, arguments, began)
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

    if method.is_message and method.mode is not Mode.PERSISTENT and original.parameters[:2] == ["buf", "dest"]:
        if not method.receive:
            return _staged_send(original, method)
    elif original.title == "Comm.Irecv":
        return _staged_irecv(original, method)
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
    part_of: tuple[str, int] | None = None,
) -> Any:
    """Make a call on host copies of its GPU buffers, or on their device pointers if MPI takes those.

    If it is `part_of` another, the statistics get that one's name and its number of calls.
    """
    name, calls = part_of or (original.name, 1)
    began, mode, as_pointers = clock(), method.mode, method.takes_pointers and cuda_aware.is_on()
    label = name, statistics.CUDA_AWARE if as_pointers else STAGED, reason
    staged = Staging(method, owner, arguments, as_pointers)
    if mode is Mode.BLOCKING and method.fill is Fill.COUNTED and arguments.get("status") is None:
        arguments["status"] = MPI.Status()
    try:
        if mode is not Mode.PERSISTENT:
            staged.load()
        result = original.function(owner, **arguments)
    except Exception:
        staged.close()
        raise
    if mode is Mode.EPOCH:
        deferred_access.hold_for_epoch(owner, arguments["target_rank"], staged)
    elif mode is Mode.BEGIN:
        deferred_access.hold_until_end(owner, staged, arguments["buf"])
    elif mode in (Mode.NONBLOCKING, Mode.PERSISTENT):
        requests.track(result, staged, label if mode is Mode.PERSISTENT else None)
    else:
        staging.complete(staged, arguments.get("status"))
    if mode is not Mode.PERSISTENT:  # each of its starts counts
        record(name, label[1], staged.nbytes, began, reason, calls)
    return result


def _staged_send(original: Original, method: Method) -> Function:
    """The short way of `stage`, for the sends of a halo exchange."""
    name, function = original.name, original.function

    def serve(comm: MPI.Comm, buf: Any, dest: int, tag: int = 0) -> Any:
        if not is_on_gpu(buf):
            return function(comm, buf, dest, tag)
        began, reason = clock(), _REASONS[type(comm)]
        if dest == PROC_NULL or not (copy := copy_of(buf, spans.of(buf, False))):
            return stage(original, method, comm, {"buf": buf, "dest": dest, "tag": tag}, reason)
        request = send_copy(function, comm, copy, dest, tag)
        record(name, STAGED, copy.nbytes, began, reason)
        return request

    return serve


def send_copy(send: Function, comm: MPI.Comm, copy: Packed, dest: int, tag: int) -> Any:
    """Load a host copy, send it with a method of mpi4py's, and have it closed in time."""
    try:
        copy.load()
        request = send(comm, copy.spec, dest, tag)
    except Exception:
        copy.close()
        raise
    if request is None or _get_status(request):  # requests that complete at once may all have one handle
        copy.close()
    else:
        requests.track_open(request, copy)
    return request


def _staged_irecv(original: Original, method: Method) -> Function:
    """The short way of `stage`, for the receives of a halo exchange."""
    name, function = original.name, original.function

    def serve(comm: MPI.Comm, buf: Any, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG) -> Any:
        if not is_on_gpu(buf):
            return function(comm, buf, source, tag)
        began, reason = clock(), _REASONS[type(comm)]
        if source == PROC_NULL or not (copy := copy_of(buf, spans.of(buf, True))):
            return stage(original, method, comm, {"buf": buf, "source": source, "tag": tag}, reason)
        copy.array = buf[0] if type(buf) is list else buf
        try:
            copy.load()
            request = function(comm, copy.spec, source, tag)
        except Exception:
            copy.close()
            raise
        requests.track_open(request, copy)
        record(name, STAGED, copy.nbytes, began, reason)
        return request

    return serve


def copy_of(spec: Any, span: spans.Span) -> Packed | None:
    """Return the host copy for one send or receive, or None if it has to go through `stage`."""
    try:
        return span.idle.pop()  # type: ignore[no-any-return]
    except IndexError:
        return None if cuda_aware.is_on() else staging.reusable(spec, span)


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
