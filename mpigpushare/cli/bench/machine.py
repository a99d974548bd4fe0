"""What the run ran on, and the figures that belong to no one collective."""

import contextlib
import os
import re
import statistics
from pathlib import Path
from time import perf_counter

import numpy as np
from mpi4py import MPI

from ...cuda import driver, memory
from . import results
from .cases import MIB, Case
from .checking import Checker
from .rig import Rig

_REPEATS = 5
_QUEUED_COPIES = 8


def describe(rig: Rig) -> results.Machine:
    gpu = rig.gpu
    mine = gpu and gpu.device.uuid, bool(gpu and gpu.attribute("MPS_ENABLED"))
    uuids, under_mps = zip(*rig.comm.allgather(mine), strict=True)
    gpus = len(set(filter(None, uuids)))
    shared = results.MPS if all(under_mps) else results.TIME_SLICED
    return results.Machine(
        placement=results.HOST if not gpus else results.GPU_PER_RANK if gpus == len(uuids) else shared,
        ranks=len(uuids),
        nodes=len(set(rig.node_of)),
        gpus=gpus,
        mps=all(under_mps),
        card=gpu.device.name if gpu else None,
        driver=driver.release() if gpu else None,
        cuda=driver.version() if gpu else None,
        cpu=_find(r"model name\s*: (.*)", "/proc/cpuinfo") or os.uname().machine,
        cores=os.cpu_count() or 1,
        mpi=" ".join(re.split(r"[,\n\0]", MPI.Get_library_version())[0].split()),
    )


def copy_bandwidth(rig: Rig) -> float | None:
    """Return the GB/s, read plus written, of a copy within rank 0's GPU while the others rest."""
    if not rig.gpu:
        return None
    rig.wait()
    rig.comm.Barrier()
    bandwidth = None
    if rig.rank == 0:
        nbytes = min(rig.arguments.copy_size, int(rig.gpu.call("cuMemGetInfo")[0]) // 4 // MIB * MIB)
        address = memory.allocate(rig.gpu, 2 * nbytes)
        copy, times = rig.copier(address + nbytes, address, nbytes), []
        for _ in range(_REPEATS):
            start = perf_counter()
            for _ in range(_QUEUED_COPIES):
                copy()
            rig.wait()
            times.append(perf_counter() - start)
        memory.free(rig.gpu, address)
        bandwidth = 2 * nbytes * _QUEUED_COPIES / statistics.median(times) / 1e9
    return float(rig.comm.bcast(bandwidth))


def table_time(rig: Rig) -> float:
    """Return the milliseconds to share a new array and to map every entry of the table."""
    where = "device" if rig.gpu else "host"
    times = []
    # All stay alive, so that no table can find its memory mapped already.
    for array in [rig.group.empty((4 * MIB,), np.dtype("uint8"), memory=where) for _ in range(1 + _REPEATS)]:
        rig.comm.Barrier()
        start = perf_counter()
        table = rig.group.share(array)
        views = [table[rank] for rank in table.ranks]
        times.append(rig.slowest(perf_counter() - start))
        views.clear()
        table.close()
    return statistics.median(times[1:]) * 1e3  # the first includes the Group's set-up


def own_memory(rig: Rig, checker: Checker) -> float:
    """Return the MiB of GPU and host memory per rank that a new Group takes for the largest allreduce."""
    case = Case("allreduce", "float32", "sum", max(rig.arguments.sizes), False, rig.comm.size)
    x, y = rig.arrays(case)
    for array in (x, y):  # so that their pages are taken before the count begins
        checker.fill(case, rig.library.address(array), seed=0, any_order=True)
    before = _memory_in_use(rig)
    with rig.new_group() as group:
        growth = 0.0
        for _ in range(_REPEATS):  # staged at first, then mapped if they can be
            group.allreduce(x, out=y)
            growth = max(growth, _memory_in_use(rig) - before)
    return float(rig.comm.allreduce(growth, MPI.MAX)) / MIB


def _memory_in_use(rig: Rig) -> float:
    """Return this rank's share of what is taken on its GPU, and of the host pages that it maps."""
    rig.wait()
    rig.comm.Barrier()
    proportional = _find(r"Pss:\s*(\d+) kB", "/proc/self/smaps_rollup")
    taken = 1024.0 * int(proportional or _find(r"VmRSS:\s*(\d+) kB", "/proc/self/status") or 0)
    if rig.gpu:
        free, total = rig.gpu.call("cuMemGetInfo")
        taken += (total - free) / rig.ranks_on_gpu
    rig.comm.Barrier()
    return taken


def _find(pattern: str, path: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None
