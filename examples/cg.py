"""Conjugate gradients for Poisson's equation on a square, in plain mpi4py and CuPy.

    mpiexec -n 4 python -m mpigpushare run examples/cg.py

It is written for a CUDA-aware MPI, and never synchronizes. Each rank holds a strip of the grid's rows.
"""

import argparse

import cupy as cp
from mpi4py import MPI


def laplacian(line: MPI.Cartcomm, padded: cp.ndarray) -> cp.ndarray:
    """Apply the five-point stencil to a strip with a border, which is zero at the edge of the square."""
    above, below = line.Shift(0, 1)
    MPI.Request.Waitall(
        [
            line.Irecv(padded[0], above),
            line.Irecv(padded[-1], below),
            line.Isend(padded[1], above),
            line.Isend(padded[-2], below),
        ]
    )
    return 4 * padded[1:-1, 1:-1] - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def dot(comm: MPI.Intracomm, a: cp.ndarray, b: cp.ndarray) -> cp.ndarray:
    total = (a * b).sum()
    comm.Allreduce(MPI.IN_PLACE, total)
    return total


def solve(line: MPI.Cartcomm, b: cp.ndarray, tolerance: float, limit: int) -> tuple[cp.ndarray, int]:
    """Return the solution and the number of iterations."""
    padded = cp.zeros((b.shape[0] + 2, b.shape[1] + 2))
    x, residual, direction = cp.zeros_like(b), b.copy(), padded[1:-1, 1:-1]
    direction[...] = residual
    squared = dot(line, residual, residual)
    goal = tolerance**2 * float(squared)
    for iteration in range(limit):
        if float(squared) <= goal:
            return x, iteration
        product = laplacian(line, padded)
        step = squared / dot(line, direction, product)
        x += step * direction
        residual -= step * product
        previous, squared = squared, dot(line, residual, residual)
        direction[...] = residual + squared / previous * direction
    raise RuntimeError(f"no convergence in {limit} iterations")


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Poisson's equation by conjugate gradients.")
    parser.add_argument("--points", type=int, default=256, help="along each side")
    points, world = parser.parse_args().points, MPI.COMM_WORLD
    if points < world.size:
        parser.error("every rank needs a row")

    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    cp.cuda.Device(node.rank % cp.cuda.runtime.getDeviceCount()).use()
    node.Free()
    line = world.Create_cart([world.size], periods=[False])

    # The stencil is exact for u = s (1 - s) t (1 - t), so any error is the solver's.
    spacing = 1 / (points + 1)
    t = cp.arange(1, points + 1) * spacing
    across = t * (1 - t)
    down = across[points * line.rank // line.size : points * (line.rank + 1) // line.size, None]
    x, iterations = solve(line, 2 * spacing**2 * (down + across), 1e-10, 10 * points)

    error, largest = abs(x - down * across).max(), cp.zeros(1)
    line.Reduce(error, largest, MPI.MAX)
    if line.rank == 0:
        print(f"{points} x {points} points, {line.size} ranks: {iterations} iterations, error {float(largest[0]):.1e}")
    line.Free()


if __name__ == "__main__":
    main()
