"""DDP, FSDP2 and tensor parallelism in PyTorch, with all ranks on one GPU.

    mpiexec -n 4 python examples/torch_parallel.py
    torchrun --nproc-per-node 4 examples/torch_parallel.py

It runs on the CPU if there is no GPU. Each way of training must give the losses of one process.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mpigpushare.torch  # noqa: F401 (registers the backend)

STEPS, BATCH, FEATURES, HIDDEN = 20, 240, 32, 240
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network() -> nn.Sequential:
    torch.manual_seed(0)  # every rank draws the same weights
    return nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, FEATURES)).to(DEVICE)


def train(model: nn.Module, share: slice) -> torch.Tensor:
    """Train on a share of each batch, and return its losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    generator = torch.Generator().manual_seed(1)
    losses = []
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, FEATURES, generator=generator)[share].to(DEVICE)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(0)  # on every rank; else the mesh would choose a GPU by the rank
    dist.init_process_group("mpigpushare")
    rank, size = dist.get_rank(), dist.get_world_size()
    if BATCH % size or HIDDEN % size:
        raise SystemExit(f"this example needs a number of ranks that divides {BATCH} and {HIDDEN}")
    mesh = init_device_mesh(DEVICE, (size,))
    whole, mine = slice(None), slice(rank, None, size)

    alone = train(network(), whole)
    for name, model, share in [
        ("DDP", nn.parallel.DistributedDataParallel(network()), mine),
        ("FSDP2", fully_shard(network(), mesh=mesh), mine),
        (
            "tensor parallel",
            parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}),
            whole,
        ),
    ]:
        losses = train(model, share)
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        torch.testing.assert_close(losses, alone)
        if rank == 0:
            print(
                f"{name}, {size} ranks on {DEVICE}: loss {losses[0]:.6f} -> {losses[-1]:.6f}, the same as one process"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
