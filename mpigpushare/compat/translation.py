"""A blocking collective as calls of a Group, where there are some that do the same."""

import array
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ..arrays import dtypes
from ..arrays.dtypes import DType
from ..arrays.frameworks import LIBRARIES
from ..arrays.view import Shape, View, c_strides
from ..collectives.table import digest_of
from ..cuda.device import Gpu
from ..cuda.steps import Step
from . import buffers, nests, pieces, specs, statistics
from .buffers import Source
from .methods import Arguments, Method
from .nests import Part
from .pieces import Packing, Piece
from .specs import Form, Message, Use

_BYTE = dtypes.BY_NAME["uint8"]
_LARGE_BYTES = 1 << 20  # of an array that is worth the question whether it was a temporary
_MISFIT = "the arguments do not fit each other"
#: The kinds of element on which MPI defines each operation as a Group does.
_OPERATIONS = {
    **dict.fromkeys(("sum", "prod"), "iufc"),
    **dict.fromkeys(("min", "max"), "iuf"),
    **dict.fromkeys(("band", "bor", "bxor"), "iu"),
    **dict.fromkeys(("land", "lor"), "b"),
}
_BY_TYPESTR = {dtype.storage.str[1:]: dtype for dtype in dtypes.BY_NAME.values() if dtype.name != "bfloat16"}


class GroupCall(NamedTuple):
    collective: str
    x: Piece
    out: Piece | None
    keywords: dict[str, Any]


class Placed(NamedTuple):
    """A translation's work, with the scratch at one address."""

    scratch: int
    pack: Step | None
    calls: list[GroupCall]
    unpack: Step | None


class Translation:
    """It holds neither arrays nor datatypes, so if it `follows_from_key` it serves every call with that key."""

    def __init__(
        self, name: str, calls: list[GroupCall], packing: Packing, messages: Sequence[Message], terms: object
    ) -> None:
        self._name, self._calls, self.packing = name, calls, packing
        self.gpu: Gpu = messages[0].array.gpu
        self.sources: list[Source] = [message.array.source for message in messages]
        #: Gives the current stream of the arrays' library, if that has one.
        self.current = self.sources[0] if LIBRARIES[type(messages[0].array.array)].has_current_stream else None
        self.follows_from_key = all(message.follows_from_key for message in messages)
        self._nbytes = sum([message.nbytes for message in messages])
        large = [each for call in calls for each in (call.x, call.out) if each and each.view.nbytes >= _LARGE_BYTES]
        self._large = {each.parameter for each in large if each.parameter}
        #: Equal on ranks whose calls fit together.
        self.ballot = array.array("q", (digest := digest_of(terms), -digest))
        #: For the address at which the scratch was last. It has none if the call needs none.
        self.placed = Placed(0, None, calls, None)
        #: Whether some ranks may have chosen a quicker translation than others. Those have a `fallback`.
        self.may_differ = name.startswith("Alltoall")
        self.fallback: Translation | None = None

    def place(self, scratch: int) -> Placed:
        calls = []
        for collective, x, out, keywords in self._calls:
            own = pieces.placed(x, scratch)
            calls.append(GroupCall(collective, own, own if out is x else out and pieces.placed(out, scratch), keywords))
        pack, unpack = (self.packing.step(self.gpu, scratch, unpack) for unpack in (False, True))
        self.placed = Placed(scratch, pack, calls, unpack)
        return self.placed

    def count(self, arguments: Arguments, began: float) -> None:
        """Add a call that has been carried out to the statistics."""
        reason = ""
        for parameter in self._large:
            if buffers.is_temporary(buffers.buffer_of(arguments[parameter])):
                reason = statistics.TEMPORARY
        statistics.record(self._name, statistics.GROUP, self._nbytes, began, reason)


class _InexpressibleError(Exception):
    pass


def _require(condition: object, reason: str = _MISFIT) -> None:
    if not condition:
        raise _InexpressibleError(reason)


class _Blocks(NamedTuple):
    """Blocks of one of the call's buffers, in the order in which the Group takes them."""

    parameter: str
    view: View  # of the whole buffer
    parts: list[Part]

    @property
    def lengths(self) -> list[int]:
        return [part.nbytes for part in self.parts]

    @property
    def nbytes(self) -> int:
        return sum(self.lengths)

    def picked(self, *indices: int) -> "_Blocks":
        return self._replace(parts=[self.parts[index] for index in indices])

    def beginning(self, nbytes: int) -> "_Blocks":
        """Only for blocks that are one run."""
        return self._replace(parts=[Part(nests.contiguous(nbytes), self.parts[0].offset, nbytes)])


