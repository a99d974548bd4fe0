"""The ways of spreading the model over the ranks of the default process group."""

import collections
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from . import model as models

MICROBATCHES = 8
Optimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


class Trainer:
    """Trains a model in one process. `mixed` computes in bfloat16, and otherwise all is float32."""

    def __init__(self, model: nn.Sequential, optimizer: Optimizer, mixed: bool = False) -> None:
        self.device = next(model.parameters()).device
        self.mixed = self.autocast = mixed
        self.share, self.shares = 0, 1
        self.model = self.spread(model)
        by_mesh = collections.defaultdict(list)  # one kernel cannot update tensors of different meshes
        for parameter in self.model.parameters():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        self.optimizer = optimizer([{"params": parameters} for parameters in by_mesh.values()])

    def spread(self, model: nn.Sequential) -> nn.Module:
        return model

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        """Train on this rank's share of a batch. The mean of the ranks' results is the batch's loss."""
        tokens = batch.chunk(self.shares)[self.share]
        loss = self.differentiate(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def differentiate(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            loss = models.loss(self.model(inputs), targets)
        loss.backward()
        return loss

    def _mesh(self, *sizes: int) -> tuple[DeviceMesh, list[str]]:
        # DTensor's caches take meshes of equal shape and names for the same, whatever their process groups.
        names = [f"{dist.get_backend()}-{type(self).__name__}-{axis}" for axis in range(len(sizes))]
        return init_device_mesh(self.device.type, sizes, mesh_dim_names=tuple(names)), names

    def _shard(self, model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
        self.autocast = False
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if self.mixed else MixedPrecisionPolicy()
        for module in [*models.blocks(model), model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        return model

    def _split(self, model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
        for block in models.blocks(model):
            plan = {name: ColwiseParallel() for name in ("query", "key", "value", "expand")}
            plan |= {name: RowwiseParallel() for name in ("mix", "contract")}
            parallelize_module(block, mesh, plan, src_data_rank=None)
        return model


class DDP(Trainer):
    def spread(self, model: nn.Sequential) -> nn.Module:
        self.share, self.shares = dist.get_rank(), dist.get_world_size()
        communicates = dist.get_backend() != "fake"
        replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=communicates)
        if not communicates:
            replica.register_comm_hook(None, noop_hook)  # the fake backend's futures hold no tensor
        return replica


class FSDP2(Trainer):
    def spread(self, model: nn.Sequential) -> nn.Module:
        self.share, self.shares = dist.get_rank(), dist.get_world_size()
        return self._shard(model, self._mesh(self.shares)[0])


class HSDP(Trainer):
    """Two replicas, each sharded over half of the ranks."""

    def spread(self, model: nn.Sequential) -> nn.Module:
        self.share, self.shares = dist.get_rank(), dist.get_world_size()
        return self._shard(model, self._mesh(2, self.shares // 2)[0])


class TensorParallel(Trainer):
    def spread(self, model: nn.Sequential) -> nn.Module:
        return self._split(model, self._mesh(dist.get_world_size())[0])


class FSDP2TensorParallel(Trainer):
    """Tensor parallelism in pairs of ranks, and FSDP2 across the pairs."""

    def spread(self, model: nn.Sequential) -> nn.Module:
        self.share, self.shares = dist.get_rank() // 2, dist.get_world_size() // 2
        mesh, (across, within) = self._mesh(self.shares, 2)
        self._split(model, mesh[within])
        return self._shard(model, mesh[across])


class Pipeline(Trainer):
    """A stage on each rank, under the 1F1B schedule."""

    def spread(self, model: nn.Sequential) -> nn.Module:
        rank, size, layers = dist.get_rank(), dist.get_world_size(), len(models.blocks(model))
        starts = [0, *(1 + layers * stage // size for stage in range(1, size)), len(model)]
        part = model[starts[rank] : starts[rank + 1]].to(torch.bfloat16 if self.mixed else torch.float32)
        self.stage = PipelineStage(part, rank, size, self.device)
        self.schedule = Schedule1F1B(self.stage, MICROBATCHES, loss_fn=models.loss)
        return part

    def differentiate(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        arguments = [inputs] if self.stage.is_first else []
        if not self.stage.is_last:
            self.schedule.step(*arguments)
            return torch.zeros((), dtype=torch.float64, device=self.device)
        losses: list[torch.Tensor] = []
        self.schedule.step(*arguments, target=targets, losses=losses, return_outputs=False)
        return torch.stack(losses).mean() * self.stage.num_stages


PARALLELISMS: dict[str, type[Trainer]] = {
    "ddp": DDP,
    "fsdp2": FSDP2,
    "hsdp": HSDP,
    "tp": TensorParallel,
    "fsdp2+tp": FSDP2TensorParallel,
    "pipeline": Pipeline,
}
