"""The simulated node: each fault that it can show, and each mistake that it must catch.

Each test's body runs in processes of its own.
"""

import contextlib
import functools
import os
import signal
import struct
import time
import types
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpigpushare import kernels
from mpigpushare.cuda import device, driver, memory, pointers, steps, streams
from mpigpushare.errors import CudaError
from mpigpushare.kernels import ARRIVE, CLEAR, ENTER, EVEN, FOLLOW, GUARD, IN_PLACE, RELEASE, Sync, Variant
from tests.simnode import Node
from tests.simnode.config import gpu_uuid
from tests.support import jobs, kits
from tests.support.jobs import in_job
from tests.support.workbench import MIB, Workbench

pytestmark = pytest.mark.quick(0)
SUM = Variant("slices", "float32", "sum")


@contextlib.contextmanager
def on_gpu(ordinal=None):
    """Yield the node's controls and a workbench, by default on the GPU of this rank's number."""
    from mpi4py import MPI

    from tests.simnode import control

    gpu = device.visible()[MPI.COMM_WORLD.rank if ordinal is None else ordinal]
    bench = Workbench(gpu, MPI.COMM_WORLD, simulated=True)
    yield control, bench
    bench.finish()


@pytest.mark.parametrize(
    ("node", "visible", "expected"),
    [
        (Node(gpus=3), None, [0, 1, 2]),
        (Node(gpus=3), "2,0,-1,1", [2, 0]),
        (Node(gpus=3), f"{gpu_uuid(1)},{gpu_uuid(0)[:12]}", [1, 0]),
        (Node(gpus=3, mig=True), f"MIG-{gpu_uuid(2)[4:]}", [2]),
        (Node(gpus=3, denied=[0]), "0", [1]),
        (Node(), "", "NO_DEVICE"),
        (Node(), "-1", "NO_DEVICE"),
        (Node(driver=False), None, "no NVIDIA driver"),
    ],
)
def test_visibility(node, visible, expected):
    code = "from mpigpushare.cuda import device, driver\n"
    code += "print(driver.absence() or [gpu.device.uuid for gpu in device.visible()])"
    output = jobs.run("-c", code, node=node, visible=[visible]).check().stdout
    assert (expected if isinstance(expected, str) else str(list(map(gpu_uuid, expected)))) in output


def test_nothing_is_loaded_before_cuda_is():
    code = "import sys; print([name for name in sys.modules if name.startswith(('tests', 'numpy', 'cuda.b'))])"
    assert jobs.run("-c", code, node=Node()).check().stdout == "[]\n"


def test_the_cpu_cannot_read_device_memory():
    code = "import ctypes, cupy; x = cupy.zeros(1); ctypes.string_at(x.data.ptr, 1)"
    assert jobs.run("-c", code, node=Node()).returncode == -signal.SIGSEGV


def test_a_violation_in_a_child_fails_the_test_that_started_it():
    code = "from cuda.bindings import driver; driver.cuInit(0); driver.cuMemAlloc(8)"
    with pytest.raises(AssertionError, match=r"exit status 70(?s:.*)with none current"):
        jobs.run("-c", code, node=Node())


@in_job(ranks=2, node=Node(gpus=2))
def test_peer_access_follows_the_mappings_and_the_matrix():
    with on_gpu() as (sim, bench):
        gpu, link = bench.gpu, (bench.comm.rank, bench.previous)
        token = bench.exchange(memory.export_legacy(gpu, bench.zeros(MIB)))
        for fault, status in (
            ({"unconnected": [link]}, "PEER_ACCESS_UNSUPPORTED"),
            ({"peer_limit": 0}, "TOO_MANY_PEERS"),
            ({"denied": [bench.previous]}, "INVALID_VALUE"),
            ({"open_refused": True}, "INVALID_VALUE"),
        ):
            with sim.changed(**fault), pytest.raises(CudaError, match=status):
                memory.open_legacy(gpu, token)
        before, address = sim.resources(), memory.open_legacy(gpu, token)
        assert (sim.peer_access(), sim.open_mappings(), sim.contexts()) == ({link}, 1, {link[0]})
        assert sim.gpu_holding(address) == bench.previous
        with sim.changed(vanishing=[link]):
            bench.run(steps.fill(address, 7, 1))
        assert bench.get(address) == 0
        with sim.changed(atomics=False), bench.forbidden("without native atomics"):
            assert not gpu.has_atomics_to(device.visible()[bench.previous].device)
            bench.run(steps.batch([steps.write(address, 1)]))
        with streams.private_stream(device.visible()[bench.previous]) as stream:  # noqa: SIM117
            with bench.forbidden("not mapped in its context"), pytest.raises(CudaError):
                steps.fill(address, 7, 1)(stream)
        memory.close_legacy(gpu, address)
        assert sim.resources() == before


