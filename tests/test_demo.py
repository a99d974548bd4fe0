"""`mpigpushare demo`, and the command line around it."""

import sys

import pytest

import mpigpushare
from mpigpushare import cli
from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.quick(0)
DEMO = ("-m", "mpigpushare", "demo")
CORRECT = "Correct: every rank has the same bits"


@pytest.mark.quick(1)
def test_without_a_gpu():
    output = jobs.run(*DEMO, ranks=3).check().stdout
    assert "3 ranks, with NumPy arrays, since there is no GPU" in output
    assert all(f"table[{rank}] holds {100 + rank}, in the memory of the host" in output for rank in range(3))
    assert output.count(CORRECT) == 1


def test_across_nodes_it_expects_each_node_to_reduce_its_own_ranks():
    output = jobs.run(*DEMO, ranks=4, hosts=(2, 2)).check().stdout
    assert f"{CORRECT} as NumPy's sum of each node's ranks, and then of the nodes" in output


def test_without_a_launcher():
    output = jobs.run(*DEMO).check().stdout
    assert "mpiexec -n 4 mpigpushare demo" in output
    assert CORRECT in output


@pytest.mark.quick(1)
def test_on_a_gpu(gpu_node):
    output = jobs.run(*DEMO, ranks=2, node=gpu_node).check().stdout
    assert "arrays on the GPU" in output
    assert "table[1] holds 101" in output
    assert "of the host" not in output
    assert CORRECT in output


def demo_without_libraries():
    sys.modules.update(cupy=None, torch=None)
    assert cli.main(["demo"]) == 0


@pytest.mark.simulated
def test_a_gpu_without_a_library_for_it():
    output = jobs.call(demo_without_libraries, ranks=2, node=Node()).check().stdout
    assert "NumPy arrays, since neither CuPy nor PyTorch" in output
    assert CORRECT in output


def test_version():
    output = jobs.run("-m", "mpigpushare", "--version", ranks=2).check().stdout
    assert output == f"mpigpushare {mpigpushare.__version__}\n"


def test_a_bad_flag_is_reported_once():
    result = jobs.run(*DEMO, "--fast", ranks=3)
    assert result.returncode == 2
    assert result.stderr.count("unrecognized arguments: --fast") == 1


@jobs.in_job()
def test_importing_the_commands_starts_neither_mpi_nor_cuda():
    from mpigpushare.cli import bench, demo, doctor, run  # noqa: F401

    assert not {"mpi4py.MPI", "cuda.bindings.driver", "cupy", "torch"} & set(sys.modules)


def repeat_a_call_on_host_arrays():
    import numpy as np

    import mpigpushare as mgs

    with mgs.Group() as group:
        x = np.ones(4)
        group.allreduce(x, out=x)
        assert not group._membership.gpu.in_use()


def test_asking_whether_host_memory_is_pinned_needs_no_context(gpu_node):
    jobs.call(repeat_a_call_on_host_arrays, ranks=1, node=gpu_node).check()
