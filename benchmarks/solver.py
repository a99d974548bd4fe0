"""Time an iteration of examples/cg_graph.py: mpirun -n 4 python -m benchmarks.solver

It is replayed from a graph, made call by call, and made with mpi4py and staging by hand. All must give one solution.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import cupy as cp
from mpi4py import MPI

import mpigpushare as mgs
from examples.cg_graph import Solver, capture

from .rows import figure, of_slowest

WORLD = MPI.COMM_WORLD
BLOCKS = 7


class ByHand:
    """The two calls of a Group that the solver makes, through the host."""

    rank, size = WORLD.rank, WORLD.size

    def allreduce(self, x: Any) -> Any:
        total = x.get()
        WORLD.Allreduce(MPI.IN_PLACE, total)
        return cp.asarray(total)

    def exchange(self, sends: Sequence[tuple[Any, int]], receives: Sequence[tuple[Any, int]]) -> None:
        for (x, rank), (out, _) in zip(sends, receives, strict=True):
            row = x.get()
            WORLD.Sendrecv_replace(row, rank, source=rank)
            out.set(row)


def seconds(iterate: Callable[[], object], count: int) -> float:
    WORLD.Barrier()
    start = perf_counter()
    for _ in range(count):
        iterate()
    cp.cuda.get_current_stream().synchronize()
    return (perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.solver", description=__doc__)
    parser.add_argument("--points", type=int, default=1024, help="along each side (default %(default)s)")
    parser.add_argument("--iterations", type=int, default=30, help="in each block (default %(default)s)")
    arguments = parser.parse_args()
    with mgs.Group(timeout=20) as group:
        assert group.device
        group.device.use()
        with cp.cuda.Stream(non_blocking=True):
            b, pool = cp.ones((arguments.points // group.size, arguments.points)), cp.cuda.MemoryPool()
            captured, ordinary, by_hand = Solver(group, b), Solver(group, b), Solver(ByHand(), b)
            contenders = capture(captured, pool).launch, ordinary.iterate, by_hand.iterate
            blocks = [[seconds(each, arguments.iterations) for each in contenders] for _ in range(BLOCKS)]
            if not (captured.x == ordinary.x).all() or abs(captured.x - by_hand.x).max() > 1e-6 * by_hand.x.max():
                raise AssertionError("the solutions differ")
        graph, calls, staged = (of_slowest(WORLD, each) for each in zip(*blocks, strict=True))
        if group.rank == 0:
            print(
                f"us: {figure(graph, 1e-6)} in a graph, {figure(calls, 1e-6)} call by call, {figure(staged, 1e-6)} "
                f"by hand ({statistics.median(staged) / statistics.median(graph):.1f}x)"
            )


if __name__ == "__main__":
    main()
