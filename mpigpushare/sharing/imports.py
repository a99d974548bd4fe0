"""Claiming other processes' memory, and mapping it on first use."""

import collections
import os

from ..cuda.device import Gpu
from ..errors import CudaError, UnreachableError
from ..node import alone, process
from . import deferred, host, ledger, legacy, prompt, vmm
from .ledger import Ticket
from .memory import HOST, VMM, Memory

_Key = tuple[process.Identity, str, int, Gpu | None]

# Each allocation is mapped once, however many claims lie in it. Never keyed by address: those are reused.
_mappings: dict[_Key, Memory] = {}
_users: collections.Counter[_Key] = collections.Counter()
os.register_at_fork(after_in_child=_mappings.clear)
os.register_at_fork(after_in_child=_users.clear)


class Claim:
    """Keeps a grant's memory alive. It ends after this object is gone and this process's GPU work has finished."""

    def __init__(self, ticket: Ticket, *, even_revoked: bool = False, is_prompt: bool = False) -> None:
        self.ticket = ticket
        self.memory: Memory | None = None
        self._cleanup = deferred.Cleanup()
        if ticket.process == process.me:  # a process cannot open its own handle
            memory, self.keep = ledger.held(ticket, even_revoked=even_revoked)
            self.memory, self._holder = memory, prompt.hold(memory) if memory.is_prompt else None
        else:
            ledger.claim(ticket, even_revoked=even_revoked)
            self._cleanup.follow(self).callback(ledger.unclaim, ticket)
            if is_prompt:
                prompt.follow(self, self._cleanup)

    def choose_gpu(self) -> Gpu | None:
        """Return the GPU on which to use the memory, where no Group says."""
        return (self.memory and self.memory.gpu) or alone.gpu_for(self.ticket.owner)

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
        reason = f"the memory is on {ticket.owner}, and this process has no GPU"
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
