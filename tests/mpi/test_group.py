"""A Group's device, node, topology, split and trim."""

import concurrent.futures
import pickle
import types

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.cuda import device, driver
from tests.support.sharing import settle, shareable


def test_its_place(group, comm, world):
    assert (group.rank, group.size) == (comm.rank, comm.size)
    assert (group.node is group) == (world.nodes == 1)
    assert group.node.node is group.node
    assert group.node.device == group.device
    assert group.node.allgather(np.array(group.rank))[group.node.rank] == group.rank
    assert repr(group) == f"<Group rank {comm.rank} of {comm.size} on {group.device or 'the CPU'}>"


def test_it_keeps_its_own_communicator(comm):
    mine = comm.Dup()
    pending = mine.irecv()
    with mgs.Group(mine, timeout=60) as group:
        assert not pending.test()[0]
        comm.Barrier()
        mine.send("for the user", mine.rank)
        assert pending.wait() == "for the user"
        mine.Free()
        with group.share(group.empty(1, "int8", memory="host")) as table:
            assert group.rank in table.ranks


def test_auto_takes_the_gpu_in_use(group, gpu):
    assert isinstance(group.device, mgs.Device)
    assert (group.device, group.device.ordinal) == (gpu.device, gpu.ordinal)
    assert group.device.uuid.startswith("GPU-") and group.device.name and ":" in group.device.pci_bus_id
    assert {pickle.loads(pickle.dumps(group.device))} == {group.device}


@pytest.mark.gpu
def test_use_sets_the_calling_threads_device(group):
    def use():
        before = int(driver.call("cuCtxGetCurrent"))
        group.device.use()
        return before, int(driver.call("cuCtxGetDevice"))

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(use).result() == (0, group.device.ordinal)


def test_no_gpu_by_choice(comm):
    with mgs.Group(device=None, timeout=60) as group:
        assert group.device is group.empty(1, "int8").owner is None
        assert group.allreduce(np.ones(1)) == comm.size
        assert str(group.topology).count("no GPU") == comm.size
        with pytest.raises(mgs.CudaError, match=f"rank {comm.rank} on .* has no GPU"):
            group.empty(1, "int8", memory="device")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": 64}, ValueError, "rank 0 on .* has no GPU 64"),
        ({"device": "cuda"}, TypeError, "device must be"),
        ({"wait": "spin"}, ValueError, "wait must be"),
    ],
)
def test_a_bad_option_on_one_rank_raises_on_all(comm, options, error, message):
    with pytest.raises(mgs.PeerFailedError if comm.rank else error, match=message):
        mgs.Group(timeout=60, **({} if comm.rank else options))


@pytest.mark.size(2)
def test_ranks_must_force_the_same_route(comm, monkeypatch):
    monkeypatch.setenv("MPIGPUSHARE_ROUTE", "host" if comm.rank else "auto")
    with pytest.raises(mgs.MismatchError, match="must be the same on every rank"):
        mgs.Group(timeout=60)


def test_the_topology_names_each_gpu_and_route(comm, world, gpu):
    with mgs.Group(timeout=60) as group:
        untried = str(group.topology)
        group.share(group.empty(1, "int8")).close()
        lines, on_node = str(group.topology).splitlines(), str(group.node.topology)
    heads = [line for line in lines if line.startswith("rank ")]
    for rank, (head, theirs) in enumerate(zip(heads, comm.allgather(gpu.device), strict=True)):
        assert head.startswith(f"rank {rank}: ")
        assert head.endswith(f"{theirs}{', MPS' * world.mps}")
    assert ("not tried" in untried) == (world.size > 1)
    assert "not tried" not in on_node
    text = "\n".join(lines)
    assert ("MPI, through the host" in text) == (world.nodes > 1)
    assert ("peer GPU" in text) == (world.gpus > 1)
    assert ("same GPU" in text) == (world.gpus < (world.hosts or [world.size])[0])


def test_split_by_color_and_key(group, kit):
    ranks = [rank for rank in reversed(range(group.size)) if rank % 2 == group.rank % 2]
    with group.split(-7 * (group.rank % 2), key=-group.rank) as half:
        assert (half.rank, half.size, half.device) == (ranks.index(group.rank), len(ranks), group.device)
        assert kit.get(half.allgather(kit.put(np.array(group.rank)))).tolist() == ranks
        assert kit.get(group.allreduce(kit.put(np.array(1)))) == group.size


def test_split_leaves_ranks_out_and_outlives_its_parent(comm):
    with mgs.Group(timeout=60, strict=True, wait="stream") as parent:
        with pytest.raises(mgs.PeerFailedError if comm.rank else TypeError, match="integer"):
            parent.split(0 if comm.rank else "red")
        rest = parent.split(1 if comm.rank else None)
    assert (rest is None) == (comm.rank == 0)
    if rest:
        with rest:
            assert rest._membership.options[1:] == (60, True, "stream")
            assert rest.allgather(np.array(comm.rank)).tolist() == list(range(1, comm.size))


def test_trim_keeps_what_is_in_use(group, kit):
    shared, x = shareable(group, kit, np.ones(1 << 17, np.float32))
    with group.share(shared) as table:
        results = [group.allreduce(x) for _ in range(3)]
        group.trim()
        results.append(group.allreduce(x))
        assert all((kit.get(result) == group.size).all() for result in results)
        assert all((kit.get(kit.wrap(table[rank])) == 1).all() for rank in table.ranks)


def test_trim_and_close_give_everything_back(group, sim, gpu_kit):
    x = gpu_kit.put(np.ones(1 << 17, np.float32))
    gpu_kit.synchronize()
    settle(group)
    gpu_kit.release()
    at_first = sim.resources()
    with mgs.Group(timeout=60) as other:
        other.allreduce(other.empty(1, "int8"))
        settle(other)
        before = sim.resources()
        for _ in range(3):
            other.allreduce(other.allreduce(x[::2]), out=x[1::2])
            other.allreduce(x, out=x)
        assert other.size == 1 or sim.resources() != before
        settle(other)
        gpu_kit.release()
        assert sim.resources() == before
    settle(group)
    gpu_kit.release()
    assert sim.resources() == at_first


@pytest.mark.size(2)
def test_trim_is_collective(group):
    with pytest.raises(mgs.MismatchError, match="trim"):
        (group.barrier if group.rank else group.trim)()


def test_a_closed_group_refuses_everything_and_closes_again_quietly():
    with mgs.Group(timeout=60) as group:
        shared, plan = group.empty(1, "int8"), group.plan("allreduce", np.ones(1))
    group.close()
    calls = [(group.share, shared), (group.export, shared), (group.empty, 1, "int8"), (group.notify, group.rank)]
    for call, *arguments in [
        *calls,
        (group.event,),
        (group.fence,),
        (group.barrier,),
        (plan,),
        (group.trim,),
        (group.split, 0),
    ]:
        with pytest.raises(mgs.Error, match="is closed"):
            call(*arguments)


@pytest.mark.gpu
def test_no_other_gpu_has_got_a_context(group):
    assert [gpu.device for gpu in device.visible() if gpu.in_use()] == [group.device]


def test_an_array_without_memory_is_refused(group):
    interface = {"version": 3, "data": (0, False), "shape": (4,), "typestr": "<f4"}  # as a DTensor has it
    with pytest.raises(TypeError, match="no memory of its own"):
        group.allreduce(types.SimpleNamespace(__cuda_array_interface__=interface))
