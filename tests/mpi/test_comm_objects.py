"""Comm as an object, the communicators derived from it, and what it takes or refuses as a buffer."""

import copy
import ctypes
import inspect
import pickle
import types

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.compat import methods
from mpigpushare.node import process
from tests.support.twins import each_of

pytestmark = pytest.mark.once


def test_it_is_the_same_communicator(comm):
    ours = mgs.Comm(comm)
    assert isinstance(ours, MPI.Intracomm)
    assert (ours, ours.py2f(), ours.allreduce(1)) == (comm, comm.py2f(), comm.size)
    assert ours.Allreduce.__doc__ == comm.Allreduce.__doc__
    with pytest.raises(MPI.Exception):
        ours.Free()
    assert ours == comm


def test_its_repr_begins_as_that_of_mpi4pys_own(comm):
    cart = mgs.Comm(comm).Create_cart([comm.size])
    assert repr(mgs.Comm(comm)).startswith("<mpi4py.MPI.Intracomm object at 0x")
    assert str(cart).startswith("<mpi4py.MPI.Cartcomm object at 0x")
    cart.Free()


def test_predefined_communicators_can_be_pickled_and_others_cannot(comm):
    for plain in (comm, MPI.COMM_SELF):
        for restored in (pickle.loads(pickle.dumps(mgs.Comm(plain))), copy.deepcopy(mgs.Comm(plain))):
            assert (type(restored), restored) == (mgs.Comm, plain)
    duplicate = mgs.Comm(comm).Dup()
    with pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(duplicate)
    duplicate.Free()


def _waited(comm, request):
    request.Wait()
    return comm


def _from_cart(comm, derive):
    cart = comm.Create_cart([comm.size, 1])
    derived = derive(cart)
    cart.Free()
    assert isinstance(derived, MPI.Cartcomm)
    return derived


@each_of(
    {
        "Idup": lambda comm: _waited(*comm.Idup()),
        "Split": lambda comm: comm.Split(comm.rank % 2, -comm.rank),
        "Split_type": lambda comm: comm.Split_type(MPI.COMM_TYPE_SHARED),
        "Create": lambda comm: comm.Create(comm.group),
        "Create_group": lambda comm: comm.Create_group(comm.group),
        "Create_graph": lambda comm: comm.Create_graph(range(1, comm.size + 1), range(comm.size)),
        "Sub": lambda comm: _from_cart(comm, lambda cart: cart.Sub([True, False])),
        "Clone": lambda comm: _from_cart(comm, lambda cart: cart.Clone()),
        "wrapped": lambda comm: mgs.Comm(MPI.Intracomm(comm).Create_cart([comm.size])),
        "f2py": lambda comm: mgs.Comm.f2py(MPI.Intracomm(comm).Dup().py2f()),
    }
)
def test_a_derived_communicator_takes_gpu_arrays(piece, comm, kit):
    derived, x = piece(mgs.Comm(comm)), kit.put(np.ones(3))
    assert isinstance(derived, mgs.Comm)
    derived.Iallreduce(MPI.IN_PLACE, x).Wait()
    assert kit.get(x).tolist() == [derived.size] * 3
    derived.Free()
    assert derived == MPI.COMM_NULL


def test_ranks_left_out_of_a_split_get_the_null_communicator(comm):
    assert mgs.Comm(comm).Split(MPI.UNDEFINED) == MPI.COMM_NULL


def test_every_method_of_mpi4py_that_takes_a_buffer_is_in_a_table():
    def takes_buffer(function):
        parameters = inspect.signature(function).parameters.values() if inspect.isroutine(function) else ()
        return any("Buf" in str(parameter.annotation) for parameter in parameters)

    found = {
        (owner, name)
        for owner in vars(MPI).values()
        if isinstance(owner, type) and owner is not MPI.buffer
        for name in vars(owner)
        if not name.startswith("_") and takes_buffer(getattr(owner, name))
    }
    listed = {(owner, name) for table in (methods.STAGED, methods.REFUSED) for owner in table for name in table[owner]}
    harmless = {"Comm.Iagree", "Op.Create", "Pickle.loads", "Pickle.loads_oob", "Win.Detach"}  # they send no array
    assert {f"{owner.__name__}.{name}" for owner, name in found - listed} <= harmless


