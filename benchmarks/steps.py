"""Time the steps that have targets, each in turns with its rivals: mpirun -n 4 python -m benchmarks.steps [NAMES]

The arrays, the peers, the check and most steps are those of `mpigpushare bench`. Only what the release has
too is taken from there, so that this also times the release.
"""

import argparse
import contextlib
import faulthandler
import functools
import importlib.util
import os
import statistics
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.cli import libraries, values
from mpigpushare.cli.bench import comm_workloads, machine, message_workloads, nccl, options, step_peers, timing
from mpigpushare.cli.bench import workloads as collective_workloads
from mpigpushare.cli.bench.cases import KIB, MIB, Case
from mpigpushare.cli.bench.checking import Checker
from mpigpushare.cli.bench.rig import FailedElsewhereError, Rig, TimedCall, UnavailableError
from mpigpushare.cli.bench.workloads import Setting, Workload

from . import particles, rows, workloads
from .rows import OURS, Row

WORLD = MPI.COMM_WORLD
PACKAGE = os.path.dirname(os.path.realpath(mgs.__file__))
BLOCKS = 7  # of each contender
WARM_UP_CALLS = 6  # made twice; the second time sizes the blocks
GRACE_SECONDS = 30  # beyond the Groups' timeout, before a row counts as hung

Maker = Callable[[Setting], Workload]
_BENCH: dict[str, Maker] = {**collective_workloads.WORKLOADS, **message_workloads.WORKLOADS, **comm_workloads.WORKLOADS}


class Step(NamedTuple):
    make: Maker
    rivals: dict[str, Maker]  # a peer of the bench's; or "kept", "plan" and "comm", for a step of our own; or "by-hand"
    size: int | None = None  # if it has only one
    on_host: bool = False
    through: str = "group"  # or "comm", or "direct"


def _beside(make: Maker, *peers: str) -> Step:
    return Step(make, dict.fromkeys(peers, make))


# They run in this order. Other libraries come last, so that their imports and threads disturb no other step.
STEPS = {
    "compute": Step(_BENCH["compute"], {}),
    "kept": _beside(_BENCH["repeated"], "nccl", "staged", "two-level"),
    "new-result": Step(workloads.returning, {}),
    "new-length": _beside(_BENCH["new-length"], "nccl"),
    "temporary": _beside(_BENCH["temporary"], "nccl"),
    "new-counts": _beside(_BENCH["new-counts"], "nccl"),
    "halo": _beside(_BENCH["halo"], "nccl", "mpi"),
    "halo-temporary": _beside(_BENCH["halo-temporary"], "nccl", "mpi"),
    "halo-requests": Step(_BENCH["halo-requests"], {"nccl": _BENCH["halo"], "mpi": _BENCH["halo"]}),
    "halo-plan": Step(_BENCH["halo-plan"], {}),
    "started": Step(_BENCH["started"], {"kept": _BENCH["repeated"]}),
    "plan": Step(workloads.planned, {}),
    "captured": Step(
        workloads.captured(_BENCH["repeated"]),
        {"plan": workloads.captured(workloads.planned), "nccl": workloads.captured(_BENCH["repeated"])},
    ),
    "list": _beside(workloads.listed, "nccl"),
    "huge": _beside(_BENCH["repeated"], "nccl")._replace(size=256 * MIB),
    "particles": Step(particles.in_one_call, {"by-hand": particles.by_hand}, 768 * KIB),
    "comm-halo": Step(_BENCH["comm-halo"], {"staged": _BENCH["halo"]}, through="comm"),
    "direct-halo": Step(_BENCH["comm-halo"], {"mpi": _BENCH["halo"], "comm": _BENCH["comm-halo"]}, through="direct"),
    "direct-persistent": _beside(workloads.persistent_halo, "mpi", "comm")._replace(through="direct"),
    "comm-allreduce": Step(_BENCH["direct-allreduce"], {"kept": _BENCH["repeated"]}, through="comm"),
    "direct-iallreduce": Step(_BENCH["direct-iallreduce"], {"comm": _BENCH["direct-allreduce"]}, through="direct"),
    "object-allreduce": Step(workloads.returning, {"comm": _BENCH["direct-allreduce"]}, 16 * MIB, through="comm"),
    "object-bcast": Step(
        functools.partial(workloads.broadcast, as_object=True),
        {"comm": functools.partial(workloads.broadcast, as_object=False)},
        16 * MIB,
        through="comm",
    ),
    "numpy-allreduce": Step(_BENCH["new-length"], {"mpi": _BENCH["new-length"]}, 4 * KIB, on_host=True),
    "numpy-requests": Step(
        workloads.halo_of_new_lengths, {"mpi": workloads.halo_of_new_lengths}, 4 * KIB, on_host=True
    ),
    "torch": Step(workloads.on_torch, {"kept": _BENCH["repeated"]}),
    "numba": Step(workloads.on_numba, {"kept": _BENCH["repeated"]}),
    "jax": Step(workloads.between_jitted, {}),
}


