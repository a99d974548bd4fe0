"""notify and wait: ordering for one pair of ranks, by two counters on the control page.

The sender's CPU counts a notify as `posted`, and its stream as `landed`. The receiver's CPU waits for the
first, with a deadline, and only then does its stream wait for the second.
"""

from ..cuda import steps
from ..node.membership import Membership
from ..node.segment import handoff_fence
from ..transport.counters import HALF, MASK, WORD_BITS, Counters


class Signals:
    """Each method takes a stream with its context current, or None if no GPU is in use."""

    def __init__(self, membership: Membership, counters: Counters) -> None:
        self._counters, self._control, self._words = counters, membership.control, counters.words
        rank, size, first = membership.control.rank, membership.control.size, counters.first_pair_word
        #: For each peer the index of `posted`, which `landed` follows.
        self._to = [first + 2 * (rank * size + peer) for peer in range(size)]
        self._from = [first + 2 * (peer * size + rank) for peer in range(size)]
        self._awaited = [0] * size

    def notify(self, peer: int, stream: int | None) -> None:
        counters, words, posted = self._counters, self._words, self._to[peer]
        count = words[posted] + 1 & MASK
        if stream is not None:
            counters.enter(stream).mark(stream, writes=[steps.write(counters.address + 4 * posted + 4, count)])
        handoff_fence()
        if stream is None or not counters.address:
            words[posted + 1] = count
            handoff_fence()
        words[posted] = count

    def wait(self, peer: int, stream: int | None) -> None:
        words, landed, count = self._words, self._from[peer] + 1, self._awaited[peer] + 1
        awaited = landed if stream is None else landed - 1
        self._control.wait(lambda: (words[awaited] - count) & MASK < HALF, lambda: [peer], "notify")
        self._awaited[peer] = count
        if stream is not None:
            counter = self._counters.enter(stream)
            if not self._counters.has_passed(mark := count << WORD_BITS | landed):
                counter.mark(stream, [mark])
        handoff_fence()
