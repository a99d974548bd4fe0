"""Data-parallel training in PyTorch, with the gradients summed by a Group.

    mpiexec -n 4 python -m mpi4py examples/train.py

It runs on CUDA if there is a GPU, else on the CPU. At the end rank 0 trains again, alone and on whole
batches, and checks that its losses are the same.
"""

import argparse
from collections.abc import Callable

import torch

import mpigpushare as mgs

BATCH, FEATURES = 240, 32


def train(steps: int, device: torch.device, share: slice, add_up: Callable[[torch.Tensor], object]) -> list[float]:
    """Train on a share of each batch, and return the whole batches' losses."""
    torch.manual_seed(0)  # every rank draws the same weights and batches
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    teacher = torch.randn(FEATURES, 1) / FEATURES**0.5

    # The gradients and the loss are views of one tensor, so that a step takes one allreduce.
    sizes = [parameter.numel() for parameter in model.parameters()]
    bucket = torch.zeros(sum(sizes) + 1, device=device)
    for parameter, gradient in zip(model.parameters(), bucket[:-1].split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)

    losses = torch.zeros(steps, device=device)
    for step in range(steps):
        inputs = torch.randn(BATCH, FEATURES)[share]
        targets = torch.sin(inputs @ teacher)
        bucket.zero_()
        loss = (model(inputs.to(device)) - targets.to(device)).square().sum() / BATCH
        loss.backward()
        bucket[-1] = loss.detach()
        add_up(bucket)  # queued on the current stream, like the rest
        optimizer.step()
        losses[step] = bucket[-1]
    return losses.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on all ranks.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    with mgs.Group(device="auto" if torch.cuda.is_available() else None) as group:
        device = torch.device("cpu")
        if group.device:
            device = torch.device("cuda", group.device.ordinal)
            torch.cuda.set_device(device)
        share = slice(group.rank, None, group.size)
        together = train(steps, device, share, lambda bucket: group.allreduce(bucket, out=bucket))

    if group.rank == 0:
        alone = train(steps, device, slice(None), lambda bucket: None)
        print(f"{group.size} ranks on {device.type}: loss {together[0]:.6f} -> {together[-1]:.6f}")
        print(f"one process: loss {alone[0]:.6f} -> {alone[-1]:.6f}")
        torch.testing.assert_close(together, alone, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
