"""Planned exchanges, and their capture in CUDA graphs."""

import gc

import numpy as np
import pytest

import mpigpushare as mgs
from tests.mpi.test_failed_groups import meet
from tests.support import counting, kits, sharing
from tests.support.layouts import KINDS, Placed
from tests.support.messages import (
    LARGE,
    MEDIUM,
    SMALL,
    Halo,
    blank,
    check,
    check_blank,
    check_ring,
    neighbours,
    payload,
)


def check_planned_ring(group, kit, x, out):
    """Collective. Plan to pass x round the ring, and do so twice; once from a graph, if it can be captured."""
    before, after = neighbours(group)
    with group.plan_exchange([(x, after)], [(out, before)]) as plan:
        for number, call in enumerate((plan, kit.capture(plan) if kit.on_gpu and plan.capturable else plan)):
            kit.write(x, kit.put(payload(group.rank, len(x), number)))
            call()
            check(kit, out, before, number)
        return plan.capturable


@pytest.mark.parametrize("axis", [0, 2])
def test_six_faces_of_a_periodic_grid(group, kit, world, axis):
    halo = Halo(group, kit, 9, axis)
    with group.plan_exchange(halo.sends, halo.receives) as plan:
        assert isinstance(plan, mgs.Plan)
        assert plan.capturable == (kit.on_gpu and world.nodes == 1)
        check_blank(kit, halo.block)
        for number in range(3):
            halo.fill(number)
            found = plan()
            assert type(found) is list and list(map(id, found)) == [id(entry[0]) for entry in halo.receives]
            halo.check(number)
    with pytest.raises(mgs.Error, match="plan is closed"):
        plan()
    plan.close()


def test_layouts_that_differ_at_the_two_ends_and_one_tag_for_all(group, kit):
    (before, after), shapes = neighbours(group), [(3, 5), (), (0,), (17, 3, 33), (301, 1001), (7,)]

    def values(sender, number):
        return payload(sender, int(np.prod(shapes[number])), number).reshape(shapes[number])

    xs = [Placed(kit, group, values(group.rank, number), KINDS[number]) for number in range(6)]
    outs = [Placed(kit, group, values(99, number), KINDS[(number + group.rank + 1) % 6]) for number in range(6)]
    with group.plan_exchange([(x.array, after) for x in xs], [(out.array, before) for out in outs]) as plan:
        plan()
        for number, (x, out) in enumerate(zip(xs, outs, strict=True)):
            out.check(values(before, number))
            x.check(values(group.rank, number))


