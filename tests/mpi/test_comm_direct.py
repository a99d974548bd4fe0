"""Communicators with `direct`: MPI's rules against mpi4py's own on host copies, and the route that calls take."""

import ctypes
import functools
import itertools
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.MPI import DOUBLE, IN_PLACE, Request

import mpigpushare as mgs
from mpigpushare.compat import requests, statistics
from mpigpushare.compat.direct import communicators, messages
from mpigpushare.messages import buffer
from tests.support import counting, kits, reference
from tests.support.twins import Player, complete_by_testing, each_of

from . import test_comm_messages, test_comm_programs
from .test_comm_collectives import CASES
from .test_comm_messages import COMPLETIONS, facts

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def direct(comm):
    ours = mgs.Comm(comm.Dup(), direct=True)
    yield ours
    ours.Free()


@pytest.fixture(autouse=True)
def _small_messages_too(monkeypatch):
    monkeypatch.setattr(messages, "SMALL_BYTES", 0)


@pytest.fixture(autouse=True)
def _nothing_is_left(comm):
    yield
    requests._sweep()
    assert not requests._entries and not any(each.posted for each in communicators.by_handle.values())
    comm.Barrier()
    for node in communicators.nodes:
        node.parcels._worker.advance()
        assert not node.parcels._inbox.matching.unexpected
    comm.Barrier()


@pytest.fixture
def little_room(direct, monkeypatch):
    """Leaves room for parcels of up to 24 bytes, but for those of collectives."""
    parcels = communicators.by_handle[direct.handle].parcels
    reserve = parcels.reserve
    monkeypatch.setattr(parcels, "reserve", lambda n, *rest: reserve(n, *rest) if n <= 24 or rest[-1] else None)


@pytest.fixture
def routes(monkeypatch):
    """Returns the routes that calls on GPU arrays have taken during the test."""
    monkeypatch.setattr(statistics, "totals", {})
    return lambda: {route for (_, route, _), (_, nbytes, _) in statistics.totals.items() if nbytes}


def refuse(*arguments):
    raise MemoryError


def compare(piece, comm, direct, kit):
    try:
        expected = Player(comm, kits.by_name("numpy")).play(piece)
    except NotImplementedError:  # an MPI from before the call was standard
        return False
    comm.Barrier()
    assert expected
    np.testing.assert_equal(Player(direct, kit).play(piece), expected)
    return True


def host_and_gpu_messages_keep_their_order(p):
    sent = [p.data(3), np.arange(2.0), np.zeros(0), p.data(5), p.data(0), p.data(1), np.ones(4)]
    sending = [p.comm.Isend(each, p.next, 1) for each in sent]
    outs = [np.zeros(6) if index % 3 == 0 else p.blank(6) for index in range(len(sent))]
    receiving = [p.comm.Irecv(out, p.previous, MPI.ANY_TAG if index % 2 else 1) for index, out in enumerate(outs)]
    for request in reversed(receiving):
        request.Wait(status := MPI.Status())
        p.see(facts(status))
    Request.Waitall(sending)
    p.see(*outs)


def probes_count_the_bytes_behind_posted_receives(p):
    first, status = p.comm.Irecv(p.blank(9), p.previous, 1), MPI.Status()
    sending = [p.comm.Isend(p.data(length), p.next, tag) for length, tag in ((2, 1), (3, 2), (4, 1), (0, 1), (5, 1))]
    for probe in (p.comm.Probe, p.comm.probe, p.comm.Probe):
        probe(p.previous, 1, status)
        p.see(facts(status), status.Get_count(DOUBLE))
        p.comm.Recv(p.blank(status.Get_count(DOUBLE)), p.previous, 1)
    while not p.comm.Iprobe(p.previous, status=status):
        pass
    p.see(facts(status))
    p.comm.Recv(p.blank(3), p.previous)
    Request.Waitall([first, *sending])
    p.see(p.comm.Iprobe(p.previous), p.comm.Improbe(p.previous), p.comm.Mprobe(MPI.PROC_NULL) == MPI.MESSAGE_NO_PROC)


def matched_messages_are_received_in_any_order(p):
    sending, statuses = [p.comm.Isend(p.data(length), p.next) for length in (2, 0, 3)], [MPI.Status() for _ in "abc"]
    matched = [MPI.Message.Probe(p.comm, p.previous, status=status) for status in statuses]
    p.see([facts(status) for status in statuses])
    matched[2].Recv(host := np.zeros(4), statuses[0])
    matched[1].Recv(p.blank(4), statuses[1])
    matched[0].Irecv(p.blank(4)).Wait(statuses[2])
    Request.Waitall(sending)
    p.see(host, [facts(status) for status in statuses])


