"""A lock and a count that the processes on one simulated GPU share.

Both are advisory locks on bytes of the null device, at an offset that stands for the GPU. So there is no file
to remove, and a process that is killed lets go of all that it held.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import struct
import threading

from .config import host_name
from .state import node

_RANGE = struct.Struct("hhqqi4x")  # struct flock
_BYTES_PER_PROCESS = 1 << 9  # the lock is at process 0, and a count is the length of a range
_BYTES_PER_GPU = _BYTES_PER_PROCESS << 22

_fd = os.open(os.devnull, os.O_RDWR)
_threads = threading.Lock()  # they share the descriptor, and so its locks


@functools.cache
def _base(gpu):
    digest = hashlib.blake2b(f"{node.name}/{host_name()}/{gpu}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) * _BYTES_PER_GPU


def _control(command, kind, gpu, start, length):
    return fcntl.fcntl(_fd, command, _RANGE.pack(kind, os.SEEK_SET, _base(gpu) + start, length, 0))


@contextlib.contextmanager
def exclusive(gpu):
    """Keep out every other thread and process on a GPU."""
    with _threads:
        _control(fcntl.F_OFD_SETLKW, fcntl.F_WRLCK, gpu, 0, 1)
        try:
            yield
        finally:
            _control(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, gpu, 0, 1)


def hold(gpu, count):
    """Set this process's count. Call it under `exclusive`."""
    assert count < _BYTES_PER_PROCESS
    start = os.getpid() * _BYTES_PER_PROCESS
    _control(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, gpu, start + count, _BYTES_PER_PROCESS - count)
    if count:
        _control(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, gpu, start, count)


def held_by_others(gpu, start=_BYTES_PER_PROCESS, end=_BYTES_PER_GPU):
    """Return the sum of the other processes' counts."""
    if start >= end:
        return 0
    kind, _, at, length, _ = _RANGE.unpack(_control(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, gpu, start, end - start))
    if kind == fcntl.F_UNLCK:
        return 0
    at -= _base(gpu)
    return length + held_by_others(gpu, start, at) + held_by_others(gpu, at + _BYTES_PER_PROCESS, end)


def _after_fork():
    """Take a descriptor of the child's own: the parent's would keep its locks after its death."""
    global _fd, _threads
    os.close(_fd)
    _fd, _threads = os.open(os.devnull, os.O_RDWR), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
