"""Each kernel against NumPy, with no Group. It runs on the simulated node and on a real GPU alike."""

import itertools
import time

import ml_dtypes
import numpy as np
import pytest

from mpigpushare import kernels
from mpigpushare.cuda import driver, steps, streams
from mpigpushare.kernels import ARRIVE, CLEAR, DONE, ENTER, EVEN, GUARD, LEAVE, ODD, RELEASE, Sync, Variant
from tests.support import worlds
from tests.support.reference import reduce
from tests.support.workbench import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.size(1, 4), pytest.mark.once]
alone, with_peers = pytest.mark.size(1, 1), pytest.mark.size(2)
on_one_gpu = pytest.mark.worlds(*(name for name, world in worlds.BY_NAME.items() if world.gpus == 1))

SUM = Variant("slices", "float32", "sum")
PACKETS = Variant("packets", "float32", "sum")
BLOCKS = 2
CAPACITY = BLOCKS * kernels.THREADS
ARITHMETIC = [
    ("float32", "sum"),
    ("float64", "avg"),
    ("float16", "avg"),
    ("bfloat16", "sum"),
    ("float32", "min"),
    ("bfloat16", "max"),
    ("uint16", "prod"),
    ("int8", "sum"),
    ("int64", "band"),
    ("uint64", "bor"),
    ("int16", "bxor"),
    ("uint8", "land"),
    ("int32", "lor"),
    ("complex64", "prod"),
]


def sample(element, count, seed):
    random = np.random.default_rng(seed)
    dtype = np.dtype(ml_dtypes.bfloat16 if element == "bfloat16" else element)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype) * (random.random(count) > 0.3)
    if dtype.kind == "c":  # small whole numbers, whose products do not round
        return (random.integers(1, 9, count) + 1j * random.integers(1, 9, count)).astype(dtype)
    return random.standard_normal(count).astype(dtype)


@alone
@pytest.mark.parametrize(("element", "operation"), ARITHMETIC)
def test_slices_reduces_in_order_and_writes_nothing_else(bench, gpu, element, operation):
    count = 20011
    terms = [sample(element, count, seed) for seed in range(5)]
    if operation in ("min", "max"):
        terms[0][3] = terms[4][5] = np.nan
    item, expected = terms[0].itemsize, reduce(terms, operation)
    kernel, sources = kernels.load(gpu, Variant("slices", element, operation)), list(map(bench.put, terms))
    for offset in (16, item):
        targets = [bench.zeros(count * item + 32) + offset for _ in range(2)]
        bench.run(kernel.slices(3, [(count * item, sources, targets)]))
        for target in targets:
            found = bench.get(target - item, count + 2, expected.dtype)
            assert np.array_equal(found[1:-1], expected, equal_nan=operation in ("min", "max"))
            assert found[0] == found[-1] == 0


@alone
def test_slices_writes_prefixes_in_place(bench, gpu):
    terms = [sample("float16", 1003, seed) for seed in range(6)]
    arrays = list(map(bench.put, terms))
    kernel = kernels.load(gpu, Variant("slices", "float16", "sum", prefix=True))
    bench.run(kernel.slices(1, [(2006, arrays, arrays)]))
    for i, array in enumerate(arrays):
        assert np.array_equal(bench.get(array, 1003, np.float16), reduce(terms[: i + 1]))


@alone
@pytest.mark.parametrize("words", [kernels.FEW_WORDS, kernels.MANY_WORDS])
def test_slices_copies_more_tasks_than_one_launch_holds(bench, gpu, words):
    data = sample("uint8", 200_000, 0)
    source, target = bench.put(data), bench.zeros(data.size)
    cuts = [0, *range(1000, 31000, 1000), 31003, 32000, data.size]
    tasks = [(end - start, [source + start], [target + start]) for start, end in itertools.pairwise(cuts)]
    bench.run(kernels.load(gpu, Variant("slices", "uint8", words=words)).slices(5, tasks))
    assert np.array_equal(bench.get(target, data.size, np.uint8), data)


