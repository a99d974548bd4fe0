"""Describing a call for the other ranks, and knowing a repeated one at a glance."""

import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..arrays.view import View
from ..cuda import pointers
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing.ledger import Ticket
from ..sharing.memory import HOST
from . import choice, host, operands
from .calls import Access, Buffer, Call, Description, op_name, root_number
from .gpus import Gpus
from .lane import Lane
from .loans import Loans
from .operands import Arguments, Operand, Operands
from .results import Maker, Results

_MOST_KEPT = 4096

Source = Callable[[], int]


@dataclass(slots=True)
class Request:
    """A call on arrays at certain addresses. If it is kept it holds none of them."""

    description: Description
    word: int  # stands for the description on the control page
    x: View | None
    out: View | None
    before: list[Step]
    after: list[Step]
    uses_stream: bool
    source: Source | None = None
    #: Each takes x and out, and says whether the description still holds.
    checks: list[Callable[[Any, Any], bool]] = field(default_factory=list)
    #: By the words of all ranks.
    programs: dict[bytes, Step] = field(default_factory=dict)


class Requests:
    def __init__(self, membership: Membership, lane: Lane, cpus: host.Cpus) -> None:
        self._membership, self._lane, self._cpus = membership, lane, cpus
        self.gpus: Gpus | None = None
        self.loans, self.results = Loans(), Results(membership)
        self._kept: dict[Hashable, Request] = {}
        self._makers: dict[Hashable, tuple[Source | None, Maker]] = {}
        self._words: dict[Description, int] = {}
        self._next_word = itertools.count(1).__next__

    def forget(self) -> None:
        self._kept.clear()
        self._makers.clear()

    def find(
        self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any
    ) -> tuple[Request, int, Any]:
        """Return the request, the stream's handle, and out, which is made if need be. This is the hot path."""
        if x is None and (name == "barrier" or name == "fence"):
            return self._ordering(name, stream)
        if op is not None and type(op) is not str:
            op = op_name(op)
        if root is not None and type(root) is not int:
            root = root_number(root)
        lane, x_key, handle = self._lane, LIBRARIES[type(x)].key(x), None
        if stream is not None:
            handle = stream_handle(stream)
        if made := out is None:
            key: Hashable = name, op, root, counts, x_key, stream is None
            source, make = self._makers.get(key) or self._maker(
                key, x_key, Arguments(name, x, None, op, root, counts), stream
            )
            handle = (source or lane.current)() if handle is None else handle
            lane.admit(handle)  # before anything is allocated
            out = make(handle)
        out_key = x_key if out is x or out is None else LIBRARIES[type(out)].key(out)
        key = name, op, root, counts, x_key, out_key
        if request := self._kept.get(key):
            for holds in request.checks:
                if not holds(x, out):
                    break
            else:
                if (source := request.source) and source is not lane.current:
                    lane.see(source)
                if handle is None:
                    handle = lane.current() if request.uses_stream else 0
                if handle > 1 and request.uses_stream and not made:
                    lane.admit(handle)
                return request, handle, out

        handle = lane.resolve(stream, x, out)
        lane.admit(handle)
        found = operands.examine(self._membership, lane, Arguments(name, x, out, op, root, counts), handle)
        request = self.describe(found, self.loans.lend)
        request.source = lane.source(x, out)
        self._add_checks(request, found)
        if found.reusable and x_key is not None and out_key is not None:
            _keep(self._kept, key, request)
        elif any(buffer.on_gpu for buffer in request.description.buffers):
            request.after.append(functools.partial(lane.hold, found))
        return request, handle, out

    def describe(self, found: Operands, lend: Callable[[Operand], Ticket | None]) -> Request:
        call, x, out, before, after, _ = found
        size, present = self._membership.control.size, [operand for operand in (x, out) if operand]
        for each in present:
            self._cpus.prepare(each.view)
        buffers = []
        for operand in (x, out):
            ticket = lend(operand) if operand and self._is_worth_lending(call, operand) else None
            access = Access.SHARED if ticket else Access.PACKED if operand and operand.packed else Access.PRIVATE
            buffers.append(
                operand and Buffer(access, operand.view.on_gpu, ticket, operand.place.offset if ticket else 0)
            )
        if x and not x.view.on_gpu and host.is_mailed(call, size):
            before = [*before, self._cpus.mailer(x.view)]
        kinds = {operand.place.memory.kind for operand in present if operand.place.memory and operand.view.on_gpu}
        description = Description(call, buffers[0], buffers[1], extra=tuple(sorted(kinds)))
        uses_stream = any(operand.view.on_gpu or operand.place.pinned for operand in present)
        return Request(
            description,
            self.word(description),
            x and x.view,
            out and out.view,
            before,
            [*after],
            uses_stream,
        )

    def new_result(self, arguments: Arguments, stream: Any) -> Maker:
        x = operands.read(self._membership, arguments.x, self._lane.resolve(stream, arguments.x))
        call = operands.call_of(self._membership, arguments, x.view)
        shape = call.result_shape(self._membership.world.rank, self._membership.world.size)
        if shape is None:
            return lambda stream: None
        return self.results.maker(x, shape, self._peers_gain(call, x.view.on_gpu), foreign_stream=stream is not None)

    def _maker(self, key: Hashable, x_key: Hashable, arguments: Arguments, stream: Any) -> tuple[Source | None, Maker]:
        found = self._lane.source(arguments.x), self.new_result(arguments, stream)
        if x_key is not None:
            _keep(self._makers, key, found)
        return found

    def _ordering(self, name: str, stream: Any) -> tuple[Request, int, None]:
        on_gpu = name == "fence" and self._membership.gpu_in_use() is not None
        handle = self._lane.resolve(stream) if name == "fence" else 0
        if on_gpu:
            self._lane.admit(handle)
            self._lane.prepare()
        if (name, on_gpu) not in self._kept:
            description = Description(Call(name), Buffer(Access.PRIVATE, on_gpu), extra=())
            self._kept[name, on_gpu] = Request(description, self.word(description), None, None, [], [], on_gpu)
        return self._kept[name, on_gpu], handle, None

    def _peers_gain(self, call: Call, on_gpu: bool) -> bool:
        control = self._membership.control
        if not on_gpu:
            return control.size > 1 and not host.is_mailed(call, control.size)
        placement = self.gpus and self.gpus.placement
        return bool(
            placement and choice.needs_mapping(placement, control.rank, call.name, call.most_bytes(control.size))
        )

    def _is_worth_lending(self, call: Call, operand: Operand) -> bool:
        memory = operand.place.memory
        if operand.packed or not memory or memory.imported or not self._peers_gain(call, operand.view.on_gpu):
            return False
        return memory.kind == HOST or bool(self.gpus and self.gpus.routes.works(memory.kind))

    def _add_checks(self, request: Request, found: Operands) -> None:
        sides = zip((found.x, found.out), (request.description.x, request.description.out), strict=True)
        for side, (operand, buffer) in enumerate(sides):
            if not operand or not buffer or (side and operand is found.x):
                continue
            if (
                self._membership.gpu and operand.place.kind == pointers.PAGEABLE
            ):  # once pinned, a stream may be at work on it
                request.checks.append(pointers.pageable_test(operand.view.ptr))
            if not (memory := operand.place.memory) or memory.holder:
                continue
            if buffer.ticket and operand.library.can_lose_memory(operand.array):  # as by PyTorch's storage.resize_
                request.checks.append(pointers.identity_test(operand.view.ptr, memory.identity))
            elif not buffer.ticket and self._is_worth_lending(found.call, operand) and self._is_new(operand.array):
                request.checks.append(functools.partial(self._is_still_new, side))

    def _is_new(self, array: Any) -> bool:
        root = LIBRARIES[type(array)].root(array)
        return root is not None and not self.loans.has_come_back(root)

    def _is_still_new(self, side: int, *arrays: Any) -> bool:
        return self._is_new(arrays[side])

    def word(self, description: Description) -> int:
        if description not in self._words:
            _keep(self._words, description, self._next_word())
        return self._words[description]


def _keep(table: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(table) >= _MOST_KEPT:
        table.clear()
    table[key] = value
