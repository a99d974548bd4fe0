"""Lengths, offsets and counts that a Group has not seen: the results are right, and they cost no set-up."""

import gc
import itertools
import random

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support import counting, kits, leaks, programs, reference
from tests.support.reference import assert_same_bits

pytestmark = pytest.mark.once
RAGGED = ["allgatherv", "alltoallv"]


def ragged_case(group, name, rng, most, least=0, row=(2,)):
    """Return this rank's x, its further arguments, and its result."""
    ranks, seed = range(group.size), rng.getrandbits(30)
    counts = [[rng.randint(least, most) for _ in ranks] for _ in ranks]
    xs = [reference.random((seed, r), (sum(counts[r]), *row), "i4") for r in ranks]
    if name == "allgatherv":
        return xs[group.rank], (), np.concatenate(xs)
    parts = [np.split(xs[r], np.cumsum(counts[r]))[group.rank] for r in ranks]
    return xs[group.rank], (counts[group.rank],), np.concatenate(parts)


@pytest.mark.one_node
@pytest.mark.parametrize("given", [True, False], ids=["out", "new result"])
@pytest.mark.parametrize("name", RAGGED)
def test_new_counts_are_agreed_once(group, kit, name, given):
    gc.collect()
    group.trim()  # which forgets the temporaries of other tests
    rng, meetings = random.Random(1), []
    source, target = (kit.put(np.zeros((20 * group.size**2, 2), "i4")) for _ in range(2))
    for _ in range(20):
        x, counts, expected = ragged_case(group, name, rng, 20, 1)
        kit.write(source[: len(x)], kit.put(x))
        before = counting.meetings(group)
        found = getattr(group, name)(source[: len(x)], *counts, out=target[: len(expected)] if given else None)
        meetings.append(counting.meetings(group) - before)
        assert_same_bits(kit.get(found), expected)
    assert set(meetings[10:]) <= ({1} if given else {1, 2})  # peers may have to be told where a new result lies


@pytest.mark.parametrize("name", RAGGED)
def test_results_of_very_different_lengths_that_are_kept(group, kit, name):
    rng, kept = random.Random(2), []
    for most in (1, 300, 2, 0, 40, 40, 3000, 1, 9):
        x, counts, expected = ragged_case(group, name, rng, most)
        kept.append((getattr(group, name)(kit.put(x), *counts), expected))
    for found, expected in kept:
        assert_same_bits(kit.get(found), expected)


@pytest.mark.parametrize("given", [True, False], ids=["out", "new result"])
def test_all_rows_go_to_one_rank_or_there_are_none(group, kit, given):
    for rows, row, target in itertools.product((30_000, 0, 3), [(), (0,)], {0, group.size - 1}):
        counts = [rows * (r == target) for r in range(group.size)]
        expected = np.concatenate([np.full((counts[group.rank], *row), r, "i4") for r in range(group.size)])
        out = kit.put(expected - 1) if given else None
        found = group.alltoallv(kit.put(np.full((rows, *row), group.rank, "i4")), iter(counts), out=out)
        assert_same_bits(kit.get(found), expected)
        expected = np.full((rows, *row), target, "i4")
        found = group.allgatherv(kit.put(expected[: counts[group.rank]]), out=kit.put(expected - 1) if given else None)
        assert_same_bits(kit.get(found), expected)


@pytest.mark.parametrize("scale", [1, 9000])
def test_allgatherv_in_place_while_the_other_ranks_lengths_change(group, kit, scale):
    """The last rank's x stays where it is, which is its own segment only at times."""
    whole, last = kit.put(np.zeros(scale * (3 * group.size + 2), "i4")), group.size - 1
    for seed, others in enumerate([2, 2, 2, 1, 2, 3, 3]):
        rows = [scale * others] * last + [scale * 2]
        xs = [reference.random((seed, r), (length,), "i4") for r, length in enumerate(rows)]
        start = 2 * scale * last if group.rank == last else sum(rows[: group.rank])
        x = whole[start : start + len(xs[group.rank])]
        kit.write(x, kit.put(xs[group.rank]))
        expected = np.concatenate(xs)
        assert_same_bits(kit.get(group.allgatherv(x, out=whole[: len(expected)])), expected)


def test_alltoallv_in_place(group, kit):
    rng, whole = random.Random(3), kit.put(np.zeros((3000 * group.size, 2), "i4"))
    for most in (5, 5, 3000, 3000):
        x, counts, expected = ragged_case(group, "alltoallv", rng, most)
        kit.write(whole[: len(x)], kit.put(x))
        assert_same_bits(kit.get(group.alltoallv(whole[: len(x)], *counts, out=whole[: len(expected)])), expected)


