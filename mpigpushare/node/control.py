"""The control page: one shared host segment on which a Group's ranks on a node meet.

Each word has one writer, but for the alarm, to which all write the same value. A step goes:
  1. Write the mailbox and the record, in the slots of the step's parity.
  2. Fence, then write the step's tag.
  3. Wait for every rank's tag, fence, then read.
A rank can begin step n + 2, which reuses the slots of n, only after all have posted n + 1, which they do
after they have read n.
"""

import mmap
import os
import pickle
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import TimeoutError, name_ranks
from . import bootstrap, waiting
from .cycles import Cycles, Wait
from .health import Health
from .process import Identity
from .rings import Rings
from .segment import Segment, handoff_fence, round_up

MAX_RANKS = 256
MAILBOX_BYTES = 36 << 10
_INLINE_AT = 4 << 10  # in a mailbox, behind the counts of a ragged call
RECORD_BYTES = 64
_LINE = 128
_LENGTH = struct.Struct("Q")
_PAYLOAD_BYTES = MAILBOX_BYTES - _LENGTH.size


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
        #: `stream_words` are whole pages, for clocks and counters that streams write.
        self.stream_words, mail, even, odd, counts, waits, records, rings = parts
        self.page, self.health = page, Health(records, rank, labels, peers, timeout)
        self.rings, self.cycles = Rings(counts, rings, rank, size), Cycles(waits, rank, size, self.health)
        #: What the progress thread is waiting for, while it is.
        self.background_wait: Callable[[], Wait | None] | None = None
        self.mailboxes = [
            [mail[(parity * size + r) * MAILBOX_BYTES :][:MAILBOX_BYTES] for r in range(size)] for parity in (0, 1)
        ]
        first = page.address + len(self.stream_words) + _INLINE_AT
        self.inline_addresses = [
            [first + (parity * size + r) * MAILBOX_BYTES for r in range(size)] for parity in (0, 1)
        ]
        end = RECORD_BYTES * size
        self._slots = [
            (slot[rank * RECORD_BYTES :][:RECORD_BYTES], slot[:end], slot[end : end + size]) for slot in (even, odd)
        ]
        self._attached = b""
        self._spins = range(
            1000 if size <= (os.cpu_count() or 1) else 10
        )  # a spinner must not keep a peer off its core
        self._all_at = [bytes([tag]) * size for tag in range(256)]

    @staticmethod
    def page_bytes(size: int) -> tuple[int, int]:
        """Return the page's size, and how much of it every Group uses."""
        return sum(_layout(size)), sum(_layout(size)[:-1])

    def attach(self, data: bytes) -> None:
        """Send data along with the next record."""
        self._attached = data
        if len(data) <= MAILBOX_BYTES:
            self.mailboxes[~self.steps & 1][self.rank][: len(data)] = data

    def attachments(self) -> bytes:
        """Return what all ranks attached to their last records, equally much. Collective if it passed a mailbox."""
        if (nbytes := len(self._attached)) > MAILBOX_BYTES:
            return b"".join(self.gather(self._attached))
        return b"".join([box[:nbytes] for box in self.mailboxes[self.steps & 1]])

    def exchange(self, record: bytes = b"") -> bytes:
        """Take one step, and return every rank's record."""
        self.steps = step = self.steps + 1
        own, records, tags = self._slots[step & 1]
        if record:
            own[:] = record
        handoff_fence()
        tags[self.rank] = tag = step & 255
        read, expected = tags.tobytes, self._all_at[tag]
        for _ in self._spins:
            if read() == expected:
                break
        else:
            self.wait(lambda: read() == expected, lambda: [r for r, seen in enumerate(read()) if seen != tag])
        handoff_fence()
        return records.tobytes()

    def have_all_posted(self) -> bool:
        """Say whether every rank has reached this rank's latest step. Any thread may ask."""
        step = self.steps
        return self._slots[step & 1][2].tobytes() == self._all_at[step & 255]

    def wait(self, ready: Callable[[], object], late: Callable[[], Sequence[int]], what: str = "make the call") -> None:
        """Wait for other ranks, which `late` names."""
        health, since, is_background = self.health, time.monotonic(), waiting.thread.is_background

        def check() -> None:
            # Ask `ready` last: what a rank did before it left or failed still counts.
            gone = health.departed(late()) if health.anyone_departed() else []
            if (health.alarm[0] or gone) and not ready():
                if gone and set(gone) & set(late()):
                    health.report_departure(gone)
                health.check()
            if not is_background:
                self.cycles.look(since, describe)

        def describe() -> Wait | None:
            return Wait(ranks, awaited()) if (ranks := late()) else None

        def awaited() -> str:
            names = name_ranks(health.labels[r] for r in late())
            return f"rank {health.labels[self.rank]} is waiting for {names} to {what}"

        if is_background:
            self.background_wait = describe
        try:
            waiting.until(ready, self.timeout, awaited, check)
        except TimeoutError as error:  # final, even if a caller takes it for a step that can be agreed to have failed
            health.abandon(error)
            raise
        finally:
            if is_background:
                self.background_wait = None
            else:
                self.cycles.leave()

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


def _layout(size: int) -> tuple[int, ...]:
    """Return the bytes of each part. The stream words have four lines a rank, and ten words a pair."""
    stream_words = round_up(256 * (size + 2) + 40 * size * size, mmap.PAGESIZE)
    slots, health = round_up((RECORD_BYTES + 1) * size, _LINE), round_up(Health.nbytes(size), _LINE)
    counts, rings = Rings.counts_bytes(size), Rings.rings_bytes(size)
    return stream_words, 2 * size * MAILBOX_BYTES, slots, slots, counts, Cycles.nbytes(size), health, rings
