"""What messages cost: a bounded buffer that is made at first use, few launches, and nothing that piles up."""

import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.transport import parking
from tests.mpi.test_failed_groups import meet
from tests.mpi.test_leaks import check_flat
from tests.support import counting, kits, leaks, messages, sharing
from tests.support.messages import LARGE, MEDIUM, SMALL, Halo, blank, check, check_ring, neighbours, payload

BUFFER_BYTES = 64 << 20  # as the manual has it
WORK = ("launches", "cuMemcpyAsync", "cuGraphLaunch")


@pytest.mark.size(2)
def test_sends_return_without_the_receiver_while_the_buffer_lasts(comm, group, kit):
    last, length, count = group.size - 1, BUFFER_BYTES // 8 // 4, 7
    group.barrier()
    if group.rank == 0:
        x = blank(kit, length)
        for number in range(count):
            kit.write(x, number)
            group.send(x, last)
    meet(comm)
    if group.rank == last:
        out = blank(kit, length)
        for number in range(count):
            assert (kit.get(group.recv(out, 0)[::1001]) == number).all()


@pytest.mark.size(2)
def test_beyond_the_buffer_a_send_waits_for_its_receiver(comm, kit, monkeypatch):
    messages.shrink(monkeypatch)
    with mgs.Group(timeout=60) as group:
        check_ring(group, kit)
        for lengths in [MEDIUM], [MEDIUM // 8] * 32:
            meet(comm)
            if group.rank == 0:
                for number, length in enumerate(lengths):
                    group.send(kit.put(payload(0, length, number)), 1)
            elif group.rank == 1:
                time.sleep(0.1)
            moment = time.monotonic()
            if group.rank == 1:
                for number, length in enumerate(lengths):
                    check(kit, group.recv(blank(kit, length), 0), 0, number)
            meet(comm)
            returned, came = comm.allgather(moment)[:2]
            assert returned > came


@pytest.mark.size(2)
def test_more_messages_than_the_ring_holds(comm, group):
    last, outs = group.size - 1, np.full((1300, 1), -1)
    group.barrier()
    if group.rank == 0:
        for number in range(900):
            group.send(np.array([number]), last)
        requests = [group.isend(np.array([number]), last, tag=number) for number in range(900, len(outs))]
    meet(comm)
    if group.rank == 0:
        assert [request.wait() for request in requests] == [None] * len(requests)
    elif group.rank == last:
        for number in (*reversed(range(900, len(outs))), *range(900)):
            group.recv(outs[number], 0, tag=number if number >= 900 else 0)
        assert outs[:, 0].tolist() == list(range(len(outs)))


@pytest.mark.size(2)
@pytest.mark.one_node
def test_the_buffer_is_made_at_first_use_and_is_bounded(gpu_kit, sim):
    with mgs.Group(timeout=60) as group:
        (before, after), start = neighbours(group), sim.live_bytes()
        check_ring(group, kits.by_name("numpy"), [MEDIUM])
        assert sim.live_bytes() <= start
        x = gpu_kit.put(np.ones(BUFFER_BYTES // 4, "u1"))
        if group.rank == 0:
            start = sim.live_bytes()
            for _ in range(7):
                group.send(x, after)
            assert (
                0 < sim.live_bytes() - start <= BUFFER_BYTES + parking.SMALL_BYTES + 2 * parking.PIECE_BYTES + (2 << 20)
            )
        elif group.rank == 1:
            start = sim.live_bytes()
            time.sleep(0.2)
            for _ in range(7):
                group.recv(x, before)
            assert sim.live_bytes() - start <= 2 << 20
            assert gpu_kit.get(x[-1]) == 1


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

    with mgs.Group(timeout=60) as group:
        before, after = neighbours(group)
        lasting = held_after(3)
        assert [held_after(1) for _ in range(5)] == [lasting] * 5


@pytest.mark.one_node
@pytest.mark.parametrize("step", [1, 3], ids=["contiguous", "strided"])
def test_launches_do_not_grow_with_the_number_of_faces(group, gpu_kit, sim, step):
    (before, after), faces = neighbours(group), 26
    x, out = (gpu_kit.put(np.full((faces, 100 * step), group.rank, "i4"))[:, ::step] for _ in range(2))
    sends = [(x[tag], (before, after)[tag % 2], tag) for tag in range(faces)]
    receives = [(out[tag], (after, before)[tag % 2], tag) for tag in range(faces)]
    for _ in range(3):
        group.exchange(sends, receives)
    sharing.meet(group, gpu_kit)
    with counting.driver_calls(sim, *WORK) as work, counting.driver_calls(sim, *counting.SET_UP) as set_up:
        for _ in range(5):
            group.exchange(sends, receives)
    assert 0 < work.total() <= 5 * 3  # one to pack, and at most one for each neighbour
    assert not set_up
    assert (gpu_kit.get(out) == np.resize([after, before], (faces, 1))).all()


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
