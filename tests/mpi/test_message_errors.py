"""Messages that go wrong while every rank lives on: bad input, mismatches, what is left at close, and deadlocks."""

import gc
import re
import threading
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import cycles
from tests.mpi.test_failed_groups import logged, meet
from tests.support import kits, messages, mishaps
from tests.support.messages import LARGE, MEDIUM, SMALL, blank, check, check_blank, check_ring, neighbours, payload

pytestmark = pytest.mark.once
NUMPY = kits.by_name("numpy")
few_worlds = pytest.mark.worlds("host-3", "sliced-3", "mps-2", "real-2", "real-mps-2")


def read_only():
    return np.broadcast_to(np.int32(0), SMALL)


def overlapping():
    return np.lib.stride_tricks.as_strided(np.ones(4, "i4"), (4,), (0,))


BAD_CALLS = {
    "dest too high": (lambda g, x: g.send(x, g.size), ValueError, "rank"),
    "dest negative": (lambda g, x: g.isend(x, -7), ValueError, "rank"),
    "dest None": (lambda g, x: g.send(x, None), TypeError, "rank"),
    "dest a float": (lambda g, x: g.send(x, 0.0), TypeError, "rank"),
    "source too high": (lambda g, x: g.recv(x, g.size), ValueError, "rank"),
    "source negative": (lambda g, x: g.irecv(x, -7), ValueError, "rank"),
    "source a string": (lambda g, x: g.sendrecv(x, 0, source="0"), TypeError, "rank"),
    "tag negative": (lambda g, x: g.send(x, 0, tag=-1), ValueError, "tag"),
    "tag too high": (lambda g, x: g.irecv(x, 0, tag=2**63), ValueError, "tag"),
    "tag None": (lambda g, x: g.recv(x, 0, tag=None), TypeError, "tag"),
    "a list": (lambda g, x: g.send([1.0], 0), TypeError, "not an array"),
    "out None": (lambda g, x: g.recv(None, 0), TypeError, "not an array"),
    "objects": (lambda g, x: g.send(np.zeros(3, object), 0), TypeError, "not bytes of a fixed size"),
    "masked": (lambda g, x: g.send(np.ma.array([1.0]), 0), TypeError, r"masked.*filled"),
    "read-only": (lambda g, x: g.sendrecv(x, 0, source=0, out=read_only()), ValueError, "cannot be written"),
    "self-overlap": (lambda g, x: g.recv(overlapping(), 0), ValueError, "share memory"),
    "stream": (lambda g, x: g.send(x, 0, stream="fast"), TypeError, "stream must be"),
    "an entry without a rank": (lambda g, x: g.exchange([(x, 0), (x,)], []), (TypeError, ValueError), "rank"),
    "an entry too long": (lambda g, x: g.exchange([(x, 0, 0, 0)], []), (TypeError, ValueError), "rank"),
    "a bare array": (lambda g, x: g.exchange([x[:2]], []), TypeError, "rank"),
    "no list": (lambda g, x: g.exchange([(x, 0)], None), TypeError, "list"),
    "the last entry": (lambda g, x: g.exchange([(x, 0)], [(x, 0), (x[:0], g.size)]), ValueError, "rank"),
    "receives overlap": (lambda g, x: g.exchange([(x, 0)], [(x[:3], 0), (x[2:], 0, 1)]), ValueError, "share|overlap"),
    "strides meet": (lambda g, x: g.exchange([], [(x[::2], 0), (x[1::3], 0)]), ValueError, "share|overlap"),
}


def test_a_bad_argument_raises_only_on_its_rank_and_posts_nothing(group, kit):
    x = blank(kit, SMALL)
    for call, error, message in BAD_CALLS.values() if group.rank == group.size - 1 else ():
        with pytest.raises(error, match=message):
            call(group, x)
    check_blank(kit, x)
    check_ring(group, kit)
    everyone = range(group.size)
    sends, receives = ([(kit.put(payload(group.rank, SMALL)), rank) for rank in everyone] for _ in range(2))
    for rank, out in enumerate(group.exchange(sends, receives)):  # a stray send or receive would match first
        check(kit, out, rank)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_lone_message_cannot_be_captured(group, kit):
    check_ring(group, kit)
    x = blank(kit, SMALL)

    def queue():
        for call in (group.send, group.recv, group.isend, group.irecv):
            with pytest.raises(ValueError, match=r"cannot be captured.*exchange"):
                call(x, 0)

    kit.capture(queue)
    check_ring(group, kit)


