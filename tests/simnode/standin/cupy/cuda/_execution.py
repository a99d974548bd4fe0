"""Devices, streams and graphs."""

import threading
import weakref

from tests.simnode import devices, streams

from .runtime import _initialize, getDevice


class _Thread(threading.local):
    def __init__(self):
        self.streams, self.outer = {}, []


_thread = _Thread()


def _context():
    """As in the CUDA runtime, the first call that needs a context takes device 0's."""
    if devices.current_or_none() is None:
        Device(0).use()
    return devices.current()


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def use(self):
        _initialize()
        devices.cuCtxSetCurrent(devices.primary(self.id).handle)
        return self

    def __enter__(self):
        _initialize()
        devices.cuCtxPushCurrent(devices.primary(self.id).handle)
        return self

    def __exit__(self, *error):
        devices.cuCtxPopCurrent()


class ExternalStream:
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, ExternalStream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def use(self):
        _thread.streams[getDevice()] = self
        return self

    def __enter__(self):
        _thread.outer.append((getDevice(), get_current_stream()))
        return self.use()

    def __exit__(self, *error):
        device, stream = _thread.outer.pop()
        _thread.streams[device] = stream

    @property
    def done(self):
        _context()
        return not streams.find(self.ptr).unfinished()

    def synchronize(self):
        _context()
        streams.cuStreamSynchronize(self.ptr)

    def begin_capture(self, mode=None):
        streams.cuStreamBeginCapture(self.ptr, streams.RELAXED if mode is None else mode)

    def end_capture(self):
        return Graph(streams.cuStreamEndCapture(self.ptr))


class Stream(ExternalStream):
    def __init__(self, null=False, non_blocking=False):
        if null:
            super().__init__(0)
            return
        device = _context().ordinal
        super().__init__(streams.cuStreamCreate(int(non_blocking)), device)
        weakref.finalize(self, streams.cuStreamDestroy, self.ptr).atexit = False


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return _thread.streams.get(getDevice() if device_id == -1 else device_id, Stream.null)


class Graph:
    def __init__(self, graph):
        self.graph = graph
        weakref.finalize(self, streams.cuGraphDestroy, graph).atexit = False

    def launch(self, stream=None):
        streams.cuGraphLaunch(self.graph, (stream or get_current_stream()).ptr)
