"""What the launcher says about the job."""

import os
import re
from typing import NamedTuple

SRUN, TORCHRUN = "srun", "torchrun"


class Launcher(NamedTuple):
    """A launcher, and the place that it has given this process."""

    name: str
    rank: int
    size: int  # 0 if the launcher does not say
    local_size: int  # 0 if the launcher does not say
    local_rank: int


def detect() -> Launcher | None:
    """Return the innermost launcher: mpirun inside a Slurm job also passes on Slurm's variables."""
    mpiexec, torchrun = _mpiexec(), _torchrun()
    # A program under mpiexec may set torchrun's variables itself. The real one runs once a node, and starts several.
    if mpiexec and not (torchrun and mpiexec.local_size == 1 < torchrun.local_size):
        return mpiexec
    return torchrun or _srun()


def allotted_gpus() -> int:
    """Return how many GPUs Slurm says that this job has on this node, or 0."""
    return _number("SLURM_GPUS_ON_NODE")


def _mpiexec() -> Launcher | None:
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        local = _number("OMPI_COMM_WORLD_LOCAL_SIZE"), _number("OMPI_COMM_WORLD_LOCAL_RANK")
        return Launcher("Open MPI's mpirun", _number("OMPI_COMM_WORLD_RANK"), size, *local)
    if local_size := _number("MPI_LOCALNRANKS"):
        size = _number("PMI_SIZE") or local_size
        return Launcher("MPICH's mpiexec", _number("PMI_RANK"), size, local_size, _number("MPI_LOCALRANKID"))
    # Not PALS_RANKID, which srun sets too on a Cray. Only with Cray's own PMI is there a PMI_SIZE.
    if local_size := _number("PALS_LOCAL_SIZE"):
        local = local_size, _number("PALS_LOCAL_RANKID")
        return Launcher("Cray's mpiexec", _number("PALS_RANKID"), _number("PMI_SIZE"), *local)
    return None


def _torchrun() -> Launcher | None:
    # RANK and WORLD_SIZE alone prove nothing: programs set them for torch.distributed under any launcher.
    if "TORCHELASTIC_RUN_ID" in os.environ and (size := _number("WORLD_SIZE")):
        return Launcher(TORCHRUN, _number("RANK"), size, _number("LOCAL_WORLD_SIZE"), _number("LOCAL_RANK"))
    return None


def _srun() -> Launcher | None:
    # Only srun sets this one. A batch script has SLURM_NTASKS too, though it is a single process.
    # So has what is typed into the shell of srun --pty, which is one task of a step that may have more.
    if (size := _number("SLURM_STEP_NUM_TASKS")) and "SLURM_PTY_PORT" not in os.environ:
        return Launcher(SRUN, _number("SLURM_PROCID"), size, _tasks_on_this_node(), _number("SLURM_LOCALID"))
    return None


def _tasks_on_this_node() -> int:
    """Count this node's tasks, from a list such as 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    node = _number("SLURM_NODEID")
    return counts[node] if node < len(counts) else 0


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