def test_a_closed_group_refuses_every_call():
    group, x = mgs.Group(timeout=60), np.ones(1)
    group.close()
    calls = [lambda call=call: call(x, 0) for call in (group.send, group.recv, group.isend, group.irecv)]
    calls += [lambda: group.exchange([], []), lambda: group.plan_exchange([], []), lambda: group.start("barrier")]
    for call in calls:
        with pytest.raises(mgs.Error, match="closed"):
            call()


WRONG = {
    "shorter": (SMALL, SMALL - 1, "i4", r"\b5\b.*\b4\b|\b4\b.*\b5\b"),
    "longer": (0, SMALL, "i4", r"\b0\b.*\b5\b|\b5\b.*\b0\b"),
    "dtype": (SMALL, SMALL, "f4", "int32.*float32|float32.*int32"),
    "equal bytes": (LARGE, 2 * LARGE, "i2", "int32.*int16|int16.*int32"),
}


@pytest.mark.size(2)
@pytest.mark.parametrize("what", WRONG)
def test_a_mismatched_receive_writes_nothing_and_a_waiting_sender_hears_of_it(group, kit, what):
    (sent, length, dtype, message), last = WRONG[what], group.size - 1
    out = kit.put(np.full(length, -1, dtype))
    if group.rank in (0, last):
        with pytest.raises(mgs.MismatchError, match=message) as caught:
            if group.rank == 0:  # the refusal may come while it is still in the send
                group.send(kit.put(payload(0, sent)), last, tag=77)
            group.recv(out, last - group.rank, tag=77)
        assert f"rank {last - group.rank}" in str(caught.value) and "77" in str(caught.value)
    check_blank(kit, out)
    group.barrier()
    before, after = neighbours(group)
    check(kit, group.sendrecv(kit.put(payload(group.rank, SMALL, 1)), after, source=before, tag=77), before, 1)


@pytest.mark.size(2)
def test_a_send_that_waits_for_its_receiver_hears_of_a_mismatch(kit, monkeypatch):
    messages.shrink(monkeypatch)
    with mgs.Group(timeout=60) as group:
        last, x = group.size - 1, blank(kit, MEDIUM)
        if group.rank in (0, last):
            with pytest.raises(mgs.MismatchError):
                group.recv(x[1:], 0) if group.rank else group.send(x, last)
        check_ring(group, kit, [MEDIUM])


@pytest.mark.size(2)
def test_a_mismatch_in_an_exchange_that_has_often_matched(comm, group, kit):
    x, out = kit.put(payload(group.rank, SMALL)), blank(kit, SMALL)
    if group.rank < 2:
        peer = 1 - group.rank
        for _ in range(10):
            group.exchange([(x, peer)], [(out, peer)])
        kit.write(out, -1)
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            group.exchange([(x[1:] if group.rank else x, peer)], [(out, peer)])
            group.recv(out, peer, tag=1)  # the sender may hear of it only here
        check(kit, out, 0) if group.rank else check_blank(kit, out)
    meet(comm)
    check_ring(group, kit)


def refuse(comm, group, kit):
    """Collective. Rank 1 makes a receive that does not fit the message from rank 0."""
    meet(comm)  # or the send itself might hear of it
    if group.rank == 1:
        with pytest.raises(mgs.MismatchError, match="rank 0"):
            group.irecv(blank(kit, 1), None).wait()
    meet(comm)


