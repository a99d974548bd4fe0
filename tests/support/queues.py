"""Jobs that may hang, with a given number of hardware queues, on the simulated node or the real GPU."""

import contextlib
import dataclasses
import faulthandler
import importlib

import pytest

import mpigpushare as mgs

from . import jobs, kits

TIMEOUT, JOB_TIMEOUT = 10, 90
#: Time-sliced comes first, because a rank that is killed can hang an MPS server.
PLACEMENTS = ("sliced", "mps", pytest.param("spread", marks=pytest.mark.simulated))


def run(program, *arguments, node, placement="sliced", queues=8, ranks=2, **options):
    """Run a test's function on every rank, and require status 0. `node` is the `gpu_node`, or None."""
    if node is jobs.REAL:
        options["env"] = {"CUDA_DEVICE_MAX_CONNECTIONS": queues}
        options["wrapper"] = [jobs.ROOT / "launch/with-mps.sh"] * (placement == "mps")
    elif node:
        gpus = ranks if placement == "spread" else 1
        node = dataclasses.replace(node, queues=queues, mps=placement == "mps", gpus=gpus)
    name = program.__module__, program.__name__
    jobs.call(watch, *name, arguments, ranks=ranks, node=node, timeout=JOB_TIMEOUT, **options).check()


def watch(module, name, arguments):
    """Call a function, and print every thread's stack just before the job would be ended."""
    faulthandler.dump_traceback_later(JOB_TIMEOUT - 5)
    getattr(importlib.import_module(module), name)(*arguments)


@contextlib.contextmanager
def groups(count, library="cupy"):
    """Give a kit on this rank's GPU, and then some Groups of all ranks."""
    with contextlib.ExitStack() as stack:
        made = [stack.enter_context(mgs.Group(timeout=TIMEOUT)) for _ in range(count)]
        if library != "numpy":
            made[0].device.use()
        yield kits.by_name(library), *made
