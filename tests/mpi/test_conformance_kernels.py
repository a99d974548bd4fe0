"""Each kernel against NumPy, with no Group. It runs on the simulated node and on a real GPU alike."""

import itertools
import time

import ml_dtypes
import numpy as np
import pytest

from mpigpushare import kernels
from mpigpushare.cuda import steps
from mpigpushare.kernels import ENTER, GUARD, LEAVE, RETURN, Batons, Peers, Task, Variant
from tests.support.reference import fold
from tests.support.workbench import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.size(1, 4)]
alone, with_peers = pytest.mark.size(1, 1), pytest.mark.size(2)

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
def test_slices_folds_in_order_and_writes_nothing_else(bench, gpu, element, operation):
    count = 20011
    terms = [sample(element, count, seed) for seed in range(5)]
    if operation in ("min", "max"):
        terms[0][3] = terms[4][5] = np.nan
    item, expected = terms[0].itemsize, fold(terms, operation)
    kernel, sources = kernels.load(gpu, Variant("slices", element, operation)), list(map(bench.put, terms))
    for offset in (16, item):
        targets = [bench.zeros(count * item + 32) + offset for _ in range(2)]
        bench.run(kernel.slices(3, [Task(count * item, sources, targets)]))
        for target in targets:
            found = bench.get(target - item, count + 2, expected.dtype)
            assert np.array_equal(found[1:-1], expected, equal_nan=operation in ("min", "max"))
            assert found[0] == found[-1] == 0


@alone
def test_slices_writes_prefixes_in_place(bench, gpu):
    terms = [sample("float16", 1003, seed) for seed in range(6)]
    arrays = list(map(bench.put, terms))
    kernel = kernels.load(gpu, Variant("slices", "float16", "sum", prefix=True))
    bench.run(kernel.slices(1, [Task(2006, arrays, arrays)]))
    for i, array in enumerate(arrays):
        assert np.array_equal(bench.get(array, 1003, np.float16), fold(terms[: i + 1]))


@alone
@pytest.mark.parametrize("words", [kernels.FEW_WORDS, kernels.MANY_WORDS])
def test_slices_copies_more_tasks_than_one_launch_holds(bench, gpu, words):
    data = sample("uint8", 200_000, 0)
    source, target = bench.put(data), bench.zeros(data.size)
    cuts = [0, *range(1000, 31000, 1000), 31003, 32000, data.size]
    tasks = [Task(end - start, [source + start], [target + start]) for start, end in itertools.pairwise(cuts)]
    bench.run(kernels.load(gpu, Variant("slices", "uint8", words=words)).slices(5, tasks))
    assert np.array_equal(bench.get(target, data.size, np.uint8), data)


@alone
def test_slices_returns_batons_unless_the_job_was_aborted(bench, gpu):
    words, host = bench.host_words()
    source, target, counters = bench.put(np.float32([1])), bench.zeros(4), bench.zeros(16)
    step = kernels.load(gpu, SUM).slices(
        4,
        [Task(4, [source, target], [target])],
        GUARD | RETURN,
        Peers(abort=host, size=3),
        batons=Batons(host + 256, host + 4, counters),
    )
    bench.run(step, step)
    assert list(words[64:128:16]) == [kernels.BATON_RETURNED] * 3 + [0]
    words[0], words[64:] = 1, 0
    bench.run(step)
    assert (words[1], words[64], bench.get(target, 1, np.float32)) == (2, 0, 2)


@alone
@pytest.mark.parametrize("element", ["uint8", "uint64"])
def test_strided_packs_and_unpacks_a_run(bench, gpu, element):
    def view_of(array):
        return array.reshape(9, 20, 30)[::-2, 3:17, ::3].transpose(1, 0, 2)

    whole, run = sample(element, 5400, 0), range(17, 650)
    view, expected = view_of(whole), np.zeros_like(whole)
    offset, axes = (
        view.ctypes.data - whole.ctypes.data,
        list(zip(view.shape, view.strides, strict=True))[::-1],
    )
    kernel = kernels.load(gpu, Variant("strided", element))
    source, staging, target = bench.put(whole), bench.zeros(whole.nbytes), bench.zeros(whole.nbytes)
    bench.run(
        kernel.strided(1, source + offset, staging, run, axes, False),
        kernel.strided(2, target + offset, staging, run, axes, True),
    )
    view_of(expected).flat[17:650] = view.ravel()[17:650]
    assert np.array_equal(bench.get(staging, len(run), element), view.ravel()[17:650])
    assert np.array_equal(bench.get(target, whole.size, element), expected)


