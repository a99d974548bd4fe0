"""Ordinary calls that are captured in CUDA graphs."""

import gc
import time
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.arrays.frameworks import LIBRARIES
from mpigpushare.calls import graphs, worker
from tests.support import reference
from tests.support.layouts import Placed
from tests.support.polling import eventually
from tests.support.reference import assert_same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
one_node = pytest.mark.one_node


@pytest.fixture(params=["held", "of the graph"])
def memory(request, gpu_kit, monkeypatch):
    """Arrays count as the program's, or as from a graph's pool."""
    if request.param != "held":
        library = LIBRARIES[type(gpu_kit.put(np.zeros(1)))]
        monkeypatch.setattr(library, "are_of_graphs", lambda arrays: [True] * len(arrays))


def capture(kit, call):
    """Return what replays a call, and its result."""
    results = []
    return kit.capture(lambda: results.append(call())), results[0]


def neighbours(group):
    return (group.rank - 1) % group.size, (group.rank + 1) % group.size


@one_node
@pytest.mark.parametrize(("length", "kind"), [(5, "strided"), (300, "plain"), (40_001, "plain")])
def test_every_collective_in_one_graph(group, gpu_kit, memory, length, kind):
    kit, root, names = gpu_kit, group.size - 1, reference.FIXED_SIZE
    shapes = [(group.size, length) if name in reference.BY_RANK else (length,) for name in names]
    xs = [Placed(kit, group, np.zeros(shape, "f4"), kind).array for shape in shapes]

    def calls():
        return [
            getattr(group, name)(x, **reference.options(name, root=root)) for name, x in zip(names, xs, strict=True)
        ]

    replay, results = capture(kit, calls)
    for seed in range(3):
        inputs = [reference.inputs(group.size, shape, "f4", seed) for shape in shapes]
        for x, arrays in zip(xs, inputs, strict=True):
            kit.write(x, kit.put(arrays[group.rank]))
        replay()
        for name, found, arrays in zip(names, results, inputs, strict=True):
            if (expected := reference.result(name, arrays, group.rank, root=root)) is None:
                assert found is None
            else:
                assert_same_bits(kit.get(found), expected, name)


@one_node
def test_lists_overlaps_and_empty_arrays(group, gpu_kit, memory):
    kit, size = gpu_kit, group.size
    xs, row = [kit.put(np.zeros(n, dtype)) for n, dtype in ((7, "i4"), (0, "i4"), (9000, "f8"))], kit.put(np.zeros(101))

    def calls():
        group.allreduce(row[:-1], out=row[1:])
        return group.allreduce(xs), group.allreduce(xs[1])

    replay, (totals, nothing) = capture(kit, calls)
    for value in (1, 2):
        for x in xs:
            kit.write(x, value)
        kit.write(row, kit.put(np.arange(101.0)))
        replay()
        assert [kit.get(each).tolist() for each in totals] == [[value * size] * len(x) for x in xs]
        assert kit.get(row)[1:].tolist() == list(range(0, 100 * size, size)) and nothing.shape == (0,)


@one_node
@pytest.mark.parametrize("length", [3, 70_000])
def test_exchange_and_sendrecv(group, gpu_kit, memory, length):
    kit, (left, right) = gpu_kit, neighbours(group)
    x, from_left, from_right = (kit.put(np.zeros(length, "i4")) for _ in range(3))

    def calls():
        assert group.exchange([(x, left, 1), (x, right)], [(from_left, left), (from_right, right, 1)])[0] is from_left
        passed_on = group.sendrecv(from_left, right, source=left)
        group.sendrecv(x, right, source=left, out=x)
        return passed_on

    replay, passed_on = capture(kit, calls)
    for step in (10, 20):
        kit.write(x, step + group.rank)
        replay()
        found = [set(kit.get(each).tolist()) for each in (from_left, from_right, passed_on, x)]
        assert found == [{step + rank} for rank in (left, right, (left - 1) % group.size, left)]


@one_node
def test_a_line_of_ranks_ends_in_proc_null(group, gpu_kit):
    kit, rank = gpu_kit, group.rank
    left, right = rank - 1 if rank else MPI.PROC_NULL, rank + 1 if rank + 1 < group.size else MPI.PROC_NULL
    x, from_right = (kit.put(np.full(3, -1, "i4")) for _ in range(2))

    def calls():
        group.exchange([(x, left)], [(from_right, right)])
        return group.sendrecv(x, right, source=left)

    replay, from_left = capture(kit, calls)
    kit.write(x, rank)
    replay()
    assert kit.get(from_right).tolist() == [-1 if right == MPI.PROC_NULL else right] * 3
    assert kit.get(from_left).tolist() == [left] * 3 if rank else from_left is None


