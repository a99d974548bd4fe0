"""The ways to call mpigpushare."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ... import Plan
from ...cuda import driver, streams
from . import mpi_calls
from .cases import OF_ANY_LENGTH, Case
from .rig import Rig, TimedCall, Trial, UnavailableError


@contextlib.contextmanager
def with_out(rig: Rig, case: Case, *, shared: bool) -> Iterator[Trial]:
    """An ordinary call that writes into an array of the caller's."""
    x, y = rig.arrays(case, shared=shared)
    call = functools.partial(getattr(rig.group, case.collective), x, **keywords_for(rig.rank, case, y))
    yield Trial(call, rig.library.address(x), rig.library.address(y))


@contextlib.contextmanager
def without_out(rig: Rig, case: Case, *, fresh: bool) -> Iterator[Trial]:
    """`y = group.allreduce(x)` or, with `fresh`, `y = group.allreduce(x.copy())`."""
    if case.in_place:
        raise UnavailableError("a new result is never in place")
    yield _returning(rig, case, rig.arrays(case)[0], fresh=fresh)


@contextlib.contextmanager
def planned(rig: Rig, case: Case, *, captured: bool) -> Iterator[Trial]:
    if case.collective in OF_ANY_LENGTH:
        raise UnavailableError(f"{case.collective} has no fixed size, and so no plan")
    if captured and not rig.gpu:
        raise UnavailableError("CUDA graphs need GPU arrays")
    x, y = rig.arrays(case)
    plan = rig.group.plan(case.collective, x, **keywords_for(rig.rank, case, y))
    with contextlib.ExitStack() as stack:
        stack.callback(plan.close)
        call: TimedCall = functools.partial(plan, rig.library.stream) if rig.gpu else plan
        if captured:
            if not all(rig.comm.allgather(plan.capturable)):
                raise UnavailableError("plans on this route cannot be captured")
            call()
            rig.wait()
            call = _capture(rig, plan, stack)
        yield Trial(call, rig.library.address(x), rig.library.address(y))


@contextlib.contextmanager
def drop_in(rig: Rig, case: Case) -> Iterator[Trial]:
    """The method of `mgs.Comm`, which is complete on return."""
    x, y = rig.arrays(case)
    source, out = rig.library.address(x), rig.library.address(y)
    call = mpi_calls.bind(drop_in_communicator(rig, direct=False), case, x, y)
    yield Trial(call, source, mpi_calls.target(case, rig.rank, source, out), blocking=True)


@functools.cache
def drop_in_communicator(rig: Rig, *, direct: bool) -> Any:
    """Return a `Comm` of all ranks, which lasts as long as the run."""
    from ...compat import Comm  # only now, since it amends mpi4py's classes

    comm = Comm(rig.comm.Dup(), direct=direct)
    rig.cleanup.callback(comm.Free)
    return comm


def keywords_for(rank: int, case: Case, out: Any) -> dict[str, Any]:
    """Return those of a Group's method."""
    keywords = {"out": out if case.receives(rank) else None, "op": case.op}
    if case.collective in ("scatterv", "alltoallv"):
        keywords["counts"] = [case.count] * case.ranks
    return {name: value for name, value in keywords.items() if value is not None}


def _returning(rig: Rig, case: Case, x: Any, *, fresh: bool) -> Trial:
    method, copy = getattr(rig.group, case.collective), rig.library.copy
    keywords = keywords_for(rig.rank, case, None)
    y = None

    def call() -> Any:
        nonlocal y  # as in a user's loop, the last result is alive during the next call
        y = method(copy(x) if fresh else x, **keywords)
        return y

    return Trial(call, rig.library.address(x), None)


def _capture(rig: Rig, plan: Plan, stack: contextlib.ExitStack) -> TimedCall:
    """Return a call that replays a graph of one call."""
    assert rig.gpu
    executable, cuda = streams.instantiate(rig.gpu, plan), driver.bindings()
    stack.callback(streams.destroy_graph, rig.gpu, executable)
    stack.callback(rig.wait)
    return functools.partial(cuda.cuGraphLaunch, cuda.CUgraphExec(executable), cuda.CUstream(rig.library.stream))
