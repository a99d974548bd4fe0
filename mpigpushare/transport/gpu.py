"""Calls in which every array is on a GPU of this node."""

import functools
from collections.abc import Sequence

from .. import kernels
from ..algorithms import choice, schedule
from ..algorithms.choice import BLOCK_BYTES, IN_KERNEL, LAST_TO_ARRIVE
from ..algorithms.moves import OUT, Counts, Kind, X, largest_array, longest_move, moves_of
from ..algorithms.schedule import FOR_FIRST_RANK, PACKED, PRIVATE, Executors, Round, Share
from ..algorithms.tasks import TaskWords, unit_moves
from ..cuda.steps import Step
from ..kernels import MANY_WORDS, Kernel, Variant
from ..node.membership import Membership
from ..node.segment import round_up
from ..sharing.peers import PeerMappings
from . import one_round, packing, protocols
from .channel import Channel
from .gpus import Gpus
from .parts import NOTHING, Launcher, Part, Program
from .protocols import InKernels, LastToArrive, Protocol, StreamFlags
from .replay import Replay
from .scratch import Staging

# The sizes of a half of a rank's staging. A call takes the smallest that holds it, or else rounds of the largest.
DEVICE_STAGING_BYTES: tuple[int, ...] = (256 << 10, 4 << 20, 32 << 20)
PINNED_STAGING_BYTES: tuple[int, ...] = (128 << 10, 2 << 20)
HOST_ROUTE_STAGING_BYTES: tuple[int, ...] = (128 << 10, 8 << 20)
_WHOLE_BYTES = 4 << 20  # beyond this it matters that each of several executors need not stage its own slice


