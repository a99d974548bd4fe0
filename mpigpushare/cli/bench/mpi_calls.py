"""A case as a call of an mpi4py communicator, and the two peers that make such calls."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

from ...node import cuda_aware
from .cases import ROOT, Case, numpy_type
from .rig import Rig, TimedCall, Trial, UnavailableError, nothing


def bind(comm: MPI.Intracomm, case: Case, send: Any, receive: Any) -> TimedCall:
    if case.op == "avg":
        raise UnavailableError("MPI has no avg")
    name = "Reduce_scatter_block" if case.collective == "reduce_scatter" else case.collective.capitalize()
    method = getattr(comm, name)
    if case.collective == "bcast":
        return functools.partial(method, send if comm.rank == ROOT else receive, ROOT)
    if not case.receives(comm.rank) and case.collective != "exscan":  # there mpi4py wants a buffer of rank 0 too
        receive = None
    elif case.in_place:
        send = MPI.IN_PLACE
    op = [getattr(MPI, case.op.upper())] if case.op else []
    return functools.partial(method, send if case.sends(comm.rank) else None, receive, *op)  # root is 0


def target(case: Case, rank: int, source: int, out: int) -> int:
    """Return where `bind` leaves the result: MPI's Bcast has one buffer, so the root copies nothing."""
    return source if case.collective == "bcast" and rank == ROOT else out


@contextlib.contextmanager
def direct(rig: Rig, case: Case) -> Iterator[Trial]:
    """The MPI's own collective, on the arrays themselves."""
    need_direct(rig)
    x, y = rig.arrays(case)
    source, out = rig.library.address(x), rig.library.address(y)
    collective, wait = _bind_addresses(rig, case, source, out), rig.quick_wait

    def after_stream() -> None:
        wait()  # MPI knows nothing of streams
        collective()

    yield Trial(after_stream if rig.gpu else collective, source, target(case, rig.rank, source, out), True)


@contextlib.contextmanager
def staged(rig: Rig, case: Case) -> Iterator[Trial]:
    """Copy to pinned host memory, call the MPI, and copy back."""
    if not rig.gpu:
        raise UnavailableError("host arrays need no staging")
    x, y = rig.arrays(case)
    source, out = rig.library.address(x), rig.library.address(y)
    on_host = dataclasses.replace(case, in_place=case.collective in ("allreduce", "bcast"))
    with contextlib.ExitStack() as stack:
        send = receive = stack.enter_context(rig.host_buffer(case.input_bytes))[1]
        if not on_host.in_place:
            receive = stack.enter_context(rig.host_buffer(case.output_bytes))[1]
        collective, wait = _bind_addresses(rig, on_host, send, receive), rig.quick_wait
        download = rig.copier(send, source, case.input_bytes) if case.sends(rig.rank) else nothing
        upload = rig.copier(out, receive, case.output_bytes) if case.receives(rig.rank) else nothing

        def call() -> None:
            download()
            wait()
            collective()
            upload()

        yield Trial(call, source, out, blocking=True)


def need_direct(rig: Rig) -> None:
    """Refuse to give GPU arrays to an MPI that may not take them."""
    if rig.gpu and not (rig.arguments.cuda_aware or cuda_aware.is_on()):
        raise UnavailableError("this MPI is not certain to be CUDA-aware; --cuda-aware says that it is")


def _bind_addresses(rig: Rig, case: Case, source: int, out: int) -> TimedCall:
    if case.dtype not in ("float16", "bfloat16"):
        datatype = MPI.Datatype.fromcode(numpy_type(case.dtype).char)
    elif case.op:
        raise UnavailableError(f"MPI has no standard reduction of {case.dtype}")
    else:
        datatype = MPI.UINT16_T
    send = [MPI.buffer.fromaddress(source, case.input_bytes), datatype]
    return bind(rig.comm, case, send, [MPI.buffer.fromaddress(out, case.output_bytes), datatype])
