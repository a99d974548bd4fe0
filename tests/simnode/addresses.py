"""This process's device addresses, and who may touch them."""

import bisect
import functools
import itertools
import math
import os
from operator import attrgetter

import numpy as np

from . import links, pages
from .state import Refused, lock, node, violation

PLAIN, IMPORTED, POOLED, VIRTUAL = "plain", "imported", "pooled", "virtual"
MANAGED, PINNED, REGISTERED = "managed", "pinned", "registered"
HOST_KINDS = (PINNED, REGISTERED)
GRANULE = 2 << 20
_SPACE = 1 << 38

_buffer_ids = itertools.count(1)
_start = attrgetter("start")


class Span:
    def __init__(self, start, size):
        self.start, self.size, self.end = start, size, start + size


class Spans:
    """Disjoint spans in order."""

    def __init__(self):
        self.all = []

    def add(self, span):
        with lock:
            bisect.insort(self.all, span, key=_start)
        return span

    def remove(self, span):
        with lock:
            self.all.remove(span)

    def find(self, address, size=1):
        """Return a span that overlaps a range."""
        with lock:
            index = bisect.bisect_left(self.all, address + size, key=_start) - 1
            return self.all[index] if index >= 0 and address < self.all[index].end else None


class Region(Span):
    """Memory at a device address."""

    def __init__(self, start, data, kind, gpu, context):
        super().__init__(start, data.size)
        self.data, self.kind, self.gpu = data, kind, gpu
        self.context = context  # the one that made it
        self.accessors = {context.gpu} if kind in (PLAIN, IMPORTED, POOLED) else None  # None: every GPU
        self.buffer_id, self.mapped = next(_buffer_ids), True
        self.host_start = start if kind in (MANAGED, PINNED) else 0
        self.foreign = kind == IMPORTED
        self.users = set()  # queued work


reservations, regions = Spans(), Spans()
registrations = Spans()  # by host address, each with its region


@functools.cache
def _space():
    start = pages.round_up(pages.reserve(_SPACE), GRANULE)
    return range(start + os.getpid() % 4096 * GRANULE, start + _SPACE - GRANULE)


def reserve(size):
    """Take the lowest free addresses, so that freed ones come back at once."""
    alignment = GRANULE if size > GRANULE // 2 else 512
    with lock:
        start = _space().start
        for taken in reservations.all:
            if start + size <= taken.start:
                break
            start = pages.round_up(taken.end, alignment)
        if start + size > _space().stop:
            raise Refused("OUT_OF_MEMORY")
        return reservations.add(Span(start, size)).start


def place(data, kind, gpu, context):
    return regions.add(Region(reserve(data.size), data, kind, gpu, context))


def starting_at(address, *kinds):
    region = regions.find(address)
    if region is None or region.start != address or region.kind not in kinds:
        raise violation(f"{address:#x} is not the start of {' or '.join(kinds)} memory", "INVALID_VALUE")
    return region


def unmap(region):
    # Work that has begun may have told the CPU that it is over, a moment before it is.
    if any(not (work.started and work.wait(2)) for work in list(region.users)):
        violation(f"{region.kind} memory was unmapped with work pending on it")
    region.mapped = False
    regions.remove(region)
    if region.kind != VIRTUAL and (reservation := reservations.find(region.start)):
        reservations.remove(reservation)


def is_device_address(address):
    return address in _space()


class Access:
    """The memory that one piece of work touches from one GPU."""

    def __init__(self, context, what):
        self.gpu, self.what, self.regions = context.gpu, what, set()

    def bytes(self, address, size, *, write=False, alignment=1):
        data = self._find(address, size, write, alignment)
        self._count(address, size, write)
        return data

    def _count(self, address, size, write):
        if size:
            links.count(self.gpu, regions.find(address).gpu, size, write)

    def _find(self, address, size, write, alignment):
        if not size:
            return np.empty(0, np.uint8)
        region = regions.find(address)
        if region is None:
            raise violation(f"{self.what} touches {address:#x}, which is not mapped for the GPU")
        if address + size > region.end:
            raise violation(f"{self.what} runs {address + size - region.end} bytes past {region.kind} memory")
        if region.accessors is not None and self.gpu not in region.accessors:
            raise violation(f"{self.what} on GPU {self.gpu} touches memory that is not mapped in its context")
        if address % alignment:
            raise violation(f"{self.what} needs {alignment}-byte alignment at {address:#x}")
        self.regions.add(region)
        if write and (self.gpu, region.gpu) in map(tuple, node.vanishing):
            return np.zeros(size, np.uint8)
        return region.data[address - region.start : address - region.start + size]

    def words(self, address, count, *, write=False, alignment=4):
        return self._find(address, 4 * count, write, alignment).view(np.uint32)

    def flags(self, address, count, *, write=False, alignment=4, by_kernel=False):
        """Return words that are written while others poll them; if `by_kernel`, with one writer and plain stores."""
        words = self.words(address, count, write=write, alignment=alignment)
        region = regions.find(address)
        if region.kind == MANAGED:
            raise violation(f"{self.what} has a flag in managed memory", "INVALID_VALUE")
        if region.gpu not in (None, self.gpu) and not node.atomics and not by_kernel:
            violation(f"{self.what} has a flag in a peer's memory without native atomics")
        return words.copy() if write and (self.gpu, region.gpu) in map(tuple, node.stale) else words

    def array(self, address, shape, strides, dtype, *, write=False, alignment=1):
        if 0 in shape:
            return np.empty(shape, dtype)
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        below = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + np.dtype(dtype).itemsize
        data = self._find(address - below, size, write, alignment)
        self._count(address, math.prod(shape) * np.dtype(dtype).itemsize, write)
        return np.ndarray(shape, dtype, data, below, strides)
