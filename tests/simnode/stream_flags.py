"""stream_flags.cuh in NumPy: who executes a round, and how the ranks' streams are released."""

import time

import numpy as np

from . import addresses, locks
from .state import violation

GUARD, RELEASE, ARRIVE, FOLLOW, CLEAR = 4, 8, 16, 32, 128
DECIDING = GUARD | ARRIVE | FOLLOW
_DONE, _EVEN, _ODD, _STRIDE = 2, 1, 2, 16
_FINISHED, _VERDICT, _DRAWS = range(3)
_SKIP = 4
_MASK_BITS = 64


def on_own_gpu(access, address, count, what, alignment=4):
    words = access.words(address, count, write=True, alignment=alignment)
    if addresses.regions.find(address).gpu != access.gpu:
        violation(f"{access.what} has its {what} outside GPU {access.gpu}")
    return words


class Round:
    """One launch's part in a round."""

    def __init__(self, access, duties, sync, draws):
        abort, _, _, self.rank, self.size, flags, progress, counters, arrivals = sync
        self.gpu, self.duties, self.counters = access.gpu, duties, None
        if (duties & DECIDING).bit_count() > 1:
            raise violation("slices has more than one of the duties GUARD, ARRIVE and FOLLOW")
        if duties & CLEAR and not duties & ARRIVE:
            raise violation("slices has the duty CLEAR without ARRIVE")
        if duties & RELEASE and not duties & DECIDING:
            raise violation("slices has the duty RELEASE without GUARD, ARRIVE or FOLLOW, and would release nobody")
        if draws or duties & (DECIDING | RELEASE):
            self.counters = on_own_gpu(access, counters, 6, "counters")[:3]
        if duties & (GUARD | ARRIVE):
            self.abort = access.flags(abort, 1)
        if duties & ARRIVE or (duties & RELEASE and self.size):
            if not self.size or (duties & ARRIVE and not self.rank < self.size <= _MASK_BITS):
                raise violation(f"slices runs as rank {self.rank} of {self.size}")
            self.flags = access.flags(flags, (self.size - 1) * _STRIDE + 1, write=True)[::_STRIDE]
        if duties & ARRIVE:
            self.awaited = access.flags(flags + 4, (self.size - 1) * _STRIDE + 1, write=True)[::_STRIDE]
            self.arrivals = on_own_gpu(access, arrivals, 2, "mask of arrivals", alignment=8).view(np.uint64)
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
            verdict = self._arrive() if self.duties & ARRIVE else _DONE
            self.counters[_VERDICT] = _SKIP if aborted else verdict
        return self.counters[_VERDICT] != _SKIP

    def finish(self, tick):
        if (verdict := self.counters[_VERDICT]) != _SKIP:
            if self.size:
                self.flags[:] = verdict
            self.progress[0] = time.monotonic_ns() % (1 << 32) if self.size else tick
        self.counters[_VERDICT] = 0

    def _arrive(self):
        """Flip the rank's bit, and return the verdict."""
        own = 1 << self.rank
        with locks.exclusive(self.gpu):
            flag, awaited, before = int(self.flags[self.rank]), self.awaited.tolist(), int(self.arrivals[0])
            if self.duties & CLEAR:
                self.flags[self.rank] = 0
            self.arrivals[0] = mask = before ^ own
            self.awaited[self.rank] = bit = _EVEN if mask & own else _ODD
        if not self.abort[0]:  # after that the watchdog writes the flags
            if awaited[self.rank] and not flag & awaited[self.rank]:
                violation(f"rank {self.rank} arrives again before its flag has the last round's bit")
            elif before != sum(1 << rank for rank, word in enumerate(awaited) if word == _EVEN):
                violation(f"the mask of arrivals is {before:#b}, but the ranks last awaited {awaited}")
            elif flag & bit and not self.duties & CLEAR:
                violation(f"rank {self.rank} arrives with the round's bit in its flag, so its stream would not wait")
        return bit if mask == ((1 << self.size) - 1 if bit == _EVEN else 0) else _SKIP
