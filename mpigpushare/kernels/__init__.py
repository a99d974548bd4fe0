"""The kernels' CUDA source, and their launchers. Each layout here mirrors a `struct Work`."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

from ..algorithms.choice import BLOCK_BYTES, THREADS
from ..algorithms.schedule import Task
from ..algorithms.tasks import Rows, rows_of
from ..cuda import compiler, steps
from ..cuda.device import Gpu

FEW_WORDS, MANY_WORDS = 56, 480  # a short argument launches faster; a long one stays under 4 KiB

ENTER, LEAVE, GUARD, RELEASE, ARRIVE, FOLLOW, IN_PLACE, CLEAR = 1, 2, 4, 8, 16, 32, 64, 128
READY, DONE = 1, 2
EVEN, ODD = 1, 2
FLAG_BYTES = 64

_HEADERS = ("element.cuh", "waiting.cuh", "stream_flags.cuh")
_SYNC = struct.Struct("<3Q2I4Q")
_SHAPE = struct.Struct("<4H")
_SLICES = "<64s3I4x8s"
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
    pairs: bool = False  # tuned for reductions of two sources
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


class Kernel:
    """A variant loaded on a GPU. Each method returns a step that launches it."""

    def __init__(self, function: int, words: int) -> None:
        self.function, self.words = function, words
        self._grids = functools.lru_cache(1024)(self._grid)

    def slices(
        self, blocks: int, tasks: Sequence[Task], duties: int = 0, sync: bytes = ALONE, barriers: Sequence[int] = ()
    ) -> steps.Step:
        """Run tasks that are alike in their numbers of sources and targets, in as few launches as hold them.

        `barriers` has each rank's flags for ENTER and LEAVE.
        """
        return self.run(blocks, True, rows_of(tasks), duties, sync, barriers if duties & (ENTER | LEAVE) else (), 0)

    def run(
        self, blocks: int, is_exact: bool, rows: Rows, duties: int, sync: bytes, barriers: Sequence[int], tick: int
    ) -> steps.Step:
        """Like `slices`. Unless the grid `is_exact`, it has no idle blocks. Without peers, RELEASE stores `tick`."""
        words, width, sources, targets = rows
        if len(barriers) + len(words) > self.words:
            return self._in_turn(blocks, is_exact, rows, duties, sync, barriers, tick)
        tiles, tasks = -(-sum(words[::width]) // BLOCK_BYTES), len(words) // width
        blocks, pack, tiles, shape = self._grids(
            blocks, is_exact, tiles, tasks, len(barriers) + len(words), sources, targets
        )
        argument = pack(sync, duties, tiles, tick, shape, *barriers, *words)
        return functools.partial(steps.launch, self.function, blocks, THREADS, argument)

    def _grid(
        self, blocks: int, is_exact: bool, tiles: int, tasks: int, words: int, sources: int, targets: int
    ) -> tuple[int, Callable[..., bytes], int, bytes]:
        """Return the blocks for so many of the smallest tiles, what packs the argument, and the tiles' part of it."""
        if not is_exact:
            blocks = max(min(tiles + tasks - 1, blocks), 1)
        # About eight loads a thread make a tile, if every block still gets one.
        doublings = 0 if tiles < 2 * blocks else 1 if tiles < 4 * blocks or sources > 2 else 2
        shape = _SHAPE.pack(_SMALLEST_TILE + doublings, tasks, sources, targets)
        pack = _layout(_SLICES, words, self.words).pack
        return blocks, pack, tasks - 1 - (-tiles >> doublings) if tiles else 0, shape

    def _in_turn(
        self, blocks: int, is_exact: bool, rows: Rows, duties: int, sync: bytes, barriers: Sequence[int], tick: int
    ) -> steps.Step:
        """Return the step for tasks that pass the argument. Those that are in place list their addresses once."""
        words, width, sources, targets = rows
        columns = [words[at::width] for at in range(width)]
        if sources > 1 and not duties & IN_PLACE and columns[1 : 1 + sources] == columns[1 + sources :]:
            shorter = list(itertools.chain(*zip(*columns[: 1 + sources], strict=True)))
            return self.run(
                blocks, is_exact, (shorter, 1 + targets, sources, targets), duties | IN_PLACE, sync, barriers, tick
            )
        room = (self.words - len(barriers)) // width * width
        parts = [(words[start : start + room], width, sources, targets) for start in range(0, len(words), room)]
        launches = []
        for part, due in zip(parts, spread(duties & ~IN_PLACE, len(parts)), strict=True):
            flags = barriers if due & (ENTER | LEAVE) else ()
            launches.append(self.run(blocks, is_exact, part, due | duties & IN_PLACE, sync, flags, tick))
        return steps.chain(launches)

    def packets(
        self, blocks: int, sync: bytes, x: int, out: int, count: int, capacity: int, scratch: Sequence[int]
    ) -> steps.Step:
        argument = _layout(_PACKETS, len(scratch), self.words).pack(sync, x, out, count, capacity, *scratch)
        return functools.partial(steps.launch, self.function, blocks, THREADS, argument)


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
