"""`run --direct` in jobs of their own: how its Group is made behind the program, and how such a job ends."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simnode import Node
from tests.support import jobs

RUN = ("-m", "mpigpushare", "run", "--direct")
START = """
import cupy
from mpigpushare.compat import statistics
from mpigpushare.compat.direct import messages
messages.SMALL_BYTES = 0
comm = MPI.COMM_WORLD
x, out, other = cupy.full(4, comm.rank + 1.0), cupy.zeros(4), 1 - comm.rank
def is_direct(name):
    return (name, statistics.DIRECT, "") in statistics.totals
"""


def run(code, node, before="from mpi4py import MPI", **options):
    return jobs.run(*RUN, "-c", before + START + code, ranks=2, node=node, timeout=60, **options)


@pytest.mark.parametrize(
    "before",
    [
        "import cupy; cupy.zeros(1); from mpi4py import MPI",
        "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; MPI.Init_thread()",
    ],
    ids=["GPU first", "own Init"],
)
def test_calls_are_direct_from_the_first_and_start_no_thread(before, gpu_node):
    code = """
import threading
comm.Sendrecv(x, other, 0, out)
comm.Iallreduce(MPI.IN_PLACE, out).Wait()
assert out.get().tolist() == [3] * 4 and is_direct("Sendrecv") and is_direct("Iallreduce")
ours = {each.name for each in threading.enumerate() if each.name.startswith("mpigpushare")}
assert ours <= {"mpigpushare-watchdog", "mpigpushare-progress", "mpigpushare-background"}, ours
comm.Dup().Send(x, other)  # which nobody receives
MPI.Finalize()
"""
    assert "mpigpushare" not in run(code, gpu_node, before).check().stderr


def test_a_capture_after_the_first_calls_is_not_spoiled(gpu_node):
    code = """
import time
pending = [comm.Irecv(out, other), comm.Isend(x, other), comm.Iallreduce(MPI.IN_PLACE, total := x + 0)]
with (stream := cupy.cuda.Stream(non_blocking=True)):
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal if hasattr(cupy, "RawKernel") else 0)
    time.sleep(0.3)
    stream.end_capture()
MPI.Request.Waitall(pending)
assert (out.get()[0], total.get()[0]) == (other + 1, 3)
"""
    run(code, gpu_node).check()


@pytest.mark.parametrize("flags", [(), ("--direct",)], ids=["usual", "direct"])
def test_a_call_that_waits_long_says_which_it_is_and_for_whom(flags, gpu_node):
    code = """
import time
from mpigpushare.compat import comm_group
from mpigpushare.node import waiting
comm.Allreduce(x, out)
waiting.WARN_AFTER = 0.2
comm_group._SPINS = ()  # MPI may yield in each, so on a busy machine they take longer than that
for late, call in enumerate([
    lambda: comm.Allreduce(x, out),
    lambda: comm.Send(x, 0) if comm.rank else comm.Recv(out, 1),
    lambda: comm.send(1, 0) if comm.rank else comm.recv(source=1),
    comm.Barrier,
]):
    time.sleep(0.9 * comm.rank)
    call()
"""
    program = "from mpi4py import MPI" + START + code
    stderr = jobs.run("-m", "mpigpushare", "run", *flags, "-c", program, ranks=2, node=gpu_node).check().stderr
    for said in (
        "Comm.Allreduce for rank 1 of its communicator",
        "Comm.Recv for rank 1 of its communicator to send",
        "Comm.recv for rank 1 of its communicator to send",
        "Comm.Barrier",
    ):
        assert stderr.count(f"rank 0 is waiting in {said}") == 1, stderr


def test_a_rank_that_passes_only_host_buffers_gets_the_data_too(gpu_node):
    code = """
host = cupy.asnumpy(out)
comm.Recv(host) if comm.rank else comm.Send(x, 1)
assert host.tolist() == [comm.rank] * 4 and comm.bcast(is_direct("Send"))
"""
    run(code, gpu_node).check()


def test_a_parcel_outlasts_the_end_of_its_senders_program(gpu_node):
    code = """
