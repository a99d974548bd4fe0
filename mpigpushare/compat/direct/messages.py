"""Sending and receiving one message on a direct communicator."""

from typing import Any

from mpi4py import MPI

from ...errors import Error
from ...seam import Arrival
from .. import requests, serving, specs, staging, statistics, stuck
from ..buffers import is_on_gpu
from ..copying import Copies
from ..methods import STAGED
from ..original import Function, Original, assign
from ..requests import lock
from ..specs import READ, WRITTEN, Message
from ..staging import StandIn
from . import host
from .communicators import DirectComm
from .parcel import Incoming, Outgoing

EMPTY = [MPI.BOTTOM, 0, MPI.BYTE]
FROM_HOST = "the sender staged it, or sent host memory"
FAR = "on another node, or PROC_NULL"
NO_ROOM = "no room on the GPU, or the array is on a second GPU"
#: Up to here MPI carries a message through the host in less time than it takes to announce and find a parcel.
SMALL_BYTES = 64 << 10
SMALL = "small, so this is quicker"

_start, _free = Original(MPI.Prequest, "Start").function, Original(MPI.Request, "Free").function
_irecv = Original(MPI.Comm, "Irecv")
#: The methods that make the persistent and the nonblocking form of each kind of send.
SENDS = {
    name: (Original(MPI.Comm, f"{name}_init"), Original(MPI.Comm, f"I{name.lower()}"))
    for name in ("Send", "Bsend", "Ssend", "Rsend")
}


def send(direct: DirectComm, kind: str, buf: Any, dest: int, tag: int, name: str, copies: bool = False) -> MPI.Request:
    """Start a send of a kind. If it `copies` the message, the buffer may be received into at once."""
    init, isend = SENDS[kind]
    peer = direct.peers.get(dest)
    if not is_on_gpu(buf):
        if peer is None or host.nbytes(buf):
            spec = host.packed(buf) if copies and dest != MPI.PROC_NULL else buf
            return isend.function(direct.comm, spec, dest, tag)  # type: ignore[no-any-return]
        message = None
    elif peer is None:
        return _stage(direct, isend, buf, dest, tag, name, FAR, copies)
    elif reason := _why_staged(direct, kind, message := specs.parse(buf, READ)):
        return serving.send(isend.function, direct.comm, message, dest, tag, (name, statistics.STAGED, reason))
    began, started = statistics.clock(), DirectSend(direct, Outgoing(direct.parcels, buf, (peer,), message), tag)
    try:
        staging.fill(started)
        if not started.has_parcel:
            assert message
            return serving.send(isend.function, direct.comm, message, dest, tag, (name, statistics.STAGED, NO_ROOM))
        # A nonblocking one would be complete at once, and have no handle of its own.
        request = init.function(direct.comm, EMPTY, dest, tag)
        started.start(request)
    except BaseException:
        started.close()
        raise
    started.is_disguised = True
    if message:
        statistics.record(name, statistics.DIRECT, message.nbytes, began)
    return requests.track_open(MPI.Request(request), started)


def send_init(direct: DirectComm, kind: str, buf: Any, dest: int, tag: int) -> MPI.Request | None:
    """Return a persistent send, or None if it is to be served as on any communicator."""
    init, message = SENDS[kind][0], specs.parse(buf, READ) if is_on_gpu(buf) else None
    outgoing = Outgoing(direct.parcels, buf, (direct.peers[dest],), message)
    if outgoing.nbytes and (not message or _why_staged(direct, kind, message)):
        return None
    started = DirectSend(direct, outgoing, tag)
    request = init.function(direct.comm, EMPTY, dest, tag)
    if message and message.nbytes:
        started.staged = staging.host_copy(message, READ, False)
        started.other_request = init.function(direct.comm, started.staged.spec, dest, tag)
    return requests.track_persistent(request, started, (init.name, statistics.DIRECT, ""))


def receive(direct: DirectComm, buf: Any, source: int, tag: int, name: str, irecv: Function = _irecv.function) -> Any:
    """Start a receive. With another `irecv` it is for a pickle."""
    if source not in direct.peers and source != MPI.ANY_SOURCE:
        if not is_on_gpu(buf):
            return irecv(direct.comm, buf, source, tag)
        arguments = {"buf": buf, "source": source, "tag": tag}
        return serving.stage(_irecv, STAGED[MPI.Comm]["Irecv"], direct.comm, arguments, FAR, name)
    started = DirectReceive(direct, buf, (source, tag), name, unpickles=irecv is not _irecv.function)
    try:
        staging.fill(started)
        with lock:
            started.request = irecv(direct.comm, started.spec, source, tag)
            direct.post(started)
    except BaseException:
        started.close()
        raise
    return requests.track_open(started.request, started)


def wait(request: MPI.Request, status: MPI.Status | None) -> None:
    """Complete a blocking call."""
    requests.wait(request, (request,), status)


def not_a_pickle() -> Error:
    return Error("a GPU array that was sent on a direct communicator cannot be received as a pickle; use Recv")


def _why_staged(direct: DirectComm, kind: str, message: Message) -> str:
    if kind == "Bsend" and message.nbytes:
        return "buffered"
    is_small = 0 < message.nbytes <= SMALL_BYTES
    return SMALL if is_small and not direct.parcels.is_time_sliced(message.array.gpu) else ""


