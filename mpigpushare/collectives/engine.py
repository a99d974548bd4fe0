"""Engine: where a Group's collectives begin, blocking or started, and its calls that have no arrays to carry."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..calls.streams import Captured
from ..calls.worker import Worker
from ..node.membership import Membership
from ..sharing.array import SharedArray
from ..transport.cpu import CpuTransport
from ..transport.gpus import Gpus
from ..transport.internode import InternodeTransport
from . import pauses
from .across_nodes import AcrossNodes
from .agreement import NO_RECORD, Board, Description
from .call import Call
from .captured import Captures
from .kinds import OPERATIONS, OwnOperation
from .pauses import Steps
from .reader import Reader
from .runner import Runner
from .selection import Selector
from .started import Queue


class Engine:
    """The engine of a Group on several nodes has that of its `node` beneath it."""

    def __init__(self, membership: Membership, worker: Worker, queue: Queue) -> None:
        self.membership, self.worker, self.queue, on_node = membership, worker, queue, membership.on_node()
        self.node: Engine = self if on_node is membership else Engine(on_node, worker, queue)
        self._board: Board = membership.control
        internode = None
        if self.node is self:
            cpu = CpuTransport(membership, worker.counters, worker.mappings)
        else:
            cpu = self.node.selector.cpu
            internode = InternodeTransport(membership, on_node, worker.counters, cpu, self.node._run_for_nodes)
            self._board = AcrossNodes(membership, internode, self.node.runner.confer)
        self.selector: Selector = Selector(membership, worker, self._board, cpu, internode)
        self.reader = Reader(membership, worker, self.selector.is_written_by_peers)
        self.runner: Runner = Runner(membership, worker, self._board, self.reader, self.selector)
        self.captures: Captures = Captures(self)

    def call(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any = None) -> Any:
        """Make a collective, a barrier or a fence. Here and in `start`, see `Worker.use_stream` for the context."""
        worker, call = self.worker, Call(name)
        with worker:
            if self.queue.pending:
                self.queue.catch_up()
            worker.tidy(stream, x, out)
            try:
                self.reader.read(call, x, out, op, root, stream, counts)
            except Captured:
                call.is_captured = True
            except Exception as error:
                call.problem = error
            if call.is_captured:
                self.captures.collective(call, x, out, op, root, stream)
                return call.result(call.user_stream)
            self._run(call)
            if call.needs_hand_back:
                worker.hand_back(call.release(True), [worker.counters.last_collective], call.user_stream, True)
            if worker.after_collective:
                worker.after_collective()
        return call.ragged_result(call.user_stream) if call.is_ragged else call.result(call.user_stream)

    def start(self, call: Call, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any) -> None:
        """Start a call. A bad argument is raised when it runs, so that the other ranks hear of it."""
        with self.worker:
            call.queue = self.queue
            try:
                if not call.problem:
                    self.reader.read(call, x, out, op, root, stream, counts)
            except Captured:
                call.is_captured = True
            except Exception as error:
                call.problem, call.user_stream = error, None
            if call.is_captured:
                self.queue.catch_up()
                self.captures.collective(call, x, out, op, root, stream)
                return
            call.steps = self.runner.steps(call) if self.node is self else self._across_nodes(call)
            self.queue.start(call)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Admit a call that has no record, such as making a table."""
        with self.worker:
            self.queue.catch_up()
            self.worker.tidy(None)
            yield

    def meet(self, describe: Callable[[], Description]) -> list[Description]:
        """Agree in words on such a call, within a session."""
        try:
            description = describe()
        except Exception as error:
            self.refuse(error)
        self._board.post(NO_RECORD)
        self._board.meet()
        return self.runner.confer(description)

    def refuse(self, error: Exception) -> NoReturn:
        """Take the place of a call that this rank cannot make, within a session."""
        self.worker.health.check()
        self._board.post(NO_RECORD)
        self._board.meet()
        self.runner.refuse(error)

    def set_up_gpus(self) -> Gpus:
        return self.selector.set_up_gpus()

    def trim(self) -> None:
        """Let go of the staging. The memory lasts until every rank's work on it has finished."""
        self.selector.trim()
        self.node.selector.trim()

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        self.selector.trim()
        self.node.selector.close()

    def _run(self, call: Call) -> None:
        steps = self.runner.steps(call)
        try:
            for pause in steps:
                pause.wait()
        except BaseException:
            steps.close()
            raise

    def _across_nodes(self, call: Call) -> Steps[None]:
        return pauses.section(lambda: self._run(call), self.worker.setting_up)

    def _run_for_nodes(self, name: str, x: SharedArray, out: SharedArray, op: str | None, *rest: Any) -> None:
        """Run this node's part in a call across nodes."""
        self.reader.read(call := Call(name), x, out, op if not op or op in OPERATIONS else OwnOperation(op), *rest)
        self._run(call)
