"""The registration cache, the allocator and the pool of results: what is mapped, when, and for how long."""

import logging
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import waiting
from mpigpushare.sharing import ledger, registrations
from mpigpushare.transport import staging
from tests.support import counting, kits

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.size(2), pytest.mark.once]
LENGTH = 100_000
UNDER_MPS = pytest.mark.worlds("mps-2", "real-mps-2", "real-mps-4")


@pytest.fixture
def group(caplog):
    """A Group that keeps statistics, in a process that remembers no temporaries."""
    caplog.set_level(logging.INFO, "mpigpushare")
    registrations.forget_temporaries()
    with mgs.Group(timeout=30) as group:
        yield group


@pytest.fixture
def cupy_kit():
    return kits.by_name("cupy")


def ones(kit, length=LENGTH):
    return kit.put(np.ones(length, "i4"))


def use(group, kit, x, times=1):
    for _ in range(times):
        kit.write(x, group.rank)
        group.allreduce(x, out=x, op="max")
    assert (kit.get(x) == group.size - 1).all()


def test_a_temporary_that_goes_to_two_collectives_is_not_mapped_each_time(group, kit):
    meetings = []
    for _ in range(12):
        before = counting.meetings(group)
        use(group, kit, ones(kit), times=2)
        meetings.append(counting.meetings(group) - before)
    assert meetings[6:] == [2] * 6


@pytest.mark.worlds("sliced-3", "mps-2", "real-2", "real-mps-2")
def test_a_temporary_beyond_the_staging_is_mapped_only_where_ranks_time_slice(group, cupy_kit, world, monkeypatch):
    monkeypatch.setattr(staging, "DEVICE_BYTES", (2 * LENGTH,))
    with cupy_kit.allocator("unpooled"):
        use(group, cupy_kit, ones(cupy_kit))
    assert counting.is_staged(group) == world.mps


def test_an_array_never_seen_in_a_registered_allocation_is_not_copied(group, cupy_kit):
    kit = cupy_kit
    with kit.allocator("unpooled"):
        whole = ones(kit, 4 * LENGTH)
    use(group, kit, whole[:LENGTH], times=3)
    counting.routes(group)
    before = counting.meetings(group)
    for start in range(1, 4):
        use(group, kit, kit.xp.ndarray((LENGTH - start,), "i4", whole.data + 4 * start * LENGTH))
    assert (counting.meetings(group) - before, counting.is_staged(group)) == (3, False)


def test_one_groups_new_allocations_do_not_disturb_anothers_calls(group, kit):
    x = ones(kit)
    with mgs.Group(timeout=30) as other:
        use(group, kit, x, times=5)
        before = counting.meetings(group)
        for _ in range(3):
            use(other, kit, kit.wrap(other.empty(LENGTH, "i4")), times=2)
            use(group, kit, x)
        assert counting.meetings(group) - before == 3


def test_a_second_group_tries_no_routes_and_opens_no_array_again(group, kit, sim):
    def opened(*arrays):
        imports = counting.driver_calls(sim, "cuIpcOpenMemHandle", "cuMemImportFromShareableHandle")
        with imports as work, mgs.Group(timeout=30) as other:
            for x in arrays:
                use(other, kit, x, times=3)
        return work

    with kit.allocator("unpooled"):
        arrays = [ones(kit) for _ in range(group.size + 2)]
    for x in arrays:
        use(group, kit, x, times=3)
    work = opened(*arrays)
    assert not work["cuMemImportFromShareableHandle"]
    assert work["cuIpcOpenMemHandle"] <= group.size - 1  # the Group's own flags


