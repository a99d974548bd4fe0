"""Blocking messages: how they match, which arrays and ranks they take, and how they are ordered on streams."""

import random
import time
import types

import numpy as np
import pytest

import mpigpushare as mgs
from tests.mpi.test_dtypes import OPAQUE, as_bytes, disguised, noise
from tests.mpi.test_failed_groups import meet
from tests.support import kits, messages, reference, sharing
from tests.support.layouts import KINDS, Placed
from tests.support.messages import LARGE, MEDIUM, SMALL, Halo, blank, check, check_ring, neighbours, payload
from tests.support.reference import assert_same_bits


def test_every_rank_sends_and_then_receives(group, kit):
    before, after = neighbours(group)
    for length in (SMALL, MEDIUM, LARGE):
        out = blank(kit, length)
        assert group.send(kit.put(payload(group.rank, length)), after) is None
        assert group.recv(out, before) is out
        check(kit, out, before)


def test_every_rank_sends_a_strided_face_to_every_rank_and_to_itself(group, kit):
    cube = np.stack([payload(group.rank, 12, dest).reshape(3, 4) for dest in range(group.size)], axis=2)
    x, out = kit.put(cube), kit.put(np.full_like(cube, -1))
    for dest in range(group.size):
        group.send(x[:, :, dest], dest)
    for source in reversed(range(group.size)):
        check(kit, group.recv(out[:, :, source], source), source, group.rank)


def test_tags_keep_the_faces_apart_where_both_neighbours_are_one_peer(group, kit):
    peer = min(group.rank ^ 1, group.size - 1)
    for length in (SMALL, LARGE):
        low, high = (kit.put(payload(group.rank, length, number)) for number in range(2))
        below, above = blank(kit, length), blank(kit, length)
        found = group.exchange([(low, peer, 0), (high, peer, 1)], [(below, peer, 1), (above, peer, 0)])
        assert type(found) is list and list(map(id, found)) == [id(below), id(above)]
        check(kit, below, peer, 1)
        check(kit, above, peer, 0)


@pytest.mark.parametrize("axis", [0, 2])
def test_six_faces_of_a_periodic_grid(group, kit, axis):
    halo = Halo(group, kit, 9, axis)
    for number in range(3):
        halo.fill(number)
        group.exchange(halo.sends, halo.receives)
        halo.check(number)


def test_messages_of_one_tag_keep_their_order_and_others_overtake(group, kit):
    before, after = neighbours(group)
    sent = [(0, LARGE), (2**63 - 1, SMALL), (0, SMALL), (2**32, MEDIUM), (0, 0), (2**63 - 1, MEDIUM), (0, SMALL)]
    for number, (tag, length) in enumerate(sent):
        group.send(kit.put(payload(group.rank, length, number)), after, tag=tag)
    for number in (3, 1, 0, 2, 5, 4, 6):
        tag, length = sent[number]
        check(kit, group.recv(blank(kit, length), before, tag=tag), before, number)


def test_any_source_takes_each_senders_messages_in_order_and_only_of_its_tag(group, kit):
    last = group.size - 1
    group.send(kit.put(np.array([group.rank, -1])), last, tag=8)
    for number in range(3):
        group.send(kit.put(np.array([group.rank, number])), last, tag=7)
    if group.rank == last:
        for tag, numbers in (7, [0, 1, 2]), (8, [-1]):
            outs = [kit.put(np.zeros(2, int)) for _ in range(len(numbers) * group.size)]
            found = [kit.get(group.recv(out, None, tag=tag)).tolist() for out in outs]
            for sender in range(group.size):
                assert [number for source, number in found if source == sender] == numbers
    group.barrier()


def test_a_message_outlasts_collectives_plans_and_trim(group, kit):
    before, after = neighbours(group)
    group.send(kit.put(payload(group.rank, MEDIUM)), after)
    with group.plan("allreduce", kit.put(np.ones(MEDIUM, "i4"))) as plan:
        assert (kit.get(group.allreduce(plan())) == group.size**2).all()
    group.trim()
    check(kit, group.recv(blank(kit, MEDIUM), before), before)


