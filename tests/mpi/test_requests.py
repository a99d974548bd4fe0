"""Calls that do not block: `isend`, `irecv` and `start`, and their requests."""

import random
import threading
import time

import numpy as np
import pytest

import mpigpushare as mgs
from tests.mpi.test_failed_groups import meet
from tests.support import messages, mishaps, reference
from tests.support.layouts import Placed
from tests.support.messages import LARGE, MEDIUM, SMALL, blank, check, check_blank, check_ring, neighbours, payload
from tests.support.reference import assert_same_bits


def poll(request):
    deadline = time.monotonic() + 60
    while (done := request.test()) is False:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert done is True


def inputs_of(group, name, length, seed=0):
    return reference.inputs(group.size, (group.size, length) if name in reference.BY_RANK else (length,), "f4", seed)


def assert_alike(kit, found, expected, context=""):
    assert type(found) is type(expected), context
    if expected is not None:
        assert_same_bits(kit.get(found), kit.get(expected), context)


def test_what_a_request_gives(group, kit):
    (before, after), out = neighbours(group), blank(kit, MEDIUM)
    receive = group.irecv(out, None, tag=5)
    assert isinstance(receive, mgs.Request)
    assert (receive.test(), receive.source) == (False, None)
    group.barrier()
    send = group.isend(kit.put(payload(group.rank, MEDIUM)), after, tag=5)
    for _ in range(2):
        assert receive.wait() is out and send.wait() is None
        assert (receive.test(), receive.source, send.test(), send.source) == (True, before, True, None)
    check(kit, out, before)


def test_receives_match_in_the_order_posted_whatever_the_order_of_waits(group, kit):
    (before, after), lengths = neighbours(group), (SMALL, LARGE, 0, MEDIUM, SMALL)
    receives = [group.irecv(blank(kit, length), before if length != LARGE else None) for length in lengths[:-1]]
    sends = [group.isend(kit.put(payload(group.rank, each, number)), after) for number, each in enumerate(lengths)]
    check(kit, group.recv(blank(kit, SMALL), before), before, 4)
    for number in random.Random(group.rank).sample(range(4), 4):
        check(kit, receives[number].wait(), before, number)
    for request in reversed(sends):
        poll(request)


def test_test_alone_completes_requests(group, kit):
    (before, after), out, total = neighbours(group), blank(kit, LARGE), blank(kit, MEDIUM)
    x, ones = kit.put(payload(group.rank, LARGE)), kit.put(np.ones(MEDIUM, "i4"))
    for request in group.start("allreduce", ones, out=total), group.irecv(out, before), group.isend(x, after):
        poll(request)
    check(kit, out, before)
    assert (kit.get(total) == group.size).all()


@pytest.mark.size(2)
@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_nothing_waits_for_a_rank_that_has_not_come(comm, group, kit, length):
    (before, after), late = neighbours(group), group.size - 1
    x, out = kit.put(payload(group.rank, length)), blank(kit, length)
    group.allreduce(blank(kit, 1))  # sets up the GPUs
    if group.rank == late:
        meet(comm)
    collectives = [group.start("allreduce", x), group.start("barrier"), group.start("allgatherv", x[: group.rank])]
    collectives += [group.start("allreduce", x, op="max"), group.start("fence")]
    send, receive = group.isend(x, after), group.irecv(out, before)
    if group.rank != late:
        assert [request.test() for request in collectives] == [False] * 5
        assert group.rank or not receive.test()
        send.test()
        meet(comm)
    total, _, joined, most, _ = [request.wait() for request in collectives]
    check(kit, receive.wait(), before)
    check(kit, most, late)
    assert_same_bits(kit.get(total), reference.reduce([payload(rank, length) for rank in range(group.size)]))
    assert_same_bits(kit.get(joined), np.concatenate([payload(r, length)[:r] for r in range(group.size)]))
    assert send.wait() is None


