"""The benchmark's flags. They are all checked before MPI starts."""

import argparse
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...arrays import dtypes
from .. import values
from .cases import COLLECTIVES, DTYPES, GIB, IN_PLACE, KIB, MIB, MODES, OPS, REDUCTIONS
from .steps import SETS, STEPS

VARIANTS = ("shared", "ordinary", "new", "temporary", "plan", "graph", "comm")
PEERS = ("staged", "mpi", "nccl", "symm-one-shot", "symm-two-shot", "two-level")
EXTRAS = ("copy", "table", "memory")
STANDARD_OUTPUT = "-"
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB}


class _StoreGiven(argparse.Action):
    """Stores a flag's value, and notes in `given` that it is not the default."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.given = (*namespace.given, self.dest)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(given=())

    def add_list(flag: str, known: Sequence[str], default: str, what: str, *, may_be_empty: bool) -> None:
        text = f"{what}: {', '.join(known)}, all{', none' if may_be_empty else ''} (default {default})"
        add(flag, action=_StoreGiven, type=_names(known, may_be_empty), default=default, metavar="LIST", help=text)

    add = parser.add_argument_group("what to measure (a LIST has commas)").add_argument
    add_list("--collectives", COLLECTIVES, "allreduce", "collectives", may_be_empty=False)
    add(
        "--sizes",
        type=sizes,
        default="4K,256K,16M,256M",
        metavar="LIST",
        help="bytes per rank, each a size or a sweep FROM:TO[:FACTOR] (default %(default)s)",
    )
    add_list("--dtypes", DTYPES, "float32", "element types", may_be_empty=False)
    add("--op", choices=tuple(OPS), default="sum", help="the reduction (default sum)")
    add_list("--places", ("out", "in"), "out", "out of place or in place", may_be_empty=False)
    add_list("--modes", MODES, "all", "modes, of which host arrays have only alone", may_be_empty=False)
    add_list("--variants", VARIANTS, "shared,ordinary,plan", "ways to call mpigpushare", may_be_empty=True)
    add_list("--peers", PEERS, "staged,mpi", "what to compare with", may_be_empty=True)
    add_list("--extras", EXTRAS, "all", "copy bandwidth, table time, own memory", may_be_empty=True)
    add(
        "--steps",
        type=_steps,
        nargs="?",
        const="all",
        default="none",
        metavar="LIST",
        help=f"time steps of real programs instead: {', '.join(STEPS)}, or the sets {', '.join(SETS)} (no LIST: all)",
    )

    add = parser.add_argument_group("how").add_argument
    add("--library", choices=("auto", "numpy", "cupy", "torch"), default="auto", help="whose arrays")
    add("--time", type=values.seconds, default=0.1, metavar="SECONDS", help="to spend on a figure (default 0.1)")
    add("--wait", choices=("auto", "kernel", "stream"), default="auto", help="the Groups' wait (default auto)")
    add("--timeout", type=values.seconds, default=60.0, metavar="SECONDS", help="the Groups' timeout (default 60)")
    add("--copy-size", type=_size, default="1G", metavar="SIZE", help="for the copy bandwidth (default 1G)")
    add("--cuda-aware", action="store_true", help="give GPU arrays to the MPI whatever it says of itself")
    add("--nccl", default="libnccl.so.2", metavar="PATH", help="the NCCL library (default %(default)s)")

    add = parser.add_argument_group("output").add_argument
    add("--label", default="", help="tells this run's columns from other runs' in a report")
    add("--json", nargs="?", const=STANDARD_OUTPUT, metavar="FILE", help="write JSON (no FILE: print it)")
    add("--plot", metavar="FILE", help="draw a chart, as .png, .svg or .pdf")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a bar (default: on a terminal)")
    add("--report", nargs="+", metavar="FILE", help="merge JSON files into tables")


def settle(arguments: argparse.Namespace) -> None:
    """Give the flags that were left out the defaults that they have beside --steps."""
    if not arguments.steps:
        return
    if not {"collectives", "variants"} & set(arguments.given):
        arguments.collectives = []
        if "extras" not in arguments.given:
            arguments.extras = []
    if "peers" not in arguments.given:
        arguments.peers = [*arguments.peers, "nccl"]


def check(arguments: argparse.Namespace) -> None:
    """Refuse what would otherwise fail after the measuring."""
    if problem := _output_problem(arguments) or _input_problem(arguments):
        raise argparse.ArgumentError(None, problem)


def _output_problem(arguments: argparse.Namespace) -> str | None:
    if arguments.report and arguments.json:
        return "--report prints Markdown, and takes no --json"
    for path in filter(None, (arguments.json, arguments.plot)):
        folder = os.path.dirname(path) or "."
        if path != STANDARD_OUTPUT and (os.path.isdir(path) or not os.access(folder, os.W_OK)):
            return f"cannot write {path}"
    if arguments.plot and not arguments.plot.endswith((".png", ".svg", ".pdf")):
        return "--plot needs a name that ends in .png, .svg or .pdf"
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        return "--plot needs matplotlib: install mpigpushare with the plot extra"
    return None


def _input_problem(arguments: argparse.Namespace) -> str | None:
    if arguments.library in ("cupy", "torch") and not importlib.util.find_spec(arguments.library):
        return f"--library {arguments.library} is not installed"
    if "bfloat16" in arguments.dtypes and not importlib.util.find_spec("ml_dtypes"):
        return "checking bfloat16 results needs ml_dtypes: pip install ml_dtypes"
    if arguments.places == ["in"] and not set(arguments.collectives) & set(IN_PLACE):
        return f"only {', '.join(IN_PLACE)} are measured in place"
    if set(arguments.collectives) & set(REDUCTIONS):
        for dtype in arguments.dtypes:
            if dtypes.BY_NAME[dtype].kind not in OPS[arguments.op]:
                return f"--op {arguments.op} does not apply to {dtype}"
    return None


def _names(known: Sequence[str], may_be_empty: bool) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if text == "all":
            return list(known)
        if text == "none" and may_be_empty:
            return []
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of: {', '.join(known)}")
        return list(dict.fromkeys(names))

    return parse


def _steps(text: str) -> list[str]:
    names = _names((*STEPS, *SETS), may_be_empty=True)(text)
    return list(dict.fromkeys(step for name in names for step in SETS.get(name, [name])))


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([kmg]?)(?:i?b)?", text.lower())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512, 4K, 16M or 1G")
    return int(match[1]) * _UNITS[match[2]]


def sizes(text: str) -> list[int]:
    found: set[int] = set()
    for item in text.split(","):
        numbers = [_size(part) for part in item.split(":")]
        size, last = numbers[0], numbers[:2][-1]
        factor = numbers[2] if len(numbers) > 2 else 2
        if len(numbers) > 3 or last < size or factor < 2:
            raise argparse.ArgumentTypeError(f"{item!r} is not a rising sweep such as 1K:64M or 1K:64M:4")
        while size <= last:
            found.add(size)
            size *= factor
    return sorted(found)
