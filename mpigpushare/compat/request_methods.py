"""mpi4py's ways to start, complete, cancel and free a request, amended for staged calls and for direct ones."""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from . import requests as staged_requests
from .completions import COMPLETIONS, Of
from .direct import operations
from .original import Function, Original


def _completing(original: Original) -> Function:
    completion, active = COMPLETIONS[original.name], operations.active
    staged = staged_requests.completing(original, completion)
    test = staged_requests.completing(Original(MPI.Request, completion.test), COMPLETIONS[completion.test])

    def of_one(request: MPI.Request, status: MPI.Status | None = None) -> Any:
        if active:
            return operations.complete(completion, staged, test, request, (request,), status)
        return staged(request, (request,), status)

    def of_any(owner: type, requests: Sequence[MPI.Request], status: MPI.Status | None = None) -> Any:
        return of_several(owner, requests, status)

    def of_several(owner: type, requests: Sequence[MPI.Request], statuses: Any = None) -> Any:
        if active:
            return operations.complete(completion, staged, test, owner, requests, statuses)
        return staged(owner, requests, statuses)

    return of_one if completion.of is Of.ONE else of_any if completion.of is Of.ANY else of_several


def _starting(original: Original) -> Function:
    staged = staged_requests.starting(original)

    def start(request: MPI.Prequest) -> None:
        if not operations.persistent or not operations.start(request):
            staged(request, (request,))

    def start_all(owner: type, requests: Sequence[MPI.Prequest]) -> None:
        if operations.persistent:
            for request in requests:
                MPI.Prequest.Start(request)
        else:
            staged(owner, requests)

    return start if original.name == "Start" else start_all


def _freeing(original: Original) -> Function:
    staged = staged_requests.freeing(original)

    def method(request: MPI.Request) -> None:
        if not operations.free(request):
            raise staged_requests.cannot_free()
        staged(request)

    return method


def _cancelling(original: Original) -> Function:
    def method(request: MPI.Request) -> None:
        if operation := operations.active.get(request.handle):
            with operations.lock:
                operation.cancel()
        else:
            original.function(request)

    return method


def amend() -> None:
    for owner, names, make in (
        (MPI.Request, COMPLETIONS, _completing),
        (MPI.Prequest, ("Start", "Startall"), _starting),
        (MPI.Request, ("Free", "free"), _freeing),
        (MPI.Request, ("Cancel", "cancel"), _cancelling),
    ):
        for name in names:
            original = Original(owner, name)
            original.put(make(original), owner)
