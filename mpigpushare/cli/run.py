"""Run an mpi4py program so that its MPI calls take GPU arrays.

As under `python -m mpi4py`, an uncaught exception aborts the job, and MPI starts only when the program
imports it: until then the program can set `mpi4py.rc` or CUDA_VISIBLE_DEVICES.
"""

import argparse
import ast
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MPI = "mpi4py.MPI"
#: What libraries document for an MPI that takes GPU arrays. Without it they copy to the host themselves.
_SWITCHES = {"PYLOPS_MPI_CUDA_AWARE": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--direct] [--stats] [-rc KEY=VALUE,...] (SCRIPT | -m MODULE | -c CODE | -) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--direct", action="store_true", help="keep messages and nonblocking calls on the GPUs; all ranks need it"
    )
    parser.add_argument(
        "--stats", action="store_true", help="print a table of the MPI calls at exit; all ranks need it"
    )
    parser.add_argument(
        "-rc", type=_settings, action="extend", default=[], metavar="KEY=VALUE,...", help="set mpi4py.rc"
    )
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="run a module, with the arguments that follow")
    parser.add_argument("-c", nargs=argparse.REMAINDER, help="run a string of code, with the arguments that follow")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a file, or - for standard input, and its arguments")
    parser.set_defaults(refuse=parser.error)


def main(arguments: argparse.Namespace) -> int:
    import mpi4py
    from mpi4py.run import run_command_line, set_abort_status

    command = arguments.script
    for flag, rest, directory in (("-m", arguments.m, os.getcwd()), ("-c", arguments.c, "")):
        if rest is not None:
            command = rest and [flag, *rest, *command]
            if not sys.flags.safe_path:  # where Python would look, had it been started with that flag
                sys.path[0] = directory
    if not command:
        arguments.refuse("name a script, a module after -m, or code after -c")
    mpi4py.rc(**dict(arguments.rc))
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    take_over = functools.partial(_take_over, arguments.direct, arguments.stats)
    if _MPI in sys.modules:
        take_over()
    else:
        sys.meta_path.insert(0, _Finder(take_over))
    try:
        run_command_line(command)
    except BaseException as error:
        set_abort_status(error if isinstance(error, SystemExit | KeyboardInterrupt) else 1)
        raise
    return 0


class _Finder:
    """Finds mpi4py.MPI as usual, and has it taken over before its importer sees it."""

    def __init__(self, take_over: Callable[[], None]) -> None:
        self._take_over, self._searching = take_over, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _MPI or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_take_over(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._take_over()

        spec.loader.exec_module = execute_and_take_over
        return spec  # type: ignore[no-any-return]


def _take_over(direct: bool, stats: bool) -> None:
    from ..compat import comm, report, spawning

    comm.take_over(direct=direct)
    spawning.pass_on(["--direct"] * direct + ["--stats"] * stats)
    report.install(stats)


def _settings(text: str) -> list[tuple[str, object]]:
    settings = []
    for entry in text.split(","):
        value: Any
        key, _, value = entry.partition("=")
        if not key or not value:
            raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {entry!r}")
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
        settings.append((key, value))
    return settings
