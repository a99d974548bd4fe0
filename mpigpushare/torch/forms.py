"""The forms of PyTorch's collectives, each translated to a Group's calls. Nothing here involves another rank."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..seam import ExactCounts

Tensor = Any
_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "band",
    dist.ReduceOp.BOR: "bor",
    dist.ReduceOp.BXOR: "bxor",
}
#: For each dtype that a Group does not know, such as float8, the integers as which it is copied.
_STAND_INS = {torch.complex32: torch.int32} | {
    each: torch.uint8
    for each in vars(torch).values()
    if type(each) is torch.dtype and each.is_floating_point and each.itemsize == 1
}
#: Those that PyTorch's copy of a list may not know.
_NOT_IN_LISTS = {*_STAND_INS, torch.uint16, torch.uint32, torch.uint64}
#: A Group's collective, its x and out, and its other arguments.
TensorCall = tuple[str, Any, Any, dict[str, Any]]


class GroupCalls:
    """One of PyTorch's collectives. A method for each form adds its calls.

    Tensors are flattened, since PyTorch asks only that the ranks agree on their numbers of elements.
    """

    is_message = False
    #: Whether it has copied an input, so that the Group's calls will read the copy.
    has_copied = False
    #: Of a barrier: the stream for which its Work waits on the CPU.
    synchronizes: Any = None

    def __init__(self, rank: int, size: int, name: str = "") -> None:
        self._rank, self._size, self.name = rank, size, name
        self.calls: list[TensorCall] = []
        #: What is left to do once the calls are complete, such as to fill a list's tensors.
        self.after: list[Callable[[], object]] = []
        #: By then, what each call has returned.
        self.returned: list[Any] = []
        self.result: list[Tensor] = []
        #: The program's tensors that it writes.
        self.written: list[Tensor] = []

    def conclude(self) -> None:
        for step in self.after:
            step()

    def let_go(self) -> None:
        """Keep only the result."""
        self.calls, self.after, self.returned, self.written = [], [], [], []

    def is_loose(self) -> bool:
        """Say whether the Group's later collectives may overtake a part of it."""
        return self.is_message or bool(self.after)

    def conflicts_with(self, earlier: "GroupCalls", arguments: object) -> bool:
        """Say whether one of two calls writes what the other uses, in an order that the Group does not see to."""
        if not (self.has_copied or self.is_message or earlier.is_loose()):
            return False
        return _overlap(arguments, earlier.written) or _overlap(self.written, (earlier.calls, earlier.result))

    def allreduce(self, tensors: Sequence[Tensor], op: Any) -> None:
        if len(tensors) == 1 and tensors[0].is_sparse:
            self._allreduce_sparse(tensors[0], op)
            return
        outs = list(map(self._in_place, tensors))
        xs, name = self._reduce(outs, outs, op)
        self.calls.append(("allreduce", _one_or_all(xs), _one_or_all(outs), {"op": name}))
        self.result += tensors

    def reduce(self, tensors: Sequence[Tensor], op: Any, root: int) -> None:
        own = list(map(self._in_place if root == self._rank else _flat, tensors))
        outs = own if root == self._rank else []
        xs, name = self._reduce(own, outs, op)
        self.calls.append(("reduce", _one_or_all(xs), _one_or_all(outs) if outs else None, {"op": name, "root": root}))
        self.result += tensors

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        x = _one_or_all([movable(self._in_place(each, root != self._rank)) for each in tensors])
        self.calls.append(("bcast", x, x, {"root": root}))
        self.result += tensors

    def allgather_single(self, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        for out, x in zip(outs, xs, strict=True):
            self._add("allgather", _flat(x), self._room(out, self._size, x.numel()))

    def allgather(self, lists: Sequence[Sequence[Tensor]], xs: Sequence[Tensor]) -> None:
        for outs, x in zip(lists, xs, strict=True):
            room, counts = self._joined_room(outs, x), _counts_of(outs)
            if len(set(counts)) == 1:
                self._add("allgather", _flat(x), room.view(self._size, outs[0].numel()))
                self.result[-self._size :] = [room.view(self._size, *outs[0].shape)]  # as with NCCL
            else:
                self._add("allgatherv", _flat(x), room, counts=ExactCounts([x.numel()] * self._size, counts))

    def allgather_coalesced(self, by_rank: Sequence[Sequence[Tensor]], xs: Sequence[Tensor]) -> None:
        if any(len(outs) != len(xs) for outs in by_rank):
            raise ValueError(f"each output list must have a tensor for each of the {len(xs)} inputs")
        self.allgather(list(zip(*by_rank, strict=True)), xs)

    def gather(self, lists: Sequence[Sequence[Tensor]], xs: Sequence[Tensor], root: int) -> None:
        (x,), room = xs, None
        if root == self._rank:
            self._check_alike(lists[0], x)
            room = self._joined_room(lists[0], x).view(self._size, x.numel())
        self._add("gather", _flat(x), room, root=root)

    def gather_single(self, out: Tensor, x: Tensor, root: int) -> None:
        self._add("gather", _flat(x), self._room(out, self._size, x.numel()) if root == self._rank else None, root=root)

    def scatter(self, outs: Sequence[Tensor], lists: Sequence[Sequence[Tensor]], root: int) -> None:
        (out,) = outs
        room = self._room(out, out.numel())
        if root == self._rank:
            self._check_alike(lists[0], out)
            x = self._joined(lists[0], out).view(self._size, out.numel())
        else:
            x = room.expand(self._size, -1)
        self._add("scatter", x, room, root=root)

    def reduce_scatter_single(self, outs: Sequence[Tensor], xs: Sequence[Tensor], op: Any) -> None:
        for out, x in zip(outs, xs, strict=True):
            _check_count("input", x, self._size * (count := out.numel()))
            self._reduce_into("reduce_scatter", out, writable(x).reshape(self._size, count), op)

    def reduce_scatter(self, outs: Sequence[Tensor], lists: Sequence[Sequence[Tensor]], op: Any) -> None:
        for out, xs in zip(outs, lists, strict=True):
            if len(set(_counts_of(xs))) == 1:
                self.reduce_scatter_single([out], [self._joined(xs, out)], op)
                continue
            self._check_list(xs, out)
            _check_count("output", out, xs[self._rank].numel())
            for root, x in enumerate(xs):
                self._reduce_into("reduce", out if root == self._rank else None, _flat(x), op, root=root)

    def alltoall_single(self, out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int]) -> None:
        """Always the ragged call: a rank with equal splits cannot tell whether the others' are equal."""
        received, sent = self._counts("output", out, out_rows), self._counts("input", x, x_rows)
        self._add("alltoallv", _flat(x), self._room(out, sum(received)), counts=ExactCounts(sent, received))

    def alltoall(self, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        x = self._joined(xs, outs[0])
        self._add("alltoallv", x, self._joined_room(outs, x), counts=ExactCounts(_counts_of(xs), _counts_of(outs)))

    def barrier(self, stream: Any) -> None:
        self.calls.append(("barrier", None, None, {}))
        self.name, self.synchronizes = "barrier", stream

    def message(self, tensor: Tensor, is_received: bool) -> None:
        self.is_message = True
        self.result.append(tensor)
        self.written += [tensor] if is_received else []

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> None:
        """Every rank gathers all entries, and adds up those of equal indices."""
        if (name := _OPS.get(getattr(op, "op", op))) not in ("sum", "avg"):
            raise ValueError(f"sparse tensors can be summed or averaged, but not reduced with {op}")
        own, returned = tensor.detach().coalesce(), self.returned
        self._add("allgather", own.values().new_empty(0, *own.shape), None)  # raises unless the shapes are equal
        self._add("allgatherv", own.indices().t().contiguous(), None)
        self._add("allgatherv", own.values(), None)

        def add_up() -> None:
            _, indices, values = returned
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                # In 2.11 torch.sparse_coo_tensor warns of unchecked indices, whatever it is told.
                total = torch.ops.aten._sparse_coo_tensor_unsafe(indices.t(), values, own.shape).coalesce()
                tensor.copy_(total / self._size if name == "avg" else total)

        self.after.append(add_up)
        self.result.append(tensor)

    def _add(self, name: str, x: Tensor, out: Tensor | None, **keywords: Any) -> None:
        """Add a call that only copies."""
        if x.dtype in _STAND_INS and (out is None or out.dtype == x.dtype):
            x, out = movable(x), None if out is None else movable(out)
        self.calls.append((name, x, out, keywords))

    def _reduce(self, xs: list[Tensor], outs: list[Tensor], op: Any) -> tuple[list[Tensor], str]:
        """Return what to reduce, and the Group's name of the operation."""
        kind = getattr(op, "op", op)
        if (name := _OPS.get(kind)) == "avg" and not (xs[0].is_floating_point() or xs[0].is_complex()):
            self.after[:0] = [functools.partial(out.div_, self._size, rounding_mode="trunc") for out in outs]
            return xs, "sum"
        if name:
            return xs, name
        if kind != dist.ReduceOp.PREMUL_SUM:
            raise ValueError(f"mpigpushare has no reduce operation {kind}")
        factor, self.has_copied = op.__getstate__()[1], True
        return [x * (factor.reshape(()) if torch.is_tensor(factor) else factor) for x in xs], "sum"

    def _reduce_into(self, collective: str, out: Tensor | None, x: Tensor, op: Any, **root: int) -> None:
        room = None if out is None else self._room(out, out.numel())
        (x,), name = self._reduce([x], [] if room is None else [room], op)
        self.calls.append((collective, x, room, {"op": name, **root}))

    def _in_place(self, tensor: Tensor, is_written: bool = True) -> Tensor:
        """Return a tensor flattened, or if it has no such view, a copy that is copied back afterwards."""
        flat = _flat(tensor := writable(tensor))
        self.written += [tensor] if is_written else []
        if flat is not tensor and is_written and not tensor.is_contiguous():
            self.after.append(functools.partial(tensor.copy_, flat.view(tensor.shape)))
        return flat

    def _room(self, out: Tensor, *shape: int) -> Tensor:
        """Return an output in another shape, or if it has no such view, a tensor that is copied to it afterwards."""
        _check_count("output", out, shape[0] * (shape[1] if len(shape) > 1 else 1))
        self.result.append(out)
        self.written.append(out)
        if (out := writable(out)).is_contiguous():
            return out if out.shape == shape else out.view(*shape)
        room = out.new_empty(out.shape)
        self.after.append(functools.partial(out.copy_, room))
        return room.view(shape)

    def _joined_room(self, outs: Sequence[Tensor], like: Tensor) -> Tensor:
        """Return a tensor whose parts are copied to a list's afterwards."""
        self._check_list(outs, like)
        counts = _counts_of(outs)
        room = like.new_empty(sum(counts))
        self.after.append(functools.partial(_copy_parts, room, counts, list(map(writable, outs))))
        self.result += outs
        self.written += outs
        return room

    def _joined(self, xs: Sequence[Tensor], like: Tensor) -> Tensor:
        self._check_list(xs, like)
        self.has_copied = True
        return torch.cat([_flat(x) for x in xs])

    def _counts(self, side: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """Return how many elements of a tensor belong to each rank."""
        total = len(tensor) if tensor.dim() else 1
        if not rows and total % self._size:
            raise ValueError(f"the {side}'s {total} rows do not divide among {self._size} ranks; give split sizes")
        rows = rows or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total:
            raise ValueError(f"the {side}'s split sizes must be {self._size} that add up to {total}, not {list(rows)}")
        return [int(each) * (tensor.numel() // max(total, 1)) for each in rows]

    def _check_list(self, tensors: Sequence[Tensor], like: Tensor) -> None:
        if len(tensors) != self._size:
            raise ValueError(f"the list must have a tensor for each of {self._size} ranks, not {len(tensors)}")
        for each in tensors:
            if each.dtype != like.dtype:
                raise TypeError(f"the list's tensors must be of {like.dtype}, not {each.dtype}")

    def _check_alike(self, tensors: Sequence[Tensor], like: Tensor) -> None:
        for each in tensors:
            _check_count("list's tensor", each, like.numel())


def writable(tensor: Tensor) -> Tensor:
    """Return a tensor outside autograd. Where it can be, it is the same object, by which a Group knows it again."""
    if hasattr(tensor, "trigger_wait"):  # a functional collective's result, which only wraps a tensor
        tensor = tensor.trigger_wait()
    return tensor.detach() if tensor.requires_grad else tensor


def movable(tensor: Tensor) -> Tensor:
    """Return a tensor in a dtype that a Group can copy."""
    return tensor.view(stand_in) if (stand_in := _STAND_INS.get(tensor.dtype)) else tensor


def tensors_in(tree: object) -> Iterator[Tensor]:
    """Yield the dense tensors in nested lists and tuples."""
    if isinstance(tree, list | tuple):
        for each in tree:
            yield from tensors_in(each)
    elif isinstance(tree, torch.Tensor) and tree.layout is torch.strided:
        yield tree


def _copy_parts(room: Tensor, counts: Sequence[int], outs: Sequence[Tensor]) -> None:
    """Fill a list's tensors from the parts of a flat one. On a GPU that takes one launch, as a rule."""
    runs = zip(outs, room.split_with_sizes(counts), strict=True)
    parts = [run if out.dim() == 1 else run.view(out.shape) for out, run in runs]
    if room.dtype in _NOT_IN_LISTS or any(out.is_conj() or out.is_neg() for out in outs):
        for out, part in zip(outs, parts, strict=True):
            out.copy_(part)
    else:
        torch._foreach_copy_(outs, parts)


def _overlap(some: object, others: object) -> bool:
    spans = _spans(others)
    return any(start < their_end and theirs < end for start, end in _spans(some) for theirs, their_end in spans)


def _spans(tree: object) -> list[tuple[int, int]]:
    """Return the addresses of the contiguous tensors, which are all that NCCL takes."""
    return [
        (each.data_ptr(), each.data_ptr() + each.nbytes)
        for each in tensors_in(tree)
        if each.is_contiguous() and each.numel()
    ]


def _flat(tensor: Tensor) -> Tensor:
    """A sparse tensor is left for the Group to refuse."""
    tensor = writable(tensor)
    return tensor if tensor.dim() == 1 or tensor.layout is not torch.strided else tensor.reshape(-1)


def _counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [each.numel() for each in tensors]


def _one_or_all(tensors: list[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def _check_count(which: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"the {which} must have {count} elements, not {tensor.numel()}")
