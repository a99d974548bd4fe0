"""Time every public call through each interface, and name the worst gaps: mpirun -n 3 python -m benchmarks.interfaces

It has no targets. Its sizes are ones that nothing was tuned to.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare import columns
from mpigpushare.cli import values
from mpigpushare.cli.bench import options, reference
from mpigpushare.cli.bench.cases import COLLECTIVES, REDUCTIONS, Case
from mpigpushare.cli.bench.rig import TimedCall, UnavailableError

from . import array_libraries as libraries
from . import interface_calls as calls
from .array_libraries import Arrays
from .interface_calls import AFTER, BEFORE, MESSAGES, RANK, SIZE, Binder, Wanted
from .rows import of_slowest

WORLD = MPI.COMM_WORLD
BLOCKS, WARM_UP_CALLS, GAPS = 5, 4, 12
#: Microseconds by size, call and interface.
Times = dict[tuple[int, str, str], float]


class Interface(NamedTuple):
    bind: Binder
    through: str = "group"  # or "mpi", "comm", "direct" or "backend"
    #: Without one, CuPy's; or NumPy's if there is no GPU.
    library: Callable[[mgs.Device | None], Arrays] | None = None


# Other libraries come last, since a second calling thread makes plans wait on the CPU.
INTERFACES = {
    "group": Interface(calls.ordinary),
    "new": Interface(calls.returning),
    "start": Interface(calls.started),
    "plan": Interface(calls.planned),
    "graph": Interface(calls.captured, library=libraries.of_cupy),
    "numpy": Interface(calls.ordinary, library=libraries.of_numpy),
    "mpi": Interface(calls.by_communicator, "mpi", libraries.of_numpy),
    "comm": Interface(calls.by_communicator, "comm"),
    "direct": Interface(calls.nonblocking, "direct"),
    "numba": Interface(calls.ordinary, library=libraries.of_numba),
    "torch": Interface(calls.ordinary, library=libraries.of_torch),
    "backend": Interface(calls.by_backend, "backend", libraries.of_torch),
    "jax": Interface(calls.returning, library=libraries.of_jax),
    "jit": Interface(calls.jitted, library=libraries.of_jax),
}


def say(*lines: str) -> None:
    if RANK == 0:
        print(*lines, sep="\n", flush=True)


def microseconds(step: TimedCall, seconds: float) -> float:
    """Return a rank's median over some blocks of steps, on the slowest rank."""

    def mean(count: int) -> float:
        WORLD.Barrier()
        start = perf_counter()
        for _ in range(count):
            step()
        return (perf_counter() - start) / count

    mean(WARM_UP_CALLS)
    count = max(1, int(seconds / BLOCKS / WORLD.allreduce(mean(2), MPI.MAX)))
    return 1e6 * statistics.median(of_slowest(WORLD, [mean(count) for _ in range(BLOCKS)]))


def time_call(maker: Any, bind: Binder, arrays: Arrays, name: str, size: int, seconds: float) -> float | None:
    """Time a call and the wait for its result, and check one more. A maximum can be repeated in place."""
    op = "max" if name in REDUCTIONS else None
    case = Case("allreduce" if name in MESSAGES else name, "float32", op, size, False, SIZE)
    inputs = reference.patterns(case, 0, any_order=False)
    x, out = arrays.put(np.resize(inputs[RANK], case.shapes[0])), arrays.put(np.zeros(case.shapes[1], "float32"))
    with contextlib.ExitStack() as stack:
        if not (call := bind(maker, Wanted(name, case, x, out, stack))):
            return None
        found = microseconds(lambda: arrays.wait(call()), seconds)
        arrays.wait(result := call())
    if case.receives(RANK):
        stretches = (
            [(inputs[BEFORE], case.count)] if name in MESSAGES else reference.expected(case, inputs, RANK, [0] * SIZE)
        )
        if not np.array_equal(arrays.get(result).ravel(), np.concatenate([np.resize(*each) for each in stretches])):
            raise AssertionError(f"rank {RANK}'s result of {name} of {size} bytes is wrong")
    return found


