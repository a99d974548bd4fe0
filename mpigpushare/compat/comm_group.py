"""A communicator's Group, and the vote in which its ranks decide whether a blocking collective goes through it.

The vote is one Iallreduce of 16 bytes on the communicator itself. A rank offers the digest of its translation
and its negative, or zeros. The maxima equal its own only if every rank offered the same.

MPI never matches a nonblocking collective with a blocking one. So a rank that does not vote, because it makes the
program's call from C, cannot take a ballot for its data.

A rank offers a digest only while it has its process's turn. So when a vote passes, all its ranks are in that call
and in no other, and the calls of communicators that share a Group reach it in one order.
"""

import array
import functools
import threading
from collections.abc import Callable, Sequence

from mpi4py import MPI

from .. import seam
from ..arrays.frameworks import LIBRARIES
from ..cuda.device import Gpu
from ..errors import Error, MismatchError, is_agreed, name_ranks, summarize
from ..group import Group
from ..kernels import copies
from ..node import waiting
from ..sharing import deferred
from . import buffers, copying, kept_groups, scratch, statistics, stuck
from .attributes import Attribute
from .buffers import GpuArray
from .kept_groups import Kept, turn, untidy
from .original import Original
from .regions import Refusal
from .translation import Translation

_DIRECT = 2**63 - 1  # above every digest
#: What the ranks that are given `direct` offer, to find one that was not.
DIRECT_BALLOT = array.array("q", (_DIRECT, -_DIRECT))
_AGAINST = array.array("q", (0, 0))
_LARGE_BYTES = 1 << 20  # of an array that is worth the question whether it was a temporary
_SPINS = range(64)
_NO_GROUP = "the communicator has no Group"
_iallreduce, _test = Original(MPI.Comm, "Iallreduce").function, Original(MPI.Request, "Test").function
_predefined: dict[int, "CommGroup"] = {}
_attribute: "Attribute[CommGroup]" = Attribute()


class CommGroup:
    """Shared by all Python objects that stand for one communicator."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self._alone = MPI.Intracomm(comm), comm.Get_size() == 1
        self._tally = array.array("q", (0, 0))
        self._gpu: Gpu | None = None
        self._kept: Kept | None = None
        #: Equal on every rank. Processes of another job may be plain mpi4py, and not vote.
        self.votes = _is_within_world(comm)
        self.group: Group | None = None

    def decline(self) -> None:
        """Collective. Have the call go to MPI on every rank."""
        if self.votes and not self._alone:
            self._vote(_AGAINST)
            if self._tally[0] == _DIRECT:
                raise _not_direct()
        if untidy:
            kept_groups.tidy()

    def attempt(self, translation: Translation | str, began: float) -> str:
        """Collective. Carry out and count the call, or on every rank return a reason to stage it."""
        if isinstance(translation, str):
            reason = translation
        elif not self.votes:
            reason = _NO_GROUP
        elif self._gpu is not translation.buffers[0].gpu and self._gpu:
            reason = "the communicator's Group is on another GPU"
        elif not turn.acquire(False):
            reason = "another thread is in a collective"
        else:
            try:
                if not self._passes(array.array("q", (translation.digest, -translation.digest))):
                    return "another rank stages, or its arguments differ"
                group = self.group or self._join(translation.buffers[0])
                if not (reason := self._run(group, translation) if group else _NO_GROUP):
                    _count(translation, began)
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
        is_complete, group = start_vote(self._comm, ballot, self._tally), self.group
        for _ in _SPINS:
            if is_complete():
                return
        stuck.details[thread := threading.get_ident()] = functools.partial(_absent, group)
        try:
            if group:
                seam.vote(group, True)
            waiting.until(is_complete)
        finally:
            del stuck.details[thread]
            if group:
                seam.vote(group, False)

    def _passes(self, ballot: "array.array[int]") -> bool:
        if self._alone:
            return True
        self._vote(ballot)
        if self._tally == ballot:
            return True
        if self._tally[0] == _DIRECT:
            raise _not_direct()
        return False

    def _join(self, first: GpuArray) -> Group | None:
        current = first.source if LIBRARIES[type(first.array)].has_current_stream else None
        self._kept = kept_groups.claim(self._comm, world_ranks(self._comm), first.gpu, current, self)
        self._gpu, self.group, self.votes = first.gpu, self._kept.group if self._kept else None, self._kept is not None
        return self.group

    def _run(self, group: Group, translation: Translation) -> str:
        first, last = translation.buffers[0], translation.buffers[-1]
        with copying.Copies() as ordered:
            gpu, stream = first.gpu, ordered.stream(first)
            if last is not first and (last.owner or (first.source and last.source is not first.source)):
                ordered.queued_work(last).wait()
            if not translation.scratch_bytes:
                return self._call(group, translation, stream, (), ())
            try:
                memory = scratch.take(gpu, translation.scratch_bytes)
                packing, unpacking = translation.place(memory.ptr)
                copies.copier(gpu).prepare(max(sum(map(len, packing)), sum(map(len, unpacking))))
            except Error as error:
                return self._refuse(group, translation, error)
            try:
                reason = self._call(group, translation, stream, packing, unpacking)
            except BaseException:
                scratch.drop(gpu)  # kernels may still be at work on it
                raise
        if translation.scratch_bytes > scratch.MOST_KEPT_BYTES:
            del memory
            deferred.collect()
        return reason

    def _call(
        self,
        group: Group,
        translation: Translation,
        stream: int,
        packing: Sequence[copies.CopyTask],
        unpacking: Sequence[copies.CopyTask],
    ) -> str:
        reason, gpu = "", translation.buffers[0].gpu
        if packing:
            copies.copier(gpu).step(packing)(stream)
        collective, x, out, op, root, counts = translation.group_call
        try:
            seam.collective(group, collective, x, out, op, root, stream, counts)
        except Exception as error:
            reason = self._excuse(group, collective, error)
        if unpacking and not reason:
            copies.copier(gpu).step(unpacking)(stream)
        copying.finish(stream, functools.partial(seam.check, group))
        seam.check(group)  # it may have been the watchdog that let the stream finish
        return reason

    def _refuse(self, group: Group, translation: Translation, problem: Error) -> str:
        """Tell the other ranks, who are about to call the Group, that this one could not pack."""
        try:
            group.allgather(Refusal(problem))
        except Exception as error:
            return self._excuse(group, translation.group_call[0], error)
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


def _absent(group: Group | None) -> str:
    ranks = seam.absent_voters(group) if group else []
    who = f"{name_ranks(ranks)} of its communicator" if ranks else "the other ranks"
    return f"{who}. Each must make the call from Python, under `mpigpushare run` or through mpigpushare.Comm"


def _count(translation: Translation, began: float) -> None:
    nbytes, reason = 0, ""
    for blocks in filter(None, (translation.send, translation.receive)):
        nbytes += blocks.nbytes
        if blocks.nbytes >= _LARGE_BYTES and buffers.is_temporary(blocks.array.array):
            reason = statistics.TEMPORARY
    statistics.record(translation.name, statistics.GROUP, nbytes, began, reason)


def _is_within_world(comm: MPI.Intracomm) -> bool:
    return MPI.Is_initialized() and MPI.UNDEFINED not in world_ranks(comm)  # a program may use sessions only


def world_ranks(comm: MPI.Intracomm) -> Sequence[int]:
    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return range(own.Get_size()) if own.Compare(world) == MPI.IDENT else tuple(own.Translate_ranks(None, world))
    finally:
        own.free()
        world.free()
