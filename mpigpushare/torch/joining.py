"""How a process group's ranks find each other: PyTorch's store under mpiexec and srun, and then their Groups."""

import functools
import importlib
import os
import socket
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from ..cuda.device import already_used
from ..errors import LaunchError
from ..group import Group
from ..node import launcher, mpi, process
from ..node.store import StoreBootstrap

_WHAT = "make the process group"
_TAGS = 32767  # that every MPI has

Rendezvous = Iterator[tuple[Any, int, int]]


def amend_rendezvous() -> None:
    """Have env:// ask mpiexec or srun for what its variables do not say."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers["env"] = functools.partial(_rendezvous, handlers["env"])


def _rendezvous(stock: Callable[..., Rendezvous], url: str, **options: Any) -> Rendezvous:
    if not (started := _mpi_launcher()):
        return stock(url, **options)
    query = parse_qs(urlparse(url).query)
    rank = int(query.get("rank", [os.environ.get("RANK") or started.rank])[0])
    size = int(query.get("world_size", [os.environ.get("WORLD_SIZE") or started.size])[0])
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        given = [f"{name}={values[0]}" for name, values in query.items() if name not in ("rank", "world_size")]
        return stock("env://?" + "&".join([f"rank={rank}", f"world_size={size}", *given]), **options)
    if size != started.size:
        return stock(url, **options)
    return iter([(_store_through_mpi(options.get("timeout", dist.default_pg_timeout)), rank, size)])


def _mpi_launcher() -> launcher.Launcher | None:
    started = launcher.detect()
    return started if started and started.name != launcher.TORCHRUN else None


def _start_mpi() -> None:
    importlib.import_module("mpi4py.MPI")


def _store_through_mpi(timeout: timedelta) -> Any:
    """Have rank 0 serve a store on a free port, and tell the others where."""
    _start_mpi()
    world = mpi.MpiBootstrap.of(None, timeout.total_seconds()).duplicate()
    is_local = len(set(world.gather(process.me.host, _WHAT))) == 1
    listener = None
    if world.rank == 0:
        listener = socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=world.size)
    host, port = world.gather(listener and (socket.gethostname(), listener.getsockname()[1]), _WHAT)[0]
    store = dist.TCPStore(
        "127.0.0.1" if is_local else host,
        port,
        world.size,
        is_master=listener is not None,
        timeout=timeout,
        master_listen_fd=listener and listener.detach(),
    )
    world.close()
    return store


def join(options: Any) -> tuple[Group, Group | None]:
    """Return a new process group's Group for CPU tensors, and that for CUDA tensors if any rank has a GPU."""
    rank, size, timeout = options.group_rank, options.group_size, options.timeout.total_seconds() or None
    world_ranks = list(options.global_ranks_in_group) or list(range(size))
    # A store can outlast a process group, and the next may have the same name.
    prefix = f"mpigpushare/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
    prefix += f"/{options.store.add(f'{prefix}/joined/{rank}', 1)}"
    store = StoreBootstrap(options.store, prefix, rank, world_ranks, timeout)
    gpu = _gpu(world_ranks[rank])
    hosts, gpus, by_mpi = zip(*store.gather((process.me.host, gpu, bool(_mpi_launcher())), _WHAT), strict=True)
    if (spans_nodes := len(set(hosts)) > 1) and all(by_mpi):
        _start_mpi()
    mpi_ranks = store.gather(_mpi_rank(), _WHAT)
    devices = [None] if set(gpus) == {None} else [None, gpu]
    if None not in mpi_ranks and len(set(mpi_ranks)) == size:
        comm = _communicator(mpi_ranks, options.group_id)
        groups = [Group(comm, device=device, timeout=timeout) for device in devices]
        comm.Free()
    elif spans_nodes:
        raise LaunchError(
            f"the ranks are on several nodes ({', '.join(sorted(set(hosts)))}), between which mpigpushare needs MPI. "
            "Start the program with mpiexec or srun instead of torchrun"
        )
    else:
        groups = [Group(store.duplicate(), device=device, timeout=timeout) for device in devices]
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


def _mpi_rank() -> int | None:
    if not mpi.is_running() or not _mpi_launcher():
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD.Get_rank()


def _communicator(ranks: list[int], name: str) -> Any:
    """Make a communicator with no help from other ranks. All of these have arrived, so it does not block for long."""
    from mpi4py import MPI

    world = MPI.Intracomm(MPI.COMM_WORLD)
    everyone = world.Get_group()
    members = everyone.Incl(ranks)
    comm = world.Create_group(members, zlib.crc32(name.encode()) % _TAGS)
    members.Free()
    everyone.Free()
    return comm
