"""Calls across nodes: records travel by the bootstrap, and data by MPI, in the rounds of algorithms/internode.py.

Rounds overlap. While MPI collects one, the caller's stream loads the next, MPI delivers the one before, and a stream
of our own copies that out. No stream waits for MPI: the CPU queues a copy only when its data is there.

A round's slot in the staging is free again four rounds later. A rank lets its copies out of one round finish before
it meets the others to unload the next. Those of the last round go on the caller's stream, and it lets them finish
before it meets the others for the next call.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..algorithms import internode
from ..algorithms.choice import PINNED_STAGING_BYTES
from ..algorithms.cluster import (
    ON_CPUS,
    ON_DEVICES,
    THROUGH_HOST,
    Action,
    Cluster,
    ClusterRound,
    LocalCopy,
    OnNode,
    Site,
)
from ..algorithms.moves import OUT, Counts, Kind, X, largest_array
from ..algorithms.schedule import ON_GPU, ON_HOST
from ..cuda import streams
from ..errors import CudaError
from ..node import cuda_aware
from ..node.membership import Membership
from ..node.mpi_bootstrap import MpiBootstrap
from ..node.topology import Member
from .counters import Counters
from .cpu import CpuTransport
from .internode_resources import NodeCall, Resources
from .internode_steps import Binder, Bound
from .parts import Part

#: The scale of a round. On two hosts on loopback, with one H100 under MPS, 16 MiB take 5.4 ms, against 6.5 with half
#: and 5.9 with twice that.
WINDOW_BYTES = 1 << 20
_SMALL_UNDER_MPS_BYTES = 256 << 10  # the CPUs reduce it, and kernels copy it sooner than memcpys do
_MOST_NODES_ON_DEVICES = 256  # the addresses of a reduction must fit in a kernel's argument
_MOST_REHEARSED = 4096


class InternodeTransport:
    def __init__(
        self, membership: Membership, node: Membership, counters: Counters, cpu: CpuTransport, on_node: NodeCall
    ) -> None:
        assert isinstance(membership.world, MpiBootstrap)
        self._world, self._ranks, self._control = membership.world, membership.ranks, node.control
        self._new_resources = functools.partial(Resources, membership.world, node, counters, cpu.scratch, on_node)
        self._resources = self._new_resources()
        self.cluster = Cluster([member.node for member in membership.members])
        self._most_on_cpus = _most_reduced_on_cpus(node.members)
        self._is_under_mps = all(member.mps for member in node.members)
        self._takes_pointers: bool | None = None  # whether every rank's MPI does
        self._sites: dict[tuple[str, bool], Site] = {}
        self._rehearsed: set[int] = set()
        self._ended_at = -1  # the control page's step

    def run(self, kind: Kind, parts: Sequence[Part], counts: Counts | None, access: int, stream: int) -> str:
        """Carry out this rank's work, and return its route. `access` has the bits of all ranks' arrays."""
        world, control, health = self._world, self._control, self._control.health
        if not (nbytes := largest_array(kind.pattern, world.size, sum([part.nbytes for part in parts]), counts)):
            return "nothing to move"
        is_large = nbytes > PINNED_STAGING_BYTES and not access & ON_HOST
        route = self._route(kind, parts, access, nbytes)
        if not (site := self._sites.get((route, is_large))):
            site = self._sites[route, is_large] = Site(self.cluster, world.rank, route, WINDOW_BYTES, is_large)
        by_kernel = self._is_under_mps and nbytes <= _SMALL_UNDER_MPS_BYTES
        call = _Call(self._resources, site, kind, parts, counts, by_kernel)
        # Calls that are alike in these need the same memory and kernels, on every node.
        likeness = hash(
            (kind.digest, (nbytes - 1).bit_length(), *{tuple(side) for part in parts for side in part.accesses})
        )

        def rehearse() -> None:
            try:
                call.rehearse(stream)
            except BaseException as error:
                health.report(error)  # neighbours may be waiting for this rank on the control page
                raise

        if control.steps == self._ended_at:  # an earlier part of a list, which a neighbour may still be copying out
            self.settle()
            control.exchange()
        with np.errstate(all="ignore"):
            if likeness not in self._rehearsed:  # setting up can fail on one node, before anything is written
                world.confirm(rehearse, f"prepare the {kind.name}")
                self._rehearsed = (self._rehearsed if len(self._rehearsed) < _MOST_REHEARSED else set()) | {likeness}
            try:
                call.run(stream)
            except Exception as error:  # even if this node's ranks agree on it, the other nodes' do not
                health.abandon(error)
                raise
        self._ended_at = control.steps
        return route if access & ON_GPU else "MPI"

    def settle(self) -> None:
        """Wait until this rank's GPU is done with the staging."""
        self._resources.settle()

    def trim(self) -> None:
        self.settle()
        self._resources.close()
        self._resources = self._new_resources()
        self._takes_pointers, self._sites, self._rehearsed = None, {}, set()

    def _route(self, kind: Kind, parts: Sequence[Part], access: int, nbytes: int) -> str:
        """Return this node's route. Collective, at the first call on GPU arrays alone."""
        if access & ON_HOST:
            is_here = any(side[rank] & ON_HOST for part in parts for side in part.accesses for rank in self._ranks)
            return ON_CPUS if is_here else THROUGH_HOST
        if self._takes_pointers is None:
            self._takes_pointers = all(self._world.confirm(cuda_aware.is_on, "ask MPI about CUDA"))
        # The kernels cannot weigh an average's terms.
        can_reduce = kind.element_op != "avg" and len(self.cluster.weights) <= _MOST_NODES_ON_DEVICES
        if self._takes_pointers and (can_reduce or not kind.element_op):
            return ON_DEVICES
        is_cheap = nbytes <= self._most_on_cpus and not kind.element.is_half  # which NumPy is slow to reduce
        return ON_CPUS if kind.element_op and is_cheap else THROUGH_HOST


