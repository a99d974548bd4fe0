"""Reading a collective's arguments, and making its results. Nothing here involves another rank."""

import contextlib
import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..algorithms.moves import Kind
from ..algorithms.schedule import ON_GPU
from ..arrays import scalars
from ..arrays.frameworks import LIBRARIES, flattened
from ..arrays.library import stream_handle
from ..arrays.operand import Operand
from ..arrays.view import Shape
from ..calls import operands
from ..calls.operands import Snapshot
from ..calls.worker import Worker
from ..cuda.streams import LEGACY_DEFAULT
from ..node.control import MAILBOX_BYTES
from ..node.membership import Membership
from . import ragged
from .agreement import AHEAD, PLACES_BYTES, ROUNDS, SIGNATURE_BITS
from .call import Call
from .kinds import COLLECTIVES, ELEMENTWISE, OF_NUMBERS, RAGGED, digest_of, kind_of, op_name, result_shape, root_number

WITHOUT_ARRAYS = {name: digest_of(name) & SIGNATURE_BITS for name in ("barrier", "fence")}
_NOT_OF_FIXED_SHAPE = {*WITHOUT_ARRAYS, *RAGGED}
_DIGEST, _DTYPE_NAME, _SHAPE, _NBYTES, _READONLY, _IS_PACKED = map(
    operator.attrgetter, ("digest", "dtype.name", "shape", "nbytes", "readonly", "is_packed")
)
_LISTS = list, tuple
_TERMS = operator.attrgetter("dtype", "shape")
_ELEMENT_BYTES = operator.attrgetter("element.itemsize")
_Result = TypeVar("_Result")
_LIST_DIGESTS = {name: digest_of((name, "of a list")) & SIGNATURE_BITS for name in COLLECTIVES}


