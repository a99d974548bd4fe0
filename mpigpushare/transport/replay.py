"""Graph replay and early launches, which make a repeated call cheaper. Neither changes what it does."""

import time
from typing import NamedTuple

from ..cuda import steps, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..errors import CudaError
from ..settings import log
from ..sharing.deferred import Cleanup

CALLS_BEFORE_GRAPH = 8  # making a graph costs about what it saves in as many calls
_BURST_GAP_SECONDS = 2.5e-6

_burst_lasts_until = 0.0


class Replay(NamedTuple):
    """How a program that is repeated may be queued."""

    gpu: Gpu
    planned: bool
    has_memcpy: bool
    is_short: bool  # it is over in a moment

    def graph(self, step: Step) -> Step:
        """Replay a step as a graph, unless it has a memcpy: that is tied to memory which only a plan keeps."""
        return step if self.has_memcpy and not self.planned else as_graph(self.gpu, step)

    def capturable(self, fastest: Step, plain: Step) -> Step:
        """Return a step that, if it is a plan's, queues the plain program on a stream that is being captured."""
        if not self.planned:
            return fastest
        is_capturing = streams.capture_test()
        return lambda stream: (plain if stream > streams.LEGACY_DEFAULT and is_capturing(stream) else fastest)(stream)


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
