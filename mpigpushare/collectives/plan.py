"""Plan: a collective on fixed arrays, agreed and mapped once."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from ..algorithms.schedule import ON_GPU
from ..arrays.frameworks import LIBRARIES, keeper
from ..arrays.library import stream_handle
from ..arrays.operand import Operand
from ..calls import crossing
from ..cuda import driver, streams
from ..errors import Error
from ..node import callers
from ..node.membership import Membership
from ..sharing import deferred
from ..transport.gpus import Gpus
from ..transport.program import Program
from .agreement import Description
from .call import Call
from .engine import Engine
from .in_rounds import runs_on_gpus
from .kinds import COLLECTIVES, ROOTED, op_name, root_number
from .planning import Planner


class Plan:
    """A collective or an exchange on fixed arrays, from `Group.plan` or `Group.plan_exchange`. `with` closes it.

    It holds its arrays, and has flags and staging of its own. A call on GPU arrays takes no lock, and may return
    before the other ranks have called. So order the calls of plans yourself, by one stream or by events, and in the
    same way on every rank.
    """

    def __init__(
        self,
        membership: Membership,
        run: Callable[[Any], Any],
        program: Program | None = None,
        owned: contextlib.ExitStack | None = None,
    ) -> None:
        #: Whether a call can be captured in a CUDA graph. It needs GPU arrays on one node, and a driver that pins
        #: host memory. An exchange may have at most some hundreds of messages a rank.
        self.capturable = program is not None
        self._membership, self._run, self._program = membership, run, program
        self._owned = owned or contextlib.ExitStack()
        if program:
            deferred.plans.add(program)
            self._owned.callback(deferred.plans.discard, program)

    def __call__(self, stream: Any = None) -> Any:
        """Queue the call on `stream`, by default that of an ordinary call, and return what holds the result.

        Raises:
            Error: The plan is closed, or the Group has failed.
        """
        return self._run(stream)

    def close(self) -> None:
        """Wait for this rank's GPU work, and let go of the arrays. Not collective. Replay no graph of it afterwards."""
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
        program = self._program  # another thread may close it
        return bool(program and (program.was_captured or not program.is_answered()))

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

    def queue_ordered(stream: Any) -> None:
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
            queue_ordered(stream)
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
            op_name(op) if COLLECTIVES[name].pattern.reduces else None,
            root_number(root) if name in ROOTED else None,
        )
        call.is_planned = True
        engine.reader.read(call, x, out, op, root, None, None)
        for like in call.inputs if call.xs else ():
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
    with contextlib.ExitStack() as owned:
        held = call, [keeper(each.array) for each in call.arrays()]
        owned.callback(lambda: held)  # until the plan is closed
        planner = Planner(membership, gpus, owned, call)
        owned.callback(lambda: planner)
        phases, in_turn, route = planner.work(call)
        program = Program(membership, phases, in_turn, planner.channel.counts, range(membership.control.size))
        for each in call.arrays():
            if each.has_history:
                LIBRARIES[type(each.array)].forget_history(each.array)

        def then() -> Any:
            if engine.worker.statistics:
                engine.runner.count(call, f"plan({call.name!r})", route)
            return list(out) if call.is_list and out is not None else out

        run = queueing(engine, program, source_of(engine, call.source, call.arrays()), call.arrays(), then)
        return Plan(membership, run, program, owned.pop_all())
