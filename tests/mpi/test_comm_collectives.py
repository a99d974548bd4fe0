"""Comm's collectives against mpi4py's own on host copies, and the route that each takes."""

import contextlib
import math
import types

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.MPI import DOUBLE, IN_PLACE

import mpigpushare as mgs
from mpigpushare.compat import scratch, serving, statistics
from mpigpushare.errors import CudaError
from tests.support import datatypes, kits
from tests.support.twins import compare, each_of

pytestmark = pytest.mark.once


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
    "Reduce_scatter unevenly": lambda p: (p.data(sum(ragged(p))), p.blank(2 * p.rank), ragged(p)),
    "Allgatherv with gaps": lambda p: (p.data(2), spaced(p)),
    "Gatherv with gaps": lambda p: (p.data(2), spaced(p), p.last),
    "Scatterv with gaps": lambda p: (spaced(p), p.data(2)),
    "Alltoallv strided": lambda p: ([p.data(p.size * 4), (2, 4), DOUBLE], spaced(p)),
    "Alltoallw": lambda p: (
        [p.data(p.size), [1] * p.size, [8 * rank for rank in range(p.size)], [DOUBLE] * p.size],
        [p.blank(p.size * 2), ([1] * p.size, [16 * rank for rank in range(p.size)]), [DOUBLE] * p.size],
    ),
    "Allgatherv in place with gaps": lambda p: (IN_PLACE, spaced(p)),
    "Gatherv in place with gaps": lambda p: (at_root(p, IN_PLACE, p.data(2)), spaced(p), p.last),
    "Scatterv in place with gaps": lambda p: (spaced(p), at_root(p, IN_PLACE, p.blank(2)), p.last),
    "Alltoallv in place with gaps": lambda p: (IN_PLACE, spaced(p)),
    "Alltoallw in place": lambda p: (
        IN_PLACE,
        [p.data(p.size * 2), [1] * p.size, [16 * rank for rank in range(p.size)], [DOUBLE] * p.size],
    ),
}
STAGED = {
    "Allreduce of pairs": lambda p: (IN_PLACE, [p.data(6, dtype="int32"), MPI.TWOINT], MPI.MAXLOC),
    "Allreduce with lxor": lambda p: (p.data(9, dtype="int32"), p.blank(9, dtype="int32"), MPI.LXOR),
}
CASES = DIRECT | STAGED


@pytest.fixture
def staged_calls(monkeypatch):
    calls, stage = [], serving.stage
    monkeypatch.setattr(serving, "stage", lambda stock, *rest: calls.append(stock.name) or stage(stock, *rest))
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
    x = p.kit.put(np.arange(3, dtype="int16") + p.rank)
    p.comm.Exscan(IN_PLACE, x, MPI.PROD)
    p.see(x if p.rank else None)


def reduce_scatter_in_place(p):
    for method, counts in ((p.comm.Reduce_scatter_block, ()), (p.comm.Reduce_scatter, ([2] * p.size,))):
        x = p.kit.put(np.arange(2.0 * p.size) + p.rank)
        method(IN_PLACE, x, *counts)
        p.see(x[:2])
    x = p.kit.put(np.arange(2.0 * p.size) + p.rank)
    p.comm.Ireduce_scatter_block(IN_PLACE, x).Wait()
    p.see(x[:2])


def reduce_scatter_unevenly_in_place(p):
    counts = [rank + 1 for rank in range(p.size)]
    x = p.kit.put(np.arange(float(sum(counts))) + p.rank)
    p.comm.Reduce_scatter(IN_PLACE, x, counts)
    p.see(x[: p.rank + 1])


def keywords(p):
    p.comm.Reduce(recvbuf=p.blank(3), root=p.last, sendbuf=p.data(3), op=MPI.MAX)
    for _ in range(2):
        p.comm.Bcast(root=0, buf=p.put(np.full(1, p.rank + 1)))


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


def halos(p):
    """Along the second axis a rank is both its own neighbours, and with two ranks so is its peer along the first."""
    torus, grid = p.comm.Create_cart([p.size, 1], periods=[True, True]), p.put(np.arange(30.0) + 100 * p.rank)
    faces = [((1, 4), (1, 1)), ((1, 4), (3, 1)), ((3, 1), (1, 1)), ((3, 1), (1, 4))]
    ghosts = [((1, 4), (0, 1)), ((1, 4), (4, 1)), ((3, 1), (1, 0)), ((3, 1), (1, 5))]
    sent, received = ([DOUBLE.Create_subarray((5, 6), *each).Commit() for each in side] for side in (faces, ghosts))
    torus.Neighbor_alltoallw([grid, sent], [grid, received])
    for each in (*sent, *received, torus):
        each.Free()