@alone
@pytest.mark.parametrize("variant", [SUM, Variant("slices", "uint32")], ids=["reduction", "copy"])
def test_slices_finds_the_one_address_that_takes_no_vectors(bench, gpu, variant):
    terms = [sample("float32", 5003, seed) for seed in range(2 if variant.operation else 1)]
    kernel, nbytes = kernels.load(gpu, variant), terms[0].nbytes
    for odd, offset in itertools.product(range(len(terms) + 2), (4, 8)):
        places = [bench.zeros(nbytes + 16) + offset * (i == odd) for i in range(len(terms) + 2)]
        sources, targets = list(map(bench.put, terms, places)), places[len(terms) :]
        bench.run(kernel.slices(2, [(nbytes, sources, targets)]))
        assert all(np.array_equal(bench.get(target, 5003, np.float32), reduce(terms)) for target in targets)


@alone
@pytest.mark.parametrize("draws", [False, True], ids=["fixed shares", "drawn"])
def test_one_launch_takes_any_lengths_and_skips_empty_tasks(bench, gpu, draws):
    """An empty task's addresses are null. The sum is in place, so it shows a tile that runs twice."""
    kernel, counters = kernels.load(gpu, SUM), bench.zeros(24)
    terms, sync = [sample("float32", 50_000, seed) for seed in range(2)], Sync(counters=counters * draws).pack()
    for counts in ([0, 30_001, 0, 3, 0], [2048, 0, 0, 4096, 2049], [1] * 5, [0] * 5):
        (x, y), tasks, total = map(bench.put, terms), [], 0
        for count in counts:
            tasks.append((4 * count, [x + 4 * total, y + 4 * total], [x + 4 * total]) if count else (0, [0, 0], [0]))
            total += count
        bench.run(kernel.slices(3, tasks, 0, sync))
        assert np.array_equal(bench.get(x, 50_000, np.float32), np.r_[reduce(terms)[:total], terms[0][total:]])
        assert not bench.get(counters, 3).any()


@alone
@pytest.mark.parametrize("prefix", [False, True])
def test_slices_lists_the_addresses_of_reductions_in_place_once(bench, gpu, monkeypatch, prefix):
    """Thirteen tasks of three arrays fit one short argument only so; thirty take three launches."""
    kernel = kernels.load(gpu, Variant("slices", "float32", "sum", prefix=prefix))
    launches, launch = [], steps.launch
    monkeypatch.setattr(steps, "launch", lambda *arguments: launches.append(arguments) or launch(*arguments))
    for count, needed in ((13, 1), (30, 3)):
        cuts = [0, *itertools.accumulate([5001, 3, *[2500] * (count - 2)])]
        terms = [sample("float32", cuts[-1], seed) for seed in range(3)]
        arrays = list(map(bench.put, terms))
        parts = [
            (4 * (end - start), [array + 4 * start for array in arrays]) for start, end in itertools.pairwise(cuts)
        ]
        launches.clear()
        bench.run(kernel.slices(3, [(length, places, places) for length, places in parts]))
        assert len(launches) == needed
        for i, array in enumerate(arrays):
            assert np.array_equal(bench.get(array, cuts[-1], np.float32), reduce(terms[: i + 1] if prefix else terms))


@alone
@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("element", ["float16", "bfloat16", "float32"])
def test_a_scaled_sum_is_divided_by_the_next_power_of_two(bench, gpu, element, prefix):
    kernel, divisors = kernels.load(gpu, Variant("slices", element, "scaled_sum", prefix=prefix)), (1, 2, 4, 4, 8)
    terms = [sample(element, 1003, seed) for seed in range(5)]
    for term in terms:
        term[7] = 60000  # a sum of two overflows float16
    totals = itertools.accumulate(term.astype(np.float32) for term in terms)
    expected = [(total / np.float32(by)).astype(terms[0].dtype) for total, by in zip(totals, divisors, strict=True)]
    sources, nbytes = list(map(bench.put, terms)), terms[0].nbytes
    targets = [bench.zeros(nbytes) for _ in terms]
    tasks = [(nbytes, sources, targets)] if prefix else [(nbytes, sources[: i + 1], [targets[i]]) for i in range(5)]
    bench.run(*(kernel.slices(1, [task]) for task in tasks))
    for target, wanted in zip(targets, expected, strict=True):
        assert np.isfinite(wanted[7])
        assert np.array_equal(bench.get(target, wanted.size, wanted.dtype), wanted)