@contextlib.contextmanager
def maker_of_calls(through: str, group: mgs.Group) -> Iterator[Any]:
    if through == "backend":
        libraries.load("mpigpushare.torch")
        (dist := libraries.load("torch.distributed")).init_process_group("mpigpushare")
        yield dist
        dist.destroy_process_group()
    elif through in ("comm", "direct"):
        yield (comm := mgs.Comm(WORLD.Dup(), direct=through == "direct"))
        comm.Free()
    else:
        yield group if through == "group" else WORLD


def time_interface(title: str, group: mgs.Group, arguments: argparse.Namespace) -> Times:
    bind, through, library = INTERFACES[title]
    arrays, times = (library or (libraries.of_cupy if group.device else libraries.of_numpy))(group.device), Times()
    with maker_of_calls(through, group) as maker:
        for size in arguments.sizes:
            for name in arguments.calls:
                if (found := time_call(maker, bind, arrays, name, size, arguments.time)) is not None:
                    times[size, name, title] = found
    return times


def time_other_calls(group: mgs.Group, new_group: Callable[[], mgs.Group], seconds: float) -> list[list[str]]:
    """Return a row for each call that moves no array."""
    x = group.empty(1000, "float32")
    others: dict[str, TimedCall] = {
        "barrier": group.barrier,
        "fence": group.fence,
        "notify, wait": lambda: (group.notify(AFTER), group.wait(BEFORE)),  # type: ignore[func-returns-value]
        "empty": lambda: group.empty(1000, "float32"),
        "share, close": lambda: group.share(x).close(),
        "export, release": lambda: group.export(x).release(),
        "plan, close": lambda: group.plan("allreduce", x, out=x).close(),
        "trim": group.trim,
        "split, close": lambda: (group.split(0) or group).close(),
        "Group, close": lambda: new_group().close(),
    }
    if group.device:
        others["event, record"] = lambda: group.event().record()
    return [[name, f"{microseconds(call, seconds):,.0f}"] for name, call in others.items()]


def report(times: Times) -> None:
    names, titles = list(dict.fromkeys(key[1] for key in times)), list(dict.fromkeys(key[2] for key in times))
    for size in dict.fromkeys(key[0] for key in times):
        rows = [
            [name, *(f"{times[key]:,.0f}" if (key := (size, name, title)) in times else "" for title in titles)]
            for name in names
        ]
        say("", *columns.lines([[f"{size:,} bytes", *titles], *rows], "<" + ">" * len(titles)))
    gaps = [
        (found / base, size, name, title)
        for (size, name, title), found in times.items()
        if title not in ("group", "mpi") and (base := times.get((size, name, "mpi" if title == "numpy" else "group")))
    ]
    rows = [[f"{ratio:.1f}x", name, f"{size:,} bytes", title] for ratio, size, name, title in sorted(gaps)[::-1][:GAPS]]
    say("", "The worst gaps: to `group`, or of `numpy` to `mpi`", *columns.lines(rows, "><>"))


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    add, names = parser.add_argument, (*COLLECTIVES, *MESSAGES)
    add("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES), help="by default all")
    add("--calls", nargs="+", choices=names, default=names, help="by default all")
    add("--sizes", type=options.sizes, default="5100,5600300", help="bytes per rank (default %(default)s)")
    add("--time", type=values.seconds, default=0.02, help="seconds for each figure (default %(default)s)")
    add("--timeout", type=values.seconds, default=30.0, help="the Groups' timeout (default %(default)s)")
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> None:
    arguments, times = parse(words), Times()
    new_group = functools.partial(mgs.Group, timeout=arguments.timeout)
    with new_group() as group:
        if group.device:
            group.device.use()
        say(f"Microseconds on the slowest of {SIZE} ranks, on {group.device or 'the CPUs'}", "")
        say(*columns.lines(time_other_calls(group, new_group, arguments.time), "<>"))
    for title in (title for title in INTERFACES if title in arguments.interfaces):
        with new_group() as group:  # one that has seen another library's arrays would follow its stream
            try:
                times |= (found := time_interface(title, group, arguments))
                say(f"{title}: {' '.join(f'{each:.0f}' for each in found.values())}")  # a later one may end the job
            except UnavailableError as error:
                say(f"{title} is unavailable: {error}")
    report(times)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        WORLD.Abort(1)  # the other ranks would wait for this one
