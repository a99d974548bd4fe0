"""A chart of time against size, with a panel for each table of calls in the report, and for each step."""

import itertools
from collections.abc import Iterator, Mapping

from . import results
from .cases import format_size
from .steps import of_peers

_COLUMNS = 3
_MOST_TICKS = 6

_Lines = Mapping[str, Mapping[int, results.Row | results.StepRow]]


def draw(runs: list[results.BenchRun], path: str) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    panels = [
        (f"{machine}\n{title}", table)
        for machine, its_runs in results.by_machine(runs).items()
        for title, table in _panels(its_runs)
    ]
    names = dict.fromkeys(name for _, table in panels for name in table)
    palette = [colormaps["tab20"](index) for index in range(20)]
    colours = dict(zip(names, itertools.cycle(palette[::2] + palette[1::2])))
    columns = max(1, min(_COLUMNS, len(panels)))
    lines = max(1, -(-len(panels) // columns))
    figure = Figure(figsize=(5.5 * columns, 4.2 * lines), layout="constrained")
    for index, (title, table) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, index)
        for name, rows in table.items():
            sizes = sorted(rows)
            style = "x--" if rows[sizes[0]].peer else "o-"
            axes.loglog(sizes, [rows[size].time_us for size in sizes], style, label=name, color=colours[name])
        ticks = sorted({size for rows in table.values() for size in rows})
        ticks = ticks[:: -(-len(ticks) // _MOST_TICKS)]
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.set_xticks([], minor=True)
        axes.set_title(title, fontsize="medium")
        axes.set(xlabel="size per rank", ylabel="microseconds per call (peers dashed)")
        axes.grid(alpha=0.3)
    legend = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    if legend:
        figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=2 * columns)
    figure.savefig(path)


def _panels(runs: list[results.BenchRun]) -> Iterator[tuple[str, _Lines]]:
    """Give one machine's panels. Steps share one only within a run, and only if they share their peers."""
    yield from results.tables(runs).items()
    for run in runs:
        panels: dict[str, dict[str, dict[int, results.StepRow]]] = {}
        for row in run.steps:
            step = of_peers(row.step)
            lines = panels.setdefault(f"step {step} ({run.settings})", {})
            lines.setdefault(row.name if row.step == step else row.step, {})[row.size] = row
        yield from panels.items()