@one_node
def test_a_rank_without_messages_takes_part(group, gpu_kit):
    x, last = gpu_kit.put(np.full(4, group.rank + 1)), group.size - 1
    group.allreduce(x)  # from which an exchange without arrays knows the stream
    sends, receives = [(x, 0)] * (group.rank == last), [(x, last)] * (group.rank == 0)
    gpu_kit.capture(lambda: group.exchange(sends, receives))()
    assert gpu_kit.get(x)[0] == (group.rank or last) + 1


@one_node
@pytest.mark.parametrize("wait", ["auto", "kernel", "stream"])
def test_several_graphs_and_ordinary_calls_with_a_late_rank(gpu_kit, memory, wait):
    kit = gpu_kit
    with mgs.Group(wait=wait, timeout=100) as group:
        xs, total = [kit.put(np.zeros(n, "i4")) for n in (100, 50_000, 100)], sum(range(group.size))
        calls = [lambda x=x: (group.bcast(x, root=0), group.allreduce(x, out=x)) for x in xs]
        runs = [kit.capture(calls[0]), kit.capture(calls[1]), calls[2]]  # the Group's first calls
        for step, which in enumerate(np.random.default_rng(0).integers(3, size=15)):
            kit.delay(3e-4 * (group.rank == step % group.size))
            kit.write(xs[which], step + group.rank)
            runs[which]()
            assert (kit.get(xs[which]) == step * group.size + total).all()


@one_node
def test_a_first_call_on_a_shared_array_finds_the_capture(gpu_kit):
    with mgs.Group(timeout=100) as group:
        view = gpu_kit.wrap(x := group.empty(1000, "f4"))

        def calls():
            group.allreduce(x, out=x)
            with pytest.raises(mgs.Error, match="end the capture first"):
                group.close()

        replay = gpu_kit.capture(calls)
        gpu_kit.write(view, 2)
        replay()
        assert gpu_kit.get(view)[0] == 2 * group.size


@one_node
def test_ranks_may_cut_their_graphs_differently(group, gpu_kit):
    x = gpu_kit.put(np.ones(4))
    counts = (1, 2) if group.rank else (2, 1)
    replays = [gpu_kit.capture(lambda n=n: [group.allreduce(x, out=x) for _ in range(n)]) for n in counts]
    for replay in replays * 2:
        replay()
    assert gpu_kit.get(x)[0] == group.size**6


@one_node
def test_a_started_call_is_captured(group, gpu_kit):
    x = gpu_kit.put(np.ones(4))
    before = group.start("allreduce", x)

    def calls():
        request = group.start("allreduce", x)
        return request.wait()

    replay, total = capture(gpu_kit, calls)
    assert gpu_kit.get(before.wait())[0] == group.size
    gpu_kit.write(x, 3)
    replay()
    assert gpu_kit.get(total)[0] == 3 * group.size


@one_node
def test_nothing_is_freed_in_a_way_that_spoils_a_capture(group, gpu_kit, monkeypatch):
    x, mapped = gpu_kit.put(np.ones(4, "i4")), [group.empty(1 << 20, "i4")]
    group.allreduce(mapped[0], out=mapped[0])
    monkeypatch.setattr(worker, "_TIDY_EVERY", 1)
    gpu_kit.capture(lambda: (mapped.clear(), group.barrier(), group.allreduce(x, out=x)))()
    assert gpu_kit.get(x).tolist() == [group.size] * 4


@one_node
def test_a_graph_holds_its_arrays_until_it_is_gone(group, gpu_kit):
    x, (left, right) = gpu_kit.put(np.ones(100_000)), neighbours(group)
    replay, total = capture(gpu_kit, lambda x=x: (group.allreduce(x), group.sendrecv(x, right, source=left))[0])
    watch = weakref.ref(x)
    del x
    gc.collect()
    group.trim()
    replay()
    assert watch() is not None and gpu_kit.get(total)[0] == group.size
    del replay
    gc.collect()
    assert eventually(lambda: watch() is None)


