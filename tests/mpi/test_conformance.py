"""What the package relies on the driver for. It runs on the simulated node and on a real GPU alike."""

import contextlib
import functools
import mmap
import os
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpigpushare.cuda import captures, device, driver, memory, pointers, steps, streams
from mpigpushare.errors import CudaError
from tests.support.workbench import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.size(1, 4), pytest.mark.once]
with_peers = pytest.mark.size(2)


def test_ranks_share_a_gpu_exactly_when_its_uuid_is_equal(gpu, comm, world):
    uuids = comm.allgather(gpu.device.uuid)
    assert [uuids.index(each) for each in uuids] == [world.placement.index(each) for each in world.placement]
    assert device.already_used() is gpu
    assert gpu.attribute("MPS_ENABLED") == world.mps


def test_a_new_thread_has_no_context_and_is_left_without_one(gpu):
    def look():
        before = driver.current_context() == gpu.context
        with gpu.current():
            inside = driver.current_context() == gpu.context
        return before, inside, int(driver.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(look).result() == (False, True, 0)


def test_allocating_needs_a_context(bench):
    with bench.forbidden("none current"), ThreadPoolExecutor(1) as pool:
        error = pool.submit(driver.call, "cuMemAlloc", 512).exception()
    assert "INVALID_CONTEXT" in str(error)


def test_a_process_cannot_open_its_own_handles(bench, gpu):
    token = memory.export_legacy(gpu, bench.allocate(2 * MIB))
    with bench.forbidden("own handle"), pytest.raises(CudaError, match="INVALID_CONTEXT"):
        memory.open_legacy(gpu, token)
    token = streams.export_event(gpu, bench.new_event(interprocess=True))
    with bench.forbidden("own handle"), pytest.raises(CudaError, match="INVALID_CONTEXT"):
        streams.open_event(gpu, token)


def test_an_interior_pointer_exports_its_whole_allocation(bench, gpu):
    address = bench.allocate(4 * MIB)
    assert memory.export_legacy(gpu, address + 4096) == memory.export_legacy(gpu, address)
    assert memory.extent(gpu, address + 4096) == (address, 4 * MIB)


@with_peers
def test_opening_twice_gives_one_counted_mapping(bench, gpu, comm):
    address = bench.put(np.full(MIB, comm.rank, np.uint32))
    token = bench.exchange(memory.export_legacy(gpu, address))
    first = bench.open(token)
    assert memory.open_legacy(gpu, token) == first
    memory.close_legacy(gpu, first)
    assert bench.get(first + 4 * (MIB - 1)) == bench.previous


@with_peers
def test_an_import_cannot_be_exported_and_reports_the_importers_gpu(bench, gpu):
    imported = bench.table(bench.allocate(2 * MIB))[bench.previous]
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        memory.export_legacy(gpu, imported)
    assert pointers.inspect(imported).ordinal == gpu.ordinal


@with_peers
def test_small_allocations_open_side_by_side(bench, gpu, comm):
    own = [bench.put(np.full(128, 10 * comm.rank + i, np.uint32)) for i in range(4)]
    assert [memory.extent(gpu, address)[0] for address in own] == own
    opened = [memory.open_legacy(gpu, bench.exchange(memory.export_legacy(gpu, address))) for address in own]
    found = []
    for address in opened:  # closing one must leave its neighbours mapped
        found.append(set(bench.get(address, 128)))
        memory.close_legacy(gpu, address)
    assert found == [{10 * bench.previous + i} for i in range(4)]


def test_a_freed_address_comes_back_with_a_new_buffer_id_and_handle(gpu):
    address = memory.allocate(gpu, 64 * MIB)
    token, unchanged = memory.export_legacy(gpu, address), pointers.identity_test(address, _id(address))
    assert unchanged()
    memory.free(gpu, address)
    assert not unchanged()
    again = memory.allocate(gpu, 64 * MIB)
    assert (again, unchanged(), memory.export_legacy(gpu, again) == token) == (address, False, False)
    memory.free(gpu, again)


def _id(address):
    return pointers.inspect(address).buffer_id


@with_peers
def test_memory_freed_under_a_mapping_stays_readable_and_its_stale_handle_opens(bench, gpu, comm):
    """So the driver will not tell anyone of either mistake."""
    address = bench.put(np.full(4, comm.rank, np.uint32), memory.allocate(gpu, 64 * MIB))
    token = bench.exchange(memory.export_legacy(gpu, address))
    imported = memory.open_legacy(gpu, token)
    comm.Barrier()
    with bench.forbidden("had it mapped"):
        memory.free(gpu, address)
    comm.Barrier()
    assert bench.get(imported) == bench.previous
    memory.close_legacy(gpu, imported)
    comm.Barrier()
    memory.export_legacy(gpu, bench.allocate(64 * MIB))
    comm.Barrier()
    with bench.forbidden("stale"):
        assert bench.open(token)


def test_a_handle_of_zeros_is_refused(gpu):
    with pytest.raises(CudaError, match="cuIpcOpenMemHandle"):
        memory.open_legacy(gpu, bytes(64))


def _other_memory(bench, kind):
    gpu = bench.gpu
    if kind == pointers.VIRTUAL:
        address, size, fd = memory.create_virtual(gpu, 100)
        os.close(fd)
        bench.callback(memory.close_virtual, gpu, address, size)
        return address
    allocate, argument, free = {
        pointers.PINNED: ("cuMemHostAlloc", 2, "cuMemFreeHost"),
        pointers.MANAGED: ("cuMemAllocManaged", 1, "cuMemFree"),
        pointers.POOLED: ("cuMemAllocAsync", bench.stream, "cuMemFree"),
    }[kind]
    address = int(gpu.call(allocate, 4096, argument))
    bench.callback(gpu.call, free, address)
    return address


@pytest.mark.parametrize("name", ["PINNED", "MANAGED", "POOLED", "VIRTUAL"])
def test_other_kinds_of_memory_are_recognised_and_cannot_be_exported(bench, gpu, name):
    kind = getattr(pointers, name)
    address = _other_memory(bench, kind)
    assert bench.get(bench.put(np.uint32([7]), address + 64)) == 7
    ordinal = gpu.ordinal if name in ("POOLED", "VIRTUAL") else None
    assert pointers.inspect(address + 64)[:2] == (kind, ordinal)
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        memory.export_legacy(gpu, address)


def test_plain_pageable_and_registered_memory_are_recognised(bench, gpu):
    (words, address), pageable = bench.host_words(), np.zeros(8)
    assert pointers.inspect(bench.allocate(512) + 8)[:2] == (pointers.PLAIN, gpu.ordinal)
    assert pointers.inspect(pageable.ctypes.data).kind == pointers.PAGEABLE
    assert pointers.inspect(words.ctypes.data).kind == pointers.inspect(address).kind == pointers.PINNED
    assert pointers.host_address(address + 8) == words.ctypes.data + 8
    with pytest.raises(CudaError, match="ALREADY_REGISTERED"):
        memory.register(gpu, words.ctypes.data, words.nbytes)


def test_a_vmm_descriptor_opens_anywhere_and_outlives_its_maker(bench, gpu, comm):
    address, size, fd = memory.create_virtual(gpu, 3 * MIB)
    bench.put(np.uint32([comm.rank]), address + size - 4)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.bind(f"\0test-{uuid.uuid4()}")
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, np.int32(fd).tobytes()
        link.sendmsg([b"."], [rights], 0, comm.allgather(link.getsockname())[bench.next])
        (received,) = socket.recv_fds(link, 1, 1)[1]
        comm.Barrier()
    memory.close_virtual(gpu, address, size)
    own, peers = (memory.open_virtual(gpu, each, size) for each in (fd, received))
    for each, mapping in ((fd, own), (received, peers)):
        os.close(each)
        bench.callback(memory.close_virtual, gpu, mapping, size)
    assert (bench.get(own + size - 4), bench.get(peers + size - 4)) == (comm.rank, bench.previous)
    if (owner := bench.exchange(gpu.device).ordinal) is not None:
        assert pointers.inspect(peers).ordinal == owner


def test_a_cpu_store_releases_a_stream_and_counters_may_wrap(bench):
    words, address = bench.host_words()
    words[0] = 0xFFFFFFFE
    steps.batch([steps.wait_for_count(address, 1), steps.write(address + 4, 9)])(bench.stream)
    blocked = bench.stays_busy(), words[1]
    words[0] = 2
    bench.run()
    assert (blocked, words[1]) == ((True, 0), 9)


def test_a_batch_can_write_a_host_word_and_then_wait_on_it(bench):
    words, address = bench.host_words()
    for _ in range(3):  # from the second round on, the awaited bit is set until the write clears it
        steps.batch([steps.write(address, 1), steps.wait_for_bit(address, 2)])(bench.stream)
        blocked = bench.stays_busy(), words[0]
        words[0] = 2
        bench.run()
        assert blocked == (True, 1)


def test_a_long_batch_runs_in_order(bench):
    words, address = bench.host_words()
    bench.run(steps.batch([steps.write(address + 4 * (i % 300), i) for i in range(600)]))
    assert list(words[:300]) == list(range(300, 600))


@with_peers
def test_streams_of_different_processes_meet_on_shared_host_words(bench, comm):
    _, flags = bench.host_words(shared=True)
    table = bench.table(bench.zeros(2 * MIB))
    bench.run(
        steps.fill(table[bench.next], comm.rank + 1, 1024),
        steps.batch([steps.write(flags + 64 * bench.next, 1), steps.wait_for_bit(flags + 64 * comm.rank, 1)]),
    )
    assert set(bench.get(table[comm.rank], 1024)) == {bench.previous + 1}


def test_the_legacy_stream_waits_for_blocking_streams_only(bench, gpu):
    words, address = bench.host_words()
    blocking = int(gpu.call("cuStreamCreate", 0))
    bench.callback(gpu.call, "cuStreamDestroy", blocking)
    steps.batch([steps.wait_for_bit(address, 1)])(blocking)
    steps.batch([steps.write(address + 4, 1)])(streams.LEGACY_DEFAULT)
    blocked = bench.stays_busy(streams.LEGACY_DEFAULT), words[1]
    steps.batch([steps.wait_for_bit(address, 2)])(bench.stream)
    words[0] = 1
    streams.synchronize(gpu, streams.LEGACY_DEFAULT)
    released = bench.stays_busy(), words[1]
    words[0] = 2
    assert (blocked, released) == ((True, 0), (True, 1))


def test_an_event_orders_two_streams_and_may_be_destroyed_at_once(bench, gpu):
    (words, address), other, event = bench.host_words(), bench.new_stream(), bench.new_event()
    assert streams.has_happened(gpu, event)
    steps.batch([steps.wait_for_bit(address, 1)])(other)
    streams.order(gpu, other, bench.stream)
    steps.record(event, bench.stream)
    blocked = bench.stays_busy(), streams.has_happened(gpu, event)
    words[0] = 1
    bench.run()
    assert (blocked, streams.has_happened(gpu, event)) == ((True, False), True)


@with_peers
def test_an_event_orders_streams_of_two_processes(bench, gpu, comm):
    (words, address), other = bench.host_words(), bench.new_stream()
    own = bench.new_event(interprocess=True)
    opened = streams.open_event(gpu, bench.exchange(streams.export_event(gpu, own)))
    steps.batch([steps.wait_for_bit(address, 1)])(other)
    streams.record(gpu, own, other)
    comm.Barrier()
    streams.wait_for(gpu, opened, bench.stream)
    blocked = bench.stays_busy(), streams.has_happened(gpu, opened)
    comm.Barrier()
    words[0] = 1
    bench.run()
    assert (blocked, streams.has_happened(gpu, opened)) == ((True, False), True)
    streams.destroy_event(gpu, opened)


def test_a_graph_replays_waits_writes_and_copies(bench, gpu):
    (words, address), target, is_capturing = bench.host_words(), bench.zeros(4), streams.is_captured
    gpu.call("cuStreamBeginCapture", bench.stream, driver.bindings().CUstreamCaptureMode(0))
    steps.batch([steps.write(address, 1), steps.wait_for_bit(address, 2)])(bench.stream)
    steps.copy(target, address + 64, 4)(bench.stream)
    during = is_capturing(bench.stream)
    graph = gpu.call("cuStreamEndCapture", bench.stream)
    assert (during, is_capturing(bench.stream), words[0]) == (True, False, 0)
    executable = gpu.call("cuGraphInstantiate", graph, 0)
    bench.callback(gpu.call, "cuGraphDestroy", graph)
    bench.callback(gpu.call, "cuGraphExecDestroy", executable)
    for value in (5, 6):
        gpu.call("cuGraphLaunch", executable, bench.stream)
        blocked = bench.stays_busy()
        words[16] = value
        words[0] = 2
        assert (blocked, bench.get(target)) == (True, value)


def test_allocating_spoils_a_capture(bench, gpu):
    gpu.call("cuStreamBeginCapture", bench.stream, driver.bindings().CUstreamCaptureMode(0))
    with bench.forbidden("during stream capture"), pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
        memory.allocate(gpu, 512)
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        gpu.call("cuStreamEndCapture", bench.stream)


@pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL", "RELAXED"])
def test_another_thread_may_query_an_event_during_a_global_capture_only_in_another_mode(bench, gpu, mode):
    modes, event, capturing = driver.bindings().CUstreamCaptureMode, bench.new_event(), bench.new_stream()
    bench.run(lambda stream: steps.record(event, stream))

    def query():
        before = gpu.call("cuThreadExchangeStreamCaptureMode", getattr(modes, f"CU_STREAM_CAPTURE_MODE_{mode}"))
        assert before == modes.CU_STREAM_CAPTURE_MODE_GLOBAL
        gpu.call("cuEventQuery", event)

    gpu.call("cuStreamBeginCapture", capturing, modes.CU_STREAM_CAPTURE_MODE_GLOBAL)
    with ThreadPoolExecutor(1) as thread:
        if mode == "GLOBAL":
            with bench.forbidden("during stream capture"), pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
                thread.submit(query).result()
            with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
                gpu.call("cuStreamEndCapture", capturing)
        else:
            thread.submit(query).result()
            gpu.call("cuGraphDestroy", gpu.call("cuStreamEndCapture", capturing))


def releasable(bench, gpu, kind, stream):
    """Return a call such as the progress thread makes when it lets go of something."""
    if kind == "allocation":
        return functools.partial(memory.free, gpu, memory.allocate(gpu, 2 * MIB))
    if kind == "mapping":
        token = bench.exchange(memory.export_legacy(gpu, bench.allocate(2 * MIB)))
        return functools.partial(memory.close_legacy, gpu, memory.open_legacy(gpu, token))
    if kind == "pinned pages":
        pages = np.frombuffer(mmap.mmap(-1, MIB), np.uint8)
        memory.register(gpu, pages.ctypes.data, MIB)
        return lambda: memory.unregister(gpu, pages.ctypes.data)
    event = streams.create_event(gpu)
    with capturing(gpu, stream):
        streams.record(gpu, event, stream)
    return functools.partial(streams.destroy_event, gpu, event)


@contextlib.contextmanager
def capturing(gpu, stream):
    """Capture as strictly as PyTorch does, and raise if that was spoilt."""
    gpu.call("cuStreamBeginCapture", stream, driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    yield
    gpu.call("cuGraphDestroy", gpu.call("cuStreamEndCapture", stream))


@pytest.mark.parametrize("when", ["just before", "before, on a busy GPU", "within"])
@pytest.mark.parametrize(
    "kind", ["allocation", pytest.param("mapping", marks=with_peers), "pinned pages", "captured event"]
)
def test_a_release_on_a_relaxed_thread_spoils_no_capture(bench, gpu, kind, when):
    """The progress thread lets go whenever something falls due. A busy GPU keeps it in the driver for longer."""
    stream, (words, address) = bench.new_stream(), bench.host_words()
    with ThreadPoolExecutor(1, initializer=captures.relax) as thread:
        for turn in range(1, 9):
            release = releasable(bench, gpu, kind, stream)
            if "busy" in when:
                steps.queue_batch([steps.wait_for_count(address, turn)], bench.stream)
                threading.Timer(0.02, words.fill, [turn]).start()
            begun = None if when == "within" else thread.submit(release)
            time.sleep(0.00001 * 2**turn)
            with capturing(gpu, stream):
                (begun or thread.submit(release)).result()
            bench.run()