@pytest.mark.size(2)
@pytest.mark.parametrize("where", ["its request", "a send", "a collective"])
def test_the_sender_hears_of_a_mismatch_once(comm, group, kit, where):
    x, total = kit.put(payload(group.rank, SMALL, 1)), blank(kit, 1)
    group.barrier()
    if group.rank == 0:
        request = group.isend(x, 1) if where == "its request" else group.send(x, 1)
    refuse(comm, group, kit)
    calls = {
        "its request": lambda: request.wait(),
        "a send": lambda: group.send(x, 1),
        "a collective": lambda: group.allreduce(total, out=total),
    }
    if group.rank == 0:
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            calls[where]()
    elif where == "a collective":
        calls[where]()
    assert kit.get(total) == (-group.size if where == "a collective" else -1)
    check_ring(group, kit)  # which a second message from rank 0 would spoil


@pytest.mark.size(2)
def test_the_sender_hears_of_a_mismatch_at_the_latest_from_close(comm):
    group = mgs.Group(timeout=60)
    if group.rank == 0:
        group.send(payload(0, SMALL), 1)
    refuse(comm, group, NUMPY)
    if group.rank == 0:
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            group.close()
    group.close()


@pytest.mark.size(2)
def test_the_other_messages_of_a_mismatched_exchange_are_delivered(comm, group, kit):
    outs = [blank(kit, length) for length in (SMALL, SMALL + 1, MEDIUM)]
    if group.rank == 0:
        sends = [(kit.put(payload(0, length, number)), 1) for number, length in enumerate((SMALL, SMALL, MEDIUM))]
        group.exchange(sends, [])
    meet(comm)
    if group.rank == 1:
        with pytest.raises(mgs.MismatchError):
            group.exchange([(kit.put(payload(1, SMALL)), 0)], [(out, 0) for out in outs])
        check(kit, outs[0], 0, 0)
        check_blank(kit, outs[1])
        check(kit, outs[2], 0, 2)
    meet(comm)
    if group.rank == 0:
        with pytest.raises(mgs.MismatchError):
            group.recv(outs[0], 1)
        check_blank(kit, outs[0])
        check(kit, group.recv(outs[0], 1), 1)


def test_a_mismatch_with_oneself_drops_the_message(kit):
    with pytest.raises(mgs.MismatchError), mgs.Group(timeout=60) as group:
        out = blank(kit, 1)
        group.sendrecv(blank(kit, 2), group.rank, source=group.rank, out=out)
    check_blank(kit, out)


@pytest.mark.size(2)
@pytest.mark.parametrize("call", ["isend", "irecv", "start"])
def test_a_dropped_request_completes_and_is_reported(caplog, kit, call):
    group = mgs.Group(timeout=60)
    x, last = kit.put(payload(group.rank, MEDIUM)), group.size - 1
    sender, receiver = (0, last) if call == "isend" else (last, 0)
    if group.rank == 0:
        group.start("bcast", x, out=x, root=last) if call == "start" else getattr(group, call)(x, last)
        gc.collect()
    elif call == "start":
        group.bcast(x, out=x, root=last)
    elif group.rank == last:
        group.recv(x, 0) if call == "isend" else group.send(x, 0)
    if group.rank == sender:
        group.send(np.ones(1), receiver)
    elif group.rank == receiver:
        group.recv(np.ones(1), sender)
    group.barrier()
    if group.rank == 0:
        with pytest.raises(mgs.Error, match="request"):
            group.close()
        assert logged(caplog, "dropped")
    group.close()
    if group.rank == receiver:
        check(kit, x, sender)


@pytest.mark.parametrize("call", ["isend", "irecv", "start"])
def test_a_request_that_is_open_at_close(kit, call):
    group, x = mgs.Group(timeout=60), blank(kit, SMALL)
    if call == "start":
        request = group.start("allreduce", x)
    elif group.rank == 0:
        request = getattr(group, call)(x, group.size - 1)
    if call == "isend" and group.rank == group.size - 1:
        group.recv(blank(kit, SMALL), 0)
    if group.rank == 0:
        with pytest.raises(mgs.Error, match="request"):
            group.close()
    elif call == "start":
        assert (kit.get(request.wait()) == -group.size).all()
    group.close()
    if group.rank == 0 and call == "irecv":
        with pytest.raises(mgs.Error, match="closed"):
            request.wait()
    check_blank(kit, x)


