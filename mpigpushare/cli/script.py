"""Print a Slurm batch script or a launch wrapper, to edit for your site."""

import argparse
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("launch")
_FILES = {Path(name).stem: name for name in ("gpu-per-rank.sbatch", "shared-gpu.sbatch", "mpirun.sh", "with-mps.sh")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=_without_suffix, choices=_FILES, metavar="NAME", help="one of: %(choices)s")


def main(arguments: argparse.Namespace) -> int:
    sys.stdout.write((FOLDER / _FILES[arguments.name]).read_text())
    return 0


def _without_suffix(name: str) -> str:
    return Path(name).stem if name in _FILES.values() else name
