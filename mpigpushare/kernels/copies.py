"""Packing the argument of copies.cu."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..algorithms.choice import BLOCK_BYTES, THREADS
from ..cuda import steps
from ..cuda.device import Gpu
from . import FEW_WORDS, MANY_WORDS, Variant, load

#: The counters of a guarded launch, which start as zeros, have this many bytes, and 4 more for each pair.
COUNTER_BYTES = 24
MOST_WORDS = 4000  # a driver for CUDA 12.1 takes an argument of 32 KiB
_HEAD = "<3Q2I3H2x"
_PAIR_WORDS = 4
_SMALL_TILE = BLOCK_BYTES.bit_length() - 1
_BLOCKS_PER_MULTIPROCESSOR = 2

#: The bytes of a strided array's innermost run, and then the length and stride of each axis outside that, innermost
#: first. A contiguous array's is empty.
Layout = tuple[int, ...]
#: The words of one copy.
Task = tuple[int, ...]


class Guard(NamedTuple):
    """The addresses of a launch that heeds the abort word and sets a clock."""

    abort: int = 0
    counters: int = 0
    clock: int = 0


class Pair(NamedTuple):
    """Where two ranks meet for the copies between them. See copies.cu."""

    cleared: int
    arrivals: int
    first_set: int
    second_set: int


UNGUARDED = Guard()


def layout_of(axes: Sequence[tuple[int, int]]) -> Layout:
    """Return the layout of an array, given `View.axes`."""
    return (axes[0][0], *(word for axis in axes[1:] for word in axis)) if len(axes) > 1 else ()


def task(
    nbytes: int,
    source: int,
    target: int,
    source_layout: Layout = (),
    target_layout: Layout = (),
    source_start: int = 0,
    target_start: int = 0,
    pair: int = 0,
) -> Task:
    """Return the copy of a run of bytes, which starts at so many bytes of each array in C order. Pairs count from 1."""
    if not source_layout and not target_layout:
        return nbytes, pair << 32, source + source_start, target + target_start
    ours, source = ((source_start, *source_layout), source) if source_layout else ((), source + source_start)
    theirs, target = ((target_start, *target_layout), target) if target_layout else ((), target + target_start)
    return nbytes, len(ours) | len(theirs) << 16 | pair << 32, source, target, *ours, *theirs


class Copier:
    """Launches copies on one GPU. It loads a kernel at its first use, unless `prepare` has."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._most_blocks = gpu, gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        #: The most words of one launch.
        self.room = MOST_WORDS if gpu.takes_long_arguments else MANY_WORDS
        self._packers = functools.lru_cache(256)(self._packer)

    def prepare(self, words: int) -> None:
        self._packers(min(words, self.room))

    def step(
        self, tasks: Sequence[Task], guard: Guard = UNGUARDED, tick: int = 0, pairs: Sequence[Pair] = ()
    ) -> steps.Step:
        """Return the step that runs tasks, and then sets the guard's clock. With `pairs` they must fit one launch."""
        words, nbytes = [word for pair in pairs for word in pair] if pairs else [], 0
        for count, each in enumerate(tasks):
            if len(words) + len(each) > self.room:
                assert not pairs
                # Until the last launch the clock gets its previous value again.
                return steps.chain([self.step(tasks[:count], guard, tick - 1), self.step(tasks[count:], guard, tick)])
            words += each
            nbytes += each[0]
        function, pack = self._packers(len(words))
        shift = _SMALL_TILE if nbytes < 4 * BLOCK_BYTES * self._most_blocks else _SMALL_TILE + 2
        tiles = len(tasks) - 1 - (-nbytes >> shift) if nbytes else 0
        argument = pack(*guard, tick & 0xFFFFFFFF, tiles, shift, len(tasks), len(pairs), *words)
        return steps.launch(function, min(tiles, self._most_blocks) or 1, THREADS, argument)

    def fits(self, tasks: Sequence[Task], pairs: int) -> bool:
        """Say whether tasks and so many pairs fit one launch."""
        return sum(map(len, tasks)) + _PAIR_WORDS * pairs <= self.room

    def _packer(self, used: int) -> tuple[int, Callable[..., bytes]]:
        words = next(words for words in (FEW_WORDS, MANY_WORDS, MOST_WORDS) if used <= words)
        function = load(self._gpu, Variant("copies", "uint8", words=words)).function
        return function, struct.Struct(f"{_HEAD}{used}q{8 * (words - used)}x").pack


copier = functools.cache(Copier)