@pytest.mark.one_node
@pytest.mark.parametrize("late", ["sender", "receiver"])
def test_a_message_that_nobody_received(kit, late):
    group = mgs.Group(timeout=60)
    last = group.size - 1
    time.sleep(0.05 * (group.rank == (0 if late == "sender" else last)))
    if group.rank == 0:
        group.send(blank(kit, MEDIUM), last, tag=77)
    if group.rank in (0, last):
        with pytest.raises(mgs.MismatchError, match="77") as caught:
            group.close()
        assert f"rank {last - group.rank}" in str(caught.value)
    group.close()


@pytest.mark.size(2)
def test_a_message_is_delivered_after_its_sender_has_come_to_close(kit):
    with mgs.Group(timeout=60) as group:
        if group.rank == 0:
            for length in (SMALL, LARGE):
                group.send(kit.put(payload(0, length)), group.size - 1)
        elif group.rank == group.size - 1:
            time.sleep(0.2)
            for length in (SMALL, LARGE):
                check(kit, group.recv(blank(kit, length), 0), 0)


#: Calls of rank 0 that need rank 1, in a Group whose buffer has been shrunk.
WAITS = {
    "recv": lambda group, x: group.recv(x, 1),
    "send": lambda group, x: group.send(x, 1),
    "exchange": lambda group, x: group.exchange([(x[:1], 1)], [(x[1:], 1)]),
    "irecv": lambda group, x: group.irecv(x, 1).wait(),
    "start": lambda group, x: group.start("allreduce", x).wait(),
}


@few_worlds
@pytest.mark.parametrize("call", WAITS)
def test_a_late_peer_is_named_at_the_deadline(comm, world, monkeypatch, call):
    messages.shrink(monkeypatch)
    group, kit = mgs.Group(timeout=60), kits.by_name("cupy" if world.placement else "numpy")
    x = group.allreduce(blank(kit, MEDIUM))
    kit.synchronize()
    meet(comm)
    if group.rank == 0:
        mishaps.shorten(group, 0.2)
        with pytest.raises(mgs.TimeoutError, match=r"after 0.2 s, .* waiting for ranks? 1"):
            WAITS[call](group, x)
    meet(comm)
    with pytest.raises(mgs.TimeoutError):
        group.send(x[:1], 0)
    group.close()


@pytest.mark.several_nodes
def test_a_late_peer_on_another_node_is_named_too(comm):
    group, last = mgs.Group(timeout=60), comm.size - 1
    check_ring(group, NUMPY)
    meet(comm)
    mishaps.shorten(group, 0.2)
    with pytest.raises(mgs.TimeoutError, match=f"rank {0 if group.rank == last else last}|ranks? 0"):
        group.recv(np.ones(1), 0 if group.rank == last else last)
    meet(comm)
    group.close()


@pytest.mark.gpu
@pytest.mark.one_node
@pytest.mark.size(2)
def test_a_plan_that_waits_for_a_late_peer_is_released(comm, kit):
    group = mgs.Group(timeout=60)
    halo = messages.Halo(group, kit, 4)
    plan = group.plan_exchange(halo.sends, halo.receives)
    plan()
    kit.synchronize()
    meet(comm)
    if group.rank == 0:
        group._membership.control.health.timeout = 0.2
        plan()
        kit.synchronize()
    meet(comm)
    with pytest.raises(mgs.TimeoutError, match=r"queued by rank 0 is waiting for ranks? [1-9]"):
        group.close()


@few_worlds
@pytest.mark.parametrize("call", [*WAITS, "any source"])
def test_a_peer_that_has_closed_is_named(monkeypatch, call):
    messages.shrink(monkeypatch)
    group, x = mgs.Group(timeout=60), np.ones(MEDIUM, "i4")
    if group.rank == 0:
        with pytest.raises(mgs.PeerFailedError, match=r"ranks? [12].* closed"):
            group.recv(x, None) if call == "any source" else WAITS[call](group, x)
        group.close()
    else:
        with pytest.raises((mgs.PeerFailedError, mgs.MismatchError), match="rank 0"):
            group.close()


