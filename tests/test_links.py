"""Several simulated GPUs: the bytes on their links, and what the trials at set-up make of those."""

import collections
import ctypes
import functools
import mmap
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.algorithms import choice
from mpigpushare.cuda.device import Device
from mpigpushare.node import numa, segment
from mpigpushare.transport import flag_trial
from tests.simnode import Node
from tests.support import every_collective, jobs, kits, sharing

pytestmark = [pytest.mark.simulated, pytest.mark.quick(1)]
COUNT = 1 << 17


def least(name, size):
    """Return the fewest bytes that the busiest link can carry one way, as a multiple of those of x."""
    if name == "allreduce":  # the ranks must send 2 (N - 1) values for each element, over N links
        return 2 * (size - 1) / size
    if name == "exscan":  # not the fewest: it is sliced as an allreduce is, and takes no chain
        return 2 * (size - 1) / size
    if name in ("allgather", "allgatherv", "gather"):  # some rank receives every other's x
        return size - 1
    if name in ("bcast", "reduce", "scan"):  # some rank receives a value for each element
        return 1
    return (size - 1) / size  # some rank sends all of x but its own part


def traffic_of(comm, call):
    """Return the bytes that a call moves on all ranks, by source and target."""
    from tests.simnode import control

    control.traffic.clear()
    call()
    return sum(comm.allgather(control.traffic), collections.Counter())


def placement_of(group):
    return group._engine.node.selector.gpus.placement


