"""What the programs of this folder share. They are written for NCCL, and know nothing of mpigpushare.

Each step takes all the data, so the result depends neither on the ranks nor on how a library deals out the rows.
"""

import copy
import json
import os

import torch
import torch.distributed as dist

ROWS, STEPS, RATE = 12, 3, 0.1
ON_GPU = torch.cuda.is_available()


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    return model, torch.randn(ROWS, 9)


def loss(model, rows):
    return (model(rows[:, :8]) - rows[:, 8:]).square().mean()


def loader(rows):
    return torch.utils.data.DataLoader(rows, batch_size=ROWS // int(os.environ["WORLD_SIZE"]))


def train(model, rows, loss=loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model, rows).backward()
        optimizer.step()
    return model


def trained_alone(model, rows, loss=loss):
    return train(copy.deepcopy(model), rows, loss)


def report(model, expected, is_main):
    """Print a line for this rank."""
    pairs = list(zip(model.parameters(), expected.parameters(), strict=True))
    facts = {
        "rank": dist.get_rank(),
        "main": is_main,
        "device": str(pairs[0][0].device),
        "backend": dist.get_backend(),
        "served by": dist.group.WORLD.name(),
        "error": max((ours.cpu() - theirs).abs().max().item() for ours, theirs in pairs),
    }
    os.write(1, f"\nreport {json.dumps(facts)}\n".encode())
