"""What steps are made of, and the code of those of collectives. Each begins with a kernel that doubles x.

A step is one closure that calls the library and the contender directly. A peer has the methods of a
Group, so it runs the same closure. Whatever can be worked out beforehand is.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import reference, steps
from .cases import Case
from .reference import Array, Stretch
from .rig import Rig, TimedCall, UnavailableError, nothing

FLOAT = np.dtype(np.float32)
WARM_UP_CALLS = 4  # an ordinary array may be mapped only once it has come back
_MOST_TURNS = 4096  # sets of counts
_MOST_SHORTFALL = 1024  # of a count
_MOST_PICKED = 1 << 18  # elements of one pattern, which must fit the checker's window

#: Given a step's result and every rank's doubled pattern: what must lie at which address.
Expectation = Callable[[Any, Sequence[Array]], Iterator[tuple[int, Stretch]]]


@dataclass
class Workload:
    call: TimedCall
    expected: Expectation
    distinct: int | None = None  # how many calls differ, if they are meant to
    total: int | None = None  # if the figure is the mean of just so many calls, with no warm-up
    before_check: TimedCall = nothing


class Setting:
    """What a step is made of: a contender, an input, and a stack for what must be undone."""

    def __init__(self, rig: Rig, case: Case, contender: Any, stack: contextlib.ExitStack) -> None:
        self.rig, self.case, self.contender, self.stack = rig, case, contender, stack
        self.module = importlib.import_module(rig.library.name)
        self.multiply, self.address = self.module.multiply, rig.library.address
        self.stream = rig.library.stream if rig.gpu else None
        self.neighbours = (rig.rank - 1) % case.ranks, (rig.rank + 1) % case.ranks
        self.x = self.empty(case.count)

    def empty(self, count: int) -> Any:
        return self.rig.library.empty((count,), FLOAT)

    def total(self, inputs: Sequence[Array]) -> Array:
        return reference.reduce(self.case, inputs, self.rig.node_of)

    def summed(self, result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        yield self.address(result), Stretch(self.total(inputs), len(result))

    def picked(self, array: Any, pattern: Array, indices: Array) -> Iterator[tuple[int, Stretch]]:
        """Give what a contiguous array holds if it is some elements of an input that repeats the pattern."""
        values = pattern[indices.ravel() % len(pattern)]
        for start in range(0, len(values), _MOST_PICKED):
            part = values[start : start + _MOST_PICKED]
            yield self.address(array) + start * FLOAT.itemsize, Stretch(part, len(part))


def new_lengths(count: int) -> range:
    """Return lengths that fall from just below `count` to three quarters of it."""
    return range(count - 1, count - 1 - count // 4, -1)


def new_counts(each: int, ranks: int) -> Array:
    """Return counts a little below `each`, by turn, sender and receiver. No sender has the same row twice."""
    spread = min(each // 4, _MOST_SHORTFALL)
    turn, sender, receiver = np.ogrid[: min(spread ** min(ranks, 2), _MOST_TURNS), :ranks, :ranks]
    # Neighbouring receivers spell the turn as two digits in base `spread`.
    counts: Array = each - 1 - (turn + receiver % 2 * (turn // spread) + sender + 2 * receiver) % spread
    return counts


def _compute(setting: Setting) -> Workload:
    x, t, multiply = setting.x, setting.empty(setting.case.count), setting.multiply

    def step() -> Any:
        return multiply(x, 2, out=t)

    def expected(result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        yield setting.address(result), Stretch(inputs[setting.rig.rank], len(result))

    return Workload(step, expected)


def _repeated(setting: Setting) -> Workload:
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, allreduce = setting.multiply, setting.contender.allreduce

    def step() -> Any:
        multiply(x, 2, out=t)
        return allreduce(t, out=t)

    return Workload(step, setting.summed)


def _started(setting: Setting) -> Workload:
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, start = setting.multiply, setting.contender.start

    def step() -> Any:
        multiply(x, 2, out=t)
        return start("allreduce", t, out=t).wait()

    return Workload(step, setting.summed)


def _new_length(setting: Setting) -> Workload:
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, allreduce = setting.multiply, setting.contender.allreduce
    lengths = new_lengths(setting.case.count)
    following = itertools.cycle(lengths)

    def step() -> Any:
        multiply(x, 2, out=t)
        part = t[: next(following)]
        return allreduce(part, out=part)

    return Workload(step, setting.summed, distinct=len(lengths))


def _temporary(setting: Setting) -> Workload:
    x, allreduce = setting.x, setting.contender.allreduce

    def step() -> Any:
        t = x * 2
        return allreduce(t, out=t)

    return Workload(step, setting.summed)


def _allocator(setting: Setting) -> Workload:
    if setting.rig.library.name != "cupy":
        raise UnavailableError("it needs CuPy arrays")
    import cupy

    cupy.cuda.set_allocator(importlib.import_module("mpigpushare").cupy_allocator)
    setting.stack.callback(cupy.cuda.set_allocator, cupy.get_default_memory_pool().malloc)
    return _temporary(setting)


def _new_result(setting: Setting) -> Workload:
    x, allreduce = setting.x, setting.contender.allreduce

    def step() -> Any:
        return allreduce(x * 2)

    return Workload(step, setting.summed)


def _alltoallv(setting: Setting, *, varying: bool) -> Workload:
    rank, ranks = setting.rig.rank, setting.case.ranks
    each = setting.case.count // ranks
    x, t, out = setting.x[: each * ranks], setting.empty(each * ranks), setting.empty(each * ranks)
    multiply, alltoallv = setting.multiply, setting.contender.alltoallv
    matrices = new_counts(each, ranks) if varying else np.full((1, ranks, ranks), each)
    rows, columns = matrices[:, rank], matrices[:, :, rank]
    turns = list(zip(rows.tolist(), rows.sum(axis=1).tolist(), columns.sum(axis=1).tolist(), strict=True))
    following, fixed = itertools.cycle(turns), turns[0][0]

    def with_same_counts() -> Any:
        multiply(x, 2, out=t)
        return alltoallv(t, fixed, out=out)

    def with_new_counts() -> Any:
        multiply(x, 2, out=t)
        counts, sent, received = next(following)
        return alltoallv(t[:sent], counts, out=out[:received])

    def expected(result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        address = setting.address(result)
        for pattern, counts in zip(inputs, matrices[turns.index(next(following)) - 1].tolist(), strict=True):
            yield address, Stretch(reference.starting_at(pattern, sum(counts[:rank])), counts[rank])
            address += counts[rank] * FLOAT.itemsize

    if varying:
        return Workload(with_new_counts, expected, distinct=len(turns))
    return Workload(with_same_counts, expected)


def _many(setting: Setting, *, joined: bool, planned: bool) -> Workload:
    """Reduce separate arrays, or one of their size. The kernel makes only the first, so that both have the same."""
    length, multiply = setting.case.count // steps.ARRAYS, setting.multiply
    starts = range(0, steps.ARRAYS * length, length)
    if joined:
        operand = setting.empty(steps.ARRAYS * length)
        arrays = [operand[start : start + length] for start in starts]
    else:
        operand = arrays = [setting.empty(length) for _ in starts]

    def fill(factor: int) -> None:
        for start, array in zip(starts, arrays, strict=True):
            multiply(setting.x[start : start + length], factor, out=array)

    def expected(result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        total = setting.total(inputs)
        for start, array in zip(starts, arrays, strict=True):
            yield setting.address(array), Stretch(reference.starting_at(total, start), length)

    fill(0)  # anything else would overflow, being summed in place again and again
    x, first, allreduce = setting.x[:length], arrays[0], setting.contender.allreduce
    if planned:
        plan = setting.stack.enter_context(setting.contender.plan("allreduce", operand, out=operand))
        stream = setting.stream

    def ordinary() -> Any:
        multiply(x, 2, out=first)
        return allreduce(operand, out=operand)

    def by_plan() -> Any:
        multiply(x, 2, out=first)
        return plan(stream)

    return Workload(by_plan if planned else ordinary, expected, before_check=functools.partial(fill, 2))


def _dropped_results(setting: Setting) -> Workload:
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, allreduce = setting.multiply, setting.contender.allreduce

    def step() -> Any:
        multiply(x, 2, out=t)
        return allreduce(t)

    return Workload(step, setting.summed)


def _kept_results(setting: Setting) -> Workload:
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, allreduce = setting.multiply, setting.contender.allreduce
    results: list[Any] = []
    keep = results.append
    for _ in range(WARM_UP_CALLS):  # in place, so that all the set-up of results falls into the timing
        allreduce(multiply(x, 2, out=t), out=t)

    def step() -> None:
        multiply(x, 2, out=t)
        keep(allreduce(t))

    def expected(result: None, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        total = setting.total(inputs)
        for each in results:
            yield setting.address(each), Stretch(total, len(each))

    return Workload(step, expected, total=steps.RESULTS)


def _second_group(setting: Setting) -> Workload:
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, new_group = setting.multiply, setting.rig.new_group
    setting.contender.allreduce(multiply(x, 2, out=t), out=t)  # the first Group is in use

    def step() -> Any:
        multiply(x, 2, out=t)
        with new_group() as group:
            return group.allreduce(t, out=t)

    return Workload(step, setting.summed)


WORKLOADS: dict[str, Callable[[Setting], Workload]] = {
    "compute": _compute,
    "repeated": _repeated,
    "started": _started,
    "new-length": _new_length,
    "temporary": _temporary,
    "allocator": _allocator,
    "new-result": _new_result,
    "same-counts": functools.partial(_alltoallv, varying=False),
    "new-counts": functools.partial(_alltoallv, varying=True),
    "list": functools.partial(_many, joined=False, planned=False),
    "one-array": functools.partial(_many, joined=True, planned=False),
    "list-plan": functools.partial(_many, joined=False, planned=True),
    "one-array-plan": functools.partial(_many, joined=True, planned=True),
    "dropped-results": _dropped_results,
    "kept-results": _kept_results,
    "second-group": _second_group,
}