@in_job(ranks=2, node=Node(gpus=2), visible=["0", "1"])
def test_a_hidden_gpu_opens_unless_a_cgroup_denies_it():
    with on_gpu(0) as (sim, bench):
        address = bench.put(np.uint32([bench.comm.rank]))
        token = bench.exchange(memory.export_legacy(bench.gpu, address))
        with sim.changed(deny_hidden=True), pytest.raises(CudaError, match="INVALID_VALUE"):
            bench.open(token)
        assert bench.get(bench.open(token)) == bench.previous
        assert bench.exchange(address) != address


@in_job(ranks=2, hosts=(1, 1), node=Node())
def test_hosts_have_gpus_of_their_own_and_cannot_share_memory():
    from mpi4py import MPI

    with on_gpu(0) as (_, bench):
        assert bench.comm.Split_type(MPI.COMM_TYPE_SHARED).size == 1
        assert bench.exchange(bench.gpu.device) != bench.gpu.device
        with bench.forbidden("another node"), pytest.raises(CudaError):
            bench.table(bench.allocate(8))


@in_job(ranks=1, node=Node(gpus=2))
def test_refusals_injected_faults_and_the_bindings_fault():
    with on_gpu(1) as (sim, bench):
        gpu, address = bench.gpu, bench.allocate(8)
        key = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        assert (driver.call("cuPointerGetAttribute", key, address), pointers.inspect(address).ordinal) == (
            0,
            1,
        )
        with sim.changed(export_refused=True), pytest.raises(CudaError, match="INVALID_VALUE"):
            memory.export_legacy(gpu, address)
        with sim.changed(register_refused=True), pytest.raises(CudaError, match="NOT_SUPPORTED"):
            bench.host_words()
        with sim.changed(memory=MIB), pytest.raises(CudaError, match="OUT_OF_MEMORY"):
            bench.allocate(MIB)
        with sim.failing("cuMemcpy*", status="UNKNOWN"), pytest.raises(CudaError, match="UNKNOWN"):
            bench.get(address)
        before, failed = sim.resources(), []
        for nth in range(1, 7):
            with sim.failing(nth=nth) as fault, pytest.raises(CudaError, match="OUT_OF_MEMORY"):
                memory.create_virtual(gpu, 1)
            failed += fault.failed
            assert sim.resources() == before
        assert (len(set(failed)), failed[-1]) == (6, "cuMemSetAccess")


@in_job(ranks=1, node=Node(gpus=2))
def test_mistakes_of_a_launch_are_caught():
    with on_gpu() as (sim, bench):
        kernel, a, b = kernels.load(bench.gpu, SUM), bench.zeros(64), bench.zeros(64)
        words, host = bench.host_words()
        no_tiles = struct.pack("<64x4I4H3Q424x", 0, 0, 0, 1, 13, 1, 1, 1, 32, a, b)
        for what, step in {
            "4 bytes past": kernel.slices(1, [(64, [a], [b + 4])]),
            "not mapped for the GPU": kernel.slices(1, [(4, [words.ctypes.data], [b])]),
            "4-byte alignment": kernel.slices(1, [(4, [a + 2], [b])]),
            "do not cover": functools.partial(steps.launch, kernel.function, 1, kernels.THREADS, no_tiles),
            "in place": kernel.slices(1, [(4, [a, b], [b])], IN_PLACE),
            "context current": kernels.load(device.visible()[1], SUM).slices(1, []),
        }.items():
            with bench.forbidden(what), pytest.raises(CudaError):
                bench.run(step)
        with bench.forbidden("races with itself"):
            bench.run(kernel.slices(1, [(32, [a], [a + 16])]))
        peers = Sync(host, host + 64, bench.zeros(8 * 133), 0, 1).pack()
        with sim.changed(mps=True), bench.forbidden("need not fit"):
            bench.run(kernel.slices(133, [], ENTER, peers, [bench.zeros(4 * 133)]))
        assert (sim.counts["launches"], sim.counts["compiles"] <= 2) == (2, True)


