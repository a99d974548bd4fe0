"""Parcels for the GPU arrays inside a pickle, which names each by a ticket."""

import itertools
from typing import Any

from mpi4py import MPI

from ...errors import Error
from ..copying import Copies
from . import communicators
from .parcel import Incoming, Outgoing, message_of

#: The number of the node's Group, the sender's rank in that, and its number for the parcel.
ParcelTicket = tuple[int, int, int]

_numbers = itertools.count()


def reaches(comm: MPI.Comm, dest: int) -> bool:
    """Say whether arrays can be sent out of band to a rank."""
    found = communicators.by_handle.get(comm.handle)
    return bool(found and dest in found.peers)


def send(comm: MPI.Comm, array: Any, dest: int) -> ParcelTicket | None:
    """Copy a contiguous GPU array out of band for a rank. Return None if it has to go inside the pickle."""
    found = communicators.by_handle.get(comm.handle)
    if not found or (peer := found.peers.get(dest)) is None:
        return None
    spec, number = [array, MPI.BYTE], next(_numbers)
    outgoing = Outgoing(found.parcels, spec, (peer,), message_of(spec, False))
    with Copies() as copies:
        if not outgoing.load(copies, False):
            return None
    found.parcels.await_marks((outgoing.mark,))
    outgoing.announce(communicators.OUT_OF_BAND, number)
    return found.node.number, found.node.rank, number


def receive(ticket: ParcelTicket, out: Any) -> None:
    """Fill a contiguous array, on a GPU or on the host."""
    node_number, sender, number = ticket
    parcels = next((each.parcels for each in communicators.nodes if each.number == node_number), None)
    if not parcels:
        raise Error("this pickle has a GPU array that was sent to another process")
    spec = [out, MPI.BYTE]
    incoming, arrival = (
        Incoming(parcels, spec, message_of(spec, True)),
        parcels.find((communicators.OUT_OF_BAND, number, sender)),
    )
    with Copies() as copies:
        incoming.load(copies)
        error = incoming.unload(arrival, copies)
    parcels.release((arrival,))
    if error:
        raise error
