"""Hold runs of benchmarks.steps against targets.toml: python -m benchmarks.report FILES [--release FILES]"""

import argparse
import itertools
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpigpushare.cli.bench import options
from mpigpushare.cli.bench.cases import format_size

from . import rows
from .rows import OURS, Row

RANKS = 4
MET, MISSED, NOT_MEASURED = "met", "MISSED", "not measured"
_NEEDS = {
    "within": "within {bound:g}x of {against}",
    "faster": "{bound:g}x faster than {against}",
    "extra_us": "at most {bound:g} us over {against}",
    "most_us": "at most {bound:g} us",
}


class Target(NamedTuple):
    where: str
    step: str
    size: int
    against: str | None
    kind: str
    bound: float

    def __str__(self) -> str:
        needs = _NEEDS[self.kind].format(bound=self.bound, against=self.against)
        return f"{self.where:<20} {self.step:<17} {format_size(self.size):>7}  {needs:<24}"


def targets() -> Iterator[Target]:
    for entry in tomllib.loads(Path(__file__).with_name("targets.toml").read_text())["target"]:
        [kind] = entry.keys() & _NEEDS.keys()
        sizes = options.sizes(",".join(entry["sizes"]))
        for where, step, size in itertools.product(entry["where"], entry["steps"], sizes):
            yield Target(where, step, size, entry.get("against"), kind, entry[kind])


def judge(target: Target, measured: list[Row], release: list[Row]) -> Iterator[tuple[str, str]]:
    """Give the outcome and the figure for each row that can be held against a target."""
    for row in _rows_of(target, measured):
        if row.failure:
            yield MISSED, row.failure
        elif not target.against:
            yield _compare(target, row.time_us[OURS], 0.0)
        elif target.against == "release":
            earlier = [each for each in _rows_of(target, release) if each.machine == row.machine and not each.failure]
            if earlier:
                yield _compare(target, row.time_us[OURS], min(each.time_us[OURS] for each in earlier))
        elif target.against in row.time_us:
            yield _compare(target, row.time_us[OURS], row.time_us[target.against])


def _rows_of(target: Target, measured: list[Row]) -> list[Row]:
    fitting = (row for row in measured if row.machine.ranks == RANKS and row.machine.gpus <= 1)
    return [row for row in fitting if (row.where, row.step, row.size) == (target.where, target.step, target.size)]


def _compare(target: Target, ours: float, theirs: float) -> tuple[str, str]:
    times = f"({ours:,.1f} against {theirs:,.1f} us)"
    match target.kind:
        case "within":
            is_met, figure = ours / theirs <= target.bound, f"{ours / theirs:.3f}x {times}"
        case "faster":
            is_met, figure = theirs / ours >= target.bound, f"{theirs / ours:.3f}x {times}"
        case "extra_us":
            is_met, figure = ours - theirs <= target.bound, f"{ours - theirs:+.1f} us {times}"
        case _:
            is_met, figure = ours <= target.bound, f"{ours:,.1f} us"
    return MET if is_met else MISSED, figure


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description="Hold runs against the targets.")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from benchmarks.steps --json")
    parser.add_argument("--release", nargs="+", type=Path, default=[], metavar="FILE", help="the same, of the release")
    parser.add_argument("--all", action="store_true", help="also list the targets that were not measured")
    arguments = parser.parse_args(words)
    try:
        measured = [row for path in arguments.files for row in rows.load(path)]
        release = [row for path in arguments.release for row in rows.load(path)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read a file as the output of benchmarks.steps --json: {error}")
    if both := {row.package for row in measured} & {row.package for row in release}:
        parser.error(f"both sides timed {both.pop()}; time the release with python -P, and it first on PYTHONPATH")
    tally: Counter[str] = Counter()
    for target in targets():
        for outcome, figure in list(judge(target, measured, release)) or [(NOT_MEASURED, "")]:
            tally[outcome] += 1
            if outcome != NOT_MEASURED or arguments.all:
                print(f"{target}  {outcome:<6}  {figure}".rstrip())
    failed = [row for row in measured if row.failure]
    for row in failed:
        print(f"{row.where}: {row}")
    print(f"{tally[MET]} met, {tally[MISSED]} missed, {tally[NOT_MEASURED]} not measured")
    return int(bool(tally[MISSED] or failed))


if __name__ == "__main__":
    sys.exit(main())
