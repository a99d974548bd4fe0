"""stream_flags.cuh in NumPy: who executes a round, and how the ranks' streams are released."""

import time

from . import addresses, locks
from .state import violation

GUARD, RELEASE, ARRIVE, FOLLOW = 4, 8, 16, 32
DECIDING = GUARD | ARRIVE | FOLLOW
_READY, _DONE, _STRIDE = 1, 2, 16
_FINISHED, _VERDICT, _DRAWS = range(3)
_EXECUTE, _SKIP = 1, 2


def _on_own_gpu(access, address, count, what):
    words = access.words(address, count, write=True)
    if addresses.regions.find(address).gpu != access.gpu:
        violation(f"slices has its {what} outside GPU {access.gpu}")
    return words


class Round:
    """One launch's part in a round."""

    def __init__(self, access, duties, sync, draws):
        abort, _, _, self.rank, self.size, flags, progress, counters, arrivals = sync
        self.gpu, self.duties, self.counters = access.gpu, duties, None
        if (duties & DECIDING).bit_count() > 1:
            raise violation("slices has more than one of the duties GUARD, ARRIVE and FOLLOW")
        if draws or duties & (DECIDING | RELEASE):
            self.counters = _on_own_gpu(access, counters, 3, "counters")
        if duties & (GUARD | ARRIVE):
            self.abort = access.flags(abort, 1)
        if duties & (ARRIVE | RELEASE):
            if not self.size or (duties & ARRIVE and self.rank >= self.size):
                raise violation(f"slices runs as rank {self.rank} of {self.size}")
            self.flags = access.flags(flags, (self.size - 1) * _STRIDE + 1, write=True)[::_STRIDE]
        if duties & ARRIVE:
            self.arrivals = _on_own_gpu(access, arrivals, 1, "count of arrivals")
        if duties & RELEASE:
            self.progress = access.flags(progress, 1, write=True)

    def begin(self):
        """Check that the launch before this one has left the counters as this one needs them."""
        if self.counters is None:
            return
        finished, verdict, draws = self.counters
        if finished or draws or (verdict and self.duties & (GUARD | ARRIVE)):
            violation(f"slices starts with counters that are not zero: {self.counters.tolist()}")
        if self.duties & FOLLOW and not verdict:
            violation("slices follows a launch that left no verdict, and would wait for ever")

    def executes(self):
        if not self.duties & FOLLOW:
            aborted = self.abort[0]
            chosen = not self.duties & ARRIVE or self._is_last_rank()
            self.counters[_VERDICT] = _EXECUTE if chosen and not aborted else _SKIP
        return self.counters[_VERDICT] == _EXECUTE

    def finish(self, executed):
        if executed:
            self.flags[:] = _DONE
            self.progress[0] = time.monotonic_ns() % (1 << 32)
        self.counters[_VERDICT] = 0

    def _is_last_rank(self):
        with locks.exclusive(self.gpu):
            again = self.flags[self.rank] == _READY
            self.flags[self.rank] = _READY
            before = int(self.arrivals[0])
            self.arrivals[0] = before + 1 if before < self.size - 1 else 0
            ready = int((self.flags == _READY).sum())
        if not self.abort[0]:  # after that the watchdog writes the flags
            if again:
                violation(f"rank {self.rank} arrives again before its flag is DONE")
            elif before >= ready:
                violation(f"the count of arrivals was not zero at the round's start: {before + 1} for {ready} ranks")
        return before == self.size - 1