@pytest.mark.size(3)
def test_only_the_two_ranks_take_part_even_in_the_first_message(comm, kit):
    with mgs.Group(timeout=60) as group:
        if group.rank in (0, group.size - 1):
            peer = group.size - 1 - group.rank
            x = kit.put(payload(group.rank, LARGE))
            for _ in range(3):
                check(kit, group.sendrecv(x, peer, source=peer), peer)
        meet(comm)


def test_a_new_result_is_like_x(group, kit):
    before, after = neighbours(group)
    for shape, dtype in ((), "f8"), ((0,), "i1"), ((3, 0), "f4"), ((7, 3), "c8"), ((9,), "?"), ((MEDIUM,), "f2"):
        arrays = reference.inputs(group.size, shape, dtype)
        found = group.sendrecv(kit.put(arrays[group.rank]), after, source=before, tag=3)
        assert type(found) is kit.array_type
        assert_same_bits(kit.get(found), arrays[before], f"{dtype}{shape}")


def test_shapes_may_differ_and_elements_go_in_c_order(group, kit):
    before, after = neighbours(group)
    x = Placed(kit, group, payload(group.rank, 24).reshape(4, 6), "transposed")
    out = Placed(kit, group, np.zeros((2, 3, 4), "i4"), "transposed")
    assert group.sendrecv(x.array, after, source=before, out=out.array) is out.array
    out.check(payload(before, 24).reshape(2, 3, 4))
    check(kit, group.sendrecv(kit.put(payload(group.rank, 1)[0]), after, source=before, out=blank(kit, 1)), before)


def test_an_empty_message_beside_another(group, kit):
    (before, after), x, out = neighbours(group), kit.put(payload(group.rank, SMALL)), blank(kit, SMALL)
    group.exchange([(x, after), (x[:0], after)], [(out, before), (out[:0], before)])
    check(kit, out, before)


def test_an_exchange_may_have_nothing_to_send_or_receive(group, kit):
    before, after = neighbours(group)
    assert group.exchange([], []) == []
    assert group.exchange([(kit.put(payload(group.rank, SMALL)), np.int8(after), np.uint64(4))], []) == []
    check(kit, *group.exchange([], [(blank(kit, SMALL), before, 4)]), before)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 5), "i1"), ((17, 3, 33), "f2"), ((31, 57), "c16")])
def test_layouts_that_differ_at_the_two_ends(group, kit, shape, dtype):
    (before, after), arrays = neighbours(group), reference.inputs(group.size, shape, dtype)
    for turn in range(len(KINDS)):
        x = Placed(kit, group, arrays[group.rank], KINDS[turn])
        out = Placed(kit, group, np.ones_like(arrays[0]), KINDS[(turn + group.rank + len(shape)) % len(KINDS)])
        for _ in range(2):  # arrays that come back are mapped
            kit.write(out.array, 1)
            group.exchange([(x.array, after)], [(out.array, before)])
            out.check(arrays[before], f"from a {KINDS[turn]} array")
        x.check(arrays[group.rank])


def test_elements_that_are_not_aligned(group, kit):
    before, after = neighbours(group)
    for length in (SMALL, MEDIUM):
        raw = [noise(rank, (length,), np.dtype("i8")) for rank in range(group.size)]
        wholes = [kit.put(np.zeros(8 * length + 8, "u1")) for _ in range(2)]
        x, out = (whole[skip : skip + 8 * length].reshape(-1, 8) for whole, skip in zip(wholes, (3, 1), strict=True))
        kit.write(x, kit.put(raw[group.rank]))
        x, out = (disguised(each, np.dtype("i8")) if kit.on_gpu else np.asarray(each).view("i8") for each in (x, out))
        group.sendrecv(x, after, source=before, out=out)
        assert_same_bits(kit.get(wholes[1]), np.pad(raw[before].reshape(-1), (1, 7)))


