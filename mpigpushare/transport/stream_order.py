"""The streams of a Group's eager calls: which one a call uses, and their order."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..cuda import steps, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..node import process, waiting
from ..node.membership import Membership
from ..sharing import deferred

_NOTHING = steps.chain([])


class _Thread(threading.local):
    #: Whose kernels that wait this thread has queued last.
    order: "weakref.ref[StreamOrder] | None" = None


_thread = _Thread()
#: Has a member for each started collective that is running. Its peers may have queued their parts already.
unqueued: set[object] = set()


class StreamOrder:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        #: Held by the one thread that is in a call on the Group.
        self.lock = threading.RLock()
        #: The current stream of the array library last seen; at first, the legacy default stream.
        self.current: Callable[[], int] = int
        self.known = 0  # the last stream found to be of this rank's GPU
        self.last: int | None = None  # the stream that is behind all earlier eager calls
        #: Puts a stream behind the calls that do not record the marker.
        self.also: Step | None = None
        #: Those of collectives that have been started, which must not follow the messages that came after that.
        self.asides: set[int] = set()
        self._switching = threading.Lock()
        self._last_thread = 0
        self._reference = weakref.ref(self)
        self._held: collections.deque[tuple[int, object]] = collections.deque()
        self._cleanup = deferred.Cleanup().follow(self)

    def source(self, *arrays: Any) -> Callable[[], int] | None:
        """Return what gives the current stream of the first array whose library has one, and note that library."""
        first = None
        if gpu := self._membership.gpu:
            for array in arrays:
                library = LIBRARIES[type(array)]
                if array is not None and (found := library.current_stream(array, gpu)):
                    first = first or found
                    if library.has_current_stream:
                        self.see(found)
                        break
        return first

    def see(self, source: Callable[[], int]) -> None:
        self.current = process.current_stream = source

    def resolve(self, stream: Any, *arrays: Any) -> int:
        """Return the handle of the stream that a call with these arguments uses."""
        source = self.source(*arrays)
        return (source or self.current)() if stream is None else stream_handle(stream)

    def admit(self, stream: int) -> None:
        """Refuse a stream that an eager call cannot use."""
        if stream <= streams.LEGACY_DEFAULT or not self._membership.gpu:
            return
        if stream == streams.PER_THREAD_DEFAULT:  # only a context gives this handle a meaning
            with self._membership.gpu.current():
                capturing = self._is_capturing(stream)
        else:
            if stream != self.known:
                self.check_gpu(stream)
            capturing = self._is_capturing(stream)
        if capturing:
            raise ValueError("an eager call cannot be captured in a CUDA graph; capture a plan from group.plan instead")

    def is_captured(self, stream: Any, *arrays: Any) -> bool:
        """Say whether a call with these arguments would be refused for its stream."""
        try:
            self.admit(self.resolve(stream, *arrays))
        except Exception:  # the call itself will say what is wrong
            return True
        return False

    def check_gpu(self, stream: int) -> None:
        gpu = self._membership.need_gpu()
        if stream > streams.PER_THREAD_DEFAULT and not streams.belongs_to(gpu, stream):
            raise ValueError(
                f"the stream is of another GPU than rank {self._membership.world.label}'s, which is GPU {gpu.ordinal}; "
                "call group.device.use() before making streams"
            )
        self.known = stream

    def run(self, step: Step, stream: int) -> None:
        """Run a step in the Group's context, after the previous eager call's work."""
        gpu, is_current, record = self._tools
        if stream != self.last:
            with gpu.current():
                self.follow(stream, self.also)
        if is_current():
            step(stream)
            record(stream)
        else:
            with gpu.current():
                step(stream)
                record(stream)

    def follow(self, stream: int, also: Step | None) -> None:
        """Put a stream behind the earlier eager calls. From now on that takes `also`. The context must be current."""
        with self._switching:
            self.also = also
            if stream != self.last:
                streams.wait_for(self._tools[0], self._marker, stream)
                if also and stream not in self.asides:
                    also(stream)
                self.last = None if stream == streams.PER_THREAD_DEFAULT else stream  # that one differs by thread

    def forget_stream(self) -> None:
        """Have the next call follow the marker, which another thread has recorded."""
        with self._switching:
            self.last = None

    def run_waiting(self, step: Step, stream: int) -> None:
        """Run kernels that wait for other ranks: also after those that this thread has queued for another Group.

        Every GPU then reaches them in the order of their calls, so no two hold the room that the other needs.
        Different threads' calls have no common order, and one forced on them could be a cycle.
        """
        thread = threading.get_ident()
        if _thread.order is not self._reference:
            other = _thread.order and _thread.order()
            with deferred.visiting:
                if other and other.lock.acquire(False):
                    try:
                        if other._last_thread == thread:
                            streams.wait_for(self._tools[0], other._marker, stream)
                    finally:
                        other.lock.release()
            _thread.order = self._reference
        self._last_thread = thread
        self.run(step, stream)

    def finish(self, stream: int) -> None:
        """Wait on the CPU for a stream, and for earlier eager calls."""
        self.run(_NOTHING, stream)  # asking the stream would miss what a blocking one waits for without being told
        self.wait_for(self._marker)

    def wait_for(self, event: int) -> None:
        """Wait on the CPU for an event of this rank's."""
        gpu, control = self._membership.need_gpu(), self._membership.control
        awaited = f"rank {self._membership.world.label} is waiting for its own stream"
        waiting.until(lambda: streams.has_happened(gpu, event), control.timeout, lambda: awaited, control.health.check)
        control.health.check()  # it may have been the watchdog that let the stream finish

    def finish_if_in_use(self, stream: int) -> None:
        if self._membership.gpu_in_use():
            self.finish(stream)

    def hold(self, arrays: object, stream: int) -> None:
        """Keep arrays until the stream has passed this point, for libraries that do not free in its order."""
        gpu = self._membership.need_gpu()
        self.let_go()
        self._held.append((done := streams.create_event(gpu), arrays))
        streams.record(gpu, done, stream)

    def let_go(self) -> None:
        while self._held and streams.has_happened(self._membership.need_gpu(), self._held[0][0]):
            streams.destroy_event(self._membership.need_gpu(), self._held.popleft()[0])

    def close(self) -> None:
        self.let_go()
        self._last_thread = 0
        self._cleanup.close()

    @functools.cached_property
    def _is_capturing(self) -> Callable[[int], bool]:
        return streams.capture_test()

    @functools.cached_property
    def _marker(self) -> int:
        """An event that is recorded after every call: when the next comes, this one's stream may be gone."""
        gpu = self._membership.need_gpu()
        marker = streams.create_event(gpu)
        self._cleanup.callback(streams.destroy_event, gpu, marker)
        return marker

    @functools.cached_property
    def _tools(self) -> tuple[Gpu, Callable[[], bool], Step]:
        gpu = self._membership.need_gpu()
        return gpu, gpu.current_test(), steps.record(self._marker)

    def prepare(self) -> None:
        """Make what `run` needs, at a point where a failure can still be agreed on."""
        _ = self._tools
