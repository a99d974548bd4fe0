"""Deciding how peers reach one array of a call: where it lies, through a registration, or through staging."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..algorithms import choice
from ..algorithms.moves import Kind
from ..algorithms.schedule import FOR_FIRST_RANK, IN_VMM, ON_GPU, ON_HOST, PACKED, PRIVATE
from ..arrays.frameworks import LIBRARIES, CuPy, keeper
from ..cuda import memory as cuda
from ..cuda import pointers
from ..cuda.device import Gpu
from ..node.membership import Membership
from ..sharing import exports, registrations
from ..sharing.exports import Place
from ..sharing.memory import DEVICE, HOST, VMM, Memory
from ..sharing.peers import SERIAL_SHIFT, PeerMappings
from ..sharing.registrations import Registration
from ..transport.cpu import CpuTransport
from ..transport.gpus import Gpus
from ..transport.packing import GpuPacker
from ..transport.stream_order import StreamOrder
from .call import Call
from .operands import Operand

#: An array's side, and its place in a list, if it is in one.
Position = tuple[int, int | None]


class Access:
    def __init__(self, membership: Membership, order: StreamOrder, cpu: CpuTransport | None) -> None:
        """Without `cpu` the Group spans nodes, and maps nothing."""
        self._membership, self._order, self._cpu = membership, order, cpu
        self._rank, self._size = membership.control.rank, membership.control.size
        self.gpus: Gpus | None = None

    def gains_from_mapping(self, kind: Kind, side: int, on_gpu: bool, nbytes: int, is_list: bool) -> bool:
        """Say whether another rank would use this rank's X or OUT where it lies. `nbytes` is of x."""
        if not on_gpu:
            return bool(self._cpu and not self._cpu.executors.is_local(kind.pattern, side, self._rank))
        if not self.gpus or not (placement := self.gpus.placement) or not placement.mapped:
            return False
        if placement.packet_blocks and not is_list and choice.takes_packets(placement, kind, nbytes, all_mapped=True):
            return False
        return not self.gpus.executors_for(kind.pattern)[1].is_local(kind.pattern, side, self._rank)

    def offer(
        self,
        call: Call,
        operand: Operand,
        position: Position,
        mappings: PeerMappings | None,
        planned: bool,
        may_map_temporary: bool = True,
    ) -> tuple[int, int]:
        """Return an array's access and offset, and tell the call what they rest on. With no `mappings` it's private."""
        view, place = operand.view, operand.place
        access = ON_GPU if view.on_gpu else ON_HOST
        if view.on_gpu:
            call.uses_stream = True
            self._order.prepare()
            if place.memory and place.memory.kind == VMM:
                access |= IN_VMM
        elif place.pinned:
            call.uses_stream = True
        if not operand.nbytes:
            return access, 0
        if (
            mappings
            and not operand.packed
            and (found := self._register(call, operand, position, planned, may_map_temporary))
        ):
            memory = found.memory
            if memory and (serial := mappings.serial(found)):
                if found not in call.registrations:
                    call.registrations.append(found)
                if not view.on_gpu:
                    call.checks.append(unchanged_test(memory))
                return access | FOR_FIRST_RANK * found.is_for_first_rank | serial << SERIAL_SHIFT, view.ptr - memory.ptr
            call.reason = f"the driver would not export {_name(position)}"
        if place.memory and not operand.registration:
            call.checks.append(unchanged_test(place.memory))
        elif self._membership.gpu and place.kind == pointers.PAGEABLE and view.ptr:
            call.pageable.append(view.ptr)
        if not operand.packed:
            return access | PRIVATE, view.ptr
        if view.on_gpu:
            GpuPacker(view, self._membership.need_gpu())  # loads its kernel
        call.reason = f"{_name(position)} is strided, unaligned or exchanged in place"
        return access | PACKED, view.ptr

    def _register(
        self, call: Call, operand: Operand, position: Position, planned: bool, may_map_temporary: bool
    ) -> Registration | None:
        placement = self.gpus and self.gpus.placement
        any_executes = bool(placement and placement.waiting == choice.LAST_TO_ARRIVE)
        if operand.registration and not planned:
            if any_executes or not operand.registration.is_for_first_rank:
                return operand.registration
            registrations.close(operand.registration)  # another Group's, in which any rank may execute
            return None
        place, ptr, library = operand.place, operand.view.ptr, operand.library
        memory = place.memory
        if not is_exportable(place):
            call.reason = f"{_name(position)} is in {place.kind}; allocate it with group.empty"
            return None
        kind = memory.kind if memory else DEVICE
        if kind != HOST and not (self.gpus and self.gpus.maps(kind)):
            return None
        if planned:
            return Registration(exports.exportable(place, self._membership.gpu), keeper(operand.array))
        if memory and memory.holder:
            found = _register_ours(memory)
        elif (root := library.root(operand.array)) is None:
            call.reason = f"the library of {_name(position)} cannot lend its memory"
            return None
        elif (is_kept := registrations.has_come_back(root, ptr)) or (
            may_map_temporary and self._is_worth_one_call(operand.nbytes)
        ):
            # Where any rank may execute, all would have to map it, which costs more than staging.
            found = _register_theirs(operand, root, self._membership.gpu, any_executes and not is_kept)
        else:
            remedy = ", or set mpigpushare.cupy_allocator" * isinstance(library, CuPy)
            call.reason = f"{_name(position)} is a temporary, or new; keep it{remedy}"
            call.checks.append(functools.partial(_is_temporary, *position, ptr))
            return None
        if not found:
            call.reason = "as many arrays are mapped as can be"
        return found

    def _is_worth_one_call(self, nbytes: int) -> bool:
        """Say whether to map a large array at first sight. That holds it until the next call, so room must be ample."""
        needed = 2 * self._size * nbytes
        return nbytes > choice.MAP_AT_ONCE_BYTES and cuda.free_bytes(self._membership.need_gpu()) >= needed