def graphs(p):
    """Equal calls on communicators that differ only in their edges."""
    x, out = p.data(2), p.blank(2)
    for ends in ([p.previous], [p.next]), ([p.next], [p.previous]):
        ring = p.comm.Create_dist_graph_adjacent(*ends)
        ring.Neighbor_alltoall(x, out)
        p.see(out)
        ring.Free()
    star = p.comm.Create_dist_graph_adjacent([] if p.rank else range(p.last, 0, -1), [0] if p.rank else [])
    star.Neighbor_allgather(x, [p.blank(2 * p.size), 2, DOUBLE])
    star.Free()


def resplit(p):
    """Bare pointers, and datatypes that are made anew for each call and so reuse handles."""
    x, out = p.data(4, 3 * p.size), p.blank(4 * p.size, 3)
    for width in (3, 2, 3):
        sent = [DOUBLE.Create_subarray(x.shape, (4, width), (0, 3 * r)).Commit() for r in range(p.size)]
        received = [DOUBLE.Create_subarray(out.shape, (4, width), (4 * r, 0)).Commit() for r in range(p.size)]
        p.kit.write(out, -1)
        pointers = [MPI.buffer.fromaddress(p.kit.address(each), 0) for each in (x, out)]
        p.comm.Alltoallw([pointers[0], sent], [pointers[1], received])
        p.see(out)
        for each in (*sent, *received):
            each.Free()


def transpositions(p):
    """Strided on either side, on both, backwards, and on only some ranks."""

    def side(how):
        made.append(column := DOUBLE.Create_vector(3, 2, 2 * p.size).Commit())
        starts = {"columns": range(0, 16 * p.size, 16), "rows": range(0, 48 * p.size, 48)}.get(how)
        counts, kinds = ([6], [DOUBLE]) if how == "rows" else ([1], [column])
        starts = starts or range(16 * p.last, -1, -16)
        return [p.data(6 * p.size), counts * p.size, list(starts), kinds * p.size]

    made, varying = [], "rows" if p.rank else "columns"
    for sides in ("columns", "rows"), ("rows", "columns"), ("backwards", "columns"), (varying, "rows"):
        p.comm.Alltoallw(*map(side, sides))
    for each in made:
        each.Free()


def gather_of_columns(p):
    counts, made = [rank + 1 for rank in range(p.size)], []
    for width in (p.rank + 1, sum(counts)):
        made += [column := DOUBLE.Create_vector(5, 1, width), column.Create_resized(0, 8).Commit()]
    p.comm.Allgatherv([p.data(5, p.rank + 1), p.rank + 1, made[1]], [p.blank(5, sum(counts)), counts, made[3]])
    for each in made:
        each.Free()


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


@each_of([reduce_scatter_in_place, host_to_gpu_and_back, user_op, neighbours, between_groups])
def test_other_collectives_equal_mpi4pys(piece, comm, kit):
    compare(piece, comm, kit)


@each_of(
    [
        *(exscan, reduce_scatter_unevenly_in_place, keywords, equal_signatures_of_other_types),
        *(transposing_alltoall, halos, graphs, resplit, transpositions, gather_of_columns),
    ]
)
def test_these_stay_on_the_gpus_and_equal_mpi4pys(piece, comm, gpu_kit, staged_calls):
    compare(piece, comm, gpu_kit)
    assert staged_calls == []


