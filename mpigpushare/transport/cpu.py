"""Calls that this node's CPUs carry out in rounds: on host arrays, on a mix, or where the GPUs have no route.

Every rank executes its slices, and the ranks meet on the control page between rounds.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..algorithms import schedule
from ..algorithms.moves import OUT, Counts, Kind, X
from ..algorithms.schedule import ON_GPU, PACKED, Copy, Round
from ..arrays.view import flat_at
from ..cuda import steps
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing import legacy
from ..sharing.imports import Claim
from ..sharing.mappings import Mappings
from ..sharing.memory import Memory
from . import copying, scratch
from .counters import Counters
from .parts import Part, shares_of, unstaged_tasks
from .reducer import CHUNK_BYTES, Reducer


class CpuTransport:
    """All ranks make the same calls, so they set up what one needs together."""

    def __init__(self, membership: Membership, counters: Counters, mappings: Mappings) -> None:
        self._membership, self._counters, self._mappings = membership, counters, mappings
        self._control = control = membership.control
        #: The bytes of a round, and the most of an inline call. On 2 ranks of an EPYC a call of 1 MB takes 40 to 83 us
        #: inline, and one of 1.1 MB 113 to 211 us in rounds. More ranks have not been compared.
        self.half = (1 << 20) * (1 if control.size <= 4 else 2)
        self.executors = schedule.everyone(control.size, ON_GPU)
        self.scratch = np.empty(2 * CHUNK_BYTES, np.uint8)
        #: Takes a Kind's element and operation.
        self.reducer = functools.cache(functools.partial(Reducer, scratch=self.scratch))
        self._staging: tuple[Memory, Claim] | None = None
        self._bounce: Memory | None = None
        self._bouncers: set[int] = set()

    def run(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, stream: int) -> str:
        """Carry out this rank's work, and return its route."""
        pattern, rank, executors = kind.pattern, self._control.rank, self.executors
        stagers = set[int]().union(*[schedule.stagers(pattern, executors, *part.accesses) for part in parts])
        shares = shares_of(kind, parts, counts, self._mappings, (rank,), rank if rank in stagers else None)
        if not any(share.longest for share in shares):
            return "nothing to move"
        if stagers:
            self._provide_bounce(parts)
            rounds = schedule.rounds(pattern, shares, executors, rank, self.provide_staging(), self.half)
        else:
            rounds = [Round([], unstaged_tasks(kind, rank, parts, shares, counts, executors), [])]
        with np.errstate(all="ignore"):
            self._in_rounds(kind, parts, rounds, bool(stagers), stream)
        return "the CPUs" + (", staged" if stagers else "")

    def trim(self) -> None:
        self._staging, self._bounce, self._bouncers = None, None, set()

    def provide_staging(self) -> dict[int, int]:
        """Return where each rank's two halves begin. Collective, the first time."""
        size = self._control.size
        if not self._staging:
            self._staging = scratch.host_memory(self._membership, 2 * self.half * size, None, "its staging")
        return {rank: self._staging[0].ptr + 2 * self.half * rank for rank in range(size)}

    def _provide_bounce(self, parts: Sequence[Part]) -> None:
        """Allocate what strided GPU arrays pass through: kernels cannot use host memory that is not pinned."""
        strided, control = ON_GPU | PACKED, self._control
        ranks = {
            r for part in parts for side in part.accesses for r, bits in enumerate(side) if bits & strided == strided
        }

        def allocate() -> None:
            if control.rank in ranks and not self._bounce:
                self._bounce = legacy.allocate(self._membership.need_gpu(), copying.BOUNCE_BYTES)

        if ranks - self._bouncers:
            control.confirm(allocate, "allocate its staging")
            self._bouncers |= ranks

    def _in_rounds(
        self, kind: Kind, parts: Sequence[Part], rounds: Sequence[Round], is_staged: bool, stream: int
    ) -> None:
        """One meeting says both that a round is staged and that the round before it is done.

        After the last, touch no other rank's staging: that rank may have put its next inline x there.
        """
        reducer, copy_out = self.reducer(kind.element, kind.element_op), list[Copy]()
        for this in rounds:
            if is_staged:
                self._copy(parts, X, this.copy_in, stream)
                self._control.exchange()
            self._copy(parts, OUT, copy_out, stream)
            for nbytes, *ends in this.tasks:
                sources, targets = ([flat_at(each, nbytes, reducer.storage) for each in side] for side in ends)
                reducer.run(sources, targets, kind.pattern.prefix)
            copy_out = this.copy_out
        self._control.exchange()
        self._copy(parts, OUT, copy_out, stream)

    def _copy(self, parts: Sequence[Part], side: int, runs: Sequence[Copy], stream: int) -> None:
        """Copy runs of X to host memory, or of OUT from it, and wait for that."""
        queued: list[Step] = []
        for run in runs:
            view = parts[run.array].views[side]
            assert view
            if view.on_gpu:
                queued += copying.unpinned_copies(self._membership.need_gpu(), view, run, side == OUT, self._bounce)
            else:
                copying.on_host(view, run, unpack=side == OUT)
        if queued:
            self._counters.finish(stream)  # a copy to pageable memory would wait for it out of Ctrl-C's reach
            steps.chain(queued)(stream)
            self._counters.finish(stream)
