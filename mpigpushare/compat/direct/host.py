"""mpi4py's message specifications on host buffers, as far as direct calls have to know them."""

import functools
from typing import Any

import numpy as np
from mpi4py import MPI

from ...arrays import dtypes
from ...arrays.frameworks import LIBRARIES
from ...arrays.view import View, contiguous_view
from .. import buffers, specs
from ..buffers import GpuArray
from ..original import Original
from ..specs import Block, Form
from . import operations

_sendrecv = Original(MPI.Comm, "Sendrecv").function
_BYTE = dtypes.BY_NAME["uint8"]
_MOST_COUNT = 2**31 - 1  # before MPI 4


def blocks(spec: Any, form: Form, count: int) -> tuple[View, list[Block]]:
    """Return a buffer, on the host or a GPU, and its message's `count` blocks."""
    array, *items = spec if isinstance(spec, list | tuple) else [spec]
    found = buffers.read(array) if buffers.is_on_gpu(spec) else GpuArray(array, _view(array), None, None)  # type: ignore[arg-type]
    parts, start, tail = specs.PARSERS[form](found, items, count)
    return found.view, specs.blocks_of(start, tail[0], tail[1], count) if form is Form.SIMPLE else parts


def nbytes(spec: Any) -> int:
    """Return the length of a point-to-point message."""
    if not isinstance(spec, list | tuple):
        return spec.nbytes if type(spec) is np.ndarray else MPI.buffer(spec).nbytes
    if type(spec) is list and len(spec) >= 3 and type(spec[1]) is int and type(spec[-1]) is MPI.Datatype:
        return spec[1] * spec[-1].Get_size()
    _, ((_, length, datatype),) = blocks(spec, Form.SIMPLE, 1)
    return length * datatype.Get_size()


def packed(spec: Any) -> Any:
    """Return the specification of a copy of a message."""
    copy = as_bytes(np.empty(nbytes(spec), np.uint8))
    _sendrecv(operations.alone(), spec, 0, 0, copy, 0, 0)
    return copy


def unpack(data: np.ndarray[Any, Any], spec: Any) -> None:
    """Write a message into a buffer that has room for it, as a receive would."""
    _sendrecv(operations.alone(), as_bytes(data), 0, 0, spec, 0, 0)


def as_bytes(data: np.ndarray[Any, Any]) -> Any:
    if data.size <= _MOST_COUNT:
        return data
    whole, rest = divmod(data.size, 1 << 30)
    return [data, 1, _long_type(whole, rest)]


@functools.cache
def _long_type(gibibytes: int, rest: int) -> MPI.Datatype:
    parts = MPI.BYTE.Create_contiguous(1 << 30), MPI.BYTE
    return MPI.Datatype.Create_struct((gibibytes, rest), (0, gibibytes << 30), parts).Commit()


def hold(spec: Any, held: list[MPI.Datatype]) -> Any:
    """Return a specification that outlives the program's, and note the datatypes that must be freed with it."""
    if isinstance(spec, MPI.Datatype) and spec and not spec.is_predefined:
        held.append(spec := spec.Dup())
    elif isinstance(spec, list | tuple):
        return (tuple if isinstance(spec, tuple) else list)([hold(each, held) for each in spec])
    return spec


def free(held: list[MPI.Datatype]) -> None:
    while held:
        held.pop().free()


def _view(array: Any) -> View:
    if array is None or array is MPI.BOTTOM:
        return contiguous_view(0, (0,), _BYTE, False)
    raw = MPI.buffer(array)
    try:
        dtype = LIBRARIES[type(array)].read(array, 0).dtype
    except TypeError:
        dtype = _BYTE
    return contiguous_view(raw.address, (raw.nbytes // dtype.itemsize,), dtype, False)._replace(readonly=raw.readonly)
