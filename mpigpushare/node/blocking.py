"""Bounding a call that blocks in C, where Python cannot interrupt it."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from ..settings import log
from . import waiting

#: A call that lasts longer than this is taken to be stuck, and Ctrl-C then ends the process.
_STUCK_AFTER = 1.0


@contextlib.contextmanager
def ctrl_c_held() -> Iterator[Callable[[], object]]:
    """Hold Ctrl-C back until the block ends, or until it calls the function that it is given."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    held: list[tuple[int, FrameType | None]] = []

    def deliver() -> None:
        while held:
            handler(*held.pop())

    signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()


@contextlib.contextmanager
def fatal_deadline(timeout: float | None, awaited: str) -> Iterator[None]:
    """End the process if the block, which cannot raise, lasts beyond a timeout. Use it under `ctrl_c_held`."""
    done = threading.Event()
    is_held = callable(signal.getsignal(signal.SIGINT)) and threading.current_thread() is threading.main_thread()

    def guard() -> None:
        if done.wait(_STUCK_AFTER):
            return
        if is_held:  # only the main thread may call signal.signal, as `ctrl_c_held` does to undo this
            ctypes.CDLL(None).signal(signal.SIGINT, None)
        if done.wait(min(timeout or waiting.WARN_AFTER, waiting.WARN_AFTER)):
            return
        if timeout is None or timeout > waiting.WARN_AFTER:
            log.warning("after %.0f s, %s", waiting.WARN_AFTER, awaited)
            if done.wait(timeout and timeout - waiting.WARN_AFTER):
                return
        log.error("after %g s, %s. That call cannot be left, so the process exits with status 1", timeout, awaited)
        flush()
        os._exit(1)

    thread = threading.Thread(target=guard, name="mpigpushare-deadline", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def flush() -> None:
    """Write out what the process has printed, before it ends abruptly."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
