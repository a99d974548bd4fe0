"""Reading and checking the sends and receives of one call. Nothing here involves another rank."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..arrays.library import stream_handle
from ..calls import operands
from ..calls.operands import Operand
from ..calls.worker import Worker
from .headers import ANY_SOURCE
from .transfer import Peers, Receive, Send

#: An array, a rank, and perhaps a tag.
Entry = Sequence[Any]
_TAG_BITS = 63
_FIRST, _ARRAY = operator.itemgetter(0), operator.attrgetter("array")
_End = TypeVar("_End", Send, Receive)


class Exchange:
    """One rank's side of a call."""

    #: Its stream, if it uses one; and what gives the current stream of its arrays' library.
    stream: int | None = None
    source: Callable[[], int]
    has_pinned = False
    #: The arrays that need care.
    foreign: Sequence[Operand] = ()

    def __init__(self) -> None:
        self.sends: list[Send] = []
        self.receives: list[Receive] = []


def checked(given: Iterable[Entry], name: str) -> list[Entry]:
    """Check the form of `sends` or `receives`."""
    if type(given) is not list and not isinstance(given, Iterable):
        raise TypeError(f"{_form(name)}, not a {type(given).__name__}")
    found = list(given)
    for entry in found:
        if not isinstance(entry, (tuple, list)) or not 2 <= len(entry) <= 3:
            index = next(index for index, each in enumerate(found) if each is entry)
            length = f" of {len(entry)}" if isinstance(entry, tuple | list) else ""
            raise TypeError(f"{_form(name)}, but {name}[{index}] is a {type(entry).__name__}{length}")
    return found


def read(
    worker: Worker, peers: Peers, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any, are_lists: bool
) -> Exchange:
    """Read a call's arrays. With `are_lists`, an error says which entry it is about."""
    exchange = Exchange()
    exchange.source = worker.streams.source(map(_FIRST, (*sends, *receives)))
    handle = exchange.source() if stream is None else stream_handle(stream)
    try:
        for entry in sends:
            exchange.sends.append(_read_entry(worker, exchange, peers, entry, Send, handle))
        for entry in receives:
            exchange.receives.append(_read_entry(worker, exchange, peers, entry, Receive, handle))
    except (TypeError, ValueError) as error:
        is_send = len(exchange.sends) < len(sends)
        which = f"sends[{len(exchange.sends)}]" if is_send else f"receives[{len(exchange.receives)}]"
        raise (operands.in_list(error, which) if are_lists else error) from None
    if len(receives) > 1 and not operands.lie_apart(map(_ARRAY, exchange.receives)):
        operands.entangled([(None, each.array) for each in exchange.receives], "receives")
    if exchange.stream is not None:
        worker.streams.admit(handle)
        if not worker.counters.is_prepared:
            worker.counters.prepare()
    return exchange


def entangled(exchange: Exchange) -> set[int]:
    """Return the places of the sends that are not done, and share memory with a receive."""
    receives, sends = exchange.receives, exchange.sends
    pairs = [
        *((None, each.array) for each in receives),
        *((None if each.is_done else each.array, None) for each in sends),
    ]
    return {index - len(receives) for index in operands.entangled(pairs, "receives")}


def _read_entry(worker: Worker, exchange: Exchange, peers: Peers, entry: Entry, kind: type[_End], stream: int) -> _End:
    given, rank, tag = entry if len(entry) == 3 else (*entry, 0)
    rank = (
        peers.ranks[rank] if type(rank) is int and 0 <= rank < len(peers.ranks) else _peer(peers, rank, kind is Receive)
    )
    if type(tag) is not int or tag >> _TAG_BITS:
        tag = _tag(tag)
    if given is None or isinstance(given, (list, tuple)):
        raise TypeError(f"a {type(given).__name__} is not an array, and a message is one array")
    array = operands.read(worker.membership, given, stream)
    if kind is Receive and (array.readonly or array.layout):
        operands.check_writable(array, "Use sendrecv without it")
    if array.on_gpu:
        exchange.stream = stream
    elif array.is_pinned:
        exchange.stream, exchange.has_pinned = stream, True
    if array.needs_care:
        exchange.foreign = [*exchange.foreign, array]
    return kind(array, rank, tag, peers)


def _form(name: str) -> str:
    return f"{name} must be a list of (array, rank) or (array, rank, tag)"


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


def _tag(tag: Any) -> int:
    if not hasattr(tag, "__index__"):
        raise TypeError(f"tag must be an integer, not {tag!r}")
    if operator.index(tag) >> _TAG_BITS:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag!r}")
    return operator.index(tag)
