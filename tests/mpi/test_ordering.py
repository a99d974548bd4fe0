"""barrier, fence, notify and wait, and events."""

import contextlib
import pickle
import time
import weakref

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support.sharing import Gate, meet, near, settle, shareable, view


@pytest.fixture
def kit_group(kit):
    """A new Group that orders what the kit computes on: with a GPU in use it is streams that wait, not CPUs."""
    with mgs.Group(device="auto" if kit.on_gpu else None, timeout=60) as group:
        yield group


def ring(group, kit):
    """Return this rank's array and the previous rank's, both of zeros. The Group has then seen the kit."""
    _, mine = shareable(group, kit, np.zeros(64, np.int32))
    with group.share(mine) as table:
        meet(group, kit)
        return mine, kit.wrap(table[near(group, -1)])


def by_fence(group, comm, **stream):
    group.fence(**stream)


def by_notify(group, comm, **stream):
    group.notify(near(group, 1), **stream)
    group.wait(near(group, -1) - group.size, **stream)


_events = weakref.WeakKeyDictionary()


def by_event(group, comm, **stream):
    if group not in _events:  # made and opened once, since the driver may wait for the GPU to do that
        _events[group] = comm.allgather(group.event())
    _events[group][group.rank].record(**stream)
    comm.Barrier()
    _events[group][near(group, -1)].wait(**stream)


def test_a_barrier_waits_for_the_last_rank(group):
    mine = group.empty(1, "int32", memory="host")
    np.asarray(mine)[0] = 0
    with group.share(mine) as table:
        if group.rank == 0:
            time.sleep(0.05)
        np.asarray(mine)[0] = 1
        group.barrier()
        assert all(np.asarray(table[rank])[0] for rank in table.ranks)


@pytest.mark.parametrize("order", [by_fence, by_notify])
def test_rounds_with_one_rank_late(kit_group, comm, kit, order):
    group = kit_group
    mine, theirs = ring(group, kit)
    seen = kit.put(np.zeros((12, 64), np.int32))
    kit.synchronize()
    with kit.use(kit.new_stream()):
        for turn in range(12):
            kit.delay(0.003 * (turn % group.size == group.rank))
            kit.write(mine, turn + 1)
            order(group, comm)
            kit.delay(0.003 * (turn % 3 == group.rank))
            kit.write(seen[turn], theirs)
            if order is by_fence:
                group.fence()
            else:
                group.notify(near(group, -1))
                group.wait(near(group, 1))
        assert np.array_equal(kit.get(seen), np.arange(1, 13).repeat(64).reshape(12, 64))
    group.barrier()


@pytest.mark.one_node
@pytest.mark.size(2)
@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
@pytest.mark.parametrize("order", [by_fence, by_notify, by_event])
def test_streams_wait_and_cpus_do_not(group, comm, gpu_kit, order, named):
    kit, stream, gate = gpu_kit, gpu_kit.new_stream(), Gate(group)
    mine, theirs = ring(group, kit)
    seen = kit.put(np.zeros(64, np.int32))
    kit.synchronize()

    def pass_on(value):
        with kit.use(stream):
            kit.write(mine, value)
        with contextlib.nullcontext() if named else kit.use(stream):
            order(group, comm, **({"stream": stream} if named else {}))
        with kit.use(stream):
            kit.write(seen, theirs)

    pass_on(1)  # loads the kernels, which would wait for the GPU
    kit.synchronize(stream)
    settle(group)
    with kit.use(stream):
        handle = kit.current_stream()
    with gate.holding(handle) if group.rank == 0 else contextlib.nullcontext():
        pass_on(2)
        time.sleep(0.02)
        held = group.rank < 2 or order is by_fence
        assert not (held and kit.is_idle(stream))
        comm.Barrier()
    kit.synchronize(stream)
    assert (kit.get(seen) == 2).all()
    group.barrier()


def test_the_nth_wait_pairs_with_the_nth_notify(kit_group, kit):
    group = kit_group
    mine, theirs = ring(group, kit)
    seen = kit.put(np.zeros(64, np.int32))
    for turn in range(5):
        kit.delay(0.002)
        kit.write(mine[turn : turn + 1], turn + 1)
        group.notify(near(group, 1))
    for turn in range(5):
        group.wait(near(group, -1))
        kit.write(seen[turn : turn + 1], theirs[turn : turn + 1])
    assert kit.get(seen)[:6].tolist() == [1, 2, 3, 4, 5, 0]
    meet(group, kit)


