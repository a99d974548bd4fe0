"""Shared scratch: memory that a Group's ranks set up for each other. Collective, and failing on all or on none."""

from collections.abc import Callable, Sequence

import numpy as np

from ..cuda import steps, streams
from ..cuda.device import Gpu
from ..node import numa, waiting
from ..node.membership import Membership
from ..sharing import exports, host, ledger
from ..sharing.imports import Claim
from ..sharing.ledger import Ticket
from ..sharing.memory import Memory


def share(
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


def host_memory(
    membership: Membership, nbytes: int, gpu: Gpu | None, what: str, users: Sequence[int] = ()
) -> tuple[Memory, Claim]:
    """Return one zeroed segment for the whole node, pinned for `gpu`, and what keeps it.

    `users` has a rank for each of its equal parts, which then lies on the NUMA node of that rank's GPU.
    """

    def make() -> Memory | None:
        if membership.control.rank:
            return None
        nodes = {rank: numa.node_of(membership.neighbours[rank].device) for rank in set(users)}
        return host.allocate(nbytes, [nodes[rank] for rank in users])

    def attach(claims: dict[int, Claim]) -> None:
        memory = claims[0].map(None)
        if gpu:
            host.pin(memory, gpu)
            memory.kernel_address()

    claim = share(membership, make, attach, what)[0]
    return claim.map(None), claim


def upload(membership: Membership, address: int, content: bytes) -> None:
    """Write to memory of this rank's GPU, and wait for that but for none of the program's work."""
    array, control = np.frombuffer(content, np.uint8), membership.control
    with streams.private_stream(membership.need_gpu()) as stream:
        steps.copy(address, array.ctypes.data, array.nbytes)(stream)
        awaited = f"rank {control.health.labels[control.rank]} is waiting for its GPU to clear some flags"
        waiting.until(streams.idle_test(stream), control.timeout, lambda: awaited)
