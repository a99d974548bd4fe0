"""A Group that a thread makes once its ranks have GPUs, so that no call waits for it. Until then calls are staged.

1. A rank that knows its GPU tells the others, and waits until they have told it.
2. Each tells the others to go ahead; or, if it is exiting or has freed the communicator, not to. Only the ranks'
   threads are needed from here on, so a rank that exits waits for its own.
3. They make the Group, and set up its GPUs with a first call.
4. Each holds up its program's reductions while they find the most that any has started. Later ones use the Group.
"""

import atexit
import functools
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

from mpi4py import MPI

from ... import seam
from ...cuda import driver, streams
from ...cuda.device import Gpu
from ...errors import summarize
from ...group import Group
from ...node import gpu_choice, mpi, process, shutdown, waiting
from ...node.bootstrap import Bootstrap
from ...node.mpi import MpiBootstrap
from ...settings import log
from ...sharing import legacy
from ..copy_stream import CopyStream
from ..once import once
from ..original import Original
from ..regions import Region
from . import operations, places

MOST_GROUPS = 16
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.05
_BRIEF_LIFE = 0.01  # seconds; a communicator that is freed sooner sends no offer, which nobody would receive
_isend, _recv, _iprobe = (Original(MPI.Comm, name).function for name in ("Isend", "Recv", "Iprobe"))
_test = Original(MPI.Request, "Test").function

#: Set when the process exits or MPI is finalised.
is_ending = threading.Event()
#: The threads that must have ended by then.
threads: set[threading.Thread] = set()
_started: "set[LazyGroup]" = set()  # until they have failed or been closed
_sends: list[MPI.Request] = []  # to ranks that may never listen


class Members(MpiBootstrap):
    """Some ranks of a node's communicator, and a tag that is theirs.

    They get no communicator of their own: in Open MPI, making one can hold up another thread that makes one.
    """

    def __init__(self, comm: MPI.Intracomm, ranks: Sequence[int], world_ranks: Sequence[int], tag: int) -> None:
        Bootstrap.__init__(self, ranks.index(comm.Get_rank()), world_ranks, None)
        self.comm, self._ranks, self._tag = comm, ranks, tag

    def tell(self, data: bytes) -> list[MPI.Request]:
        return [_isend(self.comm, data, rank, self._tag) for rank in self._ranks]

    def count_told(self) -> int:
        """Return the number of ranks whose next message has arrived."""
        return sum(_iprobe(self.comm, rank, self._tag) for rank in self._ranks)

    def listen(self, length: int, what: str) -> bytes:
        self.wait(lambda: self.count_told() == self.size, what)
        parts = [bytearray(length) for _ in self._ranks]
        for rank, part in zip(self._ranks, parts, strict=True):
            _recv(self.comm, part, rank, self._tag)
        return b"".join(parts)

    def allgather(self, data: bytes, what: str) -> bytes:
        sends = self.tell(data)
        joined = self.listen(len(data), what)
        self.wait(lambda: all(map(_test, sends)), what)
        return joined

    def node(self) -> "Members":
        return self

    def split(self, colors: Sequence[int | None], keys: Sequence[int]) -> NoReturn:
        raise NotImplementedError

    def close(self) -> None:
        pass


