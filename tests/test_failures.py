"""A rank raises, exits, sleeps or is killed: the others name it, no work is left waiting, and the job fails.

Nothing here runs under `python -m mpi4py`, and the launcher is not told of a kill.
"""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare import lifecycle
from tests.simnode import Node
from tests.support import jobs, kits, mishaps
from tests.support.mishaps import Reports

pytestmark = pytest.mark.quick(1)
CAUSES = {
    "raises": ("PeerFailedError", "rank {} raised RuntimeError: a bug of the user's"),
    "exits": ("PeerFailedError", "rank {} exited"),
    "is killed": ("PeerFailedError", "rank {} on "),
    "sleeps": ("TimeoutError", "waiting for rank {}"),
}


def play(folder, mishap, moment, kind, wait="auto", victim=1, ranks=3, timeout=None, **options):
    """Return the result, and the reports of the victim and of the others."""
    timeout = timeout or (2 if mishap == "sleeps" else None)
    arguments = str(folder), mishap, moment, kind, wait, victim, timeout
    result = jobs.call(mishaps.play, *arguments, ranks=ranks, abort=False, **options)
    reports = Reports(folder).read()
    assert result.returncode != 0, str(result)
    assert len(reports) == ranks, f"{reports}\n{result}"
    return result, reports.pop(victim), reports


def check(folder, mishap, moment, kind, wait="auto", victim=1, **options):
    result, cause, reports = play(folder, mishap, moment, kind, wait, victim, **options)
    error, text = CAUSES[mishap]
    for report in reports.values():
        assert report["kind"] == error and text.format(victim) in report["message"], f"{reports}\n{result}"
        assert ("died" in report["message"]) == (mishap == "is killed")
        # The Group's timeout is 600 s. Machines without a GPU may be busy with other tests.
        assert mishap == "sleeps" or report["time"] - cause["time"] < (2 if options.get("node") is jobs.REAL else 15)
    return result, reports


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("mishap", "moment"),
    [
        (mishap, moment)
        for mishap in CAUSES
        for moment in ("before", "in", "after")
        if mishap != "exits" or moment == "before"  # in a call it is an exception, and after the last it is right
    ],
)
def test_on_host_arrays(tmp_path, mishap, moment):
    _, reports = check(tmp_path, mishap, moment, "host")
    assert {report["stage"] for report in reports.values()} == {"close" if moment == "after" else "call"}


def _case(*values, on_gpu=False):
    return pytest.param(*values, marks=[] if on_gpu else [pytest.mark.simulated])


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("mishap", "kind", "wait", "victim"),
    [
        _case("is killed", "ordinary", "stream", 1, on_gpu=True),
        _case("is killed", "graph", "stream", 0, on_gpu=True),  # the executor
        _case("is killed", "plan", "kernel", 1, on_gpu=True),
        _case("is killed", "ordinary", "kernel", 0),
        _case("is killed", "fence", "stream", 2),
        _case("raises", "ordinary", "kernel", 2),
        _case("raises", "plan", "stream", 0, on_gpu=True),
        _case("exits", "graph", "kernel", 1, on_gpu=True),
        _case("exits", "plan", "stream", 2),
        _case("sleeps", "graph", "stream", 1),
        _case("sleeps", "ordinary", "kernel", 0),
    ],
)
def test_after_work_is_queued(tmp_path, gpu_node, mishap, kind, wait, victim):
    moment, ranks = "before" if kind in mishaps.QUEUED else "in", 2 if gpu_node is jobs.REAL else 3
    result, reports = check(tmp_path, mishap, moment, kind, wait, victim, node=gpu_node, ranks=ranks)
    if mishap == "sleeps":  # a quicker failure may be seen before anything is queued
        assert {report["stage"] for report in reports.values()} == {"close"}  # the user's synchronize returned
        assert "Results still pending on rank" in result.stderr, str(result)


@pytest.mark.simulated
def test_a_kill_with_a_gpu_for_each_rank(tmp_path):
    check(tmp_path, "is killed", "before", "graph", node=Node(gpus=3))


@pytest.mark.simulated
def test_a_rank_that_skips_its_exit_handlers_has_died(tmp_path):
    _, _, reports = play(tmp_path, "vanishes", "before", "host", ranks=2)
    assert "rank 1 on " in reports[0]["message"] and "died" in reports[0]["message"]


