"""monitored_barrier, which names the ranks that do not come."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import name_ranks
from .device_backend import DeviceBackend

_TAG = 1 << 62  # PyTorch's tags have 32 bits


def amend_monitored_barrier(backend_name: str) -> None:
    """Have torch.distributed.monitored_barrier call this backend: it refuses every name but gloo."""
    stock = dist.monitored_barrier

    @functools.wraps(stock)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, dist.ProcessGroup) or chosen.name() != backend_name:
            return stock(group, timeout, wait_all_ranks)
        return chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def monitored(backend: DeviceBackend, labels: Sequence[int], timeout: float | None) -> None:
    """Have every rank report to rank 0. If one is late, the Group fails on all ranks with its name."""
    group = backend.group
    if group.rank:
        backend.message("send", torch.empty(0), 0, _TAG).wait()
    else:
        reports = {rank: backend.message("recv", torch.empty(0), rank, _TAG) for rank in range(1, group.size)}

        def late() -> list[int]:
            return [rank for rank, work in reports.items() if not work.is_completed()]

        def awaited() -> str:
            names = name_ranks(labels[rank] for rank in late())
            return f"rank {labels[0]} is waiting in monitored_barrier for {names}"

        backend.until(lambda: not late(), timeout, awaited)
        for work in reports.values():
            work.wait()
    backend.barrier(None)
