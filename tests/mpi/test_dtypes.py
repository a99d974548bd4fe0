"""Collectives that only copy take any dtype of a fixed size."""

import types

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from tests.support import reference

pytestmark = pytest.mark.once
PARTICLE = np.dtype([("position", "f8", 3), ("id", "i4"), ("kind", "u1")])
OPAQUE = {
    "records": PARTICLE,
    "dates": np.dtype("M8[s]"),
    "bytes": np.dtype("S3"),
    "text": np.dtype("U5"),
    "big-endian": np.dtype(">f8"),
    "float8": np.dtype(ml_dtypes.float8_e4m3fn),
}
COPYING = [name for name in reference.FIXED_SIZE if name not in reference.REDUCING]


def noise(seed, shape, dtype):
    return np.random.default_rng(seed).integers(0, 256, (*shape, dtype.itemsize), "u1")


def as_bytes(array):
    return np.frombuffer(array.tobytes(), "u1").reshape(*array.shape, array.itemsize)


def disguised(array, dtype):
    """Return a GPU array of bytes, of which the last axis is one element, as an unknown library's array."""
    interface = {**array.__cuda_array_interface__, "shape": array.shape[:-1], "strides": None}
    return types.SimpleNamespace(
        __cuda_array_interface__=interface | {"typestr": dtype.str, "descr": dtype.descr}, keep=array
    )


@pytest.mark.parametrize("dtype", OPAQUE.values(), ids=OPAQUE)
def test_the_bytes_arrive(group, dtype):
    for name in COPYING:
        for length, step in (5, 1), (5, 2), (9001, 1), (9001, 2):
            raw = [noise(rank, (group.size, length * step), dtype) for rank in range(group.size)]
            x = raw[group.rank].view(dtype)[:, ::step, 0]
            found = getattr(group, name)(x, **reference.options(name, root=group.size - 1))
            expected = reference.result(name, [each[:, ::step] for each in raw], group.rank, root=group.size - 1)
            assert found is expected is None or (found.dtype == dtype and np.array_equal(as_bytes(found), expected))


@pytest.mark.parametrize("scale", [1, 3000])
def test_particles_move_between_ranks(group, scale):
    def sent(source, target):
        return noise((source, target), (scale * ((source + 2 * target) % 3),), PARTICLE)

    parts = [sent(group.rank, target) for target in range(group.size)]
    found = group.alltoallv(np.concatenate(parts).view(PARTICLE)[:, 0], [len(part) for part in parts])
    assert found.dtype == PARTICLE
    assert np.array_equal(as_bytes(found), np.concatenate([sent(source, group.rank) for source in range(group.size)]))


@pytest.mark.parametrize("name", ["records", "dates", "bytes", "big-endian"])
def test_the_bytes_arrive_on_a_gpu(group, gpu_kit, name):
    dtype = OPAQUE[name]
    for length in 5, 9001:
        raw = [noise(rank, (length,), dtype) for rank in range(group.size)]
        out = gpu_kit.put(np.zeros_like(raw))
        group.allgather(disguised(gpu_kit.put(raw[group.rank]), dtype), out=disguised(out, dtype))
        assert np.array_equal(gpu_kit.get(out), raw)


@pytest.mark.worlds("host-2", "real-2", "real-mps-2")
def test_float8_tensors(group, world):
    torch = pytest.importorskip("torch")
    raw = [noise(rank, (3001,), np.dtype("u1"))[:, 0] for rank in range(group.size)]
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        x = torch.from_numpy(raw[group.rank]).to("cuda" if world.real else "cpu").view(dtype)
        for _ in range(3):
            for found in group.allgather(x), group.allgatherv(x).view(group.size, -1):
                assert (found.dtype, found.device) == (dtype, x.device)
                assert np.array_equal(found.view(torch.uint8).cpu().numpy(), raw)
        with pytest.raises(TypeError, match=r"float8.* is not supported"):
            group.allreduce(x)


def test_what_cannot_be_combined_or_copied_is_refused(group):
    for dtype in OPAQUE.values():
        with pytest.raises(TypeError, match="is not supported; use one of"):
            group.allreduce(np.zeros(3, dtype))
    for dtype in object, [("name", object)]:
        with pytest.raises(TypeError, match="not bytes of a fixed size"):
            group.bcast(np.zeros(3, dtype))


@pytest.mark.size(2)
@pytest.mark.parametrize("dtypes", [("M8[s]", "M8[ms]"), (">f8", "<f8"), ("i4,f4", "f4,i4")], ids="-".join)
def test_dtypes_of_one_size_must_still_match(group, dtypes):
    with pytest.raises(mgs.MismatchError, match="dtype is"):
        group.bcast(np.zeros(3, dtypes[bool(group.rank)]))


@pytest.mark.size(2)
@pytest.mark.parametrize("spelling", ["recarray", "aligned"])
def test_records_that_numpy_calls_equal_match(group, spelling):
    fields = [(spelling, "f8"), ("mass", "f8")]
    odd = np.ones(3, fields).view(np.recarray) if spelling == "recarray" else np.ones(3, np.dtype(fields, align=True))
    assert odd.dtype == np.dtype(fields)
    assert group.bcast(np.zeros(3, fields) if group.rank else odd).tolist() == [(1, 1)] * 3


def test_some_fields_of_records_in_another_order(group):
    found = group.bcast(np.full(3, group.rank + 1, PARTICLE)[["kind", "position"]])
    assert found["kind"].tolist() == [1] * 3 and (found["position"] == 1).all()


def test_a_masked_array_is_refused_with_the_remedy(group):
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    for _ in range(3):
        group.allreduce(masked.data, out=np.empty(2))
    for x, out in (masked, None), (masked.data, masked), ([masked], None):
        with pytest.raises(TypeError, match=r"masked.*x\.filled"):
            group.allreduce(x, out=out)


def test_comm_passes_masked_arrays_and_records_on_the_host_to_mpi(comm):
    x, out = np.ma.array([1.0, 2.0], mask=[False, True]), np.ma.zeros(2)
    mgs.Comm(comm).Allreduce(x, out)
    assert out.tolist() == [comm.size, 2 * comm.size]
    records = noise(comm.rank, (4,), PARTICLE).view(PARTICLE)
    mgs.Comm(comm).Bcast([records, MPI.BYTE])
    assert records.tobytes() == noise(0, (4,), PARTICLE).tobytes()


@pytest.mark.parametrize("name", ["records", "dates", "bytes", "big-endian"])
def test_comm_needs_a_datatype_for_such_elements_on_a_gpu(comm, gpu_kit, name):
    dtype, wrapped = OPAQUE[name], mgs.Comm(comm)
    raw = gpu_kit.put(noise(comm.rank, (4,), dtype))
    wrapped.Bcast([disguised(raw, dtype), MPI.BYTE])
    assert np.array_equal(gpu_kit.get(raw), noise(0, (4,), dtype))
    with pytest.raises(ValueError, match=r"cannot map|datatype"):
        wrapped.Allreduce(MPI.IN_PLACE, disguised(raw, dtype))
    assert np.array_equal(gpu_kit.get(raw), noise(0, (4,), dtype))
