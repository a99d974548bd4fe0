"""Streams that the program is capturing, and the lives of their graphs."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator

from ..errors import Error
from . import driver

_NO_DESTRUCTOR_SYNC = _MOVE = _ACTIVE = 1
_SEMAPHORE_BYTES = 32

_libc = ctypes.CDLL(None)
#: The driver may post these after the interpreter has ended.
_unposted: dict[int, object] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unposted))


class _Thread(threading.local):
    #: Whether it is adding a call to a graph. It may then use a stream that is being captured, and may not wait for
    #: the GPU, which would spoil the graph.
    is_adding = False


thread = _Thread()


@contextlib.contextmanager
def adding() -> Iterator[None]:
    """Have this thread add a call to a graph, for which it may allocate and map."""
    thread.is_adding = True
    try:
        with relaxed():
            yield
    finally:
        thread.is_adding = False


def relax() -> object:
    """Allow this thread the calls that a capture forbids only because they would not be replayed. Return its last mode.

    This needs no context.
    """
    mode = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return driver.call("cuThreadExchangeStreamCaptureMode", mode)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    before = relax()
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", before)


def of_stream(stream: int) -> tuple[int, int]:
    """Return the number of a stream's capture, which no other has, and its graph."""
    status, number, graph, *_ = driver.call("cuStreamGetCaptureInfo", stream)
    if int(status) != _ACTIVE:
        raise Error("an earlier CUDA call has spoilt the capture of this stream")
    return int(number), int(graph)


def destruction_test(graph: int) -> Callable[[], bool]:
    """Return what says whether a graph, all its executables and their launches are gone. It does not call CUDA."""
    semaphore, value = ctypes.create_string_buffer(_SEMAPHORE_BYTES), ctypes.c_int()
    _libc.sem_init(semaphore, 0, 0)
    post = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
    token = driver.call("cuUserObjectCreate", ctypes.addressof(semaphore), post, 1, _NO_DESTRUCTOR_SYNC)
    driver.call("cuGraphRetainUserObject", graph, token, 1, _MOVE)
    _unposted[id(semaphore)] = semaphore

    def is_gone() -> bool:
        _libc.sem_getvalue(semaphore, ctypes.byref(value))
        if value.value:
            _unposted.pop(id(semaphore), None)
        return bool(value.value)

    return is_gone
