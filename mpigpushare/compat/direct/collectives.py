"""Nonblocking and persistent collectives of a direct communicator whose ranks share a node.

Their ranks cannot vote, since none may wait. So the route follows only from what MPI makes equal on all of them.
One that only copies becomes messages on the hub's communicator, whatever its buffers are. A reduction is started on
a Group that has no other calls, since ranks may start those of two communicators in different orders.
"""

from typing import Any

import numpy as np
from mpi4py import MPI

from ... import seam
from ...arrays.dtypes import DType
from ...arrays.view import flat_at
from ...group import Group
from ...transport.reducer import Array
from .. import spans, staging, statistics, translation
from ..buffers import buffer_of, is_on_gpu
from ..copy_stream import CopyStream
from ..methods import Arguments, Method, is_in_place
from ..once import once
from ..original import Original
from ..regions import Region
from ..spans import Span
from ..specs import Form, Use
from ..staging import Staging
from . import host, messages, places
from .channel import Channel
from .host_fold import HostFold
from .hub import OTHER_GPU, Hub
from .lazy_group import LazyGroup
from .messages import EMPTY
from .operations import Operation, Several, Started, lock

#: Beyond it, MPI's own trees beat a message from each rank to each other.
MOST_RANKS = 32
COPYING = (
    *("bcast", "gather", "gatherv", "scatter", "scatterv", "allgather", "allgatherv"),
    *("alltoall", "alltoallv", "alltoallw", "neighbor_allgather", "neighbor_allgatherv"),
    *("neighbor_alltoall", "neighbor_alltoallv", "neighbor_alltoallw"),
)
#: With the Group's name for each.
REDUCING = {"allreduce": "allreduce", "reduce": "reduce", "scan": "scan", "reduce_scatter_block": "reduce_scatter"}
_ISEND = Original(MPI.Comm, "Isend")

#: The specification of a message, and a rank.
_Transfer = tuple[Any, int]


def why_not(channel: Channel) -> str:
    """Return the reason why a communicator's collectives are left to MPI, if there is one."""
    if len(channel.peers) < channel.size:
        return "the communicator spans nodes"
    return f"over {MOST_RANKS} ranks" * (channel.size > MOST_RANKS)


