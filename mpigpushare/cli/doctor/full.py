"""--full: every collective and message on every route, checked against NumPy and timed. Importing this starts MPI."""

import argparse
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from ...algorithms import choice
from ...arrays import dtypes
from ...collectives.kinds import kind_of
from ...errors import summarize
from ...group import Group
from ..bench import nccl, timing
from ..bench.cases import Case, format_size
from ..bench.checking import Checker
from ..bench.rig import FailedElsewhereError, Trial, UnavailableError
from ..bench.workloads import WARM_UP_CALLS
from . import calls, findings, trials
from .arenas import DTYPE, PRIVATE, ArenaRig
from .findings import DEFAULT, HOST_ARRAYS, NCCL
from .problems import Report

#: The settings that may give GPU arrays another route than the default.
_SETTINGS = (
    "wait=stream",
    "wait=kernel",
    "MPIGPUSHARE_EXECUTORS=all",
    "MPIGPUSHARE_EXECUTORS=gpu",
    "MPIGPUSHARE_EXECUTORS=one",
    "MPIGPUSHARE_FLAGS=host",
    "MPIGPUSHARE_ROUTE=host",
)
_SECONDS_PER_RANK, _MOST_SECONDS = 0.02, 0.16  # for a figure, of which there are some hundreds

_Contender = Callable[[ArenaRig, str, Case], contextlib.AbstractContextManager[Trial]]