@alone
@pytest.mark.parametrize("blocks", [1, 40])
@pytest.mark.parametrize("pieces", [1, 40], ids=["one launch", "three launches"])
def test_a_fixed_executor_releases_the_streams_unless_the_job_was_aborted(bench, gpu, blocks, pieces):
    (words, host), count = bench.host_words(), 400_000
    source, target, counters = bench.put(np.ones(count, np.float32)), bench.zeros(4 * count), bench.zeros(24)
    sync, length = Sync(abort=host, size=3, flags=host + 256, progress=host + 4, counters=counters), 4 * count // pieces
    tasks = [(length, [source + at, target + at], [target + at]) for at in range(0, 4 * count, length)]
    step = kernels.load(gpu, SUM).slices(blocks, tasks, GUARD | RELEASE, sync.pack())
    bench.run(step)
    first = words[1]
    bench.run(step)
    assert list(words[64:128:16]) == [DONE] * 3 + [0]
    assert words[1] != first
    words[:], words[0] = 0, 1
    time.sleep(0.003)
    bench.run(step)
    assert not words[1:].any()
    assert (bench.get(target, count, np.float32) == 2).all()
    assert not bench.get(counters, 3).any()


def soon(test):
    deadline = time.monotonic() + 20
    while not test() and time.monotonic() < deadline:
        time.sleep(0.001)
    return test()


