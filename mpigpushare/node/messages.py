"""Small collectives over the user's MPI, each with a deadline."""

import array
import pickle
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import PeerFailedError, TimeoutError, name_ranks, summarize
from . import waiting

if TYPE_CHECKING:
    from mpi4py import MPI

    from .health import Health

_AGREED = "_mpigpushare_agreed"
#: A failure on this node ends a wait in MPI only after this long, so that other nodes can still be told of it.
_GRACE = 1.0
#: MPI may still write to the buffers of a request that was given up, so they are never freed.
_abandoned: list[tuple["MPI.Request", object]] = []


class Messenger:
    """A private communicator."""

    def __init__(self, comm: "MPI.Intracomm", timeout: float | None) -> None:
        self.comm, self.timeout = comm, timeout
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.health: Health | None = None  # once the Group is made
        self._is_clean = True

    def complete(self, request: "MPI.Request", what: str, *buffers: object) -> None:
        if request.Test():
            return
        health, start = self.health, time.monotonic()

        def check() -> None:
            if health and health.alarm[0] and time.monotonic() - start > _GRACE:
                health.check()

        try:
            awaited = f"rank {self.rank} is waiting in MPI for the other ranks to {what}"
            waiting.until(request.Test, self.timeout, lambda: awaited, check)
        except BaseException as error:
            _abandoned.append((request, buffers))
            self._is_clean = False
            if health and isinstance(error, TimeoutError):
                health.abandon(error)
            raise

    def gather(self, value: object, what: str) -> list[Any]:
        """Return every rank's value."""
        mine = pickle.dumps(value)
        length, lengths = array.array("q", [len(mine)]), array.array("q", [0] * self.size)
        self.complete(self.comm.Iallgather(length, lengths), what, length, lengths)
        # Padded, because Iallgatherv delivers garbage under Open MPI with UCC. Unpickling ignores the padding.
        padded = mine.ljust(longest := max(lengths))
        joined = bytearray(self.size * longest)
        self.complete(self.comm.Iallgather(padded, joined), what, padded, joined)
        return [pickle.loads(joined[start : start + longest]) for start in range(0, len(joined), longest)]

    def confirm(self, action: Callable[[], Any], what: str) -> list[Any]:
        return confirm(lambda value: self.gather(value, what), action, what, range(self.size), self.health)

    def close(self) -> None:
        from mpi4py import MPI

        if not MPI.Is_finalized() and self.comm != MPI.COMM_NULL and self._is_clean:
            self.comm.Free()


def any_unanswered() -> bool:
    """Say whether some rank has never come to a meeting that this one gave up on."""
    return not all(request.Test() for request, _ in _abandoned)


def confirm(
    gather: Callable[[object], list[Any]],
    action: Callable[[], Any],
    what: str,
    labels: Sequence[int],
    health: "Health | None",
) -> list[Any]:
    """Run an action on every rank and return all results. If it fails on one rank, raise on all.

    The ranks are then still in step, unless the action has failed the Group on some node.
    """
    own: Exception | None = None
    try:
        result = action()
    except Exception as error:
        own, result = error, None
    try:
        outcomes = gather((own and summarize(own), bool(own and health and health.failed), result))
        if not (problems := {labels[rank]: problem for rank, (problem, _, _) in enumerate(outcomes) if problem}):
            return [result for _, _, result in outcomes]
        own = own or PeerFailedError(f"{name_ranks(problems)} could not {what}: {next(iter(problems.values()))}")
        raise own if any(fatal for _, fatal, _ in outcomes) else agreed(own)
    finally:
        del own  # else a cycle through the traceback would keep what the action had allocated


def agreed(error: Exception) -> Exception:
    """Mark an error that every rank raises at the same point, so that the ranks are still in step."""
    setattr(error, _AGREED, True)
    return error


def is_agreed(error: BaseException) -> bool:
    return hasattr(error, _AGREED)
