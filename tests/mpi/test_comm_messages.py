"""Comm's point-to-point calls and their requests against mpi4py's own on host copies."""

import contextlib
import time

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.MPI import DOUBLE, Request

import mpigpushare as mgs
from mpigpushare.compat import buffered, pinned, requests
from tests.support import kits
from tests.support.twins import compare, complete_by_testing, each_of

pytestmark = pytest.mark.once


def facts(status, datatype=DOUBLE):
    return status.source, status.tag, status.Get_elements(datatype)


def every_kind_of_send(p):
    MPI.Attach_buffer(bytearray(4096))
    for name in ("Send", "Bsend", "Ssend", "Rsend", "Isend", "Ibsend", "Issend", "Irsend"):
        request = p.comm.Irecv(p.blank(5), p.previous, 3)
        p.comm.Barrier()
        sending = getattr(p.comm, name)(p.data(5), dest=p.next, tag=3)
        Request.Waitall([request, sending or MPI.REQUEST_NULL])
    MPI.Detach_buffer()


def short_message_and_wildcards(p):
    request, status = p.comm.Isend([p.data(9), (3, 2), DOUBLE], p.next, 40 + p.rank), MPI.Status()
    p.comm.Probe(status=status)
    p.see(facts(status))
    # With ANY_SOURCE here too, MPICH 5.0.2 itself hangs across hosts.
    p.comm.Recv([p.blank(9), (6, 1)], status.source, status=status)
    p.see(facts(status))
    request.Wait()


def exchanges(p):
    p.comm.Sendrecv(p.data(4), p.next, 1, p.blank(6), p.previous, 1)
    p.comm.Sendrecv_replace(p.data(4), p.next, source=p.previous)


def nonblocking_exchanges(p):
    p.comm.Isendrecv(p.data(4), p.next, 1, p.blank(6), p.previous, 1).Wait()
    p.comm.Isendrecv_replace(p.data(4), p.next, 2, p.previous, 2).Wait()


def null_ranks(p):
    status = MPI.Status()
    after, before = p.next or MPI.PROC_NULL, p.previous if p.rank else MPI.PROC_NULL
    p.comm.Sendrecv(p.data(4), after, 0, p.blank(4), before, 0, status)
    p.comm.Sendrecv_replace(p.data(4), after, 0, before, 0)
    Request.Waitall([p.comm.Irecv(p.blank(4), before), p.comm.Isend(p.data(4), after)])
    p.see(facts(status))


def empty_messages(p):
    p.comm.Sendrecv(p.data(0), p.next, 0, p.blank(4), p.previous)
    Request.Waitall([p.comm.Irecv(p.blank(0), p.previous), p.comm.Isend([p.data(3), 0], p.next)])


def matched_probes(p):
    sending, status = [p.comm.Isend(p.data(3), p.next, tag) for tag in (1, 2)], MPI.Status()
    p.comm.Mprobe(p.previous, 2).Recv(p.blank(4), status)
    while not (message := MPI.Message.Iprobe(p.comm, p.previous)):
        pass
    message.Irecv(p.blank(4)).Wait()
    MPI.MESSAGE_NO_PROC.Recv(p.blank(2))
    Request.Waitall(sending)
    p.see(facts(status))


def persistent_requests(p):
    x, out = p.data(6), p.blank(8)
    both = [p.comm.Recv_init(out, p.previous, 5), p.comm.Send_init(x, p.next, 5)]
    for step in range(3):
        x += step
        MPI.Prequest.Startall(both) if step else [request.Start() for request in both]
        Request.Waitall(both)
        p.see(out)
        out += 100
        Request.Waitall(both)  # inactive: nothing arrives again
        p.see(out)
    for request in both:
        request.Free()


