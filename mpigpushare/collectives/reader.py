"""Reading a collective's arguments, and making its results. Nothing here involves another rank."""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..algorithms.moves import Kind
from ..algorithms.schedule import ON_GPU
from ..arrays.frameworks import flattened
from ..arrays.library import stream_handle
from ..arrays.view import Shape
from ..calls import operands
from ..calls.operands import Operand, Snapshot
from ..calls.worker import Worker
from ..node.control import MAILBOX_BYTES
from ..node.membership import Membership
from . import ragged
from .agreement import PLACES_BYTES, ROUNDS
from .call import Call
from .table import COLLECTIVES, digest_of, kind_of, op_name, result_shape, root_number

WITHOUT_ARRAYS = {name: digest_of(name) for name in ("barrier", "fence")}
_DIGEST, _DTYPE_NAME, _SHAPE, _NBYTES, _READONLY, _LAYOUT = map(
    operator.attrgetter, ("digest", "dtype.name", "shape", "nbytes", "readonly", "layout")
)
_TERMS = operator.attrgetter("dtype", "shape")
_Result = TypeVar("_Result")
_LIST_DIGESTS = {name: digest_of((name, "of a list")) for name in COLLECTIVES}


class Reader:
    def __init__(self, membership: Membership, worker: Worker) -> None:
        self._membership, self._worker, self._streams = membership, worker, worker.streams
        self._rank, self._size = membership.world.rank, membership.world.size
        #: Says whether other ranks would write a call's results.
        self.is_written_by_peers: Callable[[Call], bool] = lambda call: False

    def read(self, call: Call, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any) -> None:
        """Fill in a call. `op`, `root` and `counts` are None where the collective has none."""
        is_list = isinstance(x, (list, tuple))
        call.source = source = self._streams.source(flattened(x, out) if is_list else (x,) if out is x else (x, out))
        if stream is None:
            call.stream = source()
        else:
            call.stream, call.is_home_current = stream_handle(stream), False
        if op is not None and type(op) is not str:
            op = op_name(op)
        if root is not None:
            root = root_number(root)
        if counts is not None:
            call.own_counts = ragged.counts_of(counts)
        if call.name in WITHOUT_ARRAYS:
            self._read_ordering(call)
        elif is_list and COLLECTIVES[call.name].takes_lists:
            self._read_list(call, x, out, op, root)
        else:
            self._read_array(call, x, out, op, root)
        if call.memories & ON_GPU or call.has_pinned:
            self._use_stream(call)
        if out is not None:
            call.given = out
        elif call.is_ragged:
            call.moment = self._worker.results.moment(call.stream) if call.queue else None
        elif call.has_result and call.likes:
            self.make_results(call)

    def make_results(self, call: Call, rows: int = 0) -> None:
        """Make the outs that the program has not given. That of a ragged call has so many `rows`."""
        results, for_peers, outs = self._worker.results, self.is_written_by_peers(call), []
        for like in call.likes:
            shape = result_shape(call.kind, like.shape, self._rank, self._size, rows) or ()
            if call.moment:
                outs.append(
                    results.new_since(call.moment, like, shape, lambda: self._worker.counters.collectives_stream)
                )
            else:
                outs.append(results.new(like, shape, call.stream, call.is_home_current, for_peers))
        call.outs = outs
        call.add(outs)
        if call.home is None and (call.memories & ON_GPU or call.has_pinned):  # x is only a template
            self._use_stream(call)

    def separate(self, call: Call, index: int = 0, own_start: int | None = None) -> None:
        """See to it that an x can be read while its out is written. `own_start` is x's row in an allgatherv's out."""
        x, out, pattern = call.xs[index], call.outs[index], call.kind.pattern
        if not operands.share_memory(x, out):
            return
        if pattern.scatters == pattern.gathers:
            is_same = x.ptr == out.ptr and x.layout == out.layout and not pattern.ragged
            if is_same and pattern.scatters:  # each part is staged before it is overwritten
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
        like = operands.read(self._membership, x, call.stream)
        call.kind = kind = kind_of(call.name, like.dtype, op, root, self._size)
        pattern, shape = kind.pattern, result_shape(kind, like.shape, self._rank, self._size)
        call.nbytes, call.has_result = like.nbytes, shape is not None
        if pattern.ragged:
            call.is_ragged, call.signature = True, hash((kind.digest, like.shape[1:]))
            call.units = (math.prod(like.shape[1:]) * like.dtype.itemsize,)
        else:
            call.units, call.signature = (like.nbytes,), hash((kind.digest, like.shape))
        self._take_xs(call, (like,))
        if out is not None and shape is not None:
            target = like if out is x else operands.read(self._membership, out, call.stream)
            if target.readonly or target.layout or target.dtype is not like.dtype or target.shape != shape:
                _check_out(call, like, shape, target)
            call.outs = call.likes if out is x else (target,)
            if out is not x or not call.xs:
                call.add(call.outs)
            if call.xs and (out is not x or pattern.scatters or pattern.gathers):
                self.separate(call)

    def _read_list(self, call: Call, xs: Sequence[Any], outs: Any, op: Any, root: Any) -> None:
        call.is_list, call.signature = True, _LIST_DIGESTS[call.name]
        call.has_result = not COLLECTIVES[call.name].pattern.to_root or root == self._rank
        if has_outs := outs is not None and call.has_result:
            _check_outs(xs, outs)
        if not xs:
            return
        read = functools.partial(operands.read, self._membership)
        likes = _of_each(read, xs, itertools.repeat(call.stream))
        is_mixed = len({*map(_DTYPE_NAME, likes)}) > 1
        kinds = _of_each(
            lambda like: kind_of(call.name, like.dtype, op, root, self._size), likes if is_mixed else likes[:1]
        )
        call.kind, call.mixed_kinds, call.units = kinds[0], kinds * is_mixed, [*map(_NBYTES, likes)]
        call.nbytes = sum([nbytes + 127 & -128 for nbytes in call.units])
        call.signature = hash((call.signature, *map(_DIGEST, kinds), *map(_SHAPE, likes)))
        self._take_xs(call, likes)
        if has_outs:
            self._read_outs(call, likes if all(map(operator.is_, xs, outs)) else self._outs_of(call, outs))
        if PLACES_BYTES * len(xs) > MAILBOX_BYTES:  # its places take several meetings
            call.most_direct = ROUNDS

    def _outs_of(self, call: Call, outs: Sequence[Any]) -> list[Operand]:
        def read(like: Operand, out: Any) -> Operand:
            if out is None:
                raise TypeError("its out is None, which is not an array")
            return like if out is like.array else operands.read(self._membership, out, call.stream)

        return _of_each(read, call.likes, outs)

    def _read_outs(self, call: Call, outs: Sequence[Operand]) -> None:
        """Check the outs of a list."""
        likes, call.outs = call.likes, outs
        if any(map(_READONLY, outs)) or any(map(_LAYOUT, outs)) or [*map(_TERMS, outs)] != [*map(_TERMS, likes)]:
            _of_each(lambda like, out: _check_out(call, like, like.shape, out), likes, outs)
        if outs is not call.xs:
            call.add(outs)
        if not operands.lie_apart({*call.xs, *outs}):
            entangled = operands.entangled(list(itertools.zip_longest(call.xs, outs)))
            for index, x in enumerate(call.xs):
                if index in entangled:
                    self._take_snapshot(call, index)
                elif x is not outs[index]:
                    self.separate(call, index)

    def _take_xs(self, call: Call, likes: Sequence[Operand]) -> None:
        call.likes = likes
        if call.kind.root in (None, self._rank) or not call.kind.pattern.from_root:
            call.xs = likes
            call.add(likes)
        else:  # they are templates
            call.needs_care |= any(each.needs_care for each in likes)

    def _take_snapshot(self, call: Call, index: int) -> None:
        if call.xs is call.likes:
            call.xs = list(call.xs)
        assert isinstance(call.xs, list)
        call.xs[index] = snapshot = Snapshot(self._membership, call.xs[index])
        call.snapshots, call.needs_care = [*call.snapshots, snapshot], True

    def _use_stream(self, call: Call) -> None:
        self._streams.admit(call.stream)
        if not self._worker.counters.is_prepared:
            self._worker.counters.prepare()
        call.home = call.stream
        if call.needs_care:
            self._worker.follow_producers(call.arrays(), call.stream)


def wrong_shape(kind: Kind, shape: Shape, found: Shape) -> ValueError:
    return ValueError(f"out must have shape {shape} for this {kind.name}, not {found}")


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
    call.needs_care |= out.needs_care
    if out.dtype.name != like.dtype.name:
        raise TypeError(f"out must have x's dtype, {like.dtype.name}, not {out.dtype.name}")
    if call.is_ragged:  # its rows are checked once they are known
        shape = *(out.shape[:1] or (0,)), *shape[1:]
    if out.shape != shape:
        raise wrong_shape(call.kind, shape, out.shape)


def _check_outs(xs: Sequence[Any], outs: Any) -> None:
    if not isinstance(outs, list | tuple):
        raise TypeError(f"x is a list, so out must be None or a list alike, not a {type(outs).__name__}")
    if len(outs) != len(xs):
        raise ValueError(f"out must have {len(xs)} arrays, as x has, not {len(outs)}")
