"""The exceptions. A message says which rank, what happened, and what to do."""

import builtins
from collections.abc import Iterable

_AGREED = "_mpigpushare_agreed"


class Error(Exception):
    """Base of every error of mpigpushare. A message says which rank, what happened and what to do."""


class MismatchError(Error):
    """The ranks made different calls. Nothing was written, and the Group still works."""


class PeerFailedError(Error):
    """Another rank passed a bad argument, raised, left or died. Read that rank's error."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait passed the Group's deadline, or ranks wait for each other in a cycle. The Group has failed."""


class NotShareableError(Error):
    """Another process cannot map memory of this kind: managed, from an async pool, or ordinary host memory."""


class UnreachableError(Error):
    """This process has no route to that memory or rank; or a strict Group would need a slower route."""


class StaleHandleError(Error):
    """The exporter has released the handle, or is gone."""


class LaunchError(Error):
    """The job was started in a way that cannot work."""


class CudaError(Error):
    """The CUDA driver or compiler is missing, or refused a call."""


class Rank(int):
    """A rank of a Group whose numbers differ from the world's. It prints as '1 (world rank 2)'."""

    world: int

    def __new__(cls, rank: int, world: int = 0) -> "Rank":
        self = super().__new__(cls, rank)
        self.world = world
        return self

    def __str__(self) -> str:
        return f"{int(self)} (world rank {self.world})"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return 'rank 3' or 'ranks 0-2, 5'; for Ranks, 'ranks 0, 1 (world ranks 4, 6)'."""
    ordered = sorted(ranks)
    worlds = [rank.world for rank in ordered if isinstance(rank, Rank)]
    return _list_ranks(list(map(int, ordered))) + (f" (world {_list_ranks(worlds)})" if worlds else "")


def _list_ranks(ranks: list[int]) -> str:
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"


def agreed(error: Exception) -> Exception:
    """Mark an error that every rank raises at the same point, so that the ranks are still in step."""
    setattr(error, _AGREED, True)
    return error


def is_agreed(error: BaseException) -> bool:
    """Say whether every rank has raised at the same point."""
    return hasattr(error, _AGREED)


def summarize(error: BaseException) -> str:
    """Return an exception as one line for other ranks to quote."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
