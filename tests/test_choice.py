"""The choice of executors, waiting, algorithm and grid."""

import pytest
from mpigpushare.collectives.calls import Access
from mpigpushare.collectives.choice import Seat

from mpigpushare.collectives import choice
from mpigpushare.settings import Overrides

AUTO = Overrides("auto", "auto", "auto")


def place(gpus, wait="auto", mps=False, atomics=True, mapped=True, outsiders=0, overrides=AUTO):
    seats = [Seat(gpu, 132, gpus.count(gpu) + outsiders, mps, atomics) for gpu in gpus]
    return choice.place(seats, wait, mapped, overrides)


@pytest.mark.parametrize(
    ("placement", "executors", "in_kernel"),
    [
        (place("abcd"), (0, 1, 2, 3), True),
        (place("aaaa"), (0, 0, 0, 0), False),
        (place("abab"), (0, 1, 0, 1), False),
        (place("aab"), (0, 0, 2), False),
        (place("aaaa", mps=True), (0, 1, 2, 3), True),
        (place("ab", outsiders=1), (0, 1), False),
        (place("aa", wait="kernel"), (0, 1), True),
        (place("aab", wait="stream", mps=True), (0, 0, 2), False),
        (place("ab", overrides=AUTO._replace(executors="one")), (0, 0), True),
        (place("a"), (0,), False),
    ],
)
def test_who_executes_and_where_ranks_wait(placement, executors, in_kernel):
    assert (placement.executor_of, placement.in_kernel) == (executors, in_kernel)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 48])
def test_waiting_grids_under_mps_fit_together(ranks):
    placement = place("a" * ranks, mps=True)
    for nbytes in (1, 4 << 10, 64 << 10, 256 << 10, 1 << 30):
        for mapped in (True, False):
            assert 1 <= choice.choose(placement, "allreduce", nbytes, mapped).blocks <= 132 // ranks


def test_packets_need_flags_in_peer_memory():
    def algorithm(placement, nbytes=4096, mapped=True):
        return choice.choose(placement, "allreduce", nbytes, mapped).algorithm

    assert algorithm(place("ab")) == algorithm(place("ab"), choice.PACKETS_BYTES, False) == "packets"
    assert algorithm(place("ab"), choice.LINKED_PACKETS_BYTES + 1) == "slices"
    assert algorithm(place("ab", atomics=False)) == algorithm(place("ab", mapped=False)) == "slices"
    assert algorithm(place("aa")) == "slices"
    assert algorithm(place("aa", mps=True), choice.PACKETS_BYTES) == "packets"


def test_only_ranks_that_run_on_one_gpu_at_once_share_their_tiles():
    def together(placement, name="allreduce", mapped=True):
        return choice.choose(placement, name, 16 << 20, mapped).together

    assert together(place("aa", mps=True))
    assert not together(place("aa", mps=True), mapped=False)
    assert not together(place("aa", mps=True), "alltoall")
    assert not together(place("aabb", mps=True))
    assert not together(place("aa", wait="kernel"))


def test_only_arrays_that_another_rank_would_touch_are_mapped():
    assert [choice.needs_mapping(place("aaa"), rank, "allreduce", 8) for rank in range(3)] == [False, True, True]
    assert not choice.needs_mapping(place("ab"), 0, "allreduce", choice.LINKED_PACKETS_BYTES)
    assert not choice.needs_mapping(place("ab", mapped=False), 0, "allreduce", 1 << 30)


def test_an_x_that_would_be_staged_is_copied_to_an_out_that_would_not():
    shared, private, packed = Access.SHARED, Access.PRIVATE, Access.PACKED

    def via_out(placement, accesses, name="allreduce", nbytes=16 << 20):
        return choice.via_out(placement, choice.choose(placement, name, nbytes, False), name, accesses)

    mixed = [(private, shared), (packed, shared), (shared, shared), (private, private), (private, packed)]
    assert via_out(place("abcde"), mixed) == via_out(place("abcde"), mixed, "scan") == {0, 1}
    assert via_out(place("aaaaa"), mixed) == {1}  # the only executor reads its own x where it lies
    assert via_out(place("aa"), [(packed, private)] * 2) == {0}
    assert not via_out(place("abcde"), mixed, "alltoall")
    assert not via_out(place("abcde"), mixed, nbytes=4096)  # packets
    assert not via_out(place("aaaaa"), mixed, nbytes=choice.PINNED_STAGING_BYTES)
