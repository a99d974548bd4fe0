"""A temporary stand-in, whose tickets hold the data itself."""

from typing import Any

import numpy as np
from mpi4py import MPI

from .channel import channels


def reaches(comm: MPI.Comm, dest: int) -> bool:
    """Quickly say whether `send` may return a ticket."""
    return bool(channels) and dest != MPI.PROC_NULL and comm.handle in channels


def send(comm: MPI.Comm, array: Any, dest: int) -> object | None:
    """Copy a contiguous GPU array aside, and return a ticket for it."""
    if not reaches(comm, dest):
        return None
    ticket = np.empty(array.nbytes, np.uint8)
    _copy(array, ticket)
    return ticket


def receive(ticket: Any, out: Any) -> None:
    """Fill a contiguous GPU or host array."""
    _copy(ticket, out)


def _copy(source: Any, target: Any) -> None:
    from ..comm import Comm

    Comm(MPI.COMM_SELF).Sendrecv([source, MPI.BYTE], 0, 0, [target, MPI.BYTE], 0, 0)
