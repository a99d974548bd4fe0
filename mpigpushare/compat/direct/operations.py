"""Calls that MPI does not carry out alone, and how mpi4py's waits and tests complete them.

The program's request for one is a *token*: a persistent request that is never started. It has a handle of its own,
and MPI passes over it in a list.
"""

import ctypes
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ...node import waiting
from ..completions import Completion, Of
from ..copy_stream import CopyStream
from ..once import once
from ..original import Function, Original, assign, pass_on

#: Guards all state of this package, and the calls on its Groups. Nothing waits for a rank's program under it.
lock = threading.RLock()
_SPINS = 16
_yield = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield, it lets other threads run
_free, _recv_init, _dup = (
    Original(*each).function for each in ((MPI.Request, "Free"), (MPI.Comm, "Recv_init"), (MPI.Comm, "Dup"))
)
_NULL, _OF_SOME, _handle = MPI.Request(), (Of.ANY, Of.SOME), operator.attrgetter("handle")
_NOTHING = [MPI.BOTTOM, 0, MPI.BYTE]


class Operation:
    """A call under way. Its methods are called under the lock."""

    status = MPI.Status()
    value: Any = None  # what was unpickled
    error: Exception | None = None
    #: Where its last copies are queued, once `advance` has returned True.
    streams: tuple[CopyStream, ...] = ()
    writes_gpu = is_done = False

    def advance(self) -> bool:
        """Do what can be done without waiting for a rank. Say whether only its streams are left to wait for."""
        if not self.is_done:
            try:
                self.is_done = self._advance()
            except Exception as error:
                self.error, self.is_done = error, True
        return self.is_done

    def _advance(self) -> bool:
        raise NotImplementedError

    def block(self) -> None:
        """Wait for the other ranks, if that is quicker than `advance`. It is called without the lock."""

    def close(self) -> None:
        """Give memory back, once its streams have finished. It may be called again."""

    def cancel(self) -> None:
        """MPI lets the cancelling of any call fail that will complete."""


#: A call that has been started: ours, or one that is left to MPI.
Started = Operation | MPI.Request


class Plain(Operation):
    """A request of MPI's own, on host buffers or staged."""

    def __init__(self, request: MPI.Request) -> None:
        self._request, self.status = request, MPI.Status()

    def _advance(self) -> bool:
        return self._request.Test(self.status)

    def cancel(self) -> None:
        if self._request:
            self._request.Cancel()


class Several(Operation):
    """Messages that complete together."""

    def __init__(self, parts: Sequence[Started], reports: bool = False) -> None:
        """With `reports` it has the status of its last part."""
        self._parts = [part if isinstance(part, Operation) else Plain(part) for part in parts]
        self._reports, self.writes_gpu = reports, any(part.writes_gpu for part in self._parts)

    def _advance(self) -> bool:
        if not all([part.advance() for part in self._parts]):  # noqa: C419 (all of them)
            return False
        self.streams = tuple({stream for part in self._parts for stream in part.streams})
        if self._reports:
            self.status = self._parts[-1].status
        return True

    def close(self) -> None:
        for part in self._parts:
            part.close()
            self.error = self.error or part.error


class Persistent(NamedTuple):
    """How a persistent request is served."""

    #: Returns None if this time the request itself is to be started.
    start: Callable[[], Started | None]
    close: Callable[[], None]


#: By the handle of the token.
active: dict[int, Operation] = {}
persistent: dict[int, Persistent] = {}
_freed: list[Operation] = []
#: Each moves on what other ranks may be waiting for. They are called under the lock.
progress: list[Callable[[], None]] = []
#: Each does in one go the work that operations have asked for as they advanced.
flushes: set[Callable[[], None]] = set()


@once
def alone() -> MPI.Intracomm:
    """Return a communicator of ours with this rank alone, whose errors are raised."""
    comm: MPI.Intracomm = _dup(MPI.Intracomm(MPI.COMM_SELF))
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


def request_for(started: Started) -> MPI.Request:
    """Return what the program gets from a nonblocking call."""
    if not isinstance(started, Operation):
        return started
    token = MPI.Request(_recv_init(alone(), _NOTHING, 0, 0))
    active[token.handle] = started
    return token


def until(ready: Callable[[], object]) -> None:
    """Wait as MPI does: without a deadline, and without naps, which would slow its transfers.

    Once `ready` has been true it is not called again.
    """
    spins = 0
    while not ready():
        if (spins := spins + 1) > _SPINS:
            _yield()
            if not spins % _SPINS:
                for advance in waiting.progress.copy():
                    advance()
                advance_all()


def advance_all() -> None:
    """Move on the calls for which this rank is not waiting."""
    with lock:
        for advance in progress:
            advance()
        if done := [each for each in _freed if each.advance()]:
            _freed[:] = [each for each in _freed if not each.is_done]
            _finish(done)
        _flush()


def wait(started: Started, status: MPI.Status | None = None) -> None:
    """Complete a blocking call."""
    if not isinstance(started, Operation):
        started.Wait(status)
        return
    until(functools.partial(_advance, [started]))
    _finish([started])
    if status is not None:
        assign(status, started.status)
    if started.error:
        raise started.error


