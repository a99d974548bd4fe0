"""Staged accesses to windows and files that have no request. They end at a later call on the same object."""

from typing import Any

from mpi4py import MPI

from . import staging
from .buffers import is_on_gpu
from .original import Function, Original
from .staging import StagedCall

_ENDING_ALL = ("Fence", "Complete", "Unlock_all", "Flush_all", "Flush_local_all", "Free", "free")
_ENDING_ONE = ("Unlock", "Flush", "Flush_local")

#: By a window's handle and then the target's rank.
_accesses: dict[int, dict[int, list[StagedCall]]] = {}
#: By a file's handle, with the buffer that MPI was given.
_begun: dict[int, tuple[StagedCall, Any]] = {}


def hold_for_epoch(window: MPI.Win, rank: int, staged: StagedCall) -> None:
    _accesses.setdefault(window.handle, {}).setdefault(rank, []).append(staged)


def hold_until_end(file: MPI.File, staged: StagedCall, spec: Any) -> None:
    _begun[file.handle] = staged, spec


def _synchronizing(original: Original) -> Function:
    def method(window: MPI.Win, *args: Any, **kwargs: Any) -> None:
        if (by_rank := _accesses.get(handle := window.handle)) is None:
            original.function(window, *args, **kwargs)
            return
        ranks = [original.bind(args, kwargs).get("rank", -1)] if original.name in _ENDING_ONE else list(by_rank)
        ended = {rank: by_rank.pop(rank) for rank in ranks if rank in by_rank}
        try:
            original.function(window, *args, **kwargs)
        except BaseException:  # MPI may still use them
            for rank, accesses in ended.items():
                by_rank.setdefault(rank, []).extend(accesses)
            raise
        for accesses in ended.values():
            for staged in accesses:
                staging.complete(staged, None)
        if not window:
            del _accesses[handle]

    return method


def ending(original: Original, otherwise: Function) -> Function:
    """For the second half of a file's split collective."""

    def method(file: MPI.File, buf: Any, status: MPI.Status | None = None) -> None:
        if not is_on_gpu(buf) or file.handle not in _begun:
            otherwise(file, buf, status)
            return
        staged, spec = _begun[file.handle]
        original.function(file, spec, status)
        del _begun[file.handle]
        staging.complete(staged, None)

    return method


def amend() -> None:
    for name in (*_ENDING_ALL, *_ENDING_ONE):
        original = Original(MPI.Win, name)
        original.put(_synchronizing(original), MPI.Win)
