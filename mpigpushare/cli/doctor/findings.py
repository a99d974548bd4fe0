"""What follows from the results of --full: problems, and the defaults that were not the fastest."""

from collections.abc import Iterator
from typing import Any

from . import problems
from .problems import Problem, Report

#: Besides these, a route has the name of the setting that leads to it.
DEFAULT, HOST_ARRAYS, NCCL = "default", "host arrays", "NCCL"
#: A default counts as slower from this many times another route's time.
MARGIN = 1.15

_ATTACH = "report it with the output of mpigpushare doctor --full --json"
_REMEDIES = {
    DEFAULT: f"use a setting whose route has no problem, such as MPIGPUSHARE_ROUTE=host, and {_ATTACH}",
    HOST_ARRAYS: _ATTACH,
    NCCL: "mpigpushare does not use NCCL, but the cause may be the node's: check the IOMMU and ACS settings",
}


def conclude(report: Report, seconds: float) -> None:
    full = report["full"]
    full.update(seconds=round(seconds, 1), slower_defaults=list(slower_defaults(full["routes"], full["sizes"])))
    report["problems"] += [*_with_idle_gpus(report["ranks"]), *(p for route in full["routes"] for p in _with(route))]
    report["ok"] = not any(problem["fatal"] for problem in report["problems"])


def slower_defaults(routes: list[dict[str, Any]], sizes: list[int]) -> Iterator[dict[str, Any]]:
    """Give each call and size that some setting made faster. A route that has a problem does not compete."""
    default: dict[str, list[float]] = next((route["time_us"] for route in routes if route["name"] == DEFAULT), {})
    rivals = [route for route in routes if "=" in route["name"] and not route["wrong"] and not route["error"]]
    for call, times in default.items():
        for index, own in enumerate(times):
            others = [(route["time_us"][call][index], route["name"]) for route in rivals if call in route["time_us"]]
            best, setting = min(others, default=(own, DEFAULT))
            if own > MARGIN * best:
                yield {"call": call, "bytes": sizes[index], "default_us": own, "setting": setting, "time_us": best}


def _with(route: dict[str, Any]) -> Iterator[Problem]:
    name, wrong = route["name"], route["wrong"]
    remedy = _REMEDIES.get(name, f"do without that setting, and {_ATTACH}")
    is_fatal = name in (DEFAULT, HOST_ARRAYS)
    if wrong:
        what = f"{name}: {len(wrong)} of {route['checks']} results were wrong, first that of {wrong[0]['what']}"
        yield problems.problem(what, remedy, fatal=is_fatal)
    if route["error"]:
        yield problems.problem(f"{name}: {route['error']}", remedy, fatal=is_fatal)


def _with_idle_gpus(ranks: list[dict[str, Any]]) -> Iterator[Problem]:
    for host in dict.fromkeys(each["host"] for each in ranks):
        here = [each for each in ranks if each["host"] == host]
        used, seen = {each["gpu"]["uuid"] for each in here if each["gpu"]}, max(each["visible_gpus"] for each in here)
        if len(used) < seen:
            what = f"only {len(used)} of the {seen} GPUs on {host} were tried"
            yield problems.problem(what, f"start a rank for each, as with mpiexec -n {seen}")
