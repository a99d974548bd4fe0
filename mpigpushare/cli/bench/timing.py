"""The timing loops, the same for mpigpushare and for its peers.

Calls are timed in batches, and a batch takes as long as its slowest rank. The figure is the median
over the batches, so a stray slow call moves it little. Every rank sees the same batch times, and so
makes the same number of calls.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, repeat
from time import perf_counter
from typing import NamedTuple

from .rig import Rig, TimedCall

QUEUE_DEPTH = 50
_LEAST_QUEUE_DEPTH = 4
_BATCHES = 10  # aimed at; a slow call gets as few as two
_GROWTH = 8


class Timing(NamedTuple):
    seconds: float  # per call
    cpu_seconds: float  # per call until it returns; only of queued calls
    calls: int


def measure(rig: Rig, mode: str, call: TimedCall, *, blocking: bool = False, most_calls: int | None = None) -> Timing:
    """Time calls until the run's time for a figure is spent, or `most_calls` would be passed."""
    budget = rig.arguments.time
    run = _loop(rig, mode, call)
    least = _LEAST_QUEUE_DEPTH if mode == "queued" and not blocking else 1
    batches: list[Timing] = []
    count = least
    while True:
        batches.append(_batch(rig, run, count))
        typical = median(batches)
        count = max(least, min(count * _GROWTH, int(budget / _BATCHES / typical.seconds)))
        if most_calls:
            count = min(count, max(1, most_calls // _BATCHES), most_calls - typical.calls)
        if not count or (len(batches) > 1 and typical.seconds * typical.calls >= budget):
            rig.together(rig.wait)
            return typical
        if count > QUEUE_DEPTH:
            count -= count % QUEUE_DEPTH


def mean(rig: Rig, call: TimedCall, count: int) -> Timing:
    """Time just so many calls alone, as one batch."""
    timed = _batch(rig, _loop(rig, "alone", call), count)
    rig.together(rig.wait)
    return timed


def _batch(rig: Rig, run: Callable[[int], tuple[float, float]], count: int) -> Timing:
    rig.comm.Barrier()
    mine = rig.together(functools.partial(run, count))
    elapsed, busy = map(max, zip(*rig.comm.allgather(mine), strict=True))
    return Timing(elapsed / count, busy / count, count)


def median(batches: Sequence[Timing]) -> Timing:
    """Weigh each batch by its calls. Of two middle values, take the lower."""
    calls = sum(batch.calls for batch in batches)

    def middle(value: Callable[[Timing], float]) -> float:
        ordered = sorted(batches, key=value)
        below = accumulate(batch.calls for batch in ordered)
        return next(value(batch) for batch, seen in zip(ordered, below, strict=True) if 2 * seen >= calls)

    return Timing(middle(lambda batch: batch.seconds), middle(lambda batch: batch.cpu_seconds), calls)


def _loop(rig: Rig, mode: str, call: TimedCall) -> Callable[[int], tuple[float, float]]:
    """Return a function that makes some calls, and gives the seconds in all and on the CPU."""
    wait = rig.quick_wait

    def alone(count: int) -> tuple[float, float]:
        start = perf_counter()
        for _ in repeat(None, count):
            call()
            wait()
        return perf_counter() - start, 0.0

    def after_kernel(count: int) -> tuple[float, float]:
        kernel = rig.small_kernel
        start = perf_counter()
        for _ in repeat(None, count):
            kernel()
            call()
            wait()
        return perf_counter() - start, 0.0

    def queued(count: int) -> tuple[float, float]:
        depth, busy = min(count, QUEUE_DEPTH), 0.0
        start = perf_counter()
        for _ in repeat(None, count // depth):
            begun = perf_counter()
            for _ in repeat(None, depth):
                call()
            busy += perf_counter() - begun
            wait()
        return perf_counter() - start, busy

    return {"alone": alone, "after-kernel": after_kernel, "queued": queued}[mode]
