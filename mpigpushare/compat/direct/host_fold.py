"""A floating-point reduction that has no Group, done by messages so that its bits are those of a Group.

MPI's own would combine the ranks in an order of its choice. Here each rank that has a result gets the others' parts of
it, and folds them in rank order. A large array is cut into slices instead: each rank folds one, and sends it on.
"""

import collections
import functools
import itertools

import numpy as np
from mpi4py import MPI

from ...arrays.dtypes import DType
from ...transport.reducer import CHUNK_BYTES, Array, Reducer
from .. import staging
from ..original import Function, Original
from ..staging import Staging
from . import host, operations
from .channel import Channel
from .operations import Operation, lock

#: From here on, a second round of messages costs less than a whole array from every rank.
SLICED_BYTES = 64 << 10
_isend, _irecv = (Original(MPI.Comm, name).function for name in ("Isend", "Irecv"))
_test_all = functools.partial(Original(MPI.Request, "Testall").function, MPI.Request)
_scratch = np.empty(2 * CHUNK_BYTES, np.uint8)

#: By the tag of their parts, those that have yet to fold. They do so in order, since their slices have one tag too.
_unfolded: dict[int, collections.deque["HostFold"]] = {}


class HostFold(Operation):
    def __init__(
        self,
        channel: Channel,
        number: int,
        collective: str,
        x: Array,
        out: Array | None,
        arithmetic: tuple[DType, str],
        root: int,
        staged: Staging | None,
        keep: object,
    ) -> None:
        """Calls with one `number` are started in the same order on every rank.

        `x` and `out` are flat and apart, and `keep` holds their memory.
        """
        self._channel, self._arithmetic, self._staged, self._keep = channel, arithmetic, staged, keep
        self.writes_gpu = bool(staged and staged.receives)
        rank, size, hub = channel.rank, channel.size, channel.hub
        tag, self._slice_tag = hub.tag(number + 1, False), hub.tag(number + 2, False)
        self._ranks = (root,) if collective == "reduce" else range(size)  # that have a result
        out = out if rank in self._ranks else None
        self._is_sliced = collective != "reduce_scatter" and x.nbytes >= SLICED_BYTES and size > 2
        self._is_prefix = collective == "scan" and self._is_sliced
        if self._is_sliced or collective == "reduce_scatter":
            cuts = [slice(*each) for each in itertools.pairwise(len(x) * r // size for r in range(size + 1))]
            parts, sources = {r: x[cut] for r, cut in enumerate(cuts)}, size
        elif collective == "scan":
            parts, sources = dict.fromkeys(range(rank, size), x), rank + 1
        else:
            parts, sources = dict.fromkeys(self._ranks, x), size * (rank in self._ranks)
        self._sources = [parts[rank] if r == rank else np.empty_like(parts[rank]) for r in range(sources)]
        self._out = out[cuts[rank]] if self._is_sliced and out is not None else out
        with lock:
            self._arriving = self._post(_irecv, dict(enumerate(self._sources)), tag)
            self._requests = self._post(_isend, parts, tag)
            if self._is_sliced and out is not None:
                self._requests += self._post(_irecv, {r: out[cut] for r, cut in enumerate(cuts)}, self._slice_tag)
            self._is_folded, self._tag = False, tag
            _unfolded.setdefault(tag, collections.deque()).append(self)
            hub.hurry()

    def _advance(self) -> bool:
        if not self._is_folded:
            _fold_in_order(self._tag)
        return self._is_folded and (bool(self.error) or _test_all(self._requests))

    def close(self) -> None:
        staged, self._staged = self._staged, None
        if staged and not self.error:
            staging.complete(staged, None)

    def fold(self) -> bool:
        """Fold the parts and send the slices, if all parts have come."""
        try:
            if not _test_all(self._arriving):
                return False
            if self._sources:
                self._fold()
        except Exception as error:
            self.error = error
        self._is_folded, self._sources = True, []
        return True

    def _fold(self) -> None:
        sources, rank = self._sources, self._channel.rank
        own = np.empty_like(sources[0]) if self._out is None else self._out
        results = {r: np.empty_like(own) if self._is_prefix and r != rank else own for r in self._ranks}
        targets = list(results.values()) if self._is_prefix else [own]
        with np.errstate(all="ignore"):
            _reducer(*self._arithmetic).run(sources, targets, self._is_prefix)
        if self._is_sliced:
            self._requests += self._post(_isend, results, self._slice_tag)

    def _post(self, start: Function, arrays: dict[int, Array], tag: int) -> list[MPI.Request]:
        channel = self._channel
        return [
            start(channel.hub.comm, host.as_bytes(array.view(np.uint8)), channel.peers[rank], tag)
            for rank, array in arrays.items()
            if rank != channel.rank
        ]


def _fold_in_order(tag: int) -> None:
    queue = _unfolded[tag]
    while queue and queue[0].fold():
        queue.popleft()
    if not queue:
        del _unfolded[tag]


def _fold_all() -> None:
    """Other ranks may be waiting for this one's slices."""
    for tag in list(_unfolded):
        _fold_in_order(tag)


@functools.cache
def _reducer(dtype: DType, op: str) -> Reducer:
    """All share the scratch, under the lock."""
    return Reducer(dtype, op, _scratch)


operations.progress.append(_fold_all)
