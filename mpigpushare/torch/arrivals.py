"""Arrivals: how many collectives each rank has come to, so that a rank can tell whether one would keep it waiting."""

import numpy as np

from ..errors import TimeoutError
from ..group import Group
from ..node import waiting

PATIENCE = 0.02  # seconds: more than the ranks of a training step drift apart between two collectives
_LEAST_PAUSE, _LONGEST_PAUSE = 4, 1024  # calls


class Arrivals:
    def __init__(self, group: Group) -> None:
        """Collective. The Group must be on one node."""
        self._table = group.share(group.empty(group.size, "int64", memory="host"))
        self._counts, self._rank = np.asarray(self._table[0]).data, group.rank
        self._own = self._counts[group.rank] = 0
        self._missed = 0  # the last call for which `all_come_as_a_rule` has waited in vain
        self._pause = 0
        group.barrier()

    def note(self) -> None:
        """Count a collective that this rank is about to make or start."""
        self._own = self._counts[self._rank] = self._own + 1

    def all_come(self) -> bool:
        """Say whether every rank comes to this rank's last call in a moment."""
        try:
            waiting.until(self._are_here, PATIENCE, str)
        except TimeoutError:
            return False
        return True

    def all_come_as_a_rule(self) -> bool:
        """Like `all_come`, for a caller that has better things to do than wait.

        After a wait in vain there is none until the late rank has come, nor for some calls: more each time.
        """
        if min(self._counts) < self._missed or self._own <= self._missed + self._pause:
            return self._are_here()
        if self.all_come():
            self._pause = max(self._pause - 1, 0)
            return True
        self._missed, self._pause = self._own, min(2 * self._pause + _LEAST_PAUSE, _LONGEST_PAUSE)
        return False

    def _are_here(self) -> bool:
        return min(self._counts) >= self._own
