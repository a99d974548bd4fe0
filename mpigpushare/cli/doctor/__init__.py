"""Check MPI, CUDA and the routes between the ranks, and say how to mend what is wrong."""

import argparse
import json
import os

from ...node import launcher
from .. import values
from ..bench import options
from . import anonymous, examination, text
from .problems import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, to attach to a bug report")
    parser.add_argument("--timeout", type=values.seconds, default=60.0, help="seconds to wait for a rank (default: 60)")
    parser.add_argument(
        "--full",
        action="store_true",
        help="also check and time every collective and message on every route; the JSON then names no user or host",
    )
    add = parser.add_argument_group("with --full").add_argument
    add("--sizes", type=options.sizes, default="4K,256K,64M", metavar="LIST", help="as for bench (default %(default)s)")
    add("--time", type=values.seconds, metavar="SECONDS", help="to spend on a figure (default: by the number of ranks)")
    add("--nccl", metavar="PATH", help="the NCCL library (default: the one that pip has installed, or the system's)")


def main(arguments: argparse.Namespace) -> int:
    report, world = examination.examine(arguments.timeout)
    # Where MPI has not joined the processes, only the launcher can tell which is the first.
    started = launcher.detect()
    speaks = world.rank == 0 if world else not (started and started.rank)

    def give_up() -> None:
        _print(report, arguments)
        os._exit(1)  # the launcher ends the other ranks

    has_used_nccl = False
    if arguments.full and report["ok"]:
        from . import full

        thorough = full.Examination(report, arguments, give_up)
        thorough.run()
        has_used_nccl = thorough.has_used_nccl
    if speaks:
        _print(report, arguments)
    # A launcher ends the job at the first failure, so the rank that has the report is the one that fails.
    status = int(speaks and not report["ok"])
    if has_used_nccl:
        from ..bench import nccl

        nccl.leave(status)
    return status


def _print(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps(anonymous.without_names(report) if arguments.full else report, indent=2), flush=True)
    else:
        print(text.render(report), flush=True)