@pytest.mark.parametrize("busy_too", [True, False], ids=["used by both", "used by the idle one"])
def test_an_idle_group_does_not_hold_a_dropped_array(group, cupy_kit, busy_too):
    class Owner:
        pass

    kit, owner = cupy_kit, Owner()
    with kit.allocator("unpooled"):
        owner.array = ones(kit)
    memory = kit.xp.cuda.UnownedMemory(kit.address(owner.array), 4 * LENGTH, owner)
    x, alive = kit.xp.ndarray((LENGTH,), "i4", kit.xp.cuda.MemoryPointer(memory, 0)), weakref.ref(owner)
    with mgs.Group(timeout=30) as idle:
        for each in [idle, group][: 1 + busy_too]:
            use(each, kit, x, times=3)
        del x, memory, owner
        waiting.until(lambda: alive() is None, 10, lambda: "the array is still held")
        assert alive() is None
        group.barrier()


def on_a_thread_each(groups, kit, work):
    def run(own):
        own.device.use()
        with kit.use(kit.new_stream()):
            work(own)

    with ThreadPoolExecutor(len(groups)) as threads:
        list(threads.map(run, groups))


def test_threads_with_a_group_each(group, kit):
    def work(own):
        for number in range(12):
            use(own, kit, ones(kit, LENGTH + number), times=1 + number % 4)

    with mgs.Group(timeout=30) as other:
        for each in group, other:
            use(each, kit, ones(kit), times=3)
        on_a_thread_each((group, other), kit, work)


def test_a_copy_to_the_host_does_not_keep_another_thread_from_queueing_its_call(group, kit, monkeypatch):
    """Neighbours are slow to queue different calls, while their other threads would be waiting in the copy."""
    with mgs.Group(timeout=30) as other:
        arrays = {group: ones(kit), other: ones(kit)}
        for each, x in arrays.items():
            use(each, kit, x, times=4)
        slow = (group, other)[group.rank % 2]._membership.control
        records, together = slow.records, threading.Barrier(2)

        def linger():
            time.sleep(0.1)
            return records()

        def work(own):
            together.wait()
            use(own, kit, arrays[own])

        monkeypatch.setattr(slow, "records", linger)
        on_a_thread_each((group, other), kit, work)


def test_a_thread_that_lets_go_of_an_array_does_not_make_anothers_group_busy(group, kit, monkeypatch):
    """While this thread ends a grant of the other thread's Group, that thread makes a call on it."""
    failures, revoke = [], ledger.revoke

    def call():
        try:
            other.barrier()
        except mgs.Error as error:
            failures.append(error)
            revoked.wait()
            other.barrier()

    def revoke_slowly(ticket):
        if not thread.ident:
            thread.start()
            thread.join(0.2)
        revoke(ticket)

    thread, revoked = threading.Thread(target=call), threading.Event()
    with mgs.Group(timeout=30) as other:
        x = kit.wrap(other.empty(LENGTH, "i4"))
        use(other, kit, x, times=2)
        with monkeypatch.context() as patch:
            patch.setattr(ledger, "revoke", revoke_slowly)
            del x
            group.barrier()
        revoked.set()
        if not thread.ident:  # no peer had this rank's array mapped
            thread.start()
        thread.join()
    assert not failures


@UNDER_MPS
def test_many_small_views_and_a_large_one_of_a_new_array(group, cupy_kit):
    """As the gradients of a model whose last layer is large, in one flat buffer."""
    kit = cupy_kit
    with kit.allocator("unpooled"):
        flat = ones(kit)
    views = [*(flat[at : at + 10] for at in range(0, 1000, 10)), flat[1000:]]
    group.allreduce(views, out=views)
    assert (kit.get(flat) == group.size).all()


