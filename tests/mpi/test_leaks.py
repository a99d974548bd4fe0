"""Groups come and go, and leave nothing behind."""

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support import kits, leaks

pytestmark = pytest.mark.once


def check_flat(comm, rounds, one_round, kit=None):
    for _ in range(max(rounds // 10, 2)):  # caches fill
        one_round()
    before, descriptors, resident = leaks.settle(comm), leaks.descriptors(), leaks.resident_bytes()
    on_gpu, threads = kit and kit.memory_in_use(), leaks.threads()
    comm.Barrier()
    for _ in range(rounds):
        one_round()
    assert leaks.settle(comm, before) == before
    assert leaks.descriptors() <= descriptors
    assert leaks.resident_bytes() - resident < 4 << 20
    assert not kit or kit.memory_in_use() <= on_gpu
    assert leaks.threads() <= threads + 1  # one may be about to end
    comm.Barrier()


@pytest.mark.quick(0)
@pytest.mark.worlds("host-2", "nodes-3")
def test_a_thousand_groups(comm, world):
    x = np.ones(20_000)

    def one_round():
        with mgs.Group(timeout=60) as group:
            assert group.allreduce(x)[-1] == comm.size

    check_flat(comm, 1000 if world.nodes == 1 else 100, one_round)


@pytest.mark.quick(0)
@pytest.mark.worlds("sliced-3", "real-2")
@pytest.mark.whole_gpu
def test_a_thousand_groups_on_a_gpu(comm, world):
    kit = kits.by_name("cupy")
    x = kit.put(np.ones(20_000, np.float32))

    def one_round():
        with mgs.Group(timeout=60) as group:
            assert (kit.get(group.allreduce(x)) == comm.size).all()

    check_flat(comm, 1000 if world.real else 10, one_round, kit)


@pytest.mark.worlds("sliced-3", "mps-2", "real-2")
@pytest.mark.whole_gpu
def test_groups_that_use_everything_and_close_nothing_else(comm):
    kit = kits.by_name("cupy")
    x = kit.put(np.ones(300_000, np.float32))

    def one_round():
        with mgs.Group(timeout=60) as group:
            table = group.share(group.empty(100, np.uint8, memory="vmm"))
            assert table[group.rank - 1].nbytes == 100
            group.export(x), group.event(), group.notify(group.rank - 1), group.wait((group.rank + 1) % group.size)
            results = [group.allreduce(x), group.allreduce(x), group.plan("allreduce", x)()]
            assert all((kit.get(result) == comm.size).all() for result in results)

    check_flat(comm, 15, one_round, kit)


@pytest.mark.worlds("host-3")
def test_groups_that_fail(comm, monkeypatch):
    monkeypatch.setattr("mpigpushare.lifecycle._PATIENCE", 0.01)  # each round waits so long for the others to raise

    def one_round():
        with pytest.raises(KeyError if comm.rank == 1 else mgs.PeerFailedError), mgs.Group(timeout=60) as group:
            group.allreduce(np.ones(20_000))
            if comm.rank == 1:
                raise KeyError
        with pytest.raises(ValueError if comm.rank == 1 else mgs.PeerFailedError, match="timeout must be"):
            mgs.Group(timeout=-1 if comm.rank == 1 else 60)

    check_flat(comm, 100, one_round)
