"""The GPU work of a collective that is agreed once and then repeated: by a plan, or by a graph of the program's."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import kernels
from ..algorithms import choice
from ..algorithms.choice import BLOCK_BYTES, IN_KERNEL, LAST_TO_ARRIVE, Placement
from ..algorithms.moves import largest_array
from ..algorithms.schedule import IN_VMM
from ..cuda.steps import Step
from ..kernels import Variant, copies
from ..node.membership import Membership
from ..sharing import legacy
from ..sharing.mappings import Mappings
from ..transport import copying, protocols
from ..transport.channel import Channel
from ..transport.gpus import Gpus
from ..transport.protocols import Phase, RoundSteps
from ..transport.rounds import Schedule, Scheduler
from ..transport.staging import Staging
from .access import Access
from .call import Call
from .in_rounds import batches, runs_on_gpus


class PlannedWork(NamedTuple):
    phases: Sequence[Phase]
    #: Quicker forms of them, which calls may take in turn where they can be counted.
    in_turn: Sequence[Sequence[Phase]]
    route: str


class Planner:
    """Has the grants, flags and staging for calls that run one after another. Its methods are collective."""

    def __init__(self, membership: Membership, gpus: Gpus, owned: contextlib.ExitStack, only: Call | None) -> None:
        """If it serves `only` one call, it takes no more than that needs."""
        assert gpus.placement
        self._membership, self._gpus, self._owned = membership, gpus, owned
        self._placement: Placement = gpus.placement
        self._mappings = Mappings(membership)
        owned.callback(self._mappings.drop)
        self._staging = Staging(membership, self._mappings, is_exact=bool(only))
        packet_blocks = self._packet_blocks(only) if only else self._placement.packet_blocks
        self.channel = Channel(membership, self._placement, packet_blocks)
        owned.callback(self.channel.close)

    def work(self, call: Call) -> PlannedWork:
        return self._by_packets(call) if self._packet_blocks(call) else self._in_rounds(call)

    def _packet_blocks(self, call: Call) -> int:
        if call.name == "allreduce" and not call.is_list and call.nbytes <= choice.packet_bytes(self._placement):
            return -(-call.nbytes // BLOCK_BYTES)
        return 0

    def _by_packets(self, call: Call) -> PlannedWork:
        gpu, control, channel = self._membership.need_gpu(), self._membership.control, self.channel
        (x,), (out,), kind = call.xs, call.outs, call.kind
        work: list[Step] = []

        def prepare() -> None:
            variant = Variant("packets", kind.element.name, kind.element_op, kernels.words_for(control.size))
            spare = legacy.allocate(gpu, x.nbytes) if x.is_packed or out.is_packed else None
            self._owned.callback(lambda: spare)
            source, target = (spare.ptr if spare and each.is_packed else each.ptr for each in (x, out))
            work.extend(self._snapshots(call))
            if x.is_packed:
                work.append(copying.step(gpu, [copies.task(x.nbytes, x.ptr, source, x.layout)]))
            ends = source, target, x.nbytes // kind.element.itemsize, channel.packet_capacity, channel.packets
            work.append(kernels.load(gpu, variant).packets(self._packet_blocks(call), channel.packets_sync, *ends))
            if out.is_packed:
                work.append(copying.step(gpu, [copies.task(x.nbytes, target, out.ptr, (), out.layout)]))

        control.confirm(prepare, "load a kernel")
        return PlannedWork([[], work], (), "packets")

    def _in_rounds(self, call: Call) -> PlannedWork:
        membership, gpus, placement, channel = self._membership, self._gpus, self._placement, self.channel
        control, kind, access = membership.control, call.kind, Access(membership, self._mappings, gpus, is_planned=True)
        waiting, executors = choice.executors_of_plan(placement, control.rank, kind.pattern, kind.root)
        rows = control.confirm(lambda: access.for_rounds(call, None, executors), "export its arrays")
        self._mappings.update(gpus.mapped_ranks, gpus.executes)
        scheduler, all_rounds, remarks = Scheduler(membership, gpus, self._mappings, self._staging), [], []
        for batch in batches(call, [word for row in rows for word in row], control.size):
            runs_on_gpus(gpus, batch.access & IN_VMM)
            schedule = scheduler.build(batch.kind, batch.parts, None, executors)
            nbytes = largest_array(kind.pattern, control.size, sum(part.nbytes for part in batch.parts), None)
            blocks = choice.waiting_blocks(placement, kind.pattern, nbytes) if waiting == IN_KERNEL else 0
            all_rounds.append(self._steps_of(schedule, blocks))
            remarks.append(schedule.remark)

        def phases(parity: int | None = None) -> list[Phase]:
            found: list[Phase] = []
            for rounds in all_rounds:
                if waiting == IN_KERNEL:
                    found += protocols.in_kernels(channel, rounds)
                elif waiting == LAST_TO_ARRIVE:
                    found += protocols.last_to_arrive(channel, rounds, parity)
                else:
                    found += protocols.stream_flags(channel, rounds, executors.ranks)
            return [[*self._snapshots(call), *found[0]], *found[1:]] if found else []

        in_turn = [phases(0), phases(1)] if waiting == LAST_TO_ARRIVE and sum(map(len, all_rounds)) == 1 else []
        return PlannedWork(phases(), in_turn, " and ".join(dict.fromkeys(waiting + remark for remark in remarks)))

    def _steps_of(self, schedule: Schedule, waiting_blocks: int) -> list[RoundSteps]:
        """Grids that wait have `waiting_blocks` on every rank."""
        gpu, kernel = self._membership.need_gpu(), schedule.kernel
        barriers = self.channel.barriers if waiting_blocks else ()

        def copy(tasks: Sequence[copies.CopyTask]) -> list[Step]:
            return [copying.step(gpu, tasks, schedule.over_pcie)] if tasks else []

        def launch(tasks: Sequence[Any], duties: int, sync: bytes) -> list[Step]:
            blocks = waiting_blocks or choice.blocks_for(tasks, self._placement.blocks)
            return [kernel.slices(blocks, tasks, duties, sync, barriers)] if kernel else []

        return [
            RoundSteps(copy(each.copy_in), functools.partial(launch, each.tasks), copy(each.copy_out))
            for each in schedule.rounds
        ]

    def _snapshots(self, call: Call) -> list[Step]:
        return [copying.step(self._membership.need_gpu(), [each.task()]) for each in call.snapshots]
