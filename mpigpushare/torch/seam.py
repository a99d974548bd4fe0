"""What the backend needs of a Group beyond its public methods."""

import contextlib
from typing import NoReturn

from ..calls.request import Request
from ..collectives.call import Call
from ..errors import TimeoutError
from ..group import Group
from ..messages.transfer import Receive
from ..node import waiting
from ..node.health import CLOSED
from ..node.process import Identity
from ..settings import log
from ..sharing import deferred

_PARTING = 0.5  # seconds for which a rank that has closed waits for the others


def shares_gpu(group: Group) -> bool:
    """Say whether a Group is on one node, where some rank's GPU has other processes too. Collective."""
    membership = group._membership
    is_shared = membership.is_time_sliced or membership.member.mps
    return group.node is group and any(membership.control.gather(is_shared))


def has_raised(group: Group) -> bool:
    """Say whether a Group has failed, and the program has been told."""
    health = group._membership.control.health
    return health.failed and health.raised


def dead(group: Group) -> set[Identity]:
    return group._membership.control.health.dead


def excuse(group: Group) -> None:
    """Take it that the program has been told of a Group's failure."""
    group._membership.control.health.raised = True


def has_run(request: Request) -> bool:
    """Say whether waiting for a request would wait for no rank. Unlike `test`, this does not ask the GPU."""
    return request._operation.is_done


def has_left(group: Group, rank: int | None) -> bool:
    """Say whether a rank of this node has closed the Group or exited. None stands for all other ranks."""
    membership = group._membership
    gone = set(membership.ranks) - {membership.ranks[each] for each in membership.control.health.present()}
    return len(gone | {group.rank}) == group.size if rank is None else rank != group.rank and rank in gone


def label(group: Group, rank: int) -> int:
    """Return a rank as messages name it."""
    return group._membership.world.labels[rank]


def refuse(group: Group, error: Exception) -> NoReturn:
    """Take the place of a collective that this rank cannot call, so that all ranks raise."""
    with group._engine.session():
        group._engine.refuse(error)


def fail(group: Group, error: Exception) -> None:
    """Fail a Group on all ranks, for an error that the program knows of."""
    group._membership.control.health.abandon(error)


def close(group: Group) -> None:
    """Close a Group once this rank's messages have been received, however long the other ranks go on.

    If they close in a moment too, what they had mapped is freed now, and otherwise in a later call or at exit.
    """
    health = group._membership.control.health
    if health.alarm[0]:
        group.close()
        return
    try:
        with group._engine.session():
            group._life.hand_over(CLOSED)
            if leftovers := group._life.leftovers():
                log.info("%s", str(leftovers))
            _await_readers(group)
    finally:
        group._life.close(waits=False)
    with contextlib.suppress(TimeoutError):
        waiting.until(lambda: health.failed or not health.present(), _PARTING, str)
    deferred.collect()


def _await_readers(group: Group) -> None:
    """Wait until the receivers' GPUs have read this rank's messages, whose memory ends with the process."""
    group._life.worker.counters.wait_on_cpu([mark for mark, _ in group._messages.endpoint.outbox.buffer.draining])


def set_timeout(group: Group, seconds: float) -> None:
    membership = group._membership
    for each in (membership.world, membership.local, membership.control, membership.control.health):
        each.timeout = seconds


def awaited(group: Group, request: Request) -> str:
    """Say for whom a request is waiting, as far as that is known."""
    if isinstance(request._operation, Call) and (wait := group._engine.queue.awaited()):
        return wait.text
    return f"rank {label(group, group.rank)} is waiting for its {request._operation}"


def is_receive(request: Request) -> bool:
    return isinstance(request._operation, Receive)
