"""Plan: a collective on fixed arrays, agreed and mapped once."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from .. import kernels
from ..algorithms import choice
from ..algorithms.choice import BLOCK_BYTES, IN_KERNEL, LAST_TO_ARRIVE, Placement
from ..algorithms.moves import largest_array
from ..algorithms.schedule import IN_VMM, ON_GPU
from ..arrays.frameworks import LIBRARIES, keeper
from ..arrays.library import stream_handle
from ..arrays.operand import Operand
from ..calls import crossing
from ..cuda import driver, streams
from ..cuda.steps import Step
from ..errors import Error
from ..kernels import Variant, copies
from ..node import callers
from ..node.membership import Membership
from ..sharing import deferred, legacy
from ..sharing.mappings import Mappings
from ..transport import copying, protocols
from ..transport.channel import Channel
from ..transport.gpus import Gpus
from ..transport.program import Program
from ..transport.protocols import Phase, Steps
from ..transport.rounds import Schedule, Scheduler
from ..transport.staging import Staging
from .access import Access
from .agreement import Description
from .call import Call
from .engine import Engine
from .in_rounds import batches, runs_on_gpus
from .table import COLLECTIVES, ROOTED, op_name, root_number


class Plan:
    """A collective on fixed arrays. Call it to queue the collective; it returns what holds the result."""

    def __init__(
        self,
        membership: Membership,
        run: Callable[[Any], Any],
        program: Program | None = None,
        owned: contextlib.ExitStack | None = None,
    ) -> None:
        #: Whether a call can be captured in a CUDA graph.
        self.capturable = program is not None
        self._membership, self._run, self._program = membership, run, program
        self._owned = owned or contextlib.ExitStack()
        if program:
            deferred.plans.add(program)
            self._owned.callback(deferred.plans.discard, program)

    def __call__(self, stream: Any = None) -> Any:
        return self._run(stream)

    def close(self) -> None:
        """Wait for this rank's GPU work, and let go of the arrays. Replay no graph of the plan after this."""
        if self._run is _closed:
            return
        if self.capturable:
            self._membership.control.health.drain(self._membership.need_gpu())
        self._drop()
        deferred.collect()

    def __enter__(self) -> "Plan":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not error:  # else peers may never come, and the Group closes it
            self.close()

    def _may_wait_in_vain(self) -> bool:
        """Say whether its work may be waiting for a call that another rank has yet to make."""
        return bool(self._program and (self._program.was_captured or not self._program.is_answered()))

    def _drop(self) -> None:
        self._run, self._program = _closed, None
        self._owned.close()


def _closed(stream: Any) -> Any:
    raise Error("this plan is closed")


def queueing(
    engine: Engine, program: Program, source: Callable[[], int], arrays: Sequence[Operand], then: Callable[[], Any]
) -> Callable[[Any], Any]:
    """Return a plan's call, which returns what `then` does. It takes no lock."""
    gpu, meanwhile = engine.membership.need_gpu(), engine.queue.keep_going
    health, choice_of_stream = engine.worker.health, engine.worker.streams
    producers = {each.place.view.stream for each in arrays if each.place and each.place.view.stream}
    distinct = crossing.distinct(gpu, [each.array for each in arrays])
    is_plain = not producers and len(distinct) <= 1 and all(LIBRARIES[type(each)].is_known for each in distinct)

    def queue_with_care(stream: Any) -> None:
        found = crossing.find(gpu, distinct, stream, source)
        with found._replace(default=source).around(stream) if found else contextlib.nullcontext(stream) as own_stream:
            handle = handle_of(own_stream)
            for producer in producers:
                streams.order(gpu, producer, handle)
            with gpu.current():
                queue(handle)
            for producer in producers:
                streams.order(gpu, handle, producer)

    def handle_of(stream: Any) -> int:
        if stream is None:
            return source()
        if (handle := stream_handle(stream)) != choice_of_stream.known:
            choice_of_stream.check_gpu(handle)
        return handle

    def queue(stream: int) -> None:
        try:
            program.queue(stream, meanwhile)
        except BaseException as error:
            health.report(error)
            raise

    def run(stream: Any) -> Any:
        if health.alarm[0]:
            health.check()
        if not callers.thread.token:
            callers.note_thread()
        if is_plain and driver.current_context() == gpu.context:
            queue(handle_of(stream))
        else:
            queue_with_care(stream)
        return then()

    return run


