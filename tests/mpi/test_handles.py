"""Handles: opened anywhere on the node, counted across processes, and stale afterwards."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.sharing import ledger
from tests.support.sharing import MEMORIES, meet, near, settle, shareable, view

pytestmark = pytest.mark.once
RAMP = np.arange(24, dtype=np.int32)


def kinds(kit):
    return [None, *MEMORIES] if kit.on_gpu else ["host"]


def test_a_handle_opens_in_every_rank_of_the_node(group, comm, kit):
    for memory in kinds(kit):
        shared, mine = shareable(group, kit, RAMP + group.rank, memory)
        kit.synchronize()
        handle = group.export(shared)
        assert isinstance(handle, mgs.Handle)
        assert repr(handle).startswith("<Handle to int32[24] in ")
        handles, devices = comm.allgather(handle), comm.allgather(group.device)
        for rank in (near(group, step) for step in range(group.node.size)):
            opened = handles[rank].open()
            assert opened.owner == (None if memory == "host" else devices[rank])
            assert np.array_equal(kit.get(view(kit, opened)), RAMP + rank)
        assert kit.address(view(kit, handles[group.rank].open())) == kit.address(mine)
        assert handles[near(group, 1)].open().ptr == handles[near(group, 1)].open().ptr
        group.barrier()
        handle.release()


@pytest.mark.parametrize("last", ["exporter", "importer"])
def test_the_memory_lives_until_the_last_holder_lets_go(group, comm, kit, last):
    for memory in kinds(kit):
        shared = shareable(group, kit, RAMP + group.rank, memory)[0]
        kit.synchronize()
        alive, handle = weakref.ref(shared), group.export(shared)
        del shared
        peers = comm.allgather(handle)[near(group, 1)]
        views = [view(kit, peers.open())[2:], view(kit, peers.open())]
        views.pop()
        group.barrier()
        if last == "importer":
            handle.release()
        else:
            views.clear()
        group.trim()
        assert alive() is not None
        if last == "exporter":
            views.append(view(kit, peers.open())[2:])
        assert np.array_equal(kit.get(views[0]), RAMP[2:] + near(group, 1))
        group.barrier()
        views.clear()
        handle.release()
        group.trim()
        assert alive() is None


def test_a_released_handle_is_stale_even_while_mapped_or_replaced(group, comm, kit):
    for memory in kinds(kit):
        shared = shareable(group, kit, RAMP, memory)[0]
        handle = group.export(shared)
        peers = comm.allgather(handle)[near(group, 1)]
        kept = peers.open()
        meet(group, kit)
        handle.release()
        group.barrier()
        with pytest.raises(mgs.StaleHandleError, match="released"):
            peers.open()
        del kept
        group.trim()
        again = group.export(shared)  # takes the old one's row of the ledger
        handle.release()
        fresh = comm.allgather(again)[near(group, 1)].open()
        for stale in (handle, peers):
            with pytest.raises(mgs.StaleHandleError):
                stale.open()
        assert np.array_equal(kit.get(view(kit, fresh)), RAMP)
        group.barrier()
        again.release()


def test_export_needs_no_other_rank(group, comm, kit):
    if group.rank == 0:
        handle = group.export(shareable(group, kit, RAMP)[0])
        assert np.array_equal(kit.get(kit.wrap(pickle.loads(pickle.dumps(handle)).open())), RAMP)
        handle.release()
    assert group.allreduce(np.ones(1)) == group.size


def test_an_empty_array(group, comm):
    handle = group.export(group.empty((0, 3), "int8"))
    peer = near(group, 1)
    opened = comm.allgather(handle)[peer].open()
    assert (opened.shape, opened.nbytes, opened.owner) == ((0, 3), 0, comm.allgather(group.device)[peer])
    group.barrier()
    handle.release()


def test_ordinary_host_memory_is_refused(group):
    with pytest.raises(mgs.NotShareableError, match=r"ordinary host memory.*group\.empty"):
        group.export(np.ones(3))


@pytest.mark.one_node
@pytest.mark.size(2)
def test_only_the_exporter_releases(group, comm):
    handle = group.export(group.empty(1, "int8"))
    peers = comm.allgather(handle)[group.rank - 1]
    with pytest.raises(mgs.Error, match="only the exporter"):
        peers.release()
    assert peers.open().shape == (1,)
    group.barrier()
    handle.release()


def test_a_damaged_handle(group):
    handle = group.export(group.empty(1, "int8"))
    sent = pickle.dumps(handle)
    damaged = pickle.loads(sent.replace(b"Layout", b"Lay0ut"))
    for use in (damaged.open, damaged.release):
        with pytest.raises(mgs.Error, match="damaged"):
            use()
    handle.release()


@pytest.mark.several_nodes
def test_a_handle_from_another_node(group, comm):
    handle = group.export(group.empty(1, "int8"))
    with pytest.raises(mgs.UnreachableError, match="from another node"):
        comm.allgather(handle)[0 if group.rank == group.size - 1 else -1].open()
    handle.release()


def test_closing_the_group_releases_its_handles_but_views_stay(group, comm, kit):
    with mgs.Group(timeout=60) as other:
        handle = other.export(shareable(other, kit, RAMP + group.rank)[0])
        kit.synchronize()
        peers = comm.allgather(handle)[near(group, 1)]
        opened = peers.open()
        other.barrier()
    settle(group)
    with pytest.raises(mgs.StaleHandleError, match="closed its Group"):
        peers.open()
    assert np.array_equal(kit.get(kit.wrap(opened)), RAMP + near(group, 1))


def test_opening_races_with_releasing(group, comm, kit):
    """Whichever wins, an open gives the right bytes or says that it is too late."""
    for turn in range(25):
        shared = shareable(group, kit, RAMP + turn, "device" if kit.on_gpu else None)[0]
        kit.synchronize()
        handle = group.export(shared)
        del shared
        peers = comm.allgather(handle)[near(group, 1)]
        if (turn + group.rank) % 2:
            handle.release()
        try:
            assert np.array_equal(kit.get(kit.wrap(peers.open())), RAMP + turn)
        except mgs.StaleHandleError as error:
            assert "released" in str(error)
        handle.release()


def test_nothing_is_left_behind(group, comm, sim):
    settle(group)
    before = sim.resources(), len(ledger._exporter.grants) if ledger._exporter else 0
    for memory in MEMORIES * 3:
        handle = group.export(group.empty(5, "int8", memory=memory))
        comm.allgather(handle)[near(group, 1)].open()
        group.barrier()
        handle.release()
    settle(group)
    assert (sim.resources(), len(ledger._exporter.grants)) == before


def test_the_limit_on_open_handles(group, monkeypatch):
    gc.collect()
    group.trim()  # so that no earlier grant ends meanwhile
    shared = group.empty(1, "int8")
    handle = group.export(shared)
    monkeypatch.setattr(ledger, "MAX_GRANTS", len(ledger._exporter.grants))
    with pytest.raises(mgs.Error, match="release handles and close tables"):
        group.export(shared)
    handle.release()
    group.export(shared).release()
