"""group.empty, and the protocols of a SharedArray."""

import copy
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest

import mpigpushare as mgs
from tests.support.sharing import MEMORIES, settle, view

pytestmark = [pytest.mark.size(1, 2), pytest.mark.once]


def test_the_default_memory_and_the_attributes(group):
    shared = group.empty([2, np.int64(3)], np.float16)
    assert isinstance(shared, mgs.SharedArray)
    assert (shared.shape, shared.dtype, shared.nbytes, shared.owner) == ((2, 3), np.float16, 12, group.device)
    assert shared.ptr % 256 == 0
    assert repr(shared) == f"<SharedArray float16[2, 3] in {group.device or 'host memory'}>"


@pytest.mark.parametrize("shape", [(), 0, (3, 0), 5])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "complex64"])
def test_a_view_is_the_memory_itself(group, kit, shape, dtype):
    shared = group.empty(shape, dtype, memory="device" if kit.on_gpu else "host")
    x = kit.wrap(shared)
    assert not shared.nbytes or kit.address(x) == shared.ptr
    kit.write(x, kit.put(np.ones(shape, dtype)))
    seen = kit.get(kit.wrap(shared))
    assert seen.dtype == dtype
    assert np.array_equal(seen, np.ones(shape, dtype))


def test_bfloat16_travels_by_dlpack(group, kit):
    shared = group.empty(3, "bfloat16", memory="device" if kit.on_gpu else "host")
    assert shared.dtype == ml_dtypes.bfloat16
    x = np.asarray(shared).view(shared.dtype) if kit.name == "numpy" else kit.wrap(shared)
    assert str(x.dtype).endswith("bfloat16")


@pytest.mark.parametrize("memory", MEMORIES)
def test_each_kind_has_its_interfaces(group, gpu, memory):
    shared = group.empty((2, 3), "int32", memory=memory)
    interface = shared.__cuda_array_interface__
    assert [interface[key] for key in ("version", "shape", "strides", "typestr")] == [3, (2, 3), None, "<i4"]
    assert hasattr(shared, "__array_interface__") == (memory == "host")
    if memory == "host":
        assert shared.__dlpack_device__() == (1, 0)
        assert np.from_dlpack(shared).ctypes.data == np.asarray(shared).ctypes.data == shared.ptr
        assert shared.__array__().ctypes.data == shared.ptr != shared.__array__(copy=True).ctypes.data
    else:
        assert interface["data"] == (shared.ptr, False)
        with pytest.raises(TypeError, match="GPU memory; wrap it with CuPy"):
            np.asarray(shared)


@pytest.mark.no_gpu
def test_without_a_gpu_there_is_only_host_memory(group):
    assert not hasattr(group.empty(1, "int8"), "__cuda_array_interface__")
    for memory in ("device", "vmm"):
        with pytest.raises(mgs.CudaError, match=f"rank {group.rank} on .* has no GPU"):
            group.empty(1, "int8", memory=memory)


def test_it_is_never_copied(group):
    shared = group.empty(1, "int8")
    for options in ({"copy": True}, {"dl_device": (2, 99)}):
        with pytest.raises(BufferError, match="in place"):
            shared.__dlpack__(**options)
    for duplicate in (pickle.dumps, copy.copy):
        with pytest.raises(TypeError, match=r"group\.export"):
            duplicate(shared)


def test_a_view_keeps_the_memory(group, kit):
    for memory in MEMORIES if kit.on_gpu else ["host"]:
        shared = group.empty(4, "int32", memory=memory)
        alive, x = weakref.ref(shared._memory), view(kit, shared)[1:]
        del shared
        group.trim()
        kit.write(x, 7)
        assert kit.get(x).tolist() == [7] * 3
        assert alive()
        del x
        settle(group)
        assert alive() is None


@pytest.mark.parametrize(
    ("shape", "dtype", "memory", "error", "message"),
    [
        (-1, "int8", None, ValueError, "none negative"),
        ((1,) * 65, "int8", None, ValueError, "at most 64"),
        (1.5, "int8", None, TypeError, "integer"),
        (1, object, None, TypeError, "not supported"),
        (1, "U", None, TypeError, "fixed size"),
        (1, "int8", "managed", ValueError, "'device', 'vmm' or 'host'"),
        ((1 << 40, 1 << 40), "int8", None, ValueError, "too large"),
        (1 << 50, "int8", "host", MemoryError, "more than this node has"),
    ],
)
def test_bad_arguments(group, shape, dtype, memory, error, message):
    with pytest.raises(error, match=message):
        group.empty(shape, dtype, memory=memory)


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["device", "vmm"])
def test_more_than_the_gpu_has(group, memory):
    with pytest.raises(mgs.CudaError, match=rf"rank {group.rank} cannot allocate .* bytes of {memory} memory"):
        group.empty(1 << 40, "int8", memory=memory)
    assert group.empty(1, "int8", memory=memory).owner == group.device


def test_host_memory_that_cannot_be_pinned_serves_the_cpu_and_says_why(group, sim):
    with sim.changed(register_refused=True):
        shared = group.empty(3, "int32", memory="host")
        np.asarray(shared)[:] = group.rank
        with group.share(shared) as table:
            assert [np.asarray(entry)[0] for entry in table] == list(range(group.size))
            with pytest.raises(AttributeError, match=r"serves only the CPU.*NOT_SUPPORTED.*locked memory"):
                _ = shared.__cuda_array_interface__
            with pytest.raises(mgs.CudaError, match="refused to pin"):
                table.pointers()
