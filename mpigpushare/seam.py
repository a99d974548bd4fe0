"""What a front end, such as the mpi4py drop-in, needs of a Group beyond its public methods."""

from .group import Group
from .node import process


def has_failed(group: Group) -> bool:
    return group._membership.control.health.failed


def check(group: Group) -> None:
    """Raise if a Group has failed or is closed, without a call on it."""
    if (health := group._membership.control.health).alarm[0]:
        health.check()


def disown_timeout(group: Group) -> None:
    """Keep a Group's timeout from applying to the user's handles and events, which take the longest of all."""
    del process.timeouts[group._membership.control.health]
