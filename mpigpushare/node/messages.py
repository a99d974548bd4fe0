"""Small collectives over the user's MPI, each with a deadline."""

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import PeerFailedError, name_ranks, summarize
from . import waiting

if TYPE_CHECKING:
    from mpi4py import MPI

_AGREED = "_mpigpushare_agreed"
#: MPI may still write to the buffers of a request that was given up, so they are never freed.
_abandoned: list[object] = []


class Messenger:
    """A private communicator."""

    def __init__(self, comm: "MPI.Intracomm", timeout: float | None) -> None:
        self.comm, self.timeout = comm, timeout
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.check: Callable[[], None] | None = None  # raises if there is no use in waiting

    def complete(self, request: "MPI.Request", what: str, *buffers: object) -> None:
        try:
            awaited = f"rank {self.rank} is waiting in MPI for the other ranks to {what}"
            waiting.until(request.Test, self.timeout, lambda: awaited, self.check)
        except BaseException:
            _abandoned.append((request, buffers))
            raise

    def gather(self, value: object, what: str) -> list[Any]:
        """Return every rank's value."""
        mine = np.frombuffer(pickle.dumps(value), np.uint8)
        length, lengths = np.array([mine.size]), np.empty(self.size, int)
        self.complete(self.comm.Iallgather(length, lengths), what, length, lengths)
        joined = np.empty(lengths.sum(), np.uint8)
        self.complete(self.comm.Iallgatherv(mine, [joined, lengths.tolist()]), what, mine, joined)
        return [pickle.loads(part.data) for part in np.split(joined, lengths.cumsum()[:-1])]

    def confirm(self, action: Callable[[], Any], what: str) -> list[Any]:
        return confirm(lambda value: self.gather(value, what), action, what)

    def close(self) -> None:
        from mpi4py import MPI

        if not MPI.Is_finalized() and self.comm != MPI.COMM_NULL and not _abandoned:
            self.comm.Free()


def confirm(gather: Callable[[object], list[Any]], action: Callable[[], Any], what: str) -> list[Any]:
    """Run an action on every rank and return all results. If it fails on one rank, raise on all."""
    try:
        result = action()
    except Exception as error:
        gather((summarize(error), None))
        agreed(error)
        raise
    outcomes = gather((None, result))
    if problems := {rank: problem for rank, (problem, _) in enumerate(outcomes) if problem}:
        raise agreed(PeerFailedError(f"{name_ranks(problems)} could not {what}: {next(iter(problems.values()))}"))
    return [result for _, result in outcomes]


def agreed(error: Exception) -> Exception:
    """Mark an error that every rank raises at the same point, so that the ranks are still in step."""
    setattr(error, _AGREED, True)
    return error


def is_agreed(error: BaseException) -> bool:
    return hasattr(error, _AGREED)
