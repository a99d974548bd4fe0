"""The kernels' own source, run on the CPU from the arguments that their launchers pack."""

import itertools
import re
from importlib import resources

import ml_dtypes
import numpy as np
import pytest

from mpigpushare import kernels
from mpigpushare.algorithms.choice import BLOCK_BYTES
from mpigpushare.kernels import ARRIVE, CLEAR, DONE, ENTER, EVEN, GUARD, LEAVE, ODD, READY, RELEASE, Variant
from tests.cpu_kernels import build
from tests.cpu_kernels.copies import check_case, check_clock, check_layouts, check_one_side, check_ring, check_wraps
from tests.cpu_kernels.machine import KernelError, Machine, address, until
from tests.cpu_kernels.ranks import Ranks, Sums, task
from tests.support import copy_cases, reference

pytestmark = [pytest.mark.simulated, pytest.mark.skipif(not build.COMPILER, reason="needs a C++ compiler")]
SUM, PACKETS = Variant("slices", "float32", "sum"), Variant("packets", "float32", "sum")
ARITHMETIC = [
    *((dtype.name, op) for dtype in reference.INTEGERS for op in reference.ops_for(dtype)),
    *((dtype.name, op) for dtype in reference.FLOATS for op in [*reference.ops_for(dtype), "scaled_sum"]),
    *(("complex64", "prod"), ("complex128", "prod")),  # their other operations are those of their parts
]
EACH_WIDTH = [
    *(("int8", "min"), ("uint16", "prod"), ("float16", "scaled_sum"), ("bfloat16", "avg"), ("float32", "sum")),
    *(("uint32", "land"), ("float64", "avg"), ("complex128", "prod")),
]
UNITS = ("uint8", "uint16", "uint32", "uint64")
TILE = BLOCK_BYTES // 4  # the float32 elements of the smallest
NEVER = 99  # a round
LAST_EPOCH = 2**32 - 1


@pytest.fixture(scope="module")
def prebuilt():
    """Build the variants of the sweeps in one run of the compiler, which is quicker than one each."""
    variants = [
        *(Variant("slices", *each) for each in ARITHMETIC),
        *(Variant("slices", *each, prefix=True) for each in EACH_WIDTH),
        *(Variant("packets", *each) for each in EACH_WIDTH),
        *(Variant("slices", unit) for unit in UNITS),
    ]
    build.functions([Machine().unit(variant) for variant in variants])


@pytest.fixture
def machine(request):
    return Machine(seed=request.node.name)


def inputs(size, count, element):
    """Return random arrays. Those of floats also have the ends of their range, infinities and NaNs."""
    dtype = np.dtype(element)
    arrays = reference.inputs(size, [count], dtype, exact=dtype.kind == "c")  # NumPy's complex product may fuse
    if dtype in reference.FLOATS:
        limits, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
        odd = np.array([limits.max, limits.min, limits.tiny, limits.smallest_subnormal, np.inf, -np.inf, np.nan], dtype)
        for array in arrays:
            array[::5] = rng.choice(odd, len(array[::5]))
    return arrays


def assert_reduced(found, arrays, op):
    """Compare bits, apart from those within a NaN."""
    if op == "scaled_sum":
        divisor = next(2**power for power in itertools.count() if 2**power >= len(arrays))
        wide = np.dtype("f4") if found.itemsize == 2 else found.dtype
        with np.errstate(all="ignore"):
            expected = (reference.reduce([x.astype(wide) for x in arrays]) / wide.type(divisor)).astype(found.dtype)
    else:
        expected = reference.reduce(arrays, op)
    if found.dtype in reference.FLOATS:
        found, expected = (np.where(np.isnan(each), found.dtype.type("nan"), each) for each in (found, expected))
    reference.assert_same_bits(found, expected, f"{op} of {len(arrays)}")


def run_alone(machine, kernel, *arguments):
    def stream():
        yield from machine.launch(kernel.slices(*arguments))

    machine.run(stream())


# Arithmetic, and the tasks of slices


