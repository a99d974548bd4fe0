"""What a front end, such as the mpi4py drop-in, needs of a Group beyond its public methods."""

import collections
import contextlib

from .errors import Error
from .group import Group
from .messages.courier import Bytes, Courier
from .messages.transfer import Transfer
from .node import process
from .sharing.memory import HOST

__all__ = ["Bytes", "Courier", "Transfer"]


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


def courier(group: Group) -> Courier:
    """Return the quickest way to send bytes through a Group that has a GPU, and will have no other calls."""
    return Courier(group._life.worker, group._messages)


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
