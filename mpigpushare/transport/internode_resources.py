"""What a Group's calls across nodes share: their staging, the memory in which GPUs work, and a stream."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ..algorithms.cluster import THROUGH_HOST, Site
from ..cuda import streams
from ..node import waiting
from ..node.membership import Membership
from ..node.mpi_bootstrap import MpiBootstrap
from ..sharing import array as arrays
from ..sharing import deferred
from ..sharing.array import SharedArray
from ..sharing.imports import Claim
from ..sharing.memory import DEVICE, Holder, Memory
from . import scratch
from .counters import Counters
from .reducer import HostArray

#: Runs a collective of the node's ranks. It takes the name, x, out, op, root, stream and counts.
NodeCall = Callable[[str, SharedArray, SharedArray, str | None, int | None, int, tuple[int, ...] | None], object]


class Resources:
    """Each is made when a call first needs it. `reducer_scratch` is a Reducer's."""

    def __init__(
        self, world: MpiBootstrap, node: Membership, counters: Counters, reducer_scratch: HostArray, on_node: NodeCall
    ) -> None:
        self.world, self.node, self.counters = world, node, counters
        self.reducer_scratch, self.on_node = reducer_scratch, on_node
        self._on_host: dict[tuple[str, int], tuple[Memory, Claim]] = {}
        self._on_device: dict[tuple[int, int], Holder] = {}
        self._mark = 0
        self.is_copying = False
        self._are_copies_done: Callable[[], bool] = lambda: False
        self._cleanup = deferred.Cleanup().follow(self, is_memory=False)

    def on_host(self, site: Site) -> Memory:
        """Return the staging that the node's ranks share, one for each layout. Collective on the node, at first."""
        if (layout := (site.route, site.window)) not in self._on_host:
            users = site.users() if site.route == THROUGH_HOST else ()
            self._on_host[layout] = scratch.host_memory(self.node, site.staging_bytes, None, "its staging", users)
        return self._on_host[layout][0]

    def on_device(self, use: int, nbytes: int) -> Holder:
        """Return memory of this rank's GPU, which is the same for every call that has this use for it."""
        if (use, nbytes) not in self._on_device:
            self._on_device[use, nbytes] = arrays.allocate(self.node, DEVICE, nbytes)
        return self._on_device[use, nbytes]

    @functools.cached_property
    def copy_stream(self) -> int:
        """The stream that copies out of a staging in host memory, while the caller's copies in."""
        stream = streams.create_stream(gpu := self.node.need_gpu())
        self._cleanup.callback(streams.destroy_stream, gpu, stream)
        self._are_copies_done = streams.idle_test(stream)
        return stream

    def mark(self, stream: int) -> None:
        """Note that a stream has work to do in the staging."""
        self._mark = self.counters.enter(stream).mark(stream)

    def settle(self) -> None:
        """Wait for the work that has been marked."""
        if mark := self._mark:
            self._wait(lambda: self.counters.has_passed(mark))
            self._mark = 0

    def finish(self, stream: int) -> None:
        self.mark(stream)
        self.settle()

    def finish_copies(self) -> None:
        if self.is_copying:
            self._wait(self._are_copies_done)
            self.is_copying = False

    def abandon(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.world.abandon(request, (self._on_host, self._on_device))

    def close(self) -> None:
        self._cleanup.close()

    def _wait(self, ready: Callable[[], bool]) -> None:
        control = self.node.control
        if not ready():
            waiting.until(ready, control.timeout, self._awaited, control.health.check)
        control.health.check()  # it may have been the watchdog that let the stream finish

    def _awaited(self) -> str:
        return f"rank {self.world.label} is waiting for its own stream"