def _raw(kit, x):
    return MPI.buffer.fromaddress(kit.address(x), 32)


def _made_in_c(kit, x):
    """An extension's array over foreign memory has no base."""
    word, core = ctypes.c_ssize_t, np._core if hasattr(np, "_core") else np.core
    content = ctypes.PYFUNCTYPE(word, ctypes.py_object, word)(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = (word * 94).from_address(content(core._multiarray_umath._ARRAY_API, 0))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, *[word] * 8)(table[93])  # PyArray_New
    length, c_order_and_writable = word(4), 0x501
    number = np.dtype(float).num
    return new(np.ndarray, 1, ctypes.addressof(length), number, 0, kit.address(x), 0, c_order_and_writable, 0)


@each_of(
    {
        "MPI.buffer": lambda kit, x: [_raw(kit, x), MPI.DOUBLE],
        "memoryview": lambda kit, x: memoryview(_raw(kit, x)).cast("d"),
        "NumPy": lambda kit, x: np.frombuffer(_raw(kit, x))[:],
        "NumPy from C": _made_in_c,
        "ctypes": lambda kit, x: (ctypes.c_double * 4).from_address(kit.address(x)),
        "CAI": lambda kit, x: types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__),
        "DLPack": lambda kit, x: types.SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__),
    }
)
def test_gpu_memory_is_recognised_in_any_wrapping(piece, comm, gpu_kit):
    ours, x = mgs.Comm(comm), gpu_kit.put(np.zeros(4))
    gpu_kit.delay(0.01)
    gpu_kit.write(x, 1)
    ours.Allreduce(MPI.IN_PLACE, piece(gpu_kit, x))
    ours.Iallreduce(MPI.IN_PLACE, piece(gpu_kit, x)).Wait()
    assert gpu_kit.get(x).tolist() == [comm.size**2] * 4


def test_memory_of_every_allocator_and_of_a_group_is_taken(comm, group, gpu_kit):
    ours, arrays = mgs.Comm(comm), []
    for allocator in gpu_kit.allocators:
        with gpu_kit.allocator(allocator):
            x = gpu_kit.put(np.zeros(4))
        arrays.append((x, x))
    shared = group.empty(4, "float64")
    for buffer, x in [*arrays, (shared, gpu_kit.wrap(shared))]:
        gpu_kit.write(x, 1)
        ours.Allreduce(MPI.IN_PLACE, buffer)
        ours.Iallreduce(MPI.IN_PLACE, buffer).Wait()
        assert gpu_kit.get(x).tolist() == [comm.size**2] * 4


@each_of(
    {
        "Win.Create": lambda comm, x: MPI.Win.Create(x, comm=comm),
        "Win.Attach": lambda comm, x: MPI.WIN_NULL.Attach(x),
        "Comm.Psend_init": lambda comm, x: comm.Psend_init(x, 2, 0),
        "Comm.irecv": lambda comm, x: comm.irecv(x),
        "MPI.Attach_buffer": lambda comm, x: MPI.Attach_buffer(x),
    }
)
def test_what_cannot_be_supported_is_refused(piece, comm, gpu_kit):
    with pytest.raises(mgs.Error, match=r"\w+\.\w+ cannot take GPU memory: \w+"):
        piece(mgs.Comm(comm), gpu_kit.put(np.zeros(4)))


