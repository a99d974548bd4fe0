"""From the rounds of a call across nodes to steps, and the memory and the stream that those use."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import kernels
from ..algorithms import schedule
from ..algorithms.choice import BLOCK_BYTES
from ..algorithms.cluster import (
    ON_DEVICES,
    STAGING,
    WORK,
    Action,
    Copy,
    Fold,
    OnNode,
    Place,
    Round,
    Run,
    Site,
    round_up,
)
from ..algorithms.moves import OUT, Kind, X
from ..arrays import dtypes
from ..arrays.view import View, contiguous_view, flat_at
from ..cuda import steps, streams
from ..cuda.steps import Step
from ..kernels import copies
from ..node import waiting
from ..node.membership import Membership
from ..node.mpi import COLLECT_TAG, DELIVER_TAG, MpiBootstrap
from ..sharing import array as arrays
from ..sharing import deferred, host
from ..sharing.array import SharedArray
from ..sharing.imports import Claim
from ..sharing.memory import DEVICE, Holder, Memory
from . import one_round, packing, scratch
from .cpu import CpuTransport
from .fold import Folder
from .parts import NOTHING, Part
from .stream_order import StreamOrder

_MOST_DEVICE_MEMCPYS = 2
_MOST_TASKS = 512  # that the copier is given at once

#: Runs a collective of the node's ranks. It takes the name, x, out, op, root, stream and counts.
NodeCall = Callable[[str, SharedArray, SharedArray, str | None, int | None, int, tuple[int, ...] | None], object]
#: Posts messages, and adds their requests to a list.
Post = Callable[[list[Any]], None]


class Bound(NamedTuple):
    """A Round, ready to run."""

    load: Step
    ready: Step
    collect: Post
    fold: Step
    deliver: Post
    unload: Step


class Resources:
    """What a Group's calls across nodes share. Each is made when a call first needs it."""

    def __init__(
        self, world: MpiBootstrap, node: Membership, order: StreamOrder, cpu: CpuTransport, on_node: NodeCall
    ) -> None:
        self.world, self.node, self.order, self.cpu, self.on_node = world, node, order, cpu, on_node
        self._on_host: dict[int, tuple[Memory, Claim]] = {}
        self._on_device: dict[tuple[int, int], Holder] = {}
        self._stream, self._are_copies_done, self.is_copying = 0, bool, False
        self._cleanup = deferred.Cleanup().follow(self, is_memory=False)

    def on_host(self, nbytes: int) -> Memory:
        """Return a staging that the node's ranks share. Collective on the node, the first time."""
        if nbytes not in self._on_host:
            self._on_host[nbytes] = scratch.host_memory(self.node, nbytes, None, "its staging")
        return self._on_host[nbytes][0]

    def on_device(self, space: int, nbytes: int) -> Holder:
        if (space, nbytes) not in self._on_device:
            self._on_device[space, nbytes] = arrays.allocate(self.node, DEVICE, nbytes)
        return self._on_device[space, nbytes]

    @functools.cached_property
    def is_current(self) -> Callable[[], bool]:
        return self.node.need_gpu().current_test()

    @property
    def copy_stream(self) -> int:
        """The stream that copies out of a staging in host memory, while the caller's copies in."""
        if not self._stream:
            self._stream = streams.create_stream(gpu := self.node.need_gpu())
            self._cleanup.callback(streams.destroy_stream, gpu, self._stream)
            self._are_copies_done = streams.idle_test(self._stream)
        return self._stream

    def finish_copies(self) -> None:
        if self.is_copying:
            control, awaited = self.node.control, f"rank {self.world.label} is waiting for its own copies"
            waiting.until(self._are_copies_done, control.timeout, lambda: awaited, control.health.check)
            self.is_copying = False

    def abandon(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.world.abandon(request, (self._on_host, self._on_device))

    def drop(self) -> None:
        self._cleanup.close()
        self._on_host, self._on_device, self._stream, self.is_copying = {}, {}, 0, False


class _Piece(NamedTuple):
    """A copy between an array, or WORK, and memory that is contiguous."""

    view: View
    offset: int
    nbytes: int
    flat: Place


class Binder:
    """Gives the places of a call addresses. In X and OUT, each array of a list begins at a whole unit."""

    def __init__(self, resources: Resources, site: Site, kind: Kind, parts: Sequence[Part]) -> None:
        self._resources, self._site, self._kind, self._parts = resources, site, kind, parts
        self._starts = list(itertools.accumulate([round_up(part.nbytes) for part in parts[:-1]], initial=0))
        self.nbytes = self._starts[-1] + parts[-1].nbytes
        self._on_devices = site.route == ON_DEVICES
        # An average divides last. Until then a half type's sum is scaled, lest it overflow.
        self._node_op = kind.fold if kind.fold != "avg" else "sum" if kind.element.itemsize > 2 else "scaled_sum"
        if self._on_devices:
            self._staging = self._holder(STAGING).memory
            return
        self._staging = resources.on_host(site.staging_bytes)
        views = [view for part in parts for view in part.views if view and view.on_gpu]
        if views and not self._staging.refusal:  # only for speed
            host.pin(self._staging, resources.node.need_gpu())
        if self._staging.refusal and not all(view.contiguous for view in views):
            resources.cpu.prepare_bounce()

    def bound(self, this: Round) -> Bound:
        fold = self.step(this.fold)
        if self._on_devices and this.fold and this.deliver.sends:
            fold = steps.chain([fold, self._resources.order.finish])
        poster, base = self._resources.world.poster, self._staging.ptr
        collect, deliver = poster(*this.collect, base, COLLECT_TAG), poster(*this.deliver, base, DELIVER_TAG)
        return Bound(self.step(this.load), self.step(this.ready), collect, fold, deliver, self.step(this.unload))

    def step(self, actions: Sequence[Action]) -> Step:
        if not actions:
            return NOTHING.run
        found: list[Step] = []
        for is_copy, run in itertools.groupby(actions, lambda action: type(action) is Copy):
            if is_copy:
                found += self._copies([action for action in run if type(action) is Copy and action.nbytes])
                continue
            for action in run:
                if type(action) is OnNode:
                    found.append(self._on_node(action))
                elif type(action) is not Fold:
                    found.append(_on_cpu(self._resources.node.control.exchange))
                elif action.nbytes:
                    found.append(self._fold_on_gpu(action) if self._on_devices else self._fold_on_cpu(action))
        return steps.chain(found)

    def _holder(self, space: int) -> Holder:
        return self._resources.on_device(space, self._site.work_bytes if space == WORK else self._site.staging_bytes)

    def _on_node(self, action: OnNode) -> Step:
        name, space, x_run, out_run, root, counts = action
        holder, element, size, resources = self._holder(space), self._kind.element, self._site.size, self._resources

        def array(run: Run, by_rank: bool) -> SharedArray:
            length = run[1] // element.itemsize
            view = contiguous_view(
                holder.memory.ptr + run[0], (size, length // size) if by_rank else (length,), element, True
            )
            return SharedArray(view, holder.memory, holder, resources.node.gpu)

        x = array(x_run, name in ("reduce_scatter", "scatter", "alltoall"))
        out = x if out_run == x_run else array(out_run, name in ("allgather", "gather", "alltoall"))
        op, call = self._node_op if name in ("reduce_scatter", "scan") else None, resources.on_node
        counts = counts and tuple(nbytes // element.itemsize for nbytes in counts)

        def run(stream: int) -> None:
            call(name, x, out, op, root, stream, counts)

        return run

    def _fold_on_cpu(self, fold: Fold) -> Step:
        kind, x = self._kind, self._parts[0].views[X]
        sources, targets = (
            [
                flat_at((x if x and space == X else self._staging).ptr + at, fold.nbytes, kind.element.storage)
                for space, at in places
            ]
            for places in (fold.sources, fold.targets)
        )
        op = kind.fold if fold.weights else self._node_op
        folder = Folder(kind.element, op, self._resources.cpu.scratch, fold.weights)
        return _on_cpu(folder.prepare(sources, targets, prefix=len(targets) > 1))

    def _fold_on_gpu(self, fold: Fold) -> Step:
        kind, gpu, count = self._kind, self._resources.node.need_gpu(), len(fold.sources)
        variant = kernels.Variant(
            "slices", kind.element.name, kind.fold, kernels.words_for(count + 2), pairs=count <= 2
        )
        sources, targets = ([self._staging.ptr + at for _, at in places] for places in (fold.sources, fold.targets))
        blocks = min(-(-fold.nbytes // BLOCK_BYTES), gpu.multiprocessors)
        launch = kernels.load(gpu, variant).slices(blocks, [(fold.nbytes, sources, targets)])
        return functools.partial(self._resources.order.run, launch)

    def _copies(self, actions: Sequence[Copy]) -> Iterator[Step]:
        """Give the steps of some copies, in their order but for those that commute."""
        for (source, target), run in itertools.groupby(actions, lambda copy: (copy.source[0], copy.target[0])):
            unpack, on_gpu = target == OUT, list[_Piece]()
            for piece in self._pieces(_joined(run), unpack):
                if piece.view.on_gpu:
                    on_gpu.append(piece)
                else:
                    copy = schedule.Copy(piece.offset, piece.nbytes, self._staging.ptr + piece.flat[1])
                    yield from map(_on_cpu, packing.host_copies(piece.view, copy, unpack))
            if on_gpu:
                yield self._gpu_copies(on_gpu, unpack, STAGING in (source, target) and not self._on_devices)

    def _pieces(self, actions: Iterable[Copy], unpack: bool) -> Iterator[_Piece]:
        for nbytes, source, target in actions:
            (space, offset), flat = (target, source) if unpack else (source, target)
            if space == WORK:
                work = contiguous_view(self._holder(WORK).memory.ptr + offset, (nbytes,), dtypes.BY_NAME["uint8"], True)
                yield _Piece(work, 0, nbytes, flat)
                continue
            for index in range(
                bisect.bisect(self._starts, offset) - 1, bisect.bisect_left(self._starts, offset + nbytes)
            ):
                view, start = self._parts[index].views[space], self._starts[index]
                assert view
                first, end = max(offset, start), min(offset + nbytes, start + view.nbytes)
                if first < end:
                    yield _Piece(view, first - start, end - first, (flat[0], flat[1] + first - offset))

    def _gpu_copies(self, pieces: Sequence[_Piece], unpack: bool, is_of_host: bool) -> Step:
        resources, gpu, side = self._resources, self._resources.node.need_gpu(), OUT if unpack else X
        if is_of_host and self._staging.device_ptr is None:
            runs = [
                schedule.Copy(offset, nbytes, self._staging.ptr + at, index)
                for index, (_, offset, nbytes, (_, at)) in enumerate(pieces)
            ]
            return resources.cpu.copier([(piece.view, piece.view) for piece in pieces], side, runs)
        base = self._staging.kernel_address() if is_of_host else self._holder(pieces[0].flat[0]).memory.ptr
        most = packing.MOST_PINNED_MEMCPYS if is_of_host else _MOST_DEVICE_MEMCPYS
        if len(pieces) > most or not all(piece.view.contiguous for piece in pieces):
            tasks = []
            for view, offset, nbytes, (_, at) in pieces:
                layout = () if view.contiguous else copies.layout_of(view.axes())
                if unpack:
                    tasks.append(copies.task(nbytes, base + at, view.ptr, (), layout, 0, offset))
                else:
                    tasks.append(copies.task(nbytes, view.ptr, base + at, layout, (), offset))
            found = [copies.copier(gpu).step(tasks[at : at + _MOST_TASKS]) for at in range(0, len(tasks), _MOST_TASKS)]
        elif is_of_host:
            found = [one_round.stager(gpu, side, base + at, None, None)(v.ptr + o, n) for v, o, n, (_, at) in pieces]
        else:
            found = [
                packing.GpuPacker(v, gpu).step(schedule.Copy(o, n, base + at), unpack) for v, o, n, (_, at) in pieces
            ]
        step = steps.chain(found)
        if not (is_of_host and unpack):
            return functools.partial(resources.order.run, step)
        copy_stream = resources.copy_stream

        def copy_out(stream: int) -> None:
            """The CPU has waited for all that the caller's stream had to do with out."""
            resources.is_copying = True
            step(copy_stream)

        return copy_out


def _joined(actions: Iterable[Copy]) -> list[Copy]:
    """Join copies that follow each other at both ends."""
    found: list[Copy] = []
    for copy in actions:
        if found:
            nbytes, source, target = found[-1]
            if (source[1] + nbytes, target[1] + nbytes) == (copy.source[1], copy.target[1]):
                found[-1] = Copy(nbytes + copy.nbytes, source, target)
                continue
        found.append(copy)
    return found


def _on_cpu(action: Callable[[], object]) -> Step:
    def step(stream: int) -> None:
        action()

    return step