@pytest.mark.parametrize("dtype", OPAQUE.values(), ids=OPAQUE)
def test_the_bytes_of_any_dtype_arrive(group, dtype):
    before, after = neighbours(group)
    for length, step in (5, 1), (9001, 2):
        x = noise(group.rank, (length * step,), dtype).view(dtype)[::step, 0]
        found = group.sendrecv(x, after, source=before)
        assert found.dtype == dtype
        assert np.array_equal(as_bytes(found), noise(before, (length * step,), dtype)[::step])


def test_records_go_from_a_gpu_to_a_gpu_and_to_the_host(group, gpu_kit):
    (before, after), dtype = neighbours(group), OPAQUE["records"]
    x, out = gpu_kit.put(noise(group.rank, (901,), dtype)), gpu_kit.put(np.zeros((901, dtype.itemsize), "u1"))
    on_host = np.zeros(901, dtype)
    group.exchange([(disguised(x, dtype), after)] * 2, [(disguised(out, dtype), before), (on_host, before)])
    assert np.array_equal([gpu_kit.get(out), as_bytes(on_host)], [noise(before, (901,), dtype)] * 2)


def test_host_protocols_and_read_only_arrays(group):
    (before, after), out = neighbours(group), bytearray(3)
    assert group.sendrecv(bytes([group.rank, 1, 2]), after, source=before, out=out) is out
    assert out == bytes([before, 1, 2])
    assert group.sendrecv(np.broadcast_to(group.rank, (2, 2)), after, source=before).tolist() == [[before] * 2] * 2


@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_sends_are_read_before_receives_are_written(group, kit, length):
    before, after = neighbours(group)
    whole = blank(kit, length + 2)
    for number, shift in enumerate((0, 0, 2, 0, 1)):
        x, out = whole[:length], whole[shift : shift + length]
        kit.write(x, kit.put(payload(group.rank, length, number)))
        check(kit, group.sendrecv(x, after, source=before, out=out), before, number)


def test_receives_may_interleave_and_one_array_may_go_to_every_rank(group, kit):
    x, out = kit.put(payload(group.rank, 100)), kit.put(np.zeros((100, group.size), "i4"))
    group.exchange([(x, rank) for rank in range(group.size)], [(out[:, rank], rank) for rank in range(group.size)])
    assert_same_bits(kit.get(out), np.stack([payload(rank, 100) for rank in range(group.size)], axis=1))


def test_shared_arrays_of_every_kind(group, kit):
    (before, after), kinds = neighbours(group), sharing.MEMORIES if kit.on_gpu else ("host",)
    for turn, length in enumerate((LARGE,) * len(kinds) + (SMALL,)):
        x, _ = sharing.shareable(group, kit, payload(group.rank, length), kinds[turn % len(kinds)])
        out, view = sharing.shareable(group, kit, np.zeros(length, "i4"), kinds[(turn + group.rank) % len(kinds)])
        kit.synchronize()
        assert group.sendrecv(x, after, source=before, out=out) is out
        check(kit, view, before)
        found = group.sendrecv(x, after, source=before)
        assert isinstance(found, mgs.SharedArray) and found.owner == x.owner
        check(kit, sharing.view(kit, found), before)


def test_every_allocator(group, gpu_kit):
    for allocator in gpu_kit.allocators:
        with gpu_kit.allocator(allocator if group.rank != 1 else "default"):
            check_ring(group, gpu_kit, [LARGE])


@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_host_arrays_against_gpu_arrays_either_way(group, gpu_kit, host_kit, length):
    before, after = neighbours(group)
    pairs = [(gpu_kit, host_kit), (host_kit, gpu_kit), (gpu_kit, gpu_kit), (host_kit, host_kit)]
    xs = [blank(kit, length) for kit, _ in pairs]
    outs = [blank(kit, 2 * length)[::2] for _, kit in pairs]
    for turn in range(2):
        for number, (kit, _) in enumerate(pairs):
            kit.write(xs[number], kit.put(payload(group.rank, length, number + turn)))
        group.exchange([(x, after) for x in xs], [(out, before) for out in outs])
        for number, (_, kit) in enumerate(pairs):
            check(kit, outs[number], before, number + turn)


