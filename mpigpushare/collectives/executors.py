"""A call on the GPUs of one node, in one launch of each executor. No stream waits for work that is not yet queued:

1. Each rank stages the arrays that its executors cannot reach, and posts its record with a mark behind its input.
2. Each executor queues waits for those marks and its kernel, and answers with the kernel's mark.
3. Each rank queues waits for the answers, and copies out of its staging.
"""

import collections
import functools
import operator
from collections.abc import Iterable, Sequence

from .. import kernels
from ..algorithms import choice
from ..algorithms.moves import OUT, Kind, X, largest_array
from ..algorithms.schedule import Executors
from ..algorithms.tasks import Executor, Rows, rows_of
from ..arrays.operand import Operand
from ..calls.worker import Worker
from ..kernels import Kernel, copies
from ..node.membership import Membership
from ..node.segment import handoff_fence
from ..transport import rounds
from ..transport.staging import Staging
from .access import Access
from .agreement import EXECUTORS, FIELDS, MARK, REMARKS, STAGED, VMM_ARRAY
from .algorithm import Algorithm, Places
from .call import Call
from .in_rounds import runs_on_gpus
from .pauses import ForMarks, Pause, Steps

_MANY_ARRAYS = 20  # whose tasks never fit the short argument


class _Prepared:
    """How the calls of one kind are carried out."""

    def __init__(self, kind: Kind, rank: int, executors: Executors, kernel: Kernel | None) -> None:
        self.ranks, self.kernel = executors.ranks, kernel
        self.executor = Executor(kind, rank, len(executors.of), executors) if rank in executors.ranks else None
        self.is_alone = list(executors.ranks) == [rank]
        #: Whether no other rank touches this rank's X, and its OUT.
        self.is_local = executors.is_local(kind.pattern, X, rank), executors.is_local(kind.pattern, OUT, rank)


