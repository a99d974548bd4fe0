"""Sending and receiving one message on a direct communicator."""

from typing import Any

import numpy as np
from mpi4py import MPI

from ...errors import CudaError, Error
from ...seam import Bytes, Transfer
from ...sharing.memory import Memory
from .. import serving, spans, staging, statistics
from ..buffers import buffer_of, is_on_gpu
from ..methods import STAGED
from ..original import Function, Original
from ..spans import Span
from ..specs import Form, Use
from . import host, places
from .channel import Channel
from .hub import Announcement
from .landing import Landing
from .operations import Operation, Started, active, flushes, lock, until, wait

#: A call's name for the statistics, and 1; or 0 if another of its messages counts as the call.
Label = tuple[str, int]

EMPTY = [MPI.BOTTOM, 0, MPI.BYTE]
_RECEIVED, _IRECV = Use(Form.SIMPLE, 1, False, True, ()), STAGED[MPI.Comm]["Irecv"]
_test, _unpickling_test, _cancel = (Original(MPI.Request, name).function for name in ("Test", "test", "Cancel"))
FROM_HOST = "the sender staged it, or sent host memory"
_FAR = "on another node, or PROC_NULL"
_irecv, _recv = Original(MPI.Comm, "Irecv"), Original(MPI.Comm, "Recv").function
_ONE_LOOK, _LOOKS = range(1), range(128)


def send(
    channel: Channel, isend: Original, buf: Any, dest: int, tag: int, label: Label, copies: bool = False
) -> Started:
    """Start a send. If it `copies` the message, the buffer may be received into at once."""
    if is_on_gpu(buf):
        return send_from_gpu(channel, isend, buf, dest, tag, label, copies)
    if (peer := channel.peers.get(dest)) is None or host.nbytes(buf):
        spec = host.packed(buf) if copies and dest != MPI.PROC_NULL else buf
        return isend.function(channel.comm, spec, dest, tag)  # type: ignore[no-any-return]
    with lock:
        request = isend.function(channel.comm, buf, dest, tag)
        channel.hub.announce(peer, (channel.number, channel.rank, tag), 0, 0)
    return request  # type: ignore[no-any-return]


def send_from_gpu(
    channel: Channel, isend: Original, buf: Any, dest: int, tag: int, label: Label, copies: bool = False
) -> Started:
    if dest == MPI.PROC_NULL:
        return send(channel, isend, EMPTY, dest, tag, label)
    began, span, hub, comm = statistics.clock(), spans.of(buf, False), channel.hub, channel.comm
    if not span.nbytes or not 0 <= tag <= hub.highest_tag:  # for which MPI raises
        return send(channel, isend, EMPTY, dest, tag, label)
    if dest not in channel.peers:
        reason = _FAR
    elif isend.name == "Ibsend":
        reason = "buffered"
    elif not (reason := hub.why_staged(span)):
        try:
            started = Send(channel, isend.function, span, buffer_of(buf), dest, tag, copies)
        except CudaError:
            reason = "the driver refused the memory for it"
        else:
            statistics.record(label[0], statistics.DIRECT, span.nbytes, began, "", label[1])
            return started
    if copy := serving.copy_of(buf, span):
        request = serving.send_copy(isend.function, comm, copy, dest, tag)
        statistics.record(label[0], statistics.STAGED, span.nbytes, began, reason, label[1])
    else:
        method = STAGED[MPI.Comm][isend.name]._replace(takes_pointers=not copies)
        request = serving.stage(isend, method, comm, {"buf": buf, "dest": dest, "tag": tag}, reason, label)
    return request  # type: ignore[no-any-return]


def receive(channel: Channel, buf: Any, source: int, tag: int, label: Label) -> Started:
    """Start a receive."""
    if source in channel.peers or source == MPI.ANY_SOURCE:
        return Receive(channel, buf, label).post(_irecv.function, source, tag)
    if is_on_gpu(buf):
        request = serving.stage(_irecv, _IRECV, channel.comm, {"buf": buf, "source": source, "tag": tag}, _FAR, label)
    else:
        request = _irecv.function(channel.comm, buf, source, tag)
    return request  # type: ignore[no-any-return]


