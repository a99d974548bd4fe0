"""Describing a call: from the user's arguments to this rank's record."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

from ..algorithms import choice
from ..algorithms.moves import OUT, Kind, X
from ..algorithms.schedule import NOT_INLINE, PRIVATE, Copy
from ..arrays.view import Shape, loans_of
from ..cuda import streams
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing.peers import PeerMappings
from ..transport import inline
from ..transport.cpu import CpuTransport
from ..transport.packing import GpuPacker
from ..transport.stream_order import StreamOrder
from . import operands, ragged
from .access import Access
from .agreement import RECORD
from .call import Arguments, Call, Item
from .operands import Operand
from .ragged import Lengths
from .results import Maker, Results, Room
from .table import COLLECTIVES, digest_of, kind_of, result_shape

_ABSENT = 0, 0

#: Takes x's shape, the stream, and a ragged call's lengths if they are known. Returns out, its Room, or None.
MakeOut = Callable[[Shape, int, Lengths | None], Any]
#: An x's kind and the x itself, and then the x and the out that this rank uses, if it does.
Pair = tuple[Kind, Operand, Operand | None, Operand | None]


class Describer:
    def __init__(self, membership: Membership, order: StreamOrder, cpu: CpuTransport | None) -> None:
        """Without `cpu` the Group spans nodes."""
        self._membership, self._order, self._cpu = membership, order, cpu
        self._rank, self._size = membership.world.rank, membership.world.size
        self.access, self.results = Access(membership, order, cpu), Results(membership)

    def describe(
        self,
        arguments: Arguments,
        stream: int,
        mappings: PeerMappings,
        known: Lengths | None = None,
        planned: bool = False,
    ) -> Call:
        """Check the arguments, and offer the arrays to the peers of `mappings`.

        `arguments.out` must be there if this rank has a result. For a ragged one it may be a Room.
        """
        name, x, out, _, _, counts = arguments
        call = Call(name, self._rank, self._size)
        if is_list(name, x):
            self._describe_list(call, arguments, stream, mappings, planned)
            return call
        kind, template, x, out = self._read(call, arguments, x, out, stream)
        shape, nbytes, numbers = template.view.shape, template.nbytes, None
        call.kind, call.bound, call.has_result = kind, nbytes if planned else choice.bound_of(nbytes), out is not None
        lies_at = self._own_row(kind, x, out, known) if kind.pattern.ragged and x and out else -1
        if x and out and lies_at < 0 and operands.overlap(x, out):
            x = self._separate(call, kind, x, out, planned)
        if kind.pattern.ragged:
            assert out
            out_rows = ragged.room_for(call.room.rows) if call.room else out.view.shape[0]
            numbers = ragged.attachment(counts, self._size, shape[0], out_rows, lies_at)
            call.attachment, shape = struct.pack(f"{len(numbers)}q", *numbers), shape[1:]
        is_plain = not any(each and (each.packed or each.place.pinned) for each in (x, out))
        call.places, views = self._offer(call, kind, call.bound, x, out, None, mappings, planned)
        call.resizes = is_plain and lies_at < 0 and not call.first
        unit = math.prod(shape) * kind.dtype.itemsize if numbers else nbytes
        call.items.append(Item(kind, shape, unit, views))
        call.extent = unit, x.nbytes if x else 0, out.nbytes if out else 0
        call.record = RECORD.pack(kind.digest, hash(shape), *call.places, hash(numbers) if numbers else 0)
        return call

    def maker(self, arguments: Arguments, stream: int, foreign_stream: bool) -> tuple[MakeOut, Shape]:
        """Return what makes the results of calls like this one, which has no out; and its x's shape."""
        name, x, _, op, root, _ = arguments
        rank, size, makers, as_list = self._rank, self._size, [], is_list(name, x)
        for index, array in enumerate(x if as_list else [x]):
            try:
                like = operands.read(self._membership, array, stream)
                kind = kind_of(name, like.view.dtype, op, root, size)
            except (TypeError, ValueError) as error:
                raise (operands.in_list(error, f"array {index} of the list") if as_list else error) from None
            bound = choice.bound_of(like.nbytes)
            for_peers = self.access.gains_from_mapping(kind, OUT, like.view.on_gpu, bound, as_list)
            makers.append((Maker(self.results, like, for_peers, foreign_stream), like.view.shape))
        pattern = COLLECTIVES[name].pattern

        def make(shape: Shape, stream: int, known: Lengths | None) -> Any:
            if pattern.to_root and root != rank:
                return None
            if as_list:
                return [maker(shape, stream) for maker, shape in makers]
            maker = makers[0][0]
            if not pattern.scatters and not pattern.gathers:
                return maker(shape, stream)
            found = result_shape(kind, tuple(shape), rank, size, known.rows[rank] if known else 0)
            assert found is not None
            if known or not pattern.ragged:
                return maker(found, stream)
            expected = math.prod(shape) * kind.dtype.itemsize * (1 if pattern.scatters else size)
            return Room(maker, found[1:], expected, stream)

        return make, () if as_list else makers[0][1]

    def _describe_list(
        self, call: Call, arguments: Arguments, stream: int, mappings: PeerMappings, planned: bool
    ) -> None:
        name, xs, outs, _, root, _ = arguments
        call.has_result = not COLLECTIVES[name].pattern.to_root or root == self._rank
        if not call.has_result:
            outs = [None] * len(xs)
        if not isinstance(outs, list | tuple):
            raise TypeError(f"x is a list, so out must be None or a list alike, not a {type(outs).__name__}")
        if len(outs) != len(xs):
            raise ValueError(f"out must have {len(xs)} arrays, as x has, not {len(outs)}")
        pairs = []
        for index, (x, out) in enumerate(zip(xs, outs, strict=True)):
            try:
                pairs.append(self._read(call, arguments, x, out, stream))
            except (TypeError, ValueError) as error:
                raise operands.in_list(error, f"array {index} of the list") from None
        call.is_list, entangled, words = True, operands.entangled([pair[2:] for pair in pairs]), list[int]()
        for index, (kind, template, x, out) in enumerate(pairs):
            if x and index in entangled:
                x = self._snapshot(call, x, planned)
            elif x and out and operands.overlap(x, out):
                x = self._separate(call, kind, x, out, planned)
            places, views = self._offer(call, kind, template.nbytes, x, out, index, mappings, planned)
            call.items.append(Item(kind, template.view.shape, template.nbytes, views))
            words += places
        call.attachment = struct.pack(f"{len(words)}q", *words)
        signature = hash(tuple([(item.kind.digest, item.shape) for item in call.items]))
        call.record = RECORD.pack(_list_digest(name), signature, 0, 0, 0, 0, hash(tuple(words)))

    def _read(self, call: Call, arguments: Arguments, x: Any, out: Any, stream: int) -> Pair:
        membership, rank = self._membership, self._rank
        template = (operands.read_out if out is x else operands.read)(membership, x, stream)
        call.loans += loans_of([template.view])
        kind = kind_of(call.name, template.view.dtype, arguments.op, arguments.root, self._size)
        shape, target = result_shape(kind, template.view.shape, rank, self._size), None
        if isinstance(out, Room):
            call.room, target = out, out.operand()
        elif shape is not None:
            target = template if out is x else operands.read_out(membership, out, stream)
            if kind.pattern.ragged:  # its rows are checked once they are known
                shape = *(target.view.shape[:1] or (0,)), *shape[1:]
            operands.check_out(kind, shape, target)
        source = template if not kind.pattern.from_root or rank == kind.root else None
        for operand in (source, target) if target is not source else (source,):
            if not operand:
                continue
            if (producer := operand.view.stream) and (gpu := membership.gpu):
                call.before.append(functools.partial(streams.order, gpu, producer))
                call.after.append(functools.partial(streams.order, gpu, then=producer))
                call.repeats = False
            if operand.place.pinned and self._order.finish not in call.before:
                call.before.append(self._order.finish)
        return kind, template, source, target

    def _own_row(self, kind: Kind, x: Operand, out: Operand, known: Lengths | None) -> int:
        """Return the row of an allgatherv's out at which x lies, if it may be its own segment; else -1."""
        if kind.pattern.scatters or x.packed or out.packed or not x.nbytes or out.array is None:
            return -1
        row, rest = divmod(x.view.ptr - out.view.ptr, x.nbytes // x.view.shape[0])
        is_inside = not rest and 0 <= row <= out.view.shape[0] - x.view.shape[0]
        return row if is_inside and (not known or row == known.own_start) else -1

    def _separate(self, call: Call, kind: Kind, x: Operand, out: Operand, planned: bool) -> Operand:
        """Return an x that can be read while an out that overlaps it is written."""
        if out.array is None or operands.may_alias(kind, self._rank, x, out):
            return x
        if kind.name == "alltoall" and operands.same_layout(x, out):
            return x._replace(packed=True)  # each round stages what it is about to overwrite
        return self._snapshot(call, x, planned)

    def _snapshot(self, call: Call, x: Operand, planned: bool) -> Operand:
        x, fill = operands.snapshot(self._membership, x)
        call.before.append(self._in_order(fill, planned) if x.view.on_gpu else fill)
        call.repeats = False
        return x

    def _offer(
        self,
        call: Call,
        kind: Kind,
        nbytes: int,
        x: Operand | None,
        out: Operand | None,
        index: int | None,
        mappings: PeerMappings,
        planned: bool,
    ) -> tuple[tuple[int, int, int, int], tuple[Any, Any]]:
        """Return the accesses and offsets of an x and its out, and the views that the transport is to use.

        The choices are made for an x of `nbytes`.
        """
        if planned and x and x.view.is_copy and x.view.on_gpu:
            raise ValueError("a plan needs x's own memory, and can read this only as a copy; try x.resolve_conj()")
        access, in_list, cpu = self.access, index is not None, self._cpu
        first = x or out
        is_inline = first and not first.view.on_gpu and cpu and not in_list and inline.suits(kind, self._size, nbytes)
        places, through_out = [_ABSENT, _ABSENT], False
        for side, operand in (OUT, out), (X, x):
            if not operand:
                continue
            if side == X and operand is out and not (kind.pattern.scatters or kind.pattern.gathers):
                places[X] = places[OUT]
                continue
            on_gpu = operand.view.on_gpu
            gains = (on_gpu or not is_inline) and access.gains_from_mapping(kind, side, on_gpu, nbytes, in_list)
            if side == X and on_gpu and out and out.view.on_gpu and choice.goes_through_out(kind, nbytes) and cpu:
                through_out = not places[OUT][0] & PRIVATE or not (gains or out.packed)
            bits, offset = access.offer(
                call, operand, (side, index), mappings if gains else None, planned, not through_out
            )
            through_out = through_out and bool(bits & PRIVATE) and (gains or operand.packed)
            places[side] = bits if on_gpu or is_inline else bits | NOT_INLINE, offset
        if through_out and x and out and x is not out:
            copy = GpuPacker(x.view, self._membership.need_gpu()).step(Copy(0, x.nbytes, out.view.ptr), unpack=False)
            call.first.append(self._in_order(copy, planned))
            call.reason, places[X], x = call.reason and f"{call.reason}; it is copied to out", places[OUT], out
        if is_inline and x and x.nbytes:
            call.before.append(inline.sender(self._membership.control, x.view, x.nbytes))
            call.send = functools.partial(inline.send, self._membership.control)
        return (*places[X], *places[OUT]), (x and x.view, out and out.view)

    def _in_order(self, step: Step, planned: bool) -> Step:
        return step if planned else functools.partial(self._order.run, step)


def is_list(name: str, x: Any) -> bool:
    return isinstance(x, list | tuple) and COLLECTIVES[name].takes_lists


@functools.cache
def _list_digest(name: str) -> int:
    return digest_of((name, "of a list"))
