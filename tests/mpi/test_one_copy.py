"""One copy for each GPU: group.gpu, and None, lists, dicts and every dtype in a table or a handle."""

import collections

import ml_dtypes
import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.sharing import ledger
from tests.support.sharing import meet, near, settle, shareable

RAMP = np.arange(400, dtype=np.int32)


def test_the_ranks_of_a_gpu(comm, kit):
    with mgs.Group(timeout=60) as group:
        places = comm.allgather((group._membership.member.node, group.device))
        ranks = [rank for rank, place in enumerate(places) if place == places[group.rank]]
        gpu = group.gpu
        assert gpu is group.gpu is group.node.gpu is gpu.gpu is gpu.node
        assert (gpu.rank, gpu.size, gpu.device) == (ranks.index(group.rank), len(ranks), group.device)
        if group.rank == 0:  # none of this waits for another rank
            assert gpu.export(gpu.empty(2, "int8")).open().shape == (2,)
            assert not gpu.device or gpu.event().query()
        if 0 in ranks:  # nor do the ranks of other GPUs take part
            assert gpu.allgather(np.array(group.rank)).tolist() == ranks
        table = gpu.share(None if gpu.rank else shareable(group, kit, RAMP + group.rank)[0])
        meet(gpu, kit)
        assert np.array_equal(kit.get(kit.wrap(table[0])), RAMP + ranks[0])
        assert [table[rank] for rank in range(1, gpu.size)] == [None] * (gpu.size - 1)
    with pytest.raises(mgs.Error, match="closed"):
        gpu.barrier()


def test_a_rank_that_offers_nothing(group):
    with group.node.share(group.empty(3, "int8") if group.node.rank else None) as table:
        assert (table[0], table.owner(0)) == (None, None)
        assert "None" in str(table).splitlines()[1]
        assert all(table[rank].shape == (3,) for rank in range(1, len(table)))


@pytest.mark.gpu
def test_pointers_are_for_single_arrays(group, kit):
    with group.node.share(kit.put(RAMP) if group.node.rank else None) as table:
        assert [bool(each) for each in kit.get(kit.wrap(table.pointers()))] == [False] + [True] * (len(table) - 1)
    with group.share([kit.put(RAMP)]) as table, pytest.raises(TypeError, match="not a list or dict"):
        table.pointers()


def test_lists_and_dicts_take_one_grant_for_each_allocation(group, comm, kit):
    settle(group)
    x, peer = shareable(group, kit, RAMP + group.rank)[1], near(group, 1)
    weights = collections.OrderedDict((f"layer{n}", x[n : n + 1]) for n in range(400))
    offered = {"weights": weights, 7: (x[::2], None, x[:0]), "none": []}
    before = len(ledger._exporter.grants) if ledger._exporter else 0
    table, handle = group.share(offered), group.export(offered)
    assert len(ledger._exporter.grants) - before <= 4
    assert repr(handle).startswith("<Handle to dict of 3 in ")
    meet(group, kit)
    for found in table[peer], comm.allgather(handle)[peer].open():
        assert (list(found), list(found["weights"]), found["none"]) == (list(offered), list(weights), [])
        assert [kit.get(kit.wrap(each))[0] for each in found["weights"].values()] == list(RAMP + peer)
        assert np.array_equal(kit.get(kit.wrap(found[7][0])), RAMP[::2] + peer)
        assert (found[7][1], found[7][2].shape) == (None, (0,))
    group.barrier()
    handle.release()
    table.close()
    with pytest.raises(mgs.StaleHandleError):
        handle.open()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"a": [np.ones(3)]}, mgs.NotShareableError, r"x\['a'\]\[0\]: .*ordinary host memory"),
        ([3.5], TypeError, r"x\[0\]: this float is not an array"),
        ({lambda: 0: None}, TypeError, "the keys of x"),
    ],
)
def test_a_bad_entry_is_named_on_every_rank(group, bad, error, message):
    with pytest.raises(mgs.PeerFailedError if group.rank else error, match=message):
        group.share(None if group.rank else bad)
    assert group.share({})[group.rank] == {}


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", ml_dtypes.float8_e5m2, ">i4", "M8[s]", "S3", np.longdouble, [("a", "i2"), ("b", "f8")]]
)
def test_every_dtype_of_fixed_size(group, dtype):
    shared, peer = group.empty(5, dtype, memory="host"), near(group, 1)
    np.asarray(shared).view(np.uint8)[:] = group.rank + 1
    with group.share(shared) as table:
        assert table[peer].dtype == np.dtype(dtype)
        assert np.asarray(table[peer]).tobytes() == bytes([peer + 1]) * shared.nbytes


@pytest.mark.worlds("host-2", "real-2", "real-mps-2")
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2", "bfloat16"])
def test_small_floats_of_pytorch(group, name):
    torch = pytest.importorskip("torch")
    dtype, peer = getattr(torch, name), near(group, 1)
    x = torch.empty(8, dtype=dtype, device="cuda") if group.device else torch.from_dlpack(group.empty(8, dtype))
    x.view(torch.uint8).fill_(group.rank + 1)
    with group.share({"x": x}) as table:
        group.fence()
        theirs = torch.from_dlpack(table[peer]["x"])
        assert (theirs.dtype, theirs.device, theirs.shape) == (dtype, x.device, x.shape)
        assert theirs.view(torch.uint8).tolist() == [peer + 1] * x.nbytes