@in_job(ranks=2, node=Node(gpus=2))
def test_mistakes_in_a_round_on_stream_flags_are_caught():
    with on_gpu() as (_, bench):
        kernel, (words, host) = kernels.load(bench.gpu, SUM), bench.host_words()
        counters, remote = bench.zeros(24), bench.table(bench.zeros(MIB))[bench.previous]
        good = Sync(host, 0, 0, 0, 2, host + 256, host + 4, counters, counters + 16)

        def launch(duties, counts=(0, 0, 0), mask=0, flag=0, **fields):
            words[:], words[64] = 0, flag
            bench.put(np.uint32([*counts, 0, mask, 0]), counters)
            bench.run(*(kernel.slices(1, [], each, good._replace(**fields).pack()) for each in duties))

        whole = ARRIVE | RELEASE
        launch([ARRIVE, FOLLOW, FOLLOW | RELEASE])
        launch([whole | CLEAR], flag=EVEN)
        launch([whole, whole, whole | CLEAR], size=1)
        for what, duties, options in (
            ("arrivals outside GPU", [whole], {"arrivals": remote}),
            ("arrivals outside GPU", [whole], {"arrivals": host + 8}),
            ("counters outside GPU", [GUARD | RELEASE], {"counters": remote + 16}),
            ("not zero", [whole], {"counts": (1, 0, 0)}),
            ("not zero", [whole], {"counts": (0, 0, 1)}),
            ("mask of arrivals is 0b10", [whole], {"mask": 2}),
            ("would not wait", [whole], {"flag": EVEN}),
            ("not zero", [GUARD, GUARD | RELEASE], {}),
            ("left no verdict", [GUARD | RELEASE, FOLLOW], {}),
            ("arrives again", [whole, whole], {}),
            ("arrives again", [whole | CLEAR, whole | CLEAR], {}),
        ):
            with bench.forbidden(what):
                launch(duties, **options)
        for what, duties, options in (
            ("more than one", [ARRIVE | GUARD], {}),
            ("CLEAR without", [GUARD | CLEAR], {}),
            ("release nobody", [RELEASE], {}),
            ("8-byte alignment", [whole], {"arrivals": counters + 12}),
            ("rank 0 of 65", [whole], {"size": 65}),
            ("rank 2 of 2", [whole], {"rank": 2}),
            ("not mapped for the GPU", [whole], {"arrivals": 0}),
            ("4 bytes past", [whole], {"state": bench.zeros(4)}),
        ):
            with bench.forbidden(what), pytest.raises(CudaError):
                launch(duties, **options)


@in_job(ranks=3, node=Node(mps=True))
def test_a_lock_on_a_gpu_keeps_out_other_threads_and_processes():
    with on_gpu(0) as (_, bench):
        from tests.simnode import locks

        words, _ = bench.host_words(shared=True)

        def count(_):
            with locks.exclusive(0):
                before = int(words[0])
                time.sleep(1e-4)
                words[0] = before + 1

        bench.comm.Barrier()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(count, range(100)))
        bench.comm.Barrier()
        assert words[0] == 300


