"""What a front end, such as the mpi4py drop-in, needs of a Group beyond its public methods."""

import collections
import contextlib
from typing import Any, NoReturn

from .calls.request import Request
from .collectives.call import Call
from .collectives.pauses import Meeting
from .collectives.ragged import ExactCounts
from .errors import Error, TimeoutError
from .group import Group
from .messages.buffer import Spot
from .messages.parcels import Parcels
from .messages.transfer import Arrival, Receive, Send
from .node import process, waiting
from .node.health import CLOSED
from .node.process import Identity
from .settings import log
from .sharing import deferred
from .sharing.memory import HOST

__all__ = ["Arrival", "ExactCounts", "Parcels", "Spot"]

_PARTING = 0.5  # seconds for which a rank that has closed waits for the others


def call(group: Group, name: str, x: Any, out: Any, op: Any = None, root: Any = None, counts: Any = None) -> Any:
    """Make a collective or a barrier by its name, as `Group.start` starts one. Any ragged one takes ExactCounts."""
    return group._calls.collective(name, x, out, op, root, None, counts)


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


def close_alone(group: Group) -> None:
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
        waiting.until(lambda: health.failed or not health.present(), _PARTING)
    deferred.collect()


def _await_readers(group: Group) -> None:
    """Wait until the receivers' GPUs have read this rank's messages, whose memory ends with the process."""
    group._life.worker.counters.wait_on_cpu([mark for mark, _ in group._messages.endpoint.outbox.buffer.draining])


def fail(group: Group, error: Exception) -> None:
    """Fail a Group on all ranks, for an error that the program knows of."""
    group._membership.control.health.abandon(error)


def refuse(group: Group, error: Exception) -> NoReturn:
    """Take the place of a collective that this rank cannot call, so that all ranks raise."""
    with group._engine.session():
        group._engine.refuse(error)


def has_raised(group: Group) -> bool:
    """Say whether a Group has failed, and the program has been told."""
    health = group._membership.control.health
    return health.failed and health.raised


def dead(group: Group) -> set[Identity]:
    return group._membership.control.health.dead


def excuse(group: Group) -> None:
    """Take it that the program has been told of a Group's failure."""
    group._membership.control.health.raised = True


def set_timeout(group: Group, seconds: float) -> None:
    membership = group._membership
    for each in (membership.world, membership.local, membership.control, membership.control.health):
        each.timeout = seconds


def shares_gpu(group: Group) -> bool:
    """Say whether a Group is on one node, where some rank's GPU has other processes too. Collective."""
    membership = group._membership
    is_shared = membership.is_time_sliced or membership.member.mps
    return group.node is group and any(membership.control.gather(is_shared))


def stay_on_callers_stream(group: Group) -> None:
    """Have a started collective of any size run on its own stream, if that is the one that waits for it."""
    group._engine.queue.overlaps = False


def is_done(request: Request) -> bool:
    """Say whether this rank has queued all of a request's work. Unlike `test`, this advances nothing."""
    return request._operation.is_done


def has_met(group: Group, request: Request) -> bool:
    """Say whether the other ranks have made their calls for a request, or never will. In doubt it says so."""
    operation = request._operation
    if operation.is_done or group._membership.control.health.alarm[0]:
        return True
    if isinstance(operation, Call):
        pause = operation.pause  # read once, since the progress thread may go on with the call
        return not isinstance(pause, Meeting) or bool(pause.ready())
    if (isinstance(operation, Receive) and operation.arrival) or (isinstance(operation, Send) and operation.is_cleared):
        return True
    operation.hurry()  # reads the peer's news, and raises if it has left
    return False


def result(request: Request) -> Any:
    """Return the result of a request whose `test` has been true. Unlike `wait`, this is no call on its Group."""
    return request._result


def awaited(group: Group, request: Request) -> str:
    """Say for whom a request is waiting, as far as that is known."""
    if isinstance(request._operation, Call) and (wait := group._engine.queue.awaited()):
        return wait.text
    return f"rank {group._membership.world.label} is waiting for its {request._operation}"
