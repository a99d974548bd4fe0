"""Devices, streams, graphs and memory, as in cupy.cuda."""

import collections
import contextlib
import threading
import types
import weakref

from tests.simnode import addresses, bindings, devices, memory, pointers, state, streams  # noqa: F401

_SMALL, _BLOCK, _UNIT = 1 << 19, 2 << 20, 512
CUDARuntimeError = state.Refused


class _Thread(threading.local):
    def __init__(self):
        self.streams, self.outer, self.allocator = {}, [], []


_thread = _Thread()


def _initialize():
    if not state.node.driver:
        raise CUDARuntimeError("INSUFFICIENT_DRIVER")
    devices.cuInit(0)


def _device_id():
    _initialize()
    context = devices.current_or_none()
    return context.ordinal if context else 0


def _context():
    """As in the CUDA runtime, the first call that needs a context takes device 0's."""
    if devices.current_or_none() is None:
        Device(0).use()
    return devices.current()


def _device_count():
    _initialize()
    return len(devices.visible)


class Device:
    def __init__(self, device=None):
        self.id = _device_id() if device is None else int(device)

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
        _thread.streams[_device_id()] = self
        return self

    def __enter__(self):
        _thread.outer.append((_device_id(), get_current_stream()))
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
    return _thread.streams.get(_device_id() if device_id == -1 else device_id, Stream.null)


class Graph:
    def __init__(self, graph):
        self.graph = graph
        weakref.finalize(self, streams.cuGraphDestroy, graph).atexit = False

    def launch(self, stream=None):
        streams.cuGraphLaunch(self.graph, (stream or get_current_stream()).ptr)


class BaseMemory:
    def __init__(self, ptr, size, device_id):
        self.ptr, self.size, self.device_id = ptr, size, device_id


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0 and ptr:
            region = addresses.regions.find(memory.device_address(ptr))
            if region is None:
                raise CUDARuntimeError("INVALID_VALUE")
            device_id = pointers.ordinal_of(region)
        super().__init__(ptr, size, _device_id() if device_id < 0 else device_id)
        self._owner = owner


class Memory(BaseMemory):
    """Memory that really is freed with its last array."""

    _allocate = staticmethod(memory.cuMemAlloc)

    def __init__(self, size):
        device = _context().ordinal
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
    """Small arrays are cut from shared blocks. A freed piece is used again on the same stream only."""

    def __init__(self, allocator=None):
        self._allocator = allocator or _malloc
        self._spare = collections.defaultdict(list)  # (block, offset) by device, stream and size
        self._rest = {}  # the uncut end of a block, by device

    def malloc(self, size):
        device, size = _context().ordinal, -(-size // _UNIT) * _UNIT
        if not size:
            return _malloc(0)
        spare = self._spare[device, get_current_stream().ptr, size]
        block, offset = spare.pop() if spare else self._cut(device, size)
        piece = PooledMemory(block.ptr + offset, size, device)
        weakref.finalize(piece, self._take_back, (device, get_current_stream().ptr, size), block, offset)
        return MemoryPointer(piece, 0)

    def _take_back(self, key, block, offset):
        self._spare[key].append((block, offset))

    def _cut(self, device, size):
        if size > _SMALL:
            return self._allocator(size).mem, 0
        block, offset = self._rest.get(device, (None, _BLOCK))
        if offset + size > _BLOCK:
            block, offset = self._allocator(_BLOCK).mem, 0
        self._rest[device] = block, offset + size
        return block, offset

    def free_all_blocks(self):
        self._rest.clear()
        for spare in list(self._spare.values()):
            spare.clear()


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


def alloc(size):
    return (_thread.allocator[-1] if _thread.allocator else _allocator)(size)


runtime = types.SimpleNamespace(getDeviceCount=_device_count, streamCaptureModeGlobal=streams.GLOBAL)
