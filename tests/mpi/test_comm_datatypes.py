"""Decoding datatypes, and packing them on the GPU, against MPI's own Pack."""

import time

import numpy as np
import pytest
from mpi4py import MPI

from mpigpushare.compat import strided, typemaps
from mpigpushare.kernels import copies
from tests.support import datatypes

pytestmark = [pytest.mark.size(1, 2), pytest.mark.once]


def offsets_by_mpi(datatype, count):
    """Return the offset of each byte of a message, in order."""
    low, length = datatype.Get_true_extent()
    reach = (count - 1) * datatype.extent
    low, length = low + min(reach, 0), length + abs(reach)
    planes = [(np.arange(length) >> shift).astype(np.uint8) for shift in (0, 8, 16)]
    digits = [datatypes.packed(datatype, count, plane, -low).astype(int) for plane in planes]
    return low + digits[0] + (digits[1] << 8) + (digits[2] << 16)


def offsets_of(message, nbytes):
    found = np.full(nbytes, -(1 << 40))
    for offset, position, width, axes in message:
        ends = np.arange(width)[:, None] + [offset, position]
        for length, *strides in axes:
            ends = (np.arange(length)[:, None, None] * strides + ends).reshape(-1, 2)
        assert (np.diff(ends[:, 1]) > 0).all()
        found[ends[:, 1]] = ends[:, 0]
    return found


def covered(rows):
    starts = [(each.offset + row * each.pitch, each.width) for each in rows for row in range(each.height)]
    return sorted(start + byte for start, width in starts for byte in range(width))


def check(datatype, count, short):
    typemap, expected = typemaps.of(datatype), offsets_by_mpi(datatype, count)
    np.testing.assert_array_equal(offsets_of(typemap.strided(count), len(expected)), expected)
    assert typemap.span(count) == (expected.min(), expected.max() + 1)
    assert covered(typemap.rows(count)) == sorted(set(expected))
    assert set(covered(typemap.first_bytes(short))) == set(expected[:short])
    middle, cut = expected[short // 3 : short], strided.window(typemap.strided(count), short // 3, short)
    np.testing.assert_array_equal(offsets_of(cut, len(middle)), middle)
    assert not typemap.plain or (expected == np.arange(len(expected))).all()


@pytest.mark.no_gpu
def test_random_datatypes_are_decoded_as_mpi_packs_them(monkeypatch):
    leaves = datatypes.BASIC + datatypes.PAIRS
    for leaf in leaves:
        check(leaf, 3, leaf.size + 1)
    monkeypatch.delattr(typemaps, "_asked")
    for seed in range(300):
        rng = np.random.default_rng(seed)
        with datatypes.random_datatype(rng, leaves=leaves) as datatype:
            count = int(rng.integers(1, 4))
            check(datatype, count, int(rng.integers(count * datatype.size)))


@pytest.mark.no_gpu
def test_long_lists_of_blocks_are_decoded_as_mpi_packs_them():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lengths, steps = (
            rng.integers(*bounds, 40).repeat(rng.multinomial(160, [1 / 40] * 40)) for bounds in [(0, 4), (-2, 6)]
        )
        datatype = MPI.INT.Create_indexed(lengths, steps.cumsum()).Commit()
        check(datatype, 2, datatype.size + 5)
        datatype.Free()
    regular = MPI.INT.Create_indexed_block(2, range(0, 5000, 5))
    assert typemaps.of(regular).element == ((0, 0, 8, ((1000, 20, 8),)),)
    regular.Free()


@pytest.mark.no_gpu
def test_mpi_is_asked_about_a_constructor_that_is_not_known(monkeypatch):
    monkeypatch.setattr(typemaps, "_CONSTRUCTORS", {"CONTIGUOUS": typemaps._CONSTRUCTORS["CONTIGUOUS"]})
    for seed in range(30):
        with datatypes.random_datatype(np.random.default_rng(seed)) as datatype:
            check(datatype, 2, datatype.size + 1)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda: MPI.INT.Create_vector(3, 2, 0),
        lambda: MPI.INT.Create_vector(3, 3, 2),
        lambda: MPI.BYTE.Create_vector(3, 1, -1),
        lambda: MPI.INT.Create_hindexed([1, 0, 2], [-12, 400, 8]),
        lambda: MPI.INT.Create_resized(8, -8),
    ],
    ids=["repeating", "overlapping", "backwards", "before its address", "negative extent"],
)
def test_datatypes_that_only_send(make):
    datatype = make().Commit()
    check(datatype, 2, 5)
    datatype.Free()


@pytest.mark.no_gpu
def test_decoding_takes_no_longer_for_a_huge_extent():
    began = time.process_time()
    record = MPI.Datatype.Create_struct([1, 2], [0, 8], [MPI.CHAR, MPI.DOUBLE])
    face = record.Create_subarray([1 << 14] * 3, [1 << 10, 1 << 10, 3], [1, 2, 3])
    assert len(typemaps.of(face).strided(1000)) == 2
    assert time.process_time() - began < 0.5
    face.Free()
    record.Free()


@pytest.mark.no_gpu
def test_a_typemap_follows_the_description_and_not_the_handle():
    found = []
    for stride in (2, 3, 2):
        column = MPI.DOUBLE.Create_vector(4, 1, stride).Commit()
        found.append(typemaps.of(column))
        column.Free()
    assert [each.element[0].axes for each in found[:2]] == [((4, 16, 8),), ((4, 24, 8),)]
    assert found[2] is found[0]


def copy_on_gpu(kit, gpu, message, buffer, packed, unpack):
    kit.synchronize()
    with gpu.current():
        copies.copier(gpu).step(strided.tasks(message, kit.address(buffer), kit.address(packed), unpack))(0)
    kit.synchronize()


def test_the_gpu_packs_and_unpacks_any_window_of_a_message(gpu_kit, gpu):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        with datatypes.random_datatype(rng) as datatype:
            message, offsets = typemaps.of(datatype).strided(2), offsets_by_mpi(datatype, 2)
        memory = rng.integers(1, 256, offsets.max() + 9, np.uint8)
        if seed % 2:
            start, stop = sorted(rng.integers(len(offsets) + 1, size=2).tolist())
            message, offsets = strided.window(message, start, stop), offsets[start:stop]
        packed, out = gpu_kit.put(np.zeros(len(offsets) + 1, np.uint8)), gpu_kit.put(np.zeros_like(memory))
        copy_on_gpu(gpu_kit, gpu, message, gpu_kit.put(memory), packed, False)
        np.testing.assert_array_equal(gpu_kit.get(packed), [*memory[offsets], 0])
        copy_on_gpu(gpu_kit, gpu, message, out, packed, True)
        np.testing.assert_array_equal(gpu_kit.get(out), memory * np.isin(np.arange(len(memory)), offsets))


def test_the_gpu_packs_more_blocks_than_fit_one_launch(gpu_kit, gpu):
    starts = np.random.default_rng(0).permutation(3000)[:2500]
    datatype = MPI.FLOAT.Create_indexed_block(1, starts)
    packed, message = gpu_kit.put(np.zeros(len(starts), "f4")), typemaps.of(datatype).strided(1)
    datatype.Free()
    copy_on_gpu(gpu_kit, gpu, message, gpu_kit.put(np.arange(3000, dtype="f4")), packed, False)
    np.testing.assert_array_equal(gpu_kit.get(packed), starts)
