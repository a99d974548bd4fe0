"""What the tests of point-to-point have in common."""

import numpy as np

from .reference import assert_same_bits

#: Lengths of int32 arrays: within a small block, beyond it, and too large for the host memory of time-sliced ranks.
SMALL, MEDIUM, LARGE = 5, 70_001, 300_001
#: In bytes, for a Group that is made after `shrink`.
SHRUNK = {
    "buffer.BUFFER_BYTES": 128 << 10,
    "buffer.SMALL_BYTES": 4 << 10,
    "buffer.PIECE_BYTES": 32 << 10,
    "outbox.PINNED_STAGING_BYTES": 8 << 10,
}


def shrink(monkeypatch):
    """Give the next Group a buffer that MEDIUM elements overfill."""
    for name, value in SHRUNK.items():
        monkeypatch.setattr(f"mpigpushare.messages.{name}", value)


def neighbours(group):
    """Return the ranks before and after this one, round a ring."""
    return (group.rank - 1) % group.size, (group.rank + 1) % group.size


def payload(sender, length, number=0):
    """Return values of which each differs from its namesake in any other message, and none is negative."""
    return np.arange(length, dtype="i4") + (sender * 10_000_019 + number * 1009)


def blank(kit, length):
    return kit.put(np.full(length, -1, "i4"))


def check(kit, array, sender, number=0):
    found = kit.get(array).reshape(-1)
    assert_same_bits(found, payload(sender, found.size, number), f"message {number} from rank {sender}")


def check_blank(kit, array):
    assert (kit.get(array) == -1).all()


def check_ring(group, kit, lengths=(SMALL,)):
    """Collective. Pass a message of each length round the ring, from a temporary and from a kept array."""
    before, after = neighbours(group)
    for length in lengths:
        check(kit, group.sendrecv(kit.put(payload(group.rank, length)), after, source=before), before)
        x, out = blank(kit, length), blank(kit, length)
        for number in range(3):
            kit.write(x, kit.put(payload(group.rank, length, number)))
            group.exchange([(x, after)], [(out, before)])
            check(kit, out, before, number)


class Halo:
    """A block of a periodic 3-D grid, which is cut among the ranks along one axis. It has a layer of ghost cells.

    The faces sent share their edges. With two ranks both neighbours are one peer, and along the other axes they are
    the rank itself.
    """

    def __init__(self, group, kit, side, axis=0):
        self._group, self._kit, self._side, self._axis = group, kit, side, axis
        self.block = kit.put(np.full((side + 2,) * 3, -1, "i4"))
        self.sends, self.receives = [], []
        for each in range(3):
            before, after = neighbours(group) if each == axis else (group.rank, group.rank)
            down, up = 2 * each, 2 * each + 1
            self.sends += [(self.block[_face(each, 1)], before, down), (self.block[_face(each, -2)], after, up)]
            self.receives += [(self.block[_face(each, 0)], before, up), (self.block[_face(each, -1)], after, down)]

    def fill(self, number):
        """Queue a write of this rank's cells."""
        own = self._padded(number)[1:-1, 1:-1, 1:-1]
        self._kit.write(self.block[1:-1, 1:-1, 1:-1], self._kit.put(own))

    def check(self, number):
        """Compare with the whole grid. The ghost cells on edges belong to no face."""
        expected, is_ghost = self._padded(number), np.pad(np.zeros(self._side, int), 1, constant_values=1)
        expected[sum(np.ix_(is_ghost, is_ghost, is_ghost)) > 1] = -1
        assert_same_bits(self._kit.get(self.block), expected, f"step {number}")

    def _padded(self, number):
        side, shape = self._side, [self._side] * 3
        shape[self._axis] *= self._group.size
        whole = np.pad(payload(0, np.prod(shape), number).reshape(shape), 1, "wrap")
        return whole.take(self._group.rank * side + np.arange(side + 2), self._axis)


def _face(axis, index):
    return tuple(index if each == axis else slice(1, -1) for each in range(3))
