"""mpi4py's ways to start, complete and free a request, amended for those on stand-ins."""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from . import requests as ours
from . import stuck
from .completions import COMPLETIONS, Of
from .original import Function, Original


def _completing(original: Original) -> Function:
    completion, complete = COMPLETIONS[original.name], ours.Completer(original.name)

    def of_one(request: MPI.Request, status: MPI.Status | None = None) -> Any:
        return complete(request, (request,), status)

    def of_any(owner: type, requests: Sequence[MPI.Request], status: MPI.Status | None = None) -> Any:
        return complete(owner, requests, status)

    def of_several(owner: type, requests: Sequence[MPI.Request], statuses: Any = None) -> Any:
        return complete(owner, requests, statuses)

    method: Function = of_one if completion.of is Of.ONE else of_any if completion.of is Of.ANY else of_several
    return stuck.watched(original, method) if completion.waits else method


def _starting(original: Original) -> Function:
    def start(request: MPI.Prequest) -> None:
        ours.start((request,))

    def start_all(owner: type, requests: Sequence[MPI.Prequest]) -> None:
        if ours.has_entries():
            ours.start(requests)
        else:
            original.function(owner, requests)

    return start if original.name == "Start" else start_all


def _freeing(original: Original) -> Function:
    def method(request: MPI.Request) -> None:
        ours.free(original.function, request)

    return method


def amend() -> None:
    for owner, names, make in (
        (MPI.Request, COMPLETIONS, _completing),
        (MPI.Prequest, ("Start", "Startall"), _starting),
        (MPI.Request, ("Free", "free"), _freeing),
    ):
        for name in names:
            original = Original(owner, name)
            original.put(make(original), owner)
