"""A Group's progress thread, which advances its requests while the program is elsewhere."""

import threading
import time
from collections.abc import Callable

from ..cuda import streams
from ..cuda.device import Gpu
from ..settings import log
from . import waiting

_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.005
_IDLE_ROUNDS = 100  # after which the thread ends: starting another costs as much as a few calls


class Progress:
    """The thread runs only while there is, or has just been, something to do."""

    def __init__(self, gpu_in_use: Callable[[], Gpu | None]) -> None:
        self._gpu_in_use = gpu_in_use
        #: Each does what it can, and says whether it has more to do.
        self.jobs: list[Callable[[], bool]] = []
        self._is_needed = self._is_running = self._is_stopped = False
        self._naps = 0
        self._lock, self._thread = threading.Lock(), threading.Thread()

    def need(self) -> None:
        """Have the jobs run in a moment, and until they are done."""
        self._is_needed = True
        if self._is_running:
            return
        with self._lock:
            if not self._is_running and not self._is_stopped:
                self._thread = threading.Thread(target=self._run, name="mpigpushare-progress", daemon=True)
                self._thread.start()
                self._is_running = True

    def hurry(self) -> None:
        """Note that the jobs are of use. While they are not, the thread takes the GIL ever less often."""
        self._naps = 0
        self.need()

    def stop(self) -> None:
        """Wait for the job that is running, and run no more."""
        self._is_stopped = True
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        waiting.thread.is_background, rounds, has_more, gpu = True, 0, False, None
        while not self._is_stopped:
            time.sleep(min(_SHORTEST_NAP * (1 + self._naps // 4), _LONGEST_NAP))
            rounds, self._naps = rounds + 1, self._naps + 1
            if self._is_needed:
                self._is_needed, rounds, has_more = False, 0, True
            if has_more:
                if not gpu and (gpu := self._gpu_in_use()):
                    gpu.device.use()
                    streams.ignore_captures(gpu)
                has_more = any([self._do(job) for job in self.jobs])  # noqa: C419 (all of them)
            elif rounds > _IDLE_ROUNDS:
                with self._lock:
                    self._is_running = False  # first: whoever sets `_is_needed` after the next line sees this
                    if not self._is_needed:
                        return
                    self._is_running = True

    def _do(self, job: Callable[[], bool]) -> bool:
        try:
            return not self._is_stopped and job()
        except Exception:  # the requests still advance in the program's own calls
            log.exception("the progress thread failed")
            return False