@pytest.mark.quick(0)
@pytest.mark.simulated
@pytest.mark.parametrize(("mishap", "kind"), [("raises", "ordinary"), ("sleeps", "host")])
def test_across_nodes_neighbours_name_it_and_the_deadline_holds(tmp_path, mishap, kind):
    node = Node(gpus=2) if kind == "ordinary" else None
    result, _, reports = play(tmp_path, mishap, "before", kind, hosts=(2, 1), node=node, timeout=4)
    error, text = CAUSES[mishap]
    assert reports[0]["kind"] == error and text.format(1) in reports[0]["message"], f"{reports}\n{result}"
    assert reports[2]["kind"] == "TimeoutError" and "after 4 s, rank 2 is waiting in MPI" in reports[2]["message"]


@pytest.mark.quick(0)
@pytest.mark.simulated
def test_a_kill_across_nodes_ends_the_job(tmp_path):
    arguments = str(tmp_path), "is killed", "before", "host", "auto", 1, 4
    result = jobs.call(mishaps.play, *arguments, ranks=3, hosts=(2, 1), abort=False)
    reports = Reports(tmp_path).read()
    assert result.returncode != 0 and 1 in reports, str(result)
    # Open MPI ends the job by itself when a socket to another node closes, and may be first.
    assert "Socket closed" in result.stderr or "rank 1 on " in reports[0]["message"], str(result)


def stop_the_executor(folder):
    group = mgs.Group(wait="stream")
    work = mishaps.Workload(group, "plan")
    pids = group.allgather(np.array(os.getpid()))
    mishaps.shorten(group, 2)
    if group.rank == 0:
        group._membership.control.health.timeout = None
        work.call()
        time.sleep(0.5)  # its stream sets its flag
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    while "stopped" not in Path(f"/proc/{pids[0]}/status").read_text():
        time.sleep(0.02)
    work.call()
    work.kit.synchronize()
    os.kill(pids[0], signal.SIGCONT)
    with pytest.raises(mgs.TimeoutError, match="queued by rank 1 is waiting for rank 0"):
        group.close()
    Reports(folder).write(1)


@pytest.mark.simulated
def test_an_executor_that_stops_once_every_rank_is_ready(tmp_path):
    result = jobs.call(stop_the_executor, str(tmp_path), ranks=2, node=Node(), abort=False)
    assert 1 in Reports(tmp_path).read(), str(result)


def be_interrupted(folder, place):
    from mpi4py import MPI

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if MPI.COMM_WORLD.rank and place == "making":
        time.sleep(600)
    if place != "making":
        group = mgs.Group(timeout=None)
        work = mishaps.Workload(group, "plan" if place == "draining" else "host")
    if MPI.COMM_WORLD.rank:
        time.sleep(600)
    waits = {
        "making": mgs.Group,
        "call": lambda: work.call(),
        "notify": lambda: group.wait(1),
        "closing": lambda: group.close(),
        "draining": lambda: (work.call(), group.close()),
    }
    Reports(folder).write(0, pid=os.getpid())
    try:
        waits[place]()
    except KeyboardInterrupt:
        Reports(folder).write(1)
        raise


@pytest.mark.parametrize(
    ("place", "hosts"),
    [
        *(_case(place, None) for place in ("making", "call", "notify", "closing")),
        _case("call", (1, 1)),
        _case("draining", None, on_gpu=True),
    ],
)
def test_ctrl_c_interrupts_any_wait(tmp_path, gpu_node, place, hosts):
    code = f"import {__name__}; {__name__}.be_interrupted({str(tmp_path)!r}, {place!r})"
    with jobs.start("-c", code, ranks=2, hosts=hosts, node=gpu_node if place == "draining" else None) as job:
        pid = Reports(tmp_path).await_count(1)[0]["pid"]
        time.sleep(0.5)
        os.kill(pid, signal.SIGINT)
        result = job.wait(60)
    assert result.returncode != 0 and len(Reports(tmp_path).read()) == 2, str(result)


@jobs.in_job(ranks=2)
def test_ctrl_c_in_the_wait_for_the_progress_thread_fails_the_group_like_any_other():
    group, is_held, may_release = mgs.Group(timeout=60), threading.Event(), threading.Event()

    def hold():
        with group._engine.worker.lock:
            is_held.set()
            may_release.wait()

    if group.rank == 0:
        threading.Thread(target=hold).start()
        is_held.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            group.barrier()
        may_release.set()
    with pytest.raises(mgs.PeerFailedError, match="rank 0 raised KeyboardInterrupt"):
        group.barrier()
    group.close()


