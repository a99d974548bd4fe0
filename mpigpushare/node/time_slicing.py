"""Telling the user at exit that time-slicing was costly, from counts that the Groups keep anyway.

The estimate errs low. It leaves out plans, graphs and programs that only send messages.
"""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..settings import log
from . import process

if TYPE_CHECKING:
    from .membership import Membership

_SWITCH = 137e-6  # seconds that an H100 takes to turn to another process
#: A loss is worth a warning from this share of the job's time on, and from so many seconds.
_LEAST_SHARE = 0.1
_LEAST_SECONDS = 1.0
_MARKS_PER_CALL = 2  # at most, on one counter

_seconds = 0.0


def note(membership: "Membership", marks: int) -> None:
    """Count a Group that ends, for which this rank has queued so many marks on its GPU.

    A collective on GPU arrays is both a step on the control page and a mark. Before it can end, the GPU must turn to
    each of its other ranks.
    """
    global _seconds
    if membership.is_time_sliced:
        calls = min(membership.control.steps, marks // _MARKS_PER_CALL)
        others = sum(each.device == membership.member.device for each in membership.neighbours) - 1
        _seconds += calls * others * _SWITCH


def report() -> None:
    if process.world_rank == 0 and _seconds >= _LEAST_SECONDS and _seconds >= _LEAST_SHARE * (age := _age()):
        log.warning(
            "ranks took turns on a GPU, which cost an estimated %.0f s of this job's %.0f s. Under MPS their kernels "
            "overlap: put `mpigpushare mps` before the command that starts the job, or on several nodes each rank",
            min(_seconds, age),
            age,
        )


def _age() -> float:
    """Return the seconds since this process started, which may be long before it imported the package."""
    started = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")
