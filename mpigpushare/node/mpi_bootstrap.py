"""MPI as the provider of a Bootstrap. Importing this does not load it.

MPI makes a communicator of some ranks only by a blocking call. It is made safe in three steps:
  1. The ranks meet in two nonblocking rounds. One that gives up in the first never posts the second, so none enters.
  2. In the second, a rank does not give up for a second, even at Ctrl-C, and tells all others if it then does. So a
     rank that is through both rounds in a moment can enter at once. A slower one first listens for such a notice.
  3. The call can now last only if a rank is stopped or dead. Under THREAD_MULTIPLE it runs on another thread,
     which this one can leave. Below that level nothing can leave it, and the deadline ends the process.
"""

import collections
import contextlib
import ctypes
import functools
import inspect
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import LaunchError, PeerFailedError
from . import blocking, mpi, waiting
from .bootstrap import GRACE, Bootstrap

if TYPE_CHECKING:
    from mpi4py import MPI

#: Those of collectives across nodes. MPI keeps the order within each. messages/links.py has 3 and 4.
RECORDS_TAG, COLLECT_TAG, DELIVER_TAG = 0, 1, 2
_PROBES = 20  # in a row, since MPI may take several to find a message that has arrived

#: MPI may write to the buffers of a request that was given up until MPI_Finalize, so they are never freed.
_abandoned: list[tuple["MPI.Request", object]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_abandoned))
#: The barriers of Groups that have ended, until every rank has come to them.
_partings: collections.deque[tuple["MPI.Request", "MpiBootstrap"]] = collections.deque()
#: Blocking calls that were left to their threads.
_left: "list[waiting.Background[MPI.Comm]]" = []


