"""Which rank gets which GPU, and who owns what, on nodes that no world has."""

import collections
import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node.topology import Wish, spread
from tests.simnode import Node
from tests.simnode.config import gpu_uuid
from tests.support import jobs, kits, sharing

pytestmark = [pytest.mark.simulated, pytest.mark.quick(1)]
A, B, C, D = (mgs.Device(name, "", "") for name in "ABCD")


@pytest.mark.parametrize(
    ("wishes", "expected"),
    [
        ([Wish((A, B), None)] * 5, [A, A, A, B, B]),
        ([Wish((A, B, C, D), None)] * 2, [A, B]),
        ([Wish((A, B), None), Wish((B, A), None)], [A, B]),
        ([Wish((A, B), None), Wish((A,), None)], [B, A]),
        ([Wish((A, B), None), Wish((A, B), A)], [B, A]),
        ([Wish((A, B), None), Wish((C, D), None)] * 2, [A, C, B, D]),
        ([Wish((), None), Wish((A,), None)], [None, A]),
    ],
)
def test_spreading(wishes, expected):
    assert spread(wishes) == expected


@pytest.mark.parametrize("gpus", [1, 2, 3, 4])
def test_spreading_is_even_and_keeps_neighbours_together(gpus):
    for ranks in range(1, 14):
        devices = spread([Wish((A, B, C, D)[:gpus], None)] * ranks)
        loads = collections.Counter(devices)
        assert len(loads) == min(gpus, ranks) and max(loads.values()) - min(loads.values()) <= 1
        assert devices == sorted(devices, key=lambda device: device.uuid)


def check_placement(gpus, ordinals):
    """`gpus` is each rank's GPU, and `ordinals[rank][gpu]` what that rank calls a GPU, if not its index."""
    from tests.simnode import control

    with sharing.warnings() as warned, mgs.Group(timeout=60, strict=True) as group:
        assert group.device.uuid == gpu_uuid(gpus[group.rank])
        assert (control.contexts(), control.current_gpu()) == (set(), None)
        group.device.use()
        kit, after = kits.by_name("cupy"), (group.rank + 1) % group.size
        for memory in (None, *sharing.MEMORIES):
            shared, mine = sharing.shareable(group, kit, np.full(9, group.rank), memory)
            with group.share(shared) as table:
                group.fence()
                for rank, entry in enumerate(table):
                    assert (kit.get(kit.wrap(entry)) == rank).all()
                    assert entry.owner == table.owner(rank)
                    if memory == "host":
                        assert entry.owner is None
                        continue
                    assert entry.owner.uuid == gpu_uuid(gpus[rank]) == gpu_uuid(control.gpu_holding(entry.ptr))
                    assert entry.owner.ordinal == (ordinals[group.rank][gpus[rank]] if ordinals else gpus[rank])
                    if entry.owner.ordinal is None:
                        with pytest.raises(mgs.UnreachableError, match="hidden"):
                            entry.owner.use()
                group.fence()
                kit.write(kit.wrap(table[after]), -1 - group.rank)
                group.fence()
                assert (kit.get(mine) == -1 - (group.rank - 1) % group.size).all()
        sharing.check_collectives(group, kit)
        placement = group._engine.node.selector.gpus.placement
        assert placement.mapped
        assert placement.time_sliced == (len(set(gpus)) < len(gpus))
        assert len(set(placement.executor_of)) == len(set(gpus))
    assert (control.contexts(), control.current_gpu(), warned) == ({gpus[group.rank]}, gpus[group.rank], [])


PLACEMENTS = {
    "8 on 8": (Node(gpus=8), None, list(range(8)), None),
    "4 on 2": (Node(gpus=2), None, [0, 0, 1, 1], None),
    "6 on 4": (Node(gpus=4), None, [0, 0, 1, 1, 2, 3], None),
    "reordered": (Node(gpus=2), ["0,1", "1,0"], [0, 1], [[0, 1], [1, 0]]),
    "each sees its own": (Node(gpus=2), ["1", "0"], [1, 0], [[None, 0], [0, None]]),
    "by UUID, and unset": (Node(gpus=2), [None, gpu_uuid(0)], [1, 0], [[0, 1], [0, None]]),
    "one MIG instance": (Node(gpus=2, mig=True), [f"MIG{gpu_uuid(1)[3:]}"] * 2, [1, 1], [[None, 0]] * 2),
}


