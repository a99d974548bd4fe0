"""Streams, each run by a thread of its own, and their capture into graphs.

Streams may share a hardware queue. Their work still overlaps, but none passes a wait that was queued before it.
"""

import ctypes
import gc
import itertools
import queue
import threading
import traceback
import weakref

from . import devices
from .state import Refused, api, blocking_call, lock, node, violation

LEGACY, PER_THREAD = 1, 2
THREAD_NAME = "simnode stream"
GLOBAL, THREAD_LOCAL, RELAXED = range(3)

handles = itertools.count(0x5000, 16)
_free_handles = []
streams = {}  # by handle; default streams by context and thread
_graphs = {}
_captures = []
_user_objects, _retained = {}, {}
_thread = threading.local()


class Work:
    """One queued operation. It starts when those in `after` are done."""

    def __init__(self, run, regions, after):
        self.run, self.regions, self.after = run, regions, after
        self.started = self.done = False
        self._gate = threading.Event()
        for region in regions:
            region.users.add(self)

    def wait(self, timeout=None):
        return self.done or self._gate.wait(timeout)

    def execute(self):
        for earlier in self.after:
            earlier.wait()
        self.started = True
        try:
            if not all(region.mapped for region in self.regions):
                violation("queued work ran after its memory was unmapped")
            if self.run:
                self.run()
        except Exception:
            violation(f"queued work failed:\n{traceback.format_exc()}")
        for region in self.regions:
            region.users.discard(self)
        self.run, self.regions, self.after = None, (), ()
        self.done = True
        self._gate.set()


class UserObject:
    """Its function is called once no graph, executable or launch has it."""

    def __init__(self, address, destroy):
        weakref.finalize(self, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy), address).atexit = False


class Capture:
    """Operations in the order of their calls, which is one of the orders that a graph allows."""

    def __init__(self, origin, mode):
        self.streams, self.mode, self.thread = [origin], mode, threading.get_ident()
        self.operations, self.spoiled, self.graph = [], False, next(handles)
        _graphs[self.graph] = self.operations

    def refuse(self, what, status="STREAM_CAPTURE_UNSUPPORTED"):
        self.spoiled = True
        return violation(f"{what} during stream capture", status)


class Stream:
    def __init__(self, context, *, blocking=True, legacy=False):
        self.context, self.blocking, self.legacy = context, blocking, legacy
        self.last = self.capture = self._thread = None
        self._queue, self._number = queue.SimpleQueue(), next(context.stream_numbers)

    def implied(self):
        """Return the other streams that this one waits for without being told."""
        if not self.blocking:
            return []
        others = [each for each in of(self.context) if each.blocking and each.legacy != self.legacy]
        for other in others:
            if other.capture:
                raise other.capture.refuse("the legacy stream was used", "STREAM_CAPTURE_IMPLICIT")
        return others

    def submit(self, run, regions=(), after=(), resolve=None):
        """A kernel node holds only addresses, which `resolve` looks up anew. A copy node holds its memory."""
        with lock:
            if self.capture:
                self.capture.operations.append((run, regions, resolve))
                return None
            after = [*after, *self.context.awaited, *_unfinished(self.implied())]
            self.last = Work(run, regions, after)
            if node.queues:
                self._share_queue(self.last, waits=bool(after) or hasattr(run, "waits"))
            self._queue.put(self.last)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
                collecting = gc.isenabled()
                gc.disable()  # a finaliser in the starting thread would wait for the lock
                try:
                    self._thread.start()
                except RuntimeError:  # the interpreter is shutting down
                    self._thread = None
                    self._queue.get().execute()
                finally:
                    if collecting:
                        gc.enable()
            return self.last

    def unfinished(self):
        if self.capture:
            raise self.capture.refuse("a stream was queried or synchronized")
        return _unfinished([self, *(self.implied() if self.legacy else ())])

    def end(self):
        self._queue.put(None)

    def _share_queue(self, work, waits):
        last_waits, number = self.context.last_waits, self._number % node.queues
        if number in last_waits:
            work.after.append(last_waits[number])
        if waits:
            last_waits[number] = work

    def _serve(self):
        for work in iter(self._queue.get, None):
            work.execute()


def _unfinished(some):
    return [stream.last for stream in some if stream.last and not stream.last.done]


def of(context):
    return [stream for stream in list(streams.values()) if stream.context is context]


def find(handle):
    handle = handle or LEGACY
    if handle in (LEGACY, PER_THREAD):
        context = devices.current()
        key = context, handle == PER_THREAD and threading.get_ident()
        return streams.get(key) or streams.setdefault(key, Stream(context, legacy=handle == LEGACY))
    if handle not in streams:
        raise violation(f"{handle:#x} is not a stream", "INVALID_HANDLE")
    return streams[handle]