class LazyGroup:
    stream: CopyStream  # of its own, once it has been made

    def __init__(self, members: Members, set_up: Callable[[Group, CopyStream, Region], None]) -> None:
        """`set_up` makes the first call on every rank, with a few bytes on the GPU. Not collective."""
        self._members, self._set_up = members, set_up
        self.gpu: Gpu | None = None
        self.group: Group | None = None
        #: Why there is no Group.
        self.reason = "waiting until every rank uses a GPU"
        self.is_settled = threading.Event()
        #: Calls on the Group that have not completed. It is not closed before they have.
        self.open_calls = 0
        self._counting, self._count, self._first = threading.Lock(), 0, 0
        self._is_started, self._is_closed = False, threading.Event()

    def start(self, gpu: Gpu | None) -> None:
        """Offer a GPU. Without one, take that in use if another rank has made an offer."""
        with operations.lock:
            self.gpu = self.gpu or gpu
            if self._is_started:
                return
            self._is_started = True
        if has_room(1):
            _started.add(self)
            spawn(self._run, "mpigpushare-direct-setup")
        else:
            self.reason = f"over {MOST_GROUPS} Groups for direct calls"
            self.is_settled.set()
            _warn_of_bound()

    def for_next_reduction(self) -> Group | None:
        """Return the Group on every rank, or on none."""
        with self._counting:
            self._count += 1
            return self.group if self._count > self._first else None

    def close(self) -> None:
        """Have the Group closed when all ranks have finished with it. This waits for none."""
        self._is_closed.set()

    def _run(self) -> None:
        try:
            if self._agree():
                self._make()
        except Exception as error:
            self.reason = "the ranks' Group could not be made"
            if not self._members.rank:
                log.warning("direct calls are staged through the host, which is slower: %s", summarize(error))
        finally:
            self.is_settled.set()
        if group := self.group:
            threads.discard(thread := threading.current_thread())
            self._is_closed.wait()
            threads.add(thread)
            while self.open_calls and not is_ending.wait(_LONGEST_NAP):
                pass
            if not is_ending.is_set():
                seam.leave(group)
                streams.destroy_stream(self.stream.gpu, self.stream.handle)
        _started.discard(self)

    def _agree(self) -> bool:
        if self._is_closed.wait(_BRIEF_LIFE):
            return False
        members, nap, has_offered = self._members, _SHORTEST_NAP, False
        while (told := members.count_told()) < members.size:
            if told and not self.gpu and driver.is_initialized():
                self.gpu = gpu_choice.programs_gpu()
            if self.gpu and not has_offered:
                _sends.extend(members.tell(b"1"))
                nap, has_offered = _SHORTEST_NAP, True
            if is_ending.wait(nap) or self._is_closed.is_set():
                _sends.extend(members.tell(b"0") if has_offered else ())
                return False
            nap = min(1.2 * nap, _LONGEST_NAP)
        members.listen(1, "offer a GPU")
        self.reason = "the ranks' Group is still being made"
        _sends.extend(members.tell(b"1"))
        if b"0" in members.listen(1, "make the Group"):
            self.reason = "a rank has left"
            return False
        with operations.lock:
            _sends[:] = [each for each in _sends if not _test(each)]
        return True

    def _make(self) -> None:
        members, gpu = self._members, self.gpu
        assert gpu
        streams.ignore_captures(gpu)
        with gpu.current():
            group = Group(members, device=gpu.ordinal, timeout=None)
            seam.disown_timeout(group)
            seam.allow_leftovers(group)
            members.confirm(functools.partial(self._allocate, gpu), "allocate")
            members.confirm(functools.partial(self._set_up, group, self.stream, self._sample), "make a first call")
        with self._counting:
            self._first = max(members.gather(self._count, "count their calls"))
            self.group = group

    def _allocate(self, gpu: Gpu) -> None:
        """The sample is kept, since other ranks map it, and would unmap it only in a later call."""
        self.stream, memory = CopyStream(gpu), legacy.allocate(gpu, 4)
        self._sample = places.numbers(memory, memory.ptr, (4,), "uint8", True)


def has_room(count: int) -> bool:
    """Say whether this process may start so many more."""
    return len(_started) + count <= MOST_GROUPS


@once
def _warn_of_bound() -> None:
    if not MPI.COMM_WORLD.Get_rank():
        log.warning(
            "direct calls have %d Groups, so further ones are staged, which is slower; free the communicators and "
            "persistent reductions that are no longer needed",
            MOST_GROUPS,
        )


def spawn(target: Callable[[], None], name: str) -> None:
    """Run a function on a thread that ends, or no longer uses MPI, before MPI does."""

    def run() -> None:
        waiting.thread.is_background = True
        try:
            target()
        finally:
            threads.discard(thread)

    _install()
    threads.add(thread := threading.Thread(target=run, name=name, daemon=True))
    thread.start()


@once
def _install() -> None:
    shutdown.install(MpiBootstrap)  # first, since the last handler to be registered is the first to run
    atexit.register(_end)
    mpi.before_finalize(_end)


def _end() -> None:
    if not process.forked:
        is_ending.set()
        waiting.until(lambda: not threads, None, lambda: "this rank is exiting while a Group is being made")