def persistent_buffered_sends_that_overlap(p):
    MPI.Attach_buffer(bytearray(1 << 20))
    x = p.data(1 << 14)
    request = p.comm.Bsend_init(x, p.next)
    for _ in range(4):  # none is received yet, so Open MPI gives the request new handles
        x += 1
        request.Start()
        request.Wait()
    p.comm.Barrier()
    for _ in range(4):
        p.comm.Recv(p.blank(1 << 14), p.previous)
    request.Free()
    MPI.Detach_buffer()


def statuses_that_are_one_object_or_too_few(p):
    for statuses in ([MPI.Status()] * 2, (MPI.Status(),), [MPI.Status()]):
        receiving = [p.comm.Irecv(p.blank(8), p.previous, tag) for tag in (8, 2)]
        p.comm.Barrier()
        for length in (8, 2):
            p.comm.Send(p.data(length), p.next, length)
        Request.Waitall(receiving, statuses)
        p.see([facts(status) for status in statuses])


def cancelled_receive(p):
    request, status = p.comm.Irecv(p.blank(4), p.previous, 99), MPI.Status()
    request.Cancel()
    request.Wait(status)
    p.see(status.Is_cancelled())


def copied_request_among_others(p):
    host, statuses = np.zeros(2), []
    receiving = [Request(p.comm.Irecv(p.blank(3), p.previous, 1)), p.comm.Irecv(host, p.previous, 2)]
    p.comm.Barrier()
    sending = [p.comm.Isend(np.ones(2), p.next, 1), p.comm.Isend(p.data(2), p.next, 2)]
    Request.Waitall([*receiving, *sending, p.comm.Ibarrier()], statuses=statuses)
    p.see(host, [facts(status) for status in statuses[:2]])


def halos_while_the_interior_changes(p):
    grid, shape = p.data(6, 7, 8), (6, 7, 8)

    def face(axis, index):
        sizes = [1 if each == axis else length - 2 for each, length in enumerate(shape)]
        return DOUBLE.Create_subarray(shape, sizes, [index if each == axis else 1 for each in range(3)]).Commit()

    ghosts, edges = [face(axis, 0) for axis in range(3)], [face(axis, shape[axis] - 2) for axis in range(3)]
    pending = [p.comm.Irecv([grid, 1, each], p.previous, tag) for tag, each in enumerate(ghosts)]
    p.comm.Barrier()
    pending += [p.comm.Isend([grid, 1, each], p.next, tag) for tag, each in enumerate(edges)]
    for each in ghosts + edges:
        each.Free()
    p.kit.write(grid[2:-2, 2:-2, 2:-2], -1)
    Request.Waitall(pending)


def messages_that_end_within_an_element(p):
    datatype = DOUBLE.Create_indexed([2, 1, 3], [7, 0, 2]).Commit()
    for length in (1, 4, 6, 9, 18):
        p.comm.Sendrecv(p.put(np.arange(length) + 0.5), p.next, 0, [p.blank(30), 3, datatype], p.previous)
    datatype.Free()


def irregular_and_backward_types(p):
    places = np.sort(np.random.default_rng(0).choice(900, 200, replace=False)).tolist()
    irregular, backward = DOUBLE.Create_indexed_block(1, places).Commit(), DOUBLE.Create_vector(4, 1, -2).Commit()
    p.comm.Sendrecv([p.data(900), 1, irregular], p.next, 0, [p.blank(900), 1, irregular], p.previous)
    p.comm.Sendrecv(p.data(4), p.next, 0, [p.blank(9)[7:], 1, backward], p.previous)
    p.comm.Sendrecv([p.data(48, dtype="uint8"), 3, MPI.DOUBLE_INT], p.next, 0, [p.blank(6), MPI.DOUBLE_INT], p.previous)
    irregular.Free()
    backward.Free()


def column_of_a_large_array(p):
    column, out = DOUBLE.Create_vector(3, 2, 1 << 20 | 9).Commit(), p.kit.put(np.zeros((3, 1 << 20 | 9)))
    p.comm.Sendrecv(p.data(6), p.next, 0, [out, 1, column], p.previous)
    p.comm.Sendrecv([out, 1, column], p.next, 0, p.blank(6), p.previous)
    p.see(out[:, :4])
    column.Free()