class Reader:
    def __init__(self, membership: Membership, worker: Worker, is_written_by_peers: Callable[[Call], bool]) -> None:
        self._membership, self._worker, self._streams = membership, worker, worker.streams
        self._rank, self._size, self.is_written_by_peers = (
            membership.world.rank,
            membership.world.size,
            is_written_by_peers,
        )

    def read(self, call: Call, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any) -> None:
        """Fill in a call. `op`, `root` and `counts` are None where the collective has none."""
        is_list = isinstance(x, _LISTS)
        call.source = source = self._streams.source(flattened(x, out) if is_list else (x, out))
        if stream is None:
            call.stream = source()
        else:
            call.stream, call.is_stream_current = stream_handle(stream), False
        if type(op) is not str and op is not None:
            op = op_name(op)
        if root is not None:
            root = root_number(root)
        if call.name in _NOT_OF_FIXED_SHAPE:
            if call.name in WITHOUT_ARRAYS:
                self._read_ordering(call)
            else:
                self._read_ragged(call, x, out, root, counts)
        elif is_list and COLLECTIVES[call.name].takes_lists:
            self._read_list(call, x, out, op, root)
        else:
            self._read_array(call, x, out, op, root)
        if call.memories & ON_GPU or call.has_pinned:
            self._use_stream(call)
        elif call.stream > LEGACY_DEFAULT and call.inputs:
            self._streams.refuse_capture(call.stream)
        if out is not None:
            call.given = out
        elif call.is_ragged:
            call.pool_state = self._worker.results.pool_state(call.stream) if call.queue else None
        elif call.has_result and call.inputs:
            self.make_results(call)

    def make_results(self, call: Call, rows: int = 0) -> None:
        """Make the outs that the program has not given. That of a ragged call has so many `rows`."""
        results, for_peers, outs = self._worker.results, self.is_written_by_peers(call), []
        for like in call.inputs:
            shape = result_shape(call.kind, like.shape, self._rank, self._size, rows) or ()
            if call.is_captured:
                outs.append(results.new_for_graph(like, shape, call.stream, call.is_stream_current))
            elif call.pool_state:
                outs.append(
                    results.new_since(call.pool_state, like, shape, lambda: self._worker.counters.collectives_stream)
                )
            else:
                outs.append(results.new(like, shape, call.stream, call.is_stream_current, for_peers))
        call.outs = outs
        call.add(outs)
        if call.user_stream is None and (call.memories & ON_GPU or call.has_pinned):  # x is only a template
            self._use_stream(call)

    def separate(self, call: Call, index: int = 0, own_start: int | None = None) -> None:
        """See to it that an x can be read while its out is written. `own_start` is x's row in a ragged out."""
        x, out, pattern = call.xs[index], call.outs[index], call.kind.pattern
        if not operands.share_memory(x, out):
            return
        if pattern.ragged and (pattern.scatters or call.is_list):
            self._take_snapshot(call, index)
            return
        if pattern.scatters == pattern.gathers:
            is_same = x.ptr == out.ptr and x.layout == out.layout
            if is_same and (pattern.scatters or pattern.exclusive):  # each part is staged before it is overwritten
                call.xs = [copy.copy(x)]
                call.xs[0].is_packed = True
            elif not is_same:
                self._take_snapshot(call, index)
            return
        if pattern.ragged and own_start is None:
            call.needs_counts = True
            return
        segment, whole = (x, out) if pattern.gathers else (out, x)
        start = self._rank * segment.nbytes if own_start is None else own_start * call.units[0]
        if x.layout or out.layout or segment.ptr != whole.ptr + start:  # else one move reads and writes each byte
            self._take_snapshot(call, index)

    def _read_ordering(self, call: Call) -> None:
        call.signature = WITHOUT_ARRAYS[call.name]
        if call.name == "fence" and self._membership.gpu_in_use():
            self._use_stream(call)
            call.has_pinned = len(self._membership.ranks) < self._size  # other nodes cannot wait for a mark

    def _read_array(self, call: Call, x: Any, out: Any, op: Any, root: Any) -> None:
        like = LIBRARIES[type(x)].glance(x, self._membership.ordinal) or self._inspect(call, x, op)
        call.kind = kind = kind_of(call.name, like.dtype, op, root, self._size)
        call.inputs = inputs = (like,)
        call.nbytes, shape = like.nbytes, like.shape
        call.units, call.signature = (like.nbytes,), hash((kind.digest, shape)) & SIGNATURE_BITS
        if is_reshaped := call.name not in ELEMENTWISE:
            shape = self._read_pattern(call, like)
        else:
            call.xs, call.has_result = inputs, True
        call.add(call.xs)
        if out is None or not call.has_result:
            return
        target = like if out is x else operands.read(self._membership, out, call.stream)
        if target.readonly or target.is_packed or target.dtype is not like.dtype or target.shape != shape:
            _check_out(call, like, shape, target)
        call.outs = inputs if out is x else (target,)
        if is_reshaped or out is not x:
            call.add(call.outs)
            if call.xs:
                self.separate(call)

    def _inspect(self, call: Call, x: Any, op: Any) -> Operand:
        if type(x) in scalars.DTYPES and call.name in OF_NUMBERS and (call.is_captured or not call.is_planned):
            return operands.read(self._membership, scalars.as_array(x, op), call.stream)
        return operands.inspect(self._membership, x, call.stream)

    def _read_pattern(self, call: Call, like: Operand) -> Shape:
        """Note what a call does that has a root or segments, and return the shape of its result."""
        shape = result_shape(call.kind, like.shape, self._rank, self._size)
        call.has_result = shape is not None
        self._take_xs(call)
        return shape or ()

    def _read_ragged(self, call: Call, x: Any, out: Any, root: Any, counts: Any) -> None:
        if type(counts) is ragged.ReturnCounts:
            counts, call.received = counts.counts, []
        elif type(counts) is ragged.ExactCounts:
            counts, call.exact = counts.sent, counts
        call.is_ragged, call.is_list = True, isinstance(x, _LISTS)
        if call.is_list:
            self._read_ragged_list(call, x, root)
        else:
            like = operands.read(self._membership, x, call.stream)
            call.kind = kind_of(call.name, like.dtype, None, root, self._size)
            call.inputs, call.nbytes, call.units = (like,), like.nbytes, (_row_bytes(like, call.name),)
            call.signature = hash((call.kind.digest, like.shape[1:])) & SIGNATURE_BITS
        pattern = call.kind.pattern
        call.has_result = not pattern.to_root or root == self._rank
        self._take_xs(call)
        call.add(call.inputs if out is None else call.xs)  # a template says where the result will lie
        if call.xs:
            call.own_rows = call.inputs[0].shape[0]
        else:
            call.nbytes = 0
        if pattern.scatters:
            call.own_counts = ragged.counts_of(counts) if call.xs else (0,) * self._size
        if out is not None and call.has_result:
            self._read_ragged_outs(call, x, out)

    def _read_ragged_list(self, call: Call, xs: Sequence[Any], root: Any) -> None:
        """Nothing is combined, so the kernel for the narrowest of its elements copies all."""
        if not xs:
            raise ValueError(f"the list of {call.name} needs at least one array")
        call.inputs = inputs = self._read_all(xs, call.stream)
        call.units = _of_each(_row_bytes, inputs, itertools.repeat(call.name))
        kinds = [kind_of(call.name, like.dtype, None, root, self._size) for like in inputs]
        call.kind = min(kinds, key=_ELEMENT_BYTES)
        _check_rows(inputs, "x")
        call.nbytes = sum([like.nbytes + 127 & -128 for like in inputs])
        row_shapes = [like.shape[1:] for like in inputs]
        call.signature = hash((_LIST_DIGESTS[call.name], *map(_DIGEST, kinds), *row_shapes)) & SIGNATURE_BITS
        if PLACES_BYTES * len(xs) > MAILBOX_BYTES:
            call.most_direct = ROUNDS

    def _read_ragged_outs(self, call: Call, x: Any, out: Any) -> None:
        """Their rows are checked once all lengths are known. Each has an Operand of its own, even if it is its x."""
        if call.is_list:
            _check_outs(x, out)
            call.outs = outs = self._read_all(out, call.stream)
            _of_each(lambda like, each: _check_out(call, like, like.shape, each), call.inputs, outs)
            _check_rows(outs, "out")
            call.add(outs)
            self._separate_list(call)
        else:
            call.outs = outs = [operands.read(self._membership, out, call.stream)]
            _check_out(call, call.inputs[0], call.inputs[0].shape, outs[0])
            call.add(outs)
            if call.xs:
                self.separate(call)
        if call.exact and (rows := sum(call.exact.received)) != outs[0].shape[0]:
            raise wrong_shape(call.kind, (rows, *outs[0].shape[1:]), outs[0].shape)
        may_have_spare_rows = all(LIBRARIES[type(each.array)].has_views(each.array) for each in outs)
        call.room = ~outs[0].shape[0] if may_have_spare_rows else outs[0].shape[0]

    def _read_list(self, call: Call, xs: Sequence[Any], outs: Any, op: Any, root: Any) -> None:
        call.is_list, call.signature = True, _LIST_DIGESTS[call.name]
        call.has_result = not COLLECTIVES[call.name].pattern.to_root or root == self._rank
        if has_outs := outs is not None and call.has_result:
            _check_outs(xs, outs)
        if not xs:
            return
        inputs = self._read_all(xs, call.stream)
        is_mixed = len({*map(_DTYPE_NAME, inputs)}) > 1
        kinds = _of_each(
            lambda like: kind_of(call.name, like.dtype, op, root, self._size), inputs if is_mixed else inputs[:1]
        )
        call.kind, call.mixed_kinds, call.units = kinds[0], kinds * is_mixed, [*map(_NBYTES, inputs)]
        call.nbytes = sum([nbytes + 127 & -128 for nbytes in call.units])
        call.signature = hash((call.signature, *map(_DIGEST, kinds), *map(_SHAPE, inputs))) & SIGNATURE_BITS
        call.inputs, call.most_direct = inputs, AHEAD if is_mixed else call.most_direct
        self._take_xs(call)
        call.add(call.xs)
        if has_outs:
            self._read_outs(call, inputs if all(map(operator.is_, xs, outs)) else self._outs_of(call, outs))
        if PLACES_BYTES * len(xs) > MAILBOX_BYTES:  # its places take several meetings
            call.most_direct = ROUNDS

    def _read_all(self, arrays: Sequence[Any], stream: int) -> list[Operand]:
        library, ordinal = LIBRARIES[type(arrays[0])], self._membership.ordinal
        with contextlib.suppress(TypeError, ValueError):  # below it is said which array is wrong
            found = map(library.glance, arrays, itertools.repeat(ordinal)) if len({*map(type, arrays)}) == 1 else ()
            if len(known := [*filter(None, found)]) == len(arrays):
                return known
        return _of_each(functools.partial(operands.read, self._membership), arrays, itertools.repeat(stream))

    def _outs_of(self, call: Call, outs: Sequence[Any]) -> list[Operand]:
        def read(like: Operand, out: Any) -> Operand:
            if out is None:
                raise TypeError("its out is None, which is not an array")
            return like if out is like.array else operands.read(self._membership, out, call.stream)

        return _of_each(read, call.inputs, outs)

    def _read_outs(self, call: Call, outs: Sequence[Operand]) -> None:
        """Check the outs of a list."""
        inputs, call.outs = call.inputs, outs
        is_unlike = outs is not inputs and [*map(_TERMS, outs)] != [*map(_TERMS, inputs)]
        if any(map(_READONLY, outs)) or any(map(_IS_PACKED, outs)) or is_unlike:
            _of_each(lambda like, out: _check_out(call, like, like.shape, out), inputs, outs)
        if outs is not call.xs:
            call.add(outs)
        self._separate_list(call)

    def _separate_list(self, call: Call) -> None:
        outs = call.outs
        if not operands.lie_apart(outs if outs is call.xs else {*call.xs, *outs}):
            entangled = operands.entangled(list(itertools.zip_longest(call.xs, outs)))
            for index, x in enumerate(call.xs):
                if index in entangled:
                    self._take_snapshot(call, index)
                elif x is not outs[index]:
                    self.separate(call, index)

    def _take_xs(self, call: Call) -> None:
        if not call.kind.pattern.from_root or call.kind.root == self._rank:
            call.xs = call.inputs
        else:  # they are templates
            call.needs_hand_back |= any(each.needs_hand_back for each in call.inputs)

    def _take_snapshot(self, call: Call, index: int) -> None:
        self._streams.refuse_capture(call.stream)  # which allocating would spoil
        if call.xs is call.inputs:
            call.xs = list(call.xs)
        assert isinstance(call.xs, list)
        call.xs[index] = snapshot = Snapshot(self._membership, call.xs[index])
        call.snapshots, call.needs_hand_back = [*call.snapshots, snapshot], True

    def _use_stream(self, call: Call) -> None:
        self._worker.use_stream(call.stream)
        call.user_stream = call.stream
        if call.needs_hand_back and not call.is_captured:
            self._worker.follow_producers(call.arrays(), call.stream)


