"""copies.cu against NumPy, with no Group. It runs on the simulated node and on a real GPU alike."""

import time

import numpy as np
import pytest

from mpigpushare.cuda import compiler, steps, streams
from mpigpushare.errors import CudaError
from mpigpushare.kernels import FEW_WORDS, MANY_WORDS, Variant, copies
from mpigpushare.kernels.copies import Guard, Pair
from tests.support import worlds
from tests.support.copy_cases import COUNTER_BYTES, Case, random_case
from tests.support.workbench import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.once]
alone = pytest.mark.size(1, 1)
on_one_gpu = pytest.mark.worlds(*(name for name, world in worlds.BY_NAME.items() if world.gpus == 1))

ABORT, COUNTER, FLAGS = range(3)  # host words


def check(bench, case, *arguments):
    content = case.content()
    address = bench.put(content)
    bench.run(copies.copier(bench.gpu).step(case.tasks(address), *arguments))
    assert np.array_equal(bench.get(address, content.size, np.uint8), case.expected(content))


def guarded(bench, pairs=0, shared=False):
    words, address = bench.host_words(shared=shared)
    return words, Guard(address + 4 * ABORT, bench.zeros(COUNTER_BYTES + 4 * pairs), address + 4 * COUNTER)


@alone
@pytest.mark.parametrize(("tasks", "most_bytes"), [(1, 100_000), (5, 100_000), (25, 20_000), (250, 300)])
def test_random_layouts(bench, tasks, most_bytes):
    for seed in range(3):
        check(bench, random_case(seed, tasks, most_bytes))


