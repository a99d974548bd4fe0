"""Requests on staged buffers. They are mpi4py's own, and its ways to start, complete and free one are amended.

So a list may mix them with any other requests, and statuses, cancelling and errors stay MPI's.
"""

import itertools
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from threading import get_ident
from typing import Any

from mpi4py import MPI

from ..errors import Error
from ..settings import log
from . import staging, statistics
from .completions import Completion, Of
from .original import Function, Original, assign, pass_on
from .staging import StandIn

_get_status, _test, _free = (Original(MPI.Request, name).function for name in ("Get_status", "Test", "Free"))
_SWEEP_FROM = 8
_first, _NONES = itemgetter(0), itertools.repeat(None)
_handle, _request = attrgetter("handle"), attrgetter("request")

#: By the request's handle. An entry is taken out before MPI may free that, and give it to another thread.
_entries: dict[int, StandIn] = {}


def track(request: MPI.Request, stand_in: StandIn, starts_as: tuple[str, str, str] | None) -> None:
    """Look after any request on staged buffers. A persistent one says how its starts are counted."""
    if not stand_in.nbytes:
        stand_in.close()
    elif not starts_as and _has_completed(request, status := MPI.Status()):  # such requests may all have one handle
        staging.complete(stand_in, status)
    else:
        track_open(request, stand_in)
        stand_in.starts_as, stand_in.is_active = starts_as, not starts_as


def track_open(request: MPI.Request, stand_in: StandIn) -> None:
    """Look after a request that has a handle of its own."""
    if len(_entries) >= _SWEEP_FROM and len(_entries).bit_count() == 1:
        _sweep()
    stand_in.request, stand_in.thread, stand_in.is_active = request, get_ident(), True
    _entries[request.handle] = stand_in


def _find(request: Any) -> StandIn | None:
    entry = _entries.get(request.handle) if isinstance(request, MPI.Request) else None
    return entry if entry and entry.request else None


def _take(requests: Sequence[MPI.Request]) -> list[StandIn | None]:
    """Take out the entries of some requests. One whose request has ended out of our sight is not theirs."""
    try:
        handles = [*map(_handle, requests)]
    except (AttributeError, TypeError):  # mpi4py will say what is wrong
        return []
    entries = [*map(_entries.pop, handles, _NONES)]
    if not all(map(_request, filter(None, entries))):
        return [entry if entry and entry.request else None for entry in entries]
    return entries


def _has_completed(request: MPI.Request, status: MPI.Status) -> bool:
    try:
        return bool(_get_status(request, status))
    except MPI.Exception:  # the user's wait will raise it
        return False


def _finish(entries: Sequence[Any], requests: Sequence[MPI.Request], statuses: Sequence[Any]) -> None:
    """Deliver what was received, with one wait for the GPU, and put back the entries that are still needed.

    A request without a status has not completed; or it has failed, if it is null.
    """
    streams, ended = set(), []
    for entry, request, status in filter(_first, zip(entries, requests, statuses)):  # noqa: B905, a keyword is slow
        if status is not None and entry.is_active:
            entry.is_active = False
            if entry.receives:
                streams.add(entry.unload(status))
        if request and (entry.is_active or entry.starts_as):
            _entries[request.handle] = entry
        else:
            ended.append(entry)
    for stream in streams:
        if stream:
            stream.finish()
    for entry in ended:  # none is reused if that wait is interrupted
        entry.close()


def _sweep() -> None:
    """Take back the memory of sends for which nobody waits."""
    for handle, entry in list(_entries.items()):
        if entry.thread != get_ident() or _entries.pop(handle, None) is not entry:
            continue
        if entry.is_freed:
            if is_over := _test(entry.request):
                entry.is_freed = False
                if entry.request:
                    _free(entry.request)
        elif is_over := not entry.request:
            if entry.receives:
                log.error("a receive into a GPU array was completed out of mpigpushare's sight, and its data is lost")
        else:
            is_over = not entry.starts_as and not entry.receives and _has_completed(entry.request, MPI.Status())
        if is_over:
            entry.close()
        else:
            _entries[handle] = entry


def completing(original: Original, completion: Completion) -> Function:
    """Return a wait or a test, which takes its owner, the requests and the status or statuses."""
    function, of, waits = original.function, completion.of, completion.waits
    is_one, several = of is Of.ONE, of in (Of.ALL, Of.SOME)
    is_every = waits and of in (Of.ONE, Of.ALL)

    def by_request(result: Any, statuses: Sequence[MPI.Status], count: int) -> list[MPI.Status | None]:
        """Return the status of each request that has completed, and None for the others."""
        found: list[MPI.Status | None] = [None] * count
        first = result[0] if isinstance(result, tuple) else result
        if of in (Of.ONE, Of.ALL):
            return [*statuses] if first else found
        indices = (first or ()) if of is Of.SOME else [first] * (first != MPI.UNDEFINED)
        for index, status in zip(indices, statuses, strict=False):
            found[index] = status
        return found

    def method(owner: Any, requests: Sequence[MPI.Request], given: Any) -> Any:
        if not _entries or not any(entries := _take(requests)):
            return function(owner, given) if is_one else function(owner, requests, given)
        # The user's statuses may be too few, or all one object.
        status = [] if several else MPI.Status() if given is None else given
        statuses: Any = status if several else [status]
        try:
            result = function(owner, status) if is_one else function(owner, requests, status)
        except BaseException as error:
            found = [None] * len(entries)
            if of is Of.ALL and isinstance(error, MPI.Exception) and error.Get_error_class() == MPI.ERR_IN_STATUS:
                found = [each if each.error == MPI.SUCCESS else None for each in statuses]
            _finish(entries, requests, found)
            raise
        else:
            _finish(entries, requests, statuses if is_every else by_request(result, statuses, len(entries)))
        finally:
            if given is not None and several:
                pass_on(statuses, given)
        return result

    return method


def starting(original: Original) -> Function:
    """Return a start, which takes its owner and the requests."""
    function, is_one = original.function, original.name == "Start"

    def method(owner: Any, requests: Sequence[MPI.Prequest]) -> None:
        started = []
        for request in requests if _entries else ():
            if (entry := _find(request)) and entry.starts_as:  # it still counts as active if its last wait failed
                began, (name, route, reason) = statistics.clock(), entry.starts_as
                entry.load()
                entry.is_active = True
                started.append((entry, request, request.handle))
                statistics.record(name, route, entry.nbytes, began, reason)
        try:
            function(owner) if is_one else function(owner, requests)
        finally:
            # Open MPI gives a persistent send a new handle if it is started while its last message is under way.
            moved = [(entry, request, old) for entry, request, old in started if request.handle != old]
            for entry, _, old in moved:
                if _entries.get(old) is entry:
                    del _entries[old]
            for entry, request, _ in moved:
                entry.request, _entries[request.handle] = request, entry

    return method


def freeing(original: Original) -> Function:
    def method(request: MPI.Request) -> None:
        if not (entry := _find(request)):
            original.function(request)
            return
        if entry.is_active and _has_completed(request, status := MPI.Status()):
            entry.is_active = False
            if entry.receives and (stream := entry.unload(status)):
                stream.finish()
        if not entry.is_active:
            del _entries[request.handle]
            original.function(request)
            entry.close()
        elif entry.receives:
            raise cannot_free()
        else:  # MPI still reads the staged copy, and only the request can tell for how long
            entry.request, entry.is_freed = MPI.Request(request), True
            assign(request, MPI.REQUEST_NULL)

    return method


def cannot_free() -> Error:
    return Error("a pending receive into a GPU array cannot be freed, since nothing would deliver it; wait first")
