"""Copying the data of messages between arrays and the places where peers find it."""

from collections.abc import Sequence

import numpy as np

from ..algorithms.schedule import Copy
from ..arrays.view import View
from ..cuda import steps, streams
from ..cuda.steps import Step
from ..kernels import copies
from ..node.membership import Membership
from ..settings import log
from ..sharing import host, legacy
from ..sharing.memory import Memory
from . import packing
from .clocks import BACKGROUND, FOREGROUND, Clocks

_CONTIGUOUS = len(copies.task(0, 0, 0))


class Mover:
    def __init__(self, membership: Membership, clocks: Clocks) -> None:
        self._membership, self._clocks = membership, clocks
        self._bounce: Memory | None = None
        self._has_warned = False

    def address(self, memory: Memory) -> int:
        """Return where queued copies find some memory, pinning it if need be; 0 if they cannot use it."""
        if memory.device_ptr is None and not memory.refusal:
            host.pin(memory, self._membership.need_gpu())
        if memory.device_ptr and self._clocks.address:
            return memory.device_ptr
        if not self._has_warned:
            self._has_warned = True
            why = memory.refusal or "the driver refused to pin their flags; check the limit on locked memory"
            log.warning("messages of rank %s wait for the GPU, which is slower: %s", self._membership.world.label, why)
        return 0

    def queue(self, tasks: Sequence[copies.Task], all_over_pcie: bool, stream: int | None) -> int:
        """Queue copies, without a stream in the background, and return the mark of their end.

        A few to or from host memory are left to the copy engines, which need no context switch.
        """
        clocks, clock = self._clocks, FOREGROUND
        if stream is None:
            stream, clock = clocks.background, BACKGROUND
        if all_over_pcie and len(tasks) <= packing.MOST_PINNED_MEMCPYS and max(map(len, tasks)) == _CONTIGUOUS:
            for nbytes, _, source, target in tasks:
                steps.copy(target, source, nbytes)(stream)
            return clocks.tick(stream, clock)
        return clocks.launch(tasks, stream, clock)

    def copy_now(self, view: View, run: Copy, on_gpu: bool, unpack: bool) -> None:
        """Copy a run of an array to its staging, or with `unpack` from there, and wait for that.

        Nothing may be at work on either. The staging is `on_gpu` only if it is unpacked to a host array.
        """
        if view.on_gpu:
            gpu = self._membership.need_gpu()
            if not view.contiguous:
                self._bounce = self._bounce or legacy.allocate(gpu, packing.BOUNCE_BYTES)
            self.run_now(packing.unpinned_copies(gpu, view, run, unpack, self._bounce))
        elif on_gpu and view.contiguous:
            self.run_now([steps.copy(view.ptr + run.offset, run.staging, run.nbytes)])
        else:
            if on_gpu:
                fetched = np.empty(run.nbytes, np.uint8)
                self.run_now([steps.copy(fetched.ctypes.data, run.staging, run.nbytes)])
                run = run._replace(staging=fetched.ctypes.data)
            for action in packing.host_copies(view, run, unpack):
                action()

    def run_now(self, queued: Sequence[Step]) -> None:
        gpu, stream = self._membership.need_gpu(), self._clocks.background
        with gpu.current():
            steps.chain(queued)(stream)
        streams.synchronize(gpu, stream)

    def trim(self) -> None:
        self._bounce = None
