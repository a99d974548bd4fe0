"""Time an allreduce in a JAX scan against a round trip through the host: mpirun -n 4 python -m benchmarks.jax_scan

The rival is an ordered `io_callback` around mpi4py's Allreduce.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.cli.bench import options

from .rows import figure, of_slowest

WORLD = MPI.COMM_WORLD
RUNS = 7  # of each, in turns
LARGE = 1 << 20  # bytes, from which a scan has fewer steps


def through_host(x: Any) -> Any:
    def allreduce(array: Any) -> Any:
        total = np.empty(array.shape, array.dtype)
        WORLD.Allreduce(np.asarray(array), total)
        return total

    return io_callback(allreduce, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True)


def timer(allreduce: Callable[[Any], Any], nbytes: int, steps: int) -> Callable[[], float]:
    """Return what times a step, by a run of the scan. The first run compiles and sets up, and is checked."""
    scan = jax.jit(lambda x: jax.lax.scan(lambda x, _: (allreduce(x) / WORLD.size + 1, None), x, length=steps)[0])
    x = jax.numpy.full(nbytes // 4, 2 * WORLD.rank, "float32")
    if not np.allclose(scan(x), WORLD.size - 1 + steps, rtol=1e-4):
        raise AssertionError(f"the result of {nbytes} bytes is wrong")

    def seconds() -> float:
        WORLD.Barrier()
        start = perf_counter()
        scan(x).block_until_ready()
        return (perf_counter() - start) / steps

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_scan", description=__doc__)
    parser.add_argument("--sizes", type=options.sizes, default="4K,16M", help="bytes per rank (default %(default)s)")
    sizes = parser.parse_args().sizes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with mgs.Group(timeout=60) as group:
        if group.device:
            jax.config.update("jax_cuda_visible_devices", str(group.device.ordinal))
        for nbytes in sizes:
            timers = timer(group.allreduce, nbytes, 200), timer(through_host, nbytes, 200 if nbytes < LARGE else 5)
            runs = [[seconds() for seconds in timers] for _ in range(RUNS)]
            ours, rival = (of_slowest(WORLD, each) for each in zip(*runs, strict=True))
            if group.rank == 0:
                print(
                    f"{nbytes} bytes on the {jax.default_backend()}: {figure(ours, 1e-6)} us a step, and "
                    f"{figure(rival, 1e-6)} through the host; "
                    f"{statistics.median(rival) / statistics.median(ours):.1f} times as fast",
                    flush=True,
                )


if __name__ == "__main__":
    main()
