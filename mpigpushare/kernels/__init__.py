"""The kernels' CUDA source, and their launchers. Each layout here mirrors a `struct Work`."""

import functools
import struct
from collections.abc import Callable, Sequence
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
_SLICES = "<64s4I4H"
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
        words = [word for task in tasks for word in (task[0], *(() if duties & IN_PLACE else task[1]), *task[2])]
        launch = self.launcher(len(tasks), sources, targets, barriers, in_place=bool(duties & IN_PLACE))
        return launch(blocks, words, sum([task[0] for task in tasks]), first_block, duties, sync)

    def launcher(
        self, tasks: int, sources: int, targets: int, barriers: Sequence[int] = (), in_place: bool = False
    ) -> Callable[[int, Sequence[int], int, int | None, int, bytes], steps.Step]:
        """Return what makes one launch of `slices` from the words of so many tasks, of any lengths and addresses.

        It takes the blocks, the words, the tasks' bytes or more, and the rest as `slices` does.
        """
        used = tasks * (1 + sources * (not in_place) + targets)
        with_barriers = _layout(_SLICES, len(barriers) + used, self.words).pack
        without, function, largest = _layout(_SLICES, used, self.words).pack, self.function, 2 if sources <= 2 else 1

        def launch(
            blocks: int, words: Sequence[int], nbytes: int, first_block: int | None, duties: int, sync: bytes
        ) -> steps.Step:
            all_blocks = blocks if first_block is None else blocks * len(barriers)
            # About eight loads a thread make a tile, if every block still gets one.
            each = nbytes // (all_blocks * BLOCK_BYTES)
            shift = _SMALLEST_TILE + (0 if each < 2 else 1 if each < 4 else largest)
            tiles = tasks - 1 - (-nbytes >> shift) if nbytes else 0
            head = sync, duties, tiles, first_block or 0, all_blocks, shift, tasks, sources, targets
            argument = with_barriers(*head, *barriers, *words) if duties & (ENTER | LEAVE) else without(*head, *words)
            return steps.launch(function, blocks, THREADS, argument)

        return launch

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
