"""What only a Group can find out: the routes, the algorithms, and whether a sum comes out right. All collective."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...algorithms import choice
from ...arrays import dtypes
from ...collectives.kinds import kind_of
from ...cuda import steps, streams
from ...cuda.device import Gpu
from ...group import Group
from ...node import process
from ...node.membership import Membership
from ...transport.gpus import Gpus

SIZES = {"small": 4 << 10, "large": 4 << 20}
OK, NO_GPU = "ok", "no GPU"


def sums_on_host(group: Group) -> bool:
    right = [np.array_equal(group.allreduce(_input(group.rank, n)), _sum(group.size, n)) for n in SIZES.values()]
    return all(right)


def sums_on_gpu(group: Group, gpu: Gpu) -> bool:
    right = []
    for nbytes in SIZES.values():
        values = _input(group.rank, nbytes)
        x = group.empty(values.shape, values.dtype, memory="device")
        _copy(gpu, x.ptr, values.ctypes.data, nbytes)
        group.allreduce(x, out=x, stream=streams.LEGACY_DEFAULT)
        _copy(gpu, values.ctypes.data, x.ptr, nbytes)
        right.append(np.array_equal(values, _sum(group.size, nbytes)))
    return all(right)


def describe_node(membership: Membership, gpus: Gpus | None) -> dict[str, Any]:
    """Each matrix of routes has a row for each importer and a column for each owner."""
    members, placement = membership.neighbours, gpus.placement if gpus else None

    def cell(kind: str, importer: int, owner: int) -> str:
        if kind != "host" and not (members[importer].device and members[owner].device):
            return NO_GPU
        return gpus.routes.faults[kind].get((importer, owner), OK) if gpus else OK

    ranks = range(len(members))
    return {
        "host": process.me.host,
        "ranks": membership.ranks,
        "routes": {
            kind: [[cell(kind, importer, owner) for owner in ranks] for importer in ranks]
            for kind in (("device", "vmm", "host") if gpus else ("host",))
        },
        "time_sliced": bool(placement and placement.time_sliced),
        "slow_links": _labelled(membership, placement.slow if placement else ()),
        "algorithms": algorithms(membership, placement),
    }


def algorithms(membership: Membership, placement: choice.Placement | None) -> dict[str, Any]:
    return {name: _algorithm(membership, placement, nbytes) for name, nbytes in SIZES.items()}


def _algorithm(membership: Membership, placement: choice.Placement | None, nbytes: int) -> dict[str, Any]:
    """Say how the node would run an allreduce of arrays that peers can map."""
    if not placement:
        how = {"name": "cpu", "executors": membership.ranks, "wait": "cpu", "memory": "host"}
        return {"bytes": nbytes, **how, "flags": "host", "detours": []}
    detours = choice.detours(placement, nbytes)
    kind = kind_of("allreduce", dtypes.BY_NAME["float32"], "sum", None, len(membership.ranks))
    executors = choice.executors_for(placement, kind.pattern, None).ranks
    if placement.pulls and nbytes <= choice.one_shot_bytes(placement):
        executors = range(len(membership.ranks))
    return {
        "bytes": nbytes,
        "name": "packets" if nbytes <= choice.packet_bytes(placement) else "slices",
        "executors": [membership.ranks[rank] for rank in executors],
        "wait": "kernel" if placement.in_kernel else "stream",
        "memory": "device" if placement.mapped and not detours else "host",
        "flags": "device" if placement.in_kernel and placement.device_flags else "host",
        "detours": _labelled(membership, detours),
    }


def _labelled(membership: Membership, pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Give (importer, owner) pairs of a node's ranks by their ranks in the job."""
    return [[membership.ranks[rank] for rank in pair] for pair in sorted(pairs)]


def _input(rank: int, nbytes: int) -> np.ndarray[Any, Any]:
    return (np.arange(nbytes // 4) % 251 + rank).astype(np.float32)


def _sum(size: int, nbytes: int) -> np.ndarray[Any, Any]:
    """The values are small whole numbers, so the sum is exact in any order."""
    return np.asarray(size * _input(0, nbytes) + size * (size - 1) // 2)


def _copy(gpu: Gpu, target: int, source: int, nbytes: int) -> None:
    with gpu.current():
        steps.copy(target, source, nbytes)(streams.LEGACY_DEFAULT)
    streams.synchronize(gpu, streams.LEGACY_DEFAULT)