def soon(test):
    deadline = time.monotonic() + 30
    while not test():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def start_waiting(bench, blocks):
    """Queue a grid that waits for a rank that never comes. Return a function that aborts it."""
    (words, host), stream = bench.host_words(), bench.new_stream()
    sync = Sync(host, host + 64, bench.zeros(8 * blocks), 0, 2).pack()
    kernels.load(bench.gpu, SUM).slices(blocks, [], ENTER, sync, [host + 1024, host + 2560])(stream)
    return types.SimpleNamespace(
        started=lambda: words[17], abort=lambda: (words.put(0, 1), streams.synchronize(bench.gpu, stream))
    )


@in_job(ranks=1, node=Node(multiprocessors=8))
def test_a_kernel_starts_when_there_is_room_and_holds_it_while_it_waits():
    import cupy

    with on_gpu() as (sim, bench):
        first = start_waiting(bench, 5)
        soon(first.started)
        bench.run(kernels.load(bench.gpu, SUM).slices(100, []))
        second, third = start_waiting(bench, 4), start_waiting(bench, 3)
        soon(third.started)
        whole_card, small = bench.new_stream(), cupy.cuda.Stream(non_blocking=True)
        sim.cooperative(stream=whole_card)
        with small:
            cupy.ones(1)
        assert (bench.stays_busy(small.ptr), sim.free_multiprocessors(), second.started()) == (True, 0, 0)
        first.abort()
        soon(second.started)
        small.synchronize()
        second.abort()
        assert (bench.stays_busy(whole_card), sim.free_multiprocessors()) == (True, 5)
        third.abort()
        streams.synchronize(bench.gpu, whole_card)
        assert sim.free_multiprocessors() == 8


@in_job(ranks=3, node=Node(multiprocessors=8))
def test_processes_share_the_multiprocessors_only_under_mps():
    with on_gpu(0) as (sim, bench):
        grid = start_waiting(bench, 1 + bench.comm.rank)
        soon(grid.started)
        bench.comm.Barrier()
        assert sim.free_multiprocessors() == 7 - bench.comm.rank
        with sim.changed(mps=True):
            assert sim.free_multiprocessors() == 2
        bench.comm.Barrier()
        grid.abort()


def test_jobs_on_a_named_node_share_a_gpu_and_a_killed_one_gives_its_room_back():
    begin = "import cupy, time; from tests.simnode import control as sim; cupy.cuda.Device().use()\n"
    full = "while sim.free_multiprocessors(): time.sleep(0.01)\nprint('full', flush=True)\n"
    node = Node(name=uuid.uuid4().hex, mps=True)
    with (
        jobs.start("-c", f"{begin}sim.cooperative(600); time.sleep(600)", node=node) as holder,
        jobs.start("-c", f"{begin}{full}print(cupy.ones(1).get())", node=node) as other,
    ):
        soon(lambda: "full" in other.output()[0])
        assert jobs.run("-c", f"{begin}print(sim.free_multiprocessors())", node=Node(mps=True)).stdout == "132\n"
        assert other.output()[0] == "full\n"
        holder.process.kill()
        assert other.wait(30).check().stdout == "full\n[1.]\n"


@pytest.mark.parametrize("wait", ["word", "event", "kernel"])
@in_job(ranks=1, node=Node(queues=2))
def test_a_wait_holds_up_later_work_in_its_hardware_queue_only(wait):
    with on_gpu() as (sim, bench):
        words, address = bench.host_words()
        with sim.changed(queues=None):
            steps.batch([steps.wait_for_bit(address, 1)])(outside := bench.new_stream())
        if wait == "kernel":
            grid = start_waiting(bench, 1)
        else:
            waiting = bench.new_stream()
        apart, behind = bench.new_stream(), bench.new_stream()
        if wait == "word":
            steps.batch([steps.wait_for_bit(address, 1)])(waiting)
        elif wait == "event":
            streams.order(bench.gpu, outside, waiting)
        sim.delay(0, behind)
        sim.delay(0, apart)
        streams.synchronize(bench.gpu, apart)
        was_held = bench.stays_busy(behind)
        words[0] = 1
        if wait == "kernel":
            grid.abort()
        streams.synchronize(bench.gpu, behind)
        assert was_held


