"""What the driver says about an address."""

import ctypes

from . import addresses, devices, memory
from .addresses import HOST_KINDS, IMPORTED, MANAGED, PLAIN, POOLED, VIRTUAL
from .state import Refused, api

# CUpointer_attribute
_MEMORY_TYPE, _HOST_POINTER, _BUFFER_ID, _IS_MANAGED, _ORDINAL, _LEGACY_IPC, _MEMPOOL = 2, 4, 7, 8, 9, 10, 17
_CONTEXT = 1
_NARROW = (_MEMORY_TYPE, _IS_MANAGED, _ORDINAL, _LEGACY_IPC)
_NO_DEVICE = -2


def ordinal_of(region):
    """A legacy import reports the importer's device, and a VMM import the owner's."""
    if region.kind != VIRTUAL:
        return region.context.ordinal
    return devices.visible.index(region.gpu) if region.gpu in devices.visible else _NO_DEVICE


def _attribute(key, address):
    address = memory.device_address(address)
    region = addresses.regions.find(address)
    if region is None:
        return _NO_DEVICE if key == _ORDINAL else 0
    return {
        _CONTEXT: 0 if region.kind in (VIRTUAL, POOLED) else region.context.handle,
        _MEMORY_TYPE: 1 if region.kind in HOST_KINDS else 2,
        _HOST_POINTER: region.host_start and region.host_start + address - region.start,
        _BUFFER_ID: region.buffer_id,
        _IS_MANAGED: int(region.kind == MANAGED),
        _ORDINAL: ordinal_of(region),
        _LEGACY_IPC: int(region.kind in (PLAIN, IMPORTED)),
        _MEMPOOL: 0x9001 if region.kind == POOLED else 0,
    }[key]


def write_attributes(count, keys, slots, address):
    """cuPointerGetAttributes itself, without the bindings' fault."""
    keys, slots = (ctypes.c_int * count).from_address(keys), (ctypes.c_void_p * count).from_address(slots)
    for key, slot in zip(keys, slots, strict=True):
        kind = ctypes.c_int if key in _NARROW else ctypes.c_uint64
        kind.from_address(slot).value = _attribute(key, address)


@api()
def cuPointerGetAttributes(count, keys, address):
    """Like several releases of the bindings, it reports device 0 for every pointer."""
    return [0 if key == _ORDINAL else _attribute(key, address) for key in map(int, keys)]


@api()
def cuPointerGetAttribute(key, address):
    if not _attribute(_MEMORY_TYPE, address):
        raise Refused("INVALID_VALUE")
    return cuPointerGetAttributes(1, [key], address)[0]
