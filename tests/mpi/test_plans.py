"""Plans, and their capture in CUDA graphs."""

import gc

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.algorithms import choice
from mpigpushare.transport import channel, staging
from tests.support import reference
from tests.support.layouts import Placed
from tests.support.reference import assert_same_bits


@pytest.mark.parametrize("name", reference.FIXED_SIZE)
def test_a_plan_of_every_collective(group, kit, world, name):
    for length, kind in ((5, "strided"), (40_001, "plain")):
        shape = (group.size, length) if name in reference.BY_RANK else (length,)
        x = Placed(kit, group, np.zeros(shape, "i4"), kind).array
        with group.plan(name, x, root=group.size - 1) as plan:
            assert plan.capturable == (kit.on_gpu and world.nodes == 1)
            for seed in range(2):
                arrays = reference.inputs(group.size, shape, "i4", seed)
                kit.write(x, kit.put(arrays[group.rank]))
                found, expected = plan(), reference.result(name, arrays, group.rank, root=group.size - 1)
                assert found is None if expected is None else np.array_equal(kit.get(found), expected)
        with pytest.raises(mgs.Error, match="plan is closed"):
            plan()
        plan.close()


@pytest.mark.one_node
@pytest.mark.parametrize(("length", "kind"), [(300, "plain"), (100_000, "plain"), (100_000, "strided")])
def test_replays_with_new_inputs_a_slow_rank_and_an_epoch_that_wraps(group, gpu_kit, monkeypatch, length, kind):
    monkeypatch.setattr(channel, "FIRST_EPOCH", 2**32 - 21)
    monkeypatch.setattr(staging, "DEVICE_BYTES", (320 << 10,))
    monkeypatch.setattr(choice, "PINNED_STAGING_BYTES", 0)
    kit, replays = gpu_kit, 100
    x, out = (Placed(kit, group, np.zeros(length, "i4"), kind).array for _ in range(2))
    results = kit.put(np.zeros((replays, length), "i4"))
    with group.plan("allreduce", x, out=out) as plan:
        launch = kit.capture(lambda: (plan(), plan()))
        for number in range(replays):
            kit.delay(3e-4 if group.rank == number // 10 % group.size else 0)
            kit.write(x, number + group.rank)
            plan() if number % 7 == 0 else launch()
            kit.write(results[number], out)
        found = kit.get(results)
    assert (found == np.arange(replays)[:, None] * group.size + sum(range(group.size))).all()


def test_a_plan_keeps_its_arrays_through_trim_and_ordinary_calls(group, kit):
    arrays = reference.inputs(group.size, [100_001], "i4")
    plan, stream = group.plan("allreduce", kit.put(arrays[group.rank]), op="max"), kit.new_stream()
    gc.collect()
    group.trim()
    group.allreduce(kit.put(np.zeros(100_001, "i4")))
    kit.synchronize()
    found = plan(stream)
    kit.synchronize(stream)
    assert_same_bits(kit.get(found), reference.reduce(arrays, "max"))
    plan.close()


@pytest.mark.one_node
def test_the_same_bits_on_both_sides_of_every_threshold(group, kit):
    limits = {32 << 10, (2 << 20) // group.size, 8 << 10}  # the mailbox, an inline reduction, one block
    limits |= {132 // group.size * group.size << 13}  # a full grid
    limits |= {choice.PACKETS_BYTES, choice.LINKED_PACKETS_BYTES, choice.PINNED_STAGING_BYTES, choice.ONE_SHOT_BYTES}
    arrays = reference.inputs(group.size, [max(limits) // 4 + 1], "f4")
    expected, x = reference.reduce(arrays), kit.put(arrays[group.rank])
    for length in sorted({limit // 4 + more for limit in limits for more in (0, 1)}):
        assert_same_bits(kit.get(group.allreduce(kit.put(arrays[group.rank][:length]))), expected[:length], "new")
        assert_same_bits(kit.get(group.allreduce(x[:length])), expected[:length], "coming back")
        with group.plan("allreduce", x[:length]) as plan:
            assert_same_bits(kit.get(plan()), expected[:length], "planned")


@pytest.mark.one_node
def test_a_burst_of_plans_in_which_each_reads_what_the_last_wrote(group, gpu_kit):
    x, y = (gpu_kit.put(np.full(3001, 1, "i8")) for _ in range(2))
    with group.plan("allreduce", x, out=y) as there, group.plan("allreduce", y, out=x, op="max") as back:
        for _ in range(20):
            there()
            back()
        assert (gpu_kit.get(x) == group.size**20).all()


@pytest.mark.real
@pytest.mark.one_node
def test_a_plan_refuses_a_tensor_that_it_could_only_copy(group):
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="resolve_conj"):
        group.plan("allreduce", torch.ones(4, dtype=torch.complex64, device="cuda").conj())