class GpuTransport:
    """Builds one rank's programs. All ranks ask for the same calls, so they set up what one needs together.

    A `planned` one serves a single plan: its programs can be captured, and its scratch is no larger than they need.
    Below, `access` has the bits of all ranks' arrays.
    """

    def __init__(self, membership: Membership, gpus: Gpus, mappings: PeerMappings, planned: bool) -> None:
        placement = gpus.placement
        assert placement
        self._membership, self._placement, self._mappings, self._planned = membership, placement, mappings, planned
        self._gpu, self._rank, self._size = membership.need_gpu(), membership.control.rank, membership.control.size
        self._may_execute, self._executors_for = self._rank in placement.executor_of, gpus.executors_for
        self._staging, self._mapped_ranks = Staging(membership), gpus.mapped_ranks
        self._channel: Channel | None = None
        self._protocols: dict[tuple[str, tuple[int, ...]], Protocol] = {}
        self._kernels: dict[tuple[Variant, str], Kernel | None] = {}

    def launcher(self, kind: Kind, part: Part, counts: Counts | None, access: int, bound: int) -> Launcher | None:
        """Return this rank's work in calls whose arrays have up to `bound` bytes; None if that takes rounds."""
        placement, pattern, size, rank = self._placement, kind.pattern, self._size, self._rank
        if choice.detours(placement, bound) or choice.takes_chain(placement, kind, bound):
            return None
        waiting, executors = self._executors_for(pattern, bool(access & FOR_FIRST_RANK), kind.root)
        packets = choice.takes_packets(placement, kind, bound, all_mapped=not access & PRIVATE)
        together = not packets and not access & PRIVATE and choice.shares_tiles(placement, pattern, bound)
        executors = schedule.anyone(rank, size) if together else executors
        words = size * (waiting == IN_KERNEL) + (0 if packets else choice.task_words(pattern, executors, 1))
        staged = [
            [
                bits & PACKED == PACKED if packets else executors.needs_staging(pattern, side, r, bits)
                for r, bits in enumerate(row)
            ]
            for side, row in enumerate(part.accesses)
        ]
        stagers = {r for row in staged for r, is_staged in enumerate(row) if is_staged}
        pinned = not packets and choice.stages_in_host_memory(placement, bound)
        out_at = round_up(bound, 128) if pattern.scatters or pattern.gathers else 0
        most = 2 * self._halves(pinned)[-1]
        if words > MANY_WORDS or (
            stagers and out_at + bound > (most if len(executors.ranks) == 1 else min(most, _WHOLE_BYTES))
        ):
            return None

        channel = self._channel or self._open(-(-bound // BLOCK_BYTES) * packets)
        kernel = self._kernel(kind, "packets" if packets else "slices", words)
        staging, copier, route = dict[int, int](), None, "packets" if packets else waiting
        if stagers:
            staging = self._provide_staging(pinned, stagers, self._staging_size(pinned, out_at + bound, halves=2)[1])
            copier = self._copier(kind, 3) if not pinned and bound <= packing.KERNEL_COPY_BYTES else None
            route += _staged_in(pinned)
        ends, own = [], list[one_round.Stager | None]([None, None])
        for side, (row, view) in enumerate(zip(part.accesses, part.views, strict=True)):
            for r, bits in enumerate(row):
                if staged[side][r]:
                    ends.append((staging[r] + side * out_at, False))
                else:
                    ends.append(
                        (
                            self._mappings.base(r, bits)
                            if r == rank or (rank in executors.ranks and not packets)
                            else 0,
                            True,
                        )
                    )
            if view and staged[side][rank]:
                packed = None if view.plain else view
                own[side] = one_round.stager(self._gpu, side, staging[rank] + side * out_at, packed, copier)
        has_memcpy = any(
            each and view and view.contiguous and not (copier and view.plain)
            for each, view in zip(own, part.views, strict=True)
        )
        is_short = (
            len(executors.ranks) == 1
            and not stagers
            and choice.traffic(pattern, size, bound) <= protocols.SHORT_ROUND_BYTES
        )
        how = Replay(self._gpu, self._planned, has_memcpy, is_short)
        if packets:
            assert kernel
            return Launcher(one_round.Packets(channel, own, how, placement, kind, kernel, ends).bind, route)
        work = None
        if kernel and (rank in executors.ranks or waiting == IN_KERNEL):
            moves = unit_moves(kind, size, executors, rank) if rank in executors.ranks else []
            slice_of = (executors.ranks.index(rank) if moves else 0), len(executors.ranks)
            work = kernel, TaskWords(kind, moves, ends, counts, slice_of)
        protocol = InKernels(channel, together) if waiting == IN_KERNEL else self._protocol(waiting, executors)
        return Launcher(one_round.Slices(channel, own, how, placement, kind, protocol, work, together).bind, route)

    def program(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, access: int, repeats: bool) -> Program:
        """Return this rank's work in any call: of a list, or of many rounds."""
        placement, pattern, size, rank = self._placement, kind.pattern, self._size, self._rank
        if not (nbytes := largest_array(pattern, size, sum([part.nbytes for part in parts]), counts)):
            return NOTHING
        waiting, executors = self._executors_for(pattern, bool(access & FOR_FIRST_RANK), kind.root)
        channel, waits = self._channel or self._open(0), waiting == IN_KERNEL
        near = set[int]().union(*[schedule.stagers(pattern, executors, *part.accesses) for part in parts])
        far = set[int]()
        if detours := choice.detours(placement, nbytes):
            executors = executors._replace(detours=detours)
            far = far.union(*[schedule.stagers(pattern, executors, *part.accesses, detours=True) for part in parts])
        stagers = near | far
        is_chain = not stagers and choice.takes_chain(placement, kind, nbytes)
        words = size * waits + choice.task_words(pattern, executors, len(parts))
        kernel = self._kernel(
            kind._replace(pattern=pattern._replace(prefix=False)) if is_chain else kind, "slices", words
        )
        homes = [home for home, executor in enumerate(executors.of) if executor == rank]
        shares = [
            Share(
                moves_of(kind, size, part.nbytes, counts, *(({rank, *homes}, rank) if rank in stagers else (homes,))),
                longest_move(pattern, size, part.nbytes, counts),
                part.accesses,
                self._addresses(part) if homes else ((), ()),
            )
            for part in parts
        ]
        pinned, copier, route = choice.stages_in_host_memory(placement, nbytes), None, waiting
        if stagers:
            half, room = self._staging_size(pinned, schedule.staging_needed(pattern, size, shares), bool(far))
            staging = self._provide_staging(pinned, near, room) if near else {}
            detour = self._provide_staging(True, far, room) if far else None
            copier = self._copier(kind, 3 * max(len(parts), size)) if not pinned or len(parts) > 1 else None
            rounds = schedule.rounds(pattern, shares, executors, rank, staging, half, detour)
            route += _staged_in(pinned) * bool(near) + ", through host memory between some ranks" * bool(far)
        elif is_chain:
            rounds = [Round([], tasks, []) for tasks in schedule.chain_tasks(shares[0], rank, choice.CHAIN_CHUNK_BYTES)]
            route += ", in a chain"
        else:
            rounds = [Round([], schedule.direct_tasks(shares, executors, rank) if homes else [], [])]

        def launch(tasks: Sequence[schedule.Task]) -> protocols.Launch | None:
            if not kernel or not (homes or waits):
                return None
            if waits:
                blocks = choice.waiting_blocks(placement, pattern, nbytes)
                return functools.partial(kernel.slices, blocks, tasks, barriers=channel.barriers)
            blocks = sum([-(-task[0] // BLOCK_BYTES) for task in tasks])
            return functools.partial(kernel.slices, min(blocks, placement.blocks) or 1, tasks)

        copies = packing.GpuCopies(self._gpu, [part.views for part in parts], copier, pinned)
        each = [(copies.steps(X, r.copy_in), launch(r.tasks), copies.steps(OUT, r.copy_out)) for r in rounds]
        protocol = InKernels(channel, False) if waits else self._protocol(waiting, executors)
        if len(each) > 1:
            return Program(protocol.several_rounds(each, self._planned), route, len(each) + len(parts))
        how = Replay(self._gpu, self._planned, copies.uses_memcpy, False) if repeats else None
        return Program(protocol.one_round(each[0], how), route, len(parts))

    def fence(self) -> Step:
        """Return a step that puts every rank's earlier work before any rank's later work."""
        return StreamFlags(self._channel or self._open(0), [0]).fence if self._size > 1 else NOTHING.run

    def trim(self) -> None:
        """Let go of the staging. No program that was built before may run again."""
        self._staging.drop()

    def close(self) -> None:
        """Let go of everything, once this rank's work has finished."""
        self.trim()
        if self._channel:
            self._channel.close()
        self._channel, self._protocols = None, {}

    def _addresses(self, part: Part) -> tuple[list[int], list[int]]:
        """Return where the ranks' arrays lie for an executor. Those that it has not mapped mean nothing."""
        accesses: Sequence[Sequence[int]] = part.accesses
        if self._placement.broken:
            accesses = [[bits * (r in self._mapped_ranks) for r, bits in enumerate(row)] for row in accesses]
        return self._mappings.addresses(accesses, part.offsets)

    def _open(self, packet_blocks: int) -> Channel:
        placement = self._placement
        channel = Channel(self._membership, placement, packet_blocks if self._planned else placement.packet_blocks)
        self._channel = channel
        return channel

    def _protocol(self, waiting: str, executors: Executors) -> Protocol:
        assert self._channel
        if (key := (waiting, tuple(executors.ranks))) not in self._protocols:
            is_last = waiting == LAST_TO_ARRIVE
            self._protocols[key] = LastToArrive(self._channel) if is_last else StreamFlags(self._channel, key[1])
        return self._protocols[key]

    def _kernel(self, kind: Kind, name: str, words: int) -> Kernel | None:
        """Return the kernel of a collective, or None if this rank launches none."""
        pairs = name == "slices" and kind.fold is not None and self._size <= 2
        tuning = kind.pattern.prefix, pairs, choice.takes_stripes(self._placement, kind.pattern)
        variant = Variant(name, kind.element.name, kind.fold, kernels.words_for(words), *tuning)
        return self._load(variant, self._may_execute or self._placement.in_kernel, "collective")

    def _copier(self, kind: Kind, words: int) -> Kernel | None:
        variant = Variant("slices", f"uint{8 * min(kind.element.itemsize, 8)}", None, kernels.words_for(words))
        return self._load(variant, True, "staging")

    def _load(self, variant: Variant, is_needed: bool, use: str) -> Kernel | None:
        """Load a kernel on the ranks that need it. Collective, the first time for each use."""
        if (variant, use) not in self._kernels:
            self._membership.control.confirm(lambda: is_needed and kernels.load(self._gpu, variant), "load a kernel")
            self._kernels[variant, use] = kernels.load(self._gpu, variant) if is_needed else None
        return self._kernels[variant, use]

    def _halves(self, pinned: bool, has_detours: bool = False) -> tuple[int, ...]:
        if has_detours or not self._placement.mapped:
            return HOST_ROUTE_STAGING_BYTES
        return PINNED_STAGING_BYTES if pinned else DEVICE_STAGING_BYTES

    def _staging_size(self, pinned: bool, needed: int, has_detours: bool = False, halves: int = 1) -> tuple[int, int]:
        """Return the size of a half, and of the whole. If it can be, so many `halves` hold the `needed` bytes."""
        sizes = self._halves(pinned, has_detours)
        half = next((half for half in sizes if needed <= halves * half), sizes[-1])
        return (needed, needed) if self._planned and needed <= halves * half else (half, 2 * half)

    def _provide_staging(self, pinned: bool, ranks: set[int], nbytes: int) -> dict[int, int]:
        """Return these ranks' addresses. Collective, the first time."""
        if pinned:
            return self._staging.in_host_memory(round_up(nbytes, 128), self._gpu)
        return self._staging.on_gpus(nbytes, ranks, self._mapped_ranks)


def _staged_in(pinned: bool) -> str:
    return ", staged in host memory" if pinned else ", staged on the GPU"