import time
comm.Sendrecv(x, other, 0, out)
comm.Send(x + 4, 1) if not comm.rank else (time.sleep(0.5), comm.Recv(out, 0))
assert out.get()[0] == (5 if comm.rank else 2)
"""
    assert "mpigpushare" not in run(code, gpu_node).check().stderr


def test_a_rank_that_fails_ends_the_job(gpu_node):
    result = run("comm.Isend(x, other)\nif comm.rank: raise SystemExit(7)\ncomm.Recv(out, 1, 5)", gpu_node)
    assert result.returncode == 7


def test_a_death_is_logged_once_for_all_of_a_ranks_groups(gpu_node):
    code = """
import os, time
from mpigpushare.node import shutdown
comm.Iallreduce(x, out).Wait()
comm.Allreduce(x, out)
groups = list(shutdown.open_groups)
assert len(groups) > 1
if not comm.rank:
    for health in groups:
        health._note_gone(1)
    while not all(health._logged for health in groups):
        time.sleep(0.01)
    os._exit(3)
time.sleep(60)
"""
    assert run(code, gpu_node).stderr.count("Results still pending on rank 0") == 1


def test_it_needs_no_thread_support_of_mpis(gpu_node):
    before = "import mpi4py; mpi4py.rc.thread_level = 'funneled'; from mpi4py import MPI"
    code = "comm.Sendrecv(x, other, 0, out); assert out.get()[0] == other + 1 and is_direct('Sendrecv')"
    run(code, gpu_node, before).check()


def test_a_program_with_only_host_buffers_never_initialises_cuda(gpu_node):
    code = """
import time
import numpy as np
from mpi4py import MPI
from mpigpushare.cuda import driver
comm, x = MPI.COMM_WORLD, np.ones(3)
comm.Sendrecv_replace(x, 1 - comm.rank)
MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, x), comm.Ibcast(np.ones(1))])
time.sleep(0.05)
assert x.tolist() == [2] * 3 and not driver.is_initialized()
"""
    jobs.run(*RUN, "-c", code, ranks=2, node=gpu_node, timeout=60).check()


@jobs.in_job(ranks=2, node=Node(gpus=2))  # in a world, later tests would find a context on the second GPU
def test_arrays_on_a_second_gpu_are_staged():
    import cupy
    from mpi4py import MPI

    import mpigpushare as mgs
    from mpigpushare.compat import statistics
    from mpigpushare.compat.direct import messages

    messages.SMALL_BYTES, rank, other = 0, MPI.COMM_WORLD.rank, 1 - MPI.COMM_WORLD.rank
    cupy.cuda.Device(rank).use()
    x, out = cupy.full(3, rank + 1.0), cupy.zeros(3)
    comm = mgs.Comm(MPI.COMM_WORLD, direct=True)
    with cupy.cuda.Device(other):
        far = cupy.zeros(3)
    comm.Sendrecv(x, other, 0, far, other)
    comm.Sendrecv(far, other, 0, out, other)
    comm.Iallreduce(MPI.IN_PLACE, far if rank else x).Wait()
    assert out.get()[0] == rank + 1
    with cupy.cuda.Device(0):
        assert (far if rank else x).get()[0] == 2
    assert {route for _, route, _ in statistics.totals} == {statistics.DIRECT, statistics.STAGED}


def test_mpi4pys_own_helpers_work_on_it():
    code = """
import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
pkl5.pickle.THRESHOLD = 0
comm, sent = pkl5.Intracomm(MPI.COMM_WORLD), [np.arange(3.0), np.zeros(0), np.ones(1 << 16)]
request = comm.isend(sent, 1 - comm.rank)
np.testing.assert_equal([comm.recv(), comm.bcast(sent), comm.sendrecv(sent, 1 - comm.rank)], [sent] * 3)
request.wait()
"""
    jobs.run(*RUN, "-c", code, ranks=2, timeout=60).check()


@jobs.in_job(ranks=1)
def test_threads_that_ask_at_once_get_one_singleton():
    from mpigpushare.compat.once import once

    made, start = [], threading.Barrier(4)
    get = once(lambda key: time.sleep(0.02) or made.append(key) or object())
    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: (start.wait(), get("a"))[1], range(4)))
    assert (made, found) == (["a"], {get("a")})


def test_a_started_request_can_be_freed_after_finalize(gpu_node):
    """As in mpi4py, where `free` is for a `__del__`."""
    code = """
request = comm.Send_init(x, other)
request.Start()
comm.Recv(out, other)
MPI.Finalize()
request.free()
assert not request
"""
    run(code, gpu_node).check()
