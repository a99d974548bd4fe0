"""The choice of executors, waiting, algorithm and grid."""

import itertools

import numpy as np
import pytest

from mpigpushare.algorithms import choice
from mpigpushare.algorithms.choice import IN_KERNEL, LAST_TO_ARRIVE, STREAM_FLAGS, RankGpu
from mpigpushare.algorithms.moves import OUT, X
from mpigpushare.arrays import dtypes
from mpigpushare.collectives.kinds import COLLECTIVES, kind_of
from mpigpushare.settings import Overrides

AUTO = Overrides("auto", "auto", "auto")
SIZES = (1, 4 << 10, 64 << 10, 256 << 10, 1 << 30)


def place(gpus, wait="auto", mps=False, atomics=True, mapped=True, outsiders=0, overrides=AUTO):
    ranks = [RankGpu(gpu, 132, gpus.count(gpu) + outsiders, mps, atomics) for gpu in gpus]
    broken = () if mapped else itertools.permutations(range(len(gpus)), 2)
    return choice.place(ranks, wait, overrides, frozenset(broken))


def kind(name="allreduce"):
    return kind_of(name, dtypes.of(np.float32), "sum" if COLLECTIVES[name].pattern.reduces else None, None, 2)


@pytest.mark.parametrize(
    ("placement", "executors", "waiting"),
    [
        (place("abcd"), (0, 1, 2, 3), IN_KERNEL),
        (place("aaaa"), (0, 0, 0, 0), STREAM_FLAGS),
        (place("abab"), (0, 1, 0, 1), STREAM_FLAGS),
        (place("aab"), (0, 0, 2), STREAM_FLAGS),
        (place("aaaa", mps=True), (0, 1, 2, 3), LAST_TO_ARRIVE),
        (place("aaaa", mps=True, wait="kernel"), (0, 1, 2, 3), IN_KERNEL),
        (place("aabb", mps=True), (0, 0, 2, 2), STREAM_FLAGS),
        (place("ab", mps=True), (0, 1), STREAM_FLAGS),  # other jobs may be under the same daemon
        (place("aa", mps=True, mapped=False), (0, 0), STREAM_FLAGS),
        (place("a" * 65, mps=True), (0,) * 65, STREAM_FLAGS),
        (place("ab", outsiders=1), (0, 1), STREAM_FLAGS),
        (place("aa", wait="kernel"), (0, 1), IN_KERNEL),
        (place("aab", wait="stream", mps=True), (0, 0, 2), STREAM_FLAGS),
        (place("ab", overrides=AUTO._replace(executors="one")), (0, 0), IN_KERNEL),
        (place("a"), (0,), STREAM_FLAGS),
    ],
)
def test_who_executes_and_where_ranks_wait(placement, executors, waiting):
    assert (placement.executor_of, placement.waiting, placement.in_kernel) == (executors, waiting, waiting == IN_KERNEL)


@pytest.mark.parametrize(
    ("gpus", "outsiders"), [("aa", 0), ("aab", 0), ("aabb", 0), ("abab", 0), ("a" * 9, 0), ("ab", 1)]
)
def test_by_default_no_kernel_waits_on_a_shared_gpu(gpus, outsiders):
    flags = [(True, False)] * 3
    for mps, atomics, mapped, executors in itertools.product(*flags, ("auto", "all", "gpu", "one")):
        placement = place(gpus, "auto", mps, atomics, mapped, outsiders, AUTO._replace(executors=executors))
        assert not choice.packet_bytes(placement)
        for pattern, *_ in COLLECTIVES.values():
            assert choice.executors_of_plan(placement, 1, pattern, None)[0] != IN_KERNEL


@pytest.mark.parametrize("gpus", ["ab", "abcdefgh"])
def test_waiting_grids_leave_half_of_a_gpu_of_their_own(gpus):
    placement = place(gpus)
    blocks = [choice.waiting_blocks(placement, each.pattern, size) for each in COLLECTIVES.values() for size in SIZES]
    assert (min(blocks), max(blocks)) == (1, 132 // 2)
    assert placement.packet_blocks <= 132 // 2


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 48])
def test_waiting_grids_under_mps_fit_together_and_fill_the_gpu(ranks):
    placement = place("a" * ranks, wait="kernel", mps=True)
    for nbytes in SIZES:
        assert 1 <= choice.waiting_blocks(placement, kind().pattern, nbytes) <= 132 // ranks
    assert choice.waiting_blocks(placement, kind().pattern, 1 << 30) == 132 // ranks
    assert 1 <= placement.packet_blocks <= 132 // ranks


