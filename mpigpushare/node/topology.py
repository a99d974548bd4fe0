"""Where the ranks are: hosts, GPUs, and the routes between them."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ..cuda.device import Device
from ..errors import name_ranks
from .process import Identity


class Wish(NamedTuple):
    """What a rank can see, and the GPU it is bound to if it has no choice."""

    visible: tuple[Device, ...]
    fixed: Device | None


class Member(NamedTuple):
    process: Identity
    node: int
    device: Device | None
    mps: bool


def spread(wishes: Sequence[Wish]) -> list[Device | None]:
    """Give each rank of a node a GPU: evenly, by UUID, with consecutive ranks together."""
    devices = [wish.fixed for wish in wishes]
    load = collections.Counter(filter(None, devices))
    cohorts = collections.defaultdict(list)
    for rank, wish in enumerate(wishes):
        if wish.visible and not wish.fixed:
            cohorts[frozenset(wish.visible)].append(rank)
    for ranks in sorted(cohorts.values(), key=lambda ranks: len(wishes[ranks[0]].visible)):
        choices, picks = wishes[ranks[0]].visible, []
        for _ in ranks:
            picks.append(min(choices, key=load.__getitem__))
            load[picks[-1]] += 1
        for rank, device in zip(ranks, sorted(picks, key=choices.index), strict=True):
            devices[rank] = device
    return devices


class Topology:
    """Each rank's host and GPU, and the route between each pair. Print it."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        #: For each (importer, owner) on this node, once tried: why device memory cannot be mapped, or None.
        self._tried: dict[tuple[int, int], str | None] = {}

    def _route(self, importer: int, owner: int) -> str:
        first, second = self._members[importer], self._members[owner]
        if importer == owner:
            return "own memory"
        if first.node != second.node:
            return "MPI, through the host"
        if not first.device or not second.device:
            return "shared host memory"
        if reason := self._tried.get((importer, owner)):
            return f"shared host memory ({reason})"
        link = "same GPU" if first.device == second.device else "peer GPU"
        return f"device mapping, {link}" + ("" if (importer, owner) in self._tried else " (not tried)")

    def __str__(self) -> str:
        lines = []
        for rank, member in enumerate(self._members):
            gpu = f"{member.device}{', MPS' if member.mps else ''}" if member.device else "no GPU"
            lines.append(f"rank {rank}: {member.process.host}, {gpu}")
            routes = collections.defaultdict(list)
            for peer in range(len(self._members)):
                if peer != rank:
                    routes[self._route(rank, peer)].append(peer)
            lines += (f"  to {name_ranks(peers)}: {route}" for route, peers in routes.items())
        return "\n".join(lines)

    __repr__ = __str__
