"""Windows and files on GPU arrays against mpi4py's own on host copies, and an MPI that takes device pointers."""

import ctypes
import types

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.MPI import DOUBLE, Request

import mpigpushare as mgs
from mpigpushare.compat import deferred_access, methods, original, requests, serving, statistics
from mpigpushare.node import cuda_aware
from tests.support.twins import compare, each_of

pytestmark = pytest.mark.once


def window_of(p, length):
    window = MPI.Win.Allocate(8 * length, 8, comm=p.comm)
    window.Lock(p.rank)
    np.frombuffer(window.tomemory())[:] = np.arange(length) + 100 * p.rank
    window.Unlock(p.rank)
    p.comm.Barrier()
    return window


def accesses_between_fences(p):
    window, every_other = window_of(p, 12), DOUBLE.Create_vector(2, 1, 2).Commit()
    window.Fence()
    window.Put(p.data(3), p.next)
    window.Accumulate([p.data(3), 1, every_other], p.next, (3, 2, DOUBLE))
    window.Get([p.blank(4), 1, every_other], p.previous, (8, 2, DOUBLE))
    window.Put(p.data(2), MPI.PROC_NULL)
    window.Get(p.blank(2), MPI.PROC_NULL)
    window.Fence()
    window.Get(origin=p.blank(12), target_rank=p.rank)
    window.Fence()
    for each in (window, every_other):
        each.Free()


def accesses_under_locks(p):
    window, old, swapped = window_of(p, 8), p.blank(2), p.blank(1, dtype="int64")
    window.Lock(p.next)
    window.Get_accumulate(p.data(2), old, p.next, (0, 2, DOUBLE))
    window.Flush(p.next)
    p.see(old)
    window.Fetch_and_op(p.data(1), p.blank(1), p.next, 2)
    window.Compare_and_swap(
        p.data(1, dtype="int64"), p.put(np.array([3.0 + 100 * p.next]).view("int64")), swapped, p.next, 3
    )
    window.Unlock(rank=p.next)
    p.see(swapped)
    p.comm.Barrier()
    window.Lock_all()
    Request.Waitall([window.Rput(p.data(2), p.next, 4), window.Raccumulate(p.data(2), p.next, 6)])
    window.Flush_all()
    p.comm.Barrier()
    window.Rget(p.blank(8), p.next).Wait()
    window.Get(p.blank(8), p.previous)
    window.Unlock_all()
    window.Free()


@each_of([accesses_between_fences, accesses_under_locks])
@pytest.mark.one_node
def test_windows_equal_mpi4pys(piece, comm, gpu_kit):
    compare(piece, comm, gpu_kit)
    assert not deferred_access._accesses and not requests._entries


@pytest.mark.one_node
def test_files_equal_mpi4pys(comm, gpu_kit, tmp_path):
    def piece(p):
        mode = MPI.MODE_CREATE | MPI.MODE_RDWR | MPI.MODE_DELETE_ON_CLOSE
        file, status = MPI.File.Open(p.comm, p.comm.bcast(str(tmp_path / p.kit.name)), mode), MPI.Status()
        inside, at = DOUBLE.Create_subarray((4, 4), (2, 2), (1, 1)).Commit(), 96 * p.rank
        file.Write_at_all(at, [p.data(4, 4), 1, inside], status)
        file.Iwrite_at(at + 32, p.data(4)).Wait()
        file.Write_at_all_begin(at + 64, x := p.data(4))
        file.Write_at_all_end(x)
        p.see(status.Get_count(inside))
        file.Sync()
        p.comm.Barrier()
        file.Sync()
        file.Read_at_all(96 * p.next, p.blank(12))
        file.Iread_at(at + 32, [p.blank(4, 4), 1, inside]).Wait()
        file.Read_all_begin(out := p.blank(3))
        file.Read_all_end(out)
        file.Read_at(96 * p.size - 16, p.blank(4))  # past the end
        file.Close()
        inside.Free()

    compare(piece, comm, gpu_kit)
    assert not deferred_access._begun and not requests._entries


def _query(answer, status=0):
    def query(kind, is_supported):
        ctypes.cast(is_supported, ctypes.POINTER(ctypes.c_int))[0] = answer and kind == 0
        return status

    return query


_MPICH = "MPICH Version:\t4.3.0\nMPICH Device:\t{}\nMPICH configure:\t--with-cuda --without-ucx\n".format
_CRAY = "MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)\n"


