"""What one rank of the benchmark does."""

import argparse
import contextlib
import datetime
import functools
import gc
import importlib
import itertools
import os
import threading
import time
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

import torch
import torch.distributed as dist

from . import model as models
from .parallel import PARALLELISMS
from .results import NONE, OURS, Case, Step
from .variants import VARIANTS

SEQUENCES = 32
_PLUG_INS = {NONE: "torch.testing._internal.distributed.fake_pg", OURS: "mpigpushare.torch"}
_SHARED_GPU = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "32"}


def main(
    rank: int, cases: list[Case], options: argparse.Namespace, folder: str, barrier: Barrier, parent: Connection
) -> None:
    """Time the cases in turn. The parent is sent the device's name, and then every Step."""
    os.environ.update(_SHARED_GPU | dict(os.environ))
    torch.set_num_threads(1)
    device = torch.device("cuda", 0) if options.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    parent.send(torch.cuda.get_device_name() if device.type == "cuda" else "CPU")
    for number, (backend, chosen) in enumerate(itertools.groupby(cases, lambda case: case.backend)):
        if backend in _PLUG_INS:
            importlib.import_module(_PLUG_INS[backend])
        dist.init_process_group(
            "fake" if backend == NONE else backend,
            store=dist.FileStore(f"{folder}/store-{number}", options.ranks),
            rank=rank,
            world_size=options.ranks,
            timeout=datetime.timedelta(seconds=2 * options.timeout),
        )
        with contextlib.suppress(threading.BrokenBarrierError):  # the time is up
            for case in chosen:
                with VARIANTS[case.variant]():
                    _time(case, options, device, barrier, parent)
                gc.collect()
        is_over = barrier.broken
        dist.destroy_process_group()
        if is_over:
            return


def _time(case: Case, options: argparse.Namespace, device: torch.device, barrier: Barrier, parent: Connection) -> None:
    shape = (models.SMALL if device.type == "cuda" else models.TINY)._replace(layers=options.layers)
    optimizer = functools.partial(torch.optim.AdamW, lr=3e-4, fused=True)
    trainer = PARALLELISMS[case.parallelism](models.transformer(shape, device), optimizer, mixed=True)
    # In tensor parallelism every rank sees the whole batch, so it gets as much as a rank of DDP.
    batch = models.batch(shape, SEQUENCES // options.ranks if case.parallelism == "tp" else SEQUENCES, device)
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(case.warm_up + options.steps):
        allocations = _allocations(device)
        synchronize()
        barrier.wait()
        start = time.monotonic()
        loss = trainer.step(batch)
        issued = time.monotonic()
        synchronize()
        end = time.monotonic()
        barrier.wait()  # reading the loss would take the GPU from a rank that is still being timed
        parent.send(Step(start, issued, end, _allocations(device) - allocations, loss.item()))


def _allocations(device: torch.device) -> int:
    """Return how often PyTorch has asked the driver for memory."""
    return int(torch.cuda.memory_stats()["num_device_alloc"]) if device.type == "cuda" else 0
