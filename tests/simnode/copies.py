"""copies.cu in NumPy: copies between any strides, and the pairs of ranks that meet for them."""

import ctypes
import itertools
import math
import struct
import time

import numpy as np

from . import locks, residency
from .state import violation
from .stream_flags import on_own_gpu

HEAD = struct.Struct("<3Q2I3H2x")
_MOST_PAIRS = 511  # a thread each, after the first
_PAIR_WORDS = _TASK_WORDS = 4
_PAIR_VERDICTS = 6  # the counters before those of the pairs


class _End:
    """The bytes that a task reads or writes."""

    def __init__(self, access, address, nbytes, words, write):
        self.address, self.nbytes, self.words, self.write = address, nbytes, words, write
        self.start, self.run, *axes = words or (0, nbytes)
        self.shape, self.strides = axes[::2][::-1], axes[1::2][::-1]
        if words and (not axes or len(axes) % 2 or min(self.run, *self.shape) < 1):
            raise violation(f"copies has the layout {words[1:]}")
        if not 0 <= self.start <= self.run * math.prod(self.shape) - nbytes:
            raise violation("copies runs past the end of an array")
        self._unit = math.gcd(self.run, self.start, nbytes) if words else 1
        shape, strides = (*self.shape, self.run // self._unit), (*self.strides, self._unit)
        self._array = access.array(address, shape, strides, f"V{self._unit}" if words else "u1", write=write)
        self._part = slice(self.start // self._unit, (self.start + nbytes) // self._unit)
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        self.low = address + sum(reach for reach in reaches if reach < 0)
        self.high = address + sum(reach for reach in reaches if reach > 0) + self.run

    def get(self):
        return self._array.flat[self._part].view(np.uint8) if self.words else self._array

    def put(self, data):
        if self.words:
            self._array.flat[self._part] = data.view(self._array.dtype)
        else:
            self._array[:] = data

    def runs(self):
        """Return the first address of each contiguous run, in rising order, and the address after it."""
        end = self.start + self.nbytes
        numbers = np.arange(self.start // self.run, -(-end // self.run))
        indices = np.unravel_index(numbers, self.shape) if self.words else ()
        starts = sum(map(np.multiply, indices, self.strides), np.full(numbers.size, self.address))
        ends = starts + self.run
        starts[0] += self.start % self.run
        ends[-1] -= -end % self.run
        return np.sort(starts), np.sort(ends)

    def meets_itself(self):
        reach = self.run
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if stride < reach and length > 1:
                starts, ends = self.runs()
                return (starts[1:] < ends[:-1]).any()
            reach += stride * (length - 1)
        return False

    def meets(self, other):
        (starts, ends), (other_starts, other_ends) = self.runs(), other.runs()
        return (np.searchsorted(other_starts, ends) > np.searchsorted(other_ends, starts, "right")).any()


class _Pair:
    def __init__(self, access, cleared, arrivals, *flags):
        self.gpu, self.cleared = access.gpu, access.flags(cleared, 1, write=True)
        self.arrivals = on_own_gpu(access, arrivals, 1, "count of arrivals") if arrivals else None
        self.flags = [access.flags(flag, 1, write=True) for flag in flags]

    def is_second(self):
        self.cleared[0] = 0
        if self.arrivals is None:
            return True
        with locks.exclusive(self.gpu):
            self.arrivals += 1
            return not self.arrivals[0] & 1


def copies(variant, blocks, argument, access):
    abort, counters, clock, tick, tiles, shift, count, pairs = HEAD.unpack(ctypes.string_at(argument, HEAD.size))
    words = struct.unpack(f"<{variant.words}q", ctypes.string_at(argument + HEAD.size, 8 * variant.words))
    if pairs > (_MOST_PAIRS if counters else 0):
        raise violation(f"copies has {pairs} pairs" + " and no counters" * (not counters))
    tasks = list(_unpack(access, words[_PAIR_WORDS * pairs :], count, pairs))
    if tiles < sum(-(-source.nbytes >> shift) for _, source, _ in tasks):
        raise violation("copies has tiles that do not cover its tasks")
    _check_races(tasks)

    def copy(running=()):
        for pair, source, target in tasks:
            if not pair or running[pair - 1]:
                target.put(source.get())

    if not counters:
        return residency.kernel(access.gpu, copy)
    pairs = [_Pair(access, *words[_PAIR_WORDS * i : _PAIR_WORDS * (i + 1)]) for i in range(pairs)]
    counters = on_own_gpu(access, counters, _PAIR_VERDICTS + len(pairs), "counters", alignment=8)
    abort, clock = access.flags(abort, 1), access.flags(clock, 1, write=True)

    def run():
        if counters[:2].any() or counters[_PAIR_VERDICTS:].any():
            violation(f"copies starts with counters that are not zero: {counters.tolist()}")
        if abort[0]:
            return
        counters[1] = 1  # the verdict, which shows two launches that use the same counters at once
        running = [pair.is_second() for pair in pairs]
        copy(running)
        counters[1] = 0
        for pair in itertools.compress(pairs, running):
            for flag in pair.flags:
                flag[0] = 1
        clock[0] = time.monotonic_ns() % (1 << 32) if pairs else tick

    return residency.kernel(access.gpu, run)


def _unpack(access, words, count, pairs):
    """Yield the pair, source and target of each task that has bytes."""
    at = 0
    for _ in range(count):
        if at + _TASK_WORDS > len(words):
            raise violation("copies has more tasks than its argument holds")
        nbytes, shape, source, target = words[at : at + _TASK_WORDS]
        first, pair = at + _TASK_WORDS, shape >> 32
        middle = first + (shape & 0xFFFF)
        at = middle + (shape >> 16 & 0xFFFF)
        if at > len(words) or nbytes < 0 or not 0 <= pair <= pairs:
            raise violation(f"copies has a task of {nbytes} bytes and the shape {shape:#x}, with {pairs} pairs")
        if nbytes:
            source = _End(access, source, nbytes, words[first:middle], write=False)
            yield pair, source, _End(access, target, nbytes, words[middle:at], write=True)


def _check_races(tasks):
    """Threads run in no order, so no byte may be written and also read or written, unless it is copied to itself."""
    ends = []
    for _, source, target in tasks:
        ends += [target] if (source.address, source.words) == (target.address, target.words) else [source, target]
    earlier = []
    for end in sorted(ends, key=lambda end: end.low):
        earlier = [other for other in earlier if other.high > end.low]
        if (end.write and end.meets_itself()) or any((end.write or each.write) and end.meets(each) for each in earlier):
            violation(f"copies races with itself on the array at {end.address:#x}")
            return
        earlier.append(end)
