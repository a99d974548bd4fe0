"""Every collective against NumPy, bit for bit."""

import random
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.algorithms import choice
from mpigpushare.transport import internode, staging
from mpigpushare.transport.reducer import Reducer
from tests.support import counting, reference
from tests.support.layouts import KINDS, Placed
from tests.support.reference import assert_same_bits


def shape_for(name, size, *rest):
    return (size, *rest) if name in reference.BY_RANK else rest


def run_placed(group, kit, name, arrays, kinds, op="sum", root=0, repeats=1):
    """Call a collective on arrays that lie as `kinds` say, and check all of both."""
    context = f"{name} {op} of {arrays[0].dtype}{arrays[0].shape}, {kinds}"
    expected = reference.result(name, arrays, group.rank, op, root)
    x = Placed(kit, group, arrays[group.rank], kinds[0])
    out = expected is not None and Placed(kit, group, np.ones_like(expected), kinds[1])
    for _ in range(repeats):
        returned = getattr(group, name)(x.array, out=out.array if out else None, **reference.options(name, op, root))
        assert returned is (out.array if out else None)
        if out:
            out.check(expected, context)
            kit.write(out.array, kit.put(np.ones_like(expected)))
    x.check(arrays[group.rank], context)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_every_dtype_and_op(group, kit, world, dtype):
    for op in reference.ops_for(dtype):
        for length in (1003, 300_003 // dtype.itemsize):
            # Only the products of complex numbers, and reductions across nodes, may round in their own way.
            exact = world.nodes > 1 or (dtype.kind == "c" and op == "prod")
            arrays = reference.inputs(group.size, [length], dtype, exact=exact)
            found, expected = kit.get(group.allreduce(kit.put(arrays[group.rank]), op=op)), reference.reduce(arrays, op)
            if dtype.kind == "c" and op == "prod":
                found, expected = found + 0, expected + 0
            assert_same_bits(found, expected, f"{op} of {length}")


@pytest.mark.parametrize("name", reference.FIXED_SIZE)
def test_a_new_result_is_of_the_library_of_x(group, kit, world, name):
    for rest in ((), (0,), (7, 3), (50_001,)):
        arrays = reference.inputs(group.size, shape_for(name, group.size, *rest), "f4", exact=world.nodes > 1)
        root = group.size - 1
        found = getattr(group, name)(kit.put(arrays[group.rank]), **reference.options(name, root=root))
        if (expected := reference.result(name, arrays, group.rank, root=root)) is None:
            assert found is None
        else:
            assert type(found) is kit.array_type
            assert_same_bits(kit.get(found), expected, f"{name} {rest}")


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_on_layouts_that_differ_by_rank(group, kit, world, seed):
    shared, own = random.Random(seed), random.Random(seed * 1000 + group.rank + 1)
    dtypes = [np.dtype(name) for name in ("i1", "f2", "f4", "i8", "c16")]
    for number in range(12):
        name, dtype = shared.choice(reference.FIXED_SIZE), shared.choice(dtypes)
        op = shared.choice([op for op in reference.ops_for(dtype) if op in ("sum", "max", "avg")])
        rest = [shared.choice((1, 2, 5, 17, 33)) for _ in range(shared.randrange(4))]
        arrays = reference.inputs(group.size, shape_for(name, group.size, *rest), dtype, number, world.nodes > 1)
        run_placed(group, kit, name, arrays, own.choices(KINDS, k=2), op, shared.randrange(group.size), repeats=3)


@pytest.mark.parametrize("name", reference.FIXED_SIZE)
def test_arrays_larger_than_the_staging(kit, world, monkeypatch, name):
    for constant in ("DEVICE_BYTES", "PINNED_BYTES"):
        monkeypatch.setattr(staging, constant, (192 << 10,))
    monkeypatch.setattr(internode, "WINDOW_BYTES", 16 << 10)
    with mgs.Group(timeout=60) as group:
        group._engine.selector.cpu.half = 96 << 10
        rows = 7 * (1 if name in reference.BY_RANK else group.size)
        arrays = reference.inputs(group.size, shape_for(name, group.size, rows, 9001), "f4", exact=world.nodes > 1)
        for shift, pinned_up_to in ((0, 1 << 30), (3, 0)):
            monkeypatch.setattr(choice, "PINNED_STAGING_BYTES", pinned_up_to)
            kinds = [KINDS[(group.rank + shift + side) % len(KINDS)] for side in (0, 2)]
            run_placed(group, kit, name, arrays, kinds, root=shift % group.size)


@pytest.mark.one_node
@pytest.mark.once
def test_host_calls_of_every_size_follow_each_other_while_a_rank_is_slow(host_kit):
    """Small calls, larger ones and rounds take turns in the same memory, which a slow rank is still reading."""
    shared, run = random.Random(0), Reducer.run
    with mgs.Group(timeout=60) as group:
        if group.rank == group.size - 1:
            group._engine.selector._inline._reduce = lambda *arguments: (time.sleep(0.002), run(*arguments))
        for number in range(60):
            name, length = shared.choice(reference.FIXED_SIZE), shared.choice((3, 8192, 8193, 60_001, 262_144, 262_145))
            rows = length // group.size if name in reference.BY_RANK else length
            arrays = reference.inputs(group.size, shape_for(name, group.size, rows), "i4", number)
            found = getattr(group, name)(host_kit.put(arrays[group.rank]), **reference.options(name))
            if (expected := reference.result(name, arrays, group.rank)) is not None:
                assert_same_bits(host_kit.get(found), expected, f"call {number}: {name} of {length}")
            if number % 20 == 19:
                group.trim()


@pytest.mark.one_node
@pytest.mark.once
def test_a_host_call_of_middling_size_takes_one_meeting(group, host_kit):
    x = host_kit.put(np.ones(50_000 * (group.rank == 0), "i4"))  # only one rank needs more than its mailbox
    for _ in range(2):
        before = counting.meetings(group)
        assert host_kit.get(group.allgatherv(x)).sum() == 50_000
    assert counting.meetings(group) == before + 1


@pytest.mark.parametrize("length", [5, 270_001])
@pytest.mark.parametrize("name", ["allreduce", "scan", "bcast", "alltoall"])
def test_in_place(group, kit, name, length):
    arrays = reference.inputs(group.size, shape_for(name, group.size, length), "i4")
    for kind in ("plain", "shared", "strided"):
        x = Placed(kit, group, arrays[group.rank], kind)
        assert getattr(group, name)(x.array, out=x.array) is x.array
        x.check(reference.result(name, arrays, group.rank), name)


@pytest.mark.parametrize("length", [5, 270_001])
def test_exscan_in_place_leaves_rank_0_alone(group, kit, length):
    arrays = reference.inputs(group.size, [length], "i4")
    for kind in ("plain", "shared", "strided"):
        x = Placed(kit, group, arrays[group.rank], kind)
        assert group.exscan(x.array, out=x.array) is (x.array if group.rank else None)
        x.check(reference.reduce(arrays[: group.rank or 1]))
    x = Placed(kit, group, arrays[group.rank], "plain")
    with group.plan("exscan", x.array, out=x.array) as plan:
        plan()
        x.check(reference.reduce(arrays[: group.rank or 1]))


@pytest.mark.parametrize("length", [5, 270_001])
def test_in_place_as_mpi_has_it(group, kit, length):
    arrays = reference.inputs(group.size, (group.size, length), "i4")
    whole = kit.put(arrays[group.rank])
    group.reduce_scatter(whole, out=whole[group.rank])
    group.allgather(whole[group.rank], out=whole)
    assert_same_bits(kit.get(whole), reference.reduce(arrays))


@pytest.mark.parametrize("length", [9, 700_001])
def test_a_partial_overlap_is_as_if_x_had_been_copied(group, kit, length):
    arrays, shift = reference.inputs(group.size, [length + 4], "i4"), 4 * (group.rank % 2)
    whole = kit.put(arrays[group.rank])
    out = group.allreduce(whole[shift : shift + length], out=whole[4 - shift : 4 - shift + length])
    assert_same_bits(kit.get(out), reference.reduce([a[4 * (r % 2) :][:length] for r, a in enumerate(arrays)]))


@pytest.mark.parametrize("scale", [1, 9001])
def test_ragged_collectives(group, kit, scale):
    rank, ranks = group.rank, range(group.size)
    counts = [[(3 * sender + receiver) % 4 * scale for receiver in ranks] for sender in ranks]
    arrays = [reference.random(sender, (sum(counts[sender]), 3), "i2") for sender in ranks]
    x = kit.put(arrays[rank])
    assert_same_bits(kit.get(group.allgatherv(x)), np.concatenate(arrays))
    received = [np.split(arrays[sender], np.cumsum(counts[sender])[:-1])[rank] for sender in ranks]
    assert_same_bits(kit.get(group.alltoallv(x, counts[rank])), np.concatenate(received))


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
def test_nan_survives_min_and_max(group, kit, dtype):
    values = np.arange(2 * group.size, dtype="f4").astype(dtype)
    values[group.rank] = np.nan
    for op in ("min", "max"):
        found = kit.get(group.allreduce(kit.put(values), op=op)).astype("f4")
        assert np.isnan(found).tolist() == [True] * group.size + [False] * group.size


@pytest.mark.parametrize("dtype", reference.FLOATS[:2], ids=str)
def test_half_types_accumulate_in_float32(group, kit, dtype):
    largest = np.full(3, 60000, "f4").astype(dtype)
    assert_same_bits(kit.get(group.allreduce(kit.put(largest), op="avg")), largest)


def test_mpi_operations_and_numpy_integers_are_accepted(group):
    from mpi4py import MPI

    assert group.allreduce(np.array([group.rank]), op=MPI.MAX) == group.size - 1
    assert group.bcast(np.array([group.rank]), root=np.int8(group.size - 1)) == group.size - 1


@pytest.mark.parametrize("length", [100, 400_001])
def test_host_and_gpu_ranks_in_one_call(group, gpu_kit, host_kit, length):
    arrays = reference.inputs(group.size, [length], "i4")
    for turn in range(2):
        kit = gpu_kit if (group.rank + turn) % 2 else host_kit
        run_placed(group, kit, "allreduce", arrays, ("plain", "strided")[:: 1 - 2 * turn])
    out = host_kit.put(np.zeros(length, "i4"))
    group.allreduce(gpu_kit.put(arrays[group.rank]), out=out)
    assert_same_bits(host_kit.get(out), reference.reduce(arrays))


def test_every_allocator_on_all_ranks_or_on_one(group, gpu_kit):
    arrays = reference.inputs(group.size, [300_001], "i4")
    for allocator in gpu_kit.allocators:
        for chosen in (allocator, allocator if group.rank == group.size - 1 else "default"):
            with gpu_kit.allocator(chosen):
                run_placed(group, gpu_kit, "allreduce", arrays, ("plain", "plain"), repeats=3)


def test_a_collective_on_a_shared_array_returns_one(group, kit):
    arrays = reference.inputs(group.size, [70_001], "i4")
    for memory in ("device", "vmm") if kit.on_gpu else ("host",):
        x = group.empty(70_001, "i4", memory=memory)
        kit.write(kit.wrap(x), kit.put(arrays[group.rank]))
        found = group.allreduce(x)
        assert isinstance(found, mgs.SharedArray)
        assert found.owner == x.owner
        assert_same_bits(kit.get(kit.wrap(found)), reference.reduce(arrays))