@pytest.mark.size(2)
def test_requests_advance_while_their_rank_is_in_plain_mpi(comm, kit, monkeypatch):
    messages.shrink(monkeypatch)  # so that each message needs both its ranks again and again
    with mgs.Group(timeout=60) as group:
        last, x = group.size - 1, kit.put(payload(group.rank, MEDIUM))
        group.allreduce(blank(kit, 1))
        if group.rank == 0:
            requests = [group.isend(x, last), group.irecv(blank(kit, MEDIUM), last), group.start("bcast", x)]
            comm.Barrier()
            _, received, broadcast = (request.wait() for request in requests)
            check(kit, received, last)
        else:
            if group.rank == last:
                check(kit, group.recv(blank(kit, MEDIUM), 0), 0)
                group.send(x, 0)
            broadcast = group.bcast(x)
            kit.synchronize()
            comm.Barrier()
        check(kit, broadcast, 0)


@pytest.mark.size(2)
def test_a_large_kept_array_is_free_again_although_its_receiver_is_late(comm, group, kit):
    check_ring(group, kit)
    x = kit.wrap(group.empty(LARGE, "i4", memory=None if kit.on_gpu else "host"))
    if group.rank == 0:
        kit.write(x, kit.put(payload(0, LARGE)))
        group.isend(x, 1).wait()
        kit.write(x, -1)
        check_blank(kit, x)
    meet(comm)
    if group.rank == 1:
        check(kit, group.recv(x, 0), 0)


@pytest.mark.parametrize("name", reference.FIXED_SIZE)
def test_start_has_the_bits_of_the_blocking_call(group, kit, name):
    options = reference.options(name, "avg", group.size - 1)
    for length in (0, SMALL, 40_001):
        x = kit.put(inputs_of(group, name, length)[group.rank])
        expected, request = getattr(group, name)(x, **options), group.start(name, x, **options)
        assert_alike(kit, request.wait(), expected, f"{length} elements")
        assert request.wait() is request.wait() and request.test() and request.source is None
    out = None if expected is None else Placed(kit, group, np.ones_like(kit.get(expected)), "strided")
    assert group.start(name, x, out=out and out.array, **options).wait() is (out and out.array)
    if out:
        out.check(kit.get(expected))


def test_start_takes_unequal_lengths_and_lists(group, kit):
    counts = [(3 * group.rank + rank) % 4 * 1001 for rank in range(group.size)]
    x = kit.put(reference.random(group.rank, (sum(counts), 3), "i2"))
    arrays = [kit.put(reference.random(group.rank, *each)) for each in (((7, 3), "f4"), ((MEDIUM,), "f2"))]
    expected = [group.allgatherv(x), group.alltoallv(x, counts), *group.allreduce(arrays)]
    requests = [group.start("allgatherv", x), group.start("alltoallv", x, counts=counts)]
    summed = group.start("allreduce", arrays).wait()
    for found, each in zip([requests[0].wait(), requests[1].wait(), *summed], expected, strict=True):
        assert_alike(kit, found, each)


@pytest.mark.parametrize("seed", range(2))
def test_started_collectives_mix_with_everything_and_are_waited_for_in_any_order(group, kit, seed):
    (before, after), shared, own = neighbours(group), random.Random(seed), random.Random(f"{seed} {group.rank}")
    pending = []

    def finish(request, expected, context):
        found = request.wait()
        assert found is None if expected is None else np.array_equal(kit.get(found), expected), context

    with group.plan("allreduce", kit.put(np.ones(SMALL, "i4"))) as plan:
        for number in range(20):
            name, root = shared.choice(reference.FIXED_SIZE), shared.randrange(group.size)
            arrays = inputs_of(group, name, shared.choice((SMALL, 20_001)), number)
            x, options = kit.put(arrays[group.rank]), reference.options(name, "max", root)
            expected = reference.result(name, arrays, group.rank, "max", root)
            if own.random() < 0.75:
                pending.append((group.start(name, x, **options), expected, f"call {number}, {name}"))
            elif (found := getattr(group, name)(x, **options)) is not None or expected is not None:
                assert_same_bits(kit.get(found), expected, f"call {number}, {name}")
            if number % 5 == 1:
                assert (kit.get(plan()) == group.size).all()
            elif number % 5 == 3:
                check(kit, group.sendrecv(kit.put(payload(group.rank, SMALL)), after, source=before), before)
            own.shuffle(pending)
            while pending and own.random() < 0.3:
                finish(*pending.pop())
        for each in pending:
            finish(*each)


