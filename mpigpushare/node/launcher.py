"""What the launcher says about the job, and whether MPI agrees."""

import os
from typing import NamedTuple

from ..errors import LaunchError


class Launcher(NamedTuple):
    name: str
    size: int
    local_size: int | None


def detect() -> Launcher | None:
    """Return the innermost launcher: mpirun inside a Slurm job also passes on Slurm's variables."""
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        return Launcher("Open MPI's mpirun", size, _number("OMPI_COMM_WORLD_LOCAL_SIZE"))
    if local_size := _number("MPI_LOCALNRANKS"):
        return Launcher("MPICH's mpiexec", _number("PMI_SIZE") or local_size, local_size)
    # Only srun sets this one. A batch script has SLURM_NTASKS too, though it is a single process.
    if size := _number("SLURM_STEP_NUM_TASKS"):
        nodes = _number("SLURM_STEP_NUM_NODES") or 1
        return Launcher("srun", size, size // nodes)
    return None


def library() -> str:
    """Name the MPI that mpi4py has loaded, and its file."""
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps if "/libmpi." in line or "/libmpich." in line]
    return f"{name} {'.'.join(map(str, version))}" + (f" ({paths[0]})" if paths else "")


def check() -> None:
    """Refuse a job that has fallen apart into worlds of one rank each, where every sum would be wrong."""
    from mpi4py import MPI

    launcher = detect()
    if not launcher or launcher.size == 1 or MPI.COMM_WORLD.Get_size() > 1:
        return
    if launcher.name == "srun":
        plugin = "pmix" if MPI.get_vendor()[0] == "Open MPI" else "pmi2"
        remedy = f"Start it with srun --mpi={plugin}"
    else:
        remedy = "Start it with that library's own mpiexec, or point MPI4PY_LIBMPI at the launcher's libmpi"
    raise LaunchError(
        f"{launcher.name} started {launcher.size} ranks, but MPI sees only 1. mpi4py loaded {library()}. {remedy}"
    )


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else None
