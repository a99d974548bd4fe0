"""Letting go of things. Finalisers only enqueue; the library's calls do the work, after the GPU has finished."""

import collections
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable

from ..cuda.device import Gpu
from ..errors import CudaError, TimeoutError
from ..node import process, waiting
from ..settings import log

_BRIEF_WAIT = 0.5

#: Guards every table of this floor. Never taken by a finaliser or by the watchdog.
lock = threading.RLock()
#: Changes whenever shared memory comes or goes, so that what was learnt about addresses can be forgotten.
version = 0
#: Each is run at every `collect`, and may let go of more.
sweeps: list[Callable[[], None]] = []
#: Has a member for each open plan on GPU arrays.
plans: set[object] = set()
_due: collections.deque["Cleanup"] = collections.deque()


class Cleanup(contextlib.ExitStack):
    """What to undo when an object is gone, and the GPUs whose work must finish first."""

    def __init__(self, gpu: Gpu | None = None) -> None:
        super().__init__()
        self.gpus = {gpu} if gpu else set()

    def follow(self, owner: object, *, is_memory: bool = True) -> "Cleanup":
        weakref.finalize(owner, _enqueue if is_memory else _due.append, self).atexit = False
        return self


def note_change(*_: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """Also a weak reference's callback, so it may run after the interpreter has cleared this module."""
    global version
    if not is_finalizing():
        version += 1


def _enqueue(cleanup: Cleanup) -> None:
    _due.append(cleanup)
    note_change()


def is_behind() -> bool:
    return bool(_due)


def collect(*, surely: bool = False) -> None:
    """Free and unmap whatever is due. This waits for the GPU if some of it is GPU memory.

    A plan's work may be waiting for a rank that is waiting for this one. So while there are plans it waits
    only briefly, and else leaves all for later, unless it must `surely` be done now.
    """
    if process.forked:
        return
    with lock:
        while True:
            for sweep in sweeps:
                sweep()
            if not (count := len(_due)):
                return
            is_brief = bool(plans) and not surely
            try:
                for gpu in set().union(*(_due[i].gpus for i in range(count))):
                    waiting.for_gpu(gpu, _BRIEF_WAIT if is_brief else process.timeout())
            except TimeoutError:
                if is_brief:
                    return
                raise
            for _ in range(count):
                try:
                    _due.popleft().close()
                except CudaError as error:
                    log.warning("could not release shared memory: %s", error)
