"""The store that PyTorch gets under mpiexec and srun, if the program names no address for one."""

import contextlib
import itertools
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..node import mpi_bootstrap, process, store

WHAT = "make the process group"

_numbers = itertools.count()
_on_node: list[Any] = []  # made once: C++ may hold a store until the process ends, so its descriptor stays open


def through_mpi(timeout: timedelta) -> Any:
    """Return a store for all ranks of an MPI job. Only several nodes need one with a port, which rank 0 serves."""
    with contextlib.closing(mpi_bootstrap.MpiBootstrap.of(None, timeout.total_seconds()).duplicate()) as world:
        if len(set(world.gather(process.me.host, WHAT))) == 1:
            if not _on_node:
                _on_node.append(dist.FileStore(f"/proc/self/fd/{store.shared_file(world, WHAT)}"))
            return dist.PrefixStore(str(next(_numbers)), _on_node[0])
        listener = socket.create_server(("", 0), backlog=world.size) if world.rank == 0 else None
        host, port = world.gather(listener and (socket.gethostname(), listener.getsockname()[1]), WHAT)[0]
        fd = listener and listener.detach()
        return dist.TCPStore(host, port, world.size, is_master=world.rank == 0, timeout=timeout, master_listen_fd=fd)
