"""plan_exchange: sends and receives on fixed arrays, matched and mapped once."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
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


class Pairing:
    """This rank's messages in an exchange of all ranks, each matched with its other end. Its methods are collective."""

    exchange: Exchange
    #: ON_GPU, ON_HOST and IN_VMM, if any rank has such an array.
    accesses: int

    def __init__(self, engine: Engine, name: str, read: Callable[[], Exchange]) -> None:
        self._membership = engine.membership
        descriptions = engine.meet(lambda: self._describe(name, read()))
        *sides, accesses = zip(*(each.extra for each in descriptions), strict=True)
        sent, expected = (dict(each for listed in side for each in listed) for side in sides)
        _check(name, sent, expected, engine)
        self.accesses = functools.reduce(operator.or_, accesses)
        self.linked = _linked(engine.membership.world.rank, list(sent))
        self.arrays = [each.array for each in _transfers(self.exchange)]

    def connect(self, gpus: Gpus, owned: contextlib.ExitStack) -> Neighbours:
        """Map the arrays, or their stand-ins, for as long as `owned` is open."""
        membership, ends = self._membership, list[End]()
        assert gpus.placement

        def register() -> None:
            entangled = entries.entangled(self.exchange)
            for index, (transfer, name) in enumerate(zip(_transfers(self.exchange), self._names, strict=True)):
                array, registration = transfer.array, None
                place = operands.locate(array, membership)
                is_reached = access.is_exportable(place) and (place.kind != VMM or VMM in gpus.mappable)
                if transfer.nbytes and is_reached and index not in entangled and not array.is_of_graph:
                    registration = Registration(exports.exportable(place, membership.gpu), keeper(array.array))
                ends.append(End(array, transfer.rank, name, isinstance(transfer, Send), registration))

        membership.control.confirm(register, "export its arrays")
        neighbours = Neighbours(membership, ends, gpus.placement, owned)
        owned.callback(lambda: neighbours)
        return neighbours

    def _describe(self, name: str, exchange: Exchange) -> Description:
        self.exchange, rank = exchange, self._membership.world.rank
        if any(each.rank == headers.ANY_SOURCE for each in exchange.receives):
            raise ValueError(f"the receives of {name} must name their ranks; source=None is for ordinary calls")
        for send in exchange.sends:
            plan.check_own_memory(send.array)
        self._names = _names([(rank, each.rank, each.tag) for each in exchange.sends])
        self._names += _names([(each.rank, rank, each.tag) for each in exchange.receives])
        arrays, count = [each.array for each in _transfers(exchange)], len(exchange.sends)
        listed = [(each, _contents(array)) for each, array in zip(self._names, arrays, strict=True)]
        bits = functools.reduce(operator.or_, [_access(array, self._membership) for array in arrays], 0)
        return Description(name, extra=(listed[:count], listed[count:], bits))


def make(
    engine: Engine, messages: Messages, peers: Peers, sends: Iterable[Entry], receives: Iterable[Entry]
) -> tuple[Plan, list[Any]]:
    """Match all ranks' messages, and set up their copies. Return the plan and its arrays. Collective, in a session.

    `peers` has a context of the plan's own. Where the CPUs take part, the plan is an ordinary exchange in that.
    """
    membership = engine.membership
    given: list[tuple[Entry, ...]] = []

    def read() -> Exchange:
        given.extend(tuple(map(tuple, entries.checked(*each))) for each in ((sends, "sends"), (receives, "receives")))
        return messages.reader.read(Peers(range(membership.world.size), peers.context), given[0], given[1], None, True)

    pairing = Pairing(engine, "plan_exchange", read)
    outs, arrays = [entry[0] for entry in given[1]], [entry[0] for entry in (*given[0], *given[1])]
    bits = pairing.accesses
    gpus = engine.set_up_gpus() if bits & (ON_GPU | ON_HOST) == ON_GPU and engine.node is engine else None
    if gpus and runs_on_gpus(gpus, bits & IN_VMM) and (found := _on_gpus(engine, gpus, pairing, outs)):
        return found, arrays

    def ordinary(stream: Any) -> list[Any]:
        with engine.worker.context():
            messages.exchange("exchange", peers, given[0], given[1], stream)
        return outs.copy()

    return Plan(membership, ordinary), arrays


def _on_gpus(engine: Engine, gpus: Gpus, pairing: Pairing, outs: list[Any]) -> Plan | None:
    """Return None if some rank's copies do not fit one launch."""
    membership, exchange, arrays = engine.membership, pairing.exchange, pairing.arrays
    statistics = engine.worker.statistics
    with contextlib.ExitStack() as owned:
        neighbours = pairing.connect(gpus, owned)
        if not neighbours.fits:
            return None
        held = arrays, [keeper(each.array) for each in arrays]
        owned.callback(lambda: held)  # until the plan is closed
        for each in arrays:
            if each.has_history:
                LIBRARIES[type(each.array)].forget_history(each.array)
        reason = gpus.fallback or ("an array cannot be mapped, or is overwritten" if neighbours.is_staged else "")
        route, nbytes = (
            "copied once" + (", staged" if neighbours.is_staged else ""),
            sum(each.nbytes for each in exchange.sends),
        )

        def then() -> list[Any]:
            if statistics:
                statistics.count("plan_exchange", route, reason, nbytes)
            return outs.copy()

        program = Program(membership, neighbours.phases, (), neighbours.counts, pairing.linked)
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


def _check(
    call: str, sent: dict[_Name, tuple[int, str]], expected: dict[_Name, tuple[int, str]], engine: Engine
) -> None:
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
    raise agreed(MismatchError(f"the ranks' calls of {call} differ: {'; '.join(problems[:_MOST_PROBLEMS])}"))
