"""Which arrays are mapped, which are staged, and that neither keeps memory for long."""

import functools
import gc
import random
import types

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.algorithms import choice
from mpigpushare.sharing import deferred, pool, registrations
from mpigpushare.transport import gpu
from tests.support import reference

pytestmark = [pytest.mark.gpu, pytest.mark.one_node]
LENGTH = 100_000


def work_of(sim, call):
    """Count the copies, mappings and allocations that a call makes on this rank."""
    names = ("cuMemcpyAsync", "launches of copies", "cuIpcOpenMemHandle", "cuMemAlloc")
    before = sum(sim.counts[name] for name in names)
    call()
    return sum(sim.counts[name] for name in names) - before


def test_a_plain_loop_becomes_zero_copy(group, kit, sim):
    flat, kept = kit.put(np.ones(LENGTH + 8, "i4")), []

    def loop():
        for _ in range(4):
            kept[:] = [group.allreduce(flat[8:])]
        kit.synchronize()

    loop()
    assert work_of(sim, loop) == 0
    assert (kit.get(kept[0]) == group.size).all()


@pytest.mark.size(2)
def test_temporaries_are_never_mapped(group, kit, sim):
    def step():
        x = kit.put(np.ones(LENGTH, "i4"))
        group.allreduce(x, out=x)

    step()
    exports = sim.counts["cuIpcGetMemHandle"]
    for _ in range(5):
        step()
    assert sim.counts["cuIpcGetMemHandle"] == exports


@pytest.mark.parametrize("name", ["allreduce", "scan"])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_temporary_and_a_new_result(group, kit, name, step):
    length = choice.PINNED_STAGING_BYTES // 4 + 1001
    for seed in range(12):  # enough for a program to become a graph
        arrays = reference.inputs(group.size, [step * length], "f4", seed)
        whole = kit.put(arrays[group.rank])
        found = getattr(group, name)(whole[::step])
        reference.assert_same_bits(kit.get(found), reference.result(name, [a[::step] for a in arrays], group.rank))
        reference.assert_same_bits(kit.get(whole), arrays[group.rank])


