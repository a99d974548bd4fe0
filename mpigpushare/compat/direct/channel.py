"""A direct communicator: how it becomes one, how that is inherited, and which of its empty messages are notes."""

import array
import collections
import functools
import hashlib
import os
import time
from collections.abc import Hashable
from typing import Any, Protocol

from mpi4py import MPI

from ...cuda import driver
from ...errors import MismatchError
from ...node import gpu_choice, process, waiting
from ...settings import log
from .. import comm_group
from ..attributes import Attribute
from ..original import Original, assign
from . import lazy_group, operations
from .hub import Announcement, Hub
from .lazy_group import LazyGroup
from .operations import lock

WARN_AFTER = 10.0
_allreduce, _split_type = (Original(MPI.Comm, name).function for name in ("Allreduce", "Split_type"))


class Posted(Protocol):
    """A receive that MPI may match with a note."""

    source: int
    tag: int

    def match(self) -> bool:
        """Say whether it has its message, and that message's announcement if there is one."""

    def advance(self) -> bool: ...


class Channel:
    """Its methods are called under the lock."""

    def __init__(self, hub: Hub, number: int, comm: MPI.Comm) -> None:
        """`number` is equal on all ranks of the communicator, and that of no other on the hub."""
        self.hub, self.number, self.comm = hub, number, MPI.Intracomm()
        assign(self.comm, comm)  # which MPI may still be making
        self._is_attached = False
        self.posted: dict[Posted, None] = {}  # in order, until they have matched
        self.reductions: LazyGroup | None = None
        self._derived: collections.Counter[Hashable] = collections.Counter()

    @functools.cached_property
    def peers(self) -> dict[int, int]:
        """The hub's number for each rank on this node."""
        comm = self.comm
        self.rank, self.size, group = comm.Get_rank(), comm.Get_size(), comm.Get_group()
        ranks = self.hub.ranks.Translate_ranks(None, group)
        group.free()
        self.attach()
        return {rank: peer for peer, rank in enumerate(ranks) if rank != MPI.UNDEFINED}

    def attach(self) -> None:
        """Have the channel closed even if its communicator is freed through an object of mpi4py's own."""
        if not self._is_attached:
            self._is_attached = True
            _attribute.put(self.comm, self)

    def next_number(self, kind: Hashable = None) -> int:
        """Return a new number, which is equal on all ranks that have asked for as many of this kind."""
        self._derived[kind] += 1
        digest = hashlib.blake2b(repr((self.number, kind, self._derived[kind])).encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)

    def post(self, receive: Posted) -> None:
        if not self.posted:
            self.hub.receiving[self.number] = self._advance
        self.posted[receive] = None

    def unpost(self, receive: Posted) -> None:
        del self.posted[receive]
        if not self.posted:
            del self.hub.receiving[self.number]

    def is_note(self, status: MPI.Status) -> bool:
        """Say whether a message has an announcement."""
        return not status.Get_count(MPI.BYTE) and status.source in self.peers and not status.Is_cancelled()

    def announcement(self, status: MPI.Status, receive: Posted | None, takes: bool = True) -> Announcement | None:
        """Return that of a note which a receive or a probe has found; or None if it cannot be told yet.

        An earlier receive that could have matched this note has matched an earlier message, perhaps another note.
        """
        source, tag = status.source, status.tag
        if next(iter(self.posted), receive) is not receive:
            for earlier in list(self.posted):
                if earlier is receive:
                    break
                could = earlier.source in (source, MPI.ANY_SOURCE) and earlier.tag in (tag, MPI.ANY_TAG)
                if could and not earlier.match():
                    return None
                if could:
                    earlier.advance()  # the progress thread looks only at those that are still posted
        return self.hub.find((self.number, source, tag), takes)

    def close(self) -> None:
        if channels.get(self.comm.handle) is self:
            del channels[self.comm.handle]
        if self.reductions:
            self.reductions.close()

    def _advance(self) -> None:
        for receive in list(self.posted):
            receive.advance()


#: By the communicator's handle.
channels: dict[int, Channel] = {}
_attribute = Attribute[Channel]()
_hubs: dict[tuple[int, ...], Hub] = {}  # by the world ranks of the communicators that use them


def open_on(comm: MPI.Intracomm, waits: bool) -> Channel | None:
    """Make a communicator direct. Collective. Return its channel if every rank `waits`, and has a GPU in use."""
    if comm.handle in channels:
        return None
    comm = MPI.Intracomm(comm)
    can_thread = MPI.Query_thread() == MPI.THREAD_MULTIPLE
    _meet(comm)
    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    key = tuple(own.Translate_ranks(None, world))
    for group in (own, world):
        group.free()
    has_failed = (known := _hubs.get(key)) and known.group.is_settled.is_set() and not known.group.group
    waits = waits and not has_failed and lazy_group.has_room(2) and driver.is_initialized()
    gpu = gpu_choice.programs_gpu() if waits else None
    facts = can_thread and MPI.UNDEFINED not in key, bool(known), bool(gpu), int.from_bytes(os.urandom(7))
    least = array.array("q", facts)
    _allreduce(comm, MPI.IN_PLACE, least, MPI.MIN)
    is_possible, has_hub, all_have_gpus, number = least
    if not is_possible:
        if not comm.Get_rank():
            log.warning("direct needs MPI_THREAD_MULTIPLE and ranks of one job; calls are staged, which is slower")
        return None
    if not has_hub:
        node = MPI.Intracomm(_split_type(comm, MPI.COMM_TYPE_SHARED, comm.Get_rank()))
        node.Set_errhandler(MPI.ERRORS_RETURN)
        operations.alone()
        _hubs[key] = Hub(node)
    channel = channels[comm.handle] = Channel(hub := _hubs[key], number, comm)
    assert channel.peers
    hub.group.start(gpu if all_have_gpus else None)
    if not all_have_gpus:
        return None
    operations.until(hub.group.is_settled.is_set)
    return channel


def inherit(parent: MPI.Comm, result: Any, method: str) -> None:
    """Make what a method has returned direct if its communicator is, without a word to other ranks."""
    if not (channel := channels.get(parent.handle)):
        return
    comm, members = result[0] if isinstance(result, tuple) else result, None
    if method == "Create_group":  # in which only those ranks take part
        if not comm:
            return
        members = tuple((group := comm.Get_group()).Translate_ranks(None, whole := parent.Get_group()))
        group.free()
        whole.free()
    with lock:
        number = channel.next_number(members)
    if comm:
        channels[comm.handle] = derived = Channel(channel.hub, number, comm)
        if comm is result:  # else MPI is still making it
            derived.attach()


def forget(comm: MPI.Comm) -> None:
    """Note that a communicator is about to be freed. Its requests go on."""
    if channel := channels.get(comm.handle):
        channel.close()


def _meet(comm: MPI.Intracomm) -> None:
    """Wait for every rank to ask for direct calls. One that has not takes this for its next collective's vote."""
    tally = array.array("q", (0, 0))
    is_complete, deadline = comm_group.start_vote(comm, comm_group.DIRECT_BALLOT, tally), time.monotonic() + WARN_AFTER
    awaited = f"rank {comm.Get_rank()} is waiting for every rank to give direct=True, or run --direct"
    operations.until(lambda: is_complete() or time.monotonic() > deadline)
    if not is_complete():
        log.warning("after %.0f s, %s", WARN_AFTER, awaited)
    waiting.until(is_complete, process.DEFAULT_TIMEOUT, lambda: awaited)
    if tally != comm_group.DIRECT_BALLOT:
        raise MismatchError("this rank gave direct=True, or run --direct, and another did not; give it on all or none")
