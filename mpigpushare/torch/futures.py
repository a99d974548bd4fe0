"""A Work's future. Its callbacks run in the program's order, since they may call collectives."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .agenda import Agenda, Choice

if TYPE_CHECKING:
    from .work import Work


class Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, work: "Work", device: Any, agenda: Agenda | None, original: "Future | None" = None) -> None:
        """Without an `agenda` callbacks run as soon as they can. With an `original` it is that one's stand-in there."""
        super().__init__(devices=[device] if device else None)
        self._work: Work | None = work  # until it is complete
        self._device, self._agenda, self._original = device, agenda, original
        self._completing = threading.RLock()
        self._error: Exception | None = None
        self._set_unwrap_func(_raise_if_failed)  # for those who wait through PyTorch's own class

    def wait(self) -> Any:
        return self._unwrapped(super().wait)

    def value(self) -> Any:
        return self._unwrapped(super().value)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        return super(Future, self._in_order()).then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        super(Future, self._in_order()).add_done_callback(callback)

    def complete(self) -> None:
        """Wait for the Work, and set the result. If another thread is doing so, wait for that."""
        with self._completing:
            if not (work := self._work) or self.done():
                return
            with work.on_stream_of_future():
                try:
                    work.wait()
                    value: Any = work.result()
                except Exception as error:
                    self._error, value = error, _Failure(error)
                self.set_result(value)
            self._work = None

    def take(self, makes: Choice) -> None:
        if self._original:
            self._original.complete()
        self.complete()

    def _in_order(self) -> "Future":
        """Return a future like this one that is complete, or becomes so before the program's later calls are made."""
        if not (work := self._work) or not (agenda := self._agenda) or self.done():
            return self
        if agenda.is_in_step():
            self.complete()
            return self
        agenda.add(stand_in := Future(work, self._device, None, self))
        agenda.hurry()
        return stand_in

    def _unwrapped(self, get: Callable[[], Any]) -> Any:
        try:
            value = get()
        except RuntimeError:  # a future on a GPU has pickled its _Failure at once
            if not self._error:
                raise
        if self._error:
            raise self._error
        return value


class _Failure:
    """The value of a future whose call has failed. PyTorch's C++ looks for a value's tensors by pickling it."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> NoReturn:
        raise self.error


def _raise_if_failed(value: object) -> None:
    if isinstance(value, _Failure):
        raise value.error