def host_receives_stay_open_among_many_requests(p):
    sending = [p.comm.Isend(p.data(2), p.next, tag) for tag in (1, 1, 2)]
    hosts = np.zeros((2, 2))
    early = [p.comm.Irecv(hosts[0], p.previous, 1), p.comm.Mprobe(p.previous, 2).Irecv(hosts[1])]
    p.comm.Recv(p.blank(2), p.previous, 1)
    many = [p.comm.Irecv(p.blank(1), p.previous, 3) for _ in range(8)]
    many += [p.comm.Isend(p.data(1), p.next, 3) for _ in range(8)]
    Request.Waitall([*early, *many, *sending])
    p.see(hosts)


def a_look_at_a_request_leaves_it_as_it_was(p):
    persistent = p.comm.Recv_init(p.blank(5), p.previous)
    for length in (3, 2):
        persistent.Start()
        receiving = [persistent, p.comm.Irecv(p.blank(5), p.previous), p.comm.Irecv(np.zeros(5), p.previous)]
        sending = [p.comm.Isend(p.data(length), p.next) for _ in receiving]
        for request in receiving:
            for complete in (request.Get_status, request.Get_status, request.Test):
                while not complete(status := MPI.Status()):
                    pass
                if status.source >= 0:  # MPICH forgets a persistent request's status at the first look
                    p.see(facts(status))
        while not all(request.Get_status() for request in sending):
            pass
        p.see(sorted(Request.Waitany(sending) for _ in sending))
    persistent.Free()


def pickles_among_messages(p):
    sending = [p.comm.isend("a", p.next), p.comm.Isend(b"", p.next), p.comm.Isend(p.data(2), p.next)]
    sending += [p.comm.Isend(b"", p.next), p.comm.isend(["b"], p.next), p.comm.Isend(p.data(3), p.next)]
    p.see(p.comm.recv(source=p.previous), p.comm.recv(None, p.previous))
    receiving = [p.comm.Irecv(p.blank(4), p.previous), *(p.comm.irecv(source=p.previous) for _ in range(2))]
    p.comm.Recv(p.blank(4), p.previous)
    p.see(Request.waitall(receiving + sending), p.comm.sendrecv(p.rank, p.next, source=p.previous))
    sending = p.comm.isend("c", p.next)
    p.see(MPI.Message.probe(p.comm, p.previous).recv(), sending.wait())


def host_buffers_with_datatypes_that_are_freed(p):
    every_other, host = DOUBLE.Create_vector(3, 1, 2).Commit(), np.full(12, -1.0)
    receiving = p.comm.Irecv([host, 2, every_other], p.previous)
    p.comm.Barrier()
    sending = p.comm.Isend([p.data(10), 1, 1, every_other], p.next)
    p.comm.Sendrecv_replace([replaced := np.arange(5.0) + p.rank, 1, every_other], p.next, 1, p.previous, 1)
    every_other.Free()
    Request.Waitall([receiving, sending])
    p.see(host, replaced)


def lists_of_every_kind_of_request(p):
    for complete in (Request.Waitany, Request.waitany, Request.Waitsome, Request.waitsome, Request.Testsome):
        pending = [p.comm.Irecv(p.blank(3), p.previous, 1), p.comm.Ibarrier(), p.comm.irecv(None, p.previous, 2)]
        pending += [Request(), p.comm.isend(7, p.next, 2), p.comm.Isend(p.data(2), p.next, 1)]
        while any(pending):
            complete(pending, MPI.Status() if "any" in complete.__name__ else [])
        p.see(complete(pending))
    late = [p.comm.Irecv(p.blank(3), p.previous), Request()]
    p.see(
        [getattr(Request, name)(late) for name in ("Testany", "testany", "Testall", "testall", "Testsome", "testsome")]
    )
    p.see(late[0].Test(), late[0].test(), late[0].Get_status())
    p.comm.Barrier()
    p.comm.Send(p.data(1), p.next, 4)
    p.see(Request.Waitsome(late, statuses := []), [facts(status) for status in statuses])


def communicators_keep_their_messages_apart(p):
    duplicate, making = p.comm.Idup()
    making.Wait()
    part = p.comm.Split(0, -p.rank)
    others = [duplicate, p.comm.Create_group(p.comm.group), line := p.comm.Create_cart([p.size]), line.Dup()]
    sending = [each.Isend(p.data(2), p.next) for each in (p.comm, *others)]
    sending.append(part.Isend(p.data(2), p.last - p.next))
    part.Recv(p.blank(2), p.last - p.previous)
    receiving = [each.Irecv(p.blank(2), p.previous) for each in reversed((p.comm, *others))]
    for each in (part, *others):
        each.Free()
    Request.Waitall(sending + receiving)


