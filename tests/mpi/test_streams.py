"""Calls are ordered with the user's streams, and with each other."""

import concurrent.futures
import mmap
import random
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.cuda import driver, memory, steps, streams
from tests.support.kits import by_name

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("length", [256, 70_000])
def test_no_synchronize_is_needed_before_or_after(group, kit, world, length):
    rounds, rng = 1000 if world.real else 100, random.Random(length)
    x, out = (kit.put(np.zeros(length, "i4")) for _ in range(2))
    results = kit.put(np.zeros((rounds, length), "i4"))
    kit.synchronize()
    with kit.use(kit.new_stream()):
        for number in range(rounds):
            late, on_cpu = rng.randrange(4 * group.size), rng.random() < 0.5
            if late == group.rank:
                time.sleep(2e-4) if on_cpu else kit.delay(2e-4)
            kit.write(x, number * (group.rank + 1))
            kit.write(out, -1)
            group.allreduce(x, out=out)
            kit.write(x, -2)
            kit.write(results[number], out)
        found = kit.get(results)
    assert (found == np.arange(rounds)[:, None] * (group.size * (group.size + 1) // 2)).all()


@pytest.mark.parametrize("first", ["legacy", "blocking"])
def test_the_legacy_stream_and_a_blocking_one_still_order_each_other(group, first):
    import cupy

    kit, blocking = by_name("cupy"), cupy.cuda.Stream()
    writer, caller = (cupy.cuda.Stream.null, blocking)[:: 1 if first == "legacy" else -1]
    x = kit.put(np.zeros(70_000, "i4"))
    for number in range(5):
        with writer:
            kit.delay(0.02 if group.rank == group.size - 1 else 0)
            kit.write(x, number)
        with caller:
            group.allreduce(x, out=x)
            assert (kit.get(x) == number * group.size).all()


def test_a_loop_that_waits_for_each_result(group, kit):
    """Streams are idle at each call, but for one rank's now and then, so flags pass by the CPU."""
    x, out = (kit.put(np.zeros(1000, "i4")) for _ in range(2))
    with group.plan("allreduce", x, out=out) as plan:
        for number in range(150):
            kit.write(x, number + group.rank)
            kit.synchronize()
            group.barrier()
            if number % 10 == 9 and group.rank == number // 10 % group.size:
                kit.delay(0.001)
            plan() if number < 75 else group.allreduce(x, out=out)
            assert (kit.get(out) == number * group.size + sum(range(group.size))).all()


@pytest.mark.one_node
def test_a_call_does_not_wait_for_the_gpu(group, kit):
    x = kit.put(np.zeros(70_000, "i4"))
    for _ in range(3):
        group.allreduce(x, out=x)
    kit.delay(0.5 if group.rank == 0 else 0)
    group.allreduce(x, out=x)
    assert not kit.is_idle()
    kit.synchronize()


@pytest.mark.parametrize("length", [10, 70_000])
def test_calls_run_in_call_order_whatever_their_streams(group, kit, length):
    x, sides = kit.put(np.ones(length, "i8")), [kit.new_stream() for _ in range(3)]
    kit.synchronize()
    for number in range(6):
        side = sides[(number + group.rank) % 3]
        with kit.use(side):
            kit.delay(0.01 if number % 3 == 0 else 0)
        group.allreduce(x, out=x, stream=side)
    kit.synchronize(side)
    assert (kit.get(x) == group.size**6).all()


def test_a_stream_that_has_the_handle_of_one_that_is_gone_runs_after_that(group):
    kit = by_name("cupy")
    x = kit.put(np.ones(100, "i4"))
    group.allreduce(x, out=x, op="max")
    kit.synchronize()
    with kit.new_stream():
        kit.delay(0.05)
        kit.write(x, 2)
        group.allreduce(x, out=x)
    with kit.new_stream():
        group.allreduce(x, out=x)
        assert (kit.get(x) == 2 * group.size**2).all()


def test_a_new_result_on_another_stream_than_the_current(group, kit):
    x, side = kit.put(np.ones(100, "i4")), kit.new_stream()
    kit.synchronize()
    found = group.allreduce(x, stream=side)
    with kit.use(side):
        assert (kit.get(found) == group.size).all()


def test_shared_arrays_follow_the_stream_of_the_library_last_seen(group, kit):
    shared = group.empty(1000, "i4")
    view = kit.wrap(shared)
    group.allreduce(view, out=view)
    kit.synchronize()
    with kit.use(kit.new_stream()):
        kit.delay(0.02)
        kit.write(view, 1)
        group.allreduce(shared, out=shared)
        assert (kit.get(view) == group.size).all()


def test_the_copy_of_an_overlapping_x_comes_after_the_call_before(group, kit):
    x, whole = kit.put(np.ones(1000, "i4")), kit.put(np.zeros(1001, "i4"))
    first, second = kit.new_stream(), kit.new_stream()
    kit.synchronize()
    with kit.use(first):
        kit.delay(0.05)
        group.allreduce(x, out=whole[:-1])
    with kit.use(second):
        assert (kit.get(group.allreduce(whole[:-1], out=whole[1:])) == group.size**2).all()


def test_pinned_memory_is_read_after_all_that_a_blocking_stream_waits_for(group):
    import cupy

    kit, shared = by_name("cupy"), group.empty(100, "i4", memory="host")
    np.asarray(shared)[:] = 0
    pinned, blocking = cupy.asarray(shared), cupy.cuda.Stream()
    kit.delay(0.1)
    kit.write(pinned, 1)
    assert (group.allreduce(np.asarray(shared), stream=blocking) == group.size).all()


@pytest.mark.one_node
def test_host_memory_that_becomes_pinned_is_read_after_its_stream(group, gpu):
    kit, host, out = by_name("cupy"), np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), "i4"), np.ones(1, "i4")
    sevens = kit.put(np.full(1, 7, "i4"))
    assert group.allreduce(host[:1], out=out) == 0
    memory.register(gpu, host.ctypes.data, host.nbytes)
    kit.delay(0.1)
    steps.copy(host.ctypes.data, kit.address(sevens), 4)(0)
    group.allreduce(host[:1], out=out, stream=0)
    memory.unregister(gpu, host.ctypes.data)
    assert out == 7 * group.size


