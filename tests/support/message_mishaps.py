"""Making a rank go wrong with messages in flight. It may have to fork first, so the package is imported late."""

import atexit
import os
import time

import pytest

from . import kits, messages, mishaps
from .messages import LARGE, SMALL, Halo, blank
from .mishaps import Reports

VICTIM = 1


def play(folder, mishap):
    """The victim has buffered a message, and owes pieces of another. Each other rank waits for it in its own way."""
    if mishap == "is killed" and int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) == VICTIM:
        mishaps.hide_death_from_launcher()
    from mpi4py import MPI

    import mpigpushare as mgs

    comm, reports = MPI.COMM_WORLD, Reports(folder)
    atexit.register(reports.await_count, comm.size, 30)  # on a busy machine, lets all have their say
    messages.shrink(pytest.MonkeyPatch())
    group = mgs.Group(timeout=600)
    if group.device:
        group.device.use()
    kit = kits.by_name("cupy" if group.device else "numpy")
    x, out, halo = blank(kit, LARGE), blank(kit, LARGE), Halo(group, kit, 4)
    plan = group.plan_exchange(halo.sends, halo.receives)
    step = kit.capture(plan) if plan.capturable else plan
    step()
    messages.check_ring(group, kit)
    group.barrier()
    if group.rank == VICTIM:
        group.send(x[:SMALL], 0, tag=1)
        requests = [group.isend(x, 0, tag=2), group.irecv(out, 0, tag=3)]
        time.sleep(0.3)
        reports.write(group.rank, time=time.time(), open=len(requests))
        mishaps.MISHAPS[mishap]()
    try:
        if group.rank == 0:
            group.exchange([(x, VICTIM)], [(out, VICTIM)])
        else:
            step()
        kit.synchronize()
        group.close()
    except mgs.Error as error:
        reports.write(group.rank, time=time.time(), kind=type(error).__name__, message=str(error))
        raise