def test_packets_need_flags_in_peer_memory():
    def packets(placement, nbytes=4096):
        return nbytes <= choice.packet_bytes(placement)

    assert packets(place("ab"))
    assert not packets(place("ab"), choice.LINKED_PACKETS_BYTES + 1)
    assert not packets(place("ab", atomics=False)) and not packets(place("ab", mapped=False))
    assert not packets(place("aa"))
    assert packets(place("aa", wait="kernel", mps=True), choice.PACKETS_BYTES)


@pytest.mark.parametrize(
    ("gpus", "root", "executors"),
    [("abcd", 0, [1, 2, 3]), ("abcd", 2, [0, 1, 3]), ("aabbcc", 3, [0, 4]), ("ab", 0, [0, 1]), ("aabb", 1, [0, 2])],
)
def test_the_gpu_of_a_root_executes_nothing_if_two_others_can(gpus, root, executors):
    for name in ("bcast", "reduce"):
        found = choice.executors_for(place(gpus), COLLECTIVES[name].pattern, root)
        assert list(found.ranks) == sorted(set(found.of)) == executors
    assert len(choice.executors_for(place(gpus), COLLECTIVES["gather"].pattern, root).ranks) == len({*gpus})


def test_only_an_all_to_all_between_gpus_takes_stripes():
    assert [name for name, each in COLLECTIVES.items() if choice.takes_stripes(place("ab"), each.pattern)] == [
        "alltoall",
        "alltoallv",
    ]
    assert not choice.takes_stripes(place("aa"), COLLECTIVES["alltoall"].pattern)


def test_a_chain_is_for_large_scans_whose_results_are_their_accumulators():
    def chain(gpus="abcd", dtype=np.float32, op="sum", nbytes=256 << 20, name="scan", wait="auto"):
        return choice.takes_chain(place(gpus, wait), kind_of(name, dtypes.of(dtype), op, None, len(gpus)), nbytes)

    assert chain() and chain(dtype=np.int8, op="max")
    assert not any([chain(nbytes=255 << 20), chain(dtype=np.float16), chain(op="avg"), chain(name="allreduce")])
    assert not any([chain("ab"), chain("aabc"), chain("aabc", wait="kernel"), chain(wait="stream")])


@pytest.mark.parametrize(
    ("known", "visible", "hidden", "allotted", "users"),
    [
        (1, 8, 0, 0, 1),
        (1, 2, 0, 0, 4),
        (1, 1, 0, 0, 8),  # all see the same one
        (1, 1, 1, 0, 1),  # each sees its own
        (2, 1, 1, 0, 2),
        (1, 1, 1, 1, 1),  # Slurm counts only what this task sees
        (1, 1, 1, 8, 1),
        (1, 1, 0, 8, 1),
        (1, 1, 1, 2, 4),
    ],
)
def test_how_many_of_eight_processes_are_taken_to_be_on_a_gpu(known, visible, hidden, allotted, users):
    assert choice.users_of_gpu(known, 8, visible, hidden, allotted) == users


def test_only_arrays_that_another_rank_would_touch_are_mapped():
    def local(placement, name):
        executors, pattern = choice.executors_for(placement, kind(name).pattern, None), kind(name).pattern
        return [[executors.is_local(pattern, side, rank) for side in (X, OUT)] for rank in range(2)]

    assert (
        local(place("aa"), "allreduce") == local(place("aa", mps=True), "allreduce") == [[True, True], [False, False]]
    )
    assert local(place("aa", mps=True), "alltoall") == local(place("ab"), "alltoall") == [[False, True]] * 2


def test_only_ranks_under_mps_on_one_gpu_take_one_shot_and_many_have_a_smaller_limit():
    def limit(gpus, **options):
        return choice.one_shot_bytes(placement) if (placement := place(gpus, **options)).pulls else -1

    assert limit("aaaa", mps=True) == choice.ONE_SHOT_BYTES > limit("a" * 32, mps=True) > 0
    assert max(limit("aa"), limit("ab"), limit("aabb", mps=True), limit("aa", mps=True, wait="kernel")) < 0
