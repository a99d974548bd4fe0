"""Making one rank go wrong, and the kinds of call that the others may be in."""

import atexit
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

from . import kits

SMALL, LARGE = 100, 300_000
QUEUED = ("plan", "graph")  # these return without meeting the other ranks


class Workload:
    """One kind of call, made once so that all set-up is behind it."""

    def __init__(self, group, kind, length=LARGE):
        self.kit = kit = kits.by_name("numpy" if kind == "host" else "cupy")
        self.x, self.out = x, out = [kit.put(np.ones(length, np.float32)) for _ in range(2)]
        if kind in QUEUED:
            self.plan = group.plan("allreduce", x, out=out)
            self.call = self.plan
            if kind == "graph":
                self.call = kit.capture(lambda: (group.allreduce(x, out=out), self.plan()))
        elif kind == "fence":
            self.call = group.fence
        else:
            self.call = lambda: group.allreduce(x, out=out)
        for _ in range(3):  # arrays that come back are mapped
            self.call()
        kit.synchronize()
        assert kind == "fence" or (kit.get(out) == group.size).all()
        group.barrier()


def shorten(group, seconds):
    """Change the timeout after set-up, which may be slow on a busy machine."""
    membership = group._membership
    membership.control.timeout = membership.control.health.timeout = membership.world.timeout = seconds


def inside_next_call(group, action):
    """Run an action once the ranks have agreed on the next call, before this rank has done its part."""
    from mpigpushare.collectives import agreement  # not before `hide_death_from_launcher`

    control = group._membership.control

    def records():
        found = type(control).records(control)
        ways = memoryview(found).cast("q")[agreement.KEY :: agreement.FIELDS].tolist()
        if len(set(ways)) == 1 and ways[0] and not ways[0] & (agreement.NEWS | agreement.UNSIZED | agreement.SET_UP):
            del control.records  # no rank has asked to map something first
            action()
        return found

    control.records = records


def hide_death_from_launcher():
    """Go on in a child, before MPI is loaded. The launcher then ends nothing when that dies, like srun."""
    if child := os.fork():
        os.waitpid(child, 0)
        time.sleep(600)
        os._exit(1)


class Reports:
    """What each rank saw, in files: a launcher that ends a job may drop its output."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def write(self, rank, **facts):
        draft = self._folder / f"{rank}.draft"
        draft.write_text(json.dumps(facts))
        draft.rename(self._folder / f"{rank}.json")

    def read(self):
        return {int(path.stem): json.loads(path.read_text()) for path in self._folder.glob("*.json")}

    def await_count(self, count, seconds=60):
        deadline = time.monotonic() + seconds
        while len(self.read()) < count and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.read()


def _raise():
    raise RuntimeError("a bug of the user's")


MISHAPS = {
    "raises": _raise,
    "exits": lambda: sys.exit(0),
    "vanishes": lambda: os._exit(0),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sleeps": lambda: time.sleep(600),
}


def play(folder, mishap, moment, kind, wait, victim, timeout=None):
    """The victim has its mishap before, in or after a call. The others report their error and do not catch it."""
    own = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    if mishap in ("is killed", "vanishes") and int(own) == victim:
        hide_death_from_launcher()
    from mpi4py import MPI

    import mpigpushare as mgs

    reports = Reports(folder)
    atexit.register(reports.await_count, MPI.COMM_WORLD.size, 30)  # on a busy machine, lets all have their say
    group = mgs.Group(timeout=600, wait=wait)
    if group.device:
        group.device.use()
    work = Workload(group, kind)
    if timeout:
        shorten(group, timeout)

    def go_wrong():
        reports.write(group.rank, time=time.time())
        MISHAPS[mishap]()

    if moment == "after":
        work.call()
        work.kit.synchronize()
    if group.rank == victim and moment != "in":
        go_wrong()
    if group.rank == victim:
        inside_next_call(group, go_wrong)
    stage = "call"
    try:
        if moment != "after":
            work.call()
            work.kit.synchronize()
        stage = "close"
        group.close()
    except mgs.Error as error:
        reports.write(group.rank, time=time.time(), stage=stage, kind=type(error).__name__, message=str(error))
        raise
