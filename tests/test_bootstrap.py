"""Making and splitting a Group: providers, deadlines, Ctrl-C, and the names of ranks."""

import ast
import contextlib
import functools
import itertools
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.errors import Rank, name_ranks
from mpigpushare.node import health, mpi, mpi_bootstrap, process, segment, waiting, watchdog
from mpigpushare.node.bootstrap import Bootstrap
from mpigpushare.sharing import deferred
from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.simulated
LEVELS = ["multiple", "single"]


class Files(Bootstrap):
    """A provider for one node, whose ranks meet in a folder."""

    def __init__(self, folder, rank, world_ranks):
        super().__init__(rank, world_ranks, 60)
        self.folder, self.world_ranks, self.rounds = Path(folder), world_ranks, 0
        self.folder.mkdir(exist_ok=True)

    def allgather(self, data, what):
        self.rounds += 1
        paths = [self.folder / f"{self.rounds}-{rank}" for rank in range(self.size)]
        (draft := paths[self.rank].with_suffix(".draft")).write_bytes(data)
        draft.rename(paths[self.rank])
        self.wait(lambda: all(map(Path.exists, paths)), what)
        return b"".join(map(Path.read_bytes, paths))

    def node(self):
        return self.split([0] * self.size, range(self.size))

    def split(self, colors, keys):
        self.rounds += 1
        ranks = sorted((r for r in range(self.size) if colors[r] == colors[self.rank]), key=keys.__getitem__)
        folder = self.folder / f"{self.rounds}-color-{colors[self.rank]}"
        return Files(folder, ranks.index(self.rank), [self.world_ranks[rank] for rank in ranks])

    def close(self):
        self.rounds = None


def work_without_mpi(folder, rank):
    bootstrap = Files(folder, rank, range(2))
    for length in (0, 900, 1000, 1100, 5000):  # about the room in the first round
        assert bootstrap.gather("x" * length * rank, "test") == ["", "x" * length]
    with mgs.Group(bootstrap, timeout=60) as group, group.split(0, -rank) as reverse:
        assert group.allreduce(np.array([rank + 1])) == 3
        assert reverse.allgather(np.array(rank)).tolist() == [1, 0]
    assert bootstrap.rounds is None
    assert "mpi4py" not in sys.modules


def test_a_group_needs_no_mpi(tmp_path):
    code = f"from {__name__} import *; work_without_mpi({str(tmp_path)!r}, int(sys.argv[1]))"
    with jobs.start("-c", code, 0) as first, jobs.start("-c", code, 1) as second:
        first.wait(120).check()
        second.wait(120).check()


def test_only_the_provider_imports_mpi4py():
    importers = set()
    for path in (path for floor in ("node", "sharing") for path in (jobs.ROOT / "mpigpushare" / floor).glob("*.py")):
        imports = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Import | ast.ImportFrom))
        if any("mpi4py" in ast.unparse(each) for each in imports):
            importers.add(path.name)
    assert importers == {"mpi.py", "mpi_bootstrap.py"}


def intercept(before):
    """Call a function with the name of each collective of MPI's that a Bootstrap is about to start."""
    from mpi4py import MPI

    def announced(name):
        def method(self, *arguments):
            before(name)
            return getattr(MPI.Intracomm(self), name)(*arguments)

        return method

    names = ("Idup", "Iallgather", "Ibarrier", "Split", "Split_type")
    watched, init = (
        type("Watched", (MPI.Intracomm,), {n: announced(n) for n in names}),
        mpi_bootstrap.MpiBootstrap.__init__,
    )
    mpi_bootstrap.MpiBootstrap.__init__ = lambda self, comm, timeout: init(self, watched(comm), timeout)


def run_at(level, function, *arguments, **options):
    return jobs.call(function, *arguments, ranks=2, env={"MPI4PY_RC_THREAD_LEVEL": level}, **options)


