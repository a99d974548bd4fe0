"""The two ends of a parcel: the buffer that is copied to it, and the one that is filled from it."""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from ...arrays.view import flat_at
from ...cuda.device import Gpu
from ...errors import CudaError
from ...seam import Arrival, Parcels, Spot
from .. import copying, specs, staging
from ..buffers import is_on_gpu
from ..copying import Copies, QueuedWork
from ..specs import READ, WRITTEN, Message
from . import host


class Outgoing:
    """A buffer that is sent to some ranks of the node. `load` and `announce` can be repeated."""

    _spot: Spot | None = None
    mark = 0

    def __init__(self, parcels: Parcels, spec: Any, readers: Sequence[int], message: Message | None) -> None:
        """`message` is that of a specification on a GPU."""
        self._parcels, self._spec, self._readers, self.message = parcels, spec, readers, message
        self.nbytes = message.nbytes if message else host.nbytes(spec)

    def load(self, copies: Copies, is_needed: bool) -> bool:
        """Copy the buffer, or add that to `copies`. Unless it `is_needed`, return False if it had better be staged."""
        self.cancel()  # the room of a start that has failed
        parcels, message, self.mark = self._parcels, self.message, 0
        if not self.nbytes:
            return True
        is_direct = bool(message and can_copy(parcels, message))
        if not (is_direct or is_needed):
            return False
        if not (spot := parcels.reserve(self.nbytes, self._readers, is_direct, is_needed)):
            return False
        address, is_on_host = parcels.address(spot) if is_direct else (0, True)
        self._spot = spot
        if message and address:
            copies.pack_parcel(parcels, message, address, is_on_host, self)
            return True
        try:
            self._load_on_host(spot)
        except BaseException:
            self.cancel()
            raise
        return True

    def announce(self, context: int, number: int) -> None:
        self._parcels.announce(context, number, self._readers, self.nbytes, self._spot, self.mark)
        self._spot = None

    def cancel(self) -> None:
        if self._spot:
            self._parcels.cancel(self._spot, self.mark)
        self._spot = None

    def close(self) -> None:
        self.cancel()
        self._spec = self.message = None

    def _load_on_host(self, spot: Spot) -> None:
        room = flat_at(spot[0].memory.ptr + spot[1], self.nbytes, host.BYTE)
        if not self.message:
            host.pack(self._spec, room)
            return
        staged = staging.host_copy(self.message, READ, False)
        staging.fill(staged)
        host.pack(staged.spec, room)
        staged.close()


class Incoming:
    """A buffer that is filled from a parcel."""

    earlier_work: QueuedWork | None = None

    def __init__(self, parcels: Parcels, spec: Any, message: Message | None) -> None:
        self._parcels, self._spec, self.message = parcels, spec, message

    def load(self, copies: Copies) -> None:
        """Note the work that is queued on the buffer."""
        if self.message:
            self.earlier_work = copies.queued_work(self.message.array)

    def unload(self, arrival: Arrival, copies: Copies) -> Exception | None:
        """Copy a parcel, or add that to `copies`. Return the error if it is too long."""
        parcels, message, nbytes = self._parcels, self.message, arrival.nbytes
        if nbytes > (message.nbytes if message else host.nbytes(self._spec)):
            return MPI.Exception(MPI.ERR_TRUNCATE)
        if not nbytes:
            return None
        if not message:
            host.unpack(parcels.on_host(arrival), self._spec)
            return None
        address, is_on_host = parcels.on_gpu(arrival) if can_copy(parcels, message) else (0, True)
        if self.earlier_work:
            self.earlier_work.wait()
        if address:
            copies.upload(message, address, nbytes, is_on_host)
        else:
            staging.upload(message, lambda spec: host.unpack(parcels.on_host(arrival), spec), nbytes)
        return None


def message_of(spec: Any, writes: bool) -> Message | None:
    return specs.parse(spec, WRITTEN if writes else READ) if is_on_gpu(spec) else None


def can_copy(parcels: Parcels, message: Message) -> bool:
    """Say whether queued copies can take a message to or from the eager buffer."""
    return is_own(parcels, message.array.gpu) and copying.has_kernel(message.array.gpu)


def is_own(parcels: Parcels, gpu: Gpu) -> bool:
    try:
        return gpu is parcels.gpu or parcels.take_gpu(gpu)
    except CudaError:  # it is tried again at the next call
        return False
