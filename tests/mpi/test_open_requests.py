"""What an open request must not do to the rest of the program: to its memory, its streams, and its errors."""

import gc
import time
import weakref

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import cycles
from tests.mpi.test_failed_groups import meet
from tests.mpi.test_requests import poll
from tests.support import kits, messages, sharing
from tests.support.messages import MEDIUM, SMALL, blank, check, check_ring, payload

pytestmark = [pytest.mark.one_node, pytest.mark.size(2)]
KIB = 256  # elements of int32


def test_a_new_result_is_not_written_over_one_that_is_still_to_be_read(group, gpu_kit):
    kit, steps = gpu_kit, 8
    xs, seen = [kit.put(np.full(1000, step, "i4")) for step in range(steps + 1)], blank(kit, (steps, 1000))
    current = group.start("allreduce", xs[0], op="max")
    for step in range(steps):
        time.sleep(0.01)  # so that the progress thread runs it
        following = group.start("allreduce", xs[step + 1], op="max")
        kit.delay(0.03)
        kit.write(seen[step], current.wait())
        current = following
    current.wait()
    assert kit.get(seen)[:, 0].tolist() == list(range(steps))


@pytest.mark.gpu
@pytest.mark.parametrize("others", ["numpy", "cupy"])
def test_a_ragged_result_is_not_written_over_one_that_was_dropped_after_the_start(group, others):
    kit = kits.by_name(others if group.rank else "cupy")
    ones, sevens = (kit.put(np.full(100_000, value, "i4")) for value in (1, 7))
    seen = blank(kit, 100_000 * group.size)
    for _ in range(4):
        earlier = group.start("allgatherv", ones).wait()
        time.sleep(0.03 * bool(group.rank))
        request = group.start("allgatherv", sevens)
        kit.delay(0.1 * (kit.on_gpu and not group.rank))
        kit.write(seen, earlier)
        del earlier
        assert (kit.get(request.wait()) == 7).all() and (kit.get(seen) == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["allgather", "allgatherv"])
@pytest.mark.parametrize("fate", ["destroyed", "captured"])
def test_the_stream_of_a_start_is_left_alone_afterwards(group, name, fate):
    stream = (kit := kits.by_name("cupy")).new_stream()
    x, other = kit.put(np.ones(100, "i4")), kit.put(np.ones(100, "i4"))
    group.start(name, x).wait()
    kit.synchronize()
    time.sleep(0.05 * bool(group.rank))
    with stream:
        request = group.start(name, x)
        if fate == "captured":
            stream.begin_capture()
            other.fill(2)
            time.sleep(0.15)
            stream.end_capture()
    del stream
    time.sleep(0.15)
    assert kit.get(request.wait()).sum() == 100 * group.size


def test_a_result_can_be_made_while_a_call_waits_to_free_memory(group, gpu_kit):
    x, (before, after) = gpu_kit.put(np.ones(100, "i4")), messages.neighbours(group)
    for _ in range(4):
        group.trim()
        dropped = group.empty(100, "i4")
        time.sleep(0.002 * group.rank)
        request = group.start("allgatherv", x)
        gpu_kit.delay(0.02)
        del dropped
        group.sendrecv(x, after, source=before)
        assert gpu_kit.get(request.wait()).sum() == 100 * group.size


@pytest.mark.parametrize("fault", ["argument", "mismatch"])
@pytest.mark.parametrize("is_started", [False, True])
def test_a_failed_call_leaves_no_cycle_that_keeps_an_array(group, host_kit, fault, is_started):
    def fail():
        x = host_kit.put(np.ones(100 + group.rank, "i4"))
        given = [x, None] if fault == "argument" else x
        try:
            group.start("allreduce", given).wait() if is_started else group.allreduce(given)
        except (TypeError, mgs.MismatchError):
            return weakref.ref(x)

    gc.disable()
    try:
        watch, deadline = fail(), time.monotonic() + 5
        while watch() is not None:  # the thread that has found the error may have yet to return
            assert time.monotonic() < deadline
            time.sleep(0.001)
    finally:
        gc.enable()


def test_a_request_that_has_failed_keeps_no_array(group, kit):
    x = kit.put(np.ones(100 + group.rank, "i4"))
    watch, request = weakref.ref(x), group.start("allreduce", x)
    with pytest.raises(mgs.MismatchError):
        request.wait()
    del x
    assert watch() is None


def test_a_temporary_lasts_when_its_request_is_waited_for_on_another_stream(group, gpu_kit):
    kit, other = gpu_kit, gpu_kit.new_stream()
    x, out = kit.put(np.ones(1000, "i4")), blank(kit, 1000)
    kit.synchronize()
    with kit.use(kit.new_stream()):
        for _ in range(3):
            kit.delay(0.05 * (group.rank == 1))
            group.start("allreduce", x + 1, out=out).wait(stream=other)
            assert (x + 99).shape == x.shape  # in the temporary's memory, if that is free
        kit.synchronize()
    kit.synchronize(other)
    assert (kit.get(out) == 2 * group.size).all()


