"""Rank 0 fills buffers on its GPU, and the other ranks read them in place. No call here is collective.

    mpiexec -n 3 python examples/producer_consumer.py

It needs CuPy and a GPU.
"""

import cupy
from mpi4py import MPI

import mpigpushare as mgs

BATCHES, LENGTH = 5, 1 << 16
comm = MPI.COMM_WORLD


def produce(group):
    consumers, ready = range(1, group.size), group.event()
    for batch in range(BATCHES):
        x = cupy.full(LENGTH, batch, "float32")
        handle = group.export(x)
        ready.record()  # before the message leaves: a wait covers only what has been recorded
        for rank in consumers:
            comm.send((handle, ready), rank)
        for rank in consumers:
            comm.recv(source=rank)
        handle.release()  # every consumer has opened it, and the memory lives as long as their views
    print(f"rank 0: made {BATCHES} batches")


def consume(group):
    total = cupy.zeros(LENGTH, "float32")
    for _ in range(BATCHES):
        handle, ready = comm.recv(source=0)
        x = cupy.from_dlpack(handle.open())
        ready.wait()  # holds the stream, not the CPU
        comm.send("opened", 0)
        total += x
    assert (total == sum(range(BATCHES))).all()
    print(f"rank {group.rank}: the sum of {BATCHES} batches is right")


with mgs.Group(comm) as group:
    if not group.device:
        raise SystemExit("this example needs a GPU")
    group.device.use()
    (consume if group.rank else produce)(group)
