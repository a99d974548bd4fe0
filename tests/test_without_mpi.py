"""Arrays, handles and Groups of plain processes, which no launcher has started."""

import hashlib
import importlib
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.sharing import ledger
from tests.simnode import Node
from tests.simnode.config import gpu_uuid
from tests.support import jobs
from tests.support.jobs import in_job
from tests.support.polling import eventually

pytestmark = pytest.mark.quick(1)

simulated = pytest.mark.simulated
SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "0:1").split(":")))


def pool_of(workers, method):
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # Python's own, from 3.12 on
    return ProcessPoolExecutor(workers, multiprocessing.get_context(method))


def freeing(shared):
    """Return a list that gets an entry when an array's memory is freed."""
    freed = []
    shared._memory.cleanup.callback(freed.append, True)
    return freed


def view(shared):
    return importlib.import_module("cupy").from_dlpack(shared) if shared.owner else np.asarray(shared)


def filled(value, memory=None):
    view(shared := mgs.empty(4, "int32", memory))[...] = value
    return shared


def doubled(shared):
    view(shared)[...] *= 2
    assert "mpi4py" not in sys.modules
    return shared


def first(shared):
    return int(view(shared)[0])


def keep(shared):
    globals()["kept"] = shared
    return os.getpid()


def tell_story(seed):
    from tests.support import holders

    holders.play(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_lifetimes(seed, gpu_node):
    jobs.call(tell_story, seed, node=gpu_node).check()


def go_through_a_pool(method, memories):
    with pool_of(1, method) as pool:
        pool.submit(int).result()  # a forked worker starts before this process has used CUDA
        for memory in memories:
            shared = filled(3, memory)
            freed, back = freeing(shared), pool.submit(doubled, shared).result()
            assert (back.ptr, back.owner, first(shared)) == (shared.ptr, shared.owner, 6)
            theirs = pool.submit(filled, 5, memory).result()
            assert first(pool.submit(doubled, theirs).result()) == first(theirs) == 10
            del shared, back
            assert eventually(freed.__len__), "the idle worker has let go"
        nothing = pool.submit(doubled, mgs.empty((0, 3), "int8")).result()
        assert (nothing.shape, nothing.owner) == ((0, 3), mgs.empty(1, "int8").owner)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_an_array_goes_to_a_worker_and_back(method, gpu_node):
    jobs.call(go_through_a_pool, method, ["device", "vmm", "host"], node=gpu_node).check()


@in_job()
def test_a_reference_holds_the_memory_until_its_worker_dies():
    with pool_of(1, "forkserver") as pool:
        shared = filled(7)
        freed, sent = freeing(shared), bytes(ForkingPickler.dumps(shared))
        del shared  # before the worker has started
        worker = pool.submit(keep, Loaded(sent)).result()
        time.sleep(0.3)
        assert not freed
        os.kill(worker, signal.SIGKILL)
        assert eventually(freed.__len__)
    with pytest.raises(mgs.StaleHandleError):
        first(pickle.loads(sent))


class Loaded:
    """Is unpickled as what some bytes are."""

    def __init__(self, sent):
        self._sent = sent

    def __reduce__(self):
        return pickle.loads, (self._sent,)


@in_job()
def test_dead_workers_leave_their_places_to_others():
    ledger._MAX_IMPORTERS, ledger._MOST_LEDGERS = 2, 2
    handle = mgs.export(filled(7))
    for _ in range(5):
        with pool_of(1, "fork") as pool:
            pool.submit(keep, Loaded(bytes(ForkingPickler.dumps(handle.open())))).result()
            assert first(pool.submit(filled, 3).result()) == 3
        assert eventually(lambda: len(ledger._exporter.grants) == 1 and not ledger._claims)
    assert len(ledger._ledgers) <= 2


def use_host_memory_first():
    shared = filled(1, "host")
    importlib.import_module("cupy").asarray(shared)[...] = 2
    assert first(pickle.loads(ForkingPickler.dumps(shared))) == 2


def test_cupy_copies_no_host_memory_in_a_process_that_has_yet_to_use_a_gpu(gpu_node):
    jobs.call(use_host_memory_first, node=gpu_node).check()


def first_of_handle(handle):
    return first(handle.open())


def send_behind_slow_work(is_simulated):
    import cupy

    with pool_of(1, "spawn") as pool:
        shared, stream = filled(1), cupy.cuda.Stream(non_blocking=True)
        x, handle = view(shared), mgs.export(shared)
        assert pool.submit(first, shared).result() == 1
        for value, (read, sent) in enumerate([(first, shared), (first_of_handle, handle)], 2):
            with stream:
                if is_simulated:
                    importlib.import_module("tests.simnode.control").delay(0.3, stream.ptr)
                else:
                    source = 'extern "C" __global__ void nap() { for (int i = 0; i < 400; i++) __nanosleep(1000000); }'
                    cupy.RawKernel(source, "nap")((1,), (1,), ())
                x[...] = value
            assert pool.submit(read, sent).result() == value


def test_queued_work_is_finished_before_the_receivers(gpu_node):
    jobs.call(send_behind_slow_work, gpu_node is not jobs.REAL, node=gpu_node).check()


def drop_during_a_capture():
    import cupy

    shared, other, stream = filled(1), filled(2), cupy.cuda.Stream(non_blocking=True)
    x, freed = view(filled(0)), [freeing(shared), freeing(other)]
    x += 1
    assert int(x[0]) == 1
    del other  # the progress thread frees it during the capture
    with stream:
        stream.begin_capture()
        x += 1
        del shared
        assert eventually(freed[1].__len__)
        stream.end_capture().launch(stream)
    stream.synchronize()
    assert (freed, int(x[0])) == ([[], [True]], 2)
    mgs.empty(1, "int8")
    assert freed[0]


def test_dropping_spoils_no_capture(gpu_node):
    jobs.call(drop_during_a_capture, node=gpu_node).check()


@simulated
@in_job(node=Node(memory=3 << 20))
def test_an_allocation_waits_for_a_worker_to_let_go():
    with pool_of(1, "spawn") as pool:
        for _ in range(3):
            pool.submit(first, mgs.empty(2 << 20, "int8")).result()
        pool.submit(keep, mgs.empty(2 << 20, "int8")).result()
        with pytest.raises(mgs.CudaError, match=r"this process cannot allocate .* other processes may hold"):
            mgs.empty(2 << 20, "int8")


def mapped_beside(shared):
    return importlib.import_module("tests.simnode.control").open_mappings()


@simulated
@in_job(node=Node())
def test_a_quick_stream_of_arrays_does_not_pile_up():
    with pool_of(1, "spawn") as pool:
        assert max(pool.submit(mapped_beside, mgs.empty(4, "int8")).result() for _ in range(50)) <= 4


@simulated
@in_job(node=Node(driver_version=12040))
def test_with_an_old_driver_the_next_call_releases():
    shared = filled(1)
    freed, sent = freeing(shared), ForkingPickler.dumps(filled(2, "host"))
    del shared
    assert first(pickle.loads(sent)) == 2 and freed


def try_cuda(shared, handle):
    uses = [lambda: first(shared), handle.open, lambda: mgs.empty(1, "int8"), lambda: mgs.Group.connect("one", 0, 1)]
    for use in [*uses, lambda: np.from_dlpack(globals()["kept"]), lambda: ForkingPickler.dumps(globals()["kept"])]:
        with pytest.raises(mgs.LaunchError, match=r"forked from one that had started CUDA.*spawn"):
            use()
    assert "could not be opened" in repr(shared)
    return filled(4, "host")


def fork_after_cuda():
    keep(shared := filled(1))
    with pool_of(1, "fork") as pool:
        assert first(pool.submit(try_cuda, shared, mgs.export(shared)).result()) == 4
        assert pool.submit(first, filled(2, "host")).result() == 2


def test_a_forked_child_that_cannot_use_cuda_is_told_so(gpu_node):
    assert "this process was forked" in jobs.call(fork_after_cuda, node=gpu_node).check().stderr


def export_from_last_gpu():
    import cupy

    with cupy.cuda.Device(1):
        print(pickle.dumps(mgs.export([cupy.full(4, 7, "int32"), cupy.empty(0), filled(8)])).hex(), flush=True)
    time.sleep(120)


def open_elsewhere(sent, ordinal):
    from tests.simnode import control

    arrays = pickle.loads(bytes.fromhex(sent)).open()
    assert [(each.owner.uuid, each.owner.ordinal) for each in arrays] == [(gpu_uuid(1), ordinal)] * 3
    assert (first(arrays[0]), first(arrays[2]), len(control.contexts())) == (7, 8, 1)


@simulated
def test_a_handle_opens_in_an_unrelated_process_whatever_it_sees():
    node, code = (
        Node(name=f"handles-{os.getpid()}", gpus=2),
        f"import {__name__} as tests; tests.export_from_last_gpu()",
    )
    with jobs.start("-c", code, node=node) as exporter:
        assert eventually(lambda: exporter.output()[0].endswith("\n")), exporter.output()
        for visible, ordinal in ("1,0", 0), ("0", None):
            jobs.call(open_elsewhere, exporter.output()[0].strip(), ordinal, node=node, visible=[visible]).check()


def as_rank(name, rank, size, timeout=30):
    try:
        with mgs.Group.connect(name, rank, size, timeout=timeout) as group, group.split(rank % 2) as half:
            x = view(filled(rank + 1))
            assert group.gpu is group and "mpi4py" not in sys.modules
            return int(group.allreduce(x)[0]), int(half.allreduce(x)[0])
    except mgs.Error as error:
        return f"{type(error).__name__}: {error}"


def connect_twice():
    with pool_of(3, "fork") as pool:
        for _ in range(2):
            found = pool.map(as_rank, [f"a name/{os.getpid()}" * 20] * 3, [2, 0, 1], [3] * 3)
            assert list(found) == [(6, 4), (6, 4), (6, 2)]


def test_connect(gpu_node):
    jobs.call(connect_twice, node=gpu_node).check()


@pytest.mark.parametrize(
    ("ranks", "sizes", "timeouts", "message"),
    [
        ((0, 1), (2, 3), (30, 30), r"MismatchError: rank . connects to .* with size ., but rank . with size ."),
        ((1, 1), (3, 3), (30, 30), "MismatchError: two processes connect to the Group .* as rank 1"),
        ((1, 3), (4, 4), (2, 30), "TimeoutError: .*rank 1 is waiting for ranks 0, 2 to connect"),
    ],
)
@in_job()
def test_ranks_that_do_not_fit(ranks, sizes, timeouts, message):
    importlib.import_module("mpigpushare.group")  # so that both ranks come at once
    with pool_of(2, "fork") as pool:
        for found in pool.map(as_rank, [str(os.getpid())] * 2, ranks, sizes, timeouts):
            assert re.match(message, found), found


def as_another_user(*arguments):
    os.setuid(65534)
    return as_rank(*arguments)


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
@in_job()
def test_another_user_cannot_connect():
    name, _ = str(os.getpid()), mgs.Group  # the other user may be unable to read the package
    with pool_of(2, "fork") as pool, pool_of(1, "fork") as strangers:
        strangers.submit(int).result()
        host = pool.submit(as_rank, name, 0, 2)
        assert eventually(
            lambda: hashlib.sha256(name.encode()).hexdigest() in Path("/proc/net/unix").read_text("latin-1")
        )
        assert "LaunchError: another user's process" in strangers.submit(as_another_user, name, 1, 2).result()
        assert [pool.submit(as_rank, name, 1, 2).result(), host.result()] == [(3, 2), (3, 1)]


@in_job()
def test_bad_arguments():
    for arguments, error in [((3, 0, 1), TypeError), (("a", 0.0, 1), TypeError), (("a", 2, 2), ValueError)]:
        with pytest.raises(error):
            mgs.Group.connect(*arguments)
    with pytest.raises(ValueError, match="timeout must be"):
        mgs.Group.connect(str(os.getpid()), 0, 1, timeout=-1)
    with pytest.raises(mgs.CudaError, match=r"this process on .* has no GPU"):
        mgs.empty(1, "int8", "device")
    with pytest.raises(mgs.NotShareableError, match=r"x\['b'\]: .*ordinary host memory"):
        mgs.export({"a": filled(1), "b": np.ones(3)})
    assert not ledger.has_grants()
