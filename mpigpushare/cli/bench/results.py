"""A run's results. The fields are the keys of its JSON, which docs/bench.md describes."""

import dataclasses
import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1
HOST, GPU_PER_RANK, TIME_SLICED, MPS = "host", "gpu-per-rank", "time-sliced", "mps"


@dataclass(frozen=True)
class Machine:
    """Runs are compared with each other only where their Machines are equal."""

    placement: str
    ranks: int
    nodes: int
    gpus: int
    mps: bool
    card: str | None
    driver: str | None = field(compare=False)
    cuda: str | None = field(compare=False)
    cpu: str = field(compare=False)
    cores: int = field(compare=False)
    mpi: str = field(compare=False)

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' if self.ranks > 1 else ''}"
        nodes = f", {self.nodes} nodes" if self.nodes > 1 else ""
        if self.placement == HOST:
            return f"{ranks}, host arrays{nodes}"
        sharing = {MPS: ", under MPS", TIME_SLICED: ", time-sliced"}.get(self.placement, "")
        return f"{ranks} on {self.gpus} x {self.card}{sharing}{nodes}"


@dataclass(frozen=True)
class Row:
    name: str
    peer: bool
    collective: str
    dtype: str
    op: str | None
    size: int
    in_place: bool
    mode: str
    time_us: float
    cpu_us: float | None
    algorithm_gbps: float
    bus_gbps: float
    copy_share: float | None
    calls: int
    wrong: int

    @property
    def title(self) -> str:
        """What rows have in common when they differ only in who ran and at what size."""
        what = " ".join(filter(None, (self.collective, self.dtype, self.op)))
        return f"{what}, {'in place' if self.in_place else 'out of place'}, {self.mode}"


@dataclass(frozen=True)
class StepRow:
    step: str
    name: str
    peer: bool
    size: int
    time_us: float
    calls: int
    wrong: int


@dataclass(frozen=True)
class Skip:
    name: str
    reason: str
    failed: bool


@dataclass
class BenchRun:
    version: str
    command: str
    environment: dict[str, str]
    label: str
    library: str
    machine: Machine
    copy_gbps: float | None = None
    table_ms: float | None = None
    own_memory_mib: float | None = None
    kernel_step_us: float | None = None
    rows: list[Row] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    complete: bool = False
    wait: str = "auto"
    steps: list[StepRow] = field(default_factory=list)

    def name_of(self, row: Row) -> str:
        """Return a name that tells the row from those of other runs."""
        notes = self.label if row.peer else self.settings
        return f"{row.name} ({notes})" if notes else row.name

    @property
    def settings(self) -> str:
        """What tells mpigpushare in this run from mpigpushare in others."""
        return ", ".join(filter(None, (self.library, f"wait={self.wait}" if self.wait != "auto" else "", self.label)))

    def figures(self) -> list[str]:
        """Return the figures that belong to no one collective, as text."""
        known = (
            (self.copy_gbps, "copy bandwidth, read plus written: {:,.0f} GB/s"),
            (self.table_ms, "table built and fully mapped: {:.2f} ms"),
            (self.own_memory_mib, "own memory per rank: {:.1f} MiB"),
            (self.kernel_step_us, "small kernel with no collective: {:.1f} us"),
        )
        return [text.format(value) for value, text in known if value is not None]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1)

    def save(self, path: str) -> None:
        """Replace the file in one step, so that a job killed at any moment leaves a whole one."""
        draft = Path(f"{path}.part")
        draft.write_text(self.to_json() + "\n")
        os.replace(draft, path)


def load(path: str) -> BenchRun:
    """Read a saved run. Raise OSError or ValueError if it is none."""
    try:
        fields = json.loads(Path(path).read_text())
        if fields.pop("format") != FORMAT:
            raise ValueError("another version wrote it")
        fields["machine"] = Machine(**_known(Machine, fields["machine"]))
        fields["rows"] = [Row(**_known(Row, row)) for row in fields["rows"]]
        fields["steps"] = [StepRow(**_known(StepRow, row)) for row in fields.get("steps", [])]
        fields["skipped"] = [Skip(**_known(Skip, skip)) for skip in fields["skipped"]]
        return BenchRun(**_known(BenchRun, fields))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("it is not the output of `mpigpushare bench --json`") from error


def _known(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """A later version may add keys within the same format."""
    names = {each.name for each in dataclasses.fields(kind)}
    return {name: value for name, value in fields.items() if name in names}


def by_machine(runs: list[BenchRun]) -> dict[Machine, list[BenchRun]]:
    return {run.machine: [each for each in runs if each.machine == run.machine] for run in runs}


def tables(runs: list[BenchRun]) -> dict[str, dict[str, dict[int, Row]]]:
    """Index one machine's rows by title, name and size, ours first.

    Runs share a line, but a run that repeats one of its sizes gets another, named by its place among the runs.
    """
    indexed: dict[str, dict[str, dict[int, Row]]] = {}
    for peer, (number, run) in itertools.product((False, True), enumerate(runs, 1)):
        lines: dict[tuple[str, str], dict[int, Row]] = {}
        for row in run.rows:
            if row.peer == peer:
                lines.setdefault((row.title, run.name_of(row)), {})[row.size] = row
        for (title, name), rows in lines.items():
            table = indexed.setdefault(title, {})
            repeats = rows.keys() & table.get(name, {}).keys()
            table.setdefault(f"{name}, run {number}" if repeats else name, {}).update(rows)
    return indexed