def registration_of_kept(operand: Operand, gpu: Gpu | None) -> Registration | None:
    """Return the registration of an array that peers can map, unless it is a temporary or new."""
    place = operand.place
    if operand.registration or not is_exportable(place):
        return operand.registration
    if place.memory and place.memory.holder:
        return _register_ours(place.memory)
    if (root := operand.library.root(operand.array)) is None or not registrations.has_come_back(root, operand.view.ptr):
        return None
    return _register_theirs(operand, root, gpu, False)


def is_exportable(place: Place) -> bool:
    return not place.memory.imported if place.memory else place.kind == pointers.PLAIN


def _register_ours(memory: Memory) -> Registration | None:
    found, holder = registrations.find(memory.ptr), memory.holder and memory.holder()
    return found or (registrations.add(Registration(memory, None), holder) if holder else None)


def _register_theirs(operand: Operand, root: object, gpu: Gpu | None, is_for_first_rank: bool) -> Registration | None:
    memory, library = exports.exportable(operand.place, gpu), operand.library
    can_lose = library.can_lose_memory(operand.array)  # as by PyTorch's storage.resize_
    is_intact = pointers.identity_test(memory.ptr, memory.identity) if can_lose else None
    registration = Registration(memory, library.memory(operand.array), is_intact)
    registration.is_for_first_rank = is_for_first_rank
    return registrations.add(registration, root, operand.view.ptr, operand.nbytes)


def _name(position: Position) -> str:
    return ("x", "out")[position[0]] if position[1] is None else "an array of the list"


def _is_temporary(side: int, index: int | None, ptr: int, *arrays: Any) -> bool:
    array = arrays[side] if index is None else arrays[side][index]
    root = LIBRARIES[type(array)].root(array)
    return not registrations.find(ptr) and not registrations.has_come_back(root, ptr)


def unchanged_test(memory: Memory) -> Callable[..., bool]:
    """Return a test of whether memory of ours is still there, and is pinned or not as it is now."""
    reference, address = weakref.ref(memory), memory.device_ptr
    return lambda *_: (now := reference()) is not None and now.is_open and now.device_ptr == address
