"""Messages, requests and planned exchanges leave nothing behind."""

import pytest

import mpigpushare as mgs
from tests.mpi.test_leaks import check_flat
from tests.support import kits, leaks
from tests.support.messages import LARGE, MEDIUM, SMALL, Halo, blank, check, neighbours, payload

pytestmark = pytest.mark.once


@pytest.mark.size(2)
@pytest.mark.one_node
def test_trim_frees_an_empty_buffer(comm, kit):
    def held_after(trims):
        x, out = kit.put(payload(group.rank, LARGE)), blank(kit, LARGE)
        check(kit, group.sendrecv(x, after, source=before, out=out), before)
        for _ in range(trims):
            group.trim()
        held = leaks.holdings()
        return comm.allgather([held.get(name) for name in ("grants", "claims", "segments", "mappings")])

    leaks.settle(comm)  # what earlier tests have left
    with mgs.Group(timeout=60) as group:
        before, after = neighbours(group)
        lasting = held_after(3)
        assert [held_after(1) for _ in range(5)] == [lasting] * 5


@pytest.mark.whole_gpu
@pytest.mark.worlds("host-3", "sliced-3", "mps-2", "nodes-3", "real-2", "real-mps-2")
def test_messages_requests_and_plans_leave_nothing_behind(comm, world):
    kit = kits.by_name("cupy" if world.placement else "numpy")
    x, out = kit.put(payload(comm.rank, LARGE)), blank(kit, LARGE)

    def one_message():
        check(kit, group.sendrecv(kit.put(payload(group.rank, MEDIUM)), after, source=before), before)

    def one_of_each():
        requests = [group.irecv(out, None, tag=9), group.isend(x, after, tag=9), group.start("allreduce", x[:SMALL])]
        one_message()
        for request in requests:
            request.wait()
        with group.plan_exchange(halo.sends, halo.receives) as plan:
            plan()
        check(kit, out, before)
        group.trim()  # which blocks of the buffer are made depends on timing

    with mgs.Group(timeout=60) as group:
        (before, after), halo = neighbours(group), Halo(group, kit, 4)
        check_flat(comm, 40, one_message, kit if kit.on_gpu else None)
        check_flat(comm, 4, one_of_each, kit if kit.on_gpu else None)


@pytest.mark.whole_gpu
@pytest.mark.worlds("host-3", "sliced-3", "nodes-3", "real-2")
def test_groups_that_have_sent_messages_leave_nothing_behind(comm, world):
    kit = kits.by_name("cupy" if world.placement else "numpy")
    x, out = kit.put(payload(comm.rank, LARGE)), blank(kit, LARGE)

    def one_round():
        with mgs.Group(timeout=60) as group:
            before, after = neighbours(group)
            request = group.irecv(out, before, tag=1)
            group.send(x, after, tag=1)
            check(kit, request.wait(), before)
            check(kit, group.plan_exchange([(x[:SMALL], after)], [(out[:SMALL], before)])()[0], before)

    check_flat(comm, 3, one_round, kit if kit.on_gpu else None)
