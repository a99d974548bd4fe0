"""The report, for a person."""

import collections
from collections.abc import Iterator
from typing import Any

from ... import columns
from ...errors import name_ranks
from ..bench.cases import format_size
from .findings import DEFAULT, MARGIN
from .problems import Report
from .trials import NO_GPU, OK

_MARKS = {OK: "ok", NO_GPU: "-"}
_WAITS = {"kernel": "ranks wait in the kernel", "stream": "ranks wait on their streams"}


def render(report: Report) -> str:
    sections = [_software(report), _ranks(report), *map(_node, report["nodes"])]
    if full := report["full"]:
        sections += [_checks(full), _times(full), _defaults(full)]
    sections.append(_verdict(report))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _software(report: Report) -> Iterator[str]:
    mpi, launcher = report["mpi"], report["launcher"]
    yield ", ".join(f"{name} {version or 'missing'}" for name, version in report["versions"].items())
    yield f"MPI: {mpi['library']}, world size {mpi['size']}" if mpi else "MPI: not loaded"
    yield f"launcher: {launcher['name']}, job size {launcher['size'] or 'not told'}" if launcher else "launcher: none"
    alike = collections.defaultdict(list)
    for each in report["ranks"]:
        found = {"driver": each["driver"], "CUDA": each["cuda"], "NVRTC": each["nvrtc"]}
        alike[", ".join(f"{name} {version or 'not found'}" for name, version in found.items())].append(each["rank"])
    yield from (line + (f" ({name_ranks(ranks)})" if len(alike) > 1 else "") for line, ranks in alike.items())
    for host, shm in {each["host"]: each["dev_shm"] for each in report["ranks"]}.items():
        if shm:
            yield f"/dev/shm on {host}: {shm['free_bytes'] >> 20:,} of {shm['total_bytes'] >> 20:,} MiB free"


def _ranks(report: Report) -> Iterator[str]:
    for each in report["ranks"]:
        if gpu := each["gpu"]:
            where = f"GPU {gpu['ordinal']} of {each['visible_gpus']}, {gpu['name']} at {gpu['pci_bus_id']}"
            where += f" ({gpu['uuid'][:12]}), {'MPS' if each['mps'] else 'no MPS'}"
            where += f", {gpu['compute_mode']} compute mode" if gpu["compute_mode"] != "default" else ""
        else:
            where = f"no GPU ({each['no_gpu']})" if each["no_gpu"] else "GPU not chosen"
        settings = "".join(f", {name}={value}" for name, value in each["environment"].items())
        yield f"rank {each['rank']}: {each['host']}, {where}{settings}"


def _node(node: dict[str, Any]) -> Iterator[str]:
    yield f"Routes on {node['host']}, from each row's rank to each column's memory:"
    for kind, matrix in node["routes"].items():
        yield f"  {kind:8}" + "".join(f"{owner:>5}" for owner in node["ranks"])
        for importer, row in zip(node["ranks"], matrix, strict=True):
            marks = (
                "slow"
                if cell == OK and kind != "host" and [importer, owner] in node["slow_links"]
                else _MARKS.get(cell, "NO")
                for owner, cell in zip(node["ranks"], row, strict=True)
            )
            yield f"  {importer:<8}" + "".join(f"{mark:>5}" for mark in marks)
    if node["slow_links"]:
        yield "A slow mapping works, but host memory was timed to be faster, so large arrays go through that."
    for size, how in node["algorithms"].items():
        way = "on the CPUs, through shared host memory"
        if how["name"] != "cpu":
            memory = "device memory, and between some ranks host" if how["detours"] else how["memory"]
            way = f"{how['name']} over {memory} memory, by {name_ranks(how['executors'])}; {_WAITS[how['wait']]}"
            way += ", on flags in host memory" if how["wait"] == "kernel" and how["flags"] == "host" else ""
        yield f"A {size} allreduce ({how['bytes'] >> 10:,} KiB): {way}"
    if node["time_sliced"]:
        yield "Ranks take turns on a GPU. Under MPS their kernels would overlap: use `mpigpushare mps COMMAND`."


def _checks(full: dict[str, Any]) -> Iterator[str]:
    yield f"Every collective and message against NumPy, in {full['seconds']:.0f} s:"
    for route in full["routes"]:
        outcome = f"{route['checks'] - len(route['wrong'])} of {route['checks']} results right"
        if route["same_as"] or route["unavailable"]:
            outcome = (
                f"the same route as {route['same_as']}" if route["same_as"] else f"not tried: {route['unavailable']}"
            )
        yield f"  {route['name']:27}{outcome}{', then FAILED' if route['error'] else ''}"


def _times(full: dict[str, Any]) -> Iterator[str]:
    timed = {
        route["name"].removeprefix("MPIGPUSHARE_"): route["time_us"] for route in full["routes"] if route["time_us"]
    }
    rows = [["", "", *timed]]
    for call in dict.fromkeys(call for times in timed.values() for call in times):
        for index, size in enumerate(full["sizes"]):
            cells = [
                f"{times[call][index]:,.1f}" if index < len(times.get(call, ())) else "-" for times in timed.values()
            ]
            rows.append([call, format_size(size), *cells])
    if timed:
        yield "Microseconds for a call and a synchronize. Messages go from every rank to every rank:"
        yield from columns.lines(rows, "<>" + ">" * len(timed), "  ")


def _defaults(full: dict[str, Any]) -> Iterator[str]:
    if slower := full["slower_defaults"]:
        yield "The default was not the fastest for:"
    elif any(route["name"] == DEFAULT and route["time_us"] for route in full["routes"]):
        yield f"The default was always the fastest, or within {MARGIN - 1:.0%} of it."
    for each in slower:
        times = f"{each['default_us']:,.1f} us, but {each['time_us']:,.1f} us with {each['setting']}"
        yield f"  {each['call']} of {format_size(each['bytes'])}: {times}"
    if any(each["setting"] == "wait=kernel" for each in slower):
        yield "wait=kernel is not the default here because it can deadlock a program where a GPU is shared."


def _verdict(report: Report) -> Iterator[str]:
    for each in report["problems"]:
        yield f"{'FATAL' if each['fatal'] else 'Problem'}: {each['what']}\n  Remedy: {each['remedy']}"
    if not report["ok"]:
        yield "Collectives cannot run."
    else:
        yield f"Collectives work, on {'host and GPU' if report['allreduce']['gpu'] else 'host'} arrays."
