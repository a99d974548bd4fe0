"""The table of times and targets."""

import statistics
from collections.abc import Iterator

from .results import NONE, OURS, PEERS, Case, Result, Run

SLICED, MPS, CPU = "time-sliced", "MPS", "CPU"
TITLES = {"ddp": "DDP", "fsdp2": "FSDP2", "tp": "tensor parallel"}
MOST_OVERHEAD = {SLICED: 0.15, MPS: 0.06}
LEAST_SPEED_UP = {SLICED: 3.5, MPS: 1.0}
LEAST_PIPELINE_SPEED_UP = {SLICED: 1.5, MPS: 1.5}
LEAST_STEPS = 20
_HEADINGS = (
    "ms a step: median (least to most)",
    "no communication",
    OURS,
    "gloo",
    "NCCL",
    "staged",
    "over no communication",
    "against the fastest other",
)


def line(result: Result) -> str:
    """Describe one case, with what may explain a slow one: Python's share, and calls of the driver's allocator."""
    text = f"{result['case']:32}{_cell(result)}"
    if len(times := result["ms"]) > 1:
        low, _, high = statistics.quantiles(times, n=4)
        text += f"; quartiles {low:.1f} and {high:.1f}; issued in {statistics.median(result['issue_ms']):.1f}"
        text += f"; {sum(result['allocations'])} allocations; loss {result['losses'][-1]:.4f}"
    return text


def table(runs: list[Run]) -> str:
    """Return the table of runs, of which several may share a placement's cases."""
    rows = [_HEADINGS, ("---", *["---:"] * (len(_HEADINGS) - 1))]
    for placement in dict.fromkeys(run["placement"] for run in runs):
        rows += _rows(placement, [each for run in runs if run["placement"] == placement for each in run["results"]])
    descriptions = dict.fromkeys(run["description"] for run in runs if any(each["ms"] for each in run["results"]))
    return "\n".join([*descriptions, "", *(f"| {' | '.join(row)} |" for row in rows)])


def _rows(placement: str, results: list[Result]) -> Iterator[tuple[str, ...]]:
    found = {result["case"]: result for result in reversed(results)}  # the first of a repeated case counts

    def find(*case: str) -> Result | None:
        return found.get(str(Case(*case)))

    for name, title in TITLES.items():
        none, ours, *peers = (find(name, backend) for backend in (NONE, OURS, *PEERS))
        overhead = _overhead(ours, none, MOST_OVERHEAD.get(placement))
        speed_up = _speed_up(ours, peers, LEAST_SPEED_UP.get(placement))
        yield f"{title}, {placement}", *map(_cell, (none, ours, *peers)), "", overhead, speed_up
    ours, gloo, staged = find("pipeline", OURS), find("pipeline", "gloo", "staged"), find("pipeline", OURS, "staged")
    speed_up = _speed_up(ours, [gloo, staged], LEAST_PIPELINE_SPEED_UP.get(placement))
    yield f"pipeline, {placement}", "", _cell(ours), _cell(gloo), "", _cell(staged), "", speed_up


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    times = result["ms"]
    figures = f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})" if times else ""
    if "failure" in result:
        return result["failure"] + (f" after {len(times)} steps of {figures}" if times else "")
    return figures


def _median(result: Result | None) -> float | None:
    """Return the median of a case that finished, with enough steps to judge by."""
    if result is None or "failure" in result or len(result["ms"]) < LEAST_STEPS:
        return None
    return statistics.median(result["ms"])


def _overhead(ours: Result | None, none: Result | None, target: float | None) -> str:
    if not (time := _median(ours)) or not (base := _median(none)):
        return "not measured"
    overhead = time / base - 1
    return f"{overhead:+.1%}" + (f", at most {target:.0%}: {_verdict(overhead <= target)}" if target else "")


def _speed_up(ours: Result | None, others: list[Result | None], target: float | None) -> str:
    if not (time := _median(ours)) or not (fastest := min(filter(None, map(_median, others)), default=None)):
        return "not measured"
    ratio = fastest / time
    return f"{ratio:.2f}x" + (f", at least {target:g}x: {_verdict(ratio >= target)}" if target else "")


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
