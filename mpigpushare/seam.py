"""What a front end, such as the mpi4py drop-in, needs of a Group beyond its public methods."""

import collections
import contextlib
from typing import Any

from .collectives.ragged import ExactCounts
from .errors import Error
from .group import Group
from .messages.buffer import Spot
from .messages.parcels import Parcels
from .messages.transfer import Arrival
from .node import process
from .sharing.memory import HOST

__all__ = ["Arrival", "ExactCounts", "Parcels", "Spot"]


def collective(group: Group, name: str, x: Any, out: Any, op: Any, root: Any, stream: int, counts: Any) -> None:
    """Make a collective on arrays that need no order with other streams. The GPU's context must be current."""
    group._engine.call(name, x, out, op, root, stream, counts)


def has_failed(group: Group) -> bool:
    return group._membership.control.health.failed


def check(group: Group) -> None:
    """Raise if a Group has failed or is closed, without a call on it."""
    if (health := group._membership.control.health).alarm[0]:
        health.check()


def disown_timeout(group: Group) -> None:
    """Keep a Group's timeout from applying to the user's handles and events, which take the longest of all."""
    del process.timeouts[group._membership.control.health]


def allow_leftovers(group: Group) -> None:
    """Keep messages and requests that are left at exit from being an error."""
    group._life.minds_leftovers = False


def parcels(group: Group) -> Parcels:
    """Take over a Group that has no GPU yet. It has no other calls, and what is left at exit is no error."""
    allow_leftovers(group)
    return Parcels(group._life.worker, group._messages)


def vote(group: Group, is_waiting: bool) -> None:
    """Tell the node's ranks whether this one has long been waiting to agree on a call."""
    control = group._membership.control
    control.voting[control.rank] = is_waiting


def absent_voters(group: Group) -> list[int]:
    """Return the Group's ranks on this node that have not said so."""
    membership = group._membership
    return [
        rank for rank, is_waiting in zip(membership.ranks, membership.control.voting, strict=True) if not is_waiting
    ]


def held_bytes(group: Group) -> int:
    """Return the most GPU memory of any one rank that an idle Group holds through this rank."""
    held = collections.Counter[object]()
    for ticket in group._life.worker.mappings.tickets():
        held[ticket.process] += ticket.size * (ticket.kind != HOST)
    return max(held.values(), default=0)


def leave(group: Group) -> None:
    """Close a Group on which no rank will call again, without waiting for the others to close it too."""
    with contextlib.suppress(Error):  # a failure concerns the calls that were made, and they have raised it
        group._life.close(waits=False)