def test_windows_and_files_still_take_host_memory(tmp_path):
    memory, file = np.zeros(2), MPI.File.Open(MPI.COMM_SELF, str(tmp_path / "data"), MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Write_at(0, np.array([1.0, 2.0]))
    file.Read_at(0, memory)
    file.Close()
    window, out = MPI.Win.Allocate(16, comm=mgs.Comm(MPI.COMM_SELF)), np.zeros(2)
    for access, buffer in ((window.Put, memory), (window.Get, out)):
        window.Lock(0)
        access(buffer, 0)
        window.Unlock(0)
    window.Free()
    assert out.tolist() == [1, 2]


def test_absolute_addresses_are_taken_on_the_host_only(gpu_kit):
    ours, host, x, out = mgs.Comm(MPI.COMM_SELF), np.ones(2), gpu_kit.put(np.zeros(2)), gpu_kit.put(np.zeros(2))
    on_host = MPI.DOUBLE.Create_hindexed([2], [MPI.Get_address(host)]).Commit()
    mixed = MPI.Datatype.Create_struct([1, 1], [MPI.Get_address(host), gpu_kit.address(x)], [MPI.DOUBLE] * 2).Commit()
    ours.Sendrecv([MPI.BOTTOM, 1, on_host], 0, 0, out)
    assert gpu_kit.get(out).tolist() == [1, 1]
    with pytest.raises(mgs.Error, match="BOTTOM"):
        ours.Send([MPI.BOTTOM, 1, mixed], 0)
    on_host.Free()
    mixed.Free()


def test_a_buffer_must_be_contiguous_writable_and_long_enough(gpu_kit):
    ours, x = mgs.Comm(MPI.COMM_SELF), gpu_kit.put(np.zeros(8))
    frozen = {**x.__cuda_array_interface__, "data": (gpu_kit.address(x), True)}
    with pytest.raises(BufferError, match="not contiguous"):
        ours.Send(x[::2], 0)
    with pytest.raises(BufferError, match="cannot be written"):
        ours.Recv(types.SimpleNamespace(__cuda_array_interface__=frozen))
    with pytest.raises(ValueError, match="bytes 0 to 72 of a GPU array of 64"):
        ours.Recv([x, 9])
    with pytest.raises(ValueError, match="bytes 56 to 72 of a GPU array of 64"):
        ours.Allgatherv(x[:2], [x, [2], [7], MPI.DOUBLE])
    spaced = MPI.DOUBLE.Create_resized(0, 16).Commit()
    with pytest.raises(ValueError, match="bytes -16 to 8 of a GPU array of 64"):
        ours.Allgatherv(x[:2], [x, [2], [-1], spaced])
    spaced.Free()


def test_its_group_leaves_the_deadline_of_handles_and_events_alone(comm, gpu_kit):
    with mgs.Group(timeout=4200):
        mgs.Group(timeout=None).close()
        ours = mgs.Comm(comm).Dup()
        ours.Allreduce(MPI.IN_PLACE, gpu_kit.put(np.ones(4, "i4")))
        assert ours._comm_group.group
        with mgs.Group(timeout=60):
            assert process.timeout() == 4200
        ours.Free()


def test_a_copy_of_a_predefined_communicator_is_null_after_free():
    copy = mgs.Comm(MPI.COMM_WORLD)
    copy.free()
    assert not copy and MPI.COMM_WORLD


@pytest.mark.parametrize(
    "change",
    [{"data": (1, 2, 3)}, {"data": (1,)}, {"shape": (-1,)}, {"strides": (4,)}, {"typestr": "?"}, {"data": 0}],
)
def test_a_malformed_interface_raises_as_in_mpi4py(change, gpu_kit):
    x = gpu_kit.put(np.ones(4))
    malformed = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | change)
    with pytest.raises(Exception) as theirs:
        MPI.COMM_SELF.Sendrecv([malformed, None], 0, 0, None, MPI.PROC_NULL)
    with pytest.raises(theirs.type):
        mgs.Comm(MPI.COMM_SELF).Sendrecv([malformed, None], 0, 0, None, MPI.PROC_NULL)
