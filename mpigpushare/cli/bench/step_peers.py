"""The peers behind the methods that steps call, for float32 arrays and sums in place.

Each is written as a careful user would. All must tell the receivers of an `alltoallv` its counts, and
do so over MPI unless they are given the very list of the call before.
"""

import contextlib
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from itertools import starmap
from typing import Any

import numpy as np
from mpi4py import MPI

from ...cuda import driver
from . import mpi_calls, nccl
from .cases import Case
from .rig import Rig, UnavailableError
from .two_level import TwoLevel

_ITEMSIZE = 4
_FLOAT32, _SUM = nccl.TYPES.index("float32"), nccl.OPS.index("sum")
_WAIT_ALL = MPI.Request.Waitall  # mpi4py's own: importing `Comm` amends the class, which would slow the peers

#: The arrays of an exchange, each with its rank and tag.
PeerMessages = list[tuple[Any, int, int]]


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
    """The MPI's own calls, on the arrays themselves."""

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

    def exchange(self, sends: PeerMessages, receives: PeerMessages) -> None:
        comm, buffer = self._comm, self._buffer
        incoming = [(buffer(array), source, tag) for array, source, tag in receives]
        outgoing = [(buffer(array), dest, tag) for array, dest, tag in sends]
        self._wait()
        _WAIT_ALL([*starmap(comm.Irecv, incoming), *starmap(comm.Isend, outgoing)])

    def Alltoallw(self, send: list[Any], receive: list[Any]) -> None:
        send, receive = [self._buffer(send[0]), *send[1:]], [self._buffer(receive[0]), *receive[1:]]
        self._wait()
        self._comm.Alltoallw(send, receive)

    def _buffer(self, array: Any) -> MPI.buffer:
        """Wrap an array by its address, which is quicker than mpi4py's DLPack."""
        return MPI.buffer.fromaddress(self._address(array), array.nbytes)


class _Staged(_Peer):
    """Copy to pinned host memory, call the MPI, and copy back."""

    def __init__(self, rig: Rig, case: Case, stack: contextlib.ExitStack) -> None:
        if not rig.gpu:
            raise UnavailableError("host arrays need no staging")
        super().__init__(rig)
        cuda = driver.bindings()
        self._copy, self._stream = cuda.cuMemcpyAsync, cuda.CUstream(rig.library.stream)
        self._addresses = [stack.enter_context(rig.host_buffer(case.nbytes))[1] for _ in range(3)]
        self._buffers = [MPI.buffer.fromaddress(address, case.nbytes) for address in self._addresses]
        self._send, self._receive, self._nbytes = self._addresses[0], self._addresses[1], case.nbytes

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

    def exchange(self, sends: PeerMessages, receives: PeerMessages) -> None:
        """Send one array, which is copied once, to two ranks, and receive two."""
        comm, copy, address, nbytes, stream = self._comm, self._copy, self._address, self._nbytes, self._stream
        (face, *to_first), (_, *to_second) = sends
        (first, *from_first), (second, *from_second) = receives
        outgoing, first_buffer, second_buffer = self._buffers
        copy(self._send, address(face), nbytes, stream)
        self._wait()
        posted = [comm.Irecv(first_buffer, *from_first), comm.Irecv(second_buffer, *from_second)]
        _WAIT_ALL([*posted, comm.Isend(outgoing, *to_first), comm.Isend(outgoing, *to_second)])
        copy(address(first), self._addresses[1], nbytes, stream)
        copy(address(second), self._addresses[2], nbytes, stream)


class _Nccl(_Peer):
    """NCCL, with a list of arrays, an alltoallv and an exchange as grouped calls."""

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

    def exchange(self, sends: PeerMessages, receives: PeerMessages) -> None:
        """NCCL has no tags, so the messages between two ranks must be listed in one order."""
        library, address, communicator, stream = self._library, self._address, self._communicator, self._stream
        library.ncclGroupStart()
        for transfer, messages in ((library.ncclSend, sends), (library.ncclRecv, receives)):
            for array, peer, _ in messages:
                transfer(c_void_p(address(array)), c_size_t(len(array)), _FLOAT32, peer, communicator, stream)
        if status := library.ncclGroupEnd():
            raise RuntimeError(nccl.explain(library, status))


PEERS: dict[str, Callable[[Rig, Case, contextlib.ExitStack], Any]] = {
    "staged": _Staged,
    "mpi": _Direct,
    "nccl": _Nccl,
    "two-level": TwoLevel,
}
