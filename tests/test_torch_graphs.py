"""The PyTorch backend in CUDA graphs, on a real GPU."""

import importlib.util

import pytest

from tests.support import jobs

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
    pytest.mark.quick(1),
]


def run(name):
    from tests.support import torch_graphs

    torch_graphs.run(name)


@pytest.mark.parametrize("wrapper", [[], [jobs.ROOT / "launch/with-mps.sh"]], ids=["time-sliced", "mps"])
@pytest.mark.parametrize("name", ["ddp_step", "functional_collectives", "tensor_parallelism", "generation"])
def test_a_captured_program_gives_the_same_bits(name, wrapper):
    if name == "generation" and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    jobs.call(run, name, ranks=2, node=jobs.REAL, wrapper=wrapper, timeout=300).check()