def _most_reduced_on_cpus(neighbours: Sequence[Member]) -> int:
    """Return up to how many bytes the CPUs reduce a node's GPU arrays, whose reduction goes to the host in any case.

    Where ranks share a GPU, that should cost less than another meeting of their streams, with its context switches.
    """
    gpus = [member.device.uuid for member in neighbours if member.device]
    if len(set(gpus)) == len(gpus):
        return 0
    return _SMALL_UNDER_MPS_BYTES if all(member.mps for member in neighbours) else PINNED_STAGING_BYTES


class _Call:
    """One rank's part in moving an array, or those of a list as one."""

    def __init__(
        self,
        resources: Resources,
        site: Site,
        kind: Kind,
        parts: Sequence[Part],
        counts: Counts | None,
        by_kernel: bool,
    ) -> None:
        self._resources, self._site, self._kind, self._counts = resources, site, kind, counts
        self._new_binder = functools.partial(Binder, resources, site, kind, parts, by_kernel)
        self._on_gpu = any(view and view.on_gpu for part in parts for view in part.views)
        self._reaches_x = bool(len(parts) == 1 and (x := parts[0].views[X]) and not x.on_gpu and x.plain)
        self._what = f"exchange the data of the {kind.name}"

    def rehearse(self, stream: int) -> None:
        """Set up what the first rounds need, and run those of their steps that write and send nothing."""
        binder = self._new_binder()
        for each, is_last in list(itertools.islice(self._planned(binder), 2)):
            binder.step(each.load)
            binder.bound(each, is_last)
            for is_harmless, actions in itertools.groupby((*each.load, *each.unload), _is_harmless):
                if is_harmless:
                    binder.step(list(actions))(stream)
        if self._on_gpu:
            self._resources.finish(stream)

    def run(self, stream: int) -> None:
        binder, collecting, delivering = self._new_binder(), list[Any](), list[Any]()
        try:
            self._overlap(self._loaded(binder, stream), collecting, delivering, stream)
        except BaseException:
            self._resources.abandon([*collecting, *delivering])
            if self._resources.is_copying:
                with contextlib.suppress(CudaError):  # the program may free out once its own stream is past here
                    streams.order(self._resources.node.need_gpu(), self._resources.copy_stream, stream)
            raise

    def _overlap(self, rounds: Iterator[Bound], collecting: list[Any], delivering: list[Any], stream: int) -> None:
        resources, what, on_gpu = self._resources, self._what, self._on_gpu
        complete, earlier = resources.world.complete_all, None
        if not (this := next(rounds, None)):
            return
        while this:
            resources.settle()
            this.ready(stream)
            this.collect(collecting)
            following = next(rounds, None)
            if earlier:
                complete(delivering, what)
                resources.finish_copies()
                earlier.unload(stream)
            complete(collecting, what)
            this.reduction(stream)
            this.deliver(delivering)
            if following and on_gpu:
                resources.mark(stream)
            earlier, this = this, following
        assert earlier
        complete(delivering, what)
        resources.finish_copies()
        earlier.unload(stream)
        if on_gpu:
            resources.mark(stream)

    def _loaded(self, binder: Binder, stream: int) -> Iterator[Bound]:
        """Begin to load each round, and meanwhile make the rest of it ready."""
        for number, (each, is_last) in enumerate(self._planned(binder)):
            binder.step(each.load)(stream)
            if self._on_gpu and not number:
                self._resources.mark(stream)
            yield binder.bound(each, is_last)

    def _planned(self, binder: Binder) -> Iterator[tuple[ClusterRound, bool]]:
        """Give each round, and whether it is the last."""
        rounds = internode.rounds(self._site, self._kind, binder.nbytes, self._counts, self._reaches_x)
        for this, following in itertools.pairwise(itertools.chain(rounds, [None])):
            assert this
            yield this, following is None


def _is_harmless(action: Action) -> bool:
    return type(action) is OnNode or (type(action) is LocalCopy and action.target[0] != OUT)
