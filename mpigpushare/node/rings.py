"""A ring of bytes on the control page for each ordered pair of a node's ranks. Each word has one writer.

  writer: read the tail, to see that there is room; write the bytes; fence; advance the head.
  reader: read the head; fence; copy the bytes out; fence; advance the tail.

A rank's heads lie side by side, so one comparison says whether anything has come from anyone.
"""

import itertools
import operator

from .segment import handoff_fence, round_up

RING_BYTES = 64 << 10  # a power of two, so that the counts can wrap
_ALL_RINGS_BYTES = 256 << 20
_MASK = (1 << 32) - 1


class Writer:
    """The writing end of one ring."""

    def __init__(self, ring: memoryview, head: memoryview, tail: memoryview) -> None:
        self._ring, self._head, self._tail = ring, head, tail
        #: Where the next bytes go, and up to where there is surely room from there.
        self._at = self._limit = 0

    def write(self, data: bytes) -> bool:
        """Append all of the data, or return False if there is no room for it."""
        if (end := self._at + len(data)) < self._limit:
            self._ring[self._at : end], self._at = data, end
        elif not self._write_beyond_limit(data):
            return False
        handoff_fence()
        self._head[0] = self._head[0] + len(data) & _MASK
        return True

    def _write_beyond_limit(self, data: bytes) -> bool:
        capacity, at = len(self._ring), self._at
        if (room := capacity - (self._head[0] - self._tail[0] & _MASK) - len(data)) < 0:
            return False
        handoff_fence()
        first, second = data[: capacity - at], data[capacity - at :]
        self._ring[at : at + len(first)], self._ring[: len(second)] = first, second
        self._at = (at + len(data)) % capacity
        self._limit = min(self._at + room, capacity)
        return True


class Rings:
    """One rank's ends of the rings. Only the pages of rings that are used take memory."""

    def __init__(self, counts: memoryview, rings: memoryview, rank: int, size: int) -> None:
        words, row, self.capacity = counts.cast("I"), _row_bytes(size) // 4, _capacity(size)

        def ring(reader: int, writer: int) -> memoryview:
            return rings[(reader * size + writer) * self.capacity :][: self.capacity]

        #: By reader. The counts lie by reader and then by writer: first all heads, then all tails.
        self.writers = [
            Writer(ring(reader, rank), words[reader * row + rank :], words[(size + reader) * row + rank :])
            for reader in range(size)
        ]
        self._rings = [ring(rank, writer) for writer in range(size)]
        self._heads, self._tails = words[rank * row :][:size], words[(size + rank) * row :][:size]

    @staticmethod
    def counts_bytes(size: int) -> int:
        return 2 * size * _row_bytes(size)

    @staticmethod
    def rings_bytes(size: int) -> int:
        return size * size * _capacity(size)

    def has_news(self) -> bool:
        return self._heads.tobytes() != self._tails.tobytes()

    def read(self) -> list[tuple[int, bytes]]:
        """Take all that has come, and return it by writer."""
        found, heads, tails = [], self._heads.tolist(), self._tails.tolist()
        handoff_fence()
        for writer in itertools.compress(itertools.count(), map(operator.ne, heads, tails)):
            ring, start, end = self._rings[writer], tails[writer] % self.capacity, heads[writer] % self.capacity
            found.append((writer, ring[start:end].tobytes() if start < end else b"".join((ring[start:], ring[:end]))))
            handoff_fence()
            self._tails[writer] = heads[writer]
        return found


def _row_bytes(size: int) -> int:
    return round_up(4 * size, 128)


def _capacity(size: int) -> int:
    return min(RING_BYTES, _ALL_RINGS_BYTES >> 2 * (size - 1).bit_length())
