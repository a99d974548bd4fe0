"""plan_exchange: sends and receives on fixed arrays, matched and mapped once."""

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ..algorithms.schedule import IN_VMM, ON_GPU, ON_HOST
from ..arrays.frameworks import keeper
from ..cuda import steps, streams
from ..errors import MismatchError, agreed
from ..sharing import deferred, exports
from ..sharing.memory import VMM
from ..sharing.registrations import Registration
from ..transport.neighbours import End, Neighbours
from ..transport.notes import ANY_SOURCE, Message
from . import access, exchanges, plan
from .agreement import Description
from .engine import Engine
from .exchanges import Entry, Exchange, Peers
from .operands import Operand
from .plan import Plan
from .point_to_point import PointToPoint

_MOST_PROBLEMS = 3

#: A message's sender, receiver and tag, and how many such come before it.
_Name = tuple[int, int, int, int]


def make(
    engine: Engine, calls: PointToPoint, peers: Peers, sends: Iterable[Entry], receives: Iterable[Entry]
) -> tuple[Plan, list[Any]]:
    """Match all ranks' messages, and set up their copies. Return the plan and its arrays. Collective, in a session.

    `peers` has a context of the plan's own. Where the CPUs take part, the plan is an eager exchange in that.
    """
    membership, order, rank = engine.membership, engine.order, engine.membership.world.rank
    exchange: Exchange
    operands: list[Operand]
    names: list[_Name]

    def describe() -> Description:
        nonlocal sends, receives, exchange, operands, names
        sends, receives = exchanges.entries(sends, "sends"), exchanges.entries(receives, "receives")
        own = Peers(range(membership.world.size), peers.context)
        exchange, xs, outs = exchanges.describe(membership, order, own, sends, receives, None, True)
        if any(message.peer == ANY_SOURCE for message in exchange.receives):
            raise ValueError("a plan's receives must name their ranks; source=None is for eager calls")
        if any(x.view.is_copy and x.view.on_gpu for x in xs):
            raise ValueError("a plan needs x's own memory, and can read this only as a copy; try x.resolve_conj()")
        operands = [*xs, *outs]
        names = _names([(rank, each.peer, each.tag) for each in exchange.sends])
        names += _names([(each.peer, rank, each.tag) for each in exchange.receives])
        contents = [(each.dtype, each.contents()) for each in (*exchange.sends, *exchange.receives)]
        listed, bits = list(zip(names, contents, strict=True)), functools.reduce(_access, operands, 0)
        return Description("plan_exchange", extra=(listed[: len(xs)], listed[len(xs) :], bits))

    sent, expected, accesses = zip(*(each.extra for each in engine.meet(describe)), strict=True)
    _check(
        dict(each for listed in sent for each in listed), dict(each for listed in expected for each in listed), engine
    )
    given = tuple(map(tuple, sends)), tuple(map(tuple, receives))
    outs, arrays = [entry[0] for entry in given[1]], [operand.array for operand in operands]
    bits = functools.reduce(int.__or__, accesses)
    if bits & ON_GPU and engine.transports.needs_gpus(bits):
        engine.set_up_gpus()
    if bits & ON_GPU and engine.transports.runs_on_gpus(bits):
        with contextlib.ExitStack() as owned:
            if found := _on_gpus(engine, exchange, operands, names, owned):
                held = exchange, [keeper(operand.array) for operand in operands]
                owned.callback(lambda: held)  # until the plan is closed
                (step, counts), source = found, exchange.source or (lambda: order.current())
                linked = _linked(rank, [name for listed in sent for name, _ in listed])
                run = plan.runner(engine, step, source, outs, lambda: all(counts[r] >= counts[rank] for r in linked))

                def counted(stream: Any) -> Any:
                    counts[rank] += 1
                    return run(stream).copy()

                return Plan(membership, counted, True, owned.pop_all()), arrays

    def eager(stream: Any) -> list[Any]:
        calls.exchange("exchange", peers, *given, stream)
        return outs.copy()

    return Plan(membership, eager, capturable=False), arrays


def _on_gpus(
    engine: Engine,
    exchange: Exchange,
    operands: Sequence[Operand],
    names: Sequence[Hashable],
    owned: contextlib.ExitStack,
) -> tuple[steps.Step, memoryview] | None:
    """Return this rank's work, and the words in which the ranks count their calls."""
    membership, gpus, gpu = engine.membership, engine.transports.gpus, engine.membership.need_gpu()
    assert gpus and gpus.placement
    messages: list[Message] = [*exchange.sends, *exchange.receives]
    ends: list[End] = []

    def register() -> None:
        for index, (message, operand, name) in enumerate(zip(messages, operands, names, strict=True)):
            place, registration = operand.place, None
            is_reached = access.is_exportable(place) and (place.kind != VMM or gpus.maps(VMM))
            if message.nbytes and is_reached and index not in exchange.entangled:
                registration = Registration(exports.exportable(place, gpu), keeper(operand.array))
            ends.append(End(message, name, index < len(exchange.sends), registration))

    membership.control.confirm(register, "export its arrays")
    neighbours = Neighbours(membership, ends, gpus.placement, owned)
    if not neighbours.fits:
        return None
    deferred.plans.add(neighbours)
    owned.callback(deferred.plans.discard, neighbours)
    before = [functools.partial(streams.order, gpu, producer) for producer in exchange.producers]
    after: list[steps.Step] = [functools.partial(streams.order, gpu, then=producer) for producer in exchange.producers]
    if statistics := engine.statistics:
        reason = gpus.fallback or "an array cannot be mapped, or is overwritten" * neighbours.is_staged
        route = "copied once" + ", staged" * neighbours.is_staged
        nbytes = sum(message.nbytes for message in exchange.sends)
        after.append(lambda stream: statistics.count("plan_exchange", route, reason, nbytes))
    return steps.chain([*before, neighbours.step, *after]), neighbours.calls


def _access(bits: int, operand: Operand) -> int:
    if not operand.nbytes:
        return bits | ON_GPU * operand.view.on_gpu
    return bits | (ON_GPU if operand.view.on_gpu else ON_HOST) | IN_VMM * (operand.place.kind == VMM)


def _names(envelopes: Iterable[tuple[int, int, int]]) -> list[_Name]:
    seen, names = collections.Counter[tuple[int, int, int]](), []
    for envelope in envelopes:
        names.append((*envelope, seen[envelope]))
        seen[envelope] += 1
    return names


def _linked(rank: int, names: Sequence[_Name]) -> set[int]:
    """Return a rank, its neighbours, theirs, and so on."""
    linked = {rank}
    while more := {each for name in names if not linked.isdisjoint(name[:2]) for each in name[:2]} - linked:
        linked |= more
    return linked


def _check(sent: dict[_Name, tuple[int, str]], expected: dict[_Name, tuple[int, str]], engine: Engine) -> None:
    """Raise, on every rank alike, unless each send has its receive."""
    if sent == expected:
        return
    labels, problems = engine.membership.world.labels, []
    for name in sorted(name for name in sent.keys() | expected.keys() if sent.get(name) != expected.get(name)):
        sender, receiver, tag, _ = name
        what, wanted = (side[name][1] if name in side else "nothing" for side in (sent, expected))
        problems.append(
            f"with tag {tag} rank {labels[sender]} sends {what} where rank {labels[receiver]} expects {wanted}"
        )
    raise agreed(MismatchError(f"the ranks' calls of plan_exchange differ: {'; '.join(problems[:_MOST_PROBLEMS])}"))
