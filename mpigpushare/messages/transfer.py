"""Send and Receive: one rank's end of a message."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ..arrays.operand import Operand
from ..calls.operation import Operation
from ..errors import agreed
from ..transport.reducer import HostArray
from .headers import ANY_SOURCE, with_tag
from .links import Link

if TYPE_CHECKING:
    from .buffer import Spot


class Peers:
    """The ranks that a call can name. Each has its number in the Group that the user made."""

    def __init__(self, ranks: Sequence[int], context: int) -> None:
        self.ranks, self.size, self.context = ranks, len(ranks), context


class Owner(Protocol):
    """Completes the transfers that have requests."""

    def wait(self, transfer: "Transfer", stream: int | None) -> None: ...
    def hurry(self, transfer: "Transfer") -> None: ...
    def catch_up(self) -> None: ...
    def answer(self, send: "Send") -> bool: ...


class Transfer(Operation):
    owner: Owner
    error: Exception | None
    held: Operand | None = None  # its array, while it has a request
    after = 0  # this rank's mark from which the array may be used
    is_awaited = False  # whether a call is waiting for it, and will queue its copies on its own stream

    def __init__(self, array: Operand, rank: int, tag: int, peers: Peers) -> None:
        """`rank` is the peer's in the Group that the user made."""
        self.array = array
        self.nbytes = array.nbytes
        self.rank = rank
        self.tag = tag
        self.peers = peers

    def release(self, is_user_stream: bool) -> Sequence[Operand]:
        held, self.held = self.held, None
        return (held,) if held and (held.needs_hand_back or not is_user_stream) else ()

    def wait(self, stream: int | None) -> None:
        self.owner.wait(self, stream)

    def hurry(self) -> None:
        self.owner.hurry(self)

    def _peer(self) -> str:
        rank = "any rank" if self.rank == ANY_SOURCE else f"rank {self.peers.ranks.index(self.rank)}"
        return rank + with_tag(self.tag)


class Send(Transfer):
    link: Link
    number = 0  # once it has been announced
    sent = 0  # bytes that have been copied to the buffer
    spot: "Spot | None" = None  # of the piece that has just been
    length = 0  # likewise
    is_cleared = False
    has_request = False  # whether one is open, which is to raise the error

    def outcome(self, stream: int | None) -> None:
        self.owner.catch_up()
        if self.owner.answer(self) and self.error:
            raise self.error

    def give_up(self) -> None:
        self.has_request = False

    def __str__(self) -> str:
        return f"isend to {self._peer()}"


class NullTransfer(Operation):
    """An isend to MPI.PROC_NULL, or an irecv from it, which is done from the start."""

    is_done = True

    def __init__(self, name: str, out: Any = None, source: int | None = None) -> None:
        self._name, self._out, self._source = name, out, source

    def release(self, is_user_stream: bool) -> Sequence[Operand]:
        return ()

    def wait(self, stream: int | None) -> None:
        """There is nothing to wait for."""

    def outcome(self, stream: int | None) -> Any:
        return self._out

    def peer(self) -> int | None:
        return self._source

    def __str__(self) -> str:
        return f"{self._name} MPI.PROC_NULL"


#: A run of a message that can be read: its number, start and bytes; its block, offset and mark; and enclosed data.
Piece = tuple[int, int, int, int, int, int, HostArray | None]


class Arrival:
    """A message that has been announced."""

    missing = 0  # bytes, which are to come in pieces
    is_cleared = False
    receive: "Receive | None" = None
    order = 0  # among those that have found no match

    def __init__(self, link: Link, header: Sequence[int], details: bytes) -> None:
        self.link, self.details = link, details
        _, _, self.context, self.number, self.tag, self.code, self.nbytes, block, offset, mark = header
        self.pieces: list[Piece] = [(self.number, 0, self.nbytes, block, offset, mark, None)]
        if not block and self.nbytes:
            self.pieces, self.missing = [], self.nbytes


class Receive(Transfer):
    arrival: Arrival | None = None
    order = 0  # among those that have been posted

    def outcome(self, stream: int | None) -> Any:
        array = self.array.array
        del self.array
        if self.error:
            raise agreed(self.error)
        return array

    def peer(self) -> int | None:
        return self.peers.ranks.index(self.arrival.link.peer) if self.arrival else None

    def __str__(self) -> str:
        return f"irecv from {self._peer()}"
