"""The table of collectives, and what follows from a row of it: which arguments are valid, and the result's shape."""

import functools
import hashlib
import operator
from typing import Any, NamedTuple

from ..algorithms.moves import Kind, Pattern, arithmetic, is_handled
from ..arrays import dtypes
from ..arrays.dtypes import DType
from ..arrays.view import Shape
from ..node import mpi


class Collective(NamedTuple):
    pattern: Pattern
    #: The collective that carries its gradients back, if it has any. After a prefix each rank sums its part of that.
    adjoint: str = ""
    takes_lists: bool = False


COLLECTIVES = {
    "allreduce": Collective(Pattern(reduces=True), "allreduce", takes_lists=True),
    "reduce": Collective(Pattern(reduces=True, to_root=True), "bcast", takes_lists=True),
    "reduce_scatter": Collective(Pattern(reduces=True, scatters=True), "allgather"),
    "scan": Collective(Pattern(reduces=True, prefix=True), "allgather"),
    "exscan": Collective(Pattern(reduces=True, prefix=True, exclusive=True), "allgather"),
    "allgather": Collective(Pattern(gathers=True), "reduce_scatter"),
    "gather": Collective(Pattern(gathers=True, to_root=True), "scatter"),
    "scatter": Collective(Pattern(scatters=True, from_root=True), "gather"),
    "bcast": Collective(Pattern(from_root=True), "reduce", takes_lists=True),
    "alltoall": Collective(Pattern(scatters=True, gathers=True), "alltoall"),
    "allgatherv": Collective(Pattern(gathers=True, ragged=True), takes_lists=True),
    "gatherv": Collective(Pattern(gathers=True, to_root=True, ragged=True), takes_lists=True),
    "scatterv": Collective(Pattern(scatters=True, from_root=True, ragged=True), takes_lists=True),
    "alltoallv": Collective(Pattern(scatters=True, gathers=True, ragged=True), takes_lists=True),
}
_PATTERNS = {name: each.pattern for name, each in COLLECTIVES.items()}
ROOTED = tuple(name for name, pattern in _PATTERNS.items() if pattern.from_root or pattern.to_root)
RAGGED = tuple(name for name, pattern in _PATTERNS.items() if pattern.ragged)
#: A Python number has no segments, so these can take one.
OF_NUMBERS = tuple(name for name, pattern in _PATTERNS.items() if pattern.reduces and not pattern.scatters)
#: Every rank gives an x, and gets a result of its shape.
ELEMENTWISE = tuple(name for name in OF_NUMBERS if name not in ROOTED and not _PATTERNS[name].exclusive)
#: Autograd makes a backward pass only on the ranks that have a result, so it serves only calls that treat all alike.
AUTOGRAD_ADJOINTS = {
    name: each.adjoint
    for name, each in COLLECTIVES.items()
    if each.adjoint and name not in ROOTED and not each.pattern.prefix
}
#: The kinds of dtype that each operation takes.
OPERATIONS = {
    **dict.fromkeys(("sum", "prod"), "biufc"),
    **dict.fromkeys(("min", "max", "land", "lor"), "biuf"),
    **dict.fromkeys(("band", "bor", "bxor"), "biu"),
    "avg": "fc",
}


class OwnOperation(str):
    """Names an operation of the kernels that is for the library's use alone."""


@functools.lru_cache(1024, typed=True)
def kind_of(name: str, dtype: DType, op: str | None, root: int | None, size: int) -> Kind:
    """Check a call's arguments against each other. `op` and `root` are None where the collective has none."""
    pattern = COLLECTIVES[name].pattern
    if not is_handled(pattern):
        raise NotImplementedError(f"algorithms/moves.py has no moves for the pattern of {name}")
    if pattern.reduces and type(op) is not OwnOperation:
        if op_name(op) not in OPERATIONS:
            raise ValueError(f"op must be one of {', '.join(OPERATIONS)} or the matching MPI.Op, not {op!r}")
        if dtypes.known(dtype).kind not in OPERATIONS[str(op)]:
            raise TypeError(f"op={op!r} is not defined for {dtype.name}")
    if name in ROOTED and root_number(root) not in range(size):
        raise ValueError(f"root must be a rank from 0 to {size - 1}, not {root!r}")
    return Kind(name, pattern, dtype, op, root, *arithmetic(dtype, op), digest_of((name, dtype.name, op, root)))


def result_shape(kind: Kind, shape: Shape, rank: int, size: int, rows: int = 0) -> Shape | None:
    """Check x's shape, and return that of this rank's result, if it has one. A ragged one has `rows`."""
    pattern = kind.pattern
    if pattern.ragged:
        shape = rows, *shape[1:]
    elif pattern.scatters:
        if shape[:1] != (size,):
            raise ValueError(
                f"{kind.name} needs a leading axis of length {size}, one entry a rank, but x has shape {shape}"
            )
        shape = shape[1:]
    if (pattern.to_root and rank != kind.root) or (pattern.exclusive and not rank):
        return None
    return (size, *shape) if pattern.gathers and not pattern.ragged else shape


def op_name(op: Any) -> str:
    """Return an operation's name, given that or an MPI.Op."""
    return op if type(op) is OwnOperation else str(op) if isinstance(op, str) else mpi.op_name(op)


def root_number(root: Any) -> int:
    if not hasattr(root, "__index__"):
        raise TypeError(f"root must be a rank, not {root!r}")
    return operator.index(root)


def digest_of(value: object) -> int:
    """Return a positive number that is equal in every process, and whose negative fits 64 bits too."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())
