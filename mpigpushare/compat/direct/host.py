"""mpi4py's message specifications on host buffers, as far as direct calls have to know them."""

import functools
import sys
import threading
from typing import Any

import numpy as np
from mpi4py import MPI

from ...arrays import dtypes
from ...arrays.frameworks import LIBRARIES
from ...arrays.view import View, contiguous_view
from .. import specs
from ..buffers import GpuArray
from ..once import once
from ..original import Original
from ..specs import Form, RankBlock

BYTE = np.dtype(np.uint8)

_sendrecv, _dup = (Original(MPI.Comm, name).function for name in ("Sendrecv", "Dup"))
_lock = threading.Lock()  # or a thread could receive the message that another sends to itself
_BYTE = dtypes.BY_NAME["uint8"]
_SEQUENCES = (list, tuple)
_NATIVE = "@=" + ("<" if sys.byteorder == "little" else ">!")  # as the first character of a format
_MOST_COUNT = 2**31 - 1  # before MPI 4


def blocks(spec: Any, form: Form, count: int) -> tuple[View, list[RankBlock]]:
    """Return a buffer and its message's `count` blocks."""
    array, *items = spec if isinstance(spec, list | tuple) else [spec]
    view, code = _read(array)
    found = GpuArray(array, view.ptr, view.nbytes, view.dtype, None, None)  # type: ignore[arg-type]
    names_type = any(isinstance(each, MPI.Datatype | str) for each in items)
    if code and len(items) > 1 and items[-1] is None:
        items[-1] = code
    elif code and form is not Form.GENERAL and len(items) < 2 and not names_type:
        items.append(code)
    parts, start, tail = specs.PARSERS[form](found, items, count)
    return view, specs.blocks_of(start, tail[0], tail[1], count) if form is Form.SIMPLE else parts


@once
def alone() -> MPI.Intracomm:
    """Return a communicator of ours with this rank alone, whose errors are raised."""
    comm: MPI.Intracomm = _dup(MPI.Intracomm(MPI.COMM_SELF))
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


def nbytes(spec: Any) -> int:
    """Return the length of a point-to-point message."""
    if type(spec) is np.ndarray:
        return spec.nbytes
    if not isinstance(spec, _SEQUENCES):
        return MPI.buffer(spec).nbytes
    if len(spec) >= 2 and type(datatype := spec[-1]) is MPI.Datatype:
        if len(spec) > 2 and type(spec[1]) is int:
            return spec[1] * datatype.Get_size()
        if len(spec) == 2 and type(spec[0]) is np.ndarray and (extent := datatype.extent) > 0:
            count, rest = divmod(spec[0].nbytes, extent)
            if not rest:
                return count * datatype.Get_size()
    _, ((_, length, datatype),) = blocks(spec, Form.SIMPLE, 1)
    return length * datatype.Get_size()


def packed(spec: Any) -> Any:
    """Return the specification of a copy of a message."""
    pack(spec, copy := np.empty(nbytes(spec), np.uint8))
    return as_bytes(copy)


def pack(spec: Any, data: np.ndarray[Any, Any]) -> None:
    """Write a message's bytes one after another."""
    with _lock:
        _sendrecv(alone(), spec, 0, 0, as_bytes(data), 0, 0)


def unpack(data: np.ndarray[Any, Any], spec: Any) -> None:
    """Write a message into a buffer that has room for it, as a receive would."""
    with _lock:
        _sendrecv(alone(), as_bytes(data), 0, 0, spec, 0, 0)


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
    if isinstance(spec, _SEQUENCES):
        return (tuple if isinstance(spec, tuple) else list)([hold(each, held) for each in spec])
    if isinstance(spec, MPI.Datatype) and not spec.is_predefined:
        held.append(spec := spec.Dup())
    return spec


def free(held: list[MPI.Datatype]) -> None:
    while held:
        held.pop().free()


def _read(array: Any) -> tuple[View, str | None]:
    """Return a host buffer, and the code of its elements if it has the buffer protocol. Else the view says it."""
    if array is None or array is MPI.BOTTOM:
        return contiguous_view(0, (0,), _BYTE, False), None
    raw = MPI.buffer(array)
    try:
        dtype, code = _BYTE, memoryview(array).format.lstrip(_NATIVE)
    except TypeError:
        dtype, code = LIBRARIES[type(array)].read(array, 0).dtype, None
    view = contiguous_view(raw.address, (raw.nbytes // dtype.itemsize,), dtype, False)
    return view._replace(readonly=raw.readonly), code
