"""Whether a Group can go on: who has left, who has failed, and whether queued work is stuck.

Each rank's watchdog watches the next rank that is still there, and records a failure on the control
page, where all see it. The first failure is final.
"""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..cuda.device import Gpu
from ..errors import Error, PeerFailedError, TimeoutError, is_agreed, name_ranks, summarize
from ..settings import log
from . import process, waiting, watchdog
from .process import Identity
from .segment import fence

CLOSED, EXITED = 1, 2
_DEPARTURES = {CLOSED: "closed the Group", EXITED: "exited"}
_FAILED, _TIMED_OUT, _DIED = 1, 2, 3
_RECORD_BYTES = 1024
_ALARM_BYTES = 128
#: A waiting kernel that shares its GPU may not be seen at every look. A stall is over only when it has been
#: missed for this many seconds, and at this many looks.
_GAP, _MISSES = 1.0, 10
_ALERT_FOR = 1.0  # after a release, more queued waits are likely to follow
_TIME_TO_RAISE = 0.5  # in which other ranks that raise alike can still see that their work has finished
_MARGIN = 5.0  # lets the watchdog, which knows who is late, be first to give up
#: What the watchdog has said of each Group that is still open.
_logged: "dict[Health, str]" = {}


class WaitingWork(Protocol):
    """Work on this rank's GPU that waits for other ranks. The watchdog thread calls both methods."""

    def stall(self) -> tuple[Hashable, Sequence[int]] | None:
        """Return the position at which work is waiting, and who is awaited; None if none is waiting.

        The position changes when the work advances, and never returns. Work that waits at several may give any.
        """

    def release(self) -> bool:
        """End every wait, now or at a call a moment later. Return whether there may have been one."""


@dataclass
class _Stall:
    since: float
    seen: float
    misses: int = 0
    warned: bool = False


