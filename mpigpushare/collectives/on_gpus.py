"""A call whose arrays are all on the GPUs of one node, in one launch. No stream waits for work that is not yet queued:

  1. Each rank stages the arrays that its executors cannot reach, and posts its record with a mark behind its input.
  2. Each executor queues waits for those marks and its kernel, and answers with the kernel's mark.
  3. Each rank queues waits for the answers, and copies out of its staging.

Where each rank PULLs its own result, a small x goes to one of two slots of the *eager buffer*, and step 3 is left out.
A slot is written again two such calls later, behind the marks of the call between. Each rank has queued its own of
those after its reads of the first.

Where kernels wait, a call may instead go AHEAD: every rank launches at once, and there are no marks.
"""

import collections
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .. import kernels
from ..algorithms import choice, tasks
from ..algorithms.choice import BLOCK_BYTES, EAGER_SLOT_BYTES
from ..algorithms.moves import OUT, Kind, X, largest_array
from ..algorithms.schedule import Executors, Task
from ..calls.operands import Operand
from ..calls.worker import Worker
from ..kernels import ENTER, LEAVE, Kernel, Variant, copies
from ..node import callers
from ..node.membership import Membership
from ..node.segment import handoff_fence
from ..transport import rounds
from ..transport.channel import Channel
from ..transport.counters import Counters
from ..transport.gpus import Gpus
from ..transport.staging import Staging
from .access import Access
from .agreement import AHEAD, FIELDS, MARK, PACKETS, PULL, ROUNDS, SLICED, STAGED, UNSIZED, VMM_ARRAY, WAY, WAY_BITS
from .call import Call
from .in_rounds import runs_on_gpus
from .pauses import ForMarks, Pause, Steps

ROUTES = {PULL: "each rank pulls", SLICED: "executors", AHEAD: "in kernels", PACKETS: "packets"}
_MANY_ARRAYS = 20  # whose tasks never fit the short argument

#: The counters of the latest call that went ahead, in any Group. Only one thread at a time makes such calls.
_last_ahead: "weakref.ref[Counters] | None" = None


class Algorithm(NamedTuple):
    """How the calls of one kind and way are carried out."""

    executors: Executors
    is_local: tuple[bool, bool]  # whether no other rank touches this rank's X, and its OUT
    kernel: Kernel | None  # None if this rank launches none
    role: tasks.Role | None  # None if this rank has no tasks