def packing(p):
    packed = p.blank(64, dtype="uint8")
    p.see(DOUBLE.Pack(p.data(4), packed, 8, p.comm), DOUBLE.Unpack(packed, 8, p.blank(4), p.comm))


PIECES = [
    *(every_kind_of_send, short_message_and_wildcards, exchanges, null_ranks, empty_messages, matched_probes),
    *(persistent_requests, cancelled_receive, copied_request_among_others, halos_while_the_interior_changes),
    *(messages_that_end_within_an_element, irregular_and_backward_types, column_of_a_large_array, packing),
    *(nonblocking_exchanges, persistent_buffered_sends_that_overlap, statuses_that_are_one_object_or_too_few),
]


@each_of(PIECES)
def test_messages_equal_mpi4pys(piece, comm, kit):
    compare(piece, comm, kit)
    assert not requests._entries


@pytest.fixture(params=["this MPI", "as if its restarts were wrong"])
def buffering(request, monkeypatch):
    if request.param != "this MPI":
        monkeypatch.setattr(buffered, "RESTARTS_ARE_WRONG", True)
    MPI.Attach_buffer(bytearray(1 << 20))
    yield
    MPI.Detach_buffer()
    assert not requests._entries


@pytest.mark.parametrize("direct", [False, True], ids=["staged", "direct"])
def test_each_start_of_a_buffered_send_sends_what_its_buffer_holds_then(direct, comm, gpu_kit, buffering):
    """Open MPI before 5.0.11 gets that wrong once the last message, of over 4 KiB, has been received."""
    kit, ours = gpu_kit, mgs.Comm(comm.Dup(), direct=direct)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    x, out, evens = kit.put(np.zeros(1 << 14)), kit.put(np.zeros(1 << 13)), DOUBLE.Create_vector(1 << 13, 1, 2).Commit()
    sends = [ours.Bsend_init([x, 1, evens], after, tag=4), ours.Bsend_init(x[: 1 << 13], after, 4)]
    sends += [ours.Bsend_init(x[:0], after, 4), ours.Bsend_init(x, MPI.PROC_NULL)]
    evens.Free()
    for step in range(3):
        values, status = np.arange(1 << 14) + step, MPI.Status()
        kit.write(x, kit.put(values.astype(float)))
        MPI.Prequest.Startall(sends)
        Request.Waitall(sends)
        kit.write(x, -1)
        for expected in (values[::2], values[: 1 << 13], values[:0]):
            ours.Recv(out, before, 4, status)
            np.testing.assert_array_equal(kit.get(out)[: status.Get_count(DOUBLE)], expected)
        comm.Barrier()
    for request in sends:
        request.Free()
    ours.Free()


def test_a_buffered_send_is_checked_at_once_and_outlives_its_communicator(comm, gpu_kit, buffering):
    ours, x, out = mgs.Comm(comm.Dup()), gpu_kit.put(np.zeros(1 << 14)), np.zeros(1 << 14)
    with pytest.raises(MPI.Exception):
        ours.Bsend_init(x, comm.size)
    with pytest.raises(ValueError):
        ours.Bsend_init([x, -1], comm.rank)
    both = [ours.Recv_init(out, (comm.rank - 1) % comm.size), ours.Bsend_init(x, (comm.rank + 1) % comm.size)]
    ours.Free()
    for step in range(1, 4):
        gpu_kit.write(x, step)
        MPI.Prequest.Startall(both)
        Request.Waitall(both)
        assert (out == step).all()
        comm.Barrier()
    for request in both:
        request.Free()


def poll(test):
    while not test():
        pass