@pytest.mark.size(2)
def test_a_rank_without_a_gpu(comm, gpu_kit):
    with mgs.Group(timeout=60, device=None if comm.rank == 1 else "auto") as group:
        check_ring(group, gpu_kit if group.device else kits.by_name("numpy"), [SMALL, LARGE])


def test_a_group_its_node_and_its_parts_each_match_their_own(group, kit):
    with group.split(group.rank % 2, -group.rank) as part:
        groups = list(dict.fromkeys((group, group.node, part)))  # on one node the first two are one
        for number, each in enumerate(groups):
            each.send(kit.put(payload(each.rank, MEDIUM, number)), neighbours(each)[1])
        for number, each in reversed(list(enumerate(groups))):
            before = neighbours(each)[0]
            check(kit, each.recv(blank(kit, MEDIUM), before), before, number)


@pytest.mark.gpu
@pytest.mark.one_node
def test_the_route_through_the_host(kit, monkeypatch):
    monkeypatch.setenv("MPIGPUSHARE_ROUTE", "host")
    with mgs.Group(timeout=60) as group:
        check_ring(group, kit, [SMALL, LARGE])


@pytest.mark.real
def test_numba_arrays(group):
    cuda = pytest.importorskip("numba.cuda")
    before, after = neighbours(group)
    for options in ({}, {"stream": cuda.stream()}):
        x = cuda.to_device(payload(group.rank, LARGE), **options)
        for out in (None, None, x):
            found = group.sendrecv(x, after, source=before, out=out)
            assert isinstance(found, cuda.devicearray.DeviceNDArray)
            host = found.copy_to_host(**options)
            cuda.synchronize()
            assert_same_bits(host, payload(before, LARGE))


@pytest.mark.real
def test_jax_arrays_can_only_be_sent(group, jax):
    before, after = neighbours(group)
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        x = jax.device_put(payload(group.rank, LARGE), device)
        found = group.sendrecv(x, after, source=before)
        assert isinstance(found, jax.Array) and found.device == device
        assert_same_bits(found, payload(before, LARGE))
        with pytest.raises(ValueError, match="cannot be written"):
            group.recv(x, before)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, LARGE])
@pytest.mark.parametrize("call", ["send", "exchange", "isend"])
def test_no_synchronize_is_needed_before_or_after(group, kit, world, call, length):
    (before, after), rng = neighbours(group), random.Random(length)
    rounds = 100 if world.real else 8
    x, out, results = blank(kit, length), blank(kit, length), blank(kit, (rounds, length))
    calls = {
        "send": lambda: (group.send(x, after), group.recv(out, before)),
        "exchange": lambda: group.exchange([(x, after)], [(out, before)]),
        "isend": lambda: [request.wait() for request in (group.irecv(out, before), group.isend(x, after))],
    }
    kit.synchronize()
    with kit.use(kit.new_stream()):
        for number in range(rounds):
            late, on_cpu = rng.randrange(2 * group.size), rng.random() < 0.3
            if late == group.rank:
                time.sleep(0.003) if on_cpu else kit.delay(0.003)
            kit.write(x, number * group.size + group.rank)
            kit.write(out, -1)
            calls[call]()
            kit.write(x, -2)
            kit.write(results[number], out)
        found = kit.get(results)
    assert (found == np.arange(rounds)[:, None] * group.size + before).all()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_each_call_is_ordered_on_the_stream_that_it_is_given(group, kit, length):
    (before, after), sides = neighbours(group), [kit.new_stream() for _ in range(3)]
    xs, outs, copies = ([blank(kit, length) for _ in sides] for _ in range(3))
    kit.synchronize()
    for number, side in enumerate(sides):
        with kit.use(side):
            kit.delay(0.02 * (number == 0))
            kit.write(xs[number], number)
        group.send(xs[number], after, stream=side)
        with kit.use(side):
            kit.write(xs[number], -2)
    for number, side in enumerate(reversed(sides)):
        with kit.use(side):
            kit.delay(0.01)
            kit.write(outs[number], -3)
        group.recv(outs[number], before, stream=side)
        with kit.use(side):
            kit.write(copies[number], outs[number])
    for side in sides:
        kit.synchronize(side)
    assert [np.unique(kit.get(copy)).tolist() for copy in copies] == [[0], [1], [2]]


