"""A Group's calls on JAX's tracers and pytrees. Importing this imports no JAX: `primitive` is loaded when needed.

Tracing only describes a call. Whenever XLA comes to it, it makes the ordinary call, on XLA's buffers and stream.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import activity, dlpack, dtypes
from ..arrays.dtypes import ALIGNMENT, DType
from ..arrays.frameworks import LIBRARIES, Jax
from ..arrays.library import Library
from ..arrays.operand import Operand
from ..arrays.view import Shape, View, contiguous_view
from ..collectives.engine import Engine
from ..collectives.kinds import COLLECTIVES, ROOTED, digest_of, kind_of, op_name, result_shape, root_number
from ..messages.entries import Entry, is_null
from ..node import mpi

#: The rank and the tag of a message. A receive from any rank has None. The rank may be MPI.PROC_NULL.
Peer = tuple[int | None, int]


class Target(NamedTuple):
    """The Group on which a call is made."""

    engine: Engine
    collective: Callable[..., Any]
    exchange: Callable[..., Any]

    @property
    def rank(self) -> int:
        return self.engine.membership.world.rank

    @property
    def size(self) -> int:
        return self.engine.membership.world.size

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"


class TracedCollective(NamedTuple):
    """Its operands are its xs. It has a result for each, or none."""

    target: Target
    name: str
    op: str | None
    root: int | None
    is_list: bool

    @classmethod
    def of(cls, target: Target, name: str, op: Any, root: Any, is_list: bool) -> "TracedCollective":
        op = op_name(op) if COLLECTIVES[name].pattern.reduces else None
        return cls(target, name, op, root_number(root) if name in ROOTED else None, is_list)

    def results(self, operands: Sequence[Any]) -> list[tuple[Shape, Any]]:
        """Check the operands, and return the shape and dtype of each result."""
        found, rank, size = [], self.target.rank, self.target.size
        for x in operands:
            kind = kind_of(self.name, _dtype_of(x), self.op, self.root, size)
            if (shape := result_shape(kind, x.shape, rank, size)) is not None:
                found.append((shape, x.dtype))
        return found

    def count_inputs(self, operands: int) -> int:
        """Return how many of the operands `run` takes."""
        return operands

    def run(self, xs: list["XlaBuffer"], outs: list["XlaBuffer"], stream: int | None) -> None:
        x, out = (xs, outs) if self.is_list else (xs[0], outs[0] if outs else None)
        self.target.collective(self.name, x, out, self.op, self.root, stream)


class TracedExchange(NamedTuple):
    """Its operands are the arrays that it sends, and then a template for each result."""

    target: Target
    sends: tuple[Peer, ...]
    receives: tuple[Peer, ...]
    #: Has a letter for each differentiation that it has come from: p if it is the primal call, t if the tangents'.
    lineage: str = ""

    def results(self, operands: Sequence[Any]) -> list[tuple[Shape, Any]]:
        for each in operands:
            _dtype_of(each)
        return [(each.shape, each.dtype) for each in operands[len(self.sends) :]]

    def count_inputs(self, operands: int) -> int:
        return len(self.sends)

    def run(self, xs: list["XlaBuffer"], outs: list["XlaBuffer"], stream: int | None) -> None:
        self.target.exchange("exchange", self._entries(xs, self.sends), self._entries(outs, self.receives), stream)

    def _entries(self, arrays: list["XlaBuffer"], peers: Sequence[Peer]) -> list[Entry]:
        """Derivatives have tags of their own: a peer may take in two calls what this rank sends in one."""
        if "t" in self.lineage:
            peers = [(rank, digest_of((tag, self.lineage))) for rank, tag in peers]
        return [(array, *peer) for array, peer in zip(arrays, peers, strict=True)]


class XlaBuffer:
    """An array of XLA's during its callback. On a GPU it is valid only for work on the callback's stream."""

    def __init__(self, exporter: Any, shape: Shape, dtype: DType, nbytes: int) -> None:
        self.ptr, self.ordinal = dlpack.address_of(exporter)
        self.shape, self.dtype, self.nbytes = shape, dtype, nbytes


class _Buffers(Library):
    is_known = frees_in_order = True
    orders_streams = False

    def glance(self, array: XlaBuffer, ordinal: int) -> Operand | None:
        if array.ordinal not in (None, ordinal) or array.ptr % ALIGNMENT or not array.nbytes:
            return None
        return Operand(array, array.ptr, array.shape, array.dtype, array.nbytes, array.ordinal is not None)

    def read(self, array: XlaBuffer, stream: int) -> View:
        return contiguous_view(array.ptr, array.shape, array.dtype, array.ordinal is not None)

    def current_stream(self, array: XlaBuffer, gpu: object) -> None:
        return None


LIBRARIES[XlaBuffer] = _Buffers()


def takes_collective(name: str, x: Any, out: Any, stream: Any) -> bool:
    """Say whether a call is being traced, is on a pytree that no ordinary call takes, or is for `ordinary`."""
    if name not in COLLECTIVES or COLLECTIVES[name].pattern.ragged or not _has_jax(x):
        return False
    if activity.is_tracing() or not _is_flat(x, COLLECTIVES[name].takes_lists):
        return True
    return out is None and stream is None and _is_on_gpu(x)


def takes_sendrecv(x: Any) -> bool:
    return _has_jax(x) and (activity.is_tracing() or not _is_flat(x, False))


def takes_exchange(sends: Sequence[Entry], receives: Sequence[Entry]) -> bool:
    """No ordinary call can receive into a JAX array."""
    if "jax" not in sys.modules:
        return False
    return any(_has_jax(entry[0]) for entry in receives) or any(takes_sendrecv(entry[0]) for entry in sends)


def collective(target: Target, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any) -> Any:
    is_array = isinstance(LIBRARIES[type(x)], Jax)
    if is_array and not activity.is_tracing():
        from . import ordinary

        return ordinary.collective(target, name, x, op, root)
    from . import primitive

    _refuse(out, stream)
    leaves, tree = sys.modules["jax"].tree.flatten(x)
    call = TracedCollective.of(target, name, op, root, COLLECTIVES[name].takes_lists and not is_array)
    parts = [leaves] if call.is_list else [[leaf] for leaf in leaves]
    results = [result for part in parts for result in primitive.bind(call, part)]
    return tree.unflatten(results) if results else None


def sendrecv(target: Target, x: Any, out: Any, dest: Any, source: Any, tag: Any, stream: Any) -> Any:
    _refuse(out, stream)
    (received,) = exchange(target, [(x, dest, tag)], [(x, source, tag)], stream)
    return None if is_null(source) else received


def exchange(target: Target, sends: Sequence[Entry], receives: Sequence[Entry], stream: Any) -> list[Any]:
    """Each array of a pytree is one message."""
    from . import primitive

    _refuse(None, stream)
    xs, _ = sys.modules["jax"].tree.flatten([entry[0] for entry in sends])
    templates, tree = sys.modules["jax"].tree.flatten([entry[0] for entry in receives])
    if others := [each for each in templates if not isinstance(LIBRARIES[type(each)], Jax)]:
        raise TypeError(
            f"this exchange returns new JAX arrays, and would not write the {type(others[0]).__name__} among its "
            "receives; give a JAX array of that shape and dtype"
        )
    call = TracedExchange(target, _peers(sends, "dest", target.size), _peers(receives, "source", target.size))
    return list(tree.unflatten(primitive.bind(call, [*xs, *templates])))


def _has_jax(tree: Any) -> bool:
    if not (jax := sys.modules.get("jax")) or (library := LIBRARIES[type(tree)]).is_known:
        return False
    if isinstance(library, Jax):
        return True
    return any(isinstance(LIBRARIES[kind], Jax) for kind in set(map(type, jax.tree.leaves(tree))))


def _is_flat(tree: Any, may_be_list: bool) -> bool:
    if isinstance(LIBRARIES[type(tree)], Jax):
        return True
    return may_be_list and isinstance(tree, list | tuple) and sys.modules["jax"].tree_util.all_leaves(tree)


def _is_on_gpu(x: Any) -> bool:
    """Say whether it is one array, with elements, in the memory of one GPU."""
    try:
        return bool(x.device.platform == "gpu" and x.sharding.memory_kind == "device" and x.size)
    except (AttributeError, RuntimeError):  # a list, or an array that is sharded or deleted
        return False


def _refuse(out: Any, stream: Any) -> None:
    if out is not None or stream is not None:
        raise TypeError(
            f"a call that JAX traces, or one on a pytree, takes no {'stream' if out is None else 'out'}: it returns "
            "new arrays, and runs on XLA's stream"
        )


def _peers(entries: Sequence[Entry], role: str, size: int) -> tuple[Peer, ...]:
    peers: list[Peer] = []
    for entry in entries:
        tree, rank, tag = entry if len(entry) == 3 else (*entry, 0)
        peer = _rank(rank, role, size), _below(1 << 63, _known(tag, "tag"), "tag")
        peers += [peer] * len(sys.modules["jax"].tree.leaves(tree))
    return tuple(peers)


def _rank(rank: Any, role: str, size: int) -> int | None:
    if role == "source" and (rank is None or mpi.rank_name(_known(rank, role)) == "ANY_SOURCE"):
        return None
    number = _known(rank, role)
    return number if is_null(number) else _below(size, number, role)


def _known(value: Any, role: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{role} must be an integer that is known while JAX traces, not {value!r:.60}") from None


def _below(limit: int, number: int, role: str) -> int:
    if not 0 <= number < limit:
        raise ValueError(f"{role} must be from 0 to {limit - 1}, not {number}")
    return number


def _dtype_of(x: Any) -> DType:
    """Types of less than a byte, which XLA packs, have no DLPack code."""
    if not isinstance(x.dtype, np.dtype):
        raise TypeError(f"dtype {x.dtype} is not supported; of a random key, pass jax.random.key_data(key)")
    if (dtype := dtypes.of(x.dtype)).dlpack_code < 0:
        raise TypeError(f"dtype {dtype.name} is not supported")
    return dtype
