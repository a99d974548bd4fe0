"""Correct programs that must finish on a crowded GPU, and stuck ones that must reach their deadline.

Killing a rank can hang an MPS server. So a job runs its scenarios to their ends, whatever they raise, and then reports.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import logging.handlers
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.cuda import device, steps, streams
from mpigpushare.node import waiting
from tests.simnode import Node
from tests.support import jobs, kits, mishaps
from tests.support.workbench import Workbench

KIB, MIB = 1 << 10, 1 << 20
TIMEOUT, JOB_TIMEOUT = 8, 300
WARN_AFTER, STUCK_FOR = 0.15, 4
KINDS = ("an ordinary call", "a plan", "fences", "a signal")
LATE = 0.05
WITH_MPS = [jobs.ROOT / "launch/with-mps.sh"]


class Rank:
    """One rank of a job: its arrays and streams, and kernels of its own."""

    def __init__(self, library="cupy", *, spread=False):
        import cupy
        from mpi4py import MPI

        self.comm, self.simulated = MPI.COMM_WORLD, "simulated" in cupy.__version__
        self.number, self.size = self.comm.rank, self.comm.size
        self.gpu = device.visible()[self.number if spread else 0]
        self.gpu.device.use()
        self.kit = kits.by_name(library)
        self.cooperative()  # a kernel's first launch may wait for all the others

    def cooperative(self):
        """Queue a grid of as many blocks as the GPU holds, all of which must be resident at once."""
        if self.simulated:
            from tests.simnode import control

            control.cooperative(0.001, self.kit.current_stream())
        else:
            kernel, blocks = self._full_grid
            grid = blocks, 1, 1, 256, 1, 1
            self.gpu.call("cuLaunchCooperativeKernel", kernel.kernel.ptr, *grid, 0, self.kit.current_stream(), 0)

    @functools.cached_property
    def _full_grid(self):
        import cupy

        kernel = cupy.RawKernel('extern "C" __global__ void idle() {}', "idle")
        each = self.gpu.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", kernel.kernel.ptr, 256, 0)
        return kernel, each * cupy.cuda.Device().attributes["MultiProcessorCount"]

    def finish(self, *some):
        """Wait for streams. If no deadline of the Group's ends that, one rank raises, which cancels the work."""
        deadline = time.monotonic() + 1.5 * TIMEOUT * (2 if self.number else 1)
        while not all(map(self.kit.is_idle, some or [None])):
            assert time.monotonic() < deadline, "the GPU is stuck, and the Group's timeout has passed"
            time.sleep(0.001)

    def report(self, scenarios):
        """Run functions by name, and print what each has raised on any rank."""
        raised = {}
        for name, scenario in scenarios.items():
            streams.synchronize_all(self.gpu)
            self.comm.Barrier()
            try:
                scenario(self)
                own = ""
            except Exception:
                own = f"on rank {self.number}: {traceback.format_exc(-2)}"
            streams.synchronize_all(self.gpu)
            raised[name] = "".join(self.comm.allgather(own))
        if not self.number:
            print(json.dumps(raised), flush=True)


