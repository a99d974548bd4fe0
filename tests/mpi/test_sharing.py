"""Tables: what an entry is, who owns it, and how long it lives."""

import concurrent.futures
import weakref

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support.sharing import MEMORIES, meet, near, settle, shareable, view

RAMP = np.arange(24, dtype=np.int32)


@pytest.mark.parametrize("memory", [None, *MEMORIES])
def test_one_ranks_kernel_writes_and_anothers_reads(group, gpu_kit, memory):
    kit, ranks = gpu_kit, group.node.size
    shared, mine = shareable(group, kit, RAMP + 100 * group.rank, memory)
    with group.share(shared) as table:
        group.fence()
        theirs = view(kit, table[near(group, 1)])
        kit.xp.add(theirs, 1000 * (group.rank + 1), out=theirs)
        group.fence()
        for step in range(ranks):
            expected = RAMP + 100 * near(group, step) + 1000 * (near(group, step - 1) + 1)
            assert np.array_equal(kit.get(view(kit, table[near(group, step)]) * 2), 2 * expected)
        assert kit.get(mine)[0] == 100 * group.rank + 1000 * (near(group, -1) + 1)
        meet(group, kit)


def test_one_ranks_cpu_writes_and_anothers_reads(group, host_kit):
    shared, mine = shareable(group, host_kit, RAMP * 0)
    with group.share(shared) as table:
        host_kit.write(host_kit.wrap(table[near(group, 1)]), group.rank + 1)
        group.barrier()
        assert (host_kit.get(mine) == near(group, -1) + 1).all()
        assert all(table.owner(rank) is table[rank].owner is None for rank in table.ranks)


def test_host_memory_serves_cpus_and_kernels_at_once(group, gpu_kit):
    shared = group.empty(2, "int64", memory="host")
    np.asarray(shared)[:] = group.rank
    with group.share(shared) as table:
        theirs = view(gpu_kit, table[near(group, 1)])
        gpu_kit.xp.add(theirs, 50, out=theirs)
        meet(group, gpu_kit)
        assert np.asarray(shared).tolist() == [group.rank + 50] * 2


@pytest.mark.worlds("real-2", "real-mps-2")
@pytest.mark.parametrize("memory", MEMORIES)
def test_views_in_numba(group, memory):
    cuda = pytest.importorskip("numba.cuda")
    with group.share(group.empty(RAMP.shape, RAMP.dtype, memory=memory)) as table:
        cuda.as_cuda_array(table[1 - group.rank]).copy_to_device(RAMP + group.rank)
        cuda.synchronize()
        group.barrier()
        for rank in table.ranks:
            assert np.array_equal(cuda.as_cuda_array(table[rank]).copy_to_host(), RAMP + 1 - rank)
        group.barrier()


def test_a_numba_like_array_is_shared_by_its_interface(group, gpu_kit):
    class OnlyInterface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    with group.share(OnlyInterface(gpu_kit.put(RAMP + group.rank))) as table:
        meet(group, gpu_kit)
        assert np.array_equal(gpu_kit.get(gpu_kit.wrap(table[near(group, 1)])), RAMP + near(group, 1))


def test_an_entry_covers_exactly_its_array_in_a_pools_block(group, gpu_kit):
    kit, peer = gpu_kit, near(group, 1)
    four = [kit.put(RAMP + 100 * index + 1000 * group.rank) for index in range(4)]
    with group.share(four[2]) as whole, group.share(four[2][3:]) as tail:
        meet(group, kit)
        assert (whole[peer].shape, tail[peer].shape, tail[peer].nbytes) == ((24,), (21,), 84)
        assert tail[peer].ptr == whole[peer].ptr + 12
        assert np.array_equal(kit.get(kit.wrap(whole[peer])), RAMP + 200 + 1000 * peer)
        meet(group, kit)
        kit.write(kit.wrap(tail[peer]), -1)
        meet(group, kit)
    expected = [RAMP + 100 * index + 1000 * group.rank for index in range(4)]
    expected[2][3:] = -1
    assert np.array_equal([kit.get(each) for each in four], expected)


@pytest.mark.parametrize(
    "part",
    [lambda a: a.T, lambda a: a[1::2, 1:5:3], lambda a: a[2, 3, ...], lambda a: a[:0]],
    ids=["transposed", "strided", "scalar", "empty"],
)
def test_any_layout(group, kit, part):
    _, x = shareable(group, kit, RAMP.reshape(4, 6) + group.rank)
    with group.share(part(x)) as table:
        meet(group, kit)
        for rank in table.ranks:
            expected = part(RAMP.reshape(4, 6) + rank)
            assert (table[rank].shape, table[rank].owner) == (expected.shape, table.owner(rank))
            assert np.array_equal(kit.get(kit.wrap(table[rank])), expected)


