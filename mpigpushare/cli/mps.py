"""Run a command under a private MPS daemon, so that the kernels of ranks that share a GPU overlap."""

import argparse
import os
import signal
import sys
from typing import NoReturn

from .script import FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] COMMAND [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a launcher on one node, or each rank's own command")


def main(arguments: argparse.Namespace) -> NoReturn:
    """Become the wrapper. It must be the launcher's own child, since it finds the node's other ranks by its parent."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise argparse.ArgumentError(None, "name a command, as in: mpigpushare mps mpiexec -n 4 python script.py")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which the command would inherit
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp("bash", ["bash", str(FOLDER / "with-mps.sh"), *command])
    except OSError as error:
        sys.exit(f"mpigpushare mps: cannot start bash: {error.strerror}")