@pytest.mark.one_node
@pytest.mark.size(2)
def test_a_started_collective_does_not_wait_for_a_later_message(kit):
    """Rank 0 is slow to queue its part, so its receive is queued first. The send comes after the collective."""
    with mgs.Group(timeout=20) as group:
        x, total = kit.put(payload(group.rank, SMALL)), blank(kit, SMALL)
        for _ in range(3):
            check_ring(group, kit)
            group.allreduce(x, out=total, op="min")
        kit.write(total, -1)
        if group.rank == 0:
            mishaps.inside_next_call(group, lambda: time.sleep(0.1))
            request = group.start("allreduce", x, out=total, op="min")
            check(kit, group.recv(blank(kit, SMALL), 1), 1)
            request.wait()
        else:
            kit.delay(0.01)  # so that no stream is idle
            group.allreduce(x, out=total, op="min")
            if group.rank == 1:
                group.send(x, 0)
        check(kit, total, 0)


@pytest.mark.gpu
@pytest.mark.one_node
@pytest.mark.size(2)
@pytest.mark.parametrize(
    "later",
    ["plan", "exchange plan", "plan of another", "call of another", "request of another", "exchange of another"],
)
def test_reading_a_later_result_does_not_hold_up_a_started_collective(kit, later):
    """While a copy to pageable memory waits, the driver lets no other thread launch. Rank 0's is slow to."""
    with mgs.Group(timeout=20) as group, mgs.Group(timeout=20) as other:
        x, total, y = (kit.put(np.ones(SMALL, "i4")) for _ in range(3))
        (before, after), sizes = neighbours(group), kit.put(np.full(SMALL, group.size, "i4"))
        ring, is_own = ([(sizes, after)], [(y, before)]), "another" not in later
        owner = group if is_own else other
        with owner.plan_exchange(*ring) if "exchange" in later else owner.plan("allreduce", x, out=y) as plan:
            for each in [group, other] * 2:
                each.start("allreduce", x, out=total).wait()
            kit.write(y, 0)
            if group.rank == 0:
                has_agreed = threading.Event()
                mishaps.inside_next_call(group, lambda: has_agreed.set() or time.sleep(0.1))
                request = group.start("allreduce", x, out=total)
                assert is_own or has_agreed.wait(20)
            else:
                kit.delay(0.01)
                group.allreduce(x, out=total)
            if "plan" in later:
                plan()
            elif "exchange" in later:
                other.exchange(*ring)
            elif "call" in later:
                other.allreduce(x, out=y)
            else:
                other.start("allreduce", x, out=y).wait()
            assert (kit.get(y) == group.size).all()
            assert group.rank or (kit.get(request.wait()) == group.size).all()


@pytest.mark.gpu
@pytest.mark.one_node
@pytest.mark.size(2)
@pytest.mark.parametrize("linked", [2, None], ids=["a pair", "all"])
def test_a_planned_exchange_goes_on_while_a_collective_waits_for_a_neighbour(kit, linked):
    """As where ranks start a barrier once they have converged. The others need rank 0's halo to get there."""
    with mgs.Group(timeout=20) as group:
        rank, size = group.rank, linked or group.size
        x, out, takes_part = kit.put(payload(rank, SMALL)), blank(kit, SMALL), rank < size
        with group.plan_exchange(
            [(x, (rank + 1) % size)] * takes_part, [(out, (rank - 1) % size)] * takes_part
        ) as plan:
            request = group.start("barrier") if rank == 0 else None
            for _ in range(3 * takes_part):
                check(kit, plan()[0], (rank - 1) % size)
            (request or group.start("barrier")).wait()


def test_many_collectives_may_be_open_at_once(group):
    requests = [group.start("allreduce", np.array([number])) for number in range(100)]
    order = range(100)[:: -1 if group.rank % 2 else 1]
    assert [requests[number].wait()[0] for number in order] == [number * group.size for number in order]


