"""notify and wait: ordering for one pair of ranks, by two counters on the control page.

The sender's CPU counts a notify as `posted`, and its stream as `landed`. The receiver's CPU waits for the
first, with a deadline, and only then does its stream wait for the second.
"""

from ..cuda import steps
from ..node.membership import Membership
from ..node.segment import handoff_fence
from .clocks import Clocks

_MASK, _HALF = (1 << 32) - 1, 1 << 31


class Signals:
    """Each method takes a stream with its context current, or None if no GPU is in use."""

    def __init__(self, membership: Membership, clocks: Clocks) -> None:
        self._clocks, self._control, self._words = clocks, membership.control, clocks.words
        rank, size, first = clocks.rank, membership.control.size, clocks.first_signal_word
        #: For each peer the index of `posted`, which `landed` follows.
        self._to = [first + 2 * (rank * size + peer) for peer in range(size)]
        self._from = [first + 2 * (peer * size + rank) for peer in range(size)]
        self._awaited = [0] * size

    def notify(self, peer: int, stream: int | None) -> None:
        clocks, words, posted = self._clocks, self._words, self._to[peer]
        count = words[posted] + 1 & _MASK
        if stream is not None:
            clocks.enter(stream)
            clocks.tick(stream, first=[steps.write(clocks.address + 4 * posted + 4, count)])
        handoff_fence()
        if stream is None or not clocks.address:
            words[posted + 1] = count
            handoff_fence()
        words[posted] = count

    def wait(self, peer: int, stream: int | None) -> None:
        clocks, words, landed = self._clocks, self._words, self._from[peer] + 1
        count = self._awaited[peer] + 1
        awaited = landed if stream is None or not clocks.address else landed - 1
        if (words[awaited] - count) & _MASK >= _HALF:
            self._control.wait(lambda: (words[awaited] - count) & _MASK < _HALF, lambda: [peer], "notify")
        self._awaited[peer] = count
        if stream is not None and clocks.address:
            clocks.enter(stream)
            if (words[landed] - count) & _MASK >= _HALF:
                clocks.tick(stream, first=[clocks.wait(peer, landed, count)])
        handoff_fence()
