"""Offer: an array, or a list or dict of them, as its exporter describes it to other processes."""

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays.frameworks import keeper
from ..cuda import pointers
from ..cuda.device import Device, Gpu
from ..errors import Error, NotShareableError, UnreachableError
from ..node import process
from . import exports, ledger
from .array import SharedArray, SharedLayout
from .exports import Place
from .imports import Claim
from .ledger import Ticket
from .memory import DEVICE, HOST, Memory

#: Says where an array lies, and on which GPU it is used.
Locate = Callable[[Any], tuple[Place, Gpu | None]]


class OfferEntry(NamedTuple):
    """One array."""

    ticket: int  # the position of its allocation's
    layout: SharedLayout

    def open(self, claim: Claim, gpu: Gpu | None) -> SharedArray:
        if claim.ticket.size:
            return self.layout.over(claim.map(gpu), claim, gpu)
        owner = claim.ticket.owner
        return self.layout.over(Memory(DEVICE, 0, 0, gpu, owner) if owner else None, claim, gpu)


class Offer(NamedTuple):
    tickets: list[Ticket]  # one for each allocation, and never none
    content: Any  # an Entry or None, or a list or dict of such contents

    @classmethod
    def make(cls, x: Any, locate: Locate) -> "Offer":
        """Grant each allocation once, however many of the arrays lie in it."""
        allocations = _Allocations(locate)
        content = _describe(x, allocations.add, "x")
        with contextlib.ExitStack() as undo:
            tickets = []
            for memory, keep in allocations.found or [(nothing(None), [])]:
                tickets.append(exports.grant(memory, keep))
                undo.callback(ledger.revoke, tickets[-1])
            undo.pop_all()
        return cls(tickets, content)

    @property
    def owner(self) -> Device | None:
        """The GPU of the first array that lies on one."""
        return next((ticket.owner for ticket in self.tickets if ticket.owner), None)

    @property
    def label(self) -> str:
        if isinstance(self.content, OfferEntry):
            return f"{self.content.layout.dtype.name}{list(self.content.layout.shape)}"
        return "None" if self.content is None else f"{type(self.content).__name__} of {len(self.content)}"

    def open(self, claims: Sequence[Claim], gpus: Sequence[Gpu | None]) -> Any:
        """Map the arrays, given a claim and a GPU for each ticket."""
        return _opened(self.content, claims, gpus)

    def revoke(self) -> None:
        for ticket in self.tickets:
            ledger.revoke(ticket)


def nothing(owner: Device | None) -> Memory:
    """Stand for the memory of an empty array. There is nothing to map, but its lifetime follows the same rules."""
    return Memory(HOST, 0, 0, None, owner)


class _Allocations:
    """Those in which the arrays of an offer lie, each with what keeps its arrays alive."""

    def __init__(self, locate: Locate) -> None:
        self.found: list[tuple[Memory, list[object]]] = []
        self._locate, self._positions = locate, dict[object, int]()

    def add(self, array: Any) -> OfferEntry:
        place, gpu = self._locate(array)
        view = place.view
        owner = gpu.device if gpu and view.on_gpu else None
        key = (
            (place.memory or (place.kind, pointers.inspect(view.ptr).buffer_id if owner else 0))
            if view.nbytes
            else owner
        )
        if key not in self._positions:
            memory = exports.exportable(place, gpu) if view.nbytes else nothing(owner)
            self._positions[key] = len(self.found)
            self.found.append((memory, []))
        memory, keep = self.found[self._positions[key]]
        if not memory.is_prompt:
            keep += keeper(array), view.keep
        return OfferEntry(self._positions[key], SharedLayout.of(view, view.ptr - memory.ptr if view.nbytes else 0))


def _describe(x: Any, add: Callable[[Any], OfferEntry], name: str) -> Any:
    if isinstance(x, Mapping):
        with _naming(f"the keys of {name}"):
            pickle.dumps(list(x))
        return {key: _describe(each, add, f"{name}[{key!r}]") for key, each in x.items()}
    if isinstance(x, list | tuple):
        return [_describe(each, add, f"{name}[{index}]") for index, each in enumerate(x)]
    if x is None:
        return None
    with _naming(name) if name != "x" else contextlib.nullcontext():
        return add(x)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, NotShareableError, pickle.PicklingError, AttributeError) as error:
        kind = next((each for each in (ValueError, NotShareableError) if isinstance(error, each)), TypeError)
        raise kind(f"{name}: {error}") from None


def _opened(content: Any, claims: Sequence[Claim], gpus: Sequence[Gpu | None]) -> Any:
    if isinstance(content, OfferEntry):
        return content.open(claims[content.ticket], gpus[content.ticket])
    if isinstance(content, dict):
        return {key: _opened(each, claims, gpus) for key, each in content.items()}
    return None if content is None else [_opened(each, claims, gpus) for each in content]


class Sealed:
    """An Offer or a Ticket that travels between processes with a checksum, and is valid on one node."""

    def __init__(self, value: Offer | Ticket) -> None:
        content = pickle.dumps(value)
        self._sealed = zlib.crc32(content).to_bytes(4) + content

    def open(self, what: str) -> Any:
        checksum, content = self._sealed[:4], self._sealed[4:]
        if zlib.crc32(content).to_bytes(4) != checksum:
            raise Error(f"this {what} was damaged on its way; send it whole, as a pickled object")
        value = pickle.loads(content)
        check_usable(value if isinstance(value, Ticket) else value.tickets[0], what)
        return value


def check_usable(ticket: Ticket, what: str) -> None:
    refuse_in_child_of_rank(f"a {what}")
    if not process.on_this_node.get(maker := ticket.process, maker.host == process.me.host):
        raise UnreachableError(f"this {what} is from another node ({maker.host}); memory is shared only within one")


def refuse_in_child_of_rank(what: str) -> None:
    if process.forked:
        raise Error(
            f"{what} cannot be used in a forked process whose parent has used MPI or a Group; "
            'start it with multiprocessing.get_context("spawn")'
        )
