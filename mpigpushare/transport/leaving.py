"""What becomes of a rank's messages when its Group ends: those that can be are delivered, and the rest are named."""

from ..errors import MismatchError
from ..node.membership import Membership
from .links import Link
from .messages import Messages
from .outbox import Send

_PROBES = 20  # in a row, since MPI may take several to find a message that has arrived


def hand_over(messages: Messages, membership: Membership) -> list[str]:
    """Finish the receives that have matched, and wait until each send is taken or never can be. Return the problems."""
    inbox, outbox, health, labels = messages.inbox, messages.outbox, membership.control.health, membership.world.labels

    def is_there(link: Link) -> bool:
        return link.local < 0 or not health.departed([link.local])

    def owed() -> list[int]:
        links = [receive.arrival.link for receive in inbox.matched if receive.arrival]
        return [link.peer for link in (*links, *filter(is_there, messages.links.backlogged))]

    def open_sends() -> list[Send]:
        sends = [send for send in outbox.unreceived() if not send.error and is_there(send.link)]
        return [send for send in sends if send.link.local < 0 or not health.closing[send.link.local]]

    def advance() -> bool:
        messages.advance((), (), None)
        return True

    if not messages.is_pending() and not outbox.parked:
        return _refusals(messages)
    advance()
    inbox.posted.clear()
    messages.wait(lambda: advance() and not owed(), lambda: (owed(), False, "finish a message"))
    health.begin_closing()
    messages.wait(
        lambda: advance() and not open_sends(),
        lambda: ([send.link.peer for send in open_sends()], False, "receive a message before the Group is closed"),
    )
    advance()  # what a rank did before it left still counts
    lost = [(send.link.peer, send.message.tag) for send in outbox.unreceived() if not send.error]
    return _refusals(messages) + [_never_received(membership.world.label, labels[peer], tag) for peer, tag in lost]


def unreceived(messages: Messages, membership: Membership) -> list[str]:
    """Name the messages that have come in vain, and tell the senders on other nodes, who cannot see this rank leave."""
    for _ in range(_PROBES if messages.links.spans_nodes else 1):
        messages.poll()
    problems = []
    for (_, tag), arrivals in messages.inbox.unexpected.items():
        for arrival in arrivals:
            problems.append(_never_received(membership.world.labels[arrival.link.peer], membership.world.label, tag))
            if arrival.link.local < 0:
                messages.inbox.refuse(arrival, MismatchError(problems[-1]))
    messages.inbox.unexpected.clear()
    return problems


def _refusals(messages: Messages) -> list[str]:
    return [str(send.error) for send in messages.outbox.refused]


def _never_received(sender: int, receiver: int, tag: int) -> str:
    return f"rank {sender} sent a message with tag {tag} that rank {receiver} never received"