def neighbours_that_are_one_rank(p):
    ring = p.comm.Create_cart([p.size, 1], periods=[True, False])
    graph = p.comm.Create_dist_graph_adjacent([p.previous] * 2, [p.next] * 2)
    pending = [ring.Ineighbor_allgather(p.data(2), p.blank(4, 2)), graph.Ineighbor_alltoall(p.data(2), p.blank(2))]
    if p.size > 2:  # else libraries differ
        pending.append(ring.Ineighbor_alltoallv(p.data(4, 2), p.blank(4, 2)))
    Request.Waitall(pending)
    ring.Free()
    graph.Free()


def collectives_of_two_communicators_in_either_order(p):
    other = p.comm.Dup()
    calls = [functools.partial(each.Iallreduce, IN_PLACE, p.data(3)) for each in (p.comm, other)]
    calls += [functools.partial(each.Ibcast, p.data(3)) for each in (p.comm, other)]
    Request.Waitall([calls[index ^ p.rank % 2]() for index in range(4)])
    other.Free()


def collectives_with_host_buffers_on_one_rank(p):
    make = p.data if p.rank else lambda *shape: np.ones(shape)
    arrays = make(4), make(4), make(p.size, 2), make(3)
    pending = [p.comm.Iallreduce(*arrays[:2]), p.comm.Ialltoall(IN_PLACE, arrays[2]), p.comm.Ibcast(arrays[3], p.last)]
    unusual = np.zeros(2 * p.size, np.longdouble)
    pending.append(p.comm.Iallgatherv(np.full(2, p.rank, np.longdouble), [unusual, [2] * p.size]))
    Request.Waitall(pending)
    p.comm.Iallreduce(IN_PLACE, of_c := (ctypes.c_double * 2)(1, 2)).Wait()
    p.see(*arrays, unusual, list(of_c))


@each_of(
    [
        *test_comm_messages.PIECES,
        *test_comm_programs.PIECES,
        *(
            host_and_gpu_messages_keep_their_order,
            probes_count_the_bytes_behind_posted_receives,
            pickles_among_messages,
            host_receives_stay_open_among_many_requests,
            a_look_at_a_request_leaves_it_as_it_was,
        ),
        *(matched_messages_are_received_in_any_order, host_buffers_with_datatypes_that_are_freed),
        *(lists_of_every_kind_of_request, communicators_keep_their_messages_apart, neighbours_that_are_one_rank),
        *(collectives_of_two_communicators_in_either_order, collectives_with_host_buffers_on_one_rank),
    ]
)
def test_a_program_equals_mpi4pys(piece, comm, direct, kit):
    assert compare(piece, comm, direct, kit) or piece is test_comm_messages.nonblocking_exchanges


@pytest.mark.worlds("mps-2", "spread-4", "real-mps-2")
def test_messages_without_room_are_staged_among_the_others(comm, direct, gpu_kit, routes, little_room):
    for piece in (host_and_gpu_messages_keep_their_order, probes_count_the_bytes_behind_posted_receives):
        assert compare(piece, comm, direct, gpu_kit)
    assert compare(matched_messages_are_received_in_any_order, comm, direct, gpu_kit)
    assert statistics.NOT_DIRECT not in {reason for _, _, reason in statistics.totals}
    assert {(route, reason) for _, route, reason in statistics.totals} > {("direct", ""), ("staged", messages.NO_ROOM)}


def test_nonblocking_collectives_equal_mpi4pys(comm, direct, kit):
    def piece(p):
        Request.Waitall([getattr(p.comm, "I" + case.split()[0].lower())(*CASES[case](p)) for case in CASES])

    assert compare(piece, comm, direct, kit)


def test_persistent_collectives_equal_mpi4pys_in_any_order(comm, direct, kit):
    def piece(p):
        arrays = [p.data(p.size) for _ in range(4)]
        made = [p.comm.Allreduce_init(IN_PLACE, arrays[0]), p.comm.Alltoall_init(IN_PLACE, arrays[1])]
        made += [p.comm.Bcast_init(each, p.last) for each in arrays[2:]]
        for _ in range(3):
            for each in arrays:
                each += 1
            MPI.Prequest.Startall(made[::-1] if p.rank % 2 else made)
            Request.Waitall(made)
            p.see(*arrays)
        for request in made:
            request.Free()

    if not compare(piece, comm, direct, kit):
        with pytest.raises(NotImplementedError):
            direct.Bcast_init(kit.put(np.zeros(1)))


