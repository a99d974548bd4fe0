"""Bad and mismatched calls raise on every rank, write nothing, and leave the Group usable."""

import array
import types

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support import reference
from tests.support.reference import assert_same_bits

pytestmark = pytest.mark.once


def assert_still_works(group, kit):
    assert kit.get(group.allreduce(kit.put(np.ones(3, "i4")))).tolist() == [group.size] * 3


def assert_refused(group, call, error, match):
    """The last rank makes a bad call."""
    culprit = group.size - 1
    if group.rank == culprit:
        with pytest.raises(error, match=match):
            call()
    else:
        with pytest.raises(mgs.PeerFailedError, match=f"rank {culprit} .*{error.__name__}.*{match}"):
            group.allreduce(np.ones(4, "f4"))


MISMATCHES = {
    "shape": (lambda g, k, x: g.allreduce(x[:3], out=x[:3]), r"shape is \(4,\) on rank.*\(3,\) on rank"),
    "dtype": (lambda g, k, x: g.allreduce(k.put(np.ones(4, "i4"))), "dtype is float32 on rank.*int32 on rank"),
    "op": (lambda g, k, x: g.allreduce(x, out=x, op="max"), "op is sum on rank.*max on rank"),
    "collective": (lambda g, k, x: g.scan(x, out=x), "allreduce on rank.*scan on rank"),
    "barrier": (lambda g, k, x: g.barrier(), "allreduce on rank.*barrier on rank"),
    "plan": (lambda g, k, x: g.plan("allreduce", x, out=x), r"allreduce on rank.*plan\('allreduce'\) on rank"),
}


@pytest.mark.size(2)
@pytest.mark.parametrize("what", MISMATCHES)
def test_a_mismatch_shows_who_differs_in_what(group, kit, what):
    (odd_call, message), x = MISMATCHES[what], kit.put(np.ones(4, "f4"))
    for _ in range(3):  # so that the usual call is a cached one
        group.allreduce(x, out=x, op="sum")
    kit.write(x, 7)
    with pytest.raises(mgs.MismatchError, match=f"{message} {group.size - 1}"):
        odd_call(group, kit, x) if group.rank == group.size - 1 else group.allreduce(x, out=x)
    assert kit.get(x).tolist() == [7] * 4
    assert_still_works(group, kit)


@pytest.mark.size(2)
def test_roots_must_match(group, kit):
    with pytest.raises(mgs.MismatchError, match=r"root is 0 on rank 0, 1 on rank"):
        group.bcast(kit.put(np.ones(4)), root=min(group.rank, 1))


BAD_CALLS = {
    "not an array": (lambda g, k, x: g.scan([1.0]), TypeError, "this list is not an array.*bcast take a list"),
    "in a list": (lambda g, k, x: g.allreduce([x, 1.0]), TypeError, "array 1 of the list: this float is not an array"),
    "None": (lambda g, k, x: g.allreduce(None), TypeError, "NoneType is not an array.*Every rank passes"),
    "dtype": (lambda g, k, x: g.allreduce(np.array(["a"])), TypeError, "not supported"),
    "byte order": (lambda g, k, x: g.allreduce(np.ones(4, ">f4")), TypeError, "byte order"),
    "op": (lambda g, k, x: g.allreduce(x, op="add"), ValueError, "op must be one of"),
    "op type": (lambda g, k, x: g.allreduce(x, op=[]), TypeError, "op must be a name"),
    "op None": (lambda g, k, x: g.allreduce(x, op=None), TypeError, "op must be a name"),
    "bits of floats": (lambda g, k, x: g.allreduce(x, op="bxor"), TypeError, "not defined for float32"),
    "avg of integers": (lambda g, k, x: g.allreduce(np.ones(4, int), op="avg"), TypeError, "not defined for int64"),
    "root": (lambda g, k, x: g.bcast(x, root=g.size), ValueError, "root must be a rank from 0"),
    "root type": (lambda g, k, x: g.bcast(x, root=0.0), TypeError, "root must be a rank"),
    "leading axis": (lambda g, k, x: g.alltoall(k.put(np.ones(g.size + 1))), ValueError, "leading axis"),
    "out shape": (lambda g, k, x: g.allreduce(x, out=x[:2]), ValueError, r"out must have shape \(4,\)"),
    "out dtype": (lambda g, k, x: g.allreduce(x, out=k.put(np.ones(4))), TypeError, "float32, not float64"),
    "stream": (lambda g, k, x: g.allreduce(x, stream="fast"), TypeError, "stream must be"),
    "counts of floats": (lambda g, k, x: g.alltoallv(x, np.ones(g.size)), TypeError, "counts must be .* integers"),
    "counts": (lambda g, k, x: g.alltoallv(x, [5] * g.size), ValueError, "add up to x's 4 rows"),
    "no axis": (lambda g, k, x: g.allgatherv(np.float32(1)), ValueError, "at least one axis"),
    "plan": (lambda g, k, x: g.plan("allgatherv", x), ValueError, "a plan can be made for"),
    "self-overlap": (
        lambda g, k, x: g.allreduce(x, out=np.lib.stride_tricks.as_strided(np.ones(4, "f4"), (4,), (0,))),
        ValueError,
        "share memory",
    ),
}