def test_a_gpu_librarys_view_of_shared_host_memory_stays_a_host_array(group, cupy_kit):
    kit, longest = cupy_kit, 24 * LENGTH  # a quarter of it is too long to go inline
    shared = group.empty(longest, "i4", memory="host")
    x = kit.wrap(shared)
    assert kit.address(x) == shared.__cuda_array_interface__["data"][0]
    for length in range(longest, longest // 8, -longest // 4):
        use(group, kit, x[:length])
    assert counting.routes(group).keys() == {"the CPUs"}


def test_with_the_allocator_temporaries_are_not_copied(group, cupy_kit):
    kit, meetings = cupy_kit, []
    with kit.xp.cuda.using_allocator(mgs.cupy_allocator):
        assert kit.xp.empty(0).size == 0
        for number in range(8):
            before = counting.meetings(group)
            use(group, kit, ones(kit, LENGTH + 999 * number))
            meetings.append(counting.meetings(group) - before)
    assert not counting.is_staged(group)
    assert meetings[1:] == [1] * 7
    group.trim()


def test_trim_frees_the_allocators_idle_blocks_and_no_others(group, cupy_kit, sim):
    kit = cupy_kit
    with kit.xp.cuda.using_allocator(mgs.cupy_allocator):
        use(group, kit, kept := ones(kit))
        group.trim()
        before = sim.live_bytes()
        use(group, kit, ones(kit, 1 << 20))
    assert sim.live_bytes() > before
    group.trim()
    assert sim.live_bytes() == before
    assert (kit.get(kept) == group.size - 1).all()
    del kept
    group.trim()


def test_the_allocator_runs_out_of_memory_as_cupys_does(group, cupy_kit, sim):
    cupy = cupy_kit.xp
    group.trim()
    with cupy.cuda.using_allocator(mgs.cupy_allocator), sim.changed(memory=sim.live_bytes() + (11 << 20)):
        kept = cupy.empty(6 << 20, "u1")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(8 << 20, "u1")
        del kept
        assert cupy.empty(8 << 20, "u1").size == 8 << 20  # in place of the idle block
    group.trim()


@pytest.mark.worlds("mps-2", "real-2", "real-mps-2")
def test_a_thousand_kept_results_lie_in_few_blocks(group, kit, world):
    x = ones(kit, (256 << 10 if world.real else 16 << 10) // 4)
    use(group, kit, x, times=3)
    before = len(ledger._claims)
    kept = [group.allreduce(x) for _ in range(1000)]
    assert len({kit.address(each) for each in kept}) == 1000
    assert len(group._engine.worker.results.pool.blocks) <= 16
    assert len(ledger._claims) - before <= 16 * (group.size - 1)
    assert all((kit.get(each) == group.size * (group.size - 1)).all() for each in kept[::111])


@pytest.mark.parametrize("level", ["info", ""])
def test_the_statistics_at_close(kit, caplog, monkeypatch, level):
    caplog.set_level(logging.WARNING, "mpigpushare")  # it is put back afterwards
    caplog.handler.setLevel(logging.INFO)
    monkeypatch.setenv("MPIGPUSHARE_LOG", level)
    with mgs.Group(timeout=30) as group:
        use(group, kit, kit.wrap(group.empty(LENGTH, "i4")), times=5)
        for _ in range(2):
            group.bcast(ones(kit, 2 * LENGTH)[::2])
        assert not caplog.text
    if not level:
        assert not caplog.text and not group._engine.worker.statistics
        return
    assert re.search(r"allreduce +5 +2,000,000 +(in kernels|executors)\n", caplog.text)
    elsewhere = "out is a temporary" if kit.name == "torch" else "another rank's array is not mapped"
    reason = elsewhere if group.rank else "x is strided"
    assert re.search(rf"bcast +2 +800,000 +.*staged.* {reason}", caplog.text)


@pytest.mark.parametrize("step", [1, 2], ids=["mapped", "staged"])
def test_a_plan_that_one_rank_captures_and_another_calls(group, kit, step):
    x = ones(kit, 2000)[::step]
    with group.plan("allreduce", x, out=x) as plan:
        run = plan
        for number in range(14):
            if number == 3 and group.rank == group.size - 1:
                run = kit.capture(plan)
            kit.write(x, number)
            if number % 3 == group.rank:
                kit.delay(0.005)
            plan() if number % 4 == 1 else run()
            assert (kit.get(x) == number * group.size).all()
