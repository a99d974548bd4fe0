"""A pool's workers fill a GPU array in place, and then reduce as a Group. It needs no MPI and no launcher.

    python examples/worker_pool.py

It needs CuPy and a GPU.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import cupy

import mpigpushare as mgs

WORKERS, LENGTH = 2, 1 << 16


def add_to_row(shared, row):
    cupy.from_dlpack(shared)[row] += row
    return shared  # sending it back finishes the work on it


def sum_of_rows(shared, name, rank):
    with mgs.Group.connect(name, rank, WORKERS, timeout=60) as group:
        group.device.use()
        return float(group.allreduce(cupy.from_dlpack(shared)[rank])[0])


def main():
    shared = mgs.empty((WORKERS, LENGTH), "float32")
    x = cupy.from_dlpack(shared)
    x[...] = 1  # finished before any worker sees the array
    rows = range(WORKERS)
    # A forked process cannot use CUDA once its parent has.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(add_to_row, [shared] * WORKERS, rows))
        assert all((x[row] == 1 + row).all() for row in rows)
        print("what the workers wrote is right")

        sums = pool.map(sum_of_rows, [shared] * WORKERS, [f"example-{os.getpid()}"] * WORKERS, rows)
        assert list(sums) == [WORKERS + sum(rows)] * WORKERS
        print("the sum of their Group is right")


if __name__ == "__main__":
    main()
