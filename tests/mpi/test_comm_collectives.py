"""Comm's collectives against mpi4py's own on host copies, and the route that each takes."""

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.MPI import DOUBLE, IN_PLACE

import mpigpushare as mgs
from mpigpushare.compat import serving, translation
from mpigpushare.sharing import registrations
from tests.support import kits
from tests.support.twins import compare, each_of


def ragged(p):
    """The first is zero."""
    return [2 * rank for rank in range(p.size)]


def pairs(p):
    return [(p.rank + other) % 3 for other in range(p.size)]


def at_root(p, value, elsewhere=None):
    return value if p.rank == p.last else elsewhere


def spaced(p):
    return [p.blank(p.size * 5), [2] * p.size, [5 * rank + 1 for rank in reversed(range(p.size))], DOUBLE]


#: A method and its arguments, which a Group can express.
DIRECT = {
    "Allreduce": lambda p: (p.data(3, 5), p.blank(15)),
    "Allreduce in place": lambda p: (IN_PLACE, p.data(700, dtype="int32"), MPI.MAX),
    "Allreduce of a part": lambda p: ([p.data(9), (4, 3), DOUBLE], [p.blank(9), 4, 5, "d"], MPI.PROD),
    "Allreduce of complex": lambda p: (p.data(4, dtype="complex64"), p.blank(4, dtype="complex64")),
    "Allreduce of bool": lambda p: (p.data(40, dtype=bool), p.blank(40, dtype=bool), MPI.LAND),
    "Allreduce as another type": lambda p: (None, [p.data(8, dtype="uint8"), MPI.INT], MPI.BXOR),
    "Allreduce of other shapes": lambda p: (IN_PLACE, p.data(2, 6).T if p.rank else p.data(12)),
    "Allreduce of nothing": lambda p: (p.data(0), p.blank(0)),
    "Reduce": lambda p: (p.data(7), at_root(p, p.blank(7)), MPI.MIN, p.last),
    "Reduce in place": lambda p: (at_root(p, IN_PLACE, p.data(7)), p.data(7), MPI.SUM, p.last),
    "Scan": lambda p: (p.data(7), p.blank(7)),
    "Reduce_scatter_block": lambda p: (p.data(p.size * 3), p.blank(3)),
    "Reduce_scatter": lambda p: (p.data(p.size * 3), p.blank(3), [3] * p.size),
    "Bcast": lambda p: (p.data(4, 2), p.last),
    "Bcast of a part": lambda p: ([p.data(9 + p.rank), (5, p.rank), DOUBLE],),
    "Gather": lambda p: (p.data(3), p.blank(p.size * 3), p.last),
    "Gather in place": lambda p: (at_root(p, IN_PLACE, p.data(3)), at_root(p, p.data(p.size, 3)), p.last),
    "Scatter": lambda p: (at_root(p, p.data(p.size * 3)), p.blank(3), p.last),
    "Scatter in place": lambda p: (p.data(p.size, 3), at_root(p, IN_PLACE, p.blank(3)), p.last),
    "Allgather": lambda p: (p.data(3, dtype="int16"), p.blank(3 * p.size, dtype="int16")),
    "Allgather in place": lambda p: (IN_PLACE, p.data(p.size, 3)),
    "Alltoall": lambda p: (p.data(p.size * 2), p.blank(p.size, 2)),
    "Alltoall in place": lambda p: (IN_PLACE, p.data(p.size * 2)),
    "Allgatherv": lambda p: (p.data(2 * p.rank), [p.blank(99), ragged(p)]),
    "Allgatherv in place": lambda p: (IN_PLACE, [p.data(99), np.array(ragged(p)), DOUBLE]),
    "Alltoallv": lambda p: ([p.data(20), pairs(p)], [p.blank(20), (pairs(p), None), DOUBLE]),
    "Alltoallv in place": lambda p: (IN_PLACE, [p.data(20), pairs(p)]),
    "Gatherv": lambda p: (p.data(2 * p.rank), at_root(p, [p.blank(99), ragged(p)]), p.last),
    "Gatherv in place": lambda p: (at_root(p, IN_PLACE, p.data(2 * p.rank)), [p.data(99), ragged(p)], p.last),
    "Scatterv": lambda p: (at_root(p, [p.data(99), ragged(p)]), p.blank(2 * p.rank), p.last),
    "Scatterv evenly": lambda p: (p.data(2 * p.size + 1), p.blank(2 + (p.rank == 0))),
}
STAGED = {
    "Allreduce of pairs": lambda p: (IN_PLACE, [p.data(6, dtype="int32"), MPI.TWOINT], MPI.MAXLOC),
    "Allreduce with lxor": lambda p: (p.data(9, dtype="int32"), p.blank(9, dtype="int32"), MPI.LXOR),
    "Reduce_scatter unevenly": lambda p: (p.data(sum(ragged(p))), p.blank(2 * p.rank), ragged(p)),
    "Allgatherv with gaps": lambda p: (p.data(2), spaced(p)),
    "Gatherv with gaps": lambda p: (p.data(2), spaced(p), p.last),
    "Scatterv with gaps": lambda p: (spaced(p), p.data(2)),
    "Alltoallv strided": lambda p: ([p.data(p.size * 4), (2, 4), DOUBLE], spaced(p)),
    "Alltoallw": lambda p: (
        [p.data(p.size), [1] * p.size, [8 * rank for rank in range(p.size)], [DOUBLE] * p.size],
        [p.blank(p.size * 2), ([1] * p.size, [16 * rank for rank in range(p.size)]), [DOUBLE] * p.size],
    ),
}
CASES = DIRECT | STAGED