@pytest.mark.quick(0)
@jobs.in_job(ranks=8, node=Node(gpus=8), visible=[str(gpu) for gpu in range(8)], timeout=300)
def test_the_busiest_link_carries_little_more_than_it_must():
    """Each rank sees one GPU, and the small Groups come first: they know nothing of the other ranks."""
    from mpi4py import MPI

    kit, found = kits.by_name("cupy"), {}
    for size in (2, 4, 8):
        comm = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // size)
        if MPI.COMM_WORLD.rank >= size:
            continue

        def measure(name, comm, call):
            sent, received = collections.Counter(), collections.Counter()
            for (source, target), nbytes in traffic_of(comm, call).items():
                sent[source] += nbytes
                received[target] += nbytes
            assert "host" not in sent + received
            found[name, comm.size] = max(*sent.values(), *received.values()) / (4 * COUNT * least(name, comm.size))

        with mgs.Group(comm, timeout=200) as group, mock.patch.object(choice, "CHAIN_CHUNK_BYTES", COUNT // size):
            group.device.use()
            group.allreduce(kit.put(np.ones(1)))
            placement = placement_of(group)
            assert placement.in_kernel and placement.packet_blocks and not placement.time_sliced and not placement.slow
            for name in every_collective.NAMES:
                every_collective.check(group, kit, name, COUNT, around=functools.partial(measure, name, comm))
    assert {case: ratio for case, ratio in found.items() if not 0.99 <= ratio <= 1.1} == {}


@jobs.in_job(ranks=2, node=Node(gpus=2, atomics=False, stale=[(1, 0)]))
def test_flags_that_fail_their_trial_go_to_host_memory_and_are_tried_once():
    with (
        mock.patch.object(flag_trial, "SECONDS", 0.3),
        mock.patch.object(flag_trial, "run", wraps=flag_trial.run) as run,
    ):
        for _ in range(2):
            with sharing.warnings() as warned, mgs.Group(timeout=60, strict=True) as group:
                group.device.use()
                sharing.check_collectives(group, kits.by_name("cupy"), memories=["device"])
                placement = placement_of(group)
            assert (placement.in_kernel, placement.mapped, placement.device_flags) == (True, True, False)
            assert (run.call_count, warned) == (1, [])


@jobs.in_job(ranks=3, node=Node(gpus=3), visible=["0", "1", "2"])
def test_a_part_of_the_gpus_that_have_passed_makes_no_trial():
    with (
        mock.patch.object(flag_trial, "run", wraps=flag_trial.run) as run,
        mgs.Group(timeout=60) as group,
        group.split(group.rank // 2) as part,
    ):
        for each in (group, part):
            each.allreduce(each.empty(1, "int8"))
        assert placement_of(part).device_flags and run.call_count == 1


def check_groups_within_the_limit_of_peers(part_is_first):
    """Rank 0 can map only one of the others at a time. A Group keeps the one that it was given."""
    with mgs.Group(timeout=60, wait="stream") as group, group.split(group.rank % 2) as part:
        group.device.use()
        first, second = (part, group) if part_is_first else (group, part)
        first.share(first.empty(1, "int8")).close()
        first.trim()
        for each in (second, first, second):
            sharing.check_collectives(each, kits.by_name("cupy"), counts=[5000], memories=["device"])


@pytest.mark.parametrize("part_is_first", [False, True])
def test_a_later_group_takes_no_peer_from_an_earlier_one(part_is_first):
    jobs.call(check_groups_within_the_limit_of_peers, part_is_first, ranks=3, node=Node(gpus=3, peer_limit=1)).check()


def check_detours(cut, wait):
    """Ranks 0 and 2 must go through the host, and the other pairs must not."""
    from mpi4py import MPI

    from tests.simnode import control

    comm, kit, count = MPI.COMM_WORLD, kits.by_name("cupy"), 3 * COUNT
    with mgs.Group(timeout=60, wait=wait, strict=cut == "slow") as group:
        group.device.use()
        group.allreduce(kit.put(np.ones(1)))
        assert getattr(placement_of(group), cut) == {(0, 2), (2, 0)}
        assert "shared host memory" in str(group.topology)

        def measure(call):
            moved = traffic_of(comm, call)
            assert not moved[0, 2] and not moved[2, 0] and not moved[1, "host"] and not moved["host", 1]
            assert min(moved[pair] for pair in [(0, 1), (1, 0), (1, 2), (2, 1), (0, "host"), ("host", 2)]) >= count

        for name, memory in (("allreduce", "vmm"), ("allreduce", None), ("alltoall", "device")):
            every_collective.check(group, kit, name, count, memory, around=measure)

        others = [rank for rank in range(3) if rank != group.rank]
        x, outs = kit.put(np.full(count, group.rank, "f4")), [kit.put(np.zeros(count, "f4")) for _ in others]
        sends, receives = [(x, rank) for rank in others], list(zip(outs, others, strict=True))
        measure(lambda: run_plan(group, sends, receives))
        assert [set(kit.get(out).tolist()) for out in outs] == [{rank} for rank in others]
        for _ in range(4):
            kit.write(x, x + 3)
            group.exchange(sends, receives)
        assert [set(kit.get(out).tolist()) for out in outs] == [{rank + 12} for rank in others]

        if cut == "slow":  # a small call has no time for two more copies
            assert traffic_of(comm, lambda: group.allreduce(kit.put(np.ones(COUNT // 2))))[0, 2]
            timings = control.counts["cuEventElapsedTime"]
            with mgs.Group(timeout=60) as second:
                second.allreduce(x)
                assert placement_of(second).slow == placement_of(group).slow
            assert control.counts["cuEventElapsedTime"] == timings > 0


def run_plan(group, sends, receives):
    with group.plan_exchange(sends, receives) as plan:
        plan()


ACROSS = [(0, 2), (2, 0)]


@pytest.mark.parametrize(
    ("cut", "wait", "node"),
    [
        ("slow", "auto", Node(gpus=3, atomics=False, slow=ACROSS)),
        ("broken", "stream", Node(gpus=3, unconnected=ACROSS)),
    ],
    ids=["slow", "broken"],
)
def test_only_the_pair_without_a_good_link_goes_through_the_host(cut, wait, node):
    jobs.call(check_detours, cut, wait, ranks=3, node=node).check()


def check_messages_over_a_slow_link(messages_come_first):
    """A collective has the links timed. From then on only a message's size decides."""
    from mpi4py import MPI

    kit = kits.by_name("cupy")
    with mgs.Group(timeout=60) as group:
        group.device.use()
        peer = 1 - group.rank
        arrays = [[kit.put(np.full(count, group.rank, "f4")) for _ in range(2)] for count in (1000, 3 * COUNT)]

        def routes_of(x, out):
            def by_requests():
                for request in (group.irecv(out, peer), group.isend(x, peer)):
                    request.wait()

            found = set()
            for call in (lambda: group.exchange([(x, peer)], [(out, peer)]), by_requests):
                for _ in range(6):  # an exchange that repeats takes a shortcut
                    kit.write(out, x)
                    moved = traffic_of(MPI.COMM_WORLD, call)
                    assert set(kit.get(out).tolist()) == {peer}
                found |= {route for route, nbytes in moved.items() if nbytes >= x.nbytes}
            return found

        if messages_come_first:
            assert [routes_of(*each) for each in arrays] == [{(0, 1), (1, 0)}] * 2
        group.allreduce(kit.put(np.ones(1)))
        small, large = (routes_of(*each) for each in arrays)
        assert (small, large) == ({(0, 1), (1, 0)}, {(0, "host"), ("host", 1), (1, "host"), ("host", 0)})


@pytest.mark.parametrize("messages_come_first", [False, True])
def test_only_large_messages_avoid_a_slow_link(messages_come_first):
    node = Node(gpus=2, atomics=False, slow=[(0, 1), (1, 0)])
    jobs.call(check_messages_over_a_slow_link, messages_come_first, ranks=2, node=node).check()


@jobs.in_job(ranks=2, node=Node(gpus=2, unconnected=[(0, 1), (1, 0)]))
def test_each_ranks_staging_is_asked_for_near_its_gpu():
    def node_of(device):
        return 5 + int(device.pci_bus_id[6])

    with mock.patch.multiple(numa, node_of=node_of, spread=mock.DEFAULT) as mocks, mgs.Group(timeout=60) as group:
        group.device.use()
        sharing.check_collectives(group, kits.by_name("cupy"), counts=[5], memories=[])
        asked = {tuple(call.args[2]) for call in mocks["spread"].call_args_list} - {()}
        assert asked == {(5 + group.rank,)}, asked

        x, out, peer = kits.by_name("cupy").put(np.ones(5)), kits.by_name("cupy").put(np.ones(5)), 1 - group.rank
        for send in (group.exchange, functools.partial(run_plan, group)):
            mocks["spread"].reset_mock()
            send([(x, peer)], [(out, peer)])
            assert {tuple(call.args[2]) for call in mocks["spread"].call_args_list} - {()} == {(5 + group.rank,)}


def test_a_gpus_numa_node_is_what_linux_says(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    for bus, node in (("1a", 1), ("2b", -1)):
        (tmp_path / f"0000:{bus}:00.0").mkdir()
        (tmp_path / f"0000:{bus}:00.0/numa_node").write_text(f"{node}\n")
    devices = [Device("", f"0000:{bus}:00.0", "") for bus in ("1A", "2B", "3C")]
    assert list(map(numa.node_of, [*devices, None])) == [1, None, None, None]


def test_each_part_of_a_segment_gets_its_policy(monkeypatch):
    """Node 999 does not exist, which must do no harm. A container may refuse the call for any node."""
    calls, library = [], ctypes.CDLL(None)

    def syscall(*arguments):
        calls.append((arguments[1].value, arguments[2].value, library.syscall(*arguments)))

    monkeypatch.setattr(numa.ctypes, "CDLL", lambda name: mock.Mock(syscall=syscall))
    pages, fd = segment.create(6 * mmap.PAGESIZE, numa_nodes=[None, 0, 999])
    os.close(fd)
    part = 2 * mmap.PAGESIZE
    assert [call[:2] for call in calls] == [(pages.address + part, part), (pages.address + 2 * part, part)]
    assert calls[1][2] == -1 and not any(pages.bytes)
    assert calls[0][2] or f"{pages.address + part:x} prefer:0" in Path("/proc/self/numa_maps").read_text()