@pytest.mark.one_node
@pytest.mark.parametrize(("length", "step"), [(300, 1), (MEDIUM, 2)])
def test_replays_with_new_inputs_and_a_slow_rank(group, gpu_kit, world, length, step):
    kit, (before, after), replays = gpu_kit, neighbours(group), 200 if world.real else 24
    x, middle, out = (blank(kit, step * length)[::step] for _ in range(3))
    results = blank(kit, (replays, length))
    first = group.plan_exchange([(x, after)], [(middle, before)])
    second = group.plan_exchange([(middle, after)], [(out, before)])
    with first, second:
        launch = kit.capture(lambda: (first(), second(), second()))
        for number in range(replays):
            kit.delay(0.001 if group.rank == number // 4 % group.size else 0)
            kit.write(x, number * group.size + group.rank)
            (first(), second(), second()) if (number + group.rank) % 7 == 0 else launch()
            kit.write(x, -2)
            kit.write(results[number], out)
        found = kit.get(results)
    assert (found == np.arange(replays)[:, None] * group.size + (group.rank - 2) % group.size).all()


@pytest.mark.one_node
@pytest.mark.parametrize("wait", ["stream", "kernel"])
def test_a_captured_halo_whichever_way_ranks_wait(gpu_kit, wait):
    with mgs.Group(timeout=60, wait=wait) as group:
        halo = Halo(group, gpu_kit, 9, axis=1)
        launch = gpu_kit.capture(group.plan_exchange(halo.sends, halo.receives))
        for number in range(3):
            halo.fill(number)
            launch()
            halo.check(number)


@pytest.mark.parametrize("shift", [0, 2])
def test_sends_are_read_before_receives_are_written(group, kit, shift):
    whole = blank(kit, LARGE + 2)
    check_planned_ring(group, kit, whole[:LARGE], whole[shift : shift + LARGE])


def test_memory_that_peers_cannot_map(group, gpu_kit, world):
    for allocator in gpu_kit.allocators[1:]:
        with gpu_kit.allocator(allocator if group.rank != 1 else "default"):
            x, out = blank(gpu_kit, MEDIUM), blank(gpu_kit, 2 * MEDIUM)[::2]
        assert check_planned_ring(group, gpu_kit, x, out) == (world.nodes == 1)


def test_shared_arrays_of_every_kind(group, gpu_kit):
    for turn in range(3):
        kinds = sharing.MEMORIES[turn], sharing.MEMORIES[(turn + group.rank) % 3]
        x, out = (sharing.shareable(group, gpu_kit, np.zeros(MEDIUM, "i4"), kind)[1] for kind in kinds)
        check_planned_ring(group, gpu_kit, x, out)


@pytest.mark.one_node
def test_the_route_through_the_host(gpu_kit, monkeypatch):
    monkeypatch.setenv("MPIGPUSHARE_ROUTE", "host")
    with mgs.Group(timeout=60) as group:
        assert check_planned_ring(group, gpu_kit, blank(gpu_kit, LARGE), blank(gpu_kit, 2 * LARGE)[::2])


@pytest.mark.size(2)
@pytest.mark.parametrize("device", ["auto", None])
def test_one_rank_has_host_arrays(comm, gpu_kit, device):
    kit = kits.by_name("numpy") if comm.rank == 1 else gpu_kit
    with mgs.Group(timeout=60, device=device if comm.rank == 1 else "auto") as group:
        capturable = check_planned_ring(group, kit, blank(kit, MEDIUM), blank(kit, MEDIUM))
        assert not (capturable and comm.rank == 1)


def test_a_plan_of_the_node(group, kit):
    assert check_planned_ring(group.node, kit, blank(kit, SMALL), blank(kit, SMALL)) == kit.on_gpu


@pytest.mark.size(3)
def test_ranks_without_messages_need_not_call(comm, group, kit):
    last, x = group.size - 1, blank(kit, MEDIUM)
    with group.plan_exchange([(x, last)] * (group.rank == 0), [(x, 0)] * (group.rank == last)) as plan:
        for number in range(3 * (group.rank in (0, last))):
            kit.write(x, kit.put(payload(group.rank, MEDIUM, number)))
            plan()
            check(kit, x, 0, number)
        meet(comm)
        if group.rank == 1:
            assert plan() == []


def test_a_plans_messages_match_only_each_other(group, kit):
    before, after = neighbours(group)
    group.send(kit.put(payload(group.rank, SMALL, 7)), after)
    check_planned_ring(group, kit, blank(kit, SMALL), blank(kit, SMALL))
    check(kit, group.recv(blank(kit, SMALL), before), before, 7)
    request = group.irecv(blank(kit, SMALL), before)
    check_planned_ring(group, kit, blank(kit, SMALL), blank(kit, SMALL))
    group.send(kit.put(payload(group.rank, SMALL, 8)), after)
    check(kit, request.wait(), before, 8)


def test_a_plan_keeps_its_arrays_through_trim_and_ordinary_calls(group, kit):
    (before, after), stream = neighbours(group), kit.new_stream()
    with group.plan_exchange([(kit.put(payload(group.rank, LARGE)), after)], [(blank(kit, LARGE), before)]) as plan:
        gc.collect()
        group.trim()
        check_ring(group, kit, [LARGE])
        kit.synchronize()
        (found,) = plan(stream)
        kit.synchronize(stream)
        check(kit, found, before)


@pytest.mark.one_node
def test_a_call_is_one_launch_and_meets_no_rank(group, gpu_kit, sim):
    counting.settle(group)
    halo = Halo(group, gpu_kit, 9)
    halo.fill(0)
    with group.plan_exchange(halo.sends, halo.receives) as plan:
        plan()
        meetings = counting.meetings(group)
        with counting.driver_calls(sim, "launches", "cuGraphLaunch", "cuMemcpyAsync", *counting.SET_UP) as work:
            plan()
        assert work in ({"launches": 1}, {"cuGraphLaunch": 1})
        assert counting.meetings(group) == meetings
        halo.check(0)


@pytest.mark.one_node
@pytest.mark.size(2)
def test_a_call_waits_for_no_rank_on_the_cpu(comm, group, gpu_kit):
    halo = Halo(group, gpu_kit, 4)
    halo.fill(0)
    with group.plan_exchange(halo.sends, halo.receives) as plan:
        plan()
        halo.check(0)
        halo.fill(1)
        for step in (plan, lambda: meet(comm))[:: 1 if group.rank else -1]:
            step()
        halo.check(1)


MISMATCHES = {
    "length": lambda kit, x, out, before, after: ([(x, after)], [(out[:3], before)]),
    "dtype": lambda kit, x, out, before, after: ([(x, after)], [(kit.put(np.ones(SMALL, "f4")), before)]),
    "tag": lambda kit, x, out, before, after: ([(x, after)], [(out, before, 1)]),
    "no receive": lambda kit, x, out, before, after: ([(x, after)], []),
    "no send": lambda kit, x, out, before, after: ([], [(out, before)]),
    "a send too many": lambda kit, x, out, before, after: ([(x, after)] * 2, [(out, before)]),
}


@pytest.mark.parametrize("what", MISMATCHES)
def test_a_mismatch_raises_on_every_rank(group, kit, what):
    (before, after), last = neighbours(group), group.size - 1
    x, out = kit.put(payload(group.rank, SMALL)), blank(kit, SMALL)
    lists = MISMATCHES[what](kit, x, out, before, after) if group.rank == last else ([(x, after)], [(out, before)])
    with pytest.raises(mgs.MismatchError, match=f"rank {last}"):
        group.plan_exchange(*lists)
    check_blank(kit, out)
    check_planned_ring(group, kit, x, out)


BAD_LISTS = {
    "any source": (lambda x, size: ([], [(x, None)]), ValueError),
    "rank": (lambda x, size: ([(x, size)], []), ValueError),
    "tag": (lambda x, size: ([(x, 0, -1)], []), ValueError),
    "not an array": (lambda x, size: ([([1], 0)], []), TypeError),
    "receives overlap": (lambda x, size: ([], [(x[:3], 0), (x[2:], 0)]), ValueError),
}


@pytest.mark.parametrize("what", BAD_LISTS)
def test_a_bad_argument_raises_on_every_rank(group, kit, what):
    (lists, error), x, last = BAD_LISTS[what], blank(kit, SMALL), group.size - 1
    if group.rank == last:
        with pytest.raises(error):
            group.plan_exchange(*lists(x, group.size))
    else:
        with pytest.raises(mgs.PeerFailedError, match=f"rank {last} .*{error.__name__}"):
            group.plan_exchange([], [])
    check_ring(group, kit)


@pytest.mark.size(2)
def test_making_a_plan_is_collective(group):
    with pytest.raises(mgs.MismatchError, match=r"plan_exchange.* on rank 0.*barrier"):
        group.barrier() if group.rank else group.plan_exchange([], [])
