"""DeviceBackend: a Group that any thread may call, and its open Works.

NCCL runs a group's collectives and batches of messages on one stream, so that each sees the results of those before it,
and its end is theirs too. Here those stand in a *line*, and are finished in its order.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch

from .. import seam
from ..calls.request import Request
from ..errors import Error, TimeoutError
from ..group import Group
from ..node import waiting
from .forms import GroupCalls, Tensor, movable, writable
from .work import CapturedWork, Work

_OURS = "mpigpushare"  # begins the names of the library's threads
_FEW = 4  # open Works
#: Those that are open.
backends: "list[DeviceBackend]" = []
_known_deaths: set[object] = set()
_End = tuple[Any, Any]


class DeviceBackend:
    """A process group has one for CPU tensors and one for CUDA tensors, so that two threads can use one each."""

    def __init__(self, group: Group, timeout: float | None) -> None:
        """Collective."""
        self.group, self.timeout = group, timeout
        self.ordinal = group.device.ordinal if group.device else None
        self.device = torch.device("cuda", self.ordinal) if group.device else None
        self.shares_gpu = bool(group.device) and seam.shares_gpu(group)
        self.is_closed = self.is_exiting = False
        #: The open Works in the order of their calls, and those of them in the line. They keep their tensors.
        self.open: dict[Work, None] = {}
        self.line: dict[Work, None] = {}
        # The stream and event at which a Work of the line was last finished; and likewise a loose one.
        self._end: _End | None = None
        self._loose_end: _End | None = None
        self._lock = threading.RLock()  # of the Group, which takes one thread's call at a time
        self._side: Any = None
        self._streams: dict[int, Any] = {}  # by handle, since making one takes longer than all else here
        self._crowd = 1
        self._done = Work(self, GroupCalls(group.rank, group.size), None, False)
        seam.allow_leftovers(group)
        if self.shares_gpu:
            seam.stay_on_callers_stream(group)
        backends.append(self)

    def run(self, translation: GroupCalls, stream: Any, timeout: timedelta | None = None) -> Work:
        """Carry out a blocking collective. As with NCCL, there is nothing left to wait for."""
        if timeout or self.line or _has_company():
            self.start(translation, stream).wait(timeout)
            return self._done
        if stream:
            self.follow_line(stream)
        self._call(translation)
        return self._done

    def capture(self, translation: GroupCalls) -> CapturedWork:
        """Add a collective to the graph that is being captured. The ranks agree at once, even if it is asynchronous."""
        self._call(translation)
        return CapturedWork(translation.result, self.device)

    def start(self, translation: GroupCalls, stream: Any) -> Work:
        """Start a collective. This waits for no rank."""
        self._let_go()
        if stream:
            _follow(self._loose_end, stream)
        work = Work(self, translation, stream, True)
        with self._lock:  # the line has the order of the calls
            work.requests = [self.group.start(name, x, out, **keywords) for name, x, out, keywords in translation.calls]
            self.keep(work)
        return work

    def barrier(self, timeout: timedelta | None) -> Work:
        translation = GroupCalls(self.group.rank, self.group.size)
        translation.barrier(None)
        return self.run(translation, None, timeout)

    def start_barrier(self) -> Work:
        """Start a barrier. Waiting for it also waits on the CPU for the current stream."""
        translation = GroupCalls(self.group.rank, self.group.size)
        translation.barrier(stream := self.stream() if self.device and torch.cuda.is_initialized() else None)
        return self.start(translation, stream)

    def message(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        """Start a "send" or a "recv" that stands alone."""
        work = self.for_messages(name, False)
        self.add_message(work, name, tensor, peer, tag)
        self.keep(work)
        return work

    def for_messages(self, name: str, is_batch: bool) -> Work:
        """Return a Work that has no message yet, and is to be kept once it has all."""
        self._let_go()
        return Work(self, GroupCalls(self.group.rank, self.group.size, name), self.stream(), is_batch)

    def add_message(self, work: Work, name: str, tensor: Tensor, peer: Any, tag: int) -> None:
        if work.is_in_line:
            (alone := GroupCalls(self.group.rank, self.group.size)).message(tensor, name == "recv")
            self.make_way(alone, tensor)
            self.follow_line(self.stream())
        with self._lock:
            start = self.group.isend if name == "send" else self.group.irecv
            work.requests.append(start(movable(writable(tensor)), peer, tag=tag))
        work.translation.message(tensor, name == "recv")
        work.peer = peer

    def keep(self, work: Work) -> None:
        self.open[work] = None
        if work.is_in_line:
            self.line[work] = None

    def make_way(self, translation: GroupCalls, arguments: object) -> bool:
        """Finish the Works whose tensors a new call uses, unless the Group orders the two. Say if there were any."""
        for work in reversed(self.line.copy()):
            if translation.conflicts_with(work.translation, arguments):
                work.finish_in_order()
                return True
        return False

    def refuse(self, error: Exception) -> NoReturn:
        """Raise a bad argument of a collective, and tell the other ranks."""
        with self._lock:
            seam.refuse(self.group, error)

    def up_to(self, work: Work) -> list[Work]:
        """Return the Works that have to be finished for one to be, in their order."""
        line = list(self.line) if work in self.line else []
        return line[: line.index(work) + 1] if work in line else [work]

    def forget(self, work: Work) -> None:
        self.open.pop(work, None)
        self.line.pop(work, None)

    def wait(self, request: Request, is_message: bool) -> Any:
        """The Group's wait for a message keeps other threads out, though the peer may need a call of theirs first."""
        if not is_message:
            return request.wait()
        if not seam.is_done(request) and _has_company():
            group = self.group
            self.until(lambda: seam.has_met(group, request), self.timeout, lambda: seam.awaited(group, request))
        with self._lock:
            return request.wait()

    def ranks_come(self, work: Work, seconds: float) -> bool:
        """Say whether the other ranks make their calls for a Work within some time."""
        try:
            waiting.until(lambda: all(seam.has_met(self.group, each) for each in work.requests), seconds)
        except Error:  # whoever finishes the Work meets any other than this timeout again
            return False
        return True

    def until(self, ready: Callable[[], bool], timeout: float | None, awaited: Callable[[], str]) -> None:
        """Wait, and at the deadline fail the Group on all ranks."""
        try:
            waiting.until(ready, timeout, awaited)
        except TimeoutError as error:
            seam.fail(self.group, error)
            raise

    def stream(self) -> Any:
        """Return the current stream, or None on the CPU."""
        if self.ordinal is None:
            return None
        handle = torch._C._cuda_getCurrentRawStream(self.ordinal)
        if handle and torch.cuda.is_current_stream_capturing():
            raise Error("a message, a barrier or the wait for an earlier call cannot be captured in a CUDA graph")
        return self._streams.get(handle) or self._streams.setdefault(handle, torch.cuda.current_stream(self.device))

    def is_capturing(self) -> bool:
        if self.ordinal is None:
            return False
        return bool(torch._C._cuda_getCurrentRawStream(self.ordinal) and torch.cuda.is_current_stream_capturing())

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Make a stream of our own current. Without its GPU, going back would make a context on a thread's GPU 0."""
        with torch.cuda.device(self.ordinal):
            self._side = self._side or torch.cuda.Stream(self.device)
            with torch.cuda.stream(self._side):
                yield

    def for_futures(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which to complete a future. With a GPU of its own, a rank's stream goes on meanwhile."""
        return contextlib.nullcontext() if self.ordinal is None or self.shares_gpu else self.on_side_stream()

    def note_end(self, stream: Any, event: Any, is_loose: bool) -> None:
        self._end = stream, event
        if is_loose:
            self._loose_end = self._end

    def follow_line(self, stream: Any) -> None:
        """Put a stream behind the Works of the line that are finished."""
        _follow(self._end, stream)

    def has_line_passed(self) -> bool:
        return not (end := self._end) or bool(end[1].query())

    def synchronize(self) -> None:
        """Wait on the CPU for the line, and for the current stream."""
        for work in self.line.copy():
            work.finish()
        if self.device and torch.cuda.is_initialized():
            self.follow_line(stream := self.stream())
            stream.synchronize()

    def close(self) -> None:
        """Finish what the program has not waited for, and close the Group. Raise its failure if no call has yet."""
        try:
            for work in self.open.copy():
                is_receive = work.translation.is_message and work.translation.written
                if not is_receive or self.ranks_come(work, 0):
                    work.finish()
        finally:
            with self._ending():
                seam.close_alone(self.group)

    def abort(self) -> None:
        """Fail the Group, which ends every wait on it, and leave it."""
        seam.fail(self.group, Error("the process group was aborted"))
        self.leave()

    def leave(self) -> None:
        """Close the Group without waiting for any rank."""
        with self._ending():
            seam.leave(self.group)

    def _call(self, translation: GroupCalls) -> None:
        with self._lock:
            for name, x, out, keywords in translation.calls:
                translation.returned.append(seam.call(self.group, name, x, out, **keywords))
        translation.conclude()

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        self.is_closed = True
        if self in backends:
            backends.remove(self)
        for work in self.open.copy():
            work.await_background()
        try:
            with self._lock:
                yield
        finally:
            for work in self.open.copy():
                work.cancel()

    def _let_go(self) -> None:
        """Whenever the open Works have doubled, finish those that have ended: the program may have dropped them."""
        if len(self.open) <= max(self._crowd, _FEW):
            self._crowd = min(self._crowd, 2 * len(self.open))
            return
        is_line_held_up = False
        for work in self.open.copy():
            if not (work.is_in_line and is_line_held_up):
                has_ended = all(map(seam.is_done, work.requests)) and work.has_ended()
                is_line_held_up |= work.is_in_line and not has_ended
        self._crowd = 2 * len(self.open)


def _follow(end: _End | None, stream: Any) -> None:
    if end and end[0] is not stream and not end[1].query():
        stream.wait_event(end[1])


def _has_company() -> bool:
    """Say whether another thread could call. A blocking call of a Group's would keep it out."""
    own = threading.get_ident()
    return any(each.ident != own and not each.name.startswith(_OURS) for each in threading.enumerate())


def excuse_known_deaths() -> None:
    """A rank's death fails each of its Groups. Once one has raised it, the others need not at their end."""
    for backend in backends:
        if seam.has_raised(backend.group):
            _known_deaths.update(seam.dead(backend.group))
    for backend in backends:
        if (dead := seam.dead(backend.group)) and dead <= _known_deaths:
            seam.excuse(backend.group)


def prepare_exit() -> None:
    """A thread that is in PyTorch's C++ when the interpreter ends would abort the process."""
    excuse_known_deaths()
    for backend in backends:
        backend.is_exiting = True
        for work in backend.open.copy():
            work.await_background()
