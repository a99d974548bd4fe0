"""The arrays that a Group gets in a collective of Comm: views of the user's buffers, or of the scratch.

A message that is not one run is packed into the scratch by one launch, or unpacked from it by one.
"""

from typing import NamedTuple

from ..arrays.dtypes import DType
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import Shape, View, contiguous_view
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..node.segment import round_up
from ..sharing import deferred, legacy
from ..sharing.memory import Holder, Memory
from . import nests
from .nests import Nests

#: A larger scratch serves one call, and peers do not map it.
MOST_KEPT_BYTES = 256 << 20
_LEAST_BYTES = 2 << 20
_ALIGNMENT = 128


class Piece(NamedTuple):
    """A view of one of the call's buffers, or without a `parameter` of the scratch. It does not hold the array."""

    parameter: str | None
    view: View


def piece(parameter: str | None, address: int, shape: Shape, dtype: DType, buffer: View | None = None) -> Piece:
    view = contiguous_view(address, shape, dtype, True)
    if buffer:
        view = view._replace(readonly=buffer.readonly, keep=buffer.keep)
    return Piece(parameter, view)


class Refusal(NamedTuple):
    """Stands for an array that this rank could not pack, so that the Group raises on every rank."""

    error: Exception


class _Refusals(Library):
    def read(self, array: Refusal, stream: int) -> View:
        raise array.error


LIBRARIES[Refusal] = _Refusals()


class Packing:
    """What one call keeps in the scratch. Its pieces there have offsets for addresses, until they are `placed`."""

    def __init__(self) -> None:
        self.nbytes = self.weight = 0
        self._copies: tuple[list[tuple[Nests, int, int]], ...] = [], []

    def reserve(self, shape: Shape, dtype: DType) -> Piece:
        found = piece(None, round_up(self.nbytes, _ALIGNMENT), shape, dtype)
        self.nbytes = max(found.view.ptr + found.view.nbytes, 1)
        return found

    def copy(self, message: Nests, address: int, offset: int, unpack: bool) -> None:
        """Pack a message to an offset of the scratch before the Group's calls, or unpack it after them."""
        self._copies[unpack].append((message, address, offset))
        self.weight += len(message)

    def step(self, gpu: Gpu, scratch: int, unpack: bool) -> Step | None:
        tasks = []
        for message, address, offset in self._copies[unpack]:
            tasks += nests.tasks(message, address, scratch + offset, unpack)
        return nests.launches(gpu, tasks) if tasks else None


def placed(each: Piece, scratch: int) -> Piece:
    return each if each.parameter else piece(None, scratch + each.view.ptr, each.view.shape, each.view.dtype)


#: One for each GPU is enough: a process is in one call through a Group at a time, which is complete on return.
_kept: dict[Gpu, Holder] = {}


def scratch(gpu: Gpu, nbytes: int) -> Memory:
    """Return GPU memory for the present call."""
    if (holder := _kept.get(gpu)) and nbytes <= holder.memory.size:
        return holder.memory
    if nbytes > MOST_KEPT_BYTES:
        return legacy.allocate(gpu, nbytes)
    del holder
    drop_scratch(gpu)
    deferred.collect()
    _kept[gpu] = Holder(legacy.allocate(gpu, max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)))
    return _kept[gpu].memory


def scratch_bytes(gpu: Gpu) -> int:
    return holder.memory.size if (holder := _kept.get(gpu)) else 0


def drop_scratch(gpu: Gpu) -> None:
    """It is freed once the GPU's work has finished, and peers have unmapped it."""
    _kept.pop(gpu, None)