def split_within(parent, timeout):
    parent._membership.world.timeout = timeout
    parent._membership.options = parent._membership.options._replace(timeout=timeout)
    return parent.split(0)


def be_late_at_each_step(doing, how):
    """Rank 0 stops before one of MPI's calls after another, each time until rank 1 has given up."""
    from mpi4py import MPI

    world, steps, stop = MPI.COMM_WORLD, [], None
    is_late, can_leave = world.rank == 0, MPI.Query_thread() == MPI.THREAD_MULTIPLE
    assert can_leave == (os.environ["MPI4PY_RC_THREAD_LEVEL"] == "multiple")

    def before(name):
        steps.append(name)
        if len(steps) - 1 == stop and is_late:
            world.recv(source=1)
        elif len(steps) - 1 == stop and how == "Ctrl-C":
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()

    def prepare():
        process.node_token = process.me.token  # as in a process's first Group
        if doing == "make":
            comm = world.Dup()
            return lambda timeout: mgs.Group(comm, timeout=timeout)
        return functools.partial(split_within, mgs.Group(timeout=60))

    intercept(before)
    action = prepare()
    steps.clear()
    action(60).close()
    names = steps.copy()
    assert {"make": "Split_type", "split": "Split"}[doing] in names
    for step, name in enumerate(names):
        if name.startswith("Split") and not can_leave:
            continue
        stop, action = None, prepare()
        steps.clear()
        stop = step
        world.Barrier()
        if not is_late:
            with pytest.raises(KeyboardInterrupt if how == "Ctrl-C" else mgs.Error) as caught:
                action(60 if how == "Ctrl-C" else 1)
            assert how == "Ctrl-C" or caught.type is mgs.TimeoutError
            world.send(None, 0)
        elif step < len(names) - 1:
            with pytest.raises((mgs.TimeoutError, mgs.PeerFailedError)):
                action(1)
        else:  # rank 1 has posted its part of the last round, so only the first call can tell
            with pytest.raises(mgs.Error), action(1) as group:
                group.barrier()
        world.Barrier()
    assert not mpi_bootstrap.is_stuck()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print("done", flush=True)


@pytest.mark.quick(0)
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("doing", "how"), [("make", "timeout"), ("make", "Ctrl-C"), ("split", "timeout")])
def test_a_late_rank_raises_wherever_its_peer_gave_up(doing, how, level):
    assert run_at(level, be_late_at_each_step, doing, how).check().stdout.count("done") == 2


def finish_the_split_that_a_peer_gave_up():
    from mpi4py import MPI

    world, gave_up = MPI.COMM_WORLD, threading.Event()
    intercept(lambda name: name == "Split" and world.rank == 0 and gave_up.wait(60))
    parent, wait = mgs.Group(timeout=60), Bootstrap.wait

    def wait_once_the_call_is_over(self, ready, *arguments):
        if isinstance(getattr(ready, "__self__", None), waiting.Background):
            world.recv(source=1)
            gave_up.set()
            waiting.until(ready, 60)
        wait(self, ready, *arguments)

    if world.rank == 0:
        Bootstrap.wait = wait_once_the_call_is_over
    with pytest.raises(mgs.TimeoutError) as caught:
        split_within(parent, 2)
    if world.rank == 1:
        world.send(None, 0)
    world.Barrier()
    waiting.until(lambda: not mpi_bootstrap.is_stuck(), 60)
    print(caught.value, flush=True)


def test_a_rank_that_finishes_a_split_alone_is_told_why_and_may_exit_cleanly():
    result = run_at("multiple", finish_the_split_that_a_peer_gave_up).check()
    assert result.stdout.count("rank 1 is waiting in MPI for the other ranks to split the Group") == 2


