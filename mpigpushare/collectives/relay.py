"""Moving a collective's data across nodes, a round at a time.

  1. Load: the node's ranks fold their windows where the arrays are, and put one node's worth in its staging,
     which is host memory that they share.
  2. Collect: owners receive their parts from the givers, and fold them.
  3. Deliver: owners send the results to the takers.
  4. Unload: each rank copies its result out of the staging.
Every message is split over as many ranks of each node as the smallest node has. A round is loaded while the
one before it is on the wire.
"""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..arrays.view import View, contiguous_view, ndarray_at
from ..cuda import steps
from ..node.membership import Membership
from ..sharing import array as arrays
from ..sharing import host as host_memory
from ..sharing.array import SharedArray
from ..sharing.imports import Claim
from ..sharing.memory import DEVICE, HOST, Holder, Memory
from . import bundles, commons
from .bundles import Bundle
from .calls import arithmetic
from .engine import Engine
from .fold import Action, Array, Folder
from .host import flat, quiet
from .moves import Move
from .operands import Operands
from .packing import GpuPacker
from .schedule import Copy

if TYPE_CHECKING:
    from mpi4py import MPI

STAGING_BYTES = 8 << 20  # of each half
_COLLECT, _DELIVER = 1, 2  # tags; MPI keeps the order within each

Transfer = tuple["MPI.Request", Array]
Placed = list[tuple[Bundle, list[tuple[Move, int, int]]]]


class Workshop:
    """What a Group's relays share."""

    def __init__(self, membership: Membership, node: Engine) -> None:
        self.membership, self.node = membership, node
        self.node_of = tuple(member.node for member in membership.members)
        self.ranks_of: dict[int, list[int]] = collections.defaultdict(list)
        for rank, each in enumerate(self.node_of):
            self.ranks_of[each].append(rank)
        self.rails = min(map(len, self.ranks_of.values()))
        self.work: dict[bool, Holder] = {}  # by whether it is on the GPU
        self._staging: tuple[Memory, Claim] | None = None

    def prepare(self, found: Operands) -> None:
        for operand in filter(None, (found.x, found.out)):
            self.node.cpus.prepare(operand.view)
            if operand.view.on_gpu and not operand.view.contiguous:
                self.node.cpus.prepare_bounce()
        if found.call.op and found.x and (on_gpu := found.x.view.on_gpu) not in self.work:
            self.work[on_gpu] = arrays.allocate(self.membership, DEVICE if on_gpu else HOST, STAGING_BYTES)

    def staging(self, on_gpu: bool) -> Memory:
        """Collective on the node, the first time."""
        self._staging = self._staging or commons.host_memory(
            self.node.membership, 2 * STAGING_BYTES, None, "its staging"
        )
        memory = self._staging[0]
        if on_gpu and not memory.refusal:  # only for speed
            host_memory.pin(memory, self.membership.need_gpu())
        return memory

    def drop(self) -> None:
        self.work, self._staging = {}, None


