"""Calls across nodes: records travel by the bootstrap, and data by MPI, a round at a time.

  1. Load: the node's ranks fold their windows where the arrays are, and put one node's worth in its staging,
     which is host memory that they share.
  2. Collect: owners receive their parts from the senders, and fold them.
  3. Deliver: owners send the results to the receivers.
  4. Unload: each rank copies its result out of the staging.
Every message is split over as many ranks of each node as the smallest node has. A round is loaded while the
one before it is on the wire.
"""

import collections
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..algorithms import internode
from ..algorithms.internode import Transfer
from ..algorithms.moves import OUT, Counts, Kind, Move, X
from ..algorithms.schedule import ON_GPU, Copy
from ..arrays.view import View, contiguous_view, flat_at
from ..cuda import steps
from ..node.membership import Membership
from ..node.mpi import MpiBootstrap
from ..sharing import array as arrays
from ..sharing import host
from ..sharing.array import SharedArray
from ..sharing.imports import Claim
from ..sharing.memory import DEVICE, HOST, Holder, Memory
from . import scratch
from .cpu import CpuTransport
from .fold import Action, Array, Folder, quietly
from .packing import GpuPacker
from .parts import Part, Program
from .stream_order import StreamOrder

STAGING_BYTES = 8 << 20  # of each half
_COLLECT, _DELIVER = 1, 2  # tags; MPI keeps the order within each
_MOST_REHEARSED = 4096

#: Takes a collective's name, an array, an operation and a stream, and folds the array in place over the node's ranks.
NodeFold = Callable[[str, SharedArray, str, int], object]
Message = tuple[Any, Array]  # MPI's request, and its buffer
Placed = list[tuple[Transfer, list[tuple[Move, int, int]]]]


class InternodeTransport:
    """Builds one rank's programs, and has what they share."""

    def __init__(
        self, membership: Membership, node: Membership, order: StreamOrder, cpu: CpuTransport, fold: NodeFold
    ) -> None:
        assert isinstance(membership.world, MpiBootstrap)
        self.world, self.node, self.order, self.cpu, self.fold = membership.world, node, order, cpu, fold
        self.node_of = tuple(member.node for member in membership.members)
        self.ranks_of: dict[int, list[int]] = collections.defaultdict(list)
        for rank, each in enumerate(self.node_of):
            self.ranks_of[each].append(rank)
        self.rails = min(map(len, self.ranks_of.values()))
        self._work: dict[bool, Holder] = {}  # by whether it is on the GPU
        self._staging: tuple[Memory, Claim] | None = None
        self._rehearsed: set[Hashable] = set()

    def program(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, access: int) -> Program:
        """Return this rank's work. `access` has the bits of all ranks' arrays."""
        health, calls = self.node.control.health, [_Call(self, kind, part, counts) for part in parts]
        # Calls that are alike in these need the same memory and kernels, on every node.
        likes = [(kind.digest, *map(tuple, part.accesses), call.scale) for part, call in zip(parts, calls, strict=True)]

        def rehearse(stream: int) -> None:
            try:
                for call in dict(zip(likes, calls, strict=True)).values():
                    call.start(stream)
            except BaseException as error:
                health.report(error)  # neighbours may be waiting for this rank on the control page
                raise

        def run(stream: int) -> None:
            if not self._rehearsed.issuperset(likes):  # setting up can fail on one node, before anything is written
                self.world.confirm(lambda: rehearse(stream), f"prepare the {kind.name}")
                self._rehearsed = (self._rehearsed if len(self._rehearsed) < _MOST_REHEARSED else set()) | set(likes)
            try:
                for call in calls:
                    call.finish(call.start(stream), stream)
            except Exception as error:  # even if this node's ranks agree on it, the other nodes' do not
                health.abandon(error)
                raise

        route = "MPI, through host memory" if access & ON_GPU else "MPI"
        return Program(quietly(kind, run), route, sum(call.weight for call in calls))

    def staging(self, on_gpu: bool) -> Memory:
        """Return the node's staging. Collective on the node, the first time."""
        self._staging = self._staging or scratch.host_memory(self.node, 2 * STAGING_BYTES, None, "its staging")
        memory = self._staging[0]
        if on_gpu and not memory.refusal:  # only for speed
            host.pin(memory, self.node.need_gpu())
        return memory

    def work(self, on_gpu: bool) -> Holder:
        """Return the memory in which this rank's window is folded over the node."""
        if on_gpu not in self._work:
            self._work[on_gpu] = arrays.allocate(self.node, DEVICE if on_gpu else HOST, STAGING_BYTES)
        return self._work[on_gpu]

    def trim(self) -> None:
        self._work, self._staging, self._rehearsed = {}, None, set()


