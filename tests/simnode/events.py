"""Events, within a process and between processes."""

import ctypes

from . import devices, links, streams
from .pages import Block
from .state import Refused, api, as_wait, poll, violation

_DISABLE_TIMING, _INTERPROCESS = 2, 4
_MARK = b"simevent"
_RECORDED, _COMPLETED, _DESTROYED = 1, 2, 3  # words of the header

events = {}


class _All:
    """Several pieces of work as one."""

    def __init__(self, works):
        self._works = works

    @property
    def done(self):
        return all(work.done for work in self._works)

    def wait(self):
        for work in self._works:
            work.wait()


class Event:
    def __init__(self, context, timed):
        self.context, self.timed = context, timed
        self.work = self.capture = self.time = None

    def record(self, stream):
        self.capture, self.time = stream.capture, links.seconds if self.timed else None
        self.work = stream.submit(None)

    def hold(self, stream):
        if self.capture and self.capture.streams[0].capture is self.capture:
            if stream.legacy or stream.capture not in (None, self.capture):
                raise self.capture.refuse("a stream that cannot join waited", "STREAM_CAPTURE_IMPLICIT")
            stream.capture = self.capture
            self.capture.streams.append(stream)
        elif self.work and stream.capture:
            raise stream.capture.refuse("an event from outside was awaited", "STREAM_CAPTURE_ISOLATION")
        elif self.work:
            stream.submit(None, after=[self.work])

    def test(self):
        """Return a test of whether the latest record so far has happened."""
        if self.capture:
            raise self.capture.refuse("a captured event was queried", "CAPTURED_EVENT")
        work = self.work
        return lambda: work is None or work.done

    def destroy(self):
        pass


class SharedEvent:
    def __init__(self, context, block, *, owned):
        self.context, self.block, self.owned, self.work = context, block, owned, None

    def record(self, stream):
        header = self._header()
        header[_RECORDED] += 1
        ticket = header[_RECORDED]

        def complete():
            header[_COMPLETED] = max(header[_COMPLETED], ticket)

        self.work = stream.submit(complete)

    def hold(self, stream):
        happened = self.test()
        stream.submit(as_wait(lambda: poll(happened)))

    def test(self):
        header, block = self._header(), self.block
        ticket = header[_RECORDED]
        return lambda: header[_COMPLETED] >= ticket or not block.alive

    def destroy(self):
        if self.owned:
            self.block.header[_DESTROYED] = 1
            if self.block.header[_COMPLETED] >= self.block.header[_RECORDED]:
                self.block.discard()

    def _header(self):
        if not self.block.alive or self.block.header[_DESTROYED]:
            raise violation("an event was used after its exporter destroyed it", "INVALID_HANDLE")
        return self.block.header


def _find(handle):
    if handle not in events:
        raise violation(f"{handle:#x} is not an event", "INVALID_HANDLE")
    return events[handle]


def _add(event):
    handle = next(streams.handles)
    events[handle] = event
    return handle


@api("CUevent")
def cuEventCreate(flags):
    context = devices.current()
    if not flags & _INTERPROCESS:
        return _add(Event(context, timed=not flags & _DISABLE_TIMING))
    if not flags & _DISABLE_TIMING:
        raise Refused("INVALID_VALUE")
    return _add(SharedEvent(context, Block.create(_MARK, 0, context.gpu), owned=True))


@api()
def cuEventDestroy(handle):
    _find(handle).destroy()
    del events[handle]


@api()
def cuEventRecord(handle, stream):
    event, stream = _find(handle), streams.for_work(stream)
    devices.current(event.context)
    event.record(stream)


@api()
def cuCtxRecordEvent(context, handle):
    event = _find(handle)
    if int(context) != int(event.context.handle):
        raise Refused("INVALID_HANDLE")
    every = streams.of(event.context)
    for stream in every:
        if stream.capture:
            raise stream.capture.refuse("an event was recorded on the context")
    event.capture, event.work = None, _All([*event.context.awaited, *(each.last for each in every if each.last)])


@api()
def cuCtxWaitEvent(handle, event):
    context = devices.by_handle(handle)
    context.awaited = [work for work in (*context.awaited, _find(event).work) if work and not work.done]


@api()
def cuStreamWaitEvent(stream, handle, flags):
    _find(handle).hold(streams.for_work(stream))


@api()
def cuEventQuery(handle):
    streams.forbid_in_capture("an event was queried")
    if not _find(handle).test()():
        raise Refused("NOT_READY")


@api()
def cuEventElapsedTime(first, then):
    first, then = _find(first), _find(then)
    if first.time is None or then.time is None:
        raise Refused("INVALID_HANDLE")
    if not (first.test()() and then.test()()):
        raise Refused("NOT_READY")
    return 1000 * (then.time - first.time)


@api("CUipcEventHandle")
def cuIpcGetEventHandle(handle):
    event = _find(handle)
    if not getattr(event, "owned", False):
        raise Refused("INVALID_VALUE")
    return event.block.token


@api("CUevent")
def cuIpcOpenEventHandle(handle):
    context = devices.current()
    with Block.open(_MARK, ctypes.string_at(handle.getPtr(), 64)) as block:
        if devices.denied(block.gpu):
            raise Refused("INVALID_VALUE")
        if block.gpu != context.gpu and not devices.connected(context.gpu, block.gpu):
            raise Refused("PEER_ACCESS_UNSUPPORTED")
        return _add(SharedEvent(context, block, owned=False))
