"""Random nested datatypes, and the buffers of a random MPI program."""

import numpy as np
from mpi4py import MPI

_MARGIN = 32  # bytes on each side of a message, which must stay as they are
_RUNS = (48, 3584, 40_000)  # bytes of a long element
# None has 16 bytes: Open MPI 5.0 miscopies those at a stride of 24.
_PREDEFINED = (MPI.BYTE, MPI.SHORT, MPI.INT, MPI.FLOAT, MPI.DOUBLE, MPI.C_FLOAT_COMPLEX)


def divisor(rng, n):
    return rng.choice([each for each in range(1, n + 1) if not n % each]) if n else 1


def scattered(rng, lengths):
    """Return the starts of blocks that do not overlap: in order and dense, or shuffled and with gaps."""
    order, is_dense, starts, end = list(range(len(lengths))), rng.random() < 0.3, [0] * len(lengths), 0
    if not is_dense:
        rng.shuffle(order)
    for index in order:
        starts[index] = end + (0 if is_dense else rng.randrange(3))
        end = starts[index] + lengths[index]
    return starts


class Datatypes:
    """Makes datatypes whose entries do not overlap and lie within their extent, so that they can receive."""

    def __init__(self):
        self._made = []

    def free(self):
        while self._made:
            self._made.pop().Free()

    def element(self, rng, may_be_large=True):
        """Return what both sides of a message count in."""
        base = rng.choice(_PREDEFINED)
        kind = rng.choices(("plain", "record", "run"), (5, 1, 3))[0]
        if kind == "record":
            record = self._keep(MPI.Datatype.Create_struct([1, 3, 1], [0, 16, 24], [base, MPI.SHORT, MPI.INT]))
            return self._keep(record.Create_resized(0, 32))
        if kind == "run":
            return self._keep(base.Create_contiguous(rng.choice(_RUNS[: 2 + may_be_large]) // base.size))
        return base

    def message(self, rng, element, n):
        """Return a count and a datatype that make `n` elements."""
        if rng.random() < 0.3:
            return n, element
        count = divisor(rng, n)
        if n and rng.random() < 0.15:  # the columns of a matrix, whose extents interleave
            column = self._keep(element.Create_vector(n // count, 1, count))
            return count, self._keep(column.Create_resized(0, element.extent))
        return (count, self.nested(rng, element, n // count)) if n else (0, self.nested(rng, element, 2))

    def nested(self, rng, element, n, depth=3):
        """Return a datatype of `n` elements."""
        if not depth or rng.random() < 0.1:
            return element if n == 1 else self._keep(element.Create_contiguous(n))
        copies = divisor(rng, n)
        inner = self.nested(rng, element, n // copies, rng.randrange(depth))
        rows, extent = divisor(rng, copies), inner.extent
        length = copies // rows
        cuts = [0, *sorted(rng.randrange(copies + 1) for _ in range(rng.randrange(4))), copies]
        lengths = np.diff(cuts).tolist()
        stride = (length + rng.randrange(3)) * rng.choice((1, 1, 1, -1))
        match rng.randrange(11):
            case 0:  # Open MPI takes a stride of -1 byte to mean the extent
                made = inner.Create_vector(rows, length, stride if stride * extent != -1 else -2)
            case 1:
                made = inner.Create_hvector(rows, length, abs(stride) * extent + rng.choice((0, 1, 8)))
            case 2:
                made = inner.Create_indexed(lengths, scattered(rng, lengths))
            case 3:
                shift = rng.choice((0, -16, 24))
                made = inner.Create_hindexed(lengths, [shift + start * extent for start in scattered(rng, lengths)])
            case 4:
                made = inner.Create_indexed_block(length, scattered(rng, [length] * rows))
            case 5:
                made = inner.Create_hindexed_block(length, [each * extent for each in scattered(rng, [length] * rows)])
            case 6 | 7:
                planes = divisor(rng, rows)
                subsizes = [planes, rows // planes, length]
                sizes = [each + rng.randrange(2) for each in subsizes]
                starts = [rng.randint(0, size - each) for size, each in zip(sizes, subsizes, strict=True)]
                whole = self._keep(self._keep(inner.Create_hindexed_block(1, [-inner.lb])).Create_resized(0, extent))
                made = whole.Create_subarray(sizes, subsizes, starts, rng.choice((MPI.ORDER_C, MPI.ORDER_F)))
            case 8:
                parts = [self.nested(rng, element, each * n // copies, depth - 1) for each in lengths if each]
                starts = scattered(rng, [each.extent for each in parts])
                offsets = [start - each.lb for start, each in zip(starts, parts, strict=True)]
                made = MPI.Datatype.Create_struct([1] * len(parts), offsets, parts)
            case 9:
                made = self._keep(inner.Create_contiguous(copies))
                made = made.Create_resized(made.lb - rng.choice((0, 8)), made.extent + rng.choice((8, 24)))
            case _:
                made = self._keep(inner.Create_contiguous(copies)).Dup()
        low, span = self._keep(made).Get_true_extent()
        is_within = made.lb <= low and low + span <= made.ub
        return made if is_within else self._keep(made.Create_resized(low, span))

    def _keep(self, datatype):
        self._made.append(datatype.Commit())
        return datatype


class Buffer:
    """Random bytes around blocks of (offset in bytes, count, datatype), in an array of a kit."""

    def __init__(self, kit, rng, blocks, is_bare=False, values=None):
        self.kit, self._random, self._values, ends = kit, np.random.default_rng(rng.getrandbits(32)), values, [0]
        for offset, count, datatype in blocks:
            low, span = datatype.Get_true_extent()
            ends += [offset + low, offset + low + span + (count - 1) * datatype.extent] * bool(count)
        self.start = _MARGIN - min(ends) // _MARGIN * _MARGIN
        self._nbytes = self.start + -(-max(ends) // _MARGIN) * _MARGIN + _MARGIN
        self._base = kit.put(self._content())
        self.array = self._base[self.start :]
        if is_bare:
            self.array = MPI.buffer.fromaddress(kit.address(self.array), 0)

    def refill(self, late=False):
        """Queue a write of other bytes, perhaps behind a slow kernel."""
        content = self.kit.put(self._content())
        if late and self.kit.on_gpu:
            self.kit.delay(0.002)
        self.kit.write(self._base, content)

    def read(self):
        return self.kit.get(self._base)

    def _content(self):
        if self._values is None:
            return np.frombuffer(bytearray(self._random.bytes(self._nbytes)), np.uint8)
        # Small whole numbers, so that the order of a reduction does not show.
        count = self._nbytes // self._values.itemsize
        return self._random.integers(0, 2 if self._values.kind == "b" else 4, count).astype(self._values).view(np.uint8)
