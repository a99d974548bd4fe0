"""The small call on host arrays: each x comes along with its record, and each rank works out its own result."""

import ctypes

import numpy as np

from ..algorithms.moves import Kind
from ..algorithms.schedule import Copy
from ..algorithms.tasks import Role
from ..arrays.view import flat_at
from ..node.control import Control
from ..transport import copying
from ..transport.cpu import CpuTransport
from ..transport.reducer import Reducer
from .call import Call

MOST_BYTES = 32 << 10
_MOST_REDUCED_BYTES = 128 << 10  # that one rank reads


class Inline:
    def __init__(self, control: Control, cpu: CpuTransport) -> None:
        self._control, self._cpu = control, cpu
        self._algorithms: dict[int, tuple[Role, Reducer]] = {}  # by the kind's digest

    def send(self, call: Call) -> bool:
        """Put x where it is to lie for the next record, if it is small enough."""
        control, nbytes = self._control, call.nbytes
        if nbytes > MOST_BYTES or (call.kind.fold and control.size * nbytes > _MOST_REDUCED_BYTES):
            return False
        for x in call.xs:
            place = control.inline_addresses[~control.steps & 1][control.rank]
            if x.layout:
                copying.on_host(x.view, Copy(0, nbytes, place), unpack=False)
            else:
                ctypes.memmove(place, x.ptr, nbytes)
        return True

    def receive(self, call: Call) -> None:
        """Write this rank's result, once all have posted."""
        for out in call.outs:
            if out.is_packed:
                spare = np.empty(out.nbytes, np.uint8)
                self._write(call, spare.ctypes.data)
                copying.on_host(out.view, Copy(0, out.nbytes, spare.ctypes.data), unpack=True)
            else:
                self._write(call, out.ptr)

    def _write(self, call: Call, out: int) -> None:
        control, kind = self._control, call.kind
        role, reducer = self._algorithms.get(kind.digest) or self._add_algorithm(kind)
        addresses = [out] * (2 * control.size)
        addresses[::2] = control.inline_addresses[control.steps & 1]
        for length, sources, (target,) in role.tasks(addresses, call.units, call.counts):
            if kind.fold:
                *terms, result = [flat_at(each, length, reducer.storage) for each in (*sources, target)]
                with np.errstate(all="ignore"):
                    reducer.run(terms, (result,))
            else:
                ctypes.memmove(target, sources[0], length)

    def _add_algorithm(self, kind: Kind) -> tuple[Role, Reducer]:
        found = Role(kind, self._control.rank, self._control.size, None), self._cpu.reducer(kind.element, kind.fold)
        return self._algorithms.setdefault(kind.digest, found)
