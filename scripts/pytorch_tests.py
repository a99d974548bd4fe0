"""Run the distributed_test.py that PyTorch installs against the backend. It needs the package expecttest.

    python -m scripts.pytorch_tests [--gpu] [PART OF A NAME...]

PyTorch's tests want a GPU for each rank. --gpu runs those that ask PyTorch's helper which GPU is theirs, and has it
answer with the same GPU to all. Without --gpu, GPUs are hidden, and tests that need one are skipped.
"""

import argparse
import collections
import concurrent.futures
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import unittest
from typing import Any
from unittest import mock

RANKS = 3
FORK = multiprocessing.get_context("fork")  # a spawned rank would import PyTorch again, for every test


@functools.cache
def suite() -> Any:
    """Import PyTorch's tests, which decide on import what the backend is to be asked."""
    with mock.patch("torch.cuda.is_available", return_value=False):  # or they might start CUDA, before the fork
        from torch.testing._internal.common_distributed import DistTestCases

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


def run(name: str) -> tuple[str, str]:
    """Run one test, and return its outcome and the reason."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        result = unittest.TestResult()
        test_class()(name).run(result)
        output.seek(0)
        if not result.wasSuccessful():
            return "failed", "".join(text for _, text in result.errors + result.failures) + output.read()[-2000:]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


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
    with concurrent.futures.ProcessPoolExecutor(options.jobs, FORK) as pool:
        running = {pool.submit(run, name): name for name in names}
        for future in concurrent.futures.as_completed(running):
            outcome, reason = future.result()
            counts[outcome] += 1
            if options.verbose or outcome == "failed":
                print(outcome, running[future], reason, flush=True)
    print(f"PyTorch {suite().torch.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    sys.exit(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    main()
