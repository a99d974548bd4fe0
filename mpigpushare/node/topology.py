"""Where the ranks are: hosts, GPUs, and the routes between them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cuda.device import Device
from ..errors import name_ranks
from .process import Identity


class Wish(NamedTuple):
    """What a rank can see, and the GPU it is bound to if it has no choice."""

    visible: tuple[Device, ...]
    fixed: Device | None
    #: Where it starts to look among equally loaded GPUs, so that Groups of other ranks of the node get others.
    first: int = 0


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
        for rank in ranks:
            first = wishes[rank].first % len(choices)
            picks.append(min(choices[first:] + choices[:first], key=load.__getitem__))
            load[picks[-1]] += 1
        for rank, device in zip(ranks, sorted(picks, key=choices.index), strict=True):
            devices[rank] = device
    return devices


@dataclass
class Verdicts:
    """What trying the routes on this node has shown. Empty until a call involves a GPU."""

    #: For each (importer, owner): why device memory cannot be mapped, or None if it can.
    pairs: dict[tuple[Member, Member], str | None] = field(default_factory=dict)
    #: The pairs whose mapping works, but was timed to be slower than host memory.
    slow: set[tuple[Member, Member]] = field(default_factory=set)
    #: How collectives on GPU arrays run instead of over device mappings, if they must.
    fallback: str | None = None

    def route(self, importer: Member, owner: Member) -> str:
        if importer == owner:
            return "own memory"
        if importer.node != owner.node:
            return "MPI, through the host"
        if not importer.device or not owner.device:
            return "shared host memory"
        if reason := self.pairs.get((importer, owner)):
            return f"shared host memory ({reason})"
        if (importer, owner) in self.slow:
            return "device mapping, peer GPU, but for large arrays shared host memory, which is faster"
        link = "same GPU" if importer.device == owner.device else "peer GPU"
        return f"device mapping, {link}" + ("" if (importer, owner) in self.pairs else " (not tried)")


class Topology:
    """Each rank's host and GPU, and each pair's route with the reason for any fallback. Print it."""

    def __init__(self, members: Sequence[Member], verdicts: Verdicts) -> None:
        self._members, self._verdicts = members, verdicts

    def __str__(self) -> str:
        lines = []
        for rank, member in enumerate(self._members):
            gpu = f"{member.device}{', MPS' if member.mps else ''}" if member.device else "no GPU"
            lines.append(f"rank {rank}: {member.process.host}, {gpu}")
            routes = collections.defaultdict(list)
            for peer, other in enumerate(self._members):
                if peer != rank:
                    routes[self._verdicts.route(member, other)].append(peer)
            lines += (f"  to {name_ranks(peers)}: {route}" for route, peers in routes.items())
        if self._verdicts.fallback:
            lines.append(f"On this node, collectives on GPU arrays {self._verdicts.fallback}")
        return "\n".join(lines)

    __repr__ = __str__
