"""Packing the argument of copies.cu."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..algorithms.choice import THREADS
from ..arrays.view import Layout
from ..cuda import steps
from ..cuda.device import Gpu
from . import FEW_WORDS, MANY_WORDS, Variant, load

MOST_WORDS = 4000  # a driver for CUDA 12.1 takes an argument of 32 KiB
_GRID = struct.Struct("<I4H")
_HEAD = f"<3QI{_GRID.size}s"
_PAIR_WORDS = _TASK_WORDS = 4
_WARPS = THREADS // 32
_SMALL_TILE, _LARGE_TILE = 9, 11  # as shifts: what a warp moves with one vector a thread, and with four
_BLOCKS_PER_MULTIPROCESSOR = 2
_LEAST_TILES = 4  # of a block, while multiprocessors are idle
#: From these sizes on, large tiles are quicker for contiguous tasks and for strided ones.
_LARGE_CONTIGUOUS_BYTES, _LARGE_STRIDED_BYTES = 2 << 20, 8 << 20
_HUGE_BYTES = 32 << 20  # beyond the cache, short-lived blocks stay close together in memory: 7% faster
_GRAIN = 8 << 10  # lengths that round up alike take the same grid
_NBYTES = operator.itemgetter(0)

#: The words of one copy.
CopyTask = tuple[int, ...]


class Guard(NamedTuple):
    """The addresses of a launch that heeds the abort word and sets a counter."""

    abort: int = 0
    counters: int = 0  # 24 bytes and 4 more for each pair, which start as zeros
    counter: int = 0


class Pair(NamedTuple):
    """Where two ranks meet for the copies between them. See copies.cu."""

    cleared: int
    arrivals: int
    first_set: int
    second_set: int


UNGUARDED = Guard()


def task(
    nbytes: int,
    source: int,
    target: int,
    source_layout: Layout = (),
    target_layout: Layout = (),
    source_start: int = 0,
    target_start: int = 0,
    pair: int = 0,
) -> CopyTask:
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
        self._grids = functools.lru_cache(1024)(self._grid)

    def prepare(self, words: int) -> None:
        self._packers(min(words, self.room))

    def step(
        self, tasks: Sequence[CopyTask], guard: Guard = UNGUARDED, tick: int = 0, pairs: Sequence[Pair] = ()
    ) -> steps.Step:
        """Return the step that runs tasks, and then sets the guard's counter. With `pairs` they must fit one launch."""
        if len(tasks) == 1 and not pairs:
            words, nbytes = tasks[0], tasks[0][0]
        else:
            words, nbytes = (*itertools.chain(*pairs, *tasks),), sum(map(_NBYTES, tasks))
            if len(words) > self.room:
                assert not pairs
                return self._in_turn(tasks, guard, tick)
        function, blocks, pack, grid = self._grids(nbytes + _GRAIN - 1 & -_GRAIN, len(words), len(tasks), len(pairs))
        return functools.partial(steps.launch, function, blocks, THREADS, pack(*guard, tick % 2**32, grid, *words))

    def fits(self, tasks: Sequence[CopyTask], pairs: int) -> bool:
        """Say whether tasks and so many pairs fit one launch."""
        return pairs < THREADS and sum(map(len, tasks)) + _PAIR_WORDS * pairs <= self.room

    def _in_turn(self, tasks: Sequence[CopyTask], guard: Guard, tick: int) -> steps.Step:
        """Return a step of several launches. Until the last, the counter gets the tick before."""
        launches, words = [list[CopyTask]()], 0
        for each in tasks:
            if (words := words + len(each)) > self.room:
                launches.append([])
                words = len(each)
            launches[-1].append(each)
        return steps.chain([self.step(some, guard, tick - (some is not launches[-1])) for some in launches])

    def _grid(self, nbytes: int, words: int, tasks: int, pairs: int) -> tuple[int, int, Callable[..., bytes], bytes]:
        """Return the kernel, its blocks, what packs its argument, and the part of that which describes the tiles."""
        are_contiguous = words == _TASK_WORDS * tasks + _PAIR_WORDS * pairs
        is_large = nbytes >= (_LARGE_CONTIGUOUS_BYTES if are_contiguous else _LARGE_STRIDED_BYTES)
        # A lone block need not agree with others on how to begin, nor count them at the end.
        is_lone = are_contiguous and tasks <= _WARPS and nbytes <= _WARPS << _LARGE_TILE
        shift = _LARGE_TILE if is_lone or is_large else _SMALL_TILE
        tiles = tasks - 1 - (-nbytes >> shift) if nbytes else 0
        blocks = 1 if is_lone else -(-tiles // _WARPS) or 1
        if shift == _SMALL_TILE:
            blocks = max(blocks, min(tiles // _LEAST_TILES, self._gpu.multiprocessors))
        if nbytes < _HUGE_BYTES or pairs or tasks > _WARPS:  # every block has to find its verdicts and its task
            blocks = min(blocks, self._most_blocks)
        function, pack = self._packers(words)
        return function, blocks, pack, _GRID.pack(tiles, shift, tasks, pairs, shift == _SMALL_TILE)

    def _packer(self, used: int) -> tuple[int, Callable[..., bytes]]:
        words = next(words for words in (FEW_WORDS, MANY_WORDS, MOST_WORDS) if used <= words)
        function = load(self._gpu, Variant("copies", "uint8", words=words)).function
        return function, struct.Struct(f"{_HEAD}{used}q{8 * (words - used)}x").pack


copier = functools.cache(Copier)
