"""Each thing that can fail does, in turn, on one rank. Every rank raises or every result is right; nothing leaks."""

import contextlib
import errno
import itertools
import os

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare import kernels
from mpigpushare.node import process, segment
from mpigpushare.transport import routes
from tests.support import kits, leaks

pytestmark = [pytest.mark.quick(1), pytest.mark.once]
# If one of these fails, nothing can give the resource back.
RELEASES = (
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuMemFree", "cuIpcCloseMemHandle", "cuMemHostUnregister"),
    *("cuMemUnmap", "cuMemAddressFree", "cuMemRelease", "cuEventDestroy", "cuStreamDestroy"),
    *("cuStreamEndCapture", "cuGraphDestroy", "cuGraphExecDestroy"),
)
LENGTH = 70_000


def forget_kernels_and_routes():
    kernels.load.cache_clear()
    routes._working.clear()


class Story:
    """A Group's life, of which one chapter runs under a fault."""

    def __init__(self, comm, kit):
        self.comm, self.kit, self.right = comm, kit, []
        self.x = kit.put(np.full(2 * LENGTH, comm.rank + 1, np.float32))
        self.total = comm.size * (comm.size + 1) // 2

    def expect(self, array, value):
        self.right.append(bool((self.kit.get(array) == value).all()))

    def set_up(self, group):
        self.expect(group.allreduce(self.x[:10]), self.total)

    def collectives(self, group):
        for x in (self.x, self.x, self.x[::2]):  # staged, mapped, packed
            self.expect(group.allreduce(x), self.total)
        group.fence()

    def plan(self, group):
        with group.plan("allreduce", self.x) as plan:
            self.expect(plan(), self.total)

    def sharing(self, group):
        for memory in ("device", "vmm", "host") if self.kit.on_gpu else ("host",):
            kit = kits.by_name("numpy") if memory == "host" else self.kit
            own = group.empty(10, np.float32, memory=memory)
            kit.write(kit.wrap(own), group.rank)
            kit.synchronize()
            with group.share(own) as table:
                group.barrier()
                self.right += [bool((kit.get(kit.wrap(table[rank])) == rank).all()) for rank in table.ranks]

    def tell(self, chapter, fault):
        """Return the error, as the name of its type and its text, or None."""
        self.right, group, error = [], None, None
        try:
            with self.kit.allocator("unpooled" if self.kit.on_gpu else "default"), contextlib.ExitStack() as stack:
                if chapter == "set_up":
                    stack.enter_context(fault)
                group = mgs.Group(timeout=30)
                with group:
                    if chapter != "set_up":
                        self.set_up(group)
                        stack.enter_context(fault)
                    getattr(self, chapter)(group)
        except (mgs.Error, OSError, MemoryError) as caught:
            error = type(caught).__name__, str(caught)
        if group:
            with contextlib.suppress(mgs.PeerFailedError):
                group.close()  # the first attempt may be what failed
        return error


@pytest.fixture(autouse=True)
def _isolated():
    yield
    process.barred.clear()  # a route that failed its trial stays barred, for every Group


def in_turn(comm, kit, chapter, victim, make_fault):
    """Tell the story with fault 1, 2, ... until one is not reached. Return the victim's errors."""
    story, errors = Story(comm, kit), []
    for sound in ("sharing", chapter):  # a process keeps its peers' ledgers for good
        assert story.tell(sound, contextlib.nullcontext()) is None and all(story.right)
    before = leaks.settle(comm)
    for nth in itertools.count(1):
        reached = []
        error = story.tell(chapter, make_fault(nth, reached) if comm.rank == victim else contextlib.nullcontext())
        outcomes, what = comm.allgather(error), comm.bcast(reached, victim)
        context = f"fault {nth}, {what}, on rank {victim}: {outcomes}"
        if any(outcomes):
            errors.append(outcomes[victim])
            assert all(outcomes), context
            for rank, (kind, text) in enumerate(outcomes):
                assert kind != "TimeoutError", context
                assert rank == victim or f"rank {victim}" in text, context
        else:
            assert all(comm.allgather(all(story.right))), context
        changed = {key: (before[key], now) for key, now in leaks.settle(comm, before).items() if now != before[key]}
        assert comm.allgather(changed) == [{}] * comm.size, context
        if not what:
            return errors


