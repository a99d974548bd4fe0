"""The free list that a memory pool keeps for one stream."""

import bisect
import itertools

_ages = itertools.count()


class Chunk:
    """A run of one allocation's bytes, linked to the runs before and after it."""

    def __init__(self, mem, offset, size):
        self.mem, self.offset, self.size = mem, offset, size
        self.before = self.after = self.rank = None  # it has a rank while it is free


class Arena:
    def __init__(self):
        self.free = []  # by size, and then the last freed first

    def take(self, size):
        """Return the start of the smallest free chunk that is large enough, or None."""
        index = bisect.bisect_left(self.free, (size,), key=_rank)
        return self.split(self._remove(self.free[index]), size) if index < len(self.free) else None

    def split(self, chunk, size):
        if chunk.size > size:
            rest = Chunk(chunk.mem, chunk.offset + size, chunk.size - size)
            _link(rest, chunk.after)
            _link(chunk, rest)
            chunk.size = size
            self._add(rest)
        return chunk

    def give_back(self, chunk):
        if chunk.after and chunk.after.rank:
            _merge(chunk, self._remove(chunk.after))
        if chunk.before and chunk.before.rank:
            chunk = _merge(self._remove(chunk.before), chunk)
        self._add(chunk)

    def take_whole(self):
        """Return the allocations of which no part is in use."""
        return [self._remove(chunk) for chunk in list(self.free) if not (chunk.before or chunk.after)]

    def _add(self, chunk):
        chunk.rank = chunk.size, -next(_ages)
        bisect.insort(self.free, chunk, key=_rank)

    def _remove(self, chunk):
        del self.free[bisect.bisect_left(self.free, chunk.rank, key=_rank)]
        chunk.rank = None
        return chunk


def _rank(chunk):
    return chunk.rank


def _link(first, second):
    first.after = second
    if second:
        second.before = first


def _merge(first, second):
    first.size += second.size
    _link(first, second.after)
    second.mem = None
    return first
