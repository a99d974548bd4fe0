"""The torch.distributed backend. Importing PyTorch takes seconds, so each job checks many things."""

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import signal
import sys
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
TIMEOUT = timedelta(seconds=60)


def start(**options):
    import torch.distributed as dist

    import mpigpushare.torch  # noqa: F401
    from tests.support.torch_checks import Checks

    dist.init_process_group("mpigpushare", timeout=TIMEOUT, **options)
    return dist, Checks


def listening_ports():
    """Return this process's TCP sockets that listen, once MPI has opened its own."""
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    own = {os.path.realpath(path).rpartition("[")[2][:-1] for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and row[9] in own}


@jobs.in_job(ranks=2)
def test_under_mpiexec():
    before = listening_ports()
    dist, checks = start()
    assert listening_ports() == before
    checks("cpu").all()
    checks("cpu").beside_gloo()
    dist.destroy_process_group()


@pytest.mark.real
@pytest.mark.parametrize("wrapper", [[], [jobs.ROOT / "launch/with-mps.sh"]], ids=["time-sliced", "mps"])
def test_on_the_gpu(wrapper):
    jobs.call(on_the_gpu, ranks=4, node=jobs.REAL, wrapper=wrapper, timeout=300).check()


def on_the_gpu():
    dist, checks = start()
    import torch

    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    checks("cuda").all()
    dist.destroy_process_group()


@pytest.mark.quick(0)
@jobs.in_job(ranks=2, hosts=[1, 1])
def test_across_nodes():
    dist, checks = start()
    checks("cpu").orders()
    checks("cpu").subgroups()
    dist.destroy_process_group()


@pytest.mark.quick(0)
@pytest.mark.simulated
@jobs.in_job(ranks=2, node=Node())
def test_a_rank_that_closes_alone_stays_until_its_message_is_read():
    """The receiver's GPU is slow, and it closes only after the sender has."""
    import cupy
    from mpi4py import MPI

    import mpigpushare as mgs
    from mpigpushare import seam
    from tests.simnode import control

    group = mgs.Group()
    x = cupy.asarray(np.full(1 << 20, group.rank + 1, "float32"))
    group.allreduce(x, out=x)
    if group.rank == 0:
        group.send(cupy.asarray(np.full(1 << 20, 7, "float32")), 1)
        seam.close_alone(group)
    else:
        control.delay(1.5)
        group.recv(x, 0)
    MPI.COMM_WORLD.Barrier()
    if group.rank == 1:
        assert cupy.cuda.get_current_stream().done and (x.get() == 7).all()
        seam.close_alone(group)


@jobs.in_job()
def test_through_the_store_without_mpi():
    """The ranks are forked, after PyTorch has been imported once and before mpigpushare is."""
    import torch.distributed as dist

    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_of_torchrun, args=(rank, server.port), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, -signal.SIGKILL]


