"""Calls that the CPUs carry out: on host arrays, on a mix, or where the GPUs cannot use shared memory.

A small x travels in the mailbox with the call itself, and each rank works out its own result. Otherwise
every rank executes its slices, and the ranks meet on the control page between rounds.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..arrays.dtypes import DType
from ..arrays.view import View, ndarray_at
from ..cuda import steps
from ..cuda.steps import Step
from ..node.control import MAILBOX_BYTES
from ..node.membership import Membership
from ..sharing import legacy
from ..sharing.imports import Claim
from ..sharing.memory import Memory
from . import commons
from .calls import Access, Call, Description, arithmetic
from .commons import Borrowed
from .fold import CHUNK_BYTES, Action, Array, Folder
from .lane import Lane
from .moves import moves_of
from .packing import GpuPacker, HostPacker
from .schedule import Copy, Round, Schedule

_MAILED_FOLD_BYTES = 128 << 10  # that one rank reads
_BOUNCE_BYTES = 2 << 20
# Prepared rounds take memory. In rounds times ranks: what every program may keep, and what the last few may.
_MOST_KEPT, _MOST_RECALLED = 4, 512

#: Returns the step that copies these runs of an array to host memory, or with True from it, and waits for that.
Porter = Callable[[Sequence[Copy], bool], Step]


def is_mailed(call: Call, size: int) -> bool:
    return call.most_bytes(size) <= MAILBOX_BYTES and (not call.op or size * call.nbytes <= _MAILED_FOLD_BYTES)


def flat(address: int, nbytes: int, dtype: DType) -> Array:
    return ndarray_at(address, (nbytes // dtype.itemsize,), dtype.storage)


def quiet(call: Call) -> Callable[[], contextlib.AbstractContextManager[object]]:
    """An overflow is a result like any other, as on a GPU; a warning turned into an error would stop one rank."""
    assert call.dtype
    return (
        functools.partial(np.errstate, all="ignore") if call.op and call.dtype.kind in "fc" else contextlib.nullcontext
    )


class Cpus:
    """What a Group's calls on the CPU share."""

    def __init__(self, membership: Membership, lane: Lane) -> None:
        self.membership, self._lane = membership, lane
        self.half = (1 << 20) * (1 if membership.control.size <= 4 else 2)
        self.scratch = np.empty(2 * CHUNK_BYTES, np.uint8)
        self._staging: tuple[Memory, Claim] | None = None
        self._bounce: Memory | None = None
        self.recall = functools.lru_cache(16)(lambda generate: list(generate()))

    def staging(self) -> dict[int, int]:
        """Collective. Return each rank's address."""
        size = self.membership.control.size
        self._staging = self._staging or commons.host_memory(self.membership, 2 * size * self.half, None, "its staging")
        return {rank: self._staging[0].ptr + 2 * rank * self.half for rank in range(size)}

    def drop_staging(self) -> None:
        self._staging = self._bounce = None
        self.recall.cache_clear()

    def prepare(self, view: View) -> None:
        """Allocate and load what a porter of a GPU array needs."""
        if view.on_gpu:
            self._lane.prepare()
            GpuPacker(view, self.membership.need_gpu())

    def prepare_bounce(self) -> None:
        self._bounce = self._bounce or legacy.allocate(self.membership.need_gpu(), _BOUNCE_BYTES)

    def porter(self, view: View | None) -> Porter:
        if not view or not view.nbytes:
            return lambda runs, unpack: steps.chain([])
        if view.on_gpu:
            return functools.partial(self._port_gpu, view, GpuPacker(view, self.membership.need_gpu()))
        packer = HostPacker(view)
        return lambda runs, unpack: _step([action for run in runs for action in packer.actions(run, unpack)])

    def mailer(self, x: View) -> Step:
        """Return the step that puts x in the mailbox of the next exchange."""
        control, source = self.membership.control, x.ndarray()
        boxes = [
            np.frombuffer(both[control.rank], source.dtype, source.size).reshape(x.shape) for both in control.mailboxes
        ]

        def mail(stream: int) -> None:
            boxes[~control.steps & 1][...] = source

        return mail

    def _port_gpu(self, view: View, packer: GpuPacker, runs: Sequence[Copy], unpack: bool) -> Step:
        program: list[Step] = []
        for run in runs:
            if view.contiguous:
                program.append(packer.step(run, unpack))
                continue
            assert self._bounce  # kernels cannot use host memory that is not pinned
            for start in range(0, run.nbytes, _BOUNCE_BYTES):
                part = Copy(run.offset + start, min(_BOUNCE_BYTES, run.nbytes - start), self._bounce.ptr)
                if unpack:
                    program += (
                        steps.copy(part.staging, run.staging + start, part.nbytes),
                        packer.step(part, True),
                    )
                else:
                    program += (
                        packer.step(part, False),
                        steps.copy(run.staging + start, part.staging, part.nbytes),
                    )
        # A copy to pageable memory blocks out of Ctrl-C's reach, so wait for the stream first.
        return steps.chain(
            [self._lane.finish, self._lane.ordered(steps.chain(program)), self._lane.finish] if runs else []
        )


