"""Filling a trial's input, and counting the wrong elements of its result.

It works on addresses, with copies alone: it is the same for every library and needs no kernel.
"""

from collections.abc import Iterable

import numpy as np

from . import reference
from .cases import MIB, Case
from .reference import Array, Stretch
from .rig import Rig, Trial

_WINDOW_BYTES = 2 * MIB  # small enough to be compared in cache


class Checker:
    def __init__(self, rig: Rig, *, pinned: bool = True) -> None:
        self._rig = rig
        pages, self._address = rig.cleanup.enter_context(rig.host_buffer(_WINDOW_BYTES, pinned=pinned))
        self._window = np.frombuffer(pages, np.uint8)

    def fill(self, case: Case, source: int, *, seed: int, any_order: bool) -> list[Array]:
        """Write this rank's input, and return every rank's pattern."""
        inputs = reference.patterns(case, seed, any_order=any_order)
        self._write(source, inputs[self._rig.rank].view(np.uint8), case.input_bytes)
        return inputs

    def count_wrong(self, case: Case, trial: Trial, *, any_order: bool) -> int:
        """Call once on new data, over a poisoned output. Return the wrong elements of all ranks."""
        rig = self._rig
        inputs = self.fill(case, trial.source, seed=1, any_order=any_order)
        stretches = reference.expected(case, inputs, rig.rank, rig.node_of) if case.receives(rig.rank) else []
        stride = case.count * case.itemsize
        if trial.target is not None and trial.target != trial.source:
            for index, stretch in enumerate(stretches):
                self._write(trial.target + index * stride, ~stretch.pattern.view(np.uint8), stride)
        rig.comm.Barrier()
        result = rig.together(trial.call)
        start = rig.library.address(result) if trial.target is None and stretches else trial.target or 0
        return self.count_differences((start + index * stride, stretch) for index, stretch in enumerate(stretches))

    def count_differences(self, expected: Iterable[tuple[int, Stretch]]) -> int:
        """Return how many elements of all ranks differ from the stretches that must lie at some addresses."""

        def count() -> int:
            self._rig.wait()
            return sum(self._compare(address, stretch) for address, stretch in expected)

        return int(self._rig.comm.allreduce(self._rig.together(count)))

    def _write(self, address: int, pattern: Array, nbytes: int) -> None:
        """Upload the pattern once, and double it where it lies."""
        done = min(len(pattern), nbytes)
        self._window[:done] = pattern[:done]
        self._rig.copier(address, self._address, done)()
        while done < nbytes:
            more = min(done, nbytes - done)
            self._rig.copier(address + done, address, more)()
            done += more
        self._rig.wait()

    def _compare(self, address: int, stretch: Stretch) -> int:
        itemsize = stretch.pattern.itemsize
        word = np.dtype(f"u{min(itemsize, 8)}")
        nbytes, wrong = stretch.length * itemsize, 0
        periods = min(_WINDOW_BYTES // stretch.pattern.nbytes, nbytes // stretch.pattern.nbytes + 1)
        wanted = np.tile(stretch.pattern.view(np.uint8), periods)
        for start in range(0, nbytes, len(wanted)):
            length = min(len(wanted), nbytes - start)
            self._rig.copier(self._address, address + start, length)()
            self._rig.wait()
            differs = self._window[:length].view(word) != wanted[:length].view(word)
            if differs.any():
                wrong += int(differs.reshape(-1, itemsize // word.itemsize).any(axis=1).sum())
        return wrong
