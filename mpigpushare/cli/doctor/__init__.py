"""Check MPI, CUDA and the routes between the ranks, and say how to mend what is wrong."""

import argparse
import json

from ...node import launcher
from .. import values
from . import examination, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, to attach to a bug report")
    parser.add_argument("--timeout", type=values.seconds, default=60.0, help="seconds to wait for a rank (default: 60)")


def main(arguments: argparse.Namespace) -> int:
    report, world = examination.examine(arguments.timeout)
    # Where MPI has not joined the processes, only the launcher can tell which is the first.
    started = launcher.detect()
    speaks = world.rank == 0 if world else not (started and started.rank)
    if speaks:
        print(json.dumps(report, indent=2) if arguments.json else text.render(report), flush=True)
    # A launcher ends the job at the first failure, so the rank that has the report is the one that fails.
    return int(speaks and not report["ok"])