@one_node
def test_the_release_of_a_graph_spoils_no_other_capture(group, gpu_kit, memory):
    x, (left, right) = gpu_kit.put(np.ones(300_000)), neighbours(group)
    replay = gpu_kit.capture(lambda: (group.allreduce(x, out=x, op="max"), group.sendrecv(x, right, source=left)))
    replay()
    gpu_kit.synchronize()

    def while_it_is_released():
        time.sleep(0.6)
        gpu_kit.write(x, 2)

    del replay
    gpu_kit.capture(while_it_is_released)()
    assert gpu_kit.get(x)[0] == 2


@pytest.mark.whole_gpu
@one_node
def test_captures_leave_no_memory_without_another_call(group, gpu_kit, memory, world):
    x, (left, right) = gpu_kit.put(np.ones(300_000, "f4")), neighbours(group)

    def in_use(captures):
        for _ in range(captures):
            gpu_kit.capture(
                lambda: (group.allreduce(x, out=x, op="max"), group.sendrecv(x, right, source=left, out=x))
            )()
        gpu_kit.synchronize()
        gc.collect()
        assert eventually(lambda: not graphs._graphs)
        group.barrier()
        return gpu_kit.memory_in_use()

    group.allreduce(x), group.trim()
    before = in_use(1)
    in_use(1000 if world.real and gpu_kit.name == "cupy" else 6)
    assert eventually(lambda: gpu_kit.memory_in_use() <= before + (2 << 20))
    assert gpu_kit.get(x)[0] == 1


def test_what_cannot_be_captured_is_named_on_every_rank(group, gpu_kit, world):
    x, on_host, (left, right) = gpu_kit.put(np.ones(group.size)), np.ones(4), neighbours(group)
    group.allreduce(x)
    far = "several nodes" if world.nodes > 1 else None
    refused = [
        (lambda: group.allreduce(on_host), far or "allreduce of host arrays"),
        (lambda: group.allreduce(1.5), far or "allreduce of host arrays"),
        (lambda: group.sendrecv(on_host, right, source=left), far or "sendrecv of host arrays"),
        (lambda: group.allgatherv(x), "allgatherv cannot be captured.*lengths"),
        (group.fence, "fence cannot be captured"),
        (lambda: group.sendrecv(x, right, source=None), far or "must name their ranks"),
        *[(lambda: group.allreduce(x), far)] * bool(far),
    ]

    def calls():
        for call, message in refused:
            with pytest.raises(ValueError, match=message):
                call()

    gpu_kit.capture(calls)
    assert gpu_kit.get(group.allreduce(x))[0] == group.size


@one_node
@pytest.mark.size(2)
def test_calls_that_differ_under_capture(group, gpu_kit):
    x, (left, right) = gpu_kit.put(np.ones(4)), neighbours(group)

    def differ(call, message):
        with pytest.raises(mgs.MismatchError, match=message):
            call()

    def lone():
        differ(lambda: group.allreduce(x), "allreduce under capture on rank 0, allreduce on rank")

    gpu_kit.capture(lone) if group.rank == 0 else lone()
    gpu_kit.capture(lambda: differ(lambda: group.allreduce(x[: 2 + bool(group.rank)]), "shape"))
    gpu_kit.capture(lambda: differ(lambda: group.exchange([(x, right)], [(x[:1], left)]), "expects"))
    assert gpu_kit.get(group.allreduce(x))[0] == group.size


@pytest.mark.parametrize("direct", [False, True])
def test_calls_of_a_comm_are_refused(comm, gpu_kit, direct):
    wrapped = mgs.Comm(comm.Dup(), direct=direct)
    x, out = gpu_kit.put(np.ones(100_000)), gpu_kit.put(np.zeros(100_000))
    left, right = neighbours(wrapped)
    persistent = [wrapped.Recv_init(out, left), wrapped.Send_init(x, right)]
    refused = [
        lambda: wrapped.Allreduce(x, out),
        lambda: wrapped.Iallreduce(x, out),
        lambda: wrapped.Sendrecv(x, right, recvbuf=out, source=left),
        lambda: wrapped.Isend(x, right),
        lambda: wrapped.Irecv(out, left),
        lambda: MPI.Prequest.Startall(persistent),
    ]

    def calls():
        for call in refused:
            with pytest.raises(ValueError, match=r"mpi4py's calls .* cannot be captured"):
                call()

    wrapped.Allreduce(x, out)
    gpu_kit.capture(calls)
    MPI.Prequest.Startall(persistent)
    MPI.Request.Waitall(persistent)
    assert gpu_kit.get(out)[0] == 1
    wrapped.Iallreduce(x, out).Wait()
    assert gpu_kit.get(out)[0] == comm.size
    for each in (*persistent, wrapped):
        each.Free()
