"""Launchers for the common call on GPUs: one array and one round, in which an array is staged whole or not at all."""

import functools
from collections.abc import Callable, Sequence

from ..algorithms import choice
from ..algorithms.choice import BLOCK_BYTES, Placement
from ..algorithms.moves import OUT, Counts, Kind, X, largest_array
from ..algorithms.schedule import Copy
from ..algorithms.tasks import Offsets, TaskWords
from ..arrays.view import View
from ..cuda import steps
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..kernels import ALONE, Kernel
from . import replay
from .channel import Channel
from .packing import GpuPacker
from .parts import Extent
from .protocols import Protocol
from .replay import Replay

#: A shorter memcpy of pinned memory costs a time-sliced rank a context switch, unless it is of rows.
_LEAST_FLAT_BYTES = 4 << 10

#: Takes an array's address and bytes, and returns the step that copies it to or from the staging.
Stager = Callable[[int, int], Step]


def stager(gpu: Gpu, side: int, staging: int, packed: View | None, copier: Kernel | None) -> Stager:
    """Return what stages this rank's X or OUT: by `copier` if there is one, unless it is `packed`."""
    if packed:
        return lambda address, nbytes: GpuPacker(packed, gpu).step(Copy(0, nbytes, staging), unpack=side == OUT)
    launch = copier.launcher(1, 1, 1) if copier else None

    def copy(address: int, nbytes: int) -> Step:
        source, target = (address, staging) if side == X else (staging, address)
        if launch:
            return launch(-(-nbytes // BLOCK_BYTES), (nbytes, source, target), nbytes, None, 0, ALONE)
        if nbytes < _LEAST_FLAT_BYTES and not nbytes % 2:
            return steps.copy_rows(target, source, nbytes // 2, nbytes // 2, 2)
        return steps.copy(target, source, nbytes)

    return copy


class _Staged:
    def __init__(self, channel: Channel, stagers: Sequence[Stager | None], how: Replay) -> None:
        self._channel, self._how = channel, how
        self._x_at, self._out_at = channel.rank, channel.size + channel.rank
        self._copy_in, self._copy_out = stagers

    def _copies(self, offsets: Offsets, extent: Extent) -> tuple[Sequence[Step], Sequence[Step]]:
        return (
            [self._copy_in(offsets[self._x_at], extent[1])] if self._copy_in and extent[1] else (),
            [self._copy_out(offsets[self._out_at], extent[2])] if self._copy_out and extent[2] else (),
        )


class Slices(_Staged):
    def __init__(
        self,
        channel: Channel,
        stagers: Sequence[Stager | None],
        how: Replay,
        placement: Placement,
        kind: Kind,
        protocol: Protocol,
        work: tuple[Kernel, TaskWords] | None,
        together: bool,
    ) -> None:
        """Without `work` this rank launches nothing. If they work `together`, the ranks' grids share the tiles."""
        super().__init__(channel, stagers, how)
        self._placement, self._pattern, self._protocol, self._together = placement, kind.pattern, protocol, together
        self._waits, self._is_staged, self._tasks = placement.in_kernel, any(stagers), work and work[1]
        if work:
            kernel, tasks = work
            self._launch = kernel.launcher(tasks.count, tasks.sources, tasks.targets, channel.barriers * self._waits)

    def bind(self, offsets: Offsets, extent: Extent, counts: Counts | None, repeats: bool) -> Step:
        launch = None
        if tasks := self._tasks:
            words, total = tasks.words(offsets, extent[0], counts)
            if self._waits:
                largest = largest_array(self._pattern, self._channel.size, extent[0], counts)
                blocks = choice.waiting_blocks(self._placement, self._pattern, largest)
            else:
                blocks = min(tasks.count - 1 - (-total // BLOCK_BYTES), self._placement.blocks) if total else 1
            first_block = self._channel.rank * blocks if self._together else None
            launch = functools.partial(self._launch, blocks, words, total, first_block)
        copy_in, copy_out = self._copies(offsets, extent) if self._is_staged else ((), ())
        return self._protocol.one_round((copy_in, launch, copy_out), self._how if repeats else None)


class Packets(_Staged):
    def __init__(
        self,
        channel: Channel,
        stagers: Sequence[Stager | None],
        how: Replay,
        placement: Placement,
        kind: Kind,
        kernel: Kernel,
        ends: Sequence[tuple[int, bool]],
    ) -> None:
        super().__init__(channel, stagers, how)
        self._most_blocks, self._itemsize, self._kernel = placement.blocks, kind.element.itemsize, kernel
        self._ends = [(at, *ends[at]) for at in (self._x_at, self._out_at)]

    def bind(self, offsets: Offsets, extent: Extent, counts: Counts | None, repeats: bool) -> Step:
        channel, how, blocks = self._channel, self._how, -(-extent[0] // BLOCK_BYTES)
        x, out = [base + offsets[at] * counts_too for at, base, counts_too in self._ends]
        copy_in, copy_out = self._copies(offsets, extent)
        arguments = channel.packets_sync, x, out, extent[0] // self._itemsize, channel.packet_capacity, channel.packets
        queued = steps.chain([*copy_in, self._kernel.packets(blocks, *arguments), *copy_out])
        if not repeats:
            return queued
        fastest = how.capturable(how.graph(queued), queued)
        # An early grid is resident beside the one that waits, and must leave room for the other ranks'.
        if how.planned and how.gpu.launches_early and 2 * blocks <= self._most_blocks:
            early = self._kernel.packets(blocks, *arguments, early=True)
            return replay.in_bursts(steps.chain([*copy_in, early, *copy_out]), fastest)
        return fastest
