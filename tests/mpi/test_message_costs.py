"""What messages cost: a bounded buffer that is made at first use, and few launches."""

import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.messages import buffer
from tests.mpi.test_failed_groups import meet
from tests.support import counting, kits, messages
from tests.support.messages import MEDIUM, blank, check, check_ring, neighbours, payload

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
                0 < sim.live_bytes() - start <= BUFFER_BYTES + buffer.SMALL_BYTES + 2 * buffer.PIECE_BYTES + (2 << 20)
            )
        elif group.rank == 1:
            start = sim.live_bytes()
            time.sleep(0.2)
            for _ in range(7):
                group.recv(x, before)
            assert sim.live_bytes() - start <= 2 << 20
            assert gpu_kit.get(x[-1]) == 1


def faces_of(group, x, out, first_tag=0):
    """Return the lists that send each row of x to one neighbour or the other."""
    (before, after), rows = neighbours(group), range(len(x))
    sends = [(x[row], (before, after)[row % 2], first_tag + row) for row in rows]
    return sends, [(out[row], (after, before)[row % 2], first_tag + row) for row in rows]


@pytest.mark.one_node
@pytest.mark.parametrize("step", [1, 3], ids=["contiguous", "strided"])
def test_launches_do_not_grow_with_the_number_of_faces(comm, group, gpu_kit, sim, step, monkeypatch):
    monkeypatch.setattr("mpigpushare.messages.endpoint.GATHER_SECONDS", 5)  # the machine may be busy
    x, out = (gpu_kit.put(np.full((26, 100 * step), group.rank, "i4"))[:, ::step] for _ in range(2))
    group.exchange(*faces_of(group, x, out))
    for number in range(1, 9):
        lists = faces_of(group, x, out, 100 * number)
        with counting.driver_calls(sim, *WORK) as work:
            group.exchange(*lists)
        assert 0 < max(comm.allgather(work.total())) <= 2  # one to pack, and one to unpack
    assert (gpu_kit.get(out) == np.resize(neighbours(group)[::-1], (26, 1))).all()