def stop_just_before_the_blocking_call(timeout):
    from mpi4py import MPI

    def before(name):
        if name == "Split_type" and MPI.COMM_WORLD.rank == 0:
            time.sleep(600)
        elif name == "Split_type" and timeout is None:
            threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()

    intercept(before)
    MPI.COMM_WORLD.Barrier()
    with contextlib.suppress(mgs.TimeoutError):
        mgs.Group(timeout=timeout if MPI.COMM_WORLD.rank else None)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("level", "timeout", "message"),
    [
        ("multiple", 2, "MPI cannot be finalised"),
        ("multiple", None, "KeyboardInterrupt"),
        ("single", 2, "after 2 s, rank 1 is waiting in MPI for the other ranks to make the Group. That call cannot"),
        ("single", None, "Interrupt"),
    ],
)
def test_a_rank_that_never_enters_the_blocking_call_does_not_hang_the_job(level, timeout, message):
    result = run_at(level, stop_just_before_the_blocking_call, timeout, abort=False)
    assert result.returncode and message in result.stdout + result.stderr, str(result)


def count_rounds(nodes):
    from mpi4py import MPI

    steps = []
    intercept(steps.append)
    with mgs.Group(timeout=60) as first:
        assert first.node.size == first.size // nodes
        comm = MPI.COMM_WORLD.Split(first.node.allgather(np.array(first.rank))[0], -first.rank)
        steps.clear()
        with mgs.Group(comm, timeout=60) as second:
            assert steps == ["Idup", *["Ibarrier"] * 2, *["Iallgather"] * 3]
            assert second.node is second


@pytest.mark.parametrize("hosts", [None, (2, 2)])
def test_ranks_that_have_met_on_a_node_join_without_a_split(hosts):
    jobs.call(count_rounds, 2 if hosts else 1, ranks=4, hosts=hosts).check()


@jobs.in_job(ranks=2, hosts=(1, 1))
def test_closing_waits_for_no_other_node():
    from mpi4py import MPI

    group = mgs.Group(timeout=60)
    assert group.allreduce(np.ones(1)) == 2
    if group.rank:
        MPI.COMM_WORLD.recv(source=0)
    group.close()
    if not group.rank:
        MPI.COMM_WORLD.send(None, 1)


def test_a_full_backlog_is_waited_for_until_the_deadline():
    peer = process.me._replace(token=os.urandom(12).hex())
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, contextlib.ExitStack() as queued:
        listener.bind(watchdog._address(peer))
        listener.listen(1)
        with pytest.raises(BlockingIOError):
            for _ in range(100):
                queued.enter_context(watchdog._connect(peer))
        with pytest.raises(mgs.TimeoutError, match=r"did not hand over its memory within 0\.05 s"):
            watchdog.request(peer, "page", "key", 0.05)


@jobs.in_job(ranks=4)
def test_errors_in_a_split_group_give_both_numbers():
    from mpi4py import MPI

    with mgs.Group(timeout=60) as group:
        half = group.split(group.rank % 2)
        assert type(half.rank) is int
        named = rf"rank 1 \(world rank {2 + group.rank % 2}\)"
        error, message = (RuntimeError, "boom") if half.rank else (mgs.PeerFailedError, f"{named} raised RuntimeError")
        with pytest.raises(error, match=message), half:
            if half.rank:
                raise RuntimeError("boom")
            half.barrier()
        with pytest.raises(ValueError if half.rank else mgs.PeerFailedError, match=f"{named} on .* has no GPU 64"):
            mgs.Group(MPI.COMM_WORLD.Split(group.rank % 2), device=64 if half.rank else None)


def test_the_names_of_ranks():
    ranks = pickle.loads(pickle.dumps([Rank(2, 7), Rank(0, 9), Rank(1, 8)]))
    assert (f"rank {ranks[0]}", ranks[0]) == ("rank 2 (world rank 7)", 2)
    assert name_ranks(ranks[:1]) == "rank 2 (world rank 7)"
    assert name_ranks(ranks) == "ranks 0-2 (world ranks 9, 8, 7)"
    assert name_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"


