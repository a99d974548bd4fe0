"""The three ways in which the ranks' GPU work meets. Each turns a rank's rounds into one step.

In kernels: every rank launches, and the blocks meet at a barrier on entry and on exit (kernels/slices.cu).

Last to arrive: every rank launches, and has its stream wait for its flag (kernels/stream_flags.cuh).

Stream flags: each pair of a fixed executor and a rank has a flag, a word in host memory.
  1. The rank's stream writes READY when its arrays are.
  2. The executor's stream waits for READY, and its kernel writes DONE when it has finished.
  3. The rank's stream waits for DONE.
The values are constants, so a graph can replay the operations. Each wait tests one bit, so the watchdog can end
all of them by setting both. There are two sets, for rounds of either parity.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence

from ..cuda import steps, streams
from ..cuda.steps import Step, WordOperation
from ..kernels import ARRIVE, CLEAR, DONE, ENTER, EVEN, GUARD, LEAVE, ODD, READY, RELEASE
from ..node.segment import handoff_fence
from . import replay
from .channel import Channel
from .parts import NOTHING
from .replay import Replay

SPIN_SECONDS = 30e-6
SHORT_ROUND_BYTES = 8 << 20  # what an executor moves in well under that time
_IDLE_CALLS_BEFORE_SPIN = 3
_CALLS_PER_TRIAL = 64

#: Takes a kernel's duties and where it meets the others, and returns the step that launches a round's tasks.
Launch = Callable[[int, bytes], Step]
#: One round of one rank: its copies to the staging, its launch if it has one, and its copies from the staging.
Steps = tuple[Sequence[Step], Launch | None, Sequence[Step]]


class InKernels:
    def __init__(self, channel: Channel, together: bool) -> None:
        self._sync = channel.common_sync if together else channel.barrier_sync

    def one_round(self, only: Steps, how: Replay | None) -> Step:
        queued = self.several_rounds([only], False)
        return how.capturable(how.graph(queued), queued) if how else queued

    def several_rounds(self, rounds: Sequence[Steps], planned: bool) -> Step:
        program: list[Step] = []
        for copy_in, launch, copy_out in rounds:
            assert launch
            program += (*copy_in, launch(ENTER | LEAVE, self._sync), *copy_out)
        return steps.chain(program)


class LastToArrive:
    def __init__(self, channel: Channel) -> None:
        self._sync, flag = channel.sync(2 * channel.size), channel.flag(2 * channel.size, channel.rank)
        *self._waits, self._wait_for_either = (
            steps.batch([steps.wait_for_bit(flag, bits)]) for bits in (EVEN, ODD, EVEN | ODD)
        )
        self._parity = 1  # of the last round
        self._has_lost_count = False  # a graph of the user's may have been replayed

    def one_round(self, only: Steps, how: Replay | None) -> Step:
        copy_in, launch, copy_out = only
        assert launch
        arrive = launch(ARRIVE | RELEASE, self._sync)
        if not how:
            return steps.chain([*copy_in, arrive, self._wait, *copy_out])
        graphs = [how.graph(steps.chain([*copy_in, arrive, wait, *copy_out])) for wait in self._waits]

        def in_turn(stream: int) -> None:
            self._parity = parity = self._parity ^ 1
            graphs[parity](stream)

        if not how.planned:
            return in_turn
        plain, is_capturing = self._clearing([only]), streams.capture_test()
        clearing = how.graph(plain)

        def run(stream: int) -> None:
            if stream > streams.LEGACY_DEFAULT and is_capturing(stream):
                self._has_lost_count = True
                plain(stream)
            else:
                (clearing if self._has_lost_count else in_turn)(stream)

        return run

    def several_rounds(self, rounds: Sequence[Steps], planned: bool) -> Step:
        self._has_lost_count |= planned
        return self._clearing(rounds) if planned else steps.chain([self.one_round(each, None) for each in rounds])

    def _wait(self, stream: int) -> None:
        self._parity = parity = self._parity ^ 1
        self._waits[parity](stream)

    def _clearing(self, rounds: Sequence[Steps]) -> Step:
        program: list[Step] = []
        for copy_in, launch, copy_out in rounds:
            assert launch
            program += (*copy_in, launch(ARRIVE | CLEAR | RELEASE, self._sync), self._wait_for_either, *copy_out)
        return steps.chain(program)


class StreamFlags:
    def __init__(self, channel: Channel, executors: Sequence[int]) -> None:
        self._channel = channel
        rank, size, flag = channel.rank, channel.size, channel.flag
        self._executes, others = rank in executors, [each for each in executors if each != rank]
        peers = [each for each in range(size) if each != rank and self._executes]
        rows = (0, size) if size > 1 else ()  # the first of each parity
        # An executor writes a flag to itself too. That tells the watchdog that it is waiting, and keeps its waits
        # behind its last kernel, which cleared the flags.
        self._ready = [[steps.write(flag(row + each, rank), READY) for each in executors] for row in rows] or [[], []]
        self._all_ready = [[steps.wait_for_bit(flag(row + rank, r), READY) for r in peers] for row in (0, size)]
        self._done = [[steps.wait_for_bit(flag(row + each, rank), DONE) for each in others] for row in (0, size)]
        self._syncs = [channel.sync(row + rank) for row in (0, size)]
        self._duties = GUARD | RELEASE if size > 1 else 0

        # A call of one round, which most are, needs only these.
        self._await_ready, self._await_done = _link(self._all_ready[0]), _link(self._done[0])
        self._opening = _link(self._ready[0] + (self._all_ready[0] if self._executes else self._done[0]))
        self._own_words = [channel.flags[each, rank : rank + 1].data for each in executors]
        self._awaited_words = [channel.flags[each, rank : rank + 1].data for each in others]
        self._row: memoryview = channel.flags[rank].data
        self._ready_row = READY.to_bytes(4, "little") * size
        self._is_idle, self._idle_calls, self._fences = streams.readiness_test(), 0, 0

    def one_round(self, only: Steps, how: Replay | None) -> Step:
        copy_in, launch, copy_out = only
        kernel = launch(self._duties, self._syncs[0]) if launch else NOTHING.run
        middle = [kernel, *[self._await_done] * bool(self._awaited_words)] if launch else ()
        queued = steps.chain([*copy_in, self._opening, *middle, *copy_out])
        fastest = how.graph(queued) if how else queued
        if self._duties and not copy_in:
            kernel = replay.as_graph(how.gpu, kernel) if how and launch else kernel
            # Eager calls take so long to make that their stream is idle again whether or not the caller waits.
            may_linger = bool(how and how.is_short and how.planned)
            fastest = functools.partial(self.through_cpu, fastest, kernel, steps.chain(copy_out), may_linger)
        return how.capturable(fastest, queued) if how else fastest

    def several_rounds(self, rounds: Sequence[Steps], planned: bool) -> Step:
        """Stage and hand over each round before awaiting the one before it.

        Time-sliced ranks then get through two rounds in each of their turns.
        """
        program: list[Step | WordOperation] = [*rounds[0][0], *self._ready[0]]
        for number, (_, launch, copy_out) in enumerate(rounds):
            parity = number & 1
            if number + 1 < len(rounds):
                program += [*rounds[number + 1][0], *self._ready[1 - parity]]
            if launch:
                program += [*self._all_ready[parity], launch(self._duties, self._syncs[parity])]
            program += [*self._done[parity], *copy_out]
        return _link(program)

    def fence(self, stream: int) -> None:
        """Queue a round with no kernel, which costs no context switch. Rank 0 must be the only executor."""
        channel = self._channel
        self._opening(stream)
        if self._executes:
            self._fences = self._fences + 1 & 0xFFFFFFFF
            writes = [steps.write(channel.flag(0, rank), DONE) for rank in range(channel.size)]
            steps.batch([*writes, steps.write(channel.progress_address, self._fences)])(stream)

    def through_cpu(self, queued: Step, launch: Step, copy_out: Step, may_linger: bool, stream: int) -> None:
        """Pass one round's flags on the CPU if the stream is idle, and else run `queued`.

        A time-sliced GPU takes several microseconds to turn to each process's stream operations. An idle stream
        has nothing to order, so the CPU can stand in for it. Each rank decides alone: the words mean the same.

        An executor waits a moment for its flags, unless some rank's stream is busy. Waiting for that one would
        keep its own stream idle and the other busy, at every later call too.

        If it `may_linger` the CPU also waits a moment for DONE. That pays only if the caller is about to wait for
        the stream, which shows in the stream being idle again at the next call. So every so often it leaves the
        wait to the stream, to see whether that still holds.
        """
        channel = self._channel
        if not self._is_idle(stream):
            self._idle_calls, channel.busy[channel.rank] = 0, 1
            queued(stream)
            return
        self._idle_calls = calls = self._idle_calls + 1
        channel.busy[channel.rank] = 0
        handoff_fence()
        for word in self._own_words:
            word[0] = READY
        if self._executes:
            if not _spin(self._are_ready, hopeless=self._is_any_busy):
                self._await_ready(stream)
            launch(stream)
        if self._awaited_words:
            spins = may_linger and calls >= _IDLE_CALLS_BEFORE_SPIN and calls % _CALLS_PER_TRIAL
            if not (spins and _spin(self._are_done)):
                self._await_done(stream)
        copy_out(stream)

    def _are_ready(self) -> bool:
        return self._row.tobytes() == self._ready_row

    def _is_any_busy(self) -> bool:
        return any(self._channel.busy)

    def _are_done(self) -> bool:
        for word in self._awaited_words:  # noqa: SIM110 (a generator takes three times as long)
            if word[0] != DONE:
                return False
        return True


Protocol = InKernels | LastToArrive | StreamFlags


def _link(program: Sequence[Step | WordOperation]) -> Step:
    """Join word operations that follow each other into one driver call."""
    linked: list[Step] = []
    for _, run in itertools.groupby(program, callable):
        items = list(run)
        words = [item for item in items if isinstance(item, WordOperation)]
        linked += [steps.batch(words)] if words else [item for item in items if callable(item)]
    return steps.chain(linked)


def _spin(ready: Callable[[], bool], hopeless: Callable[[], bool] = bool) -> bool:
    deadline = time.perf_counter() + SPIN_SECONDS
    while not ready():
        if hopeless() or time.perf_counter() > deadline:
            return False
    handoff_fence()
    return True
