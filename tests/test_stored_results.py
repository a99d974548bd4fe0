"""What a release's `bench --json` wrote opens whole: every figure of the file is in the report and in the chart."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.released.commands import run_here

FOLDER = Path(__file__).parent / "released/bench"
FILES = sorted(FOLDER.glob("*/*.json"))
EXTRAS = {"copy_gbps": "copy", "table_ms": "table", "own_memory_mib": "memory", "kernel_step_us": "kernel"}
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
FIGURE = r"(\d[\d,]*)(?:\.(\d+))?"


class Cell(NamedTuple):
    heading: str
    line: str
    size: int
    text: str


def read(path):
    return json.loads(path.read_text())


def cells_of(report):
    """Return the filled cells of the tables whose columns are sizes."""
    cells = []
    for heading, body in re.findall(r"^### (.*)\n((?:(?!#).*\n)*)", report, re.M):
        top, _, *lines = ([text.strip() for text in line.split("|")] for line in re.findall(r"^\|(.*)\|$", body, re.M))
        sizes = [int(number) * UNITS[unit] for number, unit in map(str.split, top[1:])]
        for line, *texts in lines:
            cells += [Cell(heading, line, size, text) for size, text in zip(sizes, texts, strict=True) if text]
    return cells


def shows(text, value):
    """Say whether the first figure of a text is the value, rounded."""
    whole, decimals = re.search(FIGURE, text).groups("")
    return f"{value:.{len(decimals)}f}" == whole.replace(",", "") + f".{decimals}" * bool(decimals)


def is_call(cell, row):
    words = {row["collective"], row["dtype"], row["op"], row["mode"], "in" if row["in_place"] else "out"} - {None}
    cpu = cell.text.partition("CPU")[2]
    return (
        words <= set(re.findall(r"[\w-]+", cell.heading))
        and re.match(r"(?:peer: )?([\w-]+)", cell.line)[1] == row["name"]
        and shows(cell.text, row["time_us"])
        and (row["peer"] or row["cpu_us"] is None or (cpu and shows(cpu, row["cpu_us"])))
    )


def is_step(cell, row):
    own = cell.text.partition("/")[0]
    return (
        "step" in cell.heading.lower()
        and own.strip() != "-"
        and (row["name"] in cell.line if row["peer"] else "peer" not in cell.heading.lower())
        and shows(own, row["time_us"] / (1e3 if " ms" in own else 1))
    )


def assert_is_whole(report, runs):
    cells = cells_of(report)
    for run in runs:
        for fits, rows in ((is_call, run["rows"]), (is_step, run.get("steps", []))):
            for row in rows:
                found = [cell for cell in cells if cell.size == row["size"] and fits(cell, row)]
                assert found, f"the report lacks {row}"
                cells.remove(found[0])  # a cell stands for one row
        assert run["command"] in report
        assert all(f"{name}={value}" in report for name, value in run["environment"].items())
        for skip in run["skipped"]:
            assert f"{skip['name']} {'FAILED' if skip['failed'] else 'was unavailable'}: {skip['reason']}" in report
        for key, word in EXTRAS.items():
            texts = re.findall(rf"^ +- .*{word}.*: (\d.*)", report, re.M)
            assert run[key] is None or any(shows(text, run[key]) for text in texts), key
    assert report.count("; cut short") == sum(not run["complete"] for run in runs)


def test_the_files_of_each_release_are_there():
    counts = Counter(path.parent.name for path in FILES)
    assert (counts["3fa6a74"], counts["53a6d6a"]) == (5, 8)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_the_report_of_a_file(path, capsys):
    assert run_here("bench", "--report", path) == 0
    report, run = capsys.readouterr().out, read(path)
    assert_is_whole(report, [run])
    machine = run["machine"]
    facts = [f"{machine['ranks']} ranks", *(machine[key] for key in ("card", "cuda", "cpu", "mpi"))]
    assert [fact for fact in facts if fact and fact not in report] == []
    for cell in cells_of(report):
        assert run["label"] in cell.heading + cell.line
        assert run.get("wait", "auto") == "auto" or f"wait={run['wait']}" in cell.heading + cell.line


def test_the_report_of_all_files_together(capsys):
    """The releases' runs have the same names and sizes, so none may take another's place."""
    assert run_here("bench", "--report", *FILES) == 0
    assert_is_whole(capsys.readouterr().out, [read(path) for path in FILES])


def test_the_report_of_a_step_that_bench_does_not_time(tmp_path, capsys):
    path = tmp_path / "run.json"
    path.write_text((FOLDER / "53a6d6a/steps-host.json").read_text().replace('"new-counts"', '"retired"'))
    assert run_here("bench", "--report", path) == 0
    report = capsys.readouterr().out
    assert_is_whole(report, [read(path)])
    assert "| retired |" in report


def test_the_chart_of_all_files_together(tmp_path, monkeypatch):
    figures = []
    # It would take many seconds to render so many panels.
    monkeypatch.setattr(pytest.importorskip("matplotlib.figure").Figure, "savefig", lambda it, path: figures.append(it))
    assert run_here("bench", "--report", *FILES, "--plot", tmp_path / "chart.svg") == 0
    [figure] = figures
    drawn = {tuple(point) for axes in figure.axes for line in axes.lines for point in line.get_xydata()}
    rows = [row for run in map(read, FILES) for row in (*run["rows"], *run.get("steps", []))]
    assert drawn == {(row["size"], row["time_us"]) for row in rows}


def test_the_chart_of_calls_and_steps_is_written(tmp_path):
    pytest.importorskip("matplotlib")
    assert run_here("bench", "--report", FOLDER / "53a6d6a/two-nodes.json", "--plot", tmp_path / "chart.svg") == 0
    chart = (tmp_path / "chart.svg").read_text()
    assert [words for words in ("allreduce float32", "step repeated", "two-level") if words not in chart] == []
