"""What crosses between nodes, and what does not."""

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.cuda import pointers, steps, streams
from mpigpushare.node import cuda_aware, mpi_bootstrap, numa, process, waiting
from mpigpushare.sharing import imports
from mpigpushare.transport import internode
from tests.support import reference
from tests.support.layouts import KINDS, Placed

pytestmark = pytest.mark.several_nodes
LENGTH = 30_000
TO_HOST, TO_GPU = (True, False), (False, True)  # whether a copy's source and its target are on a GPU


class Wire:
    """Stands before a Group's communicator, and notes its data. As an MPI that knows CUDA, it heeds no stream."""

    def __init__(self, membership):
        self._comm, self._gpu = membership.world.comm, membership.gpu
        self.sent, self.on_device, self.in_flight = [], set(), 0

    def __getattr__(self, name):
        return getattr(self._comm, name)

    def Isend(self, data, peer, tag):
        self.sent.append(data.nbytes)
        if self._is_on_device(data):
            data, address = np.empty(data.nbytes, "u1"), data.address
            self._copy(data.ctypes.data, address, data.nbytes)
        return Transfer(self, self._comm.Isend(data, peer, tag), lambda: data)

    def Irecv(self, data, peer, tag):
        if not self._is_on_device(data):
            return Transfer(self, self._comm.Irecv(data, peer, tag), int)
        spare = np.empty(data.nbytes, "u1")
        request = self._comm.Irecv(spare, peer, tag)
        return Transfer(self, request, lambda: self._copy(data.address, spare.ctypes.data, data.nbytes))

    def _is_on_device(self, data):
        found = pointers.inspect(data.address).kind == pointers.PLAIN
        self.on_device.add(found)
        return found

    def _copy(self, target, source, nbytes):
        with streams.private_stream(self._gpu) as stream:
            steps.copy(target, source, nbytes)(stream)
            streams.synchronize(self._gpu, stream)


class Transfer:
    def __init__(self, wire, request, finish):
        self._wire, self._request, self._finish = wire, request, finish
        wire.in_flight += 1

    def Test(self):
        if is_done := self._request.Test():
            self._finish()
            self._wire.in_flight -= 1
        return is_done


@pytest.fixture
def wire(group, monkeypatch):
    group.trim()
    monkeypatch.setattr(group._membership.world, "comm", Wire(group._membership))
    yield group._membership.world.comm
    group.trim()


@pytest.fixture
def copies(wire, monkeypatch):
    """Note each memcpy as it is queued: its way, its bytes, its stream, and how many messages are under way."""
    noted, copy = [], steps.queue_copy

    def noting(target, source, nbytes, stream):
        way = tuple(pointers.inspect(each).kind == pointers.PLAIN for each in (source, target))
        noted.append((way, nbytes, stream, wire.in_flight))
        copy(target, source, nbytes, stream)

    monkeypatch.setattr(steps, "queue_copy", noting)
    return noted


@pytest.fixture
def knows_cuda(monkeypatch):
    def choose(value):
        monkeypatch.setenv("MPIGPUSHARE_CUDA_AWARE", value)
        cuda_aware.is_on.cache_clear()

    yield choose
    cuda_aware.is_on.cache_clear()


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(internode, "WINDOW_BYTES", 16 << 10)


@pytest.fixture
def small_reductions_on_cpus(group, wire, monkeypatch):
    """As where ranks share a GPU."""
    monkeypatch.setattr(group._engine.selector.internode, "_most_on_cpus", 1 << 20)


