"""Requests on staged buffers. They are mpi4py's own, and its ways to start, complete and free one are amended.

So a list may mix them with any other requests, and statuses, cancelling and errors stay MPI's.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from mpi4py import MPI

from ..errors import Error
from ..settings import log
from . import staging, statistics
from .completions import Completion, Of
from .original import Function, Original, assign, pass_on
from .staging import StandIn

#: A call's name, route and reason, for the statistics.
Label = tuple[str, str, str]

_get_status, _test, _free = (Original(MPI.Request, name).function for name in ("Get_status", "Test", "Free"))


class _Entry:
    __slots__ = ("active", "freed", "handle", "label", "persistent", "request", "stand_in", "thread")

    def __init__(self, request: MPI.Request, stand_in: StandIn, label: Label, persistent: bool) -> None:
        self.request, self.handle, self.stand_in, self.label = request, request.handle, stand_in, label
        self.persistent, self.active, self.thread = persistent, not persistent, threading.get_ident()
        self.freed = False  # by the user; the request is then ours to complete

    def follow(self, request: MPI.Request) -> None:
        """Open MPI gives a persistent send a new handle if it is started while its last message is under way."""
        if request.handle != self.handle:
            self.unlist()
            self.request, self.handle = request, request.handle
            with _lock:
                _entries[self.handle] = self

    def forget(self) -> None:
        self.unlist()
        self.stand_in.close()

    def unlist(self) -> None:
        with _lock:
            if _entries.get(self.handle) is self:  # another thread may have been given the handle already
                del _entries[self.handle]


_lock = threading.Lock()
_entries: dict[int, _Entry] = {}


def track(request: MPI.Request, stand_in: StandIn, label: Label, persistent: bool) -> None:
    """Look after any request on staged buffers."""
    if not stand_in.nbytes:
        stand_in.close()
    elif not persistent and _has_completed(request, status := MPI.Status()):  # such requests may all have one handle
        staging.complete(stand_in, status)
    else:
        track_open(request, stand_in, label, persistent)


def track_open(request: MPI.Request, stand_in: StandIn, label: Label, persistent: bool = False) -> None:
    """Look after a request that has a handle of its own."""
    entry = _Entry(request, stand_in, label, persistent)
    if (count := len(_entries)) >= 8 and count.bit_count() == 1:
        _sweep()
    with _lock:
        _entries[entry.handle] = entry


def _find(request: Any) -> _Entry | None:
    entry = _entries.get(request.handle) if isinstance(request, MPI.Request) else None
    return entry if entry and entry.request else None


def _has_completed(request: MPI.Request, status: MPI.Status) -> bool:
    try:
        return bool(_get_status(request, status))
    except MPI.Exception:  # the user's wait will raise it
        return False


def _finish(completed: Iterable[tuple[_Entry | None, MPI.Status | None]]) -> None:
    """Deliver what was received, with one wait for the GPU. No status stands for a failure."""
    began, streams, ended, last = statistics.clock(), set(), [], None
    for entry, status in completed:
        if entry and entry.active:
            entry.active = False
            if not entry.persistent:
                entry.unlist()
                ended.append(entry.stand_in)
            if entry.stand_in.receives and status is not None and (stream := entry.stand_in.unload(status)):
                streams.add(stream)
                last = entry
    for stream in streams:
        stream.finish()
    for stand_in in ended:  # none is reused if that wait is interrupted
        stand_in.close()
    if last:
        name, route, reason = last.label
        statistics.record(name, route, 0, began, reason, 0)


def _sweep() -> None:
    """Take back the memory of sends for which nobody waits."""
    for entry in list(_entries.values()):
        if entry.thread != threading.get_ident():
            continue
        if entry.freed:
            if _test(entry.request):
                if entry.request:
                    _free(entry.request)
                entry.forget()
        elif not entry.request:
            if entry.stand_in.receives:
                log.error("a receive into a GPU array was completed out of mpigpushare's sight, and its data is lost")
            entry.forget()
        elif not entry.persistent and not entry.stand_in.receives and _get_status(entry.request):
            entry.forget()


def completing(original: Original, completion: Completion) -> Function:
    """Return a wait or a test, which takes its owner, the requests and the status or statuses."""
    function, of, waits = original.function, completion.of, completion.waits
    is_one, several = of is Of.ONE, of in (Of.ALL, Of.SOME)
    is_every = waits and of in (Of.ONE, Of.ALL)

    def completed(result: Any, count: int) -> Sequence[int]:
        """Return the indices of the completed requests, in the order of their statuses."""
        first = result[0] if isinstance(result, tuple) else result
        if of in (Of.ONE, Of.ALL):
            return range(count if first else 0)
        return (first or ()) if of is Of.SOME else [first] * (first != MPI.UNDEFINED)

    def method(owner: Any, requests: Sequence[MPI.Request], given: Any) -> Any:
        if not _entries or not any(entries := [*map(_find, requests)]):
            return function(owner, given) if is_one else function(owner, requests, given)
        # The user's statuses may be too few, or all one object.
        status = [] if several else MPI.Status() if given is None else given
        statuses: Any = status if several else [status]
        try:
            result = function(owner, status) if is_one else function(owner, requests, status)
        except MPI.Exception as error:
            told = statuses if of is Of.ALL and error.Get_error_class() == MPI.ERR_IN_STATUS else []
            _finish(each for each in zip(entries, told, strict=False) if each[1].error == MPI.SUCCESS)
            _finish((entry, None) for entry, request in zip(entries, requests, strict=True) if not request)
            raise
        else:
            if not is_every:
                entries = [entries[index] for index in completed(result, len(entries))]
            _finish(zip(entries, statuses))  # noqa: B905, a keyword makes zip slow
        finally:
            if several and given is not None:
                pass_on(statuses, given)
        return result

    return method


def starting(original: Original) -> Function:
    """Return a start, which takes its owner and the requests."""
    function, is_one = original.function, original.name == "Start"

    def method(owner: Any, requests: Sequence[MPI.Prequest]) -> None:
        started = (
            [(entry, each) for each in requests if (entry := _find(each)) and entry.persistent] if _entries else ()
        )
        for entry, _ in started:  # it still counts as active if its last wait failed
            began, (_, route, reason) = statistics.clock(), entry.label
            entry.stand_in.load()
            entry.active = True
            statistics.record(entry.label[0], route, entry.stand_in.nbytes, began, reason)
        try:
            function(owner) if is_one else function(owner, requests)
        finally:
            for entry, request in started:
                entry.follow(request)

    return method


def freeing(original: Original) -> Function:
    def method(request: MPI.Request) -> None:
        entry = _find(request)
        if entry and entry.active and _has_completed(request, status := MPI.Status()):
            _finish([(entry, status)])
            entry = entry if entry.persistent else None
        if not entry or not entry.active:
            original.function(request)
            if entry:
                entry.forget()
        elif entry.stand_in.receives:
            raise cannot_free()
        else:  # MPI still reads the staged copy, and only the request can tell for how long
            entry.request, entry.freed = MPI.Request(request), True
            assign(request, MPI.REQUEST_NULL)

    return method


def cannot_free() -> Error:
    return Error("a pending receive into a GPU array cannot be freed, since nothing would deliver it; wait first")
