"""The shipped batch scripts on a real Slurm, with whichever MPI this environment's mpi4py loads."""

import sys

import pytest

from tests.slurm.cluster import needs_slurm, reports, wrap
from tests.slurm.mock_mps import MockMPS
from tests.support.jobs import ROOT, is_open_mpi

pytestmark = [*needs_slurm, pytest.mark.quick(0)]
SCRIPTS = ["gpu-per-rank.sbatch", "shared-gpu.sbatch"]
AWKWARD = ["two words", "it's", 'say "hi"', "$HOME `id` *", "", "back\\slash", "--nodes=9", "a.sbatch"]

REPORT = """
import json, os, socket, sys
from mpi4py import MPI
with open(f"rank{MPI.COMM_WORLD.rank}.json", "x") as file:
    json.dump({
        "world": MPI.COMM_WORLD.allreduce(1),
        "host": socket.gethostname(),
        "arguments": sys.argv[1:],
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "pipe": os.environ.get("CUDA_MPS_PIPE_DIRECTORY"),
    }, file)
"""

ALLREDUCE = """
import numpy, mpigpushare
with mpigpushare.Group() as group:
    total = group.allreduce(numpy.full(1000, group.rank + 1))
    assert (total == group.size * (group.size + 1) // 2).all()
    print(f"<right on {group.size}, {group.node.size} here>")
"""


@pytest.mark.quick(1)
@pytest.mark.parametrize(("script", "visible"), [(SCRIPTS[0], "0,1,2,3"), (SCRIPTS[1], "0")])
def test_a_script_starts_one_world_on_two_nodes_with_its_arguments_intact(sbatch, work, script, visible):
    (work / "my script.py").write_text(REPORT)
    assert reports(sbatch("--nodes=2", script, "my script.py", *AWKWARD), work) == [
        {"world": 8, "host": host, "arguments": AWKWARD, "visible": visible, "pipe": None}
        for host in ["node1"] * 4 + ["node2"] * 4
    ]


@pytest.mark.parametrize("form", [["-m", "report"], ["-u", "report.py"]], ids=" ".join)
def test_python_options_pass_through(sbatch, work, form):
    (work / "report.py").write_text(REPORT)
    ranks = reports(sbatch("--ntasks-per-node=2", SCRIPTS[0], *form, "x"), work)
    assert [(rank["world"], rank["arguments"]) for rank in ranks] == [(2, ["x"])] * 2


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_without_arguments_gives_its_usage(sbatch, script):
    job = sbatch("", script)
    assert job.status == 2
    assert "usage:" in job.output


def failing(how):
    return f"""
import os
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    print("<failing>", flush=True)
    {how}
MPI.COMM_WORLD.recv(source=0)
"""


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("how", ["raise RuntimeError", "os.kill(os.getpid(), 9)"])
def test_one_failing_rank_ends_the_job(sbatch, script, how):
    job = sbatch("--nodes=2 --ntasks-per-node=2", script, "-c", failing(how))
    assert "<failing>" in job.output
    assert job.status != 0


@pytest.mark.quick(1)
@pytest.mark.parametrize("wrapper", ["beside", "the package's"])
def test_mps_is_one_daemon_on_each_node(wrapper, sbatch, work, tmp_path):
    if wrapper != "beside":
        (tmp_path / "my launch/with-mps.sh").unlink()
    code = REPORT + "import subprocess; subprocess.run('nvidia-cuda-mps-control', input=b'client', check=True)"
    with MockMPS(tmp_path) as mps:
        job = sbatch("--nodes=2", SCRIPTS[1], "-c", code, *AWKWARD, MPS="1", **mps.environment)
        ranks = reports(job, work)
        pipes = {daemon["host"]: daemon["pipe"] for daemon in mps.daemons()}
        assert len(set(pipes.values())) == 2
        assert [(rank["world"], rank["arguments"]) for rank in ranks] == [(8, AWKWARD)] * 8
        assert all(rank["pipe"] == pipes[rank["host"]] for rank in ranks)
        for host in pipes:
            assert mps.requests(host) == ["start", *["client"] * 4, "quit"]
        assert mps.leftovers() == []


def test_a_failure_under_mps_ends_the_job_and_its_daemons(sbatch, tmp_path):
    with MockMPS(tmp_path) as mps:
        code = failing("os._exit(3)")
        job = sbatch("--nodes=2 --ntasks-per-node=2", SCRIPTS[1], "-c", code, MPS="1", **mps.environment)
        assert job.status != 0
        assert len(mps.daemons()) == 2
        assert mps.running() == []


def test_an_mps_wrapper_that_is_named_must_exist(sbatch):
    job = sbatch("", SCRIPTS[1], "-c", "pass", MPS="1", WITH_MPS="nowhere.sh")
    assert job.status == 1
    assert "set WITH_MPS" in job.output


def test_an_allreduce_spans_the_nodes(sbatch):
    job = sbatch("--nodes=2 --ntasks-per-node=2", SCRIPTS[0], "-c", ALLREDUCE)
    assert (job.status, job.output.count("<right on 4, 2 here>")) == (0, 4), job.output


def test_mpirun_works_inside_a_batch_job(sbatch):
    job = sbatch("--ntasks=3 " + wrap(ROOT / "launch/mpirun.sh", "-n", 3, "python", "-c", ALLREDUCE), None)
    assert (job.status, job.output.count("<right on 3, 3 here>")) == (0, 3), job.output


@pytest.mark.parametrize("wrong", ["none", "the other MPI's"])
def test_the_wrong_plugin_is_a_launch_error(sbatch, wrong):
    right, other = ("pmix", "pmi2") if is_open_mpi() else ("pmi2", "pmix")
    plugin = wrong if wrong == "none" else other
    job = sbatch("--ntasks-per-node=2", SCRIPTS[0], "-c", ALLREDUCE, SLURM_MPI_TYPE=plugin)
    assert job.status != 0
    assert "<right on 1" not in job.output
    named = "LaunchError" in job.output and f"--mpi={right}" in job.output
    # Under pmix MPICH aborts by itself, before there can be a Group.
    assert named or (plugin == "pmix" and "Fatal error in internal_Init" in job.output), job.output


def test_a_lone_python_in_a_batch_job_is_fine(sbatch):
    job = sbatch("--ntasks=4 " + wrap(sys.executable, "-c", ALLREDUCE), None)
    assert (job.status, job.output.count("<right on 1, 1 here>")) == (0, 1), job.output
