"""Run an mpi4py program so that its MPI calls take GPU arrays, or with --nccl a PyTorch program on shared GPUs.

As under `python -m mpi4py`, an uncaught exception aborts the job, and MPI starts only when the program
imports it: until then the program can set `mpi4py.rc` or CUDA_VISIBLE_DEVICES.
"""

import argparse
import ast
import contextlib
import os
import shutil
import sys
from types import ModuleType
from typing import Any

from ..node import launcher
from .imports import after_import

_MPI = "mpi4py.MPI"
#: What libraries document for an MPI that takes GPU arrays. Without it they copy to the host themselves.
_SWITCHES = {"PYLOPS_MPI_CUDA_AWARE": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--direct] [--stats] [--nccl] [-rc KEY=VALUE,...] "
        "(SCRIPT | -m MODULE | -c CODE | -) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--direct", action="store_true", help="keep messages and nonblocking calls on the GPUs; all ranks need it"
    )
    parser.add_argument(
        "--stats", action="store_true", help="print a table of the MPI calls at exit; all ranks need it"
    )
    parser.add_argument(
        "--nccl",
        action="store_true",
        help='serve PyTorch\'s "nccl" groups, and fold the ranks onto the GPUs that exist',
    )
    parser.add_argument(
        "-rc", type=_settings, action="extend", default=[], metavar="KEY=VALUE,...", help="set mpi4py.rc"
    )
    parser.add_argument("-m", nargs=argparse.REMAINDER, help="run a module, with the arguments that follow")
    parser.add_argument("-c", nargs=argparse.REMAINDER, help="run a string of code, with the arguments that follow")
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        help="a file, a Python command on PATH, or - for standard input; and its arguments",
    )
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
    if arguments.nccl and _is_torchrun(command):
        arguments.refuse(
            "--nccl would not reach the ranks; use: torchrun [OPTION ...] -m mpigpushare run --nccl SCRIPT"
        )
    if command is arguments.script and (found := _on_path(command[0])):
        if not _is_python(found):
            arguments.refuse(f"{found} is not a Python script; name its module after -m")
        command = [found, *command[1:]]
    mpi4py.rc(**dict(arguments.rc))
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    after_import(_MPI, lambda module: _take_over(arguments.direct, arguments.stats))
    if arguments.nccl:
        _set_torchrun_variables()
        after_import("torch", _serve_nccl)
    try:
        run_command_line(command)
    except BaseException as error:
        set_abort_status(error if isinstance(error, SystemExit | KeyboardInterrupt) else 1)
        raise
    return 0


def _on_path(script: str) -> str | None:
    """Return the command on PATH of this name, unless the name is one that Python can run."""
    if script == "-" or os.path.isfile(script) or os.path.isfile(os.path.join(script, "__main__.py")):
        return None
    return shutil.which(script)


def _is_python(path: str) -> bool:
    """Where the interpreter's path is long or has spaces, pip names it on the second line, after #!/bin/sh."""
    with open(path, "rb") as file:
        first, second = file.readline(4096), file.readline(4096)
    return first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))


def _is_torchrun(command: list[str]) -> bool:
    return os.path.basename(command[0]) == "torchrun" or command[:2] == ["-m", "torch.distributed.run"]


def _set_torchrun_variables() -> None:
    """Under mpiexec or srun, tell a rank its place as torchrun does."""
    if not (started := launcher.detect()):
        return
    os.environ.setdefault("RANK", str(started.rank))
    os.environ.setdefault("LOCAL_RANK", str(started.local_rank))
    for name, size in (("WORLD_SIZE", started.size), ("LOCAL_WORLD_SIZE", started.local_size)):
        if size:
            os.environ.setdefault(name, str(size))


def _serve_nccl(torch: ModuleType) -> None:
    from ..torch import as_nccl

    as_nccl.install()
    for name, amend in as_nccl.AFTER_IMPORT.items():
        after_import(name, amend)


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
