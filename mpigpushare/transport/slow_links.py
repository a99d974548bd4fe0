"""Finding the pairs of GPUs between which host memory is faster than a mapping, as it can be across sockets."""

import functools
import itertools
from collections.abc import Sequence

from ..algorithms.choice import BLOCK_BYTES
from ..algorithms.schedule import Pairs
from ..cuda import steps, streams
from ..cuda.device import Device, Gpu
from ..node import numa
from ..node.membership import Membership
from ..sharing import deferred, host, legacy
from ..sharing.imports import Claim
from . import routes, scratch

_COPY_BYTES = 2 << 20  # about 0.1 ms over PCIe
_TRIES = 3

#: Whether the link is slow, for each (importer, owner) pair of GPUs that a Group of this process has timed.
_verdicts: dict[tuple[Device | None, Device | None], bool] = {}


def find(membership: Membership, broken: Pairs) -> Pairs:
    """Return the slow pairs of ranks, the same on every rank. Collective."""
    control, devices = membership.control, [member.device for member in membership.neighbours]
    firsts = sorted(set(map(devices.index, devices)))
    links = {pair: (devices[pair[0]], devices[pair[1]]) for pair in itertools.permutations(firsts, 2)}
    verdicts = {}  # from the gathers alone, since another thread may add to the process's
    for known in control.gather({link: _verdicts[link] for link in links.values() if link in _verdicts}):
        verdicts.update(known)
    if untimed := {pair for pair, link in links.items() if link not in verdicts} - broken:
        for timed in control.gather(_time(membership, firsts, untimed)):
            verdicts.update({links[pair]: verdict for pair, verdict in timed.items()})
    _verdicts.update(verdicts)
    pairs = itertools.permutations(range(len(devices)), 2)
    return frozenset(
        (importer, owner) for importer, owner in pairs if verdicts.get((devices[importer], devices[owner]))
    )


def is_slow(importer: Device | None, owner: Device | None) -> bool:
    """Say whether some Group has found the link to be slow."""
    return _verdicts.get((importer, owner), False)


def _time(membership: Membership, firsts: Sequence[int], pairs: set[tuple[int, int]]) -> dict[tuple[int, int], bool]:
    """Time this rank's pairs. All GPUs work at once, each on another peer, as they do in a collective."""
    control, gpu, rank = membership.control, membership.need_gpu(), membership.control.rank
    seconds: dict[int, float] = {}
    addresses: dict[int, int] = {}
    pinned: list[object] = []

    def attach(claims: dict[int, Claim]) -> None:
        addresses.update({owner: claims[owner].map(gpu).ptr for importer, owner in pairs if importer == rank})
        if addresses:
            pinned.append(memory := host.allocate(2 * _COPY_BYTES, [numa.node_of(gpu.device)]))
            host.pin(memory, gpu)
            addresses[rank] = memory.kernel_address()

    def time(owner: int) -> None:
        if owner in addresses:
            seconds[owner] = _seconds(membership, gpu, addresses[owner])

    claims = scratch.share(
        membership,
        lambda: legacy.allocate(gpu, 2 * _COPY_BYTES) if rank in firsts else None,
        attach,
        "memory to time the routes with",
    )
    place = firsts.index(rank) if rank in firsts else 0
    for owner in (*firsts[place:], *firsts[:place]):
        control.confirm(functools.partial(time, owner), "time the routes")
    del claims, pinned[:]
    control.confirm(deferred.collect, "unmap what it had timed")
    deferred.collect()
    # Through the host each byte crosses two links, one after the other.
    return {(rank, owner): each > 2 * seconds[rank] for owner, each in seconds.items() if owner != rank}


def _seconds(membership: Membership, gpu: Gpu, address: int) -> float:
    """Return the least time in which a kernel copies the first half of some memory to the second."""
    blocks = min(_COPY_BYTES // BLOCK_BYTES, max(gpu.multiprocessors // 2, 1))
    copy = routes.copier(gpu).slices(blocks, [(_COPY_BYTES, [address], [address + _COPY_BYTES])])
    with routes.crossing(membership), streams.timed_events(gpu, _TRIES + 1) as events:
        timed = steps.chain([step for event in events for step in (copy, functools.partial(steps.record, event))])
        routes.run(membership, gpu, timed)
        return min(streams.seconds_between(gpu, *pair) for pair in itertools.pairwise(events))
