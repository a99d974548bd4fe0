"""A direct communicator: how it becomes one, how that is inherited, and which parcel belongs to which receive."""

import array
import collections
import functools
import hashlib
import itertools
import operator
import os
import time
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from mpi4py import MPI

from ... import seam
from ...errors import MismatchError, is_agreed, summarize
from ...group import Group
from ...node import process, waiting
from ...seam import Arrival, Parcels
from ...settings import log
from .. import comm_group
from ..attributes import Attribute
from ..original import Original, assign
from . import host

WARN_AFTER = 10.0
#: A message's parcel has its tag for a context. These are beyond every tag.
COLLECTIVE, OUT_OF_BAND = 1 << 31, (1 << 31) + 1

_allreduce, _split_type = (Original(MPI.Comm, name).function for name in ("Allreduce", "Split_type"))
_get_status = Original(MPI.Request, "Get_status").function
_ORDER = operator.attrgetter("order")


class Node(NamedTuple):
    """What the direct communicators of some ranks share on a node. It lasts as long as the process."""

    number: int
    ranks: MPI.Group
    rank: int
    parcels: Parcels
    members: tuple[int, ...]  # the world ranks of the communicator for which it was made


class Posted(Protocol):
    """A receive that MPI may match with an empty message."""

    envelope: tuple[int, int]  # its source and tag
    order: int
    is_posted: bool
    request: MPI.Request
    status: MPI.Status | None
    arrival: Arrival | None

    def note_early_status(self, status: MPI.Status) -> None: ...


class DirectComm:
    """The methods that concern receives need `requests.lock`."""

    def __init__(self, node: Node, number: int, comm: MPI.Comm) -> None:
        """`number` is equal on all ranks of the communicator, and that of no other on the node."""
        self.node, self.parcels, self.number, self.comm = node, node.parcels, number, MPI.Intracomm()
        assign(self.comm, comm)  # which MPI may still be making
        self._is_attached = False
        self.posted: dict[tuple[int, int], collections.OrderedDict[Posted, None]] = {}  # by envelope, in order
        self._order = itertools.count()
        self._derived: dict[Hashable, itertools.count[int]] = {}
        #: Gives the number of each collective that is started or made.
        self.collectives = (number + count & (1 << 63) - 1 for count in itertools.count()).__next__

    @functools.cached_property
    def peers(self) -> dict[int, int]:
        """The node's number for each rank that is on it."""
        comm = self.comm
        self.rank, self.size, group = comm.Get_rank(), comm.Get_size(), comm.Get_group()
        ranks = self.node.ranks.Translate_ranks(None, group)
        group.free()
        self.attach()
        return {rank: peer for peer, rank in enumerate(ranks) if rank != MPI.UNDEFINED}

    def attach(self) -> None:
        """Have the DirectComm closed even if its communicator is freed through an object of mpi4py's own."""
        if not self._is_attached:
            self._is_attached = True
            _attribute.put(self.comm, self)

    def next_number(self, kind: Hashable) -> int:
        """Return a new number, which is equal on all ranks that have asked for as many of this kind."""
        count = next(self._derived.setdefault(kind, itertools.count()))
        return int.from_bytes(hashlib.blake2b(repr((self.number, kind, count)).encode(), digest_size=7).digest())

    def post(self, receive: Posted) -> None:
        receive.order, receive.is_posted = next(self._order), True
        self.posted.setdefault(receive.envelope, collections.OrderedDict())[receive] = None

    def unpost(self, receive: Posted) -> None:
        receive.is_posted, receives = False, self.posted[receive.envelope]
        del receives[receive]
        if not receives:
            del self.posted[receive.envelope]

    def has_parcel(self, status: MPI.Status) -> bool:
        return not status.Get_count(MPI.BYTE) and status.source in self.peers and not status.Is_cancelled()

    def match(self, receive: Posted, status: MPI.Status) -> None:
        """Give a receive that MPI has completed its parcel, if it has one."""
        self.unpost(receive)
        if self.has_parcel(status):
            receive.arrival = self.parcel(status, receive.order)

    def parcel(self, status: MPI.Status, order: float = float("inf"), takes: bool = True) -> Arrival:
        """Return that of an empty message which a receive or a probe has found.

        Each earlier receive that could have matched the message has matched an earlier one, perhaps with a parcel too.
        """
        source, tag = status.source, status.tag
        while self.posted:
            envelopes = (source, tag), (source, MPI.ANY_TAG), (MPI.ANY_SOURCE, tag), (MPI.ANY_SOURCE, MPI.ANY_TAG)
            firsts = map(next, map(iter, filter(None, map(self.posted.get, envelopes))))
            if not (earlier := min(firsts, key=_ORDER, default=None)) or earlier.order > order:
                break
            self._match_earlier(earlier)
        return self.parcels.find((tag, self.number, self.peers[source]), takes)

    def close(self) -> None:
        if by_handle.get(self.comm.handle) is self:
            del by_handle[self.comm.handle]

    def _match_earlier(self, receive: Posted) -> None:
        """Its message may still be on its way, and is then not an empty one; but MPI does not promise that."""
        if (status := receive.status) is None:
            try:
                is_complete = functools.partial(_get_status, receive.request, status := MPI.Status())
                waiting.until(is_complete, naps=False)
            except MPI.Exception:  # the user's wait will raise it
                self.unpost(receive)
                return
            receive.note_early_status(status)
        self.match(receive, status)


