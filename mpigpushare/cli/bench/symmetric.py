"""PyTorch's symmetric memory as a peer. Nothing of it is torn down: that can hang."""

import contextlib
import functools
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from .cases import KIB, Case
from .rig import Rig, Trial, UnavailableError

_CROWD, _LARGEST_IN_A_CROWD = 8, 256 * KIB


@contextlib.contextmanager
def trial(rig: Rig, case: Case, *, algorithm: str) -> Iterator[Trial]:
    if not rig.gpu:
        raise UnavailableError("symmetric memory needs GPU arrays")
    summed = (case.collective, case.op, case.in_place) == ("allreduce", "sum", False)
    if not summed or case.dtype not in ("float32", "bfloat16"):
        raise UnavailableError("it is measured on allreduce sums of float32 and bfloat16, out of place")
    crowded = max(rig.comm.allgather(rig.ranks_on_gpu)) >= _CROWD
    if algorithm == "two_shot" and crowded and case.size > _LARGEST_IN_A_CROWD:
        raise UnavailableError(f"with {_CROWD} ranks on a GPU, it does not finish on large arrays")
    if not importlib.util.find_spec("torch"):
        raise UnavailableError("PyTorch is not installed")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    import torch

    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch cannot use the GPU")
    if len(set(rig.node_of)) > 1:
        raise UnavailableError("it is measured on one node only")
    name = _join(rig)
    x = _symmetric_array(name, case.count, case.dtype)
    y = torch.empty(case.count, dtype=x.dtype, device=x.device)
    operation = getattr(torch.ops.symm_mem, f"{algorithm}_all_reduce_out").default
    yield Trial(functools.partial(operation, x, "sum", name, y), x.data_ptr(), y.data_ptr())


@functools.cache
def _join(rig: Rig) -> str:
    """Put PyTorch on the benchmark's GPU and stream, and return the name of a group of all ranks."""
    import torch
    import torch.distributed

    assert rig.gpu
    folder = rig.cleanup.enter_context(tempfile.TemporaryDirectory()) if rig.rank == 0 else None
    store = f"file://{rig.comm.bcast(folder)}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rig.rank, world_size=rig.comm.size)
    torch.cuda.set_device(rig.gpu.ordinal)
    if rig.library.name != "torch":
        torch.cuda.set_stream(torch.cuda.ExternalStream(rig.library.stream))
    return str(torch.distributed.group.WORLD.group_name)


@functools.cache
def _symmetric_array(group_name: str, count: int, dtype: str) -> Any:
    import torch
    import torch.distributed._symmetric_memory as symmetric_memory

    array = symmetric_memory.empty(count, dtype=getattr(torch, dtype), device="cuda")
    symmetric_memory.rendezvous(array, group_name)
    return array
