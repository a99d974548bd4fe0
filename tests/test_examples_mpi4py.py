"""The conjugate-gradient solver and the training example."""

import importlib.util
import re

import pytest

from tests.support import jobs

pytestmark = pytest.mark.quick(0)


def needs(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


def test_the_solver_converges_alike_on_one_rank_and_on_three(gpu_node):
    if gpu_node is jobs.REAL:
        needs("cupy")
    counts = []
    for ranks in (1, 3):
        job = jobs.run("-m", "mpigpushare", "run", "examples/cg.py", "--points", 20, ranks=ranks, node=gpu_node)
        iterations, error = re.search(rf"{ranks} ranks: (\d+) iterations, error (\S+)", job.check().stdout).groups()
        assert float(error) < 1e-9
        counts.append(int(iterations))
    assert abs(counts[0] - counts[1]) <= 1


def test_training_on_three_ranks_has_the_loss_of_one_process(gpu_node):
    needs("torch")
    node, device = (gpu_node, "cuda") if gpu_node is jobs.REAL else (None, "cpu")
    printed = jobs.run("-m", "mpi4py", "examples/train.py", "--steps", 40, ranks=3, node=node).check().stdout
    together, alone = ([*map(float, losses)] for losses in re.findall(r"loss (\S+) -> (\S+)", printed))
    assert f"3 ranks on {device}" in printed
    assert together == pytest.approx(alone, rel=1e-3)
    assert together[1] < together[0] / 2
