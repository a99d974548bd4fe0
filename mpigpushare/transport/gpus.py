"""What a Group finds out about its node's GPUs at the first call that involves one."""

import functools
import itertools

from ..algorithms import choice
from ..algorithms.choice import Placement, RankGpu
from ..cuda.device import visible
from ..errors import UnreachableError, agreed
from ..node import launcher, process
from ..node.membership import Membership
from ..node.topology import Verdicts
from ..settings import log
from ..sharing.memory import DEVICE, HOST, VMM
from . import routes

MAX_RANKS = 128  # the addresses of one task must fit in a kernel's argument


class Gpus:
    """Making one is collective."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._warned = membership, False
        self.fallback: str | None = None  # why calls take a slower route
        self.routes = routes.find(membership)
        ranks = membership.control.confirm(lambda: _rank_gpu(membership), "describe its GPU")
        #: None if calls cannot run on the GPUs, and go through the CPU.
        self.placement: Placement | None = None
        if all(ranks) and self.routes.works(HOST) and len(ranks) <= MAX_RANKS:
            self.placement = choice.place(
                ranks, membership.options.wait, self.routes.works(DEVICE), membership.overrides
            )
            self.executors_for = functools.cache(
                functools.partial(choice.executors_for, self.placement, membership.control.rank)
            )
        self.has_faults = any(self.routes.faults.values()) or len(ranks) > MAX_RANKS
        self._record(membership.verdicts)
        log.debug("rank %d: %s", membership.world.rank, self.placement)

    def note_fallback(self, *kinds: str) -> None:
        """Warn once, or if the Group is strict raise, where a call takes a slower route. All ranks do so together."""
        membership, labels = self._membership, self._membership.control.health.labels
        broken = [kind for kind in (HOST, DEVICE, *kinds) if not self.routes.works(kind)]
        if membership.control.size > MAX_RANKS:
            cause = f"a node has more than {MAX_RANKS} ranks"
        elif not broken or (membership.overrides.route == "host" and HOST not in broken):
            return
        else:
            cause = self.routes.explain(broken[0], labels)
        self.fallback = cause
        if membership.options.strict:
            raise agreed(UnreachableError(f"{cause}. The Group is strict, so it takes no slower route"))
        if not self._warned and membership.control.rank == 0:
            slower = "staging on the GPU" if broken == [VMM] else "shared host memory" if self.placement else "the CPUs"
            log.warning("%s. Collectives go through %s, which is slower", cause, slower)
        self._warned = True

    def _record(self, verdicts: Verdicts) -> None:
        members, faults = self._membership.neighbours, self.routes.faults[DEVICE]
        for importer, owner in itertools.permutations(range(len(members)), 2):
            verdicts.pairs[members[importer], members[owner]] = faults.get((importer, owner))
        if not self.routes.works(HOST):
            verdicts.fallback = f"run on the CPUs: {self.routes.explain(HOST, self._membership.control.health.labels)}"
        elif faults:
            verdicts.fallback = "go through shared host memory between all ranks"


def _rank_gpu(membership: Membership) -> RankGpu | None:
    if not (gpu := membership.gpu):
        return None
    users = len(process.users[gpu.device.uuid])
    # Ranks that have been in no Group with this one may be on its GPU too, unless there are enough GPUs for all.
    started = launcher.detect()
    if started and started.local_size > sum(process.on_this_node.values()):
        gpus = set(process.users) | {each.device.uuid for each in visible()}
        users = max(users, -(-started.local_size // len(gpus)))
    atomics = all(gpu.has_atomics_to(member.device) for member in membership.neighbours if member.device)
    return RankGpu(gpu.device.uuid, gpu.multiprocessors, users, membership.member.mps, atomics)
