"""The report, for a person."""

import collections
from collections.abc import Iterator
from typing import Any

from ...errors import name_ranks
from .problems import Report
from .trials import NO_GPU, OK

_MARKS = {OK: "ok", NO_GPU: "-"}
_WAITS = {"kernel": "ranks wait in the kernel", "stream": "ranks wait on their streams"}


def render(report: Report) -> str:
    sections = [_software(report), _ranks(report), *map(_node, report["nodes"]), _verdict(report)]
    return "\n\n".join("\n".join(section) for section in sections)


def _software(report: Report) -> Iterator[str]:
    mpi, launcher = report["mpi"], report["launcher"]
    yield ", ".join(f"{name} {version or 'missing'}" for name, version in report["versions"].items())
    yield f"MPI: {mpi['library']}, world size {mpi['size']}" if mpi else "MPI: not loaded"
    yield f"launcher: {launcher['name']}, job size {launcher['size']}" if launcher else "launcher: none"
    alike = collections.defaultdict(list)
    for each in report["ranks"]:
        found = {"driver": each["driver"], "CUDA": each["cuda"], "NVRTC": each["nvrtc"]}
        alike[", ".join(f"{name} {version or 'not found'}" for name, version in found.items())].append(each["rank"])
    yield from (line + f" ({name_ranks(ranks)})" * (len(alike) > 1) for line, ranks in alike.items())
    for host, shm in {each["host"]: each["dev_shm"] for each in report["ranks"]}.items():
        if shm:
            yield f"/dev/shm on {host}: {shm['free_bytes'] >> 20:,} of {shm['total_bytes'] >> 20:,} MiB free"


def _ranks(report: Report) -> Iterator[str]:
    for each in report["ranks"]:
        if gpu := each["gpu"]:
            where = f"GPU {gpu['ordinal']} of {each['visible_gpus']}, {gpu['name']} at {gpu['pci_bus_id']}"
            where += f" ({gpu['uuid'][:12]}), {'MPS' if each['mps'] else 'no MPS'}"
            where += f", {gpu['compute_mode']} compute mode" * (gpu["compute_mode"] != "default")
        else:
            where = f"no GPU ({each['no_gpu']})" if each["no_gpu"] else "GPU not chosen"
        settings = "".join(f", {name}={value}" for name, value in each["environment"].items())
        yield f"rank {each['rank']}: {each['host']}, {where}{settings}"


def _node(node: dict[str, Any]) -> Iterator[str]:
    yield f"Routes on {node['host']}, from each row's rank to each column's memory:"
    for kind, matrix in node["routes"].items():
        yield f"  {kind:8}" + "".join(f"{owner:>5}" for owner in node["ranks"])
        for importer, row in zip(node["ranks"], matrix, strict=True):
            yield f"  {importer:<8}" + "".join(f"{_MARKS.get(cell, 'NO'):>5}" for cell in row)
    for size, how in node["algorithms"].items():
        way = "on the CPUs, through shared host memory"
        if how["name"] != "cpu":
            way = f"{how['name']} over {how['memory']} memory, by {name_ranks(how['executors'])}; {_WAITS[how['wait']]}"
        yield f"A {size} allreduce ({how['bytes'] >> 10:,} KiB): {way}"
    if node["time_sliced"]:
        yield "Ranks take turns on a GPU. Under MPS their kernels would overlap: see launch/with-mps.sh."


def _verdict(report: Report) -> Iterator[str]:
    for each in report["problems"]:
        yield f"{'FATAL' if each['fatal'] else 'Problem'}: {each['what']}\n  Remedy: {each['remedy']}"
    if not report["ok"]:
        yield "Collectives cannot run."
    else:
        yield f"Collectives work, on {'host and GPU' if report['allreduce']['gpu'] else 'host'} arrays."