@pytest.mark.parametrize("name", PLACEMENTS)
def test_placement(name):
    node, visible, gpus, ordinals = PLACEMENTS[name]
    jobs.call(check_placement, gpus, ordinals, ranks=len(gpus), node=node, visible=visible).check()


def check_ranks_without_a_gpu(lacking):
    with mgs.Group(timeout=60) as group:
        assert (group.device is None) == (group.rank in lacking)
        assert group.allreduce(np.ones(3)).tolist() == [group.size] * 3
        if group.device:
            group.device.use()
        else:
            with pytest.raises(mgs.CudaError, match=f"rank {group.rank} on .* has no GPU: .*driver"):
                group.empty(1, "int8", memory="device")
        kit = kits.by_name("cupy" if group.device else "numpy")
        assert kit.get(group.allreduce(kit.put(np.ones(3)))).tolist() == [group.size] * 3
        with group.share(group.empty(1, "int8")) as table:
            assert [rank for rank in table.ranks if not table.owner(rank)] == lacking
            assert table[lacking[0]].shape == (1,)
            if not group.device and 0 not in lacking:
                with pytest.raises(mgs.UnreachableError, match=f"rank {group.rank} has no route .* has no GPU"):
                    table[0]
    error = ValueError if group.rank in lacking else mgs.PeerFailedError
    with pytest.raises(error, match=f"rank {group.rank if error is ValueError else lacking[0]} on .* has no GPU 0"):
        mgs.Group(device=0, timeout=60)


@pytest.mark.parametrize(
    ("node", "visible", "lacking"),
    [(Node(), [None, "", "-1", "MIG-0"], [1, 2, 3]), (Node(driver=False), [None] * 2, [0, 1]), (None, [""], [0])],
    ids=["hidden", "no driver", "this machine"],
)
def test_ranks_without_a_gpu(node, visible, lacking):
    jobs.call(check_ranks_without_a_gpu, lacking, ranks=len(visible), node=node, visible=visible).check()


@jobs.in_job(ranks=2, node=Node(gpus=4))
def test_choosing_a_gpu():
    import cupy
    from mpi4py import MPI

    from tests.simnode import control

    rank = MPI.COMM_WORLD.rank
    with mgs.Group(device=3 - rank) as group:
        assert group.device.uuid == gpu_uuid(3 - rank)
        with group.share(group.empty(1, "int8", memory="host")) as table:
            group.allreduce(np.asarray(table[1 - rank]))
            group.fence()
        assert control.contexts() == set()  # only NumPy arrays so far
        assert control.gpu_holding(group.allreduce(group.empty(1, "int8")).ptr) == 3 - rank
        assert (control.contexts(), control.current_gpu()) == ({3 - rank}, None)

        elsewhere = cupy.ones(1)  # on GPU 0, for which some bindings take every pointer
        for call in (group.share, group.export, group.allreduce):
            with pytest.raises(ValueError, match=rf"on GPU 0 .* uses GPU {3 - rank}; call group\.device\.use"):
                call(elsewhere)
    cupy.cuda.Device(1).use()
    with mgs.Group() as group:
        assert group.device.ordinal == 1
        assert group.allreduce(cupy.ones(1)).get() == 2


@jobs.in_job(ranks=2, node=Node(gpus=2))
def test_cupy_never_copies_a_shared_array():
    with mgs.Group(timeout=60) as group:
        shared = [group.empty(3, "int32", memory=memory) for memory in sharing.MEMORIES]
        tables, peer = list(map(group.share, shared)), 1 - group.rank
        assert all(hasattr(table[peer], "__cuda_array_interface__") for table in tables)  # Numba has nothing else
        with mock.patch.dict(sys.modules, torch=types.ModuleType("torch")):
            assert [hasattr(table[peer], "__cuda_array_interface__") for table in tables] == [True, False, True]
        import cupy

        with cupy.cuda.Device(peer):
            for each in (*shared, *(table[peer] for table in tables)):
                with pytest.raises(ValueError, match=rf"of GPU {group.rank} to GPU {peer}.*group\.device\.use"):
                    cupy.asarray(each)
        group.device.use()
        for own, table in zip(shared, tables, strict=True):
            cupy.asarray(table[peer]).fill(10 + group.rank)
            group.fence()
            assert cupy.asarray(own).get().tolist() == [10 + peer] * 3


