"""The simulated node: each fault that it can show, and each mistake that it must catch.

Each test's body runs in processes of its own.
"""

import contextlib
import os
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpigpushare import kernels
from mpigpushare.cuda import device, driver, memory, pointers, steps, streams
from mpigpushare.errors import CudaError
from mpigpushare.kernels import ARRIVE, ENTER, FOLLOW, GUARD, IN_PLACE, RELEASE, Sync, Variant
from tests.simnode import Node
from tests.simnode.config import gpu_uuid
from tests.support import jobs, kits
from tests.support.jobs import in_job
from tests.support.workbench import MIB, Workbench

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
        unmarked = struct.pack("<64x4I4H3Q424x", 0, 1, 0, 1, 13, 1, 1, 1, 32, a + 4, b)
        for what, step in {
            "4 bytes past": kernel.slices(1, [(64, [a], [b + 4])]),
            "not mapped for the GPU": kernel.slices(1, [(4, [words.ctypes.data], [b])]),
            "4-byte alignment": kernel.slices(1, [(4, [a + 2], [b])]),
            "16-byte alignment": steps.launch(kernel.function, 1, kernels.THREADS, unmarked),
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
        counters, remote = bench.zeros(16), bench.table(bench.zeros(MIB))[bench.previous]
        good = Sync(host, 0, 0, 0, 2, host + 256, host + 4, counters, counters + 12)

        def launch(duties, counts=(0, 0, 0, 0), **fields):
            words[:] = 0
            bench.put(np.uint32(counts), counters)
            bench.run(*(kernel.slices(1, [], each, good._replace(**fields).pack()) for each in duties))

        whole = ARRIVE | RELEASE
        launch([ARRIVE, FOLLOW, FOLLOW | RELEASE])
        for what, duties, options in (
            ("arrivals outside GPU", [whole], {"arrivals": remote}),
            ("arrivals outside GPU", [whole], {"arrivals": host + 8}),
            ("counters outside GPU", [GUARD | RELEASE], {"counters": remote + 16}),
            ("not zero", [whole], {"counts": (1, 0, 0, 0)}),
            ("not zero", [whole], {"counts": (0, 0, 1, 0)}),
            ("not zero", [whole], {"counts": (0, 0, 0, 1)}),
            ("not zero", [GUARD, GUARD | RELEASE], {}),
            ("left no verdict", [GUARD | RELEASE, FOLLOW], {}),
            ("arrives again", [whole, whole], {}),
        ):
            with bench.forbidden(what):
                launch(duties, **options)
        for what, duties, options in (
            ("more than one", [ARRIVE | GUARD], {}),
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
