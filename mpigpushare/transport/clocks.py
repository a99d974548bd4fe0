"""How ranks order the GPU work of messages: by clocks, which are counters in host memory that their streams advance.

A *mark* names a time on one of a rank's two clocks; 0 has always passed. A rank tells a peer of a mark only after it
has queued the work that reaches it. So a stream waits only for work that is queued already, and no cycle can form.

The FOREGROUND clock counts work on the streams of the program's calls, which is kept in one order. The BACKGROUND one
counts work on a stream of our own, which is given only what can start at once. So a request that the program has not
yet waited for never holds up one of its streams.
"""

import struct
from collections.abc import Callable, Hashable, Sequence

from ..cuda import steps, streams
from ..kernels import copies
from ..node import waiting
from ..node.membership import Membership
from ..node.segment import handoff_fence, round_up
from ..sharing import host, legacy
from ..sharing.memory import Memory
from ..sharing.pool import BLOCK_BYTES
from . import scratch
from .abort import Abort
from .pair_flags import SCRATCH_BYTES
from .stream_order import StreamOrder, unqueued

FOREGROUND, BACKGROUND = 0, 1
#: A rank's scratch holds this from `PATTERN_AT` on, for peers that try their route to it.
PATTERN, PATTERN_AT = struct.pack("16I", *range(0x5EED0000, 0x5EED0010)), 256
#: And that of a PairFlags from here on.
PAIRS_AT = 4 << 10
_MASK, _HALF = (1 << 32) - 1, 1 << 31
_STRIDE = 16  # words from one clock to the next


