"""Reading problems off a report. Each comes with its remedy."""

import collections
from collections.abc import Iterator
from typing import Any

from ...errors import name_ranks
from .trials import NO_GPU, OK

#: What --json prints.
Report = dict[str, Any]
Problem = dict[str, Any]

_LITTLE_SHM_BYTES = 128 << 20
_WITHOUT_ROUTE = {
    "device": "cannot map the device memory of {}, so collectives go through host memory",
    "vmm": "cannot map the VMM memory of {}, so collectives stage such arrays",
    "host": "cannot use shared host memory on the GPU, so collectives run on the CPUs",
}


def problem(what: str, remedy: str, *, fatal: bool = False) -> Problem:
    """A fatal problem is one with which collectives cannot run."""
    return {"fatal": fatal, "what": what, "remedy": remedy}


def explained(message: str, otherwise: str, *, fatal: bool = False) -> Problem:
    """The library's messages give the remedy after a semicolon."""
    what, _, remedy = message.partition("; ")
    return problem(what, remedy or otherwise, fatal=fatal)


def find(report: Report) -> Iterator[Problem]:
    yield from _with_gpus(report["ranks"])
    for node in report["nodes"]:
        yield from _with_routes(node)
    for host, shm in {each["host"]: each["dev_shm"] for each in report["ranks"]}.items():
        if not shm or shm["free_bytes"] < _LITTLE_SHM_BYTES:
            room = f"has only {shm['free_bytes'] >> 20} MiB free" if shm else "is missing"
            yield problem(
                f"/dev/shm on {host} {room}. mpigpushare keeps nothing there, but MPI does",
                "if MPI dies of a bus error, enlarge it (for containers: --shm-size=1g or --ipc=host)",
            )


def _with_gpus(ranks: list[dict[str, Any]]) -> Iterator[Problem]:
    """A job with no GPU and no driver anywhere is a CPU job, and has no problem."""
    expects_gpus = any(each["visible_gpus"] or each["driver"] for each in ranks)
    without, mps = collections.defaultdict(list), collections.defaultdict(set)
    for each in ranks:
        if each["no_gpu"] and expects_gpus:
            without[each["no_gpu"]].append(each["rank"])
        if each["gpu"]:
            mps[each["gpu"]["uuid"]].add(each["mps"])
    for reason, lacking in without.items():
        yield explained(f"no GPU on {name_ranks(lacking)}: {reason}", "give each rank a GPU, a driver and the bindings")
    if lacking := [each["rank"] for each in ranks if each["visible_gpus"] and not each["nvrtc"]]:
        yield problem(
            f"no NVRTC on {name_ranks(lacking)}, so kernels cannot be compiled",
            "install mpigpushare with the cu13 or cu12 extra",
            fatal=True,
        )
    for uuid in (uuid for uuid, states in mps.items() if len(states) > 1):
        yield problem(
            f"only some ranks on {uuid} are under MPS, so all are treated as time-sliced",
            "give every rank the same CUDA_MPS_PIPE_DIRECTORY, as `mpigpushare mps` does",
        )


def _with_routes(node: dict[str, Any]) -> Iterator[Problem]:
    """One problem for each kind of memory and cause."""
    for kind, matrix in node["routes"].items():
        pairs = collections.defaultdict(list)
        for importer, row in zip(node["ranks"], matrix, strict=True):
            for owner, cell in zip(node["ranks"], row, strict=True):
                if cell not in (OK, NO_GPU):
                    pairs[cell].append((importer, owner))
        for reason, broken in pairs.items():
            importers, owners = (name_ranks(set(side)) for side in zip(*broken, strict=True))
            forced = "MPIGPUSHARE_ROUTE" in reason
            remedy = "unset it to try device mappings" if forced else "use another kind of memory in group.empty"
            yield explained(f"{importers} {_WITHOUT_ROUTE[kind].format(owners)}: {reason}", remedy)
