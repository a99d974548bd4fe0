"""Objects of ours that a communicator carries, and that are closed when it is freed, by whatever means.

They have no delete function: to call one, mpi4py asks for the communicator's topology, and MPICH can crash on that
once it has begun to delete the attributes. MPI just drops the last reference to a holder.
"""

from typing import Generic, Protocol, TypeVar

from mpi4py import MPI

from .once import once


class _Closable(Protocol):
    def close(self) -> None: ...


_Value = TypeVar("_Value", bound=_Closable)


class _Holder(Generic[_Value]):
    def __init__(self, value: _Value) -> None:
        self.value = value

    def __del__(self) -> None:
        self.value.close()


class Attribute(Generic[_Value]):
    def __init__(self) -> None:
        self._keyval = once(MPI.Comm.Create_keyval)

    def put(self, comm: MPI.Comm, value: _Value) -> None:
        comm.Set_attr(self._keyval(), _Holder(value))

    def find(self, comm: MPI.Comm) -> _Value | None:
        holder = comm.Get_attr(self._keyval())
        return holder.value if isinstance(holder, _Holder) else None