class Mailed:
    """The route of a small call on host arrays. It prepares nothing."""

    def __init__(self, cpus: Cpus, call: Call) -> None:
        self._cpus, self._call = cpus, call

    def bind(self, x: View | None, out: View | None) -> Step:
        if not out or not out.nbytes:
            return steps.chain([])
        control, call = self._cpus.membership.control, self._call
        element, op = arithmetic(call)
        folder, rank = Folder(element, op, self._cpus.scratch), control.rank
        spare = None if out.plain else np.empty(out.nbytes, np.uint8)
        address = out.ptr if spare is None else spare.ctypes.data
        by_parity: list[list[Action]] = [[], []]
        for move in moves_of(call, control.size):
            for target in (piece for piece in move.targets if piece.rank == rank):
                pieces = move.sources[: rank + 1] if call.name == "scan" else move.sources
                for actions, boxes in zip(by_parity, control.mailboxes, strict=True):
                    sources = [np.frombuffer(boxes[p.rank][p.offset :][: move.nbytes], element.storage) for p in pieces]
                    actions.append(folder.prepare(sources, [flat(address + target.offset, move.nbytes, element)]))
        if spare is not None:
            unpack = functools.partial(np.copyto, out.ndarray(), spare.view(out.dtype.storage).reshape(out.shape))
            by_parity = [[*actions, unpack] for actions in by_parity]
        silence = quiet(call)

        def run(stream: int) -> None:
            with silence():
                for action in by_parity[control.steps & 1]:
                    action()

        return run


class Route:
    """Making one is collective."""

    def __init__(self, cpus: Cpus, borrowed: Borrowed, descriptions: Sequence[Description]) -> None:
        control, call = cpus.membership.control, descriptions[0].call
        assert call
        self._cpus, self._call = cpus, call
        accesses = [
            (
                x and (Access.PACKED if x.on_gpu else x.access),
                out and (Access.PACKED if out.on_gpu else out.access),
            )
            for _, x, out, *_ in descriptions
        ]
        self._schedule = Schedule(moves_of(call, control.size), control.rank, range(control.size), accesses)
        self._staging = cpus.staging() if self._schedule.stagers else {}

        def prepare() -> None:
            self._direct = borrowed.addresses(self._schedule, descriptions, control.rank)
            if any(each.on_gpu and each.access is Access.PACKED for each in descriptions[control.rank].buffers):
                cpus.prepare_bounce()

        control.confirm(prepare, f"prepare the {call.name}")

    def bind(self, x: View | None, out: View | None) -> Step:
        cpus, schedule, call = self._cpus, self._schedule, self._call
        element, op = arithmetic(call)
        folder, silence = Folder(element, op, cpus.scratch), quiet(call)
        meet, read, write = cpus.membership.control.exchange, cpus.porter(x), cpus.porter(out)
        own = {(cpus.membership.control.rank, side): view.ptr for side, view in enumerate((x, out)) if view}

        def prepared(this: Round) -> tuple[Step, list[Action], Step]:
            tasks = [
                folder.prepare(
                    [flat(address, task.nbytes, element) for address in task.sources],
                    [flat(address, task.nbytes, element) for address in task.targets],
                    prefix=call.name == "scan",
                )
                for task in this.tasks
            ]
            return read(this.copy_in, False), tasks, write(this.copy_out, True)

        def generate() -> Iterator[tuple[Step, list[Action], Step]]:
            return map(prepared, schedule.rounds(self._direct | own, self._staging, cpus.half))

        def rounds() -> Iterable[tuple[Step, list[Action], Step]]:
            return cpus.recall(generate) if weight <= _MOST_RECALLED else generate()

        weight = schedule.count(cpus.half) * len(self._staging)
        kept = list(generate()) if weight <= _MOST_KEPT else None

        def run(stream: int) -> None:
            # One meeting says both that a round is staged and that the round before it is done.
            copy_out: Step | None = None
            with silence():
                for copy_in, tasks, next_copy_out in rounds() if kept is None else kept:
                    if schedule.stagers:
                        copy_in(stream)
                        meet()
                    if copy_out:
                        copy_out(stream)
                    for task in tasks:
                        task()
                    copy_out = next_copy_out
            if copy_out:
                meet()
                copy_out(stream)

        return run


def _step(actions: Iterable[Action]) -> Step:
    def run(stream: int) -> None:
        for action in actions:
            action()

    return run