@jobs.in_job()
def test_operations_are_named():
    with pytest.raises(TypeError, match="op must be a name"):
        mpi.op_name(3)
    assert "mpi4py.MPI" not in sys.modules
    from mpi4py import MPI

    assert [mpi.op_name(op) for op in (MPI.SUM, MPI.BXOR)] == ["sum", "bxor"]
    with pytest.raises(ValueError, match="only SUM, PROD"):
        mpi.op_name(MPI.MAXLOC)


class Owner:
    pass


def frames_run_by_clearing(objects):
    """Python handles a signal only in a frame, so where none runs no Ctrl-C is swallowed."""
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    objects.clear()
    sys.setprofile(None)
    return frames


@pytest.mark.parametrize("is_memory", [True, False])
def test_no_python_runs_when_a_followed_object_dies(is_memory):
    owners, released = [Owner()], []
    deferred.collect()
    deferred.Cleanup().follow(owners[0], is_memory=is_memory).callback(released.append, True)
    death, followers = deferred.last_death[0], len(deferred._followers)
    assert frames_run_by_clearing(owners) == []
    assert (deferred.last_death[0] is not death, deferred.is_behind(), released) == (is_memory, True, [])
    deferred.collect()
    assert (deferred.is_behind(), released, len(deferred._followers)) == (False, [True], followers - 1)


def test_no_python_runs_when_a_segment_is_unmapped():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:mpigpushare")

    before, (made, fd) = mappings(), segment.create(1)
    slices = [made.bytes[:4], segment.adopt(fd).bytes[:4]]
    del made
    slices[0][:] = b"both"
    assert (slices[1], mappings()) == (b"both", before + 2)
    assert frames_run_by_clearing(slices) == []
    assert mappings() == before


def watch_queue(monkeypatch, stalls, interval=0.1):
    """Give a queue looks for 100 s of a pretended clock, under a timeout of 90 s. Return the failure."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)

    def stall():
        if isinstance(found := next(stalls), Exception):
            raise found
        return found

    watched = health.Health(memoryview(bytearray(health.Health.nbytes(2))), 0, range(2), [process.me] * 2, 90)
    watched.queues.append(types.SimpleNamespace(stall=stall))
    while clock.now < 100 and not watched.failed:
        watched._time_queues()
        clock.now += interval
    return watched.failure()


@pytest.mark.parametrize(
    ("stalls", "interval"),
    [
        pytest.param([(1, [1])], 0.1, id="steady"),
        pytest.param([(1, [1]), (2, [1])], 0.1, id="at two positions"),
        pytest.param([(1, [1]), None, None], 2, id="seldom seen by a watchdog that is held up"),
        pytest.param([ValueError("broken")], 0.1, id="cannot be examined"),
    ],
)
def test_stuck_work_is_warned_of_and_timed_out(monkeypatch, caplog, stalls, interval):
    with caplog.at_level(logging.WARNING, "mpigpushare"):
        failure = watch_queue(monkeypatch, itertools.cycle(stalls), interval)
    assert isinstance(failure, mgs.TimeoutError)
    assert "after 90 s, work queued by rank 0 is waiting for" in str(failure)
    assert "order" not in str(failure)
    assert caplog.text.count("work queued by rank 0 is waiting for") == 1


def test_work_that_advances_is_not_timed_out(monkeypatch, caplog):
    assert watch_queue(monkeypatch, ((look // 50, [1]) for look in itertools.count())) is None
    assert not caplog.text


@jobs.in_job(node=Node())
def test_waiting_for_an_idle_gpu_makes_no_context_and_reuses_its_thread():
    from mpigpushare.cuda import device

    gpu = device.visible()[0]
    waiting.for_gpu(gpu, 60)
    assert not gpu.in_use()
    gpu.device.use()
    waiting.for_gpu(gpu, 60)
    threading.Thread.start = None
    waiting.for_gpu(gpu, 60)
