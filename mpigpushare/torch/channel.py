"""Channel: a Group that any thread may call, and its Works that are not finished."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch

from .. import seam as front_end
from ..calls.request import Request
from ..errors import Error, TimeoutError
from ..group import Group
from ..node import waiting
from . import seam
from .agenda import Agenda, Choice
from .arrivals import Arrivals
from .forms import Call, Tensor, Translation, movable, writable
from .futures import Future
from .work import Work

_OURS = "mpigpushare"  # begins the names of the library's threads
#: Those that are open.
channels: "list[Channel]" = []
_known_deaths: set[object] = set()


class Channel:
    """A process group has one for CPU tensors and one for CUDA tensors, so that two threads can use one each."""

    def __init__(self, group: Group, timeout: float | None, arrivals: Arrivals | None = None) -> None:
        """There are `arrivals` where ranks share a GPU."""
        self.group, self.timeout, self.arrivals = group, timeout, arrivals
        self.ordinal = group.device.ordinal if group.device else None
        self.device = torch.device("cuda", self.ordinal) if group.device else None
        self.lock, self.agenda = threading.RLock(), Agenda()
        #: Those that have requests, in the order of their calls. This keeps their tensors if the program drops them.
        self.open: dict[Work, None] = {}
        self._futures = concurrent.futures.ThreadPoolExecutor(1, f"{_OURS}-futures")
        self._side: Any = None
        self._streams: dict[int, Any] = {}  # by handle, since making one takes longer than all else here
        self._crowd = 1
        self._done = Work(self, None, Translation(group.rank, group.size))
        front_end.allow_leftovers(group)
        channels.append(self)

    def run(self, translation: Translation, stream: Any, timeout: timedelta | None = None) -> Work:
        """Carry out a blocking collective. As with NCCL, there is nothing left to wait for."""
        if self.agenda.unfinished:
            self.agenda.catch_up(self.may_block)
        if requests := self.hand_over(translation.calls, translation.returned, bool if timeout else self.may_block):
            Work(self, stream, translation).follow(requests).wait(timeout)
        else:
            self.finish_before(None)
            for step in translation.after:
                step()
        return self._done

    def start(self, translation: Translation, stream: Any) -> Work:
        """Start a collective, or put it on the agenda. This waits for no rank."""
        work, agenda = Work(self, stream, translation), self.agenda
        if (self.arrivals or agenda.unfinished) and not agenda.is_in_step():
            agenda.add(work)
            if not self.arrivals:
                agenda.hurry()
        elif requests := self.hand_over(translation.calls, translation.returned, bool):
            self.keep(work.follow(requests))
        return work

    def barrier(self, timeout: timedelta | None) -> Work:
        translation = Translation(self.group.rank, self.group.size)
        translation.barrier(None)
        return self.run(translation, None, timeout)

    def start_barrier(self) -> Work:
        """Start a barrier. Waiting for it also waits on the CPU for the current stream."""
        translation = Translation(self.group.rank, self.group.size)
        translation.barrier(self.stream() if self.device and torch.cuda.is_initialized() else None)
        return self.start(translation, None)

    def message(self, start: Callable[..., Request], tensor: Tensor, peer: int | None, tag: int) -> Work:
        """Start the Group's isend or irecv."""
        stream, translation = self.stream(), Translation(self.group.rank, self.group.size)
        translation.result.append(tensor)
        with self.lock:
            request = start(movable(writable(tensor)), peer, tag=tag)
        return self.keep(Work(self, stream, translation).follow_message(request, peer))

    def hand_over(self, calls: Sequence[Call], returned: list[Any], makes: Choice) -> Sequence[Request]:
        """Make a collective's calls and note what they have returned, or start them and return their requests."""
        group = self.group
        with self.lock:
            if self.arrivals:
                self.arrivals.note()
            if not makes():
                return [group.start(name, x, out, **keywords) for name, x, out, keywords in calls]
            for name, x, out, keywords in calls:
                if x is None:
                    group.barrier()
                else:
                    returned.append(getattr(group, name)(x, out=out, **keywords))
        return ()

    def finish_before(self, last: Work | None) -> None:
        """Finish the open collectives before one that has run, since NCCL runs all on one stream."""
        for work in self.open.copy():
            if not work.is_message and (not last or work.number < last.number) and work.is_ready():
                work.finish_here()

    def may_block(self) -> bool:
        """Say whether to make a call that is waited for. That keeps other threads out, whose calls a rank may need."""
        return bool(self.arrivals and self.arrivals.all_come()) or not self._has_company()

    def refuse(self, error: Exception) -> NoReturn:
        """Raise a bad argument of a collective, and tell the other ranks."""
        self.agenda.catch_up(self.may_block)
        with self.lock:
            if self.arrivals:
                self.arrivals.note()
            seam.refuse(self.group, error)

    def stream(self) -> Any:
        """Return the current stream, or None on the CPU."""
        if self.ordinal is None:
            return None
        handle = torch._C._cuda_getCurrentRawStream(self.ordinal)
        if handle and torch.cuda.is_current_stream_capturing():
            raise Error(
                "mpigpushare's torch.distributed calls cannot be captured in a CUDA graph. Call them between graphs, "
                "or capture a plan of an mpigpushare.Group"
            )
        return self._streams.get(handle) or self._streams.setdefault(handle, torch.cuda.current_stream(self.device))

    def is_current(self, stream: Any) -> bool:
        return self._streams.get(torch._C._cuda_getCurrentRawStream(self.ordinal)) is stream

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Make a stream current. Without its GPU, going back would make a context on a new thread's GPU 0."""
        if stream:
            with torch.cuda.device(self.ordinal), torch.cuda.stream(stream):
                yield
        else:
            yield

    def side_stream(self) -> Any:
        """Return the stream on which futures are completed."""
        if self._side is None:
            self._side = torch.cuda.Stream(self.device)
        return self._side

    def promise(self, work: Work, future: Future) -> None:
        """Have a Work's future completed. Messages may end in any order, so each has a thread.

        DDP waits for its futures in C++, where nothing can take a step. Its backward pass cannot end without the other
        ranks anyway, so there a collective is made now if they come.
        """
        agenda, is_in_backward = self.agenda, torch._C._current_graph_task_id() != -1
        if self.arrivals and is_in_backward and len(agenda.unfinished) == 1:
            agenda.finish(work, self.arrivals.all_come_as_a_rule)
        if work.is_finished() or agenda.is_in_step():  # the futures' thread may be waiting for this step
            future.complete()
        elif work.is_message:  # its callbacks may call, so it is company
            threading.Thread(target=future.complete, name=f"future of {_OURS}", daemon=True).start()
        else:
            self._futures.submit(future.complete)

    def keep(self, work: Work) -> Work:
        """Hold a Work that has requests. Whenever their number has doubled, let go of those that have ended."""
        if not self.open:
            self._crowd = 1
        elif len(self.open) > self._crowd:
            for each in self.open.copy():
                each.finish_if_ended()
            self._crowd = 2 * len(self.open)
        self.open[work] = None
        return work

    def advance(self, request: Request, is_message: bool) -> bool:
        """Advance a request, and say whether it is settled."""
        if not seam.has_run(request):
            with self.lock if is_message else contextlib.nullcontext(), contextlib.suppress(Error):
                request.test()  # its error is raised again by `wait`
        return self.is_settled(request)

    def is_settled(self, request: Request) -> bool:
        """Say whether waiting for a request would wait for no rank."""
        return seam.has_run(request) or front_end.has_failed(self.group)

    def await_turn(self, work: Work, timeout: float) -> None:
        """Wait until the agenda's thread has started a Work."""
        self.agenda.hurry()
        awaited = f"rank {seam.label(self.group, self.group.rank)} is waiting for an earlier call, or for its callback"
        self._wait(lambda: work not in self.agenda.unfinished, timeout, lambda: awaited)

    def await_ranks(self, request: Request, is_message: bool, peer: int | None, timeout: float | None) -> None:
        """Wait for a request's ranks, where the Group's own wait will not do.

        That wait has only the Group's deadline. For a message it also keeps other threads out, though the peer may
        need one of their calls first.
        """
        if seam.has_run(request) or not (timeout or (is_message and self._has_company())):
            return
        self.agenda.hurry()
        self._wait(
            lambda: self.advance(request, is_message) or (is_message and seam.has_left(self.group, peer)),
            timeout or self.timeout,
            lambda: seam.awaited(self.group, request),
        )

    def synchronize(self) -> None:
        """Wait on the CPU for this rank's collectives, and for the current stream."""
        self.agenda.catch_up(self.may_block)
        for work in self.open.copy():
            if not work.is_message:
                work.finish_unasked()
        if self.device and torch.cuda.is_initialized():
            self.stream().synchronize()

    def close(self) -> None:
        """Finish what the program has not waited for, and close the Group. Raise its failure if no call has yet."""
        try:
            self.agenda.catch_up(self.may_block)
            for work in self.open.copy():
                if not work.is_message or work.is_ready() or not work.is_receive():
                    work.finish_unasked()
        finally:
            with self._ending():
                seam.close(self.group)

    def abort(self) -> None:
        """Fail the Group, which ends every wait on it, and leave it."""
        seam.fail(self.group, Error("the process group was aborted"))
        self.leave()

    def leave(self) -> None:
        """Close the Group without waiting for any rank."""
        with self._ending():
            front_end.leave(self.group)

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        self._futures.shutdown(wait=False)
        if self in channels:
            channels.remove(self)
        with self.lock:
            yield
        self.open.clear()

    def _wait(self, ready: Callable[[], bool], timeout: float | None, awaited: Callable[[], str]) -> None:
        try:
            waiting.until(ready, timeout, awaited)
        except TimeoutError as error:
            seam.fail(self.group, error)
            raise

    def _has_company(self) -> bool:
        """Say whether another thread could call this channel."""
        own = threading.get_ident()
        others = (each for each in threading.enumerate() if each.ident != own and not each.name.startswith(_OURS))
        return bool(self.agenda.unfinished) or any(others)


def excuse_known_deaths() -> None:
    """A rank's death fails each of its Groups. Once one has raised it, the others need not at their end."""
    for channel in channels:
        if seam.has_raised(channel.group):
            _known_deaths.update(seam.dead(channel.group))
    for channel in channels:
        if (dead := seam.dead(channel.group)) and dead <= _known_deaths:
            seam.excuse(channel.group)