def receive_on_host(channel: Channel, buf: Any, source: int, tag: int, status: MPI.Status | None) -> None:
    """Complete a receive into host memory. A message that comes at once, and is not empty, needs nothing of ours."""
    is_bad = status is not None and not isinstance(status, MPI.Status)  # for which mpi4py raises
    if is_bad or (source != MPI.ANY_SOURCE and source not in channel.peers):
        _recv(channel.comm, buf, source, tag, status)
        return
    found = MPI.Status() if status is None else status
    with lock:  # so that no later receive is posted before this one is known
        request = _irecv.function(channel.comm, buf, source, tag)
        for _ in _ONE_LOOK if active else _LOOKS:
            if _test(request, found):
                if found.Get_count():
                    return
                break
        started = Receive(channel, buf, ("Recv", 1)).adopt(request, source, tag, found)
    wait(started, status)


class Send(Operation):
    _scratch: Memory | None = None

    def __init__(
        self, channel: Channel, isend: Function, span: Span, array: Any, dest: int, tag: int, copies: bool
    ) -> None:
        hub, peer, stream = channel.hub, channel.peers[dest], stream_of(span)
        self._courier = hub.courier
        self._keep: object = array, span
        with lock:
            if len(span.nests) == 1 and not copies:
                data = span.whole or _describe(span)
            else:
                array = self._scratch = places.take_scratch(span.stream.gpu, span.nbytes)
                span.stream.queue(span.copy(array.ptr, span.nbytes, False), stream)
                data = places.flat(array.ptr, span.nbytes, True)
            serial = next(hub.serials)
            # The note comes last but one: without its announcement it would take the next message's.
            self._transfer = hub.courier.send(data, array, peer, serial, stream)
            self._note = isend(channel.comm, EMPTY, dest, tag)
            hub.announce(peer, (channel.number, channel.rank, tag), span.nbytes, serial)
            hub.watch(self)

    def _advance(self) -> bool:
        return self._courier.has_ended(self._transfer, flushes) and _test(self._note)

    def close(self) -> None:
        if self._scratch and not self.error:
            places.give_back(self._scratch)
        self._scratch = self._keep = None


