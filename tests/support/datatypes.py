"""Random nested datatypes. Equal generators give equal datatypes, on every rank."""

import contextlib

import numpy as np
from mpi4py import MPI

BASIC = (MPI.BYTE, MPI.SHORT, MPI.FLOAT, MPI.DOUBLE, MPI.C_DOUBLE_COMPLEX)
PAIRS = (MPI.SHORT_INT, MPI.DOUBLE_INT)
_ORDERS = (MPI.ORDER_C, MPI.ORDER_FORTRAN)


@contextlib.contextmanager
def random_datatype(rng, depth=3, leaves=BASIC):
    """Give a committed datatype. Its blocks come in any order and never overlap, so it can also receive.

    Its bytes lie between offset 0 and its extent, and it has some.
    """
    made = []
    try:
        yield _nested(rng, depth, leaves, made).Commit()
    finally:
        for each in made:
            each.Free()


def packed(datatype, count, memory, start=0):
    """Return what MPI makes of a message that begins at a byte of a NumPy array."""
    out = np.empty(count * datatype.size, np.uint8)
    shifted = datatype.Create_hindexed([count], [start])
    whole = shifted.Create_resized(0, memory.nbytes).Commit()
    whole.Pack(memory, out, 0, MPI.COMM_SELF)
    whole.Free()
    shifted.Free()
    return out


def _nested(rng, depth, leaves, made):
    def old():
        is_leaf = depth == 1 or rng.random() < 0.2
        return leaves[rng.integers(len(leaves))] if is_leaf else _nested(rng, depth - 1, leaves, made)

    made.append(datatype := _CONSTRUCTORS[rng.integers(len(_CONSTRUCTORS))](rng, old))
    low, length = datatype.Get_true_extent()
    if low < 0:
        made.append(datatype := datatype.Create_hindexed_block(1, [-low]))
    if datatype.lb or datatype.extent < max(low, 0) + length:
        made.append(datatype := datatype.Create_resized(0, max(low, 0) + length))
    return datatype


def _few(rng, least=1):
    return int(rng.integers(least, 4))


def _scattered(rng, widths):
    """Return where blocks of these widths begin: in order or not, and touching or not."""
    order = rng.permutation(len(widths)) if rng.random() < 0.5 else range(len(widths))
    starts, end, most_gap = [0] * len(widths), 0, _few(rng, 0)
    for index in order:
        starts[index] = end + int(rng.integers(most_gap + 1))
        end = starts[index] + widths[index]
    return starts


def _lengths(rng):
    return [_few(rng), *(_few(rng, 0) for _ in range(_few(rng, 0)))]


def _vector(rng, old):
    length, datatype, sign = _few(rng), old(), int(rng.choice([1, 1, -1]))
    stride = length + _few(rng, 0)
    if stride * datatype.extent == 1:  # Open MPI takes a stride of -1 byte for "none given"
        sign = 1
    if rng.random() < 0.5:
        return datatype.Create_vector(_few(rng), length, sign * stride)
    return datatype.Create_hvector(_few(rng), length, sign * (stride * datatype.extent + _few(rng, 0)))


def _indexed(rng, old):
    lengths, datatype = _lengths(rng), old()
    if rng.random() < 0.5:
        return datatype.Create_indexed(lengths, _scattered(rng, lengths))
    return datatype.Create_hindexed(lengths, _scattered(rng, [n * datatype.extent for n in lengths]))


def _indexed_block(rng, old):
    length, count, datatype = _few(rng), 1 + _few(rng), old()
    if rng.random() < 0.5:
        return datatype.Create_indexed_block(length, _scattered(rng, [length] * count))
    return datatype.Create_hindexed_block(length, _scattered(rng, [length * datatype.extent] * count))


def _struct(rng, old):
    lengths = _lengths(rng)
    fields = [old() for _ in lengths]
    widths = [n * each.extent for n, each in zip(lengths, fields, strict=True)]
    return MPI.Datatype.Create_struct(lengths, _scattered(rng, widths), fields)


def _subarray(rng, old):
    subsizes = [_few(rng) for _ in range(_few(rng))]
    starts = [int(rng.integers(2)) for _ in subsizes]
    sizes = [n + start + int(rng.integers(2)) for n, start in zip(subsizes, starts, strict=True)]
    return old().Create_subarray(sizes, subsizes, starts, _ORDERS[rng.integers(2)])


def _darray(rng, old):
    grid = [_few(rng), 2]
    sizes = [2 * ranks + int(rng.integers(2)) * (ranks - 1) for ranks in grid]
    kinds = [(MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_DFLT_DARG), (MPI.DISTRIBUTE_CYCLIC, 1), (MPI.DISTRIBUTE_CYCLIC, 2)]
    distributions, blocks = zip(*(kinds[rng.integers(3)] for _ in grid), strict=True)
    size = grid[0] * grid[1]
    arguments = size, int(rng.integers(size)), sizes, distributions, blocks, grid, _ORDERS[rng.integers(2)]
    return old().Create_darray(*arguments)


def _resized(rng, old):
    datatype = old()
    return datatype.Create_resized(0, datatype.extent + _few(rng, 0))


def _transposed(rng, old):
    """A matrix, column by column: elements interleave."""
    datatype, rows, columns = old(), 1 + _few(rng), 1 + _few(rng)
    column = datatype.Create_vector(rows, 1, columns)
    narrow = column.Create_resized(0, datatype.extent)
    matrix = narrow.Create_contiguous(columns)
    narrow.Free()
    column.Free()
    return matrix


_CONSTRUCTORS = (
    *(_vector, _indexed, _indexed_block, _struct, _subarray, _darray, _resized, _transposed),
    lambda rng, old: old().Create_contiguous(_few(rng)),
    lambda rng, old: old().Dup(),
)
