"""The peers behind the two methods of a Group that steps call, for float32 sums in place.

Each is written as a careful user would. All must tell the receivers of an `alltoallv` its counts, and
do so over MPI unless they are given the very list of the call before.
"""

import contextlib
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np
from mpi4py import MPI

from ...cuda import driver
from . import mpi_calls, nccl
from .cases import Case
from .rig import Rig, UnavailableError

_ITEMSIZE = 4
_FLOAT32, _SUM = nccl.TYPES.index("float32"), nccl.OPS.index("sum")


class _Peer:
    def __init__(self, rig: Rig) -> None:
        self._comm, self._address, self._wait = rig.comm, rig.library.address, rig.quick_wait
        self._outgoing, self._incoming = np.empty((2, rig.comm.size), np.int64)
        self._counts: list[int] = []
        self._received: list[int] = []

    def _counts_to_receive(self, counts: list[int]) -> list[int]:
        if counts is not self._counts:
            self._outgoing[:] = self._counts = counts
            self._comm.Alltoall(self._outgoing, self._incoming)
            self._received = self._incoming.tolist()
        return self._received


class _Direct(_Peer):
    """The MPI's own collectives, on the arrays themselves."""

    def __init__(self, rig: Rig, case: Case, stack: contextlib.ExitStack) -> None:
        mpi_calls.need_direct(rig)
        super().__init__(rig)

    def allreduce(self, x: Any, *, out: Any) -> Any:
        self._wait()
        self._comm.Allreduce(MPI.IN_PLACE, out)
        return out

    def alltoallv(self, x: Any, counts: list[int], *, out: Any) -> Any:
        received = self._counts_to_receive(counts)
        self._wait()
        self._comm.Alltoallv([x, counts], [out, received])
        return out


class _Staged(_Peer):
    """Copy to pinned host memory, call the MPI, and copy back."""

    def __init__(self, rig: Rig, case: Case, stack: contextlib.ExitStack) -> None:
        if not rig.gpu:
            raise UnavailableError("host arrays need no staging")
        super().__init__(rig)
        cuda = driver.bindings()
        self._copy, self._stream = cuda.cuMemcpyAsync, cuda.CUstream(rig.library.stream)
        self._send, self._receive = (stack.enter_context(rig.host_buffer(case.nbytes))[1] for _ in range(2))

    def allreduce(self, x: Any, *, out: Any) -> Any:
        address, nbytes = self._address(out), len(out) * _ITEMSIZE
        self._copy(self._send, address, nbytes, self._stream)
        self._wait()
        self._comm.Allreduce(MPI.IN_PLACE, [MPI.buffer.fromaddress(self._send, nbytes), MPI.FLOAT])
        self._copy(address, self._send, nbytes, self._stream)
        return out

    def alltoallv(self, x: Any, counts: list[int], *, out: Any) -> Any:
        sent_bytes, received_bytes = len(x) * _ITEMSIZE, len(out) * _ITEMSIZE
        self._copy(self._send, self._address(x), sent_bytes, self._stream)
        received = self._counts_to_receive(counts)
        self._wait()
        self._comm.Alltoallv(
            [MPI.buffer.fromaddress(self._send, sent_bytes), counts, MPI.FLOAT],
            [MPI.buffer.fromaddress(self._receive, received_bytes), received, MPI.FLOAT],
        )
        self._copy(self._address(out), self._receive, received_bytes, self._stream)
        return out


class _Nccl(_Peer):
    """NCCL, with a list of arrays and an alltoallv as grouped calls."""

    def __init__(self, rig: Rig, case: Case, stack: contextlib.ExitStack) -> None:
        self._library, self._communicator = nccl.connection(rig)
        super().__init__(rig)
        self._stream = c_void_p(rig.library.stream)

    def allreduce(self, x: Any, *, out: Any) -> Any:
        library, address, communicator, stream = self._library, self._address, self._communicator, self._stream
        allreduce = library.ncclAllReduce
        if type(out) is list:
            library.ncclGroupStart()
            for array in out:
                pointer = c_void_p(address(array))
                allreduce(pointer, pointer, c_size_t(len(array)), _FLOAT32, _SUM, communicator, stream)
            status = library.ncclGroupEnd()  # also fails if a call in the group has
        else:
            pointer = c_void_p(address(out))
            status = allreduce(pointer, pointer, c_size_t(len(out)), _FLOAT32, _SUM, communicator, stream)
        if status:
            raise RuntimeError(nccl.explain(library, status))
        return out

    def alltoallv(self, x: Any, counts: list[int], *, out: Any) -> Any:
        library, communicator, stream = self._library, self._communicator, self._stream
        received = self._counts_to_receive(counts)
        library.ncclGroupStart()
        for transfer, array, lengths in ((library.ncclSend, x, counts), (library.ncclRecv, out, received)):
            address = self._address(array)
            for peer, length in enumerate(lengths):
                transfer(c_void_p(address), c_size_t(length), _FLOAT32, peer, communicator, stream)
                address += length * _ITEMSIZE
        if status := library.ncclGroupEnd():
            raise RuntimeError(nccl.explain(library, status))
        return out


PEERS: dict[str, Callable[[Rig, Case, contextlib.ExitStack], Any]] = {"staged": _Staged, "mpi": _Direct, "nccl": _Nccl}