def rank_of_torchrun(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE="True")
    sys.modules["mpi4py"] = None
    for _ in range(2):  # the store outlasts the first process group
        dist, checks = start()
        checks("cpu").forms()
        checks("cpu").subgroups()
        dist.destroy_process_group()

    import mpigpushare as mgs
    from mpigpushare.node import process

    with pytest.MonkeyPatch.context() as patch, pytest.raises(mgs.LaunchError, match=r"node0, node1.*mpiexec or srun"):
        patch.setattr(process, "me", process.me._replace(host=f"node{rank}"))
        start()

    start()
    if rank == 1:
        dist.recv(checks("cpu").zeros(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(checks("cpu").zeros(1), async_op=True)
    dist.isend(checks("cpu").zeros(1), 1)
    with pytest.raises(mgs.PeerFailedError, match="rank 1"):
        work.get_future().wait()
    assert work.is_completed() and not work.is_success()
    dist.destroy_process_group()


def rank_of_two_jobs(path, first_rank):
    """The ranks of the process group have different ranks in their own MPI jobs."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == first_rank:
        dist, checks = start(init_method=f"file://{path}", rank=first_rank, world_size=2)
        checks("cpu").reductions(False)
        dist.destroy_process_group()


def test_ranks_of_two_mpi_jobs(tmp_path):
    code = f"from {__name__} import *; rank_of_two_jobs({str(tmp_path / 'store')!r}, %d)"
    with jobs.start("-c", code % 0, ranks=2) as first, jobs.start("-c", code % 1, ranks=2) as second:
        first.wait(120).check()
        second.wait(120).check()


def survivor(path, rank, destroys):
    import mpigpushare as mgs

    dist, checks = start(init_method=f"file://{path}/all", rank=rank, world_size=3)
    idle, rest, x = dist.new_group(), dist.new_group([0, 1]), checks("cpu").zeros(1) + 1
    dist.barrier(idle)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(mgs.PeerFailedError, match="rank 2"):
        dist.all_reduce(x)
    if destroys:
        dist.destroy_process_group()
        rest = start(init_method=f"file://{path}/rest", rank=rank, world_size=2)[0].group.WORLD
    dist.all_reduce(x, group=rest)
    assert x == 2


@pytest.mark.quick(1)
@pytest.mark.parametrize("destroys", [True, False], ids=["in a new world", "in a subgroup"])
def test_the_survivors_of_a_death_can_finish(tmp_path, destroys):
    code = f"from {__name__} import *; survivor({str(tmp_path)!r}, %d, {destroys})"
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(jobs.start("-c", code % rank)) for rank in range(3)]
        results = [rank.wait(120) for rank in ranks]
    assert [each.returncode for each in results] == [0, 0, -signal.SIGKILL], str(results[0])


@pytest.mark.quick(0)
@jobs.in_job(ranks=2, pals=True)
def test_the_backend_starts_under_crays_mpiexec():
    """It does not say how many ranks the job has."""
    dist, checks = start()
    assert dist.get_world_size() == 2
    checks("cpu").reductions(False)


@jobs.in_job()
def test_a_release_that_differs_is_named():
    import torch
    import torch.distributed as dist

    import mpigpushare as mgs

    def refused(match):
        for name in [name for name in sys.modules if name.startswith("mpigpushare.torch")]:
            del sys.modules[name]
        vars(mgs).pop("torch", None)
        return pytest.raises(mgs.Error, match=match)

    with pytest.MonkeyPatch.context() as patch, refused(r"PyTorch 2\.9\.1: the backend needs 2\.11"):
        patch.setattr(torch, "__version__", "2.9.1")
        start()
    torch.__version__ = "3.1.0a0+git"
    with pytest.MonkeyPatch.context() as patch, refused(r"PyTorch 3\.1\.0.* no torch\..*_resolve_process_group"):
        patch.delattr(dist.distributed_c10d, "_resolve_process_group")
        start()
    with refused(r"PyTorch 3\.1\.0.* could not make a process group"):
        dist.distributed_c10d.BackendConfig = None
        start(store=dist.HashStore(), rank=0, world_size=1)


@contextlib.contextmanager
def batches_as_on_a_gpu():
    dist, checks = start()
    from tests.support import torch_streams

    def batch(x, out, group=None):
        peer = 1 - dist.get_rank()
        return dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, out, peer, group)]
        )

    with torch_streams.as_on_a_gpu():
        yield dist, checks("cpu").zeros, batch


@jobs.in_job(ranks=2)
def test_later_messages_join_no_batch_of_gloos_nor_one_that_has_failed():
    with batches_as_on_a_gpu() as tools:
        later_messages_join_no_batch(*tools)


def later_messages_join_no_batch(dist, zeros, batch):
    def ping_pong():
        """In one batch, rank 0 would wait for an answer to what it has yet to send."""
        if dist.get_rank():
            dist.recv(zeros(1), 0, tag=1)
            dist.recv(zeros(1), 0, tag=2)
            dist.send(zeros(1), 0)
        else:
            answer = dist.irecv(zeros(1), 1)
            dist.isend(zeros(1), 1, tag=1).wait(timedelta(seconds=10))
            dist.send(zeros(1), 1, tag=2)
            answer.wait()

    for work in batch(zeros(1), zeros(1), dist.new_group(backend="gloo")):
        work.wait()
    ping_pong()
    with pytest.raises(TypeError, match="only dense"):
        batch(zeros(1).to_sparse(), zeros(1))
    ping_pong()


@jobs.in_job(ranks=2)
def test_a_batch_that_is_only_polled_lets_go_of_its_tensors():
    gc.disable()
    with batches_as_on_a_gpu() as (_, zeros, batch):
        works = batch(x := zeros(1), out := zeros(1))
        tensors = weakref.ref(x), weakref.ref(out)
        while not works[0].is_completed():
            pass
    del works, x, out
    assert not any(each() is not None for each in tensors)
