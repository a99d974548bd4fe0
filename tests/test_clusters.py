"""Every collective on three and four hosts: uneven, with interleaved ranks, and with one rank each."""

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.cuda import steps
from mpigpushare.node import process
from mpigpushare.transport import internode
from tests.simnode import Node
from tests.support import jobs, reference

pytestmark = pytest.mark.quick(1)
ROWS = 301
WINDOW_BYTES = 1024  # so that small arrays take several rounds
CASES = [("f4", "sum"), ("f2", "max"), ("f8", "avg"), ("i1", "lor")]

# The ranks on each host, and the Group rank of each rank of the job.
PLACEMENTS = {
    "uneven and interleaved": ([2, 1, 3], [1, 4, 2, 0, 3, 5]),
    "two or more on each": ([2, 3, 2], [0, 3, 1, 4, 6, 2, 5]),
    "one rank on each": ([1, 1, 1, 1], [2, 0, 3, 1]),
}


def check_fixed_sizes(group, put, get):
    for number, name in enumerate(reference.FIXED_SIZE):
        for turn, (dtype, op) in enumerate(CASES if name in reference.REDUCING else CASES[:2]):
            root = (number + turn) % group.size
            shape = (group.size, ROWS) if name in reference.BY_RANK else (3, ROWS)
            arrays = reference.inputs(group.size, shape, dtype, seed=turn, exact=True)
            found = getattr(group, name)(put(arrays[group.rank]), **reference.options(name, op, root))
            expected = reference.result(name, arrays, group.rank, op, root)
            if expected is None:
                assert found is None
            else:
                reference.assert_same_bits(get(found), expected, f"{name} of {dtype}")


def check_in_place(group, put, get):
    arrays = reference.inputs(group.size, (group.size, ROWS), "f4", exact=True)
    for name in ("allreduce", "scan", "bcast", "alltoall"):
        x = put(np.repeat(arrays[group.rank], 2, axis=1))[:, ::2]
        getattr(group, name)(x, out=x)
        reference.assert_same_bits(get(x), reference.result(name, arrays, group.rank), name)


def check_unequal_lengths(group, put, get):
    rank, ranks = group.rank, range(group.size)
    counts = [[(s + 2 * r) % 4 * 40 * (s != 1) for r in ranks] for s in ranks]
    arrays = [reference.random(s, (sum(counts[s]), 3), "i2") for s in ranks]
    reference.assert_same_bits(get(group.allgatherv(put(arrays[rank]))), np.concatenate(arrays))
    received = [arrays[s][sum(counts[s][:rank]) :][: counts[s][rank]] for s in ranks]
    reference.assert_same_bits(get(group.alltoallv(put(arrays[rank]), counts[rank])), np.concatenate(received))
    for root in (0, 1, group.size - 1):
        lists = [put(arrays[rank]), put(arrays[rank][:, 0])]
        gathered, scattered = group.gatherv(lists, root=root), group.scatterv(lists, counts[rank], root=root)
        reference.assert_same_bits(get(scattered[1]), received[root][:, 0])
        assert (gathered is None) == (rank != root)
        if gathered:
            reference.assert_same_bits(get(gathered[1]), np.concatenate(arrays)[:, 0])


def check_errors(group, put, get):
    is_last = group.rank == group.size - 1
    with pytest.raises(mgs.MismatchError, match="shape"):
        group.allreduce(put(np.ones(2 + is_last)))
    with pytest.raises(ValueError if is_last else mgs.PeerFailedError, match="op must be"):
        group.allreduce(put(np.ones(2)), op="mean" if is_last else "sum")
    assert (get(group.allreduce(put(np.ones(2)))) == group.size).all()


def check_cluster(hosts, order, on_gpu):
    from mpi4py import MPI

    internode.WINDOW_BYTES = WINDOW_BYTES
    own = MPI.COMM_WORLD.Get_rank()
    comm = MPI.COMM_WORLD.Split(0, order[own])
    # Under MPICH the hosts share one name, so the Group must tell them apart by something else.
    assert len(set(comm.allgather(process.me.host))) == (len(hosts) if MPI.get_vendor()[0] == "Open MPI" else 1)
    with mgs.Group(comm, timeout=100) as group:
        assert (group.rank, group.node.size) == (order[own], hosts[jobs.host_of_each(hosts)[own]])
        put, get = np.array, np.asarray
        if own in on_gpu:
            import cupy

            group.device.use()
            put, get = cupy.asarray, cupy.asnumpy
        for check in (check_fixed_sizes, check_in_place, check_unequal_lengths, check_errors):
            check(group, put, get)
    comm.Free()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_host_arrays(placement):
    hosts, order = PLACEMENTS[placement]
    jobs.call(check_cluster, hosts, order, [], ranks=len(order), hosts=hosts).check()


@pytest.mark.quick(0)
@pytest.mark.simulated
def test_a_host_of_gpu_arrays_a_lone_gpu_and_a_mixed_host():
    hosts, order = [2, 1, 2], [1, 4, 2, 0, 3]
    jobs.call(check_cluster, hosts, order, [0, 1, 2, 3], ranks=5, hosts=hosts, node=Node(gpus=2)).check()


def check_small_reductions(most):
    import cupy

    with mgs.Group(timeout=100) as group:
        calls, node = [], group._engine.selector.internode._resources
        node.on_node = lambda name, *rest, run=node.on_node: calls.append(name) or run(name, *rest)
        for nbytes, dtype, is_on_gpus in ((most, "f4", False), (most + 4, "f4", True), (64, "f2", True)):
            calls.clear()
            arrays = reference.inputs(group.size, [nbytes // np.dtype(dtype).itemsize], dtype, exact=True)
            found = group.allreduce(cupy.asarray(arrays[group.rank]))
            reference.assert_same_bits(cupy.asnumpy(found), reference.reduce(arrays))
            assert bool(calls) == (is_on_gpus and group.node.size > 1)


@pytest.mark.simulated
@pytest.mark.parametrize(("mps", "most"), [(False, 1 << 20), (True, 256 << 10)])
def test_ranks_that_share_a_gpu_leave_only_small_reductions_to_their_cpus(mps, most):
    jobs.call(check_small_reductions, most, ranks=3, hosts=(2, 1), node=Node(mps=mps)).check()


def check_small_copies(by_kernel):
    import cupy

    copied, copy = [], steps.queue_copy
    steps.queue_copy = lambda *arguments: copied.append(arguments) or copy(*arguments)
    with mgs.Group(timeout=100) as group:
        for count, has_memcpys in ((1 << 16, not by_kernel), (1 << 19, True)):
            copied.clear()
            arrays = reference.inputs(group.size, [count], "f4", exact=True)
            found = group.allreduce(cupy.asarray(arrays[group.rank]))
            reference.assert_same_bits(cupy.asnumpy(found), reference.reduce(arrays))
            assert bool(copied) == has_memcpys


@pytest.mark.simulated
@pytest.mark.parametrize("mps", [False, True])
def test_only_under_mps_do_kernels_copy_small_arrays(mps):
    """Time-sliced, a kernel would cost a context switch."""
    jobs.call(check_small_copies, mps, ranks=3, hosts=(2, 1), node=Node(mps=mps)).check()
