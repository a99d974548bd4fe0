"""Starting the ranks, and ending them if a case fails or hangs."""

import argparse
import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from .. import forking
from . import rank
from .results import Case, Result, Step, result


def _stop_at(deadline: float) -> None:
    """Break the ranks' barrier. None has GPU work in flight there, so this is safe under MPS, as a kill is not."""
    if time.monotonic() > deadline:
        raise threading.BrokenBarrierError


class Job:
    """Times cases. The ranks are replaced after a failure."""

    def __init__(self, options: argparse.Namespace, deadline: float) -> None:
        self.device_name = "no device"
        self._options = options
        self._deadline = deadline

    def results(self, cases: list[Case]) -> Iterator[Result]:
        cases = list(cases)
        while cases and time.monotonic() < self._deadline:
            with self._ranks(cases) as ranks:
                yield from self._until_failure(cases, ranks)
        yield from (result(case, []) | {"failure": "not run"} for case in cases)

    def _until_failure(self, cases: list[Case], ranks: list[Connection]) -> Iterator[Result]:
        """Take cases off the list, up to and including the first that fails."""
        named = False
        while cases:
            case = cases.pop(0)
            steps: list[list[Step]] = []
            try:
                if not named:
                    self.device_name, named = self._receive(ranks)[0], True
                while len(steps) < case.warm_up + self._options.steps:
                    steps.append(self._receive(ranks))
            except (EOFError, TimeoutError) as error:
                why = str(error) or ("failed" if time.monotonic() < self._deadline else "out of time")
                yield result(case, steps) | {"failure": why}
                return
            yield result(case, steps)

    def _receive(self, ranks: list[Connection]) -> list[Any]:
        """Return the next message of each rank."""
        messages: dict[Any, Any] = {}
        while waiting := [each for each in ranks if each not in messages]:
            if not (ready := wait(waiting, self._options.timeout)):
                raise TimeoutError("hung")
            messages |= {each: each.recv() for each in waiting if each in ready}
        return [messages[each] for each in ranks]

    @contextlib.contextmanager
    def _ranks(self, cases: list[Case]) -> Iterator[list[Connection]]:
        context, processes, readers = forking.context(), [], []
        barrier = context.Barrier(self._options.ranks, functools.partial(_stop_at, self._deadline))
        with tempfile.TemporaryDirectory() as folder:
            try:
                for number in range(self._options.ranks):
                    reader, writer = context.Pipe(duplex=False)
                    arguments = (number, cases, self._options, folder, barrier, writer)
                    process = context.Process(target=rank.main, args=arguments)
                    process.start()
                    writer.close()
                    processes.append(process)
                    readers.append(reader)
                yield readers
                patience = time.monotonic() + 3
                for process in processes:
                    process.join(max(0, patience - time.monotonic()))
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join()
