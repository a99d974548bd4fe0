"""What the direct communicators of one node share: a communicator of ours, the announcements on it, and a Group."""

import collections
import itertools
import struct
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI

from ... import seam
from ...group import Group
from ...node import waiting
from ...settings import log
from ..copy_stream import CopyStream
from ..once import once
from ..original import Original
from ..regions import Region
from ..spans import Span
from . import lazy_group, operations
from .lazy_group import LazyGroup, Members
from .operations import Operation

#: A communicator's number, the sender's rank in it, and a tag.
Envelope = tuple[int, int, int]
#: The bytes that a note stands for, and their tag in the Group.
Announcement = tuple[int, int]

#: Up to here, MPI carries a message through the host in less time than it takes to tell the receiver where it is.
SMALL_BYTES = 128 << 10
SMALL, OTHER_GPU = "small, so this is quicker", "the array is on a second GPU"

_RECORD = struct.Struct("5q")
_TAG = 0
_MOST_UNTESTED = 32
_LEAST_SWEPT = 8
#: Seconds between the progress thread's looks, each of which takes the GIL from the program.
_INTERVAL, _IDLE_INTERVAL = 0.005, 0.05
_IDLE_AFTER = 200  # looks
_isend, _recv, _iprobe = (Original(MPI.Comm, name).function for name in ("Isend", "Recv", "Iprobe"))
_test = Original(MPI.Request, "Test").function
_in_use: "set[Hub]" = set()  # those that have had messages since the progress thread last looked


class Hub:
    """It lasts as long as the process. Its methods are called under the lock."""

    courier: seam.Courier  # no rank uses the Group before all have one

    def __init__(self, comm: MPI.Intracomm) -> None:
        """`comm` has the node's ranks, and is the hub's own."""
        self.comm, self.ranks = comm, comm.Get_group()
        self.highest_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.group = LazyGroup(self.members(range(comm.Get_size()), 0), self._set_up)
        self.announced: dict[Envelope, collections.deque[Announcement]] = {}
        #: By a communicator's number, while it has receives that may be for notes: what advances those.
        self.receiving: dict[int, Callable[[], None]] = {}
        self._record, self._status = bytearray(_RECORD.size), MPI.Status()
        self._incoming = [self._record, _RECORD.size, MPI.BYTE]
        self._sending: list[Operation] = []
        self._most_sending = _LEAST_SWEPT
        self._sends: list[MPI.Request] = []
        self.serials = itertools.count(1)
        operations.progress.append(self._advance)
        _start_progress()

    def tag(self, number: int, is_for_group: bool) -> int:
        """Return the tag on the hub's communicator that belongs to a number."""
        return 1 + 2 * (number % (self.highest_tag // 2)) + is_for_group

    def members(self, ranks: Sequence[int], number: int) -> Members:
        world = MPI.COMM_WORLD.Get_group()
        world_ranks = self.ranks.Translate_ranks(list(ranks), world)
        world.free()
        return Members(self.comm, ranks, world_ranks, self.tag(number, True))

    def why_staged(self, span: Span) -> str:
        """Return the reason why the Group is not to carry a message, if there is one."""
        group = self.group
        if not group.group:
            if not group.gpu:
                group.start(span.stream.gpu)
            return group.reason
        if group.gpu is not span.stream.gpu:
            return OTHER_GPU
        return SMALL if span.nbytes <= SMALL_BYTES and self._stages_small else ""

    def watch(self, send: Operation) -> None:
        """Have a send let go of its array when it is done, even if the program never waits for it."""
        self._sending.append(send)
        if len(self._sending) > self._most_sending:
            self._sweep()

    def hurry(self) -> None:
        """Keep the progress thread from going idle."""
        _in_use.add(self)

    def announce(self, peer: int, envelope: Envelope, nbytes: int, serial: int) -> None:
        request = _isend(self.comm, _RECORD.pack(*envelope, nbytes, serial), peer, _TAG)
        self._sends.append(request)
        if len(self._sends) >= _MOST_UNTESTED and len(self._sends).bit_count() == 1:
            self._sends = [each for each in self._sends if not _test(each)]

    def find(self, envelope: Envelope, takes: bool) -> Announcement | None:
        """Return the oldest announcement with an envelope, if it has come."""
        while not (queue := self.announced.get(envelope)):
            if not self._read():
                return None
        if not takes:
            return queue[0]
        if len(queue) == 1:
            del self.announced[envelope]
        return queue.popleft()

    def _sweep(self) -> None:
        for send in self._sending:
            if send.advance():
                send.close()
        self._sending = [send for send in self._sending if not send.is_done]
        self._most_sending = 2 * len(self._sending) + _LEAST_SWEPT

    def _read(self) -> bool:
        if not _iprobe(self.comm, MPI.ANY_SOURCE, _TAG, self._status):
            return False
        _recv(self.comm, self._incoming, self._status.source, _TAG)  # MPICH 5.0 can hang on ANY_SOURCE across hosts
        _in_use.add(self)
        fields = _RECORD.unpack(self._record)
        self.announced.setdefault(fields[:3], collections.deque()).append(fields[3:])
        return True

    def _advance(self) -> None:
        """Fetch the messages whose senders may be waiting, although the program has not asked for them."""
        if self.group.gpu:
            waiting.spare_captures(self.group.gpu)
        while self._read():
            pass
        for number in {envelope[0] for envelope in self.announced} & self.receiving.keys():
            self.receiving[number]()
        self._sweep()
        if self.receiving or self._sending:
            _in_use.add(self)
        if self.group.group:
            self.courier.look_after(operations.flushes)

    def _set_up(self, group: Group, stream: CopyStream, x: Region) -> None:
        group.sendrecv(
            x, (group.rank + 1) % group.size, source=(group.rank - 1) % group.size, out=x, stream=stream.handle
        )
        stream.finish()
        self.courier = seam.courier(group)
        # The Group's copies take fewer turns of a time-sliced GPU.
        self._stages_small = not group.allreduce(np.array([self.courier.is_time_sliced]), op="lor")[0]


@once
def _start_progress() -> None:
    """A rank that has posted a receive may wait in any of MPI's calls, and its sender for it."""

    def run() -> None:
        idle = _IDLE_AFTER
        try:
            while not lazy_group.is_ending.wait(_INTERVAL if idle < _IDLE_AFTER else _IDLE_INTERVAL):
                idle = 0 if _in_use else idle + 1
                _in_use.clear()
                operations.advance_all()
        except Exception:  # the program's own calls still advance them, and raise
            log.debug("direct messages no longer advance in the background", exc_info=True)

    lazy_group.spawn(run, "mpigpushare-direct")
