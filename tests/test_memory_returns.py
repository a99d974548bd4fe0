"""A program that fits on the GPU without the library fits with it: memory goes back when the program lets go."""

import time

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support import queues
from tests.support.messages import neighbours

pytestmark = [pytest.mark.quick(1), pytest.mark.whole_gpu]
MIB = 1 << 20
USED = 4 * MIB  # elements of float32. Calls take only the start of an array, and the peers map all of it.


def use(kit, x, call):
    """Pass the start of an array often enough for it to be mapped."""
    part = x[:USED]
    kit.write(part, 1)
    for _ in range(8):
        call(part)
    np.testing.assert_array_equal(kit.get(part), 1)


def drop_and_allocate(way):
    from mpi4py import MPI

    with queues.groups(1) as (kit, group):
        world, (before, after) = MPI.COMM_WORLD, neighbours(group)
        comm, half = mgs.Comm(world.Dup()), USED // 2
        call = {
            "allreduce": lambda x: group.allreduce(x, out=x, op="max"),
            "start": lambda x: group.start("allreduce", x, out=x, op="max").wait(),
            "exchange": lambda x: group.exchange([(x[:half], after)], [(x[half:], before)]),
            "Comm": lambda x: comm.Allreduce(MPI.IN_PLACE, x, MPI.MAX),
        }[way]
        kit.xp.get_default_memory_pool().set_limit(size=448 * MIB)  # a full card: two arrays never fit
        x = kit.xp.empty(64 * MIB, "f4")
        use(kit, x, call)
        for turn in range(group.size):  # the other ranks are in plain MPI meanwhile
            if turn == group.rank:
                del x
                x = kit.xp.empty(64 * MIB, "f4")
            world.Barrier()
        use(kit, x, call)
        del x  # on all ranks at once, and a larger array follows, so the pool really frees this one
        use(kit, kit.xp.empty(80 * MIB, "f4"), call)
        comm.Free()


@pytest.mark.parametrize("way", ["allreduce", "start", "exchange", "Comm"])
@pytest.mark.parametrize("placement", queues.PLACEMENTS)
def test_a_dropped_arrays_memory_serves_the_next_allocation(gpu_node, placement, way):
    queues.run(drop_and_allocate, way, node=gpu_node, placement=placement)


def drop_results(started):
    from cuda.bindings import driver

    with queues.groups(1) as (kit, group):
        x, tiny = kit.xp.ones(USED, "f4"), kit.xp.ones(4, "f4")
        if started:
            results = [group.start("allreduce", x) for _ in range(16)]
            time.sleep(0.5)  # the library's thread makes the results
            results = [request.wait() for request in results]
        else:
            results = [group.allreduce(x) for _ in range(16)]
        assert all((kit.get(result) == group.size).all() for result in results)
        addresses = [kit.address(result) for result in results]
        del results
        for _ in range(300):
            group.allreduce(tiny, out=tiny, op="max")
        kit.free_cache()
        held = sum(driver.cuMemGetAddressRange(address)[0] == driver.CUresult.CUDA_SUCCESS for address in addresses)
        # The pool may keep 32 MiB, and the blocks of the last four results, with their neighbours in those blocks.
        assert held <= 8, f"{held} of {len(addresses)} dropped results are still allocated"


@pytest.mark.parametrize("started", [True, False], ids=["started", "blocking"])
def test_dropped_results_are_freed_within_some_hundred_calls(gpu_node, started):
    queues.run(drop_results, started, node=gpu_node)


def grow_under_the_allocator(growing):
    """Each of one rank's arrays fits on the GPU, and together they would fill it twice."""
    from cuda.bindings import driver

    with queues.groups(1) as (kit, group):
        kit.xp.cuda.set_allocator(mgs.cupy_allocator)
        kit.xp.ones(1)
        _, free, _ = driver.cuMemGetInfo()
        for tenths in range(2, 7):
            length = free // 4 * tenths // 10 if group.rank == growing else USED
            use(kit, kit.xp.empty(length, "f4"), lambda x: group.allreduce(x, out=x, op="max"))


@pytest.mark.parametrize("growing", [0, 1])
def test_arrays_may_grow_under_the_librarys_allocator(gpu_node, growing):
    queues.run(grow_under_the_allocator, growing, node=gpu_node)
