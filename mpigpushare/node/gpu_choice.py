"""Which GPU a rank takes, and what is wrong with the choice.

A context shows the program's own choice, except one on GPU 0: an MPI that is built with CUDA may make that at start-up.
"""

import collections
import functools
import numbers
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..arrays import activity
from ..cuda import device as cuda_device
from ..cuda import driver
from ..cuda.device import EXCLUSIVE, FOR_EXCLUSIVE, PROHIBITED, Device, Gpu
from ..errors import name_ranks
from ..settings import log
from . import launcher, mpi, process
from .topology import Member, Wish, spread

_chose_before_mpi = False
_has_warned = False


class Preference(NamedTuple):
    """What a rank tells the others of its GPUs."""

    wish: Wish
    started_on_node: int = 0  # by its launcher; 0 if that does not say
    #: Its first GPU, if that has a context which may be MPI's.
    doubtful: Device | None = None
    #: Whether the program itself has moved to another GPU than the first.
    has_moved: bool = False
    #: The GPUs that take one process at a time.
    exclusive: tuple[Device, ...] = ()


def look_before_mpi() -> None:
    """A context that is older than MPI is the program's."""
    global _chose_before_mpi
    if not mpi.has_started() and driver.is_initialized() and cuda_device.already_used():
        _chose_before_mpi = True


def preference(choice: object, label: int) -> Preference:
    """Read a Group's `device` argument."""
    started = launcher.detect()
    first, on_node = (started.local_rank, started.local_size) if started else (0, 0)
    if choice is None:
        return Preference(Wish((), None), on_node)
    driver.refuse_if_forked()
    _first_gpu_came_with_context()  # before this Group makes one
    gpus, doubtful, has_moved = cuda_device.visible(), None, False
    if isinstance(choice, str) and choice == "auto":
        used = cuda_device.already_used()
        has_moved = bool(used and used.ordinal)
        if used and _may_be_mpis(used):
            doubtful = None if process.gpu else used.device
            used = None
        used = used or process.gpu
    elif isinstance(choice, bool) or not isinstance(choice, numbers.Integral):
        raise TypeError(f"device must be 'auto', a GPU's ordinal or None, not {choice!r}")
    elif int(choice) in range(len(gpus)):
        used = gpus[int(choice)]
    else:
        seen = driver.absence() or f"it sees {len(gpus)}"
        raise ValueError(f"rank {label} on {process.me.host} has no GPU {choice}: {seen}")
    usable = tuple(gpu.device for gpu in [gpu for gpu in gpus if gpu.compute_mode != PROHIBITED] or gpus)
    exclusive = tuple(gpu.device for gpu in gpus if gpu.compute_mode == EXCLUSIVE)
    return Preference(Wish(usable, used.device if used else None, first), on_node, doubtful, has_moved, exclusive)


def assign(node: Sequence[Preference]) -> list[Device | None]:
    """Share out a node's GPUs. The launcher's numbering counts only for a part of a node."""
    is_chosen = any(each.has_moved for each in node) or all(
        _is_dealt_first_gpu(each) and each.started_on_node > len(node) for each in node if each.doubtful
    )
    wishes = [
        each.wish._replace(
            fixed=each.wish.fixed or (each.doubtful if is_chosen else None),
            first=each.wish.first if each.started_on_node > len(node) else 0,
        )
        for each in node
    ]
    return spread(wishes)


def choose(node: Sequence[Preference], rank: int) -> Gpu | None:
    device = assign(node)[rank]
    return next(gpu for gpu in cuda_device.visible() if gpu.device == device) if device else None


def complaints(
    node: Sequence[Preference], members: Sequence[Member], labels: Sequence[int], busy: Collection[str]
) -> Iterator[str]:
    """Say where a node's ranks share a GPU that they should not. `busy` has the UUIDs of the GPUs known to be used."""
    crowds = collections.defaultdict(list)
    for rank, member in enumerate(members):
        if member.device:
            crowds[member.device].append(rank)
    for device, ranks in crowds.items():
        who = f"{name_ranks(labels[rank] for rank in ranks)} on {process.me.host} share {device}"
        if len(ranks) > 1 and device in node[ranks[0]].exclusive and not all(members[rank].mps for rank in ranks):
            yield f"{who}, which is in the exclusive compute mode, so only one of them can use it; {FOR_EXCLUSIVE}"
        seen = {each for rank in ranks for each in node[rank].wish.visible}
        idle = sum(each.uuid not in busy for each in seen)
        started = node[ranks[0]].started_on_node
        # Where other ranks of the node are outside the Group, they may have the GPUs that seem idle.
        if idle and len(ranks) > (-(-started // len(seen)) if started > len(node) else 1):
            yield (
                f"{who}, while {idle} of the {len(seen)} GPUs that they see would be idle. Make the Group before any "
                "GPU array and call group.device.use(), or choose each rank's GPU; to keep this placement, hide the "
                "other GPUs with CUDA_VISIBLE_DEVICES"
            )


def warn(node: Sequence[Preference], members: Sequence[Member], labels: Sequence[int], rank: int) -> None:
    """Have the node's first rank complain, unless it has been in a Group that has."""
    global _has_warned
    if not _has_warned:
        for complaint in complaints(node, members, labels, [uuid for uuid, users in process.users.items() if users]):
            _has_warned = True
            if not rank:
                log.warning("%s", complaint)


def _may_be_mpis(used: Gpu) -> bool:
    return not (used.ordinal or used.is_retained or activity.has_library_on_gpu()) and _first_gpu_came_with_context()


@functools.cache
def _first_gpu_came_with_context() -> bool:
    """Say whether GPU 0 had a context at the first Group that may be MPI's. One that is made later is not."""
    return not _chose_before_mpi and any(gpu.in_use() for gpu in cuda_device.visible()[:1])


def _is_dealt_first_gpu(rank: Preference) -> bool:
    """Say whether a program that deals out the GPUs by local rank, in turn or in blocks, gives this rank the first."""
    local_rank, gpus = rank.wish.first, len(rank.wish.visible)
    return local_rank % gpus == 0 or local_rank * gpus < rank.started_on_node
