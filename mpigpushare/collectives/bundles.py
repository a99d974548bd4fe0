"""What crosses between nodes in a collective. Pure functions, with one answer on every rank."""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

from .calls import Call
from .moves import Move, Piece, moves_of

_UNIT = 16  # every element type divides it


class Bundle(NamedTuple):
    """Moves between the same nodes, which travel as one run of bytes.

    Each owner gets its part from every giver, folds those in node order, and passes the result to the takers.
    """

    givers: tuple[int, ...]
    owners: tuple[int, ...]
    takers: tuple[int, ...]
    moves: list[Move]


class Itinerary(NamedTuple):
    bundles: list[Bundle]  # those that touch this node
    window: int  # of each move, in one round
    rounds: int


def itinerary(call: Call, node_of: tuple[int, ...], node: int, staging_bytes: int) -> Itinerary:
    return (_of_recent_counts if call.counts else _of_recent_shapes)(call, node_of, node, staging_bytes)


def _itinerary(call: Call, node_of: tuple[int, ...], node: int, staging_bytes: int) -> Itinerary:
    moves = _scan_moves(call, node_of) if call.name == "scan" else moves_of(call, len(node_of))
    grouped = collections.defaultdict(list)
    for move in moves:
        givers, takers = (tuple(sorted({node_of[p.rank] for p in pieces})) for pieces in (move.sources, move.targets))
        # A fold is spread over its takers, and so is a broadcast, lest one node send it to all.
        grouped[givers, takers if len(givers) > 1 or move.home is None else givers, takers].append(move)
    bundles = [Bundle(*nodes, moves) for nodes, moves in grouped.items()]
    load: collections.Counter[int] = collections.Counter()
    for bundle in bundles:
        for each in {*bundle.givers, *bundle.takers}:
            load[each] += len(bundle.moves) * max(len(bundle.givers) // len(bundle.owners), 1)
    window = max(staging_bytes // max(load.values(), default=1) // _UNIT, 1) * _UNIT
    longest = max((move.nbytes for move in moves), default=0)
    return Itinerary([b for b in bundles if node in b.givers or node in b.takers], window, -(-longest // window))


_of_recent_shapes = functools.lru_cache(maxsize=256)(_itinerary)
_of_recent_counts = functools.lru_cache(maxsize=8)(_itinerary)  # these are large, and often new at every call


def last_before(rank: int, node_of: tuple[int, ...]) -> list[int]:
    """Return each node's last rank up to this one, in node order. Their prefixes add up to this rank's."""
    return [last for _, last in sorted({node_of[r]: r for r in range(rank + 1)}.items())]


def part(start: int, nbytes: int, index: int, count: int) -> tuple[int, int]:
    """Return the start and length of one of `count` nearly equal parts."""
    share = -(-nbytes // (count * _UNIT)) * _UNIT
    first = min(index * share, nbytes)
    return start + first, min(share, nbytes - first)


def windows(bundle: Bundle, skip: int, window: int, start: int) -> Iterator[tuple[Move, int, int]]:
    """Give each move of a round with its length and its place, packed from `start` on."""
    for move in bundle.moves:
        if (nbytes := min(window, move.nbytes - skip)) > 0:
            yield move, nbytes, start
            start += nbytes


def _scan_moves(call: Call, node_of: tuple[int, ...]) -> list[Move]:
    """Each rank's prefix within its node goes to the ranks that need it, itself among them."""
    needed_by = collections.defaultdict(list)
    for rank in range(len(node_of)):
        for source in last_before(rank, node_of):
            needed_by[source].append(Piece(rank, 0))
    return [Move(call.nbytes, (Piece(r, 0),), tuple(needed_by[r]), r) for r in sorted(needed_by) if call.nbytes]
