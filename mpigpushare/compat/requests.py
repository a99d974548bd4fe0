"""Requests on staged buffers. They are mpi4py's own, and its ways to start, complete and free one are amended.

So a list may mix them with any other requests, and statuses, cancelling and errors stay MPI's.
"""

import contextlib
import enum
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mpi4py import MPI

from ..errors import Error
from ..settings import log
from .original import Function, Original, assign
from .staging import Staging

_get_status, _test, _free = (Original(MPI.Request, name).function for name in ("Get_status", "Test", "Free"))


class _Of(enum.Enum):
    """Which requests a method completes, by the end of its name."""

    ONE = ""
    ANY = "any"
    ALL = "all"
    SOME = "some"


@dataclass(eq=False)
class _Entry:
    request: MPI.Request
    handle: int
    staging: Staging
    persistent: bool
    active: bool
    freed: bool = False  # by the user; the request is then ours to complete
    thread: int = field(default_factory=threading.get_ident)

    def finish(self, status: MPI.Status | None) -> None:
        """No status stands for a failure."""
        if not self.active:
            return
        self.active = False
        try:
            if status is not None:
                self.staging.deliver(status)
        finally:
            if not self.persistent:
                self.forget()

    def follow(self, request: MPI.Request) -> None:
        """Open MPI gives a persistent send a new handle if it is started while its last message is under way."""
        if request.handle != self.handle:
            self._unlist()
            self.request, self.handle = request, request.handle
            with _lock:
                _entries[self.handle] = self

    def forget(self) -> None:
        self._unlist()
        self.staging.close()

    def _unlist(self) -> None:
        with _lock:
            if _entries.get(self.handle) is self:  # another thread may have been given the handle already
                del _entries[self.handle]


_lock = threading.Lock()
_entries: dict[int, _Entry] = {}


def track(request: MPI.Request, staging: Staging, persistent: bool) -> None:
    entry, status = _Entry(request, request.handle, staging, persistent, not persistent), MPI.Status()
    if staging.empty:
        staging.close()
    elif not persistent and _has_completed(request, status):  # such requests may all have one handle
        entry.finish(status)
    else:
        if len(_entries) >= 8 and len(_entries).bit_count() == 1:
            _sweep()
        with _lock:
            _entries[entry.handle] = entry


def _find(request: Any) -> _Entry | None:
    entry = _entries.get(request.handle) if isinstance(request, MPI.Request) else None
    return entry if entry and entry.request else None


def _has_completed(request: MPI.Request, status: MPI.Status) -> bool:
    with contextlib.suppress(MPI.Exception):  # the user's wait will raise it
        return bool(_get_status(request, status))
    return False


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
            if entry.staging.receives:
                log.error("a receive into a GPU array was completed out of mpigpushare's sight, and its data is lost")
            entry.forget()
        elif not entry.persistent and not entry.staging.receives and _get_status(entry.request):
            entry.forget()


def _completing(original: Original, of: _Of) -> Function:
    function, waits = original.function, original.name.lower().startswith("wait")

    def completed(result: Any, count: int) -> Sequence[int]:
        """Return the indices of the completed requests, in the order of their statuses."""
        first = result[0] if isinstance(result, tuple) and not (waits and of is _Of.ONE) else result
        if of in (_Of.ONE, _Of.ALL):
            return range(count if waits or first else 0)
        return (first or ()) if of is _Of.SOME else [first] * (first != MPI.UNDEFINED)

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if not _entries:
            return function(owner, *args, **kwargs)
        arguments = original.bind(args, kwargs)
        requests = [owner] if of is _Of.ONE else arguments.get("requests", ())
        entries = list(map(_find, requests))
        if not any(entries):
            return function(owner, *args, **kwargs)
        several, parameter = of in (_Of.ALL, _Of.SOME), original.parameters[-1]
        given = arguments.get(parameter)
        if several or given is None:  # the user's statuses may be too few, or all one object
            arguments[parameter] = [] if several else MPI.Status()
        statuses = arguments[parameter] if several else [arguments[parameter]]
        try:
            result = function(owner, **arguments)
        except MPI.Exception as error:
            told = statuses if of is _Of.ALL and error.Get_error_class() == MPI.ERR_IN_STATUS else []
            for index, entry in enumerate(entries):
                if entry and index < len(told) and told[index].error == MPI.SUCCESS:
                    entry.finish(told[index])
                elif entry and not requests[index]:
                    entry.finish(None)
            raise
        else:
            for index, status in zip(completed(result, len(entries)), statuses, strict=False):
                if entry := entries[index]:
                    entry.finish(status)
        finally:
            if several and given is not None:
                _pass_on(statuses, given)
        return result

    return method


def _pass_on(statuses: list[MPI.Status], given: Sequence[MPI.Status]) -> None:
    """Fill the user's statuses as mpi4py does: only a list grows."""
    for target, status in zip(given, statuses, strict=False):
        if not isinstance(target, MPI.Status):
            raise TypeError(f"expected an MPI.Status, not {target!r}")
        assign(target, status)
    if isinstance(given, list):
        given += statuses[len(given) :]


def _starting(original: Original) -> Function:
    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if not _entries:
            return original.function(owner, *args, **kwargs)
        requests = original.bind(args, kwargs).get("requests", [owner])
        started = [(entry, request) for request in requests if (entry := _find(request)) and entry.persistent]
        for entry, _ in started:  # it still counts as active if its last wait failed
            entry.staging.load()
            entry.active = True
        try:
            return original.function(owner, *args, **kwargs)
        finally:
            for entry, request in started:
                entry.follow(request)

    return method


def _freeing(original: Original) -> Function:
    def method(request: MPI.Request) -> None:
        entry, status = _find(request), MPI.Status()
        if entry and entry.active and _has_completed(request, status):
            entry.finish(status)
        if not entry or not entry.active:
            original.function(request)
            if entry:
                entry.forget()
        elif entry.staging.receives:
            raise Error(
                "a pending receive into a GPU array cannot be freed, since nothing would deliver it; wait first"
            )
        else:  # MPI still reads the staged copy, and only the request can tell for how long
            entry.request, entry.freed = MPI.Request(request), True
            assign(request, MPI.REQUEST_NULL)

    return method


def amend() -> None:
    for of in _Of:
        for verb in ("Wait", "Test", "Get_status_", "wait", "test", "get_status_"):
            original = Original(MPI.Request, (verb + of.value).rstrip("_"))
            original.put(_completing(original, of), MPI.Request)
    for owner, names, make in ((MPI.Prequest, "Start Startall", _starting), (MPI.Request, "Free free", _freeing)):
        for name in names.split():
            original = Original(owner, name)
            original.put(make(original), owner)
