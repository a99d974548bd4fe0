"""Calls in which every array is on a GPU of this node."""

import functools
from collections.abc import Sequence

from .. import kernels
from ..algorithms import choice, schedule
from ..algorithms.choice import BLOCK_BYTES, IN_KERNEL, LAST_TO_ARRIVE
from ..algorithms.moves import OUT, Counts, Kind, Pattern, X, largest_array, longest_move, moves_of
from ..algorithms.schedule import PACKED, PRIVATE, Copy, Executors, Share, Task
from ..cuda import steps
from ..cuda.steps import Step
from ..kernels import Kernel, Variant
from ..node.membership import Membership
from ..sharing.peers import PeerMappings
from . import packing, protocols, replay
from .channel import Channel
from .gpus import Gpus
from .parts import NOTHING, Part, Program
from .protocols import LastToArrive, Steps, StreamFlags
from .scratch import Staging

# The sizes of a half of a rank's staging. A call takes the smallest that holds it, or else rounds of the largest.
DEVICE_STAGING_BYTES: tuple[int, ...] = (256 << 10, 4 << 20, 32 << 20)
PINNED_STAGING_BYTES: tuple[int, ...] = (128 << 10, 2 << 20)
HOST_ROUTE_STAGING_BYTES: tuple[int, ...] = (128 << 10, 8 << 20)


