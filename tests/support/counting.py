"""Counting what calls cost this rank."""

import collections
import contextlib
import gc
import time

from mpigpushare.sharing import ledger

COPIES = ("cuMemcpyAsync", "launches of copies")
SET_UP = ("cuIpcGetMemHandle", "cuIpcOpenMemHandle", "cuIpcCloseMemHandle", "cuMemAlloc", "compiles")


def meetings(group):
    """Return how often the node's ranks have met. A call that needs no set-up agrees in one meeting."""
    return group._membership.control.steps


def settle(group):
    """Collective. Forget other tests' arrays, which the peers in any open Group unmap in the background."""
    gc.collect()
    group.trim()
    deadline = time.monotonic() + 2  # a peer may have reason to keep some
    while ledger.awaits_peers() and time.monotonic() < deadline:
        time.sleep(0.005)
    group.barrier()


@contextlib.contextmanager
def driver_calls(sim, *names):
    """Give a Counter which at the end holds how often the simulated driver did these things."""
    found, before = collections.Counter(), dict(sim.counts)
    yield found
    found += {name: sim.counts[name] - before.get(name, 0) for name in names}


def routes(group):
    """Return the calls by route since the last time, of a Group that was made while the logger took INFO."""
    found = collections.Counter()
    for (_, route, _), row in group._engine.worker.statistics.rows.items():
        found[route] += row[0]
        row[0] = 0
    return +found


def is_staged(group):
    """Say whether any rank has staged an array since the last time. The Group is as for `routes`."""
    found = routes(group)
    assert found
    return any("staged" in route for route in found)
