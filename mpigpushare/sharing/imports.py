"""Claiming other processes' memory, and mapping it on first use."""

import collections

from ..cuda.device import Gpu
from ..errors import CudaError, UnreachableError
from ..node import process
from . import deferred, host, ledger, legacy, vmm
from .ledger import Ticket
from .memory import HOST, VMM, Memory

_Key = tuple[process.Identity, str, int, Gpu | None]

# Each allocation is mapped once, however many claims lie in it. Never keyed by address: those are reused.
_mappings: dict[_Key, Memory] = {}
_users: collections.Counter[_Key] = collections.Counter()


class Claim:
    """Keeps a grant's memory alive. It ends after this object is gone and this process's GPU work has finished."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.memory: Memory | None = None
        self._cleanup = deferred.Cleanup()
        if ticket.process == process.me:  # a process cannot open its own handle
            self.memory, self._keep = ledger.held(ticket)
        else:
            ledger.claim(ticket)
            self._cleanup.follow(self).callback(ledger.unclaim, ticket)

    def map(self, gpu: Gpu | None) -> Memory:
        """Return the memory as this process sees it; device memory is mapped for `gpu`."""
        with deferred.lock:
            if not self.memory:
                ticket = self.ticket
                key = ticket.process, ticket.kind, ticket.identity, None if ticket.kind == HOST else gpu
                if key not in _mappings:
                    _mappings[key] = memory = _attach(ticket, gpu)
                    memory.index(memory.ptr)
                self.memory = _mappings[key]
                _users[key] += 1
                self._cleanup.gpus = self.memory.cleanup.gpus  # the same set: pinning may add to it
                self._cleanup.callback(_unmap, key)
            return self.memory

    def end(self) -> None:
        """End the claim now. No queued work may use the memory through it."""
        with deferred.lock:
            self.memory, self._cleanup.gpus = None, set()
            self._cleanup.close()


def explain(ticket: Ticket, gpu: Gpu, cause: object) -> str:
    """Say why a peer's device memory could not be mapped, and what may help."""
    if ticket.owner == gpu.device or ticket.refusal:
        remedy = "ranks need one PID and IPC namespace (for containers: --pid=host --ipc=host) and a driver with IPC"
    elif ticket.owner and ticket.owner.ordinal is None:
        remedy = (
            "the owner's GPU is hidden here and may be denied; under Slurm add --gres-flags=allow-task-sharing "
            "or use --gpus-per-node with --gpu-bind=none (but MIG instances never reach each other)"
        )
    else:
        remedy = "the GPUs need working peer access; see nvidia-smi topo -p2p r, and the IOMMU and ACS settings"
    return f"{cause}; {remedy}"


def _attach(ticket: Ticket, gpu: Gpu | None) -> Memory:
    if ticket.kind == HOST:
        return host.attach(ticket)
    if not gpu:
        reason = f"the memory is on {ticket.owner}, and this rank has no GPU"
    elif barred := process.barred.get((ticket.process, ticket.kind, gpu)):
        reason = barred
    elif ticket.refusal:
        reason = explain(ticket, gpu, ticket.refusal)
    else:
        try:
            return (vmm.attach if ticket.kind == VMM else legacy.attach)(ticket, gpu)
        except CudaError as error:
            reason = explain(ticket, gpu, error)
    raise UnreachableError(reason)


def _unmap(key: _Key) -> None:
    _users[key] -= 1
    if not _users[key]:
        del _users[key]
        memory = _mappings.pop(key)
        memory.is_open = False
        memory.cleanup.close()
