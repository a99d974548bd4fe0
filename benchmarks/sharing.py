"""How long it takes to hand a GPU array to a pool's worker, and to share a model's weights.

    python -m benchmarks.sharing

It needs PyTorch and a GPU, but no MPI. The status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.multiprocessing  # which teaches multiprocessing to send tensors

import mpigpushare as mgs

RANKS, TENSORS, MOST_SECONDS = 4, 400, 0.05
_ARRAYS, _REPEATS = 7, 20


def _start_worker(device: str) -> None:
    """Make the worker a live one, which has used the GPU with both libraries."""
    torch.zeros(1, device=device).item()
    torch.from_dlpack(mgs.empty(1, "uint8"))[0].item()


def _read(x: Any) -> int:
    return int((torch.from_dlpack(x) if isinstance(x, mgs.SharedArray) else x)[-1].item())


def _time_passing(make: Callable[[], Any], device: str) -> list[float]:
    """Return the seconds for a worker's very first array, and the medians for a new array and for one sent before."""
    new, again = [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, (device,)) as pool:
        pool.submit(int).result()
        for value in range(_ARRAYS):
            x, times = make(), []
            torch.from_dlpack(x)[-1:].fill_(value)[0].item()
            for _ in range(1 + _REPEATS):
                start = time.perf_counter()
                found = pool.submit(_read, x).result()
                times.append(time.perf_counter() - start)
                assert found == value
            new.append(times[0])
            again += times[1:]
    return [new[0], statistics.median(new[1:]), statistics.median(again)]


def _time_sharing(name: str, rank: int, device: str) -> list[float]:
    """Return the seconds until every rank has rank 0's weights as tensors, for each of some models."""
    times = []
    with mgs.Group.connect(name, rank, RANKS, device=0 if device == "cuda" else None, timeout=60) as group:
        torch.zeros(1, device=device).item()
        for _ in range(4):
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
    ours = _time_passing(lambda: mgs.empty(nbytes, "uint8"), device)
    theirs = _time_passing(lambda: torch.empty(nbytes, dtype=torch.uint8, device=device).share_memory_(), device)
    print(f"Passing {nbytes >> 20} MiB on {device} to a worker, which reads one element, in ms")
    for title, own, other in zip(("the worker's first array", "a new array", "again"), ours, theirs, strict=True):
        print(f"  {title:26}mpigpushare {1e3 * own:7.2f}   torch.multiprocessing {1e3 * other:7.2f}")
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        name = f"benchmark-{os.getpid()}"
        first, *later = next(pool.map(_time_sharing, [name] * RANKS, range(RANKS), [device] * RANKS))
    shared = statistics.median(later)
    print(f"Sharing a dict of {TENSORS} tensors with {RANKS} ranks, in ms")
    print(
        f"  {1e3 * shared:.1f}, for a target of {1e3 * MOST_SECONDS:.0f}; as the Group's first call {1e3 * first:.1f}"
    )
    return int(shared > MOST_SECONDS or ours[1] > theirs[1] or ours[2] > theirs[2])


if __name__ == "__main__":
    sys.exit(main())