class Clocks:
    """Ranks are those of the node. A word is named by its index among the control page's stream words."""

    def __init__(self, membership: Membership, order: StreamOrder) -> None:
        self._membership, self._order, self._control = membership, order, membership.control
        self.rank, size = membership.control.rank, membership.control.size
        self.words = membership.control.stream_words.cast("I")
        #: After the clocks and the abort word come the counters of signals.py, and then the words of a PairFlags.
        self.first_signal_word = (2 * size + 1) * _STRIDE
        self.first_pair_word = round_up(self.first_signal_word + 2 * size * size, 2 * _STRIDE)
        self._abort = Abort(self.words[2 * size * _STRIDE :])
        #: The words' address for the GPU; 0 until `prepare`, and if the driver refuses to pin them.
        self.address = 0
        self.is_prepared = False
        #: Says whether the GPU's context is current, or is not needed.
        self.is_current: Callable[[], bool] = lambda: True
        self._page: Memory | None = None
        self._scratch: Memory | None = None
        self._guards: list[copies.Guard] = []
        self._stream = 0
        self._last: int | None = None  # the stream of the latest foreground work
        self._ticks = [0, 0]
        self._awaited: dict[int, tuple[int, int]] = {}  # by word: its writer, and the highest count
        self._reached: dict[int, int] = {}  # the watchdog's, since a count that is long past looks ahead again

    def prepare(self) -> None:
        """Make the words usable by this rank's streams."""
        if not self.is_prepared:
            gpu = self._membership.need_gpu()
            page = host.over(self._control.page, self.words.nbytes)
            page.cleanup.follow(page)
            host.pin(page, gpu)
            self._order.prepare()
            self._order.also = self._catch_up
            self._copier, self.is_current = copies.copier(gpu), gpu.current_test()
            self._page, self.address, self.is_prepared = page, page.device_ptr or 0, True
            self._control.health.queues.append(self)

    def scratch(self) -> Memory:
        """Return the memory of the kernels' counters, and of the pattern. The GPU's context must be current."""
        if not self._scratch:
            gpu = self._membership.need_gpu()
            memory = legacy.allocate(gpu, BLOCK_BYTES)
            scratch.upload(
                self._membership, memory.ptr, (bytes(PATTERN_AT) + PATTERN).ljust(PAIRS_AT + SCRATCH_BYTES, b"\0")
            )
            abort, clock = (self.address + 4 * _STRIDE * each for each in (2 * self._control.size, 2 * self.rank))
            self._guards = [copies.Guard(abort, memory.ptr + 128 * n, clock + 4 * _STRIDE * n) for n in (0, 1)]
            self._scratch = memory
        return self._scratch

    @property
    def background(self) -> int:
        """The stream of the BACKGROUND clock."""
        self._stream = self._stream or streams.create_stream(self._membership.need_gpu())
        return self._stream

    def has_passed(self, rank: int, mark: int) -> bool:
        if mark and (self.words[(2 * rank + (mark & 1)) * _STRIDE] - (mark >> 1)) & _MASK >= _HALF:
            return False
        handoff_fence()
        return True

    def enter(self, stream: int) -> None:
        """Put a stream behind the Group's earlier calls, before foreground work is queued on it."""
        if stream != self._last or stream != self._order.last:
            if stream == self._order.last:
                self._catch_up(stream)
            else:
                self._order.follow(stream)
            self._last = None if stream == streams.PER_THREAD_DEFAULT else stream

    def follow(self, stream: int) -> None:
        """Put a stream behind the foreground work so far."""
        if stream != self._last and self._ticks[FOREGROUND]:
            with self._membership.need_gpu().current():
                self._catch_up(stream)

    def hold(self, marks: Sequence[tuple[int, int]], stream: int) -> None:
        """Have a stream wait for marks, each given with its rank."""
        if waits := self._waits(marks):
            steps.batch(waits)(stream)

    def order_after(self, marks: Sequence[tuple[int, int]], stream: int) -> None:
        """Put the foreground, on this stream and on any later one, behind marks."""
        if waits := self._waits([(rank, mark) for rank, mark in marks if rank != self.rank or mark & BACKGROUND]):
            self.tick(stream, first=waits)

    def wait(self, writer: int, word: int, count: int) -> steps.WordOperation:
        """Return the wait for a word to reach a count, of which the watchdog now knows."""
        if count > self._awaited.get(word, (0, -1))[1]:
            self._awaited[word] = writer, count
        # The count may come after such a collective. CUDA cannot see that, and might queue ours behind this wait.
        if unqueued and writer != self.rank:
            self._wait_on_cpu(writer, word, count)
        return steps.wait_for_count(self.address + 4 * word, count & _MASK)

    def tick(self, stream: int, clock: int = FOREGROUND, first: Sequence[steps.WordOperation] = ()) -> int:
        """Return the mark that passes when a stream has got here. Without pinned words, wait for that."""
        if not self.address:
            self.finish(stream)
            return 0
        count = self._ticks[clock] + 1
        steps.batch([*first, steps.write(self.address + 4 * _STRIDE * (2 * self.rank + clock), count & _MASK)])(stream)
        self._ticks[clock] = count
        return count << 1 | clock

    def finish(self, stream: int) -> None:
        """Wait on the CPU for a stream."""
        gpu = self._membership.need_gpu()
        event = streams.create_event(gpu)
        try:
            streams.record(gpu, event, stream)
            self._order.wait_for(event)
        finally:
            streams.destroy_event(gpu, event)

    @property
    def latest(self) -> int:
        """The mark of all foreground work so far."""
        return self._ticks[FOREGROUND] << 1

    def launch(self, tasks: Sequence[copies.Task], stream: int, clock: int) -> int:
        """Queue copies in one kernel, and return the mark that passes when they are done."""
        if not self._guards:
            self.scratch()
        count = self._ticks[clock] + 1
        self._copier.step(tasks, self._guards[clock], count)(stream)
        self._ticks[clock] = count
        return count << 1 | clock

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        if self._stream:
            streams.destroy_stream(self._membership.need_gpu(), self._stream)
        self._order.also = None
        self._page = self._scratch = None
        self._stream, self._guards = 0, []

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        late = {word: rank for word, (rank, _) in self._late().items() if rank != self.rank}
        return (tuple((word, self.words[word]) for word in late), sorted(set(late.values()))) if late else None

    def release(self) -> bool:
        if not self._abort.set():
            return True
        self._reached.clear()  # a peer's stream may have written a lower count over one that was forced
        for word, (_, count) in (late := self._late()).items():
            self.words[word] = count & _MASK
        return bool(late)

    def _wait_on_cpu(self, writer: int, word: int, count: int) -> None:
        health = self._control.health
        awaited = f"rank {health.labels[self.rank]} is waiting for work queued by rank {health.labels[writer]}"
        waiting.until(
            lambda: not unqueued or (self.words[word] - count) & _MASK < _HALF,
            self._control.timeout,
            lambda: awaited,
            health.check,
        )

    def _waits(self, marks: Sequence[tuple[int, int]]) -> list[steps.WordOperation]:
        return [self.wait(r, (2 * r + (m & 1)) * _STRIDE, m >> 1) for r, m in marks if not self.has_passed(r, m)]

    def _late(self) -> dict[int, tuple[int, int]]:
        for word, (_, count) in (awaited := self._awaited.copy()).items():
            if (self.words[word] - count) & _MASK < _HALF:
                self._reached[word] = count
        return {word: wait for word, wait in awaited.items() if self._reached.get(word) != wait[1]}

    def _catch_up(self, stream: int) -> None:
        if stream != self._last:
            self.hold([(self.rank, self.latest)], stream)
