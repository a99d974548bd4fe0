"""Work and its future: a call's end, as PyTorch sees it.

As with NCCL, `wait` puts the current stream behind the call, and a Work holds its tensors until then. Unlike NCCL's,
it first waits on the CPU until the other ranks have called.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from ..collectives.requests import Request
from ..errors import summarize
from ..settings import log
from . import seam

if TYPE_CHECKING:
    from .channel import Channel


class _Thread(threading.local):
    #: Whether it is running a future's callbacks.
    is_in_callback = False


_thread = _Thread()


class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        channel: "Channel",
        stream: Any,
        result: list[Any],
        requests: Sequence[Request] = (),
        held: Sequence[Any] = (),
        after: Sequence[Callable[[], object]] = (),
        *,
        peer: int | None = None,
        is_message: bool = False,
    ) -> None:
        """`stream` is that of the call, or None on the CPU. With no `requests`, all has been queued on it."""
        super().__init__()
        self._channel, self._stream, self._result = channel, stream, result
        self._requests, self._held, self._after = requests, held, after
        self._peer, self.is_message = peer, is_message
        self._finishing, self._resolving = threading.Lock(), threading.RLock()
        self._error: Exception | None = None
        self._future: _Future | None = None
        self._is_resolved = False
        self._event = stream.record_event() if stream and not requests else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        stream = self._stream and self._channel.stream()
        if self._requests:
            self._finish(stream, timeout.total_seconds() if timeout else None)
        if self._error:
            raise self._error
        if stream is not self._stream:
            stream.wait_event(self._event)
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if self._requests and self.is_ready():
            self.finish_if_ended()
        return not self._requests and (self._event is None or bool(self._event.query()))

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Any]:
        return self._result

    def source_rank(self) -> int | None:
        return self._peer

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            self._future = _Future(self, self._channel.device if self._stream else None)
            if not self._requests or _thread.is_in_callback:  # a callback may wait for it, on the futures' thread
                self.resolve()
            else:
                self._channel.promise(self, self.is_message)
        return self._future

    def is_ready(self) -> bool:
        """Say whether `wait` would wait for no rank."""
        return all(self._channel.advance(request, self.is_message) for request in self._requests)

    def is_receive(self) -> bool:
        return any(map(seam.is_receive, self._requests))

    def finish_unasked(self) -> None:
        """Finish on the call's own stream."""
        with _on(self._stream):
            self._finish(self._stream, None)
        if self._error:
            self.failed(self._error)

    def failed(self, error: Exception) -> "Work":
        """Keep an error for `wait`, and log it, since the program may never wait."""
        log.error("an asynchronous call has failed: %s", summarize(error))
        self._error = error
        return self

    def finish_if_ended(self) -> None:
        """Finish if that holds up neither this thread nor a stream."""
        if self._finishing.locked() or not all(map(self._channel.is_settled, requests := self._requests)):
            return
        with contextlib.suppress(Exception), self._channel.lock:  # finishing meets the same error
            if not all(request.test() for request in requests):
                return
        self.finish_unasked()

    def chain(self) -> None:
        """Note that the future has a callback."""
        self._channel.chained[self] = None

    def resolve(self) -> None:
        """Complete the future, which runs its callbacks. If another thread is doing so, wait for that."""
        channel, future = self._channel, self._future
        if _thread.is_in_callback and self in channel.promised:  # its turn comes after this callback
            return
        with self._resolving:
            if self._is_resolved or future is None:
                return
            self._is_resolved, was_in_callback = True, _thread.is_in_callback
            try:
                with _on(self._stream and channel.side_stream() if self._requests else self._stream):
                    outcome = self._outcome()
                    _thread.is_in_callback, future.error = True, self._error
                    future.set_result(outcome)
            finally:
                _thread.is_in_callback, future.work = was_in_callback, None
                channel.promised.discard(self)
                channel.chained.pop(self, None)

    def _run_after(self) -> None:
        try:
            with torch.inference_mode():  # which the call may have been in
                for step in self._after:
                    step()
        except Exception as error:
            self._error = error

    def _outcome(self) -> Any:
        try:
            self.wait()
        except Exception as error:
            return _Failure(error)
        return self._result

    def _finish(self, stream: Any, timeout: float | None) -> None:
        """Complete the requests on the current stream, which is `stream`."""
        channel = self._channel
        with self._finishing:
            if not self._requests:
                return
            for request in self._requests:
                try:
                    channel.await_ranks(request, self.is_message, self._peer, timeout)
                    with channel.lock if self.is_message else contextlib.nullcontext():
                        request.wait()
                except Exception as error:
                    self._error = self._error or error
            if self._peer is None:
                self._peer = request.source
            if self._after and not self._error:
                self._run_after()
            if stream:
                if stream is not self._stream:  # else the allocator could reuse their memory on the call's stream
                    for tensor in _tensors((self._held, self._result)):
                        tensor.record_stream(stream)
                self._stream, self._event = stream, stream.record_event()
            self._requests = self._held = self._after = ()
            channel.open.pop(self, None)


class _Failure:
    """The value of a future whose call has failed. PyTorch's C++ looks for a value's tensors by pickling it."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> NoReturn:
        raise self.error


class _Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, work: Work, device: Any) -> None:
        super().__init__(devices=[device] if device else None)
        self.work: Work | None = work  # until it is complete
        self.error: Exception | None = None
        self._set_unwrap_func(_raise_if_failed)  # for those who wait through PyTorch's own class

    def wait(self) -> Any:
        return self._unwrapped(super().wait)

    def value(self) -> Any:
        return self._unwrapped(super().value)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        if work := self.work:
            work.chain()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if work := self.work:
            work.chain()
        super().add_done_callback(callback)

    def _unwrapped(self, get: Callable[[], Any]) -> Any:
        try:
            value = get()
        except RuntimeError:  # a future on a GPU has pickled its _Failure at once
            if not self.error:
                raise
        if self.error:
            raise self.error
        return value


def _raise_if_failed(value: object) -> None:
    if isinstance(value, _Failure):
        raise value.error


def _on(stream: Any) -> Any:
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


def _tensors(nest: object) -> Iterator[Any]:
    if isinstance(nest, list | tuple):
        for each in nest:
            yield from _tensors(each)
    elif torch.is_tensor(nest):
        yield nest


class Works(dist.Work):  # type: ignore[misc]
    """The Works of the calls that were coalesced, as one."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        return torch.futures.collect_all([work.get_future() for work in self._works])