@pytest.mark.size(2)
@pytest.mark.parametrize("name", [*reference.FIXED_SIZE, *RAGGED])
def test_a_mistake_in_a_new_shape_raises_everywhere_and_writes_nothing(group, kit, name):
    size, is_odd = group.size, group.rank == group.size - 1
    source, target = kit.put(np.ones(200 * size, "i4")), kit.put(np.ones(200 * size**2, "i4"))
    options = reference.options(name, root=size - 1)

    def call(length, change=lambda shape: shape, counts=(1,) * size):
        x = source[: size * length].reshape(size, length)
        if name in RAGGED:
            shape = (size * size if name == "allgatherv" else size), length
        else:
            shape = reference.result(name, [np.ones((size, length))] * size, size - 1, root=size - 1).shape
        out = target[: np.prod(shape := change(shape))].reshape(shape)
        getattr(group, name)(x, *[counts] * (name == "alltoallv"), out=out, **options)

    mistakes = [
        ({"length": 71}, mgs.MismatchError, "shape is"),
        (
            {"change": lambda shape: (shape[0] + (-1 if name in RAGGED else 1), *shape[1:])},
            ValueError,
            "out must have shape",
        ),
        ({"change": lambda shape: (*shape[:-1], shape[-1] - 1)}, ValueError, "out must have shape"),
        ({"change": lambda shape: (*shape, 1)}, ValueError, "out must have shape"),
        *[({"counts": (2,) * size}, ValueError, "counts must be")] * (name == "alltoallv"),
    ]
    for mistake, error, message in mistakes:
        for length in range(66, 70):
            call(length)
        kit.write(target, -5)
        with pytest.raises(error if is_odd or error is mgs.MismatchError else mgs.PeerFailedError, match=message):
            call(**{"length": 70} | (mistake if is_odd else {}))
        assert (kit.get(target) == -5).all()


def test_a_new_length_of_a_read_only_array_is_still_no_out(group):
    whole = np.ones(100)
    frozen = whole[:]
    frozen.flags.writeable = False
    for length in range(70, 74):
        group.allreduce(frozen[:length], out=np.empty(length))
        group.allreduce(whole[:length], out=whole[:length], op="max")
    x = frozen[:75]
    for arguments in (x, x), (np.ones(75), x), (whole[:75], x):
        with pytest.raises(ValueError, match="read-only"):
            group.allreduce(arguments[0], out=arguments[1])


@pytest.mark.one_node
@pytest.mark.size(2)
@pytest.mark.parametrize("name", ["allreduce", "bcast", "allgather", "alltoall"])
def test_new_lengths_and_offsets_cost_no_set_up(group, gpu_kit, sim, name):
    counting.settle(group)
    size, rng = group.size, random.Random(group.rank)
    source, target = gpu_kit.put(np.ones(40_000 * size, "i4")), gpu_kit.put(np.ones(40_000 * size**2, "i4"))

    def call(length):
        start, shape = rng.randrange(1000), (size,) * (name == "allgather") + (size, length)
        x, out = source[start:][: size * length], target[start:][: np.prod(shape)]
        getattr(group, name)(x.reshape(size, length), out=out.reshape(shape))

    for length in [10, 38_000] * 3:
        call(length)
    before, lengths = counting.meetings(group), range(11, 38_000, 2001)
    with counting.driver_calls(sim, *counting.SET_UP) as work:
        for length in lengths:
            call(length)
    assert (counting.meetings(group) - before, work) == (len(lengths), {})


def test_a_random_program_is_right_and_its_memory_flat(group, comm, kit, world):
    program, figures = programs.Program(group, kit, world.name), []
    for _ in range(2):
        program.run(500 if world.real else 30 if world.placement else 150)
        program.forget()
        for _ in range(2):
            group.trim()
            kit.release()
        figures.append(leaks.settle(comm))
    for name in "grants", "claims", "segments", "mappings", "allocations", "bytes":  # the last three if simulated
        assert figures[1].get(name, 0) <= figures[0].get(name, 0), name


@pytest.mark.worlds("host-2", "real-2", "real-mps-2")
def test_host_memory_does_not_grow_with_the_number_of_shapes(group, world):
    kit = kits.by_name("cupy" if world.real else "numpy")
    whole, shapes = kit.put(np.zeros(1 << 15, "f4")), itertools.product(range(1, 128), repeat=2)

    def run(count):
        for rows, columns in itertools.islice(shapes, count):
            x = whole[: rows * columns].reshape(rows, columns)
            group.allreduce(x, out=x)
        kit.synchronize()
        return leaks.resident_bytes()

    most = max(run(250) for _ in range(6))
    assert max(run(500) for _ in range(6)) - most < 2 << 20
