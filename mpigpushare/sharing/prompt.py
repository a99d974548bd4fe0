"""Release without a further call, for memory that belongs to no Group: a pool's idle worker makes none.

  1. As a process's last view dies, its thread records an event behind all of the process's work on the GPU.
  2. The watchdog's regular look finds such memory due, or a grant without a claim, and wakes the progress thread.
  3. That unmaps or frees it once the event has happened.

Where step 1 could spoil a graph's capture, or the driver is older than CUDA 12.5, it is left to the next call.
"""

import _thread
import contextlib
import functools
import sys
import weakref

from ..arrays import activity
from ..cuda import contexts, driver, streams
from ..cuda.device import Gpu
from ..errors import CudaError
from ..node import progress, waiting, watchdog
from . import deferred, ledger
from .deferred import Cleanup
from .memory import Holder, Memory


def start() -> None:
    """Have the watchdog serve this process's memory, and take step 2."""
    watchdog.start()
    if _look not in watchdog.chores:
        watchdog.chores.append(_look)


def follow(owner: object, cleanup: Cleanup) -> None:
    """Have a cleanup wait only for the work that is queued before an object dies."""
    start()
    cleanup.is_finished = None
    cleanup.witness = weakref.ref(owner, functools.partial(_note_death, weakref.ref(cleanup)))


def hold(memory: Memory) -> Holder:
    """Return what the views of an allocation keep. Grants do not, so it dies in a thread of the program's."""
    with deferred.lock:
        if not (holder := memory.holder and memory.holder()) or not memory.is_prompt:
            holder, memory.is_prompt = holder or Holder(memory), True
            follow(holder, memory.cleanup)
        return holder


def release() -> bool:
    """Take step 3. What has to be left is found again at the next look."""
    deferred.run_unless_busy(ledger.retire)
    deferred.collect_finished()
    return False


def _look() -> bool:
    if any(each.is_finished for each in deferred.due()) or ledger.can_retire():
        progress.need(release)
    return False


def _note_death(reference: "weakref.ref[Cleanup]", _: object) -> None:
    """Take step 1, and step 3 for earlier deaths, so that a quick stream of arrays does not pile up.

    This one's memory stays mapped for now, since a worker is often sent the same array again.
    """
    try:
        if (cleanup := reference()) is None or sys.is_finalizing():
            return
        if not cleanup.gpus:
            cleanup.is_finished = deferred.at_once
        elif len(cleanup.gpus) == 1 and not waiting.thread.is_background and not driver.absence():
            with contextlib.suppress(CudaError):
                _record(cleanup, *cleanup.gpus)
            if cleanup.is_finished and not deferred.is_locked_here():
                deferred.collect_finished()
    except KeyboardInterrupt:  # Python would swallow it here, so have it raised again in a moment
        progress.need(_thread.interrupt_main)  # type: ignore[arg-type]


def _record(cleanup: Cleanup, gpu: Gpu) -> None:
    if (
        not streams.can_record_all()
        or gpu.was_reset()
        or contexts.current_foreign(gpu)
        or activity.captured_stream(gpu)
    ):
        return
    if cleanup.event is None:
        cleanup.event = streams.create_event(gpu)
        cleanup.callback(streams.destroy_event, gpu, cleanup.event)
    streams.record_all(gpu, cleanup.event)
    cleanup.is_finished = functools.partial(_has_happened, gpu, cleanup.event)


def _has_happened(gpu: Gpu, event: int) -> bool:
    try:
        return gpu.was_reset() or streams.has_happened(gpu, event)
    except CudaError:  # the context has failed, and its work with it
        return True
