"""Requests on stand-ins (staging.py). They are mpi4py's own, whose methods request_methods.py amends to come here.

So a list may mix them with any other requests, and statuses, cancelling and errors stay MPI's.
"""

import itertools
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from mpi4py import MPI

from ..errors import Error
from ..node import waiting
from ..settings import log
from . import staging, statistics, stuck
from .completions import COMPLETIONS, Completion, Of
from .copying import Copies
from .original import Function, Original, assign, pass_on
from .staging import StandIn

#: Held while MPI starts or tests a direct message, so that no thread sees it before we have noted that.
#: And while a sweep looks at a request, so that no thread takes that meanwhile.
lock = threading.RLock()

_get_status, _test, _free = (Original(MPI.Request, name).function for name in ("Get_status", "Test", "Free"))
_start, _isend = Original(MPI.Prequest, "Start").function, Original(MPI.Comm, "Isend").function
_SWEEP_FROM = 8
_NONES = itertools.repeat(None)
_HANDLE, _REQUEST, _IS_POSTED = attrgetter("handle"), attrgetter("request"), attrgetter("is_posted")

#: By the request's handle. An entry is taken out before MPI may free that, and give it to another thread.
_entries: dict[int, StandIn] = {}
_freed_receives: set[StandIn] = set()
#: For each persistent request whose status we have read early, a complete request with that status.
_substitutes: dict[StandIn, MPI.Request] = {}


def track(request: MPI.Request, stand_in: StandIn) -> MPI.Request:
    """Look after a request that has been started. Those that complete at once may all have one handle."""
    status = MPI.Status() if stand_in.receives or stand_in.has_parcels else None
    if not _has_completed(request, status):
        return track_open(request, stand_in)
    if status is not None:
        staging.deliver(stand_in, status)
    stand_in.close()
    return request


def track_open(request: MPI.Request, stand_in: StandIn, is_active: bool = True) -> MPI.Request:
    """Look after a request that has a handle of its own."""
    if len(_entries) >= _SWEEP_FROM and len(_entries).bit_count() == 1:
        _sweep()
    stand_in.request, stand_in.thread, stand_in.is_active = request, threading.get_ident(), is_active
    _entries[request.handle] = stand_in
    return request


def track_persistent(request: MPI.Request, stand_in: StandIn, label: tuple[str, str, str]) -> MPI.Request:
    """`label` has the name, the route and the reason by which its starts are counted."""
    stand_in.starts_as = label
    return track_open(request, stand_in, False)


def note_early_status(entry: StandIn, status: MPI.Status) -> None:
    """MPICH makes a persistent request inactive when its status is read, so the program's wait would miss it."""

    def query(found: MPI.Status) -> None:
        found.source, found.tag = status.source, status.tag
        found.Set_elements(MPI.BYTE, status.Get_elements(MPI.BYTE))
        found.Set_cancelled(status.Is_cancelled())

    if entry.starts_as and not entry.is_freed:
        _substitutes[entry] = substitute = MPI.Grequest.Start(query)
        substitute.Complete()


def _find(request: Any) -> StandIn | None:
    entry = _entries.get(request.handle) if isinstance(request, MPI.Request) else None
    return entry if entry and entry.request else None


def _take(requests: Sequence[MPI.Request]) -> list[StandIn | None]:
    """Take out the entries of some requests. One whose request has ended out of our sight is not theirs."""
    try:
        handles = [*map(_HANDLE, requests)]
    except (AttributeError, TypeError):  # mpi4py will say what is wrong
        return []
    with lock:
        entries = [*map(_entries.pop, handles, _NONES)]
    if not all(map(_REQUEST, filter(None, entries))):
        return [entry if entry and entry.request else None for entry in entries]
    return entries


def _has_completed(request: MPI.Request, status: MPI.Status | None) -> bool:
    try:
        return bool(_get_status(request, status))
    except MPI.Exception:  # the user's wait will raise it
        return False


def _has_ended(entry: StandIn, status: MPI.Status) -> bool:
    """Like `_has_completed`, for a request that is about to be freed."""
    if substitute := _substitutes.pop(entry, None):
        return bool(_test(substitute, status))
    return _has_completed(entry.request, status)


