"""More than 2**31 elements, in a view that lies more than 4 GiB into its allocation."""

import numpy as np
import pytest

import mpigpushare as mgs

pytestmark = pytest.mark.quick(0)
LENGTH, SKIP = 5 << 29, (4 << 30) + 16
SPOTS = [0, 1, 2**31 - 1, 2**31, 2**31 + 1, LENGTH - 1]


def check(group, kit, whole, calls, allreduce=None):
    x = whole[SKIP:]
    for _ in range(calls):
        for number, spot in enumerate([-1, *SPOTS]):
            kit.write(whole[SKIP + spot :][:1], number + group.rank)
        allreduce(x) if allreduce else group.allreduce(x, out=x)
        found = [kit.get(whole[SKIP + spot :][:1])[0] for spot in [-1, *SPOTS]]
        assert found == [group.rank] + [n * group.size + sum(range(group.size)) for n in range(1, len(SPOTS) + 1)]


def zeros_on_gpu(kit):
    return kit.xp.zeros(SKIP + LENGTH, dtype=kit.xp.uint8, **({"device": "cuda"} if kit.name == "torch" else {}))


@pytest.mark.worlds("real-2", "real-mps-2", "real-nodes-3")
def test_on_the_gpu_staged_and_mapped(group, gpu_kit, world):
    check(group, gpu_kit, zeros_on_gpu(gpu_kit), calls=2 if world.nodes == 1 else 1)
    group.trim()
    gpu_kit.release()


@pytest.mark.worlds("real-2")
def test_through_comm(group, gpu_kit, comm):
    from mpi4py import MPI

    ours = mgs.Comm(comm.Dup())
    check(group, gpu_kit, zeros_on_gpu(gpu_kit), calls=2, allreduce=lambda x: ours.Allreduce(MPI.IN_PLACE, x))
    ours.Free()
    gpu_kit.release()


@pytest.mark.worlds("host-2")
def test_on_the_host(group):
    import resource

    from tests.support.kits import NumpyKit

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    check(group, NumpyKit(), np.zeros(SKIP + LENGTH, np.uint8), calls=1)
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - before < LENGTH + (128 << 20)
