"""Queueing a plan's work, which may wait for work that the other ranks have yet to queue.

That is safe only while this process needs its GPU for nothing else (node/callers.py). Otherwise it queues the work
phase by phase, each once the other ranks have queued the one before. For that each rank counts its phases in a word of
shared memory. A rank that has captured the plan cannot count its graph's replays, and is waited for no longer.
"""

import itertools
from collections.abc import Callable, Collection, Sequence

from ..cuda import steps, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..errors import CudaError
from ..node import callers
from ..node.membership import Membership
from ..settings import log
from ..sharing.deferred import Cleanup
from .protocols import Phase

_UNCOUNTED = 1 << 62


class _Form:
    """Some phases: each alone, all at once, and as a graph, which queues in half the time."""

    def __init__(self, gpu: Gpu, phases: Sequence[Phase]) -> None:
        self.phases, self.whole = list(map(_link, phases)), joined(phases)
        self.graph = self.whole
        try:
            if any(phases):
                self.graph = steps.graph(graph := streams.instantiate(gpu, self.whole))
                Cleanup().follow(self, is_memory=False).callback(streams.destroy_graph, gpu, graph)
        except CudaError as error:
            log.debug("not using a graph: %s", str(error))  # a record would keep its frames


class Program:
    def __init__(
        self,
        membership: Membership,
        phases: Sequence[Phase],
        in_turn: Sequence[Sequence[Phase]],
        counts: memoryview,
        linked: Collection[int],
    ) -> None:
        """Until the plan is captured, calls take any forms `in_turn`. `counts` has each rank's word."""
        gpu, self._control = membership.need_gpu(), membership.control
        self._rank, self._counts, self._linked = membership.control.rank, counts, linked
        self._any_time = _Form(gpu, phases)
        self._forms = itertools.cycle([_Form(gpu, each) for each in in_turn] or [self._any_time])
        self._count = 0
        self.was_captured = False

    def queue(self, stream: int, meanwhile: Callable[[], object]) -> None:
        """Queue one call, with the GPU's context current. `meanwhile` is called again and again during a wait."""
        if stream > streams.LEGACY_DEFAULT and streams.is_captured(stream):
            self.was_captured, self._forms = True, itertools.repeat(self._any_time)  # type: ignore[assignment]
            self._advance(0)
            self._any_time.whole(stream)
            return
        form = next(self._forms)
        if callers.may_wait_ahead():
            form.graph(stream)
            self._advance(len(form.phases))
            return
        for number, phase in enumerate(form.phases):
            if number:
                self._control.wait(lambda: self.is_answered() or meanwhile(), self._late, "call the plan")
            phase(stream)
            self._advance(1)

    def is_answered(self) -> bool:
        return not self._late()

    def _late(self) -> list[int]:
        return [rank for rank in self._linked if self._counts[rank] < self._count]

    def _advance(self, phases: int) -> None:
        self._count += phases
        self._counts[self._rank] = _UNCOUNTED if self.was_captured else self._count


def joined(phases: Sequence[Phase]) -> Step:
    """Return the step that queues all phases at once."""
    return _link([each for phase in phases for each in phase])


def _link(phase: Phase) -> Step:
    """Join word operations that follow each other into one driver call."""
    linked: list[Step] = []
    for _, run in itertools.groupby(phase, callable):
        items = list(run)
        words = [item for item in items if isinstance(item, bytes)]
        linked += [steps.batch(words)] if words else [item for item in items if callable(item)]
    return steps.chain(linked)