@pytest.mark.size(2)
def test_a_temporary_is_copied_only_once_into_a_new_result(kit, sim, monkeypatch):
    monkeypatch.setattr(gpu, "DEVICE_STAGING_BYTES", (64 << 10,))  # staging would take many rounds
    work = []
    with mgs.Group(timeout=60) as group:
        for _ in range(4):
            x = kit.put(np.ones(choice.PINNED_STAGING_BYTES // 4 + 1, "i4"))
            work.append(work_of(sim, functools.partial(group.allreduce, x)))
    assert work[-1] <= 1


@pytest.mark.parametrize("everywhere", [True, False])
def test_memory_that_is_really_freed_is_never_stale_and_does_not_pile_up(group, kit, world, everywhere):
    rng, usage, most = random.Random(5), [], (8 << 20) if world.real else LENGTH
    lasting = kit.put(np.zeros(2 * most, "i4"))
    for number in range(200 if world.real else 40):
        length = most + rng.randrange(3) * most // 2
        frees = everywhere or group.rank == group.size - 1
        x = kit.xp.empty_like(lasting[:length]) if frees else lasting[:length]
        for repeat in range(1 + number % 3):  # from the second call on it is mapped
            kit.write(x, number + repeat)
            group.allreduce(x, out=x)
        assert (kit.get(x[:: length // 50]) == (number + repeat) * group.size).all()
        del x
        kit.free_cache()
        if number % 10 == 0:
            group.barrier()
            usage.append(kit.memory_in_use())
            group.barrier()
    assert max(usage[1:]) - usage[1] <= 3 * 8 * most * (group.size if world.real else 1)


@pytest.mark.real
def test_a_tensor_whose_storage_is_resized_is_mapped_anew(group):
    torch = pytest.importorskip("torch")
    x = torch.ones(8 << 20, dtype=torch.int32, device="cuda")
    for value in range(4):
        for _ in range(3):
            group.allreduce(x.fill_(value), out=x)
        assert x.cpu().unique().tolist() == [value * group.size]
        x.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        x.untyped_storage().resize_(x.numel() * 4)


@pytest.mark.real
@pytest.mark.parametrize("holder", ["plan", "share"])
def test_plans_and_tables_keep_the_memory_that_a_tensor_gives_up(group, holder):
    torch = pytest.importorskip("torch")
    x = torch.ones(1 << 20, device="cuda")
    with group.plan("allreduce", x, out=x) if holder == "plan" else group.share(x):
        before = torch.cuda.memory_allocated()
        x.data = torch.empty(0, device="cuda")  # as Module.to does
        assert torch.cuda.memory_allocated() == before


def test_results_that_outlive_their_group_are_freed_block_by_block(kit, sim):
    with mgs.Group(timeout=60) as group:
        x = group.empty(pool.BLOCK_BYTES, "u1")
        kept = [group.allreduce(x) for _ in range(8)]  # in blocks of 1, 1, 2 and 4
    before = sim.live_allocations()
    del kept[1:]
    deferred.collect()
    assert sim.live_allocations() == before - 3


def test_small_results_that_are_kept_do_not_keep_the_blocks_of_large_ones(kit):
    with mgs.Group(timeout=60) as group:
        x, small, kept = group.empty(6 << 20, "u1"), group.empty(10, "u1"), []
        for rows in (1 << 20, 2 << 20, 4 << 20):
            each = rows // group.size
            large = group.alltoallv(kit.wrap(x)[: each * group.size], kit.put(np.full(group.size, each)))
            kept.append(group.allgatherv(small))
            assert len(large) == each * group.size
        del large
        group.trim()
        assert [block.size for block in group._engine.describer.results.pool.blocks] == [pool.BLOCK_BYTES]


def test_results_that_the_user_keeps_stay_as_they_are(group, kit, monkeypatch):
    monkeypatch.setattr(pool, "MAX_BLOCKS", 5)
    x, kept = kit.put(np.zeros(LENGTH, "i4")), []
    for number in range(12):
        kit.write(x, number)
        kept.append(group.allreduce(x)[:3])
    group.trim()
    assert [kit.get(each)[0] for each in kept] == [number * group.size for number in range(12)]


def test_the_pool_lets_go_of_sizes_that_are_no_longer_used(group, kit, sim, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_BYTES", 0)
    x = kit.put(np.zeros(4 * LENGTH, "i4"))
    group.trim()
    for length in range(LENGTH, 4 * LENGTH, LENGTH // 5):
        group.allreduce(x[:length])
    during = sim.live_allocations()
    for _ in range(600):
        group.barrier()
    assert during - sim.live_allocations() <= 5
    assert not group._engine.describer.results.pool.blocks


@pytest.mark.size(2)
def test_registrations_are_bounded_and_end_when_idle(group, kit, sim, monkeypatch):
    monkeypatch.setattr(registrations, "MAX_ORDINARY_BYTES", 2 * 4 * LENGTH)
    monkeypatch.setattr(registrations, "IDLE_CALLS", 100)
    gc.collect()
    group.trim()
    with kit.allocator("unpooled"):  # one registration would serve all the arrays in a pool's block
        arrays = [kit.put(np.ones(LENGTH, "i4")) for _ in range(4)]
    for x in arrays * 3:
        group.allreduce(x, out=x, op="max")
    held = group._engine.mappings._grants
    assert len(held) == (2 if group.rank == group.size - 1 else len(held)) <= 2
    for _ in range(600):
        group.barrier()
    assert not held


def test_own_memory_is_bounded_whatever_the_size(group, kit, sim):
    group.trim()
    with kit.allocator("async"):
        x = kit.xp.zeros(36 << 20, "i4")
    before = sim.live_bytes()
    group.allreduce(x, out=x)
    kit.synchronize()
    assert sim.live_bytes() - before <= 80 << 20


def test_an_array_that_moves_between_two_allocations(group, kit, sim):
    with kit.allocator("unpooled"):
        x, other = (kit.put(np.full(LENGTH, value, "i4")) for value in (1, 10))
    out, memories = kit.wrap(group.empty(LENGTH, "i4")), {1: x.data, 10: other.data}
    for value in (1, 1, 1, 10, 1, 10, 1):
        if group.rank == group.size - 1:
            x.data = memories[value]  # as tensor.data = ... does
        assert (kit.get(group.allreduce(x, out=out)) == group.size - 1 + value).all()


def test_an_array_that_cannot_be_exported_is_staged(group, kit, sim):
    x = kit.put(np.ones(LENGTH, "i4"))
    group.allreduce(x, out=x, op="max")
    with sim.failing("cuIpcGetMemHandle"):
        for _ in range(3):
            assert (kit.get(group.allreduce(x, out=x, op="max")) == 1).all()


def test_results_for_an_unknown_library_come_from_the_pool(group, kit, sim):
    source, kept = kit.put(np.ones(LENGTH, "i4")), []
    x = types.SimpleNamespace(__cuda_array_interface__=source.__cuda_array_interface__)

    def loop():
        for _ in range(5):
            kept[:] = [group.allreduce(x)]
            kit.synchronize()

    loop()
    before = sim.counts["cuMemAlloc"]
    loop()
    assert sim.counts["cuMemAlloc"] == before
    assert (kit.get(kit.wrap(kept[0])) == group.size).all()


def test_two_groups_leave_each_others_graphs_alone(group, kit, sim):
    x, made = kit.put(np.ones(100, "i4")), []
    with mgs.Group(timeout=60) as other:
        for _ in range(5):
            for each in [group] * 20 + [other] * 20:
                each.allreduce(x, out=x, op="max")
                kit.synchronize()
            made.append(sim.counts["cuGraphInstantiate"])
    assert made[-1] == made[2]


@pytest.mark.parametrize("length", [1000, 400_000])
def test_a_repeated_call_on_new_allocations_at_one_address(group, kit, length):
    for number in range(20):
        x = kit.xp.ones_like(kit.put(np.zeros(length, "i4")))
        assert (kit.get(group.allreduce(x, out=x)) == group.size).all(), number
        del x
        kit.free_cache()
