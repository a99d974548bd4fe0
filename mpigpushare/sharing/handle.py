"""Handle: a picklable name for one array, which any rank of the node can open."""

import pickle
import sys
import zlib
from typing import Any, NamedTuple

from ..arrays.frameworks import keeper
from ..cuda.device import Gpu
from ..errors import Error, UnreachableError
from ..node import process
from . import deferred, exports, ledger
from .array import Layout, SharedArray
from .exports import Place
from .imports import Claim
from .ledger import Ticket
from .memory import DEVICE, HOST, Memory


class Offer(NamedTuple):
    """One array, as its exporter describes it."""

    ticket: Ticket
    layout: Layout

    @classmethod
    def make(cls, place: Place, array: object, gpu: Gpu | None) -> "Offer":
        if place.view.nbytes:
            memory = exports.exportable(place, gpu)
        else:  # nothing to map, but its lifetime follows the same rules
            memory = Memory(HOST, 0, 0, None, gpu.device if gpu and place.view.on_gpu else None)
        offset = place.view.ptr - memory.ptr if place.view.nbytes else 0
        return cls(exports.grant(memory, (keeper(array), place.view.keep)), Layout.of(place.view, offset))

    def open(self, claim: Claim, gpu: Gpu | None) -> SharedArray:
        if self.ticket.size:
            return self.layout.over(claim.map(gpu), claim, gpu)
        owner = self.ticket.owner
        return self.layout.over(Memory(DEVICE, 0, 0, gpu, owner) if owner else None, claim, gpu)


class Sealed:
    """A value that travels between processes with a checksum, and is valid on one node of one job."""

    def __init__(self, value: object) -> None:
        content = pickle.dumps(value)
        self._sealed = zlib.crc32(content).to_bytes(4) + content

    def open(self, what: str) -> Any:
        checksum, content = self._sealed[:4], self._sealed[4:]
        if zlib.crc32(content).to_bytes(4) != checksum:
            raise Error(f"this {what} was damaged on its way; send it whole, as a pickled object")
        if process.forked and (process.world_rank is not None or not _is_of_multiprocessing()):
            raise Error(f"a {what} cannot be used in a forked process")
        value = pickle.loads(content)
        maker = (value if isinstance(value, Ticket) else value.ticket).process
        near = process.on_this_node.get(maker)
        if near is None and process.world_rank is None and _is_of_multiprocessing():
            raise UnreachableError(
                f"a {what} can be used only in a rank, and this process is a child of multiprocessing; send it a copy"
            )
        if near is False or (near is None and maker.host != process.me.host):
            raise UnreachableError(f"this {what} is from another node ({maker.host}); memory is shared only within one")
        if near is None and maker.job != process.me.job:
            raise UnreachableError(f"this {what} is from another job, and is valid only in the job that made it")
        return value


def _is_of_multiprocessing() -> bool:
    module = sys.modules.get("multiprocessing")
    return bool(module and module.parent_process())


class Handle:
    """Names an exported array. The memory lives until `release` has been called and the last view is gone."""

    def __init__(self, offer: Offer) -> None:
        self._offer, layout = Sealed(offer), offer.layout
        self._label = f"{layout.dtype.name}{list(layout.shape)} in {offer.ticket.owner or 'host memory'}"

    def __repr__(self) -> str:
        return f"<Handle to {self._label}>"

    def open(self) -> SharedArray:
        """Map the array, in any rank of the exporter's node."""
        offer: Offer = self._offer.open("Handle")
        deferred.collect()
        ledger.check_exporter(offer.ticket)
        return offer.open(Claim(offer.ticket), process.gpu)

    def release(self) -> None:
        """Let go of the array, in the exporter. Views that are already open stay valid."""
        offer: Offer = self._offer.open("Handle")
        if offer.ticket.process != process.me:
            raise Error("only the exporter can release a Handle; an importer just drops its views")
        ledger.revoke(offer.ticket)
        deferred.collect()
