"""The control page: one shared host segment on which a Group's ranks on a node meet.

Each word has one writer, but for the alarm, to which all write the same value. A step goes:
  1. Write the mailbox and the record, in the slots of the step's parity.
  2. Fence, then write the step's tag.
  3. Wait for every rank's tag, fence, then read.
A rank can begin step n + 2, which reuses the slots of n, only after all have posted n + 1, which they do
after they have read n. Until then it may also write an *answer* to the last word of its record.
"""

import functools
import itertools
import mmap
import os
import pickle
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import TimeoutError, name_ranks
from . import bootstrap, waiting
from .cycles import Awaited, Cycles, Wait
from .health import Health
from .process import Identity
from .rings import Rings
from .segment import Segment, handoff_fence, round_up

MAX_RANKS = 256
MAILBOX_BYTES = 36 << 10
_INLINE_AT = 4 << 10  # in a mailbox, behind the counts of a ragged call
INLINE_BYTES = MAILBOX_BYTES - _INLINE_AT
RECORD_BYTES = 64
_LINE = 128
_LENGTH = struct.Struct("Q")
_PAYLOAD_BYTES = MAILBOX_BYTES - _LENGTH.size


class _Turn:
    """The part of the page for the steps that have one tag. Those of one parity share theirs."""

    def __init__(self, part: memoryview, tag: int, rank: int, size: int) -> None:
        self.records, words = part[: RECORD_BYTES * size], RECORD_BYTES // 8
        self.own = self.records[rank * RECORD_BYTES :][:RECORD_BYTES]
        self.answers = self.records.cast("q")[words - 1 :: words]
        self.tags, self.tag, self.all_posted = part[len(self.records) :][:size], tag, bytes([tag]) * size