class Examination:
    """Adds `full` to a report. All ranks take part, and get the same."""

    def __init__(self, report: Report, arguments: argparse.Namespace, give_up: Callable[[], None]) -> None:
        """The first rank calls `give_up`, on another thread, if the ranks are stuck where no deadline can end it."""
        self._report, self._give_up, self._started = report, give_up, time.monotonic()
        self._comm = MPI.COMM_WORLD.Dup()  # ranks that fail may leave a rig's messages unmatched
        self._options = argparse.Namespace(
            time=arguments.time or min(_SECONDS_PER_RANK * self._comm.size, _MOST_SECONDS),
            timeout=arguments.timeout,
            wait="auto",
            nccl=arguments.nccl or nccl.installed(),
        )
        self._sizes: list[int] = arguments.sizes
        self._most_elements = self._sizes[-1] // DTYPE.itemsize + 2 * self._comm.size
        self._routes: list[dict[str, Any]] = []
        self._placements: dict[str, choice.Placement | None] = {}
        self._doing = ""
        self._alarm: threading.Timer | None = None
        #: NCCL is never torn down, so the process must then leave without its destructors.
        self.has_used_nccl = False
        report["full"] = {"sizes": self._sizes, "routes": self._routes, "nccl": None}

    def run(self) -> None:
        on_gpus = bool(self._report["allreduce"]["gpu"])
        if on_gpus:
            # What the user has set stays: it may be what keeps the node from hanging.
            for name in (DEFAULT, *_SETTINGS):
                if os.environ.get(name.partition("=")[0], "").lower() in ("", "auto"):
                    self._examine(name, self._try_ours)
        self._examine(HOST_ARRAYS, self._try_ours)
        if on_gpus:
            self._examine(NCCL, self._try_nccl)
        if self._alarm:
            self._alarm.cancel()
        self._comm.Free()
        self._conclude()

    def _conclude(self) -> None:
        findings.conclude(self._report, time.monotonic() - self._started)

    def _examine(self, name: str, work: Callable[[ArenaRig, dict[str, Any]], None]) -> None:
        """A failure ends a route, since each further call could take the whole timeout."""
        route: dict[str, Any] = {"name": name, "checks": 0, "wrong": [], "time_us": {}}
        route |= dict.fromkeys(("algorithms", "same_as", "unavailable", "error"))
        self._routes.append(route)
        self._begin("its set-up")
        if self._comm.rank == 0:
            print(f"Trying {name} ...", file=sys.stderr, flush=True)
        mine = None
        try:
            with self._group(name) as group:
                rig = ArenaRig(group, self._options)
                with rig.cleanup:
                    work(rig, route)
                    self._begin("its end")
        except FailedElsewhereError:
            pass
        except UnavailableError as error:
            route["unavailable"] = str(error)
        except Exception as error:
            mine = f"{self._doing} failed on rank {self._comm.rank}: {summarize(error)}"
            print(f"{name}: {mine}", file=sys.stderr, flush=True)  # the other ranks may never get to hear of it
        errors = [each for each in self._comm.allgather(mine) if each]
        route["error"] = min(errors, key=lambda each: "PeerFailedError" in each, default=None)

    @contextlib.contextmanager
    def _group(self, name: str) -> Iterator[Group]:
        """A Group reads its settings when it is made."""
        variable, _, value = name.partition("=")
        options: dict[str, Any] = {"device": None} if name == HOST_ARRAYS else {}
        with contextlib.ExitStack() as stack:
            if variable == "wait":
                options["wait"] = value
            elif value:
                os.environ[variable] = value
                stack.callback(os.environ.pop, variable)
            yield stack.enter_context(Group(timeout=self._options.timeout, **options))

    def _try_ours(self, rig: ArenaRig, route: dict[str, Any]) -> None:
        if rig.gpu and not self._is_new(rig, route):
            return
        checker, mapped = self._equip(rig), rig.memory
        rig.allocate(PRIVATE, self._most_elements)
        if rig.gpu:
            rig.can_allocate("vmm", self._most_elements)  # if not, the routes have shown why
        for name, size in itertools.product(calls.NAMES, self._sizes):
            self._try(rig, checker, route, calls.ordinary, name, size, timed=True)
        # One element more for each rank, so that pieces are unaligned and have tails.
        odd_sizes = sorted({self._sizes[end] + rig.comm.size * DTYPE.itemsize for end in (0, -1)})
        for name, size in itertools.product(calls.WITH_PLANS, odd_sizes):
            self._try(rig, checker, route, calls.planned, name, size)
        for kind in [kind for kind in rig.arenas if kind != mapped]:
            rig.memory = kind
            for name, size in itertools.product(calls.NAMES, odd_sizes):
                self._try(rig, checker, route, calls.ordinary, name, size)
        if route["name"] == DEFAULT:
            rig.memory = mapped
            self._try_chain(rig, checker, route)

    def _try_chain(self, rig: ArenaRig, checker: Checker, route: dict[str, Any]) -> None:
        """Between GPUs a scan has an algorithm of its own, but only for arrays that grow with the ranks."""
        placement, size = self._placements[DEFAULT], rig.comm.size * self._sizes[-1]
        kind = kind_of("scan", dtypes.of(DTYPE), "sum", None, rig.comm.size)
        is_chained = placement and rig.group.node is rig.group and choice.takes_chain(placement, kind, size)
        if is_chained and rig.can_allocate(rig.memory, size // DTYPE.itemsize):
            self._try(rig, checker, route, calls.ordinary, "scan", size)

    def _try_nccl(self, rig: ArenaRig, route: dict[str, Any]) -> None:
        library, _ = nccl.connection(rig)
        self.has_used_nccl, self._report["full"]["nccl"] = True, nccl.version(library)
        checker = self._equip(rig)
        for name, size in itertools.product(calls.IN_NCCL, self._sizes):
            with contextlib.suppress(UnavailableError):  # older releases lack some
                self._try(rig, checker, route, calls.by_nccl, name, size, timed=True)

    def _is_new(self, rig: ArenaRig, route: dict[str, Any]) -> bool:
        """Say whether the settings have led to another placement than all before, on some node."""

        def place() -> Any:
            with rig.group._engine.node.session():
                return rig.group._engine.node.set_up_gpus().placement

        placement = rig.together(place)
        route["algorithms"] = trials.algorithms(rig.group._membership, placement)
        for name, earlier in self._placements.items():
            if all(rig.comm.allgather(placement == earlier)):
                route["same_as"] = name
                return False
        self._placements[route["name"]] = placement
        return True

    def _equip(self, rig: ArenaRig) -> Checker:
        rig.allocate(rig.memory, self._most_elements)
        return Checker(rig, pinned=False)  # the driver may refuse to pin

    def _try(
        self,
        rig: ArenaRig,
        checker: Checker,
        route: dict[str, Any],
        contender: _Contender,
        name: str,
        size: int,
        *,
        timed: bool = False,
    ) -> None:
        case, is_peer = calls.case_of(name, size, rig.comm.size), contender is calls.by_nccl
        what = (
            f"{'a plan of ' if contender is calls.planned else ''}{name} of {format_size(size)} in {rig.memory} memory"
        )
        self._begin(what)
        with contextlib.ExitStack() as stack:
            trial = rig.together(lambda: stack.enter_context(contender(rig, name, case)))
            if timed:
                rig.together(lambda: checker.fill(case, trial.source, seed=0, any_order=is_peer))
                timing.mean(rig, trial.call, 1 if is_peer else WARM_UP_CALLS)
                seconds = timing.measure(rig, "alone", trial.call).seconds
                route["time_us"].setdefault(name, []).append(round(seconds * 1e6, 1))
            if wrong := checker.count_wrong(case, trial, any_order=is_peer):
                route["wrong"].append({"what": what, "elements": wrong})
            route["checks"] += 1

    def _begin(self, what: str) -> None:
        """Allow a step twice the timeout, so that a Group's own deadline comes first."""
        self._doing = what
        if self._alarm:
            self._alarm.cancel()
        if self._comm.rank == 0:
            self._alarm = threading.Timer(2 * (self._options.timeout + self._options.time), self._abandon)
            self._alarm.daemon = True
            self._alarm.start()

    def _abandon(self) -> None:
        self._routes[-1]["error"] = f"{self._doing} hung, so nothing after it was tried"
        self._conclude()
        self._give_up()
