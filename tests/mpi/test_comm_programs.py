"""The habits of real mpi4py programs, on Comm against mpi4py's own on host copies."""

import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.MPI import DOUBLE, IN_PLACE, Request

import mpigpushare as mgs
from mpigpushare.compat import requests
from tests.support import kits
from tests.support.twins import compare, complete_by_testing, each_of

pytestmark = pytest.mark.once


def scalars(p):
    for dtype in ("float64", "int64", "complex128"):
        p.comm.Allreduce(p.data(dtype=dtype), p.blank(dtype=dtype))
        p.comm.Iallreduce(IN_PLACE, p.data(dtype=dtype)).Wait()
        p.comm.Allgather(p.data(dtype=dtype), p.blank(p.size, dtype=dtype))


def boundary_values_set_during_a_neighbour_exchange(p):
    line, grid = p.comm.Create_cart([p.size], periods=[False]), p.data(4, 6)
    columns = [DOUBLE.Create_subarray((4, 6), (4, 1), (0, index)).Commit() for index in (1, 4, 0, 5)]
    ends = p.blank(2, 3)
    pending = [
        line.Ineighbor_alltoallw([grid, columns[:2]], [grid, columns[2:]]),
        line.Ineighbor_allgather(p.data(3), ends),
    ]
    for side, neighbour in zip((0, -1), line.Shift(0, 1), strict=True):
        if neighbour == MPI.PROC_NULL:
            p.kit.write(grid[:, side], -1)
            p.kit.write(ends[side], -2)
    p.kit.synchronize()
    Request.Waitall(pending)
    for each in (line, *columns):
        each.Free()


def datatypes_that_are_empty_or_repeat_entries(p):
    empty = DOUBLE.Create_indexed([], []), DOUBLE.Create_vector(0, 1, 2), DOUBLE.Create_indexed([0, 0], [1, 5])
    for datatype in (*empty, DOUBLE.Create_indexed_block(1, [4, 4, 0]), DOUBLE.Create_indexed_block(1, [2, 0, 0])):
        p.comm.Sendrecv([p.data(6), 1, datatype.Commit()], p.next, 0, p.blank(4), p.previous)
        if not datatype.size:
            p.comm.Sendrecv(p.data(0), p.next, 0, [p.blank(6), 1, datatype], p.previous)
            p.comm.Bcast([p.data(6), 1, datatype])
        datatype.Free()


def messages_that_lie_below_their_address(p):
    below = DOUBLE.Create_hindexed([1], [-8 * p.size]).Commit()
    x, out = ([each[p.size :], 1, below] for each in (p.data(2 * p.size), p.blank(2 * p.size)))
    p.comm.Ialltoall(x, out).Wait()
    below.Free()


def half_of_a_large_array(p):
    half = DOUBLE.Create_subarray((3, 90_000), (2, 45_000), (1, 7)).Commit()
    p.comm.Sendrecv([p.data(3, 90_000), 1, half], p.next, 0, [p.blank(3, 90_000), 1, half], p.previous)
    half.Free()


def receive_buffers_with_room_to_spare(p):
    counts = [rank + 1 for rank in range(p.size)]
    for _ in range(2):
        p.comm.Scatterv([p.data(sum(counts)), counts], p.blank(p.size + 2))
        p.comm.Gatherv(p.data(1), [p.blank(2 * p.size), 2])
        p.comm.Allreduce(IN_PLACE, p.data(2))


def nothing_for_a_buffer_away_from_the_root(p):
    counts, places = [2] * p.size, list(range(0, 2 * p.size, 2))
    p.comm.Gatherv(p.data(2), [None if p.rank else p.blank(2 * p.size), counts, places, DOUBLE])
    p.comm.Scatterv([None, counts, places] if p.rank else [p.data(2 * p.size), counts], p.blank(2))


def large_arrays_that_come_back(p):
    whole, part = p.data(p.size, 40_000), p.blank(40_000)
    for _ in range(3):
        p.comm.Scatter(None if p.rank else whole, part)
        part += p.rank
        p.comm.Gather(part, whole, p.last)
        p.comm.Bcast(whole, p.last)


def temporaries(p):
    out, x = p.blank(3, 20_000), p.data(20_000)
    pending = [p.comm.Isend(x + tag, p.next, tag) for tag in range(3)]
    pending += [p.comm.Irecv(out[tag], p.previous, tag) for tag in range(3)]
    p.comm.Allreduce(x * 2, p.blank(20_000))
    Request.Waitall(pending)