@pytest.mark.one_node
def test_data_stays_on_the_gpus(direct, gpu_kit, routes):
    def piece(p):
        test_comm_messages.halos_while_the_interior_changes(p)
        test_comm_messages.messages_that_end_within_an_element(p)
        test_comm_messages.persistent_requests(p)
        sending = p.comm.Isend(p.data(2), p.next)
        p.comm.Mprobe(p.previous).Recv(p.blank(3))
        sending.Wait()
        test_comm_messages.exchanges(p)
        for case in ("Allreduce", "Reduce in place", "Scan", "Reduce_scatter unevenly", "Bcast", "Alltoallw"):
            getattr(p.comm, "I" + case.split()[0].lower())(*CASES[case](p)).Wait()
        p.comm.Iexscan(p.data(4), p.blank(4)).Wait()

    Player(direct, gpu_kit).play(piece)
    assert routes() == {statistics.DIRECT}


@pytest.mark.worlds("mps-2", "spread-4", "real-mps-2")
def test_small_messages_are_staged_among_the_others(comm, direct, gpu_kit, routes, monkeypatch):
    monkeypatch.setattr(messages, "SMALL_BYTES", 24)
    assert compare(host_and_gpu_messages_keep_their_order, comm, direct, gpu_kit)
    assert {(route, reason) for _, route, reason in statistics.totals} > {("direct", ""), ("staged", messages.SMALL)}


@pytest.mark.one_node
def test_a_persistent_send_is_staged_only_while_there_is_no_room(comm, direct, gpu_kit, routes, monkeypatch):
    x, out, parcels = gpu_kit.put(np.zeros(4)), gpu_kit.put(np.zeros(4)), communicators.by_handle[direct.handle].parcels
    made = [direct.Recv_init(out, (comm.rank - 1) % comm.size), direct.Send_init(x, (comm.rank + 1) % comm.size)]
    for value, has_room in enumerate((True, False, False, True, False)):
        statistics.totals.clear()
        gpu_kit.write(x, value)
        with monkeypatch.context() as patch:
            if not has_room:
                patch.setattr(parcels, "reserve", lambda *arguments: None)
            MPI.Prequest.Startall(made)
        Request.Waitall(made)
        assert (gpu_kit.get(out).tolist(), routes()) == ([value] * 4, {"direct" if has_room else "staged"})
    for request in made:
        request.Free()


@pytest.mark.one_node
@pytest.mark.parametrize("is_staged", [False, True])
def test_a_persistent_receive_that_a_later_one_has_looked_at(comm, direct, gpu_kit, monkeypatch, is_staged):
    """The later one has to read its status, for which MPICH makes it inactive."""
    x, first, second = (gpu_kit.put(np.zeros(4)) for _ in range(3))
    left, right, status = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size, MPI.Status()
    earlier = direct.Recv_init(first, left)
    waits = (lambda: earlier.Wait(status)), (lambda: Request.Waitany([earlier], status) == 0)
    for value, wait in enumerate((*waits, *waits), 1):
        gpu_kit.write(x, value)
        earlier.Start()
        later = direct.Irecv(second, left, 5)
        with monkeypatch.context() as patch:
            patch.setattr(messages, "SMALL_BYTES", 99 * is_staged)
            sends = [direct.Isend(x, right, 5)]
        sends.append(direct.Isend(x, right, 5))
        later.Wait()
        assert wait() and (status.source, status.tag, status.count) == (left, 5, 32)
        assert gpu_kit.get(first).tolist() == [value] * 4
        Request.Waitall(sends)
    earlier.Free()
    assert not requests._substitutes


@pytest.mark.simulated
@pytest.mark.worlds("mps-2", "spread-4")
def test_many_persistent_requests_take_one_launch_to_start_and_one_to_complete(comm, direct, gpu_kit, sim):
    arrays = [gpu_kit.put(np.full(5, float(index))) for index in range(16)]
    made = [direct.Recv_init(each, (comm.rank - 1) % comm.size) for each in arrays[:8]]
    made += [direct.Send_init(each, (comm.rank + 1) % comm.size) for each in arrays[8:]]
    for _ in range(3):  # the first finds the route
        with counting.driver_calls(sim, *counting.COPIES) as work:
            MPI.Prequest.Startall(made)
            Request.Waitall(made)
        comm.Barrier()
    assert work == {"launches of copies": 2}
    assert [gpu_kit.get(each)[0] for each in arrays[:8]] == list(range(8, 16))
    for request in made:
        request.Free()