class Completer:
    """One of mpi4py's waits or tests."""

    def __init__(self, name: str) -> None:
        self._completion = completion = COMPLETIONS[name]
        self._function, self._test = (Original(MPI.Request, each).function for each in (name, completion.test))
        self._is_one, self._is_several = completion.of is Of.ONE, completion.of in (Of.ALL, Of.SOME)

    def __call__(self, owner: Any, requests: Sequence[MPI.Request], given: Any) -> Any:
        """`given` is the user's status or statuses."""
        lead = (owner,) if self._is_one else (owner, requests)
        if not _entries or not any(entries := _take(requests)):
            return self._function(*lead, given)
        # The user's statuses may be too few, or all one object.
        status = [] if self._is_several else MPI.Status() if given is None else given
        statuses: Any = status if self._is_several else [status]
        try:
            if any(map(_IS_POSTED, filter(None, entries))):
                result = self._poll(lead, status, entries, statuses)
            else:
                result = self._call(self._function, lead, status, entries, statuses)
        except BaseException:
            self._end(entries, requests, given, statuses)
            raise
        if error := self._end(entries, requests, given, statuses):
            is_in_status = given is not None and self._is_several and isinstance(error, MPI.Exception)
            raise MPI.Exception(MPI.ERR_IN_STATUS) if is_in_status else error
        return result

    def _poll(self, lead: Any, status: Any, entries: Sequence[Any], statuses: Any) -> Any:
        """Test again and again in place of a wait, since other threads may have to look at these receives."""
        completion, results = self._completion, list[Any]()

        def is_over() -> bool:
            if not results:
                with lock:
                    result = self._call(self._test, lead, status, entries, statuses)
                if not completion.waits:
                    results.append(result)
                elif completion.ends_wait(result):
                    results.append(completion.as_wait(result))
            return bool(results)

        if not is_over():
            stuck.details[thread := threading.get_ident()] = lambda: _awaited(entries)
            try:
                waiting.until(is_over, naps=False)
            finally:
                del stuck.details[thread]
        return results[0]

    def _call(self, function: Function, lead: Any, status: Any, entries: Sequence[Any], statuses: Any) -> Any:
        """Make the call of MPI's, and give each entry that it has completed its status."""
        completion = self._completion
        indices: Sequence[int] = ()
        if _substitutes:
            requests = [*map(_substitutes.get, entries, lead if self._is_one else lead[1])]
            lead = requests if self._is_one else (lead[0], requests)
        were_open = [*map(bool, lead[1])] if completion.of is Of.SOME else ()
        try:
            result = function(*lead, status)
            indices = completion.indices(result, function is not self._function, len(entries))
            return result
        except MPI.Exception as error:
            if self._is_several and error.Get_error_class() == MPI.ERR_IN_STATUS:
                ended = _ended(lead[1], were_open, entries, len(statuses)) if were_open else range(len(statuses))
                if not ended:
                    error.add_note("Receives into GPU arrays that this call has completed may not have been written")
                good = [pair for pair in zip(ended, statuses, strict=False) if pair[1].error == MPI.SUCCESS]
                indices, statuses = [index for index, _ in good], [each for _, each in good]
            raise
        finally:
            if indices:
                _note_statuses(zip(map(entries.__getitem__, indices), statuses, strict=False))

    def _end(self, entries: Sequence[Any], requests: Any, given: Any, statuses: Any) -> Exception | None:
        try:
            return _finish([pair for pair in zip(entries, requests, strict=True) if pair[0]], self._completion)
        finally:
            if given is not None and self._is_several:
                pass_on(statuses, given)


def _ended(requests: Sequence[Any], were_open: Sequence[bool], entries: Sequence[Any], count: int) -> Sequence[int]:
    """Return the requests of the `count` statuses of a Waitsome that has raised. mpi4py then drops the indices."""
    found = []
    for index, (request, was_open, entry) in enumerate(zip(requests, were_open, entries, strict=True)):
        if was_open and (not request or (entry and entry.is_active and _is_inactive(entry))):
            found.append(index)
    return found if len(found) == count else ()  # else some are of persistent requests that we know nothing of


def _is_inactive(entry: StandIn) -> bool:
    """Say whether a persistent request has been waited for, and so has an empty status."""
    if not _has_completed(entry.request, status := MPI.Status()):
        return False
    if is_new := status.source not in (MPI.ANY_SOURCE, MPI.PROC_NULL):
        note_early_status(entry, status)
    return not is_new


def _note_statuses(completed: Any) -> None:
    posted = []
    for entry, status in completed:
        if entry and entry.is_active:
            entry.status = status
            if entry.is_posted:
                posted.append(entry)
    for entry in posted:  # only now, since each looks at the earlier ones
        entry.match()


def _awaited(entries: Sequence[StandIn | None]) -> str:
    return " and ".join(dict.fromkeys(entry.awaited() for entry in entries if entry and entry.is_posted))