@pytest.mark.size(3)
def test_any_source_outlasts_a_rank_that_has_closed():
    with mgs.Group(timeout=60) as group:
        if group.rank == 0:
            check(NUMPY, group.recv(blank(NUMPY, SMALL), None), group.size - 1)
        elif group.rank == group.size - 1:
            time.sleep(0.3)
            group.send(payload(group.rank, SMALL), 0)


def receive_from(source):
    return lambda group: group.recv(np.ones(1), source)


def send_too_much(dest):
    return lambda group: group.send(np.ones(MEDIUM), dest)


#: What each rank of a cycle does.
CYCLES = {
    "one rank": [receive_from(0)],
    "a send to oneself": [send_too_much(0)],
    "two receives": [receive_from(1), receive_from(0)],
    "two sends": [send_too_much(1), send_too_much(0)],
    "three ranks": [receive_from(1), lambda group: group.irecv(np.ones(1), 2).wait(), receive_from(0)],
    "any source": [receive_from(None), receive_from(0), receive_from(None)],
    "a barrier": [receive_from(1), mgs.Group.barrier],
    "a started collective": [lambda group: group.start("allreduce", np.ones(1)).wait(), receive_from(0)],
    "a wait": [lambda group: group.wait(1), receive_from(0)],
}


def side_by_side(comm, plays):
    """Collective. Run each function in a thread and on a Group of its own. Return the errors, or None, by name."""
    groups, errors = {name: mgs.Group(timeout=30, device=None) for name in plays}, dict.fromkeys(plays)

    def play(name):
        try:
            plays[name](groups[name])
        except mgs.Error as error:
            errors[name] = error

    threads = [threading.Thread(target=play, args=[name]) for name in plays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    meet(comm)
    for name, group in groups.items():
        try:
            group.close()
        except mgs.Error as error:
            errors[name] = errors[name] or error
    return errors


@pytest.mark.worlds("host-3", "real-3")
def test_every_rank_of_a_cycle_is_named_long_before_the_deadline(comm, monkeypatch):
    messages.shrink(monkeypatch)
    plays = {name: parts[comm.rank] if comm.rank < len(parts) else id for name, parts in CYCLES.items()}
    start = time.monotonic()
    errors = side_by_side(comm, plays)
    assert time.monotonic() - start < 20
    for name, parts in CYCLES.items():
        assert isinstance(errors[name], mgs.TimeoutError) and "deadlock" in str(errors[name]), f"{name}: {errors[name]}"
        assert set(re.findall(r"rank (\d)", str(errors[name]))) >= set(map(str, range(len(parts)))), str(errors[name])


@pytest.mark.worlds("sliced-3", "real-3", "real-mps-4")
def test_a_slow_rank_and_a_long_kernel_are_no_deadlock(comm, monkeypatch):
    """On one Group rank 1 is in no call. On the other it is in one, and its message is behind a kernel."""
    monkeypatch.setattr(cycles, "PATIENCE", 0.05)
    kit, seconds, answers = kits.by_name("cupy"), 0.8, []

    def behind_a_slow_rank(group):
        time.sleep(seconds * (group.rank == 1))
        if group.rank == 1:
            group.send(np.ones(1), 0)
        elif group.rank == 0:
            group.recv(np.ones(1), None)
        else:
            group.recv(np.ones(1), 0)
        for rank in range(2, group.size) if group.rank == 0 else ():
            group.send(np.ones(1), rank)
        answers.append(group.allreduce(np.ones(1)))

    with mgs.Group(timeout=60) as group, mgs.Group(timeout=60, device=None) as other:
        check_ring(group, kit)
        x, thread = kit.put(payload(1, SMALL)), threading.Thread(target=behind_a_slow_rank, args=[other])
        thread.start()
        if group.rank == 1:
            kit.delay(seconds)
            group.send(x, 0)
            check(NUMPY, group.recv(blank(NUMPY, SMALL), 0), 1)
        elif group.rank == 0:
            group.send(group.recv(blank(NUMPY, SMALL), 1), 1)
        group.barrier()
        thread.join()
    assert answers == [comm.size]
