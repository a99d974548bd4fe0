"""Nonblocking and persistent collectives of a direct communicator whose ranks share a node.

Their ranks cannot vote, since none may wait. So the route follows only from what MPI makes equal on all of them,
whatever their buffers are. Each rank leaves its parcels, and starts a barrier. When that is complete, all are there.
"""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from ...seam import Arrival
from .. import specs
from ..buffers import buffer_of, is_on_gpu
from ..copying import Copies
from ..methods import Arguments, Method
from ..specs import Form, Message, Use
from ..staging import StandIn
from . import host
from .communicators import COLLECTIVE, DirectComm
from .messages import EMPTY
from .parcel import Incoming, Outgoing

#: Beyond it, MPI's own trees beat a message from each rank to each other.
MOST_RANKS = 32
COPYING = (
    *("bcast", "gather", "gatherv", "scatter", "scatterv", "allgather", "allgatherv"),
    *("alltoall", "alltoallv", "alltoallw", "neighbor_allgather", "neighbor_allgatherv"),
    *("neighbor_alltoall", "neighbor_alltoallv", "neighbor_alltoallw"),
)

#: The specification of a block on the host, or else its Message.
_Block = tuple[Any, Message | None]
_NO_BLOCK = EMPTY, None
#: A block, and a rank.
_Transfer = tuple[_Block, int]


def why_not(direct: DirectComm) -> str:
    """Return the reason why a communicator's collectives are left to MPI, if there is one."""
    if len(direct.peers) < direct.size:
        return "the communicator spans nodes"
    return f"over {MOST_RANKS} ranks" if direct.size > MOST_RANKS else ""


class DirectCollective(StandIn):
    """It sends some parcels, and is written from those of some senders. Ranks are the node's."""

    has_parcels = True

    def __init__(self, direct: DirectComm, outgoing: Sequence[Outgoing], senders: Sequence[int]) -> None:
        self._direct, self._outgoing, self._senders, self._number = direct, outgoing, senders, direct.collectives()
        self._arrivals: Sequence[Arrival] = ()

    def load(self, copies: Copies) -> None:
        for each in self._outgoing:
            if self.starts_as and each.message:
                each.message.array.refresh()
            each.load(copies, True)

    def announce(self) -> None:
        for each in self._outgoing:
            each.announce(COLLECTIVE, self._number)

    def start(self, request: MPI.Request) -> None:
        self.announce()
        super().start(request)

    def has_left(self) -> bool:
        return False  # it has parcels to take

    def unload(self, status: MPI.Status | None, copies: Copies) -> Exception | None:
        parcels = self._direct.parcels
        self._arrivals = [parcels.find((COLLECTIVE, self._number, sender)) for sender in self._senders]
        parcels.await_marks([each.mark for each in self._outgoing])
        return self._write(self._arrivals, copies)

    def release(self) -> None:
        self._direct.parcels.release(self._arrivals)
        self._arrivals = ()

    def close(self) -> None:
        for each in self._outgoing:
            each.close()

    def _write(self, arrivals: Sequence[Arrival], copies: Copies) -> Exception | None:
        raise NotImplementedError


