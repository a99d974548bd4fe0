"""Tasks for copies.cu within one stretch of memory, and what NumPy makes of them."""

import math

import numpy as np

from mpigpushare.kernels import copies

UNITS = (1, 2, 4, 8, 16)
COUNTER_BYTES = 24  # of a Guard's `counters`, without any pair's


class Case:
    """Ends are made as (offset, layout). No two share a byte."""

    def __init__(self, seed=0):
        self.random, self.nbytes, self._copies = np.random.default_rng(seed), 0, []

    def place(self, nbytes, layout=(), misalignment=0):
        reaches = [(length - 1) * stride for length, stride in zip(layout[1::2], layout[2::2], strict=True)]
        start = -(-self.nbytes // 16) * 16 + 16 + misalignment
        self.nbytes = start + (layout[0] + sum(map(abs, reaches)) if layout else nbytes) + 16
        return start - sum(reach for reach in reaches if reach < 0), layout

    def add(self, nbytes, source=(), target=(), starts=(0, 0), pair=0, misalignments=(0, 0)):
        """Add a copy between two layouts."""
        ends = [
            self.place(start + nbytes, layout, misalignment)
            for layout, start, misalignment in zip((source, target), starts, misalignments, strict=True)
        ]
        self._copies.append((nbytes, *ends, starts, pair))
        return self

    def add_random(self, most_bytes, unit, pair=0):
        """Add a copy whose addresses, starts, runs and strides are multiples of a unit."""
        nbytes = int(self.random.choice([0, *self.random.integers(1, [40, most_bytes, most_bytes, most_bytes])]))
        starts = (unit * self.random.integers(0, 50, 2) * self.random.integers(0, 2, 2)).tolist()
        source, target = (self._layout(start + nbytes, unit, i == 0) for i, start in enumerate(starts))
        return self.add(nbytes, source, target, starts, pair, (unit * self.random.integers(0, 4, 2)).tolist())

    def _layout(self, nbytes, unit, may_repeat):
        if self.random.random() < 0.25:
            return ()
        run = unit * int(self.random.choice([1, 1, 2, 3, 7, 64, 1025]))
        lengths = self.random.choice([2, 3, 5, 8, 33], self.random.integers(0, 4)).tolist()
        while lengths and run * math.prod(lengths) > 2 * nbytes:
            lengths.pop()
        lengths.append(max(-(-nbytes // (run * math.prod(lengths))), 2))
        strides, reach = [0] * len(lengths), run
        for axis in self.random.permutation(len(lengths)):
            stride = reach + unit * int(self.random.integers(0, 3))
            strides[axis] = stride * int(self.random.choice([1, 1, -1, *[0] * may_repeat]))
            reach = stride * lengths[axis]
        return run, *(word for axis in zip(lengths, strides, strict=True) for word in axis)

    def content(self):
        return self.random.integers(0, 256, self.nbytes, np.uint8)

    def tasks(self, address):
        return [
            copies.task(nbytes, address + source[0], address + target[0], source[1], target[1], *starts, pair)
            for nbytes, source, target, starts, pair in self._copies
        ]

    def expected(self, content, pairs=()):
        """Return the content after the tasks of no pair, and those of some pairs."""
        result = content.copy()
        for nbytes, source, target, starts, pair in self._copies:
            if not pair or pair in pairs:
                result[_offsets(*target, starts[1], nbytes)] = content[_offsets(*source, starts[0], nbytes)]
        return result


def _offsets(offset, layout, start, nbytes):
    counted = np.arange(start, start + nbytes)
    if not layout:
        return offset + counted
    indices = np.unravel_index(counted, (*layout[1::2][::-1], layout[0]))
    return offset + sum(map(np.multiply, indices, (*layout[2::2][::-1], 1)))


def random_case(seed, tasks, most_bytes, units=UNITS):
    case = Case(seed)
    for number in range(tasks):
        case.add_random(most_bytes, units[number % len(units)])
    return case
