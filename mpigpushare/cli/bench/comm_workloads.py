"""The code of the steps through `Comm`, and of those that they are compared with."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from .message_workloads import LEFTWARD, RIGHTWARD, Halo
from .reference import Array, Stretch
from .workloads import Setting, Workload

_MOST_SPLITS = 200  # none is freed until the timing ends


def _halo(setting: Setting) -> Workload:
    x, halo, multiply = setting.x, Halo(setting), setting.multiply
    face, from_left, from_right, left, right = halo.face, halo.from_left, halo.from_right, halo.left, halo.right
    isend, irecv, wait_all = setting.contender.Isend, setting.contender.Irecv, MPI.Request.Waitall

    def step() -> None:
        multiply(x, 2, out=face)
        receives = [irecv(from_left, left, RIGHTWARD), irecv(from_right, right, LEFTWARD)]
        wait_all([*receives, isend(face, right, RIGHTWARD), isend(face, left, LEFTWARD)])

    return Workload(step, halo.expected)


def _allreduce(setting: Setting, *, blocking: bool) -> Workload:
    x, t, multiply = setting.x, setting.empty(setting.case.count), setting.multiply
    allreduce, iallreduce = setting.contender.Allreduce, setting.contender.Iallreduce

    def at_once() -> Any:
        multiply(x, 2, out=t)
        allreduce(MPI.IN_PLACE, t)
        return t

    def by_request() -> Any:
        multiply(x, 2, out=t)
        iallreduce(MPI.IN_PLACE, t).Wait()
        return t

    return Workload(at_once if blocking else by_request, setting.summed)


def _transpose(setting: Setting, *, by_datatypes: bool) -> Workload:
    """Send each rank its block of the columns of a matrix that is about square, as a distributed FFT does."""
    rank, ranks, multiply = setting.rig.rank, setting.case.ranks, setting.multiply
    width = max(1, math.isqrt(setting.case.count) // ranks)
    rows = setting.case.count // (ranks * width)
    count = rows * ranks * width
    x, t, out = setting.x[:count], setting.empty(count), setting.empty(count)

    def blocks(whole: list[int], axis: int) -> list[Any]:
        """Return the counts, displacements and datatypes of the blocks that lie along one axis of a matrix."""
        corners = ([0, each * width] if axis else [each * rows, 0] for each in range(ranks))
        datatypes = [MPI.FLOAT.Create_subarray(whole, [rows, width], corner).Commit() for corner in corners]
        for datatype in datatypes:
            setting.stack.callback(datatype.Free)
        return [[1] * ranks, [0] * ranks, datatypes]

    if by_datatypes:
        send, receive = [t, *blocks([rows, ranks * width], 1)], [out, *blocks([ranks * rows, width], 0)]
        transpose = functools.partial(setting.contender.Alltoallw, send, receive)
    else:
        columns = t.reshape(rows, ranks, width).swapaxes(0, 1)
        transpose = functools.partial(setting.contender.alltoall, columns, out=out.reshape(ranks, rows, width))

    def step() -> None:
        multiply(x, 2, out=t)
        transpose()

    def expected(result: None, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        indices = np.add.outer(np.arange(rank * width, count, ranks * width), np.arange(width))
        for block, pattern in zip(out.reshape(ranks, -1), inputs, strict=True):
            yield from setting.picked(block, pattern, indices)

    return Workload(step, expected)


def _split(setting: Setting, *, own: bool) -> Workload:
    """Split off a communicator of all ranks and, unless the split is MPI's own, reduce on it.

    No kernel comes first: the split would overlap it.
    """
    t, out = setting.empty(setting.case.count), setting.empty(setting.case.count)
    split, later = (setting.rig.comm if own else setting.contender).Split, setting.stack.callback
    fill = functools.partial(setting.multiply, setting.x, 2, out=t)
    fill()

    def split_alone() -> None:
        later(split().Free)

    def split_and_reduce() -> Any:
        comm: Any = split()
        later(comm.Free)
        comm.Allreduce(t, out)
        return out

    if own:
        return Workload(split_alone, lambda result, inputs: iter(()), distinct=_MOST_SPLITS)
    return Workload(split_and_reduce, setting.summed, distinct=_MOST_SPLITS, before_check=fill)


WORKLOADS: dict[str, Callable[[Setting], Workload]] = {
    "comm-halo": _halo,
    "direct-halo": _halo,
    "direct-allreduce": functools.partial(_allreduce, blocking=True),
    "direct-iallreduce": functools.partial(_allreduce, blocking=False),
    "transpose": functools.partial(_transpose, by_datatypes=False),
    "comm-transpose": functools.partial(_transpose, by_datatypes=True),
    "mpi-split": functools.partial(_split, own=True),
    "comm-split": functools.partial(_split, own=False),
}