@pytest.mark.one_node
def test_reductions_have_the_bits_of_a_groups(comm, direct, kit):
    def start(own, name, dtype, op, length, in_place):
        inputs = reference.inputs(comm.size, (comm.size, length), dtype)
        expected = reference.result(name, inputs, comm.rank, op, comm.size - 1)
        x = kit.put(inputs[comm.rank])
        in_place, out = in_place and expected is not None, kit.put(0 * (inputs[0] if expected is None else expected))
        method = getattr(own, f"I{name}" + "_block" * (name == "reduce_scatter"))
        root = [comm.size - 1] * (name == "reduce")
        request = method(*((IN_PLACE, x) if in_place else (x, out)), getattr(MPI, op.upper()), *root)
        return request, x if in_place else out, expected

    cases = [("f4", "sum", 33, False), ("f8", "prod", 7, True), ("c8", "sum", 5, False), ("f4", "min", 0, False)]
    for own in (direct, derived := direct.Dup()):
        started = [start(own, name, *case) for name in reference.REDUCING for case in cases]
        for request, out, expected in started[:: 1 if comm.rank % 2 else -1]:
            request.Wait()
            if expected is not None:
                assert kit.get(out).tobytes()[: expected.nbytes] == expected.tobytes()
    with pytest.raises(ValueError, match="count"):
        derived.Iallreduce(kit.put(np.ones(2)), kit.put(np.ones(3)))
    derived.Free()


@pytest.mark.one_node
def test_an_exscan_in_place_follows_earlier_work_on_the_last_rank_too(comm, direct, gpu_kit):
    with gpu_kit.use(gpu_kit.new_stream()):
        x = gpu_kit.put(np.zeros(4))
        gpu_kit.delay(0.05 * comm.rank)
        gpu_kit.write(x, 7)
        direct.Iexscan(IN_PLACE, x).Wait()
        gpu_kit.synchronize()
    assert gpu_kit.get(x).tolist() == [7 * (comm.rank or 1)] * 4


@pytest.mark.one_node
@pytest.mark.parametrize("last", [[2], [-1, 2], []], ids=["too many", "negative", "missing"])
def test_a_reduce_scatter_refuses_counts_that_do_not_add_up(comm, direct, kit, last):
    with pytest.raises(ValueError, match="recvcounts"):
        direct.Ireduce_scatter(kit.put(np.ones(comm.size)), kit.put(np.ones(1)), [1] * (comm.size - 1) + last)


@pytest.mark.size(3)
@pytest.mark.one_node
def test_a_reduction_needs_nothing_of_a_rank_in_plain_mpi(comm, direct):
    derived, x = direct.Dup(), np.ones(1 << 16)
    request = derived.Iallreduce(IN_PLACE, x)
    if comm.rank:
        request.Wait()
    comm.Barrier()
    request.Wait()
    derived.Free()
    assert (x == comm.size).all()


def test_blocking_calls_on_host_buffers_raise_as_mpi4pys(comm, direct):
    x, out, status = np.arange(4.0), np.zeros(4), MPI.Status()
    with pytest.raises(MPI.Exception) as truncated:
        direct.Sendrecv(x, comm.rank, 1, out[:2], comm.rank)
    assert truncated.value.Get_error_class() == MPI.ERR_TRUNCATE
    with pytest.raises(ValueError, match="multiple"):
        direct.Sendrecv(x, comm.rank, 2, [np.zeros(9, "u1"), DOUBLE], comm.rank)
    with pytest.raises(TypeError, match="status"):
        direct.Recv(out, comm.rank, status=[])
    direct.Sendrecv([x, DOUBLE], comm.rank, 3, [out, DOUBLE], comm.rank, status=status)
    assert (out.tolist(), status.tag, status.Get_count(DOUBLE)) == (x.tolist(), 3, 4)


@pytest.mark.parametrize("persistent", [False, True], ids=["nonblocking", "persistent"])
def test_data_has_arrived_after_any_form_of_wait_or_test(persistent, comm, direct, gpu_kit):
    after, before, x = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, gpu_kit.put(np.array([1.0, 2.0]))
    for name, complete in COMPLETIONS.items():
        out = gpu_kit.put(np.zeros(3))
        request = (direct.Recv_init if persistent else direct.Irecv)(out, before)
        if persistent:
            request.Start()
        direct.Send(x, after)
        complete([Request(), request])
        with gpu_kit.use(gpu_kit.new_stream()):
            assert gpu_kit.get(out).tolist() == [1, 2, 0], name
        request.Wait()
        request.free()