def counts_that_change_in_place(p):
    x, out, counts = p.data(2 * p.size), p.blank(2 * p.size), np.ones(p.size, int)
    for _ in range(2):
        p.comm.Alltoallv([x, counts], [out, counts])
        p.see(out)
        counts += 1


PIECES = [
    *(scalars, boundary_values_set_during_a_neighbour_exchange, datatypes_that_are_empty_or_repeat_entries),
    *(receive_buffers_with_room_to_spare, nothing_for_a_buffer_away_from_the_root, large_arrays_that_come_back),
    *(half_of_a_large_array, messages_that_lie_below_their_address, temporaries, counts_that_change_in_place),
]


@each_of(PIECES)
def test_a_program_equals_mpi4pys(piece, comm, kit):
    compare(piece, comm, kit)
    assert not requests._entries


@pytest.mark.size(2)
@pytest.mark.one_node
def test_threads_may_call_collectives_on_one_stream_in_any_order(comm, gpu_kit, gpu):
    def work(own):
        with gpu.current():
            x = gpu_kit.put(np.ones(5))
            for _ in range(20):
                gpu_kit.write(x, 1)
                own.Allreduce(IN_PLACE, x)
            return gpu_kit.get(x).tolist()

    duplicates = [mgs.Comm(comm).Dup() for _ in range(3)]
    with ThreadPoolExecutor(len(duplicates)) as pool:
        found = [*map(work, duplicates), *pool.map(work, duplicates)]
    for own in duplicates:
        own.Free()
    assert found == [[comm.size] * 5] * 6


@pytest.mark.worlds("alone-1", "real-2")  # on COMM_SELF, and importing PyTorch takes seconds
def test_counts_in_a_tensor_are_read_at_every_call(gpu_kit):
    torch = pytest.importorskip("torch")
    ours, counts = mgs.Comm(MPI.COMM_SELF), torch.tensor([1])
    x, out = gpu_kit.put(np.ones(3)), gpu_kit.put(np.zeros(3))
    for _ in range(2):
        ours.Alltoallv([x, counts], [out, counts])
        counts += 1
    assert gpu_kit.get(out).tolist() == [1, 1, 0]


def test_an_array_of_records_moves_with_a_datatype(comm, gpu_kit):
    ours, x = mgs.Comm(comm), gpu_kit.put(np.arange(6.0) + comm.rank)
    interface = {"version": 3, "data": (gpu_kit.address(x), False), "shape": (3,), "typestr": "|V16"}
    records, pair = types.SimpleNamespace(__cuda_array_interface__=interface), DOUBLE.Create_contiguous(2).Commit()
    ours.Sendrecv_replace([records, pair], (comm.rank - 1) % comm.size)
    ours.Bcast([records, MPI.BYTE])
    pair.Free()
    assert gpu_kit.get(x).tolist() == (np.arange(6.0) + 1 % comm.size).tolist()
    with pytest.raises(ValueError, match="cannot map"):
        ours.Bcast(records)


@pytest.mark.gpu
def test_a_send_under_a_blocking_stream_comes_after_the_default_stream():
    gpu_kit = kits.by_name("cupy")  # only CuPy makes blocking streams
    x, out, stream = gpu_kit.put(np.zeros(2)), np.zeros(2), gpu_kit.xp.cuda.Stream()
    gpu_kit.delay(0.1)
    gpu_kit.write(x, 1)
    with stream:
        mgs.Comm(MPI.COMM_SELF).Sendrecv(x, 0, 0, out)
    assert out.tolist() == [1, 1]


@pytest.mark.size(2)
def test_persistent_requests_go_on_after_a_wait_that_failed(comm, gpu_kit):
    ours, after, before = mgs.Comm(comm), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    x, out = gpu_kit.put(np.ones(2)), gpu_kit.put(np.zeros(2))
    both = [ours.Recv_init(out, before, 1), ours.Send_init(x, after, 1)]
    MPI.Prequest.Startall(both)
    short = comm.Irecv(np.zeros(1), before, 2)
    comm.Barrier()
    comm.Send(np.ones(2), after, 2)
    with pytest.raises(MPI.Exception):
        complete_by_testing([*both, short])
    Request.Waitall(both)
    found = gpu_kit.get(out).tolist()
    gpu_kit.write(x, 2)
    MPI.Prequest.Startall(both)
    Request.Waitall(both)
    for request in both:
        request.Free()
    assert found + gpu_kit.get(out).tolist() == [1, 1, 2, 2]