class Sum:
    """An allreduce that has run often enough for all to be mapped and compiled."""

    def __init__(self, rank, group, nbytes, *, planned=False):
        self.rank, self.group, kit = rank, group, rank.kit
        self.x, self.out = (kit.put(np.full(nbytes // 4, rank.number + 1, np.float32)) for _ in range(2))
        self.queue = functools.partial(group.allreduce, self.x, out=self.out)
        if planned:
            self.queue = group.plan("allreduce", self.x, out=self.out)
        for _ in range(3):
            self.queue()
        kit.write(self.out, 0)
        rank.finish()
        group.barrier()

    def check(self):
        self.group.barrier()
        assert (self.rank.kit.get(self.out) == sum(range(1 + self.rank.size))).all()


def run(program, *arguments, node, mps=False):
    """Run a program on two ranks. Return what went wrong, as text."""
    if node is not jobs.REAL:
        node = dataclasses.replace(node, mps=mps)
    wrapper = WITH_MPS * (mps and node is jobs.REAL)
    result = jobs.call(program, *arguments, ranks=2, node=node, wrapper=wrapper, abort=False, timeout=JOB_TIMEOUT)
    reports = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert len(reports) == 1, str(result)
    failures = "".join(f"FAILED: {name}, MPS {mps}\n{text}" for name, text in reports[0].items() if text)
    return failures or (str(result) if result.returncode else "")


def require(failures):
    if failures:
        pytest.fail(failures, pytrace=False)


def late_rank(rank, work):
    with mgs.Group(timeout=TIMEOUT) as group:
        for nbytes, late in itertools.product((4 * KIB, 16 * MIB), range(rank.size)):
            total = Sum(rank, group, nbytes)
            if rank.number == late:
                rank.kit.delay(LATE)
                work()
            total.queue()
            rank.finish()
            total.check()


def opposite_order(rank, planned):
    """The CPUs call in one order, but each rank's GPU reaches another stream's call first."""
    with contextlib.ExitStack() as stack:
        groups = [stack.enter_context(mgs.Group(timeout=TIMEOUT)) for _ in range(1 if planned else 2)]
        sides = [rank.kit.new_stream() for _ in range(2)]
        for nbytes in (4 * KIB, 4 * MIB):
            totals = [Sum(rank, group, nbytes, planned=planned) for group in (groups[0], groups[-1])]
            for turn in range(2):
                with sides[(rank.number + turn) % 2]:
                    rank.kit.delay(LATE)
                for total, side in zip(totals, sides, strict=True):
                    total.queue(stream=side)
                rank.finish(*sides)
            for total in totals:
                total.check()


def beside_compute(rank):
    """As in data-parallel training, a side stream reduces each bucket once the main one has computed it."""
    main, side = rank.kit.new_stream(), rank.kit.new_stream()
    with Workbench(rank.gpu, rank.comm, simulated=rank.simulated) as bench, mgs.Group(timeout=TIMEOUT) as group:
        buckets = [(Sum(rank, group, nbytes), bench.new_event()) for nbytes in (4 * MIB, 4 * KIB, MIB)]
        for number, (total, computed) in enumerate(buckets):
            with main:
                rank.kit.delay(LATE * ((number + rank.number) % 2))
                rank.cooperative()
            rank.gpu.call("cuEventRecord", computed, main.ptr)
            rank.gpu.call("cuStreamWaitEvent", side.ptr, computed, 0)
            total.queue(stream=side)
        rank.finish(main, side)
        for total, _ in buckets:
            total.check()


def crowded_program():
    Rank().report(
        {
            "a late cooperative grid": lambda rank: late_rank(rank, rank.cooperative),
            "two Groups in opposite order": functools.partial(opposite_order, planned=False),
            "two plans in opposite order": functools.partial(opposite_order, planned=True),
            "an allreduce beside compute": beside_compute,
        }
    )


def test_programs_with_kernels_of_their_own_finish_under_mps(gpu_node):
    require(run(crowded_program, node=gpu_node, mps=True))


def batch_norm_program():
    import torch

    rank, layout = Rank("torch"), torch.channels_last
    norm = torch.nn.BatchNorm2d(256).cuda().to(memory_format=layout)
    images = torch.randn(64, 256, 56, 56, device="cuda", dtype=torch.half).to(memory_format=layout)
    norm(images)
    rank.report({"a late batch norm": functools.partial(late_rank, work=lambda: norm(images))})


@pytest.mark.real
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_late_batch_norm_finishes_under_mps():
    require(run(batch_norm_program, node=jobs.REAL, mps=True))


def beside_another_job(rank, folder, own):
    with mgs.Group(timeout=TIMEOUT) as group:
        totals = [Sum(rank, group, nbytes) for nbytes in (4 * MIB, 4 * KIB)]
        Path(folder, own).touch()
        deadline = time.monotonic() + 60
        while len(list(Path(folder).iterdir())) < 2:
            assert time.monotonic() < deadline, "the other job has not come"
            time.sleep(0.005)
        for turn in range(10):
            if turn % 2 == rank.number:
                rank.kit.delay(LATE)
            for total in totals:
                total.queue()
        rank.finish()
        for total in totals:
            total.check()


def neighbour_program(folder, own):
    Rank().report({f"job {own}": functools.partial(beside_another_job, folder=folder, own=own)})


def two_jobs(folder, node=jobs.REAL):
    """On the real GPU, the caller has started the MPS daemon."""
    start = functools.partial(run, neighbour_program, folder, node=node, mps=node is not jobs.REAL)
    with ThreadPoolExecutor() as pool:
        require("".join(pool.map(start, "ab")))


def test_two_jobs_finish_under_one_mps_daemon(gpu_node, tmp_path):
    if gpu_node is jobs.REAL:
        jobs.call(two_jobs, str(tmp_path), node=gpu_node, wrapper=WITH_MPS, timeout=2 * JOB_TIMEOUT).check()
    else:
        two_jobs(str(tmp_path), Node(name=uuid.uuid4().hex))


def with_history(rank, group, kind):
    """Run calls of several sizes. Return a function that queues one kind of work, in which rank 0 needs rank 1."""
    totals = [Sum(rank, group, nbytes, planned=kind == "a plan") for nbytes in (MIB, 4 * KIB, 64 * KIB)]

    def fences():
        for _ in range(100 * STUCK_FOR):
            group.fence()
            time.sleep(0.01)

    def signal():
        group.notify(0) if rank.number else group.wait(1)

    group.fence()
    signal()
    rank.finish()
    return {"an ordinary call": totals[0].queue, "a plan": totals[0].queue, "fences": fences, "a signal": signal}[kind]


@contextlib.contextmanager
def stuck_rank_1(rank, gate):
    """Hold rank 1's stream until rank 0 leaves the block, or at most for STUCK_FOR."""
    words, address = gate
    timer = threading.Timer(STUCK_FOR, words.fill, [1])
    timer.start()
    if rank.number:
        steps.batch([steps.wait_for_bit(address, 1)])(rank.kit.current_stream())
    try:
        yield
    finally:
        if not rank.number:
            words.fill(1)
        rank.finish()
        timer.cancel()


def reaches_the_deadline(rank, gate, wait, kind):
    logger, log, error = logging.getLogger("mpigpushare"), logging.handlers.BufferingHandler(1000), None
    timeout = 1 if rank.simulated else 0.5  # simulated streams compete with the ranks for the CPUs
    gate[0].fill(0)
    rank.comm.Barrier()
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(mgs.Group(timeout=JOB_TIMEOUT, wait=wait))
        queue = with_history(rank, group, kind)
        rank.comm.Barrier()
        logger.addHandler(log)
        stack.callback(logger.removeHandler, log)
        start = time.monotonic()
        group.barrier()
        mishaps.shorten(group, timeout)
        with stuck_rank_1(rank, gate):
            try:
                queue()
                rank.finish()
                group.barrier()
            except mgs.Error as raised:
                error = raised
            waited = time.monotonic() - start
    assert error, "no error was raised"
    if rank.number:
        return
    warnings = [record.getMessage() for record in log.buffer if record.levelno == logging.WARNING]
    assert isinstance(error, mgs.TimeoutError), repr(error)
    assert timeout <= waited < STUCK_FOR, f"the error came after {waited:.2f} s"
    assert "rank 1" in str(error), str(error)
    assert any("rank 1" in warning for warning in warnings), f"no warning names rank 1: {warnings}"
    assert not any("order" in text for text in (str(error), *warnings)), f"the order of calls is blamed: {error}"


def stuck_program(kinds):
    rank, scenarios = Rank(), {}
    bench = Workbench(rank.gpu, rank.comm, simulated=rank.simulated)
    gate = bench.host_words(shared=True)
    waiting.WARN_AFTER = WARN_AFTER
    for wait, kind in itertools.product(("auto", "kernel", "stream"), kinds):
        scenarios[f"{kind}, wait={wait}"] = functools.partial(reaches_the_deadline, gate=gate, wait=wait, kind=kind)
    rank.report(scenarios)
    bench.finish()


@pytest.mark.quick(0)
@pytest.mark.parametrize("mps", [False, True], ids=["sliced", "mps"])
def test_a_stuck_stream_brings_a_warning_and_then_the_deadline(gpu_node, mps):
    def run_some(kinds):
        return run(stuck_program, kinds, node=gpu_node, mps=mps)

    if gpu_node is jobs.REAL:
        require(run_some(KINDS))
    else:
        with ThreadPoolExecutor(2) as pool:  # the jobs mostly sleep
            require("".join(pool.map(run_some, (KINDS[:2], KINDS[2:]))))


def three_groups(rank, planned):
    """Each rank's streams are late in another order. Events give the plans one order on every GPU, as users must."""
    with contextlib.ExitStack() as stack:
        bench = stack.enter_context(Workbench(rank.gpu, rank.comm, simulated=rank.simulated))
        groups = [stack.enter_context(mgs.Group(timeout=TIMEOUT)) for _ in range(3)]
        ends = [bench.new_event() for _ in groups]
        sides = [rank.kit.new_stream() for _ in groups]
        for nbytes in (4 * KIB, 2 * MIB):
            totals = [Sum(rank, group, nbytes, planned=planned) for group in groups]
            for number, (total, side) in enumerate(zip(totals, sides, strict=True)):
                with side:
                    rank.kit.delay(LATE / 2 * (2 - number if rank.number else number))
                    rank.cooperative()
                    if planned and number:
                        rank.gpu.call("cuStreamWaitEvent", side.ptr, ends[number - 1], 0)
                    total.queue()
                    rank.gpu.call("cuEventRecord", ends[number], side.ptr)
            rank.finish(*sides)
            for total in totals:
                total.check()


def two_threads(rank):
    """Nothing orders the threads' calls, and each rank's first is another Group's."""

    def work(number, totals):
        rank.gpu.device.use()
        with rank.kit.new_stream():
            for total in totals:
                time.sleep(LATE * ((number + rank.number) % 2))
                for _ in range(5):
                    total.queue()
                rank.finish()
                total.check()

    with mgs.Group(timeout=TIMEOUT) as first, mgs.Group(timeout=TIMEOUT) as second, ThreadPoolExecutor() as pool:
        calls = list(itertools.product((4 * KIB, 2 * MIB), (False, True)))
        totals = [[Sum(rank, group, size, planned=planned) for size, planned in calls] for group in (first, second)]
        list(pool.map(work, range(2), totals))


def spread_program():
    Rank(spread=True).report(
        {
            "three Groups on three streams": functools.partial(three_groups, planned=False),
            "three Groups' plans, in one order on three streams": functools.partial(three_groups, planned=True),
            "two threads": two_threads,
        }
    )


@pytest.mark.simulated
def test_several_groups_finish_with_a_gpu_for_each_rank():
    require(run(spread_program, node=Node(gpus=2)))