@pytest.mark.parametrize("from_host", [False, True], ids=["from a GPU", "from the host"])
def test_calls_come_after_the_work_queued_on_their_buffers(from_host, comm, direct, gpu_kit):
    x, out = gpu_kit.put(np.zeros(4)), gpu_kit.put(np.zeros(4))
    gpu_kit.synchronize()
    with gpu_kit.use(gpu_kit.new_stream()):
        gpu_kit.delay(0.05)
        gpu_kit.write(out, 9)
        request = direct.Irecv(out, (comm.rank - 1) % comm.size)
    with gpu_kit.use(gpu_kit.new_stream()):
        gpu_kit.delay(0.02)
        gpu_kit.write(x, 5)
        direct.Send(np.full(4, 5.0) if from_host else x, (comm.rank + 1) % comm.size)
    request.Wait()
    assert gpu_kit.get(out).tolist() == [5] * 4


@pytest.mark.one_node
def test_a_truncated_receive_raises_and_writes_nothing(comm, direct, kit, gpu_kit):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    short, whole, statuses = kit.put(np.zeros(4)), kit.put(np.zeros(4)), []
    sending = [direct.Isend(gpu_kit.put(np.full(4, value)), after) for value in (1.0, 2.0, 3.0)]
    with pytest.raises(MPI.Exception) as alone:
        direct.Recv(short[:2], before)
    with pytest.raises(MPI.Exception) as among_others:
        Request.Waitall([direct.Irecv(short[:0], before), direct.Irecv(whole, before)], statuses)
    complete_by_testing(sending)
    classes = [MPI.Get_error_class(each) for each in (alone.value.error_code, among_others.value.error_code)]
    assert classes + [each.error for each in statuses] == [MPI.ERR_TRUNCATE, MPI.ERR_IN_STATUS, MPI.ERR_TRUNCATE, 0]
    assert kit.get(short).tolist() + kit.get(whole).tolist() == [0] * 4 + [3] * 4


@pytest.mark.size(2)
@pytest.mark.one_node
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_waitsome_that_raises_delivers_the_other_receives(comm, direct, gpu_kit, is_direct):
    used, after, before = (
        direct if is_direct else mgs.Comm(comm),
        (comm.rank + 1) % comm.size,
        (comm.rank - 1) % comm.size,
    )
    outs = [gpu_kit.put(np.zeros(length)) for length in (4, 1, 4, 4)]
    receives = [used.Recv_init(outs[0], before, 0), *(used.Irecv(outs[tag], before, tag) for tag in (1, 2))]
    receives[0].Start()
    xs = [gpu_kit.put(np.full(4, 1.0)), np.full(4, 2.0), gpu_kit.put(np.full(4, 3.0))]
    sending = [used.Isend(x, after, tag) for tag, x in enumerate(xs)]
    used.sendrecv(0, after, 9, None, before, 9)  # which arrives behind them
    with pytest.raises(MPI.Exception):
        while Request.Waitsome(receives, []) is not None:
            pass
    Request.Waitall([receives[0], receives[2], *sending])
    receives[0].Free()
    receives[1].free()
    used.Sendrecv(gpu_kit.put(np.full(4, 4.0)), after, 2, outs[3], before, 2)
    assert [gpu_kit.get(outs[index]).tolist() for index in (0, 2, 3)] == [[1] * 4, [3] * 4, [4] * 4]


@pytest.mark.one_node
def test_waitany_reports_each_of_many_sends(comm, direct, gpu_kit):
    """Their number makes a sweep look at the earlier ones, which must not complete them."""
    x, sending = gpu_kit.put(np.ones(4)), []
    for _ in range(20):
        sending.append(direct.Isend(x, (comm.rank + 1) % comm.size))
        direct.Recv(gpu_kit.put(np.zeros(4)), (comm.rank - 1) % comm.size)
    assert sorted(Request.Waitany(sending) for _ in sending) == list(range(20))
    assert not any(sending)


@pytest.mark.size(2)
@pytest.mark.one_node
def test_a_send_ends_while_its_receiver_is_in_plain_mpi(comm, direct, gpu_kit, monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 1 << 20)
    x = gpu_kit.put(np.zeros(3 << 17))
    for value in (1, 2, 3):
        if comm.rank:
            request = direct.Irecv(x, 0)
            comm.Barrier()
            request.Wait()
        else:
            gpu_kit.write(x, value)
            for rank in range(1, comm.size):
                direct.Send(x, rank)
            comm.Barrier()
        assert (gpu_kit.get(x) == value).all()


