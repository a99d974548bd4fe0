"""Host memory that processes share by descriptor. It has no name, so nothing can outlive the job."""

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Callable, Sequence

from . import numa

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_NAME = "mpigpushare"
_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value


class Segment:
    """A mapping, which lasts as long as any slice of `bytes`. Unlike an mmap object it holds no descriptor."""

    def __init__(self, fd: int) -> None:
        self.size = os.fstat(fd).st_size
        # The file is laid over an anonymous mmap object, which unmaps both when it dies. A finaliser written in
        # Python would swallow a Ctrl-C that landed in it.
        owner = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        content = (ctypes.c_ubyte * self.size).from_buffer(owner)
        self.address = ctypes.addressof(content)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(self.address, self.size, access, flags, fd, 0) == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), f"cannot map {self.size} bytes of shared host memory")
        self.bytes = memoryview(content).cast("B")


def memfd(name: str) -> int:
    """Return a new file in memory. A Python that is built for an old glibc, as conda-forge's is, has no such call."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def create(nbytes: int, reserved: int | None = None, numa_nodes: Sequence[int | None] = ()) -> tuple[Segment, int]:
    """Return zeroed whole pages and their descriptor.

    All are reserved, or so many bytes at the start. That makes a shortage an error, not a SIGBUS. Equal parts
    go to the `numa_nodes`, if there is room on those.
    """
    size = round_up(max(nbytes, 1), mmap.PAGESIZE)
    reserved = size if reserved is None else reserved
    fd = memfd(_NAME)
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, size)
        if reserved > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # trying would only wake the OOM killer
            raise MemoryError(f"{nbytes} bytes of shared host memory are more than this node has")
        pages = Segment(fd)
        numa.spread(pages.address, nbytes, numa_nodes)
        if reserved:
            try:
                os.posix_fallocate(fd, 0, reserved)
            except OSError as error:
                raise MemoryError(f"no room for {reserved} bytes of shared host memory: {error.strerror}") from None
        return pages, fd
    except BaseException:
        os.close(fd)
        raise


def adopt(fd: int) -> Segment:
    """Map a descriptor and close it."""
    try:
        return Segment(fd)
    finally:
        os.close(fd)


def reopen(pid: int, fd: int) -> int | None:
    """Return a new descriptor of a segment that a process has open, if it is one and /proc allows that."""
    path = f"/proc/{pid}/fd/{fd}"
    try:
        return os.open(path, os.O_RDWR) if os.readlink(path).startswith(f"/memfd:{_NAME} ") else None
    except OSError:
        return None


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _find_fence() -> Callable[[], object]:
    try:
        thread_fence = ctypes.PyDLL("libatomic.so.1").atomic_thread_fence
    except (OSError, AttributeError):
        return _fence_by_lock
    return lambda: thread_fence(5)  # memory_order_seq_cst


def _fence_by_lock() -> None:
    """Fence with a POSIX lock: a release and then an acquire let nothing pass in either direction."""
    lock = threading.Lock()
    with lock:
        pass
    with lock:
        pass


#: Order this thread's loads and stores, which Python does not promise and Arm does not give.
fence = _find_fence()
#: A fence for publishing and consuming, which need not keep a load behind a store. x86 orders those by itself.
handoff_fence: Callable[[], object] = (lambda: None) if platform.machine() == "x86_64" else fence
