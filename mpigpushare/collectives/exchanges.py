"""Reading and checking the sends and receives of one call. Nothing here involves another rank."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..arrays.view import Loan, loans_of
from ..cuda import pointers
from ..node.membership import Membership
from ..transport.notes import ANY_SOURCE, Message
from ..transport.sides import Standing
from ..transport.stream_order import StreamOrder
from . import operands
from .access import unchanged_test
from .operands import Operand

#: An array, a rank, and perhaps a tag.
Entry = Sequence[Any]
_TAGS = range(1 << 63)


class Peers(NamedTuple):
    """The ranks that a call can name."""

    ranks: Sequence[int]  # of each, in the Group that the user made
    context: int


class Exchange:
    """One rank's side of a call. It holds no array, and if it `repeats` it serves the next call on the same ones."""

    def __init__(self, source: Callable[[], int] | None) -> None:
        self.source = source  # gives the current stream of the arrays' library
        self.sends: list[Message] = []
        self.receives: list[Message] = []
        self.uses_stream, self.repeats = False, True
        self.has_pinned = False
        self.producers: set[int] = set()  # the streams that the arrays name as their own
        self.entangled: set[int] = set()  # the sends that share memory with a receive
        self.may_stand = False  # whether it can take the shortcut of standing.py, once its arrays are mapped
        self.calls = 0  # since it was described, or last stood
        self.standing: Standing | None = None
        self.checks: list[Callable[[], bool]] = []  # what must still hold for it to serve again
        self.loans: list[Loan] = []

    def end_loans(self) -> None:
        """Nothing may read what the call sends any more."""
        while self.loans:
            self.loans.pop().end()


def entries(given: Iterable[Entry], name: str) -> list[Entry]:
    """Check the form of `sends` or `receives`."""
    form = f"{name} must be a list of (array, rank) or (array, rank, tag)"
    if not isinstance(given, Iterable):
        raise TypeError(f"{form}, not a {type(given).__name__}")
    found = list(given)
    for index, entry in enumerate(found):
        if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
            length = f" of {len(entry)}" if isinstance(entry, tuple | list) else ""
            raise TypeError(f"{form}, but {name}[{index}] is a {type(entry).__name__}{length}")
    return found


def describe(
    membership: Membership,
    order: StreamOrder,
    peers: Peers,
    sends: Sequence[Entry],
    receives: Sequence[Entry],
    stream: Any,
    are_lists: bool,
) -> tuple[Exchange, list[Operand], list[Operand]]:
    """Return the call, and the arrays that it sends and receives."""
    arrays = [entry[0] for entry in (*sends, *receives)]
    exchange, handle = Exchange(order.source(*arrays)), order.resolve(stream, *arrays)
    order.admit(handle)
    sides: tuple[list[Operand], list[Operand]] = [], []
    for is_receive, name, given in (False, "sends", sends), (True, "receives", receives):
        for index, (array, rank, *rest) in enumerate(given):
            try:
                peer, tag = _peer(peers, rank, is_receive), _tag(*rest)
                if array is None or isinstance(array, list | tuple):
                    raise TypeError(f"a {type(array).__name__} is not an array, and a message is one array")
                operand = (operands.read_out if is_receive else operands.read)(membership, array, handle)
                if is_receive:
                    operands.check_writable(operand, "Use sendrecv without it")
            except (TypeError, ValueError) as error:
                raise (operands.in_list(error, f"{name}[{index}]") if are_lists else error) from None
            message = Message.of(operand.view, peer, peers.context, tag, operand.place.pinned)
            (exchange.receives if is_receive else exchange.sends).append(message)
            sides[is_receive].append(operand)
            _note(exchange, operand, membership)
    if receives and len(arrays) > 1:
        pairs = [*((None, out) for out in sides[1]), *((x, None) for x in sides[0])]
        exchange.entangled = {index - len(receives) for index in operands.entangled(pairs, "receives")}
    if sends and receives and not exchange.entangled:
        messages = (*exchange.sends, *exchange.receives)
        exchange.may_stand = all(m.view.on_gpu and m.nbytes and m.peer in membership.ranks for m in messages)
    return exchange, *sides


def _note(exchange: Exchange, operand: Operand, membership: Membership) -> None:
    view, place = operand.view, operand.place
    exchange.uses_stream |= view.on_gpu or place.pinned
    exchange.has_pinned |= place.pinned
    exchange.loans += loans_of([view])
    exchange.repeats &= view.keep is None and not view.stream and not place.pinned
    if view.stream and membership.gpu:
        exchange.producers.add(view.stream)
    if place.memory and not operand.registration:
        exchange.checks.append(unchanged_test(place.memory))
    elif membership.gpu and place.kind == pointers.PAGEABLE and view.ptr:
        exchange.checks.append(lambda: pointers.is_pageable(view.ptr))


def _peer(peers: Peers, rank: Any, is_receive: bool) -> int:
    name = "source" if is_receive else "dest"
    if rank is None and is_receive:
        return ANY_SOURCE
    choices = f"a rank from 0 to {len(peers.ranks) - 1}{', or None for any' * is_receive}"
    if not hasattr(rank, "__index__") or getattr(rank, "shape", None):
        raise TypeError(f"{name} must be {choices}, not {rank!r:.60}")
    if operator.index(rank) not in range(len(peers.ranks)):
        raise ValueError(f"{name} must be {choices}, not {rank!r}")
    return peers.ranks[operator.index(rank)]


def _tag(tag: Any = 0) -> int:
    if not hasattr(tag, "__index__"):
        raise TypeError(f"tag must be an integer, not {tag!r}")
    if operator.index(tag) not in _TAGS:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag!r}")
    return operator.index(tag)