def test_the_counters_wrap(kit_group, comm, kit):
    group, signals, start = kit_group, kit_group._messages.signals, (1 << 32) - 2
    signals._awaited[:] = [start] * group.node.size
    if group.node.rank == 0:
        np.asarray(signals._words)[signals._counters.first_pair_word :] = start
    mine, theirs = ring(group, kit)
    for turn in range(1, 5):
        kit.delay(0.005 * (group.rank == 0))
        kit.write(mine, turn)
        by_notify(group, comm)
        assert (kit.get(theirs) == turn).all()
        group.barrier()


@pytest.mark.one_node
@pytest.mark.size(2)
@pytest.mark.parametrize("order", [by_fence, by_notify])
def test_a_rank_without_a_gpu_sees_what_a_kernel_wrote(comm, gpu_kit, order):
    with mgs.Group(device=None if comm.rank == 1 else "auto", timeout=60) as group:
        shared = group.empty(4, "int32", memory="host")
        np.asarray(shared)[:] = 0
        with group.share(shared) as table:
            if group.rank == 0:
                gpu_kit.delay(0.05)
                gpu_kit.write(view(gpu_kit, shared), 9)
            order(group, comm)
            assert group.rank != 1 or np.asarray(table[0]).tolist() == [9] * 4


@pytest.mark.one_node
def test_notify_works_where_the_counters_cannot_be_pinned(comm, sim, gpu_kit):
    with sim.changed(register_refused=True), mgs.Group(timeout=60) as group:
        mine, theirs = ring(group, gpu_kit)
        for value, order in enumerate([by_notify, by_fence], 1):
            gpu_kit.delay(0.03 * (group.rank == 0))
            gpu_kit.write(mine, value)
            order(group, comm)
            assert (gpu_kit.get(theirs) == value).all()
            group.barrier()


def test_a_bad_argument_counts_nothing(group, comm):
    for call in (group.notify, group.wait):
        with pytest.raises(ValueError, match=f"no rank {group.size}"):
            call(group.size)
        with pytest.raises(TypeError):
            call("left")
        with pytest.raises(TypeError, match="stream must be"):
            call(group.rank, stream="fast")
    by_notify(group, comm)


@pytest.mark.several_nodes
def test_notify_stays_within_a_node(group):
    for call in (group.notify, group.wait):
        with pytest.raises(mgs.UnreachableError, match="another node"):
            call(0 if group.rank == group.size - 1 else -1)


def test_an_event_serves_every_rank_of_the_node_and_its_maker(group, comm, gpu_kit):
    kit, gate, own = gpu_kit, Gate(group), group.event()
    events = comm.allgather(own)
    copy, previous = events[group.rank], events[near(group, -1)]
    assert own.query() and copy.query() and previous.query()  # nothing is recorded yet
    settle(group)
    with kit.use(kit.new_stream()):
        with gate.holding(kit.current_stream()):
            previous.record(kit.current_stream())  # an importer may record too
            comm.Barrier()
            assert not own.query() and not copy.query() and not previous.query()
            comm.Barrier()
        copy.synchronize()
        assert own.query()
        meet(group, kit)


@pytest.mark.gpu
def test_an_event_lives_until_its_group_is_closed_and_its_copies_are_gone(group, comm):
    with mgs.Group(timeout=60) as other:
        sent = comm.allgather(pickle.dumps(other.event()))[near(group, 1)]
        settle(group)
        opened = pickle.loads(sent)
        opened.record()
        other.barrier()
    settle(group)
    opened.record()
    opened.synchronize()
    with pytest.raises(mgs.StaleHandleError):
        pickle.loads(sent).query()


def test_events_are_destroyed(group, comm, sim):
    settle(group)
    before = sim.resources()["events"]
    with mgs.Group(timeout=60) as other:
        assert comm.allgather(other.event())[near(group, 1)].query()
        other.barrier()
    settle(group)
    assert sim.resources()["events"] == before


@pytest.mark.no_gpu
def test_an_event_needs_a_gpu(group):
    with pytest.raises(mgs.CudaError, match=f"rank {group.rank} on .* has no GPU"):
        group.event()
