"""A Work's future. NCCL's is complete from the start; this one becomes so when it is used, or its call has ended."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ..errors import Error

if TYPE_CHECKING:
    from .work import Work


class _Thread(threading.local):
    #: Whether it is running callbacks that were added before their future was complete.
    is_in_callback = False


thread = _Thread()


def refuse_in_callback() -> None:
    """Such a callback may be on the progress thread, and has no place in the order of the program's calls."""
    if thread.is_in_callback:
        raise Error(
            "a callback of a message's future, or of collect_all, cannot make or wait for a call of torch.distributed. "
            "Wait for the future, and make the call after that"
        )


class Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, work: "Work", device: Any) -> None:
        super().__init__(devices=[device] if device else None)
        self._work: Work | None = work  # until it is complete
        self._error: BaseException | None = None
        self._set_unwrap_func(_raise_if_failed)  # for those who wait through PyTorch's own class

    def wait(self) -> Any:
        return self._unwrapped(super().wait)

    def value(self) -> Any:
        return self._unwrapped(super().value)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._prepare_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._prepare_callback()
        super().add_done_callback(callback)

    def complete(self) -> None:
        """Set the result of the Work, which the current stream is behind."""
        if (work := self._work) is None:
            return
        self._error, was_in_callback, thread.is_in_callback = work.exception(), thread.is_in_callback, True
        try:
            self.set_result(_Failure(self._error) if self._error else work.result())
        finally:
            self._work, thread.is_in_callback = None, was_in_callback

    def _prepare_callback(self) -> None:
        """Have a collective's callback run at once, as with NCCL: it may call others, which have one order.

        A message's cannot, since its peer may be waiting for this rank's next call.
        """
        if (work := self._work) is not None and not work.translation.is_message and not self.done():
            work.finish_for_future()

    def _unwrapped(self, get: Callable[[], Any]) -> Any:
        if (work := self._work) is not None and not self.done():
            work.finish_for_future()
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

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> NoReturn:
        raise self.error


def _raise_if_failed(value: object) -> None:
    if isinstance(value, _Failure):
        raise value.error
