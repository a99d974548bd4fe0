"""Plan: a collective on fixed arrays, agreed and mapped once."""

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ..algorithms.moves import largest_array
from ..arrays.frameworks import keeper
from ..arrays.library import stream_handle
from ..cuda import steps
from ..errors import Error
from ..node.membership import Membership
from ..sharing import deferred
from ..sharing.peers import PeerMappings
from ..transport.gpu import GpuTransport
from ..transport.parts import Program
from ..transport.stream_order import calling, let_others_queue
from . import dispatch
from .agreement import Description
from .call import Arguments, Call
from .engine import Engine
from .table import COLLECTIVES, ROOTED, op_name, root_number


class Plan:
    """A collective on fixed arrays. Call it to queue the collective; it returns what holds the result."""

    def __init__(
        self,
        membership: Membership,
        run: Callable[[Any], Any],
        capturable: bool,
        owned: contextlib.ExitStack | None = None,
    ) -> None:
        #: Whether a call can be captured in a CUDA graph.
        self.capturable = capturable
        self._membership, self._run, self._owned = membership, run, owned or contextlib.ExitStack()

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

    def _drop(self) -> None:
        self._run = _closed
        self._owned.close()


def _closed(stream: Any) -> Any:
    raise Error("this plan is closed")


def make(engine: Engine, arguments: Arguments) -> Plan:
    """Describe, agree and set up as for an eager call, but with grants, flags and staging of the plan's own.

    Collective, within a session. Where the CPUs take part, a plan is the eager call.
    """
    membership, order, transports = engine.membership, engine.order, engine.transports
    with contextlib.ExitStack() as owned:
        mappings = PeerMappings(engine.node.membership, engine.lock)
        owned.callback(mappings.drop)
        call: Call

        def describe() -> Description:
            nonlocal arguments, call
            arguments = _normalized(arguments)
            stream = order.resolve(None, arguments.x, arguments.out)
            order.admit(stream)
            if arguments.out is None:
                make_out, shape = engine.describer.maker(arguments, stream, False)
                arguments = _normalized(arguments._replace(out=make_out(shape, stream, None)))
            call = engine.describer.describe(arguments, stream, mappings, planned=True)
            return call.description()._replace(name=f"plan({arguments.name!r})")

        engine.meet(describe)
        batches = engine.post(call)
        if any(transports.needs_gpus(access) for _, access, _ in batches):
            engine.set_up_gpus()
            engine.meet(describe)
            batches = engine.post(call)
        if not batches or not all([transports.runs_on_gpus(access) for _, access, _ in batches]):  # noqa: C419
            return Plan(membership, lambda stream: engine.call(*arguments[:5], stream), capturable=False)
        assert transports.gpus
        mappings.update(transports.gpus.mapped_ranks, may_free=False)
        transport = GpuTransport(membership, transports.gpus, mappings, planned=True)
        owned.callback(transport.close)
        program = dispatch.joined([_program(transport, call, batch, membership.world.size) for batch in batches])
        step = steps.chain([*call.before, engine.complete(call, program, f"plan({call.name!r})"), *call.after])
        held = call, keeper(arguments.x), keeper(arguments.out)
        owned.callback(lambda: held)  # until the plan is closed
        deferred.plans.add(transport)
        owned.callback(deferred.plans.discard, transport)
        source = order.source(arguments.x, arguments.out) or (lambda: order.current())
        run = runner(engine, step, source, arguments.out if call.has_result else None)
        as_list = call.is_list and call.has_result
        return Plan(membership, (lambda stream: list(run(stream))) if as_list else run, True, owned.pop_all())


def _program(transport: GpuTransport, call: Call, batch: dispatch.Batch, size: int) -> Program:
    kind, access, parts = batch
    largest = largest_array(kind.pattern, size, parts[0].nbytes, None)
    if call.kind and largest and (launcher := transport.launcher(kind, parts[0], None, access, largest)):
        x_offsets, out_offsets = parts[0].offsets
        return Program(launcher.bind((*x_offsets, *out_offsets, 0), call.extent, None, True), launcher.route)
    return transport.program(kind, parts, None, access, repeats=True)


def _normalized(arguments: Arguments) -> Arguments:
    """Check the collective's name, drop an op or a root that it does not have, and freeze lists."""
    name, x, out, op, root, _ = arguments
    names = [name for name, collective in COLLECTIVES.items() if not collective.pattern.ragged]
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"a plan can be made for {', '.join(names)}, not {name!r}")
    x, out = (tuple(each) if isinstance(each, list) else each for each in (x, out))
    op = op_name(op) if COLLECTIVES[name].pattern.folds else None
    return Arguments(name, x, out, op, root_number(root) if name in ROOTED else None)


def runner(
    engine: Engine,
    step: steps.Step,
    source: Callable[[], int],
    result: Any,
    all_have_called: Callable[[], bool] | None = None,
) -> Callable[[Any], Any]:
    """Return a plan's call. It lets started collectives be queued first, since a peer may put it behind them.

    An exchange need not come in their order. But once its ranks `all_have_called`, none puts it behind another.
    """
    gpu, health, order = engine.membership.need_gpu(), engine.membership.control.health, engine.order
    is_current, pending = gpu.current_test(), engine.pending

    def run(stream: Any) -> Any:
        if pending:
            engine.catch_up(all_have_called)
        if calling:
            let_others_queue()
        if health.alarm[0]:
            health.check()
        if stream is None:
            handle = source()
        elif (handle := stream if type(stream) is int and stream >= 0 else stream_handle(stream)) != order.known:
            order.check_gpu(handle)
        try:
            if is_current():
                step(handle)
            else:
                with gpu.current():
                    step(handle)
        except BaseException as error:
            health.report(error)
            raise
        return result

    return run
