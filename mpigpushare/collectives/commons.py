"""Memory that a Group's ranks set up for each other. Collective, and failing on all ranks or on none."""

from collections.abc import Callable, Sequence

from ..cuda.device import Gpu
from ..node.membership import Membership
from ..sharing import exports, host, ledger
from ..sharing.imports import Claim
from ..sharing.ledger import Ticket
from ..sharing.memory import Memory
from .calls import Description
from .schedule import Schedule


def pool(
    membership: Membership, make: Callable[[], Memory | None], use: Callable[[dict[int, Claim]], object], what: str
) -> dict[int, Claim]:
    """Have each rank make memory or not, claim all of it, and `use` it. It lasts as long as the claims."""
    own: list[Ticket] = []
    claims: dict[int, Claim] = {}

    def offer() -> Ticket | None:
        if memory := make():
            own.append(exports.grant(memory))
        return own[0] if own else None

    def claim() -> None:
        claims.update((rank, Claim(ticket)) for rank, ticket in enumerate(tickets) if ticket)
        use(claims)

    try:
        tickets = membership.control.confirm(offer, f"allocate {what}")
        membership.control.confirm(claim, f"map {what}")
    except BaseException:
        claims.clear()
        raise
    finally:
        for ticket in own:
            ledger.revoke(ticket)
    return claims


def host_memory(membership: Membership, nbytes: int, gpu: Gpu | None, what: str) -> tuple[Memory, Claim]:
    """Return one zeroed segment for the whole node, pinned for `gpu`, and what keeps it."""

    def attach(claims: dict[int, Claim]) -> None:
        memory = claims[0].map(None)
        if gpu:
            host.pin(memory, gpu)
            memory.kernel_address()

    claim = pool(membership, lambda: None if membership.control.rank else host.allocate(nbytes), attach, what)[0]
    return claim.map(None), claim


class Borrowed:
    """The peers' arrays that this rank has claimed for collectives."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self.claims: dict[tuple[int, int], Claim] = {}  # by rank and serial

    def addresses(
        self, schedule: Schedule, descriptions: Sequence[Description], own_rank: int
    ) -> dict[tuple[int, int], int]:
        """Map the peers' arrays that this rank uses where they lie, and only those."""
        addresses = {}
        for rank, side in sorted(schedule.direct):
            buffer = (descriptions[rank].x, descriptions[rank].out)[side]
            if rank != own_rank and buffer and buffer.ticket:
                key = rank, buffer.ticket.serial
                if key not in self.claims:
                    self.claims[key] = Claim(buffer.ticket)
                addresses[rank, side] = self.claims[key].map(self._gpu).ptr + buffer.offset
        return addresses
