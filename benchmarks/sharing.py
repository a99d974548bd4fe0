"""How long it takes to hand a GPU array to a pool's worker, and to share a model's weights.

    python -m benchmarks.sharing

It needs PyTorch and a GPU, but no MPI. The status is 1 if a target is missed.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.multiprocessing  # which teaches multiprocessing to send tensors

import mpigpushare as mgs

from .rows import figure

RANKS, TENSORS, MOST_SECONDS = 4, 400, 0.05
_ARRAYS, _REPEATS = 8, 20


def _start_worker(device: str) -> None:
    """Make the worker a live one, which has used the GPU with both libraries."""
    torch.zeros(1, device=device).item()
    torch.from_dlpack(mgs.empty(1, "uint8"))[0].item()


def _read(x: Any) -> int:
    return int((torch.from_dlpack(x) if isinstance(x, mgs.SharedArray) else x)[-1].item())


def _time_passing(makers: Sequence[Callable[[], Any]], device: str) -> list[list[list[float]]]:
    """Give each maker of arrays a worker, and take turns. Return for each the seconds of `_pass`, array by array."""
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context, _start_worker, (device,))) for _ in makers]
        for started in [pool.submit(int) for pool in pools]:
            started.result()
        turns = [[_pass(make(), n, pool) for make, pool in zip(makers, pools, strict=True)] for n in range(_ARRAYS)]
    return [list(each) for each in zip(*turns, strict=True)]


def _pass(x: Any, value: int, pool: ProcessPoolExecutor) -> list[float]:
    """Return the seconds to pass a new array, and the median to pass it again."""
    torch.from_dlpack(x)[-1:].fill_(value)[0].item()
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        found = pool.submit(_read, x).result()
        times.append(time.perf_counter() - start)
        assert found == value
    return [times[0], statistics.median(times[1:])]


def _by_case(arrays: list[list[float]]) -> list[Sequence[float]]:
    """Return the seconds for the worker's very first array, for new ones, and for those sent before."""
    new, again = zip(*arrays, strict=True)
    return [new[:1], new[1:], again]


def _time_sharing(name: str, rank: int, device: str) -> list[float]:
    """Return the seconds until every rank has rank 0's weights as tensors, for each of some models."""
    times = []
    with mgs.Group.connect(name, rank, RANKS, device=0 if device == "cuda" else None, timeout=60) as group:
        torch.zeros(1, device=device).item()
        for _ in range(8):
            blocks = [torch.from_dlpack(group.empty((TENSORS // 4, 1 << 16), "float32")) for _ in range(4 * (not rank))]
            if device == "cuda":
                blocks = [torch.ones_like(block) for block in blocks]  # PyTorch's own memory
            weights = {f"{n}.{m}.weight": row for n, block in enumerate(blocks) for m, row in enumerate(block)}
            group.barrier()
            start = time.perf_counter()
            with group.gpu.share(weights or None) as table:
                tensors = {key: torch.from_dlpack(shared) for key, shared in table[0].items()}
                group.barrier()
                times.append(time.perf_counter() - start)
            assert len(tensors) == TENSORS
            del tensors
            group.trim()
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the array that is passed")
    nbytes, device = parser.parse_args().mib << 20, "cuda" if torch.cuda.is_available() else "cpu"
    makers = (
        lambda: mgs.empty(nbytes, "uint8"),
        lambda: torch.empty(nbytes, dtype=torch.uint8, device=device).share_memory_(),
    )
    ours, theirs = map(_by_case, _time_passing(makers, device))
    print(f"Passing {nbytes >> 20} MiB on {device} to a worker, which reads one element, in us")
    for title, own, other in zip(("the worker's first array", "a new array", "again"), ours, theirs, strict=True):
        print(f"  {title:26}mpigpushare {figure(own, 1e-6):>14}   torch.multiprocessing {figure(other, 1e-6):>14}")
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        name = f"benchmark-{os.getpid()}"
        first, *later = next(pool.map(_time_sharing, [name] * RANKS, range(RANKS), [device] * RANKS))
    print(f"Sharing a dict of {TENSORS} tensors with {RANKS} ranks, in ms")
    print(f"  {figure(later, 1e-3)}, for a target of {1e3 * MOST_SECONDS:.0f}; as the first call {1e3 * first:.1f}")
    is_slower = any(statistics.median(ours[case]) > statistics.median(theirs[case]) for case in (1, 2))
    return int(is_slower or statistics.median(later) > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
