"""Counting what a process holds."""

import contextlib
import ctypes
import gc
import os
import resource
import sys
import threading
import time
from pathlib import Path

from mpigpushare.node import shutdown, watchdog
from mpigpushare.sharing import deferred, ledger


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def threads():
    """Count the library's. Those of the simulated streams come and go with their work."""
    return sum(thread.name.startswith("mpigpushare") for thread in threading.enumerate())


def resident_bytes():
    """Return private and shared memory, without the pages of libraries, or those that the heap has freed."""
    ctypes.CDLL(None).malloc_trim(0)
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    if "RssAnon" not in fields:  # some sandboxes
        return 1024 * int(fields["VmRSS"].split()[0])
    return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))


def holdings():
    """Return what must come back to its earlier value. MPI opens sockets of its own as it goes."""
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    simulated = sys.modules.get("tests.simnode.control")
    return {
        "descriptors of memory": sum("memfd:" in link for link in links),
        "segments": Path("/proc/self/maps").read_text().count("memfd:mpigpushare"),
        "sockets": len(watchdog._sockets),
        "groups": (len(watchdog.looks), len(shutdown.open_groups)),
        "grants": len(ledger._exporter.grants) if ledger._exporter else 0,
        "claims": len(ledger._claims),
        **(simulated.resources() if simulated else {}),
    }


def settle(comm, expected=None):
    """Collective. Let every rank free what is due, and return the holdings."""
    for attempt in range(20):
        if attempt or expected is None:
            gc.collect()
            time.sleep(0.01 * attempt)
        for _ in range(2):  # importers, then exporters
            deferred.collect()
            comm.Barrier()
        found = holdings()
        if all(comm.allgather(found == expected if expected else attempt == 2)):
            break
    return found


@contextlib.contextmanager
def descriptors_left(count):
    """Let this process open only so many more."""
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + count, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in taken:
            os.close(fd)