class Copying:
    """The messages of a collective that only copies."""

    def __init__(
        self, channel: Channel, kind: str, method: Method, comm: Any, arguments: Arguments, number: int
    ) -> None:
        """Calls with one `number` are started in the same order on every rank."""
        self._channel, self._tag, self._held = channel, channel.hub.tag(number, False), list[MPI.Datatype]()
        sides: dict[bool, list[Any]] = {}
        for parameter, use in method.uses(comm, arguments).items():
            sides[use.writes] = self._split(arguments[parameter], use)
        sent, received = sides.get(False), sides.get(True)
        self._is_in_place = kind.startswith("alltoall") and not sent
        if kind.startswith("neighbor"):
            self._sends, self._receives = _among_neighbours(comm, "alltoall" in kind, sent, received)
        else:
            self._sends, self._receives = _among_all(channel, kind, arguments.get("root", 0), sent, received)

    def start(self, name: str) -> Operation:
        carrier, peers, tag = _carrier(self._channel.hub), self._channel.peers, self._tag
        parts: list[Started] = []
        for spec, rank in self._sends:
            parts.append(messages.send(carrier, _ISEND, spec, peers[rank], tag, (name, not parts), self._is_in_place))
        for spec, rank in self._receives:
            parts.append(messages.receive(carrier, spec, peers[rank], tag, (name, not parts)))
        return Several(parts)

    def close(self) -> None:
        host.free(self._held)

    def _split(self, spec: Any, use: Use) -> list[Any]:
        """Return the specification of each block."""
        array, (view, blocks), found = buffer_of(spec), host.blocks(spec, use.form, use.blocks), []
        for offset, count, datatype in blocks:
            extent = datatype.Get_extent()[1]
            if not count:
                found.append(EMPTY)
            elif not offset or (extent > 0 and not offset % extent and 0 < offset <= view.nbytes):
                found.append([array, count, offset and offset // extent, host.hold(datatype, self._held)])
            else:
                self._held.append(placed := datatype.Create_hindexed([count], [offset]).Commit())
                found.append([array, 1, placed])
        return found


def _among_all(
    channel: Channel, kind: str, root: int, sent: list[Any] | None, received: list[Any] | None
) -> tuple[list[_Transfer], list[_Transfer]]:
    """A buffer that does not matter here, or is IN_PLACE, is None."""
    rank, size = channel.rank, channel.size
    if root not in range(size):
        raise MPI.Exception(MPI.ERR_ROOT)
    is_rooted, gathers = not kind.startswith("all"), "gather" in kind
    if is_rooted and rank != root:
        return ([(sent[0] if sent else EMPTY, root)], []) if gathers else ([], [((received or [EMPTY])[0], root)])
    ranks = [(rank + step) % size for step in range(not (sent and received), size)]  # so not all begin with one
    if kind == "bcast":
        return [(sent[0] if sent else EMPTY, each) for each in ranks], []
    if is_rooted and not gathers:
        return [(sent[each] if sent else EMPTY, each) for each in ranks], [(each, rank) for each in received or ()]
    received = received or [EMPTY] * size
    receives = [(received[each], each) for each in ranks]
    if is_rooted:
        return [(each, rank) for each in sent or ()], receives
    if gathers:
        return [(sent[0] if sent else received[rank], each) for each in ranks], receives
    return [((sent or received)[each], each) for each in ranks], receives


def _among_neighbours(
    comm: MPI.Topocomm, scatters: bool, sent: list[Any] | None, received: list[Any] | None
) -> tuple[list[_Transfer], list[_Transfer]]:
    sends = [(sent[index * scatters] if sent else EMPTY, rank) for index, rank in enumerate(comm.outedges)]
    receives = [(received[index] if received else EMPTY, rank) for index, rank in enumerate(comm.inedges)]
    if comm.topology == MPI.CART:  # where both neighbours on an axis are one rank, its first block is for the far side
        receives = [receives[index ^ 1] for index in range(len(receives))]
    return [each for each in sends if each[1] != MPI.PROC_NULL], [each for each in receives if each[1] != MPI.PROC_NULL]


@once
def _carrier(hub: Hub) -> Channel:
    return Channel(hub, 0, hub.comm)


def group_for(channel: Channel, number: int) -> LazyGroup:
    """Return what will be the Group of one sequence of reductions."""
    ranks = [channel.peers[rank] for rank in range(channel.size)]
    return LazyGroup(channel.hub.members(ranks, number), _set_up)


def _set_up(group: Group, stream: CopyStream, x: Region) -> None:
    group.allreduce(x, out=x, stream=stream.handle)
    stream.finish()


def reduce(
    lazy: LazyGroup, number: int, name: str, kind: str, method: Method, channel: Channel, arguments: Arguments
) -> Operation | str:
    """Start one of the reductions that have this number, or on every rank return a reason to leave it to MPI."""
    began, root, collective = statistics.clock(), arguments.get("root", 0), REDUCING[kind]
    source, target = _buffers(kind, channel, arguments)
    if not (found := _arithmetic(source.datatype, arguments.get("op", MPI.SUM))) or root not in range(channel.size):
        return "a Group has no such reduction"
    gpus = {each.span.stream.gpu for each in (source, target) if each and each.span}
    if gpus and not lazy.gpu:
        lazy.start(next(iter(gpus)))
    group, staged = lazy.for_next_reduction(), None
    dtype, op = found
    # Any order gives the same integers, and mpi4py names what is wrong with buffers that do not fit.
    if not group and (dtype.kind not in "fc" or (target and not target.fits(source))):
        return lazy.reason
    if gpus and (not group or gpus != {lazy.gpu}):
        (staged := Staging(method, channel.comm, arguments := arguments.copy(), False)).load()
        source, target = _buffers(kind, channel, arguments)
    started: Operation
    if group:
        started = _Reduction(lazy, group, collective, source, target, dtype.name, dtype.itemsize, op, root, staged)
    else:
        x, out = source.on_host(dtype), target.on_host(dtype) if target else None
        if target is source:
            x, out = x.copy(), x[: len(x) // source.rows]
        started = HostFold(channel, number, collective, x, out, found, root, staged, (source, target))
    if gpus:
        route, reason = (statistics.STAGED, OTHER_GPU if group else lazy.reason) if staged else (statistics.DIRECT, "")
        statistics.record(name, route, source.nbytes + (target.nbytes if target else 0), began, reason)
    return started


def _buffers(kind: str, channel: Channel, arguments: Arguments) -> "tuple[_Numbers, _Numbers | None]":
    """Return what a reduction reads, and what it writes on this rank."""
    x, out = arguments.get("sendbuf"), arguments.get("recvbuf")
    rows = channel.size if kind == "reduce_scatter_block" else 1
    if is_in_place(x):
        return (both := _Numbers(out, True, rows)), both
    has_result = kind != "reduce" or arguments.get("root", 0) == channel.rank
    return _Numbers(x, False, rows), _Numbers(out, True, 1) if has_result else None


class _Numbers:
    """A reduction's buffer. If the Group can take its datatype, it is contiguous."""

    span: Span | None = None

    def __init__(self, spec: Any, writes: bool, rows: int) -> None:
        self.array, self.rows = buffer_of(spec), rows
        if is_on_gpu(spec):
            span = self.span = spans.of(spec, writes, rows)
            self.address, self.nbytes, self.datatype = span.start, span.nbytes, span.predefined
            return
        if type(spec) is np.ndarray and rows == 1:
            raw, datatype = MPI.buffer(spec), host.datatype_of(spec.dtype)
            self.address, self.nbytes, is_readonly = raw.address, raw.nbytes, raw.readonly
        else:
            view, ((offset, count, datatype), *_) = host.blocks(spec, Form.SIMPLE, rows)
            self.address, self.nbytes, is_readonly = view.ptr + offset, rows * count * datatype.size, view.readonly
        if writes and is_readonly:
            raise BufferError("the receive buffer is read-only")
        self.datatype = datatype if datatype.is_predefined else None

    def fits(self, source: "_Numbers") -> bool:
        return self is source or (self.datatype == source.datatype and self.nbytes * source.rows == source.nbytes)

    def on_host(self, dtype: DType) -> Array:
        return flat_at(self.address, self.nbytes, dtype.storage) if self.nbytes else np.empty(0, dtype.storage)

    def region(self, dtype: str, shape: tuple[int, ...]) -> Region:
        return places.numbers(self.array, self.address, shape, dtype, bool(self.span))


class _Reduction(Operation):
    def __init__(
        self,
        lazy: LazyGroup,
        group: Group,
        collective: str,
        source: _Numbers,
        target: _Numbers | None,
        dtype: str,
        itemsize: int,
        op: str,
        root: int,
        staged: Staging | None,
    ) -> None:
        self._lazy, self._group, self._staged, self._keep = lazy, group, staged, (source, target)
        length = source.nbytes // itemsize // source.rows
        x = source.region(dtype, (source.rows, length) if collective == "reduce_scatter" else (length,))
        out = target and target.region(dtype, (length if target is source else target.nbytes // itemsize,))
        self.writes_gpu, stream = bool(staged or (target and target.span)), None
        self._span = first = source.span or (target.span if target else None)
        if first:
            stream = messages.stream_of(first)
            if target and (last := target.span) and last is not first and (not last.source or last.source() != stream):
                last.wait_for_source()
        with lock:
            self._request = group.start(collective, x, out=out, op=op, root=root, stream=stream)
            lazy.open_calls += 1
        self._is_open = True

    def block(self) -> None:
        if self.is_done:
            return
        own, span = self._lazy.stream, self._span
        try:
            if not span:
                self._request.wait()
            else:  # the program's stream saves some events, but may have been given more work since
                stream = span.source() if span.source else own.handle
                self._request.wait(stream := stream if own.is_idle(stream) else own.handle)
                own.finish(stream)
        except Exception as error:
            self.error = error
        self.is_done = True

    def _advance(self) -> bool:
        return self._request.test()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._lazy.open_calls -= 1
        seam.check(self._group)  # it may have been the watchdog that let the stream finish
        if self._staged and not self.error:
            staging.complete(self._staged, None)


_known: dict[tuple[int, int], tuple[DType, str] | None] = {}


def _arithmetic(datatype: MPI.Datatype | None, op: Any) -> tuple[DType, str] | None:
    """Return the dtype and the operation with which a Group reduces as MPI would."""
    if datatype is None or not isinstance(op, MPI.Op) or not op.is_predefined:
        return None
    if (key := (datatype.handle, op.handle)) not in _known:
        _known[key] = translation.arithmetic(datatype, op)
    return _known[key]
