"""A Group that fails while every rank lives on: what is raised where, and what is left afterwards."""

import threading
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import shutdown, waiting
from tests.support import mishaps
from tests.support.mishaps import LARGE, SMALL, Workload

pytestmark = [
    pytest.mark.one_node,
    pytest.mark.size(2),
    pytest.mark.worlds("host-3", "sliced-3", "mps-2", "uneven-3", "real-2", "real-mps-2"),
    pytest.mark.once,
]
#: The calls whose work may wait for work that is not queued yet.
ON_GPU = [
    ("ordinary", "kernel", SMALL),
    ("plan", "stream", SMALL),
    ("plan", "kernel", LARGE),
    ("graph", "stream", LARGE),
    ("graph", "kernel", SMALL),
]


class Bug(Exception):
    pass


def fail():
    raise Bug("of the user's")


def meet(comm):
    """Unlike a barrier, this lets a rank's other threads have the CPU."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.005)


def logged(caplog, text):
    deadline = time.monotonic() + 20
    while text not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.02)
    return text in caplog.text


def test_a_late_rank_is_named_in_a_warning_and_the_call_goes_on(comm, caplog, monkeypatch):
    with mgs.Group(timeout=60) as group:
        monkeypatch.setattr(waiting, "WARN_AFTER", 0.2)
        if group.rank == 1:
            time.sleep(1.5)
        assert group.allreduce(np.ones(1)) == group.size
    warnings = comm.allgather(caplog.text)
    assert any("is waiting for rank 1 to make the call" in text for text in warnings)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", ["stream", "kernel"])
def test_queued_work_warns_too(comm, caplog, monkeypatch, wait):
    with mgs.Group(timeout=60, wait=wait) as group:
        work = Workload(group, "plan")
        monkeypatch.setattr(waiting, "WARN_AFTER", 0.2)
        work.kit.write(work.out, 0)
        if group.rank != 1:
            work.call()
        assert group.rank != 0 or logged(caplog, "work queued by rank 0 is waiting for rank")
        meet(comm)
        if group.rank == 1:
            work.call()
        assert (work.kit.get(work.out) == group.size).all()


@pytest.mark.parametrize("call", ["barrier", "share", "plan", "split", "trim", "wait", "close"])
def test_every_wait_has_the_deadline(comm, call):
    group, late = mgs.Group(timeout=60), comm.size - 1
    arguments = {"share": [group.empty(1, "u1", memory="host")], "plan": ["bcast", np.ones(1)], "split": [0]}
    group.barrier()
    mishaps.shorten(group, 0.3)
    if group.rank != late:
        with pytest.raises(TimeoutError, match=rf"after 0.3 s, .* waiting for ranks? (\d, )?{late}") as caught:
            getattr(group, call)(*{**arguments, "wait": [late]}.get(call, []))
        assert isinstance(caught.value, mgs.TimeoutError)
        group.close()  # waits for nobody
    meet(comm)
    if group.rank == late:
        with pytest.raises(mgs.TimeoutError):
            group.barrier()
        group.close()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "wait", "length"), ON_GPU)
@pytest.mark.parametrize(("mishap", "victim"), [("is late", 0), ("is late", 1), ("raises", 1)])
def test_queued_work_is_released(comm, caplog, monkeypatch, kind, wait, length, mishap, victim):
    group = mgs.Group(timeout=60, wait=wait)
    work = Workload(group, kind, length)
    error, text = (mgs.PeerFailedError, "rank 1 raised Bug")
    if mishap == "is late":
        error, text = mgs.TimeoutError, "work queued by rank .* is waiting for rank"
        group._membership.control.health.timeout = 0.3

    def go_wrong():
        meet(comm)  # the others have queued their work
        if mishap == "is late":
            meet(comm)  # and it has ended
        fail()

    if group.rank == victim:
        exit_statuses = []
        monkeypatch.setattr(shutdown, "fail_at_exit", exit_statuses.append)
        with pytest.raises(Bug), group:
            if kind in mishaps.QUEUED:
                go_wrong()
            mishaps.inside_next_call(group, go_wrong)
            work.call()
        assert exit_statuses or (mishap == "raises" and kind in mishaps.QUEUED)  # then nothing of its own was cancelled
        return
    work.call()
    for _ in range(20 if kind == "graph" else 0):  # each of these needs a release of its own
        work.call()
    meet(comm)
    work.kit.synchronize()
    assert logged(caplog, f"Results still pending on rank {group.rank} are not valid")
    if mishap == "is late":
        meet(comm)
    with pytest.raises(error, match=text):
        work.plan() if kind in mishaps.QUEUED else work.call()
    group.close()


@pytest.mark.gpu
def test_a_stream_that_waits_for_a_notify_is_released(comm, gpu_kit):
    group = mgs.Group(timeout=60)
    group.fence()
    if group.rank == 1:
        gpu_kit.delay(2)
        group.notify(0)
    elif group.rank == 0:
        group._membership.control.health.timeout = 0.2
        group.wait(1)
        gpu_kit.synchronize()
    meet(comm)
    with pytest.raises(mgs.TimeoutError, match="queued by rank 0 is waiting for rank 1"):
        group.close()


@pytest.mark.parametrize("kind", ["host", pytest.param("plan", marks=pytest.mark.gpu)])
def test_a_rank_closes_while_the_others_call(kind):
    group = mgs.Group(timeout=60)
    work = Workload(group, kind)
    with pytest.raises(mgs.PeerFailedError, match="rank 1 closed the Group while"), group:
        if group.rank != 1:
            work.call()


@pytest.mark.gpu
@pytest.mark.size(3)
def test_ranks_that_raise_with_their_work_finished_have_lost_nothing(comm, caplog):
    group = mgs.Group(timeout=60)
    work = Workload(group, "ordinary")
    work.call()
    work.kit.synchronize()
    meet(comm)
    with pytest.raises(Bug if comm.rank else mgs.PeerFailedError), group:
        fail() if comm.rank else group.barrier()
    assert "the Group was left by" not in caplog.text


def test_a_failure_leaves_other_groups_working(comm, group):
    doomed = mgs.Group(timeout=60)
    with pytest.raises(Bug if comm.rank == 0 else mgs.PeerFailedError, match="of the user's"), doomed:
        fail() if comm.rank == 0 else doomed.barrier()
    assert group.allreduce(np.ones(1)) == comm.size


def test_a_second_thread_is_refused_and_the_first_goes_on(comm, group):
    results = []
    if comm.rank == 0:
        first = threading.Thread(target=lambda: results.append(group.allreduce(np.ones(1))))
        steps = group._membership.control.steps
        first.start()
        while group._membership.control.steps == steps:
            time.sleep(0.005)
        for call in (group.barrier, group.trim, group.close, lambda: group.notify(1)):
            with pytest.raises(mgs.Error, match="another thread is in a call on this Group"):
                call()
    meet(comm)
    if comm.rank == 0:
        first.join()
    else:
        results.append(group.allreduce(np.ones(1)))
    assert results == [comm.size]


def test_threads_may_take_turns_or_have_a_group_each(kit, comm):
    groups, sums = [mgs.Group(timeout=60) for _ in range(2)], []

    def work(group, value):
        if group.device:
            group.device.use()
        with kit.use(kit.new_stream()):
            x = kit.put(np.full(LARGE, value, np.float32))
            sums.extend((kit.get(group.allreduce(x)) == value * comm.size).all() for _ in range(5))

    # On a GPU, overlapping Groups must be called in one order.
    for together in [[0], [1], [0]] if kit.on_gpu else [[0, 1], [0]]:
        threads = [threading.Thread(target=work, args=(groups[i], i + 1)) for i in together]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sums == [True] * 15
    for group in groups:
        group.close()
