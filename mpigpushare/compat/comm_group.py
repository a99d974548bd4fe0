"""A communicator's Group, and the vote in which its ranks decide whether a blocking collective goes through it.

The vote is one Iallreduce of 16 bytes on the communicator itself. A rank offers the digest of its translation
and its negative, or zeros. The maxima equal its own only if every rank offered the same. An all-to-all has two
translations, and a second vote if only some ranks can make the quicker one.

MPI never matches a nonblocking collective with a blocking one. So a rank that does not vote, because it makes the
program's call from C, cannot take a ballot for its data.

A rank offers a digest only while it has its process's turn. So when a vote passes, all its ranks are in that call
and in no other, and the calls of communicators that share a Group reach it in one order.
"""

import array
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mpi4py import MPI

from .. import seam
from ..cuda import streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..errors import Error, MismatchError, is_agreed, summarize
from ..group import Group
from ..node import waiting
from ..sharing import deferred
from . import kept_groups, pieces, waits
from .attributes import Attribute
from .buffers import Source
from .kept_groups import Kept, turn, untidy
from .methods import Arguments
from .original import Original
from .pieces import Refusal
from .regions import Region
from .translation import Placed, Translation

_DIRECT = 2**63 - 1  # above every digest
#: What the ranks that are given `direct` offer, to find one that was not.
DIRECT_BALLOT = array.array("q", (_DIRECT, -_DIRECT))
_AGAINST = array.array("q", (0, 0))
_MOST_TRANSLATIONS = 4096  # counting a long one as many
_NESTS_PER_TRANSLATION = 32
_NO_GROUP = "the communicator has no Group"
_iallreduce, _test = Original(MPI.Comm, "Iallreduce").function, Original(MPI.Request, "Test").function
_predefined: dict[int, "CommGroup"] = {}
_attribute: "Attribute[CommGroup]" = Attribute()

#: A translation, or the reason why there is none, by the communicator's `place` and the call's key.
translations: dict[Hashable, Translation | str] = {}
_weight = 0


def remember(key: Hashable, translation: Translation | str) -> None:
    global _weight
    nests = 0 if isinstance(translation, str) else (translation.fallback or translation).packing.weight
    weight = 1 + nests // _NESTS_PER_TRANSLATION
    if (_weight := _weight + weight) > _MOST_TRANSLATIONS:
        translations.clear()
        _weight = weight
    translations[key] = translation


