"""The small call on host arrays: each x comes along with its record, and each rank works out its own result."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..algorithms.moves import Kind
from ..algorithms.schedule import Copy
from ..algorithms.tasks import Puller
from ..arrays.view import flat_at, ndarray_at
from ..node.control import MAILBOX_BYTES, Control
from ..transport import copying
from ..transport.cpu import CpuTransport
from ..transport.reducer import Array, Reducer
from .agreement import INLINE
from .algorithm import Algorithm
from .call import Call

MOST_BYTES = 32 << 10
_MOST_REDUCED_BYTES = 128 << 10  # that one rank reads


class _Prepared(NamedTuple):
    puller: Puller
    reducer: Reducer
    terms: list[Array]  # for each parity, the xs that this rank reduces, as rows


class Inline(Algorithm):
    number = INLINE

    def __init__(self, control: Control, cpu: CpuTransport) -> None:
        self._control, self._cpu = control, cpu
        self._most_reduced = min(MOST_BYTES, _MOST_REDUCED_BYTES // control.size)
        self._prepared: dict[int, _Prepared] = {}  # by the kind's digest
        self._reduce = np.errstate(all="ignore")(Reducer.run)

    def suits(self, call: Call) -> bool:
        return call.nbytes <= (self._most_reduced if call.kind.element_op else MOST_BYTES) and not call.is_list

    def propose(self, call: Call) -> bool:
        control = self._control
        for x in call.xs:
            place = control.inline_addresses[~control.steps & 1][control.rank]
            if x.layout:
                copying.on_host(x.view, Copy(0, x.nbytes, place), unpack=False)
            else:
                ctypes.memmove(place, x.ptr, x.nbytes)
        return True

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

    def _write(self, call: Call, out: int, nbytes: int) -> None:
        control, kind = self._control, call.kind
        puller, reducer, terms = self._prepared.get(kind.digest) or self._prepare(kind)
        if kind.element_op:
            result = flat_at(out, nbytes, reducer.storage)
            first = control.rank * len(result) if kind.pattern.scatters else 0
            self._reduce(reducer, [*terms[control.steps & 1][:, first : first + len(result)]], (result,))
            return
        xs = control.inline_addresses[control.steps & 1][puller.sources.start : puller.sources.stop]
        words = puller.rows(xs, out, call.units[0], call.counts)[0]
        for at in range(0, len(words), 3):
            ctypes.memmove(words[at + 2], words[at + 1], words[at])

    def _prepare(self, kind: Kind) -> _Prepared:
        control, storage = self._control, kind.element.storage
        puller = Puller(kind, control.rank, control.size)
        shape, strides = (len(puller.sources), MOST_BYTES // storage.itemsize), (MAILBOX_BYTES, storage.itemsize)
        terms = [ndarray_at(addresses[0], shape, storage, strides) for addresses in control.inline_addresses]
        prepared = _Prepared(puller, self._cpu.reducer(kind.element, kind.element_op), terms)
        return self._prepared.setdefault(kind.digest, prepared)
