"""How notes reach another rank, in order: through a ring on this node, and through MPI to others."""

import collections
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..node import mpi
from ..node.membership import Membership
from ..node.mpi import MpiBootstrap
from ..node.rings import Rings
from ..sharing.ledger import Ticket
from .fold import Array
from .notes import ENCLOSED, GRANT, NOTE, note

_NOTES, _DATA = 3, 4  # tags, beside those of the collectives across nodes


class Link:
    """This rank's dealings with one of its node."""

    def __init__(self, links: "Links", peer: int, local: int, rings: Rings) -> None:
        self.peer, self.local, self._links, self._rings = peer, local, links, rings
        self.backlog: collections.deque[tuple[bytes, Array | None, Callable[[], object]]] = collections.deque()
        self.told: set[int] = set()  # the serials of this rank's grants
        self.tickets: dict[int, Ticket] = {}  # of the peer's, by serial
        #: Whether the peer can read this rank's GPU memory; None until that is known.
        self.reads_ours: bool | None = None
        self.probe = 0  # the serial of the peer's, until it is answered

    def post(self, data: bytes, enclosed: Array | None = None) -> None:
        """Send notes now, or as soon as there is room."""
        if self.backlog or not self.write(data, enclosed):
            self.backlog.append((data, enclosed, int))
            self._links.backlogged.add(self)

    def when_written(self, callback: Callable[[], object]) -> None:
        """Have a function called when the last note of the backlog has left."""
        self.backlog[-1] = *self.backlog[-1][:2], callback

    def post_now(self, data: bytes) -> bool:
        """Send a note only if the peer can see it at once."""
        return not self.backlog and self.write(data)

    def write(self, data: bytes, enclosed: Array | None = None) -> bool:
        return self._rings.write(self.local, data)

    def tell(self, ticket: Ticket) -> None:
        """Send a grant's ticket, unless the peer has it."""
        if ticket.serial not in self.told:
            self.told.add(ticket.serial)
            self.post(note(GRANT, details=pickle.dumps(ticket)))


class RemoteLink(Link):
    """With a rank of another node, whose `local` is -1. Data is enclosed, and must last until the peer has taken it."""

    def write(self, data: bytes, enclosed: Array | None = None) -> bool:
        if not mpi.may_call():
            return False
        comm, sending = self._links.world.comm, self._links.sending
        sending.append((comm.Isend(data, self.peer, _NOTES), data))
        if enclosed is not None:
            sending.append((comm.Isend(enclosed, self.peer, _DATA), enclosed))
        return True


class Links(dict[int, Link]):
    """By rank in the Group that the user made."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._ranks, self._rings = membership, membership.ranks, membership.control.rings
        self.spans_nodes = len(self._ranks) < membership.world.size
        self.backlogged: set[Link] = set()
        self.sending: list[tuple[Any, object]] = []  # MPI's requests, and their buffers
        self.keep: object = None  # the memory in which those buffers lie, once nothing else holds it
        self._arriving: dict[int, collections.deque[tuple[bytes, Any, Array | None]]] = {}

    def __missing__(self, peer: int) -> Link:
        if peer in self._ranks:
            return self.setdefault(peer, Link(self, peer, self._ranks.index(peer), self._rings))
        return self.setdefault(peer, RemoteLink(self, peer, -1, self._rings))

    @property
    def world(self) -> MpiBootstrap:
        assert isinstance(self._membership.world, MpiBootstrap)
        return self._membership.world

    def flush(self) -> bool:
        """Send what has been waiting for room. Say whether there was any."""
        has_moved = False
        for link in list(self.backlogged):
            while link.backlog and link.write(*link.backlog[0][:2]):
                link.backlog.popleft()[2]()
                has_moved = True
            if not link.backlog:
                self.backlogged.remove(link)
        return has_moved

    def from_other_nodes(self) -> Sequence[tuple[int, bytes, Array | None]]:
        """Return the notes that have come whole: each with its sender, and with its data if that is enclosed."""
        if not mpi.may_call():
            return ()
        self.sending = [each for each in self.sending if not each[0].Test()]
        while found := self.world.receive(_NOTES):
            peer, text = found
            *_, nbytes, serial, _, _ = NOTE.unpack_from(text)
            data = np.empty(nbytes, np.uint8) if serial == ENCLOSED else None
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