def check_reduction(machine, element, op, sizes=(1, 2, 3, 5), count=531, offset=0, prefix=False, architecture=900):
    kernel = machine.load(Variant("slices", element, op, prefix=prefix), architecture)
    for size in sizes:
        arrays = inputs(size, count, element)
        sources = [machine.array(x, offset * (rank == size - 1)) for rank, x in enumerate(arrays)]
        targets = [machine.array(np.ones_like(arrays[0])) for _ in range(size if prefix else 2)]
        run_alone(machine, kernel, 2, [task(sources, targets)])
        for index, target in enumerate(targets):
            assert_reduced(target, arrays[: index + 1] if prefix else arrays, op)
        assert [each.tobytes() for each in sources] == [each.tobytes() for each in arrays]


@pytest.mark.parametrize(("element", "op"), ARITHMETIC)
def test_every_operation_on_every_type(prebuilt, machine, element, op):
    check_reduction(machine, element, op)


def test_no_operation_or_type_is_left_out():
    text = (resources.files(kernels) / "element.cuh").read_text()
    assert set(re.search(r"enum class Operation { (.*) }", text)[1].split(", ")) == {op for _, op in ARITHMETIC}
    assert set(re.findall(r"^(?:using|struct) ([a-z]+\d+)", text, re.MULTILINE)) == {name for name, _ in ARITHMETIC}


def test_bfloat16_is_rounded_by_hand_before_sm_80(machine):
    check_reduction(machine, "bfloat16", "sum", architecture=700)


