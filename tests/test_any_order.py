"""Correct programs that must finish, in whatever order the ranks' threads come to queue their work."""

import contextlib
import itertools
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare import seam
from mpigpushare.node import waiting
from tests.support import queues
from tests.support.messages import blank, check, neighbours, payload

pytestmark = pytest.mark.quick(1)
SMALL, MEDIUM = 1000, 1 << 16  # elements of int32
BESIDE_KERNELS = 1 << 20  # a started collective of this length may run on a stream of the library's
BEYOND_THE_BUFFER = 25 << 20
LATE = 0.3


def fill(kit, x, group, step):
    kit.write(x, step + group.rank)


def check_sum(kit, found, group, step):
    np.testing.assert_array_equal(kit.get(found), sum(step + rank for rank in range(group.size)))


def start_on_each_group(count):
    with queues.groups(count) as (kit, *groups):
        pace = random.Random(groups[0].rank)
        for length, steps in ((SMALL, 60 // count), (BESIDE_KERNELS, 4 + 12 // count)):
            arrays = [blank(kit, length) for _ in groups]
            for step in range(steps):
                for number, (group, x) in enumerate(zip(groups, arrays, strict=True)):
                    fill(kit, x, group, step + number)
                kit.delay(0.005)
                time.sleep(pace.choice([0, 0.005]))
                requests = [group.start("allreduce", x, out=x) for group, x in zip(groups, arrays, strict=True)]
                time.sleep(pace.choice([0, 0.002, 0.02]))  # the library's threads have the requests to themselves
                results = [request.wait() for request in requests]
                for number, (group, result) in enumerate(zip(groups, results, strict=True)):
                    check_sum(kit, result, group, step + number)


@pytest.mark.parametrize(("count", "hardware_queues"), [(2, 1), (3, 8), (3, 1), (12, 8)])
@pytest.mark.parametrize("placement", queues.PLACEMENTS)
def test_collectives_started_on_several_groups(gpu_node, placement, count, hardware_queues):
    queues.run(start_on_each_group, count, node=gpu_node, placement=placement, queues=hardware_queues)


def call_from_a_thread(kit, group, number):
    group.device.use()
    pace, (before, after) = random.Random(f"{group.rank} {number}"), neighbours(group)
    with kit.new_stream():
        x, total, received = (blank(kit, MEDIUM) for _ in range(3))
        for step in range(40):
            fill(kit, x, group, step)
            time.sleep(pace.choice([0, 0, 0.002]))
            if step % 3:
                group.allreduce(x, out=total)
            else:
                request = group.start("allreduce", x, out=total)
                time.sleep(pace.choice([0, 0.002]))
                request.wait()
            group.exchange([(x, after)], [(received, before)])
            if pace.random() < 0.1:
                kit.xp.empty(1 << 20)
                kit.free_cache()
            if pace.random() < 0.3 or step == 39:
                check_sum(kit, total, group, step)
                np.testing.assert_array_equal(kit.get(received), step + before)


def threads_with_a_group_each():
    with queues.groups(3) as (kit, *groups), ThreadPoolExecutor(len(groups)) as pool:
        list(pool.map(call_from_a_thread, [kit] * len(groups), groups, range(len(groups))))


@pytest.mark.parametrize("hardware_queues", [1, 8])
@pytest.mark.parametrize("placement", queues.PLACEMENTS)
def test_threads_with_a_group_each(gpu_node, placement, hardware_queues):
    queues.run(threads_with_a_group_each, node=gpu_node, placement=placement, queues=hardware_queues)


def open_request(kit, group, kind):
    """Prepare what rank 0 opens by `kind`. Return a function that opens this rank's side, and a check of its array."""
    if kind == "start":
        x = blank(kit, BESIDE_KERNELS)
        fill(kit, x, group, 1)
        return lambda: group.start("allreduce", x, out=x), lambda: check_sum(kit, x, group, 1)
    sender = int(kind == "irecv")
    x = kit.put(payload(sender, BEYOND_THE_BUFFER)) if group.rank == sender else blank(kit, BEYOND_THE_BUFFER)
    call = group.isend if group.rank == sender else group.irecv
    return lambda: call(x, 1 - group.rank), lambda: check(kit, x, sender)


def warm_up(kit, group):
    """Make the first calls, which may wait for the other rank in order to set something up."""
    x, peer = blank(kit, BESIDE_KERNELS), 1 - group.rank
    for _ in range(3):
        group.start("allreduce", x, out=x).wait()
        group.sendrecv(x, peer, source=peer)
    kit.synchronize()


def plan_beside_a_request(kind):
    """Rank 1 comes late, and calls the plan only once its request is complete."""
    with queues.groups(2) as (kit, group, other), kit.new_stream():
        owner, peer = other if kind == "start" else group, 1 - group.rank
        x, y = blank(kit, SMALL), blank(kit, SMALL)
        fill(kit, x, group, 5)
        warm_up(kit, group)
        with owner.plan("allreduce", x, out=y) as total, owner.plan_exchange([(x, peer)], [(y, peer)]) as swap:
            for plan, expected in ((total, 11), (swap, 5 + peer)):
                begin, check_request = open_request(kit, group, kind)
                plan()
                kit.write(y, 0)
                kit.synchronize()
                group.barrier()
                time.sleep(LATE * group.rank)
                request = begin()
                if group.rank:
                    request.wait()
                    kit.synchronize()
                plan()
                found = kit.get(y)
                request.wait()
                group.barrier()
                np.testing.assert_array_equal(found, expected)
                check_request()


@pytest.mark.parametrize("hardware_queues", [1, 8])
@pytest.mark.parametrize("kind", ["isend", "irecv", "start"])
@pytest.mark.parametrize("placement", queues.PLACEMENTS)
def test_reading_a_plans_result_while_a_request_is_open(gpu_node, placement, kind, hardware_queues):
    queues.run(plan_beside_a_request, kind, node=gpu_node, placement=placement, queues=hardware_queues)


def reduce_objects_beside_a_request(library, kind):
    from mpi4py import MPI

    with queues.groups(1, library) as (kit, group):
        warm_up(kit, group)
        begin, check_request = open_request(kit, group, kind)
        group.barrier()
        time.sleep(LATE * group.rank)
        request = begin()
        if group.rank:
            request.wait()
        assert MPI.COMM_WORLD.allreduce(1) == group.size
        request.wait()
        check_request()


@pytest.mark.parametrize("kind", ["isend", "irecv", "start"])
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_a_request_is_open_during_the_first_reduction_of_objects(gpu_node, library, kind):
    """mpi4py 4.1 holds the GIL there while it waits for the other ranks."""
    queues.run(reduce_objects_beside_a_request, library, kind, node=gpu_node if library == "cupy" else None)


def call_from_a_signal_handler(library, started):
    """Rank 1 joins the outer call only when rank 0's handler has ended."""
    from mpi4py import MPI

    with queues.groups(1, library) as (kit, group):
        x, refusals = blank(kit, SMALL), []

        def handler(*_):
            began = time.monotonic()
            with pytest.raises(mgs.Error):
                group.allreduce(np.ones(1))
            refusals.append(time.monotonic() - began)
            MPI.COMM_WORLD.send(None, 1)

        warm_up(kit, group)
        fill(kit, x, group, 1)
        if group.rank:
            MPI.COMM_WORLD.recv(source=0)
        else:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, LATE)
        check_sum(kit, group.start("allreduce", x).wait() if started else group.allreduce(x), group, 1)
        check_sum(kit, group.allreduce(x), group, 1)
        assert [seconds < 1 for seconds in refusals] == [True] * (group.rank == 0)


@pytest.mark.parametrize("started", [False, True], ids=["blocking", "started"])
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_a_signal_handlers_call_is_refused_at_once_and_the_outer_call_goes_on(gpu_node, library, started):
    queues.run(call_from_a_signal_handler, library, started, node=gpu_node if library == "cupy" else None)


def close_from_a_signal_handler(length, started):
    """Rank 1 makes the outer call during rank 0's handler, so nothing is left for rank 0's to wait for."""
    from mpi4py import MPI

    with queues.groups(1, "numpy") as (kit, group):
        x = blank(kit, length)

        def allreduce(step):
            fill(kit, x, group, step)
            check_sum(kit, group.start("allreduce", x).wait() if started else group.allreduce(x), group, step)

        def handler(*_):
            MPI.COMM_WORLD.sendrecv(None, 1, source=1)
            group.close()

        allreduce(1)
        if group.rank:
            MPI.COMM_WORLD.recv(source=0)
            allreduce(2)
            MPI.COMM_WORLD.send(None, 0)
        else:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, LATE)
            with contextlib.suppress(mgs.Error):
                allreduce(2)
        with pytest.raises(mgs.Error, match="closed from within one of its own calls"):
            allreduce(3)