@pytest.mark.quick(0)
@pytest.mark.worlds("sliced-3", "mps-2")
@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.worlds("sliced-3")), 1])  # 0 executes there
@pytest.mark.parametrize("chapter", ["set_up", "collectives", "plan", "sharing"])
def test_each_driver_call(comm, sim, gpu_kit, chapter, victim):
    @contextlib.contextmanager
    def fault(nth, reached):
        forget_kernels_and_routes()
        with sim.failing("cu*", nth=nth, spare=RELEASES) as failing:
            try:
                yield
            finally:
                reached += failing.failed

    errors = in_turn(comm, gpu_kit, chapter, victim, fault)
    assert len(errors) > 5 and any("OUT_OF_MEMORY" in text for _, text in errors)


@pytest.mark.worlds("mps-2")
def test_each_call_of_the_compiler(comm, sim, gpu_kit, tmp_path, monkeypatch):
    @contextlib.contextmanager
    def fault(nth, reached):
        forget_kernels_and_routes()
        monkeypatch.setenv("MPIGPUSHARE_CACHE_DIR", str(tmp_path / str(nth)))
        with sim.failing("nvrtc*", nth=nth) as failing:
            try:
                yield
            finally:
                reached += failing.failed

    assert any("nvrtcCompileProgram failed" in text for _, text in in_turn(comm, gpu_kit, "set_up", 1, fault))


@pytest.mark.worlds("host-3", "mps-2", "real-2")
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("chapter", ["set_up", "sharing", pytest.param("collectives", marks=pytest.mark.no_gpu)])
def test_out_of_host_memory(comm, world, monkeypatch, chapter, victim):
    @contextlib.contextmanager
    def fault(nth, reached):
        calls = itertools.count(1)

        def reserve(*arguments, real=os.posix_fallocate):
            if next(calls) == nth:
                reached.append("reserve")
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(*arguments)

        def mmap(*arguments, real=segment._libc.mmap):
            if next(calls) == nth:
                reached.append("mmap")
                return segment._MAP_FAILED
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, "posix_fallocate", reserve)
            patch.setattr(segment._libc, "mmap", mmap)
            yield

    kit = kits.by_name("cupy" if world.placement else "numpy")
    assert any("shared host memory" in text for _, text in in_turn(comm, kit, chapter, victim, fault))


@pytest.mark.worlds("host-3")
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("chapter", ["set_up", "collectives", "sharing"])
def test_out_of_descriptors(comm, chapter, victim):
    @contextlib.contextmanager
    def fault(nth, reached):
        reached += [f"{nth - 1} left"] * (nth < 8)
        with leaks.descriptors_left(nth - 1):
            yield

    errors = in_turn(comm, kits.by_name("numpy"), chapter, victim, fault)
    assert errors and all("open files" in text or "descriptors" in text for _, text in errors)


@pytest.mark.worlds("host-3")
def test_an_exporter_without_descriptors_still_hands_out_its_memory(comm, group):
    own = group.empty(1, np.int64, memory="host")
    np.asarray(own)[:] = comm.rank
    with group.share(own) as table, leaks.descriptors_left(0) if comm.rank == 0 else contextlib.nullcontext():
        group.barrier()
        assert np.asarray(table[0]) == 0
        group.barrier()


@pytest.mark.worlds("nodes-3")
@pytest.mark.parametrize("call", ["cuMemAlloc", "cuModuleLoadData", "cuLaunchKernelEx", "cuMemcpyAsync"])
def test_a_first_call_that_fails_raises_on_every_node(comm, sim, gpu_kit, call):
    x = gpu_kit.put(np.ones(LENGTH, np.float32))
    forget_kernels_and_routes()
    with (
        pytest.raises(mgs.CudaError if comm.rank == 1 else mgs.PeerFailedError, match=call),
        mgs.Group(timeout=30) as group,
        sim.failing(call) if comm.rank == 1 else contextlib.nullcontext(),
    ):
        group.allreduce(x)


@pytest.mark.worlds("sliced-3", "real-2")
def test_really_out_of_gpu_memory(comm, group, gpu_kit):
    with pytest.raises(mgs.CudaError, match="OUT_OF_MEMORY"):
        group.empty(1 << 42, np.uint8)
    assert gpu_kit.get(group.allreduce(gpu_kit.put(np.ones(1)))) == comm.size
