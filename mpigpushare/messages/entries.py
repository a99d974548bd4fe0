"""Reading and checking the sends and receives of one call. Nothing here involves another rank."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..arrays.operand import Operand
from ..calls import operands
from ..calls.worker import Worker
from ..cuda.streams import LEGACY_DEFAULT
from ..node import mpi
from .headers import ANY_SOURCE
from .transfer import Peers, Receive, Send

#: An array, a rank, and perhaps a tag.
Entry = Sequence[Any]

_TAGS = 1 << 63
_SEQUENCES, _LENGTHS = {tuple, list}, {2, 3}
_FIRST, _ARRAY = operator.itemgetter(0), operator.attrgetter("array")
_End = TypeVar("_End", Send, Receive)


class Exchange:
    """One rank's side of a call."""

    #: Its stream, if it uses one; and what gives the current stream of its arrays' library.
    stream: int | None = None
    source: Callable[[], int]
    has_pinned = False
    #: The arrays that have to be handed back.
    to_hand_back: Sequence[Operand] = ()
    sends: Sequence[Send] = ()
    receives: Sequence[Receive] = ()


def checked(given: Iterable[Entry], name: str) -> list[Entry]:
    """Check the form of `sends` or `receives`."""
    if type(given) is not list and not isinstance(given, Iterable):
        raise TypeError(f"{_form(name)}, not a {type(given).__name__}")
    found = list(given)
    if not _SEQUENCES.issuperset(map(type, found)) or not _LENGTHS.issuperset(map(len, found)):
        for index, entry in enumerate(found):
            if not isinstance(entry, tuple | list) or len(entry) not in _LENGTHS:
                length = f" of {len(entry)}" if isinstance(entry, tuple | list) else ""
                raise TypeError(f"{_form(name)}, but {name}[{index}] is a {type(entry).__name__}{length}")
    return found


class EntryReader:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._membership, self._streams = worker, worker.membership, worker.streams

    def read(
        self, peers: Peers, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any, are_lists: bool
    ) -> Exchange:
        """Read a call's arrays. With `are_lists`, an error says which entry it is about. PROC_NULL's are left out."""
        exchange = Exchange()
        exchange.source = source = self._streams.source(map(_FIRST, (*sends, *receives)))
        handle = source() if stream is None else stream_handle(stream)
        if sends:
            exchange.sends = self._read_all(exchange, peers, sends, Send, handle, are_lists)
        if receives:
            exchange.receives = self._read_all(exchange, peers, receives, Receive, handle, are_lists)
            if len(receives) > 1 and not operands.lie_apart(map(_ARRAY, exchange.receives)):
                operands.entangled([(None, each.array) for each in exchange.receives], "receives")
        if exchange.stream is not None:
            self._worker.use_stream(handle)
        elif handle > LEGACY_DEFAULT:
            self._streams.refuse_capture(handle)
        return exchange

    def _read_all(
        self, exchange: Exchange, peers: Peers, entries: Sequence[Entry], kind: type[_End], stream: int, is_list: bool
    ) -> list[_End]:
        found: list[_End] = []
        entry: Entry
        skipped = 0
        try:
            for entry in entries:
                given, rank, tag = entry if len(entry) == 3 else [*entry, 0]
                if not (type(rank) is type(tag) is int and 0 <= rank < peers.size and 0 <= tag < _TAGS):
                    rank, tag = _rank(peers, rank, kind is Receive), _tag(tag)
                    if rank is None:
                        skipped += 1
                        continue
                array = LIBRARIES[type(given)].glance(given, self._membership.ordinal) or self._inspect(given, stream)
                if kind is Receive and (array.readonly or array.layout):
                    operands.check_writable(array, "Use sendrecv without it")
                if array.on_gpu:
                    exchange.stream = stream
                if array.place or array.needs_hand_back:
                    _note(exchange, array, stream)
                found.append(kind(array, rank if rank == ANY_SOURCE else peers.ranks[rank], tag, peers))
        except (TypeError, ValueError) as error:
            which = f"{'sends' if kind is Send else 'receives'}[{len(found) + skipped}]"
            raise (operands.in_list(error, which) if is_list else error) from None
        return found

    def _inspect(self, given: Any, stream: int) -> Operand:
        if given is None or isinstance(given, list | tuple):
            hint = ". For a new array, call recv(None, source, like=x)" if given is None else ""
            raise TypeError(f"a {type(given).__name__} is not an array, and a message is one array{hint}")
        return operands.inspect(self._membership, given, stream)


def probe(peers: Peers, like: Operand, source: Any, tag: Any) -> Receive | None:
    """Return a receive that is never posted, and only names the message that it would get. PROC_NULL has none."""
    rank, tag = _rank(peers, source, True), _tag(tag)
    return None if rank is None else Receive(like, rank if rank == ANY_SOURCE else peers.ranks[rank], tag, peers)


def is_null(rank: Any) -> bool:
    """Say whether a rank that has not been checked is MPI.PROC_NULL."""
    try:
        return rank is not None and (number := operator.index(rank)) < 0 and mpi.rank_name(number) == "PROC_NULL"
    except TypeError:
        return False


def entangled(exchange: Exchange) -> set[int]:
    """Return the places of the sends that are not done, and share memory with a receive."""
    receives, sends = exchange.receives, exchange.sends
    pairs = [
        *((None, each.array) for each in receives),
        *((None if each.is_done else each.array, None) for each in sends),
    ]
    return {index - len(receives) for index in operands.entangled(pairs, "receives")}


def _note(exchange: Exchange, array: Operand, stream: int) -> None:
    if array.is_pinned and not array.on_gpu:
        exchange.stream, exchange.has_pinned = stream, True
    if array.needs_hand_back:
        exchange.to_hand_back = [*exchange.to_hand_back, array]


def _form(name: str) -> str:
    return f"{name} must be a list of (array, rank) or (array, rank, tag)"


def _rank(peers: Peers, rank: Any, is_receive: bool) -> int | None:
    """Return None for MPI.PROC_NULL."""
    name = "source" if is_receive else "dest"
    if rank is None and is_receive:
        return ANY_SOURCE
    choices = f"a rank from 0 to {peers.size - 1}{', or None for any' if is_receive else ''}"
    if not hasattr(rank, "__index__") or getattr(rank, "shape", None):
        raise TypeError(f"{name} must be {choices}, not {rank!r:.60}")
    if (number := operator.index(rank)) in range(peers.size):
        return number
    if (meaning := mpi.rank_name(number)) == "PROC_NULL":
        return None
    if meaning and is_receive:
        return ANY_SOURCE
    raise ValueError(f"{name} must be {choices}, not {rank!r}{f', which is MPI.{meaning}' if meaning else ''}")


def _tag(tag: Any) -> int:
    if not hasattr(tag, "__index__"):
        raise TypeError(f"tag must be an integer, not {tag!r}")
    if not 0 <= operator.index(tag) < _TAGS:
        raise ValueError(f"tag must be from 0 to 2**63 - 1, not {tag!r}")
    return operator.index(tag)