def check_own_memory(x: Operand) -> None:
    if x.on_gpu and x.place and x.place.view.is_copy:
        raise ValueError("a plan needs x's own memory, and can read this only as a copy; try x.resolve_conj()")


def source_of(engine: Engine, source: Callable[[], int], arrays: Sequence[Operand]) -> Callable[[], int]:
    """Return what gives a plan's default stream. If its arrays name none, that follows the Group's later calls."""
    gpu, choice_of_stream = engine.membership.need_gpu(), engine.worker.streams
    has_own = any(LIBRARIES[type(each.array)].current_stream(each.array, gpu) for each in arrays)
    return source if has_own else lambda: choice_of_stream.current()


def make(engine: Engine, name: Any, x: Any, out: Any, op: Any, root: Any) -> Plan:
    """Agree and set up as for an ordinary call, but with grants, flags and staging of the plan's own.

    Collective, within a session. Where the CPUs take part, a plan is the ordinary call.
    """
    membership, call = engine.membership, Call(name)
    x, out = (tuple(each) if isinstance(each, list) else each for each in (x, out))

    def describe() -> Description:
        nonlocal op, root
        names = [name for name, collective in COLLECTIVES.items() if not collective.pattern.ragged]
        if not isinstance(name, str) or name not in names:
            raise ValueError(f"a plan can be made for {', '.join(names)}, not {name!r}")
        op, root = (
            op_name(op) if COLLECTIVES[name].pattern.folds else None,
            root_number(root) if name in ROOTED else None,
        )
        call.is_planned = True
        engine.reader.read(call, x, out, op, root, None, None)
        for like in call.likes if call.xs else ():
            check_own_memory(like)
        return call.description()._replace(name=f"plan({name!r})", extra=call.memories)

    memories = functools.reduce(operator.or_, [each.extra for each in engine.meet(describe)])
    if out is None and call.has_result:
        outs = tuple(each.array for each in call.outs)
        out = outs if call.is_list else outs[0]
    if memories == ON_GPU and engine.node is engine and runs_on_gpus(gpus := engine.set_up_gpus(), False):
        return _on_gpus(engine, gpus, call, out if call.has_result else None)

    def ordinary(stream: Any) -> Any:
        with engine.worker.context():
            return engine.call(name, x, out, op, root, stream)

    return Plan(membership, ordinary)


def _on_gpus(engine: Engine, gpus: Gpus, call: Call, out: Any) -> Plan:
    membership = engine.membership
    assert gpus.placement
    with contextlib.ExitStack() as owned:
        held = call, [keeper(each.array) for each in call.arrays()]
        owned.callback(lambda: held)  # until the plan is closed
        if call.name == "allreduce" and not call.is_list and 0 < call.nbytes <= choice.packet_bytes(gpus.placement):
            program, route = _by_packets(membership, gpus.placement, call, owned), "packets"
        else:
            program, route = _in_rounds(membership, gpus, call, owned)
        for each in call.arrays():
            if each.has_history:
                LIBRARIES[type(each.array)].forget_history(each.array)

        def then() -> Any:
            if engine.worker.statistics:
                engine.runner.count(call, f"plan({call.name!r})", route)
            return list(out) if call.is_list and out is not None else out

        run = queueing(engine, program, source_of(engine, call.source, call.arrays()), call.arrays(), then)
        return Plan(membership, run, program, owned.pop_all())


