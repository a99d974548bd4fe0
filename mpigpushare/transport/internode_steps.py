"""From the rounds of a call across nodes to steps: its places get addresses, and its actions driver calls."""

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
    ClusterRound,
    LocalCopy,
    OnNode,
    Reduction,
    Run,
    Site,
    round_up,
)
from ..algorithms.moves import OUT, Kind, X
from ..arrays import dtypes
from ..arrays.view import View, contiguous_view, flat_at
from ..cuda import steps
from ..cuda.steps import Step
from ..node.mpi_bootstrap import COLLECT_TAG, DELIVER_TAG
from ..sharing import host
from ..sharing.array import SharedArray
from ..sharing.memory import Holder
from . import copying
from .internode_resources import Resources
from .parts import Part
from .reducer import Reducer

_BOUNCE = -1  # beside WORK and STAGING, a use of device memory

#: Posts messages, and adds their requests to a list.
Post = Callable[[list[Any]], None]


class Bound(NamedTuple):
    """A Round that has been loaded, ready to run."""

    ready: Step
    collect: Post
    reduction: Step
    deliver: Post
    unload: Step


class _Piece(NamedTuple):
    """A copy between an array, or WORK, and a place in contiguous memory."""

    view: View
    offset: int
    nbytes: int
    space: int
    at: int


