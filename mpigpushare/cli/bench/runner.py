"""One run: every contender on every case and step, mpigpushare first, with the results saved as they come."""

import argparse
import contextlib
import functools
import itertools
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Iterator

from mpi4py import MPI

from ... import __version__
from ...errors import summarize
from ...group import Group
from .. import libraries
from . import (
    console,
    machine,
    mpi_calls,
    nccl,
    plot,
    step_timing,
    steps,
    symmetric,
    timing,
    two_level,
    variants,
)
from .cases import IN_PLACE, REDUCTIONS, Case, format_size
from .checking import Checker
from .options import PEERS, STANDARD_OUTPUT
from .results import TIME_SLICED, BenchRun, Row, Skip
from .rig import FailedElsewhereError, Rig, TimedCall, Trial, UnavailableError, nothing
from .workloads import WARM_UP_CALLS

_CONTENDERS: dict[str, Callable[[Rig, Case], contextlib.AbstractContextManager[Trial]]] = {
    "shared": functools.partial(variants.with_out, shared=True),
    "ordinary": functools.partial(variants.with_out, shared=False),
    "new": functools.partial(variants.without_out, fresh=False),
    "temporary": functools.partial(variants.without_out, fresh=True),
    "plan": functools.partial(variants.planned, captured=False),
    "graph": functools.partial(variants.planned, captured=True),
    "comm": variants.drop_in,
    "staged": mpi_calls.staged,
    "mpi": mpi_calls.direct,
    "nccl": nccl.trial,
    "symm-one-shot": functools.partial(symmetric.trial, algorithm="one_shot"),
    "symm-two-shot": functools.partial(symmetric.trial, algorithm="two_shot"),
    "two-level": two_level.trial,
}
_NEVER_TORN_DOWN = {"nccl", "symm-one-shot", "symm-two-shot"}
_TEARDOWN_SECONDS = 20


def main(arguments: argparse.Namespace) -> int:
    world = MPI.COMM_WORLD
    try:
        on_host = arguments.library == "numpy"
        with Group(device=None if on_host else "auto", timeout=arguments.timeout, wait=arguments.wait) as group:
            library = libraries.load(arguments.library, group.device)
            names, devices = zip(*world.allgather((library.name, bool(library.device))), strict=True)
            if arguments.library not in ("auto", *names) or len(set(devices)) > 1:
                raise argparse.ArgumentError(None, "not every rank has a GPU; try --library numpy")
            rig = Rig(group, library, arguments)
            may_hang = bool(rig.gpu and _NEVER_TORN_DOWN & set(arguments.peers))
            with rig.cleanup:
                run = _Runner(rig).run()
                if may_hang:
                    signal.alarm(_TEARDOWN_SECONDS)  # the results are out already
    except argparse.ArgumentError:
        raise
    except Exception:
        if world.size == 1:
            raise
        traceback.print_exc()
        world.Abort(1)  # the other ranks would wait for this one for ever
    wrong = any(row.wrong and not row.peer for rows in (run.rows, run.steps) for row in rows)
    failed = wrong or any(skip.failed for skip in run.skipped)
    if may_hang:
        nccl.leave(failed)
    return int(failed)


