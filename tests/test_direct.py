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
def test_calls_are_staged_until_the_groups_are_ready(before, gpu_node):
    code = """
while not comm.allreduce(is_direct("Sendrecv") and is_direct("Iallreduce"), MPI.LAND):
    comm.Sendrecv(x, other, 0, out)
    comm.Iallreduce(MPI.IN_PLACE, out).Wait()
    assert out.get().tolist() == [3] * 4
comm.Dup().Send(x, other)  # which nobody receives
MPI.Finalize()
"""
    assert "mpigpushare" not in run(code, gpu_node, before).check().stderr


def test_a_wait_on_another_thread_needs_no_lock_of_the_direct_calls(gpu_node):
    """A thread that frees memory waits for the GPU under a lock, which a direct call may need under its own."""
    code = """
import threading, time
from mpigpushare.compat.direct import operations
from mpigpushare.node import waiting
end = time.monotonic() + 0.05
thread = threading.Thread(target=waiting.until, args=(lambda: time.monotonic() > end, None, str))
with operations.lock:
    thread.start()
    thread.join(20)
    assert not thread.is_alive()
"""
    run(code, gpu_node).check()


def test_a_rank_that_passes_only_host_buffers_gets_the_data_too(gpu_node):
    code = """
host = cupy.asnumpy(out)
while not comm.bcast(is_direct("Send")):
    comm.Recv(host) if comm.rank else comm.Send(x, 1)
    assert host.tolist() == [comm.rank] * 4
"""
    run(code, gpu_node).check()


@pytest.mark.parametrize("pause", [0, 0.02])
def test_a_job_can_end_while_its_group_is_being_made(pause, gpu_node):
    code = f"import time; comm.Sendrecv(x, other, 0, out); time.sleep({pause} * comm.rank); MPI.Finalize()"
    assert "mpigpushare" not in run(code, gpu_node).check().stderr


def test_a_rank_that_fails_ends_the_job(gpu_node):
    result = run("comm.Isend(x, other)\nif comm.rank: raise SystemExit(7)\ncomm.Recv(out, 1, 5)", gpu_node)
    assert result.returncode == 7


def test_a_death_is_logged_once_for_all_of_a_ranks_groups(gpu_node):
    code = """
import os, time
from mpigpushare.node import shutdown
while not comm.allreduce(is_direct("Iallreduce"), MPI.LAND):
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


def test_without_threads_calls_are_staged_with_one_warning(gpu_node):
    before = "import mpi4py; mpi4py.rc.thread_level = 'funneled'; from mpi4py import MPI"
    result = run("comm.Sendrecv(x, other, 0, out); assert out.get()[0] == other + 1", gpu_node, before).check()
    assert result.stderr.count("direct needs MPI_THREAD_MULTIPLE") == 1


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
    from mpigpushare.compat.direct import hub

    hub.SMALL_BYTES, rank, other = 0, MPI.COMM_WORLD.rank, 1 - MPI.COMM_WORLD.rank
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


def test_a_receive_is_not_complete_while_its_copy_is_being_queued(gpu_node):
    """The progress thread queues the copy, and the program asks about the message without the lock."""
    code = """
import threading
import mpigpushare as mgs
from mpigpushare import seam
from mpigpushare.compat.direct import places
from mpigpushare.transport.counters import Counter
with mgs.Group(timeout=30) as group:
    courier, answers, queue = seam.courier(group), [], Counter.copy
    data = places.flat(out.data.ptr if comm.rank else x.data.ptr, x.nbytes, True)
    def ask_and_queue(*arguments):
        asker = threading.Thread(target=lambda: answers.append(courier.has_ended(transfer, set())))
        asker.start()
        asker.join()
        return queue(*arguments)
    if comm.rank:
        Counter.copy, transfer = ask_and_queue, courier.receive(data, out, 0, 5, 0)
    else:
        transfer = courier.send(data, x, 1, 5, 0)
    while not courier.has_ended(transfer, set()):
        courier.advance()
    assert not comm.rank or (answers == [False] and out.get().tolist() == [1] * 4), answers
"""
    run(code, gpu_node).check()
