"""Any call, in rounds: on the GPUs, on the CPUs, or across nodes. Each takes several meetings."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..algorithms import choice
from ..algorithms.moves import OUT, Kind, Pattern
from ..algorithms.schedule import IN_VMM, ON_HOST, Executors
from ..calls.worker import Worker
from ..node.membership import Membership
from ..sharing.memory import VMM
from ..transport.cpu import CpuTransport
from ..transport.gpus import Gpus
from ..transport.internode import InternodeTransport
from ..transport.parts import Part
from ..transport.rounds import Scheduler
from ..transport.staging import Staging
from . import pauses
from .access import Access
from .agreement import ROUNDS
from .algorithm import Algorithm, Places
from .call import Call
from .pauses import Steps


class Batch(NamedTuple):
    """Arrays of one call that are carried together."""

    kind: Kind
    access: int  # the bits of all ranks' arrays
    parts: list[Part]


def batches(call: Call, table: Sequence[int], size: int) -> list[Batch]:
    """Group a call's arrays by their arithmetic, and by whether the GPUs can carry them alone.

    `table` has every rank's accesses and offsets in turn.
    """
    width, found = len(table) // size, dict[object, Batch]()
    for index, (kind, unit) in enumerate(zip(call.kinds(), call.units, strict=True)):
        x_at, out_at = 2 * index, 2 * index + width // 2
        accesses, offsets = ((table[x_at + at :: width], table[out_at + at :: width]) for at in (0, 1))
        bits = functools.reduce(operator.or_, (*accesses[0], *accesses[1]))
        key = kind.element.name, kind.element_op, bits & ON_HOST
        first_kind, earlier, parts = found.get(key) or (kind, 0, [])
        views = call.xs[index].view if call.xs else None, call.outs[index].view if call.outs else None
        parts.append(Part(unit, views, accesses, offsets))
        found[key] = Batch(first_kind, earlier | bits, parts)
    return list(found.values())


def runs_on_gpus(gpus: Gpus, is_in_vmm: object) -> bool:
    """Say whether the GPUs carry a call on their arrays. A strict Group raises here, on all ranks."""
    if gpus.has_faults:
        gpus.note_fallback(*([VMM] if is_in_vmm else []))
    return gpus.placement is not None


class InRounds(Algorithm):
    """With `internode` the Group spans nodes."""

    number = ROUNDS
    set_up_gpus: Callable[[], Gpus]
    #: Gives the executors for a pattern and a root, once the GPUs have been set up.
    on_gpus: Callable[[Pattern, int | None], Executors] | None = None

    def __init__(
        self,
        membership: Membership,
        worker: Worker,
        access: Access,
        places: Places,
        staging: Staging,
        cpu: CpuTransport,
        internode: InternodeTransport | None,
    ) -> None:
        self._membership, self._counters, self._mappings = membership, worker.counters, worker.mappings
        self._context, self._access, self._places, self._staging = worker.setting_up, access, places, staging
        self.cpu, self.internode, self._route = cpu, internode, ""

    def is_written_by_peers(self, call: Call) -> bool:
        pattern, rank = call.kind.pattern, self._membership.control.rank
        is_known = self.on_gpus and not call.is_ragged  # a ragged result is staged
        return bool(
            is_known and self.on_gpus and not self.on_gpus(pattern, call.kind.root).is_local(pattern, OUT, rank)
        )

    def propose(self, call: Call) -> bool:
        on_gpu = self.on_gpus and self.on_gpus(call.kind.pattern, call.kind.root)
        self._places.give(call, self._access.for_rounds(call, None if self.internode else self.cpu.executors, on_gpu))
        return True

    def run(self, call: Call, fields: Sequence[int]) -> Steps[None]:
        return pauses.section(lambda: self._run(call, self._places.of_all(call, fields)), self._context)

    def route(self, call: Call, fields: Sequence[int]) -> str:
        return self._route

    def _run(self, call: Call, table: Sequence[int]) -> None:
        counters, stream, routes = self._counters, call.stream, []
        if call.user_stream is not None:
            counters.enter_collective(stream, call.after)
        for kind, access, parts in batches(call, table, self._membership.world.size):
            if self.internode:
                for together in [[part] for part in parts] if call.counts else [parts]:  # rows do not make one array
                    routes.append(self.internode.run(kind, together, call.counts, access, stream))
                continue
            gpus = None if access & ON_HOST else self.set_up_gpus()
            if gpus and runs_on_gpus(gpus, access & IN_VMM) and gpus.placement:
                scheduler = Scheduler(self._membership, gpus, self._mappings, self._staging)
                executors = choice.executors_for(gpus.placement, kind.pattern, kind.root)
                scheduler.run(work := scheduler.build(kind, parts, call.counts, executors), counters, stream)
                routes.append("executors, in rounds" + work.remark)
            else:
                routes.append(self.cpu.run(kind, parts, call.counts, stream))
        if call.user_stream is not None:
            counters.last_collective = counters.enter(stream).mark(stream)
        self._route = " and ".join(dict.fromkeys(routes)) or "nothing to move"