class Receive(Operation):
    """MPI gets a buffer with room for the whole message, which may come from a host buffer, staged or as a note."""

    source, tag = MPI.ANY_SOURCE, MPI.ANY_TAG
    _announcement: Announcement | None = None
    _has_message = _is_matched = _is_posted = False
    _span: Span | None = None
    _copy: staging.StandIn | None = None
    _after = 0  # the mark from which the array may be written
    _transfer: Transfer | None = None
    _scratch: Memory | None = None
    _fetched: np.ndarray[Any, Any] | None = None

    def __init__(self, channel: Channel, buf: Any, label: Label, unpickles: bool = False) -> None:
        """Call `post` or `take` next."""
        self._channel, self._label, self._unpickles, self.status = channel, label, unpickles, MPI.Status()
        self._held: list[MPI.Datatype] = []
        if not is_on_gpu(buf):
            self._spec = host.hold(buf, self._held) if isinstance(buf, (list, tuple)) else buf
            return
        began = statistics.clock()
        self._span = span = spans.of(buf, True)
        self._array, self.writes_gpu = buffer_of(buf), True
        self._reason = reason = channel.hub.why_staged(span)
        copy: staging.Packed | Landing | None
        if reason or span.comes_through_host or not staging.can_pack(span):
            copy = serving.copy_of(buf, span) or staging.packed(buf, span, False)
        else:
            copy = Landing(span)
        if not copy:
            self._copy = other = staging.host_copy(buf, _RECEIVED, _IRECV)
            self._spec = host.hold(other.spec, self._held)
            span.wait_for_source()
        elif reason:
            self._copy, self._spec = copy, copy.spec
            span.stream.wait_for(span.source)
        else:
            self._copy, self._spec, stream = copy, copy.spec, stream_of(span)
            with lock:
                self._after = channel.hub.courier.mark(stream)
        self._seconds = statistics.clock() - began

    def post(self, irecv: Function, source: int, tag: int) -> "Receive":
        self.source, self.tag = source, tag
        with lock:
            try:
                self._request = irecv(self._channel.comm, self._spec, source, tag)
            except Exception:
                self.close()
                raise
            self._channel.post(self)
            self._is_posted = True
        return self

    def adopt(self, request: MPI.Request, source: int, tag: int, status: MPI.Status) -> "Receive":
        """Take over a receive that has been posted under the lock. If it has completed, this is its status."""
        self.source, self.tag, self._request, self._is_posted = source, tag, request, True
        if not request:
            self._has_message, self.status = True, MPI.Status(status)
        self._channel.post(self)
        return self

    def take(self, irecv: Function, message: MPI.Message, announcement: Announcement) -> "Receive":
        """Receive a note that a probe has matched."""
        self._request, self._announcement = irecv(message, self._spec), announcement
        until(self.match)  # at once, and from then on the hub moves its bytes
        with lock:
            self.advance()
        return self

    def match(self) -> bool:
        if self._is_matched:
            return True
        if not self._has_message:
            try:
                if self._unpickles:
                    self._has_message, self.value = _unpickling_test(self._request, self.status)
                else:
                    self._has_message = _test(self._request, self.status)
            except Exception as error:
                self.error = error
            if not self._has_message and not self.error:
                return False
        if self._is_posted:
            if not self.error and self._channel.is_note(self.status):
                self._announcement = self._channel.announcement(self.status, self)
                if not self._announcement:
                    return False
            self._channel.unpost(self)
        self._is_matched = True
        return True

    def cancel(self) -> None:
        if self._request:
            _cancel(self._request)

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        if self._scratch and not self.error:
            places.give_back(self._scratch)
        self._copy = self._scratch = None
        if self._held:
            host.free(self._held)

    def _advance(self) -> bool:
        if not self._transfer:
            if not self.match():
                return False
            if self.error or not self._announcement or not self._announcement[0]:
                return not self._copy or self._unload()
            self._transfer = self._fetch(*self._announcement)
        if not self._channel.hub.courier.has_ended(self._transfer, flushes):
            return False
        span, nbytes = self._span, self._transfer.nbytes
        self.error = self.error or self._transfer.error
        if self._fetched is not None:
            if not self.error:
                host.unpack(self._fetched, self._spec)
            self._fetched = self._transfer = self._announcement = None
            return self._unload()
        assert span
        span.comes_through_host = False
        if isinstance(self._copy, Landing):
            self._copy.is_untouched = True
        if self._scratch:
            span.stream.queue(span.copy(self._scratch.ptr, nbytes, True))
            self.streams = (span.stream,)
        self._count(statistics.DIRECT, nbytes, "")
        return True

    def _fetch(self, nbytes: int, serial: int) -> Transfer:
        """Begin to read a note's bytes: into the array, into scratch on its GPU, or into host memory."""
        span, channel = self._span, self._channel
        room = span.nbytes if span else 0 if self._unpickles else host.nbytes(self._spec)
        self.status.Set_elements(MPI.BYTE, min(nbytes, room))
        array: Any
        if nbytes > room or not span or span.stream.gpu is not channel.hub.group.gpu:
            if nbytes > room:  # it is read all the same, since its sender may be waiting
                self.error = not_a_pickle() if self._unpickles else MPI.Exception(MPI.ERR_TRUNCATE)
            array = self._fetched = np.empty(nbytes, np.uint8)
            data = places.flat(array.ctypes.data, nbytes, False)
        elif nbytes == room and len(span.nests) == 1:
            array, data = self._array, span.whole or _describe(span)
        elif len(first := span.first(nbytes)) == 1:
            array, data = self._array, places.nested(span.address, first[0])
        else:
            array = self._scratch = places.take_scratch(span.stream.gpu, nbytes)
            data = places.flat(array.ptr, nbytes, True)
        return channel.hub.courier.receive(data, array, channel.peers[self.status.source], serial, self._after)

    def _unload(self) -> bool:
        """Copy to the GPU what has come to the host."""
        if not self._copy or self.error:
            return True
        if self._after and not self._channel.hub.courier.has_passed(self._after):
            return False
        if stream := self._copy.unload(self.status):
            self.streams = (stream,)
        self._count(statistics.STAGED, staging.arrived(self.status), self._reason or FROM_HOST)
        return True

    def _count(self, route: str, nbytes: int, reason: str) -> None:
        statistics.record(self._label[0], route, nbytes, statistics.clock() - self._seconds, reason, self._label[1])


def not_a_pickle() -> Error:
    return Error("a GPU array that was sent on a direct communicator cannot be received as a pickle; use Recv")


def _describe(span: Span) -> Bytes:
    span.whole = places.nested(span.address, span.nests[0])
    return span.whole


def stream_of(span: Span) -> int:
    """Return a stream on which new work comes after that on a message's array."""
    if span.source:
        return span.source()
    span.wait_for_source()
    return span.stream.handle