def wrong_shape(kind: Kind, shape: Shape, found: Shape, may_be_longer: bool = False) -> ValueError:
    return ValueError(
        f"out must have shape {shape}{', or more rows,' if may_be_longer else ''} for this {kind.name}, not {found}"
    )


def _of_each(function: Callable[..., _Result], *lists: Iterable[Any]) -> list[_Result]:
    """Map a function over a call's lists, and say which array an error is about."""
    results: list[_Result] = []
    try:
        results.extend(map(function, *lists))  # which keeps those before an error
    except (TypeError, ValueError) as error:
        raise operands.in_list(error, f"array {len(results)} of the list") from None
    return results


def _check_out(call: Call, like: Operand, shape: Shape, out: Operand) -> None:
    operands.check_writable(out, "Leave it out")
    call.needs_hand_back |= out.needs_hand_back
    if out.is_packed:  # it has to be staged
        call.most_direct = min(call.most_direct, AHEAD)
    if out.dtype.name != like.dtype.name:
        raise TypeError(f"out must have x's dtype, {like.dtype.name}, not {out.dtype.name}")
    if call.is_ragged:  # its rows are checked once they are known
        shape = *(out.shape[:1] or (0,)), *shape[1:]
    if out.shape != shape:
        raise wrong_shape(call.kind, shape, out.shape)


def _row_bytes(like: Operand, name: str) -> int:
    if not like.shape:
        raise ValueError(f"{name} needs an array with at least one axis")
    return math.prod(like.shape[1:]) * like.dtype.itemsize


def _check_rows(arrays: Sequence[Operand], name: str) -> None:
    if len({*(rows := [each.shape[0] for each in arrays])}) > 1:
        raise ValueError(f"the arrays of {name} must have equally many rows, not {rows}")


def _check_outs(xs: Sequence[Any], outs: Any) -> None:
    if not isinstance(outs, list | tuple):
        raise TypeError(f"x is a list, so out must be None or a list alike, not a {type(outs).__name__}")
    if len(outs) != len(xs):
        raise ValueError(f"out must have {len(xs)} arrays, as x has, not {len(outs)}")
