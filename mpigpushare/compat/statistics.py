"""Counts of the MPI calls on GPU buffers, for `run --stats` and the hints. They are always kept.

began = statistics.clock()
...
statistics.record("Isend", statistics.STAGED, nbytes, began, statistics.NOT_DIRECT)
"""

import time

# Routes
GROUP = "Group"  # a collective that stayed on the GPUs
DIRECT = "direct"  # a message that stayed on the GPUs
CUDA_AWARE = "CUDA-aware MPI"  # MPI got the device pointers
STAGED = "staged"
HOST = "host"  # no buffer was on a GPU

#: The reason for a call that `direct` would have kept on the GPUs. Any other is a few words of fixed text.
NOT_DIRECT = "no --direct"
#: The reason for a call through a Group, which copied an array that `buffers.is_temporary`.
TEMPORARY = "a temporary, copied on the GPU"

clock = time.perf_counter

#: [calls, bytes, seconds] by name, route and reason. Threads that race may lose a count.
totals: dict[tuple[str, str, str], list[float]] = {}


def record(name: str, route: str, nbytes: int, began: float, reason: str = "") -> None:
    """Count a call that began at that reading of `clock`, and whose GPU buffers sent and received `nbytes` in all."""
    total = totals.get((name, route, reason)) or totals.setdefault((name, route, reason), [0, 0, 0.0])
    total[0] += 1
    total[1] += nbytes
    total[2] += clock() - began