class Meeting:
    """What waiting kernels need: host words, block states, and each rank's place for flags or packets."""

    def __init__(self, bench, epoch=0, filling=0):
        comm = bench.comm
        self.words, host = bench.host_words()
        state = bench.put(np.uint32([epoch, 0] * BLOCKS))
        self.peers = Sync(host, host + 64, state, comm.rank, comm.size)
        self.sync = self.peers.pack()
        filled = np.full(MIB // 4, filling, np.uint32)
        atomics = all(map(bench.gpu.has_atomics_to, comm.allgather(bench.gpu.device)))
        if all(comm.allgather(atomics)):
            self.places = bench.table(bench.put(filled))
        else:
            words, address = bench.host_words(comm.size * MIB, shared=True)
            words[comm.rank * filled.size :][: filled.size] = filled
            self.places = [address + rank * MIB for rank in range(comm.size)]
        comm.Barrier()

    def abort_once_stalled_on(self, peer, seconds):
        """Return whether a kernel has said that it has waited so long."""
        stalled = soon(lambda: (int(self.words[16 + peer]) - 1) * 2**20 >= seconds * 1e9)
        self.words[0] = 1
        return stalled


@pytest.mark.parametrize("epoch", [0, 2**32 - 3])
def test_slices_allreduces_in_place_between_its_own_barriers(bench, gpu, comm, epoch):
    kernel, share = kernels.load(gpu, SUM), 3000
    terms = [sample("float32", share * comm.size, rank) for rank in range(comm.size)]
    fresh, table = bench.put(terms[comm.rank]), bench.table(bench.allocate(2 * MIB))
    results, meeting = [bench.zeros(terms[0].nbytes) for _ in range(3)], Meeting(bench, epoch, epoch)
    mine = [address + 4 * share * comm.rank for address in table]
    step = kernel.slices(BLOCKS, [(4 * share, mine, mine)], ENTER | LEAVE, meeting.sync, meeting.places)
    time.sleep(0.02 * comm.rank)
    for result in results:
        steps.copy(table[comm.rank], fresh, terms[0].nbytes)(bench.stream)
        step(bench.stream)
        steps.copy(result, table[comm.rank], terms[0].nbytes)(bench.stream)
    for result in results:
        assert np.array_equal(bench.get(result, terms[0].size, np.float32), reduce(terms))
    assert list(bench.get(meeting.peers.state, 2 * BLOCKS)) == [(epoch + 6) % 2**32, 0] * BLOCKS


@pytest.mark.parametrize("epoch", [0, 2**32 - 3])
@pytest.mark.parametrize("element", ["float32", "bfloat16"])
def test_packets_allreduces_back_to_back(bench, gpu, comm, element, epoch):
    kernel, calls = kernels.load(gpu, Variant("packets", element, "sum")), []
    for blocks, count, offset in ((2, 4000, 0), (1, 1, 0), (2, 7, 4), (1, 1001, 4), (2, 4096, 0)):
        terms = [sample(element, count, (count, rank)) for rank in range(comm.size)]
        x = bench.put(terms[comm.rank], bench.allocate(MIB // 16) + offset)
        calls.append((blocks, x, count, reduce(terms)))
    meeting = Meeting(bench, epoch, epoch)
    time.sleep(0.02 * comm.rank)
    for blocks, x, count, _ in calls:
        kernel.packets(blocks, meeting.sync, x, x, count, CAPACITY, meeting.places)(bench.stream)
    for _, x, count, expected in calls:
        assert np.array_equal(bench.get(x, count, expected.dtype), expected)
    assert list(bench.get(meeting.peers.state, 4)) == [(epoch + 5) % 2**32, 0, (epoch + 3) % 2**32, 0]


@with_peers
@pytest.mark.parametrize("variant", [SUM, PACKETS], ids=lambda variant: variant.name)
def test_a_waiting_kernel_says_whom_it_awaits_and_how_long_and_obeys_the_abort_word(bench, gpu, comm, variant):
    kernel, x, out = kernels.load(gpu, variant), bench.put(np.float32([1])), bench.zeros(4)
    meeting, absent = Meeting(bench), comm.size - 1
    if variant is SUM:
        step = kernel.slices(1, [(4, [x], [out])], ENTER | LEAVE, meeting.sync, meeting.places)
    else:
        step = kernel.packets(1, meeting.sync, x, out, 1, CAPACITY, meeting.places)
    if comm.rank != absent:
        start = time.monotonic()
        steps.chain([step, step])(bench.stream)
        assert meeting.abort_once_stalled_on(absent, 0.1)
        assert (int(meeting.words[16 + absent]) - 1) * 2**20 <= (time.monotonic() - start) * 1e9
        assert list(bench.get(meeting.peers.state, 2)) == [1, 1]
    assert bench.get(out) == 0


class Arrivals:
    """An allreduce in place that the last rank to arrive executes, on arrays that each round fills anew."""

    COUNT = 360_000

    def __init__(self, bench, blocks, pieces):
        self.bench, comm, nbytes = bench, bench.comm, 4 * self.COUNT
        self.words, host = bench.host_words(shared=True)
        self.flags, self.awaited = self.words[64:].reshape(-1, kernels.FLAG_BYTES // 4)[: comm.size, :2].T
        self.terms = [sample("float32", self.COUNT, rank) for rank in range(comm.size)]
        table = bench.table(bench.put(self.terms[comm.rank], bench.allocate(2 * MIB)))
        self.x, self.fresh = table[comm.rank], bench.put(self.terms[comm.rank])
        self.counters, self.mask = bench.zeros(24), bench.table(bench.zeros(2 * MIB))[0]
        progress = host + 4 + 4 * comm.rank  # a word for each rank, which shows who has executed
        sync = Sync(host, 0, 0, comm.rank, comm.size, host + 256, progress, self.counters, self.mask)
        parts = [[array + at for array in table] for at in range(0, nbytes, nbytes // pieces)]
        tasks = [(nbytes // pieces, places, places) for places in parts]
        kernel, self.flag = kernels.load(bench.gpu, SUM), sync.flags + kernels.FLAG_BYTES * comm.rank
        self.launches = [kernel.slices(blocks, tasks, ARRIVE | RELEASE | duty, sync.pack()) for duty in (0, CLEAR)]
        comm.Barrier()

    def wait(self, number, clears):
        return steps.batch([steps.wait_for_bit(self.flag, EVEN | ODD if clears else bit_of(number))])

    def round(self, number, clears, result):
        nbytes = 4 * self.COUNT
        fill, keep = steps.copy(self.x, self.fresh, nbytes), steps.copy(result, self.x, nbytes)
        return steps.chain([fill, self.launches[clears], self.wait(number, clears), keep])

    def holds(self, address, expected):
        return np.array_equal(self.bench.get(address, self.COUNT, np.float32), expected)

    def assert_at_rest(self, rounds, flag=None):
        """Check all the protocol's words, once every rank has arrived so many times."""
        bench, size, bit = self.bench, self.bench.comm.size, bit_of(rounds - 1)
        bench.run()
        bench.comm.Barrier()
        counters, mask = bench.get(self.counters, 3).tolist(), bench.get(self.mask, 1, np.uint64).tolist()
        flags, awaited = self.flags.tolist(), self.awaited.tolist()
        bench.comm.Barrier()
        assert (counters, mask) == ([0] * 3, [(2**size - 1) * (rounds % 2)])
        assert (flags, awaited) == ([bit if flag is None else flag] * size, [bit] * size)


def bit_of(number):
    return ODD if number % 2 else EVEN


shapes = pytest.mark.parametrize(
    ("blocks", "pieces"), [(1, 1), (300, 1), (1, 60), (7, 60)], ids=["one block", "many", "launches", "many of both"]
)


@on_one_gpu
@shapes
@pytest.mark.parametrize("clearing", [(), (0, 3)], ids=["parity", "some clear"])
def test_the_last_rank_to_arrive_executes_and_no_kernel_waits_for_it(bench, comm, blocks, pieces, clearing):
    arrivals, clears = Arrivals(bench, blocks, pieces), comm.rank in clearing
    for number in range(2 * comm.size):  # each rank is the last in an even round and in an odd one
        last, launch, wait = number // 2, arrivals.launches[clears], arrivals.wait(number, clears)
        bench.put(arrivals.terms[comm.rank], arrivals.x)
        before = arrivals.words[1 : 1 + comm.size].copy()
        comm.Barrier()
        if comm.rank != last:
            bench.run(launch)
            assert arrivals.flags[comm.rank] == (0 if clears or not number else bit_of(number - 1))
            assert arrivals.awaited[comm.rank] == bit_of(number)
            assert arrivals.holds(arrivals.x, arrivals.terms[comm.rank])
            wait(bench.stream)
            assert not streams.is_idle(bench.gpu, bench.stream)
        comm.Barrier()
        if comm.rank == last:
            bench.run(launch, wait)
        assert arrivals.holds(arrivals.x, reduce(arrivals.terms))
        arrivals.assert_at_rest(number + 1)
        assert list(np.flatnonzero(arrivals.words[1 : 1 + comm.size] != before)) == [last]


@on_one_gpu
@shapes
@pytest.mark.parametrize("first_clear", [(9, 9, 9, 9), (3, 9, 0, 6), (0, 0, 0, 0)], ids=["parity", "mixed", "clear"])
def test_ranks_arrive_in_any_order_for_rounds_back_to_back(bench, comm, blocks, pieces, first_clear):
    results = [bench.zeros(4 * Arrivals.COUNT) for _ in range(9)]
    arrivals = Arrivals(bench, blocks, pieces)
    for number, result in enumerate(results):
        arrivals.round(number, number >= first_clear[comm.rank], result)(bench.stream)
    expected = reduce(arrivals.terms)
    assert all(arrivals.holds(result, expected) for result in results)
    arrivals.assert_at_rest(9)


@on_one_gpu
@shapes
def test_a_graph_replays_a_round_of_arrivals_beside_a_rank_that_counts_rounds(bench, gpu, comm, blocks, pieces):
    result, arrivals = bench.zeros(4 * Arrivals.COUNT), Arrivals(bench, blocks, pieces)
    bench.run(arrivals.round(0, False, result))
    step = arrivals.round(None, True, result)
    gpu.call("cuStreamBeginCapture", bench.stream, driver.bindings().CUstreamCaptureMode(0))
    step(bench.stream)
    graph = gpu.call("cuStreamEndCapture", bench.stream)
    bench.callback(gpu.call, "cuGraphDestroy", graph)
    executable = gpu.call("cuGraphInstantiate", graph, 0)
    bench.callback(gpu.call, "cuGraphExecDestroy", executable)
    replay = steps.graph(int(executable))
    for scale, first in ((2, 1), (4, 4), (8, 7)):
        bench.put(scale * arrivals.terms[comm.rank], arrivals.fresh)
        if comm.rank == 1:
            bench.run(*(arrivals.round(first + i, False, result) for i in range(3)))
        else:
            bench.run(replay, step if comm.rank else replay, replay)
        assert arrivals.holds(result, scale * reduce(arrivals.terms))
    arrivals.assert_at_rest(10)


@on_one_gpu
@shapes
@pytest.mark.parametrize("clears", [False, True], ids=["parity", "clear"])
def test_the_last_rank_to_arrive_touches_nothing_after_an_abort(bench, comm, blocks, pieces, clears):
    arrivals = Arrivals(bench, blocks, pieces)
    if comm.rank:
        bench.run(arrivals.launches[clears])
    comm.Barrier()
    if not comm.rank:
        arrivals.words[0] = 1
    comm.Barrier()
    time.sleep(0.003)
    if not comm.rank:
        bench.run(arrivals.launches[clears])
    arrivals.assert_at_rest(1, flag=0)
    bench.run(arrivals.launches[clears])
    arrivals.assert_at_rest(2, flag=0)
    assert arrivals.holds(arrivals.x, arrivals.terms[comm.rank])
    assert not arrivals.words[1:64].any()