@pytest.fixture
def staged_calls(monkeypatch):
    calls, stage = [], serving._stage
    monkeypatch.setattr(serving, "_stage", lambda stock, *rest: calls.append(stock.name) or stage(stock, *rest))
    return calls


@pytest.fixture
def own(comm):
    duplicate = mgs.Comm(comm).Dup()
    yield duplicate
    duplicate.free()


def blocking(case):
    return lambda p: getattr(p.comm, case.split()[0])(*CASES[case](p))


@pytest.mark.parametrize("case", CASES)
def test_a_blocking_collective_equals_mpi4pys(case, comm, kit, staged_calls):
    compare(blocking(case), comm, kit)
    if comm.size > 1 or case in DIRECT:
        assert len(staged_calls) == (kit.on_gpu and case in STAGED)


def test_nonblocking_collectives_equal_mpi4pys(comm, kit):
    def piece(p):
        methods = {case: getattr(p.comm, "I" + case.split()[0].lower()) for case in CASES}
        MPI.Request.Waitall([method(*CASES[case](p)) for case, method in methods.items()])

    compare(piece, comm, kit)


@pytest.mark.parametrize("case", ["Allreduce in place", "Bcast", "Alltoallv", "Gatherv with gaps"])
def test_persistent_collectives_equal_mpi4pys(case, comm, kit):
    def piece(p):
        arguments = CASES[case](p)
        request = getattr(p.comm, case.split()[0] + "_init")(*arguments)
        changing = next(each[0] if isinstance(each, list) else each for each in arguments if each is not IN_PLACE)
        for _ in range(2):
            changing += 1
            request.Start()
            request.Wait()
            p.see(changing)
        request.Free()

    compare(piece, comm, kit)


@pytest.mark.size(2)
def test_ranks_may_mix_host_and_gpu_buffers(comm, gpu_kit):
    for case in CASES:
        compare(blocking(case), comm, kits.by_name("numpy") if comm.rank == 1 else gpu_kit)


def exscan(p):
    out = p.kit.put(np.zeros(4))
    p.comm.Exscan(p.data(4), out)
    p.see(out if p.rank else None)


def reduce_scatter_in_place(p):
    for method, counts in ((p.comm.Reduce_scatter_block, ()), (p.comm.Reduce_scatter, ([2] * p.size,))):
        x = p.kit.put(np.arange(2.0 * p.size) + p.rank)
        method(IN_PLACE, x, *counts)
        p.see(x[:2])
    x = p.kit.put(np.arange(2.0 * p.size) + p.rank)
    p.comm.Ireduce_scatter_block(IN_PLACE, x).Wait()
    p.see(x[:2])


def keywords(p):
    p.comm.Reduce(recvbuf=p.blank(3), root=p.last, sendbuf=p.data(3), op=MPI.MAX)


def host_to_gpu_and_back(p):
    out = np.zeros(3)
    p.comm.Allreduce(np.full(3, p.rank + 1.0), p.blank(3))
    p.comm.Allreduce(p.data(3), out)
    p.see(out)