class GpuTransport:
    """Builds one rank's programs. All ranks ask for the same calls, so they set up what one needs together.

    A `planned` one serves a single plan: its programs can be captured, and its scratch is no larger than they need.
    """

    def __init__(self, membership: Membership, gpus: Gpus, mappings: PeerMappings, planned: bool) -> None:
        placement = gpus.placement
        assert placement
        self._membership, self._placement, self._mappings, self._planned = membership, placement, mappings, planned
        self._gpu, self._rank, self._size = membership.need_gpu(), membership.control.rank, membership.control.size
        self._executes = self._rank in placement.executor_of
        self._staging = Staging(membership)
        self._channel: Channel | None = None
        self._kernels: dict[tuple[str, str, str | None, int, bool], Kernel | None] = {}
        self._executors_for = gpus.executors_for

    def program(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, access: int) -> Program:
        """Return this rank's work. `access` has the bits of all ranks' arrays."""
        placement, pattern, size, rank = self._placement, kind.pattern, self._size, self._rank
        nbytes = largest_array(pattern, size, sum([part.nbytes for part in parts]), counts)
        if not nbytes:
            return NOTHING
        alone, together, blocks = len(parts) == 1, False, 0
        waiting, executors = self._executors_for(pattern)
        if waiting == IN_KERNEL:
            if alone and choice.takes_packets(placement, kind, nbytes, not access & PRIVATE):
                return self._packets(kind, parts[0])
            blocks, together = choice.waiting_grid(placement, pattern, nbytes, alone and not access & PRIVATE)
            executors = schedule.anyone(rank, size) if together else executors
        channel = self._channel or self._open(0)
        words = size * (waiting == IN_KERNEL) + choice.task_words(pattern, size, len(executors.ranks), len(parts))
        kernel = self._kernel("slices", kind.element.name, kind.fold, words, pattern.prefix)

        stagers: set[int] = set()
        if access & PRIVATE:
            stagers = stagers.union(*[schedule.stagers(pattern, executors, *part.accesses) for part in parts])
        route, uses_memcpy = waiting, False
        if stagers:
            pinned = choice.stages_in_host_memory(placement, nbytes)
            route += ", staged in host memory" if pinned else ", staged on the GPU"
            rounds, uses_memcpy = self._staged_rounds(kind, parts, counts, executors, stagers, pinned)
        else:
            tasks: list[Task] = []
            homes = self._homes(executors)
            for part in parts if self._executes else ():
                moves = moves_of(kind, size, part.nbytes, counts, homes)
                tasks += schedule.direct_tasks(moves, executors, rank, *self._mappings.addresses(*part[1:]))
            rounds = [Steps((), tasks, ())]

        if waiting == LAST_TO_ARRIVE:
            assert kernel
            queued = self._last_to_arrive.program(kernel, rounds)
        elif waiting == IN_KERNEL:
            assert kernel
            queued = protocols.in_kernels(channel, kernel, rounds, blocks, together)
        elif len(rounds) > 1:
            queued = self._stream_flags.several_rounds(kernel, rounds)
        else:
            is_short = (
                len(executors.ranks) == 1
                and not stagers
                and _traffic(pattern, size, nbytes) <= protocols.SHORT_ROUND_BYTES
            )
            return Program(self._one_round(kernel, rounds[0], uses_memcpy, is_short), route, len(parts))
        run = queued if len(rounds) > 1 else self._capturable(self._as_graph(queued, uses_memcpy), queued)
        return Program(run, route, len(rounds) + len(parts))

    def fence(self) -> Step:
        """Return a step that puts every rank's earlier work before any rank's later work."""
        return StreamFlags(self._channel or self._open(0), [0], 0).fence if self._size > 1 else NOTHING.run

    def trim(self) -> None:
        """Let go of the staging. No program that was built before may run again."""
        self._staging.drop()

    def close(self) -> None:
        """Let go of everything, once this rank's work has finished."""
        self.trim()
        if self._channel:
            self._channel.close()
        self._channel = None
        vars(self).pop("_stream_flags", None)

    def _open(self, packet_blocks: int) -> Channel:
        placement = self._placement
        channel = Channel(self._membership, placement, packet_blocks if self._planned else placement.packet_blocks)
        self._channel = channel
        return channel

    @functools.cached_property
    def _last_to_arrive(self) -> LastToArrive:
        assert self._channel
        return LastToArrive(self._channel, self._placement.blocks)

    @functools.cached_property
    def _stream_flags(self) -> StreamFlags:
        assert self._channel
        return StreamFlags(self._channel, sorted(set(self._placement.executor_of)), self._placement.blocks)

    def _kernel(self, name: str, element: str, fold: str | None, words: int, prefix: bool = False) -> Kernel | None:
        """Return a kernel, or None if this rank launches none. Collective, the first time."""
        key = name, element, fold, kernels.words_for(words), prefix
        if key not in self._kernels:
            variant = Variant("slices" if name == "copies" else name, *key[1:])
            is_needed = name == "copies" or self._executes or self._placement.in_kernel
            self._membership.control.confirm(lambda: is_needed and kernels.load(self._gpu, variant), "load a kernel")
            self._kernels[key] = kernels.load(self._gpu, variant) if is_needed else None
        return self._kernels[key]

    def _homes(self, executors: Executors) -> Sequence[int]:
        """Return the ranks for which this one executes."""
        return [home for home, executor in enumerate(executors.of) if executor == self._rank]

    def _provide_staging(self, pinned: bool, ranks: set[int], needed: int) -> tuple[dict[int, int], int]:
        """Return these ranks' addresses, and the size of a half. Collective, the first time."""
        halves = DEVICE_STAGING_BYTES
        if pinned:
            halves = PINNED_STAGING_BYTES if self._placement.mapped else HOST_ROUTE_STAGING_BYTES
        half = next((half for half in halves if needed <= half), halves[-1])
        half, nbytes = (needed, needed) if self._planned and needed <= half else (half, 2 * half)
        if pinned:
            return self._staging.in_host_memory(nbytes, self._gpu), half
        return self._staging.on_gpus(nbytes, ranks, self._executes), half

    def _staged_rounds(
        self,
        kind: Kind,
        parts: Sequence[Part],
        counts: Counts | None,
        executors: Executors,
        stagers: set[int],
        pinned: bool,
    ) -> tuple[list[Steps], bool]:
        """Return the rounds, and whether any has a copy that is not a kernel."""
        pattern, size, rank = kind.pattern, self._size, self._rank
        homes, sender = self._homes(executors), rank if rank in stagers else None
        shares = [
            Share(
                moves_of(kind, size, part.nbytes, counts, homes if sender is None else {rank, *homes}, sender),
                longest_move(pattern, size, part.nbytes, counts),
                part.accesses,
                self._mappings.addresses(*part[1:]) if self._executes else ((), ()),
            )
            for part in parts
        ]
        staging, half = self._provide_staging(pinned, stagers, schedule.staging_needed(pattern, size, shares))
        copier = None
        if not pinned or len(parts) > 1:
            unit = f"uint{8 * min(kind.element.itemsize, 8)}"
            copier = self._kernel("copies", unit, None, 3 * max(len(parts), size))
        copies = packing.GpuCopies(self._gpu, [part.views for part in parts], copier, pinned)
        rounds = [
            Steps(copies.steps(X, each.copy_in), each.tasks, copies.steps(OUT, each.copy_out))
            for each in schedule.rounds(pattern, shares, executors, rank, staging, half)
        ]
        return rounds, copies.uses_memcpy

    def _one_round(self, kernel: Kernel | None, only: Steps, uses_memcpy: bool, is_short: bool) -> Step:
        flags = self._stream_flags
        launches = flags.launches(kernel, only.tasks)
        queued = flags.one_round(only.copy_in, launches, only.copy_out)
        fastest = self._as_graph(queued, uses_memcpy)
        if self._size > 1 and not only.copy_in:
            launch = replay.as_graph(self._gpu, launches[0]) if launches else NOTHING.run
            # Eager calls take so long to make that their stream is idle again whether or not the caller waits.
            may_linger = is_short and self._planned
            fastest = functools.partial(flags.through_cpu, fastest, launch, steps.chain(only.copy_out), may_linger)
        return self._capturable(fastest, queued)

    def _packets(self, kind: Kind, part: Part) -> Program:
        blocks, count = -(-part.nbytes // BLOCK_BYTES), part.nbytes // kind.element.itemsize
        channel = self._channel or self._open(blocks)
        kernel = self._kernel("packets", kind.element.name, kind.fold, self._size)
        x, out = part.views
        assert kernel and x and out
        ends, around = [x.ptr, out.ptr], [list[Step](), list[Step]()]
        copies = packing.GpuCopies(self._gpu, [part.views], None, False)
        if stagers := {r for side in part.accesses for r, access in enumerate(side) if access & PACKED == PACKED}:
            staging, _ = self._provide_staging(False, stagers, part.nbytes)
            for side in (X, OUT):
                if part.accesses[side][self._rank] & PACKED == PACKED:
                    ends[side] = staging[self._rank]
                    around[side] = copies.steps(side, [Copy(0, part.nbytes, ends[side])])

        def program(early: bool) -> Step:
            scratch = channel.packet_capacity, channel.packets
            launch = kernel.packets(blocks, channel.packets_sync, ends[X], ends[OUT], count, *scratch, early)
            return steps.chain([*around[X], launch, *around[OUT]])

        queued = program(early=False)
        fastest = self._capturable(self._as_graph(queued, copies.uses_memcpy), queued)
        # An early grid is resident beside the one that waits, and must leave room for the other ranks'.
        if self._planned and self._gpu.launches_early and 2 * blocks <= self._placement.blocks:
            fastest = replay.in_bursts(program(early=True), fastest)
        return Program(fastest, "packets")

    def _as_graph(self, queued: Step, uses_memcpy: bool) -> Step:
        """Replay a program as a graph, unless it has a memcpy: that is tied to memory which only a plan keeps."""
        return queued if uses_memcpy and not self._planned else replay.as_graph(self._gpu, queued)

    def _capturable(self, fastest: Step, queued: Step) -> Step:
        return replay.unless_captured(fastest, queued) if self._planned else fastest


def _traffic(pattern: Pattern, size: int, nbytes: int) -> int:
    """Return about how many bytes all ranks' moves read and write."""
    return nbytes * (2 * size if pattern.scatters == pattern.gathers else size + 1)