class Binder:
    """Gives the places of a call addresses. In X and OUT, each array of a list begins at a whole unit."""

    def __init__(self, resources: Resources, site: Site, kind: Kind, parts: Sequence[Part], by_kernel: bool) -> None:
        """With `by_kernel`, no copy to or from pinned memory is a memcpy."""
        self._resources, self._site, self._kind, self._parts = resources, site, kind, parts
        self._by_kernel = by_kernel
        self._starts = list(itertools.accumulate([round_up(part.nbytes) for part in parts[:-1]], initial=0))
        self.nbytes = self._starts[-1] + parts[-1].nbytes
        self._on_devices = site.route == ON_DEVICES
        # An average divides last. Until then a half type's sum is scaled, lest it overflow.
        self._node_op = (
            kind.element_op if kind.element_op != "avg" else "sum" if kind.element.itemsize > 2 else "scaled_sum"
        )
        if self._on_devices:
            self._staging = self._holder(STAGING).memory
            return
        self._staging = resources.on_host(site)
        if not self._staging.refusal and any(view and view.on_gpu for part in parts for view in part.views):
            host.pin(self._staging, resources.node.need_gpu())  # only for speed

    def bound(self, this: ClusterRound, is_last: bool) -> Bound:
        reduction = self.step(this.reduction)
        if self._on_devices and this.reduction and this.deliver.sends:
            reduction = steps.chain([reduction, self._resources.finish])
        poster, base = self._resources.world.poster, self._staging.ptr
        collect, deliver = poster(*this.collect, base, COLLECT_TAG), poster(*this.deliver, base, DELIVER_TAG)
        unload = self.step(this.unload, is_beside=not is_last)
        return Bound(self.step(this.ready), collect, reduction, deliver, unload)

    def step(self, actions: Sequence[Action], is_beside: bool = False) -> Step:
        """With `is_beside`, copies out of pinned memory go on a stream of our own."""
        found: list[Step] = []
        for is_copy, run in itertools.groupby(actions, lambda action: type(action) is LocalCopy):
            if is_copy:
                found += self._copies(
                    [action for action in run if type(action) is LocalCopy and action.nbytes], is_beside
                )
                continue
            for action in run:
                if type(action) is OnNode:
                    found.append(self._on_node(action))
                elif type(action) is not Reduction:
                    found.append(_on_cpu(self._resources.node.control.exchange))
                elif action.nbytes:
                    found.append(self._reduce_on_gpu(action) if self._on_devices else self._reduce_on_cpu(action))
        return steps.chain(found)

    def _holder(self, space: int) -> Holder:
        return self._resources.on_device(space, self._site.work_bytes if space == WORK else self._site.staging_bytes)

    def _on_node(self, action: OnNode) -> Step:
        name, space, x_run, out_run, root, counts = action
        holder, element, size, resources = self._holder(space), self._kind.element, self._site.size, self._resources

        def array(run: Run, by_rank: bool) -> SharedArray:
            length = run[1] // element.itemsize
            shape = (size, length // size) if by_rank else (length,)
            view = contiguous_view(holder.memory.ptr + run[0], shape, element, True)
            return SharedArray(view, holder.memory, holder, resources.node.gpu)

        x = array(x_run, name in ("reduce_scatter", "scatter", "alltoall"))
        out = x if out_run == x_run else array(out_run, name in ("allgather", "gather", "alltoall"))
        op, call = self._node_op if name in ("reduce_scatter", "scan", "exscan") else None, resources.on_node
        counts = counts and tuple(nbytes // element.itemsize for nbytes in counts)

        def run(stream: int) -> None:
            call(name, x, out, op, root, stream, counts)

        return run

    def _reduce_on_cpu(self, reduction: Reduction) -> Step:
        kind, x = self._kind, self._parts[0].views[X]
        bases = {X: x.ptr if x else 0, STAGING: self._staging.ptr}
        sources, targets = (
            [flat_at(bases[space] + at, reduction.nbytes, kind.element.storage) for space, at in places]
            for places in (reduction.sources, reduction.targets)
        )
        op = kind.element_op if reduction.weights else self._node_op
        reducer = Reducer(kind.element, op, self._resources.reducer_scratch, reduction.weights)
        return lambda stream: reducer.run(sources, targets, prefix=len(targets) > 1)

    def _reduce_on_gpu(self, reduction: Reduction) -> Step:
        kind, gpu, count = self._kind, self._resources.node.need_gpu(), len(reduction.sources)
        words = kernels.words_for(count + 2)
        variant = kernels.Variant("slices", kind.element.name, kind.element_op, words, pairs=count <= 2)
        sources, targets = (
            [self._staging.ptr + at for _, at in places] for places in (reduction.sources, reduction.targets)
        )
        blocks = min(-(-reduction.nbytes // BLOCK_BYTES), gpu.multiprocessors)
        return kernels.load(gpu, variant).slices(blocks, [(reduction.nbytes, sources, targets)])

    def _copies(self, actions: Sequence[LocalCopy], is_beside: bool) -> Iterator[Step]:
        """Give the steps of some copies. Neighbours that have the same spaces at their ends may run in any order."""
        for (source, target), run in itertools.groupby(actions, lambda copy: (copy.source[0], copy.target[0])):
            unpack, on_gpu = target == OUT, list[_Piece]()
            for piece in self._pieces(_joined(run), unpack):
                if piece.view.on_gpu:
                    on_gpu.append(piece)
                else:
                    copy = schedule.Copy(piece.offset, piece.nbytes, self._staging.ptr + piece.at)
                    yield _on_cpu(functools.partial(copying.on_host, piece.view, copy, unpack))
            if on_gpu:
                is_of_host = STAGING in (source, target) and not self._on_devices
                yield self._gpu_copies(on_gpu, unpack, is_of_host, is_beside)

    def _pieces(self, actions: Iterable[LocalCopy], unpack: bool) -> Iterator[_Piece]:
        starts = self._starts
        for nbytes, source, target in actions:
            (space, offset), flat = (target, source) if unpack else (source, target)
            if space == WORK:
                work = contiguous_view(self._holder(WORK).memory.ptr + offset, (nbytes,), dtypes.BY_NAME["uint8"], True)
                yield _Piece(work, 0, nbytes, *flat)
                continue
            for index in range(bisect.bisect(starts, offset) - 1, bisect.bisect_left(starts, offset + nbytes)):
                view, start = self._parts[index].views[space], starts[index]
                assert view
                first, end = max(offset, start), min(offset + nbytes, start + view.nbytes)
                if first < end:
                    yield _Piece(view, first - start, end - first, flat[0], flat[1] + first - offset)

    def _gpu_copies(self, pieces: Sequence[_Piece], unpack: bool, is_of_host: bool, is_beside: bool) -> Step:
        resources = self._resources
        if not is_of_host:
            base = self._holder(pieces[0].space).memory.ptr
            return self._queued(pieces, unpack, base, False)
        if self._staging.device_ptr is None:
            # A copy to pageable memory would wait for the stream out of Ctrl-C's reach.
            return steps.chain([resources.finish, self._unpinned(pieces, unpack), resources.finish])
        step = self._queued(pieces, unpack, self._staging.device_ptr, True)
        if not is_beside:
            return step
        copy_stream = resources.copy_stream

        def copy_out(stream: int) -> None:
            """The CPU has waited for all that the caller's stream had to do with out."""
            resources.is_copying = True
            step(copy_stream)

        return copy_out

    def _queued(self, pieces: Sequence[_Piece], unpack: bool, base: int, is_pinned: bool) -> Step:
        tasks = [copying.task(view, schedule.Copy(offset, n, base + at), unpack) for view, offset, n, _, at in pieces]
        return copying.step(self._resources.node.need_gpu(), tasks, is_pinned and not self._by_kernel)

    def _unpinned(self, pieces: Sequence[_Piece], unpack: bool) -> Step:
        gpu, found = self._resources.node.need_gpu(), []
        for view, offset, nbytes, _, at in pieces:
            bounce = None if view.contiguous else self._resources.on_device(_BOUNCE, copying.BOUNCE_BYTES).memory
            found += copying.unpinned_copies(
                gpu, view, schedule.Copy(offset, nbytes, self._staging.ptr + at), unpack, bounce
            )
        return steps.chain(found)


def _joined(actions: Iterable[LocalCopy]) -> list[LocalCopy]:
    """Join copies that follow each other at both ends."""
    found: list[LocalCopy] = []
    for copy in actions:
        if found:
            nbytes, source, target = found[-1]
            if (source[1] + nbytes, target[1] + nbytes) == (copy.source[1], copy.target[1]):
                found[-1] = LocalCopy(nbytes + copy.nbytes, source, target)
                continue
        found.append(copy)
    return found


def _on_cpu(action: Callable[[], object]) -> Step:
    def step(stream: int) -> None:
        action()

    return step
