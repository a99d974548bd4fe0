"""Memory, pools and allocators, as in cupy.cuda.memory."""

import collections
import contextlib
import gc
import threading
import weakref

from tests.simnode import addresses, memory, pointers, streams

from ._arena import Arena, Chunk
from ._execution import Device, _context, get_current_stream
from .runtime import CUDARuntimeError, _translated, errorMemoryAllocation, getDevice

_SMALL, _BLOCK, _UNIT = 1 << 19, 2 << 20, 512


class _Thread(threading.local):
    def __init__(self):
        self.allocator = []


_thread = _Thread()


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes).")


class BaseMemory:
    def __init__(self, ptr, size, device_id):
        self.ptr, self.size, self.device_id = ptr, size, device_id


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0 and ptr:
            region = addresses.regions.find(memory.device_address(ptr))
            if region is None:
                raise CUDARuntimeError(1)
            device_id = pointers.ordinal_of(region)
        super().__init__(ptr, size, getDevice() if device_id < 0 else device_id)
        self._owner = owner


class Memory(BaseMemory):
    """Memory that really is freed with its last array."""

    _allocate = staticmethod(memory.cuMemAlloc)

    def __init__(self, size):
        device = _context().ordinal
        with _translated():
            super().__init__(self._allocate(size) if size else 0, size, device)
        if size:
            weakref.finalize(self, _free, device, self.ptr).atexit = False


class ManagedMemory(Memory):
    _allocate = staticmethod(lambda size: memory.cuMemAllocManaged(size, 1))


class MemoryAsync(Memory):
    _allocate = staticmethod(lambda size: memory.cuMemAllocAsync(size, get_current_stream().ptr))


def _free(device, address):
    if threading.current_thread().name == streams.THREAD_NAME:  # a collection there must not wait for itself
        threading.Thread(target=_free, args=(device, address), daemon=True).start()
        return
    with Device(device):
        memory.cuMemFree(address)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @property
    def device(self):
        return Device(self.device_id)


class PooledMemory(BaseMemory):
    pass


class MemoryPool:
    """Freed memory is split, merged and used again, on the same stream only.

    Without an allocator, small arrays share an allocation of 2 MiB, as they share one of the real driver's pages.
    """

    def __init__(self, allocator=None):
        self._allocator = allocator
        self._arenas = collections.defaultdict(Arena)  # by device and stream
        self._used = collections.Counter()  # by device
        self._limits = collections.Counter()  # by device; 0 is none
        self._dropped = collections.deque()  # a finaliser may run while the lock is held
        self._lock = threading.RLock()

    def malloc(self, size):
        device, size = _context().ordinal, -(-size // _UNIT) * _UNIT
        if not size:
            return _malloc(0)
        key = device, get_current_stream().ptr
        with self._up_to_date():
            chunk = self._arenas[key].take(size)
        if chunk is None:
            whole = _BLOCK if self._allocator is None and size <= _SMALL else size
            chunk = Chunk(self._allocate(whole), 0, whole)
        with self._lock:
            self._arenas[key].split(chunk, size)
            self._used[device] += size
        piece = PooledMemory(chunk.mem.ptr + chunk.offset, size, device)
        weakref.finalize(piece, self._dropped.append, (key, chunk)).atexit = False
        return MemoryPointer(piece, 0)

    def free_all_blocks(self, stream=None):
        with self._up_to_date():
            chunks = [chunk for arena in self._own_arenas(stream) for chunk in arena.take_whole()]
        for chunk in chunks:
            chunk.mem = None  # outside the lock, because freeing waits for the GPU

    def set_limit(self, size):
        self._limits[getDevice()] = size

    def used_bytes(self):
        with self._up_to_date():
            return self._used[getDevice()]

    def free_bytes(self):
        with self._up_to_date():
            return sum(chunk.size for arena in self._own_arenas() for chunk in arena.free)

    def total_bytes(self):
        return self.used_bytes() + self.free_bytes()

    def _own_arenas(self, stream=None):
        return [
            arena
            for (device, handle), arena in self._arenas.items()
            if device == getDevice() and (stream is None or stream.ptr == handle)
        ]

    @contextlib.contextmanager
    def _up_to_date(self):
        with self._lock:
            while self._dropped:
                key, chunk = self._dropped.popleft()
                self._used[key[0]] -= chunk.size
                self._arenas[key].give_back(chunk)
            yield

    def _allocate(self, size):
        """Try three times: at once, without the free blocks, and after a collection. Any offset is ignored."""
        for attempt in range(3):
            if attempt == 2:
                gc.collect()
            if attempt:
                self.free_all_blocks()
            if (limit := self._limits[getDevice()]) and self.total_bytes() + size > limit:
                continue
            try:
                return (self._allocator or _malloc)(size).mem
            except CUDARuntimeError as error:
                if error.status != errorMemoryAllocation:
                    raise
        raise OutOfMemoryError(size, self.total_bytes())


def _malloc(size):
    return MemoryPointer(Memory(size), 0)


def malloc_managed(size):
    return MemoryPointer(ManagedMemory(size), 0)


def malloc_async(size):
    return MemoryPointer(MemoryAsync(size), 0)


default_pool = MemoryPool()
_allocator = default_pool.malloc


def set_allocator(allocator=None):
    global _allocator
    _allocator = allocator or _malloc


@contextlib.contextmanager
def using_allocator(allocator=None):
    _thread.allocator.append(allocator or _malloc)
    try:
        yield
    finally:
        _thread.allocator.pop()


def get_allocator():
    return _thread.allocator[-1] if _thread.allocator else _allocator


def alloc(size):
    return get_allocator()(size)
