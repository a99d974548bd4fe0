"""What a Group finds out about its node's GPUs at the first call that involves one."""

import itertools

from ..cuda.device import visible
from ..errors import UnreachableError
from ..node import launcher, process
from ..node.messages import agreed
from ..node.site import Site
from ..node.topology import Verdicts
from ..settings import log
from ..sharing.memory import DEVICE, HOST, VMM
from . import choice, routes
from .choice import Placement, Seat

MAX_RANKS = 128  # the addresses of one task must fit in a kernel's argument


class Gpus:
    """Making one is collective."""

    def __init__(self, site: Site) -> None:
        self._site, self._warned = site, False
        self.routes = routes.try_all(site)
        seats = site.control.confirm(lambda: _seat(site), "describe its GPU")
        #: None if calls cannot run on the GPUs, and go through the CPU.
        self.placement: Placement | None = None
        if all(seats) and self.routes.works(HOST) and len(seats) <= MAX_RANKS:
            self.placement = choice.place(seats, site.options.wait, self.routes.works(DEVICE), site.overrides)
        self._record(site.verdicts)
        log.debug("rank %d: %s", site.world.rank, self.placement)

    def note_fallback(self, *kinds: str) -> None:
        """Collective. Warn once, or if the Group is strict raise, where a call takes a slower route."""
        site, labels = self._site, self._site.control.health.labels
        broken = [kind for kind in (HOST, DEVICE, *kinds) if not self.routes.works(kind)]
        if site.control.size > MAX_RANKS:
            cause = f"a node has more than {MAX_RANKS} ranks"
        elif not broken or (site.overrides.route == "host" and HOST not in broken):
            return
        else:
            cause = self.routes.explain(broken[0], labels)
        if site.options.strict:
            raise agreed(UnreachableError(f"{cause}. The Group is strict, so it takes no slower route"))
        if not self._warned and site.control.rank == 0:
            slower = "staging on the GPU" if broken == [VMM] else "shared host memory" if self.placement else "the CPUs"
            log.warning("%s. Collectives go through %s, which is slower", cause, slower)
        self._warned = True

    def _record(self, verdicts: Verdicts) -> None:
        members, faults = self._site.neighbours, self.routes.faults[DEVICE]
        for importer, owner in itertools.permutations(range(len(members)), 2):
            verdicts.pairs[members[importer], members[owner]] = faults.get((importer, owner))
        if not self.routes.works(HOST):
            verdicts.fallback = f"run on the CPUs: {self.routes.explain(HOST, self._site.control.health.labels)}"
        elif faults:
            verdicts.fallback = "go through shared host memory between all ranks"


def _seat(site: Site) -> Seat | None:
    if not (gpu := site.gpu):
        return None
    users = len(process.users[gpu.device.uuid])
    # Ranks that have been in no Group with this one may be on its GPU too, unless there are enough GPUs for all.
    started = launcher.detect()
    if started and started.local_size > sum(process.on_this_node.values()):
        gpus = set(process.users) | {each.device.uuid for each in visible()}
        users = max(users, -(-started.local_size // len(gpus)))
    atomics = all(gpu.has_atomics_to(member.device) for member in site.neighbours if member.device)
    return Seat(gpu.device.uuid, gpu.multiprocessors, users, site.members[site.world.rank].mps, atomics)
