"""Routes that are denied, partial or broken: found at set-up, with one verdict, one warning and the right result."""

import re
from unittest import mock

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.transport import routes
from tests.simnode import Node
from tests.simnode.config import gpu_uuid
from tests.support import jobs, kits, sharing

pytestmark = [pytest.mark.simulated, pytest.mark.quick(1)]


def check_fallback(broken, message):
    """`broken` lists the (importer, owner) pairs of ranks that have no route."""
    from mpi4py import MPI

    from tests.simnode import control

    comm, kit = MPI.COMM_WORLD, kits.by_name("cupy")
    with sharing.warnings() as warned, mgs.Group(timeout=60) as group:
        group.device.use()
        kinds = ["device"] if control.node.export_refused else ["device", "vmm"]
        if "vmm" not in kinds:  # it is exported as it is made
            with pytest.raises(mgs.CudaError, match=r"cannot allocate 1 bytes of vmm memory.*another kind"):
                group.empty(1, "int8", memory="vmm")
        for memory in [*kinds, "host"]:
            with group.share(sharing.shareable(group, kit, np.full(3, group.rank), memory)[0]) as table:
                sharing.meet(group, kit)
                assert (control.open_mappings(), control.peer_access()) == (0, set())  # the trial has left nothing
                for rank, device in enumerate(comm.allgather(group.device)):
                    assert table.owner(rank) == (None if memory == "host" else device)
                    if memory != "host" and (group.rank, rank) in broken:
                        with pytest.raises(
                            mgs.UnreachableError, match=f"rank {group.rank} has no route to rank {rank}"
                        ):
                            table[rank]
                        assert not table.is_mapped(rank)
                    else:
                        assert kit.get(kit.wrap(table[rank])).tolist() == [rank] * 3
            sharing.settle(group)
        sharing.check_collectives(group, kit, memories=kinds)
        placement, is_partial = group._engine.node.selector.gpus.placement, group.size > 2
        assert (placement.mapped, placement.broken) == (is_partial, set(broken if is_partial else ()))
        assert is_partial or control.open_mappings() == 0
        assert len(set(comm.allgather(str(group.topology)))) == 1
        assert re.search(message, str(group.topology))
        assert str(group.topology).endswith("the ranks that have no mapping" if is_partial else "between all ranks")
    (warning,) = comm.allreduce(warned)
    assert re.search(f"{message}.*Collectives go through shared host memory", warning), warning

    with mgs.Group(timeout=60, strict=True) as strict:
        for _ in range(2):
            with pytest.raises(mgs.UnreachableError, match=f"{message}.*strict"):
                strict.allreduce(kit.put(np.ones(3)))
        assert strict.allreduce(np.ones(1)) == strict.size


