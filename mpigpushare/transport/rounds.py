"""Any call on the GPUs of a node, as rounds of copies and tasks. Plans are made of these too."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import kernels
from ..algorithms import choice, schedule
from ..algorithms.moves import OUT, Counts, Kind, Pattern, X, largest_array
from ..algorithms.schedule import Executors, Share, Task
from ..algorithms.tasks import rows_of
from ..kernels import FEW_WORDS, Kernel, Variant, copies
from ..node.control import RECORD_BYTES
from ..node.membership import Membership
from ..sharing.mappings import Mappings
from . import copying
from .counters import Counters
from .gpus import Gpus
from .parts import Part, shares_of, unstaged_tasks
from .staging import Staging


class GpuRound(NamedTuple):
    """What one rank copies to its staging, executes, and copies from its staging."""

    copy_in: Sequence[copies.CopyTask]
    tasks: Sequence[Task]
    copy_out: Sequence[copies.CopyTask]


class Schedule(NamedTuple):
    """One rank's work. All ranks have equally many rounds."""

    rounds: Sequence[GpuRound]
    kernel: Kernel | None  # None if it launches none
    over_pcie: bool  # whether its staging is in host memory
    remark: str  # on the route, for the statistics


def variant_for(placement: choice.Placement, kind: Kind, words: int) -> Variant:
    """Return the kernel for tasks of so many words."""
    pairs = kind.element_op is not None and len(placement.gpu_of) <= 2
    tuning = kind.pattern.prefix, pairs, choice.takes_stripes(placement, kind.pattern)
    return Variant("slices", kind.element.name, kind.element_op, kernels.words_for(words), *tuning)


def staged_in(is_pinned: bool) -> str:
    return ", staged in host memory" if is_pinned else ", staged on the GPU"


class Scheduler:
    def __init__(self, membership: Membership, gpus: Gpus, mappings: Mappings, staging: Staging) -> None:
        assert gpus.placement
        self._control, self._gpu, self._gpus = membership.control, membership.need_gpu(), gpus
        self._placement, self._mappings, self._staging = gpus.placement, mappings, staging
        self._rank, self._size = membership.control.rank, membership.control.size

    def build(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, executors: Executors) -> Schedule:
        """Return this rank's work. Collective: the ranks confirm that they have their kernels and staging."""
        placement, pattern, rank = self._placement, kind.pattern, self._rank
        if not (nbytes := largest_array(pattern, self._size, sum([part.nbytes for part in parts]), counts)):
            return Schedule([], None, False, "")
        executors = executors._replace(detours=choice.detours(placement, nbytes))
        near, far = _stagers(pattern, executors, parts)
        shares = self._shares(kind, parts, counts, executors, stages=rank in near or rank in far)
        if is_chain := not (near or far) and choice.takes_chain(placement, kind, nbytes):
            kind = kind._replace(pattern=pattern._replace(prefix=False))  # each link is a plain reduction
        words = self._size * placement.in_kernel + choice.task_words(pattern, executors, len(parts))
        variant = variant_for(placement, kind, words) if rank in executors.ranks or placement.in_kernel else None
        is_pinned, needed = (
            choice.stages_in_host_memory(placement, nbytes),
            schedule.staging_needed(pattern, self._size, shares),
        )
        size = self._staging.size_for(needed, is_pinned or bool(far))
        staging, detours = self._set_up(variant, size, is_pinned, near, far)
        kernel = kernels.load(self._gpu, variant) if variant else None

        if is_chain:
            chain = schedule.chain_tasks(shares[0], rank, choice.CHAIN_CHUNK_BYTES)
            return Schedule([GpuRound((), each, ()) for each in chain], kernel, False, ", in a chain")
        if not near and not far:
            found = unstaged_tasks(kind, rank, parts, shares, counts, executors) if rank in executors.ranks else []
            return Schedule([GpuRound((), found, ())], kernel, False, "")
        rounds = [
            GpuRound(_copies(parts, X, each.copy_in), each.tasks, _copies(parts, OUT, each.copy_out))
            for each in schedule.rounds(
                pattern, shares, executors, rank, staging, size if needed <= size else size // 2, detours
            )
        ]
        remark = (staged_in(is_pinned) if near else "") + (", through host memory between some ranks" if far else "")
        return Schedule(rounds, kernel, is_pinned, remark)

    def run(self, work: Schedule, counters: Counters, stream: int) -> None:
        """Queue an ordinary call's rounds. One meeting says that a round is staged, and that the last is queued."""
        counter, control, copy_out = counters.enter(stream), self._control, GpuRound((), (), ()).copy_out
        for this in (*work.rounds, GpuRound((), (), ())) if work.rounds else ():
            mark = counter.copy(this.copy_in, stream, work.over_pcie) if this.copy_in else counter.mark(stream)
            records = control.exchange(mark.to_bytes(RECORD_BYTES, "little"))
            counter.wait(memoryview(records).cast("q")[:: RECORD_BYTES // 8], stream)
            if copy_out:
                counter.copy(copy_out, stream, work.over_pcie)
            if this.tasks and work.kernel:
                counter.launch(work.kernel, rows_of(this.tasks), self._placement.blocks, stream)
            copy_out = this.copy_out

    def _set_up(
        self, variant: Variant | None, size: int, is_pinned: bool, near: set[int], far: set[int]
    ) -> list[dict[int, int]]:
        """Return the addresses of the usual staging, and of that for detours. Unmapped ones mean nothing."""
        rank, mappings, staging = self._rank, self._mappings, self._staging

        def prepare() -> tuple[int, int, bool]:
            if variant:
                kernels.load(self._gpu, variant)
            if rank in near or rank in far:
                copies.copier(self._gpu).prepare(FEW_WORDS)
            usual = staging.region(size, is_pinned) if rank in near else 0
            return usual, staging.region(size, True, "detours") if rank in far else 0, bool(mappings.unannounced)

        *regions, news = zip(*self._control.confirm(prepare, "load its kernels and allocate its staging"), strict=True)
        if any(news):
            mappings.update(self._gpus.mapped_ranks, True)
        return [{r: mappings.bases.get(region, 0) for r, region in enumerate(row)} for row in regions]

    def _shares(
        self, kind: Kind, parts: Sequence[Part], counts: Counts | None, executors: Executors, stages: bool
    ) -> list[Share]:
        """Return each array with the moves that this rank executes and, if it `stages`, those that concern it."""
        rank = self._rank
        homes = [home for home, executor in enumerate(executors.of) if executor == rank]
        receivers, sender = ({rank, *homes}, rank) if stages else (homes, None)
        return shares_of(kind, parts, counts, self._mappings, receivers, sender)


def _stagers(pattern: Pattern, executors: Executors, parts: Sequence[Part]) -> tuple[set[int], set[int]]:
    """Return the ranks that need the usual staging, and those that need that of detours."""
    near, far = set[int](), set[int]()
    for part in parts:
        near |= schedule.stagers(pattern, executors, *part.accesses)
        if executors.detours:
            far |= schedule.stagers(pattern, executors, *part.accesses, detours=True)
    return near, far


def _copies(parts: Sequence[Part], side: int, runs: Sequence[schedule.Copy]) -> list[copies.CopyTask]:
    return [copying.task(view, run, side == OUT) for run in runs if (view := parts[run.array].views[side])]
