"""allgatherv and alltoallv, whose lengths are attached to the records, so that the ranks agree only once.

A rank attaches the row at which each segment of its x starts, and their end, and then:
  1. The rows of its longest segment.
  2. The rows of its out, or for a new result -2 less the rows that there is room for.
  3. The row of out at which its x lies, if it hopes that this is its own segment; else -1.
From these every rank can check every other. If some room is too small, or some hope false, all describe the call
again, now knowing the lengths.
"""

import itertools
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..algorithms.moves import Counts

_TRAILER = 3


class Lengths(NamedTuple):
    """What all ranks' attachments come to."""

    counts: Counts
    rows: Sequence[int]  # of each rank's result
    own_start: int  # the row of an allgatherv's result at which this rank's x belongs
    wrong: Sequence[int]  # the ranks whose out has another length
    fit: bool


def counts_of(counts: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts))
    except TypeError as error:
        raise TypeError(f"counts must be a sequence or an array of integers: {error}") from None


def attachment(counts: tuple[int, ...] | None, size: int, rows: int, out_rows: int, lies_at: int) -> tuple[int, ...]:
    """Return a rank's numbers. Without `counts`, its x of so many `rows` is one segment."""
    if counts is None:
        return 0, rows, rows, out_rows, lies_at
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(f"counts must be {size} numbers, none negative, that add up to x's {rows} rows, not {counts}")
    return 0, *itertools.accumulate(counts), max(counts), out_rows, lies_at


def room_for(rows: int) -> int:
    return -2 - rows


def settle(attachments: bytes, rank: int, size: int, scatters: bool) -> Lengths:
    """Work out all lengths, in a number of steps that grows with the ranks."""
    table = struct.unpack(f"{len(attachments) // 8}q", attachments)
    width, own_start = len(table) // size, 0
    last = width - _TRAILER - 1
    fit, sent = True, table[last::width]
    if scatters:
        columns = [sum(table[r::width]) for r in range(size + 1)]
        rows = list(map(operator.sub, columns[1:], columns))
    else:
        starts = [0, *itertools.accumulate(sent)]
        rows, own_start = starts[-1:] * size, starts[rank]
        fit = all(hope in (-1, start) for hope, start in zip(table[last + 3 :: width], starts, strict=False))
    wrong = []
    if (offered := list(table[last + 2 :: width])) != rows:
        wrong = [r for r in range(size) if 0 <= offered[r] != rows[r]]
        fit = fit and all(offer >= 0 or offer <= room_for(needed) for offer, needed in zip(offered, rows, strict=True))
    counts = Counts(table, width, max(table[last + 1 :: width]), max(*sent, *rows))
    return Lengths(counts, rows, own_start, wrong, fit)