BOTH_WAYS = [(0, 1), (1, 0)]
FAULTS = {
    "device cgroup": (Node(gpus=2, deny_hidden=True), ["0", "1"], BOTH_WAYS, "--gres-flags=allow-task-sharing"),
    "another PID namespace": (Node(open_refused=True), [None] * 2, BOTH_WAYS, "cuIpcOpenMemHandle.*--pid=host"),
    "no export": (Node(export_refused=True, mps=True), [None] * 2, BOTH_WAYS, "cuIpcGetMemHandle.*a driver with IPC"),
    "writes vanish one way": (Node(gpus=3, vanishing=[(2, 0)]), [None] * 3, [(2, 0)], "writes did not arrive.*ACS"),
    "some pairs connect": (
        Node(gpus=3, unconnected=[(0, 2), (2, 0)]),
        [None] * 3,
        [(0, 2), (2, 0)],
        "PEER_ACCESS_UNSUPPORTED.*nvidia-smi topo",
    ),
    "too many peers": (Node(gpus=3, peer_limit=1), [None] * 3, [(0, 2), (1, 2), (2, 1)], "TOO_MANY_PEERS"),
    "MIG instances": (
        Node(gpus=2, mig=True),
        [f"MIG{gpu_uuid(gpu)[3:]}" for gpu in range(2)],
        BOTH_WAYS,
        "PEER_ACCESS_UNSUPPORTED.*MIG",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_all_ranks_fall_back_together(name):
    node, visible, broken, message = FAULTS[name]
    jobs.call(check_fallback, broken, message, ranks=len(visible), node=node, visible=visible).check()


@jobs.in_job(ranks=2, node=Node(gpus=2, deny_hidden=True), visible=["0", "1"])
def test_handles_and_events_of_a_denied_gpu_say_why_and_hold_nothing():
    from mpi4py import MPI

    from tests.simnode import control

    with mgs.Group(timeout=60) as group:
        group.device.use()
        group.fence()
        own = control.live_allocations()
        handles = [group.export(group.empty(1, "int8", memory=memory)) for memory in ("device", "vmm")]
        *theirs, event = MPI.COMM_WORLD.allgather([*handles, group.event()])[1 - group.rank]
        for use in (*(handle.open for handle in theirs), event.wait):
            with pytest.raises(mgs.UnreachableError, match="allow-task-sharing"):
                use()
        group.notify(1 - group.rank)
        group.wait(1 - group.rank)
        group.barrier()
        for handle in handles:
            handle.release()
        sharing.settle(group)
        assert control.live_allocations() == own


def check_warnings_under_device_cgroups(messages_come_first):
    from mpi4py import MPI

    kit = kits.by_name("cupy")

    def exchange(group):
        x, others = kit.put(np.ones(5)), [rank for rank in range(group.size) if rank != group.rank]
        for _ in range(3):
            group.exchange([(x, rank) for rank in others], [(kit.put(np.zeros(5)), rank) for rank in others])

    with sharing.warnings() as warned, mgs.Group(timeout=60) as group, group.split(group.rank % 2, -group.rank) as part:
        group.device.use()
        if messages_come_first:
            exchange(group)
        for each in (group, part):
            each.allreduce(kit.put(np.ones(1)))
            exchange(each)
    assert sum("Its messages" in each for each in warned) == messages_come_first
    assert sum("Collectives" in each for each in MPI.COMM_WORLD.allreduce(warned)) == 1


@pytest.mark.parametrize("messages_come_first", [False, True])
def test_warnings_do_not_multiply_with_peers_and_groups(messages_come_first):
    options = {"ranks": 4, "node": Node(gpus=4, deny_hidden=True), "visible": list("0123")}
    jobs.call(check_warnings_under_device_cgroups, messages_come_first, **options).check()


@jobs.in_job(ranks=2, node=Node(gpus=2))
def test_one_rank_cannot_pin():
    from mpi4py import MPI

    from tests.simnode import control

    comm = MPI.COMM_WORLD
    with control.changed(register_refused=comm.rank == 1):
        with sharing.warnings() as warned, mgs.Group(timeout=60) as group:
            group.device.use()
            sharing.check_collectives(group, kits.by_name("cupy"))
            assert "run on the CPUs: rank 1 cannot use shared host memory" in str(group.topology)
        (warning,) = comm.allreduce(warned)
        assert re.search("rank 1 cannot use shared host memory on its GPU.*locked memory.*the CPUs", warning), warning
        with mgs.Group(strict=True) as strict, pytest.raises(mgs.UnreachableError, match="rank 1 cannot use"):
            strict.allreduce(strict.empty(1, "int8"))


@jobs.in_job(ranks=2, node=Node(gpus=2))
def test_only_vmm_is_broken():
    from mpi4py import MPI

    from tests.simnode import control

    with control.failing("cuMemImportFromShareableHandle"), sharing.warnings() as warned, mgs.Group() as group:
        group.device.use()
        sharing.check_collectives(group, kits.by_name("cupy"), memories=["device"])
        assert warned == []
        sharing.check_collectives(group, kits.by_name("cupy"), memories=["vmm"])
        assert group._engine.node.selector.gpus.placement.mapped
    (warning,) = MPI.COMM_WORLD.allreduce(warned)
    assert re.search("cannot map the vmm memory of rank 1.*staging on the GPU", warning), warning


@jobs.in_job(ranks=3, node=Node(gpus=3, unconnected=[(0, 2), (2, 0)]))
def test_a_part_that_is_connected_keeps_its_mappings():
    with mgs.Group(timeout=60) as group, group.split(group.rank // 2) as part:
        group.device.use()
        for each in (group, part):
            sharing.check_collectives(each, kits.by_name("cupy"), counts=[5])
        assert [each._engine.node.selector.gpus.placement.broken for each in (group, part)] == [
            {(0, 2), (2, 0)},
            set(),
        ]


@jobs.in_job(ranks=2, node=Node(gpus=2))
def test_a_trial_that_faults_or_hangs_names_the_way_around_it():
    from tests.simnode import control

    def faulting(membership, gpu, step, run=routes.run):
        if control.open_mappings():
            raise mgs.CudaError("cuStreamQuery failed with CUDA_ERROR_ILLEGAL_ADDRESS")
        run(membership, gpu, step)

    def hanging(membership, gpu, step, run=routes.run):
        run(membership, gpu, (lambda stream: control.delay(2, stream)) if control.open_mappings() else step)

    for broken, error in ((faulting, mgs.CudaError), (hanging, mgs.TimeoutError)):
        with mgs.Group(timeout=60) as group:
            x = group.empty(1, "int8")
            with mock.patch.multiple(routes, run=broken, _TIME_LIMIT=1.0), pytest.raises(error, match="ROUTE=host"):
                group.allreduce(x)
            group.trim()
