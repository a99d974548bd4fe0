"""The command line. Each command is a module with `add_arguments(parser)` and `main(arguments)`.

Importing a command initialises neither MPI nor CUDA, and its docstring's first line is its help.
"""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__

_COMMANDS = ("demo", "doctor", "bench", "run", "mps", "script")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID")
_PATIENCE = 5.0  # seconds


class _Parser(argparse.ArgumentParser):
    """Speaks once for the whole job, although every rank parses the same command line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new flag could make an abbreviation ambiguous

    def error(self, message: str) -> NoReturn:
        if _is_later_rank():
            # A launcher ends the job at the first failure: leave the first rank time to say why.
            time.sleep(_PATIENCE)
            sys.exit(2)
        self.exit(2, f"{self.prog}: error: {message}\nTry '{self.prog} --help'.\n")

    def _print_message(self, message: str, file: Any = None) -> None:
        if not _is_later_rank():
            super()._print_message(message, file)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="mpigpushare", description="Shared GPU buffers and collectives for MPI jobs.")
    parser.add_argument("--version", action="version", version=f"mpigpushare {__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    # Only the chosen command is imported, so that `run` leaves NumPy for the user's program to configure.
    chosen = [name for name in argv[:1] if name in _COMMANDS] or _COMMANDS
    modules = {name: importlib.import_module(f".{name}", __name__) for name in chosen}
    for name, module in modules.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        status: int = modules[arguments.subcommand].main(arguments)
    except argparse.ArgumentError as error:  # for flags that can only be judged together
        if arguments.subcommand == "run":  # that one is the user's program's own
            raise
        commands.choices[arguments.subcommand].error(str(error))
    return status


def _is_later_rank() -> bool:
    """Ask the launcher, since MPI has not started."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") != "0"
