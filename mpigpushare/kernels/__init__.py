"""The kernels' sources, and the packing of their arguments. Each layout mirrors a `struct Work`."""

import functools
import struct
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from ..cuda import compiler, steps
from ..cuda.device import Gpu

THREADS = 512
BLOCK_BYTES = 16 * THREADS  # what a block moves with one access a thread
FEW_WORDS, MANY_WORDS = 40, 480  # a short argument launches faster; a long one stays under 4 KiB

ENTER, LEAVE, GUARD, RETURN = 1, 2, 4, 8
BATON_GIVEN, BATON_RETURNED = 1, 2
BATON_BYTES = 64
UNALIGNED = 1 << 63

SLICES = struct.Struct("<3Q2I3Q4I4H")
PACKETS = struct.Struct("<3Q2I2Q2I")
STRIDED = struct.Struct("<4Q2I")


class Peers(NamedTuple):
    abort: int = 0
    stalled: int = 0
    state: int = 0
    rank: int = 0
    size: int = 0


class Batons(NamedTuple):
    batons: int = 0
    progress: int = 0
    counters: int = 0


_ALONE, _NO_BATONS = Peers(), Batons()


class Task(NamedTuple):
    nbytes: int
    sources: Sequence[int]
    targets: Sequence[int]


class Variant(NamedTuple):
    """One compiled kernel."""

    name: str
    element: str
    operation: str | None = None  # None copies
    words: int = FEW_WORDS
    prefix: bool = False

    def source(self) -> str:
        folder = resources.files(__name__)
        return "\n".join((folder / name).read_text() for name in ("element.cuh", "waiting.cuh", f"{self.name}.cu"))

    def defines(self) -> tuple[str, ...]:
        return (
            f"ELEMENT={self.element}",
            f"OPERATION={self.operation or 'bor'}",
            f"WORDS={self.words}",
            f"COPY={int(self.operation is None)}",
            f"PREFIX={int(self.prefix)}",
        )


class Kernel(NamedTuple):
    """A variant loaded on a GPU."""

    function: int
    words: int

    def slices(
        self,
        blocks: int,
        tasks: Sequence[Task],
        duties: int = 0,
        peers: Peers = _ALONE,
        flags: Sequence[int] = (),
        batons: Batons = _NO_BATONS,
        together: bool = False,
    ) -> steps.Step:
        """Run tasks that are alike in their numbers of sources and targets, in as few launches as hold them.

        With `together`, all ranks pass the same tasks, which must fit one launch, and the same counters.
        """
        first_block, all_blocks = (peers.rank * blocks, peers.size * blocks) if together else (0, blocks)
        sources, targets = (len(tasks[0].sources), len(tasks[0].targets)) if tasks else (0, 0)
        room = (self.words - len(flags)) // (1 + sources + targets)
        launches = []
        for start in range(0, max(len(tasks), 1), room):
            part = tasks[start : start + room]
            due = duties if start + room >= len(tasks) else duties & ~(LEAVE | RETURN)
            due &= ~ENTER if start else due
            words = list(flags) if due & (ENTER | LEAVE) else []
            for task in part:
                addresses = (*task.sources, *task.targets)
                words += (task.nbytes | (UNALIGNED if any(a % 16 for a in addresses) else 0), *addresses)
            shift, tiles = _tiling(part, all_blocks)
            head = SLICES.pack(*peers, *batons, due, tiles, first_block, all_blocks, shift, len(part), sources, targets)
            launches.append(self._launch(blocks, head, words))
        return steps.chain(launches)

    def packets(
        self,
        blocks: int,
        peers: Peers,
        x: int,
        out: int,
        count: int,
        capacity: int,
        scratch: Sequence[int],
        early: bool = False,
    ) -> steps.Step:
        return self._launch(blocks, PACKETS.pack(*peers, x, out, count, capacity), scratch, early)

    def strided(
        self, blocks: int, array: int, staging: int, run: range, axes: Sequence[tuple[int, int]], unpack: bool
    ) -> steps.Step:
        head = STRIDED.pack(array, staging, run.start, len(run), unpack, len(axes))
        return self._launch(blocks, head, [word % (1 << 64) for axis in axes for word in axis])

    def _launch(self, blocks: int, head: bytes, words: Sequence[int], early: bool = False) -> steps.Step:
        tail = struct.pack(f"<{len(words)}Q{8 * (self.words - len(words))}x", *words)
        return steps.launch(self.function, blocks, THREADS, head + tail, early)


def _tiling(tasks: Sequence[Task], blocks: int) -> tuple[int, int]:
    """Return the logarithm of a tile's bytes, and their number: about eight loads a thread, if all blocks get one."""
    smallest = BLOCK_BYTES.bit_length() - 1
    for shift in range(smallest + (2 if tasks and len(tasks[0].sources) <= 2 else 1), smallest - 1, -1):
        if (tiles := sum(-(-task.nbytes >> shift) for task in tasks)) >= blocks:
            break
    return shift, tiles


def words_for(needed: int) -> int:
    return FEW_WORDS if needed <= FEW_WORDS else MANY_WORDS


@functools.cache
def load(gpu: Gpu, variant: Variant) -> Kernel:
    return Kernel(compiler.load(gpu, variant.source(), variant.name, variant.defines()), variant.words)