class _Call:
    """One rank's part in moving one array."""

    def __init__(self, transport: InternodeTransport, kind: Kind, part: Part, counts: Counts | None) -> None:
        self._transport, self._kind, self._views = transport, kind, part.views
        self._world, self._control = transport.world, transport.node.control
        self._here = transport.node_of[self._world.rank]
        self._schedule = internode.schedule(kind, part.nbytes, counts, transport.node_of, self._here, STAGING_BYTES)
        self.scale = (part.nbytes * (counts.longest if counts else 1)).bit_length()
        self.weight = 1 + sum(len(transfer.moves) for transfer in self._schedule.transfers)

    def start(self, stream: int) -> Placed:
        """Load the first round. Nothing has been written or sent after this."""
        on_gpu = [view for view in self._views if view and view.on_gpu]
        self._transport.staging(bool(on_gpu))
        if not all(view.contiguous for view in on_gpu):
            self._transport.cpu.prepare_bounce()
        return self._load(0, stream) if self._schedule.rounds else []

    def finish(self, placed: Placed, stream: int) -> None:
        collecting, folds = self._collect(placed)
        for number in range(self._schedule.rounds):
            following = self._load(number + 1, stream) if number + 1 < self._schedule.rounds else []
            self._complete(collecting)
            for fold in folds:
                fold()
            delivering = self._deliver(placed)
            collecting, folds = self._collect(following)
            self._complete(delivering)
            self._control.exchange()
            self._unload(placed, number * self._schedule.window, stream)
            placed = following

    def _load(self, number: int, stream: int) -> Placed:
        skip, rank, control = number * self._schedule.window, self._world.rank, self._control
        base = end = self._transport.staging(False).ptr + (number & 1) * STAGING_BYTES
        placed: Placed = []
        for transfer in self._schedule.transfers:
            if moves := list(internode.windows(transfer, skip, self._schedule.window, end)):
                placed.append((transfer, moves))
                end = moves[-1][2] + moves[-1][1]
        runs = [
            Copy(move.source_offset + skip, nbytes, address)
            for _, moves in placed
            for move, nbytes, address in moves
            if rank in move.sources
        ]
        source = self._views[X]
        if self._kind.fold and control.size > 1:
            source, runs = self._fold_on_node(runs, base, end - base, stream)
        control.exchange()  # every rank has unloaded this half
        self._transport.cpu.copier([(source, None)], X, runs)(stream)
        control.exchange()
        return placed

    def _fold_on_node(self, runs: list[Copy], base: int, total: int, stream: int) -> tuple[View, list[Copy]]:
        """Return the array that holds the node's fold, and the runs of it that this rank stages."""
        transport, kind, x, is_scan = self._transport, self._kind, self._views[X], self._kind.pattern.prefix
        assert x and kind.op
        holder, nbytes = transport.work(x.on_gpu), runs[0].nbytes if is_scan else total
        work = contiguous_view(holder.memory.ptr, (nbytes // x.dtype.itemsize,), x.dtype, x.on_gpu)
        gathered = [run._replace(staging=work.ptr + (0 if is_scan else run.staging - base)) for run in runs]
        if x.on_gpu:
            packer = GpuPacker(x, transport.node.need_gpu())
            transport.order.run(steps.chain([packer.step(run, False) for run in gathered]), stream)
        else:
            transport.cpu.copier([self._views], X, gathered)(stream)
        # An average divides last. Until then a half type's sum is scaled, lest it overflow.
        op = kind.op if kind.op != "avg" else "sum" if kind.element.itemsize > 2 else "scaled_sum"
        array = SharedArray(work, holder.memory, holder, transport.node.gpu)
        transport.fold("scan" if is_scan else "allreduce", array, op, stream)
        if is_scan:
            return work, [runs[0]._replace(offset=0)]
        start, length = internode.part(0, total, self._control.rank, self._control.size)
        return work, [Copy(start, length, base + start)] * bool(length)

    def _parts(self, placed: Placed) -> Iterator[tuple[Transfer, int, Array]]:
        """Give this rank's share of each owner's part of each transfer."""
        for transfer, moves in placed if self._control.rank < self._transport.rails else []:
            start, total = moves[0][2], sum(nbytes for _, nbytes, _ in moves)
            for index, owner in enumerate(transfer.owners):
                whole = internode.part(start, total, index, len(transfer.owners))
                address, nbytes = internode.part(*whole, self._control.rank, self._transport.rails)
                if nbytes:
                    yield transfer, owner, flat_at(address, nbytes, self._kind.element.storage)

    def _collect(self, placed: Placed) -> tuple[list[Message], list[Action]]:
        messages, folds = [], []
        for (senders, _, _, _), owner, own in self._parts(placed):
            if owner != self._here:
                if self._here in senders:
                    messages.append(self._message("Isend", own, owner, _COLLECT))
                continue
            terms = [own if sender == owner or len(senders) == 1 else np.empty_like(own) for sender in senders]
            for sender, term in zip(senders, terms, strict=True):
                if sender != owner:
                    messages.append(self._message("Irecv", term, sender, _COLLECT))
            if len(terms) > 1:
                weights = [len(self._transport.ranks_of[sender]) for sender in senders]
                folds.append(self._folder(weights).prepare(terms, [own]))
        return messages, folds

    def _deliver(self, placed: Placed) -> list[Message]:
        messages = []
        for transfer, owner, data in self._parts(placed):
            for receiver in transfer.receivers:
                if receiver != owner and (receiver,) != transfer.senders and self._here in (owner, receiver):
                    verb, node = ("Isend", receiver) if owner == self._here else ("Irecv", owner)
                    messages.append(self._message(verb, data, node, _DELIVER))
        return messages

    def _unload(self, placed: Placed, skip: int, stream: int) -> None:
        transport, node_of = self._transport, self._transport.node_of
        found = [
            (move.sources[0], Copy(move.target_offset + skip, nbytes, address))
            for _, moves in placed
            for move, nbytes, address in moves
            if self._world.rank in move.targets
        ]
        runs = [run for _, run in found]
        if self._kind.pattern.prefix:
            found.sort(key=lambda pair: node_of[pair[0]])
            terms = [flat_at(run.staging, run.nbytes, self._kind.element.storage) for _, run in found]
            total = np.empty_like(terms[0])
            weights = [transport.ranks_of[node_of[source]].index(source) + 1 for source, _ in found]
            self._folder(weights).prepare(terms, [total])()
            runs = [runs[0]._replace(staging=total.ctypes.data)]
        transport.cpu.copier([self._views], OUT, runs)(stream)

    def _folder(self, weights: list[int]) -> Folder:
        return Folder(self._kind.element, self._kind.fold, self._transport.cpu.scratch, weights)

    def _message(self, verb: str, data: Array, node: int, tag: int) -> Message:
        peer = self._transport.ranks_of[node][self._control.rank]
        return getattr(self._world.comm, verb)(data.view(np.uint8), peer, tag), data

    def _complete(self, messages: list[Message]) -> None:
        what, staging = f"exchange the data of the {self._kind.name}", self._transport.staging(False)
        for request, _ in messages:
            self._world.complete(request, what, messages, staging)
