"""A nonblocking or persistent reduction of a direct communicator. Each rank that has a result reduces the parcels."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ... import kernels
from ...algorithms.choice import PINNED_STAGING_BYTES
from ...algorithms.moves import arithmetic
from ...algorithms.tasks import rows_of
from ...arrays.dtypes import DType
from ...arrays.view import flat_at
from ...kernels import ALONE, Variant
from ...seam import Arrival
from ...transport.reducer import CHUNK_BYTES, HostArray, Reducer
from .. import specs, staging, translation
from ..buffers import is_on_gpu
from ..copying import Copies, QueuedWork
from ..methods import Arguments, is_in_place
from ..specs import Form, Use
from . import host
from .collectives import DirectCollective
from .communicators import DirectComm
from .parcel import Outgoing, can_copy

KINDS = "allreduce", "reduce", "scan", "exscan", "reduce_scatter", "reduce_scatter_block"


class _Numbers:
    """A reduction's buffer. If its datatype is predefined, it is one run."""

    message: specs.Message | None = None

    def __init__(self, spec: Any, writes: bool, blocks: int) -> None:
        self.buffer = spec[0] if isinstance(spec, list | tuple) and spec else spec
        if is_on_gpu(spec):
            message = self.message = specs.parse(spec, Use(Form.SIMPLE, blocks, not writes, writes, ()))
            self.address, self.nbytes, self.datatype = message.run, message.nbytes, message.tail[1]
            return
        view, ((offset, count, self.datatype), *_) = host.blocks(spec, Form.SIMPLE, blocks)
        self.address, self.nbytes = view.ptr + offset, blocks * count * self.datatype.size
        if writes and view.readonly:
            raise BufferError("the receive buffer is read-only")


def make(direct: DirectComm, kind: str, arguments: Arguments) -> DirectCollective | None:
    """Return None on every rank if it is to be left to MPI."""
    x, out, root = arguments.get("sendbuf"), arguments.get("recvbuf"), arguments.get("root", 0)
    blocks = direct.size if kind == "reduce_scatter_block" else 1
    source = _Numbers(out if is_in_place(x) else x, is_in_place(x), blocks)
    found = translation.arithmetic(source.datatype, arguments.get("op", MPI.SUM))
    counts = arguments.get("recvcounts")  # without them mpi4py asks the other ranks
    if not found or root not in range(direct.size) or (kind == "reduce_scatter" and counts is None):
        return None
    part, target = _own_part(direct, kind, source, counts), None
    if kind != "reduce" or root == direct.rank:
        target = source if is_in_place(x) else _Numbers(out, True, 1)
        if target.datatype != source.datatype:
            raise ValueError("mismatch in the send and receive datatypes")
        if target is not source and target.nbytes != len(part):
            found, wanted = (nbytes // source.datatype.size for nbytes in (target.nbytes, len(part)))
            raise ValueError(f"the receive count is {found}, but this rank's result has {wanted} elements")
    return DirectReduction(direct, *_ranks(direct, kind, root), source, target, part, arithmetic(*found))


def _own_part(direct: DirectComm, kind: str, source: _Numbers, counts: Any) -> range:
    """Return the bytes of each rank's x that this rank reduces."""
    if not kind.startswith("reduce_scatter"):
        return range(source.nbytes)
    lengths = [source.nbytes // direct.size] * direct.size
    if kind == "reduce_scatter":
        lengths = [operator.index(count) * source.datatype.size for count in counts]
    if len(lengths) != direct.size or min(lengths) < 0 or sum(lengths) != source.nbytes:
        raise ValueError(f"recvcounts must be {direct.size} counts that add up to the send count, not {counts}")
    start = sum(lengths[: direct.rank])
    return range(start, start + lengths[direct.rank])


def _ranks(direct: DirectComm, kind: str, root: int) -> tuple[Sequence[int], Sequence[int]]:
    """Return the ranks that read this rank's parcel, and those whose parcels it reads."""
    ranks, rank = range(direct.size), direct.rank
    match kind:
        case "reduce":
            return (root,), ranks if rank == root else ()
        case "scan":
            return ranks[rank:], ranks[: rank + 1]
        case "exscan":
            return ranks[rank + 1 :], ranks[:rank]
    return ranks, ranks


class DirectReduction(DirectCollective):
    _earlier_work: QueuedWork | None = None

    def __init__(
        self,
        direct: DirectComm,
        readers: Sequence[int],
        senders: Sequence[int],
        source: _Numbers,
        target: _Numbers | None,
        part: range,
        element_and_op: tuple[DType, str | None],
    ) -> None:
        peers, target = direct.peers, target if senders else None
        spec = b"" if source.message or not source.nbytes else flat_at(source.address, source.nbytes, host.BYTE)
        outgoing = Outgoing(direct.parcels, spec, [peers[each] for each in readers], source.message)
        super().__init__(direct, [outgoing] if readers else [], [peers[each] for each in senders])
        self._source, self._target, self._arithmetic = source, target, element_and_op
        self._start, self._length = part.start, len(part)
        self.receives = bool(target and target.message)
        self.nbytes = outgoing.nbytes * bool(source.message) + self._length * self.receives

    def load(self, copies: Copies) -> None:
        super().load(copies)
        is_ordered = self._target is self._source and self._outgoing  # by the wait for its parcel's mark
        if self._target and not is_ordered and (message := self._target.message):
            if self.starts_as:
                message.array.refresh()
            self._earlier_work = copies.queued_work(message.array)

    def _write(self, arrivals: Sequence[Arrival], copies: Copies) -> None:
        if self._earlier_work:
            self._earlier_work.wait()
        if not self._target or not self._length:
            return
        if not (message := self._target.message):
            self._reduce_on_host(arrivals, flat_at(self._target.address, self._length, host.BYTE))
        elif not self._reduce_on_gpu(arrivals, message, copies):
            self._reduce_on_host(arrivals, result := np.empty(self._length, np.uint8))
            staging.upload(message, lambda spec: host.unpack(result, spec), self._length)

    def _reduce_on_gpu(self, arrivals: Sequence[Arrival], message: specs.Message, copies: Copies) -> bool:
        """Return False if the CPU had better: a kernel costs a time-sliced rank a context switch."""
        parcels, (element, op), gpu = self._direct.parcels, self._arithmetic, message.array.gpu
        if message.run % element.itemsize or not can_copy(parcels, message):
            return False
        addresses, are_on_host = zip(*map(parcels.on_gpu, arrivals), strict=True)
        if not all(addresses) or (all(are_on_host) and self._length <= PINNED_STAGING_BYTES):
            return False
        kernel = kernels.load(gpu, Variant("slices", element.name, op, pairs=len(arrivals) <= 2))
        rows = rows_of([(self._length, [each + self._start for each in addresses], [message.run])])
        copies.run(gpu, kernel.run(gpu.multiprocessors, False, rows, 0, ALONE, (), 0))
        return True

    def _reduce_on_host(self, arrivals: Sequence[Arrival], result: HostArray) -> None:
        (element, op), part = self._arithmetic, slice(self._start, self._start + self._length)
        terms = [self._direct.parcels.on_host(each)[part].view(element.storage) for each in arrivals]
        with np.errstate(all="ignore"):
            Reducer(element, op, np.empty(2 * CHUNK_BYTES, np.uint8)).run(terms, [result.view(element.storage)])