@jobs.in_job(ranks=2, node=Node(gpus=2))
def test_a_stream_of_another_gpu_is_refused():
    kit = kits.by_name("cupy")
    with mgs.Group() as group:
        with kit.xp.cuda.Device(1 - group.rank):
            foreign = kit.new_stream()
        group.device.use()
        x = kit.put(np.ones(4, "i4"))
        with group.plan("allreduce", x) as plan:
            for call in (lambda: group.allreduce(x, stream=foreign), lambda: plan(foreign)):
                with pytest.raises(ValueError, match="stream is of another GPU"):
                    call()
            assert kit.get(plan()).tolist() == [2] * 4


@jobs.in_job(ranks=4, node=Node(gpus=2))
def test_ranks_outside_the_group_count_as_sharing_the_gpu():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    with mgs.Group(comm.Split(comm.rank % 2)) as pair:  # before any Group has told it of the others
        pair.device.use()
        sharing.check_collectives(pair, kits.by_name("cupy"), counts=[5])
        placement = pair._engine.node.selector.gpus.placement
        assert placement.executor_of == (0, 1)
        assert placement.time_sliced and not placement.in_kernel


@jobs.in_job(ranks=2, node=Node(gpus=2))
def test_vmm_memory_needs_no_ptrace_right():
    from mpi4py import MPI

    comm, kit, set_dumpable = MPI.COMM_WORLD, kits.by_name("cupy"), 4
    peer = comm.allgather(os.getpid())[1 - comm.rank]
    if is_root := os.geteuid() == 0:
        os.setresuid(65534, 65534, 0)
    try:
        assert ctypes.CDLL(None).prctl(set_dumpable, 0, 0, 0, 0) == 0
        if is_root:
            ctypes.CDLL(None).setfsuid(0)  # root's files, so that imports go on; that gives no right to trace
        with mgs.Group(timeout=60) as group:
            group.device.use()
            with pytest.raises(PermissionError):
                os.readlink(f"/proc/{peer}/fd/1")
            shared, _ = sharing.shareable(group, kit, np.full(3, group.rank), "vmm")
            kit.synchronize()
            theirs = comm.allgather(group.export(shared))[1 - group.rank].open()
            assert kit.get(kit.wrap(theirs)).tolist() == [1 - group.rank] * 3
            group.barrier()
    finally:
        if is_root:
            os.setresuid(0, 0, 0)


def print_a_handle():
    with mgs.Group() as group:
        print(pickle.dumps(group.export(group.empty(1, "int8"))).hex())


def open_a_foreign_handle(sent):
    with mgs.Group(), pytest.raises(mgs.StaleHandleError, match="is gone"):
        pickle.loads(bytes.fromhex(sent)).open()


@pytest.mark.quick(0)
def test_a_handle_from_a_job_that_has_ended():
    sent = jobs.call(print_a_handle, ranks=1).check().stdout.strip()
    jobs.call(open_a_foreign_handle, sent, ranks=1).check()


def export_and_vanish():
    group = mgs.Group()
    handles = [group.export(group.empty(1, "int8", memory=memory)) for memory in sharing.MEMORIES]
    print(pickle.dumps((handles, group.event())).hex(), flush=True)
    sys.stdin.read()
    os._exit(0)


def outlive_the_exporter():
    command = [sys.executable, "-c", f"import {__name__}; {__name__}.export_and_vanish()"]
    exporter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    handles, event = pickle.loads(bytes.fromhex(exporter.stdout.readline()))
    with mgs.Group():
        assert np.asarray(handles[-1].open()).shape == (1,)  # from now on its ledger is mapped here
        exporter.communicate(timeout=60)
        for use in (*(handle.open for handle in handles), event.query):
            with pytest.raises(mgs.StaleHandleError, match="is gone"):
                use()


@pytest.mark.quick(0)
def test_a_handle_of_a_process_that_has_ended():
    jobs.call(outlive_the_exporter, node=Node(), env={"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}).check()


@pytest.mark.simulated
@pytest.mark.parametrize("has_met", [False, True])
@jobs.in_job(ranks=3, node=Node(gpus=2), visible=["0", "0", "1"])
def test_a_rank_closes_while_another_waits_in_the_group_of_their_gpu(has_met):
    with contextlib.suppress(mgs.Error), mgs.Group(timeout=60) as group:
        if has_met:
            group.gpu.barrier()
        if group.rank == 0:
            with pytest.raises(mgs.PeerFailedError, match="rank 1 closed the Group"):
                group.gpu.barrier()