class Copying(DirectCollective):
    """A collective that only copies."""

    def __init__(self, direct: DirectComm, kind: str, method: Method, comm: Any, arguments: Arguments) -> None:
        self._held, parcels, peers = list[MPI.Datatype](), direct.parcels, direct.peers
        sides: dict[bool, list[_Block]] = {}
        for parameter, use in method.uses(comm, arguments).items():
            split = self._split_on_gpu if is_on_gpu(arguments[parameter]) else self._split_on_host
            sides[use.writes] = split(arguments[parameter], use)
        if kind.startswith("neighbor"):
            sends, receives = _among_neighbours(comm, "alltoall" in kind, sides.get(False), sides.get(True))
        else:
            sends, receives = _among_all(direct, kind, arguments.get("root", 0), sides.get(False), sides.get(True))
        outgoing = [
            Outgoing(parcels, spec, [peers[rank] for rank in ranks], message)
            for (spec, message), ranks in _with_all_readers(sends)
        ]
        self._incoming = [Incoming(parcels, *block) for block, _ in receives]
        super().__init__(direct, outgoing, [peers[rank] for _, rank in receives])
        self.receives = any(each.message for each in self._incoming)
        messages = [each.message for each in outgoing] + [each.message for each in self._incoming]
        self.nbytes = sum(each.nbytes for each in messages if each)

    def load(self, copies: Copies) -> None:
        super().load(copies)
        for each in self._incoming:
            if self.starts_as and each.message:
                each.message.array.refresh()
            each.load(copies)

    def close(self) -> None:
        super().close()
        host.free(self._held)

    def _write(self, arrivals: Sequence[Arrival], copies: Copies) -> Exception | None:
        errors = [each.unload(arrival, copies) for each, arrival in zip(self._incoming, arrivals, strict=True)]
        return next(filter(None, errors), None)

    def _split_on_gpu(self, spec: Any, use: Use) -> list[_Block]:
        whole = specs.parse(spec, use)
        blocks, given = specs.each_block(whole, use), host.hold(whole.tail[-1], self._held)
        datatypes = given if use.form is Form.GENERAL else [given] * len(blocks)
        return [
            (None, specs.of_block(whole, block, datatype)) if block[1] else _NO_BLOCK
            for block, datatype in zip(blocks, datatypes, strict=True)
        ]

    def _split_on_host(self, spec: Any, use: Use) -> list[_Block]:
        array, (view, blocks), found = buffer_of(spec), host.blocks(spec, use.form, use.blocks), []
        for offset, count, datatype in blocks:
            extent = datatype.Get_extent()[1]
            if not count:
                found.append(EMPTY)
            elif not offset or (extent > 0 and not offset % extent and 0 < offset <= view.nbytes):
                found.append([array, count, offset and offset // extent, host.hold(datatype, self._held)])
            else:
                self._held.append(placed := datatype.Create_hindexed([count], [offset]).Commit())
                found.append([array, 1, placed])
        return [(each, None) for each in found]


def _with_all_readers(sends: Sequence[_Transfer]) -> list[tuple[_Block, list[int]]]:
    """Join sends of one block that follow each other, so that it is copied once."""
    found: list[tuple[_Block, list[int]]] = []
    for block, rank in sends:
        if not found or found[-1][0] is not block:
            found.append((block, []))
        found[-1][1].append(rank)
    return found


def _among_all(
    direct: DirectComm, kind: str, root: int, sent: list[_Block] | None, received: list[_Block] | None
) -> tuple[list[_Transfer], list[_Transfer]]:
    """A buffer that does not matter here, or is IN_PLACE, is None."""
    rank, size = direct.rank, direct.size
    if root not in range(size):
        raise MPI.Exception(MPI.ERR_ROOT)
    is_rooted, gathers = not kind.startswith("all"), "gather" in kind
    if is_rooted and rank != root:
        return (
            ([(sent[0] if sent else _NO_BLOCK, root)], []) if gathers else ([], [((received or [_NO_BLOCK])[0], root)])
        )
    ranks = [(rank + step) % size for step in range(not (sent and received), size)]  # so not all begin with one
    if kind == "bcast":
        return [(sent[0] if sent else _NO_BLOCK, each) for each in ranks], []
    if is_rooted and not gathers:
        return [(sent[each] if sent else _NO_BLOCK, each) for each in ranks], [(each, rank) for each in received or ()]
    received = received or [_NO_BLOCK] * size
    receives = [(received[each], each) for each in ranks]
    if is_rooted:
        return [(each, rank) for each in sent or ()], receives
    if gathers:
        return [(sent[0] if sent else received[rank], each) for each in ranks], receives
    return [((sent or received)[each], each) for each in ranks], receives


def _among_neighbours(
    comm: MPI.Topocomm, scatters: bool, sent: list[_Block] | None, received: list[_Block] | None
) -> tuple[list[_Transfer], list[_Transfer]]:
    sends = [(sent[index * scatters] if sent else _NO_BLOCK, rank) for index, rank in enumerate(comm.outedges)]
    receives = [(received[index] if received else _NO_BLOCK, rank) for index, rank in enumerate(comm.inedges)]
    if comm.topology == MPI.CART:  # where both neighbours on an axis are one rank, its first block is for the far side
        receives = [receives[index ^ 1] for index in range(len(receives))]
    return [each for each in sends if each[1] != MPI.PROC_NULL], [each for each in receives if each[1] != MPI.PROC_NULL]
