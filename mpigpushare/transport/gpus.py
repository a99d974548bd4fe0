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
from . import flag_trial, routes, slow_links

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
        #: The ranks whose GPU memory this one maps, to execute their calls.
        self.mapped_ranks: frozenset[int] = frozenset()
        #: Whether this rank may execute, and the kinds of memory that can be mapped by all the pairs that map any.
        self.executes, self.mappable = False, set[str]()
        if all(ranks) and self.routes.works(HOST) and len(ranks) <= MAX_RANKS:
            self.placement = placement = self._place(ranks)
            rank = membership.control.rank
            self.executes = rank in placement.executor_of
            if placement.mapped:
                self.mappable = {kind for kind in (DEVICE, VMM) if self.routes.pairs_without(kind) <= placement.broken}
            if placement.mapped and self.executes:
                self.mapped_ranks = frozenset(r for r in range(len(ranks)) if (rank, r) not in placement.broken)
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
        if self._warned:
            return
        self._warned, members = True, membership.neighbours
        faults = {
            (members[importer].process, members[owner].process, kind)
            for kind in broken
            for importer, owner in self.routes.pairs_without(kind)
        }
        is_old = broken and faults <= process.warned_routes  # as in the parts of a Group that has warned
        process.warned_routes.update(faults)
        if not is_old and membership.control.rank == 0:
            slower = "staging on the GPU" if broken == [VMM] else "shared host memory" if self.placement else "the CPUs"
            where = " between such ranks" if self.placement and self.placement.broken else ""
            log.warning("%s. Collectives go through %s%s, which is slower", cause, slower, where)

    def _place(self, ranks: list[RankGpu]) -> Placement:
        """Try what the driver does not promise, and decide. Links with native atomics are NVLink, and need no trial."""
        membership, broken = self._membership, self.routes.pairs_without(DEVICE)
        place = functools.partial(
            choice.place, wait=membership.options.wait, overrides=membership.overrides, broken=broken
        )
        placement = place(ranks)
        if all(each.atomics for each in ranks) or not placement.mapped:
            return placement
        hoped = place([each._replace(atomics=True) for each in ranks])
        if hoped.packet_blocks and flag_trial.passes(membership, hoped):
            placement = hoped
        return placement._replace(slow=slow_links.find(membership, broken))

    def _record(self, verdicts: Verdicts) -> None:
        members, faults = self._membership.neighbours, self.routes.faults[DEVICE]
        for importer, owner in itertools.permutations(range(len(members)), 2):
            verdicts.pairs[members[importer], members[owner]] = faults.get((importer, owner))
        for importer, owner in self.placement.slow if self.placement else ():
            verdicts.slow.add((members[importer], members[owner]))
        if not self.routes.works(HOST):
            verdicts.fallback = f"run on the CPUs: {self.routes.explain(HOST, self._membership.control.health.labels)}"
        elif faults:
            ranks = "the ranks that have no mapping" if self.placement and self.placement.mapped else "all ranks"
            verdicts.fallback = f"go through shared host memory between {ranks}"


def _rank_gpu(membership: Membership) -> RankGpu | None:
    if not (gpu := membership.gpu):
        return None
    users = len(process.users[gpu.device.uuid])
    # Ranks that have been in no Group with this one may be on its GPU too.
    started = launcher.detect()
    if started and started.local_size > sum(process.on_this_node.values()):
        hidden = process.users.keys() - {each.device.uuid for each in visible()}
        users = choice.users_of_gpu(users, started.local_size, len(visible()), len(hidden), launcher.allotted_gpus())
    atomics = all(gpu.has_atomics_to(member.device) for member in membership.neighbours if member.device)
    return RankGpu(gpu.device.uuid, gpu.multiprocessors, users, membership.member.mps, atomics)