class _Runner:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._arguments, self._checker = rig, rig.arguments, Checker(rig)
        text = sys.stderr if rig.arguments.json == STANDARD_OUTPUT else sys.stdout
        self._console = console.Console(text if rig.rank == 0 else None, rig.arguments.progress)
        self._modes = rig.arguments.modes if rig.gpu else ["alone"]
        self._run = BenchRun(
            version=__version__,
            command=shlex.join(["mpigpushare", *sys.argv[1:]]),
            environment={},
            label=rig.arguments.label,
            library=rig.library.name,
            machine=machine.describe(rig),
            wait=rig.arguments.wait,
        )

    def run(self) -> BenchRun:
        arguments, run, say = self._arguments, self._run, self._console.say
        say(f"# mpigpushare {run.version}: {run.machine}; {run.library}; {run.machine.mpi}")
        self._measure_extras()
        for line in run.figures():
            say(f"# {line}")
        work = [*self._work(arguments.variants, [steps.OURS]), *self._work(arguments.peers, arguments.peers)]
        for done, (what, measure) in enumerate(work):
            self._console.show_progress(done, len(work), what)
            measure()
            self._save()
        self._console.end_progress()
        run.complete = True
        self._save()
        if self._rig.rank == 0:
            if arguments.json == STANDARD_OUTPUT:
                print(run.to_json(), flush=True)
            if arguments.plot:
                plot.draw([run], arguments.plot)
        self._rig.comm.Barrier()
        return run

    def _work(self, on_cases: list[str], on_steps: list[str]) -> Iterator[tuple[str, TimedCall]]:
        """Give each measurement of some contenders, with its description."""
        for name, case in itertools.product(on_cases, self._cases()):
            yield f"{name} {case.collective} {format_size(case.size)}", functools.partial(self._measure, name, case)
        chosen, time_sliced = self._arguments, self._run.machine.placement == TIME_SLICED
        for name in on_steps:
            for step, size in steps.schedule(name, chosen.steps, chosen.sizes, time_sliced=time_sliced):
                yield f"{name} {step} {format_size(size)}", functools.partial(self._measure_step, name, step, size)

    def _cases(self) -> Iterator[Case]:
        chosen = self._arguments
        product = itertools.product(chosen.collectives, chosen.dtypes, chosen.places, chosen.sizes)
        for collective, dtype, place, size in product:
            if place == "out" or collective in IN_PLACE:
                op = chosen.op if collective in REDUCTIONS else None
                yield Case(collective, dtype, op, size, place == "in", self._rig.comm.size)

    def _measure_extras(self) -> None:
        rig, run, wanted = self._rig, self._run, self._arguments.extras
        if "memory" in wanted:
            with self._attempt("memory"):
                run.own_memory_mib = machine.own_memory(rig, self._checker)
        if "table" in wanted:
            with self._attempt("table"):
                run.table_ms = machine.table_time(rig)
        if "copy" in wanted:
            run.copy_gbps = machine.copy_bandwidth(rig)
        if "after-kernel" in self._modes and self._arguments.collectives:
            rig.small_kernel()
            rig.wait()
            run.kernel_step_us = timing.measure(rig, "after-kernel", nothing).seconds * 1e6

    def _measure(self, name: str, case: Case) -> None:
        rig, peer = self._rig, name in PEERS
        with self._attempt(name), contextlib.ExitStack() as stack:
            trial = rig.together(lambda: stack.enter_context(_CONTENDERS[name](rig, case)))
            self._checker.fill(case, trial.source, seed=0, any_order=peer)
            timing.mean(rig, trial.call, 1 if peer else WARM_UP_CALLS)
            timings = [timing.measure(rig, mode, trial.call, blocking=trial.blocking) for mode in self._modes]
            wrong = self._checker.count_wrong(case, trial, any_order=peer)
            del trial
            for mode, timed in zip(self._modes, timings, strict=True):
                self._run.rows.append(self._row(name, case, mode, timed, wrong))
                self._console.say_under(console.HEADING, console.format_row(self._run.rows[-1]))
        if not peer:
            rig.reset()

    def _measure_step(self, name: str, step: str, size: int) -> None:
        who = f"step {step}" if name == steps.OURS else name
        if any(skip.failed and skip.name == who for skip in self._run.skipped):
            return  # each further size could take the whole timeout
        with self._attempt(who):
            self._run.steps.append(step_timing.measure(self._rig, self._checker, name, step, size))
            self._console.say_under(console.STEP_HEADING, console.format_step(self._run.steps[-1]))
        if name == steps.OURS:
            self._rig.reset()

    @contextlib.contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        """Note a refusal or a failure that ends a measurement on every rank, and go on."""
        mine = None
        try:
            yield
        except FailedElsewhereError:
            pass
        except UnavailableError as error:
            mine = Skip(name, str(error), failed=False)
        except Exception as error:
            mine = Skip(name, summarize(error).partition("\n")[0], failed=name not in PEERS)
            if mine.failed and not any(skip.failed and skip.name == name for skip in self._run.skipped):
                traceback.print_exc()
        for skip in filter(None, self._rig.comm.allgather(mine)):
            if skip not in self._run.skipped:
                self._run.skipped.append(skip)
                self._console.say(f"# {name} {'FAILED' if skip.failed else 'is unavailable'}: {skip.reason}")

    def _row(self, name: str, case: Case, mode: str, timed: timing.Timing, wrong: int) -> Row:
        bandwidth, copy = case.nbytes / timed.seconds / 1e9, self._run.copy_gbps
        on_one_gpu = self._run.machine.gpus == 1
        return Row(
            name=name,
            peer=name in PEERS,
            collective=case.collective,
            dtype=case.dtype,
            op=case.op,
            size=case.size,
            in_place=case.in_place,
            mode=mode,
            time_us=timed.seconds * 1e6,
            cpu_us=timed.cpu_seconds * 1e6 if mode == "queued" else None,
            algorithm_gbps=bandwidth,
            bus_gbps=bandwidth * case.bus_factor,
            copy_share=case.moved_bytes / timed.seconds / 1e9 / copy if copy and on_one_gpu else None,
            calls=timed.calls,
            wrong=wrong,
        )

    def _save(self) -> None:
        settings = ("MPIGPUSHARE_", "NCCL_")
        self._run.environment = {name: value for name, value in os.environ.items() if name.startswith(settings)}
        if self._rig.rank == 0 and self._arguments.json not in (None, STANDARD_OUTPUT):
            self._run.save(self._arguments.json)
