"""Event: a CUDA event that every rank of the node can record and wait for."""

from typing import Any

from ..arrays.library import stream_handle
from ..cuda import contexts, streams
from ..cuda.device import Gpu
from ..errors import CudaError, UnreachableError
from ..node import alone, process, waiting
from . import deferred, imports, ledger
from .ledger import Ticket
from .offer import Sealed


class _Opened:
    def __init__(self, gpu: Gpu, handle: int, cleanup: deferred.Cleanup) -> None:
        self.gpu, self.handle = gpu, handle
        cleanup.follow(self).callback(streams.destroy_event, gpu, handle)


class Event:
    """A picklable interprocess event, from `Group.event`, which any rank of the node can record and wait for.

    A wait covers only a record that has already been called, so record first, and then tell the waiting rank. The event
    lives until its maker's Group is closed and every copy is gone. Each method raises `UnreachableError` in a process
    that has no route to it.

    Example:
        >>> event = group.event()
        >>> event.record()
        >>> event.synchronize()
        >>> event.query()
        True
    """

    def __init__(self, ticket: Sealed) -> None:
        self._ticket = ticket
        self._opened: _Opened | None = None

    def record(self, stream: Any = None) -> None:
        """Record the event after the work on `stream`, whose default is as for `Group.fence`."""
        event = self._open()
        gpu, handle = event.gpu, _handle(stream)
        if foreign := contexts.current_foreign(gpu):
            contexts.follow(gpu, foreign, handle := contexts.primary_stream(gpu, handle))
        streams.record(gpu, event.handle, handle)

    def wait(self, stream: Any = None) -> None:
        """Make `stream` wait for the latest record. The CPU does not wait."""
        event = self._open()
        gpu, handle = event.gpu, _handle(stream)
        if foreign := contexts.current_foreign(gpu):
            handle = contexts.primary_stream(gpu, handle)
        streams.wait_for(gpu, event.handle, handle)
        if foreign:
            contexts.precede(gpu, handle, foreign)

    def query(self) -> bool:
        """Say whether the work before the latest record has finished."""
        event = self._open()
        return streams.has_happened(event.gpu, event.handle)

    def synchronize(self) -> None:
        """Wait on the CPU until `query` is true, or raise `TimeoutError` after the open Groups' longest timeout."""
        waiting.until(self.query, process.timeout(), lambda: "this process is waiting for an interprocess event")

    def __reduce__(self) -> tuple[Any, ...]:
        return Event, (self._ticket,)

    def _open(self) -> _Opened:
        if not self._opened:
            ticket: Ticket = self._ticket.open("event")
            # A process cannot open its own handle.
            opened: _Opened = ledger.held(ticket)[0] if ticket.process == process.me else _attach(ticket)
            self._opened = opened
        return self._opened


def create(gpu: Gpu) -> tuple[Event, Ticket]:
    opened = _Opened(gpu, streams.create_event(gpu, interprocess=True), deferred.Cleanup(gpu))
    token = streams.export_event(gpu, opened.handle)
    ticket = Ticket(process.me, *ledger.grant(opened), "event", 0, 0, gpu.device, token)
    event = Event(Sealed(ticket))
    event._opened = opened
    return event, ticket


def _attach(ticket: Ticket) -> _Opened:
    if not (gpu := alone.gpu_for(ticket.owner)):
        raise UnreachableError(f"this process on {process.me.host} has no GPU on which to use an event")
    ledger.check_exporter(ticket)
    ledger.claim(ticket)
    cleanup = deferred.Cleanup(gpu)
    cleanup.callback(ledger.unclaim, ticket)
    try:
        return _Opened(gpu, streams.open_event(gpu, ticket.token), cleanup)
    except BaseException as error:
        cleanup.close()
        if isinstance(error, CudaError):
            reason = imports.explain(ticket, gpu, error)
            raise UnreachableError(f"cannot open the event: {reason}. notify and wait work on every route") from None
        raise


def _handle(stream: Any) -> int:
    return process.current_stream() if stream is None else stream_handle(stream)
