"""The torch.distributed backend. Importing PyTorch takes seconds, so each job checks many things."""

import importlib.util
import multiprocessing
import os
import signal
import sys
from datetime import timedelta

import pytest

from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
TIMEOUT = timedelta(seconds=60)


def start(**options):
    import torch.distributed as dist

    import mpigpushare.torch  # noqa: F401
    from tests.support.torch_checks import Checks

    dist.init_process_group("mpigpushare", timeout=TIMEOUT, **options)
    return dist, Checks


@jobs.in_job(ranks=2)
def test_under_mpiexec():
    dist, checks = start()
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


@jobs.in_job(ranks=2, hosts=[1, 1])
def test_across_nodes():
    dist, checks = start()
    checks("cpu").forms()
    checks("cpu").subgroups()
    dist.destroy_process_group()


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
