"""Whether a Group can go on: who has left, who has failed, and whether queued work is stuck.

Each rank's watchdog watches the next rank that is still there, and records a failure on the control
page, where all see it. The first failure is final.
"""

import threading
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

from ..cuda.device import Gpu
from ..errors import Error, PeerFailedError, TimeoutError, name_ranks, summarize
from ..settings import log
from . import messages, waiting, watchdog
from .process import Identity
from .segment import fence

CLOSED, EXITED = 1, 2
_DEPARTURES = {CLOSED: "closed the Group", EXITED: "exited"}
_FAILED, _TIMED_OUT, _DIED = 1, 2, 3
_RECORD_BYTES = 1024
_ALARM_BYTES = 128
_MARGIN = 5.0  # lets the watchdog, which knows who is late, be first to give up


class Queue(Protocol):
    """Work on this rank's GPU that waits for other ranks. The watchdog thread calls both methods."""

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        """If the work is waiting, return a value that changes when it advances, and who is awaited."""

    def release(self) -> bool:
        """End every wait. Return whether there was one."""


class Health:
    def __init__(
        self,
        page: memoryview,
        rank: int,
        labels: Sequence[int],
        peers: Sequence[Identity],
        timeout: float | None,
    ) -> None:
        self.rank, self.labels, self.timeout = rank, labels, timeout
        #: The first byte is not zero if `check` will raise.
        self.alarm: memoryview | bytes = page
        self.queues: list[Queue] = []
        self.raised = False
        size = len(peers)
        self._page, self._peers = page, peers
        self._states = page[_ALARM_BYTES:][:size]
        self._nobody = bytes(size)
        self._records = [page[_ALARM_BYTES + size + r * _RECORD_BYTES :][:_RECORD_BYTES] for r in range(size)]
        self._refusal: str | None = None
        self._logged = False
        self._lock = threading.RLock()
        self._watched = rank
        self._watch: watchdog.Watch | None = None
        self._stalls: dict[int, tuple[Hashable, float, bool]] = {}

    @staticmethod
    def nbytes(size: int) -> int:
        return _ALARM_BYTES + size * (1 + _RECORD_BYTES)

    @property
    def failed(self) -> bool:
        return bool(self._page[0])

    @property
    def someone_died(self) -> bool:
        return any(record[0] == _DIED for record in self._records)

    def start(self) -> None:
        self._watch_next()
        watchdog.looks.append(self._look)

    def stop(self, refusal: str) -> None:
        self.refuse(refusal)
        with self._lock:
            if self._look in watchdog.looks:
                watchdog.looks.remove(self._look)
            if self._watch:
                self._watch.close()
            self._watch = None
            self.queues.clear()

    def refuse(self, reason: str) -> None:
        """Make every later call raise, in this process only."""
        self._refusal, self.alarm = reason, b"\1"

    def check(self) -> None:
        if self._refusal:
            raise Error(self._refusal)
        if failure := self.failure():
            self.raised = True
            raise failure

    def failure(self) -> Error | None:
        if not self.failed:
            return None
        fence()
        # A death explains whatever else was reported.
        record = max(self._records, key=lambda record: record[0])
        text = bytes(record[1:]).rstrip(b"\0").decode(errors="replace")
        return (TimeoutError if record[0] == _TIMED_OUT else PeerFailedError)(text)

    def report(self, error: BaseException) -> None:
        """Fail the Group for an exception that has left this rank out of step with the others."""
        if not messages.is_agreed(error) and not self._refusal:
            self.abandon(error)

    def abandon(self, error: BaseException) -> None:
        """Fail the Group, because this rank will make no more calls."""
        self.raised = True
        if isinstance(error, TimeoutError):
            self._fail(_TIMED_OUT, str(error))
        else:
            self._fail(_FAILED, f"rank {self.labels[self.rank]} raised {summarize(error)}")

    def depart(self, how: int) -> None:
        fence()
        self._states[self.rank] = self._states[self.rank] or how

    def anyone_departed(self) -> bool:
        return self._states != self._nobody

    def departed(self, ranks: Iterable[int]) -> list[int]:
        gone = [rank for rank in ranks if self._states[rank]]
        fence()
        return gone

    def present(self) -> list[int]:
        return [rank for rank, state in enumerate(self._states) if not state]

    def report_departure(self, ranks: Sequence[int]) -> None:
        self._fail(
            _FAILED,
            f"{self._names(ranks)} {_DEPARTURES[self._states[ranks[0]]]} while rank {self.labels[self.rank]} "
            "was waiting for it. Every rank must make the same calls",
        )

    def drain(self, gpu: Gpu) -> None:
        """Wait for this process's GPU work. If that waits for a peer in vain, the watchdog ends it."""
        try:
            waiting.for_gpu(gpu, self.timeout and self.timeout + _MARGIN)
        except BaseException as error:
            self.abandon(error)
            raise

    def _release(self) -> bool:
        return any([queue.release() for queue in self.queues.copy()])  # noqa: C419 (all of them)

    def _names(self, ranks: Iterable[int]) -> str:
        return name_ranks(self.labels[rank] for rank in ranks)

    def _fail(self, kind: int, message: str) -> None:
        with self._lock:
            if self.failed:
                return
            record, text = self._records[self.rank], message.encode(errors="replace")[: _RECORD_BYTES - 1]
            record[1 : 1 + len(text)] = text
            fence()
            record[0] = kind
            fence()
            self._page[0] = 1
            fence()

    def _watch_next(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
        while not self._watch and (next_rank := (self._watched + 1) % len(self._peers)) != self.rank:
            self._watched = next_rank
            try:
                self._watch = watchdog.Watch(self._peers[next_rank])
            except ConnectionError:
                self._note_gone()

    def _note_gone(self) -> None:
        if not self._states[self._watched]:
            host = self._peers[self._watched].host
            self._fail(_DIED, f"{self._names([self._watched])} on {host} died; its own output may say why")

    def _look(self) -> bool:
        with self._lock:
            if self._watch and self._watch.is_gone():
                self._note_gone()
                self._watch_next()
            if not self.failed:
                self._time_queues()
            if not self.failed:
                return False
            released = self._release()
            if not self._logged and not self.raised and (released or self.someone_died):
                self._logged = True
                log.error(
                    "%s. Results still pending on rank %d are not valid",
                    self.failure(),
                    self.labels[self.rank],
                )
            return released

    def _time_queues(self) -> None:
        now, earlier = time.monotonic(), self._stalls
        self._stalls = {}
        for queue in self.queues.copy():
            if not (stall := queue.stall()):
                continue
            before, since, warned = earlier.get(id(queue), (None, now, False))
            if before != stall:
                since, warned = now, False
            late = stall[1]
            awaited = f"work queued by rank {self.labels[self.rank]} is waiting for {self._names(late)}"
            # A rank leaves only after its own work has finished, so a wait for it that lasts will never end.
            if now - since > 0.5 and (gone := self.departed(late)):
                self.report_departure(gone)
            elif self.timeout is not None and now - since > self.timeout:
                self._fail(_TIMED_OUT, waiting.overdue(awaited, self.timeout))
            elif now - since > waiting.WARN_AFTER and not warned:
                warned = True
                log.warning("after %.0f s, %s", now - since, awaited)
            self._stalls[id(queue)] = (stall, since, warned)
