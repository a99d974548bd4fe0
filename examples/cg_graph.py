"""Conjugate gradients for Poisson's equation, with a whole iteration of ordinary calls captured in a CUDA graph.

    mpiexec -n 4 python examples/cg_graph.py

Each rank holds a strip of the grid's rows.
"""

import argparse
from typing import Any

import cupy as cp

import mpigpushare as mgs

CHECK_EVERY = 10  # iterations, since reading the residual waits for the GPU


class Solver:
    """Its arrays stay where they are, so that a graph of `iterate` can be replayed."""

    def __init__(self, group: Any, b: cp.ndarray) -> None:
        self.group, self.padded = group, cp.zeros((b.shape[0] + 2, b.shape[1] + 2))
        self.x, self.residual, self.direction = cp.zeros_like(b), b.copy(), self.padded[1:-1, 1:-1]
        self.direction[...] = b
        self.squared = self.dot(b, b)
        edges = [(group.rank - 1, 1, 0), (group.rank + 1, -2, -1)]
        self.sends = [(self.padded[row], rank) for rank, row, _ in edges if 0 <= rank < group.size]
        self.receives = [(self.padded[row], rank) for rank, _, row in edges if 0 <= rank < group.size]

    def dot(self, a: cp.ndarray, b: cp.ndarray) -> cp.ndarray:
        return self.group.allreduce((a * b).sum())

    def iterate(self) -> None:
        self.group.exchange(self.sends, self.receives)
        padded = self.padded
        product = 4 * self.direction - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]
        step = self.squared / self.dot(self.direction, product)
        self.x += step * self.direction
        self.residual -= step * product
        squared = self.dot(self.residual, self.residual)
        self.direction[...] = self.residual + squared / self.squared * self.direction
        self.squared[...] = squared


def capture(solver: Solver, pool: cp.cuda.MemoryPool) -> cp.cuda.Graph:
    """The temporaries come from a pool that nothing else uses. Keep it for as long as the graph."""
    stream = cp.cuda.get_current_stream()
    with cp.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        solver.iterate()
        return stream.end_capture()


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Poisson's equation by conjugate gradients in a CUDA graph.")
    parser.add_argument("--points", type=int, default=256, help="along each side")
    points = parser.parse_args().points
    with mgs.Group() as group:
        if not group.device or points < group.size:
            parser.error("every rank needs a GPU and a row")
        group.device.use()
        with cp.cuda.Stream(non_blocking=True):
            # The stencil is exact for u = s (1 - s) t (1 - t), so any error is the solver's.
            t = cp.arange(1, points + 1) / (points + 1)
            across = t * (1 - t)
            down = across[points * group.rank // group.size : points * (group.rank + 1) // group.size, None]
            solver, pool = Solver(group, 2 * (down + across) / (points + 1) ** 2), cp.cuda.MemoryPool()
            graph, goal, iterations = capture(solver, pool), 1e-20 * float(solver.squared), 0
            while float(solver.squared) > goal and iterations < 10 * points:
                for _ in range(CHECK_EVERY):
                    graph.launch()
                iterations += CHECK_EVERY
            error = float(group.allreduce(abs(solver.x - down * across).max(), op="max"))
        if not error < 1e-9:
            raise RuntimeError(f"the error is {error:.1e} after {iterations} iterations")
        if group.rank == 0:
            print(f"{points} x {points} points, {group.size} ranks: {iterations} iterations, error {error:.1e}")


if __name__ == "__main__":
    main()
