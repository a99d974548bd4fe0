"""A program sees the same under this backend as under NCCL; and on the CPU, as under gloo where that agrees."""

import importlib.util
import json

import pytest

from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
RANKS = 3


def observe(device, folder, *backends, **how):
    code = f"from tests.support import torch_observer; torch_observer.main(*{(device, str(folder), *backends)!r})"
    jobs.run("-m", "mpi4py", "-c", code, ranks=RANKS, **how).check()


def observations(folder, backend):
    seen = [json.loads((folder / f"{backend}-{rank}.json").read_text()) for rank in range(RANKS)]
    return {f"{what} (rank {rank})": value for rank in range(RANKS) for what, value in seen[rank].items()}


@pytest.mark.quick(0)
def test_against_gloo(tmp_path):
    observe("cpu", tmp_path, "gloo", "mpigpushare")
    assert observations(tmp_path, "mpigpushare") == observations(tmp_path, "gloo") != {}


@pytest.mark.real
@pytest.mark.parametrize("wrapper", [[], [jobs.ROOT / "launch/with-mps.sh"]], ids=["time-sliced", "mps"])
def test_against_nccl(tmp_path, wrapper):
    observe("cuda", tmp_path, "nccl", node=jobs.REAL)
    observe("cuda", tmp_path, "mpigpushare", node=jobs.REAL, wrapper=wrapper)
    assert observations(tmp_path, "mpigpushare") == observations(tmp_path, "nccl") != {}
