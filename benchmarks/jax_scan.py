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

WORLD = MPI.COMM_WORLD
RUNS = 5
LARGE = 1 << 20  # bytes, from which a scan has fewer steps


def through_host(x: Any) -> Any:
    def allreduce(array: Any) -> Any:
        total = np.empty(array.shape, array.dtype)
        WORLD.Allreduce(np.asarray(array), total)
        return total

    return io_callback(allreduce, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True)


def microseconds(allreduce: Callable[[Any], Any], nbytes: int, steps: int) -> float:
    """Return the median time of a step on the slowest rank. The first run compiles and sets up, and is checked."""
    scan = jax.jit(lambda x: jax.lax.scan(lambda x, _: (allreduce(x) / WORLD.size + 1, None), x, length=steps)[0])
    x = jax.numpy.full(nbytes // 4, 2 * WORLD.rank, "float32")
    if not np.allclose(scan(x), WORLD.size - 1 + steps, rtol=1e-4):
        raise AssertionError(f"the result of {nbytes} bytes is wrong")
    times = []
    for _ in range(RUNS):
        WORLD.Barrier()
        start = perf_counter()
        scan(x).block_until_ready()
        times.append(perf_counter() - start)
    return float(WORLD.allreduce(statistics.median(times), MPI.MAX)) / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_scan", description=__doc__)
    parser.add_argument("--sizes", type=options.sizes, default="4K,16M", help="bytes per rank (default %(default)s)")
    sizes = parser.parse_args().sizes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with mgs.Group(timeout=60) as group:
        if group.device:
            jax.config.update("jax_cuda_visible_devices", str(group.device.ordinal))
        for nbytes in sizes:
            ours = microseconds(group.allreduce, nbytes, 200)
            rival = microseconds(through_host, nbytes, 200 if nbytes < LARGE else 5)
            if group.rank == 0:
                print(
                    f"{nbytes} bytes on the {jax.default_backend()}: {ours:.1f} us a step, and {rival:.1f} through the "
                    f"host; {rival / ours:.1f} times as fast",
                    flush=True,
                )


if __name__ == "__main__":
    main()