#: By the communicator's handle.
by_handle: dict[int, DirectComm] = {}
nodes: list[Node] = []
_attribute = Attribute[DirectComm]()


def open_on(comm: MPI.Intracomm) -> None:
    """Make a communicator direct. Collective."""
    if comm.handle in by_handle:
        return
    comm = MPI.Intracomm(comm)
    _meet(comm)
    members = tuple(comm_group.world_ranks(comm))
    node = next((each for each in nodes if each.members == members), None)
    least = array.array("q", (MPI.UNDEFINED not in members, bool(node), int.from_bytes(os.urandom(7))))
    _allreduce(comm, MPI.IN_PLACE, least, MPI.MIN)
    is_one_job, have_all_a_node, number = least
    if not is_one_job:
        _warn(comm, "direct needs ranks of one job")
        return
    if node := node if have_all_a_node else _make_node(comm, members, number):
        by_handle[comm.handle] = direct = DirectComm(node, number, comm)
        assert direct.peers


def inherit(parent: MPI.Comm, result: Any, method: str) -> None:
    """Make what a method has returned direct if its communicator is, without a word to other ranks."""
    if not (direct := by_handle.get(parent.handle)):
        return
    comm, members = result[0] if isinstance(result, tuple) else result, None
    if method == "Create_group":  # in which only those ranks take part
        if not comm:
            return
        members = tuple((group := comm.Get_group()).Translate_ranks(None, whole := parent.Get_group()))
        group.free()
        whole.free()
    number = direct.next_number(members)
    if comm:
        by_handle[comm.handle] = derived = DirectComm(direct.node, number, comm)
        if comm is result:  # else MPI is still making it
            derived.attach()


def forget(comm: MPI.Comm) -> None:
    """Note that a communicator is about to be freed. Its requests go on."""
    if direct := by_handle.get(comm.handle):
        assert direct.peers
        direct.close()


def _make_node(comm: MPI.Intracomm, members: tuple[int, ...], number: int) -> Node | None:
    """Collective. The program may not have chosen its GPU yet, so the Group has none."""
    local, group, why = MPI.Intracomm(_split_type(comm, MPI.COMM_TYPE_SHARED, comm.Get_rank())), None, "on another node"
    try:  # MPI has no deadlines
        seam.disown_timeout(group := Group(local, device=None, timeout=None))
    except Exception as error:
        if not is_agreed(error):
            raise
        why = summarize(error)
    ranks, is_made = local.Get_group(), array.array("q", (bool(group),))
    local.Free()
    _allreduce(comm, MPI.IN_PLACE, is_made, MPI.MIN)
    if not is_made[0] or not group:
        _warn(comm, f"the Group for direct calls could not be made ({why})")
        return None
    host.alone()
    nodes.insert(0, node := Node(number, ranks, group.rank, seam.parcels(group), members))
    return node


def _warn(comm: MPI.Intracomm, why: str) -> None:
    if not comm.Get_rank():
        log.warning("%s; calls are staged, which is slower", why)


def _meet(comm: MPI.Intracomm) -> None:
    """Wait for every rank to ask for direct calls. One that has not takes this for its next collective's vote."""
    tally = array.array("q", (0, 0))
    is_complete, deadline = comm_group.start_vote(comm, comm_group.DIRECT_BALLOT, tally), time.monotonic() + WARN_AFTER
    awaited = f"rank {comm.Get_rank()} is waiting for every rank to give direct=True, or run --direct"
    waiting.until(lambda: is_complete() or time.monotonic() > deadline)
    if not is_complete():
        log.warning("after %.0f s, %s", WARN_AFTER, awaited)
    waiting.until(is_complete, process.DEFAULT_TIMEOUT, lambda: awaited)
    if tally != comm_group.DIRECT_BALLOT:
        raise MismatchError("this rank gave direct=True, or run --direct, and another did not; give it on all or none")