class _Call:
    """One rank's side. A buffer that does not matter here, or is IN_PLACE, is None."""

    def __init__(self, comm: Any, arguments: Arguments, send: _Blocks | None, receive: _Blocks | None) -> None:
        self.comm, self.send, self.receive, self.recvcounts = comm, send, receive, arguments.get("recvcounts")
        self.rank, self.size, self.root = comm.Get_rank(), comm.Get_size(), operator.index(arguments.get("root", 0))
        self.dtype, self.packing = _BYTE, Packing()
        #: The keyword `op` of a reduction.
        self.op: dict[str, Any] = {}
        #: What must be equal on all ranks, besides the collective, root, arithmetic and shape.
        self.terms: object = None

    def x(self, blocks: _Blocks, rows: int = 0, packed: bool = False) -> Piece:
        """Return blocks for the Group to read."""
        return self._piece(blocks, rows, packed, unpack=False)

    def out(self, blocks: _Blocks, rows: int = 0) -> Piece:
        """Return blocks for the Group to write."""
        return self._piece(blocks, rows, False, unpack=True)

    def own(self, blocks: _Blocks) -> Piece:
        """Return the out for a block that this rank sends to itself, and which is to stay as it is."""
        if blocks.view.readonly or not nests.is_contiguous(nests.joined(blocks.parts)):
            return self.spare(blocks.nbytes)
        return self.out(blocks)

    def spare(self, nbytes: int, rows: int = 0) -> Piece:
        return self.packing.reserve(self.shape(nbytes, rows), self.dtype)

    def shape(self, nbytes: int, rows: int = 0) -> Shape:
        length = nbytes // self.dtype.itemsize
        return (rows, length // rows) if rows else (length,)

    def _piece(self, blocks: _Blocks, rows: int, packed: bool, unpack: bool) -> Piece:
        message, view = nests.joined(blocks.parts), blocks.view
        if not message:
            return pieces.piece(blocks.parameter, view.ptr, self.shape(0, rows), self.dtype)
        if nests.is_contiguous(message) and not packed:
            shape = self.shape(message[0].width, rows)
            return pieces.piece(blocks.parameter, view.ptr + message[0].offset, shape, self.dtype, view)
        found = self.spare(blocks.nbytes, rows)
        self.packing.copy(message, view.ptr, found.view.ptr, unpack)
        return found


_Form = Callable[[_Call], list[GroupCall]]


def _given(blocks: _Blocks | None) -> _Blocks:
    if blocks is None:
        raise _InexpressibleError(_MISFIT)
    return blocks


def _fold(collective: str, call: _Call) -> list[GroupCall]:
    x, out = _given(call.send or call.receive), call.receive
    if collective != "reduce" or call.rank == call.root:
        _require(_given(out).nbytes == x.nbytes)
    root = {"root": call.root} if collective == "reduce" else {}
    return [GroupCall(collective, call.x(x), out and call.out(out), call.op | root)]


def _exscan(call: _Call) -> list[GroupCall]:
    """A scan, whose results each go on to the next rank."""
    out = _given(call.receive)
    x, nbytes, has_next = call.send or out, out.nbytes, call.rank + 1 < call.size
    _require(x.nbytes == nbytes)
    scanned = call.spare(nbytes)
    (length,) = scanned.view.shape
    sent = scanned if has_next else call.spare(0)
    counts = [length * (rank == call.rank + 1) for rank in range(call.size)]
    return [
        GroupCall("scan", call.x(x), scanned, call.op),
        GroupCall("alltoallv", sent, call.out(out if call.rank else out.picked()), {"counts": counts}),
    ]


def _reduce_scatter_block(call: _Call) -> list[GroupCall]:
    x = _given(call.send or call.receive)
    out = _given(call.receive) if call.send else x.picked(0)
    _require(out.nbytes * call.size == x.nbytes)
    return [GroupCall("reduce_scatter", call.x(x, call.size), call.out(out), call.op)]


def _reduce_scatter(call: _Call) -> list[GroupCall]:
    """With unequal counts it is an allreduce, of which each rank keeps its part."""
    x, out = _given(call.send or call.receive), _given(call.receive)
    if call.recvcounts is None:
        _require(call.send and out.nbytes * call.size == x.nbytes, "unequal blocks, and no recvcounts")
        return _reduce_scatter_block(call)
    lengths = [operator.index(count) * call.dtype.itemsize for count in call.recvcounts]
    _require(len(lengths) == call.size and min(lengths) >= 0 and sum(lengths) == x.nbytes)
    _require(not call.send or out.nbytes == lengths[call.rank])
    out = out.beginning(lengths[call.rank])
    if len(set(lengths)) == 1:
        return [GroupCall("reduce_scatter", call.x(x, call.size), call.out(out), call.op)]
    call.terms, folded = lengths, call.spare(x.nbytes)
    call.packing.copy(nests.joined(out.parts), out.view.ptr, folded.view.ptr + sum(lengths[: call.rank]), unpack=True)
    return [GroupCall("allreduce", call.x(x), folded, call.op)]


def _bcast(call: _Call) -> list[GroupCall]:
    both = call.x(call.send, packed=call.send.view.readonly) if call.send else call.out(_given(call.receive))
    return [GroupCall("bcast", both, both, {"root": call.root})]


def _gather(collective: str, call: _Call) -> list[GroupCall]:
    root = {"root": call.root} if collective == "gather" else {}
    if root and call.rank != call.root:
        return [GroupCall(collective, call.x(_given(call.send)), None, root)]
    out = _given(call.receive)
    x = call.send or out.picked(call.rank)
    _require(x.nbytes == out.parts[0].nbytes)
    return [GroupCall(collective, call.x(x), call.out(out, call.size), root)]


def _scatter(call: _Call) -> list[GroupCall]:
    if call.rank == call.root:
        sent = _given(call.send)
        _require(not call.receive or call.receive.nbytes == sent.parts[0].nbytes)
        x, out = call.x(sent, call.size), call.out(call.receive) if call.receive else call.own(sent.picked(call.rank))
    else:
        out = call.out(_given(call.receive))
        x = pieces.piece(out.parameter, out.view.ptr, (call.size, *out.view.shape), _BYTE)  # it is never read
    return [GroupCall("scatter", x, out, {"root": call.root})]


def _alltoall(call: _Call) -> list[GroupCall]:
    out = _given(call.receive)
    x = call.send or out
    _require(x.nbytes == out.nbytes)
    return [GroupCall("alltoall", call.x(x, call.size), call.out(out, call.size), {})]


def _allgatherv(call: _Call) -> list[GroupCall]:
    out = _given(call.receive)
    x = call.send or out.picked(call.rank)
    _require(x.nbytes == out.parts[call.rank].nbytes)
    return [GroupCall("allgatherv", call.x(x), call.out(out), {})]


def _alltoallv(call: _Call) -> list[GroupCall]:
    out = _given(call.receive)
    x = call.send or out
    return [GroupCall("alltoallv", call.x(x, packed=x is out), call.out(out), {"counts": x.lengths})]


def _gatherv(call: _Call) -> list[GroupCall]:
    out = _given(call.receive) if call.rank == call.root else _given(call.send).picked()
    if call.send:
        x = call.send
    else:
        x, out = out.picked(), out.picked(*(rank for rank in range(call.size) if rank != call.root))
    counts = [x.nbytes * (rank == call.root) for rank in range(call.size)]
    return [GroupCall("alltoallv", call.x(x), call.out(out), {"counts": counts})]


def _scatterv(call: _Call) -> list[GroupCall]:
    if call.rank != call.root:
        out = _given(call.receive)
        return [GroupCall("alltoallv", call.x(out.picked()), call.out(out), {"counts": [0] * call.size})]
    x = _given(call.send)
    own = call.out(call.receive) if call.receive else call.spare(x.parts[call.rank].nbytes)
    return [GroupCall("alltoallv", call.x(x), own, {"counts": x.lengths})]


def _neighbours(gathers: bool, call: _Call) -> list[GroupCall]:
    """An all-to-all in which the blocks are sorted by rank.

    Blocks for one rank match in their order. On a grid, what is sent down an axis is received from up it.
    """
    send, receive, comm = _given(call.send), _given(call.receive), call.comm
    flip = isinstance(comm, MPI.Cartcomm)
    outgoing = sorted((rank, index) for index, rank in enumerate(comm.outedges) if rank != MPI.PROC_NULL)
    incoming = sorted((rank, index ^ flip) for index, rank in enumerate(comm.inedges) if rank != MPI.PROC_NULL)
    x = send.picked(*(0 if gathers else index for _, index in outgoing))
    out, counts = receive.picked(*(index ^ flip for _, index in incoming)), [0] * call.size
    for (rank, _), nbytes in zip(outgoing, x.lengths, strict=True):
        counts[rank] += nbytes
    return [GroupCall("alltoallv", call.x(x), call.out(out), {"counts": counts})]


_REDUCTIONS: dict[str, _Form] = {
    **{name: functools.partial(_fold, name.lower()) for name in ("Allreduce", "Reduce", "Scan")},
    "Exscan": _exscan,
    "Reduce_scatter": _reduce_scatter,
    "Reduce_scatter_block": _reduce_scatter_block,
}
#: The methods that may go through a Group.
FORMS: dict[str, _Form] = {
    **_REDUCTIONS,
    **{name: functools.partial(_gather, name.lower()) for name in ("Gather", "Allgather")},
    "Bcast": _bcast,
    "Scatter": _scatter,
    "Alltoall": _alltoall,
    "Allgatherv": _allgatherv,
    **dict.fromkeys(("Alltoallv", "Alltoallw"), _alltoallv),
    "Gatherv": _gatherv,
    "Scatterv": _scatterv,
    **{f"Neighbor_allgather{form}": functools.partial(_neighbours, True) for form in ("", "v")},
    **{f"Neighbor_alltoall{form}": functools.partial(_neighbours, False) for form in ("", "v", "w")},
}


def translate(name: str, method: Method, comm: MPI.Intracomm, arguments: Arguments) -> Translation | str:
    """Return the reason if the call must be staged, which also leaves most bad arguments for mpi4py to name."""
    try:
        return _translate(name, method, comm, arguments)
    except _InexpressibleError as error:
        return str(error)


def _translate(name: str, method: Method, comm: MPI.Intracomm, arguments: Arguments) -> Translation:
    uses = method.uses(comm, arguments)
    _require(uses and operator.index(arguments.get("root", 0)) in range(comm.Get_size()))
    _require(all(buffers.is_on_gpu(arguments.get(each)) for each in uses), "one buffer is on the host")
    messages = [specs.parse(arguments[each], use) for each, use in uses.items()]
    _require(messages[0].array.gpu is messages[-1].array.gpu, "the buffers are on two GPUs")
    sides = {use.writes: _blocks(each, use, parsed) for (each, use), parsed in zip(uses.items(), messages, strict=True)}
    call = _Call(comm, arguments, sides.get(False), sides.get(True))
    if name in _REDUCTIONS:
        datatype = messages[0].blocks[0].datatype
        _require(messages[-1].blocks[0].datatype == datatype)
        if not (found := arithmetic(datatype, arguments.get("op", MPI.SUM))):
            raise _InexpressibleError("an operation or a datatype that a Group does not reduce")
        call.dtype, call.op["op"] = found
    calls = [each._replace(out=each.x) if each.out == each.x else each for each in FORMS[name](call)]

    # Moves count bytes, so buffers of any shape and datatype match if their type signatures do.
    collective, x = calls[0][:2]
    shape = () if collective.endswith("v") else x.view.shape
    terms = name, collective, call.root, call.dtype.name, shape, call.op, call.terms
    general = Translation(name, calls, call.packing, messages, terms)
    send, receive = call.send, call.receive
    if general.may_differ and call.packing.nbytes and send and receive and (views := _strided_alltoall(send, receive)):
        quicker = Translation(name, [views], Packing(), messages, (name, views.x.view.shape))
        quicker.fallback = general
        return quicker
    return general


def _strided_alltoall(send: _Blocks, receive: _Blocks) -> GroupCall | None:
    """Return an all-to-all of two strided arrays of one shape, as in a transposition. A Group packs those itself."""
    if (
        any(len(part.nests) != 1 for part in (*send.parts, *receive.parts))
        or len({*send.lengths, *receive.lengths}) > 1
    ):
        return None
    model = max(send.parts[0].nests[0], receive.parts[0].nests[0], key=lambda nest: len(nest.axes))
    shape, found = (*(length for length, _, _ in reversed(model.axes)), model.width), []
    for parameter, buffer, parts in send, receive:
        starts = [part.offset + part.nests[0].offset for part in parts]
        distances, layouts = set(map(operator.sub, starts[1:], starts)), {part.nests[0][2:] for part in parts}
        width, axes = layouts.pop()
        if layouts or len(distances) > 1 or (axes and (*(axis[0] for axis in reversed(axes)), width) != shape):
            return None
        strides = (*(stride for _, stride, _ in reversed(axes)), 1) if axes else c_strides(shape, 1)
        address, distance = buffer.ptr + starts[0], max(distances, default=0)
        view = View(
            address, (len(parts), *shape), (distance, *strides), _BYTE, True, buffer.readonly, None, buffer.keep
        )
        found.append(Piece(parameter, view))
    x, out = found
    return None if x.view.overlaps(out.view) or out.view.overlaps_itself() else GroupCall("alltoall", x, out, {})


def _blocks(parameter: str, use: Use, message: Message) -> _Blocks:
    if use.form is Form.SIMPLE and use.blocks != len(message.blocks):
        count, datatype = message.tail
        message = message._replace(blocks=specs.blocks_of(message.start, count, datatype, use.blocks))
    return _Blocks(parameter, message.array.view, message.parts)


def arithmetic(datatype: MPI.Datatype, op: Any) -> tuple[DType, str] | None:
    """Return the dtype and the operation with which a Group reduces as MPI would, if there are any."""
    if not datatype.is_predefined or not isinstance(op, MPI.Op):
        return None
    name = next((name for name in _OPERATIONS if op == getattr(MPI, name.upper())), None)
    dtype = dtypes.BY_NAME["bfloat16"] if datatype == MPI.BFLOAT16_T else _BY_TYPESTR.get(datatype.typestr)
    return (dtype, name) if name and dtype and dtype.kind in _OPERATIONS[name] else None
