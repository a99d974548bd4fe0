"""Where the ranks of a Group on several nodes post their records."""

import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..algorithms.internode import relays
from ..node.control import RECORD_BYTES
from ..node.membership import Membership
from ..node.mpi_bootstrap import RECORDS_TAG, MpiBootstrap
from ..transport.internode import InternodeTransport
from .agreement import RECORD, SIGNATURE_BITS, Description
from .kinds import digest_of

_WHAT = "make the call"
#: What the node's ranks post, with their records attached. A call of `group.node` uses the same control page.
_MEETING = Description("a call across nodes")
_RECORD = RECORD.pack(digest_of(_MEETING.name) & SIGNATURE_BITS, *[0] * 6)


class AcrossNodes:
    """A Link. Each node's ranks meet first, which names a late or dead neighbour. Then nodes relay their records."""

    def __init__(
        self, membership: Membership, transport: InternodeTransport, confer_on_node: Callable[[Description], object]
    ) -> None:
        world = membership.world
        assert isinstance(world, MpiBootstrap)
        self._world, self._control, self._attached = world, membership.control, array.array("q")
        self._record = b""
        self._settle, self._confer_on_node = transport.settle, confer_on_node
        self._all_meeting = _RECORD * len(membership.ranks)
        order, exchanges = relays(transport.cluster, world.rank, RECORD_BYTES)
        self._records, self._places = np.zeros(world.size, f"V{RECORD_BYTES}"), np.argsort(order)
        self._of_node = self._records[: len(membership.ranks)].view(np.int64)
        self._relays = [world.poster(*exchange, self._records.ctypes.data, RECORDS_TAG) for exchange in exchanges]

    def attach(self, words: Sequence[int]) -> None:
        self._attached = array.array("q", words)

    def post(self, record: bytes) -> None:
        self._record = record

    def meet(self) -> None:
        control = self._control
        self._settle()
        control.attach(memoryview(self._record).cast("q"))
        if control.exchange(_RECORD) != self._all_meeting:
            self._confer_on_node(_MEETING)  # which raises
        self._of_node[:] = control.attachments()
        requests: list[Any] = []
        try:
            for post in self._relays:
                post(requests)
                self._world.complete_all(requests, _WHAT)
        except BaseException:
            for request in requests:
                self._world.abandon(request, self._records)
            raise

    def records(self) -> bytes:
        return self._records.take(self._places).tobytes()

    def attachments(self) -> Sequence[int]:
        return array.array("q", self.allgather(self._attached.tobytes())).tolist()

    def allgather(self, data: bytes) -> bytes:
        return self._world.allgather(data, _WHAT)

    def alltoall(self, data: bytes) -> bytes:
        return self._world.alltoall(data, _WHAT)

    def gather(self, value: object) -> list[Any]:
        return self._world.gather(value, _WHAT)
