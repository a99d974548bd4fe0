"""The examples, each of which checks its own result."""

import ast
import runpy

import numpy as np
import pytest

from mpigpushare.cuda import compiler
from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.quick(1)
EXAMPLES = jobs.ROOT / "examples"


def run(name, **options):
    return jobs.run(EXAMPLES / name, **options).check().stdout


@pytest.mark.simulated
@pytest.mark.parametrize(("ranks", "node"), [(1, None), (2, None), (4, Node(gpus=2))])
def test_halo(ranks, node):
    assert run("halo.py", ranks=ranks, node=node).count("steps are right") == ranks


def test_halo_on_one_gpu(gpu_node):
    assert run("halo.py", ranks=3, node=gpu_node).count("steps are right") == 3


def test_producer_consumer(gpu_node):
    assert run("producer_consumer.py", ranks=3, node=gpu_node).count("batches is right") == 2


@pytest.mark.real
def test_own_kernel():
    assert run("own_kernel.py", ranks=3, node=jobs.REAL).count("ranks is right") == 3


def own_kernel_emulated():
    """The simulated node runs no CUDA source, so its arrays do what the kernel would, at the same addresses."""
    import cupy

    def spread(grid, block, arguments):
        pointers, ranks, out, length = arguments
        assert grid[0] * block[0] >= length
        memories = (cupy.cuda.UnownedMemory(int(each), 4 * length, None, out.device.id) for each in pointers.get())
        arrays = [cupy.ndarray(length, np.float32, cupy.cuda.MemoryPointer(memory, 0)) for memory in memories]
        stacked = cupy.stack(arrays[:ranks])
        out[...] = stacked.max(axis=0) - stacked.min(axis=0)

    cupy.RawKernel = lambda source, name: spread
    runpy.run_path(str(EXAMPLES / "own_kernel.py"))


@pytest.mark.simulated
def test_own_kernel_emulated():
    assert jobs.call(own_kernel_emulated, ranks=3, node=Node(gpus=2)).check().stdout.count("ranks is right") == 3


def test_own_kernel_compiles():
    nodes = ast.walk(ast.parse((EXAMPLES / "own_kernel.py").read_text()))
    (source,) = (node.value for node in nodes if isinstance(node, ast.Constant) and "__global__" in str(node.value))
    assert b"spread" in compiler.compile_source(source, "sm_90", [])


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["producer_consumer.py", "own_kernel.py"])
def test_an_example_that_needs_a_gpu_says_so(name):
    result = jobs.run(EXAMPLES / name, node=Node(), visible=[""])
    assert result.returncode
    assert "this example needs a GPU" in result.stderr


@pytest.mark.quick(0)
def test_shared_weights(gpu_node):
    """PyTorch cannot use a simulated GPU, so there the weights lie in host memory."""
    pytest.importorskip("torch")
    output = run("shared_weights.py", ranks=4, node=gpu_node if gpu_node is jobs.REAL else None)
    assert "4 ranks hold 64 MiB of weights instead of 256 MiB" in output
    assert "every rank's answer is right" in output


def test_conjugate_gradients_in_a_graph(gpu_node):
    assert (
        "iterations, error" in jobs.run(EXAMPLES / "cg_graph.py", "--points", 24, ranks=3, node=gpu_node).check().stdout
    )
