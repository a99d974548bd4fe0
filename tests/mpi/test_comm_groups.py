"""The Groups that communicators share: when they are made, how many are kept, and that Free waits for nobody."""

import gc
import os
import threading
import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare import seam
from mpigpushare.compat import kept_groups

pytestmark = pytest.mark.once


@pytest.fixture
def none_kept(monkeypatch):
    """Begin without any Group, and close those of the test."""
    monkeypatch.setattr(kept_groups, "_kept", {})
    monkeypatch.setattr(kept_groups, "_warned", set())
    kept_groups.untidy.clear()
    yield
    kept_groups.untidy.clear()
    for kept in kept_groups._kept.values():
        seam.leave(kept.group)


def group_after_sum(derived, kit):
    x = kit.put(np.full(2, derived.rank + 1.0))
    derived.Allreduce(MPI.IN_PLACE, x)
    assert kit.get(x).tolist() == [derived.size * (derived.size + 1) / 2] * 2
    return derived._comm_group.group


def test_a_group_is_made_at_the_first_gpu_collective_and_serves_the_same_ranks(comm, gpu_kit, gpu, none_kept):
    first = mgs.Comm(comm).Dup()
    first.Allreduce(MPI.IN_PLACE, np.ones(2))
    assert not kept_groups._kept
    group = group_after_sum(mgs.Comm(MPI.Intracomm(first)), gpu_kit)
    assert (first._comm_group.group, group.device, group._membership.options.timeout) == (group, gpu.device, None)
    first.Free()
    same, backwards = mgs.Comm(comm).Split(0, comm.rank), mgs.Comm(comm).Split(0, -comm.rank)
    assert group_after_sum(same, gpu_kit) is group
    assert (group_after_sum(backwards, gpu_kit) is group) == (comm.size == 1)
    same.Free()
    backwards.Free()


@pytest.mark.size(2)
def test_free_waits_for_nobody_and_ranks_may_free_in_any_order(comm, gpu_kit):
    class Owner:
        def __init__(self):
            self.comm = mgs.Comm(comm).Dup()
            assert group_after_sum(self.comm, gpu_kit)

        def __del__(self):
            self.comm.Free()

    owners = [Owner() for _ in range(3)]
    if comm.rank:
        comm.recv(source=comm.rank - 1)
    while owners:
        del owners[comm.rank % len(owners)]
    if comm.rank + 1 < comm.size:
        comm.send("all are freed", comm.rank + 1)


@pytest.mark.simulated
@pytest.mark.one_node
def test_a_group_that_holds_much_memory_ends_with_its_last_communicator(comm, gpu_kit, sim, none_kept, monkeypatch):
    def held():
        gc.collect()
        gpu_kit.xp.get_default_memory_pool().free_all_blocks()
        return sim.live_bytes(), sim.open_mappings()

    def use(own):
        x, every_other = gpu_kit.put(np.ones(1 << 18)), MPI.DOUBLE.Create_vector(1 << 17, 1, 2).Commit()
        for _ in range(3):
            own.Allreduce(MPI.IN_PLACE, x)
            own.Allreduce(MPI.IN_PLACE, x + 0)
            own.Bcast([x, 1, every_other])
        every_other.Free()
        return own._comm_group.group

    monkeypatch.setattr(kept_groups, "MOST_IDLE_BYTES", 1 << 20)
    found, world = [], mgs.Comm(comm)
    for _ in range(3):  # at first, also what earlier tests have left
        first, last = world.Dup(), world.Dup()
        group = use(first)
        assert group_after_sum(last, gpu_kit) is group
        first.Free()
        assert use(last) is group
        using = held()
        if comm.rank:
            comm.recv(source=comm.rank - 1)
        last.Free()
        if comm.rank + 1 < comm.size:
            comm.send("it is freed", comm.rank + 1)
        assert not kept_groups._kept
        world.barrier()
        found.append(held())
        assert found[-1][0] <= using[0] - (2 << 20)
    assert found[2] == found[1]


@pytest.mark.size(2)
def test_a_group_that_a_peer_has_closed_makes_way_for_a_new_one(comm, gpu_kit, none_kept, monkeypatch):
    monkeypatch.setattr(kept_groups, "MOST_IDLE_BYTES", 1 << 40 if comm.rank else -1)
    groups = []
    for _ in range(2):
        groups.append(group_after_sum(own := mgs.Comm(comm).Dup(), gpu_kit))
        own.Free()
    assert None not in groups
    assert [kept.group for kept in kept_groups._kept.values()] == groups[1:] * bool(comm.rank)


