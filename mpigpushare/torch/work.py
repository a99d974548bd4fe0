"""Work: a call's end, as PyTorch sees it.

As with NCCL, `wait` puts the current stream behind the call, and a Work holds its tensors until then. Unlike NCCL's,
it first waits on the CPU until the other ranks have called.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..calls.request import Request
from ..errors import summarize
from ..settings import log
from . import seam
from .agenda import Choice
from .forms import Translation
from .futures import Future

if TYPE_CHECKING:
    from .channel import Channel

_numbers = itertools.count()


class Work(dist.Work):  # type: ignore[misc]
    """A Work is on its channel's agenda, then has requests, and then is finished. It may skip either state."""

    is_message = False
    #: The messages that end together with this one.
    batch: list["Work"] | None = None
    _peer: int | None = None
    _requests: Sequence[Request] = ()
    _error: BaseException | None = None
    _future: Future | None = None
    _event: Any = None  # of its end, once it is finished

    def __init__(self, channel: "Channel", stream: Any, translation: Translation) -> None:
        """`stream` is that of the call, or None on the CPU."""
        super().__init__()
        self.number = next(_numbers)
        self._channel, self._stream, self._result = channel, stream, translation.result
        self._calls, self._returned, self._after = translation.calls, translation.returned, translation.after

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self.batch or (self,):
            work._wait(timeout)
        if self._channel.open and not self.is_message:
            self._channel.finish_before(self)
        return True

    def _wait(self, timeout: timedelta | None) -> None:
        channel, seconds = self._channel, timeout.total_seconds() if timeout else None
        stream = self._stream and channel.stream()
        if seconds:
            channel.await_turn(self, seconds)
        channel.agenda.finish(self, channel.may_block)
        if self._requests:
            self._finish(stream, seconds)
        if self._error:
            raise self._error
        if stream is not self._stream:
            stream.wait_event(self._event)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all([work._has_ended() for work in self.batch or (self,)])  # noqa: C419 (each is advanced)

    def _has_ended(self) -> bool:
        if self in self._channel.agenda.unfinished:
            self._channel.agenda.hurry()
            return False
        if self._requests and self.is_ready():
            self.finish_if_ended()
        return not self._requests and (self._event is None or bool(self._event.query()))

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Any]:
        return self._result

    def source_rank(self) -> int | None:
        return self._peer

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            channel = self._channel
            self._future = Future(self, self._stream and channel.device, None if self.is_message else channel.agenda)
            channel.promise(self, self._future)
        return self._future

    def take(self, makes: Choice) -> None:
        """Give the calls to the Group. They can be made only where the call's stream is the current one."""
        channel, stream = self._channel, self._stream
        try:
            if stream and not channel.is_current(stream):
                with channel.on(stream):
                    requests = channel.hand_over(self._calls, self._returned, bool)
            else:
                requests = channel.hand_over(self._calls, self._returned, makes)
            if requests:
                channel.keep(self.follow(requests))
            else:
                self._conclude(stream)
        except BaseException as error:
            self._error, self._stream = error, None
            if not isinstance(error, Exception):
                raise
            self._log_error()

    def follow(self, requests: Sequence[Request]) -> "Work":
        """Note that the calls have been started."""
        self._finishing, self._requests = threading.Lock(), requests
        return self

    def follow_message(self, request: Request, peer: int | None) -> "Work":
        self.is_message, self._peer = True, peer
        return self.follow([request])

    def is_finished(self) -> bool:
        return self not in self._channel.agenda.unfinished and not self._requests

    def is_ready(self) -> bool:
        """Say whether `wait` would wait for no rank, once the calls have been started."""
        return all(self._channel.advance(request, self.is_message) for request in self._requests)

    def is_receive(self) -> bool:
        return any(map(seam.is_receive, self._requests))

    def finish_unasked(self) -> None:
        """Finish on the call's own stream, once the calls have been started."""
        with self._channel.on(stream := self._stream):
            self._finish(stream, None)
        if self._error:
            self._log_error()

    def finish_here(self) -> None:
        """Finish on the current stream, unless another thread is finishing it."""
        if not self._finishing.locked():
            self._finish(self._stream and self._channel.stream(), None)
            if self._error:
                self._log_error()

    def finish_if_ended(self) -> None:
        """Finish if that holds up neither this thread nor a stream."""
        if self._finishing.locked() or not all(map(self._channel.is_settled, requests := self._requests)):
            return
        with contextlib.suppress(Exception), self._channel.lock:  # finishing meets the same error
            if not all(request.test() for request in requests):
                return
        self.finish_unasked()

    def on_stream_of_future(self) -> Any:
        """Return a context in which waiting for this Work holds up none of the program's streams."""
        channel = self._channel
        if not self._stream or (self.is_finished() and channel.is_current(self._stream)):
            return contextlib.nullcontext()
        return channel.on(channel.side_stream())

    def _log_error(self) -> None:
        """The program may never wait."""
        log.error("an asynchronous call has failed: %s", self._error and summarize(self._error))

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
                        self._returned.append(request.wait())
                except Exception as error:
                    self._error = self._error or error
            if self._peer is None:
                self._peer = request.source
            if stream is not self._stream:  # else the allocator could reuse their memory on the call's stream
                for tensor in _on_gpu((self._calls, self._returned, self._result)):
                    tensor.record_stream(stream)
            self._conclude(stream)
            self._requests = ()
            channel.open.pop(self, None)
            if self.batch:  # or its Works would keep each other's tensors until a garbage collection
                self.batch[self.batch.index(self)] = self._end()

    def _end(self) -> "Work":
        """Return a Work that has ended as this one has, and holds no tensor."""
        end = Work(self._channel, self._stream, Translation(self._channel.group.rank, self._channel.group.size))
        end._event, end._error = self._event, self._error
        return end

    def _conclude(self, stream: Any) -> None:
        """Do what follows the calls on the current stream, which is `stream`, and let go of their tensors."""
        if self._after and not self._error:
            try:
                with torch.inference_mode():  # which the call may have been in
                    for step in self._after:
                        step()
            except Exception as error:
                self._error = error
        if stream:
            self._event, self._stream = stream.record_event(), stream
        self._calls, self._returned, self._after = [], [], []


def _on_gpu(nest: object) -> Iterator[Any]:
    """Yield the tensors that a Group can have used on the GPU."""
    if isinstance(nest, list | tuple):
        for each in nest:
            yield from _on_gpu(each)
    elif isinstance(nest, torch.Tensor) and nest.is_cuda and nest.layout is torch.strided:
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