@pytest.mark.worlds("sliced-3", "real-2")
def test_more_small_sends_than_a_ring_holds_need_no_receive(comm, direct, gpu_kit):
    x, out = gpu_kit.put(np.ones(2)), np.zeros(2)
    for _ in range(1200 * (comm.rank == 0)):
        direct.Send(x, 1)
    comm.Barrier()
    for _ in range(1200 * (comm.rank == 1)):
        direct.Recv(out, 0)
    assert out.tolist() == [comm.rank == 1] * 2


@pytest.mark.size(2)
@pytest.mark.one_node
def test_nonblocking_calls_wait_for_no_peer(comm, direct, gpu_kit):
    x, y, z = (gpu_kit.put(np.ones(3)) for _ in range(3))

    def start():
        return [direct.Iallreduce(IN_PLACE, x), direct.Ibcast(y, comm.size - 1), direct.Iscan(IN_PLACE, z)]

    if not comm.rank:
        pending = [*start(), direct.Issend(gpu_kit.put(np.ones(3)), 1)]
        assert [request.Test() for request in (pending[0], pending[1], pending[3])] == [False] * 3
    comm.Barrier()
    if comm.rank == 1:
        direct.Recv(np.zeros(3), 0)
    if comm.rank:
        Request.Waitall(start())
    comm.Barrier()  # in which rank 0 has to do its part
    if not comm.rank:
        Request.Waitall(pending)
    assert [gpu_kit.get(each)[0] for each in (x, y, z)] == [comm.size, 1, comm.rank + 1]


def test_a_send_can_be_freed_and_a_pending_receive_into_a_gpu_array_cannot(comm, direct, gpu_kit):
    out = gpu_kit.put(np.zeros(2))
    request = direct.Irecv(out, comm.rank)
    with pytest.raises(mgs.Error, match="cannot be freed"):
        request.Free()
    gpu_kit.delay(0.02)
    (sending := direct.Issend(gpu_kit.put(np.ones(2)) + 0, comm.rank)).Free()
    request.Wait()
    assert not sending
    assert gpu_kit.get(out).tolist() == [1, 1]


@pytest.mark.one_node
def test_sends_that_nobody_waits_for_let_go_of_their_arrays(comm, direct, gpu_kit):
    out, arrays, dropped = gpu_kit.put(np.zeros(2)), [], []
    for value in range(40):
        arrays.append(weakref.ref(x := gpu_kit.put(np.full(2, float(value)))))
        dropped.append(direct.Isend(x, comm.rank))
        direct.Recv(out, comm.rank)
    assert gpu_kit.get(out).tolist() == [39, 39]
    assert sum(each() is not None for each in arrays) <= 12
    Request.Waitall(dropped)


@pytest.mark.one_node
def test_another_thread_may_wait_for_a_request_that_is_being_swept(comm, direct, gpu_kit, monkeypatch):
    sending, has_left = direct.Isend(gpu_kit.put(np.ones(2)), comm.rank), messages.DirectSend.has_left
    direct.Recv(np.zeros(2), comm.rank)
    waiter = threading.Thread(target=sending.Wait)

    def meet_waiter(send):
        waiter.start()
        waiter.join(0.05)
        return has_left(send)

    monkeypatch.setattr(messages.DirectSend, "has_left", meet_waiter)
    requests._sweep()
    waiter.join()
    assert not sending


@pytest.mark.worlds("mps-2", "real-mps-2")
def test_a_host_buffer_receives_on_a_second_direct_communicator(comm, direct, gpu_kit):
    x, out, peer = gpu_kit.put(np.ones(1 << 18)), np.zeros(1 << 18), 1 - comm.rank
    for _ in range(3):  # by which each knows that the other reads its GPU
        direct.Sendrecv_replace(x, peer, source=peer)
    other = mgs.Comm(comm.Split(0, -comm.rank), direct=True)
    if other.rank:
        other.Recv(out, 0)
        assert out.all()
    else:
        other.Send(x, 1)
    other.Free()


def test_bad_arguments_raise_and_leave_the_order_intact(comm, direct, gpu_kit):
    x, out = gpu_kit.put(np.ones(2)), gpu_kit.put(np.zeros(2))
    for call, error in (
        (lambda: direct.Isend(x, comm.rank, -5), MPI.Exception),
        (lambda: direct.Isend(x, comm.size), MPI.Exception),
        (lambda: direct.Irecv(out, comm.rank, -5), MPI.Exception),
        (lambda: direct.Sendrecv(x, comm.rank, 0, [out, 3]), ValueError),
        (lambda: direct.Sendrecv(x), TypeError),
        (lambda: direct.Ibcast(x, comm.size), MPI.Exception),
    ):
        with pytest.raises(error):
            call()
    sending = direct.Isend(x + 1, comm.rank)
    with pytest.raises(mgs.Error, match="cannot be received as a pickle"):
        direct.irecv(source=comm.rank).wait()
    sending.Wait()
    direct.Sendrecv(x, comm.rank, 0, out, comm.rank)
    assert gpu_kit.get(out).tolist() == [1, 1]


