"""Calls that this node's CPUs carry out: on host arrays, on a mix, or where the GPUs cannot use shared memory.

Unless the call is inline, every rank executes its slices, and the ranks meet on the control page between rounds.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..algorithms import schedule
from ..algorithms.moves import OUT, Counts, Kind, X, longest_move, moves_of
from ..algorithms.schedule import NOT_INLINE, ON_GPU, PACKED, Copy, Round, Share
from ..arrays.view import View, flat_at
from ..cuda import steps
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing import legacy
from ..sharing.memory import Memory
from ..sharing.peers import PeerMappings
from . import inline, packing
from .fold import CHUNK_BYTES, Action, Folder, quietly
from .parts import NOTHING, Launcher, Part, Program
from .scratch import Staging
from .stream_order import StreamOrder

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

    def launcher(self, kind: Kind, part: Part, counts: Counts | None, access: int) -> Launcher | None:
        """Return this rank's work in an inline call; None for any other. `access` has the bits of all ranks' arrays."""
        if access & (ON_GPU | NOT_INLINE):
            return None
        receiver = inline.Receiver(self._control, kind, part, counts, self._folder(kind.element, kind.fold))
        return Launcher(receiver.bind, "the CPUs, inline")

    def program(self, kind: Kind, parts: Sequence[Part], counts: Counts | None) -> Program:
        """Return this rank's work in a call that is not inline."""
        pattern, rank, size, executors = kind.pattern, self._control.rank, self._control.size, self.executors
        stagers = set[int]().union(*[schedule.stagers(pattern, executors, *part.accesses) for part in parts])
        shares = [
            Share(
                moves_of(kind, size, part.nbytes, counts, (rank,), rank if rank in stagers else None),
                longest_move(pattern, size, part.nbytes, counts),
                part.accesses,
                self._mappings.addresses(part.accesses, part.offsets, unless=ON_GPU),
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
            rounds = [Round([], schedule.direct_tasks(shares, executors, rank), [])]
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
                queued += packing.unpinned_copies(self._membership.need_gpu(), view, run, side == OUT, self._bounce)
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
        self._bounce = self._bounce or legacy.allocate(self._membership.need_gpu(), packing.BOUNCE_BYTES)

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