def with_random_datatypes(p, name, seed):
    """Each rank has datatypes of its own, and blocks in an order of its own, with gaps between them."""
    with contextlib.ExitStack() as stack:
        made = [
            stack.enter_context(datatypes.random_datatype(np.random.default_rng([seed, each]), 2, [MPI.SHORT]))
            for each in range(3)
        ]
        unit, rng = math.lcm(*(each.size for each in made)), np.random.default_rng([seed, p.rank, 7])
        # Open MPI's own Allgatherv chooses its algorithm by each rank's datatype, and hangs if they differ.
        pick = (np.random.default_rng(seed) if name == "Allgatherv" else rng).integers

        def spec(form, units):
            kinds = [made[pick(3)] for _ in units] if form == "w" else [made[pick(3)]] * len(units)
            counts = [n * unit // kind.size for n, kind in zip(units, kinds, strict=True)]
            starts, end = [0] * len(units), 0
            for index in rng.permutation(len(units)):
                starts[index] = end + kinds[index].extent * int(rng.integers(2))
                end = starts[index] + counts[index] * kinds[index].extent
            memory = p.put(rng.integers(0, 256, end + 1, np.uint8))
            if form == "w":
                return [memory, counts, starts, kinds]
            layout = [counts, [start // kinds[0].extent for start in starts]] if form == "v" else counts[:1]
            return [memory, *layout, kinds[0]]

        form, root = name[-1], seed % p.size
        each = [(seed + rank) % 3 if form in "vw" else 1 for rank in range(p.size)]
        if name == "Bcast":
            p.comm.Bcast(spec("", [1]), root)
        elif name.startswith("Alltoall"):
            units = [(n + p.rank) % 3 for n in each] if form in "vw" else each
            getattr(p.comm, name)(spec(form, units), spec(form, units))
        elif name.startswith("Scatter"):
            getattr(p.comm, name)(spec(form, each), spec("", [each[p.rank]]), root)
        else:
            getattr(p.comm, name)(spec("", [each[p.rank]]), spec(form, each), *[root] * name.startswith("Gather"))


@pytest.mark.size(2)  # on one rank, Open MPI's own Alltoallw multiplies the displacements by the extent
@pytest.mark.parametrize(
    "name", ["Bcast", "Alltoallw", *(n + v for n in ("Gather", "Scatter", "Allgather", "Alltoall") for v in ("", "v"))]
)
def test_random_datatypes_stay_on_the_gpus_and_equal_mpi4pys(name, comm, gpu_kit, staged_calls):
    for seed in range(100 * len(name), 100 * len(name) + 4):
        compare(lambda p, seed=seed: with_random_datatypes(p, name, seed), comm, gpu_kit)
    assert staged_calls == []


def test_the_scratch_grows_and_a_large_one_is_not_kept(comm, gpu_kit, gpu, monkeypatch, staged_calls):
    def piece(p):
        for length in (100, 1000, 3000, 100):
            every_other = DOUBLE.Create_vector(length, 1, 2).Commit()
            p.comm.Bcast([p.data(2 * length), 1, every_other])
            every_other.Free()

    monkeypatch.setattr(scratch, "_LEAST_BYTES", 1 << 10)
    monkeypatch.setattr(scratch, "MOST_KEPT_BYTES", 1 << 13)
    monkeypatch.setattr(scratch, "_kept", {})
    compare(piece, comm, gpu_kit)
    assert (staged_calls, scratch._kept[gpu].memory.size) == ([], 1 << 13)


@pytest.mark.size(2)  # one rank's counts are equal, and need no packing
def test_all_ranks_stage_if_one_has_no_memory_for_packing(comm, gpu_kit, monkeypatch, staged_calls):
    def refuse(gpu, nbytes):
        raise CudaError("out of memory")

    if comm.rank == comm.size - 1:
        monkeypatch.setattr(scratch, "take", refuse)
    compare(reduce_scatter_unevenly_in_place, comm, gpu_kit)
    assert staged_calls == ["Reduce_scatter"]


def test_a_root_may_send_from_a_buffer_that_cannot_be_written(comm, gpu_kit, staged_calls):
    x = gpu_kit.put(np.full(3, comm.rank + 1.0))
    frozen = {**x.__cuda_array_interface__, "data": (gpu_kit.address(x), comm.rank == 0)}
    mgs.Comm(comm).Bcast(types.SimpleNamespace(__cuda_array_interface__=frozen))
    assert (gpu_kit.get(x).tolist(), staged_calls) == ([1, 1, 1], [])


def test_each_route_is_counted(comm, gpu_kit, monkeypatch):
    monkeypatch.setattr(statistics, "totals", {})
    x = gpu_kit.put(np.ones(4, "int32"))
    for op in (MPI.SUM, MPI.SUM, MPI.LXOR):
        mgs.Comm(comm).Allreduce(IN_PLACE, x, op)
    assert statistics.totals["Allreduce", statistics.GROUP, ""][:2] == [2, 32]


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
    own.Allreduce(IN_PLACE, gpu_kit.put(np.zeros(1)))
    own._comm_group.group.trim()
    x = gpu_kit.put(np.zeros((1 << 9, 1 << 8), "float32"))
    for _ in range(3):
        gpu_kit.write(x, 1)
        own.Allreduce(IN_PLACE, x[1:])
    mappings = own._comm_group.group._engine.worker.mappings

    def lent():
        return [each for each in mappings._grants.copy() if each.is_lent]

    assert (gpu_kit.get(x)[1:] == own.size).all()
    assert len(lent()) == 1 or own.rank == 0
    del x
    own.Allreduce(IN_PLACE, gpu_kit.put(np.zeros(1)))
    assert not lent()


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


@pytest.mark.size(3)
@pytest.mark.parametrize("name", ["Alltoallv", "Gatherv"])
def test_counts_that_match_only_in_total_are_left_to_mpi(own, gpu_kit, name, monkeypatch):
    reasons, twos = [], [2] * own.size
    monkeypatch.setattr(serving, "stage", lambda *arguments: reasons.append(arguments[-1]))
    expected = [2, 1, 3, *twos[3:]]
    x, out = gpu_kit.put(np.ones(2 if name == "Gatherv" else sum(twos))), gpu_kit.put(np.zeros(sum(expected)))
    getattr(own, name)(x, [out, expected])
    assert reasons == ["the Group refused the call"] and not gpu_kit.get(out).any()