def test_shapes_dtypes_and_kinds_may_differ(group):
    def choice(rank):
        kinds = MEMORIES if group.device else ["host"]
        return (rank + 1, 2), ("uint8", "complex128", "float16")[rank % 3], kinds[(rank + 1) % len(kinds)]

    shape, dtype, memory = choice(group.rank)
    with group.share(group.empty(shape, dtype, memory=memory)) as table:
        for rank in table.ranks:
            entry = table[rank]
            assert (entry.shape, entry.dtype, entry.owner is None) == (*choice(rank)[:2], choice(rank)[2] == "host")
            assert f"{entry.dtype}[{rank + 1}, 2]" in str(table).splitlines()[1 + rank]


def test_a_read_only_array_stays_so(group):
    x = np.asarray(group.empty(3, "int8", memory="host"))
    x.flags.writeable = False
    with group.share(x) as table:
        assert not np.asarray(table[near(group, 1)]).flags.writeable


def test_indexing_and_lazy_mapping(group):
    shared = group.empty(3, "float32")
    with group.share(shared) as table:
        assert (len(table), len(table.ranks)) == (group.size, group.node.size)
        assert all(table.owner(rank) == table.owner(rank - group.size) for rank in table.ranks)
        assert [rank for rank in range(group.size) if table.is_mapped(rank)] == [group.rank]
        assert table[group.rank].ptr == shared.ptr
        peer = near(group, 1)
        assert table[peer - group.size].ptr == table[np.int64(peer)].ptr
        assert {rank for rank in range(group.size) if table.is_mapped(rank)} == {group.rank, peer}
        for ask in (table.__getitem__, table.owner, table.is_mapped):
            for rank in (group.size, -group.size - 1):
                with pytest.raises(IndexError, match=f"no rank {rank}"):
                    ask(rank)
            with pytest.raises(TypeError):
                ask(0.0)


@pytest.mark.several_nodes
def test_ranks_of_other_nodes_are_unreachable(group):
    with group.share(group.empty(3, "int8")) as table:
        far = min(set(range(group.size)) - set(table.ranks))
        for ask in (table.__getitem__, table.owner):
            with pytest.raises(mgs.UnreachableError, match=f"rank {far} is on another node"):
                ask(far)
        assert not table.is_mapped(far)


@pytest.mark.parametrize("memory", ["device", "vmm"])
def test_the_owner_is_the_exporters_gpu_and_the_view_is_on_ours(group, gpu_kit, gpu, comm, memory):
    devices = comm.allgather(gpu.device)
    with group.share(group.empty(3, "int32", memory=memory)) as table:
        for rank in table.ranks:
            assert table.owner(rank) == table[rank].owner == devices[rank]
            assert table[rank].__dlpack_device__() == (2, gpu.ordinal)
            device = gpu_kit.wrap(table[rank]).device
            assert (device.index if gpu_kit.name == "torch" else device.id) == gpu.ordinal


@pytest.mark.parametrize("memory", MEMORIES)
def test_pointers_are_the_addresses_for_this_ranks_kernels(group, gpu_kit, bench, memory):
    shared, _ = shareable(group, gpu_kit, RAMP + group.rank, memory)
    with group.share(shared) as table:
        meet(group, gpu_kit)
        pointers = table.pointers()
        assert (pointers.shape, pointers.dtype, pointers.owner) == ((group.size,), np.uint64, group.device)
        ranks = table.ranks
    settle(group)  # the array of addresses keeps the entries mapped
    addresses = bench.get(pointers.ptr, group.size, np.uint64).tolist()
    assert tuple(np.flatnonzero(addresses)) == ranks
    assert all(np.array_equal(bench.get(addresses[rank], 24, np.int32), RAMP + rank) for rank in ranks)


@pytest.mark.no_gpu
def test_pointers_need_a_gpu(group):
    with group.share(group.empty(1, "int8")) as table, pytest.raises(mgs.CudaError, match=f"rank {group.rank} .* GPU"):
        table.pointers()


@pytest.mark.parametrize("everywhere", [True, False])
def test_memory_that_cannot_be_exported_is_named_and_still_reduces(group, gpu_kit, everywhere):
    kinds = {"managed": "managed memory", "async": r"\(async\) pool", "expandable": "expandable segments"}
    odd = everywhere or group.rank == group.size - 1
    for allocator in [name for name in gpu_kit.allocators if name in kinds]:
        with gpu_kit.allocator(allocator if odd else "default"):
            x = gpu_kit.put(np.ones(3 << 20, np.int32))  # too large for a piece of a cached block
        with pytest.raises(mgs.NotShareableError if odd else mgs.PeerFailedError, match=kinds[allocator]) as caught:
            group.share(x)
        assert "group.empty" in str(caught.value)
        assert (gpu_kit.get(group.allreduce(x[:9])) == group.size).all()
        del x, caught
    settle(group)
    gpu_kit.release()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [(np.ones(3), mgs.NotShareableError, "ordinary host memory.*group.empty"), ([1, 2], TypeError, "not an array")],
)
def test_a_failed_share_holds_nothing_and_the_group_goes_on(group, bad, error, message):
    good = group.empty(3, "int8")
    alive = weakref.ref(good)
    with pytest.raises(mgs.PeerFailedError if group.rank else error, match=message):
        group.share(good if group.rank else bad)
    del good
    settle(group)
    assert alive() is None


