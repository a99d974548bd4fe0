"""plan_exchange: sends and receives on fixed arrays, matched and mapped once."""

import collections
import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ..algorithms.schedule import IN_VMM, ON_GPU, ON_HOST
from ..arrays.frameworks import LIBRARIES, keeper
from ..arrays.operand import Operand
from ..calls import operands
from ..collectives import access, plan
from ..collectives.agreement import Description
from ..collectives.engine import Engine
from ..collectives.in_rounds import runs_on_gpus
from ..collectives.plan import Plan
from ..errors import MismatchError, agreed
from ..node.membership import Membership
from ..sharing import exports
from ..sharing.memory import VMM
from ..sharing.registrations import Registration
from ..transport.gpus import Gpus
from ..transport.program import Program
from . import entries, headers
from .calls import Messages
from .entries import Entry, Exchange
from .neighbours import End, Neighbours
from .transfer import Peers, Send, Transfer

_MOST_PROBLEMS = 3

#: A message's sender, receiver and tag, and how many such come before it.
_Name = tuple[int, int, int, int]


def make(
    engine: Engine, messages: Messages, peers: Peers, sends: Iterable[Entry], receives: Iterable[Entry]
) -> tuple[Plan, list[Any]]:
    """Match all ranks' messages, and set up their copies. Return the plan and its arrays. Collective, in a session.

    `peers` has a context of the plan's own. Where the CPUs take part, the plan is an ordinary exchange in that.
    """
    membership, rank = engine.membership, engine.membership.world.rank
    exchange: Exchange
    names: list[_Name]
    given: list[tuple[Entry, ...]] = []

    def describe() -> Description:
        nonlocal exchange, names
        given.extend(tuple(map(tuple, entries.checked(*each))) for each in ((sends, "sends"), (receives, "receives")))
        exchange = messages.reader.read(
            Peers(range(membership.world.size), peers.context), given[0], given[1], None, True
        )
        if any(each.rank == headers.ANY_SOURCE for each in exchange.receives):
            raise ValueError("a plan's receives must name their ranks; source=None is for ordinary calls")
        for send in exchange.sends:
            plan.check_own_memory(send.array)
        names = _names([(rank, each.rank, each.tag) for each in exchange.sends])
        names += _names([(each.rank, rank, each.tag) for each in exchange.receives])
        arrays, count = [each.array for each in _transfers(exchange)], len(exchange.sends)
        listed = [(name, _contents(array)) for name, array in zip(names, arrays, strict=True)]
        bits = functools.reduce(operator.or_, [_access(array, membership) for array in arrays], 0)
        return Description("plan_exchange", extra=(listed[:count], listed[count:], bits))

    *sides, accesses = zip(*(each.extra for each in engine.meet(describe)), strict=True)
    sent, expected = (dict(each for listed in side for each in listed) for side in sides)
    _check(sent, expected, engine)
    outs, arrays = [entry[0] for entry in given[1]], [entry[0] for entry in (*given[0], *given[1])]
    bits = functools.reduce(operator.or_, accesses)
    gpus = engine.set_up_gpus() if bits & (ON_GPU | ON_HOST) == ON_GPU and engine.node is engine else None
    if (
        gpus
        and runs_on_gpus(gpus, bits & IN_VMM)
        and (found := _on_gpus(engine, gpus, exchange, names, _linked(rank, list(sent)), outs))
    ):
        return found, arrays

    def ordinary(stream: Any) -> list[Any]:
        with engine.worker.context():
            messages.exchange("exchange", peers, given[0], given[1], stream)
        return outs.copy()

    return Plan(membership, ordinary), arrays


def _on_gpus(
    engine: Engine, gpus: Gpus, exchange: Exchange, names: Sequence[_Name], linked: set[int], outs: list[Any]
) -> Plan | None:
    """Return None if some rank's copies do not fit one launch."""
    membership, transfers, ends = engine.membership, _transfers(exchange), list[End]()
    arrays, statistics = [each.array for each in transfers], engine.worker.statistics
    assert gpus.placement

    def register() -> None:
        entangled = entries.entangled(exchange)
        for index, (transfer, name) in enumerate(zip(transfers, names, strict=True)):
            place, registration = operands.locate(transfer.array, membership), None
            is_reached = access.is_exportable(place) and (place.kind != VMM or VMM in gpus.mappable)
            if transfer.nbytes and is_reached and index not in entangled:
                registration = Registration(exports.exportable(place, membership.gpu), keeper(transfer.array.array))
            ends.append(End(transfer.array, transfer.rank, name, isinstance(transfer, Send), registration))

    membership.control.confirm(register, "export its arrays")
    with contextlib.ExitStack() as owned:
        neighbours = Neighbours(membership, ends, gpus.placement, owned)
        if not neighbours.fits:
            return None
        held = neighbours, [keeper(each.array) for each in arrays]
        owned.callback(lambda: held)  # until the plan is closed
        for each in arrays:
            if each.has_history:
                LIBRARIES[type(each.array)].forget_history(each.array)
        reason = gpus.fallback or "an array cannot be mapped, or is overwritten" * neighbours.is_staged
        route, nbytes = "copied once" + ", staged" * neighbours.is_staged, sum(each.nbytes for each in exchange.sends)

        def then() -> list[Any]:
            if statistics:
                statistics.count("plan_exchange", route, reason, nbytes)
            return outs.copy()

        program = Program(membership, neighbours.phases, (), neighbours.counts, linked)
        run = plan.queueing(engine, program, plan.source_of(engine, exchange.source, arrays), arrays, then)
        return Plan(membership, run, program, owned.pop_all())


def _transfers(exchange: Exchange) -> list[Transfer]:
    return [*exchange.sends, *exchange.receives]


def _contents(array: Operand) -> tuple[int, str]:
    code, details = headers.code_of(array.dtype)
    return code, headers.contents(array.nbytes, code, details)


def _access(array: Operand, membership: Membership) -> int:
    if not array.nbytes:
        return ON_GPU * array.on_gpu
    return (ON_GPU if array.on_gpu else ON_HOST) | IN_VMM * (operands.locate(array, membership).kind == VMM)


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