@alone
def test_more_tiles_than_blocks(bench):
    with_tail, rows = 9 * MIB + 5, (4096, 300, 8192)
    check(bench, Case().add(with_tail).add(0).add(MIB, rows, (4, MIB // 4, -8), starts=(4000, 0)))


@alone
def test_a_guarded_grid_of_more_blocks_than_fit_at_once(bench, gpu):
    (host, guard), content = guarded(bench), np.arange(10 * MIB + 1, dtype=np.uint32)
    source, target = bench.put(content), bench.allocate(content.nbytes)
    for tick in (1, 2):
        bench.run(steps.fill(target, 0, content.size))
        bench.run(copies.copier(gpu).step([copies.task(content.nbytes, source, target)], guard, tick))
        assert host[COUNTER] == tick
        assert np.array_equal(bench.get(target, content.size), content)


@alone
@pytest.mark.parametrize("words", [FEW_WORDS, MANY_WORDS, copies.MOST_WORDS, copies.MOST_WORDS + 4])
def test_the_counter_is_set_after_a_full_argument_or_several(bench, words):
    (host, guard), case = guarded(bench), Case()
    for _ in range(words // 4):
        case.add(24)
    check(bench, case, guard, 2**32 + 7)
    assert host[COUNTER] == 7


@alone
def test_a_stream_waits_for_a_counter_that_wraps(bench, gpu):
    (_, guard), other = guarded(bench), bench.new_stream()
    bench.run(copies.copier(gpu).step([], guard, 2**32 - 2))
    steps.batch([steps.wait_for_count(guard.counter, 1)])(other)
    bench.run(copies.copier(gpu).step([], guard, 2**32 - 1))
    was_busy = bench.stays_busy(other)
    bench.run(copies.copier(gpu).step([], guard, 2**32 + 2))
    streams.synchronize(gpu, other)
    assert was_busy


@alone
def test_an_aborted_launch_does_nothing(bench, gpu):
    (host, guard), case = guarded(bench, 1), Case().add(100_000).add(100, pair=1)
    content, flag = case.content(), guard.abort + 4 * FLAGS
    address, arrivals = bench.put(content), bench.put(np.ones(1, np.uint32))
    bench.run(copies.copier(gpu).step([], guard, 5))
    host[ABORT], host[FLAGS] = 1, 9
    time.sleep(0.005)  # for so long a kernel may rely on an earlier one's look
    bench.run(copies.copier(gpu).step(case.tasks(address), guard, 6, [Pair(flag, arrivals, flag, flag)]))
    assert np.array_equal(bench.get(address, content.size, np.uint8), content)
    assert (host[COUNTER], host[FLAGS]) == (5, 9)


@alone
def test_the_second_to_arrive_runs_a_pair_and_sets_both_flags(bench, gpu):
    host, guard = guarded(bench, 3)
    case = Case().add(5000, pair=1).add(50_000, (8, 7000, 24), pair=2).add(70, pair=3).add(33)
    content, flags = case.content(), guard.abort + 4 * FLAGS
    arrivals = bench.put(np.array([2**32 - 1, 0], np.uint32))
    pairs = [
        Pair(flags + 8 * i, count, flags + 8 * i, flags + 8 * i + 4)
        for i, count in enumerate([arrivals, arrivals + 4, 0])
    ]
    address = bench.put(content)
    step = copies.copier(gpu).step(case.tasks(address), guard, 0, pairs)
    for running, expected in (((1, 3), [1, 1, 0, 9, 1, 1]), ((2, 3), [0, 9, 1, 1, 1, 1])):
        host[FLAGS : FLAGS + 6] = 9
        bench.put(content, address)
        bench.run(step)
        assert np.array_equal(bench.get(address, content.size, np.uint8), case.expected(content, running))
        assert host[FLAGS : FLAGS + 6].tolist() == expected
    assert host[COUNTER]


@on_one_gpu
@pytest.mark.size(3, 4)
def test_ranks_in_a_ring_pass_data_on_without_the_host(bench, gpu, comm):
    """Each round a rank's `held` goes to the next rank's `received`, and a copy of its own puts that in `held`."""
    count, rounds, rank, size = 5000, 4 * comm.size + 1, comm.rank, comm.size
    nbytes, (_, guard), copier = 4 * count, guarded(bench, 2, shared=True), copies.copier(gpu)
    own = bench.put(np.concatenate([np.arange(count) * (rank + 1), np.zeros(count + 1)]).astype(np.uint32))
    held, tasks, pairs = bench.table(own), [], []
    for side, sender in enumerate((bench.previous, rank)):
        flags = guard.abort + 4 * (FLAGS + 2 * sender)  # the receiver's, and the sender's
        pairs.append(Pair(flags + 4 * side, held[sender] + 2 * nbytes, flags, flags + 4))
        tasks.append(copies.task(nbytes, held[sender], held[(sender + 1) % size] + nbytes, pair=side + 1))
    waits = steps.batch([steps.wait_for_bit(pair.cleared, 1) for pair in pairs])
    keep = copier.step([copies.task(nbytes, own + nbytes, own)])
    bench.run(*[copier.step(tasks, guard, 0, pairs), waits, keep] * rounds)
    assert np.array_equal(bench.get(own, count), np.arange(count) * (bench.previous + 1))


@alone
@pytest.mark.simulated
def test_only_tasks_that_share_bytes_race(bench, gpu):
    memory, copier, columns = bench.zeros(4096), copies.copier(gpu), (4, 100, 8)
    even, odd = (copies.task(400, memory + 2048, memory + offset, (), columns) for offset in (0, 4))
    bench.run(copier.step([even, odd]), copier.step([copies.task(400, memory, memory + 4, columns, columns)]))
    for tasks in (
        [even, copies.task(1, memory + 3000, memory + 795)],
        [even, copies.task(5, memory + 4, memory + 3000)],
        [copies.task(8, memory, memory + 7)],
        [copies.task(8, memory, memory + 100, (), (4, 2, 0))],
    ):
        with bench.forbidden("races with itself"):
            bench.run(copier.step(tasks))


@alone
@pytest.mark.simulated
def test_a_launch_with_bad_addresses_is_a_violation(bench, gpu):
    (_, guard), memory, copier = guarded(bench, 1), bench.zeros(4096), copies.copier(gpu)
    with bench.forbidden("count of arrivals outside"):
        bench.run(copier.step([], guard, 0, [Pair(*[guard.abort + 4 * FLAGS] * 4)]))
    for what, task in (
        ("past the end of an array", copies.task(40, memory, memory + 2048, (4, 10, 8), (), 4)),
        ("past plain memory", copies.task(40, memory, memory + 4090, (), (4, 10, 1 << 22))),
        ("with 0 pairs", copies.task(40, memory, memory + 2048, pair=1)),
    ):
        with bench.forbidden(what), pytest.raises(CudaError):
            bench.run(copier.step([task]))


@alone
@pytest.mark.simulated
def test_a_driver_before_12_1_takes_no_long_argument(bench, gpu, sim):
    variant = Variant("copies", "uint8", words=copies.MOST_WORDS)
    with sim.changed(driver_version=12000), bench.forbidden("takes no argument"), pytest.raises(CudaError):
        compiler.load(gpu, variant.source(), variant.name, variant.defines())
