"""Each collective and each kind of message, by name, as a trial of the benchmark's.

Messages do the work of an alltoall. So they cross between every pair of ranks, and have its reference.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ...group import Group
from ..bench import nccl, step_peers, variants
from ..bench.cases import COLLECTIVES, OF_ANY_LENGTH, REDUCTIONS, Case
from ..bench.rig import Trial
from .arenas import DTYPE, ArenaRig


def _send(group: Group, x: list[Any], y: list[Any]) -> None:
    """The ranks pair up in rounds, and take turns, since a large send waits for its receiver."""
    for turn in range(group.size):
        peer = (turn - group.rank) % group.size
        if peer == group.rank:
            group.sendrecv(x[peer], peer, source=peer, out=y[peer])
        elif peer > group.rank:
            group.send(x[peer], peer)
            group.recv(y[peer], peer)
        else:
            group.recv(y[peer], peer)
            group.send(x[peer], peer)


def _sendrecv(group: Group, x: list[Any], y: list[Any]) -> None:
    for shift in range(group.size):
        dest, source = (group.rank + shift) % group.size, (group.rank - shift) % group.size
        group.sendrecv(x[dest], dest, source=source, out=y[source])


def _isend(group: Group, x: list[Any], y: list[Any]) -> None:
    for request in [*map(group.irecv, y, range(group.size)), *map(group.isend, x, range(group.size))]:
        request.wait()


_ONE_BY_ONE = {"send": _send, "sendrecv": _sendrecv, "isend": _isend}
NAMES = (*COLLECTIVES, *_ONE_BY_ONE, "exchange")
WITH_PLANS = tuple(name for name in NAMES if name not in (*OF_ANY_LENGTH, *_ONE_BY_ONE))
_AS_GROUPED_SENDS = ("alltoall", "alltoallv", "isend", "exchange")  # in NCCL
_NOT_IN_NCCL = ("scan", "exscan", "allgatherv", "gatherv", "scatterv", "send", "sendrecv")
IN_NCCL = tuple(name for name in NAMES if name not in _NOT_IN_NCCL)


def case_of(name: str, size: int, ranks: int) -> Case:
    collective = name if name in COLLECTIVES else "alltoall"
    return Case(collective, DTYPE.name, "sum" if name in REDUCTIONS else None, size, False, ranks)


def ordinary(rig: ArenaRig, name: str, case: Case) -> contextlib.AbstractContextManager[Trial]:
    return variants.with_out(rig, case, shared=True) if name in COLLECTIVES else _messages(rig, name, case)


def planned(rig: ArenaRig, name: str, case: Case) -> contextlib.AbstractContextManager[Trial]:
    return variants.planned(rig, case, captured=False) if name in COLLECTIVES else _messages(rig, "plan", case)


def by_nccl(rig: ArenaRig, name: str, case: Case) -> contextlib.AbstractContextManager[Trial]:
    return _grouped_sends(rig, case) if name in _AS_GROUPED_SENDS else nccl.trial(rig, case)


@contextlib.contextmanager
def _messages(rig: ArenaRig, name: str, case: Case) -> Iterator[Trial]:
    x, y = rig.pieces(case)
    source, target = rig.library.address(x[0]), rig.library.address(y[0])
    lists = [list(zip(side, range(case.ranks), strict=True)) for side in (x, y)]
    if name == "plan":
        with rig.group.plan_exchange(*lists) as plan:
            yield Trial(functools.partial(plan, rig.library.stream if rig.gpu else None), source, target)
    elif name == "exchange":
        yield Trial(functools.partial(rig.group.exchange, *lists), source, target)
    else:
        yield Trial(functools.partial(_ONE_BY_ONE[name], rig.group, x, y), source, target)


@contextlib.contextmanager
def _grouped_sends(rig: ArenaRig, case: Case) -> Iterator[Trial]:
    with contextlib.ExitStack() as stack:
        peer, (x, y) = step_peers.PEERS["nccl"](rig, case, stack), rig.arrays(case)
        call = functools.partial(peer.alltoallv, x, [case.count] * case.ranks, out=y)
        yield Trial(call, rig.library.address(x), rig.library.address(y))