def user_op(p):
    def function(incoming, result, datatype):
        np.frombuffer(result)[:] = np.frombuffer(incoming) * 2 + np.frombuffer(result) * 2

    op = MPI.Op.Create(function, commute=False)
    p.comm.Allreduce(p.data(5), p.blank(5), op)
    op.Reduce_local(p.data(3), p.data(3))
    op.Free()


def equal_signatures_of_other_types(p):
    triple = DOUBLE.Create_contiguous(3).Commit()
    shuffled = DOUBLE.Create_indexed([1, 1, 1], [2, 0, 1]).Commit()
    spread = DOUBLE.Create_vector(3, 1, 2).Commit()
    for datatype in (triple, shuffled, spread):
        x = p.put(np.arange(12.0) * (p.rank + 1))
        p.comm.Bcast([x, 2, datatype] if p.rank == p.last else [x, 6, DOUBLE])
        datatype.Free()


def transposing_alltoall(p):
    column = DOUBLE.Create_vector(4, 1, 2 * p.size)
    resized = column.Create_resized(0, 8).Commit()
    p.comm.Alltoall(p.data(p.size, 8), [p.blank(4, 2 * p.size), 2, resized])
    resized.Free()
    column.Free()


def neighbours(p):
    line = p.comm.Create_cart([p.size], periods=[False])
    line.Neighbor_allgather(p.data(2), p.blank(4))
    line.Ineighbor_alltoall(p.data(4), p.blank(4)).Wait()
    line.Neighbor_alltoallv([p.data(5), [2, 2], [3, 0], DOUBLE], [p.blank(6), (2, 3), DOUBLE])
    line.Free()
    ring = p.comm.Create_dist_graph_adjacent([p.previous], [p.next])
    ring.Neighbor_allgatherv(p.data(2), [p.blank(5), [2], [1], DOUBLE])
    ring.Free()
    if MPI.get_vendor()[0] == "Open MPI":  # whose graphs may have null edges
        ends = [p.previous if p.rank else MPI.PROC_NULL], [p.next if p.next else MPI.PROC_NULL]
        chain = p.comm.Create_dist_graph_adjacent(*ends)
        chain.Ineighbor_alltoall(p.data(4), p.blank(4)).Wait()
        chain.Free()


def between_groups(p):
    if p.size == 1:
        return p.see("there is only one")
    half = p.comm.Split(min(p.rank, 1))
    inter = half.Create_intercomm(0, p.comm, int(p.rank == 0))
    root = 0 if p.rank == 0 else MPI.ROOT if p.rank == 1 else MPI.PROC_NULL
    inter.Bcast(p.data(3), root)
    inter.Gather(p.data(2), p.blank(2), root)
    inter.Allgather(p.data(2), p.blank(2 * inter.remote_size))
    inter.Allreduce(p.data(2), p.blank(2))
    merged = inter.Merge(p.rank > 0)
    merged.Allreduce(IN_PLACE, p.data(2))
    return [each.Free() for each in (merged, inter, half)]


@each_of(
    [
        *(exscan, reduce_scatter_in_place, keywords, host_to_gpu_and_back, user_op),
        *(equal_signatures_of_other_types, transposing_alltoall, neighbours, between_groups),
    ]
)
def test_other_collectives_equal_mpi4pys(piece, comm, kit):
    compare(piece, comm, kit)


@pytest.mark.parametrize("op", [MPI.SUM, MPI.LXOR], ids=["direct", "staged"])
def test_a_call_waits_for_the_current_stream_and_is_complete_on_return(op, comm, gpu_kit):
    x, out, expected = gpu_kit.put(np.zeros(50, "int32")), gpu_kit.put(np.zeros(50, "int32")), np.zeros(50, "int32")
    stream = gpu_kit.new_stream()
    for value in (1, 0, 3):
        gpu_kit.synchronize()
        with gpu_kit.use(stream):
            gpu_kit.delay(0.02 * (comm.rank == 0))
            gpu_kit.write(out, 9)
            gpu_kit.write(x, value * (comm.rank == 0))
            mgs.Comm(comm).Allreduce(x, out, op)
        comm.Allreduce(np.full(50, value * (comm.rank == 0), "int32"), expected, op)
        np.testing.assert_array_equal(gpu_kit.get(out), expected)


