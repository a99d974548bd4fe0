"""How neighbours copy from array to array: one launch of kernels/copies.cu, and stream waits for flags in host memory.

Each rank has two flags for each peer, READY and DONE.

On one GPU, the later of two ranks copies both ways. So no rank needs a turn on a time-sliced GPU but its own:
  1. Each rank's kernel clears its DONE, and counts its arrival. The second to arrive copies, and sets both DONEs.
  2. Each rank's stream waits for its DONE.
Between GPUs, which may share no atomics, each pulls what it receives:
  1. Each rank's stream clears its DONE, sets the other's READY, and waits for its own READY.
  2. Its kernel clears that READY, copies, and sets the other's DONE.
  3. Its stream waits for its DONE.
The values are constants, so a graph can replay all of it.
"""

from collections.abc import Hashable, Mapping, Sequence

from ..arrays.view import Layout
from ..cuda import steps
from ..kernels import copies
from ..node.membership import Membership
from ..transport.abort import Abort
from ..transport.protocols import Phase

#: A rank's scratch on its GPU has this many bytes, which start as zeros: the kernel's counters, and the arrivals.
SCRATCH_BYTES = 4 << 10
_ARRIVALS_AT = 2 << 10
_READY, _DONE = 0, 1
_FLAG_WORDS, _LINE_WORDS = 8, 32

#: An array's address and layout.
StridedPlace = tuple[int, Layout]
#: Bytes, a source and a target.
PairMove = tuple[int, StridedPlace, StridedPlace]


class PairFlags:
    """Its words are the abort word, each rank's progress, and each rank's flags for each peer. Ranks are the node's."""

    def __init__(self, membership: Membership, words: memoryview, address: int) -> None:
        """`address` is that of the words for the GPU."""
        self._membership, self._words, self._address, self._abort = membership, words, address, Abort(words)
        self._rank, self._size = membership.control.rank, membership.control.size
        self._progress = _LINE_WORDS * (1 + self._rank)
        self._peers: list[int] = []
        membership.control.health.queues.append(self)

    @staticmethod
    def words(size: int) -> int:
        return _LINE_WORDS * (1 + size) + size * size * _FLAG_WORDS

    def shares_gpu(self, peer: int) -> bool:
        """Say whether two ranks that map each other's memory count their arrivals."""
        membership = self._membership
        return membership.overrides.flags == "auto" and membership.neighbours[peer].device == membership.member.device

    def add(self, peer: int) -> None:
        """Set up the flags for a peer, before it can use them."""
        if peer not in self._peers:
            self._words[self._flag(self._rank, peer, _DONE)] = 1
            self._peers.append(peer)

    def phases(self, moves: Mapping[int, Sequence[PairMove]], scratch: Mapping[int, int]) -> list[Phase] | None:
        """Return this rank's work, given its moves by peer; None if they do not fit one launch.

        `scratch` has the address of this rank's, and of each peer's that counts arrivals with it.
        """
        rank, copier = self._rank, copies.copier(self._membership.need_gpu())
        peers = [peer for peer in moves if peer != rank]
        tasks = [
            copies.task(nbytes, source[0], target[0], source[1], target[1], pair=number)
            for number, peer in enumerate((rank, *peers))
            for nbytes, source, target in moves.get(peer, ())
        ]
        if not copier.fits(tasks, len(peers)):
            return None
        far = [peer for peer in peers if peer not in scratch]
        opening = [
            *(steps.write(self._at(rank, peer, _DONE), 0) for peer in far),
            *(steps.write(self._at(peer, rank, _READY), 1) for peer in far),
        ]
        all_ready = [steps.wait_for_bit(self._at(rank, peer, _READY), 1) for peer in far]
        guard = copies.Guard(self._address, scratch[rank], self._address + 4 * self._progress)
        launch = copier.step(tasks, guard, pairs=[self._pair(peer, scratch) for peer in peers])
        closing = [steps.wait_for_bit(self._at(rank, peer, _DONE), 1) for peer in peers]
        return [opening, [*all_ready, launch], closing]

    def close(self) -> None:
        """Stop being watched. This rank's work must have finished."""
        self._membership.control.health.unwatch(self)

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        late = [peer for peer in self._peers if not self._words[self._flag(self._rank, peer, _DONE)]]
        return (self._words[self._progress], late) if late else None

    def release(self) -> bool:
        if not self._abort.set():
            return True
        was_waiting = bool(self.stall())
        for peer in self._peers:
            self._words[self._flag(self._rank, peer, _READY)] = self._words[self._flag(self._rank, peer, _DONE)] = 1
        return was_waiting

    def _pair(self, peer: int, scratch: Mapping[int, int]) -> copies.Pair:
        rank, theirs = self._rank, self._at(peer, self._rank, _DONE)
        if peer not in scratch:
            return copies.Pair(self._at(rank, peer, _READY), 0, theirs, theirs)
        own = self._at(rank, peer, _DONE)
        return copies.Pair(own, scratch[min(rank, peer)] + _ARRIVALS_AT + 4 * max(rank, peer), own, theirs)

    def _flag(self, rank: int, peer: int, flag: int) -> int:
        return _LINE_WORDS * (1 + self._size) + (rank * self._size + peer) * _FLAG_WORDS + flag

    def _at(self, rank: int, peer: int, flag: int) -> int:
        return self._address + 4 * self._flag(rank, peer, flag)
