"""A ring of bytes on the control page for each ordered pair of a node's ranks. Each word has one writer.

  writer: read the tail, to see that there is room; write the bytes; fence; advance the head.
  reader: read the head; fence; copy the bytes out; fence; advance the tail.

A rank's heads lie side by side, so one comparison says whether anything has come from anyone.
"""

from .segment import handoff_fence, round_up

RING_BYTES = 64 << 10  # a power of two, so that the counts can wrap
_ALL_RINGS_BYTES = 256 << 20
_MASK, _TRAFFIC = (1 << 32) - 1, (1 << 20) - 1


class Rings:
    """One rank's ends of the rings. Only the pages of rings that are used take memory."""

    def __init__(self, counts: memoryview, rings: memoryview, rank: int, size: int) -> None:
        words, row = counts.cast("I"), _row_bytes(size) // 4
        self._rank, self._size, self._rings, self.capacity = rank, size, rings, _capacity(size)
        self._heads = [words[reader * row :][:size] for reader in range(size)]  # by reader, and then by writer
        self._tails = [words[(size + reader) * row :][:size] for reader in range(size)]
        #: Counts this rank's writes and reads.
        self.moves = 0
        self._tokens = counts[2 * size * _row_bytes(size) :].cast("q")
        self._own_heads, self._own_tails = self._heads[rank], self._tails[rank]

    @staticmethod
    def counts_bytes(size: int) -> int:
        return 2 * size * _row_bytes(size) + round_up(16 * size * size, 128)

    @staticmethod
    def rings_bytes(size: int) -> int:
        return size * size * _capacity(size)

    def write(self, reader: int, data: bytes) -> bool:
        """Append all of the data, or return False if there is no room for it."""
        rank, capacity, heads = self._rank, self.capacity, self._heads[reader]
        end = (head := heads[rank]) + len(data)
        if (end - self._tails[reader][rank]) & _MASK > capacity:
            return False
        handoff_fence()
        ring = (reader * self._size + rank) * capacity
        at = ring + head % capacity
        if (room := ring + capacity - at) >= len(data):
            self._rings[at : at + len(data)] = data
        else:
            self._rings[at : at + room], self._rings[ring : ring + len(data) - room] = data[:room], data[room:]
        handoff_fence()
        heads[rank] = end & _MASK
        self.moves += 1
        return True

    def traffic(self, peer: int) -> int:
        """Return 40 bits that are equal on this rank and a peer only if each has read all that the other wrote."""
        written, read = self._heads[peer][self._rank] & _TRAFFIC, self._own_tails[peer] & _TRAFFIC
        return written << 20 | read if self._rank < peer else read << 20 | written

    def tokens(self, peer: int) -> tuple[memoryview, memoryview]:
        """Return two words that this rank writes for a peer, and two that the peer writes."""
        return self._tokens[2 * (self._rank * self._size + peer) :][:2], self._tokens[
            2 * (peer * self._size + self._rank) :
        ][:2]

    def has_news(self) -> bool:
        return self._own_heads.tobytes() != self._own_tails.tobytes()

    def read(self) -> list[tuple[int, bytes]]:
        """Take all that has come, and return it by writer."""
        found: list[tuple[int, bytes]] = []
        if (heads := self._own_heads.tolist()) == (tails := self._own_tails.tolist()):
            return found
        handoff_fence()
        capacity, rings, self.moves = self.capacity, self._rings, self.moves + 1
        for writer, head in enumerate(heads):
            if head != (tail := tails[writer]):
                ring = (self._rank * self._size + writer) * capacity
                start, end = ring + tail % capacity, ring + head % capacity
                if start < end:
                    found.append((writer, rings[start:end].tobytes()))
                else:
                    found.append((writer, b"".join((rings[start : ring + capacity], rings[ring:end]))))
                handoff_fence()
                self._own_tails[writer] = head
        return found


def _row_bytes(size: int) -> int:
    return round_up(4 * size, 128)


def _capacity(size: int) -> int:
    return min(RING_BYTES, _ALL_RINGS_BYTES >> 2 * (size - 1).bit_length())