class Health:
    """One rank's view of a Group's failures and departures. `labels` are the node's ranks as messages name them."""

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
        self.queues: list[WaitingWork] = []
        self.raised = False
        size = len(peers)
        self._page, self._peers = page, peers
        self._states = page[_ALARM_BYTES:][:size]
        self._raising = page[_ALARM_BYTES + size :][:size]
        #: Which ranks will receive no more messages, but may still be handing over their own.
        self.closing = page[_ALARM_BYTES + 2 * size :][:size]
        self._partings, self._nobody = page[_ALARM_BYTES:][: 3 * size], bytes(3 * size)
        self._records = [page[_ALARM_BYTES + 3 * size + r * _RECORD_BYTES :][:_RECORD_BYTES] for r in range(size)]
        self._refusal: str | None = None
        self._logged = self._stopped = False
        self._lock = threading.RLock()
        self._watched = rank
        self._watch: watchdog.Watch | None = None
        self._stalls: dict[tuple[int, Hashable], _Stall] = {}
        self._alert_until = self._saw_raising = 0.0

    @staticmethod
    def nbytes(size: int) -> int:
        return _ALARM_BYTES + size * (3 + _RECORD_BYTES)

    @property
    def failed(self) -> bool:
        return bool(self._page[0])

    @property
    def dead(self) -> set[Identity]:
        """The processes whose death has failed the Group."""
        return {self._peers[record[1]] for record in self._records if record[0] == _DIED}

    @property
    def timed_out(self) -> bool:
        return any(record[0] == _TIMED_OUT for record in self._records)

    def start(self) -> None:
        """Begin to watch the next rank and the queues."""
        with contextlib.suppress(BlockingIOError):  # the peer's backlog is full: try again at the first look
            self._watch_next()
        watchdog.looks.append(self._look)

    def stop(self, refusal: str) -> None:
        """Stop watching, and refuse every later call."""
        self.refuse(refusal)
        with self._lock:
            process.timeouts.pop(self, None)
            _logged.pop(self, None)
            self._stopped = True  # the watchdog may be about to look once more
            if self._look in watchdog.looks:
                watchdog.looks.remove(self._look)
            if self._watch:
                self._watch.close()
            self._watch = None
            self.queues.clear()

    def unwatch(self, queue: WaitingWork) -> None:
        """Stop watching work that has finished, if it is watched."""
        if queue in self.queues:
            self.queues.remove(queue)

    def refuse(self, reason: str) -> None:
        """Make every later call raise, in this process only."""
        self._refusal, self.alarm = reason, b"\1"

    def check(self) -> None:
        """Raise if the Group has failed, or refuses calls."""
        if self._refusal:
            raise Error(self._refusal)
        if failure := self.failure():
            self._note_raised(True)
            raise failure

    def failure(self) -> Error | None:
        """Return the error with which the Group has failed, if it has."""
        if not self.failed:
            return None
        fence()
        # A death explains whatever else was reported.
        record = max(self._records, key=lambda record: record[0])
        return (TimeoutError if record[0] == _TIMED_OUT else PeerFailedError)(_text_of(record))

    def report(self, error: BaseException) -> None:
        """Fail the Group for an exception that has left this rank out of step with the others."""
        if not is_agreed(error) and not self._refusal:
            # Ctrl-C, say, does not tell the user that the work of earlier calls is cancelled with this one.
            is_told = self.raised or isinstance(error, Error) or not self.queues
            self.fail(error)
            self._note_raised(is_told)

    def abandon(self, error: BaseException) -> None:
        """Fail the Group, because this rank will make no more calls."""
        self._note_raised(True)
        self.fail(error)

    def fail(self, error: BaseException) -> None:
        """Fail the Group for an exception that the program has not seen."""
        if isinstance(error, TimeoutError):
            self._fail(_TIMED_OUT, str(error))
        else:
            self._fail(_FAILED, f"rank {self.labels[self.rank]} raised {summarize(error)}")

    def begin_raising(self, error: BaseException) -> None:
        """Say that this rank is leaving by an exception. That fails the Group only if another rank waits for it."""
        with self._lock:
            if not self.failed:
                self._write_record(f"rank {self.labels[self.rank]} raised {summarize(error)}")
        self._raising[self.rank] = 1

    def raising(self) -> list[int]:
        return [rank for rank, is_raising in enumerate(self._raising) if is_raising]

    def are_all_raising(self) -> bool:
        return all(self._raising)

    def depart(self, how: int) -> None:
        fence()
        self._states[self.rank] = self._states[self.rank] or how

    def begin_closing(self, how: int) -> None:
        fence()
        self.closing[self.rank] = how

    def is_anyone_leaving(self) -> bool:
        return self._partings != self._nobody

    def makes_no_calls(self, rank: int) -> bool:
        """Say whether a rank has left, or has for a moment been known to be leaving by an exception."""
        found = bool(self._states[rank])
        if self._raising[rank]:
            self._saw_raising = self._saw_raising or time.monotonic()
            found = time.monotonic() > self._saw_raising + _TIME_TO_RAISE
        fence()
        return found

    def departed(self, ranks: Iterable[int]) -> list[int]:
        gone = [rank for rank in ranks if self._states[rank]]
        fence()
        return gone

    def present(self) -> list[int]:
        return [rank for rank, state in enumerate(self._states) if not state]

    def report_departure(self, ranks: Sequence[int]) -> None:
        if raising := [rank for rank in ranks if self._raising[rank]]:
            self._fail(_FAILED, _text_of(self._records[raising[0]]))
            return
        how = _DEPARTURES[self._states[ranks[0]] or self.closing[ranks[0]]]
        self._fail(
            _FAILED,
            f"{self._names(ranks)} {how} while rank {self.labels[self.rank]} "
            "was waiting for it. Every rank must make the same calls",
        )

    def drain(self, gpu: Gpu) -> None:
        """Wait for this process's GPU work. If that waits for a peer in vain, the watchdog ends it."""
        if process.forked:
            return
        try:
            waiting.for_gpu(gpu, self.timeout and self.timeout + _MARGIN)
        except BaseException as error:
            self.abandon(error)
            raise

    def _note_raised(self, raised: bool) -> None:
        if not waiting.thread.is_background:  # the program sees nothing of what is raised there
            self.raised = raised

    def _release(self) -> bool:
        return any([queue.release() for queue in self.queues.copy()])  # noqa: C419 (all of them)

    def _names(self, ranks: Iterable[int]) -> str:
        return name_ranks(self.labels[rank] for rank in ranks)

    def _fail(self, kind: int, message: str, dead: int = 0) -> None:
        """A record is its kind, the rank that has died if one has, and the message."""
        with self._lock:
            if self.failed:
                return
            self._records[self.rank][1] = dead
            self._write_record(message)
            self._records[self.rank][0] = kind
            fence()
            self._page[0] = 1
            fence()

    def _write_record(self, message: str) -> None:
        self._records[self.rank][2:] = message.encode(errors="replace")[: _RECORD_BYTES - 2].ljust(
            _RECORD_BYTES - 2, b"\0"
        )
        fence()

    def _watch_next(self) -> None:
        while not self._watch and (rank := (self._watched + 1) % len(self._peers)) != self.rank:
            try:
                self._watch = watchdog.Watch.of(self._peers[rank])
            except ConnectionError:
                self._note_gone(rank)
            self._watched = rank

    def _note_gone(self, rank: int) -> None:
        if not self._states[rank]:
            message = f"{self._names([rank])} on {self._peers[rank].host} died; its own output may say why"
            self._fail(_DIED, message, rank)

    def _look(self) -> bool:
        with self._lock:
            if self._stopped:
                return False
            if self._watch and self._watch.is_gone():
                self._note_gone(self._watched)
                self._watch.close()
                self._watch = None
            if not self._watch:
                with contextlib.suppress(OSError):  # out of descriptors, or a full backlog: try again at the next look
                    self._watch_next()
            if not self.failed:
                self._time_queues()
            if not self.failed:
                return False
            # Whoever has queues may have had a wait ended, if only by another rank's watchdog.
            if not self._logged and not self.raised and (self.queues or self.dead):
                self._logged, self._alert_until = True, time.monotonic() + _ALERT_FOR
                text = f"{self.failure()}. Results still pending on rank {self.labels[self.rank]} are not valid"
                if text not in _logged.copy().values():  # one death fails all of a process's Groups
                    log.error("%s", text)
                _logged[self] = text
            if self._release():
                self._alert_until = time.monotonic() + _ALERT_FOR
            return time.monotonic() < self._alert_until

    def _time_queues(self) -> None:
        """Warn of work that has long been waiting at one position, and fail the Group at its deadline."""
        now = time.monotonic()
        left = self.departed(range(len(self._peers)))  # first: a rank may finish and leave after it is seen to be late
        for stall in self._stalls.values():
            stall.misses += 1
        for queue in self.queues.copy():
            try:
                found = queue.stall()
            except Exception as error:  # work that cannot be examined must not escape the deadline
                found = summarize(error), ()
                log.debug("cannot examine queued work: %s", found[0])
            if found:
                stall = self._stalls.setdefault((id(queue), found[0]), _Stall(now, now))
                stall.seen, stall.misses = now, 0
                self._judge(stall, found[1], left)
        self._stalls = {
            key: stall for key, stall in self._stalls.items() if now - stall.seen < _GAP or stall.misses < _MISSES
        }

    def _judge(self, stall: _Stall, late: Sequence[int], left: Sequence[int]) -> None:
        waited = stall.seen - stall.since
        who = self._names(late) if late else "other ranks"
        awaited = f"work queued by rank {self.labels[self.rank]} is waiting for {who}"
        # A rank leaves only after its own work has finished, so a wait for it that lasts will never end.
        if waited > 0.5 and (gone := [rank for rank in late if rank in left]):
            self.report_departure(gone)
        elif self.timeout is not None and waited > self.timeout:
            self._fail(_TIMED_OUT, waiting.overdue(awaited, self.timeout))
        elif waited > waiting.WARN_AFTER and not stall.warned:
            for each in self._stalls.values():  # work that waits at several positions is warned of once
                each.warned |= each.since < stall.since + _GAP
            log.warning("after %.0f s, %s", waited, awaited)


def _text_of(record: memoryview) -> str:
    return bytes(record[2:]).rstrip(b"\0").decode(errors="replace")
