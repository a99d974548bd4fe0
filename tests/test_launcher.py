"""Noticing a launcher that does not fit mpi4py's MPI."""

import json
import os
import sys

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import launcher
from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.simulated
BATCH_SCRIPT = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = {"SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_TASKS_PER_NODE": "2(x2),3", "SLURM_PROCID": "5", "SLURM_NODEID": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
MPICH = {"PMI_SIZE": "6", "PMI_RANK": "1", "MPI_LOCALNRANKS": "3"}
PALS = {"PALS_RANKID": "4", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "3"}
FOR_TORCH = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4", "MASTER_PORT": "29500"}
TORCHRUN = {**FOR_TORCH, "TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (BATCH_SCRIPT, None),
        ({**SRUN, "SLURM_PTY_PORT": "40000"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "many"}, None),
        (SRUN, ("srun", 5, 7, 3, 0)),
        ({**SRUN, "SLURM_NODEID": "1", "SLURM_LOCALID": "1"}, ("srun", 5, 7, 2, 1)),
        ({"SLURM_STEP_NUM_TASKS": "2"}, ("srun", 0, 2, 0, 0)),
        ({**SRUN, **OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, ("Open MPI's mpirun", 3, 4, 2, 1)),
        ({**SRUN, **MPICH, "MPI_LOCALRANKID": "2"}, ("MPICH's mpiexec", 1, 6, 3, 2)),
        (PALS, ("Cray's mpiexec", 4, 0, 3, 1)),
        ({**BATCH_SCRIPT, **PALS, "PMI_SIZE": "6"}, ("Cray's mpiexec", 4, 6, 3, 1)),
        ({**SRUN, "PALS_RANKID": "5", "PALS_LOCAL_RANKID": "0"}, ("srun", 5, 7, 3, 0)),
        ({**PALS, **OPEN_MPI}, ("Open MPI's mpirun", 3, 4, 2, 0)),
        ({**PALS, **TORCHRUN}, ("Cray's mpiexec", 4, 0, 3, 1)),
        ({**PALS, "PALS_LOCAL_SIZE": "1", **TORCHRUN}, ("torchrun", 2, 4, 4, 2)),
        (FOR_TORCH, None),
        (TORCHRUN, ("torchrun", 2, 4, 4, 2)),
        ({**SRUN, **TORCHRUN}, ("torchrun", 2, 4, 4, 2)),
        ({**SRUN, **FOR_TORCH}, ("srun", 5, 7, 3, 0)),
        ({**MPICH, **TORCHRUN}, ("MPICH's mpiexec", 1, 6, 3, 0)),
        ({**MPICH, "MPI_LOCALNRANKS": "1", **TORCHRUN}, ("torchrun", 2, 4, 4, 2)),
    ],
)
def test_the_innermost_launcher_is_found(monkeypatch, variables, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        found = launcher.detect()
    assert found == expected


@jobs.in_job()
def test_a_world_smaller_than_the_job_is_refused():
    from mpi4py import MPI

    plugin = "pmix" if MPI.get_vendor()[0] == "Open MPI" else "pmi2"
    cases = [
        (SRUN, 7, f"srun --mpi={plugin}"),
        ({**PALS, "PALS_RANKID": "0"}, "at least 3", "own mpiexec"),
        ({**PALS, "PALS_LOCAL_SIZE": "1"}, "at least 5", "own mpiexec"),
        (MPICH, 6, "own mpiexec"),
        (OPEN_MPI, 4, "MPI4PY_LIBMPI"),
    ]
    for variables, size, remedy in cases:
        os.environ.update(variables)
        with pytest.raises(mgs.LaunchError, match=rf"started {size} ranks, but MPI sees only 1.*libmpi.*{remedy}"):
            mgs.Group()


@jobs.in_job(env=SRUN)
def test_crays_mpich_is_sent_to_the_sites_plugin():
    from mpi4py import MPI

    MPI.Get_library_version = lambda: "MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)"
    with pytest.raises(mgs.LaunchError, match="site's default plugin: no --mpi"):
        mgs.Group()


@jobs.in_job(env=TORCHRUN)
def test_torchrun_is_refused_with_the_remedy():
    with pytest.raises(mgs.LaunchError, match=r"torchrun started 4 ranks, but MPI sees only 1.*mpiexec -n 4"):
        mgs.Group()


@jobs.in_job(env={**TORCHRUN, "RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"})
def test_one_process_under_torchrun_is_fine():
    with mgs.Group() as group:
        assert group.allreduce(np.ones(1)) == 1


@jobs.in_job(ranks=2, env=TORCHRUN)
def test_ranks_of_mpiexec_may_set_torchruns_variables():
    with mgs.Group() as group:
        assert group.allreduce(np.ones(1)) == 2


@jobs.in_job(env=BATCH_SCRIPT)
def test_a_lone_python_in_a_batch_job_is_fine():
    with mgs.Group() as group:
        assert group.allreduce(np.ones(1)) == 1


@jobs.in_job(ranks=2, env={"SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "0"})
def test_mpiexec_inside_a_step_takes_its_places_from_mpi():
    from mpi4py import MPI

    with mgs.Group() as group, mgs.Group(MPI.COMM_SELF) as alone:
        assert (group.node.rank, group.node.size, alone.size) == (MPI.COMM_WORLD.rank, 2, 1)


@jobs.in_job()
def test_importing_the_check_starts_no_mpi():
    assert launcher.detect() is None
    assert "mpi4py.MPI" not in sys.modules


def spread_two_groups(divisor, gpus):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    with mgs.Group(world.Split(world.rank // divisor % 2)) as group:
        assert len(set(group.allgather(np.array(group.device.ordinal)).tolist())) == 2
        assert sorted(world.allgather(group.device.ordinal)) == sorted([*range(gpus)] * (4 // gpus))


@pytest.mark.quick(1)
@pytest.mark.parametrize(("divisor", "gpus"), [(2, 4), (1, 4), (1, 2)])
def test_groups_of_parts_of_a_node_share_out_its_gpus(divisor, gpus):
    jobs.call(spread_two_groups, divisor, gpus, ranks=4, node=Node(gpus=gpus)).check()


@pytest.mark.parametrize("divisor", [2, 1])
def test_under_crays_mpiexec_groups_share_out_a_nodes_gpus(divisor):
    jobs.call(spread_two_groups, divisor, 4, ranks=4, node=Node(gpus=4), pals=True).check()


def test_doctor_names_crays_mpiexec():
    size = None if jobs.is_open_mpi() else 2
    report = json.loads(jobs.run("-m", "mpigpushare", "doctor", "--json", ranks=2, pals=True).check().stdout)
    assert report["ok"] and report["launcher"] == {"name": "Cray's mpiexec", "size": size}
    text = jobs.run("-m", "mpigpushare", "doctor", ranks=2, pals=True).check().stdout
    assert text.count(f"launcher: Cray's mpiexec, job size {size or 'not told'}\n") == 1