@pytest.mark.parametrize("call", ["free", "close", "unregister", "copy"])
@in_job(ranks=2, node=Node())
def test_a_call_that_waits_for_the_gpu_keeps_other_threads_from_launching(call):
    with on_gpu(0) as (sim, bench), ThreadPoolExecutor() as pool:
        gpu, (words, address), own = bench.gpu, bench.host_words(), bench.allocate(MIB)
        if call == "free":
            blocked = memory.free, gpu, memory.allocate(gpu, MIB)
        elif call == "close":
            blocked = memory.close_legacy, gpu, memory.open_legacy(gpu, bench.exchange(memory.export_legacy(gpu, own)))
        elif call == "unregister":
            memory.register(gpu, (pages := np.zeros(MIB, np.uint8)).ctypes.data, pages.nbytes)
            blocked = memory.unregister, gpu, pages.ctypes.data
        else:
            blocked = bench.get, own

        def in_context(function, *arguments):
            with gpu.current():
                function(*arguments)

        steps.batch([steps.wait_for_bit(address, 1)])(bench.stream)
        calls = []
        for each in (blocked, (sim.delay, 0, bench.new_stream())):
            calls.append(pool.submit(in_context, *each))
            time.sleep(0.2)
        returned = [each.done() for each in calls]
        words[0] = 1
        for each in calls:
            each.result()
        assert returned == [False, False]


@in_job(ranks=1, node=Node())
def test_unmapping_with_work_pending_is_caught():
    with on_gpu() as (sim, bench):
        address, size, fd = memory.create_virtual(bench.gpu, 1)
        os.close(fd)
        sim.delay(0.2, bench.stream)
        steps.fill(address, 1, 1)(bench.stream)
        with bench.forbidden("unmapped"):
            memory.close_virtual(bench.gpu, address, size)
            bench.run()


@in_job(node=Node())
def test_the_stand_in_computes_in_stream_order():
    import cupy

    kit, host = kits.by_name("cupy"), np.arange(24.0).reshape(2, 3, 4)
    with kit.use(kit.new_stream()):
        x = kit.put(host)
        kit.delay(0.2)
        x[:, ::-2] *= 2
        y = cupy.sqrt(x.T[1:] + 1).sum(axis=0) @ cupy.ones(2) - x[1, 2, 3]
        assert not kit.is_idle()
        host[:, ::-2] *= 2
        assert np.array_equal(kit.get(y), np.sqrt(host.T[1:] + 1).sum(axis=0) @ np.ones(2) - host[1, 2, 3])
        assert float(cupy.linalg.norm(x)) == np.linalg.norm(host)
    replay = kit.capture(lambda: cupy.add(x, 1, out=x))
    replay()
    replay()
    assert np.array_equal(kit.get(x), host + 2)


@in_job(node=Node())
def test_the_stand_in_pools_allocates_and_speaks_the_protocols():
    import cupy
    import ml_dtypes

    from tests.simnode import control

    kit = kits.by_name("cupy")
    first, x = cupy.zeros(3), kit.put(np.arange(12).astype(ml_dtypes.bfloat16))
    assert memory.extent(device.visible()[0], x.data.ptr)[0] == first.data.ptr == x.data.ptr - 512
    view = x[1:].reshape(11, 1)[::2]
    taken = cupy.from_dlpack(view)
    assert view.base is x
    assert (taken.data.ptr, taken.strides[0], taken.dtype) == (x.data.ptr + 2, 4, x.dtype)
    assert kit.get(taken).ravel().tolist() == [1, 3, 5, 7, 9, 11]
    assert cupy.from_dlpack(cupy.empty((0, 2))).get().shape == (0, 2)
    for name, kind in (
        ("unpooled", pointers.PLAIN),
        ("managed", pointers.MANAGED),
        ("async", pointers.POOLED),
    ):
        with kit.allocator(name):
            first = cupy.ones(5)
        assert pointers.inspect(first.__cuda_array_interface__["data"][0]).kind == kind
    del first, x, view
    kit.release()
    assert control.live_allocations() == 1
    del taken
    kit.release()
    assert control.live_allocations() == 0


