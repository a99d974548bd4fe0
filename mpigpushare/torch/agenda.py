"""Agenda: a channel's asynchronous collectives that its Group has not been given yet, and callbacks, in their order.

There are two reasons to put a collective off. On a shared GPU it is much cheaper on the caller's thread and stream than
in the background, and there it must wait for the other ranks: so it is left to the program's `wait`. And a future's
callback may call collectives, which must come before the program's later ones on every rank, as they do with NCCL.

Whoever waits for a step takes it, and those before it. A thread takes the steps that nobody has come for.
"""

import collections
import threading
import time
from collections.abc import Callable
from typing import Protocol

DELAY = 0.02  # seconds for which a step is left to the program
_IDLE = 0.1  # seconds after which the thread ends. The process waits for that before it exits
_NAP = 0.001

#: Says whether to make a collective, which waits for the other ranks, or only to start it.
Choice = Callable[[], bool]


class Step(Protocol):
    def take(self, makes: Choice) -> None: ...


class Agenda:
    def __init__(self) -> None:
        #: The steps that wait, and the one that is being taken.
        self.unfinished: dict[Step, None] = {}
        self._waiting: collections.deque[tuple[float, Step]] = collections.deque()
        self._turn, self._taker = threading.RLock(), 0
        self._alarm, self._is_served = threading.Event(), False
        self._added = self._hurried = 0.0

    def add(self, step: Step) -> None:
        self.unfinished[step], self._added = None, time.monotonic()
        self._waiting.append((self._added, step))
        if not self._is_served:
            self._is_served = True
            threading.Thread(target=self._serve, name="mpigpushare-agenda", daemon=False).start()

    def hurry(self) -> None:
        """Have the thread take all steps now."""
        if self._waiting:
            self._hurried = time.monotonic()
            self._alarm.set()

    def finish(self, step: Step, makes: Choice) -> None:
        """Return when a step has been taken."""
        while step in self.unfinished:
            if self._turn.acquire(True, _NAP):  # whoever has the turn may take this step, and then wait for us
                try:
                    if step in self.unfinished:
                        self._take(makes)
                finally:
                    self._turn.release()

    def catch_up(self, makes: Choice) -> None:
        """Return when all that comes before this thread's next call has been taken."""
        if not self.is_in_step():
            for step in self.unfinished.copy():
                self.finish(step, makes)

    def is_in_step(self) -> bool:
        """Say whether this thread is taking a step. A callback's calls come before all that waits."""
        return self._taker == threading.get_ident()

    def _take(self, makes: Choice) -> None:
        outer, (_, step) = self._taker, self._waiting.popleft()
        try:
            self._taker = threading.get_ident()
            step.take(makes)
        finally:
            self._taker = outer
            del self.unfinished[step]

    def _serve(self) -> None:
        while True:
            self._alarm.clear()
            with self._turn:
                if (left := self._time_left()) <= 0:
                    self._take(bool)
                    continue
            if time.monotonic() > self._added + _IDLE:
                self._is_served = False  # first: whoever adds a step after the next line sees this
                if not self._waiting:
                    return
            self._alarm.wait(left)

    def _time_left(self) -> float:
        if not self._waiting:
            return DELAY
        added, _ = self._waiting[0]
        return 0 if added <= self._hurried else added + DELAY - time.monotonic()
