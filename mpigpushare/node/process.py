"""Who this process is, and what its Groups have taught it about the others."""

import collections
import math
import os
import secrets
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

from ..cuda import streams
from ..cuda.device import Gpu
from . import launcher

DEFAULT_TIMEOUT = 1800.0


class Identity(NamedTuple):
    """Names a process to any other, in any PID namespace."""

    token: str
    host: str
    job: str


def named_job() -> str | None:
    """Return what is equal in all processes of one job, on every node, if its launcher gives such a name."""
    started = launcher.detect()
    if started and started.name == launcher.SRUN:  # a step may also be that of another launcher's daemons
        return f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return os.environ.get("PMIX_NAMESPACE") or os.environ.get("PALS_APID")


def _job() -> str:
    """Return what is equal in the processes of one job on this node."""
    if step := os.environ.get("SLURM_STEP_ID"):
        return f"{os.environ.get('SLURM_JOB_ID')}.{step}"
    return named_job() or f"parent {os.getppid()}"


me = Identity(secrets.token_hex(12), socket.gethostname(), _job())
#: Whether it was forked from a rank, and so can use nothing. Any other child starts afresh.
forked = False
#: This process's number in the whole job, once it has begun to join a Group.
world_rank: int | None = None
#: Processes with the same one are on one node: those that a Group finds together all take the least of theirs.
node_token = me.token

#: Whether a process is on this node, for every process that has been in a Group with this one.
on_this_node: dict[Identity, bool] = {me: True}
#: The processes that have been in a Group with this one which MPI had joined.
joined_by_mpi: set[Identity] = set()
#: The processes known to use each GPU, by UUID.
users: collections.defaultdict[str, set[Identity]] = collections.defaultdict(set)
#: Why a process's memory of one kind cannot be mapped on a GPU here, where that was tried and failed.
barred: dict[tuple[Identity, str, Gpu], str] = {}
#: The (importer, owner, kind of memory) whose fallback a Group of this process has warned of, on any of its ranks.
warned_routes: set[tuple[Identity, Identity, str]] = set()

#: Handles and events belong to no Group. They go by the newest one's GPU.
gpu: Gpu | None = None
#: Of each open Group of the user's.
timeouts: dict[object, float | None] = {}
#: Gives the current stream of the array library that a Group last saw; at first, the legacy default stream.
current_stream: Callable[[], int] = streams.null


def timeout() -> float | None:
    """Return the longest timeout of the open Groups, for a wait that belongs to no one of them."""
    return max(list(timeouts.values()), key=lambda each: each or math.inf, default=DEFAULT_TIMEOUT)


def name() -> str:
    """Name this process where no Group is at hand."""
    return f"a process on {me.host}" if world_rank is None else f"world rank {world_rank}"


def _note_fork() -> None:
    global forked, me, node_token
    forked = world_rank is not None or "mpi4py.MPI" in sys.modules
    if not forked:
        me = me._replace(token=secrets.token_hex(12))
        node_token, on_this_node[me] = me.token, True


os.register_at_fork(after_in_child=_note_fork)
