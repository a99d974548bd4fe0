"""Channel: a Group that any thread may call, and its Works that are still open."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .. import seam as front_end
from ..collectives.requests import Request
from ..errors import Error, TimeoutError
from ..group import Group
from ..node import waiting
from . import seam
from .arrivals import Arrivals
from .forms import Tensor, Translation, writable
from .work import Work

_OURS = "mpigpushare"  # begins the names of the library's threads


class Channel:
    """A process group has one for CPU tensors and one for CUDA tensors, so that two threads can use one each."""

    def __init__(self, group: Group, timeout: float | None, arrivals: Arrivals | None = None) -> None:
        self.group, self.timeout, self.arrivals = group, timeout, arrivals
        self.device = torch.device("cuda", group.device.ordinal) if group.device else None
        self.lock = threading.RLock()
        #: In the order of their calls. Holding them keeps their tensors, even if the program drops them.
        self.open: dict[Work, None] = {}
        #: Those whose futures are not complete, and those of them that have callbacks.
        self.promised: set[Work] = set()
        self.chained: dict[Work, None] = {}
        self._futures = concurrent.futures.ThreadPoolExecutor(1, f"{_OURS}-futures")
        self._side: Any = None
        self._streams: dict[int, Any] = {}  # by handle, since making one takes longer than all else here
        self._crowd = 1
        front_end.allow_leftovers(group)

    def run(self, translation: Translation, is_async: bool) -> Work:
        """Make a collective's calls, or start them.

        Making them waits for the other ranks and keeps other threads out. So unless `arrivals` says that all ranks
        come, that is only for a blocking call of a program's only thread.
        """
        if self.chained:
            self._run_callbacks()
        group, stream, calls = self.group, self.stream(), translation.calls
        with self.lock:
            self._arrive()
            if (is_async or self._has_company()) and not (self.arrivals and self.arrivals.all_come()):
                requests = [group.start(name, x, out, **keywords) for name, x, out, keywords in calls]
            else:
                requests = []
                try:
                    for name, x, out, keywords in calls:
                        getattr(group, name)(x, out=out, **keywords)
                except Exception as error:
                    if not is_async:
                        raise
                    return Work(self, stream, translation.result).failed(error)
        if requests:
            work = self._keep(Work(self, stream, translation.result, requests, calls, translation.after))
            if not is_async:
                work.wait()
            return work
        for step in translation.after:
            step()
        return Work(self, stream, translation.result)

    def start_barrier(self) -> Work:
        """Start a barrier. Waiting for it also waits on the CPU for the current stream."""
        if self.chained:
            self._run_callbacks()
        stream = self.stream() if self.device and torch.cuda.is_initialized() else None
        with self.lock:
            self._arrive()
            request = self.group.start("barrier")
        return self._keep(Work(self, None, [], [request], after=[stream.synchronize] if stream else []))

    def message(self, start: Callable[..., Request], tensor: Tensor, peer: int | None, tag: int) -> Work:
        """Start the Group's isend or irecv."""
        stream = self.stream()
        with self.lock:
            request = start(writable(tensor), peer, tag=tag)
        return self._keep(Work(self, stream, [tensor], [request], [tensor], peer=peer, is_message=True))

    def refuse(self, error: Exception) -> NoReturn:
        """Raise a bad argument of a collective, and tell the other ranks."""
        with self.lock:
            self._arrive()
            seam.refuse(self.group, error)

    def stream(self) -> Any:
        """Return the current stream, or None on the CPU."""
        if not self.device:
            return None
        if torch.cuda.is_current_stream_capturing():
            raise Error(
                "mpigpushare's torch.distributed calls cannot be captured in a CUDA graph. Call them between graphs, "
                "or capture a plan of an mpigpushare.Group"
            )
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)
        return self._streams.get(handle) or self._streams.setdefault(handle, torch.cuda.current_stream(self.device))

    def side_stream(self) -> Any:
        """Return the stream on which futures are completed, or None on the CPU."""
        if self.device and self._side is None:
            self._side = torch.cuda.Stream(self.device)
        return self._side

    def promise(self, work: Work, is_message: bool) -> None:
        """Have a Work's future completed in the background. Messages may end in any order, so each has a thread."""
        self.promised.add(work)
        if is_message:
            threading.Thread(target=work.resolve, name=f"{_OURS}-future", daemon=True).start()
        else:
            self._futures.submit(work.resolve)

    def advance(self, request: Request, is_message: bool) -> bool:
        """Advance a request, and say whether it is settled."""
        if not seam.has_run(request):
            with self.lock if is_message else contextlib.nullcontext(), contextlib.suppress(Error):
                request.test()  # its error is raised again by `wait`
        return self.is_settled(request)

    def is_settled(self, request: Request) -> bool:
        """Say whether waiting for a request would wait for no rank."""
        return seam.has_run(request) or front_end.has_failed(self.group)

    def await_ranks(self, request: Request, is_message: bool, peer: int | None, timeout: float | None) -> None:
        """Wait for a request's ranks, where the Group's own wait will not do.

        That wait has only the Group's deadline. For a message it also keeps other threads out, though the peer may
        need one of their messages first.
        """
        if seam.has_run(request) or not (timeout or (is_message and self._has_company())):
            return
        group = self.group
        try:
            waiting.until(
                lambda: self.advance(request, is_message) or (is_message and seam.has_left(group, peer)),
                timeout or self.timeout,
                lambda: f"rank {seam.label(group, group.rank)} is waiting for its {seam.describe(request)}",
            )
        except TimeoutError as error:
            seam.fail(group, error)
            raise

    def synchronize(self) -> None:
        """Wait on the CPU for this rank's collectives, and for the current stream."""
        self._run_callbacks()
        for work in self.open.copy():
            if not work.is_message:
                work.finish_unasked()
        if self.device and torch.cuda.is_initialized():
            self.stream().synchronize()

    def close(self) -> None:
        """Finish what the program has not waited for, and close the Group."""
        try:
            for work in self.open.copy():
                if not work.is_message or work.is_ready() or not work.is_receive():
                    work.finish_unasked()
        finally:
            self._futures.shutdown(wait=False)
            self.open.clear()
            with self.lock:
                self.group.close()

    def abort(self) -> None:
        """Fail the Group, which ends every wait on it, and leave it."""
        seam.fail(self.group, Error("the process group was aborted"))
        self.leave()

    def leave(self) -> None:
        """Close the Group without waiting for any rank."""
        self._futures.shutdown(wait=False)
        self.open.clear()
        with self.lock:
            front_end.leave(self.group)

    def _arrive(self) -> None:
        if self.arrivals:
            self.arrivals.note()

    def _keep(self, work: Work) -> Work:
        """Hold an open Work. Whenever their number has doubled, let go of those that have ended."""
        if not self.open:
            self._crowd = 1
        elif len(self.open) > self._crowd:
            for each in self.open.copy():
                each.finish_if_ended()
            self._crowd = 2 * len(self.open)
        self.open[work] = None
        return work

    def _run_callbacks(self) -> None:
        """Run earlier futures' callbacks. They may call collectives, whose order must be the same on every rank."""
        for work in self.chained.copy():
            work.resolve()
            if work not in self.promised:
                self.chained.pop(work, None)

    def _has_company(self) -> bool:
        """Say whether another thread could call this channel."""
        own = threading.get_ident()
        others = (each for each in threading.enumerate() if each.ident != own and not each.name.startswith(_OURS))
        return bool(self.promised) or any(others)