@pytest.mark.parametrize("started", [False, True], ids=["blocking", "started"])
@pytest.mark.parametrize("length", [SMALL, MEDIUM])
def test_a_call_whose_group_a_signal_handler_closes_raises_or_is_right(length, started):
    queues.run(close_from_a_signal_handler, length, started, node=None)


def look_as_a_call_ends(name):
    """The progress thread ends rank 0's call at each point in turn at which the look can lose the GIL."""
    with queues.groups(1, "numpy") as (kit, group):
        x, queue = blank(kit, SMALL), group._engine.queue
        look = {"has_met": seam.has_met, "awaited": seam.awaited, "catch_up": lambda *_: queue.catch_up()}[name]

        def look_with_a_stop(request, stop):
            points = itertools.count()

            def profile(frame, event, _):
                code = (frame.f_back if event in ("call", "return") else frame).f_code
                if code.co_name == name and next(points) == stop:
                    waiting.until(lambda: seam.is_done(request), queues.TIMEOUT)

            sys.setprofile(profile)
            try:
                look(group, request)
            finally:
                sys.setprofile(None)
            return next(points) > stop

        has_stopped = []
        for stop in range(20):
            fill(kit, x, group, stop)
            group.barrier()
            time.sleep(0.02 * group.rank)
            request = group.start("allreduce", x)
            if group.rank == 0:
                has_stopped.append(look_with_a_stop(request, stop))
            check_sum(kit, request.wait(), group, stop)
        assert group.rank or (any(has_stopped) and not has_stopped[-1])


@pytest.mark.parametrize("name", ["has_met", "awaited", "catch_up"])
def test_a_call_may_end_at_any_point_of_a_look_that_takes_no_lock(name):
    queues.run(look_as_a_call_ends, name, node=None)
