"""What becomes of a rank's messages when its Group ends: those that can be are delivered, and the rest are named."""

import math
import time

from ..errors import MismatchError
from ..node.membership import Membership
from .endpoint import Endpoint
from .links import Link
from .transfer import Send

_LAST_ANSWERS = 2.0  # seconds
_PROBES = 20  # in a row, since MPI may take several to find a message that has arrived


def hand_over(endpoint: Endpoint, membership: Membership, how: int) -> list[str]:
    """Finish the receives that have matched, and wait until each send is taken or never can be. Return the problems."""
    inbox, outbox, health, labels = endpoint.inbox, endpoint.outbox, membership.control.health, membership.world.labels

    deadline = math.inf

    def is_there(link: Link) -> bool:
        return link.local < 0 or not health.departed([link.local])

    def owed() -> list[int]:
        links = [receive.arrival.link for receive in inbox.matched if receive.arrival]
        return [link.peer for link in (*links, *filter(is_there, endpoint.links.backlogged))]

    def open_sends() -> list[Send]:
        sends = [send for send in outbox.unreceived() if not send.error and is_there(send.link)]
        return [
            each for each in sends if (may_answer() if each.link.local < 0 else not health.closing[each.link.local])
        ]

    def may_answer() -> bool:
        """Say whether a rank of another node may yet take a message, or its answer be on the way."""
        nonlocal deadline
        if deadline == math.inf and endpoint.links.world.have_all_parted():
            deadline = time.monotonic() + _LAST_ANSWERS
        return time.monotonic() < deadline

    def advance() -> bool:
        endpoint.advance_in_call()
        return True

    if not endpoint.is_pending() and not outbox.untaken:
        return _refusals(endpoint)
    advance()
    inbox.matching.posted.clear()
    endpoint.wait(lambda: advance() and not owed(), lambda: endpoint.describe(owed(), "finish a message"))
    health.begin_closing(how)
    endpoint.links.part()
    endpoint.wait(
        lambda: advance() and not open_sends(),
        lambda: endpoint.describe([send.rank for send in open_sends()], "receive a message before the Group is closed"),
    )
    advance()  # what a rank did before it left still counts
    lost = [(send.rank, send.tag) for send in outbox.unreceived() if not send.error]
    return _refusals(endpoint) + [_never_received(membership.world.label, labels[peer], tag) for peer, tag in lost]


def unreceived(endpoint: Endpoint, membership: Membership) -> list[str]:
    """Name the messages that have come in vain, and tell the senders on other nodes, who cannot see this rank leave."""
    for _ in range(_PROBES if endpoint.links.spans_nodes else 1):
        endpoint.poll()
    problems, world = [], membership.world
    for arrival in endpoint.inbox.matching.arrivals():
        problems.append(_never_received(world.labels[arrival.link.peer], world.label, arrival.tag))
        if arrival.link.local < 0:
            endpoint.inbox.refuse(arrival, MismatchError(problems[-1]))
    endpoint.inbox.matching.unexpected.clear()
    return problems


def _refusals(endpoint: Endpoint) -> list[str]:
    return [str(send.error) for send in endpoint.outbox.refused]


def _never_received(sender: int, receiver: int, tag: int) -> str:
    return f"rank {sender} sent a message with tag {tag} that rank {receiver} never received"