@pytest.mark.parametrize("what", BAD_CALLS)
def test_a_bad_argument_is_named_on_every_rank(group, kit, what):
    (call, error, message), x = BAD_CALLS[what], kit.put(np.ones(4, "f4"))
    assert_refused(group, lambda: call(group, kit, x), error, message)
    assert kit.get(x).tolist() == [1] * 4
    assert_still_works(group, kit)


def test_a_read_only_array_is_an_input_only(group):
    x = np.ones(4, "f4")
    group.allreduce(x, out=x)
    x.flags.writeable = False
    assert group.allreduce(x).tolist() == [group.size**2] * 4
    assert_refused(group, lambda: group.allreduce(x, out=x), ValueError, "out cannot be written")


def test_tensors_that_autograd_or_a_lazy_bit_guard_are_inputs_only(group, kit):
    x = kit.put(np.full(4, 1 + 2j, "c8"))
    assert kit.get(group.allreduce(x)).tolist() == [group.size * (1 + 2j)] * 4
    if kit.name.startswith("torch"):
        for guarded, value in ((x.conj(), 1 - 2j), (x.clone().requires_grad_(), 1 + 2j)):
            assert kit.get(group.allreduce(guarded)).tolist() == [group.size * value] * 4
            assert_refused(group, lambda g=guarded: group.allreduce(x, out=g), ValueError, "out cannot be written")
        assert_refused(group, lambda: group.allreduce(x.to_sparse()), TypeError, "only dense tensors")


def test_host_protocols(group):
    values = np.arange(6, dtype="i4")
    interface = types.SimpleNamespace(__array_interface__=values.__array_interface__)
    capsules = types.SimpleNamespace(__dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__)
    for x in (array.array("i", values), memoryview(values), interface, capsules):
        assert_same_bits(group.allreduce(x), values * group.size)
    assert group.allreduce(np.float64(2)) == 2 * group.size
    out = bytearray(3)
    assert group.allreduce(bytes([0, 1, 2]), out=out, op="max") is out
    assert out == bytes([0, 1, 2])


def test_elements_that_are_not_aligned(group):
    arrays = reference.inputs(group.size, [20_001], "i8")
    x, out = (np.zeros(8 * 20_001 + 8, "u1")[skip:][: 8 * 20_001].view("i8") for skip in (3, group.rank % 2))
    x[:] = arrays[group.rank]
    assert_same_bits(group.allreduce(x, out=out), reference.reduce(arrays))
    assert_same_bits(group.allreduce(x[:9], out=x[:9]), reference.reduce(arrays)[:9])


def test_gpu_protocols_order_the_producers_stream(group, gpu_kit):
    kit, side = gpu_kit, gpu_kit.new_stream()
    x, out = kit.put(np.zeros(5, "i4")), kit.put(np.zeros(5, "i4"))
    kit.synchronize()
    with kit.use(side):
        handle = kit.current_stream()
        kit.delay(0.03)
        kit.write(x, 1)
    interface = types.SimpleNamespace(__cuda_array_interface__={**x.__cuda_array_interface__, "stream": handle})
    group.allreduce(interface, out=out, stream=kit.current_stream())
    assert kit.get(out).tolist() == [group.size] * 5
    found = group.allreduce(types.SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__))
    assert isinstance(found, mgs.SharedArray)
    assert kit.get(kit.wrap(found)).tolist() == [group.size] * 5


@pytest.mark.real
def test_numba_arrays(group):
    cuda = pytest.importorskip("numba.cuda")
    arrays, stream = reference.inputs(group.size, [100_003], "f4"), cuda.stream()
    for options in ({}, {"stream": stream}):
        x = cuda.to_device(arrays[group.rank], **options)
        for _ in range(3):
            found = group.allreduce(x)
            assert isinstance(found, cuda.devicearray.DeviceNDArray)
            host = found.copy_to_host(**options)
            cuda.synchronize()
            assert_same_bits(host, reference.reduce(arrays))
        assert_same_bits(group.allreduce(x, out=x).copy_to_host(), reference.reduce(arrays))


@pytest.mark.real
def test_jax_arrays_are_inputs_only(group, world, jax):
    for dtype in ("f4", reference.BFLOAT16):
        arrays = reference.inputs(group.size, [100_003], dtype, exact=world.nodes > 1)
        for device in (jax.devices()[0], jax.devices("cpu")[0]):
            x = jax.device_put(arrays[group.rank], device)
            found = group.allreduce(x)
            assert isinstance(found, jax.Array)
            assert found.device == device
            assert_same_bits(found, reference.reduce(arrays))
            assert_refused(group, lambda x=x: group.allreduce(x, out=x), ValueError, "out cannot be written")
