"""Calls that this node's CPUs carry out: on host arrays, on a mix, or where the GPUs cannot use shared memory.

A small x is inline: it comes along with its record, and each rank works out its own result. Otherwise every rank
executes its slices, and the ranks meet on the control page between rounds.
"""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from ..algorithms import schedule
from ..algorithms.moves import OUT, Counts, Kind, X, longest_move, moves_of
from ..algorithms.schedule import NOT_INLINE, ON_GPU, PACKED, Copy, Round, Share
from ..arrays.view import View, flat_at
from ..cuda import steps
from ..cuda.steps import Step
from ..node.control import MAILBOX_BYTES
from ..node.membership import Membership
from ..sharing import legacy
from ..sharing.memory import Memory
from ..sharing.peers import PeerMappings
from . import packing
from .fold import CHUNK_BYTES, Action, Folder
from .parts import NOTHING, Part, Program
from .scratch import Staging
from .stream_order import StreamOrder

_INLINE_FOLD_BYTES = 128 << 10  # that one rank reads
_BOUNCE_BYTES = 2 << 20
_MOST_PREPARED = 256  # rounds times ranks: a longer program prepares each round as it comes to it


class CpuTransport:
    """Builds one rank's programs. All ranks ask for the same calls, so they set up what one needs together."""

    def __init__(self, membership: Membership, order: StreamOrder, mappings: PeerMappings) -> None:
        self._membership, self._order, self._mappings = membership, order, mappings
        self._control = control = membership.control
        self.half = (1 << 20) * (1 if control.size <= 4 else 2)
        self.executors = schedule.everyone(control.size, ON_GPU)
        self.scratch = np.empty(2 * CHUNK_BYTES, np.uint8)
        self._folder = functools.cache(functools.partial(Folder, scratch=self.scratch))
        self._staging = Staging(membership)
        self._bounce: Memory | None = None
        self._bouncers: set[int] = set()

    def takes_inline(self, kind: Kind, nbytes: int, skip: int) -> bool:
        """Say whether an x is small enough to come along with its record, after `skip` bytes of the mailbox."""
        return skip + nbytes <= MAILBOX_BYTES and not (kind.fold and self._control.size * nbytes > _INLINE_FOLD_BYTES)

    def inliner(self, x: View, nbytes: int, skip: int) -> Step:
        """Return the step that puts x in the next record's mailbox."""
        control = self._control
        boxes, rank, ptr = control.mailbox_addresses, control.rank, x.ptr
        if x.contiguous:

            def copy(stream: int) -> None:
                ctypes.memmove(boxes[~control.steps & 1][rank] + skip, ptr, nbytes)

            return copy
        packs = [self.copier([(x, None)], X, [Copy(0, nbytes, each[rank] + skip)]) for each in boxes]
        return lambda stream: packs[~control.steps & 1](stream)

    def program(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, access: int) -> Program:
        """Return this rank's work. `access` has the bits of all ranks' arrays."""
        if not access & (ON_GPU | NOT_INLINE):
            return self._inline(kind, parts[0], counts)
        pattern, rank, size, executors = kind.pattern, self._control.rank, self._control.size, self.executors
        stagers = set[int]().union(*[schedule.stagers(pattern, executors, *part.accesses) for part in parts])
        shares = [
            Share(
                moves_of(kind, size, part.nbytes, counts, (rank,), rank if rank in stagers else None),
                longest_move(pattern, size, part.nbytes, counts),
                part.accesses,
                self._mappings.addresses(*part[1:], unless=ON_GPU),
            )
            for part in parts
        ]
        if not any(share.longest for share in shares):
            return NOTHING
        if stagers:
            self._provide_bounce(parts)
            staging = self._staging.in_host_memory(2 * self.half, None)
            rounds = schedule.rounds(pattern, shares, executors, rank, staging, self.half)
        else:
            tasks = [schedule.direct_tasks(share.moves, executors, rank, *share.addresses) for share in shares]
            rounds = [Round([], [task for each in tasks for task in each], [])]
        route = "the CPUs" + ", staged" * bool(stagers)
        return Program(self._in_rounds(kind, parts, rounds, bool(stagers)), route, size * (len(rounds) + len(parts)))

    def copier(self, views: Sequence[tuple[View | None, View | None]], side: int, runs: Sequence[Copy]) -> Step:
        """Return the step that copies runs of X to host memory, or of OUT from it, and waits for that."""
        actions: list[Action] = []
        queued: list[Step] = []
        for run in runs:
            view = views[run.array][side]
            assert view
            if view.on_gpu:
                queued += self._gpu_copies(view, run, unpack=side == OUT)
            else:
                actions += packing.host_copies(view, run, unpack=side == OUT)
        order = self._order

        def copy(stream: int) -> None:
            for action in actions:
                action()
            if queued:
                order.finish(stream)  # a copy to pageable memory would wait for it out of Ctrl-C's reach
                order.run(steps.chain(queued), stream)
                order.finish(stream)

        return copy

    def prepare_bounce(self) -> None:
        """Allocate what `copier` needs for a strided GPU array: kernels cannot use host memory that is not pinned."""
        self._bounce = self._bounce or legacy.allocate(self._membership.need_gpu(), _BOUNCE_BYTES)

    def trim(self) -> None:
        """Let go of the staging. No program that was built before may run again."""
        self._staging.drop()
        self._bounce, self._bouncers = None, set()

    def _provide_bounce(self, parts: Sequence[Part]) -> None:
        strided, control = ON_GPU | PACKED, self._control
        ranks = {
            r for part in parts for side in part.accesses for r, bits in enumerate(side) if bits & strided == strided
        }
        if ranks - self._bouncers:
            control.confirm(lambda: self.prepare_bounce() if control.rank in ranks else None, "allocate its staging")
            self._bouncers |= ranks

    def _gpu_copies(self, view: View, run: Copy, unpack: bool) -> list[Step]:
        packer = packing.GpuPacker(view, self._membership.need_gpu())
        if view.contiguous:
            return [packer.step(run, unpack)]
        assert self._bounce
        found: list[Step] = []
        for start in range(0, run.nbytes, _BOUNCE_BYTES):
            piece = Copy(run.offset + start, min(_BOUNCE_BYTES, run.nbytes - start), self._bounce.ptr)
            if unpack:
                found += steps.copy(piece.staging, run.staging + start, piece.nbytes), packer.step(piece, True)
            else:
                found += packer.step(piece, False), steps.copy(run.staging + start, piece.staging, piece.nbytes)
        return found

    def _inline(self, kind: Kind, part: Part, counts: Counts | None) -> Program:
        control, out = self._control, part.views[OUT]
        if not out or not (nbytes := out.nbytes):
            return NOTHING
        rank, storage, folder = control.rank, kind.element.storage, self._folder(kind.element, kind.fold)
        moves = moves_of(kind, control.size, part.nbytes, counts, (rank,))
        skips, spare = (
            part.offsets[X],
            np.empty(nbytes, np.uint8) if part.accesses[OUT][rank] & PACKED == PACKED else None,
        )
        address = out.ptr if spare is None else spare.ctypes.data
        by_parity: list[list[Action]] = [[], []]

        def prepare(boxes: Sequence[int]) -> list[Action]:
            actions = []
            for length, sources, source_offset, targets, target_offset, _, _, _ in moves:
                if rank in targets:
                    ranks = sources[: rank + 1] if kind.pattern.prefix else sources
                    terms = [flat_at(boxes[r] + skips[r] + source_offset, length, storage) for r in ranks]
                    actions.append(folder.prepare(terms, [flat_at(address + target_offset, length, storage)]))
            return actions if spare is None else actions + packing.host_copies(out, Copy(0, spare.size, address), True)

        def run(stream: int) -> None:
            parity = control.steps & 1
            if not (actions := by_parity[parity]):
                actions = by_parity[parity] = prepare(control.mailbox_addresses[parity])
            for action in actions:
                action()

        return Program(quietly(kind, run), "the CPUs, inline", control.size)

    def _in_rounds(self, kind: Kind, parts: Sequence[Part], rounds: Sequence[Round], is_staged: bool) -> Step:
        control, views = self._control, [part.views for part in parts]
        storage, folder = kind.element.storage, self._folder(kind.element, kind.fold)

        def prepare(this: Round) -> tuple[Step, list[Action], Step]:
            folds = [
                folder.prepare(
                    [flat_at(address, nbytes, storage) for address in sources],
                    [flat_at(address, nbytes, storage) for address in targets],
                    kind.pattern.prefix,
                )
                for nbytes, sources, targets in this.tasks
            ]
            return self.copier(views, X, this.copy_in), folds, self.copier(views, OUT, this.copy_out)

        prepared = list(map(prepare, rounds)) if len(rounds) * control.size <= _MOST_PREPARED else None

        def run(stream: int) -> None:
            # One meeting says both that a round is staged and that the round before it is done.
            copy_out = NOTHING.run
            for copy_in, folds, next_copy_out in prepared or map(prepare, rounds):
                if is_staged:
                    copy_in(stream)
                    control.exchange()
                copy_out(stream)
                for fold in folds:
                    fold()
                copy_out = next_copy_out
            control.exchange()
            copy_out(stream)

        return quietly(kind, run)


def quietly(kind: Kind, step: Step) -> Step:
    """Return a step in which an overflow is a result like any other, as on a GPU.

    A warning that the user has turned into an error would stop one rank.
    """
    if not kind.fold or kind.element.kind not in "fc":
        return step

    def run(stream: int) -> None:
        with np.errstate(all="ignore"):
            step(stream)

    return run
