"""How a process group's ranks find each other: PyTorch's store under mpiexec and srun, and then their Groups."""

import functools
import importlib
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from ..cuda.device import already_used
from ..errors import LaunchError, TimeoutError
from ..group import Group
from ..node import launcher, mpi_bootstrap, process
from ..node.bootstrap import Bootstrap
from ..node.store import OpenStoreBootstrap
from . import stores
from .stores import WHAT

_TAGS = 32767  # that every MPI has

Rendezvous = Iterator[tuple[Any, int, int]]


class _Place(NamedTuple):
    """A rank's place in MPI. Ranks of different jobs differ in `job` wherever the launcher names its jobs."""

    rank: int
    size: int
    job: str | None


def amend_rendezvous() -> None:
    """Have env:// ask mpiexec or srun for what its variables do not say."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers["env"] = functools.partial(_rendezvous, handlers["env"])


def _rendezvous(stock: Callable[..., Rendezvous], url: str, **options: Any) -> Rendezvous:
    if not (started := _mpi_launcher()):
        return stock(url, **options)
    query = parse_qs(urlparse(url).query)
    rank = int(query.get("rank", [os.environ.get("RANK") or started.rank])[0])
    size = int(query.get("world_size", [os.environ.get("WORLD_SIZE") or started.size or _place().size])[0])
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        given = [f"{name}={values[0]}" for name, values in query.items() if name not in ("rank", "world_size")]
        return stock("env://?" + "&".join([f"rank={rank}", f"world_size={size}", *given]), **options)
    if size != (started.size or _place().size):
        return stock(url, **options)
    importlib.import_module("mpi4py.MPI")
    return iter([(stores.through_mpi(options.get("timeout", dist.default_pg_timeout)), rank, size)])


def _mpi_launcher() -> launcher.Launcher | None:
    started = launcher.detect()
    return started if started and started.name != launcher.TORCHRUN else None


def _place() -> _Place:
    """This starts MPI."""
    from mpi4py import MPI

    return _Place(MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size(), process.named_job())


def join(options: Any) -> tuple[Group, Group | None]:
    """Return a new process group's Group for CPU tensors, and that for CUDA tensors if any rank has a GPU."""
    rank, size, timeout = options.group_rank, options.group_size, options.timeout.total_seconds() or None
    world_ranks = list(options.global_ranks_in_group) or list(range(size))
    # A store can outlast a process group, and the next may have the same name.
    prefix = f"mpigpushare/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
    prefix += f"/{options.store.add(f'{prefix}/joined/{rank}', 1)}"
    ranks = OpenStoreBootstrap(options.store, prefix, rank, world_ranks, timeout)
    gpu = _gpu(world_ranks[rank])
    hosts, gpus, by_mpi = zip(*ranks.gather((process.me.host, gpu, bool(_mpi_launcher())), WHAT), strict=True)
    devices = [None] if set(gpus) == {None} else [None, gpu]
    if len(set(hosts)) == 1:  # MPI is not needed, so the ranks may belong to any jobs
        private = ranks.private(WHAT)
        groups = [Group(private.duplicate(), device=device, timeout=timeout) for device in devices]
    elif all(by_mpi):
        comm = _communicator(ranks, options.group_id)
        groups = [Group(comm, device=device, timeout=timeout) for device in devices]
        comm.Free()
    else:
        raise LaunchError(
            f"the ranks are on several nodes ({', '.join(sorted(set(hosts)))}), between which mpigpushare needs MPI. "
            "Start the program with mpiexec or srun instead of torchrun"
        )
    groups[0].barrier()  # else the rank that serves the store could exit while another still reads it
    return groups[0], groups[1] if len(groups) > 1 else None


def _gpu(world_rank: int) -> int | None:
    """Return the current GPU, or if none has been chosen yet, the one that a DeviceMesh would choose."""
    if not torch.cuda.is_available():
        return None
    if torch.cuda.is_initialized():
        used = already_used()  # GPU 0 is also current for a program that names another in each call
        return int(torch.cuda.current_device() or (used.ordinal if used else 0))
    started = launcher.detect()
    return int((started.local_rank if started and started.local_size > 1 else world_rank) % torch.cuda.device_count())


def _communicator(ranks: Bootstrap, name: str) -> Any:
    """Make a communicator of a process group's ranks, with no help from others. Collective."""
    from mpi4py import MPI

    remedy = "Between nodes mpigpushare needs MPI, so start all of them with one mpiexec or srun"
    places = [_Place(*each) for each in ranks.gather(_place(), WHAT)]
    if len({each.rank for each in places}) < ranks.size or len({(each.size, each.job) for each in places}) > 1:
        raise LaunchError(f"the process group's ranks are on several nodes, and belong to several MPI jobs. {remedy}")
    world = MPI.Intracomm(MPI.COMM_WORLD)
    everyone = world.Get_group()
    members = everyone.Incl([each.rank for each in places])
    everyone.Free()
    try:
        comm = mpi_bootstrap.call_with_deadline(
            functools.partial(world.Create_group, members, zlib.crc32(name.encode()) % _TAGS), ranks, WHAT
        )
    except TimeoutError as error:
        raise LaunchError(f"{error}. The ranks seem to belong to several MPI jobs. {remedy}") from None
    members.Free()
    return comm
