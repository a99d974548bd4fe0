"""What the harness writes and the judge reads."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mpigpushare.cli.bench.cases import format_size
from mpigpushare.cli.bench.results import Machine

if TYPE_CHECKING:
    from mpi4py import MPI

OURS = "ours"


@dataclass
class Row:
    """One step at one size. Its contenders are mpigpushare, called `OURS`, and the rivals that were timed with it."""

    step: str
    size: int
    machine: Machine
    package: str  # the folder of the mpigpushare that ran
    time_us: dict[str, float] = field(default_factory=dict)
    #: Half the range of a contender's blocks without the two extremes, as a share of its time.
    spread: dict[str, float] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)  # the contenders whose result was wrong
    error: str | None = None

    @property
    def where(self) -> str:
        return self.machine.placement + (f", {self.machine.nodes} hosts" if self.machine.nodes > 1 else "")

    @property
    def failure(self) -> str | None:
        return self.error or (f"wrong result from {', '.join(self.wrong)}" if self.wrong else None)

    def __str__(self) -> str:
        cells = [f"{self.step:<17} {format_size(self.size):>8}"]
        for name, time_us in self.time_us.items():
            ratio, spread = self.time_us[OURS] / time_us, f" ±{self.spread[name]:.0%}" if name in self.spread else ""
            cells.append(
                f"{time_us:9.1f} us{spread}" if name == OURS else f"{name} {time_us:.1f}{spread} ({ratio:.2f}x)"
            )
        if self.failure:
            cells.append(f"FAILED: {self.failure}")
        return "   ".join(cells)


def of_slowest(comm: "MPI.Comm", blocks: Sequence[float]) -> Sequence[float]:
    """Return the blocks of the rank whose median is the longest. Collective."""
    slowest: Sequence[float] = max(comm.allgather(blocks), key=statistics.median)
    return slowest


def spread_of(blocks: Sequence[float]) -> float:
    middle = sorted(blocks)[1:-1] or blocks
    return (max(middle) - min(middle)) / 2 / statistics.median(blocks)


def figure(blocks: Sequence[float], unit: float) -> str:
    """Return the median of some seconds, in a unit such as 1e-6, and their spread."""
    return f"{statistics.median(blocks) / unit:,.1f}" + (f" ±{spread_of(blocks):.0%}" if len(blocks) > 1 else "")


def save(rows: list[Row], path: Path) -> None:
    """Replace the file in one step, so that a job that is killed leaves a whole one."""
    draft = Path(f"{path}.part")
    draft.write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> list[Row]:
    return [Row(**{**fields, "machine": Machine(**fields["machine"])}) for fields in json.loads(path.read_text())]
