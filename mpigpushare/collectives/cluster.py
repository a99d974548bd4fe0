"""A Group's calls across nodes: the ranks agree over MPI, and a relay moves the data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.frameworks import LIBRARIES
from ..errors import summarize
from ..node.membership import Membership
from . import operands, plan
from .calls import Description, digest_of, judge
from .engine import Engine, plain_call
from .operands import Arguments, Operands
from .plan import Plan
from .relay import Relay, Workshop
from .results import Results


class Cluster:
    def __init__(self, membership: Membership, node: Engine) -> None:
        self.membership, self._node, self._lane = membership, node, node.lane
        self.session = node.session
        self._workshop, self._results = Workshop(membership, node), Results(membership)
        self._prepared: set[int] = set()

    def call(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any = ()) -> Any:
        with self.session():
            if x is None and name in ("barrier", "fence"):
                self._agree(functools.partial(self._order, name, stream))
                return None
            arguments, handle = Arguments(name, x, out, op, root, counts), 0
            found: Operands

            def describe() -> Description:
                nonlocal arguments, found, handle
                arguments, found, handle = self._examine(arguments, stream)
                for step in found.before:
                    step(handle)
                return Description(found.call, extra=_signature(found) not in self._prepared)

            is_new = self._agree(describe)
            relay = Relay(self._workshop, found, handle)
            if is_new:  # something may have to be allocated or compiled, which can fail on one node
                # The inner session tells neighbours that wait for this rank on the control page.
                self.membership.world.confirm(self.session()(relay.start), f"prepare the {name}")
                self._prepared = (self._prepared if len(self._prepared) < 4096 else set()) | {_signature(found)}
            else:
                relay.start()
            relay.finish()
            for step in found.after:
                step(handle)
        if not found.out:
            return None
        return out if out is not None else LIBRARIES[type(x)].adopt(arguments.out, x, handle)

    def meet(self, describe: Callable[[], Description]) -> list[Description]:
        own, error = self._attempt(describe)
        self._compare(own, error)
        return self._confer(own, error)

    meet_again = meet

    def plan(self, arguments: Arguments) -> Plan:
        def describe() -> Description:
            nonlocal arguments
            plan.check_name(arguments.name)
            arguments, found, _ = self._examine(arguments, None)
            return plan.labelled(Description(found.call))

        self.meet(describe)
        return plan.eager_plan(self.membership, self.call, arguments)

    def let_go(self) -> None:
        self._prepared.clear()
        self._workshop.drop()
        self._results.shrink(everything=True)

    def close(self) -> None:
        self.let_go()
        self._results.close()

    def _examine(self, arguments: Arguments, stream: Any) -> tuple[Arguments, Operands, int]:
        membership = self.membership
        handle = self._lane.resolve(stream, arguments.x, arguments.out)
        self._lane.admit(handle)
        if arguments.out is None:
            x = operands.read(membership, arguments.x, handle)
            shape = operands.call_of(membership, arguments, x.view).result_shape(
                membership.world.rank, membership.world.size
            )
            if shape is not None:
                arguments = arguments._replace(out=self._results.maker(x, shape, False, stream is not None)(handle))
        found = operands.examine(membership, self._lane, arguments, handle)
        self._workshop.prepare(found)
        return arguments, found, handle

    def _order(self, name: str, stream: Any) -> Description:
        handle = self._lane.resolve(stream)
        if name == "fence" and self.membership.gpu_in_use():
            self._lane.admit(handle)
            self._lane.finish(handle)
        return plain_call(name)

    def _attempt(self, describe: Callable[[], Description]) -> tuple[Description, Exception | None]:
        outcome: tuple[Description, Exception | None]
        try:
            outcome = describe(), None
        except Exception as error:
            outcome = Description(None, problem=summarize(error)), error
        self._node.meet(lambda: plain_call("a call across nodes"))  # this names a late or dead neighbour
        return outcome

    def _agree(self, describe: Callable[[], Description]) -> bool:
        return self._compare(*self._attempt(describe))

    def _compare(self, own: Description, error: Exception | None) -> bool:
        """Compare digests, and whole descriptions only if those differ. Return whether any `extra` is set."""
        from mpi4py import MPI

        digest = digest_of(own.call)
        mine, most = np.array([digest, -digest, bool(error), bool(own.extra)]), np.empty(4, int)
        world = self.membership.world
        world.complete(world.comm.Iallreduce(mine, most, MPI.MAX), "make the call", mine, most)
        if most[0] != -most[1] or most[2]:
            self._confer(own, error)
        return bool(most[3])

    def _confer(self, own: Description, error: Exception | None) -> list[Description]:
        descriptions: list[Description] = self.membership.world.gather(own, "make the call")
        judge(descriptions, error)
        return descriptions


def _signature(found: Operands) -> int:
    """Not the call itself: that of an alltoallv has a count for every pair of ranks."""
    return hash((found.call, found.x and found.x.view.on_gpu))
