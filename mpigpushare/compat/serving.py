"""The three ways to serve a method: through a Group, staged, or not on GPU memory at all."""

from typing import Any

from mpi4py import MPI

from ..errors import Error
from . import keys, requests, statistics, translation
from .buffers import is_on_gpu
from .comm_group import remember, translations
from .methods import Arguments, Method, Mode
from .original import Function, Original
from .staging import Staging

_BUFFERS = ("buf", "recvbuf", "memory", "origin", "compare", "result")


def grouped(original: Original, method: Method) -> Function:
    """For a blocking collective of a Comm. Ranks with host buffers must vote too."""
    name, function, places = original.name, original.function, original.places(method.parameters)
    has_neighbours = name.startswith("Neighbor")

    def serve(comm: Any, *args: Any, **kwargs: Any) -> Any:
        comm_group = comm._comm_group
        if not _any_on_gpu(places, args, kwargs):
            comm_group.decline()
            return function(comm, *args, **kwargs)
        began, arguments, key = statistics.clock(), original.bind(args, kwargs), keys.of(name, args, kwargs)
        place = comm_group.place_among_neighbours(comm) if has_neighbours else comm_group.place
        if not (translated := translations.get((place, key))):
            translated = translation.translate(name, method, comm, arguments)
            if key is not None and keys.is_sound(arguments, method.parameters):
                remember((place, key), translated)
        reason = comm_group.attempt(translated, arguments, began)
        return stage(original, method, comm, arguments, reason) if reason else None

    return serve


def staged(original: Original, method: Method) -> Function:
    """MPI gets the same call on host copies, so other ranks need not know."""
    function, places = original.function, original.places(method.parameters)

    def serve(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _any_on_gpu(places, args, kwargs):
            return stage(original, method, owner, original.bind(args, kwargs))
        return function(owner, *args, **kwargs)

    return serve


def refused(original: Original, remedy: str) -> Function:
    function, places = original.function, original.places(name for name in _BUFFERS if name in original.parameters)

    def serve(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _any_on_gpu(places, args, kwargs):
            raise refusal(original.title, remedy)
        return function(owner, *args, **kwargs)

    return serve


def refusal(title: str, remedy: str) -> Error:
    return Error(f"{title} cannot take GPU memory: {remedy}")


def _any_on_gpu(places: list[tuple[int, str]], args: tuple[Any, ...], kwargs: Arguments) -> bool:
    for position, name in places:  # noqa: SIM110, a generator would cost a third of a host call
        if is_on_gpu(args[position] if position < len(args) else kwargs.get(name)):
            return True
    return False


def stage(original: Original, method: Method, owner: Any, arguments: Arguments, reason: str = "") -> Any:
    staging = Staging(method, owner, arguments)
    if method.mode is Mode.BLOCKING and staging.counted and arguments.get("status") is None:
        arguments["status"] = MPI.Status()
    try:
        if method.mode is not Mode.PERSISTENT:
            staging.load()
        result = original.function(owner, **arguments)
        if method.mode is Mode.BLOCKING:
            staging.deliver(arguments.get("status"))
    except Exception:
        staging.close()
        raise
    if method.mode is Mode.BLOCKING:
        staging.close()
    else:
        requests.track(result, staging, method.mode is Mode.PERSISTENT)
    return result
