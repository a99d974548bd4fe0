"""A blocking collective as a call of a Group, where there is one that does the same."""

import array
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from ..arrays import dtypes
from ..arrays.dtypes import DType
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import Key, Shape, View, contiguous_view
from ..collectives.table import ROOTED, digest_of
from ..cuda.device import Gpu
from . import buffers, specs, typemaps
from .buffers import Source
from .methods import Arguments, Method
from .specs import Message

_BYTE = dtypes.BY_NAME["uint8"]
MOST_PAIRWISE_RANKS = 64  # a Group lists every pair of ranks for an all-to-all, and again when the counts change
#: The kinds of element on which MPI defines each operation as a Group does.
_OPERATIONS = {
    **dict.fromkeys(("sum", "prod"), "iufc"),
    **dict.fromkeys(("min", "max"), "iuf"),
    **dict.fromkeys(("band", "bor", "bxor"), "iu"),
    **dict.fromkeys(("land", "lor"), "b"),
}


class Piece(NamedTuple):
    """A run of one of the call's buffers. It does not hold the array."""

    parameter: str
    view: View
    key: Key


class Region:
    """A piece as an array for a Group, which maps it or not as it would the user's own array."""

    __slots__ = ("array", "piece")

    def __init__(self, piece: Piece, spec: Any) -> None:
        self.piece, self.array = piece, buffers.buffer_of(spec)


class _Regions(Library):
    def key(self, array: Region) -> Key:
        return array.piece.key

    def read(self, array: Region, stream: int) -> View:
        return array.piece.view

    def root(self, array: Region) -> object | None:
        return LIBRARIES[type(array.array)].root(array.array)

    def memory(self, array: Region) -> object:
        return LIBRARIES[type(array.array)].memory(array.array)


LIBRARIES[Region] = _Regions()


class Translation(NamedTuple):
    collective: str
    x: Piece
    out: Piece | None
    keywords: dict[str, Any]
    gpu: Gpu
    sources: list[Source]
    ballot: "array.array[int]"  # equal on ranks whose calls fit together


class _InexpressibleError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _InexpressibleError


