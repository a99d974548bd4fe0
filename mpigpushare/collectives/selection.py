"""Selector: the algorithms that a Group has for its calls. Those on GPUs come with the first call that involves one."""

from collections.abc import Sequence

from ..algorithms.schedule import ON_GPU, ON_HOST
from ..calls.worker import Worker
from ..node.membership import Membership
from ..transport.cpu import CpuTransport
from ..transport.gpus import Gpus
from ..transport.internode import InternodeTransport
from ..transport.staging import Staging
from .access import Access
from .agreement import EXECUTORS, SET_UP, Board
from .ahead import Ahead, Barriers, Packets
from .algorithm import Algorithm, Places
from .call import Call
from .executors import ByExecutors
from .in_rounds import InRounds
from .inline import Inline
from .one_shot import OneShot
from .ordering import Ordering


class Selector:
    """With `internode` the Group spans nodes, and every call that moves data takes rounds."""

    def __init__(
        self,
        membership: Membership,
        worker: Worker,
        board: Board,
        cpu: CpuTransport,
        internode: InternodeTransport | None,
    ) -> None:
        self._membership, self._worker, self.cpu, self.internode = membership, worker, cpu, internode
        self._access, self._places = Access(membership, worker.mappings, None), Places(board, membership.world.size)
        self._staging = Staging(membership, worker.mappings)
        self._rounds = rounds = InRounds(membership, worker, self._access, self._places, self._staging, cpu, internode)
        rounds.set_up_gpus = self.set_up_gpus
        self.gpus: Gpus | None = None
        self._inline = Inline(membership.control, cpu)
        self._one_shot: OneShot | None = None
        self._barriers: Barriers | None = None
        #: By the memories of a call's arrays, the most direct first.
        self.by_memories: dict[int, Sequence[Algorithm]] = {
            0: [Ordering(worker.counters, not internode)],
            ON_HOST: [rounds] if internode else [self._inline, rounds],
            ON_GPU: [rounds] if internode else [_Untried(self), rounds],
            ON_HOST | ON_GPU: [rounds],
        }

    def is_written_by_peers(self, call: Call) -> bool:
        """Say whether other ranks would write this rank's result, if that is on its GPU."""
        if call.inputs[0].on_gpu:
            for algorithm in self.by_memories[ON_GPU]:
                if algorithm.number <= call.most_direct and algorithm.suits(call):
                    return call.is_planned or algorithm.is_written_by_peers(call)
        return False

    def set_up_gpus(self) -> Gpus:
        """Try the node's routes, and decide who executes. Collective, the first time."""
        if not self.gpus:
            self.gpus = self._access.gpus = gpus = Gpus(self._membership)
            self.by_memories[ON_GPU] = [*self._on_gpus(gpus), self._rounds]
        return self.gpus

    def trim(self) -> None:
        """Let go of the staging. The memory lasts until every rank's work on it has finished."""
        for each in self.internode, self._inline, self.cpu, self._one_shot:
            if each:
                each.trim()
        self._staging.drop()

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        self.trim()
        if self._barriers:
            self._barriers.close()

    def _on_gpus(self, gpus: Gpus) -> list[Algorithm]:
        if not (placement := gpus.placement):
            return []
        membership, counters = self._membership, self._worker.counters
        by_executors = ByExecutors(membership, self._worker, self._access, self._places, self._staging)
        self._rounds.on_gpus = by_executors.executors
        if placement.pulls:
            self._one_shot = OneShot(membership, counters, placement)
            return [self._one_shot, by_executors]
        if not placement.in_kernel:
            return [by_executors]
        ahead = Ahead(membership, self._worker, self._access, self._places, self._staging)
        ahead.barriers = self._barriers = Barriers(membership, counters, placement)
        return [Packets(membership, counters, placement, self._barriers), ahead, by_executors]


class _Untried(Algorithm):
    """Stands for the algorithms on GPUs until their routes have been tried."""

    number = EXECUTORS

    def __init__(self, selector: Selector) -> None:
        self._selector = selector

    def propose(self, call: Call) -> bool:
        call.needs = SET_UP
        return True

    def set_up(self) -> Gpus:
        return self._selector.set_up_gpus()
