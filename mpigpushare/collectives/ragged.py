"""allgatherv and alltoallv, whose lengths are attached to the records, so that the ranks agree only once.

A rank attaches the row at which each segment of its x starts, and their end, and then:
  1. The rows of its longest segment.
  2. The rows of its out, or for a new result -2 less the rows that there is room for.
  3. The row of out at which its x lies, if it hopes that this is its own segment; else -1.
From these every rank can check every other. If some room is too small, or some hope false, all describe the call
again, now knowing the lengths.

Across nodes an alltoallv's attachments would come to the square of the ranks. There a rank learns only what it is
sent, and then tells all others the sum.
"""

import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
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
    table = _numbers(attachments)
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
    wrong, has_room = _check_outs(list(table[last + 2 :: width]), rows)
    counts = Counts(table, width, max(table[last + 1 :: width]), max(*sent, *rows))
    return Lengths(counts, rows, own_start, wrong, fit and has_room)


def settle_own(
    own: bytes, neighbours: Sequence[int], alltoall: Callable[[bytes], bytes], allgather: Callable[[bytes], bytes]
) -> Lengths:
    """Work out an alltoallv's lengths across nodes from this rank's attachment. Collective.

    The counts have only two rows: where this rank's segments start in x, and in out. Their longest is between any of
    the `neighbours`, the ranks of this node.
    """
    *starts, _, offer, _ = _numbers(own)
    sent = list(map(operator.sub, starts[1:], starts))
    places = list(itertools.accumulate(_numbers(alltoall(struct.pack(f"{len(sent)}q", *sent))), initial=0))
    table = _numbers(allgather(struct.pack("4q", places[-1], starts[-1], offer, max(sent[r] for r in neighbours))))
    rows, longest = list(table[::4]), max(table[4 * r + 3] for r in neighbours)
    counts = Counts([*starts, *places], len(starts), longest, max(*rows, *table[1::4]))
    return Lengths(counts, rows, 0, *_check_outs(list(table[2::4]), rows))


def _check_outs(offered: list[int], rows: list[int]) -> tuple[Sequence[int], bool]:
    """Return the ranks whose out has the wrong length, and whether all rooms are large enough."""
    if offered == rows:
        return [], True
    wrong = [r for r, offer in enumerate(offered) if 0 <= offer != rows[r]]
    return wrong, all(offer >= 0 or offer <= room_for(needed) for offer, needed in zip(offered, rows, strict=True))


def _numbers(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"{len(data) // 8}q", data)
