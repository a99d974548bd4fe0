"""Time collectives beside what you could use instead, or report on earlier runs."""

import argparse

from . import options
from .options import add_arguments

__all__ = ["add_arguments", "main"]


def main(arguments: argparse.Namespace) -> int:
    options.check(arguments)
    options.settle(arguments)
    if arguments.report:
        from . import report

        return report.main(arguments)
    from . import runner  # starts MPI

    return runner.main(arguments)
