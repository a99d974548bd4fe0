"""Trying whether waiting kernels can keep their flags in each other's GPU memory.

CUDA promises that only between GPUs with native atomics. PCIe has none, and a hidden GPU cannot be asked. But each flag
has one writer and takes plain stores, which work wherever peer mappings do, as NCCL also assumes.
"""

import time

import numpy as np

from .. import kernels
from ..algorithms.choice import BLOCK_BYTES, Placement
from ..cuda import steps, streams
from ..cuda.device import Device
from ..kernels import ENTER, LEAVE, Variant
from ..node import waiting
from ..node.membership import Membership
from ..sharing import deferred, legacy
from ..sharing.memory import Memory
from . import routes, scratch
from .channel import Channel

SECONDS = 5.0  # a trial that passes takes far less than a millisecond
_ROUNDS = 8
_MOST_BLOCKS = 4

_verdicts: dict[frozenset[Device | None], bool] = {}


def passes(membership: Membership, placement: Placement) -> bool:
    """Say whether a placement with its flags on the GPUs works. Collective.

    A process tries a set of GPUs once, and no part of a set that has passed.
    """
    control, gpus = membership.control, frozenset(member.device for member in membership.neighbours)
    own = any(passed and gpus <= tried for tried, passed in _verdicts.copy().items()) or _verdicts.get(gpus)
    if not (known := set(control.gather(own)) - {None}):
        known = {run(membership, placement)}
        control.confirm(deferred.collect, "unmap what it had tried")
        deferred.collect()
    _verdicts[gpus] = verdict = all(known)
    return verdict


def run(membership: Membership, placement: Placement) -> bool:
    """Run allreduces by packets, and then a barrier, and say whether all ended in time with the right sums."""
    control, gpu = membership.control, membership.need_gpu()
    blocks = min(placement.packet_blocks, _MOST_BLOCKS)
    count = blocks * BLOCK_BYTES // 4
    pattern = (np.arange(_ROUNDS * count) % 1021).astype(np.float32)
    values = pattern * (control.rank + 1)
    channel = Channel(membership, placement, blocks)
    channel.close()  # a wait that does not end is this trial's verdict, and no failure of the Group
    memory: Memory
    program: list[steps.Step] = []

    def prepare() -> None:
        nonlocal memory
        memory, words = legacy.allocate(gpu, values.nbytes), kernels.words_for(control.size)
        kernel = kernels.load(gpu, Variant("packets", "float32", "sum", words))
        scratch.upload(membership, memory.ptr, values.tobytes())
        for x in range(memory.ptr, memory.ptr + values.nbytes, 4 * count):
            program.append(
                kernel.packets(blocks, channel.packets_sync, x, x, count, channel.packet_capacity, channel.packets)
            )
        barrier = kernels.load(gpu, Variant("slices", "uint32", None, words))
        program.append(barrier.slices(blocks, [], ENTER | LEAVE, channel.barrier_sync, channel.barriers))

    def attempt() -> bool:
        with routes.crossing(membership), streams.private_stream(gpu) as stream:
            is_idle, deadline = streams.idle_test(stream), time.monotonic() + SECONDS
            has_ended = False
            try:
                steps.chain(program)(stream)
                waiting.until(lambda: is_idle() or time.monotonic() > deadline)
                has_ended = is_idle()
            finally:
                if not has_ended:
                    channel.release()  # of every rank's kernels
            routes.finish(membership, gpu, stream)
        routes.run(membership, gpu, steps.copy(values.ctypes.data, memory.ptr, values.nbytes))
        return has_ended and np.array_equal(values, pattern * (control.size * (control.size + 1) // 2))

    control.confirm(prepare, "prepare a trial of flags in GPU memory")
    return all(control.confirm(attempt, "try flags in GPU memory"))