@pytest.mark.parametrize(
    ("description", "query", "crays_switch", "expected"),
    [
        ("Open MPI v5.0.8, package: Open MPI", None, "1", False),
        ("Open MPI v4.1.6, package: Open MPI", None, "", False),
        ("MVAPICH2 Version      :\t2.3.7\nMVAPICH2 Device       :\tch3:mrail\n", None, "", False),
        ("MVAPICH Version:\t3.0\nMVAPICH Device:\tch4:ofi\n", _query(True), "", False),
        ("Intel(R) MPI Library 2021.14 for Linux* OS\n", _query(True), "1", False),
        (_MPICH("ch4:ofi"), _query(True), "", True),
        (_MPICH("ch4:ofi"), _query(False), "", False),
        (_MPICH("ch4:ofi"), _query(True, status=12), "", False),
        (_MPICH("ch4:ofi"), None, "", False),
        (_MPICH("ch4:ucx"), _query(True), "1", False),
        (_MPICH("ch4:ofi ucx"), _query(True), "", False),
        (_MPICH("ch4:ucx ofi"), _query(True), "", False),
        (_MPICH("ch3:nemesis"), _query(True), "", False),
        (_CRAY, _query(True), "1", True),
        (_CRAY, _query(True), "0", False),
        (_CRAY, _query(True), "", False),
        (_CRAY, _query(False), "1", False),
    ],
    ids=lambda value: "".join(value.split())[:45] if isinstance(value, str) else None,
)
@pytest.mark.worlds("host-1")
def test_only_an_answer_about_this_run_counts(description, query, crays_switch, expected, monkeypatch):
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", crays_switch)
    library = types.SimpleNamespace(MPIX_Query_cuda_support=lambda: 1)  # each was built with CUDA
    if query:
        library.MPIX_GPU_query_support = query
    assert cuda_aware.answer(library, description) is expected


@pytest.fixture
def choose(monkeypatch):
    def choose(value):
        monkeypatch.setenv("MPIGPUSHARE_CUDA_AWARE", value)
        cuda_aware.is_on.cache_clear()

    yield choose
    cuda_aware.is_on.cache_clear()


@pytest.mark.no_gpu
def test_the_variable_overrides_the_librarys_answer(choose):
    for value, expected in (("", False), ("1", True), ("0", False)):
        choose(value)
        assert cuda_aware.is_on() is expected
    choose("yes")
    with pytest.raises(ValueError, match="MPIGPUSHARE_CUDA_AWARE='yes' is not one of"):
        cuda_aware.is_on()


@pytest.mark.parametrize(
    ("owner", "name", "rest", "gets_pointer"),
    [
        *((MPI.Comm, name, (0,), True) for name in ("Send", "Isend", "Recv", "Irecv", "Bcast")),
        *((MPI.Win, "Put", (0,), True), (MPI.File, "Write", (), True)),
        *((MPI.Comm, "Ibcast", (), False), (MPI.Win, "Raccumulate", (0,), False)),
    ],
)
def test_an_mpi_that_knows_cuda_gets_the_pointer_after_the_stream(owner, name, rest, gets_pointer, choose, gpu_kit):
    """This MPI would crash on it, so a spy stands in for mpi4py's method."""
    choose("1")
    x, seen, spy = gpu_kit.put(np.zeros(6)), [], original.Original(owner, name)
    aside, stream, first = gpu_kit.new_stream(), gpu_kit.new_stream(), spy.parameters[0]

    def function(owner, *given, **arguments):
        spec = spy.bind(given, arguments)[first]
        with gpu_kit.use(aside):
            seen.append((MPI.buffer(spec[0]).address, *spec[1:], gpu_kit.get(x)[0]))
        return Request()

    spy.function, target = function, MPI.COMM_SELF if owner is MPI.Comm else owner()
    gpu_kit.synchronize()
    with gpu_kit.use(stream):
        gpu_kit.delay(0.02)
        gpu_kit.write(x, 5)
        serving.staged(spy, methods.STAGED[owner][name])(target, [x, (3, 2), DOUBLE], *rest)
    deferred_access._accesses.clear()
    ((address, *others),) = seen
    assert (address == gpu_kit.address(x) + 16, others) == (gets_pointer, [3, DOUBLE, 5])
    assert not gets_pointer or any(key[:2] == (name, statistics.CUDA_AWARE) for key in statistics.totals)


@pytest.mark.simulated
def test_an_mpi_that_knows_cuda_can_expose_gpu_memory(choose, gpu_kit):
    x = gpu_kit.put(np.zeros(4))
    with pytest.raises(mgs.Error, match="cannot take GPU memory"):
        MPI.Win.Create(x, comm=MPI.COMM_SELF)
    choose("1")
    spy = original.Original(MPI.Win, "Create")
    assert spy.parameters[0] == "memory"
    spy.function = lambda kind, memory: MPI.buffer(memory)
    exposed = serving.refused(spy, "")(MPI.Win, x)
    assert (exposed.address, exposed.nbytes) == (gpu_kit.address(x), 32)
