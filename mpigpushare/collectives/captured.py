"""A collective on a stream that is being captured. The ranks agree now, and the graph gets the work of a plan."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..algorithms.schedule import IN_VMM
from ..arrays.operand import Operand
from ..calls import graphs
from ..calls.graphs import Graph
from ..errors import Error, agreed
from ..sharing import deferred
from ..transport import program
from ..transport.gpus import Gpus
from .agreement import Description
from .call import Call
from .in_rounds import runs_on_gpus
from .kinds import COLLECTIVES
from .planning import Planner

if TYPE_CHECKING:
    from .engine import Engine


class Captures:
    """Calls that all ranks capture in the same graphs as the one before share its Planner."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._membership, self._worker = engine, engine.membership, engine.worker
        self._planners: dict[Graph, Planner] = {}  # of the last call

    def collective(self, call: Call, x: Any, out: Any, op: Any, root: Any, stream: Any) -> None:
        """Read a call afresh, and capture it. Collective, within a session."""
        engine, name = self._engine, call.name
        call.is_planned, call.is_done, call.snapshots = True, True, ()
        graph: Graph

        def describe() -> Description:
            nonlocal graph
            if name not in COLLECTIVES or COLLECTIVES[name].pattern.ragged:
                why = ", since its lengths are not fixed" if name in COLLECTIVES else ""
                raise ValueError(f"{name} cannot be captured in a CUDA graph{why}")
            engine.reader.read(call, x, out, op, root, stream, None)
            graph = self.graph_for(name, [*call.inputs, *call.xs, *call.outs], call.stream)
            extra = graph in self._planners, call.memories
            return call.description()._replace(name=under_capture(name), extra=extra)

        with graphs.session(self._worker):
            have_planner, memories = zip(*(each.extra for each in engine.meet(describe)), strict=True)
            if not functools.reduce(operator.or_, memories):
                return
            with self.setting_up(name, 0) as gpus:
                work = self._planner(graph, gpus, all(have_planner)).work(call)
            graph.hold(self._worker, call.arrays())
            graph.add(program.joined(work.phases), call.stream)
        if self._worker.statistics:
            engine.runner.count(call, under_capture(name), work.route)

    def graph_for(self, name: str, arrays: Sequence[Operand], stream: int) -> Graph:
        """Return the graph of a call's stream, or raise with the reason why it cannot take the call."""
        if self._engine.node is not self._engine:
            raise ValueError(f"{name} cannot be captured in a CUDA graph on several nodes; one on group.node can")
        if not all(each.on_gpu for each in arrays):
            raise ValueError(f"{name} of host arrays cannot be captured in a CUDA graph; call it outside the capture")
        graphs.note_memory(arrays)
        return graphs.of_stream(self._membership.need_gpu(), stream)

    @contextlib.contextmanager
    def setting_up(self, name: str, accesses: int) -> Iterator[Gpus]:
        """Collective. What is allocated or mapped within must be kept for as long as the graph, and for it alone."""
        gpus = self._engine.set_up_gpus()
        if not runs_on_gpus(gpus, accesses & IN_VMM):
            raise agreed(Error(f"{name} cannot be captured in a CUDA graph, since the CPUs carry it: {gpus.fallback}"))
        with deferred.needing_no_wait(True):
            yield gpus

    def _planner(self, graph: Graph, gpus: Gpus, is_shared: bool) -> Planner:
        if not is_shared:
            self._planners.clear()
            owned = graph.owned[self._worker]
            self._planners[graph] = planner = Planner(self._membership, gpus, owned, None)
            owned.callback(lambda: planner)
            owned.callback(self._planners.pop, graph, None)
        return self._planners[graph]


def under_capture(name: str) -> str:
    return f"{name} under capture"