class ByExecutors(Algorithm):
    number, title = EXECUTORS, "executors"

    def __init__(
        self, membership: Membership, worker: Worker, access: Access, places: Places, staging: Staging
    ) -> None:
        assert access.gpus and access.gpus.placement
        self._control, self._gpu = membership.control, membership.need_gpu()
        self._rank, self._size = membership.control.rank, membership.control.size
        self._gpus, self._placement = access.gpus, access.gpus.placement
        self._counters, self._mappings = worker.counters, worker.mappings
        self._access, self._places, self._staging = access, places, staging
        self._may_take_rounds = bool(self._placement.broken or self._placement.slow or self._placement.in_kernel)
        self.executors = functools.cache(functools.partial(choice.executors_for, self._placement))
        self._prepared: dict[tuple[int, int], _Prepared] = {}
        # Of the call that has been proposed:
        self._current: _Prepared
        self._copies_out: Sequence[copies.CopyTask] = ()
        self._staged_outs: Sequence[tuple[int, int]] = ()  # each one's place in the list, and its address
        self._is_over_pcie = False

    def suits(self, call: Call) -> bool:
        if not self._may_take_rounds:
            return True
        largest = largest_array(call.kind.pattern, self._size, call.nbytes, None)
        return not choice.detours(self._placement, largest) and not choice.takes_chain(
            self._placement, call.kind, largest
        )

    def is_written_by_peers(self, call: Call) -> bool:
        pattern = call.kind.pattern
        return not self.executors(pattern, call.kind.root).is_local(pattern, OUT, self._rank)

    def propose(self, call: Call) -> bool:
        """Step 1, but for posting the record, which the runner does."""
        for kind in call.mixed_kinds:  # so that their kernels are loaded
            self._load(kind, len(call.inputs))
        self._current = prepared = self._load(call.kind, len(call.inputs))
        staged: dict[int, Operand] = {}
        places = self._reach(call, call.xs, X, staged)
        is_in_place = call.outs is call.xs and not staged and prepared.is_local[X] == prepared.is_local[OUT]
        places += places if is_in_place else self._reach(call, call.outs, OUT, staged)
        self._copies_out, copies_in = (), list[copies.CopyTask]()
        if staged and not self._stage(call, staged, places, copies_in):
            return False
        if self._gpus.has_faults and any(map(self._access.is_in_vmm, call.arrays())):
            call.remarks |= VMM_ARRAY
        self._places.give(call, places)
        counters = self._counters
        counter = counters.enter_collective(call.stream, call.after)
        if copies_in:
            counters.last_collective = counter.copy(copies_in, call.stream, self._is_over_pcie)
        elif self.number == EXECUTORS and not prepared.is_alone:
            counters.last_collective = counter.mark(call.stream)
        call.mark = counters.last_collective
        return True

    def run(self, call: Call, fields: Sequence[int]) -> Steps[None] | None:
        """Step 2."""
        if self._gpus.has_faults:
            self._note_faults(fields)
        if self._current.executor:
            counters, stream, mark, launches = self._counters, call.stream, 0, self._launches(call, fields)
            counter = counters.enter_collective(stream, call.after)
            counter.wait(fields[MARK::FIELDS], stream)
            for kernel, rows in launches:
                if rows[0]:
                    mark = counter.launch(kernel, rows, self._placement.blocks, stream)
            counters.last_collective = mark = mark or counter.mark(stream)
            self._control.answers()[self._rank] = ~mark
        if not self._current.is_alone:
            return self._follow_executors(call)
        if self._copies_out:
            self._finish(call, ())
        return None

    def route(self, call: Call, fields: Sequence[int]) -> str:
        is_staged = any(each & STAGED for each in fields[REMARKS::FIELDS])
        is_pinned = choice.stages_in_host_memory(self._placement, call.nbytes)
        return self.title + (rounds.staged_in(is_pinned) if is_staged else "")

    def _reach(self, call: Call, arrays: Sequence[Operand], side: int, staged: dict[int, Operand]) -> list[int]:
        """Return where executors find the xs or the outs. Add those that they cannot reach to `staged`, by position."""
        is_local, places = self._current.is_local[side], list[int]()
        for each in arrays:
            if is_local and not each.is_packed:
                places += 0, each.ptr
            elif each.nbytes and (place := self._access.mapped(call, each, side)):
                places += place
            else:
                if each.nbytes:
                    staged[2 * side * len(arrays) + len(places)] = each
                places += 0, 0
        return places or [0, 0] * len(call.inputs)

    def _stage(
        self, call: Call, staged: dict[int, Operand], places: list[int], copies_in: list[copies.CopyTask]
    ) -> bool:
        """Give arrays places in the staging, if it holds them. An out of x's shape takes x's place."""
        pattern, outs_at, used = call.kind.pattern, len(places) // 2, 0
        for at, array in staged.items():
            if at - outs_at in staged and not (pattern.scatters or pattern.gathers or pattern.exclusive):
                places[at + 1] = places[at - outs_at + 1]
            else:
                places[at + 1], used = used, used + (array.nbytes + 127 & -128)
        self._is_over_pcie = is_pinned = choice.stages_in_host_memory(self._placement, used)
        if (size := self._staging.size_for(used, is_pinned)) < used:
            return False
        region, copies_out, staged_outs = self._staging.region(size, is_pinned), [], []
        for at, array in staged.items():
            places[at], address = region, self._mappings.bases[region] + places[at + 1]
            if at < outs_at:
                copies_in.append(copies.task(array.nbytes, array.ptr, address, array.layout))
            else:
                copies_out.append(copies.task(array.nbytes, address, array.ptr, (), array.layout))
                staged_outs.append(((at - outs_at) // 2, address))
        self._counters.copier.prepare(sum(map(len, copies_out or copies_in)))  # while a failure can still be agreed on
        self._copies_out, self._staged_outs = copies_out, staged_outs
        call.remarks |= STAGED
        return True

    def _note_faults(self, fields: Sequence[int]) -> None:
        runs_on_gpus(self._gpus, any(each & VMM_ARRAY for each in fields[REMARKS::FIELDS]))

    def _launches(self, call: Call, fields: Sequence[int]) -> Iterable[tuple[Kernel, Rows]]:
        """Return this rank's kernels, each with its tasks. A rank without any still meets the others in each."""
        places, count = self._places.of_all(call, fields), len(call.inputs)
        kernel, executor = self._current.kernel, self._current.executor
        bases = map(self._mappings.bases.__getitem__, places[::2])
        addresses = [*map(operator.add, bases, places[1::2])] if executor else []
        assert kernel
        if not call.mixed_kinds:
            return ((kernel, executor.rows(addresses, call.units, call.counts) if executor else rows_of(())),)
        found: dict[Kernel, list[Rows]] = collections.defaultdict(list)
        for index, kind in enumerate(call.mixed_kinds):
            prepared = self._load(kind, count)
            assert prepared.kernel
            own = prepared.executor and prepared.executor.rows(addresses[index::count], [call.units[index]], None)
            found[prepared.kernel].append(own or rows_of(()))
        return [(kernel, _joined(parts)) for kernel, parts in found.items()]

    def _follow_executors(self, call: Call) -> Steps[None]:
        """Step 3."""
        words, ranks, counters = self._control.answers(), self._current.ranks, self._counters
        answer_of = words.__getitem__
        yield Pause(self._control, lambda: all(map(answer_of, ranks)), lambda: [r for r in ranks if not words[r]])
        handoff_fence()
        answers = [*map(operator.invert, map(answer_of, ranks))]
        if not call.may_wait:
            yield ForMarks(counters, (*answers, call.after, counters.last_collective), True)
        self._finish(call, answers)

    def _finish(self, call: Call, answers: Sequence[int]) -> None:
        counters, stream = self._counters, call.stream
        counter = counters.enter_collective(stream, call.after)
        if self._copies_out and (tasks := self._filled_rows(call) if call.is_ragged else self._copies_out):
            counter.wait(answers, stream)
            counters.last_collective = counter.copy(tasks, stream, self._is_over_pcie)
        else:
            counters.last_collective = counter.mark(stream, answers)

    def _filled_rows(self, call: Call) -> list[copies.CopyTask]:
        """Return a ragged call's copies out of the staging, which leave the rows to spare alone."""
        return [
            copies.task(call.rows * call.units[index], address, call.outs[index].ptr, (), call.outs[index].layout)
            for index, address in self._staged_outs
            if call.rows
        ]

    def _load(self, kind: Kind, arrays: int) -> _Prepared:
        """Return who executes a call of so many arrays, and load this rank's kernel for it."""
        if found := self._prepared.get(key := (kind.digest, min(arrays, _MANY_ARRAYS))):
            return found
        executors, is_ahead = self.executors(kind.pattern, kind.root), self.number != EXECUTORS
        words = self._size * is_ahead + choice.task_words(kind.pattern, executors, key[1])
        variant = rounds.variant_for(self._placement, kind, words)
        kernel = kernels.load(self._gpu, variant) if self._rank in executors.ranks or is_ahead else None
        return self._prepared.setdefault(key, _Prepared(kind, self._rank, executors, kernel))


def _joined(parts: Sequence[Rows]) -> Rows:
    _, width, sources, targets = max(parts, key=operator.itemgetter(1))
    return [word for part in parts for word in part[0]], width, sources, targets