#: Each completes the second of two requests; the first is null.
COMPLETIONS = {
    "Wait": lambda both: both[1].Wait(),
    "wait": lambda both: both[1].wait(),
    "Test": lambda both: poll(both[1].Test),
    "test": lambda both: poll(lambda: both[1].test()[0]),
    "Get_status": lambda both: poll(both[1].Get_status),
    "get_status": lambda both: poll(both[1].get_status),
    **{verb + kind: getattr(Request, verb + kind) for verb in ("Wait", "wait") for kind in ("any", "all", "some")},
    "Testany": lambda both: poll(lambda: Request.Testany(both)[1]),
    "testany": lambda both: poll(lambda: Request.testany(both)[1]),
    "Testall": lambda both: poll(lambda: MPI.Prequest.Testall(requests=both)),
    "testall": lambda both: poll(lambda: Request.testall(both)[0]),
    "Testsome": lambda both: poll(lambda: Request.Testsome(both)),
    "testsome": lambda both: poll(lambda: Request.testsome(both)[0]),
}
if MPI.Get_version() >= (4, 1):
    COMPLETIONS |= {
        "Get_status_any": lambda both: poll(lambda: Request.Get_status_any(both)[1]),
        "Get_status_all": lambda both: poll(lambda: Request.Get_status_all(both)),
        "Get_status_some": lambda both: poll(lambda: Request.Get_status_some(both)),
    }


@pytest.mark.parametrize("persistent", [False, True], ids=["nonblocking", "persistent"])
def test_data_has_arrived_after_any_form_of_wait_or_test(persistent, comm, gpu_kit):
    ours, after, before = mgs.Comm(comm), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for name, complete in COMPLETIONS.items():
        out = gpu_kit.put(np.zeros(3))
        request = (ours.Recv_init if persistent else ours.Irecv)(out, before)
        if persistent:
            request.Start()
        comm.Barrier()
        comm.Send(np.array([1.0, 2.0]), after)
        complete([Request(), request])
        assert gpu_kit.get(out).tolist() == [1, 2, 0], name
        request.Wait()
        request.free()
    assert not requests._entries


def test_a_receive_comes_after_the_work_queued_on_its_buffer(comm, gpu_kit):
    ours, x, out = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.zeros(4)), gpu_kit.put(np.zeros(4))
    gpu_kit.synchronize()
    with gpu_kit.use(gpu_kit.new_stream()):
        gpu_kit.delay(0.02)
        gpu_kit.write(out, 9)
        request = ours.Irecv(out, 0)
        gpu_kit.delay(0.02)
        gpu_kit.write(x, 5)
        ours.Send(x, 0)
    request.Wait()
    assert gpu_kit.get(out).tolist() == [5] * 4


@pytest.mark.size(2)
def test_a_truncated_receive_raises_and_the_others_arrive(comm, gpu_kit):
    ours, short, whole = mgs.Comm(comm), gpu_kit.put(np.zeros(4)), gpu_kit.put(np.zeros(4))
    pending = [ours.Irecv(whole, tag=1), ours.Irecv(short[:2], tag=2)]
    comm.Barrier()
    for tag in (1, 2):
        ours.Send(gpu_kit.put(np.ones(4)), (comm.rank + 1) % comm.size, tag)
    with pytest.raises(MPI.Exception):
        complete_by_testing(pending)
    pending[0].Wait()
    assert gpu_kit.get(whole).tolist() == [1] * 4
    assert gpu_kit.get(short)[2:].tolist() == [0, 0]
    assert not requests._entries


@pytest.mark.size(2)
@pytest.mark.parametrize("derived", [False, True], ids=["contiguous", "strided"])
def test_a_truncated_message_that_has_arrived_writes_nothing_past_its_buffer(derived, comm, gpu_kit):
    ours, out, every_other = mgs.Comm(comm), gpu_kit.put(np.zeros(8)), DOUBLE.Create_vector(2, 1, 2).Commit()
    sending = comm.Isend(np.ones(6), (comm.rank + 1) % comm.size)
    with pytest.raises(MPI.Exception):
        request = ours.Mprobe().Irecv([out, 1, every_other] if derived else out[:3])
        with contextlib.suppress(MPI.Exception):  # MPICH raises here too
            poll(request.Get_status)
        request.Wait()
    sending.Wait()
    every_other.Free()
    assert not gpu_kit.get(out)[3:].any()


