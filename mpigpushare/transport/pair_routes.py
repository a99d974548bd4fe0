"""Whether one rank can read another's GPU memory, as those two find out. Until then data goes through the host."""

import numpy as np

from ..algorithms.choice import PINNED_STAGING_BYTES, SLOW_LINK_BYTES
from ..cuda import steps
from ..errors import UnreachableError
from ..kernels import copies
from ..node import process
from ..node.membership import Membership
from ..settings import log
from ..sharing import imports
from ..sharing.ledger import Ticket
from ..sharing.memory import DEVICE, HOST
from ..sharing.pairs import PairMappings
from . import notes, routes, slow_links
from .clocks import PATTERN, PATTERN_AT, Clocks
from .links import Link
from .mover import Mover

_has_warned = False


class PairRoutes:
    def __init__(self, membership: Membership, clocks: Clocks, mover: Mover, mappings: PairMappings) -> None:
        self._membership, self._clocks, self._mover, self._mappings = membership, clocks, mover, mappings
        self.is_strict = membership.options.strict
        self._scratch: Ticket | None = None
        self._probed: set[Link] = set()
        self._faults: dict[Link, str] = {}

    def reaches(self, link: Link, nbytes: int) -> bool | None:
        """Say whether a peer is to read a message from this rank's GPU. If that is not known yet, ask it to try."""
        if nbytes > SLOW_LINK_BYTES and self._is_slow(link):
            return False
        if link.reads_ours is None and link not in self._probed:
            membership, peer = self._membership, self._membership.members[link.peer]
            if link.local < 0 or not peer.device or membership.overrides.route == "host":
                link.reads_ours = False
            elif link.peer == membership.world.rank or routes.works_between(membership.member, peer):
                link.reads_ours = True
            else:
                link.tell(ticket := self.scratch_ticket())
                link.post(notes.note(notes.PROBE, serial=ticket.serial))
                self._probed.add(link)
        return link.reads_ours

    def scratch_ticket(self) -> Ticket:
        self._scratch = self._scratch or self._mappings.grant(self._clocks.scratch())
        return self._scratch

    def try_route(self, link: Link) -> bool:
        """Say whether this rank can read a peer's GPU memory, after answering its probe. If it sent none, it knows."""
        if serial := link.probe:
            link.probe = 0
            if fault := self._try(link, serial):
                own, peer = self._membership.world.label, self._membership.world.labels[link.peer]
                self._faults[link] = f"rank {own} cannot map the device memory of rank {peer}: {fault}"
                if not self.is_strict:
                    self._warn(link)
            link.post(notes.note(notes.ROUTE, int(not fault)))
        return link not in self._faults

    def strict_fault(self, link: Link) -> UnreachableError | None:
        if self.try_route(link):
            return None
        return UnreachableError(f"{self._faults[link]}. The Group is strict, so it takes no slower route")

    def describe(self, link: Link, on_gpu: bool, kind: str, nbytes: int, in_pieces: bool) -> tuple[str, str]:
        """Return the route of a parked message, and why it took no faster one."""
        if link.local < 0:
            return "MPI, through host memory", ""
        route, reason = "parked in host memory" if kind == HOST else "parked on the GPU", ""
        if in_pieces:
            route, reason = f"{route}, in pieces", "the buffer had no room for all of it"
        elif on_gpu and nbytes > SLOW_LINK_BYTES and self._is_slow(link):
            reason = "that is faster than the link between the two GPUs"
        elif on_gpu and link.reads_ours is not True and nbytes > PINNED_STAGING_BYTES * self._membership.is_time_sliced:
            reason = f"the receiver {'has not yet tried' if link.reads_ours is None else 'has no'} route to this GPU"
        elif on_gpu and nbytes > PINNED_STAGING_BYTES:
            reason = "it is a send, or x is a temporary or new, or the receiver was late"
        return route, reason

    def _warn(self, link: Link) -> None:
        """Warn of this process's first such peer, unless a collective has. Under device cgroups every peer is one."""
        global _has_warned
        route = process.me, self._membership.members[link.peer].process, DEVICE
        is_news = not _has_warned and route not in process.warned_routes
        _has_warned |= is_news
        say = log.warning if is_news else log.info
        say("%s. Its messages come through shared host memory, which is slower", self._faults[link])

    def _is_slow(self, link: Link) -> bool:
        return slow_links.is_slow(self._membership.members[link.peer].device, self._membership.member.device)

    def _try(self, link: Link, serial: int) -> str | None:
        """Read the pattern with a kernel, as messages are read. An open that succeeds proves little."""
        gpu, ticket, found = self._membership.need_gpu(), link.tickets[serial], np.empty(len(PATTERN), np.uint8)
        try:
            theirs = self._mappings.attach(link.local, ticket).ptr + PATTERN_AT
        except UnreachableError as error:
            return str(error)
        own = self._clocks.scratch().ptr + 2 * PATTERN_AT
        fetch = copies.copier(gpu).step([copies.task(found.size, theirs, own)])
        self._mover.run_now(
            [steps.fill(own, 0, found.size // 4), fetch, steps.copy(found.ctypes.data, own, found.size)]
        )
        return None if found.tobytes() == PATTERN else imports.explain(ticket, gpu, "reads came back wrong")
