"""A blocking collective as a call of a Group, where there is one that does the same."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from ..arrays import dtypes
from ..arrays.dtypes import DType
from ..collectives.kinds import digest_of
from ..kernels import copies
from ..node.segment import round_up
from ..seam import ExactCounts
from . import buffers, specs, strided, typemaps
from .buffers import GpuArray
from .methods import Arguments, Method
from .regions import Region
from .specs import Typed
from .strided import StridedBlocks

_BYTE = dtypes.BY_NAME["uint8"]
_ALIGNMENT = 128
_MISFIT = "the arguments do not fit each other"
#: The kinds of element on which MPI defines each operation as a Group does.
_OPERATIONS = {
    **dict.fromkeys(("sum", "prod"), "iufc"),
    **dict.fromkeys(("min", "max"), "iuf"),
    **dict.fromkeys(("band", "bor", "bxor"), "iu"),
    **dict.fromkeys(("land", "lor"), "b"),
}
_BY_TYPESTR = {dtype.storage.str[1:]: dtype for dtype in dtypes.BY_NAME.values() if dtype.name != "bfloat16"}


#: A Group's collective, with its x, out, op, root and counts.
BufferCall = tuple[str, Region, Region | None, str | None, int | None, ExactCounts | list[int] | None]


class _InexpressibleError(Exception):
    pass


def _require(condition: object, reason: str = _MISFIT) -> None:
    if not condition:
        raise _InexpressibleError(reason)


class _Blocks:
    """Blocks of one of the call's buffers, in the order in which the Group takes them."""

    def __init__(self, array: GpuArray, find_typed: Callable[[], list[Typed]], nbytes: int, run: int = 0) -> None:
        """`run` is their address if they are known to follow each other there."""
        self.array, self._find_typed, self.nbytes, self.run = array, find_typed, nbytes, run

    @functools.cached_property
    def typed(self) -> list[Typed]:
        """Each block. Most calls of equal blocks never ask."""
        return self._find_typed()

    def lengths(self) -> list[int]:
        return [length * typemap.size for _, length, typemap in self.typed]

    def picked(self, *indices: int) -> "_Blocks":
        typed = [self.typed[index] for index in indices]
        return _Blocks(self.array, lambda: typed, sum([length * typemap.size for _, length, typemap in typed]))

    def beginning(self, nbytes: int) -> "_Blocks":
        """Only for blocks that are one run."""
        return _Blocks(self.array, lambda: [(self.typed[0][0], nbytes, typemaps.of(MPI.BYTE))], nbytes)