def _stage(
    direct: DirectComm, isend: Original, buf: Any, dest: int, tag: int, name: str, reason: str, copies: bool
) -> MPI.Request:
    method = STAGED[MPI.Comm][isend.name]._replace(takes_pointers=not copies)
    arguments = {"buf": buf, "dest": dest, "tag": tag}
    return serving.stage(isend, method, direct.comm, arguments, reason, name)  # type: ignore[no-any-return]


class DirectSend(StandIn):
    """A persistent one has a second request, on a pinned copy, and the program's is whichever is to be started."""

    has_parcel = True
    staged: StandIn | None = None
    other_request: MPI.Request | None = None

    def __init__(self, direct: DirectComm, outgoing: Outgoing, tag: int) -> None:
        self._direct, self._outgoing, self._tag, self.nbytes = direct, outgoing, tag, outgoing.nbytes
        self._was_parcel = True

    def load(self, copies: Copies) -> None:
        if self.starts_as and self._outgoing.message:
            self._outgoing.message.array.refresh()
        self.has_parcel = self._outgoing.load(copies, False)
        if not self.has_parcel and self.staged:
            self.staged.load(copies)

    def start(self, request: MPI.Request) -> None:
        if self.has_parcel != self._was_parcel and self.other_request and self.starts_as:
            present, self._was_parcel = MPI.Request(request), self.has_parcel
            assign(request, self.other_request)
            assign(self.other_request, present)
            route = (statistics.DIRECT, "") if self.has_parcel else (statistics.STAGED, NO_ROOM)
            self.starts_as = self.starts_as[0], *route
        with lock:
            _start(request)
            if self.has_parcel:
                self._outgoing.announce(self._tag, self._direct.number)

    def has_left(self) -> bool:
        return self._direct.parcels.have_passed((self._outgoing.mark,))

    def unload(self, status: MPI.Status | None, copies: Copies) -> None:
        self._direct.parcels.await_marks((self._outgoing.mark,))

    def close(self) -> None:
        self._outgoing.close()
        if self.other_request:
            _free(self.other_request)
        if staged := self.staged:
            self.staged = None
            staged.close()


class DirectReceive(StandIn):
    """MPI gets a buffer with room for the whole message, since that may come from a host buffer, or staged."""

    has_parcels = amends_status = True
    order = 0  # among those that its DirectComm has posted
    arrival: Arrival | None = None
    _staged: StandIn | None = None
    _delivered: int | None = None  # bytes

    def __init__(self, direct: DirectComm, buf: Any, envelope: tuple[int, int], name: str, unpickles: bool) -> None:
        self._direct, self.envelope, self._name, self._unpickles = direct, envelope, name, unpickles
        self._held: list[MPI.Datatype] = []
        message = specs.parse(buf, WRITTEN) if is_on_gpu(buf) else None
        if message:
            self._staged = staging.host_copy(message, WRITTEN, True)
            self.nbytes, self.receives, buf = message.nbytes, True, self._staged.spec
        # The program may free a derived datatype.
        self.spec = buf if message and message.run and message.tail[1].is_predefined else host.hold(buf, self._held)
        self._message = message

    def load(self, copies: Copies) -> None:
        if self._staged:
            self._staged.starts_as = self.starts_as
            self._staged.load(copies)

    def start(self, request: MPI.Request) -> None:
        with lock:
            _start(request)
            self.request, self._delivered = request, None
            self._direct.post(self)

    def count(self, began: float) -> None:
        """Its route is known only when it is complete."""

    def match(self) -> None:
        if self.is_posted and self.status is not None:
            self._direct.match(self, self.status)

    def note_early_status(self, status: MPI.Status) -> None:
        requests.note_early_status(self, status)

    def awaited(self) -> str:
        return f"{stuck.peer(self.envelope[0])} to send"

    def unload(self, status: MPI.Status | None, copies: Copies) -> Exception | None:
        assert status is not None
        if self._delivered is not None:
            status.Set_elements(MPI.BYTE, self._delivered)
            return None
        error = self._deliver(status, copies)
        self._delivered = staging.arrived(status)
        return error

    def release(self) -> None:
        if self.arrival:
            self._direct.parcels.release((self.arrival,))
            self.arrival = None

    def close(self) -> None:
        if self.is_posted:
            with lock:
                self._direct.unpost(self)
        if staged := self._staged:
            self._staged = self._message = None
            staged.close()
        host.free(self._held)

    def _deliver(self, status: MPI.Status, copies: Copies) -> Exception | None:
        began = statistics.clock()
        if not self.arrival or not self.arrival.nbytes:
            if self._staged:
                self._staged.unload(status, copies)
                statistics.record(self._name, statistics.STAGED, staging.arrived(status), began, FROM_HOST)
            return None
        incoming = Incoming(self._direct.parcels, self.spec, self._message)
        incoming.earlier_work = self._staged.earlier_work if self._staged else None
        error = not_a_pickle() if self._unpickles else incoming.unload(self.arrival, copies)
        status.Set_elements(MPI.BYTE, 0 if error else self.arrival.nbytes)
        if error:
            status.error = MPI.ERR_TRUNCATE if isinstance(error, MPI.Exception) else MPI.ERR_OTHER
        elif self._staged:
            statistics.record(self._name, statistics.DIRECT, self.arrival.nbytes, began)
        return error
