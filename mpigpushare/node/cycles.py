"""Finding ranks of a node that wait for each other in a cycle.

A rank whose call has waited for a while, with nothing of its own under way, says on the control page for whom. A set of
ranks is stuck if each waits for one of the set. The rows are read without a lock, so a verdict needs the same
waits to be seen twice, and every rank to have looked at its own several times in between, in vain.
"""

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..errors import TimeoutError
from .health import Health
from .segment import fence

PATIENCE = 1.0  # seconds before a wait is published, and again before a verdict
_INTERVAL, _LOOKS = 0.05, 4
_COUNTS = struct.Struct("2Q")  # the wait's number, or 0; and its rank's looks
_WAIT = struct.Struct("?32s207s")
_ROW_BYTES = _COUNTS.size + _WAIT.size


class Wait(NamedTuple):
    ranks: Sequence[int]  # on the node
    text: str  # such as "rank 0 is waiting for rank 1 to make the call"
    for_any: bool = False  # one of the ranks would do


#: Describes a wait as it stands. It names no ranks if it is for a GPU, or may be ended from another node.
Awaited = Callable[[], Wait]


class Cycles:
    def __init__(self, page: memoryview, rank: int, size: int, health: Health) -> None:
        self._rows = [page[r * _ROW_BYTES :][:_ROW_BYTES] for r in range(size)]
        self._rank, self._health = rank, health
        #: Each says whether this rank has work under way that needs no other rank's call, and may end a peer's wait.
        self.under_way: list[Callable[[], bool]] = []
        self._wait: Wait | None = None
        self._number = self._looks = 0
        self._due = 0.0
        self._suspects: tuple[dict[int, tuple[int, int]], float] = {}, 0.0

    @staticmethod
    def nbytes(size: int) -> int:
        return size * _ROW_BYTES

    def look(self, since: float, describe: Awaited) -> None:
        """Publish a wait that began at `since`, and raise if it is in a cycle. Call `leave` when it ends."""
        if (now := time.monotonic()) < self._due or now < since + PATIENCE:
            return
        self._due, row = now + _INTERVAL, self._rows[self._rank]
        wait = None if any([each() for each in self.under_way]) else describe()  # noqa: C419 (each keeps count)
        if wait != self._wait:
            self.leave()
        if not wait or not wait.ranks:
            return
        if not self._wait:
            self._wait, self._number = wait, self._number + 1
            mask = sum(1 << rank for rank in set(wait.ranks)).to_bytes(32)
            _WAIT.pack_into(row, _COUNTS.size, wait.for_any, mask, wait.text.encode())
            fence()
        self._looks += 1
        _COUNTS.pack_into(row, 0, self._number, self._looks)
        self._judge(now)

    def leave(self) -> None:
        if self._wait:
            self._wait = None
            _COUNTS.pack_into(self._rows[self._rank], 0, 0, 0)
            fence()

    def _judge(self, now: float) -> None:
        counts = {rank: found for rank, row in enumerate(self._rows) if (found := _COUNTS.unpack_from(row))[0]}
        fence()
        waits = {rank: self._read(rank) for rank in counts}
        cycle = {rank: counts[rank] for rank in stuck(waits, self._rank)}
        earlier, since = self._suspects
        if not cycle or not all(rank in earlier and earlier[rank][0] == number for rank, (number, _) in cycle.items()):
            self._suspects = cycle, now
        elif now > since + PATIENCE and all(looks > earlier[rank][1] + _LOOKS for rank, (_, looks) in cycle.items()):
            error = TimeoutError(f"deadlock: {'; '.join(waits[rank].text for rank in sorted(cycle))}")
            self._health.abandon(error)
            raise error

    def _read(self, rank: int) -> Wait:
        for_any, mask, text = _WAIT.unpack_from(self._rows[rank], _COUNTS.size)
        bits = int.from_bytes(mask)
        ranks = [each for each in range(len(self._rows)) if bits >> each & 1]
        return Wait(ranks, text.rstrip(b"\0").decode(errors="replace"), for_any)


def stuck(waits: Mapping[int, Wait], rank: int) -> set[int]:
    """Return a rank and those that it waits for, directly or not, if none of them can go on; else nothing."""
    left = set(waits)
    while free := {r for r in left if not (all if waits[r].for_any else any)(each in left for each in waits[r].ranks)}:
        left -= free
    found, reached = set[int](), {rank} & left
    while reached:
        found |= reached
        reached = {each for r in reached for each in waits[r].ranks} & left - found
    return found
