"""How headers reach another rank, in order: through a ring on this node, and through MPI to others."""

import collections
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..node import mpi
from ..node.membership import Membership
from ..node.mpi_bootstrap import MpiBootstrap
from ..sharing.ledger import Ticket
from ..transport.reducer import HostArray
from .headers import ENCLOSED, GRANT, HEADER, header

_HEADERS, _DATA = 3, 4  # tags, beside those of the collectives across nodes


class Link:
    """This rank's dealings with another."""

    def __init__(self, links: "Links", peer: int, local: int, write: Callable[..., bool]) -> None:
        """`local` is -1 on another node. `write` sends a header at once if it can, to there with any data."""
        self.peer, self.local, self._links, self.write = peer, local, links, write
        self.backlog: collections.deque[tuple[Sequence[bytes | HostArray], Callable[[], object] | None]] = (
            collections.deque()
        )
        #: By their numbers, the tickets of this rank's blocks that the peer has, and those of the peer's.
        self.told: dict[int, Ticket] = {}
        self.tickets: dict[int, Ticket] = {}
        #: Where queued copies find the peer's blocks, if they can; and whether that is in host memory.
        self.addresses: dict[int, tuple[int, bool]] = {}
        #: Whether the peer can read this rank's GPU memory; None until a message has needed to know.
        self.reads_ours: bool | None = None
        #: Whether this rank awaits the answer to a probe, and whether it owes one.
        self.is_probed = self.has_probe = False

    def post(self, *header_and_data: bytes | HostArray) -> bool:
        """Send a header now, or as soon as there is room. Say whether it has left."""
        if not self.backlog and self.write(*header_and_data):
            return True
        self.backlog.append((header_and_data, None))
        self._links.backlogged.add(self)
        return False

    def when_written(self, callback: Callable[[], object]) -> None:
        """Have a function called when the last header of the backlog has left."""
        self.backlog[-1] = self.backlog[-1][0], callback

    def tell(self, block: int, ticket: Ticket) -> None:
        """Send a block's ticket, unless the peer has it."""
        if self.told.get(block) is not ticket:
            self.told[block] = ticket
            self.post(header(GRANT, details=pickle.dumps(ticket), block=block))


class Links(dict[int, Link]):
    """By rank in the Group that the user made."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._ranks, self._rings = membership, membership.ranks, membership.control.rings
        self.spans_nodes = len(self._ranks) < membership.world.size
        self.backlogged: set[Link] = set()
        self.sending: list[tuple[Any, object]] = []  # MPI's requests, and their buffers
        self.keep: object = None  # the memory in which those buffers lie, once nothing else holds it
        self._arriving: dict[int, collections.deque[tuple[bytes, Any, HostArray | None]]] = {}

    def __missing__(self, peer: int) -> Link:
        local = self._ranks.index(peer) if peer in self._ranks else -1
        write = self._rings.writers[local].write if local >= 0 else functools.partial(self._send, peer)
        return self.setdefault(peer, Link(self, peer, local, write))

    @property
    def world(self) -> MpiBootstrap:
        assert isinstance(self._membership.world, MpiBootstrap)
        return self._membership.world

    def flush(self) -> bool:
        """Send what has been waiting for room. Say whether there was any."""
        has_moved = False
        for link in list(self.backlogged):
            while link.backlog and link.write(*link.backlog[0][0]):
                if callback := link.backlog.popleft()[1]:
                    callback()
                has_moved = True
            if not link.backlog:
                self.backlogged.remove(link)
        return has_moved

    def from_other_nodes(self) -> Sequence[tuple[int, bytes, HostArray | None]]:
        """Return the headers that have come whole: each with its sender, and with its data if that is enclosed."""
        if not mpi.may_call():
            return ()
        self.sending = [each for each in self.sending if not each[0].Test()]
        while found := self.world.receive(_HEADERS):
            peer, text = found
            *_, nbytes, block, _, _ = HEADER.unpack_from(text)
            data = np.empty(nbytes, np.uint8) if block == ENCLOSED else None
            request = None if data is None else self.world.comm.Irecv(data, peer, _DATA)
            self._arriving.setdefault(peer, collections.deque()).append((text, request, data))
        whole = []
        for peer, queue in list(self._arriving.items()):
            while queue and (queue[0][1] is None or queue[0][1].Test()):
                text, _, data = queue.popleft()
                whole.append((peer, text, data))
            if not queue:
                del self._arriving[peer]
        return whole

    def part(self) -> None:
        """Tell the other nodes that this rank takes no more messages."""
        if self.spans_nodes:
            self.world.part()

    def is_moving(self) -> bool:
        return bool(self.sending or self._arriving)

    def close(self) -> None:
        """Leave what is still under way to MPI."""
        arriving = [(request, data) for queue in self._arriving.values() for _, request, data in queue if request]
        for request, buffer in (*self.sending, *arriving):
            if mpi.is_running() and not request.Test():
                self.world.abandon(request, (buffer, self.keep))
        self.sending, self._arriving, self.backlogged, self.keep = [], {}, set(), None
        self.clear()

    def _send(self, peer: int, data: bytes, enclosed: HostArray | None = None) -> bool:
        """What is enclosed must last until the peer has taken it."""
        if not mpi.may_call():
            return False
        self.sending.append((self.world.comm.Isend(data, peer, _HEADERS), data))
        if enclosed is not None:
            self.sending.append((self.world.comm.Isend(enclosed, peer, _DATA), enclosed))
        return True
