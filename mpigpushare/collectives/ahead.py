"""The calls that wait *ahead*, inside their kernels: every rank launches at once, and there are no marks.

That is for blocking calls where each rank has a GPU, or under `wait="kernel"`, while the process needs the GPU for
nothing else (node/callers.py).
"""

import weakref
from collections.abc import Sequence

from .. import kernels
from ..algorithms import choice
from ..algorithms.choice import BLOCK_BYTES, Placement
from ..algorithms.moves import largest_array
from ..kernels import ENTER, LEAVE, Kernel, Variant
from ..node import callers
from ..node.membership import Membership
from ..transport.channel import Channel
from ..transport.counters import Counters
from .agreement import AHEAD, PACKETS
from .algorithm import Algorithm
from .call import Call
from .executors import ByExecutors

#: The counters of the latest such call, in any Group. Only one thread at a time makes them.
_latest: "weakref.ref[Counters] | None" = None


class Barriers:
    """The channel through which the kernels of a Group's ordinary calls meet."""

    def __init__(self, membership: Membership, counters: Counters, placement: Placement) -> None:
        self._membership, self._counters, self._placement = membership, counters, placement
        self._channel: Channel | None = None

    def enter(self, stream: int) -> Channel:
        """Put a stream behind the kernels that wait in another Group. Collective, the first time.

        Every GPU then reaches them in the order of their calls, so no two hold the room that the other needs.
        """
        global _latest
        self._channel = self._channel or Channel(self._membership, self._placement, self._placement.packet_blocks)
        if (other := _latest and _latest()) is not self._counters:
            if other and other.is_prepared:
                other.wait([other.last_collective], stream)
            _latest = weakref.ref(self._counters)
        return self._channel

    def close(self) -> None:
        """Let go of everything, once this rank's work has finished."""
        if self._channel:
            self._channel.close()
        self._channel = None


class Ahead(ByExecutors):
    """The executors' kernels meet on entry and on exit."""

    number, title = AHEAD, "in kernels"
    barriers: Barriers

    def suits(self, call: Call) -> bool:
        return not call.queue and callers.may_wait_ahead() and super().suits(call)

    def propose(self, call: Call) -> bool:
        callers.ahead.add(call)
        return super().propose(call)

    def run(self, call: Call, fields: Sequence[int]) -> None:
        self._note_faults(fields)
        launches = self._launches(call, fields)  # before the next meeting
        channel, pattern = self.barriers.enter(call.stream), call.kind.pattern
        largest = largest_array(pattern, self._size, sum(call.units) if call.counts else call.nbytes, call.counts)
        blocks = choice.waiting_blocks(self._placement, pattern, largest)
        for kernel, rows in launches if largest else ():
            kernel.run(blocks, True, rows, ENTER | LEAVE, channel.barrier_sync, channel.barriers, 0)(call.stream)
        self._finish(call, ())


class Packets(Algorithm):
    """A small allreduce in one launch, with no barrier and no array mapped: see kernels/packets.cu."""

    number = PACKETS

    def __init__(self, membership: Membership, counters: Counters, placement: Placement, barriers: Barriers) -> None:
        self._membership, self._counters, self._barriers = membership, counters, barriers
        self._most_bytes = choice.packet_bytes(placement)
        self._kernels: dict[int, Kernel] = {}  # by the kind's digest

    def suits(self, call: Call) -> bool:
        if call.name != "allreduce" or call.is_list or not 0 < call.nbytes <= self._most_bytes:
            return False
        return not call.xs[0].is_packed and not call.queue and callers.may_wait_ahead()

    def propose(self, call: Call) -> bool:
        if (kind := call.kind).digest not in self._kernels:
            variant = Variant(
                "packets", kind.element.name, kind.element_op, kernels.words_for(self._membership.control.size)
            )
            self._kernels[kind.digest] = kernels.load(self._membership.need_gpu(), variant)
        callers.ahead.add(call)
        return True

    def run(self, call: Call, fields: Sequence[int]) -> None:
        counters, stream, nbytes = self._counters, call.stream, call.nbytes
        channel, counter = self._barriers.enter(stream), counters.enter_collective(stream, call.after)
        blocks, count = -(-nbytes // BLOCK_BYTES), nbytes // call.kind.element.itemsize
        x, out, kernel = call.xs[0].ptr, call.outs[0].ptr, self._kernels[call.kind.digest]
        kernel.packets(blocks, channel.packets_sync, x, out, count, channel.packet_capacity, channel.packets)(stream)
        counters.last_collective = counter.mark(stream)

    def route(self, call: Call, fields: Sequence[int]) -> str:
        return "packets"
