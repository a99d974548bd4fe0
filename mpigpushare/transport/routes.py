"""Trying every route for real. An open that succeeds proves little: writes over it may still vanish."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import kernels
from ..algorithms.schedule import Pairs
from ..arrays.view import ndarray_at
from ..cuda import steps, streams
from ..cuda.device import Device, Gpu
from ..errors import CudaError, UnreachableError, name_ranks
from ..node import process, waiting
from ..node.membership import Membership
from ..node.topology import Member
from ..sharing import deferred, host, imports, legacy, vmm
from ..sharing.imports import Claim
from ..sharing.memory import DEVICE, HOST, VMM, Memory
from . import scratch

_PROBE_BYTES = 2 << 20
_CELL_WORDS = 16
_CELL_BYTES = 4 * _CELL_WORDS
_TIME_LIMIT = 120.0


class Routes(NamedTuple):
    """For each kind of memory, why an (importer, owner) pair of ranks with GPUs does not work."""

    faults: dict[str, dict[tuple[int, int], str]]

    def works(self, kind: str) -> bool:
        return not self.faults[kind]

    def pairs_without(self, kind: str) -> Pairs:
        return frozenset(self.faults[kind])

    def explain(self, kind: str, labels: Sequence[int]) -> str:
        (importer, _), reason = min(self.faults[kind].items())
        if kind == HOST:
            return f"rank {labels[importer]} cannot use shared host memory on its GPU: {reason}"
        owners = name_ranks(labels[o] for i, o in self.faults[kind] if i == importer)
        return f"rank {labels[importer]} cannot map the {kind} memory of {owners}: {reason}"


#: The (importer, owner) pairs between which every kind of memory has been found to work.
_working: set[object] = set()
#: Those of which it is known only that the importer can read the owner's GPU memory, as messages need.
_readable: set[object] = set()
#: The (own, peer) pairs of GPUs that some Group may map at any time. A GPU can have only so many peers.
_peers: set[tuple[Device, Device | None]] = set()


def find(membership: Membership) -> Routes:
    """Return the verdict on this node's routes, the same on every rank. Collective.

    Each rank remembers which of its own worked, so a later Group of the same processes and GPUs maps nothing.
    """
    own = membership.neighbours[membership.control.rank]
    pairs = {(_key(own), _key(member)) for member in membership.neighbours}

    def is_known() -> bool:
        return pairs <= _working and (not membership.gpu or _can_still_pin(membership.gpu))

    if membership.overrides.route != "host" and all(membership.control.confirm(is_known, "try pinned host memory")):
        return Routes({DEVICE: {}, VMM: {}, HOST: {}})
    routes = _try_all(membership)
    if any(routes.faults.values()):
        _working.difference_update(pairs)
        _readable.clear()
    else:
        _working.update(pairs)
    return routes


def is_read_by(own: Member, other: Member) -> bool:
    """Say whether some Group has found that another rank can read this one's GPU memory."""
    return (_key(own), _key(other)) in _working or (_key(other), _key(own)) in _readable


def note_read_by(own: Member, other: Member) -> None:
    _readable.add((_key(other), _key(own)))


def _can_still_pin(gpu: Gpu) -> bool:
    """Say whether the driver pins a page now. Unlike a route between GPUs, locked memory can run out."""
    memory = host.allocate(1)
    with memory.cleanup:  # no GPU work has used it
        return host.pin(memory, gpu)


def _key(member: Member) -> tuple[process.Identity, Device | None]:
    return member.process, member.device


def _try_all(membership: Membership) -> Routes:
    """Try every pair and kind of memory. Nothing stays mapped."""
    if membership.overrides.route == "host":  # trying may be what hangs
        ranks = [rank for rank, member in enumerate(membership.neighbours) if member.device]
        untried = dict.fromkeys(itertools.permutations(ranks, 2), "MPIGPUSHARE_ROUTE is host")
        faults: dict[str, dict[tuple[int, int], str]] = {DEVICE: untried, VMM: untried}
    else:
        faults = {kind: _try_mappings(membership, kind) for kind in (DEVICE, VMM)}
    refusals = membership.control.confirm(
        lambda: membership.gpu and _try_pinning(membership, membership.gpu), "try pinned host memory"
    )
    faults[HOST] = {(r, owner): why for r, why in enumerate(refusals) if why for owner in range(len(refusals))}
    membership.control.confirm(deferred.collect, "unmap what it had tried")
    deferred.collect()
    if membership.gpu and membership.overrides.route != "host":
        for kind in (DEVICE, VMM):
            for (importer, owner), reason in faults[kind].items():
                if importer == membership.control.rank:
                    process.barred[membership.neighbours[owner].process, kind, membership.gpu] = reason
    return Routes(faults)


def _try_mappings(membership: Membership, kind: str) -> dict[tuple[int, int], str]:
    trial = _MappingTrial(membership, kind)
    claims = scratch.share(membership, trial.make, trial.cross, "memory to try the routes with")
    reports = membership.control.confirm(lambda: trial.check(claims), "try the routes")
    # The importer's own reason is the better one.
    return {pair: why for side in (1, 0) for report in reports for pair, why in report[side].items()}