@in_job(node=Node(memory=8 * MIB))
def test_the_stand_in_pools_the_memory_of_any_allocator():
    import cupy
    from cupy.cuda import MemoryPointer, UnownedMemory, runtime

    asked, blocks, refusals = [], weakref.WeakSet(), []

    def allocate(size):
        asked.append(size)
        if refusals:
            raise runtime.CUDARuntimeError(refusals.pop())
        blocks.add(block := cupy.cuda.Memory(size))
        return MemoryPointer(UnownedMemory(block.ptr, size, block, runtime.getDevice()), 0)

    pool, default = cupy.cuda.MemoryPool(allocate), cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)
    assert (default, cupy.cuda.get_allocator()) == (cupy.get_default_memory_pool().malloc, pool.malloc)
    start = cupy.empty(4000, "u1").data.ptr
    a, b, c = (cupy.empty(size, "u1") for size in (1, 1024, 513))
    assert [each.data.ptr - start for each in (a, b, c)] == [0, 512, 1536]
    assert (asked, pool.used_bytes(), pool.total_bytes()) == ([4096], 2560, 4096)
    with cupy.cuda.Stream():
        assert cupy.empty(1, "u1").data.ptr not in range(start, start + 4096)
    del a, c
    pool.free_all_blocks()
    assert (len(blocks), pool.used_bytes(), pool.total_bytes()) == (1, 1024, 4096)
    del b
    assert (cupy.empty(4096, "u1").data.ptr, asked) == (start, [4096, 512])

    refusals[:], asked[:] = [2], []
    x = cupy.empty(8192, "u1")
    assert (asked, len(blocks), pool.total_bytes()) == ([8192] * 2, 1, x.nbytes)
    for statuses, error in (([2] * 3, cupy.cuda.memory.OutOfMemoryError), ([1], runtime.CUDARuntimeError)):
        refusals[:] = statuses
        with pytest.raises(error):
            cupy.empty(1)
        assert refusals == []

    cupy.cuda.set_allocator(default)
    start = cupy.empty(4 * MIB, "u1").data.ptr
    halves = [cupy.empty(2 * MIB, "u1") for _ in range(2)]
    assert [half.data.ptr - start for half in halves] == [0, 2 * MIB]
    with pytest.raises(MemoryError, match="Out of memory allocating 6,291,456 bytes"):
        cupy.empty(6 * MIB, "u1")
    del halves
    assert cupy.empty(6 * MIB, "u1").flags.c_contiguous


@in_job(node=Node())
def test_the_stand_in_keeps_every_byte_of_any_dtype_of_fixed_size():
    import cupy
    import ml_dtypes

    padded = np.dtype([("id", "u1"), ("at", "f8", 3)], align=True)
    for dtype in map(np.dtype, (padded, [("a", "u1"), ("b", ">i4")], "M8[s]", "S5", "V3", ml_dtypes.float8_e4m3fn)):
        data = np.random.default_rng(0).bytes(6 * dtype.itemsize)
        x = cupy.asarray(np.frombuffer(data, dtype))
        assert (x.dtype, x.flags.c_contiguous, x[::2].flags.c_contiguous) == (dtype, True, False)
        assert x.copy().get().view("u1").tobytes() == x.view("u1").get().tobytes() == data
        assert x.__cuda_array_interface__["descr"] == dtype.descr
        assert not cupy.zeros(2, dtype).view("u1").get().any()


def test_a_job_that_overstays_is_ended_with_all_its_ranks():
    with jobs.start("-c", "import time; print('up', flush=True); time.sleep(600)", ranks=2) as job:
        deadline = time.monotonic() + 60
        while job.output()[0].count("up") < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        family = jobs.descendants(job.process.pid)
        with pytest.raises(AssertionError, match="still running"):
            job.wait(0.1)
    time.sleep(0.2)
    assert len(family) >= 2
    assert [pid for pid in family if _is_running(pid)] == []


def _is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as file:
        return bool(file.read())
    return False
