"""The host pages behind simulated memory. They belong to no file, so nothing outlives a process."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import struct
import weakref
import zlib

import numpy as np

from .config import host_name
from .state import Refused, lock, violation

PAGE = mmap.PAGESIZE
HOST = zlib.crc32(host_name().encode())
_TOKEN = struct.Struct("<8s7Q")  # mark, host, process, descriptor, offset, size, stamp, GPU
_NO_RESERVE, _MAY_MOVE, _FAILED = 0x4000, 1, (1 << 64) - 1

_libc = ctypes.CDLL(None, use_errno=True)
_word, _int = ctypes.c_uint64, ctypes.c_int
_libc.mmap.restype = _libc.mremap.restype = _word
_libc.mmap.argtypes = _word, _word, _int, _int, _int, _word
_libc.mremap.argtypes = _word, _word, _word, _int
_libc.munmap.argtypes = _word, _word
_libc.madvise.argtypes = _libc.msync.argtypes = _word, _word, _int


def round_up(size, unit=PAGE):
    return -(-size // unit) * unit


def at(address, size):
    """Return the bytes at a host address."""
    holder = _Holder()
    holder.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(holder)


class _Holder:
    pass


def _owning(address, size):
    if address == _FAILED:
        raise Refused("OUT_OF_MEMORY")
    pages = at(address, size)
    weakref.finalize(pages.base, _libc.munmap, address, size).atexit = False
    return pages


def reserve(size):
    """Return addresses that the CPU cannot touch."""
    return _libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE, -1, 0)


def map_file(fd, offset, size):
    return _owning(_libc.mmap(0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset), size)


def pin(address, size):
    """Return host memory by a mapping of its own where it is shared, so that a munmap cannot crash us."""
    twin = _libc.mremap(address, 0, size, _MAY_MOVE)
    return at(address, size) if twin == _FAILED else _owning(twin, size)


def is_mapped(address, size):
    return _libc.msync(address - address % PAGE, size + address % PAGE, 1) == 0


def memfd(name):
    """Return a new file in memory. Python from conda-forge has no call for that."""
    if (fd := _libc.memfd_create(name.encode(), 1)) < 0:  # MFD_CLOEXEC
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class _Arena:
    """One sparse file for the whole process. Offsets are never used again."""

    def __init__(self):
        self.fd, self.end = memfd("simnode"), 0
        self.stamp = int.from_bytes(os.urandom(7)) + 1

    def cut(self, size):
        with lock:
            offset, self.end = self.end, self.end + size
            os.ftruncate(self.fd, self.end)
            return offset


arena = functools.cache(_Arena)


class Block:
    """Pages that another process can open by a token: a header page, then the data.

    The header's first word is the owner's stamp while the block lives. The others are the user's.
    """

    def __init__(self, pages, size, stamp, gpu):
        self.pages, self.stamp, self.gpu = pages, stamp, gpu
        self.header, self.data = pages[:PAGE].view(np.uint64), pages[PAGE : PAGE + size]

    @classmethod
    def create(cls, mark, size, gpu):
        file, span = arena(), PAGE + round_up(size)
        offset = file.cut(span)
        block = cls(map_file(file.fd, offset, span), size, file.stamp, gpu)
        block.header[0] = file.stamp
        block.token = _TOKEN.pack(mark, HOST, os.getpid(), file.fd, offset, size, file.stamp, gpu)
        return block

    @classmethod
    @contextlib.contextmanager
    def open(cls, mark, token):
        """Map a block, and keep other importers out until the body ends."""
        found, host, process, fd, offset, size, stamp, gpu = _TOKEN.unpack(token)
        if found != mark:
            raise Refused("INVALID_VALUE")
        if host != HOST:
            raise violation("a handle from another node was opened", "INVALID_VALUE")
        if process == os.getpid():
            raise violation("a process opened its own handle", "INVALID_CONTEXT")
        try:
            fd = os.open(f"/proc/{process}/fd/{fd}", os.O_RDWR)
        except OSError:
            raise Refused("INVALID_VALUE") from None
        try:
            span = PAGE + round_up(size)
            if os.fstat(fd).st_size < offset + span:
                raise Refused("INVALID_VALUE")
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                yield cls(map_file(fd, offset, span), size, stamp, gpu)
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # the mapping would keep the lock
        finally:
            os.close(fd)

    @property
    def alive(self):
        return self.header[0] == self.stamp

    def discard(self):
        """Give the pages back; they read as zeros from now on."""
        _libc.madvise(self.pages.ctypes.data, self.pages.size, mmap.MADV_REMOVE)