class _MappingTrial:
    """Each rank's probe has a cell that each peer writes, a cell for what it read from each, and its pattern."""

    def __init__(self, membership: Membership, kind: str) -> None:
        self._membership, self._kind = membership, kind
        self._rank, self._size = membership.control.rank, membership.control.size
        self._peers = [peer for peer, each in enumerate(membership.neighbours) if each.device and peer != self._rank]
        self._faults: dict[tuple[int, int], str] = {}

    def make(self) -> Memory | None:
        membership, rank = self._membership, self._rank
        if not (gpu := membership.gpu) or not self._peers:
            return None
        try:
            memory = (vmm.allocate if self._kind == VMM else legacy.allocate)(gpu, _PROBE_BYTES)
        except CudaError as error:
            if self._kind == DEVICE:
                raise
            why = f"rank {membership.world.label} cannot allocate such memory ({error})"
            self._faults.update({pair: why for peer in self._peers for pair in ((peer, rank), (rank, peer))})
            return None
        run(membership, gpu, steps.fill(memory.ptr, _pattern(rank), _PROBE_BYTES // 4))
        return memory

    def cross(self, claims: dict[int, Claim]) -> None:
        """Map each peer's probe, write to it and read from it."""
        membership, rank, size = self._membership, self._rank, self._size
        if not (gpu := membership.gpu) or rank not in claims:
            return
        own, tasks, pattern_at = claims[rank].map(gpu).ptr, [], 2 * size * _CELL_BYTES
        # All stay open together, and those of earlier Groups come first. One that was too many stays so.
        links = {peer: (gpu.device, membership.neighbours[peer].device) for peer in self._peers if peer in claims}
        for peer in sorted(links, key=lambda peer: links[peer] not in _peers):
            if "TOO_MANY_PEERS" not in process.barred.get(key := (claims[peer].ticket.process, self._kind, gpu), ""):
                process.barred.pop(key, None)
            try:
                theirs = claims[peer].map(gpu).ptr
            except UnreachableError as error:
                self._faults[rank, peer] = str(error)
                continue
            _peers.add(links[peer])
            tasks.append((_CELL_BYTES, [own + pattern_at], [theirs + rank * _CELL_BYTES]))
            tasks.append((_CELL_BYTES, [theirs + pattern_at], [own + (size + peer) * _CELL_BYTES]))
        step = copier(gpu).slices(1, tasks)
        with crossing(membership):
            run(membership, gpu, step)

    def check(self, claims: dict[int, Claim]) -> tuple[dict[tuple[int, int], str], dict[tuple[int, int], str]]:
        """Return the faults that this rank has found as an importer, and those that it has as an owner."""
        gpu, rank, faults, lost = self._membership.gpu, self._rank, self._faults, {}
        if gpu and rank in claims:
            cells = np.empty((2, self._size, _CELL_WORDS), np.uint32)
            run(self._membership, gpu, steps.copy(cells.ctypes.data, claims[rank].map(gpu).ptr, cells.nbytes))
            for peer in set(self._peers) & set(claims):
                if (cells[1, peer] != _pattern(peer)).any():
                    faults.setdefault((rank, peer), imports.explain(claims[peer].ticket, gpu, "reads came back wrong"))
                if (cells[0, peer] != _pattern(peer)).any():
                    lost[peer, rank] = imports.explain(claims[peer].ticket, gpu, "writes did not arrive")
        return faults, lost


def _try_pinning(membership: Membership, gpu: Gpu) -> str | None:
    memory = host.allocate(2 * _CELL_BYTES)
    if not host.pin(memory, gpu):
        return memory.refusal
    cells, address = ndarray_at(memory.ptr, (2, _CELL_WORDS), np.dtype(np.uint32)), memory.kernel_address()
    cells[0] = _pattern(0)
    run(membership, gpu, copier(gpu).slices(1, [(_CELL_BYTES, [address], [address + _CELL_BYTES])]))
    return None if (cells[1] == _pattern(0)).all() else "a kernel's writes to it did not arrive; check the IOMMU"


def _pattern(rank: int) -> int:
    return 0x5EED0000 + rank


def copier(gpu: Gpu) -> kernels.Kernel:
    return kernels.load(gpu, kernels.Variant("slices", "uint32"))


def run(membership: Membership, gpu: Gpu, step: steps.Step) -> None:
    """Run a step of a trial, and wait for it."""
    with streams.private_stream(gpu) as stream:
        step(stream)
        finish(membership, gpu, stream)


def finish(membership: Membership, gpu: Gpu, stream: int) -> None:
    awaited = f"rank {membership.world.label} is waiting for a trial of its GPU's routes{_advice(membership)}"
    limit = min(membership.control.timeout or _TIME_LIMIT, _TIME_LIMIT)
    waiting.until(lambda: streams.is_idle(gpu, stream), limit, lambda: awaited)


@contextlib.contextmanager
def crossing(membership: Membership) -> Iterator[None]:
    """Say what may help if work on a peer's memory faults. That spoils the process for CUDA, so nothing else can."""
    try:
        yield
    except CudaError as error:
        raise CudaError(f"{error}, in a trial of the GPU's routes{_advice(membership)}") from None


def _advice(membership: Membership) -> str:
    remedy = " (MPIGPUSHARE_ROUTE=host keeps off the mappings between GPUs; check also the IOMMU and ACS settings)"
    return remedy * (membership.overrides.route != "host")
