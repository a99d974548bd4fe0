"""The small call on host arrays: each x comes along with its record, and each rank works out its own result.

A rank has a *slot* for each parity of the control page's steps. At first those are in its mailboxes. From the first x
that is too large for them, they are the halves of its staging. Rounds may use that too: they write only after their
call's first meeting, and after their last one a rank reads only its own halves, before it proposes again.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..algorithms.moves import Kind
from ..algorithms.schedule import Copy
from ..algorithms.tasks import Puller
from ..arrays.view import flat_at
from ..node.control import INLINE_BYTES, Control
from ..transport import copying
from ..transport.cpu import CpuTransport
from ..transport.reducer import HostArray, Reducer
from .agreement import INLINE, SET_UP
from .algorithm import Algorithm
from .call import Call

#: The bytes of all ranks' xs up to which reducing them whole costs less than rounds, in which a rank reduces a slice.
#: NumPy is slow with half types.
_MOST_REDUCED_BYTES, _MOST_HALF_BYTES = 2 << 20, 128 << 10


class _Prepared(NamedTuple):
    puller: Puller
    reducer: Reducer
    terms: list[list[HostArray]]  # for each parity, the slots that this rank reduces


class Inline(Algorithm):
    number = INLINE

    def __init__(self, control: Control, cpu: CpuTransport) -> None:
        self._control, self._cpu = control, cpu
        self._reduce = np.errstate(all="ignore")(Reducer.run)
        self._use(control.inline_addresses, INLINE_BYTES)

    def suits(self, call: Call) -> bool:
        kind = call.kind
        if call.is_list or call.nbytes > self._cpu.half:
            return False
        reduced = call.nbytes * self._control.size if kind.element_op and not kind.pattern.scatters else 0
        return reduced <= _MOST_HALF_BYTES or (reduced <= _MOST_REDUCED_BYTES and not kind.element.is_half)

    def propose(self, call: Call) -> bool:
        if call.nbytes > self._slot_bytes:
            call.needs = SET_UP
            return True
        control = self._control
        for x in call.xs:
            place = self._slots[~control.steps & 1][control.rank]
            if x.layout:
                copying.on_host(x.view, Copy(0, x.nbytes, place), unpack=False)
            else:
                ctypes.memmove(place, x.ptr, x.nbytes)
        return True

    def set_up(self) -> None:
        firsts, half = list(self._cpu.provide_staging().values()), self._cpu.half
        self._use([firsts, [address + half for address in firsts]], half)

    def run(self, call: Call, fields: Sequence[int]) -> None:
        for out in call.outs:
            if out.is_packed:
                spare = np.empty(call.rows * call.units[0] if call.is_ragged else out.nbytes, np.uint8)
                self._write(call, spare.ctypes.data, spare.size)
                copying.on_host(out.view, Copy(0, spare.size, spare.ctypes.data), unpack=True)
            elif out.nbytes:
                self._write(call, out.ptr, out.nbytes)

    def route(self, call: Call, fields: Sequence[int]) -> str:
        return "the CPUs, inline"

    def trim(self) -> None:
        self._use(self._control.inline_addresses, INLINE_BYTES)

    def _use(self, slots: list[list[int]], nbytes: int) -> None:
        """`slots` has for each parity every rank's address."""
        self._slots, self._slot_bytes = slots, nbytes
        self._prepared: dict[int, _Prepared] = {}  # by the kind's digest

    def _write(self, call: Call, out: int, nbytes: int) -> None:
        control, kind = self._control, call.kind
        puller, reducer, terms = self._prepared.get(kind.digest) or self._prepare(kind)
        if kind.element_op:
            result = flat_at(out, nbytes, reducer.storage)
            first = control.rank * len(result) if kind.pattern.scatters else 0
            part = slice(first, first + len(result))
            self._reduce(reducer, [slot[part] for slot in terms[control.steps & 1]], (result,))
            return
        xs = self._slots[control.steps & 1][puller.sources.start : puller.sources.stop]
        words = puller.rows(xs, out, call.units[0], call.counts)[0]
        for at in range(0, len(words), 3):
            ctypes.memmove(words[at + 2], words[at + 1], words[at])

    def _prepare(self, kind: Kind) -> _Prepared:
        control, storage = self._control, kind.element.storage
        puller = Puller(kind, control.rank, control.size)
        terms = [[flat_at(slots[rank], self._slot_bytes, storage) for rank in puller.sources] for slots in self._slots]
        prepared = _Prepared(puller, self._cpu.reducer(kind.element, kind.element_op), terms)
        return self._prepared.setdefault(kind.digest, prepared)
