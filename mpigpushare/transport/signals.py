"""notify and wait: ordering for one pair of ranks, by two counters on the control page.

The sender's CPU counts a notify as `posted`, and its stream as `landed`. The receiver's CPU waits for the
first, with a deadline, and only then does its stream wait for the second.
"""

from collections.abc import Hashable, Sequence

from ..cuda import steps
from ..node.membership import Membership
from ..node.segment import fence
from ..sharing import host
from ..sharing.memory import Memory
from .stream_order import StreamOrder

_MASK = (1 << 32) - 1


class Signals:
    def __init__(self, membership: Membership, order: StreamOrder) -> None:
        self._membership, self._order, self._control = membership, order, membership.control
        self._rank, self._size = membership.control.rank, membership.control.size
        self._counters = membership.control.counters.cast("I")
        self._awaited = [0] * self._size
        self._page: Memory | None = None

    def prepare(self, stream: int) -> None:
        """Do what may fail while a failure still leaves the counters as they were."""
        if gpu := self._membership.gpu_in_use():
            self._order.admit(stream)
            self._order.prepare()
            if not self._page:
                self._page = page = host.over(self._control.page)
                page.cleanup.follow(page)
                host.pin(page, gpu)
                self._control.health.queues.append(self)

    def notify(self, peer: int, stream: int) -> None:
        posted = 2 * (self._rank * self._size + peer)
        count = self._counters[posted] + 1 & _MASK
        if address := self._address(posted + 1):
            self._order.run(steps.batch([steps.write(address, count)]), stream)
        else:
            if self._page:  # it could not be pinned
                self._order.finish(stream)
            fence()
            self._counters[posted + 1] = count
        fence()
        self._counters[posted] = count

    def wait(self, peer: int, stream: int) -> None:
        posted = 2 * (peer * self._size + self._rank)
        count, address = self._awaited[peer] + 1 & _MASK, self._address(posted + 1)
        self._control.wait(
            lambda: self._has_reached(posted if address else posted + 1, count), lambda: [peer], "notify"
        )
        fence()
        self._awaited[peer] = count
        if address:
            self._order.run(steps.batch([steps.wait_for_count(address, count)]), stream)

    def close(self) -> None:
        self._page = None

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        late = self._late()
        return (tuple(self._counters[landed] for landed in late.values()), list(late)) if late else None

    def release(self) -> bool:
        late = self._late()
        for peer, landed in late.items():
            self._counters[landed] = self._awaited[peer]
        return bool(late)

    def _late(self) -> dict[int, int]:
        landed = {peer: 2 * (peer * self._size + self._rank) + 1 for peer in range(self._size)}
        return {peer: index for peer, index in landed.items() if not self._has_reached(index, self._awaited[peer])}

    def _has_reached(self, index: int, count: int) -> bool:
        return (self._counters[index] - count) & _MASK < 1 << 31

    def _address(self, index: int) -> int | None:
        base = self._page and self._page.device_ptr
        return base + self._control.counters_offset + 4 * index if base else None
