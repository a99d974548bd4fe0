"""An exporter whose program holds the GIL while it waits for the importer, so that its watchdog cannot answer."""

import ctypes
import os
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import segment
from mpigpushare.sharing import ledger
from tests.simnode import Node
from tests.support import jobs, kits, sharing

pytestmark = pytest.mark.simulated


def check_while_the_gil_is_held(library, way, folder):
    """Rank 0 holds it until rank 1 opens a pipe, which that does only once it has the data."""
    from mpi4py import MPI

    kit, pipe, values = kits.by_name(library), os.path.join(folder, "pipe"), np.arange(100_000.0)
    with mgs.Group(timeout=15) as group:
        if group.device:
            group.device.use()
        if group.rank == 0:
            os.mkfifo(pipe)
            x = sharing.shareable(group, kit, values, "device" if group.device else "host")[0]
            if way == "message":
                group.send(x, 1)
                kit.synchronize()  # a simulated stream needs the GIL too
            MPI.COMM_WORLD.send(handle := group.export(x), 1)
            os.close(ctypes.PyDLL(None).open(pipe.encode(), os.O_RDONLY))
        else:
            handle = MPI.COMM_WORLD.recv(source=0)
            time.sleep(0.5)
            found = group.recv(kit.put(0 * values), 0) if way == "message" else kit.wrap(handle.open())
            assert np.array_equal(kit.get(found), values)
            os.close(os.open(pipe, os.O_WRONLY))


@pytest.mark.parametrize(("library", "way"), [("numpy", "message"), ("cupy", "message"), ("numpy", "handle")])
def test_its_memory_can_still_be_mapped(tmp_path, library, way):
    node = Node(gpus=2) if library == "cupy" else None
    jobs.call(check_while_the_gil_is_held, library, way, str(tmp_path), ranks=2, node=node).check()


@jobs.in_job(ranks=2)
def test_a_send_and_then_the_first_reduction_of_objects():
    """That is where mpi4py 4.1 holds it."""
    from mpi4py import MPI

    with mgs.Group(timeout=15) as group:
        x = np.full(100_000, group.rank)
        if group.rank == 0:
            group.send(x, 1)
        else:
            time.sleep(0.5)
            group.recv(x, 0)
        assert MPI.COMM_WORLD.allreduce(x.max()) == 0


@jobs.in_job(ranks=4)
def test_each_importer_takes_a_column_of_its_own():
    from mpi4py import MPI

    with mgs.Group(timeout=60) as group:  # all have mapped nothing yet, and start together
        handles = MPI.COMM_WORLD.allgather(group.export(group.empty(1, "int8")))
        opened = [handle.open() for handle in handles]
        columns = MPI.COMM_WORLD.allgather({owner: column for owner, (_, column) in ledger._ledgers.items()})
        for owner in columns[0] | columns[1]:
            assert sorted(each[owner] for each in columns if owner in each) == [0, 1, 2]
        del opened


def test_only_a_segment_is_reopened():
    (pages, fd), other = segment.create(1), segment.memfd("other")
    pages.bytes[0] = 7
    assert segment.adopt(segment.reopen(os.getpid(), fd)).bytes[0] == 7
    assert segment.reopen(os.getpid(), other) is segment.reopen(0, fd) is None
    os.close(fd)
    os.close(other)


FIRST_REDUCTIONS = """
import os, sys, threading, time
from mpi4py import MPI

world = MPI.COMM_WORLD
inter = MPI.COMM_SELF.Create_intercomm(0, world, 1 - world.rank)
calls = [world.allreduce, world.Dup().reduce, world.Split().scan, MPI.Intracomm(world.Dup()).exscan, inter.allreduce]
for number, call in enumerate(calls):
    path = os.path.join(sys.argv[1], str(number))
    if world.rank == 0:
        threading.Timer(0.1, os.mkdir, [path]).start()
    while world.rank == 1 and not os.path.exists(path):
        time.sleep(0.01)
    call(1)
"""


def test_under_run_threads_go_on_during_a_first_reduction_of_objects(tmp_path):
    """Rank 1 joins each only after a thread of rank 0 has run."""
    jobs.run("-m", "mpigpushare", "run", "-c", FIRST_REDUCTIONS, str(tmp_path), ranks=2, timeout=60).check()
