"""Work: a call's requests, as PyTorch sees them.

As with NCCL, `wait` puts the current stream behind the call, and a Work holds its tensors until then. Unlike NCCL's,
it first waits on the CPU until the other ranks have called.
"""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import seam
from ..calls.request import Request
from ..errors import Error, is_agreed, summarize
from ..node import progress, waiting
from ..settings import log
from . import profiling
from .forms import GroupCalls, tensors_in
from .futures import Future, refuse_in_callback

if TYPE_CHECKING:
    from .device_backend import DeviceBackend

PATIENCE = 0.5  # seconds for which a backward pass waits for the other ranks, before it goes on without them


class Work(dist.Work):  # type: ignore[misc]
    """A Work is *open* until a thread of the program's finishes it, or any thread finds that it has ended."""

    #: Of a message: its rank, or until it is finished None for any.
    peer: int | None = None
    _is_awaited = False
    _error: Exception | None = None
    _future: Future | None = None
    _event: Any = None  # of its end, once it is finished

    def __init__(self, backend: "DeviceBackend", translation: GroupCalls, stream: Any, is_in_line: bool) -> None:
        """`stream` is that of the call, or None on the CPU."""
        super().__init__()
        self.translation, self.is_in_line = translation, is_in_line
        self.requests: list[Request] = []
        self._backend, self._stream, self._finishing = backend, stream, threading.RLock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        backend = self._backend
        if timeout:
            backend.until(self.is_completed, timeout.total_seconds(), self._awaited)
        self.finish_in_order()
        if self._error:
            raise self._error
        if self.translation.synchronizes:
            self.translation.synchronizes.synchronize()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.have_all_ended() and (self._event is None or bool(self._event.query()))

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Any]:
        return self.translation.result

    def source_rank(self) -> int | None:
        return self.peer

    _source_rank = source_rank

    def get_future(self) -> Any:
        """Return a future that the program's own calls complete, or else the progress thread.

        DDP waits for its futures in C++, where no call is made. So a backward pass completes them before it ends; and
        where ranks share a GPU, at once, on the caller's stream.
        """
        if self._future is not None:
            return self._future
        backend = self._backend
        future = Future(self, self._stream and backend.device)
        with self._finishing:
            self._future = future
            if not self.requests:
                with backend.for_futures():
                    self._follow()
                    future.complete()
                return future
        if self.translation.is_message or torch._C._current_graph_task_id() == -1:
            self.have_all_ended()  # where MPI serves only this thread, that carries out a call across nodes
        elif backend.shares_gpu:
            self._finish_if_ranks_come()
        else:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_if_ranks_come)
        if self.requests:
            progress.need(self._watch)
        return future

    def finish_for_future(self) -> None:
        with self._backend.for_futures():
            self.finish_in_order()

    def finish_in_order(self) -> None:
        """Finish this Work and those before it in the line, and put the current stream behind them."""
        for work in self._backend.up_to(self):
            work.finish(is_asked=work is self)
        self._follow()

    def finish(self, is_asked: bool = False) -> None:
        """Wait for the other ranks, and complete the requests on the current stream."""
        backend = self._backend
        with self._finishing:
            if not self.requests:
                return
            refuse_in_callback()
            if self._is_awaited:
                raise Error("a signal handler cannot wait for the call that it has interrupted; have it set a flag")
            stream = self._stream and backend.stream()
            with profiling.of_wait(self.translation.name):
                self._wait_for_requests()
                self._conclude(stream, is_asked)

    def have_all_ended(self) -> bool:
        """Like `finish_in_order`, as far as that holds up neither this thread nor a stream. Say whether it has."""
        return all(work.has_ended() for work in self._backend.up_to(self))

    def has_ended(self) -> bool:
        """Finish if the requests are complete on the GPU too. The Works before it in the line must be finished."""
        backend, translation = self._backend, self.translation
        if not self._finishing.acquire(False):
            return False
        try:
            if not self.requests:
                return True
            if not self._are_requests_complete():
                return False
            translation.returned += map(seam.result, self.requests)
            stream = self._stream if translation.after or self._future is not None else None
            with backend.on_side_stream() if stream else contextlib.nullcontext():
                self._conclude(stream and backend.stream(), False)
            return True
        finally:
            self._finishing.release()

    def cancel(self) -> None:
        """Fail, since the backend has been closed. A thread that is waiting for this Work finds that by itself."""
        if self._finishing.acquire(False):
            try:
                if self.requests:
                    self._error = Error("the process group is closed")
                    self._conclude(None, True)
            finally:
                self._finishing.release()

    def await_background(self) -> None:
        """Return when the progress thread is not in the midst of this Work, for its future or a later one's."""
        if not self._is_awaited and self._finishing.acquire(timeout=1):  # else the program is waiting for it
            self._finishing.release()

    def _wait_for_requests(self) -> None:
        self._is_awaited = True
        try:
            for request in self.requests:
                try:
                    self.translation.returned.append(self._backend.wait(request, self.translation.is_message))
                except Exception as error:
                    self._error = self._error or error
        finally:
            self._is_awaited = False

    def _are_requests_complete(self) -> bool:
        backend = self._backend
        if backend.is_closed or self._is_awaited:
            return False
        if waiting.thread.is_background:
            if backend.is_exiting:
                return False
            if not self.translation.is_message and not all(map(seam.is_done, self.requests)):
                return False  # across nodes `test` may have to wait
        return all(map(self._test, self.requests)) and (not self.is_in_line or backend.has_line_passed())

    def _test(self, request: Request) -> bool:
        try:
            return request.test()
        except Exception as error:
            self._error = self._error or error
            if not is_agreed(error):  # this Work tells the program, whichever thread has found it
                seam.excuse(self._backend.group)
            return True

    def _watch(self) -> bool:
        """The progress thread's job."""
        return not self._backend.is_exiting and not self.have_all_ended()

    def _finish_if_ranks_come(self) -> None:
        backend = self._backend
        with backend.for_futures():
            for work in backend.up_to(self):
                if not backend.ranks_come(work, PATIENCE):
                    return
                work.finish()

    def _awaited(self) -> str:
        open_ones = (request for work in self._backend.up_to(self) for request in work.requests)
        return next((seam.awaited(self._backend.group, each) for each in open_ones), "this rank is waiting for its GPU")

    def _follow(self) -> None:
        """Put the current stream behind the end."""
        if self._event is None or self._backend.is_capturing():  # a graph cannot wait for what is outside it
            return
        if (stream := self._backend.stream()) is not self._stream:
            stream.wait_event(self._event)

    def _conclude(self, stream: Any, is_asked: bool) -> None:
        """Do what follows the requests on the current stream, which is `stream`, and let go of their tensors."""
        backend, translation = self._backend, self.translation
        if stream and self.is_in_line:
            backend.follow_line(stream)
        if stream and stream is not self._stream:  # else the allocator could reuse their memory on the call's stream
            used = translation.calls, translation.returned, translation.result, translation.written
            for tensor in tensors_in(used):
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        try:
            if translation.after and not self._error:
                with torch.inference_mode():  # which the call may have been in
                    translation.conclude()
        except Exception as error:
            self._error = error
        if stream:
            self._event, self._stream = stream.record_event(), stream
            if self.is_in_line:
                backend.note_end(stream, self._event, translation.is_loose())
        if self._error and not is_asked:  # the program may never wait
            log.error("an asynchronous call has failed: %s", summarize(self._error))
        self.peer = self.requests[0].source if self.peer is None else self.peer
        self.requests = []
        translation.let_go()
        if self._future is not None:
            self._future.complete()
        backend.forget(self)  # last, so that a synchronize waits for the future's callbacks


class CapturedWork(dist.Work):  # type: ignore[misc]
    """A call that is in a CUDA graph. Waiting for it puts a stream behind it, and so into its capture."""

    def __init__(self, result: list[Any], device: Any) -> None:
        super().__init__()
        self._result, self._device = result, device
        self._stream = torch.cuda.current_stream(device)
        self._event = self._stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        with torch.cuda.stream(self._stream):
            is_capturing = torch.cuda.is_current_stream_capturing()
        if is_capturing:
            torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    synchronize = block_current_stream = wait

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Any]:
        return self._result

    def get_future(self) -> Any:
        self.wait()
        future = torch.futures.Future(devices=[self._device] if self._device else None)
        future.set_result(self._result)
        return future


class Works(dist.Work):  # type: ignore[misc]
    """The Works of the calls that were coalesced, as one."""

    def __init__(self, works: Sequence[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        return torch.futures.collect_all([work.get_future() for work in self._works])
