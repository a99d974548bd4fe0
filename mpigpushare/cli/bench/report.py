"""Saved runs as Markdown. This needs neither MPI nor a GPU."""

import argparse
from collections.abc import Iterable, Iterator, Sequence

from . import plot, results
from .cases import format_size
from .results import BenchRun, Row, StepRow
from .steps import STEPS, described

_PEER_NAMES = {"staged": "by hand", "mpi": "MPI", "nccl": "NCCL", "two-level": "in two levels"}
_WORTH_SHOWING = 0.2  # below this share of the copy bandwidth, latency is what counts


def main(arguments: argparse.Namespace) -> int:
    runs = []
    for path in arguments.report:
        try:
            runs.append(results.load(path))
        except (OSError, ValueError) as error:
            raise argparse.ArgumentError(None, f"cannot read {path}: {error}") from None
    for machine, its_runs in results.by_machine(runs).items():
        print(f"## {machine}\n")
        print(*_provenance(its_runs), sep="\n", end="\n\n")
        for title, table in results.tables(its_runs).items():
            print(f"### {title}\n")
            print(*_times(table), sep="\n", end="\n\n")
        for run in its_runs:
            if run.steps:
                print(f"### Steps ({run.settings})\n")
                print("Each cell is *mpigpushare / the fastest peer*, in microseconds. Losses are in bold.\n")
                print(*_steps(run), sep="\n", end="\n\n")
            if any(row.peer for row in run.steps):
                print(f"### Every peer of those steps ({run.settings})\n")
                print(*_peers_of_steps(run), sep="\n", end="\n\n")
    if arguments.plot:
        plot.draw(runs, arguments.plot)
    return 0


def _provenance(runs: list[BenchRun]) -> Iterator[str]:
    machine = runs[0].machine
    gpu = f"; driver {machine.driver or 'unknown'}, CUDA {machine.cuda}" if machine.card else ""
    yield f"{machine.cpu}, {machine.cores} cores{gpu}. Times are microseconds per call on the slowest rank.\n"
    for run in runs:
        settings = "".join(f"{name}={value} " for name, value in run.environment.items())
        yield f"- `{settings}{run.command}` ({run.machine.mpi}{'' if run.complete else '; cut short'})"
        yield from (f"  - {figure}" for figure in run.figures())
        for skip in run.skipped:
            yield f"  - {skip.name} {'FAILED' if skip.failed else 'was unavailable'}: {skip.reason}"


def _times(table: dict[str, dict[int, Row]]) -> Iterator[str]:
    sizes = sorted({size for rows in table.values() for size in rows})
    lines = []
    for name, rows in table.items():
        is_peer = next(iter(rows.values())).peer
        cells = [_cell(rows[size], table) if size in rows else "" for size in sizes]
        lines.append([f"peer: {name}" if is_peer else name, *cells])
    return _markdown(["", *map(format_size, sizes)], lines, "---:")


def _cell(row: Row, table: dict[str, dict[int, Row]]) -> str:
    """The time and, for mpigpushare, the speed-up over the fastest peer and what else is known."""
    column = [rows[row.size] for rows in table.values() if row.size in rows]
    rivals = [other.time_us for other in column if other.peer]
    notes = [f"{row.wrong:,} WRONG"] if row.wrong else []
    if not row.peer:
        if rivals:
            notes.append(f"{_number(min(rivals) / row.time_us)}x")
        if row.copy_share and row.copy_share >= _WORTH_SHOWING:
            notes.append(f"{row.copy_share:.0%} of copy")
        if row.cpu_us is not None:
            notes.append(f"CPU {_number(row.cpu_us)}")
    return _number(row.time_us) + (f" ({', '.join(notes)})" if notes else "")


def _steps(run: BenchRun) -> Iterator[str]:
    sizes = sorted({row.size for row in run.steps})
    failed = {skip.name for skip in run.skipped if skip.failed}
    lines = []
    for name in dict.fromkeys([*STEPS, *(row.step for row in run.steps)]):
        step = described(name)
        rows, note = [row for row in run.steps if row.step == name], " (FAILED)" if f"step {name}" in failed else ""
        if rows or note:
            rows += [row for row in run.steps if row.peer and row.step == step.like]
            cells = (_step_cell([row for row in rows if row.size == size]) for size in sizes)
            lines.append([step.title + note, *cells])
    return _markdown(["step", *map(format_size, sizes)], lines, "---:")


def _peers_of_steps(run: BenchRun) -> Iterator[str]:
    table: dict[str, dict[int, str]] = {}
    for row in run.steps:
        if row.peer:
            table.setdefault(f"{row.name}: {described(row.step).title}", {})[row.size] = _step_time(row)
    sizes = sorted({size for cells in table.values() for size in cells})
    lines = [[name, *(cells.get(size, "") for size in sizes)] for name, cells in table.items()]
    return _markdown(["peer and step", *map(format_size, sizes)], lines, "---:")


def _step_time(row: StepRow) -> str:
    text = f"{_number(row.time_us / 1e3)} ms" if row.step == "second-group" else _number(row.time_us)
    return text + (f" ({row.wrong:,} WRONG)" if row.wrong else "")


def _step_cell(rows: list[StepRow]) -> str:
    """Word mpigpushare's time and the fastest peer's, for one step at one size."""
    ours = next((row for row in rows if not row.peer), None)
    rival = min((row for row in rows if row.peer), key=lambda row: (bool(row.wrong), row.time_us), default=None)
    if not rival:
        return _step_time(ours) if ours else ""
    mine = "-" if not ours else f"**{_step_time(ours)}**" if ours.time_us > rival.time_us else _step_time(ours)
    return f"{mine} / {_step_time(rival)} {_PEER_NAMES.get(rival.name, rival.name)}"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 2 else 2}f}"


def _markdown(heading: Sequence[str], lines: Iterable[Sequence[str]], alignment: str) -> Iterator[str]:
    for cells in (heading, ["---", *[alignment] * (len(heading) - 1)], *lines):
        yield f"| {' | '.join(cells)} |"
