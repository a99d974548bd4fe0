"""A communicator's Group, and the vote in which its ranks decide whether a blocking collective goes through it.

The vote is one Allreduce of 16 bytes on the communicator itself. A rank offers the digest of its translation
and its negative, or zeros. The maxima equal its own only if every rank offered the same.
"""

import array
import functools
import threading
from collections.abc import Hashable
from typing import Any

from mpi4py import MPI

from .. import seam
from ..cuda import streams
from ..cuda.device import Gpu
from ..errors import is_agreed, summarize
from ..group import Group
from ..settings import log
from . import waits
from .original import Original
from .translation import Region, Translation

_MOST_KEPT = 4096
_AGAINST = array.array("q", (0, 0))
_allreduce = Original(MPI.Comm, "Allreduce").function
_predefined: dict[int, "CommGroup"] = {}
#: One thread at a time uses a Group, and the others stage. Calls on two communicators could otherwise be
#: queued on one stream in a different order on each rank, and wait for each other.
_turn = threading.Lock()


class CommGroup:
    """Shared by all Python objects that stand for one communicator."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._alone = MPI.Intracomm(comm), comm.Get_size() == 1
        self._tally = array.array("q", (0, 0))
        self._gpu: Gpu | None = None
        self._warned = False
        #: Equal on every rank. Processes of another job may be plain mpi4py, and not vote.
        self.votes = _is_within_world(comm)
        self.group: Group | None = None
        self.translations: dict[Hashable, Translation | None] = {}

    def remember(self, key: Hashable, translation: Translation | None) -> None:
        if len(self.translations) >= _MOST_KEPT:
            self.translations.clear()
        self.translations[key] = translation

    def decline(self) -> None:
        """Collective. Have the call go to MPI on every rank."""
        if self.votes and not self._alone:
            _allreduce(self._comm, _AGAINST, self._tally, MPI.MAX)

    def attempt(self, translation: Translation | None, arguments: dict[str, Any]) -> bool:
        """Collective. Carry out the call and return True, or return False on every rank."""
        if translation and self.votes and (not self._gpu or self._gpu is translation.gpu) and _turn.acquire(False):
            try:
                return self._vote_and_run(translation, arguments)
            finally:
                _turn.release()
        self.decline()
        return False

    def close(self) -> None:
        group, self.group = self.group, None
        self.translations.clear()
        if group:
            group.close()

    def _vote_and_run(self, translation: Translation, arguments: dict[str, Any]) -> bool:
        collective, x, out, keywords, gpu, sources, ballot = translation
        if not self._alone:
            _allreduce(self._comm, ballot, self._tally, MPI.MAX)
            if self._tally != ballot:
                return False
        if not (group := self.group or self._make_group(gpu)):
            return False

        first = sources[0]
        stream = first() if first else streams.LEGACY_DEFAULT
        for source in sources:
            if not source or (source is not first and source() != stream):
                waits.for_source(gpu, source)
        region = Region(x, arguments[x.parameter])
        result = region if out is x else out and Region(out, arguments[out.parameter])
        try:
            getattr(group, collective)(region, out=result, stream=stream, **keywords)
        except Exception as error:
            if not is_agreed(error) or seam.has_failed(group):
                raise
            self._warn(f"a {collective}", error)  # nothing was written, on any rank
            return False
        waits.for_stream(gpu, stream, functools.partial(seam.check, group))
        seam.check(group)  # it may have been the watchdog that let the stream finish
        return True

    def _make_group(self, gpu: Gpu) -> Group | None:
        try:  # MPI has no deadlines, and one rank may come to Free hours after the others
            self.group, self._gpu = Group(self._comm, device=gpu.ordinal, timeout=None), gpu
            seam.disown_timeout(self.group)
        except Exception as error:
            if not is_agreed(error):
                raise
            self.votes = False
            self._warn("every collective on this communicator", error)
        return self.group

    def _warn(self, what: str, error: Exception) -> None:
        if not self._warned and not self._comm.Get_rank():
            log.warning("%s is staged through the host, which is slower: %s", what, summarize(error))
        self._warned = True


def is_predefined(comm: MPI.Comm) -> bool:
    return comm in (MPI.COMM_WORLD, MPI.COMM_SELF, MPI.COMM_NULL)


def of(comm: MPI.Intracomm) -> CommGroup:
    """Not collective."""
    if comm_group := find(comm):
        return comm_group
    comm_group = CommGroup(comm)
    if is_predefined(comm):  # an attribute would be deleted within MPI_Finalize, too late to close a Group
        _predefined[comm.handle] = comm_group
    else:
        comm.Set_attr(_keyval(), comm_group)
    return comm_group


def find(comm: MPI.Comm) -> CommGroup | None:
    comm_group = _predefined.get(comm.handle) if is_predefined(comm) else comm.Get_attr(_keyval())
    return comm_group if isinstance(comm_group, CommGroup) else None


@functools.cache
def _keyval() -> int:
    """The attribute goes even if the communicator is freed through an object of mpi4py's own."""
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, comm_group: comm_group.close())


def _is_within_world(comm: MPI.Intracomm) -> bool:
    if not MPI.Is_initialized():  # a program that uses sessions only
        return False
    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    outside = MPI.Group.Difference(own, world)
    try:
        return not outside.Get_size()
    finally:
        for group in (own, world, outside):
            group.free()
