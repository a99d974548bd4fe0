"""The streams of a Group's eager calls: which one a call uses, and their order.

A collective follows all earlier calls, and a message all but those on the *aside*, the stream of collectives that have
been started. The aside in turn follows no message that came after the start. So neither holds up the other.
"""

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.frameworks import LIBRARIES, flattened
from ..arrays.library import stream_handle
from ..arrays.view import Loan
from ..cuda import steps, streams
from ..cuda.device import Gpu
from ..cuda.steps import Step
from ..node import process, waiting
from ..node.control import Control
from ..node.membership import Membership
from ..sharing import deferred

_NOTHING = steps.chain([])
_QUEUEING_SECONDS = 1.0  # a thread that takes longer is compiling, or waiting for a stream


class _Thread(threading.local):
    #: Whose kernels that wait this thread has queued last.
    order: "weakref.ref[StreamOrder] | None" = None


_thread = _Thread()
#: The started collectives that are running, whose peers may have queued their parts already.
unqueued: set[object] = set()
#: By their control pages, the collectives that may yet queue GPU work: the thread of each, and a serial number.
calling: dict[Control, tuple[int, int]] = {}


def let_others_queue() -> None:
    """Wait until other threads have queued the collectives that all ranks have called. It waits for no rank.

    While the program waits in a copy to pageable memory, the driver lets no other thread launch. The work that the copy
    waits for may be held up on a peer, by one of those collectives or by a copy that waits for one.
    """
    if waiting.thread.is_background:
        return
    thread, deadline = threading.get_ident(), time.monotonic() + _QUEUEING_SECONDS
    others = [(control, call) for control, call in calling.copy().items() if call[0] != thread]

    def is_about_to_queue() -> bool:
        return any(calling.get(control) is call and control.have_all_posted() for control, call in others)

    waiting.until(lambda: not is_about_to_queue() or time.monotonic() > deadline, None, str)


class StreamOrder:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        #: Held by the one thread that is in a call on the Group.
        self.lock = threading.RLock()
        #: The current stream of the array library last seen; at first, the legacy default stream.
        self.current: Callable[[], int] = int
        self.known = 0  # the last stream found to be of this rank's GPU
        #: The stream that is behind all earlier eager calls, but for those on the aside.
        self.last: int | None = None
        #: Puts a stream behind the messages, which do not record the marker.
        self.also: Step | None = None
        self._last_run: int | None = None  # the stream that is behind all earlier collectives, and may take the next
        self._aside = self._aside_marker = 0
        self._recorded, self._record = 0, _NOTHING  # the marker of that stream's kind
        self._last_thread = 0
        self._reference = weakref.ref(self)
        self._held: collections.deque[tuple[int, object]] = collections.deque()
        self._cleanup = deferred.Cleanup().follow(self)

    def source(self, *arrays: Any) -> Callable[[], int] | None:
        """Return what gives the current stream of the first array whose library has one, and note that library."""
        first = None
        if gpu := self._membership.gpu:
            for array in flattened(*arrays):
                library = LIBRARIES[type(array)]
                if found := library.current_stream(array, gpu):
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
        """Run a collective's step in the Group's context, after the previous eager call's work."""
        gpu, is_current, _ = self._tools
        if stream != self._last_run:
            self._switch(stream)
        if is_current():
            step(stream)
            self._record(stream)
        else:
            with gpu.current():
                step(stream)
                self._record(stream)

    def record(self, record: Step, stream: int) -> None:
        """Record an event behind a stream and the earlier eager calls. The context must be current."""
        if stream == self._last_run:
            record(stream)
        else:
            self.run(record, stream)

    def run_messages(self, step: Step, stream: int) -> None:
        """Run a step of messages that sets no clock. No collective that has been started may be waiting to run."""
        gpu, is_current, record = self._tools
        if not is_current():
            with gpu.current():
                return self.run_messages(step, stream)
        if calling:  # on another Group
            let_others_queue()
        if stream != self.last:
            self.follow(stream)
        step(stream)
        return record(stream)

    def follow(self, stream: int) -> None:
        """Put a stream behind the earlier eager calls, but for those on the aside. The context must be current."""
        streams.wait_for(self._tools[0], self._marker, stream)
        if self.also:
            self.also(stream)
        self.last = None if stream == streams.PER_THREAD_DEFAULT else stream  # that one differs by thread
        self._last_run = None

    def follow_collectives(self, stream: int) -> None:
        """Put a stream behind all collectives that have been queued, whichever thread is queueing more."""
        for marker in filter(None, (self._marker, self._aside_marker)):
            streams.wait_for(self._tools[0], marker, stream)

    @property
    def aside(self) -> int:
        if not self._aside:
            gpu = self._membership.need_gpu()
            self._aside_marker = marker = streams.create_event(gpu)
            self._cleanup.callback(streams.destroy_event, gpu, marker)
            self._aside = streams.create_stream(gpu)
            self._cleanup.callback(streams.destroy_stream, gpu, self._aside)
        return self._aside

    def _switch(self, stream: int) -> None:
        gpu, _, record = self._tools
        if stream and stream == self._aside:
            streams.wait_for(gpu, self._marker, stream)
            self._last_run, self._recorded, self._record = stream, self._aside_marker, steps.record(self._aside_marker)
            return
        if stream != self.last:
            with gpu.current():
                self.follow(stream)
        if self._aside:
            streams.wait_for(gpu, self._aside_marker, stream)
        self._last_run, self._recorded, self._record = self.last, self._marker, record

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
                            streams.wait_for(self._tools[0], other._recorded, stream)
                    finally:
                        other.lock.release()
            _thread.order = self._reference
        self._last_thread = thread
        self.run(step, stream)

    def finish(self, stream: int) -> None:
        """Wait on the CPU for a stream, and for earlier eager calls."""
        self.run(_NOTHING, stream)  # asking the stream would miss what a blocking one waits for without being told
        self.wait_for(self._recorded)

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

    def end_loans(self, loans: Sequence[Loan], uses_stream: bool, stream: int) -> None:
        """Wait until a call has read its arrays, since their library may then write over them on any stream."""
        if uses_stream:
            self.finish(stream)
        for loan in loans:
            loan.end()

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
