"""What a rank says about a call, and the verdict that all ranks reach on what all have said."""

import collections
import enum
import hashlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..arrays import dtypes
from ..arrays.dtypes import DType
from ..arrays.view import Shape
from ..errors import MismatchError, PeerFailedError, agreed, name_ranks
from ..node import mpi
from ..sharing.ledger import Ticket

REDUCING = ("allreduce", "reduce", "reduce_scatter", "scan")
ROOTED = ("reduce", "gather", "scatter", "bcast")
FIXED_SIZE = (*REDUCING, "allgather", "gather", "scatter", "bcast", "alltoall")
UNSPLIT = ("allreduce", "reduce", "scan", "bcast")  # each element of out depends on x's in the same place
RAGGED = ("allgatherv", "alltoallv")
_BY_RANK = ("reduce_scatter", "scatter", "alltoall")  # x has a leading axis of length size

# The kinds of dtype that each operation takes.
OPERATIONS = {
    **dict.fromkeys(("sum", "prod"), "biufc"),
    **dict.fromkeys(("min", "max", "land", "lor"), "biuf"),
    **dict.fromkeys(("band", "bor", "bxor"), "biu"),
    "avg": "fc",
}


class Call(NamedTuple):
    """The part of a call that must be equal on every rank."""

    name: str
    dtype: DType | None = None
    shape: Shape = ()  # of x; for the ragged collectives, of one row
    op: str | None = None
    root: int | None = None
    #: allgatherv: one row of each rank's length. alltoallv: counts[sender][receiver].
    counts: tuple[tuple[int, ...], ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0

    def reads(self, rank: int) -> bool:
        return self.name not in ("bcast", "scatter") or rank == self.root

    def most_bytes(self, size: int) -> int:
        """Return the size of the largest x or out on any rank."""
        if self.counts:
            return self.nbytes * max(map(sum, (*self.counts, *zip(*self.counts, strict=True))))
        return self.nbytes * (size if self.name in ("allgather", "gather") else 1)

    def result_shape(self, rank: int, size: int) -> Shape | None:
        if self.name in ("reduce", "gather") and rank != self.root:
            return None
        if self.name in ("allgather", "gather"):
            return size, *self.shape
        if self.name in ("reduce_scatter", "scatter"):
            return self.shape[1:]
        if self.name == "allgatherv":
            return sum(self.counts[0]), *self.shape
        if self.name == "alltoallv":
            return sum(row[rank] for row in self.counts), *self.shape
        return self.shape


class Access(enum.Enum):
    SHARED = enum.auto()  # any rank can map it
    PRIVATE = enum.auto()  # only its own rank can use it where it lies
    PACKED = enum.auto()  # it always goes through staging


class Buffer(NamedTuple):
    access: Access
    on_gpu: bool
    ticket: Ticket | None = None
    offset: int = 0


class Description(NamedTuple):
    call: Call | None
    x: Buffer | None = None
    out: Buffer | None = None
    problem: str | None = None  # why this rank cannot make the call
    revoked: tuple[int, ...] = ()  # serials of grants that peers should let go of
    extra: Any = None  # for the calls that are not collectives of arrays

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (self.x, self.out) if buffer]

    @property
    def accesses(self) -> tuple[Access | None, Access | None]:
        return self.x and self.x.access, self.out and self.out.access


def make_call(
    name: str, dtype: DType, shape: Shape, op: str | None, root: int | None, size: int, counts: Any = ()
) -> Call:
    """Check a call's arguments against each other."""
    if name in REDUCING:
        if op not in OPERATIONS:
            raise ValueError(f"op must be one of {', '.join(OPERATIONS)} or the matching MPI.Op, not {op!r}")
        if dtype.kind not in OPERATIONS[op]:
            raise TypeError(f"op={op!r} is not defined for {dtype.name}")
    if name in ROOTED and root not in range(size):
        raise ValueError(f"root must be a rank from 0 to {size - 1}, not {root!r}")
    if name in _BY_RANK and shape[:1] != (size,):
        raise ValueError(f"{name} needs a leading axis of length {size}, one entry a rank, but x has shape {shape}")
    return Call(name, dtype, shape[1:] if name in RAGGED else shape, op, root, counts)


def op_name(op: Any) -> str:
    """Translate an MPI.Op."""
    return str(op) if isinstance(op, str) else mpi.op_name(op)


def root_number(root: Any) -> int:
    if not hasattr(root, "__index__"):
        raise TypeError(f"root must be a rank, not {root!r}")
    return operator.index(root)


def arithmetic(call: Call) -> tuple[DType, str | None]:
    """Return the plainest element type and operation that give the call's bits. No operation is a copy."""
    assert call.dtype
    dtype, op = call.dtype, call.op
    if op is None:
        return dtypes.BY_NAME[f"uint{8 * min(dtype.itemsize, 8)}"], None
    if dtype.kind == "b":
        op = {"sum": "lor", "max": "lor", "prod": "land", "min": "land"}.get(op, op)
    if dtype.kind == "b" or (dtype.kind == "i" and op not in ("min", "max")):  # unsigned overflow is defined
        return dtypes.BY_NAME[f"uint{8 * dtype.itemsize}"], op
    if dtype.kind == "c" and op != "prod":
        return dtypes.BY_NAME[f"float{4 * dtype.itemsize}"], op
    return dtype, op


def digest_of(value: object) -> int:
    """Return a positive number that is equal in every process, and whose negative fits 64 bits too."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def judge(descriptions: Sequence[Description], own_error: Exception | None = None) -> None:
    """Raise, on every rank alike, unless all are making the same call with good arguments."""
    if own_error:
        raise agreed(own_error)
    if problems := {rank: each.problem for rank, each in enumerate(descriptions) if each.problem}:
        raise agreed(
            PeerFailedError(f"{name_ranks(problems)} could not make the call: {next(iter(problems.values()))}")
        )
    calls = [each.call for each in descriptions if each.call]
    if len(set(calls)) == 1:
        return
    fields = ["name"] if len({call.name for call in calls}) > 1 else Call._fields
    differences = []
    for field in fields:
        ranks = collections.defaultdict(list)
        for rank, call in enumerate(calls):
            value = getattr(call, field)
            ranks[value.name if isinstance(value, DType) else value].append(rank)
        if len(ranks) > 1:
            sides = ", ".join(f"{value} on {name_ranks(those)}" for value, those in ranks.items())
            differences.append(f"{'the call' if field == 'name' else field} is {sides}")
    what = "calls" if len(fields) == 1 else f"calls of {calls[0].name}"
    raise agreed(MismatchError(f"the ranks' {what} differ: {'; '.join(differences)}. Nothing was written"))
