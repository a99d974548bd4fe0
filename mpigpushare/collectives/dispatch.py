"""From the ranks' records to this rank's program: which transport carries each array of a call."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence

from ..algorithms.moves import Counts, Kind
from ..algorithms.schedule import IN_VMM, ON_GPU, ON_HOST
from ..cuda import steps
from ..cuda.steps import Step
from ..sharing.memory import VMM
from ..transport.cpu import CpuTransport
from ..transport.gpu import GpuTransport
from ..transport.gpus import Gpus
from ..transport.internode import InternodeTransport
from ..transport.parts import NOTHING, Launcher, Part, Program
from ..transport.stream_order import StreamOrder
from .agreement import FIELDS, OUT_ACCESS, OUT_OFFSET, X_ACCESS, X_OFFSET
from .call import Call

#: Arrays of one call that are carried together: their kind, the bits of all their accesses, and their parts.
Batch = tuple[Kind, int, list[Part]]


def batches(call: Call, fields: Sequence[int], attachments: bytes) -> list[Batch]:
    """Group a call's arrays by their arithmetic, and by whether the GPUs can carry them alone."""
    if not call.is_list:
        kind, _, nbytes, views = call.items[0]
        accesses = fields[X_ACCESS::FIELDS], fields[OUT_ACCESS::FIELDS]
        part = Part(nbytes, views, accesses, (fields[X_OFFSET::FIELDS], fields[OUT_OFFSET::FIELDS]))
        return [(kind, functools.reduce(operator.or_, (*accesses[0], *accesses[1])), [part])]
    words, width = struct.unpack(f"{len(attachments) // 8}q", attachments), 4 * len(call.items)
    found: dict[object, Batch] = {}
    for at, (kind, _, nbytes, views) in zip(range(0, width, 4), call.items, strict=False):
        accesses = words[at::width], words[at + 2 :: width]
        bits = functools.reduce(operator.or_, (*accesses[0], *accesses[1]))
        key = kind.element.name, kind.fold, bits & ON_HOST
        first, earlier, parts = found.get(key) or (kind, 0, [])
        parts.append(Part(nbytes, views, accesses, (words[at + 1 :: width], words[at + 3 :: width])))
        found[key] = first, earlier | bits, parts
    return list(found.values())


class Transports:
    """A Group's transports. With `internode` it spans nodes, and the others serve only its node's engine."""

    def __init__(self, order: StreamOrder, cpu: CpuTransport, internode: InternodeTransport | None) -> None:
        self._order, self.cpu, self.internode = order, cpu, internode
        self.gpus: Gpus | None = None
        self.gpu: GpuTransport | None = None

    def needs_gpus(self, access: int) -> bool:
        """Say whether the node's GPUs have yet to be set up for a call with these bits."""
        return not access & ON_HOST and not self.gpus and not self.internode

    def runs_on_gpus(self, access: int) -> bool:
        """Say whether the GPUs carry a call with these bits. A strict Group raises here, on all ranks."""
        if access & ON_HOST or not self.gpus:
            return False
        if self.gpus.has_faults:
            self.gpus.note_fallback(*[VMM] * bool(access & IN_VMM))
        return self.gpu is not None

    def launcher(self, batch: Batch, counts: Counts | None, bound: int) -> Launcher | None:
        """Return what serves every call like this one whose arrays have up to `bound` bytes, if it takes one round."""
        kind, access, (part,) = batch
        if self.runs_on_gpus(access) and self.gpu:
            if not bound or not (found := self.gpu.launcher(kind, part, counts, access, bound)):
                return None
            bind, in_order = found.bind, self._in_order
            return found._replace(bind=lambda *arguments: functools.partial(in_order, bind(*arguments)))
        return None if self.internode else self.cpu.launcher(kind, part, counts, access)

    def program(self, all_batches: Sequence[Batch], counts: Counts | None, repeats: bool) -> Program:
        """Return what serves any call."""
        programs = []
        for kind, access, parts in all_batches:
            if self.runs_on_gpus(access) and self.gpu:
                found = self.gpu.program(kind, parts, counts, access, repeats)
                programs.append(found._replace(run=functools.partial(self._in_order, found.run)))
            elif self.internode:
                programs.append(self.internode.program(kind, parts, counts, access))
            else:
                programs.append(self.cpu.program(kind, parts, counts))
        return joined(programs)

    def fence(self, access: int, meet: Callable[[], object]) -> Program:
        """Return the program of a fence. `meet` waits on the CPU for every rank."""
        if self.runs_on_gpus(access) and self.gpu:
            return Program(functools.partial(self._order.run, self.gpu.fence()), "stream flags")

        def run(stream: int) -> None:
            self._order.finish_if_in_use(stream)
            meet()

        return Program(run, "the CPUs") if access & ON_GPU else NOTHING

    def trim(self) -> None:
        for transport in (self.internode,) if self.internode else (self.cpu, self.gpu):
            if transport:
                transport.trim()

    @property
    def _in_order(self) -> Callable[[Step, int], None]:
        waits = self.gpus and self.gpus.placement and self.gpus.placement.in_kernel
        return self._order.run_waiting if waits else self._order.run


def joined(programs: Sequence[Program]) -> Program:
    if len(programs) == 1:
        return programs[0]
    route = " and ".join(dict.fromkeys(each.route for each in programs)) or NOTHING.route
    return Program(steps.chain([each.run for each in programs]), route, sum(each.weight for each in programs))
