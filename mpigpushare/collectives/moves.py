"""Every collective as a list of moves. Pure functions of the call."""

import itertools
from typing import NamedTuple

from .calls import UNSPLIT, Call


class Piece(NamedTuple):
    """Where a move reads in a rank's x or writes in its out."""

    rank: int
    offset: int
    slot: int = 0  # in that rank's staging; a source and a target share one only within a move


class Move(NamedTuple):
    """Read the sources, fold them in order, and write the result to every target."""

    nbytes: int
    sources: tuple[Piece, ...]
    targets: tuple[Piece, ...]
    home: int | None = None  # the rank whose executor does all of it; None slices it among the executors


def moves_of(call: Call, size: int) -> list[Move]:
    """Return the moves that are not empty. All have equally many sources, and equally many targets."""
    name, nbytes, ranks = call.name, call.nbytes, range(size)
    at_root = [call.root] if call.root is not None else []
    givers = ranks if name not in ("bcast", "scatter") else at_root
    takers = ranks if name not in ("reduce", "gather") else at_root

    def pieces(owners: range | list[int], offset: int = 0, slot: int = 0) -> tuple[Piece, ...]:
        return tuple(Piece(rank, offset, slot) for rank in owners)

    if name in UNSPLIT:
        moves = [Move(nbytes, pieces(givers), pieces(takers))]
    elif name in ("reduce_scatter", "scatter"):
        part = nbytes // size
        moves = [Move(part, pieces(givers, r * part, r), pieces([r], 0, r), r) for r in ranks]
    elif name in ("allgather", "gather", "allgatherv"):
        lengths = [nbytes * rows for rows in call.counts[0]] if call.counts else [nbytes] * size
        starts = _starts(lengths)
        moves = [Move(lengths[r], pieces([r], 0, r), pieces(takers, starts[r], r), r) for r in ranks]
    else:
        sent = [[nbytes * rows for rows in row] for row in call.counts] or [[nbytes // size] * size] * size
        read_at, write_at = (
            [_starts(row) for row in sent],
            [_starts(list(column)) for column in zip(*sent, strict=True)],
        )
        moves = [
            Move(sent[s][r], pieces([s], read_at[s][r], r), pieces([r], write_at[r][s], size + s), s)
            for s in ranks
            for r in (*ranks[s:], *ranks[:s])  # rotated, so that senders begin with different receivers
        ]
    return [move for move in moves if move.nbytes]


def _starts(lengths: list[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))