class Meeting:
    """What waiting kernels need: host words, block states, and each rank's place for flags or packets."""

    def __init__(self, bench, epoch=0, filling=0):
        comm = bench.comm
        self.words, host = bench.host_words()
        state = bench.put(np.uint32([epoch, 0] * BLOCKS))
        self.peers = Peers(host, host + 64, state, comm.rank, comm.size)
        filled = np.full(MIB // 4, filling, np.uint32)
        atomics = all(map(bench.gpu.has_atomics_to, comm.allgather(bench.gpu.device)))
        if all(comm.allgather(atomics)):
            self.places = bench.table(bench.put(filled))
        else:
            words, address = bench.host_words(comm.size * MIB, shared=True)
            words[comm.rank * filled.size :][: filled.size] = filled
            self.places = [address + rank * MIB for rank in range(comm.size)]
        comm.Barrier()

    def abort_once_stalled_on(self, peer):
        deadline = time.monotonic() + 20
        while not self.words[16 + peer] and time.monotonic() < deadline:
            time.sleep(0.001)
        self.words[0] = 1
        return self.words[16 + peer]


@pytest.mark.parametrize("epoch", [0, 2**32 - 3])
def test_slices_allreduces_in_place_between_its_own_barriers(bench, gpu, comm, epoch):
    kernel, share = kernels.load(gpu, SUM), 3000
    terms = [sample("float32", share * comm.size, rank) for rank in range(comm.size)]
    fresh, table = bench.put(terms[comm.rank]), bench.table(bench.allocate(2 * MIB))
    results, meeting = [bench.zeros(terms[0].nbytes) for _ in range(3)], Meeting(bench, epoch, epoch)
    mine = [address + 4 * share * comm.rank for address in table]
    step = kernel.slices(BLOCKS, [Task(4 * share, mine, mine)], ENTER | LEAVE, meeting.peers, meeting.places)
    time.sleep(0.02 * comm.rank)
    for result in results:
        steps.copy(table[comm.rank], fresh, terms[0].nbytes)(bench.stream)
        step(bench.stream)
        steps.copy(result, table[comm.rank], terms[0].nbytes)(bench.stream)
    for result in results:
        assert np.array_equal(bench.get(result, terms[0].size, np.float32), fold(terms))
    assert list(bench.get(meeting.peers.state, 2 * BLOCKS)) == [(epoch + 6) % 2**32, 0] * BLOCKS


@pytest.mark.parametrize("epoch", [0, 2**32 - 3])
@pytest.mark.parametrize("element", ["float32", "bfloat16"])
def test_packets_allreduces_back_to_back(bench, gpu, comm, element, epoch):
    kernel, calls = kernels.load(gpu, Variant("packets", element, "sum")), []
    for blocks, count, offset in ((2, 4000, 0), (1, 1, 0), (2, 7, 4), (1, 1001, 4), (2, 4096, 0)):
        terms = [sample(element, count, (count, rank)) for rank in range(comm.size)]
        x = bench.put(terms[comm.rank], bench.allocate(MIB // 16) + offset)
        calls.append((blocks, x, count, fold(terms)))
    meeting = Meeting(bench, epoch, epoch)
    time.sleep(0.02 * comm.rank)
    for blocks, x, count, _ in calls:
        kernel.packets(blocks, meeting.peers, x, x, count, CAPACITY, meeting.places)(bench.stream)
    for _, x, count, expected in calls:
        assert np.array_equal(bench.get(x, count, expected.dtype), expected)
    assert list(bench.get(meeting.peers.state, 4)) == [(epoch + 5) % 2**32, 0, (epoch + 3) % 2**32, 0]


@with_peers
@pytest.mark.parametrize("variant", [SUM, PACKETS], ids=lambda variant: variant.name)
def test_a_waiting_kernel_names_the_absent_rank_and_obeys_the_abort_word(bench, gpu, comm, variant):
    kernel, x, out = kernels.load(gpu, variant), bench.put(np.float32([1])), bench.zeros(4)
    meeting, absent = Meeting(bench), comm.size - 1
    if variant is SUM:
        step = kernel.slices(1, [Task(4, [x], [out])], ENTER | LEAVE, meeting.peers, meeting.places)
    else:
        step = kernel.packets(1, meeting.peers, x, out, 1, CAPACITY, meeting.places)
    if comm.rank != absent:
        steps.chain([step, step])(bench.stream)
        assert meeting.abort_once_stalled_on(absent) == 1 << 1 | 1
        assert list(bench.get(meeting.peers.state, 2)) == [1, 1]
    assert bench.get(out) == 0
