"""The algorithms for several GPUs, on ranks that are told that each has its own. So one real GPU runs them too."""

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.algorithms import choice
from mpigpushare.sharing import host, legacy
from mpigpushare.transport import flag_trial, gpus, slow_links, staging
from tests.support import every_collective, kits, sharing

pytestmark = pytest.mark.worlds("sliced-3", "real-3", "real-mps-4")


@pytest.fixture
def apart(monkeypatch, comm, world):
    """Return a kit. Ranks cannot ask about atomics, and arrays of a few hundred KiB count as large."""
    rank_gpu = gpus._rank_gpu
    monkeypatch.setattr(gpus, "_rank_gpu", lambda each: rank_gpu(each)._replace(uuid=str(comm.rank), atomics=False))
    monkeypatch.setattr(flag_trial, "_verdicts", {})
    monkeypatch.setattr(choice, "CHAIN_CHUNK_BYTES", 16 << 10)
    monkeypatch.setattr(choice, "SLOW_LINK_BYTES", 1 << 10)
    monkeypatch.setattr(staging, "PINNED_BYTES", (256 << 10,))
    return kits.by_name(world.gpu_kits()[0])


@pytest.mark.parametrize("slow", [(), ((0, 2), (2, 0), (1, 0))], ids=["direct", "detours"])
@pytest.mark.parametrize("wait", ["kernel", "stream"])
def test_every_collective(monkeypatch, apart, wait, slow):
    monkeypatch.setattr(slow_links, "find", lambda *_: frozenset(slow))
    with mgs.Group(timeout=60, wait=wait) as group:
        for name in every_collective.NAMES:
            for memory in ("device", None):
                every_collective.check(group, apart, name, 70_001, memory)
        placement = group._engine.node.selector.gpus.placement
        assert (placement.spans_gpus, placement.slow) == (True, set(slow))
        assert placement.device_flags == (wait == "kernel")

        arrays = [sharing.noise(rank, 70_001) for rank in range(group.rank + 1)]
        shared, x = sharing.shareable(group, apart, arrays[-1], "device")
        with group.plan("scan", shared, out=shared) as plan:
            for _ in range(2):
                apart.write(x, apart.put(arrays[-1]))
                plan()
                assert np.array_equal(apart.get(x), np.add.accumulate(arrays)[-1])


def test_a_copy_is_timed_on_the_gpu_and_through_the_host(group):
    membership, nbytes = group._membership, 2 * slow_links._COPY_BYTES
    device, pinned = legacy.allocate(membership.gpu, nbytes), host.allocate(nbytes)
    assert host.pin(pinned, membership.gpu)
    seconds = [slow_links._seconds(membership, membership.gpu, each) for each in (device.ptr, pinned.kernel_address())]
    assert seconds[0] >= 0 < seconds[1]
