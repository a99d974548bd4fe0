"""What crosses between nodes in a collective, round by round. One answer on every rank."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from .moves import Counts, Kind, Move, moves_of

_UNIT = 16  # every element type divides it


class Transfer(NamedTuple):
    """Moves between the same nodes, which travel as one run of bytes.

    Each owner gets its part from every sender, folds those in node order, and passes the result to the receivers.
    """

    senders: tuple[int, ...]
    owners: tuple[int, ...]
    receivers: tuple[int, ...]
    moves: list[Move]


class Schedule(NamedTuple):
    transfers: list[Transfer]  # those that touch this node
    window: int  # of each move, in one round
    rounds: int


def schedule(
    kind: Kind, nbytes: int, counts: Counts | None, node_of: tuple[int, ...], node: int, staging_bytes: int
) -> Schedule:
    """Return one node's part in a collective."""
    size = len(node_of)
    moves = _prefix_moves(nbytes, node_of) if kind.pattern.prefix else moves_of(kind, size, nbytes, counts, range(size))
    grouped = collections.defaultdict(list)
    for move in moves:
        senders, receivers = (tuple(sorted({node_of[r] for r in ranks})) for ranks in (move.sources, move.targets))
        # A fold is spread over its receivers, and so is a broadcast, lest one node send it to all.
        grouped[senders, receivers if len(senders) > 1 or move.home is None else senders, receivers].append(move)
    transfers = [Transfer(*nodes, moves) for nodes, moves in grouped.items()]
    load: collections.Counter[int] = collections.Counter()
    for transfer in transfers:
        for each in {*transfer.senders, *transfer.receivers}:
            load[each] += len(transfer.moves) * max(len(transfer.senders) // len(transfer.owners), 1)
    window = max(staging_bytes // max(load.values(), default=1) // _UNIT, 1) * _UNIT
    longest = max((move.nbytes for move in moves), default=0)
    return Schedule([t for t in transfers if node in t.senders or node in t.receivers], window, -(-longest // window))


def part(start: int, nbytes: int, index: int, count: int) -> tuple[int, int]:
    """Return the start and length of one of `count` nearly equal parts."""
    share = -(-nbytes // (count * _UNIT)) * _UNIT
    first = min(index * share, nbytes)
    return start + first, min(share, nbytes - first)


def windows(transfer: Transfer, skip: int, window: int, start: int) -> Iterator[tuple[Move, int, int]]:
    """Give each move of a round with its length and its place, packed from `start` on."""
    for move in transfer.moves:
        if (nbytes := min(window, move.nbytes - skip)) > 0:
            yield move, nbytes, start
            start += nbytes


def _prefix_moves(nbytes: int, node_of: tuple[int, ...]) -> list[Move]:
    """Send each rank's prefix within its node to the ranks that need it, itself among them.

    A rank's result is the fold of the prefixes of each node's last rank up to it.
    """
    needed_by, last = collections.defaultdict(list), {}
    for rank, node in enumerate(node_of):
        last[node] = rank
        for source in last.values():
            needed_by[source].append(rank)
    return [Move(nbytes, (r,), 0, needed_by[r], 0, r) for r in sorted(needed_by) if nbytes]
