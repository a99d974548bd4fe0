"""Which arrays are mapped, which are staged, and that neither keeps memory for long."""

import gc
import random
import types

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.algorithms import choice
from mpigpushare.sharing import deferred, pool, registrations
from tests.support import reference

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.once]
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
    for seed in range(3):
        arrays = reference.inputs(group.size, [step * length], "f4", seed)
        whole = kit.put(arrays[group.rank])
        found = getattr(group, name)(whole[::step])
        reference.assert_same_bits(kit.get(found), reference.result(name, [a[::step] for a in arrays], group.rank))
        reference.assert_same_bits(kit.get(whole), arrays[group.rank])


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.whole_gpu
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


def test_results_that_the_user_keeps_stay_as_they_are(group, kit, monkeypatch):
    monkeypatch.setattr(pool, "MOST_BYTES", 2 * pool.BLOCK_BYTES)
    x, kept = kit.put(np.zeros(LENGTH, "i4")), []
    for number in range(12):
        kit.write(x, number)
        kept.append(group.allreduce(x)[:3])
    group.trim()
    assert [kit.get(each)[0] for each in kept] == [number * group.size for number in range(12)]


def test_the_pool_is_bounded_whatever_is_kept(group, kit, monkeypatch):
    monkeypatch.setattr(pool, "MOST_BYTES", 4 * pool.BLOCK_BYTES)
    x, kept, results = kit.put(np.ones(16 * LENGTH, "i4")), [], group._engine.worker.results
    group.trim()
    for number, length in enumerate(range(LENGTH, 16 * LENGTH, LENGTH)):
        kept[number % 3 :] = [group.allreduce(x[:length])]
        assert sum(block.size for block in results.pool.blocks) <= pool.MOST_BYTES
    assert all((kit.get(each) == group.size).all() for each in kept)
    kept.clear()
    group.trim()
    assert not results.pool.blocks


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
    grants = group._engine.worker.mappings._grants
    held = [each for each in grants if each.is_lent]
    assert len(held) == (2 if group.rank == group.size - 1 else len(held)) <= 2
    for _ in range(600):
        group.barrier()
    assert not any(each.is_lent for each in grants)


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


@pytest.mark.parametrize("length", [1000, 400_000])
def test_a_repeated_call_on_new_allocations_at_one_address(group, kit, length):
    for number in range(20):
        x = kit.xp.ones_like(kit.put(np.zeros(length, "i4")))
        assert (kit.get(group.allreduce(x, out=x)) == group.size).all(), number
        del x
        kit.free_cache()
