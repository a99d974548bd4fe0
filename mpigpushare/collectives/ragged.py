"""The ragged calls, whose lengths are attached to the records.

A rank attaches the row at which each segment of its x starts, and their end; then the rows of its longest segment; and
then its *room*: the rows of an out that has to be filled, or the complement (~) of those that may be. From these every
rank can check every other. The arrays of a list have equally many rows, so they share one attachment. With
ExactCounts a rank attaches their *balance* in place of its room.

Across nodes an alltoallv's attachments would come to the square of the ranks. There a rank learns only what it is
sent, and then tells all others the sum.
"""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..algorithms.moves import Counts
from .kinds import digest_of

#: The room of a rank that has no out.
ANY_ROWS = ~(1 << 62)
_PRIME = (1 << 61) - 1


class ReturnCounts(NamedTuple):
    """Takes the place of a call's counts, if any, when the program asks for the rows from each rank."""

    counts: Iterable[int] | None


class ExactCounts(NamedTuple):
    """Takes the place of a call's counts, on every rank, where a front end's program has laid out its out by rank."""

    sent: Sequence[int]  # the rows to each rank
    received: Sequence[int]  # those from each, which must fill out

    def balance(self, rank: int) -> int:
        """Return a checksum of what is sent, less one of what is received. If all ranks agree, they add up to zero."""
        to_each, from_each = _weights(rank, len(self.sent))
        total: int = sum(map(operator.mul, self.sent, to_each)) - sum(map(operator.mul, self.received, from_each))
        return total % _PRIME


class Lengths(NamedTuple):
    """What all ranks' attachments come to."""

    counts: Counts
    rows: Sequence[int]  # of each rank's result
    own_start: int  # the row of an allgatherv's result at which this rank's x belongs
    wrong: Sequence[int]  # the ranks whose out does not suit; with ExactCounts all, if any has the wrong ones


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


def settle(table: Sequence[int], rank: int, size: int, scatters: bool, is_exact: bool = False) -> Lengths:
    """Work out all lengths, in a number of steps that grows with the ranks."""
    width, own_start = len(table) // size, 0
    sent = table[width - 3 :: width]
    if scatters:
        columns = [sum(table[r::width]) for r in range(size + 1)]
        rows = list(map(operator.sub, columns[1:], columns))
    else:
        rows, own_start = [sum(sent)] * size, sum(sent[:rank])
    counts = Counts(table, width, max(table[width - 2 :: width]), max(*sent, *rows))
    return Lengths(counts, rows, own_start, _wrong(table[width - 1 :: width], rows, is_exact))


def settle_own(
    own: Sequence[int],
    neighbours: Sequence[int],
    alltoall: Callable[[bytes], bytes],
    allgather: Callable[[bytes], bytes],
    is_exact: bool = False,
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
    return Lengths(counts, rows, 0, _wrong(table[2::4], rows, is_exact))


def received(counts: Counts, rank: int, scatters: bool, is_own: bool) -> list[int]:
    """Return the rows from each rank. The counts `is_own` if `settle_own` has made them."""
    starts, width, column = counts.starts, counts.width, rank if scatters else 0
    if is_own:
        return list(map(operator.sub, starts[width + 1 :], starts[width:]))
    return list(map(operator.sub, starts[column + 1 :: width], starts[column::width]))


@functools.cache
def _weights(rank: int, size: int) -> tuple[list[int], list[int]]:
    """Return a random number for each pair in which a rank sends, and for each in which it receives."""
    return [digest_of((rank, each)) for each in range(size)], [digest_of((each, rank)) for each in range(size)]


def _numbers(data: bytes) -> list[int]:
    return memoryview(data).cast("q").tolist()


def _wrong(rooms: Sequence[int], rows: list[int], is_exact: bool) -> Sequence[int]:
    if is_exact:
        return range(len(rooms)) if sum(rooms) % _PRIME else ()
    if all(map(operator.le, rows, map(operator.invert, rooms))):
        return ()
    return [rank for rank, room in enumerate(rooms) if room != rows[rank] and ~room < rows[rank]]