def check(group, kit, name, kinds=("plain", "plain"), dtype="f4", op="sum", length=LENGTH):
    """Call a collective while the stream is still busy with x, and check the result."""
    rank, size, root = group.rank, group.size, length % group.size
    if name.endswith("v"):
        counts = [[(s + 2 * r) % 4 * length // 3 for r in range(size)] for s in range(size)]
        arrays = [reference.random(s, (sum(counts[s]),), dtype) for s in range(size)]
        options = reference.options(name, root=root)
        options |= {"counts": counts[rank]} if name in ("alltoallv", "scatterv") else {}
        parts = reference.ragged_parts(name, arrays, counts, rank, root)
        expected = np.concatenate(parts) if parts else None
    else:
        arrays = reference.inputs(size, (size, length) if name in reference.BY_RANK else (length,), dtype, exact=True)
        options, expected = reference.options(name, op, root), reference.result(name, arrays, rank, op, root)
    x, values = Placed(kit, group, np.zeros_like(arrays[rank]), kinds[0]), kit.put(arrays[rank])
    out = expected is not None and Placed(kit, group, np.ones_like(expected), kinds[1])
    kit.delay(0.005)
    kit.write(x.array, values)
    getattr(group, name)(x.array, out=out.array if out else None, **options)
    if out:
        out.check(expected, f"{name} {kinds}")


# In arrays of LENGTH, over both nodes, of which the first has two ranks and the second one.
CROSSING = {"allreduce": 2, "reduce": 1, "bcast": 1, "scan": 1, "allgather": 3, "gather": 1}
CROSSING_BY_RANK = {"reduce_scatter": 3, "scatter": 1, "alltoall": 4}


@pytest.mark.parametrize("name", [*CROSSING, *CROSSING_BY_RANK])
def test_only_one_nodes_worth_crosses(group, kit, comm, wire, name):
    getattr(group, name)(kit.put(np.ones(LENGTH if name in CROSSING else (group.size, LENGTH), "f4")))
    assert comm.allreduce(sum(wire.sent)) == (CROSSING | CROSSING_BY_RANK)[name] * 4 * LENGTH


ALL = [*reference.FIXED_SIZE, *reference.RAGGED]


# In arrays of LENGTH, what each rank copies to the host, and from it.
THROUGH_HOST = {
    "allgather": [(1, 1), (1, 1), (1, 2)],
    "gather": [(0, 1), (0, 0), (1, 0)],
    "scatter": [(1, 0), (0, 0), (0, 1)],
    "bcast": [(1, 0), (0, 0), (0, 1)],
    "alltoall": [(1, 1), (1, 1), (2, 2)],
}


@pytest.mark.parametrize("name", [*THROUGH_HOST, "allgatherv", "alltoallv"])
def test_what_stays_on_a_node_stays_on_its_gpus(group, gpu_kit, copies, name):
    x = gpu_kit.put(np.ones((group.size, LENGTH) if name.removesuffix("v") in reference.BY_RANK else LENGTH, "f4"))
    for _ in range(2):
        copies.clear()
        getattr(group, name)(x, **{"counts": [1, 1, 1]} if name == "alltoallv" else {})
    found = tuple(sum(nbytes for each, nbytes, _, _ in copies if each == way) / 4 / LENGTH for way in (TO_HOST, TO_GPU))
    assert found == THROUGH_HOST[name.removesuffix("v")][group.rank]


@pytest.mark.parametrize("name", ["allreduce", "allgather", "alltoall"])
def test_copying_out_and_in_overlap_with_mpi(group, gpu_kit, copies, short_rounds, monkeypatch, name):
    monkeypatch.setattr(group._engine.selector.internode, "_most_on_cpus", 0)
    with gpu_kit.use(gpu_kit.new_stream()):
        check(group, gpu_kit, name)
        own = gpu_kit.current_stream()
    beside_mpi = {(way, stream == own) for way, _, stream, in_flight in copies if in_flight}
    assert {(TO_HOST, True), (TO_GPU, False)} <= beside_mpi


def test_the_next_call_leaves_the_staging_to_a_neighbour_that_is_copying_in(
    group, gpu_kit, small_reductions_on_cpus, monkeypatch
):
    def late(target, source, nbytes, stream, copy=steps.queue_copy):
        if group.rank == 0 and pointers.inspect(target).kind == pointers.PLAIN:
            gpu_kit.delay(0.05)
        copy(target, source, nbytes, stream)

    monkeypatch.setattr(steps, "queue_copy", late)
    arrays = [gpu_kit.put(np.full(LENGTH, turn, "f4")) for turn in range(3)]
    for _ in range(3):
        for x in arrays:
            group.allreduce(x, out=x)
        mixed = [arrays[0], gpu_kit.put(np.ones(LENGTH, "i4"))]  # two programs in one call
        group.allreduce(mixed, out=mixed)
    assert [np.unique(gpu_kit.get(x)).tolist() for x in (*arrays, mixed[1])] == [[0], [27], [54], [3]]


def test_a_barrier_spoils_no_capture_after_a_call_on_the_gpus(group, gpu_kit):
    x, y = (gpu_kit.put(np.full(LENGTH, value, "f4")) for value in (1, 0))
    group.allreduce(x, out=x)
    gpu_kit.capture(lambda: (group.barrier(), gpu_kit.write(y, x)))()
    assert (gpu_kit.get(y) == group.size).all()


@pytest.mark.parametrize("name", ALL)
def test_an_mpi_that_knows_cuda_gets_device_pointers(group, gpu_kit, wire, knows_cuda, short_rounds, name):
    knows_cuda("1")
    check(group, gpu_kit, name, length=7)
    check(group, gpu_kit, name, [KINDS[(group.rank + side) % len(KINDS)] for side in (1, 2)], length=9001)
    if name in reference.REDUCING:
        check(group, gpu_kit, name, dtype="f2", length=50_001)
    assert False not in wire.on_device and not group._engine.selector.internode._resources._on_host
    assert any(wire._comm.allgather(wire.on_device))


def test_averages_and_host_arrays_reach_it_in_host_memory(group, gpu_kit, host_kit, wire, knows_cuda):
    knows_cuda("1")
    check(group, gpu_kit, "allreduce", dtype="f2", op="avg")
    check(group, gpu_kit if group.rank else host_kit, "allgather")
    assert wire.on_device == {False}


def test_every_rank_must_say_that_mpi_knows_cuda(group, gpu_kit, wire, knows_cuda):
    knows_cuda("yes" if group.rank == 2 else "1")
    with pytest.raises(ValueError if group.rank == 2 else mgs.PeerFailedError, match="CUDA_AWARE='yes' is not one of"):
        check(group, gpu_kit, "allreduce")
    knows_cuda("0" if group.rank == 2 else "1")
    check(group, gpu_kit, "allreduce")
    assert wire.on_device == {False}


@pytest.mark.parametrize("name", ["allreduce", "alltoallv"])
def test_a_staging_that_cannot_be_pinned(group, gpu_kit, wire, short_rounds, monkeypatch, name):
    check(group.node, gpu_kit, "allreduce")  # the node has its routes

    def refuse(memory, gpu):
        memory.refusal = "the driver refused to pin it"

    monkeypatch.setattr("mpigpushare.transport.internode_steps.host", type("host", (), {"pin": refuse}))
    for kinds in (("plain", "strided"), ("strided", "plain")):
        check(group, gpu_kit, name, kinds, length=9001)


def test_the_staging_lies_near_the_gpus(group, gpu_kit, wire, monkeypatch):
    asked, devices = set(), [member.device for member in group._membership.neighbours]
    monkeypatch.setattr(numa, "node_of", devices.index)
    monkeypatch.setattr(numa, "spread", lambda address, nbytes, nodes: asked.update(nodes))
    check(group, gpu_kit, "allgather")
    assert group.node.rank or asked == set(map(devices.index, devices))


def test_a_list_travels_as_one_array(group, kit, wire, short_rounds):
    shapes = [(3,), (0,), (5001,), (7, 9), (2001,)]
    lists = [reference.inputs(group.size, shape, ("f4", "c8")[n % 2], n, exact=True) for n, shape in enumerate(shapes)]
    for name in ("allreduce", "bcast"):
        placed = [Placed(kit, group, each[group.rank], KINDS[n % len(KINDS)]) for n, each in enumerate(lists)]
        getattr(group, name)(arrays := [each.array for each in placed], out=arrays)
        for each, inputs in zip(placed, lists, strict=True):
            each.check(reference.result(name, inputs, group.rank), name)
    wire.sent.clear()
    group.allreduce([kit.put(np.ones(2, "f4")) for _ in range(20)])
    assert len(wire.sent) <= 2  # one for each rank of the other node


def test_a_call_that_gives_up_leaves_its_staging_to_mpi(kit, comm, monkeypatch):
    x = kit.put(np.ones(LENGTH, "f4"))
    with pytest.raises(mgs.TimeoutError), mgs.Group(timeout=60) as group:
        group.allreduce(x)

        def give_up(requests, what, complete=group._membership.world.complete_all):
            if "data" not in what:
                return complete(requests, what)
            posted.extend(requests)
            comm.Barrier()
            raise mgs.TimeoutError("too late")

        posted = []
        monkeypatch.setattr(group._membership.world, "complete_all", give_up)
        group.allreduce(x)
    kept = [buffers for request, buffers in mpi_bootstrap._abandoned if any(request is each for each in posted)]
    assert len(kept) == len(posted) > 0
    assert all(memory.is_open for on_host, _ in kept for memory, _ in on_host.values())
    waiting.until(lambda: not mpi_bootstrap.any_unanswered(), 60)


def test_nothing_is_mapped_across_nodes(group, kit):
    x = kit.put(np.ones(LENGTH, "f4"))
    for _ in range(3):
        assert (kit.get(group.allreduce(x)) == group.size).all()
    assert all(process.on_this_node[key[0]] for key in imports._mappings)


@pytest.mark.parametrize("name", ["allreduce", "scan", "allgather", "alltoall", "reduce_scatter"])
def test_ranks_that_alternate_between_nodes(group, kit, comm, name):
    order = comm.Split(0, (0, 2, 1)[comm.rank])
    with mgs.Group(order, timeout=60) as mixed:
        arrays = reference.inputs(3, (3, 1001), "f2", exact=True)
        options = reference.options(name, "avg")
        found = kit.get(getattr(mixed, name)(kit.put(arrays[mixed.rank]), **options))
        reference.assert_same_bits(found, reference.result(name, arrays, mixed.rank, "avg"))
    order.Free()


def test_the_result_is_the_same_on_every_rank(group, kit, comm):
    x = np.random.default_rng(group.rank).standard_normal(LENGTH).astype("f4")
    found = kit.get(group.allreduce(kit.put(x)))
    assert len(set(comm.allgather(found.tobytes()))) == 1
    assert np.allclose(found, comm.allreduce(x), atol=1e-5)


def test_the_node_group_sums_over_the_node_alone(group, world):
    assert group.node.allreduce(np.ones(1)) == group.node.size == world.hosts[group.rank // 2]


def test_a_call_of_the_node_group_is_not_taken_for_the_same_call_across_nodes(group, kit):
    x = kit.put(np.ones(LENGTH, "f4"))
    if group.rank < 2:
        with pytest.raises(mgs.MismatchError, match="a call across nodes on rank 0, allreduce on rank 1"):
            (group.node if group.rank else group).allreduce(x, out=x)
    assert (kit.get(group.allreduce(x)) == group.size).all()


def test_an_empty_message_beside_a_full_one_takes_no_mark_to_another_node(gpu_kit):
    with mgs.Group(timeout=60) as group:
        x, nothing, last = gpu_kit.put(np.full(9, group.rank)), gpu_kit.put(np.zeros(0)), group.size - 1
        if group.rank == last - 1:
            group.exchange([(x, last), (nothing, last)], [])
        elif group.rank == last:
            group.exchange([], [(x, last - 1), (nothing, last - 1)])
            assert gpu_kit.get(x)[0] == last - 1