def test_pinned_memory_is_read_after_its_stream(group, gpu_kit):
    before, after = neighbours(group)
    shared, view = sharing.shareable(group, gpu_kit, np.zeros(MEDIUM, "i4"), "host")
    gpu_kit.delay(0.03)
    gpu_kit.write(view, group.rank + 1)
    found = group.sendrecv(np.asarray(shared), after, source=before, stream=gpu_kit.current_stream())
    assert (found == before + 1).all()


def test_the_stream_of_an_unknown_librarys_array_comes_first(group, gpu_kit):
    (before, after), kit = neighbours(group), gpu_kit
    x, out = blank(kit, SMALL), blank(kit, SMALL)
    kit.synchronize()
    with kit.use(side := kit.new_stream()):
        interface = x.__cuda_array_interface__ | {"stream": kit.current_stream()}
        kit.delay(0.03)
        kit.write(x, group.rank)
    foreign = types.SimpleNamespace(__cuda_array_interface__=interface, keep=side)
    group.sendrecv(foreign, after, source=before, out=out, stream=kit.current_stream())
    assert (kit.get(out) == before).all()


@pytest.mark.gpu
@pytest.mark.one_node
@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_a_call_does_not_wait_for_the_gpu(group, kit, length):
    (before, after), gate = neighbours(group), sharing.Gate(group)
    x, out = kit.put(payload(group.rank, length)), blank(kit, length)
    group.trim()  # so that nothing is left to free
    with kit.use(kit.new_stream()):
        for _ in range(3):
            group.sendrecv(x, after, source=before, out=out)
        kit.write(out, -1)
        sharing.meet(group, kit)
        with gate.holding(kit.current_stream()):
            group.sendrecv(x, after, source=before, out=out)
        check(kit, out, before)


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["pooled", "freed"])
def test_temporaries_may_die_at_once(group, kit, allocator):
    before, after = neighbours(group)
    for number, length in enumerate((SMALL, LARGE, LARGE, LARGE)):
        base = kit.put(payload(group.rank, length))
        kit.delay(0.005)
        group.send(base + 1009 * number, after)
        found = group.sendrecv(base + 1009 * number, after, source=before, tag=1)
        if allocator == "freed":
            kit.free_cache()
        for _ in range(2):
            kit.xp.zeros_like(base)  # where they lay
        check(kit, found, before, number)
        check(kit, group.recv(blank(kit, length), before), before, number)


@pytest.mark.size(2)
def test_an_exchange_never_deadlocks_however_small_the_buffer(kit, monkeypatch):
    messages.shrink(monkeypatch)
    with mgs.Group(timeout=60) as group:
        ranks = range(group.size)
        sends = [(kit.put(payload(group.rank, MEDIUM, tag)), rank, tag) for rank in ranks for tag in (0, 1)]
        receives = [(blank(kit, 2 * MEDIUM)[::2], rank, tag) for rank in ranks for tag in (1, 0)]
        group.exchange(sends, receives)
        for out, source, tag in receives:
            check(kit, out, source, tag)
        x = sends[0][0]
        before, after = neighbours(group)
        check(kit, group.sendrecv(x, after, source=before, out=x), before)