def complete(completion: Completion, others: Function, test: Function, owner: Any, requests: Any, given: Any) -> Any:
    """Serve a wait or a test. `others` serves it for requests that are no tokens, and `test` does without waiting."""
    try:
        if completion.of in _OF_SOME:
            found = [next(filter(None, map(active.get, map(_handle, filter(None, requests)))), None)]
        else:
            found = [*map(active.get, map(_handle, requests))]
    except (AttributeError, TypeError):  # mpi4py will say what is wrong
        found = []
    if not (ours := [*filter(None, found)]):
        return others(owner, requests, given)
    if completion.of in _OF_SOME:
        return _complete_some(completion, test, owner, requests, given)
    if completion.waits:
        for operation in ours:
            operation.block()
        if not _advance(ours):
            until(functools.partial(_advance, ours))
    elif not _advance(ours):
        return (False, None) if completion.unpickles else False
    _finish(ours)
    if completion.waits and given is None and not completion.unpickles:
        if len(ours) < len(found):
            others(owner, [*itertools.compress(requests, map(operator.not_, found))], None)
        _retire(completion, zip(itertools.compress(requests, found), ours), None)  # noqa: B905, a keyword is slow
        return True
    result: Any = True
    if given is not None or completion.unpickles or len(ours) < len(found):
        statuses: Any = None if given is None else [] if completion.of is Of.ALL else given
        rest = [_NULL if each else request for each, request in zip(found, requests)]  # noqa: B905, a keyword is slow
        result = others(rest[0] if completion.of is Of.ONE else owner, rest, statuses)
        if not completion.waits and not (result[0] if completion.unpickles else result):
            return result
        if completion.unpickles:
            result = _with_values(completion, result, found)
        if given is not None and completion.of is Of.ALL:
            pass_on([_status(each) if each else other for each, other in zip(found, statuses, strict=True)], given)
        elif given is not None:
            assign(given, ours[0].status)
    _retire(completion, zip(itertools.compress(requests, found), ours, strict=True), given)
    return result


def start(request: MPI.Prequest) -> bool:
    """Start a persistent request of ours. Return False if it is left to MPI."""
    if not isinstance(request, MPI.Prequest) or not (served := persistent.get(request.handle)):
        return False
    if request.handle in active:
        raise MPI.Exception(MPI.ERR_REQUEST)
    if (started := served.start()) is not None:
        active[request.handle] = started if isinstance(started, Operation) else Plain(started)
    return started is not None


def free(request: MPI.Request) -> bool:
    """Let a call go on without its token. Return False for a receive into GPU memory that is still to come."""
    if operation := active.get(handle := request.handle):
        if _advance([operation]):
            _finish([operation])
        elif operation.writes_gpu:
            return False
        else:
            let_go(operation)
        del active[handle]
    if served := persistent.pop(handle, None):
        served.close()
    return True


def let_go(operation: Operation) -> None:
    """Have a call go on although nobody will wait for it."""
    with lock:
        _freed.append(operation)


def _advance(operations: list[Operation]) -> bool:
    are_done = True
    with lock:
        for operation in operations:
            if not operation.is_done and not operation.advance():
                are_done = False
        if flushes:
            _flush()
    return are_done


def _flush() -> None:
    while flushes:
        flushes.pop()()


def _finish(operations: list[Operation]) -> None:
    waited: tuple[CopyStream, ...] = ()
    for operation in operations:
        for stream in operation.streams:
            if stream not in waited:
                stream.finish()
                waited += (stream,)
    with lock:
        for operation in operations:
            operation.streams = ()
            operation.close()


def _complete_some(completion: Completion, test: Function, owner: Any, requests: Any, given: Any) -> Any:
    """A program may pass one long list again and again, so its null requests cost no Python."""
    is_any, results = completion.of is Of.ANY, []

    def attempt() -> bool:
        done: dict[int, Operation] = {}
        with lock:
            for index in itertools.compress(itertools.count(), requests):
                if (operation := active.get(getattr(requests[index], "handle", -1))) and operation.advance():
                    done[index] = operation
                    if is_any:
                        break
            _flush()
        if not done:
            result = test(owner, requests, given)
            first = result[0] if isinstance(result, tuple) else result
            if first == MPI.UNDEFINED if is_any else not first:
                return False
            results.append(result)
            return True
        indices = list(done)
        _finish(operations := [done[index] for index in indices])
        if given is not None:
            assign(given, operations[0].status) if is_any else pass_on([*map(_status, operations)], given)
        _retire(completion, [(requests[index], done[index]) for index in indices], given)
        values = [operation.value for operation in operations]
        if is_any:
            results.append((indices[0], True, *values) if completion.unpickles else (indices[0], True))
        else:
            results.append((indices, values) if completion.unpickles else indices)
        return True

    if completion.waits:
        until(attempt)
        return results[0] if not is_any else results[0][::2] if completion.unpickles else results[0][0]
    if attempt():
        return results[0]
    if is_any:
        return (MPI.UNDEFINED, False, None) if completion.unpickles else (MPI.UNDEFINED, False)
    return ([], []) if completion.unpickles else []


def _with_values(completion: Completion, result: Any, found: list[Operation | None]) -> Any:
    values = result if completion.waits else result[1]
    values = [values] if completion.of is Of.ONE else values
    values = [each.value if each else other for each, other in zip(found, values, strict=True)]
    value = values[0] if completion.of is Of.ONE else values
    return value if completion.waits else (True, value)


def _status(operation: Operation) -> MPI.Status:
    status, error = MPI.Status(operation.status), operation.error
    status.error = (
        MPI.SUCCESS if not error else error.Get_error_code() if isinstance(error, MPI.Exception) else MPI.ERR_OTHER
    )
    return status


def _retire(completion: Completion, completed: Any, given: Any) -> None:
    """Free the tokens of completed calls, and raise the first of their errors."""
    error = None
    for request, operation in completed:
        error = error or operation.error
        if completion.frees and (handle := request.handle) in active:
            del active[handle]
            if handle not in persistent:
                _free(request)
    if error:
        is_in_status = given is not None and completion.of in (Of.ALL, Of.SOME) and isinstance(error, MPI.Exception)
        raise MPI.Exception(MPI.ERR_IN_STATUS) if is_in_status else error
