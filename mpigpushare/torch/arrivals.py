"""Arrivals: how many collectives each rank has called, so that a rank can tell whether one would keep it waiting.

On a shared GPU a collective is much cheaper on the caller's thread and stream than in the background. But there it
must wait on the CPU for every rank to call. So an asynchronous call goes there only if all ranks come in a moment.
"""

import numpy as np

from ..errors import TimeoutError
from ..group import Group
from ..node import waiting

PATIENCE = 0.02  # seconds: more than the ranks of a training step drift apart between two collectives


class Arrivals:
    def __init__(self, group: Group) -> None:
        """Collective. The Group must be on one node."""
        self._table = group.share(group.empty(group.size, "int64", memory="host"))
        self._counts, self._rank = np.asarray(self._table[0]).data, group.rank
        self._own = self._counts[group.rank] = 0
        self._missed = 0  # the last call to which some rank did not come in time
        group.barrier()

    def note(self) -> None:
        """Count a collective that this rank is about to call or start."""
        self._own = self._counts[self._rank] = self._own + 1

    def all_come(self) -> bool:
        """Say whether every rank has come to this rank's last call. A rank that is still late gets no more patience."""
        if min(self._counts) >= self._missed:
            try:
                waiting.until(lambda: min(self._counts) >= self._own, PATIENCE, str)
            except TimeoutError:
                self._missed = self._own
            else:
                return True
        return False