def _finish(pairs: Sequence[tuple[StandIn, MPI.Request]], completion: Completion) -> Exception | None:
    """Deliver what has been received, with one wait for the GPU, and put back the entries that are still needed.

    Return the first error that MPI knows nothing of.
    """
    completed, ended, errors, receives = [], [], [], 0
    for entry, request in pairs:
        if entry.status is not None:
            completed.append(entry)
            entry.is_active = entry.amends_status and not completion.frees
            receives += entry.receives
        if _substitutes and entry in _substitutes and not _substitutes[entry]:
            del _substitutes[entry]
            _test(request)  # another MPI has left it active
        if entry.is_disguised and request and not entry.is_active:
            _free(request)
            if not completion.frees:  # a later Waitany must report it, and MPICH's would pass over a persistent one
                assign(request, _isend(MPI.COMM_SELF, b"", MPI.PROC_NULL))
        if request and (entry.is_active or entry.starts_as):
            _entries[request.handle] = entry
        else:
            ended.append(entry)
    with Copies(receives) as copies:
        for entry in completed:
            status, entry.status = entry.status, None
            errors.append(entry.unload(status, copies))
    for entry in completed:
        entry.release()
    for entry in ended:  # none is reused if that wait is interrupted
        entry.close()
    if _freed_receives:
        _sweep()
    return next(filter(None, errors), None)


wait = Completer("Wait")


def _sweep() -> None:
    """Take back the memory of sends for which nobody waits, and end the requests that have been freed."""
    for handle, entry in list(_entries.items()):
        if entry.is_freed:
            _end_freed(handle, entry)
        elif entry.thread == threading.get_ident():
            _close_if_over(handle, entry)


def _close_if_over(handle: int, entry: StandIn) -> None:
    """An entry that is still needed never leaves its place, since another thread may come to wait for its request."""
    with lock:
        if _entries.get(handle) is not entry:
            return
        if entry.request:
            is_send = not entry.starts_as and not entry.receives and not entry.has_parcels
            if not is_send or not entry.has_left():
                return
            # MPI holds no memory of a disguised one, and MPICH would complete that if its status were read.
            if not entry.is_disguised and not _has_completed(entry.request, MPI.Status()):
                return
        elif entry.receives:
            log.error("a receive into a GPU array was completed out of mpigpushare's sight, and its data is lost")
        if not (entry.request and entry.is_disguised):
            del _entries[handle]
    entry.close()


def _end_freed(handle: int, entry: StandIn) -> None:
    with lock:
        if _entries.get(handle) is not entry or not entry.has_left():
            return
        del _entries[handle]
        if not _test(entry.request, status := MPI.Status()):
            _entries[handle] = entry
            return
        _note_statuses([(entry, status)])
    _freed_receives.discard(entry)
    if entry.request:
        _free(entry.request)
    staging.complete(entry, status)


def start(requests: Sequence[MPI.Prequest]) -> None:
    """Start persistent requests, with one launch and one wait for all their copies."""
    began, entries = statistics.clock(), [*map(_find, requests)]
    ours = [entry for entry in entries if entry and entry.starts_as]
    with Copies(sum([not each.receives for each in ours])) as copies:
        for each in ours:  # it still counts as active if its last wait failed
            each.load(copies)
    for entry, request in zip(entries, requests, strict=True):
        if not entry or not entry.starts_as:
            _start(request)
            continue
        # Open MPI gives a persistent send a new handle if it is started while its last message is under way.
        _entries.pop(request.handle, None)
        try:
            entry.start(request)
            entry.is_active = True
        finally:
            entry.request, _entries[request.handle] = request, entry
        entry.count(began)
        began = statistics.clock()


def await_copy(request: MPI.Request) -> None:
    """Wait until a send that has a stand-in needs its buffer no more."""
    if entry := _find(request):
        waiting.until(entry.has_left)


def abandon(request: MPI.Request) -> None:
    """Have a send of ours go on although nobody will wait for it. Its request holds its buffer."""
    if request and (entry := _find(request)):
        entry.is_freed = True
    elif request and not _test(request):
        track_open(request, entry := StandIn())
        entry.is_freed = True


def has_entries() -> bool:
    return bool(_entries)


def free(original: Function, request: MPI.Request) -> None:
    if not (entry := _find(request)) or MPI.Is_finalized():
        original(request)
        return
    with lock:
        if has_ended := entry.is_active and entry.has_left() and _has_ended(entry, status := MPI.Status()):
            _note_statuses([(entry, status)])
    if has_ended:
        entry.is_active, entry.status = False, None
        staging.deliver(entry, status)
    if not entry.is_active:
        _take((request,))
        original(request)
        entry.close()
    elif entry.receives:
        raise Error("a pending receive into a GPU array cannot be freed, since nothing would deliver it; wait first")
    else:  # the stand-in is still in use, and only the request can tell for how long
        entry.request, entry.is_freed = MPI.Request(request), True
        assign(request, MPI.REQUEST_NULL)
        if entry.is_posted:
            _freed_receives.add(entry)