class OnGpus:
    def __init__(self, membership: Membership, worker: Worker, gpus: Gpus, access: Access) -> None:
        assert gpus.placement
        self._membership, self._control, self._gpu = membership, membership.control, membership.need_gpu()
        self._rank, self._size, self._placement = membership.control.rank, membership.control.size, gpus.placement
        self._counters, self._mappings, self._access, self._gpus = worker.counters, worker.mappings, access, gpus
        self.staging = Staging(membership, worker.mappings)
        self._may_take_rounds = bool(self._placement.broken or self._placement.slow or self._placement.in_kernel)
        self._algorithms: dict[tuple[int, int, int], Algorithm] = {}
        self._channel: Channel | None = None
        self._executors_for = functools.cache(functools.partial(choice.executors_for, gpus.placement))
        self._eager_bytes = functools.cache(functools.partial(choice.eager_bytes, gpus.placement))
        self._slot = 0

    def choose(self, call: Call) -> int:
        """Return the most direct way that suits this rank's side of a call."""
        pattern = call.kind.pattern
        if self._may_take_rounds:
            placement, nbytes = self._placement, call.nbytes
            largest = largest_array(pattern, self._size, nbytes, None)
            if choice.detours(placement, largest) or choice.takes_chain(placement, call.kind, largest):
                return ROUNDS
            if placement.in_kernel and not call.most_direct and not call.queue and callers.may_wait_ahead():
                return PACKETS if not call.is_list and choice.takes_packets(placement, call.kind, nbytes) else AHEAD
        if call.most_direct == ROUNDS:
            return ROUNDS
        if pattern.scatters:
            return PULL if self._placement.pulls else SLICED
        return PULL if call.nbytes <= self._eager_bytes(pattern) and not call.most_direct else SLICED

    def is_written_by_peers(self, call: Call) -> bool:
        """Say whether other ranks would write this rank's result."""
        if not call.likes[0].on_gpu:
            return False
        if call.is_planned:
            return True
        kind, way = call.kind, self.choose(call)
        return way not in (PULL, PACKETS) and not self.executors(kind).is_local(kind.pattern, OUT, self._rank)

    def offer(self, call: Call) -> tuple[list[int], int] | None:
        """Step 1. Return each array's region and offset, and the mark; or None if the call takes rounds."""
        if (way := self.choose(call)) == ROUNDS:
            return None
        if call.is_ragged and not call.outs and self.is_written_by_peers(call):
            call.way = UNSIZED
            return [0] * 4, 0
        call.way, call.copies_out, call.is_eager = way, (), way == PULL and call.nbytes <= EAGER_SLOT_BYTES
        for kind in call.mixed_kinds:  # so that their kernels are loaded
            self._algorithm(kind, way, len(call.likes))
        call.algorithm = algorithm = self._algorithm(call.kind, way, len(call.likes))
        copy_in: list[copies.Task] = []
        staged: dict[int, Operand] = {}
        places = self._push(call, copy_in) if call.is_eager else self._reach(call, call.xs, X, staged)
        is_in_place = (
            call.outs is call.xs and not (call.is_eager or staged) and algorithm.is_local[X] == algorithm.is_local[OUT]
        )
        places += places if is_in_place else self._reach(call, call.outs, OUT, staged)
        if staged and not self._stage(call, staged, places, copy_in):
            return None
        if self._gpus.has_faults and any(map(self._access.is_in_vmm, call.arrays())):
            call.way |= VMM_ARRAY
        counters = self._counters
        counter = counters.enter_collective(call.stream, call.after)
        if way >= AHEAD:
            callers.ahead.add(call)
        if copy_in:
            counters.last_collective = counter.copy(copy_in, call.stream, call.is_over_pcie)
        elif way == PULL or (way == SLICED and not (algorithm.kernel and len(algorithm.executors.ranks) == 1)):
            counters.last_collective = counter.mark(call.stream)
        return places, counters.last_collective

    def run(self, call: Call, fields: Sequence[int], table: Sequence[int]) -> Steps[None]:
        """Steps 2 and 3. `table` has each rank's places in turn."""
        if self._gpus.has_faults:
            runs_on_gpus(self._gpus, any(way & VMM_ARRAY for way in fields[WAY::FIELDS]))
        if call.way & WAY_BITS >= AHEAD:
            self._go_ahead(call, call.way & WAY_BITS, table)
            return
        counters = self._counters
        if call.algorithm.kernel:
            marks, mark, launches = fields[MARK::FIELDS], 0, self._tasks(call, table)
            if not call.may_wait:
                yield ForMarks(counters, (*marks, call.after, counters.last_collective), True)
            counter = counters.enter_collective(call.stream, call.after)
            counter.wait(marks, call.stream)
            for kernel, its_tasks in launches:
                if its_tasks:
                    mark = counter.launch(kernel, its_tasks, self._placement.blocks, call.stream)
            counters.last_collective = mark = mark or counter.mark(call.stream)
            self._control.answers()[self._rank] = ~mark
        answers: Sequence[int] = ()
        if call.is_eager:
            self._slot ^= 1
        elif not call.algorithm.kernel or len(call.algorithm.executors.ranks) > 1:
            answers = yield from self._answers(call.algorithm.executors.ranks)
        if answers or call.copies_out:
            if not call.may_wait:
                yield ForMarks(counters, (*answers, call.after, counters.last_collective), True)
            self._finish(call, answers)

    def route(self, call: Call, ways: Sequence[int]) -> str:
        is_staged = any(each & STAGED for each in ways)
        is_pinned = choice.stages_in_host_memory(self._placement, call.nbytes)
        return ROUTES[call.way & WAY_BITS] + ", eager" * call.is_eager + rounds.staged_in(is_pinned) * is_staged

    def executors(self, kind: Kind) -> Executors:
        return self._executors_for(kind.pattern, kind.root)

    def close(self) -> None:
        """Let go of everything, once this rank's work has finished."""
        self.staging.drop()
        if self._channel:
            self._channel.close()
        self._channel = None

    def _push(self, call: Call, copy_in: list[copies.Task]) -> list[int]:
        """Return the places of the xs in the eager buffer, and add the copies that take them there."""
        region, at = self.staging.region(2 * EAGER_SLOT_BYTES, False, "eager"), self._slot * EAGER_SLOT_BYTES
        base, places = self._mappings.bases[region], list[int]()
        for x in call.xs:
            places += region, at
            if nbytes := x.nbytes:
                copy_in.append(copies.task(nbytes, x.ptr, base + at, x.layout))
                at += nbytes + 127 & -128
        return places or [0, 0] * len(call.likes)

    def _reach(self, call: Call, arrays: Sequence[Operand], side: int, staged: dict[int, Operand]) -> list[int]:
        """Return where executors find the xs or the outs. Add those that they cannot reach to `staged`, by position."""
        is_local, places = call.algorithm.is_local[side], list[int]()
        for each in arrays:
            if is_local and not each.is_packed:
                places += 0, each.ptr
            elif each.nbytes and (place := self._access.mapped(call, each, side)):
                places += place
            else:
                if each.nbytes:
                    staged[2 * side * len(arrays) + len(places)] = each
                places += 0, 0
        return places or [0, 0] * len(call.likes)

    def _stage(self, call: Call, staged: dict[int, Operand], places: list[int], copy_in: list[copies.Task]) -> bool:
        """Give arrays places in the staging, if it holds them. An out of x's shape takes x's place."""
        pattern, outs_at, used = call.kind.pattern, len(places) // 2, 0
        for at, array in staged.items():
            if at - outs_at in staged and not (pattern.scatters or pattern.gathers):
                places[at + 1] = places[at - outs_at + 1]
            else:
                places[at + 1], used = used, used + (array.nbytes + 127 & -128)
        call.is_over_pcie = is_pinned = choice.stages_in_host_memory(self._placement, used)
        if (size := self.staging.size_for(used, is_pinned)) < used:
            return False
        region, copies_out = self.staging.region(size, is_pinned), []
        for at, array in staged.items():
            places[at], address = region, self._mappings.bases[region] + places[at + 1]
            if at < outs_at:
                copy_in.append(copies.task(array.nbytes, array.ptr, address, array.layout))
            else:
                copies_out.append(copies.task(array.nbytes, address, array.ptr, (), array.layout))
        self._counters.copier.prepare(sum(map(len, copies_out or copy_in)))  # while a failure can still be agreed on
        call.way, call.copies_out = call.way | STAGED, copies_out
        return True

    def _answers(self, executors: Sequence[int]) -> Steps[list[int]]:
        """Wait for the marks of the executors' kernels."""
        words = self._control.answers()
        answer_of = words.__getitem__
        yield Pause(
            self._control, lambda: all(map(answer_of, executors)), lambda: [r for r in executors if not words[r]]
        )
        handoff_fence()
        return list(map(operator.invert, map(answer_of, executors)))

    def _finish(self, call: Call, answers: Sequence[int]) -> None:
        counters, stream = self._counters, call.stream
        counter = counters.enter_collective(stream, call.after)
        if call.copies_out:
            counter.wait(answers, stream)
            counters.last_collective = counter.copy(call.copies_out, stream, call.is_over_pcie)
        else:
            counters.last_collective = counter.mark(stream, answers)

    def _tasks(self, call: Call, table: Sequence[int]) -> Iterable[tuple[Any, list[Task]]]:
        """Return this rank's kernels, each with its tasks."""
        kernel, role, count = call.algorithm.kernel, call.algorithm.role, len(call.likes)
        bases = map(self._mappings.bases.__getitem__, table[::2])
        addresses = [*map(operator.add, bases, table[1::2])] if role else []
        if not call.mixed_kinds:
            return ((kernel, role.tasks(addresses, call.units, call.counts) if role else []),)
        found: dict[Kernel | None, list[Task]] = collections.defaultdict(list)
        for index, kind in enumerate(call.mixed_kinds):  # a rank without tasks still meets the others in each kernel
            _, _, kernel, role = self._algorithm(kind, call.way & WAY_BITS, count)
            found[kernel] += role.tasks(addresses[index::count], call.units[index : index + 1], None) if role else []
        return found.items()

    def _go_ahead(self, call: Call, way: int, table: Sequence[int]) -> None:
        """Launch kernels that wait for each other, also behind those of another Group.

        Every GPU then reaches them in the order of their calls, so no two hold the room that the other needs.
        """
        global _last_ahead
        placement, stream, unit, counters = self._placement, call.stream, call.units[0], self._counters
        launches = self._tasks(call, table) if way == AHEAD else ()  # before the next meeting
        channel = self._channel = self._channel or Channel(self._membership, placement, placement.packet_blocks)
        if _last_ahead and (other := _last_ahead()) and other is not counters and other.is_prepared:
            other.wait([other.last_collective], stream)
        if way == PACKETS and (kernel := call.algorithm.kernel):
            own = table[4 * self._rank :][:4]
            x, out = (self._mappings.bases[region] + offset for region, offset in (own[:2], own[2:]))
            count, blocks = unit // call.kind.element.itemsize, -(-unit // BLOCK_BYTES)
            kernel.packets(blocks, channel.packets_sync, x, out, count, channel.packet_capacity, channel.packets)(
                stream
            )
        largest = largest_array(call.kind.pattern, self._size, unit if call.counts else call.nbytes, call.counts)
        blocks = choice.waiting_blocks(placement, call.kind.pattern, largest)
        for kernel, its_tasks in launches if largest else ():
            kernel.slices(blocks, its_tasks, ENTER | LEAVE, channel.barrier_sync, channel.barriers)(stream)
        self._finish(call, ())
        _last_ahead = weakref.ref(counters)

    def _algorithm(self, kind: Kind, way: int, arrays: int) -> Algorithm:
        """Return who executes a call of so many arrays, and load this rank's kernel for it."""
        if found := self._algorithms.get(key := (kind.digest, way, min(arrays, _MANY_ARRAYS))):
            return found
        placement, pattern, rank, size = self._placement, kind.pattern, self._rank, self._size
        executors = Executors(range(size), range(size)) if way in (PULL, PACKETS) else self.executors(kind)
        is_local = executors.is_local(pattern, X, rank), executors.is_local(pattern, OUT, rank)
        words = size * (way >= AHEAD) + choice.task_words(pattern, executors, key[2])
        variant = rounds.variant_for(placement, kind, words)
        if way == PULL:
            words = 3 * size if pattern.gathers else key[2] * (2 + size)
            is_local, variant = (False, True), variant._replace(words=kernels.words_for(words), prefix=False)
        elif way == PACKETS:
            is_local, variant = (True, True), Variant("packets", kind.element.name, kind.fold, kernels.words_for(size))
        kernel = kernels.load(self._gpu, variant) if rank in executors.ranks or way >= AHEAD else None
        role = tasks.Role(kind, rank, size, None if way == PULL else executors) if rank in executors.ranks else None
        return self._algorithms.setdefault(key, Algorithm(executors, is_local, kernel, role))
