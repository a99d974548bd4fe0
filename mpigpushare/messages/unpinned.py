"""The copies of a message that the CPU makes or waits for: of host arrays, and where the driver will not pin memory."""

from collections.abc import Sequence

import numpy as np

from ..algorithms.schedule import Copy
from ..arrays.operand import Operand
from ..cuda import steps, streams
from ..cuda.steps import Step
from ..node.membership import Membership
from ..settings import log
from ..sharing import host, legacy
from ..sharing.memory import Memory
from ..transport import copying
from ..transport.counters import Counters


class Unpinned:
    def __init__(self, membership: Membership, counters: Counters) -> None:
        self._membership, self._counters = membership, counters
        self._bounce: Memory | None = None
        self._has_warned = False

    def address(self, memory: Memory) -> int:
        """Return where queued copies find some memory, pinning it if need be; 0 if they cannot use it."""
        if memory.device_ptr is None and not memory.refusal:
            host.pin(memory, self._membership.need_gpu())
        if memory.device_ptr and self._counters.address:
            return memory.device_ptr
        if not self._has_warned:
            self._has_warned = True
            why = memory.refusal or "the driver refused to pin their counters; check the limit on locked memory"
            log.warning("messages of rank %s wait for the GPU, which is slower: %s", self._membership.world.label, why)
        return 0

    def copy(self, array: Operand, run: Copy, on_gpu: bool, unpack: bool) -> None:
        """Copy a run of an array to its staging, or with `unpack` from there, and wait for that.

        Nothing may be at work on either. The staging is `on_gpu` only if it is unpacked.
        """
        if array.on_gpu:
            gpu = self._membership.need_gpu()
            if array.layout:
                self._bounce = self._bounce or legacy.allocate(gpu, copying.BOUNCE_BYTES)
            self.run(copying.unpinned_copies(gpu, array.view, run, unpack, self._bounce))
        elif on_gpu and not array.layout:
            self.run([steps.copy(array.ptr + run.offset, run.staging, run.nbytes)])
        elif on_gpu:
            fetched = np.empty(run.nbytes, np.uint8)
            self.run([steps.copy(fetched.ctypes.data, run.staging, run.nbytes)])
            copying.on_host(array.view, run._replace(staging=fetched.ctypes.data), unpack)
        elif array.layout:
            copying.on_host(array.view, run, unpack)
        else:
            copying.flat_on_host(array.ptr, run, unpack)

    def run(self, queued: Sequence[Step]) -> None:
        if not self._counters.is_prepared:
            self._counters.prepare()
        with (gpu := self._counters.gpu).current():
            steps.chain(queued)(stream := self._counters.messages_stream)
        streams.synchronize(gpu, stream)

    def trim(self) -> None:
        self._bounce = None
