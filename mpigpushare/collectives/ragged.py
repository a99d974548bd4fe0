"""The ragged calls, whose lengths are attached to the records.

A rank attaches the row at which each segment of its x starts, and their end; then the rows of its longest segment; and
then its *room*: the rows of an out that has to be filled, or the complement (~) of those that may be. From these every
rank can check every other. The arrays of a list have equally many rows, so they share one attachment.

Across nodes an alltoallv's attachments would come to the square of the ranks. There a rank learns only what it is
sent, and then tells all others the sum.
"""

import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..algorithms.moves import Counts

#: The room of a rank that has no out.
ANY_ROWS = ~(1 << 62)


class ReturnCounts(NamedTuple):
    """Takes the place of a call's counts, if any, when the program asks for the rows from each rank."""

    counts: Iterable[int] | None


class ExactCounts(tuple[int, ...]):
    """Counts with which an out must have no rows to spare, as a front end's may not."""


class Lengths(NamedTuple):
    """What all ranks' attachments come to."""

    counts: Counts
    rows: Sequence[int]  # of each rank's result
    own_start: int  # the row of an allgatherv's result at which this rank's x belongs
    wrong: Sequence[int]  # the ranks whose out does not suit


def counts_of(counts: Any) -> tuple[int, ...]:
    if counts is None:
        return ()
    try:
        return tuple(map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts))
    except TypeError as error:
        raise TypeError(f"counts must be a sequence or an array of integers: {error}") from None


def attachment(counts: tuple[int, ...] | None, size: int, rows: int, room: int) -> Sequence[int]:
    """Return a rank's numbers. Without `counts`, its x of so many `rows` is one segment."""
    if counts is None:
        return 0, rows, rows, room
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(f"counts must be {size} numbers, none negative, that add up to x's {rows} rows, not {counts}")
    return 0, *itertools.accumulate(counts), max(counts), room


def settle(table: Sequence[int], rank: int, size: int, scatters: bool) -> Lengths:
    """Work out all lengths, in a number of steps that grows with the ranks."""
    width, own_start = len(table) // size, 0
    sent = table[width - 3 :: width]
    if scatters:
        columns = [sum(table[r::width]) for r in range(size + 1)]
        rows = list(map(operator.sub, columns[1:], columns))
    else:
        rows, own_start = [sum(sent)] * size, sum(sent[:rank])
    counts = Counts(table, width, max(table[width - 2 :: width]), max(*sent, *rows))
    return Lengths(counts, rows, own_start, _wrong(table[width - 1 :: width], rows))


def settle_own(
    own: Sequence[int],
    neighbours: Sequence[int],
    alltoall: Callable[[bytes], bytes],
    allgather: Callable[[bytes], bytes],
) -> Lengths:
    """Work out across nodes the lengths of a call that scatters, from this rank's attachment. Collective.

    The counts have only two rows: where this rank's segments start in x, and in out. Their longest is between any of
    the `neighbours`, the ranks of this node.
    """
    *starts, _, room = own
    sent = list(map(operator.sub, starts[1:], starts))
    places = list(itertools.accumulate(_numbers(alltoall(struct.pack(f"{len(sent)}q", *sent))), initial=0))
    table = _numbers(allgather(struct.pack("4q", places[-1], starts[-1], room, max(sent[r] for r in neighbours))))
    rows, longest = list(table[::4]), max(table[4 * r + 3] for r in neighbours)
    counts = Counts([*starts, *places], len(starts), longest, max(*rows, *table[1::4]))
    return Lengths(counts, rows, 0, _wrong(table[2::4], rows))


def received(counts: Counts, rank: int, scatters: bool, is_own: bool) -> list[int]:
    """Return the rows from each rank. The counts `is_own` if `settle_own` has made them."""
    starts, width, column = counts.starts, counts.width, rank if scatters else 0
    if is_own:
        return list(map(operator.sub, starts[width + 1 :], starts[width:]))
    return list(map(operator.sub, starts[column + 1 :: width], starts[column::width]))


def _numbers(data: bytes) -> list[int]:
    return memoryview(data).cast("q").tolist()


def _wrong(rooms: Sequence[int], rows: list[int]) -> Sequence[int]:
    if all(map(operator.le, rows, map(operator.invert, rooms))):
        return ()
    return [rank for rank, room in enumerate(rooms) if room != rows[rank] and ~room < rows[rank]]
