"""The program's CUDA graphs in which calls have been captured, and what those calls hold.

The driver posts a semaphore when a graph, its executables and their launches are all gone. It does that on a thread
on which no Python may run. The watchdog's regular look finds it posted, and has the progress thread let go.
"""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

from ..arrays.frameworks import LIBRARIES, keeper
from ..arrays.operand import Operand
from ..cuda import captures, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..node import progress, watchdog
from ..sharing import deferred, prompt
from .operands import Snapshot
from .worker import Worker

#: By the number of their capture.
_graphs: dict[int, "Graph"] = {}
os.register_at_fork(after_in_child=_graphs.clear)


class Graph:
    def __init__(self, gpu: Gpu, handle: int) -> None:
        self.gpu, self.is_gone = gpu, captures.destruction_test(handle)
        self._event, self._stream = streams.create_event(gpu), 0
        #: What ends with it, or with a Group if that comes first.
        self.owned = collections.defaultdict[Worker, contextlib.ExitStack](contextlib.ExitStack)

    def add(self, work: Step, stream: int) -> None:
        """Capture a call's work behind that of the one before, of any Group: a replay may run branches in any order."""
        if self._stream not in (0, stream):
            streams.wait_for(self.gpu, self._event, stream)
        work(stream)
        streams.record(self.gpu, self._event, stream)
        self._stream = stream

    def hold(self, worker: Worker, arrays: Iterable[Operand]) -> None:
        """Keep a call's arrays, but for those whose memory is the graph's own."""
        held: list[object] = []
        for each in arrays:
            if isinstance(each, Snapshot):
                assert each.memory
                held.append(each.memory)
                each.memory.cleanup.is_finished = deferred.at_once
            if not each.is_of_graph:
                held.append(keeper(each.array))
            if each.has_history:
                LIBRARIES[type(each.array)].forget_history(each.array)
        self.owned[worker].callback(held.clear)

    def is_answered(self) -> bool:
        """Replays cannot be counted, and are the program's to order."""
        return True

    def close(self) -> None:
        deferred.plans.discard(self)
        while self.owned:
            self.owned.popitem()[1].close()
        streams.destroy_event(self.gpu, self._event)


@contextlib.contextmanager
def session(worker: Worker) -> Iterator[None]:
    """Get this thread ready to add a call to a graph."""
    with worker.membership.need_gpu().current(), captures.adding():
        _release()
        yield


def of_stream(gpu: Gpu, stream: int) -> Graph:
    """Return the graph in which a stream is being captured."""
    number, handle = captures.of_stream(stream)
    with deferred.lock:
        if number not in _graphs:
            _graphs[number] = Graph(gpu, handle)
            deferred.plans.add(_graphs[number])
            prompt.start()
        return _graphs[number]


def note_memory(arrays: Sequence[Operand]) -> None:
    """Find those of a call's arrays that `is_of_graph`."""
    for library in {LIBRARIES[type(each.array)] for each in arrays}:
        own = [each for each in arrays if LIBRARIES[type(each.array)] is library]
        for each, is_of_graph in zip(own, library.are_of_graphs([each.array for each in own]), strict=True):
            each.is_of_graph = is_of_graph


def has_any(worker: Worker) -> bool:
    return any(worker in graph.owned for graph in _graphs.copy().values())


def let_go(worker: Worker) -> None:
    """End what a Group's captured calls hold. Its GPU work must have finished."""
    with deferred.lock:
        for graph in _graphs.values():
            if worker in graph.owned:
                graph.owned.pop(worker).close()


def _sweep() -> None:
    for number in [number for number, graph in _graphs.items() if graph.is_gone()]:
        _graphs.pop(number).close()


def _release() -> bool:
    deferred.run_unless_busy(_sweep)
    return prompt.release()


def _look() -> bool:
    if any(graph.is_gone() for graph in _graphs.copy().values()):
        progress.need(_release)
    return False


deferred.sweeps.insert(0, _sweep)
watchdog.chores.append(_look)
