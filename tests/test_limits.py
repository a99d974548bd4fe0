"""Each limit is reached and then refused clearly, and cost grows no faster than the job."""

import json
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.arrays.view import MAX_DIMENSIONS
from mpigpushare.node import control, membership
from mpigpushare.sharing import ledger, registrations
from mpigpushare.transport import gpus
from tests.simnode import Node
from tests.support import counting, jobs, kits, leaks
from tests.support.jobs import in_job

pytestmark = pytest.mark.simulated


def test_the_manual_has_the_limits():
    manual = (jobs.ROOT / "docs/failures.md").read_text()
    for label, limit in {
        "ranks of a Group on one node": f"{control.MAX_RANKS:,}",
        "of those, for collectives that run on the GPUs": f"{gpus.MAX_RANKS:,}",
        "open Groups in a process": f"{membership.MAX_GROUPS:,}",
        "dimensions of an array": f"{MAX_DIMENSIONS:,}",
        "live handles, table entries, events and mapped arrays that a process offers": f"{ledger.MAX_GRANTS:,}",
        "living processes that have mapped one process's memory": f"{ledger._MAX_IMPORTERS:,}",
        "allocations that a process keeps mapped for ordinary calls": (
            f"{registrations.MAX_REGISTRATIONS:,}, "
            f"and {registrations.MAX_ORDINARY_BYTES >> 30} GiB of other libraries' arrays"
        ),
    }.items():
        assert f"| {label} | {limit} |" in manual


@pytest.mark.quick(0)
@in_job(ranks=2)
def test_open_groups():
    from mpi4py import MPI

    groups = [mgs.Group()]
    descriptors = leaks.descriptors()
    groups += [mgs.Group() for _ in range(membership.MAX_GROUPS - 2)]
    assert leaks.descriptors() <= descriptors + 2
    if first := groups[0].rank == 0:
        groups.append(mgs.Group(MPI.COMM_SELF))
    with pytest.raises(ValueError if first else mgs.PeerFailedError, match="can have 256 open Groups; close"):
        mgs.Group()
    groups.pop(0).close()
    assert mgs.Group().allreduce(np.ones(1)) == 2


@pytest.mark.quick(0)
@in_job(ranks=1)
def test_live_handles():
    with mgs.Group() as group:
        x = group.empty(1, np.uint8)
        handles = [group.export(x) for _ in range(ledger.MAX_GRANTS)]
        with pytest.raises(mgs.Error, match="65536 arrays at once; release handles"):
            group.export(x)
        handles.pop().release()
        assert group.export(x).open().ptr == x.ptr


@pytest.mark.quick(0)
@in_job(ranks=4)
def test_importers():
    from mpi4py import MPI

    ledger._MAX_IMPORTERS, comm = 2, MPI.COMM_WORLD
    with mgs.Group(MPI.COMM_SELF) as group:  # a Group of all would take the places itself
        x = group.empty(1, np.uint8)
        np.asarray(x)[:] = 7 + comm.rank
        handle = comm.bcast(group.export(x))
        for turn in (1, 2, 3, 1):
            if comm.rank == turn == 3:
                with pytest.raises(mgs.Error, match="at most 2 processes can map the memory of one"):
                    handle.open()
            elif comm.rank == turn:
                assert np.asarray(handle.open()) == 7
            comm.Barrier()


@in_job(ranks=2, node=Node(gpus=2))
def test_arrays_beyond_those_kept_mapped_are_staged():
    from tests.simnode import control as simulated

    registrations.MAX_REGISTRATIONS, kit = 2, kits.by_name("cupy")
    with mgs.Group() as group:
        group.device.use()
        arrays = [kit.put(np.zeros(300_000, np.int32)) for _ in range(registrations.MAX_REGISTRATIONS + 1)]
        for turn in range(3):
            staged = []
            for x in arrays:
                kit.write(x, turn + group.rank)
                copies = sum(simulated.counts[name] for name in counting.COPIES)
                group.allreduce(x, out=x)
                staged.append(sum(simulated.counts[name] for name in counting.COPIES) > copies)
                assert (kit.get(x) == 2 * turn + 1).all()
        assert staged == [False, False, True]


@in_job(ranks=2)
def test_dimensions():
    class Deep:
        def __init__(self, dimensions):
            self.array = np.ones(1)
            self.__array_interface__ = {**self.array.__array_interface__, "shape": (1,) * dimensions}

    with mgs.Group() as group:
        with pytest.raises(ValueError, match=r"dimension.* 65|65 dimensions"):
            group.allreduce(Deep(MAX_DIMENSIONS + 1))
        assert group.allreduce(np.ones((1,) * 32)).sum() == 2  # the most that every NumPy has


@in_job(ranks=3)
def test_ranks_on_a_node():
    membership.MAX_RANKS = 2  # stands in for a job that this machine cannot hold
    with pytest.raises(ValueError, match="can have 2 ranks on a node, and this one has 3"):
        mgs.Group()


@in_job(ranks=3, node=Node())
def test_more_ranks_than_a_kernel_takes_go_through_the_host():
    gpus.MAX_RANKS, kit = 2, kits.by_name("cupy")
    x = kit.put(np.ones(5))
    with mgs.Group() as group:
        assert (kit.get(group.allreduce(x)) == 3).all()
    with mgs.Group(strict=True) as group, pytest.raises(mgs.UnreachableError, match="more than 2 ranks"):
        group.allreduce(x)


def report_costs(library):
    """Print what one rank pays, at most, for the same arrays in Groups of 4 and of 32."""
    from mpi4py import MPI

    world, kit, costs = MPI.COMM_WORLD, kits.by_name(library), {}
    x = kit.put(np.ones(1 << 19, np.float32))
    out = kit.put(np.ones(1 << 19, np.float32))
    for size in (4, 32):
        comm = world.Split(world.rank // size)
        resident, descriptors, start = leaks.resident_bytes(), leaks.descriptors(), time.process_time()
        with mgs.Group(comm, timeout=300) as group:
            for _ in range(3):
                assert (kit.get(group.allreduce(x, out=out)) == size).all()
                assert kit.get(group.allreduce(x[:1])) == size
            rows = kit.get(group.alltoall(kit.put(np.full((size, 1000), group.rank))))
            assert (rows == np.arange(size)[:, None]).all()
            with group.share(group.empty(1, np.uint8)) as table:
                assert table[group.rank - 1].shape == (1,) and sum(map(table.is_mapped, table.ranks)) == 2
            own = {
                "seconds": time.process_time() - start,
                "host": leaks.resident_bytes() - resident,
                "descriptors": leaks.descriptors() - descriptors,
                "GPU": kit.memory_in_use() if kit.on_gpu else 0,
            }
        costs[size] = {name: world.allreduce(value, MPI.MAX) for name, value in own.items()}
    if world.rank == 0:
        print(json.dumps(costs))


@pytest.mark.quick(0)
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_32_ranks(library):
    node = Node(gpus=4) if library == "cupy" else None
    result = jobs.call(report_costs, library, ranks=32, node=node, timeout=600).check()
    print(result.stdout)
    few, many = json.loads(result.stdout.splitlines()[-1]).values()
    assert many["descriptors"] <= few["descriptors"] + 2
    assert many["GPU"] <= few["GPU"] + (8 << 20)
    # With eight times the peers, a rank may pay eight times as much. A square law would give 64.
    assert many["host"] < 8 * few["host"]
    assert many["seconds"] < 24 * few["seconds"]
