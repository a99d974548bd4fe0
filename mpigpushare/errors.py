"""The exceptions. A message says which rank, what happened, and what to do."""

import builtins
from collections.abc import Iterable


class Error(Exception):
    """Base of every error of mpigpushare."""


class MismatchError(Error):
    """The ranks made different calls. Nothing was written, and the Group still works."""


class PeerFailedError(Error):
    """Another rank passed a bad argument, raised, left or died."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait passed the Group's deadline."""


class NotShareableError(Error):
    """The memory is of a kind that another process cannot map."""


class UnreachableError(Error):
    """This process has no route to that memory."""


class StaleHandleError(Error):
    """The exporter has released the handle, or is gone."""


class LaunchError(Error):
    """The job was started in a way that cannot work."""


class CudaError(Error):
    """The CUDA driver or compiler is missing, or refused a call."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Return 'rank 3' or 'ranks 0-2, 5'."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def summarize(error: BaseException) -> str:
    """Return an exception as one line for other ranks to quote."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
