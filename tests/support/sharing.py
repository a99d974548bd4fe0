"""What the tests of sharing, ordering and routes have in common."""

import contextlib
import functools
import gc
import logging
import threading
import types

import numpy as np

from mpigpushare.cuda import steps
from mpigpushare.settings import log

MEMORIES = ("device", "vmm", "host")


def near(group, step):
    """Return the Group rank that is `step` further round this node's ring."""
    ranks = group._membership.ranks
    return ranks[(group.node.rank + step) % len(ranks)]


def view(kit, shared):
    """Wrap a SharedArray for the kit's own processor. By DLPack, PyTorch would leave host memory to the CPU."""
    if kit.name == "torch" and shared.owner is None:
        carrier = types.SimpleNamespace(__cuda_array_interface__=shared.__cuda_array_interface__, keep=shared)
        return kit.xp.as_tensor(carrier, device="cuda")
    return kit.wrap(shared)


def shareable(group, kit, values, memory=None):
    """Return the values in memory that can be shared, and the kit's view of it. By default a GPU kit allocates."""
    if kit.on_gpu and not memory:
        x = kit.put(values)
        return x, x
    shared = group.empty(values.shape, values.dtype, memory=memory or "host")
    x = view(kit, shared)
    kit.write(x, kit.put(values))
    return shared, x


def meet(group, kit):
    """Let every rank finish what it has queued."""
    kit.synchronize()
    group.barrier()


def settle(group):
    """Have every rank give back what nobody uses."""
    gc.collect()
    group.trim()


def noise(rank, count):
    """Return numbers whose sum depends on the order of the ranks."""
    generator = np.random.default_rng(rank)
    return (generator.standard_normal(count) * 10.0 ** generator.integers(-3, 4, count)).astype(np.float32)


def check_collectives(group, kit, counts=(5, 70_001), memories=("device", "vmm")):
    """Staged and mapped, small and large: on one node every route must give the bits of the reduction in rank order."""
    for count in counts:
        everyones = [noise(rank, count) for rank in range(group.size)]
        expected, own = functools.reduce(np.add, everyones), everyones[group.rank]
        assert kit.get(group.allreduce(kit.put(own))).tobytes() == expected.tobytes()
        for memory in memories:
            shared, x = shareable(group, kit, own, memory)
            group.allreduce(shared, out=shared)
            assert kit.get(x).tobytes() == expected.tobytes()
    assert np.array_equal(kit.get(group.allgather(kit.put(own))), everyones)


@contextlib.contextmanager
def warnings():
    """Collect what the package warns of."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    try:
        yield messages
    finally:
        log.removeHandler(handler)


class Gate:
    """Holds a stream for as long as the CPU wants, so that a test of what does not wait needs no clock."""

    def __init__(self, group):
        self._word = group.empty(1, "uint32", memory="host")
        self._address = self._word.__cuda_array_interface__["data"][0]

    @contextlib.contextmanager
    def holding(self, stream):
        word = np.asarray(self._word)
        word[0] = 0
        steps.batch([steps.wait_for_bit(self._address, 1)])(stream)
        rescue = threading.Timer(20, word.fill, [1])
        rescue.start()
        try:
            yield
            assert not word[0], "something waited for the GPU"
        finally:
            rescue.cancel()
            word[0] = 1