class Control:
    def __init__(
        self,
        page: Segment,
        rank: int,
        labels: Sequence[int],
        peers: Sequence[Identity],
        timeout: float | None,
    ) -> None:
        """`labels` are the ranks' numbers in messages: their ranks in the Group that the user made."""
        self.rank, self.size, self.timeout = rank, len(peers), timeout
        self.steps = 0
        size, start, parts = self.size, 0, []
        for length in _layout(size):
            parts.append(page.bytes[start : start + length])
            start += length
        #: `stream_words` are whole pages, for the counters that streams write.
        self.stream_words, mail, even, odd, counts, waits, voting, records, rings = parts
        #: A byte for each rank, for a front end's use.
        self.voting = voting[:size]
        self.page, self.health = page, Health(records, rank, labels, peers, timeout)
        self.rings, self.cycles = Rings(counts, rings, rank, size), Cycles(waits, rank, size, self.health)
        #: What a started collective is waiting for, while it is.
        self.background_wait: Awaited | None = None
        self.mailboxes = [
            [mail[(parity * size + r) * MAILBOX_BYTES :][:MAILBOX_BYTES] for r in range(size)] for parity in (0, 1)
        ]
        first = page.address + len(self.stream_words) + _INLINE_AT
        self.inline_addresses = [
            [first + (parity * size + r) * MAILBOX_BYTES for r in range(size)] for parity in (0, 1)
        ]
        self._turns = functools.cache(lambda tag: _Turn((even, odd)[tag & 1], tag, rank, size))
        self._turn = self._turns(0)  # of the latest step
        self._mail = mail[: size * MAILBOX_BYTES], mail[size * MAILBOX_BYTES :]
        self._attached: Sequence[int] = ()
        # A spinner must not keep a peer off its core.
        self._spins = 500 if size <= (os.cpu_count() or 1) else 10

    @staticmethod
    def page_bytes(size: int) -> tuple[int, int]:
        """Return the page's size, and how much of it every Group uses."""
        return sum(_layout(size)), sum(_layout(size)[:-1])

    def attach(self, words: Sequence[int]) -> None:
        """Send words along with the next record."""
        self._attached = words
        if 8 * len(words) <= MAILBOX_BYTES:
            struct.pack_into(f"{len(words)}q", self.mailboxes[~self.steps & 1][self.rank], 0, *words)

    def attachments(self) -> Sequence[int]:
        """Return the words that all ranks attached to their last records, equally many.

        It is collective if they passed a mailbox.
        """
        if 8 * len(self._attached) > MAILBOX_BYTES:
            return list(itertools.chain(*self.gather(self._attached)))
        return _mailboxes(len(self._attached), self.size).unpack(self._mail[self.steps & 1])

    def exchange(self, record: bytes = bytes(RECORD_BYTES)) -> bytes:
        """Take one step, and return every rank's record."""
        self.post(record)
        self.meet()
        return self.records().tobytes()

    def post(self, record: bytes) -> None:
        """Begin a step."""
        self.steps += 1
        self._turn = turn = self._turns(self.steps & 255)
        turn.own[:] = record
        handoff_fence()
        turn.tags[self.rank] = turn.tag

    def meet(self) -> None:
        """Wait until every rank has posted."""
        tags, all_posted = self._turn.tags, self._turn.all_posted
        for _ in range(self._spins):
            if tags.tobytes() == all_posted:
                return
        self.wait_for(self.have_all_posted, self.awaited(self.late), self.health.makes_no_calls)

    def have_all_posted(self) -> bool:
        """Say whether every rank has reached this rank's latest step. Any thread may ask."""
        turn = self._turn
        return turn.tags.tobytes() == turn.all_posted

    def late(self) -> list[int]:
        """Return the ranks that have not."""
        turn = self._turn
        return [rank for rank, tag in enumerate(turn.tags) if tag != turn.tag]

    def records(self) -> memoryview:
        """Return every rank's record, once all have posted. They last until this rank's next step."""
        handoff_fence()
        return self._turn.records

    def answers(self) -> memoryview:
        """Return every rank's answer in the latest step, once all have posted."""
        return self._turn.answers

    def awaited(self, late: Callable[[], Sequence[int]], what: str = "make the call") -> Awaited:
        """Return what describes a wait for the ranks that `late` names."""
        labels = self.health.labels

        def describe() -> Wait:
            who = name_ranks(labels[rank] for rank in ranks) if (ranks := late()) else "other ranks"
            return Wait(ranks, f"rank {labels[self.rank]} is waiting for {who} to {what}")

        return describe

    def wait(self, ready: Callable[[], object], late: Callable[[], Sequence[int]], what: str = "make the call") -> None:
        """Wait for other ranks, which `late` names."""
        if not self.spin(ready):
            self.wait_for(ready, self.awaited(late, what), self.health.makes_no_calls)

    def spin(self, ready: Callable[[], object], cost: int = 1) -> bool:
        """Say whether a wait ends in a moment. Asking `ready` takes as long as `cost` looks at a word."""
        for _ in range(self._spins // cost + 1):  # noqa: SIM110 (a generator would take twice as long)
            if ready():
                return True
        return False

    def wait_for(self, ready: Callable[[], object], awaited: Awaited, has_left: Callable[[int], bool] | None) -> None:
        """Wait until `ready`. Raise at the deadline, in a cycle of waits, or as `check` does."""
        since, is_background = time.monotonic(), waiting.thread.is_background

        def check() -> None:
            self.check(ready, awaited, has_left)
            if not is_background:
                self.cycles.look(since, awaited)

        if is_background:
            self.background_wait = awaited
        try:
            waiting.until(ready, self.timeout, lambda: awaited().text, check)
        except TimeoutError as error:  # final, even if a caller takes it for a step that can be agreed to have failed
            self.health.abandon(error)
            raise
        finally:
            if is_background:
                self.background_wait = None
            else:
                self.cycles.leave()

    def check(self, ready: Callable[[], object], awaited: Awaited, has_left: Callable[[int], bool] | None) -> None:
        """Raise if a wait can never end, because the Group has failed, or a rank that it needs `has_left`."""
        health = self.health

        def gone() -> list[int]:
            if not has_left or not health.is_anyone_leaving():
                return []
            ranks, _, for_any = awaited()
            others = [rank for rank in ranks if rank != self.rank]
            left = list(filter(has_left, others))
            return left if left == others or not for_any else []

        # Ask `ready` last: what a rank did before it left or failed still counts.
        if ((before := gone()) or health.alarm[0]) and not ready():
            if left := [rank for rank in gone() if rank in before]:
                health.report_departure(left)
            health.check()

    def gather(self, value: object) -> list[Any]:
        """Return every rank's value, of any size."""
        mine, parts = pickle.dumps(value), [bytearray() for _ in range(self.size)]
        sent, longest = 0, 1
        while sent < longest:
            boxes, piece = self.mailboxes[(self.steps + 1) & 1], mine[sent : sent + _PAYLOAD_BYTES]
            boxes[self.rank][: _LENGTH.size + len(piece)] = _LENGTH.pack(len(mine)) + piece
            self.exchange()
            for part, box in zip(parts, boxes, strict=True):
                (length,) = _LENGTH.unpack_from(box)
                part += box[_LENGTH.size :][: max(length - sent, 0)]
                longest = max(longest, length)
            sent += _PAYLOAD_BYTES
        return [pickle.loads(part) for part in parts]

    def confirm(self, action: Callable[[], Any], what: str) -> list[Any]:
        return bootstrap.confirm(self.gather, action, what, self.health.labels, self.health)


@functools.lru_cache(64)
def _mailboxes(words: int, size: int) -> struct.Struct:
    return struct.Struct(f"{words}q{MAILBOX_BYTES - 8 * words}x" * size)


def _layout(size: int) -> tuple[int, ...]:
    """Return the bytes of each part. The stream words have four lines a rank, and two words a pair."""
    stream_words = round_up(256 * (size + 1) + 8 * size * size, mmap.PAGESIZE)
    slots, health = round_up((RECORD_BYTES + 1) * size, _LINE), round_up(Health.nbytes(size), _LINE)
    counts, rings = Rings.counts_bytes(size), Rings.rings_bytes(size)
    return (
        stream_words,
        2 * size * MAILBOX_BYTES,
        slots,
        slots,
        counts,
        Cycles.nbytes(size),
        round_up(size, _LINE),
        health,
        rings,
    )