def leave_with_work_queued(how):
    end = lifecycle.Life._end

    def end_after_the_watchdog_has_looked(life):
        time.sleep(0.3)
        end(life)

    lifecycle.Life._end = end_after_the_watchdog_has_looked

    def steps():
        with mgs.Group(timeout=60) as group:
            group.device.use()
            work = mishaps.Workload(group, "ordinary")
            work.kit.write(work.out, 0)
            work.kit.delay(1 + group.rank)
            work.call()
            try:
                yield group, work
            finally:
                group.barrier()

    generator = steps()
    group, work = next(generator)
    if how == "break":
        generator.close()
    elif how == "all raise" or group.rank == 0:
        with pytest.raises(KeyError) as caught:
            generator.throw(KeyError)
        assert not hasattr(caught.value, "__notes__")
    else:
        with pytest.raises(mgs.PeerFailedError, match="rank 0 raised KeyError"):
            next(generator)
    assert (work.kit.get(work.out) == group.size).all()


@pytest.mark.parametrize("how", ["break", "all raise", "one raises"])
def test_queued_work_finishes_however_the_ranks_leave_the_group(gpu_node, how):
    assert not jobs.call(leave_with_work_queued, how, ranks=2, node=gpu_node).check().stderr


def raise_ahead_of_a_plans_other_ranks():
    from mpi4py import MPI

    group = mgs.Group(timeout=60)
    group.device.use()
    work = mishaps.Workload(group, "plan")
    if group.rank == 0:
        with pytest.raises(KeyError) as caught, group:
            work.call()
            raise KeyError
        print(*caught.value.__notes__, flush=True)
    MPI.COMM_WORLD.Barrier()
    if group.rank:
        with pytest.raises(mgs.PeerFailedError, match="rank 0 raised KeyError"):
            group.close()


def test_a_handled_exception_that_cancels_queued_work_is_not_silent(gpu_node):
    result = jobs.call(raise_ahead_of_a_plans_other_ranks, ranks=2, node=gpu_node, abort=False)
    assert result.returncode != 0 and "Traceback" not in result.stderr, str(result)
    assert all("still pending on rank 0 are not valid" in each for each in (result.stdout, result.stderr)), str(result)


def raise_together_in_nested_groups():
    from mpi4py import MPI

    with pytest.raises(KeyError), mgs.Group(timeout=60) as outer, outer.split(0) as inner:
        outer.device.use()
        mishaps.Workload(inner, "ordinary")
        work = mishaps.Workload(outer, "plan")
        if outer.rank == 0:
            work.call()  # closing the inner Group waits for this, and this for rank 1
        raise KeyError
    print("left", flush=True)
    MPI.COMM_WORLD.Barrier()


def test_ranks_that_raise_together_leave_nested_groups(gpu_node):
    result = jobs.call(raise_together_in_nested_groups, ranks=2, node=gpu_node, abort=False, timeout=50)
    assert result.stdout.count("left") == 2 and "pending on rank 0 are not valid" in result.stderr, str(result)


def raise_together_where_one_has_queued_nothing():
    lifecycle._PATIENCE *= 20  # the machine may be busy
    with pytest.raises(KeyError), mgs.Group(timeout=60) as group:
        group.device.use()
        kits.by_name("cupy").put(np.ones(1))
        if group.rank < 2:
            group.wait(0) if group.rank else group.notify(1)
        group.barrier()
        time.sleep(0.2 * (group.rank < 2))
        raise KeyError


def test_ranks_that_raise_together_need_not_all_have_queued_work(gpu_node):
    assert not jobs.call(raise_together_where_one_has_queued_nothing, ranks=3, node=gpu_node).check().stderr


def be_interrupted_after_gpu_work():
    with mgs.Group(timeout=60) as group:
        group.device.use()
        work = mishaps.Workload(group, "ordinary")
        if group.rank:
            time.sleep(60)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        work.call()


def test_ctrl_c_within_a_call_gives_its_own_status(gpu_node):
    result = jobs.call(be_interrupted_after_gpu_work, ranks=2, node=gpu_node, abort=False)
    assert result.returncode == 130 and "pending on rank 0 are not valid" in result.stderr, str(result)


def fail_in_a_thread():
    with mgs.Group(timeout=60) as group:
        thread = threading.Thread(target=group.allreduce, args=[np.ones(1 + group.rank)])
        thread.start()
        thread.join()


@pytest.mark.simulated
def test_an_error_that_ends_a_thread_fails_the_job():
    result = jobs.call(fail_in_a_thread, ranks=2, abort=False)
    assert result.returncode != 0 and "MismatchError" in result.stderr, str(result)