@pytest.mark.parametrize("freed", [True, False], ids=["freed", "left"])
def test_sends_that_nobody_waits_for_arrive_and_give_their_memory_back(freed, gpu_kit):
    ours, x, out = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.zeros(8)), np.zeros(8)
    idle, sending = pinned.idle_bytes(), []
    for value in range(30):
        gpu_kit.write(x, value)
        sending.append(ours.Issend(x, 0))
        if freed:
            sending[-1].Free()
            assert not sending[-1]
        ours.Recv(out, 0)
        assert out.tolist() == [value] * 8
    assert len(requests._entries) <= 8
    requests._sweep()
    assert not requests._entries
    assert pinned.idle_bytes() <= idle + 9 * pinned.SMALL_BYTES
    Request.Waitall(sending)


def test_a_pending_receive_cannot_be_freed(gpu_kit):
    ours, out = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.zeros(2))
    request = ours.Irecv(out, 0)
    with pytest.raises(mgs.Error, match="cannot be freed"):
        request.Free()
    ours.Send(np.ones(2), 0)
    request.Free()
    assert gpu_kit.get(out).tolist() == [1, 1]


def test_messages_go_through_pageable_memory_if_pinning_is_refused(sim, gpu_kit, caplog):
    ours, x, out = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.arange(70_000.0)), gpu_kit.put(np.zeros(70_000))
    with sim.failing("cuMemHostAlloc"):
        ours.Sendrecv(x, 0, 0, out)
    np.testing.assert_array_equal(gpu_kit.get(out), np.arange(70_000.0))
    assert "pageable memory" in caplog.text


def test_idle_pinned_memory_is_bounded(gpu_kit, monkeypatch):
    monkeypatch.setattr(pinned, "MOST_IDLE_BYTES", 0)
    for length in (31_000, 43_000):
        mgs.Comm(MPI.COMM_SELF).Sendrecv_replace(gpu_kit.put(np.zeros(length)), 0)
    assert 43_000 * 8 <= pinned.idle_bytes() < (31_000 + 43_000) * 8


def test_small_messages_take_little_pinned_memory(gpu_kit, monkeypatch):
    sizes, allocate = [], pinned.memory.allocate_pinned
    monkeypatch.setattr(pinned.memory, "allocate_pinned", lambda gpu, size: sizes.append(size) or allocate(gpu, size))
    ours, out = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.zeros((1000, 2)))
    receiving = [ours.Irecv(out[index], 0) for index in range(1000)]
    for index in range(1000):
        ours.Send(np.full(2, float(index)), 0)
    MPI.Request.Waitall(receiving)
    assert gpu_kit.get(out)[:, 1].tolist() == list(range(1000))
    assert sum(sizes) <= 100 * 1000


def test_a_wait_is_not_for_the_kernels_queued_since(gpu_kit):
    ours, out = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.zeros(2))
    for seconds in (0, 0.3):
        request = ours.Irecv(out, 0)
        gpu_kit.delay(seconds)
        ours.Send(np.ones(2), 0)
        began = time.monotonic()
        request.Wait()
    assert time.monotonic() - began < 0.2
    gpu_kit.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)], ids=str)
def test_a_start_waits_for_the_stream_of_an_array_of_any_library(protocol):
    kit, alone, received = kits.by_name("cupy"), mgs.Comm(MPI.COMM_SELF), np.zeros(4)
    x = kit.put(np.zeros(4))
    foreign = type("Foreign", (), {name: property(lambda _, name=name: getattr(x, name)) for name in protocol})
    request = alone.Send_init(foreign(), 0)
    kit.synchronize()
    with kit.use(kit.new_stream()):
        kit.delay(0.1)
        kit.write(x, 5)
        request.Start()
    alone.Recv(received, 0)
    request.Wait()
    request.Free()
    assert (received == 5).all()
