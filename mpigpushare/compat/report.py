"""What `run` says when the program ends: the table of `--stats`, and hints.

Rank 0 speaks. A hint rests on its counts alone, since without `--stats` no other rank need be under `run`.
"""

import atexit
import functools
import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from .. import columns
from ..cuda import driver
from ..cuda.device import visible
from ..node import mpi, process, shutdown
from ..settings import configure_logging, log
from . import host_calls, statistics
from .original import Function, Original

Totals = Mapping[tuple[str, str, str], Sequence[float]]

#: By reason: the bytes a second of the copies that could be spared, and how.
_REMEDIES = {
    statistics.NOT_DIRECT: (4e9, "staging messages through the host; `run --direct` keeps them on the GPUs"),
    statistics.TEMPORARY: (5e10, "copying temporaries; `cupy.cuda.set_allocator(mgs.cupy_allocator)` avoids that"),
}
#: A hint needs a loss that the user would notice, on messages whose copies cost more than their calls.
_LEAST_MEAN_BYTES = 256 << 10
_LEAST_SECONDS = 0.05
_LEAST_SHARE = 0.05  # of the time since MPI started
_HEADINGS = ("call", "count", "bytes", "seconds", "route", "why")

_igather, _igatherv = (Original(MPI.Comm, name).function for name in ("Igather", "Igatherv"))
_has_ended = False


def install(stats: bool) -> None:
    """Report at exit, or in MPI_Finalize if the program calls it."""
    if stats:
        host_calls.count()
    end = functools.partial(_end, stats, statistics.clock())
    atexit.register(end)
    mpi.before_abort(shutdown.note_abort)
    if MPI.Is_initialized():
        mpi.before_finalize(end)
    else:
        MPI.Init, MPI.Init_thread = _starting(MPI.Init, end), _starting(MPI.Init_thread, end)


def table(ranks: Sequence[Totals]) -> str:
    """Add up the ranks' counts and bytes, and give the seconds of the slowest; the longest first."""
    merged: dict[tuple[str, str, str], tuple[float, float, float]] = {}
    for totals in ranks:
        for key, (calls, nbytes, seconds) in totals.items():
            before = merged.get(key, (0, 0, 0))
            merged[key] = before[0] + calls, before[1] + nbytes, max(before[2], seconds)
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for (name, route, reason), (calls, nbytes, seconds) in sorted(merged.items(), key=lambda row: -row[1][2]):
        rows.append((name, f"{calls:,}", f"{nbytes:,}" if nbytes else "", f"{seconds:.3f}", route, reason))
    return "\n".join(columns.lines(rows, "<>>>", "  "))


def remedy(totals: Totals, seconds: float) -> str | None:
    """Return the change that would have saved a rank the most, if that is clearly worth having.

    A call's time includes its wait for a late rank, so no more of it is blamed than its copies can have taken.
    """
    lost = dict.fromkeys(_REMEDIES, 0.0)
    for (_, _, reason), (calls, nbytes, spent) in totals.items():
        if reason in lost and nbytes >= calls * _LEAST_MEAN_BYTES:
            lost[reason] += min(spent, nbytes / _REMEDIES[reason][0])
    worst = max(lost, key=lost.__getitem__)
    if lost[worst] < max(_LEAST_SECONDS, _LEAST_SHARE * seconds):
        return None
    return f"rank 0 spent about {lost[worst]:.2f} of {seconds:.2f} s {_REMEDIES[worst][1]}"


def _starting(start: Function, end: Function) -> Function:
    @functools.wraps(start)
    def started(*args: Any, **kwargs: Any) -> Any:
        result = start(*args, **kwargs)
        mpi.before_finalize(end)
        return result

    return started


def _end(stats: bool, began: float) -> None:
    global _has_ended
    if _has_ended or process.forked or not mpi.is_running():
        return
    _has_ended = True
    totals, seconds, world = dict(statistics.totals), statistics.clock() - began, MPI.COMM_WORLD
    ranks = _gathered(totals) if stats and not shutdown.is_failing() else [totals]
    if world.Get_rank():
        return
    if stats:
        whose = "rank 0" if len(ranks) == 1 else f"{len(ranks)} ranks (seconds: the slowest rank's)"
        sys.stderr.write(f"mpigpushare: in {seconds:.2f} s, the MPI calls of {whose}\n{table(ranks)}\n")
        sys.stderr.flush()
    if not shutdown.is_failing() and world.Get_size() > 1 and (hint := remedy(totals, seconds) or _unused(ranks)):
        configure_logging()
        log.warning("mpigpushare: hint: %s", hint)


def _unused(ranks: Sequence[Totals]) -> str | None:
    if process.gpu or any(route not in ("", statistics.HOST) for totals in ranks for _, route, _ in totals):
        return None
    if not driver.is_initialized() or not any(gpu.in_use() for gpu in visible()):
        return None
    return (
        "rank 0 used a GPU, but passed no GPU buffer to mpi4py. If the program copies to the host or pickles for "
        "mpi4py's sake, pass the GPU arrays instead. Libraries that call MPI from C or C++, such as mpi4jax, must go "
        "on copying"
    )


def _gathered(totals: Totals) -> list[Totals]:
    """Collective. Return every rank's counts on rank 0. No receive of the program's can take these messages."""
    world = MPI.COMM_WORLD
    own = json.dumps(list(totals.items())).encode()
    lengths = np.zeros(world.Get_size(), np.int64)
    _wait(_igather(world, np.array(len(own), np.int64), lengths))
    texts = np.empty(lengths.sum(), np.uint8)
    _wait(_igatherv(world, [own, MPI.BYTE], [texts, lengths, MPI.BYTE]))
    parts = () if world.Get_rank() else np.split(texts, lengths.cumsum()[:-1])
    return [{tuple(key): total for key, total in json.loads(part.tobytes())} for part in parts]


def _wait(request: MPI.Request) -> None:
    """Like MPI_Finalize, which comes next, it has no deadline: a rank that fails ends the job."""
    while not request.Test():
        time.sleep(0.001)
