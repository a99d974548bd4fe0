"""The flags, scratch and staging through which calls on GPUs meet. Eager calls share one; each plan has its own.

Where ranks wait on their streams, each pair of an executor and a rank has a baton, a word in host memory:
  1. The rank's stream writes GIVEN when its arrays are ready.
  2. The executor's stream waits for GIVEN, and its kernel writes RETURNED when it is done.
  3. The rank's stream waits for RETURNED.
The values are constants, so the operations can be replayed from a graph. Each wait tests one bit, so the
watchdog can end all of them by setting both. There are two sets, for rounds of either parity.
"""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from ..arrays.view import ndarray_at
from ..cuda import steps, streams
from ..cuda.steps import WordOperation
from ..kernels import BATON_BYTES, BATON_GIVEN, BATON_RETURNED, THREADS, Batons, Peers
from ..node.membership import Membership
from ..node.segment import fence, round_up
from ..sharing import legacy
from ..sharing.imports import Claim
from ..sharing.memory import Memory
from . import commons
from .choice import Placement

FIRST_EPOCH = 0
# Of each half of a rank's staging:
DEVICE_STAGING_BYTES = 32 << 20
HOST_ROUTE_STAGING_BYTES = 8 << 20
SMALL_STAGING_BYTES = 2 << 20

_LINE = 128
_FORCED = BATON_GIVEN | BATON_RETURNED


