"""Run the distributed_test.py that PyTorch installs against the backend. It needs the package expecttest.

    python -m scripts.pytorch_tests [--gpu] [PART OF A NAME...]

PyTorch's tests want a GPU for each rank. --gpu runs those that ask PyTorch's helper which GPU is theirs, and has it
answer with the same GPU to all. Without --gpu, GPUs are hidden, and tests that need one are skipped.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import inspect
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import unittest
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

from . import forking

RANKS = 3
FORK = multiprocessing.get_context("fork")
_CHOSEN_AS, _SHARES_GPU = "PYTORCH_TESTS_LIKE", "PYTORCH_TESTS_GPU"  # variables, which a spawned rank gets too
#: The tests that --gpu skips, since no backend can pass them on one GPU.
UNFIT_FOR_ONE_GPU = {
    "test_DistributedDataParallel": "it fails with gloo too (pytorch/pytorch#112277), and PyTorch 2.13 skips it",
    "test_average_parameters": "it makes a group of NCCL's",
    "test_nccl_high_priority_stream": "it makes a group of NCCL's",
}


@functools.cache
def suite() -> Any:
    """Import PyTorch's tests, which decide on import what the backend is to be asked."""
    # They ask Numba and PyTorch about the GPUs, which would start CUDA before the fork.
    sys.modules["numba"] = None  # type: ignore[assignment]
    with (
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch.dict(os.environ, BACKEND=os.environ[_CHOSEN_AS]),
    ):
        from torch.testing._internal.common_distributed import DistTestCases

        importlib.import_module("torch.testing._internal.common_cuda")
        for feature in ("plugin", "gpu", "cuda", "ddp", "subgroup"):
            DistTestCases.backend_feature[feature].add(os.environ["BACKEND"])
        tests: Any = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    tests.BACKEND = os.environ["BACKEND"]
    if os.environ[_SHARES_GPU]:
        share_one_gpu(tests)
    return tests


@functools.cache
def test_class() -> type[Any]:
    class Backend(suite().TestDistBackend, suite().DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(lambda target, **rest: forking.context().Process(target=rank, **rest))

    return Backend


def rank(*arguments: Any, **keywords: Any) -> None:
    importlib.import_module("mpigpushare.torch")  # in the rank: the package does not survive a fork
    test_class()._run(*arguments, **keywords)


def share_one_gpu(tests: Any) -> None:
    """Tell the tests, and nothing else, that each rank has a GPU, and give all of them the first."""
    import torch
    from torch.testing._internal import common_distributed

    count, set_device = torch.cuda.device_count, torch.cuda.set_device

    def device_count() -> int:
        return RANKS if sys._getframe(1).f_globals["__name__"].startswith("torch.testing.") else count()

    common_distributed.TEST_CUDA = True
    torch.cuda.device_count, torch.cuda.set_device = device_count, lambda device: set_device(0)
    tests.init_multigpu_helper = lambda size, backend: {rank: [0] for rank in range(size)}


def asks_for_its_gpu(name: str) -> bool:
    source = inspect.getsource(getattr(test_class(), name))
    return "init_multigpu_helper" in source and "_test_ddp_hook_parity" not in source  # that takes the rank's GPU


def run(name: str, parent: Connection) -> None:
    """Run one test, and send its outcome and the reason."""
    if os.environ[_SHARES_GPU] and name in UNFIT_FOR_ONE_GPU:
        parent.send(("skipped", UNFIT_FOR_ONE_GPU[name]))
        return
    os.setpgid(0, 0)  # so that it can be ended with its ranks
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        result = unittest.TestResult()
        test_class()(name).run(result)
        output.seek(0)
        if not result.wasSuccessful():
            parent.send(("failed", "".join(text for _, text in result.errors + result.failures) + output.read(3000)))
        else:
            parent.send(("skipped", result.skipped[0][1]) if result.skipped else ("passed", ""))


def outcomes(names: list[str], jobs: int, timeout: float, deadline: float) -> Iterator[tuple[str, str, str]]:
    """Yield each test's name, outcome and reason. Each has a process of its own, so that none can spoil another."""
    waiting = collections.deque(names)
    running: dict[Any, tuple[str, Any, float]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                name, (reader, writer) = waiting.popleft(), FORK.Pipe(duplex=False)
                process = FORK.Process(target=run, args=(name, writer))
                process.start()
                writer.close()
                running[reader] = name, process, time.monotonic() + timeout
            ready = wait(list(running), min(deadline, *(due for _, _, due in running.values())) - time.monotonic())
            for reader, (name, _, due) in list(running.items()):
                if reader in ready or time.monotonic() > due:
                    outcome = "failed", "it gave no result" if reader in ready else f"it took over {timeout:g} s"
                    with contextlib.suppress(EOFError):
                        outcome = reader.recv() if reader in ready else outcome
                    end(running.pop(reader)[1])
                    yield name, *outcome
    finally:
        for _, process, _ in running.values():
            end(process)
    yield from ((name, "unfinished", "it was running at the time limit") for name, _, _ in running.values())
    yield from ((name, "unfinished", "") for name in waiting)


def end(process: Any) -> None:
    """End a test and its ranks."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only the tests whose names contain one of these")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--backend", default="mpigpushare", help="another backend, to compare")
    parser.add_argument("--like", choices=("gloo", "mpi", "nccl"), help="choose the tests as PyTorch does for this one")
    parser.add_argument("--jobs", type=int, default=max(2, (os.cpu_count() or 1) // 2), help="tests at once")
    parser.add_argument("--timeout", type=float, default=300, help="seconds after which a test has failed")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="seconds for all tests")
    parser.add_argument("--verbose", action="store_true", help="name every test, and why it was skipped")
    options = parser.parse_args()
    deadline = time.monotonic() + options.time_limit

    os.environ[_CHOSEN_AS], os.environ[_SHARES_GPU] = options.like or options.backend, "1" * options.gpu
    os.environ["BACKEND"] = options.backend
    os.environ.update(WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before the fork
    if not options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    names = unittest.defaultTestLoader.getTestCaseNames(test_class())
    names = [name for name in names if any(part in name for part in options.parts or [""])]
    if options.gpu:
        names = list(filter(asks_for_its_gpu, names))

    counts = collections.Counter(passed=0, skipped=0, failed=0)
    for name, outcome, reason in outcomes(names, options.jobs, options.timeout, deadline):
        counts[outcome] += 1
        if options.verbose or outcome == "failed" or (outcome == "unfinished" and reason):
            print(outcome, name, reason, flush=True)
    print(f"PyTorch {suite().torch.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    sys.exit(counts["failed"] + counts["unfinished"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    main()