@pytest.mark.gpu
@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_a_request_follows_the_stream_of_its_call_and_wait_orders_its_own(group, kit, length):
    (before, after), first, second = neighbours(group), kit.new_stream(), kit.new_stream()
    x, received, total, *copies = (blank(kit, length) for _ in range(5))
    kit.synchronize()
    for number in range(3):
        with kit.use(first):
            kit.delay(0.02 * (group.rank == number % group.size))
            for array, value in (x, number + group.rank), (received, -1), (total, -1):
                kit.write(array, value)
            requests = [group.irecv(received, before), group.isend(x, after)]
        requests.append(group.start("allreduce", x, out=total, stream=first))
        for request in requests:
            request.wait(second)
        with kit.use(second):
            for array, value in (x, -2), (copies[0], received), (copies[1], total):
                kit.write(array, value)
            assert (kit.get(copies[0]) == number + before).all()
            assert (kit.get(copies[1]) == number * group.size + sum(range(group.size))).all()


@pytest.mark.gpu
@pytest.mark.one_node
def test_a_started_fence_puts_every_ranks_work_first(group, kit):
    x, before = kit.wrap(group.empty(SMALL, "i4")), neighbours(group)[0]
    with group.share(x) as table:
        kit.delay(0.02 * (group.rank == 0))
        kit.write(x, group.rank + 1)
        assert group.start("fence").wait() is None
        assert (kit.get(kit.wrap(table[before])) == before + 1).all()
        group.barrier()


def test_a_request_keeps_its_temporaries(group, kit):
    (before, after), base = neighbours(group), kit.put(payload(group.rank, LARGE))
    group.allreduce(blank(kit, 1))
    if group.rank == group.size - 1:
        time.sleep(0.05)
    requests = [group.isend(base + 0, after), group.irecv(base * 0, before), group.start("bcast", base + 0)]
    others = [blank(kit, LARGE) for _ in range(3)]
    _, received, broadcast = (request.wait() for request in requests)
    check(kit, received, before)
    check(kit, broadcast, 0)
    for other in others:
        check_blank(kit, other)


@pytest.mark.size(2)
def test_a_mismatch_comes_from_wait_and_later_requests_are_unharmed(group, kit):
    out = blank(kit, 3 + (group.rank == 0))
    bad, good = group.start("allreduce", out, out=out), group.start("allreduce", kit.put(np.ones(1, "i4")))
    assert kit.get(good.wait()) == group.size
    with pytest.raises(mgs.MismatchError, match="shape is"):
        poll(bad) if group.rank % 2 else bad.wait()
    check_blank(kit, out)


BAD_STARTS = {
    "op": ("allreduce", {"op": "add"}, ValueError, "op must be one of"),
    "root": ("bcast", {"root": -1}, ValueError, "root must be a rank"),
    "out": ("allreduce", {"out": np.ones(2, "i4")}, ValueError, "out must have shape"),
    "counts": ("alltoallv", {}, (TypeError, ValueError), "counts"),
    "stream": ("allreduce", {"stream": "fast"}, TypeError, "stream must be"),
}


@pytest.mark.parametrize("what", BAD_STARTS)
def test_a_bad_argument_comes_from_wait_on_every_rank(group, kit, what):
    (name, options, error, message), x, culprit = BAD_STARTS[what], blank(kit, 4), group.size - 1
    request = group.start(name, x, **options) if group.rank == culprit else group.start("allreduce", x)
    with pytest.raises(error if group.rank == culprit else mgs.PeerFailedError, match=message):
        request.wait()
    assert (kit.get(group.start("allreduce", x).wait()) == -group.size).all()


def test_an_unknown_collective_raises_at_once_and_is_named_on_the_other_ranks(group):
    if group.rank == 0:
        with pytest.raises(ValueError, match="all_reduce"):
            group.start("all_reduce", np.ones(1))
    else:
        with pytest.raises(mgs.PeerFailedError, match=r"rank 0 .*all_reduce"):
            group.start("allreduce", np.ones(1)).wait()
    assert group.allreduce(np.ones(1)) == group.size
