"""The small call where launches cost little, as under MPS. It needs no array mapped, and one meeting:

  1. Each rank copies its x to a *slot* that all ranks have mapped, and posts the copy's mark.
  2. Each queues waits for those marks, and a kernel that works out its own result from the slots.

There are two slots. One is written again two such calls later, behind the marks of the call between. Each rank has
queued its own of those after its reads of the first.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .. import kernels
from ..algorithms import choice
from ..algorithms.choice import ONE_SHOT_SLOT_BYTES, Placement
from ..algorithms.moves import Kind
from ..algorithms.tasks import Puller
from ..kernels import MANY_WORDS, Kernel, copies
from ..node.membership import Membership
from ..sharing import legacy
from ..sharing.imports import Claim
from ..transport import rounds, scratch
from ..transport.counters import Counters
from .agreement import FIELDS, MARK, ONE_SHOT, SET_UP
from .algorithm import Algorithm
from .call import Call

_ADDRESS = operator.attrgetter("ptr")


class _Prepared(NamedTuple):
    puller: Puller
    kernel: Kernel
    sources: list[list[int]]  # for each slot, where the xs lie that this rank reads


class OneShot(Algorithm):
    number, needs_places = ONE_SHOT, False

    def __init__(self, membership: Membership, counters: Counters, placement: Placement) -> None:
        self._membership, self._counters, self._placement = membership, counters, placement
        self._rank, self._size = membership.control.rank, membership.control.size
        self._most_bytes = choice.one_shot_bytes(placement)
        self._claims: dict[int, Claim] = {}
        self._slots: list[list[int]] = []  # each has every rank's address
        self._turn = 0
        self._prepared: dict[tuple[int, bool], _Prepared] = {}
        self._current: _Prepared  # of the call that has been proposed

    def suits(self, call: Call) -> bool:
        return call.nbytes <= (ONE_SHOT_SLOT_BYTES if call.kind.pattern.scatters else self._most_bytes)

    def propose(self, call: Call) -> bool:
        if not self._slots:
            call.needs = SET_UP
            return True
        self._current = self._prepared.get((call.kind.digest, call.is_list)) or self._load(call.kind, call.is_list)
        address, tasks, counters = self._slots[self._turn][self._rank], [], self._counters
        for x in call.xs:
            tasks.append(copies.task(x.nbytes, x.ptr, address, x.layout))
            address += x.nbytes + 127 & -128
        counter = counters.enter_collective(call.stream, call.after)
        call.mark = counters.last_collective = counter.copy(tasks, call.stream) if tasks else counter.mark(call.stream)
        return True

    def set_up(self) -> None:
        gpu, addresses = self._membership.need_gpu(), list[int]()

        def attach(claims: dict[int, Claim]) -> None:
            addresses.extend(claims[rank].map(gpu).ptr for rank in range(self._size))

        self._claims = scratch.share(
            self._membership, lambda: legacy.allocate(gpu, 2 * ONE_SHOT_SLOT_BYTES), attach, "its slots"
        )
        self._slots = [addresses, [address + ONE_SHOT_SLOT_BYTES for address in addresses]]

    def run(self, call: Call, fields: Sequence[int]) -> None:
        puller, kernel, sources = self._current
        xs, counters, stream = sources[self._turn], self._counters, call.stream
        self._turn ^= 1
        counter = counters.enter_collective(stream, call.after)
        if not call.outs:
            counters.last_collective = counter.mark(stream, fields[MARK::FIELDS])
            return
        if not call.is_list:
            rows = puller.rows(xs, call.outs[0].ptr, call.units[0], call.counts)
        elif call.counts:
            rows = puller.rows_of_ragged_list(xs, map(_ADDRESS, call.outs), call.units, call.counts)
        else:
            offsets = [0, *itertools.accumulate([nbytes + 127 & -128 for nbytes in call.units[:-1]])]
            rows = puller.rows_of_list(xs, offsets, map(_ADDRESS, call.outs), call.units)
        counter.wait(fields[MARK::FIELDS], stream)
        counters.last_collective = counter.launch(kernel, rows, self._placement.blocks, stream)

    def route(self, call: Call, fields: Sequence[int]) -> str:
        return "one shot"

    def trim(self) -> None:
        """Let go of the buffers, which last until every rank's work on them has finished."""
        self._claims, self._slots, self._prepared = {}, [], {}

    def _load(self, kind: Kind, is_list: bool) -> _Prepared:
        words = MANY_WORDS if is_list else 3 * self._size
        variant = rounds.variant_for(self._placement, kind, words)._replace(prefix=False)
        puller = Puller(kind, self._rank, self._size)
        sources = [[slot[rank] for rank in puller.sources] for slot in self._slots]
        prepared = _Prepared(puller, kernels.load(self._membership.need_gpu(), variant), sources)
        return self._prepared.setdefault((kind.digest, is_list), prepared)
