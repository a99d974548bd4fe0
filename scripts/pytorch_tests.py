"""Run the distributed_test.py that PyTorch installs against the backend. It needs the package expecttest.

    python -m scripts.pytorch_tests [--gpu] [PART OF A NAME...]

PyTorch's tests want a GPU for each rank. --gpu runs those that ask PyTorch's helper which GPU is theirs, and has it
answer with the same GPU to all. Without --gpu, GPUs are hidden, and tests that need one are skipped.
"""

import argparse
import collections
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import unittest
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

RANKS = 3
FORK = multiprocessing.get_context("fork")  # a spawned rank would import PyTorch again, for every test


@functools.cache
def suite() -> Any:
    """Import PyTorch's tests, which decide on import what the backend is to be asked."""
    # They ask Numba and PyTorch about the GPUs, which would start CUDA before the fork.
    sys.modules["numba"] = None  # type: ignore[assignment]
    with mock.patch("torch.cuda.is_available", return_value=False):
        from torch.testing._internal.common_distributed import DistTestCases

        importlib.import_module("torch.testing._internal.common_cuda")
        for feature in ("plugin", "gpu", "cuda", "ddp", "subgroup"):
            DistTestCases.backend_feature[feature].add(os.environ["BACKEND"])
        return importlib.import_module("torch.testing._internal.distributed.distributed_test")


@functools.cache
def test_class() -> type[Any]:
    class Backend(suite().TestDistBackend, suite().DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(FORK.Process)

        @classmethod
        def _run(cls, *arguments: Any, **keywords: Any) -> None:
            importlib.import_module("mpigpushare.torch")  # in the rank: the package does not survive a fork
            super()._run(*arguments, **keywords)

    return Backend


def share_one_gpu() -> None:
    """Tell the tests, and nothing else, that each rank has a GPU, and give all of them the first."""
    import torch
    from torch.testing._internal import common_distributed

    count, set_device = torch.cuda.device_count, torch.cuda.set_device

    def device_count() -> int:
        return RANKS if sys._getframe(1).f_globals["__name__"].startswith("torch.testing.") else count()

    common_distributed.TEST_CUDA = True
    torch.cuda.device_count, torch.cuda.set_device = device_count, lambda device: set_device(0)
    suite().init_multigpu_helper = lambda size, backend: {rank: [0] for rank in range(size)}


def asks_for_its_gpu(name: str) -> bool:
    return "init_multigpu_helper" in inspect.getsource(getattr(test_class(), name))


def run(name: str, parent: Connection) -> None:
    """Run one test, and send its outcome and the reason."""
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


def outcomes(names: list[str], jobs: int) -> Iterator[tuple[str, str, str]]:
    """Yield each test's name, outcome and reason. Each has a process of its own, so that none can spoil another."""
    waiting, running = collections.deque(names), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name, (reader, writer) = waiting.popleft(), FORK.Pipe(duplex=False)
            process = FORK.Process(target=run, args=(name, writer))
            process.start()
            writer.close()
            running[reader] = name, process
        ready = wait(list(running))
        for reader in [each for each in running if each in ready]:
            name, process = running.pop(reader)
            try:
                outcome = reader.recv()
            except EOFError:
                outcome = None
            process.join()
            yield name, *(outcome or ("failed", f"its process ended with status {process.exitcode}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only the tests whose names contain one of these")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--backend", default="mpigpushare", help="another backend, to compare")
    parser.add_argument("--like", choices=("gloo", "mpi", "nccl"), help="choose the tests as PyTorch does for this one")
    parser.add_argument("--jobs", type=int, default=max(2, (os.cpu_count() or 1) // 2), help="tests at once")
    parser.add_argument("--verbose", action="store_true", help="name every test, and why it was skipped")
    options = parser.parse_args()

    os.environ["BACKEND"] = options.like or options.backend
    os.environ.update(WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before the fork
    if not options.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    names = unittest.defaultTestLoader.getTestCaseNames(test_class())
    os.environ["BACKEND"] = suite().BACKEND = options.backend
    names = [name for name in names if any(part in name for part in options.parts or [""])]
    if options.gpu:
        names = list(filter(asks_for_its_gpu, names))
        share_one_gpu()

    counts = collections.Counter(passed=0, skipped=0, failed=0)
    for name, outcome, reason in outcomes(names, options.jobs):
        counts[outcome] += 1
        if options.verbose or outcome == "failed":
            print(outcome, name, reason, flush=True)
    print(f"PyTorch {suite().torch.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    sys.exit(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    main()