@pytest.mark.one_node
@pytest.mark.size(2)
def test_a_peers_memory_cannot_be_passed_on_but_can_be_reduced(group, kit):
    with group.share(shareable(group, kit, RAMP + group.rank)[0]) as table:
        meet(group, kit)
        with pytest.raises(mgs.NotShareableError, match="another rank's memory"):
            group.share(table[group.rank - 1])
        gathered = group.allgather(kit.wrap(table[group.rank - 1]))
        assert kit.get(gathered)[:, 0].tolist() == [(rank - 1) % group.size for rank in range(group.size)]


def test_closing_one_table_leaves_others_of_the_same_block(group, kit):
    _, x = shareable(group, kit, RAMP + group.rank)
    peer = near(group, 1)
    with mgs.Group(timeout=60) as other:
        first, second, third = group.share(x[:12]), group.share(x[12:]), other.share(x)
        meet(group, kit)
        assert first[peer].ptr == second[peer].ptr - 48 == third[peer].ptr  # one mapping serves all
        first.close()
        assert np.array_equal(kit.get(kit.wrap(third[peer])), RAMP + peer)
    settle(group)
    assert np.array_equal(kit.get(kit.wrap(second[peer])), RAMP[12:] + peer)
    with pytest.raises(mgs.Error, match="closed"):
        third[peer]
    second.close()


@pytest.mark.size(2)
def test_a_peer_can_map_after_the_owner_has_closed_and_views_outlive_the_table(group, kit):
    shared = shareable(group, kit, RAMP + group.rank)[0]
    alive, table, peer = weakref.ref(shared), group.share(shared), near(group, -1)
    del shared
    kit.synchronize()
    if group.rank == 0:
        table.close()
    settle(group)
    theirs = kit.wrap(table[peer]) if group.rank else None
    table.close()
    table.close()
    assert not table.is_mapped(peer)
    settle(group)
    assert (alive() is None) == (near(group, 1) == 0)
    assert theirs is None or np.array_equal(kit.get(theirs), RAMP + peer)
    group.barrier()
    del theirs
    settle(group)
    assert alive() is None


@pytest.mark.parametrize("memory", MEMORIES)
def test_reading_from_a_second_thread_changes_no_device(group, gpu_kit, world, memory):
    from mpigpushare.cuda import device, driver

    def open_entry():
        entry = table[near(group, 1)]
        return entry, int(driver.call("cuCtxGetCurrent"))

    before = int(driver.call("cuCtxGetCurrent"))
    with group.share(shareable(group, gpu_kit, RAMP + group.rank, memory)[0]) as table:
        meet(group, gpu_kit)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            entry, context = thread.submit(open_entry).result()
        assert context == 0
        assert np.array_equal(gpu_kit.get(view(gpu_kit, entry)), RAMP + near(group, 1))
        assert table[near(group, -1)].shape == RAMP.shape
    assert int(driver.call("cuCtxGetCurrent")) == before
    assert [gpu.device for gpu in device.visible() if gpu.in_use()] == [group.device]


@pytest.mark.parametrize("memory", ["device", "vmm"])
def test_peer_access_comes_with_the_first_mapping_and_goes_with_the_last(group, sim, world, memory):
    group.share(group.empty(1, "int8")).close()  # the Group's set-up
    settle(group)
    before, peer = sim.resources(), near(group, 1)
    own, other = world.placement[group.rank], world.placement[peer]
    shared = group.empty(8, "int8", memory=memory)
    tables = [group.share(shared), group.share(shared)]
    assert sim.open_mappings() == before["mappings"]
    assert len({table[peer].ptr for table in tables}) == 1
    assert sim.gpu_holding(tables[0][peer].ptr) == other
    for table in tables:
        assert sim.open_mappings() == before["mappings"] + (peer != group.rank)
        assert sim.peer_access() == before["peers"] | ({(own, other)} if own != other else set())
        table.close()
    del shared
    settle(group)
    assert sim.resources() == before


def test_a_table_that_is_dropped_unmaps_only_after_queued_work(group, gpu_kit):
    kit = gpu_kit
    table = group.share(shareable(group, kit, RAMP + group.rank, "device")[0])
    seen = kit.put(RAMP * 0)
    meet(group, kit)
    kit.delay(0.03)
    kit.write(seen, kit.wrap(table[near(group, 1)]))
    del table
    settle(group)
    assert np.array_equal(kit.get(seen), RAMP + near(group, 1))
