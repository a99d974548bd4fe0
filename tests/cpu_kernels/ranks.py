"""The words through which ranks on a Machine meet, and their arrays."""

import functools

import numpy as np

from mpigpushare import kernels
from tests.support import reference

from .machine import address, until

_PAIR_WORDS = 4


class Ranks:
    """What a channel provides, for grids of `blocks`. All epochs begin at `epoch`."""

    def __init__(self, machine, size, blocks, epoch=0):
        self.size, self.blocks, self.capacity = size, blocks, blocks * kernels.THREADS
        self.abort, self.arrivals = machine.words(1), machine.array(np.zeros(1, np.uint64))
        self.stalled, self.progress = machine.words((size, size)), machine.words((size, 1))
        self.states = machine.words((size, blocks, 2), (epoch, 0))
        self.flags = machine.words((size, kernels.FLAG_BYTES // 4))
        self.counters = machine.words((size, 6))[:, :3]  # the rest is a time
        self.barriers = [address(machine.words((blocks, size), epoch)) for _ in range(size)]
        self._machine, self._epoch = machine, epoch

    @functools.cached_property
    def scratch(self):
        shape = 2, self.size, 2, self.capacity, _PAIR_WORDS
        return [self._machine.words(shape, self._epoch) for _ in range(self.size)]

    def sync(self, rank):
        return kernels.Sync(
            abort=address(self.abort),
            stalled=address(self.stalled[rank]),
            state=address(self.states[rank]),
            rank=rank,
            size=self.size,
            flags=address(self.flags),
            progress=address(self.progress[rank]),
            counters=address(self.counters[rank]),
            arrivals=address(self.arrivals),
        ).pack()

    def until_flag(self, rank, bits):
        return until(lambda: self.flags[rank, 0] & bits)

    def have_arrived(self, number):
        """Return how many ranks have arrived for a round that is not over."""
        count = int(self.arrivals[0]).bit_count()
        return self.size - count if number % 2 else count

    def release(self):
        """Do what the watchdog does."""
        self.abort[0] = 1
        self.flags[:, 0] = kernels.READY | kernels.DONE

    def are_at_rest(self):
        return not (self.counters.any() or self.arrivals.any())


class Sums:
    """Rounds of an allreduce in place, whose result is wrong if any element is reduced early, late or twice."""

    def __init__(self, machine, size, count, rounds=1, offset=0):
        self.inputs = [reference.inputs(size, [count], "float32", seed) for seed in range(rounds)]
        self.arrays = [machine.array(x, offset) for x in self.inputs[0]]

    def tasks(self, pieces):
        parts = zip(*(np.array_split(array, pieces) for array in self.arrays), strict=True)
        return [task(part, part) for part in parts]

    def rounds(self, rank):
        """Write the rank's input before each round, and check its result as soon as the stream has passed."""
        for number, inputs in enumerate(self.inputs):
            self.arrays[rank][:] = inputs[rank]
            yield number
            reference.assert_same_bits(self.arrays[rank], reference.reduce(inputs), f"rank {rank}, round {number}")

    def are_untouched(self):
        return np.array_equal(self.arrays, self.inputs[0])


def task(sources, targets):
    return sources[0].nbytes, [address(each) for each in sources], [address(each) for each in targets]
