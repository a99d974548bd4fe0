"""Every collective as a list of moves: read these ranks' bytes, reduce them, and write them to those."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..arrays import dtypes
from ..arrays.dtypes import DType

X, OUT = 0, 1


class Pattern(NamedTuple):
    """How a collective's data flows. `is_handled` says which combinations may be used.

    Unless it scatters or gathers, each element of x goes to the same place in an out.
    """

    reduces: bool = False  # the ranks' values are combined
    prefix: bool = False  # rank r gets the reduction of ranks 0 to r
    from_root: bool = False  # only the root's x is read
    to_root: bool = False  # only the root has a result
    scatters: bool = False  # x has a segment for each rank
    gathers: bool = False  # out has a segment from each rank
    ragged: bool = False  # segments differ in their numbers of rows
    exclusive: bool = False  # with `prefix`: rank r gets that of ranks 0 to r - 1, and rank 0 nothing


class Kind(NamedTuple):
    """All that ranks agree on about an array, but its shape."""

    name: str
    pattern: Pattern
    dtype: DType
    op: str | None
    root: int | None
    element: DType  # with `element_op`, the plainest arithmetic that gives the same bits
    element_op: str | None  # None copies
    digest: int  # of the first five, and equal in every process


class Counts(NamedTuple):
    """The rows of a ragged call. Rank s sends rank r those from starts[s * width + r] up to the next entry.

    Where x is not scattered, every rank gets the one segment that `r` = 0 names.
    """

    starts: Sequence[int]
    width: int
    longest: int  # segment
    most: int  # in any x or out


class Move(NamedTuple):
    """Reduce a run of the sources' x in order, and write the result to every target's out."""

    nbytes: int
    sources: Sequence[int]
    source_offset: int
    targets: Sequence[int]
    target_offset: int
    home: int | None = None  # the rank whose executor does all of it; None slices it among the executors
    source_slot: int = 0  # in a rank's staging; a source and a target share one only within a move
    target_slot: int = 0


def is_handled(pattern: Pattern) -> bool:
    """Say whether this floor and the transports have code for a pattern. With any other they would move wrong data."""
    if pattern.prefix or pattern.exclusive:
        return pattern._replace(exclusive=False) == Pattern(reduces=True, prefix=True)
    if pattern.scatters and pattern.to_root:
        return False
    if pattern.reduces:
        return not (pattern.from_root or pattern.gathers or pattern.ragged)
    if pattern.from_root:
        return not (pattern.to_root or pattern.gathers) and (pattern.scatters or not pattern.ragged)
    return pattern.gathers


def arithmetic(dtype: DType, op: str | None) -> tuple[DType, str | None]:
    """Return the plainest element type and operation that give the same bits. No operation is a copy."""
    if op is None:
        return dtypes.BY_NAME[f"uint{8 * min(dtype.alignment, 8)}"], None
    if dtype.kind == "b":
        op = {"sum": "lor", "max": "lor", "prod": "land", "min": "land"}.get(op, op)
    if dtype.kind == "b" or (dtype.kind == "i" and op not in ("min", "max")):  # unsigned overflow is defined
        return dtypes.BY_NAME[f"uint{8 * dtype.itemsize}"], op
    if dtype.kind == "c" and op != "prod":
        return dtypes.BY_NAME[f"float{4 * dtype.itemsize}"], op
    return dtype, op


def longest_move(pattern: Pattern, size: int, nbytes: int, counts: Counts | None) -> int:
    """Return the bytes of the longest move. Here and below `nbytes` is of x, or with `counts` of one row."""
    return nbytes * counts.longest if counts else nbytes // size if pattern.scatters else nbytes


def largest_array(pattern: Pattern, size: int, nbytes: int, counts: Counts | None) -> int:
    """Return the bytes of the largest x or out on any rank."""
    return nbytes * (counts.most if counts else size if pattern.gathers and not pattern.scatters else 1)


def moves_of(
    kind: Kind, size: int, nbytes: int, counts: Counts | None, homes: Collection[int], sender: int | None = None
) -> list[Move]:
    """Return the moves that are not empty. All have equally many sources, and equally many targets.

    Of an all-to-all's size² moves, only those to one of `homes` or from `sender` are listed.
    """
    pattern, ranks = kind.pattern, range(size)
    at_root = ranks if kind.root is None else (kind.root,)
    sources, targets = at_root if pattern.from_root else ranks, at_root if pattern.to_root else ranks
    if not nbytes:
        return []
    if pattern.exclusive:  # an out is written before its rank's x is read, so the two share no slot
        return [Move(nbytes, ranks[:-1], 0, ranks[1:], 0, target_slot=1)] if size > 1 else []
    if not pattern.gathers:
        if not pattern.scatters:
            return [Move(nbytes, sources, 0, targets, 0)]
        if counts:
            runs = enumerate(itertools.pairwise(counts.starts[sources[0] * counts.width :][: size + 1]))
            return [Move((b - a) * nbytes, sources, a * nbytes, (r,), 0, r, r, r) for r, (a, b) in runs if b > a]
        part = nbytes // size
        return [Move(part, sources, r * part, (r,), 0, r, r, r) for r in ranks]
    moves, end = [], 0
    if not pattern.scatters:
        for s, rows in enumerate(counts.starts[1 :: counts.width] if counts else [1] * size):
            if rows:
                moves.append(Move(rows * nbytes, (s,), 0, targets, end, s, s, s))
                end += rows * nbytes
        return moves
    unit = nbytes if counts else nbytes // size
    for r in ranks if sender is not None else homes:  # the receiver is home: its column says all that it needs
        firsts = counts.starts[r :: counts.width] if counts else [r] * size
        lasts = counts.starts[r + 1 :: counts.width] if counts else [r + 1] * size
        senders = ranks if sender is None or r in homes else range(sender, sender + 1)
        column, end = [], (sum(lasts[: senders[0]]) - sum(firsts[: senders[0]])) * unit
        for s in senders:
            if length := (lasts[s] - firsts[s]) * unit:
                column.append(Move(length, (s,), firsts[s] * unit, (r,), end, r, r, size + s))
                end += length
        moves += column[r:] + column[:r]  # rotated, so that receivers begin with different senders
    return moves