@pytest.mark.worlds("sliced-3", "spread-4", "uneven-3")  # where streams share a queue, the gate would hold both
def test_a_message_does_not_wait_for_an_open_collective(comm, group, gpu_kit):
    kit, gate, slow = gpu_kit, sharing.Gate(group), gpu_kit.new_stream()
    x, total = kit.put(payload(group.rank, SMALL)), blank(kit, SMALL)
    for _ in range(3):
        check_ring(group, kit)
        group.start("allreduce", x, out=total, op="min").wait()
        group.start("allreduce", x, out=total, op="min", stream=slow).wait()
    group.trim()  # so that nothing is left to free
    for _ in range(3):
        group.allreduce(x, out=total, op="min")
    with kit.use(kit.new_stream()):
        group.send(x, group.rank)
        out = group.recv(blank(kit, SMALL), group.rank)
        kit.synchronize()
        with kit.use(slow):
            handle = kit.current_stream()
        with gate.holding(handle):
            request = group.start("allreduce", x, out=total, op="min", stream=slow)
            time.sleep(0.05)  # the progress thread takes it as far as it can
            group.send(x, group.rank)
            check(kit, group.recv(out, group.rank), group.rank)
            meet(comm)
        request.wait(stream=kit.current_stream())
        check(kit, total, 0)


@pytest.mark.worlds("mps-2", "sliced-3", "real-2")
def test_test_does_not_take_released_work_for_complete(comm, gpu_kit):
    group = mgs.Group(timeout=60)
    x = gpu_kit.put(np.ones(SMALL, "i4"))
    for _ in range(3):
        group.allreduce(x, out=x)
    gpu_kit.delay(0.3 * (group.rank == 1))
    request = group.start("allreduce", x, out=x)
    time.sleep(0.05)  # the progress thread takes it as far as it can
    meet(comm)
    group._membership.control.health.fail(RuntimeError("a test"))
    with pytest.raises(mgs.PeerFailedError, match="a test"):
        poll(request)
    group.close()


@pytest.mark.worlds("host-2")
def test_the_programs_own_exception_is_the_one_that_leaves_the_block(comm, monkeypatch):
    monkeypatch.setattr("mpigpushare.node.shutdown.fail_at_exit", lambda status: None)
    group = mgs.Group(timeout=60)
    if group.rank == 0:
        with pytest.raises(ValueError, match="its own"), group:
            request = group.start("allreduce", np.ones(1))
            time.sleep(0.05)
            raise ValueError(f"its own, with {request}")
    meet(comm)
    if group.rank:
        with pytest.raises(mgs.PeerFailedError, match="its own"):
            group.close()


@pytest.mark.worlds("host-2")
def test_test_names_a_peer_that_has_closed():
    group = mgs.Group(timeout=60)
    with pytest.raises(mgs.PeerFailedError, match="rank 1 closed"):
        poll(group.irecv(np.ones(1), 1)) if group.rank == 0 else group.close()
    group.close()


@pytest.mark.worlds("host-3")
def test_a_send_that_waits_for_a_slow_ranks_room_is_in_no_cycle(monkeypatch):
    messages.shrink(monkeypatch)
    monkeypatch.setattr(cycles, "PATIENCE", 0.05)
    with mgs.Group(timeout=60) as group:
        large, small = np.full(80 * KIB, group.rank, "i4"), np.ones(1)
        if group.rank == 0:
            group.send(large, 2)
            group.send(large, 1, tag=1)
            group.send(small, 1, tag=2)
        elif group.rank == 1:
            group.recv(small, 0, tag=2)
            group.recv(large, 0, tag=1)
        else:
            time.sleep(0.8)
            group.recv(large, 0)
        assert not large.any()


@pytest.mark.worlds("host-2", "mps-2", "real-2")
def test_the_whole_buffer_serves_however_it_is_cut_up(monkeypatch, kit):
    messages.shrink(monkeypatch)
    with mgs.Group(timeout=60) as group:
        peer, lengths = 1 - group.rank, [60 * KIB, 6 * KIB, 80 * KIB]
        group.allreduce(blank(kit, 1))
        for number, length in enumerate(lengths):
            group.send(kit.put(payload(group.rank, length, number)), peer, tag=number)
            if number == 1:
                check(kit, group.recv(blank(kit, lengths[0]), peer), peer)
                group.barrier()
        for number in 2, 1:
            check(kit, group.recv(blank(kit, lengths[number]), peer, tag=number), peer, number)


@pytest.mark.worlds("sliced-3", "real-3")
def test_a_receiver_that_cannot_read_yet_holds_up_no_other(comm, monkeypatch, gpu_kit):
    messages.shrink(monkeypatch)
    with mgs.Group(timeout=60) as group:
        kit, gate = gpu_kit, sharing.Gate(group)
        check_ring(group, kit, [MEDIUM])
        x = kit.put(payload(0, 2 * MEDIUM)) if group.rank == 0 else blank(kit, 2 * MEDIUM)
        if group.rank == 2:
            with gate.holding(kit.current_stream()):
                request = group.irecv(x, 0)
                meet(comm)
            request.wait()
        elif group.rank == 0:
            request = group.isend(x, 2)
            time.sleep(0.1)
            group.send(x, 1)
            meet(comm)
            request.wait()
        else:
            group.recv(x, 0)
            meet(comm)
        check(kit, x, 0)
