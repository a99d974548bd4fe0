"""A rig whose arrays need no array library, and lie in a few allocations that peers map once for all calls."""

import argparse
import contextlib
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays.view import Shape
from ...cuda import memory
from ...cuda.device import Device
from ...errors import CudaError
from ...group import Group
from ...sharing import array
from ..bench.cases import Case
from ..bench.rig import FailedElsewhereError, Rig
from ..libraries import ArrayModule

DTYPE = np.dtype(np.float32)
#: Memory that peers cannot map, so that calls stage it.
PRIVATE = "private"

#: Makes an array from its first element in an allocation and its shape.
_Arena = Callable[[int, Shape], Any]


class _Addresses(ArrayModule):
    """GPU arrays that are only passed on. They are used on the legacy default stream."""

    name = "none"

    def __init__(self, device: Device) -> None:
        device.use()
        self.device = device

    def address(self, array: Any) -> int:
        return int(array.ptr)


class ArenaRig(Rig):
    """Its arrays are of `DTYPE` and out of place, and lie in the kind of memory that `memory` names."""

    def __init__(self, group: Group, arguments: argparse.Namespace) -> None:
        super().__init__(group, _Addresses(group.device) if group.device else ArrayModule(), arguments)
        self.memory = "device" if self.gpu else "host"
        self.arenas: dict[str, tuple[_Arena, _Arena]] = {}

    def allocate(self, kind: str, count: int) -> None:
        """Make room for an input and an output of so many elements, in a kind of memory."""
        self.arenas[kind] = self.together(lambda: (self._arena(kind, count), self._arena(kind, count)))
        self.cleanup.callback(self.arenas.clear)

    def can_allocate(self, kind: str, count: int) -> bool:
        """Do the same, unless some rank's GPU refuses."""
        with contextlib.suppress(CudaError, FailedElsewhereError):
            self.allocate(kind, count)
            return True
        return False

    def arrays(self, case: Case, *, shared: bool = False) -> tuple[Any, Any]:
        inputs, outputs = self.arenas[self.memory]
        return inputs(0, case.shapes[0]), outputs(0, case.shapes[1])

    def pieces(self, case: Case) -> tuple[list[Any], list[Any]]:
        """Return the input and the output of an alltoall, each as an array for every rank."""
        starts = range(0, case.ranks * case.count, case.count)
        inputs, outputs = ([arena(start, (case.count,)) for start in starts] for arena in self.arenas[self.memory])
        return inputs, outputs

    def _arena(self, kind: str, count: int) -> _Arena:
        if not self.gpu:
            flat = np.empty(count, DTYPE) if kind == PRIVATE else self.shared_array((count,), DTYPE)
            return lambda start, shape: flat[start : start + math.prod(shape)].reshape(shape)
        if kind != PRIVATE:
            whole = self.group.empty(count, DTYPE, memory=kind)
            return lambda start, shape: array.part(whole, start, shape)
        address = memory.allocate(self.gpu, count * DTYPE.itemsize)
        self.cleanup.callback(memory.free, self.gpu, address)
        return lambda start, shape: _foreign_array(address + start * DTYPE.itemsize, shape)


def _foreign_array(address: int, shape: Shape) -> object:
    """Return an array of no known library, whose memory is never lent to peers."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": DTYPE.str}
    return types.SimpleNamespace(ptr=address, __cuda_array_interface__=interface)
