"""How ranks order their GPU work: by counters in host memory, which their streams advance.

A *mark* is a count on one counter; 0 has always passed. A rank tells a peer of a mark only after it has queued the work
that reaches it. So a stream waits only for work that is queued already. Such waits cannot form a cycle, whichever
streams share a hardware queue, and whichever thread the driver holds up.

A rank has four counters in a Group. The *foreground* counts work on the streams of the program's calls, which is kept
in one order. Two each count a *communication stream* of our own, on which requests advance. The last marks where
requests begin on other streams than the foreground's, so that later calls do not wait for those.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence

from ..algorithms.tasks import Rows
from ..cuda import steps, streams
from ..cuda.steps import WordOperation
from ..errors import name_ranks
from ..kernels import ALONE, GUARD, RELEASE, Kernel, Sync, copies
from ..node import callers, waiting
from ..node.cycles import Wait
from ..node.membership import Membership
from ..node.segment import handoff_fence
from ..sharing import deferred, host, legacy
from ..sharing.memory import Memory
from . import copying
from .abort import Abort

#: A mark has its count above these bits, and in them the index of its word.
WORD_BITS = 20
MASK, HALF = (1 << 32) - 1, 1 << 31
_WORD = (1 << WORD_BITS) - 1
_STRIDE = 16  # words from one counter to the next
_COUNTERS = 4
_DUTIES = GUARD | RELEASE
_SCRATCH_BYTES = 128  # in which a counter's kernels count their blocks


class Counter:
    """One thread at a time queues work on it, with the GPU's context current. Each method returns the work's mark."""

    def __init__(self, counters: "Counters", word: int) -> None:
        self._counters, self.word = counters, word
        #: The mark of all its work so far, and a stream that is behind that.
        self.latest = 0
        self.stream: int | None = None
        self._ticks = itertools.count(1)
        self._suits_kernels = False

    def attach(self, abort: int, words: int, scratch: int) -> None:
        """Take the GPU's addresses of the abort word, of the first word, and of this counter's scratch."""
        self._address, self._scratch = words and words + 4 * self.word, scratch
        self._guard = copies.Guard(abort, scratch, self._address)
        self._sync = Sync(abort, progress=self._address, counters=scratch).pack()

    def wait(self, marks: Sequence[int], stream: int) -> None:
        """Put the work that follows behind marks."""
        if waits := self._counters.waits(marks, self.word):
            steps.queue_batch(waits, stream)

    def mark(self, stream: int, after: Sequence[int] = (), writes: Sequence[WordOperation] = ()) -> int:
        """Mark this point of the stream, behind other marks. If the words could not be pinned, wait for it."""
        waits = self._counters.waits(after, self.word) if after else ()
        if not self._address:
            self._counters.finish(stream)
            return 0
        tick = next(self._ticks)
        steps.queue_batch([*waits, *writes, steps.write(self._address, tick & MASK)], stream)
        self.latest = mark = tick << WORD_BITS | self.word
        return mark

    def copy(self, tasks: Sequence[copies.CopyTask], stream: int, over_pcie: bool = False) -> int:
        if (over_pcie and copying.suit_copy_engines(tasks)) or not (self._suits_kernels or self._set_up(stream)):
            copying.step(self._counters.gpu, tasks, over_pcie)(stream)
            return self.mark(stream)
        tick = next(self._ticks)
        self._counters.copier.step(tasks, self._guard, tick)(stream)
        self.latest = mark = tick << WORD_BITS | self.word
        return mark

    def launch(self, kernel: Kernel, rows: Rows, most_blocks: int, stream: int) -> int:
        if not (self._suits_kernels or self._set_up(stream)):
            kernel.run(most_blocks, False, rows, 0, ALONE, (), 0)(stream)
            return self.mark(stream)
        tick = next(self._ticks)
        kernel.run(most_blocks, False, rows, _DUTIES, self._sync, (), tick & MASK)(stream)
        self.latest = mark = tick << WORD_BITS | self.word
        return mark

    def has_given(self, mark: int) -> bool:
        return mark & _WORD == self.word

    def _set_up(self, stream: int) -> bool:
        """Say whether kernels can advance the counter, and if so clear the scratch in which they count their blocks."""
        if self._address:
            steps.fill(self._scratch, 0, _SCRATCH_BYTES // 4)(stream)
            self._suits_kernels = True
        return self._suits_kernels


class Counters:
    """Ranks are those of the node. The words are the counters, the abort word, and then two for each pair of ranks."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._control = membership, membership.control
        self._rank, self._size = membership.control.rank, membership.control.size
        self.words = membership.control.stream_words.cast("I")
        self._abort_word = _COUNTERS * self._size * _STRIDE
        self.first_pair_word = self._abort_word + _STRIDE
        self._abort = Abort(self.words[self._abort_word :])
        self._all = [Counter(self, (_COUNTERS * self._rank + each) * _STRIDE) for each in range(_COUNTERS)]
        self.foreground, self._for_collectives, self._for_messages, self._for_starts = self._all
        #: The mark of this rank's work in the Group's latest collective.
        self.last_collective = 0
        #: The words' address for the GPU; 0 until `prepare`, and if the driver refuses to pin them.
        self.address = 0
        self.is_prepared = False
        self._memories: list[Memory] = []
        self._awaited = collections.defaultdict[int, int](int)  # the highest count that was waited for, by word
        self._reached: dict[int, int] = {}  # the watchdog's, since a count that is long past looks ahead again

    def prepare(self) -> None:
        """Make the counters usable by this rank's streams, and the communication streams."""
        self.gpu = gpu = self._membership.need_gpu()
        for counter in self._for_collectives, self._for_messages:
            counter.stream = counter.stream or streams.create_stream(gpu)  # an earlier attempt may have made it
        self.collectives_stream = self._for_collectives.stream or 0
        self.messages_stream = self._for_messages.stream or 0
        scratch = legacy.allocate(gpu, _COUNTERS * _SCRATCH_BYTES)
        page = host.over(self._control.page, self.words.nbytes)
        page.cleanup.follow(page)
        host.pin(page, gpu)
        self.copier, self._memories, self.address = copies.copier(gpu), [page, scratch], page.device_ptr or 0
        for number, counter in enumerate(self._all):
            counter.attach(self.address + 4 * self._abort_word, self.address, scratch.ptr + number * _SCRATCH_BYTES)
        self.is_prepared = True
        self._control.health.queues.append(self)

    def enter(self, stream: int) -> Counter:
        """Return the counter for work on a stream, which is put behind that counter's earlier work."""
        if stream == self.foreground.stream:
            return self.foreground
        for counter in self._for_collectives, self._for_messages:
            if stream == counter.stream:
                return counter
        self.wait([self.foreground.latest], stream)
        self.foreground.stream = None if stream == streams.PER_THREAD_DEFAULT else stream  # that differs by thread
        return self.foreground

    def forget(self, stream: int) -> None:
        """No longer take a stream of the program's to be behind any earlier work."""
        for counter in self.foreground, self._for_starts:
            if counter.stream == stream:
                counter.stream = None

    def mark_start(self, stream: int) -> int:
        """Mark the point of a stream at which a request begins."""
        if stream == self.foreground.stream:
            return self.foreground.mark(stream)
        counter = self._for_starts
        if stream != counter.stream:
            self.wait([counter.latest], stream)
            counter.stream = None if stream == streams.PER_THREAD_DEFAULT else stream
        return counter.mark(stream)

    def enter_collective(self, stream: int, after: int) -> Counter:
        """Like `enter`, and put the stream behind a mark and the earlier collectives."""
        counter = self.foreground if stream == self.foreground.stream else self.enter(stream)
        if after or self.last_collective & _WORD != counter.word:
            counter.wait((after, self.last_collective), stream)
        return counter

    def is_behind(self, stream: int, marks: Iterable[int]) -> bool:
        """Say whether a stream is known to be behind some marks."""
        return stream == self.foreground.stream and all(map(self.foreground.has_given, marks))

    def has_passed(self, mark: int) -> bool:
        return self.have_passed((mark,))

    def have_passed(self, marks: Iterable[int]) -> bool:
        for mark in marks:
            if mark and self.words[mark & _WORD] - (mark >> WORD_BITS) & HALF:
                return False
        handoff_fence()
        return True

    def latest(self) -> list[int]:
        """Return the marks of all that this rank has queued."""
        return [counter.latest for counter in self._all]

    def wait(self, marks: Sequence[int], stream: int) -> None:
        """Put a stream behind marks. Any thread may, with the GPU's context current."""
        if waits := self.waits(marks, self.foreground.word if stream == self.foreground.stream else -1):
            steps.queue_batch(waits, stream)

    def waits(self, marks: Sequence[int], own_word: int) -> list[WordOperation]:
        """Return the waits for the marks that have yet to pass, but for those of one counter. Or wait here."""
        waits: list[WordOperation] = []
        for mark in marks:
            word, count = mark & _WORD, mark >> WORD_BITS
            if self.words[word] - count & HALF and word != own_word and mark:
                if count > self._awaited[word]:
                    self._awaited[word] = count
                waits.append(steps.wait_for_count(self.address + 4 * word, count & MASK))
        if waits and not self._may_streams_wait():
            self.wait_on_cpu([each for each in marks if each & _WORD != own_word])
            return []
        handoff_fence()
        return waits

    def wait_on_cpu(self, marks: Sequence[int]) -> None:
        self._control.wait_for(lambda: self.have_passed(marks), lambda: self.awaited(marks), None)
        self._control.health.check()  # it may have been the watchdog that let them pass

    def awaited(self, marks: Iterable[int]) -> Wait:
        labels = self._control.health.labels
        late = {self._writer(mark & _WORD) for mark in marks if not self.has_passed(mark)} - {self._rank}
        what = f"work queued by {name_ranks(labels[rank] for rank in late)}" if late else "its own stream"
        return Wait((), f"rank {labels[self._rank]} is waiting for {what}")

    def finish(self, stream: int) -> None:
        """Wait on the CPU for a stream. Unlike a mark, an event tells of a kernel's fault."""
        gpu = self._membership.need_gpu()
        event = streams.create_event(gpu)
        try:
            streams.record(gpu, event, stream)
            self._control.wait_for(lambda: streams.has_happened(gpu, event), lambda: self.awaited(()), None)
        finally:
            streams.destroy_event(gpu, event)
        self._control.health.check()

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        self._control.health.unwatch(self)
        for counter in (self._for_collectives, self._for_messages):
            if counter.stream:
                streams.destroy_stream(self.gpu, counter.stream)
            counter.stream = None
        self._memories, self.is_prepared = [], False

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        late = {word: writer for word in self._late() if (writer := self._writer(word)) != self._rank}
        return (tuple((word, self.words[word]) for word in late), sorted(set(late.values()))) if late else None

    def release(self) -> bool:
        if not self._abort.set():
            return True
        self._reached.clear()  # a peer's stream may have written a lower count over one that was forced
        for word, count in (late := self._late()).items():
            self.words[word] = count & MASK
        return bool(late)

    def _may_streams_wait(self) -> bool:
        """The CPU waits instead on a thread of ours, and where another thread may be about to queue work that a peer
        waits for ahead: the marks may lie behind that wait, and the work could come to lie behind these.
        """
        is_crowded = (deferred.plans or callers.ahead) and len(callers.threads) > 1
        return bool(self.address) and not is_crowded and not waiting.thread.is_background

    def _writer(self, word: int) -> int:
        if word < self._abort_word:
            return word // (_COUNTERS * _STRIDE)
        return (word - self.first_pair_word) // (2 * self._size)

    def _late(self) -> dict[int, int]:
        for word, count in (awaited := self._awaited.copy()).items():
            if (self.words[word] - count) & MASK < HALF:
                self._reached[word] = count
        return {word: count for word, count in awaited.items() if self._reached.get(word) != count}