@pytest.mark.one_node
@pytest.mark.size(2)
def test_an_array_that_comes_back_is_mapped_until_it_dies(own, gpu_kit):
    registrations.forget_temporaries()
    x = gpu_kit.put(np.zeros((1 << 9, 1 << 8), "float32"))
    for _ in range(3):
        gpu_kit.write(x, 1)
        own.Allreduce(IN_PLACE, x[1:])
    grants = own._comm_group.group._engine.mappings._grants
    assert (gpu_kit.get(x)[1:] == own.size).all()
    assert len(grants) == 1 or own.rank == 0
    del x
    own.Allreduce(IN_PLACE, gpu_kit.put(np.zeros(1)))
    assert not grants


def test_all_to_alls_of_many_ranks_are_left_to_mpi(own, gpu_kit, monkeypatch):
    monkeypatch.setattr(translation, "MOST_PAIRWISE_RANKS", own.size - 1)
    for method in (own.Alltoall, own.Alltoallv):
        out = gpu_kit.put(np.zeros(own.size))
        method(gpu_kit.put(np.full(own.size, float(own.rank))), out)
        assert gpu_kit.get(out).tolist() == list(range(own.size))
    assert own._comm_group.group is None


def test_a_group_is_made_at_the_first_gpu_collective_and_goes_with_free(own, gpu_kit, gpu):
    own.Allreduce(IN_PLACE, np.ones(2))
    assert own._comm_group.group is None
    mgs.Comm(MPI.Intracomm(own)).Allreduce(IN_PLACE, gpu_kit.put(np.ones(2)))
    group = own._comm_group.group
    assert group.device == gpu.device
    assert group._membership.options.timeout is None
    own.Free()
    with pytest.raises(mgs.Error, match="closed"):
        group.barrier()


def test_the_group_also_goes_when_mpi4pys_own_object_is_freed(comm, gpu_kit):
    plain = comm.Dup()
    wrapped = mgs.Comm(plain)
    wrapped.Bcast(gpu_kit.put(np.ones(2)))
    group = wrapped._comm_group.group
    plain.Free()
    with pytest.raises(mgs.Error, match="closed"):
        group.barrier()


@pytest.mark.size(2)
def test_collectives_are_staged_with_a_warning_if_there_can_be_no_group(own, gpu_kit, monkeypatch, caplog):
    monkeypatch.setattr("mpigpushare.node.membership.MAX_GROUPS", 0 if own.rank == 1 else 256)
    x = gpu_kit.put(np.ones(2))
    for _ in range(2):
        own.Allreduce(IN_PLACE, x)
    assert gpu_kit.get(x).tolist() == [own.size**2] * 2
    assert caplog.text.count("staged through the host") == (own.rank == 0)


@each_of(
    {
        "counts differ": lambda p: p.comm.Allreduce(p.data(3), p.blank(4)),
        "types differ": lambda p: p.comm.Allreduce(p.data(4), p.blank(4, dtype="int64")),
        "no such root": lambda p: p.comm.Bcast(p.data(3), p.size),
        "undefined operation": lambda p: p.comm.Allreduce(IN_PLACE, p.data(3), MPI.BAND),
        "no whole count": lambda p: p.comm.Bcast([p.data(3, dtype="uint8"), DOUBLE]),
        "negative count": lambda p: p.comm.Bcast([p.data(3), -1, DOUBLE]),
        "displacement too large": lambda p: p.comm.Bcast([p.data(3), (1, 4), DOUBLE]),
        "too few counts": lambda p: p.comm.Allgatherv(p.data(1), [p.blank(9), [1] * (p.size + 1)]),
        "too many items": lambda p: p.comm.Bcast([p.data(3), 1, 0, DOUBLE, 0]),
        "unknown keyword": lambda p: p.comm.Bcast(p.data(3), rot=0),
        "missing argument": lambda p: p.comm.Allreduce(p.data(3)),
    }
)
def test_a_bad_call_raises_what_mpi4py_raises_and_writes_nothing(piece, comm, kit):
    def attempt(p):
        with pytest.raises((TypeError, ValueError, MPI.Exception)) as caught:
            piece(p)
        p.see(caught.type)

    compare(attempt, comm, kit)
