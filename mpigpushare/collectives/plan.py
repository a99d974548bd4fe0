"""Plan: a collective on fixed arrays, agreed and mapped once."""

import contextlib
import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from ..arrays.frameworks import keeper
from ..arrays.library import stream_handle
from ..cuda import steps
from ..errors import Error
from ..node.membership import Membership
from ..sharing import deferred, exports, ledger
from ..sharing.ledger import Ticket
from . import device, operands
from .calls import FIXED_SIZE, Description
from .channel import Channel
from .commons import Borrowed
from .engine import Engine
from .lane import Lane
from .operands import Arguments, Operand
from .requests import Request


class Caller(Protocol):
    def __call__(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, /) -> Any: ...


class Plan:
    """Call it to queue the collective. It returns the array that holds the result."""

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


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in FIXED_SIZE:
        raise ValueError(f"a plan can be made for {', '.join(FIXED_SIZE)}, not {name!r}")


def labelled(description: Description) -> Description:
    """Keep a plan from being taken for the eager call."""
    assert description.call
    return description._replace(call=description.call._replace(name=f"plan({description.call.name!r})"))


def eager_plan(membership: Membership, call: Caller, arguments: Arguments) -> Plan:
    """Where the CPUs take part, a plan is the eager call, whose repeats are cached anyway."""
    return Plan(membership, functools.partial(call, *arguments[:5]), capturable=False)


def make(engine: Engine, arguments: Arguments) -> Plan:
    """Collective, within a session."""
    membership, lane = engine.membership, engine.lane
    with contextlib.ExitStack() as owned:
        request: Request

        def lend(operand: Operand) -> Ticket | None:
            ticket = exports.grant(exports.exportable(operand.place), keeper(operand.array))
            owned.callback(ledger.revoke, ticket)
            return None if ticket.refusal else ticket

        def describe() -> Description:
            nonlocal arguments, request
            check_name(arguments.name)
            stream = lane.resolve(None, arguments.x, arguments.out)
            lane.admit(stream)
            if arguments.out is None:
                arguments = arguments._replace(out=engine.requests.new_result(arguments, None)(stream))
            request = engine.requests.describe(
                operands.examine(membership, lane, arguments, stream, planned=True), lend
            )
            return labelled(request.description)

        had_gpus = engine.requests.gpus
        descriptions = engine.meet(describe)
        if not (placement := engine.placement_for(descriptions)):
            return eager_plan(membership, engine.call, arguments)
        if not had_gpus:  # the arrays can be described better now
            descriptions = engine.meet(describe)
        descriptions = [each._replace(call=request.description.call) for each in descriptions]
        choice = device.choose(placement, descriptions)
        channel = Channel(membership, placement, choice.blocks if choice.algorithm == "packets" else 0)
        owned.callback(channel.close)
        borrowed = Borrowed(membership.gpu)
        route = device.Route(membership, placement, channel, borrowed, descriptions, planned=True)
        step = steps.chain([*request.before, route.bind(request.x, request.out), *request.after])
        held = borrowed, request, keeper(arguments.x), keeper(arguments.out)
        owned.callback(lambda: held)  # until the plan is closed
        deferred.plans.add(channel)
        owned.callback(deferred.plans.discard, channel)
        source = lane.source(arguments.x, arguments.out) or (lambda: lane.current())
        result = arguments.out if request.out else None
        return Plan(membership, _runner(membership, lane, step, source, result), True, owned.pop_all())


def _runner(
    membership: Membership, lane: Lane, step: steps.Step, source: Callable[[], int], result: Any
) -> Callable[[Any], Any]:
    gpu, health = membership.need_gpu(), membership.control.health
    is_current = gpu.current_test()

    def run(stream: Any) -> Any:
        if health.alarm[0]:
            health.check()
        if stream is None:
            handle = source()
        elif (handle := stream if type(stream) is int and stream >= 0 else stream_handle(stream)) != lane.known:
            lane.check_gpu(handle)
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
