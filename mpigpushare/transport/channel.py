"""The flags and scratch through which work that waits ahead meets, and the watchdog's view of them.

Each plan has a channel of its own, and a Group's ordinary calls that wait in kernels share one.
"""

import time
from collections.abc import Hashable, Sequence

import numpy as np

from ..algorithms.choice import LAST_TO_ARRIVE, THREADS, Placement
from ..arrays.view import ndarray_at
from ..kernels import DONE, FLAG_BYTES, READY, Sync
from ..node.membership import Membership
from ..node.segment import round_up
from ..sharing import legacy
from ..sharing.imports import Claim
from ..sharing.memory import Memory
from . import scratch
from .abort import Abort

FIRST_EPOCH = 0
_LINE = 128
_STALL_UNIT = 2**20 / 1e9  # seconds


class Channel:
    """Making one is collective.

    Stream flags lie in rows of one for each rank: a row for each parity of a round and each executor, and a last
    one for whoever arrives last.
    """

    def __init__(self, membership: Membership, placement: Placement, packet_blocks: int) -> None:
        self._membership, self._gpu = membership, membership.need_gpu()
        self.rank, self.size = membership.control.rank, membership.control.size
        self.packet_capacity = packet_blocks * THREADS
        self._stalled_since = 0.0
        self._stall_seen = -1.0
        barrier_bytes = round_up(4 * self.size * placement.blocks, _LINE) if placement.in_kernel else 0
        self._lay_out_gpu_memory(placement, barrier_bytes, self._lay_out_host_memory(placement, barrier_bytes))
        membership.control.health.queues.append(self)

    def close(self) -> None:
        """Stop being watched. This rank's work on the channel must have finished."""
        self._membership.control.health.unwatch(self)

    def flag(self, row: int, rank: int) -> int:
        """Return a stream flag's address on the GPU."""
        return self._flags_at + (row * self.size + rank) * FLAG_BYTES

    def sync(self, row: int) -> bytes:
        """Return what a kernel needs in order to release a row of flags."""
        return self._sync._replace(flags=self.flag(row, 0)).pack()

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        if self._stalled.any():  # a kernel that waits keeps writing for how long it has
            stalled, now = self._stalled.copy(), time.monotonic()
            self._stalled[:] = 0
            if now - int(stalled.max()) * _STALL_UNIT > self._stall_seen:  # it began after the last one was seen
                self._stalled_since = now
            self._stall_seen = now
            return self._stalled_since, np.flatnonzero(stalled).tolist()
        ready, awaited = self.flags[:-1] == READY, self._awaited.copy()
        rows = np.flatnonzero(ready[:, self.rank])
        late = np.flatnonzero((~ready[rows]).any(axis=0)).tolist() or (rows % self.size).tolist()
        if awaited[self.rank] & ~self.flags[-1, self.rank]:
            late += np.flatnonzero(awaited != awaited[self.rank]).tolist() or range(self.size)
        late = sorted(set(late) - {self.rank})  # if all are ready, it is the executor that is late
        return (self._progress.tobytes(), late) if late else None

    def release(self) -> bool:
        if not self._abort.set():
            return True
        was_waiting = (self.flags[:-1] == READY).any() or (self._awaited & ~self.flags[-1]).any() or self._stalled.any()
        self._stalled[:] = 0
        self.flags[:] = READY | DONE  # each wait tests one of the bits
        return bool(was_waiting)

    def _lay_out_host_memory(self, placement: Placement, barrier_bytes: int) -> Sync:
        """It has the abort word, each rank's progress, who is stalled on whom, each rank's count of phases, the
        stream flags, and perhaps the kernels' barriers. Return what a kernel needs to know of those.
        """
        rank, size = self.rank, self.size
        progress_at, stalled_at = _LINE, _LINE * (1 + size)
        counts_at = stalled_at + round_up(4 * size * size, _LINE)
        flags_at = counts_at + _LINE * size
        barriers_at = flags_at + (2 * size + 1) * size * FLAG_BYTES
        nbytes = barriers_at + (0 if placement.device_flags else size * barrier_bytes)
        page, self._page_claim = scratch.host_memory(self._membership, nbytes, self._gpu, "its flags")
        words, base = ndarray_at(page.ptr, (nbytes // 4,), np.dtype("u4"), keep=self._page_claim), page.kernel_address()
        self._abort, self._progress = Abort(words), words[progress_at // 4 : stalled_at // 4 : _LINE // 4]
        self._stalled = words[stalled_at // 4 + rank * size :][:size]
        self.counts = words[counts_at // 4 : flags_at // 4].view(np.uint64)[:: _LINE // 8].data
        self.flags = words[flags_at // 4 : barriers_at // 4 : FLAG_BYTES // 4].reshape(-1, size)
        self._awaited = words[flags_at // 4 + 1 : barriers_at // 4 : FLAG_BYTES // 4][-size:]  # beside the last row
        self._flags_at = base + flags_at
        self.barriers = [base + barriers_at + each * barrier_bytes for each in range(size)]
        if rank == 0:
            words[barriers_at // 4 :] = FIRST_EPOCH
        stalled, progress = base + stalled_at + 4 * rank * size, base + progress_at + rank * _LINE
        return Sync(base, stalled, 0, rank, size, 0, progress)

    def _lay_out_gpu_memory(self, placement: Placement, barrier_bytes: int, on_host: Sync) -> None:
        """It has a line of counters for each rank and one for arrivals; then, for kernels that wait, the blocks' states
        for each kernel, and what peers write: barriers and packets.
        """
        rank, size, membership = self.rank, self.size, self._membership
        states_at = _LINE * (size + 1)
        state_bytes = round_up(8 * placement.blocks, _LINE) if placement.in_kernel else 0
        shared_at = states_at + 2 * state_bytes
        content = np.full((shared_at + barrier_bytes + 64 * size * self.packet_capacity) // 4, FIRST_EPOCH, np.uint32)
        content[: states_at // 4] = content[1 : shared_at // 4 : 2] = 0
        maps_peers = placement.in_kernel and placement.device_flags
        owner = 0 if placement.waiting == LAST_TO_ARRIVE else rank
        is_used = placement.in_kernel or rank in placement.executor_of
        addresses: dict[int, int] = {}

        def attach(claims: dict[int, Claim]) -> None:
            for each in range(size) if maps_peers else ([owner] if is_used else []):
                addresses[each] = claims[each].map(self._gpu).ptr

        self._scratch_claims = scratch.share(
            membership, lambda: self._upload(content) if is_used and owner == rank else None, attach, "its scratch"
        )
        own = addresses.get(owner, 0)
        self._sync = on_host._replace(counters=own + rank * _LINE, arrivals=own + size * _LINE)
        waits = self._sync._replace(state=own + states_at)
        self.barrier_sync, self.packets_sync = waits.pack(), waits._replace(state=own + states_at + state_bytes).pack()
        self.packets = [address + shared_at + barrier_bytes for address in addresses.values()]
        if maps_peers:
            self.barriers = [address + shared_at for address in addresses.values()]

    def _upload(self, content: np.typing.NDArray[np.uint32]) -> Memory:
        memory = legacy.allocate(self._gpu, content.nbytes)
        scratch.upload(self._membership, memory.ptr, content.tobytes())
        return memory
