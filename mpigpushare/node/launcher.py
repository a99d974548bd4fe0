"""What the launcher says about the job, and whether MPI agrees."""

import os
import re
from typing import NamedTuple

from ..errors import LaunchError


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int
    local_size: int  # 0 if the launcher does not say
    local_rank: int


def detect() -> Launcher | None:
    """Return the innermost launcher: mpirun inside a Slurm job also passes on Slurm's variables."""
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        local = _number("OMPI_COMM_WORLD_LOCAL_SIZE"), _number("OMPI_COMM_WORLD_LOCAL_RANK")
        return Launcher("Open MPI's mpirun", _number("OMPI_COMM_WORLD_RANK"), size, *local)
    if local_size := _number("MPI_LOCALNRANKS"):
        size = _number("PMI_SIZE") or local_size
        return Launcher("MPICH's mpiexec", _number("PMI_RANK"), size, local_size, _number("MPI_LOCALRANKID"))
    # Only srun sets this one. A batch script has SLURM_NTASKS too, though it is a single process.
    # So has what is typed into the shell of srun --pty, which is one task of a step that may have more.
    if (size := _number("SLURM_STEP_NUM_TASKS")) and "SLURM_PTY_PORT" not in os.environ:
        return Launcher("srun", _number("SLURM_PROCID"), size, _tasks_on_this_node(), _number("SLURM_LOCALID"))
    return None


def library() -> str:
    """Name the MPI that mpi4py has loaded, and its file."""
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps if "/libmpi." in line or "/libmpich." in line]
    return f"{name} {'.'.join(map(str, version))}" + (f" ({paths[0]})" if paths else "")


def check() -> None:
    """Refuse a job that has fallen apart into smaller worlds, where every sum would be wrong."""
    from mpi4py import MPI

    launcher, seen = detect(), MPI.COMM_WORLD.Get_size()
    if not launcher or launcher.size <= seen:
        return
    if launcher.name == "srun":
        plugin = "pmix" if MPI.get_vendor()[0] == "Open MPI" else "pmi2"
        remedy = f"Start it with srun --mpi={plugin}"
    else:
        remedy = "Start it with that library's own mpiexec, or point MPI4PY_LIBMPI at the launcher's libmpi"
    raise LaunchError(
        f"{launcher.name} started {launcher.size} ranks, but MPI sees only {seen}. mpi4py loaded {library()}. {remedy}"
    )


def _tasks_on_this_node() -> int:
    """Slurm lists the nodes' tasks as in 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    node = _number("SLURM_NODEID")
    return counts[node] if node < len(counts) else 0


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