def say(line: object) -> None:
    if WORLD.rank == 0:
        print(line, flush=True)


class Harness:
    """Times steps on one Group, with CuPy's arrays or NumPy's. All ranks call each method alike."""

    def __init__(self, arguments: argparse.Namespace, cleanup: contextlib.ExitStack, *, on_host: bool) -> None:
        group = mgs.Group(device=None if on_host else "auto", timeout=arguments.timeout)
        library = libraries.load("cupy" if importlib.util.find_spec("cupy") else "numpy", group.device)
        self.rig = Rig(group, library, arguments)
        cleanup.enter_context(self.rig.cleanup).enter_context(group)
        self._checker, self._machine, self._on_host = Checker(self.rig), machine.describe(self.rig), on_host
        say(f"# {self._machine}; {self._machine.mpi}")
        self._rivals = {"kept", "plan", "comm", "staged", "by-hand"}
        self._comms = functools.cache(lambda kind: mgs.Comm(WORLD.Dup(), direct=kind == "direct"))
        if on_host or arguments.cuda_aware:
            self._rivals.add("mpi")
        if self._machine.nodes > 1:
            self._rivals.add("two-level")
        elif arguments.nccl and self.rig.gpu:
            try:
                say(f"# NCCL {nccl.version(nccl.connection(self.rig)[0])}")
                self._rivals.add("nccl")
            except UnavailableError as error:
                say(f"# NCCL is unavailable: {error}")

    def run(self, name: str, size: int) -> Row:
        """Return a step's row, with the error if it has raised on any rank, or raise UnavailableError."""
        if not (self._on_host or self.rig.gpu):
            raise UnavailableError("it needs a GPU and CuPy")
        row, error = Row(name, size, self._machine, PACKAGE), None
        try:
            with contextlib.ExitStack() as stack:
                self._measure(row, stack)
        except UnavailableError:
            raise
        except FailedElsewhereError:
            pass
        except Exception as raised:
            error = f"rank {WORLD.rank}: {type(raised).__name__}: {raised}".partition("\n")[0]
            print(traceback.format_exc(), end="", file=sys.stderr, flush=True)
        row.error = "; ".join(filter(None, WORLD.allgather(error))) or None
        self.rig.reset()
        return row

    def _measure(self, row: Row, stack: contextlib.ExitStack) -> None:
        step, case = STEPS[row.step], Case("allreduce", "float32", "sum", row.size, True, WORLD.size)
        makers = {OURS: step.make} | {name: make for name, make in step.rivals.items() if name in self._rivals}
        made = {
            name: self.rig.together(functools.partial(self._prepare, name, step, make, case, stack))
            for name, make in makers.items()
        }
        for name, blocks in self._time_in_turns({name: workload for name, (_, workload) in made.items()}).items():
            slowest = rows.of_slowest(WORLD, blocks)
            row.time_us[name], row.spread[name] = 1e6 * statistics.median(slowest), rows.spread_of(slowest)
        row.wrong = [name for name, (setting, workload) in made.items() if self._count_wrong(setting, workload)]

    def _prepare(
        self, name: str, step: Step, make: Maker, case: Case, stack: contextlib.ExitStack
    ) -> tuple[Setting, Workload]:
        contender: Any = self.rig.group
        if name in step_peers.PEERS:
            is_plain = make in (workloads.halo_of_new_lengths, workloads.persistent_halo)  # it calls mpi4py itself
            contender = WORLD if is_plain else step_peers.PEERS[name](self.rig, case, stack)
        elif name == "comm" or (name == OURS and step.through != "group"):
            contender = self._comms(step.through if name == OURS else name)
        setting = Setting(self.rig, case, contender, stack)
        self._fill(setting, seed=0)
        return setting, make(setting)

    def _time_in_turns(self, contenders: dict[str, Workload]) -> dict[str, list[float]]:
        """Return the seconds of each one's step on this rank, in each of its blocks."""
        counts = {name: self._warm_up(workload) for name, workload in contenders.items()}
        blocks: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(BLOCKS):
            for name, workload in contenders.items():
                blocks[name].append(self.rig.together(functools.partial(self._block, workload.call, counts[name])))
        return blocks

    def _warm_up(self, workload: Workload) -> int:
        """Return how many calls a block may have, within the time and with no length or counts used twice."""
        timing.mean(self.rig, workload.call, WARM_UP_CALLS)
        count = self.rig.arguments.time / BLOCKS / timing.mean(self.rig, workload.call, WARM_UP_CALLS).seconds
        if workload.distinct:
            count = min(count, (workload.distinct - 2 * WARM_UP_CALLS) // BLOCKS - 1)
        return max(1, int(count))

    def _block(self, call: TimedCall, count: int) -> float:
        """Return the mean seconds of some steps, after one that brings the ranks together."""
        wait = self.rig.quick_wait
        call()
        wait()
        start = perf_counter()
        for _ in range(count):
            call()
            wait()
        seconds = perf_counter() - start
        self.rig.wait()  # unlike the quick one, it raises the stream's error
        return seconds / count

    def _count_wrong(self, setting: Setting, workload: Workload) -> int:
        """Take one more step on new data, and compare every element."""
        inputs = self.rig.together(lambda: self._fill(setting, seed=1))
        self.rig.together(workload.before_check)
        result = self.rig.together(workload.call)
        return self._checker.count_differences(workload.expected(result, [2 * pattern for pattern in inputs]))

    def _fill(self, setting: Setting, seed: int) -> list[Any]:
        is_peer = setting.contender is not self.rig.group  # which adds in an order of its own
        return self._checker.fill(setting.case, setting.address(setting.x), seed=seed, any_order=is_peer)


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description="Time the steps that have targets.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(STEPS)}")
    add("--sizes", type=options.sizes, default="4K,256K,16M", help="bytes per rank (default %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the rows, for benchmarks.report")
    add("--nccl", metavar="PATH", help="time this NCCL library too, on one host")
    add("--cuda-aware", action="store_true", help="time the MPI on GPU arrays too; it must take them")
    add("--time", type=values.seconds, default=0.07, help="seconds for each figure (default %(default)s)")
    add("--timeout", type=values.seconds, default=10.0, help="the Groups' timeout (default %(default)s)")
    parser.set_defaults(wait="auto")
    arguments = parser.parse_args(words)
    chosen = {name for word in arguments.names for name in word.split(",")} or set(STEPS)
    if unknown := chosen - set(STEPS):
        parser.error(f"there is no step {', '.join(sorted(unknown))}; the steps are {', '.join(STEPS)}")
    if arguments.sizes[0] < KIB:
        parser.error("a size must be at least 1K")
    if arguments.json and not os.access(arguments.json.parent, os.W_OK):
        parser.error(f"cannot write {arguments.json}")
    arguments.names = [name for name in STEPS if name in chosen]
    return arguments


