"""The kernels' CUDA source, and their launchers. Each layout here mirrors a `struct Work`."""

import functools
import struct
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from ..algorithms.choice import BLOCK_BYTES, THREADS
from ..algorithms.schedule import Task
from ..cuda import compiler, steps
from ..cuda.device import Gpu

FEW_WORDS, MANY_WORDS = 56, 480  # a short argument launches faster; a long one stays under 4 KiB

ENTER, LEAVE, GUARD, RELEASE, ARRIVE, FOLLOW, IN_PLACE, CLEAR = 1, 2, 4, 8, 16, 32, 64, 128
READY, DONE = 1, 2
EVEN, ODD = 1, 2
FLAG_BYTES = 64

_HEADERS = ("element.cuh", "waiting.cuh", "stream_flags.cuh")
_SYNC = struct.Struct("<3Q2I4Q")
_SLICES = "<64s3I4x4H"
_PACKETS = "<32s2Q2I"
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
    pairs: bool = False  # tuned for folds of two sources
    stripes: bool = False  # works on all its tasks at once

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
            f"PAIRS={int(self.pairs)}",
            f"STRIPES={int(self.stripes)}",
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
        tick: int = 0,
    ) -> steps.Step:
        """Run tasks that are alike in their numbers of sources and targets, in as few launches as hold them.

        `barriers` has each rank's flags for ENTER and LEAVE. Without peers, RELEASE sets a counter to `tick`.
        """
        sources, targets = (len(tasks[0][1]), len(tasks[0][2])) if tasks else (0, 0)
        words, nbytes = [*barriers] if duties & (ENTER | LEAVE) else [], 0
        for length, reads, writes in tasks:
            words += (length, *writes) if duties & IN_PLACE else (length, *reads, *writes)
            nbytes += length
        if len(words) > self.words:
            if sources > 1 and not duties & IN_PLACE and all(task[1] == task[2] for task in tasks):
                return self.slices(blocks, tasks, duties | IN_PLACE, sync, barriers, tick)
            room = (self.words - len(barriers)) // (1 + targets + (0 if duties & IN_PLACE else sources))
            starts = range(0, len(tasks), room)
            shares = zip(starts, spread(duties & ~IN_PLACE, len(starts)), strict=True)
            return steps.chain(
                [self.slices(blocks, tasks[i : i + room], due, sync, barriers, tick) for i, due in shares]
            )
        # About eight loads a thread make a tile, if every block still gets one.
        each = nbytes // (blocks * BLOCK_BYTES)
        shift = _SMALLEST_TILE + (0 if each < 2 else 1 if each < 4 or sources > 2 else 2)
        tiles = len(tasks) - 1 - (-nbytes >> shift) if nbytes else 0
        pack = _layout(_SLICES, len(words), self.words).pack
        argument = pack(sync, duties, tiles, tick & 0xFFFFFFFF, shift, len(tasks), sources, targets, *words)
        return steps.launch(self.function, blocks, THREADS, argument)

    def packets(
        self, blocks: int, sync: bytes, x: int, out: int, count: int, capacity: int, scratch: Sequence[int]
    ) -> steps.Step:
        argument = _layout(_PACKETS, len(scratch), self.words).pack(sync, x, out, count, capacity, *scratch)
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