@pytest.mark.one_node
def test_threads_share_no_results_through_the_per_thread_stream(group):
    kit, addresses = by_name("cupy"), []
    x = kit.put(np.ones(100, "i4"))
    kit.synchronize()

    def call_twice():
        group.device.use()
        addresses.append({kit.address(group.allreduce(x, stream=streams.PER_THREAD_DEFAULT)) for _ in range(2)})
        driver.call("cuStreamSynchronize", streams.PER_THREAD_DEFAULT)

    call_twice()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(call_twice).result()
    assert [len(each) for each in addresses] == [1, 1]
    assert addresses[0] != addresses[1]


@pytest.mark.one_node
@pytest.mark.size(2)
def test_freeing_does_not_wait_for_a_plan_that_waits_for_a_peer(kit):
    with mgs.Group(timeout=30) as group:
        plan, dropped = group.plan("allreduce", kit.put(np.ones(100, "i4"))), group.empty(10, "i4")
        del dropped
        for step in (group.barrier, plan) if group.rank else (plan, group.barrier):
            step()
        assert (kit.get(plan()) == group.size).all()


@pytest.mark.worlds("alone-1")
def test_an_allocation_that_needs_the_room_waits_for_freeing_despite_a_plan(group, kit, sim):
    nbytes = 16 << 20
    with group.plan("allreduce", kit.put(np.ones(100, "i4"))):
        group.trim()
        dropped = group.empty(nbytes, "u1")
        with sim.changed(memory=sim.live_bytes() + nbytes // 2):
            kit.delay(1.5)
            del dropped
            assert group.empty(nbytes, "u1").nbytes == nbytes