def run(arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> list[Row]:
    harness = functools.cache(functools.partial(Harness, arguments, cleanup))
    done: list[Row] = []
    for name in arguments.names:
        step = STEPS[name]
        for size in [step.size] if step.size else arguments.sizes:
            # A peer has no deadline of its own.
            faulthandler.dump_traceback_later(arguments.timeout + GRACE_SECONDS, exit=True)
            try:
                done.append(row := harness(on_host=step.on_host).run(name, size))
            except UnavailableError as error:
                say(f"# {name} is unavailable: {error}")
                break
            say(row)
            if arguments.json and WORLD.rank == 0:
                rows.save(done, arguments.json)
            if row.error:
                break  # each further size could take the whole timeout
    return done


def main(words: list[str] | None = None) -> int:
    arguments, start = parse(words), perf_counter()
    say(f"# {', '.join(sorted(set(WORLD.allgather(PACKAGE))))}; in brackets, our time over the rival's")
    with contextlib.ExitStack() as cleanup:
        try:
            failed = sum(bool(row.failure) for row in run(arguments, cleanup))
        except Exception:
            traceback.print_exc()
            WORLD.Abort(1)  # the other ranks would wait for this one
        say(f"# {failed} failed, in {perf_counter() - start:.1f} s")
    if arguments.nccl:
        nccl.leave(int(failed > 0))
    faulthandler.cancel_dump_traceback_later()
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