class MpiBootstrap(Bootstrap):
    """The ranks of a communicator, which nothing else uses."""

    medium = "MPI"
    _parting: "MpiBootstrap | None" = None
    _all_parted: Callable[[], bool] | None = None

    def __init__(self, comm: "MPI.Intracomm", timeout: float | None) -> None:
        super().__init__(comm.Get_rank(), _world_ranks(comm), timeout)
        self.comm = comm
        self._is_clean = True  # else messages may be on their way, which a new communicator could be given

    @classmethod
    def of(cls, comm: "MPI.Intracomm | None", timeout: float | None) -> "MpiBootstrap":
        """Check and wrap a communicator of the user's, by default COMM_WORLD. Not collective."""
        from mpi4py import MPI

        if not mpi.is_running():
            raise LaunchError("a Group needs MPI: it cannot be made before MPI_Init or after MPI_Finalize")
        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an MPI.Intracomm that this rank belongs to, not {comm!r}")
        mpi.check_launcher()
        return cls(MPI.Intracomm(comm), timeout)  # a subclass's methods might come back here

    def duplicate(self) -> "MpiBootstrap":
        """Return a new Bootstrap of the same ranks."""
        comm, request = inspect.unwrap(type(self.comm).Idup)(self.comm)  # that of `run --direct` would make it direct
        self.complete(request, "make the Group", comm)
        return MpiBootstrap(comm, self.timeout)

    def prime(self, users: "MpiBootstrap") -> None:
        """Make the first reduction of objects on the user's communicator, which has the same ranks.

        mpi4py 4.1 holds the GIL in that while it waits for the other ranks, so later it could stop our requests.
        """
        self._call_together(functools.partial(users.comm.allreduce, 0), "make the Group")

    def allgather(self, data: bytes, what: str) -> bytes:
        joined = bytearray(self.size * len(data))
        self.complete(self.comm.Iallgather(data, joined), what, data, joined)
        return bytes(joined)

    def alltoall(self, data: bytes, what: str) -> bytes:
        """Send each rank its equal part of some bytes, and join the parts received in rank order."""
        joined = bytearray(len(data))
        self.complete(self.comm.Ialltoall(data, joined), what, data, joined)
        return bytes(joined)

    def node(self) -> "MpiBootstrap":
        from mpi4py import MPI

        call = functools.partial(self.comm.Split_type, MPI.COMM_TYPE_SHARED, self.rank)
        return MpiBootstrap(MPI.Intracomm(self._call_together(call, "make the Group")), self.timeout)

    def split(self, colors: Sequence[int | None], keys: Sequence[int]) -> "MpiBootstrap | None":
        from mpi4py import MPI

        color = colors[self.rank]
        number = MPI.UNDEFINED if color in (None, MPI.UNDEFINED) else colors.index(color)
        call = functools.partial(self.comm.Split, number, sorted(keys).index(keys[self.rank]))
        comm = self._call_together(call, "split the Group")
        return None if comm == MPI.COMM_NULL else MpiBootstrap(MPI.Intracomm(comm), self.timeout)

    def prepare_parting(self) -> None:
        """Make `part` possible. Collective. It has a communicator of its own, since it may meet any other call."""
        self._parting = self.duplicate()

    def part(self) -> None:
        """Tell the other ranks that this one takes no more messages. This waits for none of them."""
        parting, self._parting = self._parting, None
        if not parting or not mpi.may_call():
            return
        _partings.append((request := parting.comm.Ibarrier(), parting))
        self._all_parted = request.Test
        for _ in range(len(_partings)):
            with contextlib.suppress(IndexError):  # another thread may be at this too
                request, parting = _partings.popleft()
                parting.close() if request.Test() else _partings.append((request, parting))

    def have_all_parted(self) -> bool:
        return bool(self._all_parted and self._all_parted())

    def close(self) -> None:
        if self._parting:
            self._parting.close()
        if self._is_clean and self.comm and mpi.is_running():
            self.comm.Free()

    @staticmethod
    def abort(status: int) -> None:
        if not mpi.is_running():
            Bootstrap.abort(status)
        from mpi4py.run import set_abort_status

        if mpi.world_size() > 1:
            time.sleep(mpi.LAST_WORDS)
            set_abort_status(status)
        elif not hasattr(sys, "last_value"):  # else Python's own status is not zero
            set_abort_status(status)

    def complete(self, request: "MPI.Request", what: str, *buffers: object) -> None:
        """Wait for a request. If that raises, the request and its buffers are kept for good."""
        try:
            if not request.Test():
                self.wait(request.Test, what)
        except BaseException:
            self.abandon(request, buffers)
            raise

    def poster(
        self, sends: Sequence[tuple[int, int, int]], receives: Sequence[tuple[int, int, int]], base: int, tag: int
    ) -> Callable[[list["MPI.Request"]], None]:
        """Return what starts some messages and adds their requests to a list.

        Each is a peer, an offset from the address `base`, and a length.
        """
        comm, buffer = self.comm, mpi.loaded().buffer.fromaddress
        sends = sorted(sends, key=lambda send: (send[0] - self.rank) % self.size)  # lest all begin with one receiver
        calls = [
            (start, buffer(base + offset, nbytes), peer)
            for start, messages in ((comm.Irecv, receives), (comm.Isend, sends))
            for peer, offset, nbytes in messages
        ]

        def post(requests: list["MPI.Request"]) -> None:
            for start, data, peer in calls:
                requests.append(start(data, peer, tag))

        return post

    def complete_all(self, requests: list["MPI.Request"], what: str) -> None:
        """Wait for some requests, and empty their list. If that raises, the caller must `abandon` the rest."""

        def are_done() -> bool:
            while requests and requests[-1].Test():
                requests.pop()
            return not requests

        if not are_done():
            self.wait(are_done, what)

    def receive(self, tag: int) -> tuple[int, bytes] | None:
        """Return a short message that has come from any rank, and its sender."""
        from mpi4py import MPI

        status = MPI.Status()
        if (message := self.comm.Improbe(MPI.ANY_SOURCE, tag, status)) is None:
            return None
        message.Recv(data := bytearray(status.Get_count()))
        return status.Get_source(), bytes(data)

    def abandon(self, request: "MPI.Request | None", buffers: object) -> None:
        """Keep a request and its buffers for good. Messages may be on their way, so the communicator is kept too."""
        if request:
            _abandoned.append((request, buffers))
        self._is_clean = False

    def _call_together(self, call: Callable[[], Any], what: str) -> Any:
        """Make a blocking collective call on every rank, or on none."""
        if self.size == 1:
            return call()
        was_clean, self._is_clean = self._is_clean, False
        with blocking.ctrl_c_held() as deliver:
            self._meet(what, deliver)
            comm = call_with_deadline(call, self, what, deliver)
        self._is_clean = was_clean
        return comm

    def _meet(self, what: str, deliver: Callable[[], object]) -> None:
        """Return once it is known that no rank has given up, or will. `deliver` raises a Ctrl-C that was held."""
        from mpi4py import MPI

        start = time.monotonic()
        self._barrier(what, 0.0, deliver)
        try:
            self._barrier(what, GRACE, deliver)
        except BaseException:
            others = (rank for rank in range(self.size) if rank != self.rank)
            _abandoned.extend((self.comm.Isend(b"", rank, mpi.NOTICE_TAG), None) for rank in others)
            raise
        if (now := time.monotonic()) - start < GRACE / 2:
            return
        end, notice = now + GRACE / 4, MPI.Status()
        while True:
            is_over = time.monotonic() > end
            if any(self.comm.Iprobe(MPI.ANY_SOURCE, mpi.NOTICE_TAG, notice) for _ in range(_PROBES)):
                quitter = self.labels[notice.Get_source()]
                raise PeerFailedError(f"rank {quitter} gave up waiting for the other ranks to {what}")
            if is_over:
                return
            time.sleep(GRACE / 100)

    def _barrier(self, what: str, at_least: float, deliver: Callable[[], object]) -> None:
        request = self.comm.Ibarrier()
        try:
            self.wait(request.Test, what, at_least, deliver)
        except BaseException:
            _abandoned.append((request, None))
            raise


def call_with_deadline(
    call: Callable[[], "MPI.Comm"], ranks: Bootstrap, what: str, poll: Callable[[], object] | None = None
) -> "MPI.Comm":
    """Make a blocking call that all of some ranks have come to."""
    if not mpi.is_thread_multiple():
        with blocking.fatal_deadline(ranks.timeout, ranks.awaited(what)):
            return call()
    _left.append(background := waiting.Background(call))
    ranks.wait(background.is_done, what, GRACE, poll)
    _left.remove(background)
    return background.result()


def any_unanswered() -> bool:
    """Say whether some rank has never come to a meeting that this one gave up on."""
    return not all(request.Test() for request, _ in _abandoned)


def is_stuck() -> bool:
    """Say whether a thread is still in a blocking call that was given up, which MPI_Finalize does not allow."""
    return not all(background.is_done() for background in _left)


def _world_ranks(comm: "MPI.Intracomm") -> Sequence[int | None]:
    from mpi4py import MPI

    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        if own.Compare(world) == MPI.IDENT:
            return range(own.Get_size())
        return [None if rank == MPI.UNDEFINED else rank for rank in own.Translate_ranks(None, world)]
    finally:
        own.free()
        world.free()
