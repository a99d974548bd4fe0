"""The Groups of communicators. Those of the same ranks, in the same order and on the same GPUs, share one.

A Group outlives its communicators, so freeing one involves no other rank. To make room, a rank closes a Group that
none of its communicators uses, alone: peers cannot call on it without this rank's vote.
"""

from collections.abc import Hashable
from typing import NamedTuple

from mpi4py import MPI

from .. import seam
from ..cuda.device import Gpu
from ..errors import is_agreed, summarize
from ..group import Group
from ..settings import log

MOST_KEPT = 32  # by one process


class Kept(NamedTuple):
    group: Group
    purpose: tuple[Hashable, Gpu]  # the ranks, and this rank's GPU
    users: set[object]  # each takes itself out, on any thread and at any time


class _Offer(NamedTuple):
    serials: list[int]  # of the Groups that would serve this rank
    has_room: bool
    next_serial: int


#: By a serial that is equal on the Group's ranks; the longest unclaimed first.
_kept: dict[int, Kept] = {}
_warned: set[str] = set()
_next_serial = 0


def claim(comm: MPI.Intracomm, ranks: Hashable, gpu: Gpu, user: object) -> Kept | None:
    """Collective, for one thread at a time. Return a Group of the communicator's ranks, or None on all of them."""
    global _next_serial
    purpose, idle = (ranks, gpu), [serial for serial, each in _kept.items() if not each.users]
    serials = [serial for serial, each in _kept.items() if each.purpose == purpose and not seam.has_failed(each.group)]
    own = serials, len(_kept) < MOST_KEPT or bool(idle), _next_serial
    offers = [_Offer(*each) for each in comm.allgather(own)]
    if common := set(serials).intersection(*[offer.serials for offer in offers]):
        kept = _kept.pop(serial := min(common))
    elif not all(offer.has_room for offer in offers):
        why = f"a rank has {MOST_KEPT} sets of ranks in use; free the communicators that are no longer needed"
        warn(comm, "every collective on a communicator of other ranks", why)
        return None
    else:
        serial = max(offer.next_serial for offer in offers)
        _next_serial = serial + 1
        if len(_kept) >= MOST_KEPT:
            seam.leave(_kept.pop(idle[0]).group)
        if not (group := _make(comm, gpu)):
            return None
        kept = Kept(group, purpose, set())
    kept.users.add(user)
    _kept[serial] = kept
    return kept


def warn(comm: MPI.Intracomm, what: str, why: str) -> None:
    """Collective. Have rank 0 say that something is staged, unless it has been told or has said so before."""
    if what not in _warned and not comm.Get_rank():
        log.warning("%s is staged through the host, which is slower: %s", what, why)
    _warned.add(what)


def _make(comm: MPI.Intracomm, gpu: Gpu) -> Group | None:
    try:  # MPI has no deadlines
        group = Group(comm, device=gpu.ordinal, timeout=None)
    except Exception as error:
        if not is_agreed(error):
            raise
        warn(comm, "every collective on a communicator without a Group", summarize(error))
        return None
    seam.disown_timeout(group)
    return group