class Channel:
    """Making one is collective, and so is `provide_staging`."""

    def __init__(self, membership: Membership, placement: Placement, packet_blocks: int) -> None:
        self._membership, self._gpu, self._placement = membership, membership.need_gpu(), placement
        self._rank, self._size = rank, size = membership.control.rank, membership.control.size
        self.packet_capacity = packet_blocks * THREADS
        self._fences = 0
        self._device_staging: dict[int, Claim] = {}
        self._pinned_staging: tuple[Memory, Claim] | None = None
        flag_bytes = round_up(4 * size * placement.blocks, _LINE) if placement.in_kernel else 0

        # In host memory: the abort word, each rank's progress, who is stalled on whom, whose stream is busy,
        # batons, and perhaps flags.
        progress_at, stalled_at = _LINE, _LINE * (1 + size)
        busy_at = stalled_at + round_up(4 * size * size, _LINE)
        batons_at = busy_at + round_up(size, _LINE)
        flags_at = batons_at + 2 * size * size * BATON_BYTES
        nbytes = flags_at + (0 if placement.device_flags else size * flag_bytes)
        page, self._page_claim = commons.host_memory(membership, nbytes, self._gpu, "its flags")
        words, base = (
            ndarray_at(page.ptr, (nbytes // 4,), np.dtype(np.uint32), keep=self._page_claim),
            page.kernel_address(),
        )
        self._abort, self._progress = words[:1], words[progress_at // 4 : stalled_at // 4 : _LINE // 4]
        self._stalled = words[stalled_at // 4 + rank * size :][:size]
        self.busy = words.view(np.uint8)[busy_at:][:size].data
        self._batons = words[batons_at // 4 : flags_at // 4 : BATON_BYTES // 4].reshape(2, size, size)
        self._batons_at, self._progress_at = base + batons_at, base + progress_at + rank * _LINE
        if rank == 0:
            words[flags_at // 4 :] = FIRST_EPOCH

        # On each GPU: counters, the blocks' states for each kernel, then what peers write: flags and packets.
        state_bytes = round_up(8 * placement.blocks, _LINE)
        shared_at = _LINE + 2 * state_bytes
        scratch_bytes = shared_at + flag_bytes + 2 * size * 32 * self.packet_capacity
        maps_peers = placement.in_kernel and placement.device_flags

        def make() -> Memory:
            memory = legacy.allocate(self._gpu, scratch_bytes)
            content = np.full(scratch_bytes // 4, FIRST_EPOCH, np.uint32)
            content[: _LINE // 4] = content[1 : shared_at // 4 : 2] = 0
            with streams.private_stream(self._gpu) as stream:
                steps.copy(memory.ptr, content.ctypes.data, scratch_bytes)(stream)
                streams.synchronize(self._gpu, stream)
            return memory

        def attach(claims: dict[int, Claim]) -> None:
            for owner in range(size) if maps_peers else [rank]:
                scratch[owner] = claims[owner].map(self._gpu).ptr

        scratch: dict[int, int] = {}
        self._scratch_claims = commons.pool(membership, make, attach, "its scratch")
        self._counters = own = scratch[rank]
        #: The first rank's counters, for grids that share their tiles.
        self.common_counters = Batons(counters=scratch.get(0, 0))
        self.slices_peers = Peers(base, base + stalled_at + 4 * rank * size, own + _LINE, rank, size)
        self.packets_peers = self.slices_peers._replace(state=own + _LINE + state_bytes)
        self.packets = [address + shared_at + flag_bytes for address in scratch.values()]
        self.flags = [address + shared_at for address in scratch.values()]
        if not maps_peers:
            self.flags = [base + flags_at + owner * flag_bytes for owner in range(size)]
        membership.control.health.queues.append(self)

    def close(self) -> None:
        """Call this once this rank's work on the channel has finished."""
        if self in self._membership.control.health.queues:
            self._membership.control.health.queues.remove(self)

    def half(self, pinned: bool) -> int:
        if not pinned:
            return DEVICE_STAGING_BYTES
        return SMALL_STAGING_BYTES if self._placement.mapped else HOST_ROUTE_STAGING_BYTES

    def provide_staging(self, pinned: bool, ranks: Collection[int], nbytes: int) -> None:
        """Collective. See that these ranks have staging; `nbytes` must be the same at every call."""
        if pinned and ranks and not self._pinned_staging:
            self._pinned_staging = commons.host_memory(self._membership, self._size * nbytes, self._gpu, "its staging")
        elif not pinned and (missing := set(ranks) - set(self._device_staging)):
            self._device_staging |= commons.pool(
                self._membership,
                lambda: legacy.allocate(self._gpu, nbytes) if self._rank in missing else None,
                lambda claims: None,
                "its staging",
            )

    def staging_address(self, pinned: bool, rank: int, nbytes: int) -> int:
        if pinned:
            assert self._pinned_staging
            return self._pinned_staging[0].kernel_address() + rank * nbytes
        return self._device_staging[rank].map(self._gpu).ptr

    def drop_staging(self) -> None:
        self._device_staging, self._pinned_staging = {}, None

    def give(self, parity: int, executors: Sequence[int]) -> list[WordOperation]:
        """An executor gives itself a baton too. That write tells the watchdog that it is waiting, and keeps
        its waits behind its last kernel, which returned the batons."""
        return [steps.write(self._baton(parity, executor, self._rank), BATON_GIVEN) for executor in executors]

    def take(self, parity: int) -> list[WordOperation]:
        return [
            steps.wait_for_bit(self._baton(parity, self._rank, r), BATON_GIVEN) for r in self._others(range(self._size))
        ]

    def await_return(self, parity: int, executors: Sequence[int]) -> list[WordOperation]:
        return [steps.wait_for_bit(self._baton(parity, e, self._rank), BATON_RETURNED) for e in self._others(executors)]

    def batons(self, parity: int) -> Batons:
        return Batons(self._baton(parity, self._rank, 0), self._progress_at, self._counters)

    def words(self, executors: Sequence[int]) -> tuple[list[memoryview], memoryview | None, list[memoryview]]:
        """Return the first parity's batons for the CPU: those that this rank gives, takes and awaits."""
        rank, batons = self._rank, self._batons[0]
        own = {executor: batons[executor, rank : rank + 1].data for executor in executors}
        taken = batons[rank].data if rank in executors else None
        return list(own.values()), taken, [own[executor] for executor in self._others(executors)]

    def fence(self) -> steps.Step:
        """A round with no kernel, which costs no context switch."""
        operations = self.give(0, [0]) + self.await_return(0, [0])
        if self._rank == 0:
            operations += self.take(0)
            operations += [steps.write(self._baton(0, 0, rank), BATON_RETURNED) for rank in range(self._size)]
        submit = steps.batch(operations)

        def step(stream: int) -> None:
            self._fences += 1  # the watchdog's sign of progress
            submit(stream)

        return step

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        if self._stalled.any():  # a kernel that waits keeps writing these
            stalled = self._stalled.copy()
            self._stalled[:] = 0
            return int(stalled.max()), np.flatnonzero(stalled).tolist()
        given = self._batons == BATON_GIVEN
        late = np.flatnonzero((~given[given[:, :, self._rank]]).any(axis=0)).tolist()
        # An executor that holds every baton and does not run is late too.
        late = late or self._others(np.flatnonzero(given[:, :, self._rank].any(axis=0)).tolist())
        return ((self._progress.tobytes(), self._fences), late) if late else None

    def release(self) -> bool:
        self._abort[0] = 1
        fence()  # a kernel behind a forced wait must find the abort word set
        waiting = bool((self._batons == BATON_GIVEN).any() or self._stalled.any())
        self._stalled[:] = 0
        self._batons[:] = _FORCED
        return waiting

    def _baton(self, parity: int, executor: int, rank: int) -> int:
        return self._batons_at + ((parity * self._size + executor) * self._size + rank) * BATON_BYTES

    def _others(self, ranks: Sequence[int]) -> list[int]:
        return [rank for rank in ranks if rank != self._rank]