def for_work(handle):
    """Return a stream to queue work on, once no other thread is in a blocking call."""
    stream = find(handle)
    devices.current(stream.context)
    with blocking_call:
        return stream


def forbid_in_capture(what):
    """Refuse a call if the thread's own mode and that of a capture both forbid it."""
    mode = getattr(_thread, "mode", GLOBAL)
    for capture in list(_captures):
        is_own = capture.thread == threading.get_ident()
        if RELAXED not in (mode, capture.mode) and (is_own or mode == capture.mode == GLOBAL):
            raise capture.refuse(what)


def drain(context):
    for work in _unfinished(of(context)):
        work.wait()


def drain_to_free(context):
    """Wait for all of a context's work, as a free or an unmap does. That can deadlock."""
    with blocking_call:
        drain(context)


@api("CUstream")
def cuStreamCreate(flags):
    """As on a GPU, it gets the handle of the last that was destroyed."""
    stream = Stream(devices.current(), blocking=not flags & 1)
    with lock:
        stream.identity = next(handles)
        handle = _free_handles.pop() if _free_handles else stream.identity
        streams[handle] = stream
    return handle


@api()
def cuStreamDestroy(handle):
    """Its work goes on, and the context still waits for it."""
    stream = find(handle)
    with lock:
        del streams[handle]
        _free_handles.append(handle)
        if _unfinished([stream]):
            streams[stream] = stream
            stream.submit(lambda: streams.pop(stream))
        stream.end()


@api("CUcontext")
def cuStreamGetCtx(handle):
    return find(handle).context.handle


@api()
def cuStreamGetId(handle):
    return find(handle).identity


@api()
def cuStreamGetFlags(handle):
    return int(not find(handle).blocking)


@api()
def cuStreamQuery(handle):
    if find(handle).unfinished():
        raise Refused("NOT_READY")


@api()
def cuStreamSynchronize(handle):
    for work in find(handle).unfinished():
        work.wait()


@api()
def cuCtxSynchronize():
    for stream in of(devices.current()):
        if stream.capture:
            raise stream.capture.refuse("the context was synchronized")
    drain(devices.current())


@api("CUstreamCaptureStatus")
def cuStreamIsCapturing(handle):
    stream = find(handle)
    if stream.legacy and any(each.capture and each.blocking for each in of(stream.context)):
        raise Refused("STREAM_CAPTURE_IMPLICIT")
    return 1 + stream.capture.spoiled if stream.capture else 0


@api("CUstreamCaptureMode")
def cuThreadExchangeStreamCaptureMode(mode=GLOBAL):
    """Set the calling thread's mode, and return the one before."""
    before, _thread.mode = getattr(_thread, "mode", GLOBAL), int(mode)
    return before


@api()
def cuStreamBeginCapture(handle, mode):
    stream = find(handle)
    if stream.legacy or stream.capture:
        raise Refused("STREAM_CAPTURE_UNSUPPORTED" if stream.legacy else "ILLEGAL_STATE")
    stream.capture = Capture(stream, int(mode))
    _captures.append(stream.capture)


@api("CUgraph")
def cuStreamEndCapture(handle):
    capture = find(handle).capture
    if capture is None:
        raise Refused("ILLEGAL_STATE")
    _captures.remove(capture)
    for stream in capture.streams:
        stream.capture = None
    if capture.spoiled:
        cuGraphDestroy(capture.graph)
        raise Refused("STREAM_CAPTURE_INVALIDATED")
    return capture.graph


@api("CUstreamCaptureStatus")
def cuStreamGetCaptureInfo(handle):
    capture = find(handle).capture
    return (1 + capture.spoiled, capture.graph, capture.graph, [], 0) if capture else (0, 0, 0, [], 0)


@api("CUuserObject")
def cuUserObjectCreate(address, destroy, references, flags):
    _user_objects[handle := next(handles)] = UserObject(address, destroy)
    return handle


@api()
def cuGraphRetainUserObject(graph, handle, references, flags):
    _retained.setdefault(graph, []).append(_user_objects.pop(handle))


@api("CUgraphExec")
def cuGraphInstantiate(graph, flags):
    executable = next(handles)
    _graphs[executable], _retained[executable] = _graphs[graph], list(_retained.get(graph, ()))
    return executable


@api()
def cuGraphLaunch(executable, handle):
    stream = for_work(handle)
    for run, regions, resolve in _graphs[executable]:
        if resolve and not all(region.mapped for region in regions):
            run, regions = resolve()
        stream.submit(run, regions, resolve=resolve)
    if retained := list(_retained.get(executable, ())):
        stream.submit(retained.clear)


@api()
def cuGraphDestroy(graph):
    del _graphs[graph]
    _retained.pop(graph, None)


@api()
def cuGraphExecDestroy(executable):
    del _graphs[executable]
    _retained.pop(executable, None)