@pytest.mark.parametrize("prefix", [False, True], ids=["reduction", "prefix"])
@pytest.mark.parametrize(("element", "op"), EACH_WIDTH)
def test_reductions_of_several_tiles_with_tails_and_unaligned(prebuilt, machine, element, op, prefix):
    width = np.dtype(element).itemsize
    for offset in (0, width):
        check_reduction(machine, element, op, (2, 6), 4 * BLOCK_BYTES // width + 7, offset, prefix)


@pytest.mark.parametrize("tiles", [0, 1, 2, 3, 4, 8, 17])
def test_lengths_around_the_ends_of_tiles(machine, tiles):
    for count in range(max(tiles * TILE - 1, 0), tiles * TILE + 2):
        check_reduction(machine, "float32", "sum", (2, 3), count)


def check_copy(machine, unit):
    kernel, width = machine.load(Variant("slices", unit)), np.dtype(unit).itemsize
    for nbytes, offset in itertools.product([width, 16, 16 + width, 9 * BLOCK_BYTES + 3 * width], [0, width]):
        data = reference.random(nbytes, (nbytes,), "uint8")
        targets = [machine.array(np.zeros_like(data), each) for each in (0, offset, 0)]
        run_alone(machine, kernel, 2, [task([machine.array(data)], targets)])
        assert np.array_equal(targets, [data] * 3)


@pytest.mark.parametrize("unit", UNITS)
def test_copies(prebuilt, machine, unit):
    check_copy(machine, unit)


def check_alignment(machine):
    """One address at a time takes no vectors."""
    kernel, arrays = machine.load(SUM), reference.inputs(4, [40], "float32")
    for odd, offset in itertools.product(range(4), (4, 8)):
        places = [machine.array(x, offset * (number == odd)) for number, x in enumerate(arrays)]
        run_alone(machine, kernel, 1, [task(places[:2], places[2:])])
        assert np.array_equal(places[2:], [reference.reduce(arrays[:2])] * 2)


def test_the_kernel_finds_the_alignment_of_every_address(machine):
    check_alignment(machine)


def check_spare_tiles(machine, spare=9 * BLOCK_BYTES, draws=True):
    """The tiles are counted for `spare` bytes too many. Empty tasks have null addresses, and a stray task follows."""
    kernel, ranks = machine.load(SUM), Ranks(machine, 1, 3)

    def stream(counts):
        sums, stray = [Sums(machine, 2, count) for count in counts], Sums(machine, 2, 8)
        tasks = [each.tasks(1)[0] if count else (0, [0, 0], [0, 0]) for each, count in zip(sums, counts, strict=True)]
        words = [word for length, reads, writes in tasks + stray.tasks(1) for word in (length, *reads, *writes)]
        grids = []
        padded = [(tasks[0][0] + spare, *tasks[0][1:]), *tasks[1:]]
        kernel.slices(3, padded, 0, ranks.sync(0) if draws else kernels.ALONE)(grids)
        *grid, argument = grids[0]
        argument = argument[: -8 * kernel.words] + np.uint64(words).tobytes().ljust(8 * kernel.words, b"\0")
        yield from machine.launch(lambda grids: grids.append((*grid, argument)))
        assert all(np.array_equal(each.arrays, [reference.reduce(each.inputs[0])] * 2) for each in sums)
        assert stray.are_untouched()
        assert ranks.are_at_rest()

    for counts in ([0, 2 * TILE + 1, 0, 3, 0], [TILE, 0, 0, 2 * TILE], [1] * 5, [0, 0]):
        machine.run(stream(counts))


@pytest.mark.parametrize("draws", [False, True], ids=["fixed shares", "drawn"])
@pytest.mark.parametrize("spare", [0, 1, 9 * BLOCK_BYTES, 40 * BLOCK_BYTES])
def test_empty_tasks_and_spare_tiles_touch_nothing(machine, spare, draws):
    check_spare_tiles(machine, spare, draws)


def check_stripes(machine, lengths=(3 * BLOCK_BYTES + 4, 0, 4, 5 * BLOCK_BYTES), draws=True):
    kernel, ranks = machine.load(Variant("slices", "uint32", stripes=True)), Ranks(machine, 1, 3)
    data = [reference.random(seed, (nbytes,), "uint8") for seed, nbytes in enumerate(lengths)]
    for _ in range(2):  # the first launch must leave the counter at zero
        targets = [machine.array(np.zeros_like(each)) for each in data]
        tasks = [task([machine.array(each)], [target]) for each, target in zip(data, targets, strict=True)]
        run_alone(machine, kernel, 3, tasks, 0, ranks.sync(0) if draws else kernels.ALONE)
        assert all(map(np.array_equal, targets, data))
        assert ranks.are_at_rest()


@pytest.mark.parametrize("draws", [False, True], ids=["fixed shares", "drawn"])
def test_stripes_cover_every_task(machine, draws):
    check_stripes(machine, draws=draws)
    for lengths in ([], [0, 0], [4], [2 * BLOCK_BYTES] * 7, [4] * 5 + [9 * BLOCK_BYTES]):
        check_stripes(machine, lengths, draws)


@pytest.mark.parametrize("stripes", [False, True])
def test_with_stripes_the_second_task_begins_before_the_first_has_ended(machine, stripes):
    """One block copies two tiles of each task. The second task reads what the first writes."""
    kernel, tile = machine.load(Variant("slices", "uint32", stripes=stripes)), 4 * BLOCK_BYTES
    ones, middle, last = (machine.array(np.full(2 * tile, value, np.uint8)) for value in (1, 0, 2))
    run_alone(machine, kernel, 1, [task([ones], [middle]), task([middle], [last])])
    assert set(last) == ({0, 1} if stripes else {1})


def check_tasks(machine, count, launches, words=kernels.FEW_WORDS, in_place=False):
    """Three blocks draw the tiles of ragged tasks, of which some are empty."""
    kernel, ranks = machine.load(SUM._replace(words=words)), Ranks(machine, 1, 3)
    lengths = itertools.islice(itertools.cycle([2 * TILE + 5, 0, 1, TILE, 0, 0, 77]), count)
    arrays = [reference.inputs(3, [length], "float32", seed) for seed, length in enumerate(lengths)]
    sources = [[machine.array(x, 4 * (number % 3)) for x in each] for number, each in enumerate(arrays)]
    targets = sources if in_place else [[machine.array(np.ones_like(each[0]))] for each in arrays]

    def stream():
        step, grids = kernel.slices(3, list(map(task, sources, targets)), 0, ranks.sync(0)), []
        step(grids)
        assert len(grids) == launches
        yield from machine.launch(step)

    machine.run(stream())
    for found, each in zip(targets, arrays, strict=True):
        assert np.array_equal(found, [reference.reduce(each)] * len(found))
    assert ranks.are_at_rest()


@pytest.mark.parametrize(
    ("count", "launches", "words", "in_place"),
    [
        *(
            (0, 1, 56, False),
            (11, 1, 56, False),
            (12, 2, 56, False),
            (30, 3, 56, False),
            (96, 1, kernels.MANY_WORDS, False),
        ),
        *((8, 1, 56, True), (14, 1, 56, True), (15, 2, 56, True), (40, 3, 56, True)),  # from 9 on, IN_PLACE
    ],
)
def test_many_tasks(machine, count, launches, words, in_place):
    check_tasks(machine, count, launches, words, in_place)


# Ranks that wait in the kernel


def check_barrier(machine, size, pieces=1, epoch=LAST_EPOCH - 2):
    kernel, ranks = machine.load(SUM), Ranks(machine, size, 2, epoch)
    sums = Sums(machine, size, (4 * size + 3) * TILE + 9, rounds=3)
    tasks = sums.tasks(pieces * size)

    def stream(rank):
        step = kernel.slices(2, tasks[rank::size], ENTER | LEAVE, ranks.sync(rank), ranks.barriers)
        for _ in sums.rounds(rank):
            yield from machine.launch(step)

    machine.run(*map(stream, range(size)))
    assert ranks.are_at_rest()
    assert (ranks.states == [(epoch + 6) % 2**32, 0]).all()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("pieces", [1, 40])
def test_the_barrier(machine, size, pieces):
    check_barrier(machine, size, pieces)


def check_packets(machine, element, op, size=3, counts=(1, 700, 531), offset=0, epoch=LAST_EPOCH - 1):
    kernel, width = machine.load(Variant("packets", element, op)), np.dtype(element).itemsize
    ranks = Ranks(machine, size, -(-max(counts) * width // BLOCK_BYTES), epoch)

    def stream(rank):
        for count in counts:
            arrays = inputs(size, count, element)
            x, out = machine.array(arrays[rank], offset * (rank == 0)), machine.array(np.ones_like(arrays[0]))
            yield from machine.launch(packets(kernel, ranks, rank, x, out))
            assert_reduced(out, arrays, op)

    machine.run(*map(stream, range(size)))
    assert (ranks.states == [(epoch + len(counts)) % 2**32, 0]).all()


def packets(kernel, ranks, rank, x, out):
    scratch = [address(each) for each in ranks.scratch]
    return kernel.packets(ranks.blocks, ranks.sync(rank), address(x), address(out), len(x), ranks.capacity, scratch)


@pytest.mark.parametrize(("element", "op"), EACH_WIDTH)
def test_packets_of_every_width_as_the_epoch_wraps(prebuilt, machine, element, op):
    check_packets(machine, element, op, offset=np.dtype(element).itemsize)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_packets_back_to_back(machine, size):
    check_packets(machine, "float32", "sum", size, (TILE + 3, 9, 10, 11, 12, TILE))


def check_old_packets(machine):
    """Threads that had data in two epochs have none until those come round again. Most epochs are skipped."""
    kernel, ranks = machine.load(PACKETS), Ranks(machine, 2, 1)

    def stream(rank, sums):
        for _ in sums.rounds(rank):
            yield from machine.launch(packets(kernel, ranks, rank, sums.arrays[rank], sums.arrays[rank]))

    for epoch, count in [(4, 400), (2**16 - 1, 1), (4, 401)]:
        ranks.states[..., 0], sums = epoch, Sums(machine, 2, count, rounds=2)
        machine.run(stream(0, sums), stream(1, sums))


def test_no_old_packet_passes_for_a_new_one(machine):
    check_old_packets(machine)


def check_abandoned_wait(machine, variant):
    """Rank 1 never launches. The others name it, leave when aborted, and do nothing in their next launch."""
    kernel, ranks, sums = machine.load(variant), Ranks(machine, 3, 1), Sums(machine, 3, 40)

    def stream(rank):
        if variant == PACKETS:
            step = packets(kernel, ranks, rank, sums.arrays[rank], sums.arrays[rank])
        else:
            step = kernel.slices(1, sums.tasks(1), ENTER | LEAVE, ranks.sync(rank), ranks.barriers)
        yield from machine.launch(step)
        assert ranks.abort[0]
        ranks.stalled[rank] = 0
        yield from machine.launch(step)

    def watchdog():
        yield from until(lambda: (ranks.stalled[::2, 1] > 100).all())  # the time keeps growing
        ranks.abort[0] = 1

    machine.run(stream(0), stream(2), watchdog(), most_steps=3000)
    assert ranks.states[::2, 0, 1].all()
    assert sums.are_untouched()
    assert not ranks.stalled.any()


@pytest.mark.parametrize("variant", [SUM, PACKETS], ids=["slices", "packets"])
def test_a_kernel_that_waits_names_the_late_rank_and_can_be_aborted(machine, variant):
    check_abandoned_wait(machine, variant)


# Ranks that wait on their streams


def check_fixed_executor(machine, blocks=3, pieces=1):
    kernel, ranks, sums = machine.load(SUM), Ranks(machine, 3, blocks), Sums(machine, 3, 5 * TILE + 3, rounds=3)

    def stream(rank):
        for _ in sums.rounds(rank):
            ranks.flags[rank, 0] = READY
            if rank == 1:
                yield from until(lambda: (ranks.flags[:, 0] & READY).all())
                yield from machine.launch(kernel.slices(blocks, sums.tasks(pieces), GUARD | RELEASE, ranks.sync(1)), 2)
            yield from ranks.until_flag(rank, DONE)

    machine.run(*map(stream, range(3)))
    assert ranks.are_at_rest()
    assert np.flatnonzero(ranks.progress).tolist() == [1]


@pytest.mark.parametrize(("blocks", "pieces"), [(1, 1), (3, 1), (3, 40)])
def test_a_fixed_executor(machine, blocks, pieces):
    check_fixed_executor(machine, blocks, pieces)


def check_last_to_arrive(machine, size=3, blocks=3, pieces=1, in_turn=False, resident=None, first_clear=(NEVER,) * 4):
    """Each rank counts the rounds until its `first_clear`, and from then on does as a captured graph does."""
    kernel, ranks = machine.load(SUM), Ranks(machine, size, blocks)
    sums, executors = Sums(machine, size, 4 * TILE + 3, rounds=4), []

    def stream(rank):
        for number in sums.rounds(rank):
            bit, clears = ODD if number % 2 else EVEN, number >= first_clear[rank]
            if in_turn and number % size == rank:
                yield from until(lambda number=number: ranks.have_arrived(number) == size - 1)
            ranks.progress[rank] = 0
            step = kernel.slices(blocks, sums.tasks(pieces), ARRIVE | RELEASE | CLEAR * clears, ranks.sync(rank))
            yield from machine.launch(step, resident)
            assert ranks.flags[rank, 1] == bit
            if ranks.progress[rank]:
                executors.append((number, rank))
            yield from ranks.until_flag(rank, EVEN | ODD if clears else bit)

    machine.run(*map(stream, range(size)), most_steps=10_000)
    assert ranks.are_at_rest()
    assert (ranks.flags[:, :2] == ODD).all()
    assert [number for number, _ in executors] == [0, 1, 2, 3]
    assert not in_turn or all(rank == number % size for number, rank in executors)


@pytest.mark.parametrize("first_clear", [(NEVER,) * 4, (1, NEVER, 2, 0), (0,) * 4], ids=["parity", "mixed", "clear"])
@pytest.mark.parametrize("in_turn", [True, False], ids=["in turn", "racing"])
@pytest.mark.parametrize(
    ("size", "blocks", "pieces", "resident"),
    [(1, 2, 1, None), (2, 1, 1, None), (2, 3, 1, 1), (3, 3, 1, None), (3, 2, 40, None), (4, 3, 2, 2)],
)
def test_the_last_rank_to_arrive_executes(machine, size, blocks, pieces, resident, in_turn, first_clear):
    check_last_to_arrive(machine, size, blocks, pieces, in_turn, resident, first_clear)


def check_wide_mask(machine, size):
    """The ranks arrive one after another, upwards and then downwards."""
    kernel, ranks = machine.load(SUM), Ranks(machine, size, 1)

    def stream():
        for order, before, bit in ((range(size), 0, EVEN), (reversed(range(size)), EVEN, ODD)):
            for rank in order:
                assert (ranks.flags[:, 0] == before).all()
                yield from machine.launch(kernel.slices(1, [], ARRIVE | RELEASE, ranks.sync(rank)))
            assert (ranks.flags[:, :2] == bit).all()

    machine.run(stream())
    assert ranks.are_at_rest()


@pytest.mark.parametrize("size", [33, 64])
def test_the_mask_holds_up_to_64_ranks(machine, size):
    check_wide_mask(machine, size)


def check_released(machine, duty, pieces=1, rounds_before=0):
    kernel, ranks, sums = machine.load(SUM), Ranks(machine, 2, 2), Sums(machine, 2, 3 * TILE)

    def stream():
        steps = [kernel.slices(2, sums.tasks(pieces), duty | RELEASE, ranks.sync(rank)) for rank in range(2)]
        for rank in [0, 1] * rounds_before:  # these find the abort word clear
            yield from machine.launch(kernel.slices(2, [], duty | RELEASE, ranks.sync(rank)))
        ranks.progress[:] = 0
        if duty & ARRIVE:
            yield from machine.launch(steps[0])
        ranks.release()
        for step in (steps[1], *steps):
            yield from machine.launch(step)

    machine.run(stream())
    assert sums.are_untouched()
    assert not ranks.counters.any()
    assert not ranks.progress.any()


@pytest.mark.parametrize("pieces", [1, 40])
@pytest.mark.parametrize("duty", [GUARD, ARRIVE, ARRIVE | CLEAR], ids=["guard", "arrive", "clear"])
@pytest.mark.parametrize("rounds_before", [0, 1])
def test_no_kernel_executes_after_a_release(machine, duty, pieces, rounds_before):
    check_released(machine, duty, pieces, rounds_before)


def check_release_during_arrival(machine, duty=0, rounds_before=0, again=1):
    """Rank 1's kernel is held up after each of its first steps. Rank 0 is released and arrives again; 2 never does."""
    kernel = machine.load(SUM)

    def stream(ranks, sums, pause):
        for rank in [0, 1, 2] * rounds_before:
            yield from machine.launch(kernel.slices(1, [], ARRIVE | RELEASE, ranks.sync(rank)))
        first, second = (kernel.slices(1, sums.tasks(1), ARRIVE | RELEASE | duty, ranks.sync(r)) for r in range(2))
        yield from machine.launch(first)
        held = machine.launch(second)
        yield from itertools.islice(held, pause)
        ranks.release()
        for _ in range(again):
            yield from machine.launch(first)
        yield from held

    for pause in range(14):
        sums = Sums(machine, 3, 8)
        machine.run(stream(Ranks(machine, 3, 1), sums, pause))
        assert sums.are_untouched(), f"a kernel that was held up after {pause} steps wrote to a rank that never came"


@pytest.mark.parametrize("again", [1, 2])
@pytest.mark.parametrize("rounds_before", [0, 1], ids=["even", "odd"])
@pytest.mark.parametrize("duty", [0, CLEAR], ids=["parity", "clear"])
def test_a_released_rank_that_arrives_again_does_not_complete_the_mask(machine, duty, rounds_before, again):
    check_release_during_arrival(machine, duty, rounds_before, again)


# Copies between any strides


@pytest.mark.parametrize("unit", copy_cases.UNITS)
def test_copies_of_random_layouts(machine, unit):
    check_layouts(machine, [unit], range(10 * unit, 10 * unit + 4))


def test_copies_of_one_task_or_of_more_than_a_launch_holds(machine):
    check_layouts(machine, [4], range(10), tasks=1)
    check_layouts(machine, seeds=[0], tasks=70)


@pytest.mark.parametrize("nbytes", [0, 1, 2047, 2049, 32 << 10, (32 << 10) + 1, 300_001, (2 << 20) + 3])
def test_contiguous_copies_with_tails(machine, nbytes):
    for offset in (0, 4):
        check_case(machine, copy_cases.Case().add(nbytes, misalignments=(0, offset)))


def test_copies_of_long_axes(machine):
    check_wraps(machine)


@pytest.mark.parametrize(("nbytes", "resident"), [(100, None), (40_000, None), (40_000, 1)])
def test_copies_set_the_clock_after_their_data(machine, nbytes, resident):
    check_clock(machine, nbytes, resident)


@pytest.mark.parametrize("aborted", [False, True], ids=["running", "aborted"])
@pytest.mark.parametrize(("nbytes", "idle_pairs"), [(100, 0), (20_000, 0), (20_000, 70)])
def test_only_the_second_to_arrive_runs_a_pair(machine, nbytes, idle_pairs, aborted):
    check_one_side(machine, nbytes, aborted, idle_pairs)


@pytest.mark.parametrize(("count", "size"), [(1024, 2), (1024, 3), (5000, 3)])
def test_pairs_in_a_ring(machine, count, size):
    check_ring(machine, count, size)


# Planted faults


def fault(file, right, wrong, check, *arguments, **options):
    name = f"{file}: {wrong or 'without ' + right.strip()}"
    return pytest.param(file, right, wrong, lambda machine: check(machine, *arguments, **options), id=name)


FAULTS = [
    fault("element.cuh", "return a + b;", "return a - b;", check_reduction, "float32", "sum"),
    fault("element.cuh", "return a ^ b;", "return a | b;", check_reduction, "int16", "bxor"),
    fault("element.cuh", "a < b || a != a", "a < b", check_reduction, "float16", "min"),
    fault("element.cuh", "a.re * b.re - a.im", "a.re * b.re + a.im", check_reduction, "complex64", "prod"),
    fault("element.cuh", "__clz(terms - 1)", "__clz(terms)", check_reduction, "bfloat16", "scaled_sum"),
    fault("element.cuh", " + (bits >> 16 & 1)", "", check_reduction, "bfloat16", "sum", architecture=700),
    fault("waiting.cuh", "uint32 rank, size;", "uint32 size, rank;", check_barrier, 2),
    fault("waiting.cuh", "peers.stalled + peer,", "peers.stalled,", check_abandoned_wait, SUM),
    fault("waiting.cuh", "load_relaxed(peers.abort)", "false", check_abandoned_wait, SUM),
    fault("stream_flags.cuh", "(64 - peers.size)", "(65 - peers.size)", check_last_to_arrive),
    fault("stream_flags.cuh", "1ull << peers.rank", "1u << peers.rank", check_wide_mask, 33),
    fault("stream_flags.cuh", "mask ^= own;", "", check_last_to_arrive),
    fault("stream_flags.cuh", "store_relaxed(flag, 0);", "", check_last_to_arrive, first_clear=(1, NEVER, 2)),
    fault("stream_flags.cuh", "store_relaxed(flag + kAwaited, bit);", "", check_last_to_arrive),
    fault("stream_flags.cuh", "kFlagStride, verdict)", "kFlagStride, kEven | kOdd)", check_last_to_arrive),
    fault("stream_flags.cuh", "mask == (bit == kEven ? all : 0)", "mask == own", check_release_during_arrival),
    fault("stream_flags.cuh", "(gridDim.x > 1 &&", "(false &&", check_fixed_executor),
    fault("stream_flags.cuh", "flags.counters[kVerdict] = 0;", "", check_last_to_arrive),
    fault("stream_flags.cuh", "load_relaxed(abort)", "0", check_released, ARRIVE),
    fault("stream_flags.cuh", "clear_until - now - 1 < kAbortDelay", "clear_until", check_released, GUARD, 1, 1),
    fault("slices.cu", "uint32 duties, tiles;", "uint32 duties, tiles, more;", check_copy, "uint32"),
    fault("slices.cu", "address_bits % 16", "address_bits % 8", check_alignment),
    fault("slices.cu", "uint32 i = 1; i <=", "uint32 i = 2; i <=", check_alignment),
    fault("slices.cu", "i <= listed_sources", "i < listed_sources", check_alignment),
    fault("slices.cu", "if (left) run_tile", "run_tile", check_spare_tiles),
    fault("slices.cu", "uint32 left = work.tasks;", "uint32 left = work.tasks - 1;", check_spare_tiles),
    fault("slices.cu", "-(-int64(task[0]) >> work.tile_shift)", "task[0] >> work.tile_shift", check_spare_tiles),
    fault("slices.cu", "t <= work.targets", "t < work.targets", check_copy, "uint32"),
    fault("slices.cu", "if (i + u * kThreads < end) store(", "store(", check_reduction, "float32", "sum", [2]),
    fault("slices.cu", "result(base + b + 1)", "result(work.sources)", check_reduction, "float64", "avg", prefix=True),
    fault("slices.cu", "work.duties & kInPlace ? 0 : ", "", check_tasks, 14, 1, in_place=True),
    fault("slices.cu", "kDraws, tiles - 1", "kDraws, tiles", check_tasks, 11, 1),
    fault("slices.cu", "stripe * work.tasks :", "work.tiles :", check_stripes, [4] * 4 + [2 * BLOCK_BYTES]),
    fault("slices.cu", "task = tasks, first = 0, left = work.tasks;", "(void)0;", check_stripes),
    fault("slices.cu", "      __syncthreads();\n", "", check_tasks, 11, 1),
    fault("slices.cu", "int32(load_acquire(mine) - epoch) >= 0", "load_acquire(mine) >= epoch", check_barrier, 3),
    fault("slices.cu", "!meet<true>(work, ++state.epoch)", "(++state.epoch, 0)", check_barrier, 3),
    fault("packets.cu", "(epoch & 1) * work.peers.size + ", "", check_packets, "float32", "sum", 3, range(9, 21)),
    fault("packets.cu", " & (b >> 32 == epoch)", " | (b >> 32 == epoch)", check_packets, "float32", "sum"),
    fault("packets.cu", "uint64(work.x) | ", "", check_packets, "float32", "sum", offset=4),
    fault("packets.cu", "epoch % kStampEvery < 2", "false", check_old_packets),
    fault("packets.cu", "if (state.aborted) return;", "", check_abandoned_wait, PACKETS),
    fault("copies.cu", "if (count) first += words[0];", "", check_layouts),
    fault("copies.cu", "words[w] | words[0]", "words[w]", check_wraps),
    fault("copies.cu", " | target.address_bits()", "", check_layouts),
    fault("copies.cu", " - length * stride", " - length", check_layouts),
    fault("copies.cu", "wraps = first / length", "wraps = uint32(first) / length", check_wraps),
    fault("copies.cu", "min(length, kPassBytes)", "length", check_wraps),
    fault("copies.cu", "0x1.0004p31f", "0x1p31f", check_wraps),
    fault("copies.cu", "0x1.0004p31f", "0x1.01p31f", check_wraps),
    fault("copies.cu", "nbytes & -unit", "nbytes", check_layouts),
    fault("copies.cu", "left && (!work.counters", "left > 1 && (!work.counters", check_layouts),
    fault("copies.cu", "warp * gridDim.x + blockIdx.x", "warp + blockIdx.x", check_layouts),
    fault("copies.cu", "blockIdx.x * kWarps + warp", "blockIdx.x + warp", check_case, copy_cases.Case().add(2 << 20)),
    fault("copies.cu", "runs[task[1] >> 32]", "runs[0]", check_one_side),
    fault("copies.cu", "return before & 1;", "return before == 1;", check_ring),
    fault("copies.cu", "store_relaxed(pair.cleared, 0);", "", check_ring),
    fault("copies.cu", "verdict = !aborted && ", "verdict = ", check_one_side, aborted=True),
    fault("copies.cu", "if (has_run) {", "if (threadIdx.x <= work.pairs) {", check_ring),
    fault("copies.cu", "*own_verdict(work) = 0;", "work.counters[kVerdict] = 0;", check_ring),
    fault("copies.cu", "gridDim.x > 1 && !__syncthreads_or(", "blockIdx.x || 0 * (", check_clock),
    fault("copies.cu", "__syncthreads();  // one", "// one", check_clock, 20_000),
]


def planted(file, right, wrong):
    """Return a machine that builds the kernels with one change to one file."""
    text = (resources.files(kernels) / file).read_text()
    assert text.count(right) == 1, f"{file} has changed; plant this fault anew"
    return Machine(edit=lambda source: source.replace(text, text.replace(right, wrong)))


@pytest.mark.quick(4)
@pytest.mark.parametrize(("file", "right", "wrong", "check"), FAULTS)
def test_a_planted_fault_is_found(file, right, wrong, check):
    faulty = planted(file, right, wrong)
    check(Machine())
    with pytest.raises(AssertionError):
        check(faulty)


def test_every_kernel_file_has_a_planted_fault():
    files = {each.name for each in resources.files(kernels).iterdir() if each.name.endswith((".cu", ".cuh"))}
    assert {each.values[0] for each in FAULTS} == files


def test_an_unknown_instruction_is_refused():
    with pytest.raises(build.BuildError, match=r"no C\+\+ for the PTX 'fence.sc.gpu;'"):
        planted("waiting.cuh", "fence.acq_rel.sys;", "fence.sc.gpu;").load(SUM)


def test_an_endless_loop_is_a_failure():
    with pytest.raises(KernelError, match="loops for ever"):
        check_wraps(planted("copies.cu", "tile += kWarps * gridDim.x", ""))
