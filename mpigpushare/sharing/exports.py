"""Finding out what memory an array lies in, and granting it to peers."""

import contextlib
import sys
from typing import NamedTuple

from ..arrays.view import MAX_DIMENSIONS, View
from ..cuda import memory as cuda
from ..cuda import pointers
from ..cuda.device import Gpu, visible
from ..errors import CudaError, NotShareableError
from ..node import process
from ..node.alone import MemorySite
from . import ledger, legacy
from . import memory as memories
from .ledger import Ticket
from .memory import DEVICE, HOST, Memory


class Place(NamedTuple):
    view: View  # with the CPU's address, if it is host memory
    memory: Memory | None  # the allocation, if it is known
    kind: str  # for messages
    pinned: bool = False  # host memory on which a stream may be at work


def locate(view: View, site: MemorySite) -> Place:
    """Ask the pointer, not the protocol, which memory it is."""
    if len(view.shape) > MAX_DIMENSIONS:
        raise ValueError(f"an array can have {MAX_DIMENSIONS} dimensions, not {len(view.shape)}")
    if not view.nbytes:
        return Place(view._replace(on_gpu=view.on_gpu and site.gpu is not None), None, "empty")
    if not view.ptr:
        raise TypeError("the array has no memory of its own; for a wrapper such as a DTensor, pass x.to_local()")
    if found := memories.find(view.ptr):
        memory, offset = found
        on_host = memory.kind == HOST
        if not on_host and memory.gpu:
            _check_gpu(memory.gpu.ordinal, site)
        if view.on_gpu == on_host or view.ptr != memory.ptr + offset:
            view = view._replace(ptr=memory.ptr + offset, on_gpu=not on_host)
        kind = "another rank's memory" if memory.imported else memory.kind
        return Place(view, memory, kind, pinned=on_host and memory.device_ptr is not None)
    # mpi4py programs wrap device pointers as host buffers, so with a GPU in use even those are asked about.
    if not view.on_gpu and (not site.gpu or pointers.is_pageable(view.ptr) or not site.gpu.in_use()):
        return Place(view, None, pointers.PAGEABLE)
    site.need_gpu()
    pointer = pointers.inspect(view.ptr)
    if pointer.kind == pointers.PINNED:
        return Place(view._replace(ptr=pointers.host_address(view.ptr), on_gpu=False), None, pointer.kind, True)
    if pointer.kind == pointers.PAGEABLE:
        return Place(view._replace(on_gpu=False), None, pointer.kind, pinned=view.on_gpu)
    if pointer.kind == pointers.MANAGED and not view.on_gpu:  # the CPU can use it, and its owner expects that
        return Place(view, None, pointer.kind, pinned=True)
    if pointer.ordinal is not None:
        _check_gpu(pointer.ordinal, site)
    return Place(view if view.on_gpu else view._replace(on_gpu=True), None, pointer.kind)


def exportable(place: Place, gpu: Gpu | None) -> Memory:
    """Return the allocation in which an array lies, if peers can map that."""
    if not place.memory and gpu and place.kind == pointers.PLAIN:
        return legacy.around(gpu, place.view.ptr, pointers.inspect(place.view.ptr).buffer_id)
    if not place.memory or place.memory.imported:
        raise NotShareableError(
            f"the array is in {place.kind}, which cannot be shared without a copy; allocate it with group.empty "
            "or mpigpushare.empty"
        )
    return place.memory


def prepare(memory: Memory) -> None:
    """Do in advance what would delay the first grant of memory that is made to be sent."""
    ledger.start()
    if memory.kind == DEVICE and memory.gpu:
        with contextlib.suppress(CudaError):  # the grant will say so
            memory.token = cuda.export_legacy(memory.gpu, memory.ptr)


def grant(memory: Memory, keep: object = None) -> Ticket:
    """Offer an allocation, and hold it and `keep` for as long as any peer may have it mapped."""
    token, refusal = memory.token, None
    if memory.kind == DEVICE and memory.gpu and not token:
        try:
            token = cuda.export_legacy(memory.gpu, memory.ptr)
        except CudaError as error:  # only an attempt to map it is an error
            refusal = f"{process.name()} could not export it: {error}"
    entry = ledger.grant(memory, keep, memory.fd)
    return Ticket(
        process.me, *entry, memory.kind, memory.identity, memory.size, memory.owner, token, refusal, memory.fd
    )


def _check_gpu(ordinal: int, site: MemorySite) -> None:
    if ordinal != (gpu := site.need_gpu()).ordinal:
        for_jax = (
            f'. JAX ignores use(): call jax.config.update("jax_cuda_visible_devices", "{gpu.ordinal}"), which is '
            "str(group.device.ordinal), before anything that asks JAX for an array or a device"
        )
        raise ValueError(
            f"the array is on GPU {ordinal} ({visible()[ordinal].device}), but {site.name} uses GPU "
            f"{gpu.ordinal}; call group.device.use() before allocating, or make the Group with device={ordinal}"
            + (for_jax if "jax" in sys.modules else "")
        )