class Relay:
    """One call."""

    def __init__(self, workshop: Workshop, found: Operands, stream: int) -> None:
        self._shop, self._node, self._call, self._stream = workshop, workshop.node, found.call, stream
        self._world, self._control = workshop.membership.world, workshop.membership.control
        self._here = workshop.node_of[self._world.rank]
        self._plan = bundles.itinerary(found.call, workshop.node_of, self._here, STAGING_BYTES)
        self._element, self._op = arithmetic(found.call)
        self._x, self._out = found.x and found.x.view, found.out and found.out.view

    def start(self) -> None:
        """Load the first round. Nothing has been written or sent after this."""
        self._segment = self._shop.staging(any(view and view.on_gpu for view in (self._x, self._out)))
        if self._plan.rounds:
            self._first = self._load(0)

    def finish(self) -> None:
        if not self._plan.rounds:
            return
        placed = self._first
        with quiet(self._call)():
            collecting, folds = self._collect(placed)
            for number in range(self._plan.rounds):
                following = self._load(number + 1) if number + 1 < self._plan.rounds else []
                self._complete(collecting)
                for fold in folds:
                    fold()
                delivering = self._deliver(placed)
                collecting, folds = self._collect(following)
                self._complete(delivering)
                self._control.exchange()
                self._unload(placed, number * self._plan.window)
                placed = following

    def _load(self, number: int) -> Placed:
        skip, rank, control = number * self._plan.window, self._world.rank, self._control
        base = end = self._segment.ptr + (number & 1) * STAGING_BYTES
        placed: Placed = []
        for bundle in self._plan.bundles:
            if moves := list(bundles.windows(bundle, skip, self._plan.window, end)):
                placed.append((bundle, moves))
                end = moves[-1][2] + moves[-1][1]
        runs = [
            Copy(piece.offset + skip, nbytes, address)
            for _, moves in placed
            for move, nbytes, address in moves
            for piece in move.sources
            if piece.rank == rank
        ]
        source = self._x
        if self._op and control.size > 1:
            source, runs = self._fold_on_node(runs, base, end - base)
        control.exchange()  # every rank has unloaded this half
        self._node.cpus.porter(source)(runs, False)(self._stream)
        control.exchange()
        return placed

    def _fold_on_node(self, runs: list[Copy], base: int, total: int) -> tuple[View, list[Copy]]:
        """Return the array that holds the node's fold, and the runs of it that this rank stages."""
        x, control, is_scan = self._x, self._control, self._call.name == "scan"
        assert x
        holder, nbytes = self._shop.work[x.on_gpu], runs[0].nbytes if is_scan else total
        work = contiguous_view(holder.memory.ptr, (nbytes // x.dtype.itemsize,), x.dtype, x.on_gpu)
        gathered = [run._replace(staging=work.ptr + (0 if is_scan else run.staging - base)) for run in runs]
        if x.on_gpu:
            packer = GpuPacker(x, self._shop.membership.need_gpu())
            self._node.lane.ordered(steps.chain([packer.step(run, False) for run in gathered]))(self._stream)
        else:
            self._node.cpus.porter(x)(gathered, False)(self._stream)
        array = SharedArray(work, holder.memory, holder, self._shop.membership.gpu)
        op = "sum" if self._op == "avg" and self._element.itemsize > 2 else self._call.op
        self._node.call("scan" if is_scan else "allreduce", array, array, op, None, self._stream)
        if is_scan:
            return work, [runs[0]._replace(offset=0)]
        start, length = bundles.part(0, total, control.rank, control.size)
        return work, [Copy(start, length, base + start)] * bool(length)

    def _parts(self, placed: Placed) -> Iterator[tuple[Bundle, int, int, int]]:
        """Give this rank's share of each owner's part of each bundle."""
        for bundle, moves in placed if self._control.rank < self._shop.rails else []:
            start, total = moves[0][2], sum(nbytes for _, nbytes, _ in moves)
            for index, owner in enumerate(bundle.owners):
                whole = bundles.part(start, total, index, len(bundle.owners))
                address, nbytes = bundles.part(*whole, self._control.rank, self._shop.rails)
                if nbytes:
                    yield bundle, owner, address, nbytes

    def _collect(self, placed: Placed) -> tuple[list[Transfer], list[Action]]:
        transfers, folds = [], []
        for bundle, owner, address, nbytes in self._parts(placed):
            own = flat(address, nbytes, self._element)
            if owner != self._here:
                if self._here in bundle.givers:
                    transfers.append(self._transfer("Isend", own, owner, _COLLECT))
                continue
            terms = [own if g == owner or len(bundle.givers) == 1 else np.empty_like(own) for g in bundle.givers]
            for giver, term in zip(bundle.givers, terms, strict=True):
                if giver != owner:
                    transfers.append(self._transfer("Irecv", term, giver, _COLLECT))
            if len(terms) > 1:
                weights = [len(self._shop.ranks_of[giver]) for giver in bundle.givers]
                folds.append(self._folder(weights).prepare(terms, [own]))
        return transfers, folds

    def _deliver(self, placed: Placed) -> list[Transfer]:
        transfers = []
        for bundle, owner, address, nbytes in self._parts(placed):
            data = ndarray_at(address, (nbytes,), np.dtype(np.uint8))
            for taker in bundle.takers:
                if taker != owner and (taker,) != bundle.givers and self._here in (owner, taker):
                    verb, node = ("Isend", taker) if owner == self._here else ("Irecv", owner)
                    transfers.append(self._transfer(verb, data, node, _DELIVER))
        return transfers

    def _unload(self, placed: Placed, skip: int) -> None:
        rank, node_of = self._world.rank, self._shop.node_of
        found = [
            (move.sources[0].rank, Copy(piece.offset + skip, nbytes, address))
            for _, moves in placed
            for move, nbytes, address in moves
            for piece in move.targets
            if piece.rank == rank
        ]
        runs = [run for _, run in found]
        if self._call.name == "scan":
            found.sort(key=lambda pair: node_of[pair[0]])
            terms = [flat(run.staging, run.nbytes, self._element) for _, run in found]
            total = np.empty_like(terms[0])
            weights = [self._shop.ranks_of[node_of[source]].index(source) + 1 for source, _ in found]
            self._folder(weights).prepare(terms, [total])()
            runs = [runs[0]._replace(staging=total.ctypes.data)]
        self._node.cpus.porter(self._out)(runs, True)(self._stream)

    def _folder(self, weights: list[int]) -> Folder:
        return Folder(self._element, self._op, self._node.cpus.scratch, weights)

    def _transfer(self, verb: str, data: Array, node: int, tag: int) -> Transfer:
        peer = self._shop.ranks_of[node][self._control.rank]
        return getattr(self._world.comm, verb)(data.view(np.uint8), peer, tag), data

    def _complete(self, transfers: list[Transfer]) -> None:
        for request, _ in transfers:
            self._world.complete(request, f"exchange the data of the {self._call.name}", transfers, self._segment)
