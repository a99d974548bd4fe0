"""What a test can ask of the simulated node, and do to it. All of it concerns the calling process."""

import contextlib
import time

from . import addresses, devices, events, faults, links, memory, residency, state, streams, virtual

node = state.node
traffic = links.traffic
counts = state.counts  # by driver function, and "launches", "launches of NAME", "compiles"

# No caller could undo anything if these failed, and with a real driver they cannot.
_INFALLIBLE = ("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent")


def live_bytes():
    return sum(region.size for region in memory.allocations())


def live_allocations():
    return len(memory.allocations())


def open_mappings():
    """Count the legacy and VMM imports."""
    return sum(region.foreign for region in list(addresses.regions.all))


def peer_access():
    """Return the (accessor, owner) pairs of GPUs that have it enabled."""
    return {(context.gpu, owner) for context in devices.contexts.values() for owner in +context.peers}


def contexts():
    """Return the GPUs that have a context."""
    return {context.gpu for context in devices.contexts.values()}


def current_gpu():
    context = devices.current_or_none()
    return context and context.gpu


def gpu_holding(address):
    """Return where memory really is: a GPU, or None for the host."""
    return addresses.regions.find(memory.device_address(address)).gpu


def resources():
    """Return everything that can leak, to compare before and after."""
    return {
        "bytes": live_bytes(),
        "allocations": live_allocations(),
        "mappings": open_mappings(),
        "registrations": len(addresses.registrations.all),
        "reservations": len(addresses.reservations.all),
        "handles": len(virtual.physical),
        "events": len(events.events),
        "streams": sum(isinstance(key, int) for key in list(streams.streams)),
        "peers": peer_access(),
    }


def delay(seconds, stream=0):
    """Queue a slow kernel."""
    _queue_sleep(seconds, stream, 0)


def cooperative(seconds=0, stream=0):
    """Queue a kernel that needs every multiprocessor at once, as a full cooperative launch does."""
    _queue_sleep(seconds, stream, node.multiprocessors)


def free_multiprocessors():
    """Count those of the current GPU that no waiting or cooperative kernel holds, of any process under MPS."""
    return residency.free(devices.current().gpu)


def _queue_sleep(seconds, handle, resident):
    stream = streams.for_work(handle)
    stream.submit(residency.kernel(stream.context.gpu, lambda: time.sleep(seconds), resident))


@contextlib.contextmanager
def changed(**fields):
    """Change fields of the Node for a while. Which GPUs are visible was settled by cuInit."""
    before = {name: getattr(node, name) for name in fields}
    vars(node).update(fields)
    try:
        yield
    finally:
        vars(node).update(before)


@contextlib.contextmanager
def failing(pattern="*", *, nth=None, status="OUT_OF_MEMORY", spare=_INFALLIBLE):
    """Fail the calls whose names match, or only the nth from now; `.failed` lists them.

    The stand-in for CuPy neither fails nor counts.
    """
    fault = faults.Fault(pattern, nth, status, spare)
    faults.active.append(fault)
    try:
        yield fault
    finally:
        faults.active.remove(fault)


@contextlib.contextmanager
def expected_violations():
    """Collect violations in a list instead of failing the test."""
    state.expectations.append([])
    try:
        yield state.expectations[-1]
    finally:
        state.expectations.pop()


def take_violations():
    found = list(state.violations)
    del state.violations[: len(found)]
    return found
