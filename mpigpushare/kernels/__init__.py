"""The kernels' CUDA source, and their launchers. Each layout here mirrors a `struct Work`."""

import functools
import math
import struct
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from ..algorithms.choice import BLOCK_BYTES, THREADS
from ..algorithms.schedule import Task
from ..cuda import compiler, steps
from ..cuda.device import Gpu

FEW_WORDS, MANY_WORDS = 56, 480  # a short argument launches faster; a long one stays under 4 KiB

ENTER, LEAVE, GUARD, RELEASE, ARRIVE, FOLLOW, IN_PLACE = 1, 2, 4, 8, 16, 32, 64
READY, DONE = 1, 2
FLAG_BYTES = 64
UNALIGNED = 1 << 63

_HEADERS = ("element.cuh", "waiting.cuh", "stream_flags.cuh")
_SYNC = struct.Struct("<3Q2I4Q")
_SLICES = "<64s4I4H"
_PACKETS = "<32s2Q2I"
_STRIDED = "<4Q2I"
_SMALLEST_TILE = BLOCK_BYTES.bit_length() - 1


class Sync(NamedTuple):
    """Where a rank's kernels meet the other ranks: a `struct Peers`, and then a `struct Flags`."""

    abort: int = 0
    stalled: int = 0
    state: int = 0
    rank: int = 0
    size: int = 0
    flags: int = 0
    progress: int = 0
    counters: int = 0
    arrivals: int = 0

    def pack(self) -> bytes:
        return _SYNC.pack(*self)


ALONE = Sync().pack()


class Variant(NamedTuple):
    """One compiled kernel."""

    name: str
    element: str
    operation: str | None = None  # None copies
    words: int = FEW_WORDS
    prefix: bool = False

    def source(self) -> str:
        folder = resources.files(__name__)
        return "\n".join((folder / name).read_text() for name in (*_HEADERS, f"{self.name}.cu"))

    def defines(self) -> tuple[str, ...]:
        return (
            f"ELEMENT={self.element}",
            f"OPERATION={self.operation or 'bor'}",
            f"WORDS={self.words}",
            f"COPY={int(self.operation is None)}",
            f"PREFIX={int(self.prefix)}",
        )


class Kernel(NamedTuple):
    """A variant loaded on a GPU. Each method returns a step that launches it."""

    function: int
    words: int

    def slices(
        self,
        blocks: int,
        tasks: Sequence[Task],
        duties: int = 0,
        sync: bytes = ALONE,
        barriers: Sequence[int] = (),
        first_block: int | None = None,
    ) -> steps.Step:
        """Run tasks that are alike in their numbers of sources and targets, in as few launches as hold them.

        `barriers` has each rank's flags for ENTER and LEAVE. With `first_block`, all ranks' grids share the
        tiles: they pass the same tasks, which must fit one launch, and the same counters.
        """
        sources, targets = (len(tasks[0][1]), len(tasks[0][2])) if tasks else (0, 0)
        width = 1 + sources + targets
        if len(barriers) + width * len(tasks) > self.words:
            if sources > 1 and all(task[1] == task[2] for task in tasks):
                duties, width = duties | IN_PLACE, 1 + targets
            if (room := (self.words - len(barriers)) // width) < len(tasks):
                starts = range(0, len(tasks), room)
                shares = zip(starts, spread(duties & ~IN_PLACE, len(starts)), strict=True)
                return steps.chain([self.slices(blocks, tasks[i : i + room], due, sync, barriers) for i, due in shares])
        words, nbytes = list(barriers) if duties & (ENTER | LEAVE) else [], 0
        for length, reads, writes in tasks:
            nbytes += length
            words.append(length if math.gcd(16, *reads, *writes) == 16 else length | UNALIGNED)
            if not duties & IN_PLACE:
                words += reads
            words += writes
        all_blocks = blocks if first_block is None else blocks * len(barriers)
        # About eight loads a thread make a tile, if every block still gets one.
        shift, tiles = _SMALLEST_TILE, 0
        if (each := nbytes // (all_blocks * BLOCK_BYTES)) > 1:
            shift += 2 if each > 3 and sources <= 2 else 1
        for task in tasks:
            tiles -= -task[0] >> shift
        argument = _layout(_SLICES, len(words), self.words).pack(
            sync, duties, tiles, first_block or 0, all_blocks, shift, len(tasks), sources, targets, *words
        )
        return steps.launch(self.function, blocks, THREADS, argument)

    def packets(
        self,
        blocks: int,
        sync: bytes,
        x: int,
        out: int,
        count: int,
        capacity: int,
        scratch: Sequence[int],
        early: bool = False,
    ) -> steps.Step:
        argument = _layout(_PACKETS, len(scratch), self.words).pack(sync, x, out, count, capacity, *scratch)
        return steps.launch(self.function, blocks, THREADS, argument, early)

    def strided(
        self, blocks: int, array: int, staging: int, run: range, axes: Sequence[tuple[int, int]], unpack: bool
    ) -> steps.Step:
        words = [word % (1 << 64) for axis in axes for word in axis]
        layout = _layout(_STRIDED, len(words), self.words)
        argument = layout.pack(array, staging, run.start, len(run), unpack, len(axes), *words)
        return steps.launch(self.function, blocks, THREADS, argument)


def spread(duties: int, launches: int) -> list[int]:
    """Share a round's duties among its launches: the first opens the round, and the last closes it."""
    if launches == 1:
        return [duties]
    middle = FOLLOW if duties & (GUARD | ARRIVE | FOLLOW) else 0
    return [duties & ~(LEAVE | RELEASE), *[middle] * (launches - 2), middle | duties & (LEAVE | RELEASE)]


def words_for(needed: int) -> int:
    return FEW_WORDS if needed <= FEW_WORDS else MANY_WORDS


@functools.cache
def load(gpu: Gpu, variant: Variant) -> Kernel:
    return Kernel(compiler.load(gpu, variant.source(), variant.name, variant.defines()), variant.words)


@functools.cache
def _layout(head: str, used: int, words: int) -> struct.Struct:
    return struct.Struct(f"{head}{used}Q{8 * (words - used)}x")
