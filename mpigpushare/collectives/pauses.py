"""The points at which a collective waits. It is a generator of these, so that any thread can go on with it."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

from ..node import waiting
from ..node.control import Control
from ..node.cycles import Wait
from ..transport.counters import Counters

_Result = TypeVar("_Result")


class Pause:
    """A wait for other ranks' CPUs."""

    #: Whether a stream could wait instead.
    is_optional = False

    def __init__(self, control: Control, ready: Callable[[], object], late: Callable[[], Sequence[int]]) -> None:
        self._control, self.ready, self._late = control, ready, late

    def awaited(self) -> Wait:
        return self._control.awaited(self._late)()

    def wait(self) -> None:
        self._control.wait(self.ready, self._late)


class Meeting(Pause):
    """The wait for every rank's record. Across nodes only `wait` makes it end."""

    def __init__(self, control: Control, meet: Callable[[], None]) -> None:
        super().__init__(control, control.have_all_posted, control.late)
        self.wait = meet  # type: ignore[method-assign]


class ForMarks(Pause):
    def __init__(self, counters: Counters, marks: Sequence[int], is_optional: bool) -> None:
        self._counters, self._marks, self.is_optional = counters, marks, is_optional
        self.ready = lambda: counters.have_passed(marks)

    def awaited(self) -> Wait:
        return self._counters.awaited(self._marks)

    def wait(self) -> None:
        self._counters.wait_on_cpu(self._marks)


class Section(Pause, Generic[_Result]):
    """Work that takes several meetings, such as setting up. It has its own deadlines, and needs no lock.

    A thread that waits for it runs it. One that may not wait has it run beside itself.
    """

    def __init__(self, action: Callable[[], _Result]) -> None:
        self._action, self._unclaimed = action, threading.Lock()
        self._results: list[_Result] = []
        self._errors: list[BaseException] = []
        results, errors = self._results, self._errors  # a cycle through `self` would keep the call's arrays
        self.ready = lambda: results or errors

    def has_begun(self) -> bool:
        return self._unclaimed.locked()

    def begin(self) -> None:
        if not self.has_begun():
            waiting.Background(self.wait)

    def wait(self) -> None:
        """Run it, unless another thread has begun to."""
        if self._unclaimed.acquire(False):
            try:
                self._results.append(self._action())
            except BaseException as error:
                self._errors.append(error)

    def result(self) -> _Result:
        if self._errors:
            raise self._errors.pop()  # keeping it would keep, by a cycle, all that its frames hold
        return self._results[0]


Steps = Generator[Pause, None, _Result]


def section(action: Callable[[], _Result], context: Callable[[], AbstractContextManager[None]]) -> Steps[_Result]:
    def in_context() -> _Result:
        with context():
            return action()

    yield (pause := Section(in_context))
    return pause.result()
