"""The Groups of communicators. Those of the same ranks, in the same order and on the same GPUs, share one.

A Group outlives its communicators, so freeing one involves no other rank. To make room, or to return much GPU memory,
a rank closes a Group that none of its communicators uses, alone: peers cannot call on it without this rank's vote.
"""

import threading
from collections.abc import Hashable
from typing import NamedTuple

from mpi4py import MPI

from .. import seam
from ..cuda import streams
from ..cuda.device import Gpu
from ..errors import CudaError, is_agreed, summarize
from ..group import Group
from ..settings import log
from ..sharing import deferred, ledger
from . import scratch
from .buffers import Source

MOST_KEPT = 32  # by one process
#: Of one rank's GPU memory, for a Group without communicators. One that holds more is closed, so that the program
#: gets its memory back. Small arrays lie in blocks of up to 20 MiB.
MOST_IDLE_BYTES = 24 << 20
_MOST_LOOKS = 64  # for what peers have let go of. What is left then waits for a call on some Group

#: One thread at a time uses a Group, and the others stage. Calls on two communicators could otherwise be
#: queued on one stream in a different order on each rank, and wait for each other.
turn = threading.Lock()


class Kept(NamedTuple):
    serial: int
    group: Group
    purpose: tuple[Hashable, Gpu]  # the ranks, and this rank's GPU
    current: Source  # gives the stream that the program might be capturing
    users: set[object]  # each takes itself out, on any thread and at any time


class _Offer(NamedTuple):
    serials: list[int]  # of the Groups that would serve this rank
    has_room: bool
    next_serial: int


#: By a serial that is equal on the Group's ranks; the longest unclaimed first.
_kept: dict[int, Kept] = {}
_warned: set[str] = set()
_next_serial = _looks_left = 0
#: By the serial, those that `tidy` has to look at: they have lost their users, or peers still map their memory.
untidy: dict[int, Kept] = {}


def claim(comm: MPI.Intracomm, ranks: Hashable, gpu: Gpu, current: Source, user: object) -> Kept | None:
    """Collective, with the turn. Return a Group of the communicator's ranks, or None on all of them."""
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
        stale = [each for each in serials if each in idle]  # some rank has closed them
        for each in stale or idle[: len(_kept) >= MOST_KEPT]:
            seam.leave(_kept.pop(each).group)
        if not (group := _make(comm, gpu)):
            return None
        kept = Kept(serial, group, purpose, current, set())
    kept.users.add(user)
    _kept[serial] = kept
    return kept


def release(kept: Kept, user: object) -> None:
    """It takes no lock, since a finaliser may call it."""
    kept.users.discard(user)
    if not kept.users:
        untidy[kept.serial] = kept


def tidy() -> None:
    """Close the idle Groups that hold much GPU memory, and free what peers have since let go of. It waits for no rank.

    A finaliser may call it from within the library, and it then does nothing.
    """
    global _looks_left
    if deferred.lock._is_owned() or not turn.acquire(False):  # type: ignore[attr-defined]
        return
    try:
        for serial, kept in untidy.copy().items():
            is_open = serial in _kept
            if is_open and (kept.users or seam.held_bytes(kept.group) + _scratch_bytes(kept) <= MOST_IDLE_BYTES):
                del untidy[serial]
            elif not _is_capturing(kept):  # freeing waits for the whole GPU
                if is_open:
                    scratch.drop(kept.purpose[1])
                    seam.leave(_kept.pop(serial).group)
                _looks_left = _MOST_LOOKS if is_open else _looks_left - 1
                deferred.collect()
                if _looks_left <= 0 or not ledger.awaits_peers():
                    del untidy[serial]
    finally:
        turn.release()


def _scratch_bytes(kept: Kept) -> int:
    """The scratch is the process's, so it counts only if no communicator is left that might use it."""
    return 0 if any(each.users for each in _kept.values()) else scratch.kept_bytes(kept.purpose[1])


def _is_capturing(kept: Kept) -> bool:
    try:
        with kept.purpose[1].current():
            return streams.is_captured((kept.current and kept.current()) or streams.LEGACY_DEFAULT)
    except CudaError:  # as for the legacy stream while a blocking one is captured
        return True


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