def _by_packets(membership: Membership, placement: Placement, call: Call, owned: contextlib.ExitStack) -> Program:
    gpu, control, (x,), (out,) = membership.need_gpu(), membership.control, call.xs, call.outs
    blocks, kind = -(-x.nbytes // BLOCK_BYTES), call.kind
    channel = Channel(membership, placement, blocks)
    owned.callback(channel.close)
    work: list[Step] = []

    def prepare() -> None:
        kernel = kernels.load(gpu, Variant("packets", kind.element.name, kind.fold, kernels.words_for(control.size)))
        spare = legacy.allocate(gpu, x.nbytes) if x.is_packed or out.is_packed else None
        owned.callback(lambda: spare)
        source, target = (spare.ptr if spare and each.is_packed else each.ptr for each in (x, out))
        work.extend(_snapshots(membership, call))
        if x.is_packed:
            work.append(copying.step(gpu, [copies.task(x.nbytes, x.ptr, source, x.layout)]))
        count = x.nbytes // kind.element.itemsize
        work.append(
            kernel.packets(
                blocks, channel.packets_sync, source, target, count, channel.packet_capacity, channel.packets
            )
        )
        if out.is_packed:
            work.append(copying.step(gpu, [copies.task(x.nbytes, target, out.ptr, (), out.layout)]))

    control.confirm(prepare, "load a kernel")
    return Program(membership, [[], work], (), channel.counts, range(control.size))


def _in_rounds(membership: Membership, gpus: Gpus, call: Call, owned: contextlib.ExitStack) -> tuple[Program, str]:
    control, placement, kind = membership.control, gpus.placement, call.kind
    assert placement
    mappings = Mappings(membership)
    owned.callback(mappings.drop)
    access, staging = Access(membership, mappings, gpus, is_planned=True), Staging(membership, mappings, is_exact=True)
    waiting, executors = choice.executors_of_plan(placement, control.rank, kind.pattern, kind.root)
    rows = control.confirm(lambda: access.for_rounds(call, None, executors), "export its arrays")
    mappings.update(gpus.mapped_ranks, gpus.executes)
    channel = Channel(membership, placement, 0)
    owned.callback(channel.close)
    scheduler, all_rounds, remarks = Scheduler(membership, gpus, mappings, staging), [], []
    for batch in batches(call, [word for row in rows for word in row], control.size):
        runs_on_gpus(gpus, batch.access & IN_VMM)
        work = scheduler.build(batch.kind, batch.parts, None, executors)
        nbytes = largest_array(kind.pattern, control.size, sum(part.nbytes for part in batch.parts), None)
        blocks = choice.waiting_blocks(placement, kind.pattern, nbytes) if waiting == IN_KERNEL else 0
        all_rounds.append(_steps_of(membership, placement, channel, work, blocks))
        remarks.append(work.remark)

    def phases(parity: int | None = None) -> list[Phase]:
        found: list[Phase] = []
        for rounds in all_rounds:
            if waiting == IN_KERNEL:
                found += protocols.in_kernels(channel, rounds)
            elif waiting == LAST_TO_ARRIVE:
                found += protocols.last_to_arrive(channel, rounds, parity)
            else:
                found += protocols.stream_flags(channel, rounds, executors.ranks)
        return [[*_snapshots(membership, call), *found[0]], *found[1:]] if found else []

    in_turn = [phases(0), phases(1)] if waiting == LAST_TO_ARRIVE and sum(map(len, all_rounds)) == 1 else []
    program = Program(membership, phases(), in_turn, channel.counts, range(control.size))
    return program, " and ".join(dict.fromkeys(waiting + remark for remark in remarks))


def _steps_of(
    membership: Membership, placement: Placement, channel: Channel, work: Schedule, waiting_blocks: int
) -> list[Steps]:
    """Grids that wait have `waiting_blocks` on every rank."""

    def copy(tasks: Sequence[copies.Task]) -> list[Step]:
        return [copying.step(membership.need_gpu(), tasks, work.over_pcie)] if tasks else []

    def launch(tasks: Sequence[Any], duties: int, sync: bytes) -> list[Step]:
        blocks, barriers = waiting_blocks or choice.blocks_for(tasks, placement.blocks), channel.barriers
        return (
            [work.kernel.slices(blocks, tasks, duties, sync, barriers if waiting_blocks else ())] if work.kernel else []
        )

    return [
        Steps(copy(each.copy_in), functools.partial(launch, each.tasks), copy(each.copy_out)) for each in work.rounds
    ]


def _snapshots(membership: Membership, call: Call) -> list[Step]:
    return [copying.step(membership.need_gpu(), [each.task()]) for each in call.snapshots]
