"""What a Group needs from whatever has joined its processes, such as MPI. Every wait has a deadline."""

import abc
import os
import pickle
import struct
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import PeerFailedError, Rank, TimeoutError, agreed, name_ranks, summarize
from . import waiting

if TYPE_CHECKING:
    from .health import Health

#: A failure on this node ends a wait only after this long, so that other nodes can still be told of it.
GRACE = 1.0
#: The first round of a `gather` has this much room for all ranks together, within these bounds for each.
_FIRST_ROUND_BYTES, _LEAST_SLOT, _MOST_SLOT = 64 << 10, 128, 1024
_LENGTH = struct.Struct("Q")


class Bootstrap(abc.ABC):
    """An ordered set of processes that can exchange bytes. A provider fills in the abstract methods.

    All methods but `wait`, `abort` and `close` are collective.
    """

    #: Where a rank waits for the others, for messages.
    medium = "the bootstrap"

    def __init__(self, rank: int, world_ranks: Sequence[int | None], timeout: float | None) -> None:
        """`world_ranks` has each rank's number in the whole job, or None if it belongs to another job."""
        self.rank, self.size, self.timeout = rank, len(world_ranks), timeout
        self.world_rank = world_ranks[rank]
        #: The ranks as messages name them: with their world ranks, if the two numberings differ.
        self.labels: Sequence[int] = range(self.size)
        if list(world_ranks) != list(self.labels):
            self.labels = [each if world is None else Rank(each, world) for each, world in enumerate(world_ranks)]
        self.label = self.labels[rank]
        self.health: Health | None = None  # once the Group is made

    @abc.abstractmethod
    def allgather(self, data: bytes, what: str) -> bytes:
        """Join every rank's bytes, of equal lengths, in rank order."""

    @abc.abstractmethod
    def node(self) -> "Bootstrap":
        """Return a new Bootstrap of the ranks on this rank's node, in the same order."""

    @abc.abstractmethod
    def split(self, colors: Sequence[int | None], keys: Sequence[int]) -> "Bootstrap | None":
        """Return a new Bootstrap of the ranks with this rank's color, ordered by key; None for a color of None.

        Every rank passes the colors and keys of all.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Free what the provider holds, without waiting for any rank. A second call does nothing."""

    @staticmethod
    def abort(status: int) -> None:
        """End the whole job with a status. The process is exiting, and has flushed its output."""
        os._exit(status)

    @staticmethod
    def encode(value: object) -> bytes:
        return pickle.dumps(value)

    @staticmethod
    def decode(data: bytes) -> Any:
        """The data may be padded with spaces."""
        return pickle.loads(data)

    def gather(self, value: object, what: str) -> list[Any]:
        """Return every rank's value. It takes one round, or two if some value is long."""
        mine = self.encode(value)
        mine = _LENGTH.pack(len(mine)) + mine
        slot = min(max(_FIRST_ROUND_BYTES // self.size, _LEAST_SLOT), _MOST_SLOT)
        parts = self._allgather_padded(mine[:slot], slot, what)
        rest = _LENGTH.size + max(_LENGTH.unpack_from(part)[0] for part in parts) - slot
        if rest > 0:
            parts = list(map(bytes.__add__, parts, self._allgather_padded(mine[slot:], rest, what)))
        return [self.decode(part[_LENGTH.size :]) for part in parts]

    def confirm(self, action: Callable[[], Any], what: str) -> list[Any]:
        """Run an action on every rank and return all results. If it fails on one rank, raise on all."""
        return confirm(lambda value: self.gather(value, what), action, what, self.labels, self.health)

    def wait(
        self, ready: Callable[[], object], what: str, at_least: float = 0.0, poll: Callable[[], object] | None = None
    ) -> None:
        """Wait until `ready`, the deadline or a failure of the Group. A timeout fails the Group.

        The deadline is `at_least` so many seconds away, and from then on `poll` is called, which may raise.
        """
        health, start = self.health, time.monotonic()

        def check() -> None:
            waited = time.monotonic() - start
            if poll and waited > at_least:
                poll()
            if health and health.alarm[0] and waited > max(GRACE, at_least):
                health.check()

        try:
            waiting.until(ready, self.timeout and max(self.timeout, at_least), lambda: self.awaited(what), check)
        except TimeoutError as error:
            if health:
                health.abandon(error)
            raise

    def awaited(self, what: str) -> str:
        """Say who is waiting for what."""
        return f"rank {self.label} is waiting in {self.medium} for the other ranks to {what}"

    def _allgather_padded(self, data: bytes, length: int, what: str) -> list[bytes]:
        joined = self.allgather(data.ljust(length), what)
        return [joined[start : start + length] for start in range(0, len(joined), length)]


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