class _Run(NamedTuple):
    """A message whose blocks follow each other without gaps."""

    parameter: str
    view: View  # of the whole buffer
    offset: int
    lengths: list[int]  # of the blocks, in bytes

    @property
    def nbytes(self) -> int:
        return sum(self.lengths)

    def split(self, parts: int) -> "_Run":
        _require(self.nbytes % parts == 0)
        return self._replace(lengths=[self.nbytes // parts] * parts)

    def block(self, index: int) -> "_Run":
        return self._replace(offset=self.offset + sum(self.lengths[:index]), lengths=[self.lengths[index]])

    def piece(self, dtype: DType = _BYTE, rows: int = 0) -> Piece:
        length = self.nbytes // dtype.itemsize
        shape: Shape = (rows, length // rows) if rows else (length,)
        view = contiguous_view(self.view.ptr + self.offset, shape, dtype, True)._replace(readonly=self.view.readonly)
        return Piece(self.parameter, view._replace(keep=self.view.keep), view.key())


class _Call(NamedTuple):
    """One rank's side. A buffer that does not matter here, or is IN_PLACE, is None."""

    send: _Run | None
    receive: _Run | None
    rank: int
    size: int
    root: int
    dtype: DType
    recvcounts: Any


#: The Group's collective, x, out, and keywords besides op and root.
_Form = tuple[str, Piece, Piece | None, dict[str, Any]]


def _given(run: _Run | None) -> _Run:
    if run is None:
        raise _InexpressibleError
    return run


def _whole(collective: str, call: _Call) -> _Form:
    x, out = _given(call.send or call.receive), call.receive
    if collective == "bcast":
        out = x
        _require(not out.view.readonly)
    elif collective != "reduce" or call.rank == call.root:
        _require(_given(out).nbytes == x.nbytes)
    return collective, x.piece(call.dtype), out.piece(call.dtype) if out else None, {}


def _reduce_scatter(call: _Call) -> _Form:
    x = _given(call.send or call.receive).split(call.size)
    out = _given(call.receive) if call.send else x.block(0)
    _require(out.nbytes == x.lengths[0] and out.nbytes % call.dtype.itemsize == 0)
    if call.recvcounts is not None:
        _require(list(call.recvcounts) == [out.nbytes // call.dtype.itemsize] * call.size)
    return "reduce_scatter", x.piece(call.dtype, call.size), out.piece(call.dtype), {}


def _gather(collective: str, call: _Call) -> _Form:
    if collective == "gather" and call.rank != call.root:
        return collective, _given(call.send).piece(), None, {}
    out = _given(call.receive).split(call.size)
    x = call.send or out.block(call.rank)
    _require(x.nbytes == out.lengths[0])
    return collective, x.piece(), out.piece(rows=call.size), {}


def _scatter(call: _Call) -> _Form:
    if call.rank == call.root:
        x = _given(call.send).split(call.size)
        out = call.receive or x.block(call.rank)
        _require(out.nbytes == x.lengths[0] and not out.view.readonly)
    else:
        out = _given(call.receive)
        x = out._replace(lengths=[out.nbytes] * call.size)  # only a template, which is never read
    return "scatter", x.piece(rows=call.size), out.piece(), {}


def _alltoall(call: _Call) -> _Form:
    out = _given(call.receive).split(call.size)
    x = call.send or out
    _require(x.nbytes == out.nbytes)
    return "alltoall", x.piece(rows=call.size), out.piece(rows=call.size), {}


def _allgatherv(call: _Call) -> _Form:
    out = _given(call.receive)
    x = call.send or out.block(call.rank)
    _require(x.nbytes == out.lengths[call.rank])
    return "allgatherv", x.piece(), out.piece(), {}


def _alltoallv(call: _Call) -> _Form:
    out = _given(call.receive)
    x = call.send or out
    return "alltoallv", x.piece(), out.piece(), {"counts": x.lengths}


def _gatherv(call: _Call) -> _Form:
    out = _given(call.receive) if call.rank == call.root else _given(call.send)._replace(lengths=[])
    x = call.send or out.block(call.rank)
    counts = [x.nbytes * (rank == call.root) for rank in range(call.size)]
    return "alltoallv", x.piece(), out._replace(view=out.view._replace(readonly=False)).piece(), {"counts": counts}


def _scatterv(call: _Call) -> _Form:
    x = _given(call.send) if call.rank == call.root else _given(call.receive)._replace(lengths=[0] * call.size)
    out = call.receive or x.block(call.rank)
    _require(not out.view.readonly and (call.receive or call.rank == call.root))
    return "alltoallv", x.piece(), out.piece(), {"counts": x.lengths}


_REDUCTIONS: dict[str, Callable[[_Call], _Form]] = {
    **{name: functools.partial(_whole, name.lower()) for name in ("Allreduce", "Reduce", "Scan")},
    **dict.fromkeys(("Reduce_scatter", "Reduce_scatter_block"), _reduce_scatter),
}
#: The methods that may go through a Group.
FORMS: dict[str, Callable[[_Call], _Form]] = {
    **_REDUCTIONS,
    **{name: functools.partial(_gather, name.lower()) for name in ("Gather", "Allgather")},
    "Bcast": functools.partial(_whole, "bcast"),
    "Scatter": _scatter,
    "Alltoall": _alltoall,
    "Allgatherv": _allgatherv,
    "Alltoallv": _alltoallv,
    "Gatherv": _gatherv,
    "Scatterv": _scatterv,
}


def translate(name: str, method: Method, comm: MPI.Intracomm, arguments: Arguments) -> Translation | None:
    """Return None if the call must be staged, which also leaves most bad arguments for mpi4py to name."""
    try:
        return _translate(name, method, comm, arguments)
    except _InexpressibleError:
        return None


def _translate(name: str, method: Method, comm: MPI.Intracomm, arguments: Arguments) -> Translation:
    uses, root, size = method.uses(comm, arguments), operator.index(arguments.get("root", 0)), comm.Get_size()
    _require(uses and root in range(size) and all(buffers.is_on_gpu(arguments[each]) for each in uses))
    messages = {each: specs.parse(arguments[each], use) for each, use in uses.items()}
    gpu, *others = {message.array.gpu for message in messages.values()}
    _require(not others)
    runs = {uses[each].writes: _as_run(each, message) for each, message in messages.items()}

    dtype, agreed = _BYTE, {}
    if name in _REDUCTIONS:
        first, *rest = (message.blocks[0].datatype for message in messages.values())
        _require(all(each == first for each in rest))
        dtype, agreed["op"] = _arithmetic(first, arguments.get("op", MPI.SUM))
    if name == "Reduce_scatter":
        _require(False in runs or arguments.get("recvcounts") is not None)
    call = _Call(runs.get(False), runs.get(True), comm.Get_rank(), size, root, dtype, arguments.get("recvcounts"))
    collective, x, out, keywords = FORMS[name](call)
    _require(size <= MOST_PAIRWISE_RANKS or not collective.startswith("alltoall"))
    if collective in ROOTED:
        keywords["root"] = root

    # Moves count bytes, so buffers of any shape and datatype match if their type signatures do.
    shape = () if collective.endswith("v") else x.view.shape
    digest = digest_of((name, root, dtype.name, shape, agreed))
    sources = [message.array.source for message in messages.values()]
    ballot = array.array("q", (digest, -digest))
    return Translation(collective, x, x if out == x else out, keywords | agreed, gpu, sources, ballot)


def _as_run(parameter: str, message: Message) -> _Run:
    typemap = typemaps.of(message.blocks[0].datatype)
    _require(typemap.plain and len(message.rows) <= 1)
    offset = message.rows[0].offset if message.rows else 0
    return _Run(parameter, message.array.view, offset, [block.length * typemap.size for block in message.blocks])


def _arithmetic(datatype: MPI.Datatype, op: Any) -> tuple[DType, str]:
    _require(datatype.is_predefined and isinstance(op, MPI.Op))
    name = next((name for name in _OPERATIONS if op == getattr(MPI, name.upper())), None)
    by_typestr = {dtype.storage.str[1:]: dtype for dtype in dtypes.BY_NAME.values() if dtype.name != "bfloat16"}
    dtype = dtypes.BY_NAME["bfloat16"] if datatype == MPI.BFLOAT16_T else by_typestr.get(datatype.typestr)
    if not name or not dtype or dtype.kind not in _OPERATIONS[name]:
        raise _InexpressibleError
    return dtype, name
