"""Ways: all the ways that a Group has for its calls. Those on GPUs come with the first call that involves one."""

from collections.abc import Sequence

from ..algorithms.schedule import ON_GPU, ON_HOST
from ..calls.worker import Worker
from ..node.membership import Membership
from ..transport.cpu import CpuTransport
from ..transport.gpus import Gpus
from ..transport.internode import InternodeTransport
from ..transport.staging import Staging
from .access import Access
from .agreement import SET_UP, SLICED, Link
from .ahead import Ahead, Barriers, Packets
from .call import Call
from .eager import Eager
from .in_rounds import InRounds
from .inline import Inline
from .ordering import Ordering
from .sliced import Sliced
from .way import Places, Way


class Ways:
    """With `internode` the Group spans nodes, and every call that moves data takes rounds."""

    def __init__(
        self,
        membership: Membership,
        worker: Worker,
        link: Link,
        cpu: CpuTransport,
        internode: InternodeTransport | None,
    ) -> None:
        self._membership, self._worker, self.cpu, self.internode = membership, worker, cpu, internode
        self._access, self._places = Access(membership, worker.mappings, None), Places(link, membership.world.size)
        self._staging = Staging(membership, worker.mappings)
        self._rounds = rounds = InRounds(membership, worker, self._access, self._places, self._staging, cpu, internode)
        rounds.set_up_gpus = self.set_up_gpus
        self.gpus: Gpus | None = None
        self._eager: Eager | None = None
        self._barriers: Barriers | None = None
        #: By the memories of a call's arrays, the most direct first.
        self.by_memories: dict[int, Sequence[Way]] = {
            0: [Ordering(worker.counters, not internode)],
            ON_HOST: [rounds] if internode else [Inline(membership.control, cpu), rounds],
            ON_GPU: [rounds] if internode else [_Untried(self), rounds],
            ON_HOST | ON_GPU: [rounds],
        }

    def is_written_by_peers(self, call: Call) -> bool:
        """Say whether other ranks would write this rank's result, if that is on its GPU."""
        if call.likes[0].on_gpu:
            for way in self.by_memories[ON_GPU]:
                if way.number <= call.most_direct and way.suits(call):
                    return call.is_planned or way.is_written_by_peers(call)
        return False

    def set_up_gpus(self) -> Gpus:
        """Try the node's routes, and decide who executes. Collective, the first time."""
        if not self.gpus:
            self.gpus = self._access.gpus = gpus = Gpus(self._membership)
            self.by_memories[ON_GPU] = [*self._on_gpus(gpus), self._rounds]
        return self.gpus

    def trim(self) -> None:
        """Let go of the staging. The memory lasts until every rank's work on it has finished."""
        for each in self.internode, self.cpu, self._eager:
            if each:
                each.trim()
        self._staging.drop()

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        self.trim()
        if self._barriers:
            self._barriers.close()

    def _on_gpus(self, gpus: Gpus) -> list[Way]:
        if not (placement := gpus.placement):
            return []
        membership, counters = self._membership, self._worker.counters
        sliced = Sliced(membership, self._worker, self._access, self._places, self._staging)
        self._rounds.on_gpus = sliced.executors
        if placement.pulls:
            self._eager = Eager(membership, counters, placement)
            return [self._eager, sliced]
        if not placement.in_kernel:
            return [sliced]
        ahead = Ahead(membership, self._worker, self._access, self._places, self._staging)
        ahead.barriers = self._barriers = Barriers(membership, counters, placement)
        return [Packets(membership, counters, placement, self._barriers), ahead, sliced]


class _Untried(Way):
    """Stands for the ways on GPUs until their routes have been tried."""

    number = SLICED

    def __init__(self, ways: Ways) -> None:
        self._ways = ways

    def offer(self, call: Call) -> bool:
        call.needs = SET_UP
        return True

    def set_up(self) -> Gpus:
        return self._ways.set_up_gpus()