class CommGroup:
    """Shared by all Python objects that stand for one communicator."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._alone = MPI.Intracomm(comm), comm.Get_size() == 1
        self._tally = array.array("q", (0, 0))
        self._gpu: Gpu | None = None
        self._kept: Kept | None = None
        self._edges: Hashable = None
        #: All that a translation takes from the communicator, but for its neighbours.
        self.place = comm.Get_rank(), comm.Get_size()
        #: Equal on every rank. Processes of another job may be plain mpi4py, and not vote.
        self.votes = _is_within_world(comm)
        self.group: Group | None = None

    def place_among_neighbours(self, comm: MPI.Topocomm) -> Hashable:
        self._edges = self._edges or (self.place, comm.topology, tuple(comm.inedges), tuple(comm.outedges))
        return self._edges

    def decline(self) -> None:
        """Collective. Have the call go to MPI on every rank."""
        if self.votes and not self._alone:
            self._vote(_AGAINST)
            if self._tally[0] == _DIRECT:
                raise _not_direct()
        if untidy:
            kept_groups.tidy()

    def attempt(self, translation: Translation | str, arguments: Arguments, began: float) -> str:
        """Collective. Carry out and count the call, or on every rank return a reason to stage it."""
        if isinstance(translation, str):
            reason = translation
        elif not self.votes:
            reason = _NO_GROUP
        elif self._gpu is not translation.gpu and self._gpu:
            reason = "the communicator's Group is on another GPU"
        elif not turn.acquire(False):
            reason = "another thread is in a collective"
        else:
            try:
                if not self._passes(translation.ballot):
                    translation, has_any_declined = translation.fallback or translation, not self._tally[1]
                    if has_any_declined or not translation.may_differ or not self._passes(translation.ballot):
                        return "another rank stages, or its arguments differ"
                group = self.group or self._join(translation.gpu, translation.current)
                if not (reason := self._run(group, translation, arguments) if group else _NO_GROUP):
                    translation.count(arguments, began)
                return reason
            finally:
                turn.release()
        self.decline()
        return reason

    def close(self) -> None:
        """Leave the Group to other communicators. It takes no lock, since a finaliser may call it."""
        kept, self._kept, self.group = self._kept, None, None
        if kept:
            kept_groups.release(kept, self)

    def _vote(self, ballot: "array.array[int]") -> None:
        waiting.until(start_vote(self._comm, ballot, self._tally), None, self._awaited)

    def _awaited(self) -> str:
        return (
            f"rank {self.place[0]} is waiting for the other ranks in a blocking collective. Each must make it from "
            "Python, under `mpigpushare run` or through mpigpushare.Comm"
        )

    def _passes(self, ballot: "array.array[int]") -> bool:
        if self._alone:
            return True
        self._vote(ballot)
        if self._tally == ballot:
            return True
        if self._tally[0] == _DIRECT:
            raise _not_direct()
        return False

    def _join(self, gpu: Gpu, current: Source) -> Group | None:
        self._kept, self._gpu = kept_groups.claim(self._comm, _world_ranks(self._comm), gpu, current, self), gpu
        self.group, self.votes = self._kept.group if self._kept else None, self._kept is not None
        return self.group

    def _run(self, group: Group, translation: Translation, arguments: Arguments) -> str:
        gpu, sources = translation.gpu, translation.sources
        first = sources[0]
        stream = first() if first else streams.LEGACY_DEFAULT
        if not first:
            waits.for_source(gpu, None)
        elif (last := sources[-1]) is not first and (not last or last() != stream):
            waits.for_source(gpu, last)
        if not (nbytes := translation.packing.nbytes):
            return self._call(group, gpu, translation.placed, arguments, stream)
        try:
            scratch = pieces.scratch(gpu, nbytes)
            placed = translation.placed if translation.placed.scratch == scratch.ptr else translation.place(scratch.ptr)
        except Error as error:
            return self._refuse(group, translation, error)
        try:
            reason = self._call(group, gpu, placed, arguments, stream)
        except BaseException:
            pieces.drop_scratch(gpu)  # kernels may still be at work on it
            raise
        if nbytes > pieces.MOST_KEPT_BYTES:
            del scratch
            deferred.collect()
        return reason

    def _call(self, group: Group, gpu: Gpu, placed: Placed, arguments: dict[Any, Any], stream: int) -> str:
        _, pack, calls, unpack = placed
        if pack:
            _queue(gpu, pack, stream)
        reason = ""
        try:
            for collective, x, out, keywords in calls:
                region = Region(x.view, arguments.get(x.parameter))
                result = region if out is x else out and Region(out.view, arguments.get(out.parameter))
                getattr(group, collective)(region, out=result, stream=stream, **keywords)
        except Exception as error:
            reason = self._excuse(group, collective, error)
        if unpack and not reason:
            _queue(gpu, unpack, stream)
        waits.for_stream(gpu, stream, functools.partial(seam.check, group))
        seam.check(group)  # it may have been the watchdog that let the stream finish
        return reason

    def _refuse(self, group: Group, translation: Translation, problem: Error) -> str:
        """Tell the other ranks, who are about to call the Group, that this one could not pack."""
        try:
            group.allgather(Refusal(problem))
        except Exception as error:
            return self._excuse(group, translation.placed.calls[0].collective, error)
        raise problem

    def _excuse(self, group: Group, collective: str, error: Exception) -> str:
        """Return the reason to stage a call, if all ranks have this error and none has written its buffer."""
        if not is_agreed(error) or seam.has_failed(group):
            raise error
        kept_groups.warn(self._comm, f"a call of {collective}", summarize(error))
        return "the Group refused the call"


def start_vote(comm: MPI.Intracomm, ballot: "array.array[int]", tally: "array.array[int]") -> Callable[[], bool]:
    """Offer a ballot, and return a test of whether the tally is complete."""
    return functools.partial(_test, _iallreduce(comm, ballot, tally, MPI.MAX))


def is_predefined(comm: MPI.Comm) -> bool:
    return comm in (MPI.COMM_WORLD, MPI.COMM_SELF, MPI.COMM_NULL)


def of(comm: MPI.Intracomm) -> CommGroup:
    """Not collective."""
    if comm_group := find(comm):
        return comm_group
    comm_group = CommGroup(comm)
    if is_predefined(comm):  # an attribute would be deleted within MPI_Finalize
        _predefined[comm.handle] = comm_group
    else:
        _attribute.put(comm, comm_group)
    return comm_group


def find(comm: MPI.Comm) -> CommGroup | None:
    return _predefined.get(comm.handle) if is_predefined(comm) else _attribute.find(comm)


def _not_direct() -> MismatchError:
    return MismatchError(
        "some ranks gave direct=True (or run --direct) for this communicator and this one did not; "
        "give it on all or none"
    )


def _queue(gpu: Gpu, step: Step, stream: int) -> None:
    with gpu.current():
        step(stream)


def _is_within_world(comm: MPI.Intracomm) -> bool:
    return MPI.Is_initialized() and MPI.UNDEFINED not in _world_ranks(comm)  # a program may use sessions only


def _world_ranks(comm: MPI.Intracomm) -> Sequence[int]:
    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return range(own.Get_size()) if own.Compare(world) == MPI.IDENT else tuple(own.Translate_ranks(None, world))
    finally:
        own.free()
        world.free()
