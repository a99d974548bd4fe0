"""Ways to make a repeated call cheaper. None changes what it does."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ..cuda import steps, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..errors import CudaError
from ..kernels import BATON_GIVEN, BATON_RETURNED
from ..node.segment import handoff_fence
from ..settings import log
from ..sharing.deferred import Cleanup

CALLS_BEFORE_GRAPH = 8  # making a graph costs about what it saves in as many calls
SPIN_SECONDS = 30e-6
SHORT_ROUND_BYTES = 8 << 20  # what an executor moves in well under that time
_IDLE_CALLS_BEFORE_SPIN = 3
_CALLS_PER_TRIAL = 64
_BURST_GAP_SECONDS = 2.5e-6

_burst_lasts_until = 0.0


def as_graph(gpu: Gpu, step: Step) -> Step:
    """Return a step that turns into a CUDA graph once it is repeated: that queues in half the time.

    It cannot be captured.
    """
    calls, run = 0, step

    def repeated(stream: int) -> None:
        nonlocal calls, run
        calls += 1
        if calls == CALLS_BEFORE_GRAPH:
            try:
                graph = streams.instantiate(gpu, step)
                run = steps.graph(graph)
                Cleanup().follow(run, is_memory=False).callback(streams.destroy_graph, gpu, graph)
            except CudaError as error:
                log.debug("not using a graph: %s", error)
        run(stream)

    return repeated


def unless_captured(shortcut: Step, program: Step) -> Step:
    is_capturing = streams.capture_test()
    return lambda stream: (program if stream > streams.LEGACY_DEFAULT and is_capturing(stream) else shortcut)(stream)


def in_bursts(early: Step, otherwise: Step) -> Step:
    """Return a step that launches early if it comes straight after another such step, of any plan.

    The GPU is then what holds the calls up, and an early launch overlaps the kernel before it. It takes the
    CPU longer than a graph does, so a call on its own is better off without.
    """
    now = time.perf_counter

    def run(stream: int) -> None:
        global _burst_lasts_until
        (early if now() < _burst_lasts_until else otherwise)(stream)
        _burst_lasts_until = now() + _BURST_GAP_SECONDS

    return run


class Handover(NamedTuple):
    """One rank's part in a round with batons, in pieces. The views are of host words."""

    given: list[memoryview]  # the batons that it gives
    taken: memoryview | None  # if it executes: every rank's baton to it
    awaited: list[memoryview]  # its batons that other executors return
    busy: memoryview  # a hint, in a byte for each rank: its stream was busy at its latest call
    rank: int
    take: Step
    launch: Step
    await_return: Step
    copy_out: Step


def through_cpu(handover: Handover, queued: Step, may_linger: bool) -> Step:
    """Return a step that passes batons on the CPU whenever the stream is idle, and else runs `queued`.

    A time-sliced GPU takes several microseconds to turn to each process's stream operations. An idle stream
    has nothing to order, so the CPU can stand in for it. Each rank decides alone: the words mean the same.

    An executor waits a moment for its batons, unless some rank's stream is busy. Waiting for that one would
    keep its own stream idle and the other busy, at every later call too.

    If it `may_linger` the CPU also waits a moment for the batons' return. That pays only if the caller is
    about to wait for the stream, which shows in the stream being idle again at the next call. So every so
    often it leaves the wait to the stream, to see whether that still holds.
    """
    given, taken, awaited, busy, rank, take, launch, await_return, copy_out = handover
    is_idle, idle_calls = streams.readiness_test(), 0
    all_given = BATON_GIVEN.to_bytes(4, "little") * len(taken or ())

    def are_given() -> bool:
        return taken is not None and taken.tobytes() == all_given

    def is_any_busy() -> bool:
        return any(busy)

    def are_returned() -> bool:
        for baton in awaited:  # noqa: SIM110 (a generator takes three times as long)
            if baton[0] != BATON_RETURNED:
                return False
        return True

    def run(stream: int) -> None:
        nonlocal idle_calls
        if not is_idle(stream):
            idle_calls, busy[rank] = 0, 1
            queued(stream)
            return
        idle_calls, busy[rank] = idle_calls + 1, 0
        handoff_fence()
        for baton in given:
            baton[0] = BATON_GIVEN
        if taken is not None:
            if not _spin(are_given, hopeless=is_any_busy):
                take(stream)
            launch(stream)
        if awaited:
            spins = may_linger and idle_calls >= _IDLE_CALLS_BEFORE_SPIN and idle_calls % _CALLS_PER_TRIAL
            if not (spins and _spin(are_returned)):
                await_return(stream)
        copy_out(stream)

    return run


def _spin(ready: Callable[[], bool], hopeless: Callable[[], bool] = bool) -> bool:
    deadline = time.perf_counter() + SPIN_SECONDS
    while not ready():
        if hopeless() or time.perf_counter() > deadline:
            return False
    handoff_fence()
    return True