class Translation:
    """One rank's side. A buffer that does not matter here, or is IN_PLACE, is None.

    Its regions in the scratch have offsets for addresses, until they are `placed`.
    """

    dtype = _BYTE
    op: str | None = None
    #: What must be equal on all ranks, besides the collective, root, arithmetic and shape.
    terms: Sequence[int] = ()
    scratch_bytes = 0
    group_call: BufferCall
    digest: int  # equal on ranks whose calls fit together

    def __init__(
        self, name: str, comm: Any, arguments: Arguments, send: _Blocks | None, receive: _Blocks | None
    ) -> None:
        self.name, self.comm, self.arguments, self.send, self.receive = name, comm, arguments, send, receive
        self.rank, self.size, self.root = comm.Get_rank(), comm.Get_size(), operator.index(arguments.get("root", 0))
        self.buffers = [each.array for each in (send, receive) if each]
        self._spares: list[Region] = []
        self._copies: list[tuple[StridedBlocks, int, int, bool]] = []

    def x(self, blocks: _Blocks, rows: int = 0, packed: bool = False) -> Region:
        """Return blocks for the Group to read."""
        return self._region(blocks, rows, packed, unpack=False)

    def out(self, blocks: _Blocks, rows: int = 0) -> Region:
        """Return blocks for the Group to write."""
        return self._region(blocks, rows, False, unpack=True)

    def own(self, blocks: _Blocks) -> Region:
        """Return the out for a block that this rank sends to itself, and which is to stay as it is."""
        if blocks.array.readonly or not strided.is_contiguous(specs.joined(blocks.typed)):
            return self.spare(blocks.nbytes)
        return self.out(blocks)

    def spare(self, nbytes: int, rows: int = 0) -> Region:
        self._spares.append(region := self.at(None, round_up(self.scratch_bytes, _ALIGNMENT), nbytes, rows))
        self.scratch_bytes = max(region.address + nbytes, 1)
        return region

    def at(self, array: GpuArray | None, address: int, nbytes: int, rows: int) -> Region:
        length = nbytes // self.dtype.itemsize
        return Region(array, address, (rows, length // rows) if rows else (length,), self.dtype, nbytes)

    def copy(self, message: StridedBlocks, address: int, offset: int, unpack: bool) -> None:
        """Pack a message to an offset of the scratch before the Group's call, or unpack it after that."""
        self._copies.append((message, address, offset, unpack))

    def place(self, scratch: int) -> tuple[list[copies.CopyTask], list[copies.CopyTask]]:
        """Return the copies that pack, and those that unpack."""
        tasks: tuple[list[copies.CopyTask], list[copies.CopyTask]] = [], []
        for region in self._spares:
            region.address += scratch
        for message, address, offset, unpack in self._copies:
            tasks[unpack].extend(strided.tasks(message, address, scratch + offset, unpack))
        return tasks

    def _region(self, blocks: _Blocks, rows: int, packed: bool, unpack: bool) -> Region:
        array = blocks.array
        if not blocks.nbytes or (blocks.run and not packed):
            return self.at(array, blocks.run or array.ptr, blocks.nbytes, rows)
        if strided.is_contiguous(message := specs.joined(blocks.typed)) and not packed:
            return self.at(array, array.ptr + message[0].offset, blocks.nbytes, rows)
        found = self.spare(blocks.nbytes, rows)
        self.copy(message, array.ptr, found.address, unpack)
        return found


_Form = Callable[[Translation], BufferCall]


def _given(blocks: _Blocks | None) -> _Blocks:
    if blocks is None:
        raise _InexpressibleError(_MISFIT)
    return blocks


def _reduce(collective: str, call: Translation) -> BufferCall:
    sent, received = _given(call.send or call.receive), call.receive
    if collective != "reduce" or call.rank == call.root:
        _require(_given(received).nbytes == sent.nbytes)
    if collective == "exscan" and call.rank == 0:  # its buffer stays as it is
        received = None
    x = call.x(sent)
    out = x if received is sent and x.buffer else call.out(received) if received else None
    return collective, x, out, call.op, call.root if collective == "reduce" else None, None


def _reduce_scatter_block(call: Translation) -> BufferCall:
    x = _given(call.send or call.receive)
    out = _given(call.receive) if call.send else x.picked(0)
    _require(out.nbytes * call.size == x.nbytes)
    return "reduce_scatter", call.x(x, call.size), call.out(out), call.op, None, None


def _reduce_scatter(call: Translation) -> BufferCall:
    """With unequal counts it is an allreduce, of which each rank keeps its part."""
    x, out = _given(call.send or call.receive), _given(call.receive)
    if (recvcounts := call.arguments.get("recvcounts")) is None:
        _require(call.send and out.nbytes * call.size == x.nbytes, "unequal blocks, and no recvcounts")
        return _reduce_scatter_block(call)
    lengths = [operator.index(count) * call.dtype.itemsize for count in recvcounts]
    _require(len(lengths) == call.size and min(lengths) >= 0 and sum(lengths) == x.nbytes)
    _require(not call.send or out.nbytes == lengths[call.rank])
    out = out.beginning(lengths[call.rank])
    if len(set(lengths)) == 1:
        return "reduce_scatter", call.x(x, call.size), call.out(out), call.op, None, None
    call.terms, reduced = lengths, call.spare(x.nbytes)
    call.copy(specs.joined(out.typed), out.array.ptr, reduced.address + sum(lengths[: call.rank]), unpack=True)
    return "allreduce", call.x(x), reduced, call.op, None, None


def _bcast(call: Translation) -> BufferCall:
    both = call.x(call.send, packed=call.send.array.readonly) if call.send else call.out(_given(call.receive))
    return "bcast", both, both, None, call.root, None


def _gather(collective: str, call: Translation) -> BufferCall:
    root = call.root if collective == "gather" else None
    if root not in (None, call.rank):
        return collective, call.x(_given(call.send)), None, None, root, None
    out = _given(call.receive)
    x = call.send or out.picked(call.rank)
    _require(x.nbytes * call.size == out.nbytes)
    return collective, call.x(x), call.out(out, call.size), None, root, None


def _scatter(call: Translation) -> BufferCall:
    if call.rank == call.root:
        sent = _given(call.send)
        _require(not call.receive or call.receive.nbytes * call.size == sent.nbytes)
        x, out = call.x(sent, call.size), call.out(call.receive) if call.receive else call.own(sent.picked(call.rank))
    else:
        out = call.out(_given(call.receive))
        x = call.at(None, _ALIGNMENT, call.size * out.nbytes, call.size)  # it is never read
    return "scatter", x, out, None, call.root, None


def _alltoall(call: Translation) -> BufferCall:
    out = _given(call.receive)
    x = call.send or out
    _require(x.nbytes == out.nbytes)
    return "alltoall", call.x(x, call.size), call.out(out, call.size), None, None, None


def _gatherv(collective: str, call: Translation) -> BufferCall:
    root = call.root if collective == "gatherv" else None
    out = _given(call.receive) if root in (None, call.rank) else None
    x = call.send or _given(out).picked(call.rank)
    sent = [x.nbytes if root in (None, rank) else 0 for rank in range(call.size)]
    counts = ExactCounts(sent, out.lengths() if out else [0] * call.size)
    _require(not out or x.nbytes == counts.received[call.rank])
    return collective, call.x(x), call.out(out) if out else None, None, root, counts


def _alltoallv(call: Translation) -> BufferCall:
    out = _given(call.receive)
    x = call.send or out
    return "alltoallv", call.x(x, packed=x is out), call.out(out), None, None, ExactCounts(x.lengths(), out.lengths())


def _scatterv(call: Translation) -> BufferCall:
    if call.rank != call.root:
        out = call.out(_given(call.receive))
        return "scatterv", out, out, None, call.root, None
    x = _given(call.send)
    own = call.out(call.receive) if call.receive else call.spare(x.lengths()[call.rank])
    return "scatterv", call.x(x), own, None, call.root, x.lengths()


def _neighbours(gathers: bool, call: Translation) -> BufferCall:
    """An all-to-all in which the blocks are sorted by rank.

    Blocks for one rank match in their order. On a grid, what is sent down an axis is received from up it.
    """
    send, receive, comm = _given(call.send), _given(call.receive), call.comm
    flip = isinstance(comm, MPI.Cartcomm)
    outgoing = sorted((rank, index) for index, rank in enumerate(comm.outedges) if rank != MPI.PROC_NULL)
    incoming = sorted((rank, index ^ flip) for index, rank in enumerate(comm.inedges) if rank != MPI.PROC_NULL)
    x = send.picked(*(0 if gathers else index for _, index in outgoing))
    out = receive.picked(*(index ^ flip for _, index in incoming))
    counts = ExactCounts(_by_rank(x, outgoing, call.size), _by_rank(out, incoming, call.size))
    return "alltoallv", call.x(x), call.out(out), None, None, counts


def _by_rank(blocks: _Blocks, edges: Sequence[tuple[int, int]], size: int) -> list[int]:
    """Return the bytes for each rank, of blocks that each belong to an edge: a rank and an index."""
    counts = [0] * size
    for (rank, _), nbytes in zip(edges, blocks.lengths(), strict=True):
        counts[rank] += nbytes
    return counts


_REDUCTIONS: dict[str, _Form] = {
    **{name: functools.partial(_reduce, name.lower()) for name in ("Allreduce", "Reduce", "Scan", "Exscan")},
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
    **{name: functools.partial(_gatherv, name.lower()) for name in ("Gatherv", "Allgatherv")},
    **dict.fromkeys(("Alltoallv", "Alltoallw"), _alltoallv),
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
    sides: dict[bool, _Blocks] = {}
    datatypes = []
    for parameter, use in uses.items():
        _require(buffers.is_on_gpu(spec := arguments.get(parameter)), "one buffer is on the host")
        message = specs.parse(spec, use)
        find_typed = functools.partial(specs.each_block, message, use)
        sides[use.writes] = _Blocks(message.array, find_typed, message.nbytes, message.run)
        datatypes.append(message.tail[-1])
    call = Translation(name, comm, arguments, sides.get(False), sides.get(True))
    _require(uses and 0 <= call.root < call.size)
    _require(call.buffers[0].gpu is call.buffers[-1].gpu, "the buffers are on two GPUs")
    if name in _REDUCTIONS:
        _require(datatypes[0] == datatypes[-1])
        if not (found := arithmetic(datatypes[0], arguments.get("op", MPI.SUM))):
            raise _InexpressibleError("an operation or a datatype that a Group does not reduce")
        call.dtype, call.op = found
    call.group_call = FORMS[name](call)
    # Moves count bytes, so buffers of any shape and datatype match if their type signatures do.
    collective, x = call.group_call[:2]
    shape = () if collective.endswith("v") else x.shape
    call.digest = 1 + hash((_digest(name, collective, call.dtype.name, call.op), call.root, shape, *call.terms)) % 2**62
    return call


@functools.cache
def _digest(*names: str | None) -> int:
    return digest_of(names)


def arithmetic(datatype: MPI.Datatype, op: Any) -> tuple[DType, str] | None:
    """Return the dtype and the operation with which a Group reduces as MPI would, if there are any."""
    if not isinstance(op, MPI.Op) or not datatype.is_predefined or not op.is_predefined:
        return None
    return _arithmetic(datatype.handle, op.handle)


@functools.cache
def _arithmetic(datatype_handle: int, op_handle: int) -> tuple[DType, str] | None:
    datatype = MPI.Datatype.fromhandle(datatype_handle)
    name = next((name for name in _OPERATIONS if op_handle == getattr(MPI, name.upper()).handle), None)
    dtype = dtypes.BY_NAME["bfloat16"] if datatype == MPI.BFLOAT16_T else _BY_TYPESTR.get(datatype.typestr)
    return (dtype, name) if name and dtype and dtype.kind in _OPERATIONS[name] else None