@pytest.mark.simulated
def test_a_free_during_a_capture_leaves_the_memory_for_later(comm, gpu_kit, none_kept, monkeypatch):
    monkeypatch.setattr(kept_groups, "MOST_IDLE_BYTES", -1)
    own = mgs.Comm(comm).Dup()
    assert group_after_sum(own, gpu_kit)
    with gpu_kit.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        own.Free()
        stream.end_capture()
    assert kept_groups._kept
    mgs.Comm(comm).Barrier()
    assert not kept_groups._kept


def test_communicators_that_are_never_freed_cost_no_descriptors_and_little_memory(comm, gpu_kit):
    def split(count):
        made = [mgs.Comm(comm).Split(comm.rank % 2) for _ in range(count)]
        assert len({group_after_sum(each, gpu_kit) for each in made}) == 1
        handles.extend(each.handle for each in made)
        del made
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/mpigpushare/*")])
        return len(os.listdir("/proc/self/fd")), sum(trace.size for trace in ours.traces)

    handles = []
    tracemalloc.start()
    try:
        before, after = split(4), split(24)
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert after[1] - before[1] < 24 * 2000  # MPI's own communicator takes more
    for handle in handles:
        MPI.Comm.fromhandle(handle).Free()


@pytest.mark.size(2)
def test_beyond_the_bound_all_ranks_stage_until_a_communicator_is_freed(comm, gpu_kit, none_kept, monkeypatch, caplog):
    monkeypatch.setattr(kept_groups, "MOST_KEPT", 1 if comm.rank == 1 else 9)
    plain = comm.Dup()
    first, later = group_after_sum(mgs.Comm(plain), gpu_kit), [mgs.Comm(comm).Split(0, -comm.rank) for _ in range(3)]
    assert [group_after_sum(each, gpu_kit) for each in later[:2]] == [None, None]
    assert caplog.text.count("staged through the host") == (later[0].rank == 0)
    plain.Free()
    assert group_after_sum(later[2], gpu_kit)
    if comm.rank == 1:
        with pytest.raises(mgs.Error, match="closed"):
            first.barrier()
    for each in later:
        each.Free()
    again = mgs.Comm(comm).Dup()  # the other ranks still have the first Group
    assert group_after_sum(again, gpu_kit) not in (None, first)
    again.Free()


@pytest.mark.size(2)
def test_collectives_are_staged_with_a_warning_if_there_can_be_no_group(comm, gpu_kit, none_kept, monkeypatch, caplog):
    monkeypatch.setattr("mpigpushare.node.membership.MAX_GROUPS", 0 if comm.rank == 1 else 256)
    for _ in range(2):
        own = mgs.Comm(comm).Dup()
        assert group_after_sum(own, gpu_kit) is group_after_sum(own, gpu_kit) is None
        own.Free()
    assert caplog.text.count("staged through the host") == (comm.rank == 0)


def test_a_new_communicator_does_not_get_a_group_that_has_failed_on_some_rank(comm, gpu_kit, none_kept, monkeypatch):
    first, second = (mgs.Comm(comm).Dup() for _ in range(2))
    failed = group_after_sum(first, gpu_kit)
    monkeypatch.setattr(seam, "has_failed", lambda group: group is failed and comm.rank == 0)
    assert group_after_sum(second, gpu_kit) not in (None, failed)
    monkeypatch.setattr(seam, "has_failed", lambda group: False)
    first.Free()
    second.Free()


def test_threads_call_on_communicators_that_share_a_group(comm, gpu_kit, gpu):
    def work(own, base):
        gpu.device.use()
        for step in range(12):
            own.Allreduce(np.full(2, step), np.zeros(2, int))
            own.Allgather(x := gpu_kit.put(np.full(2, base + step)), out := gpu_kit.put(np.zeros(2 * own.size, int)))
            found.append((gpu_kit.get(out) == gpu_kit.get(x)[0]).all())

    found, derived = [], [mgs.Comm(comm).Dup() for _ in range(2)]
    assert group_after_sum(derived[0], gpu_kit) is group_after_sum(derived[1], gpu_kit)
    threads = [threading.Thread(target=work, args=(own, 100 * index)) for index, own in enumerate(derived)]
    for thread in threads[:: 1 if comm.rank % 2 else -1]:
        thread.start()
    for thread, own in zip(threads, derived, strict=True):
        thread.join()
        own.Free()
    assert found == [True] * 24
