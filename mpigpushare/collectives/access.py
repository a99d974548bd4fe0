"""How peers reach this rank's arrays: where they lie, through a registration, or else through staging."""

from ..algorithms.moves import OUT, X
from ..algorithms.schedule import IN_VMM, ON_GPU, ON_HOST, PACKED, PRIVATE, REGION_SHIFT, Executors
from ..arrays.frameworks import LIBRARIES, CuPy, keeper
from ..arrays.operand import Operand
from ..calls import operands
from ..cuda import pointers
from ..node.membership import Membership
from ..sharing import exports, registrations
from ..sharing.exports import Place
from ..sharing.mappings import Mappings
from ..sharing.memory import DEVICE, HOST, VMM, Memory
from ..sharing.registrations import Registration
from ..transport import staging
from ..transport.gpus import Gpus
from .call import Call


class Access:
    """That of a plan has grants of its own, and maps an array at first sight."""

    def __init__(self, membership: Membership, mappings: Mappings, gpus: Gpus | None, is_planned: bool = False) -> None:
        self._membership, self._mappings, self.gpus, self._is_planned = membership, mappings, gpus, is_planned
        self._rank = membership.control.rank

    def mapped(self, call: Call, operand: Operand, side: int) -> tuple[int, int] | None:
        """Return an array's region and its offset in that; or None, and tell the call why it has none."""
        if operand.is_packed:
            call.reason = f"{_name(call, side)} is strided, unaligned or exchanged in place"
            return None
        if operand.is_of_graph:
            call.reason = f"{_name(call, side)} is a temporary of a graph"
            return None
        found = None if self._is_planned else registrations.find(operand.ptr)
        if not found or not found.memory or not self._can_map(found.memory.kind):
            found = self._register(call, operand, side)
        if not found or not (memory := found.memory):
            return None
        if region := self._mappings.region(found):
            return region, operand.ptr - memory.ptr
        call.reason = f"the driver would not export {_name(call, side)}"
        return None

    def for_rounds(self, call: Call, on_host: Executors | None, on_gpu: Executors | None) -> list[int]:
        """Return the access and offset of each x, and then of each out. They are mapped only for other executors."""
        places: list[int] = []
        for side, arrays in (X, call.xs), (OUT, call.outs):
            for each in arrays:
                places += self._for_rounds(call, each, side, on_gpu if each.on_gpu else on_host)
            is_unmade = side == OUT and call.has_result  # as a ragged result is at first
            for like in () if arrays else call.inputs:
                places += ((ON_GPU if like.on_gpu else ON_HOST) | PRIVATE) * is_unmade, 0
        return places

    def _for_rounds(self, call: Call, array: Operand, side: int, executors: Executors | None) -> tuple[int, int]:
        access = (ON_GPU | IN_VMM * self.is_in_vmm(array)) if array.on_gpu else ON_HOST
        if not array.nbytes:
            return access, 0
        is_reached = executors and not executors.is_local(call.kind.pattern, side, self._rank)
        if (is_reached or array.is_packed) and (place := self.mapped(call, array, side)):
            return access | place[0] << REGION_SHIFT, place[1]
        return access | (PACKED if array.is_packed else PRIVATE), array.ptr

    def is_in_vmm(self, operand: Operand) -> bool:
        """Say whether an array is in VMM memory, if it can matter."""
        return bool(self.gpus and self.gpus.has_faults and operands.locate(operand, self._membership).kind == VMM)

    def _can_map(self, kind: str) -> bool:
        return kind == HOST or bool(self.gpus and kind in self.gpus.mappable)

    def _is_too_slow_to_stage(self, array: Operand) -> bool:
        """Say whether mapping even a temporary costs less than the context switches of its rounds.

        For 256 MiB on 4 ranks of an H100 it takes 5.5 against 8.1 ms. Under MPS it loses, with 6.0 against 3.3 ms.
        """
        return array.nbytes > staging.DEVICE_BYTES[-1] and array.on_gpu and self._membership.is_time_sliced

    def _register(self, call: Call, operand: Operand, side: int) -> Registration | None:
        place, library = operands.locate(operand, self._membership), LIBRARIES[type(operand.array)]
        if not is_exportable(place) or place.view.on_gpu != operand.on_gpu:
            call.reason = f"{_name(call, side)} is in {place.kind}; allocate it with group.empty"
            return None
        if not self._can_map(place.memory.kind if place.memory else DEVICE):
            return None
        if self._is_planned:
            return Registration(exports.exportable(place, self._membership.gpu), keeper(operand.array))
        if place.memory and place.memory.holder:
            found = _register_ours(place.memory)
        elif (root := library.root(operand.array)) is None:
            call.reason = f"the library of {_name(call, side)} cannot lend its memory"
            return None
        elif registrations.has_come_back(root, operand.ptr) or self._is_too_slow_to_stage(operand):
            memory = exports.exportable(place, self._membership.gpu)
            can_lose = library.can_lose_memory(operand.array)  # as by PyTorch's storage.resize_
            is_intact = pointers.identity_test(memory.ptr, memory.identity) if can_lose else None
            registration = Registration(memory, library.memory(operand.array), is_intact)
            found = registrations.add(registration, root, operand.ptr, library.bytes_held(operand.array))
        else:
            remedy = ", or set mpigpushare.cupy_allocator" if isinstance(library, CuPy) else ""
            call.reason = f"{_name(call, side)} is a temporary, or new; keep it{remedy}"
            return None
        if not found:
            call.reason = "as many arrays are mapped as can be"
        return found


def is_exportable(place: Place) -> bool:
    return not place.memory.imported if place.memory else place.kind == pointers.PLAIN


def _register_ours(memory: Memory) -> Registration | None:
    found, holder = registrations.find(memory.ptr), memory.holder and memory.holder()
    return found or (registrations.add(Registration(memory, None), holder) if holder else None)


def _name(call: Call, side: int) -> str:
    return "an array of the list" if call.is_list else ("x", "out")[side]
