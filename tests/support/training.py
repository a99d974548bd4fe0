"""What the ranks of tests/test_torch_training.py do. Rank 0 prints each run's losses as JSON."""

import datetime
import functools
import importlib
import json
import os
import tempfile

import pytest  # noqa: F401 (or each forked rank would import it)
import torch
import torch._dynamo  # likewise
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from scripts.training import model as models
from scripts.training.parallel import FSDP2, PARALLELISMS, Trainer

STEPS, SAVED_AFTER, SEQUENCES = 4, 2, 16
# Unlike Adam, it shows a gradient that is wrong by a factor. Its momentum has to survive a checkpoint.
OPTIMIZER = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class Runs:
    def __init__(self, device, **rendezvous):
        self.device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        if device == "cuda":
            torch.cuda.set_device(self.device)
        importlib.import_module("mpigpushare.torch")  # not before a fork
        dist.init_process_group("mpigpushare", timeout=datetime.timedelta(seconds=100), **rendezvous)
        self.losses = {}

    def trainer(self, kind, seed=0):
        return kind(models.transformer(models.TINY, self.device, seed), OPTIMIZER)

    def train(self, name, trainer, steps):
        for step in steps:
            loss = trainer.step(models.batch(models.TINY, SEQUENCES, self.device, seed=step))
            self.losses.setdefault(name, []).append(loss)

    def report(self):
        """Average the ranks' losses, and print them."""
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, {name: torch.stack(each).tolist() for name, each in self.losses.items()})
        if dist.get_rank() == 0:
            everyones = {name: [each[name] for each in ranks if name in each] for name in self.losses}
            means = {
                name: [sum(step) / len(step) for step in zip(*each, strict=True)] for name, each in everyones.items()
            }
            print("losses", json.dumps(means), flush=True)


def checks():
    """Return the module of the backend's checks, which must not be imported before a fork either."""
    return importlib.import_module("tests.support.torch_checks")


def state_of(trainer):
    return dict(zip(("model", "optimizer"), get_state_dict(trainer.model, trainer.optimizer), strict=True))


def train_and_save(device, folder, **rendezvous):
    runs = Runs(device, **rendezvous)
    checks().as_on_a_shared_gpu(dist.group.WORLD, device)
    if dist.get_rank() == 0:
        runs.train("one process", runs.trainer(Trainer), range(STEPS))
    for name, kind in PARALLELISMS.items():
        trainer = runs.trainer(kind)
        runs.train(name, trainer, range(SAVED_AFTER))
        if kind is FSDP2:
            dcp.save(state_of(trainer), checkpoint_id=f"{folder}/save")
            # Two threads' calls on one kind of device have no order unless they are in different groups.
            group = dist.new_group() if device == "cpu" else None
            saving = dcp.async_save(state_of(trainer), checkpoint_id=f"{folder}/async_save", process_group=group)
        runs.train(name, trainer, range(SAVED_AFTER, STEPS))
        if kind is FSDP2:
            saving.result()
    runs.report()
    dist.destroy_process_group()


def load_and_train(device, folder, **rendezvous):
    runs = Runs(device, **rendezvous)
    for name in sorted(os.listdir(folder)):
        trainer = runs.trainer(FSDP2, seed=1)
        state = state_of(trainer)
        dcp.load(state, checkpoint_id=f"{folder}/{name}")
        set_state_dict(
            trainer.model, trainer.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        runs.train(name, trainer, range(SAVED_AFTER, STEPS))
    runs.report()
    checks().Checks(device).unusual_ddp()  # here, since DDP's imports take seconds
    checks().Checks(device).failure_in_ddp()
    dist.destroy_process_group()


def forked(device, folder):
    """Run both jobs on forked ranks, which takes half the time since PyTorch is imported once."""
    for job, size in ((train_and_save, 4), (load_and_train, 2)):
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (size, f"file://{scratch}/store", job, device, folder)
            torch.multiprocessing.start_processes(_rank, arguments, size, start_method="fork")


def _rank(rank, size, store, job, *arguments):
    job(*arguments, init_method=store, rank=rank, world_size=size)
