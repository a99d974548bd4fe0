"""Checks of copies.cu on a Machine. The tests run them on the true source, and on sources with planted faults."""

import types

import numpy as np

from mpigpushare.kernels import copies
from mpigpushare.kernels.copies import Guard, Pair
from tests.support import reference
from tests.support.copy_cases import COUNTER_BYTES, UNITS, Case, random_case

from .machine import address, until

_CLEAR_UNTIL = np.s_[4:6]  # of the counters


def copier(multiprocessors=2):
    return copies.Copier(types.SimpleNamespace(multiprocessors=multiprocessors, takes_long_arguments=False))


class Guarded:
    """The words of one rank's guard."""

    def __init__(self, machine, pairs=0):
        self.abort, self.clock = machine.words(1), machine.words(1)
        self.counters = machine.words(COUNTER_BYTES // 4 + pairs)
        self.guard = Guard(address(self.abort), address(self.counters), address(self.clock))

    def assert_ready(self):
        assert not np.delete(self.counters, _CLEAR_UNTIL).any()


def check_case(machine, case, multiprocessors=2):
    content = case.content()
    memory = machine.array(content)

    def stream():
        yield from machine.launch(copier(multiprocessors).step(case.tasks(address(memory))))

    machine.run(stream())
    reference.assert_same_bits(memory, case.expected(content))


def check_layouts(machine, units=UNITS, seeds=range(4), tasks=10):
    for seed in seeds:
        check_case(machine, random_case(seed, tasks, 12_000, units))


def check_wraps(machine):
    """Runs and axes of about a pass's length, and one of more than 32 bits."""
    case = Case().add(5000, (6, 2**33, 0, 3, 8), starts=(6 * 2**33 - 998, 0))
    case.add(100, (48, 4, 64), starts=(2, 0))  # only the start is not aligned
    for run in (2032, 2048, 2064, 4112):
        case.add(3 * run, (run, 4, -run - 16), (48, run // 16, 64), starts=(run - 16, 0))
    for length in (2047, 2049, 4099):
        case.add(3 * length, (1, length, -1, 3, length))
    check_case(machine, case, multiprocessors=1)


def check_clock(machine, nbytes=40_000, resident=None):
    """The clock is set only when all data is there."""
    rank, case = Guarded(machine), Case().add(nbytes).add(0).add(77)
    content = case.content()
    memory = machine.array(content)

    def stream():
        for tick in range(1, 31):
            yield from until(lambda: np.array_equal(memory, content))
            yield from machine.launch(copier().step(case.tasks(address(memory)), rank.guard, tick), resident)
            rank.assert_ready()

    def watcher():
        for tick in range(1, 31):
            yield from until(lambda tick=tick: rank.clock[0] == tick)
            reference.assert_same_bits(memory, case.expected(content))
            memory[:] = content

    machine.run(stream(), watcher())


def check_one_side(machine, nbytes=20_000, aborted=False, idle_pairs=0):
    """A rank is first at one pair and second at another, and a third has no count."""
    first, second, always = range(idle_pairs, idle_pairs + 3)
    rank, case = Guarded(machine, idle_pairs + 3), Case().add(33)
    for pair in (first, second, always):
        case.add(nbytes, pair=pair + 1)
    content = case.content()
    memory, flags, arrivals = machine.array(content), machine.words((always + 1, 2), 9), machine.words((always, 1))
    arrivals[second], rank.abort[0] = 2**32 - 1, aborted
    counts, expected = [*map(address, arrivals), 0], flags.copy()
    pairs = [
        Pair(address(own), count, address(own), address(own[1:])) for own, count in zip(flags, counts, strict=True)
    ]

    def stream():
        yield from machine.launch(copier().step(case.tasks(address(memory)), rank.guard, 5, pairs))

    machine.run(stream())
    rank.assert_ready()
    if not aborted:
        expected[:second, 0], expected[second:] = 0, 1
    reference.assert_same_bits(memory, content if aborted else case.expected(content, (second + 1, always + 1)))
    reference.assert_same_bits(flags, expected)
    assert arrivals[first:].ravel().tolist() == ([0, 2**32 - 1] if aborted else [1, 0])
    assert bool(rank.clock[0]) != aborted


def check_ring(machine, count=5000, size=3, rounds=4):
    """Each rank sends to the next, round after round, and reuses its arrays as soon as its flags are set."""
    sent, received = machine.words((size, count)), machine.words((size, count))
    flags, arrivals = machine.words((size, 2, 1)), machine.words((size, 1))  # by sender; its flag is the second

    def stream(rank):
        own, senders = Guarded(machine, 2), ((rank - 1) % size, rank)
        tasks, pairs = [], []
        for side, sender in enumerate(senders):
            ends = address(sent[sender]), address(received[(sender + 1) % size])
            tasks.append(copies.task(4 * count, *ends, pair=side + 1))
            pairs.append(Pair(address(flags[sender, side]), address(arrivals[sender]), *map(address, flags[sender])))
        step = copier().step(tasks, own.guard, 0, pairs)
        for number in range(1, rounds + 1):
            sent[rank] = 100 * number + rank
            yield from machine.launch(step)
            own.assert_ready()
            yield from until(lambda: flags[senders[0], 0, 0] and flags[rank, 1, 0])
            assert (received[rank] == 100 * number + senders[0]).all()
            sent[rank] = received[rank] = 0
            yield

    machine.run(*map(stream, range(size)))
