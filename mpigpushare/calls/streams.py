"""Which stream a Group's call uses."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ..arrays import activity
from ..arrays.frameworks import LIBRARIES, flattened
from ..arrays.library import stream_handle
from ..cuda import captures, streams
from ..cuda.streams import PER_THREAD_DEFAULT
from ..node import process
from ..node.membership import Membership
from ..transport.counters import Counters


class Captured(ValueError):
    """A call's stream is being captured in a graph. The program sees this only if the call cannot be."""

    def __init__(self) -> None:
        super().__init__(
            "this call cannot be captured in a CUDA graph; collectives of fixed shape, exchange and sendrecv can"
        )


class Streams:
    def __init__(self, membership: Membership, counters: Counters) -> None:
        self._membership, self._gpu, self._counters = membership, membership.gpu, counters
        #: The current stream of the array library last seen; until then, one that is being captured, or the default.
        self.current: Callable[[], int] = (
            functools.partial(activity.captured_stream, self._gpu) if self._gpu else streams.null
        )
        self.known = 0  # the last stream found to be of this rank's GPU
        self._identity = 0  # of the last that was admitted

    def source(self, arrays: Iterable[Any]) -> Callable[[], int]:
        """Return what gives the current stream of the first array whose library has one, and note that library."""
        first = None
        for array in arrays if self._gpu else ():
            library = LIBRARIES[type(array)]
            if found := library.current_stream(array, self._gpu):  # type: ignore[arg-type]
                if library.has_current_stream:
                    self.current = process.current_stream = found
                    return first or found
                first = first or found
        return first or self.current

    def resolve(self, stream: Any, *arguments: Any) -> int:
        """Return the handle of the stream that a call uses. Each of the arguments may be an array, a list or None."""
        source = self.source(flattened(*arguments))
        return source() if stream is None else stream_handle(stream)

    def admit(self, stream: int) -> None:
        """Refuse a stream that an ordinary call cannot use."""
        if stream > PER_THREAD_DEFAULT:
            if (identity := streams.identity(stream)) != self._identity:
                self.check_gpu(stream)
                if identity is None:
                    self.refuse_capture(stream)
                    return
                self._counters.forget(stream)  # the driver may have given it the handle of one that is gone
                self._identity = identity
        elif stream == PER_THREAD_DEFAULT:
            self.refuse_capture(stream)

    def refuse_capture(self, stream: int) -> None:
        if self._gpu and not captures.thread.is_adding and streams.is_capturing(self._gpu, stream):
            raise Captured

    def is_captured(self, stream: Any, *arguments: Any) -> bool:
        """Say whether a call with these arguments would be refused for its stream."""
        try:
            if self._gpu:
                self.admit(self.resolve(stream, *arguments))
        except Exception:  # the call itself will say what is wrong
            return True
        return False

    def check_gpu(self, stream: int) -> None:
        gpu = self._membership.need_gpu()
        if stream > PER_THREAD_DEFAULT and not streams.belongs_to(gpu, stream):
            raise ValueError(
                f"the stream is of another GPU than rank {self._membership.world.label}'s, which is GPU {gpu.ordinal}; "
                "call group.device.use() before making streams"
            )
        self.known = stream
