"""Calls in which every array is on a GPU: the ranks agree on a route, and each binds it to its own arrays."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import kernels
from ..arrays.view import View
from ..cuda import steps
from ..cuda.steps import Step, WordOperation
from ..kernels import BLOCK_BYTES, ENTER, GUARD, LEAVE, RETURN, Variant
from ..node.membership import Membership
from . import choice, shortcuts
from .calls import Access, Description, arithmetic
from .channel import Channel
from .choice import Placement
from .commons import Borrowed
from .moves import moves_of
from .packing import GpuPacker
from .schedule import OUT, Copy, Round, Schedule, X


class _Steps(NamedTuple):
    """Of one round."""

    copy_in: list[Step]
    launch: list[Step]
    copy_out: list[Step]


def choose(placement: Placement, descriptions: Sequence[Description]) -> choice.Choice:
    call = descriptions[0].call
    assert call
    all_mapped = all(buffer.access is Access.SHARED for each in descriptions for buffer in each.buffers)
    return choice.choose(placement, call.name, call.most_bytes(len(descriptions)), all_mapped)


def _via_out(placement: Placement, descriptions: Sequence[Description]) -> set[int]:
    call, chosen = descriptions[0].call, choose(placement, descriptions)
    assert call
    return choice.via_out(placement, chosen, call.name, [each.accesses for each in descriptions])


class Route:
    """Making one is collective. It maps, allocates and loads all that the call needs."""

    def __init__(
        self,
        membership: Membership,
        placement: Placement,
        channel: Channel,
        borrowed: Borrowed,
        descriptions: Sequence[Description],
        planned: bool = False,
    ) -> None:
        """A `planned` call has its channel to itself, so its staging is no larger than this one needs."""
        self._gpu, self._rank, self._size = membership.need_gpu(), membership.control.rank, membership.control.size
        via_out = _via_out(placement, descriptions)
        descriptions = [each._replace(x=each.out) if r in via_out else each for r, each in enumerate(descriptions)]
        self._placement, self._channel, self._descriptions = placement, channel, descriptions
        call = descriptions[0].call
        assert call
        self._call, self._choice, self._planned = call, choose(placement, descriptions), planned
        accesses = [each.accesses for each in descriptions]
        self._moves = moves_of(call, self._size)
        executor_of = [self._rank] * self._size if self._choice.together else placement.executor_of
        self._schedule = Schedule(self._moves, self._rank, executor_of, accesses)
        stagers = self._schedule.stagers
        if self._choice.algorithm == "packets":
            stagers = {rank for rank, access in enumerate(accesses) if Access.PACKED in access}
        pinned, self._is_via_out = self._choice.pinned_staging, self._rank in via_out
        self._makes_copies = self._is_via_out or self._rank in stagers
        self._half, halves = channel.half(pinned), 2
        if planned and self._schedule.staging_needed() <= self._half:
            self._half, halves = max(self._schedule.staging_needed(), 1), 1
        channel.provide_staging(pinned, stagers, halves * self._half)
        self._direct: dict[tuple[int, int], int] = {}
        self._staging: dict[int, int] = {}

        def prepare() -> None:
            packets = self._choice.algorithm == "packets"
            for rank in ({self._rank} & stagers) | (set() if packets else self._schedule.staged):
                self._staging[rank] = channel.staging_address(pinned, rank, halves * self._half)
            if not packets:
                self._direct = borrowed.addresses(self._schedule, descriptions, self._rank)
            if self._moves and (placement.in_kernel or self._rank in self._schedule.executors):
                self._kernel = kernels.load(self._gpu, self._variant())

        membership.control.confirm(prepare, f"prepare the {call.name}")

    def bind(self, x: View | None, out: View | None) -> Step:
        """Return this rank's program. A plan's can be captured in a graph."""
        if not self._moves:
            return steps.chain([])
        packers = [view and GpuPacker(view, self._gpu) for view in (x, out)]

        def copies(side: int, runs: Sequence[Copy]) -> list[Step]:
            return [packer.step(run, unpack=side == OUT) for run in runs if (packer := packers[side])]

        if self._choice.algorithm == "packets":
            assert x and out
            program = self._packets(x, out, copies)
            fastest = self._capturable(self._as_graph(program), program)
            # An early grid is resident beside the one that waits, and must leave room for the other ranks'.
            if self._planned and self._gpu.launches_early and 2 * self._choice.blocks <= self._placement.blocks:
                return shortcuts.in_bursts(self._packets(x, out, copies, early=True), fastest)
            return fastest
        own = {(self._rank, side): view.ptr for side, view in enumerate((x, out)) if view}
        if self._is_via_out:
            own[self._rank, X] = own[self._rank, OUT]
        rounds = [
            _Steps(copies(X, each.copy_in), self._slices(each, number & 1), copies(OUT, each.copy_out))
            for number, each in enumerate(self._schedule.rounds(self._direct | own, self._staging, self._half))
        ]
        if self._is_via_out:
            rounds[0].copy_in.extend(copies(X, [Copy(0, self._call.nbytes, own[self._rank, OUT])]))
        with_batons = not self._placement.in_kernel and self._size > 1
        in_turn = [step for each in rounds for part in each for step in part]
        program = self._with_batons(rounds) if with_batons else steps.chain(in_turn)
        if len(rounds) > 1:
            return program
        fastest = self._as_graph(program)
        if with_batons and not rounds[0].copy_in:
            fastest = self._through_cpu(rounds[0], fastest)
        return self._capturable(fastest, program)

    def _as_graph(self, program: Step) -> Step:
        """A graph's copy is tied to its allocation, which only a plan keeps; a kernel has just addresses."""
        return program if self._makes_copies and not self._planned else shortcuts.as_graph(self._gpu, program)

    def _capturable(self, fastest: Step, program: Step) -> Step:
        return shortcuts.unless_captured(fastest, program) if self._planned else fastest

    def _with_batons(self, rounds: Sequence[_Steps]) -> Step:
        """A round is staged and handed over before the one before it is awaited, so that time-sliced ranks
        get through two rounds in each of their turns."""
        channel, executors = self._channel, self._schedule.executors
        program: list[Step | WordOperation] = [*rounds[0].copy_in, *channel.give(0, executors)]
        for number, each in enumerate(rounds):
            parity = number & 1
            if number + 1 < len(rounds):
                program += [*rounds[number + 1].copy_in, *channel.give(1 - parity, executors)]
            if each.launch:
                program += [*channel.take(parity), *each.launch]
            program += [*channel.await_return(parity, executors), *each.copy_out]
        return _link(program)

    def _through_cpu(self, only: _Steps, queued: Step) -> Step:
        channel, executors = self._channel, self._schedule.executors
        handover = shortcuts.Handover(
            *channel.words(executors),
            busy=channel.busy,
            rank=self._rank,
            take=_link(channel.take(0)),
            launch=shortcuts.as_graph(self._gpu, _link(only.launch)),
            await_return=_link(channel.await_return(0, executors)),
            copy_out=_link(only.copy_out),
        )
        traffic = sum(move.nbytes * (len(move.sources) + len(move.targets)) for move in self._moves)
        is_short = len(executors) == 1 and not self._schedule.stagers and traffic <= shortcuts.SHORT_ROUND_BYTES
        # Eager calls take so long to make that their stream is idle again whether or not the caller waits.
        return shortcuts.through_cpu(handover, queued, may_linger=is_short and self._planned)

    def _variant(self) -> Variant:
        element, operation = arithmetic(self._call)
        words = self._size * self._placement.in_kernel
        if self._choice.algorithm == "slices":
            per_task = 1 + len(self._moves[0].sources) + len(self._moves[0].targets)
            homes = [self._placement.executor_of[move.home] for move in self._moves if move.home is not None]
            words += per_task * max(homes.count(self._rank), 1)
        return Variant(
            self._choice.algorithm,
            element.name,
            operation,
            kernels.words_for(words),
            self._call.name == "scan",
        )

    def _slices(self, this: Round, parity: int) -> list[Step]:
        channel, peers, batons = self._channel, self._channel.slices_peers, self._channel.batons(parity)
        if self._placement.in_kernel:
            blocks, together = self._choice.blocks, self._choice.together
            counters = channel.common_counters if together else batons
            return [self._kernel.slices(blocks, this.tasks, ENTER | LEAVE, peers, channel.flags, counters, together)]
        if self._rank not in self._schedule.executors:
            return []
        blocks = max(1, min(sum(-(-task.nbytes // BLOCK_BYTES) for task in this.tasks), self._placement.blocks))
        duties = GUARD | RETURN if self._size > 1 else 0
        return [self._kernel.slices(blocks, this.tasks, duties, peers, batons=batons)]

    def _packets(
        self, x: View, out: View, copies: Callable[[int, Sequence[Copy]], list[Step]], early: bool = False
    ) -> Step:
        channel, mine = self._channel, self._descriptions[self._rank]
        staged = [
            [Copy(0, x.nbytes, self._staging[self._rank])] if buffer.access is Access.PACKED else []
            for buffer in mine.buffers
        ]
        source, target = (runs[0].staging if runs else view.ptr for runs, view in zip(staged, (x, out), strict=True))
        count = x.nbytes // arithmetic(self._call)[0].itemsize
        blocks, peers, capacity = self._choice.blocks, channel.packets_peers, channel.packet_capacity
        launch = self._kernel.packets(blocks, peers, source, target, count, capacity, channel.packets, early)
        return steps.chain([*copies(X, staged[X]), launch, *copies(OUT, staged[OUT])])


def _link(program: Sequence[Step | WordOperation]) -> Step:
    """Join word operations that follow each other into one driver call."""
    linked: list[Step] = []
    for _, run in itertools.groupby(program, callable):
        items = list(run)
        words = [item for item in items if isinstance(item, WordOperation)]
        linked += [steps.batch(words)] if words else [item for item in items if callable(item)]
    return steps.chain(linked)
