"""Each call that moves arrays, as each interface makes it. A message goes to the next rank in a ring.

A binder returns a function that makes the call and returns its result, or None if its interface has no such call.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.cli.bench import mpi_calls
from mpigpushare.cli.bench.cases import OF_ANY_LENGTH, ROOT, Case
from mpigpushare.cli.bench.rig import TimedCall
from mpigpushare.cli.bench.variants import keywords_for

from .array_libraries import load

MESSAGES = ("sendrecv", "exchange", "send", "isend")
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE


class Wanted(NamedTuple):
    """What is to be bound. A message has the case of an allreduce, for its shapes."""

    name: str
    case: Case
    x: Any
    out: Any
    stack: contextlib.ExitStack


#: Takes the Group, communicator or module that makes the call.
Binder = Callable[[Any, Wanted], TimedCall | None]


def ordinary(group: mgs.Group, wanted: Wanted) -> TimedCall | None:
    name, _, x, out, _ = wanted
    calls: dict[str, TimedCall] = {
        "sendrecv": lambda: group.sendrecv(x, AFTER, source=BEFORE, out=out),
        "exchange": lambda: group.exchange([(x, AFTER)], [(out, BEFORE)])[0],
        "send": _in_turn(lambda: group.send(x, AFTER), lambda: group.recv(out, BEFORE), out),
        "isend": lambda: [each.wait() for each in (group.irecv(out, BEFORE), group.isend(x, AFTER))][0],  # noqa: RUF015
    }
    return calls.get(name) or functools.partial(getattr(group, name), x, **keywords_for(RANK, wanted.case, wanted.out))


def returning(group: mgs.Group, wanted: Wanted) -> TimedCall | None:
    """The result is a new array."""
    return None if wanted.name in MESSAGES[1:] else ordinary(group, wanted._replace(out=None))


def started(group: mgs.Group, wanted: Wanted) -> TimedCall | None:
    keywords = keywords_for(RANK, wanted.case, wanted.out)
    return None if wanted.name in MESSAGES else lambda: group.start(wanted.name, wanted.x, **keywords).wait()


def planned(group: mgs.Group, wanted: Wanted) -> TimedCall | None:
    name, _, x, out, stack = wanted
    if name == "exchange":
        return _giving(stack.enter_context(group.plan_exchange([(x, AFTER)], [(out, BEFORE)])), out)
    if name in (*MESSAGES, *OF_ANY_LENGTH):
        return None
    return stack.enter_context(group.plan(name, x, **keywords_for(RANK, wanted.case, wanted.out)))


def captured(group: mgs.Group, wanted: Wanted) -> TimedCall | None:
    if not _has_fixed_shape(wanted) or not (call := ordinary(group, wanted)):
        return None
    stream = load("cupy").cuda.get_current_stream()
    stream.begin_capture()
    result = call()
    return _giving(functools.partial(stream.end_capture().launch, stream), result)


def jitted(group: mgs.Group, wanted: Wanted) -> TimedCall | None:
    def traced(x: Any) -> Any:
        call = ordinary(group, wanted._replace(x=x, out=x if wanted.name == "exchange" else None))
        return call and call()

    return functools.partial(load("jax").jit(traced), wanted.x) if _has_fixed_shape(wanted) else None


def by_communicator(comm: MPI.Intracomm, wanted: Wanted) -> TimedCall | None:
    name, case, x, out, _ = wanted
    calls: dict[str, TimedCall] = {
        "sendrecv": lambda: comm.Sendrecv(x, AFTER, recvbuf=out, source=BEFORE),
        "send": _in_turn(lambda: comm.Send(x, AFTER), lambda: comm.Recv(out, BEFORE), out),
        "isend": lambda: MPI.Request.Waitall([comm.Irecv(out, BEFORE), comm.Isend(x, AFTER)]),
    }
    if name == "exchange":
        return None
    return _giving(calls.get(name) or mpi_calls.bind(comm, case, x, out), _holder_of_result(wanted))


def nonblocking(comm: MPI.Intracomm, wanted: Wanted) -> TimedCall | None:
    """A collective is started and waited for."""
    if wanted.name in MESSAGES:
        return by_communicator(comm, wanted)
    blocking: Any = mpi_calls.bind(comm, wanted.case, wanted.x, wanted.out)
    begin = functools.partial(getattr(comm, f"I{blocking.func.__name__.lower()}"), *blocking.args)
    return _giving(lambda: begin().Wait(), _holder_of_result(wanted))


def by_backend(dist: Any, wanted: Wanted) -> TimedCall | None:
    name, case, x, out, _ = wanted
    op, counts, is_root = dist.ReduceOp.MAX, [case.count] * SIZE, RANK == ROOT
    xs, outs = (list(each) if is_root and each.dim() > 1 else None for each in (x, out))
    flat_x, flat_out = x.view(-1), out.view(-1)

    def batch() -> None:
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, AFTER), dist.P2POp(dist.irecv, out, BEFORE)]):
            work.wait()

    calls: dict[str, TimedCall] = {
        "allreduce": _giving(lambda: dist.all_reduce(x, op), x),
        "reduce": _giving(lambda: dist.reduce(x, ROOT, op), x),
        "bcast": _giving(lambda: dist.broadcast(x, ROOT), x),
        "reduce_scatter": _giving(lambda: dist.reduce_scatter_tensor(out, flat_x, op), out),
        "allgather": _giving(lambda: dist.all_gather_into_tensor(flat_out, x), out),
        "gather": _giving(lambda: dist.gather(x, outs, ROOT), out),
        "scatter": _giving(lambda: dist.scatter(out, xs, ROOT), out),
        "alltoall": _giving(lambda: dist.all_to_all_single(out, x), out),
        "alltoallv": _giving(lambda: dist.all_to_all_single(out, x, counts, counts), out),
        "exchange": _giving(batch, out),
        "send": _in_turn(lambda: dist.send(x, AFTER), lambda: dist.recv(out, BEFORE), out),
        "isend": _giving(lambda: [each.wait() for each in (dist.irecv(out, BEFORE), dist.isend(x, AFTER))], out),
    }
    return calls.get(name)


def _has_fixed_shape(wanted: Wanted) -> bool:
    return wanted.name not in (*OF_ANY_LENGTH, "send", "isend")


def _holder_of_result(wanted: Wanted) -> Any:
    """MPI's Bcast has one buffer."""
    return wanted.x if wanted.name == "bcast" and RANK == ROOT else wanted.out


def _in_turn(send: TimedCall, receive: TimedCall, out: Any) -> TimedCall:
    """A large send may wait for its receiver, so every other rank receives first."""
    first, second = (receive, send) if RANK % 2 else (send, receive)
    return _giving(lambda: (first(), second()), out)


def _giving(call: TimedCall, result: Any) -> TimedCall:
    def call_and_give() -> Any:
        call()
        return result

    return call_and_give