@pytest.mark.simulated
@pytest.mark.one_node
def test_a_message_is_staged_if_there_is_no_memory_for_its_parcel(comm, direct, gpu_kit, sim, routes, monkeypatch):
    x, out = gpu_kit.put(np.ones(3)), gpu_kit.put(np.zeros(3))
    with monkeypatch.context() as patch:
        patch.setattr(communicators.by_handle[direct.handle].parcels._buffer, "blocks", {})
        patch.setattr(communicators.by_handle[direct.handle].parcels._buffer, "_allocate", refuse)
        direct.Sendrecv_replace(x, (comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size)
    assert routes() == {statistics.STAGED}
    direct.Sendrecv(x, comm.rank, 0, out, comm.rank)
    assert gpu_kit.get(out).tolist() == [1] * 3


@pytest.mark.one_node
def test_a_send_whose_copy_fails_gives_its_room_back(comm, direct, gpu_kit, monkeypatch):
    x, parcels, cancelled = gpu_kit.put(np.ones(3)), communicators.by_handle[direct.handle].parcels, []
    persistent, cancel = direct.Send_init(x, comm.rank), parcels.cancel
    monkeypatch.setattr(parcels, "copy", refuse)
    monkeypatch.setattr(parcels, "cancel", lambda *arguments: cancelled.append(cancel(*arguments)))
    for call in (functools.partial(direct.Isend, x, comm.rank), persistent.Start, persistent.Start):
        with pytest.raises(MemoryError):
            call()
    persistent.Free()
    assert len(cancelled) == 3


@pytest.mark.one_node
def test_receives_that_are_completed_in_reverse_take_linear_time(comm, direct, gpu_kit):
    def lines(count):
        x, outs = gpu_kit.put(np.ones(1)), np.zeros((count, 1))
        receiving = [direct.Irecv(out, comm.rank, tag) for tag, out in enumerate(outs)]
        Request.Waitall([direct.Isend(x, comm.rank, tag) for tag in range(count)])
        calls = itertools.count()
        sys.setprofile(lambda *event: next(calls))
        for request in reversed(receiving):
            request.Wait()
        sys.setprofile(None)
        assert outs.all()
        return next(calls)

    assert lines(200) < 6 * lines(50)


def test_threads_exchange_at_once(comm, direct, gpu_kit, gpu):
    after, before, start = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, threading.Barrier(3)

    def work(tag):
        with gpu.current():
            x = gpu_kit.put(np.full(5, tag))
            start.wait()
            for _ in range(10):
                x += 1
                direct.Sendrecv_replace(x, after, tag, before, tag)
            return gpu_kit.get(x).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, (0, 20, 40))) == [[tag + 10] * 5 for tag in (0, 20, 40)]


@pytest.mark.size(2)
def test_a_rank_without_the_flag_is_found_by_all(comm):
    duplicate = comm.Dup()
    with pytest.raises(mgs.MismatchError, match="give it on all or none"):
        mgs.Comm(duplicate, direct=comm.rank > 0).Bcast(np.zeros(1))
    assert duplicate.handle not in communicators.by_handle
    duplicate.Free()


@pytest.mark.size(2)
def test_nothing_is_sent_before_every_rank_has_given_the_flag(comm, monkeypatch, caplog):
    monkeypatch.setattr(communicators, "WARN_AFTER", 0.01)
    duplicate = comm.Dup()
    if not comm.rank:
        time.sleep(0.3)
        assert not duplicate.Iprobe()
    ours = mgs.Comm(duplicate, direct=True)
    ours.Sendrecv(b"", (comm.rank + 1) % comm.size, 0, bytearray(), (comm.rank - 1) % comm.size)
    ours.Free()
    assert not comm.rank or "waiting for every rank to give direct=True" in caplog.text


def test_a_freed_communicator_leaves_its_handle_plain(direct):
    ours, theirs = direct.Dup(), MPI.Intracomm(direct.Split())
    handles = {ours.handle, theirs.handle}
    assert handles <= communicators.by_handle.keys()
    ours.Free()
    theirs.Free()
    assert not handles & communicators.by_handle.keys()
