"""GPUs, which of them this process sees, their links, and primary contexts."""

import collections
import ctypes
import itertools
import os
import threading
import uuid

from . import locks
from .config import gpu_uuid
from .state import Refused, api, node, violation

visible = []  # each ordinal's GPU
contexts = {}  # by handle
_CONTEXT_HANDLES, _OWN_CONTEXT_HANDLES = 0xC7000, 0xC8000
_serials = itertools.count(1)


class Context:
    def __init__(self, ordinal, handle=None):
        """Without a handle it is the primary context."""
        self.ordinal, self.gpu, self.handle = ordinal, visible[ordinal], handle or _CONTEXT_HANDLES + ordinal
        self.serial = next(_serials)
        self.awaited = []  # work that all later work in the context follows
        self.stream_numbers = itertools.count()
        self.last_waits = {}  # by hardware queue
        self.peers = collections.Counter()  # mappings of each other GPU

    def connect(self, owner, refusal):
        if owner == self.gpu:
            return
        if not connected(self.gpu, owner):
            raise Refused(refusal)
        if not self.peers[owner] and len(+self.peers) >= node.peer_limit:
            raise Refused("TOO_MANY_PEERS")
        self.peers[owner] += 1

    def disconnect(self, owner):
        if owner != self.gpu:
            self.peers[owner] -= 1


class _Thread(threading.local):
    def __init__(self):
        self.stack = []


_thread = _Thread()


def current_or_none():
    return _thread.stack[-1] if _thread.stack else None


def current(needed=None):
    context = current_or_none()
    if context is None:
        raise violation("a call that needs a context was made with none current", "INVALID_CONTEXT")
    if needed not in (None, context):
        raise violation(
            f"something of GPU {needed.gpu} was used with GPU {context.gpu}'s context current",
            "INVALID_CONTEXT",
        )
    return context


def gpu_of(ordinal):
    if not 0 <= ordinal < len(visible):
        raise Refused("INVALID_DEVICE")
    return visible[ordinal]


def primary(ordinal):
    gpu = gpu_of(ordinal)
    if gpu in node.prohibited:
        raise Refused("UNKNOWN")
    if node.exclusive and not node.mps:
        with locks.exclusive(f"{gpu}'s context"):
            if locks.held_by_others(f"{gpu}'s context"):
                raise Refused("DEVICE_UNAVAILABLE")
            locks.hold(f"{gpu}'s context", 1)
    return contexts.setdefault(_CONTEXT_HANDLES + ordinal, Context(ordinal))


def connected(accessor, owner):
    return accessor != owner and not node.mig and (accessor, owner) not in map(tuple, node.unconnected)


def denied(gpu):
    return gpu in node.denied or (node.deny_hidden and gpu not in visible)


def _listed():
    """Read CUDA_VISIBLE_DEVICES as the driver does: up to the first entry that names no GPU."""
    allowed = [gpu for gpu in range(node.gpus) if gpu not in node.denied]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return allowed
    found = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdigit():
            matches = allowed[int(entry) : int(entry) + 1]
        elif entry.startswith("GPU-") or (entry.startswith("MIG-") and node.mig):
            matches = [gpu for gpu in allowed if gpu_uuid(gpu)[4:].startswith(entry[4:])]
        else:
            matches = []
        if len(matches) != 1:
            break
        if matches[0] in found:
            raise Refused("INVALID_DEVICE")
        found += matches
    return found


@api()
def cuInit(flags):
    if not visible:
        visible.extend(_listed()[: 1 if node.mig else None])
    if not visible:
        raise Refused("NO_DEVICE")


@api()
def cuDriverGetVersion():
    return node.driver_version


@api()
def cuDeviceGetCount():
    return len(visible)


@api("CUdevice")
def cuDeviceGet(ordinal):
    gpu_of(ordinal)
    return ordinal


def write_uuid(address, device):
    """cuDeviceGetUuid as the driver has it from CUDA 11.4 on."""
    ctypes.memmove(address, uuid.UUID(gpu_uuid(gpu_of(device))[4:]).bytes, 16)


@api()
def cuDeviceGetUuid(device):
    """Like the bindings for CUDA 12, it names the card of a MIG instance."""
    from cuda.bindings.driver import CUuuid

    identity = CUuuid()
    write_uuid(identity.getPtr(), device)
    if node.mig:
        ctypes.memmove(identity.getPtr(), uuid.UUID(gpu_uuid("the card")[4:]).bytes, 16)
    return identity


@api()
def cuDeviceGetName(length, device):
    return b"Simulated GPU\0".ljust(length)


@api()
def cuDeviceGetPCIBusId(length, device):
    return f"0000:{0x10 + gpu_of(device):02X}:00.0\0".encode().ljust(length)


@api()
def cuDeviceGetAttribute(attribute, device):
    return {
        "COMPUTE_MODE": 2 if gpu_of(device) in node.prohibited else 3 * node.exclusive,
        "MULTIPROCESSOR_COUNT": node.multiprocessors,
        "COMPUTE_CAPABILITY_MAJOR": node.architecture // 10,
        "COMPUTE_CAPABILITY_MINOR": node.architecture % 10,
        "MPS_ENABLED": int(node.mps),
    }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@api()
def cuDeviceCanAccessPeer(device, peer):
    return int(connected(gpu_of(device), gpu_of(peer)))


@api()
def cuDeviceGetP2PAttribute(attribute, device, peer):
    if device == peer:
        raise Refused("INVALID_DEVICE")
    return int(cuDeviceCanAccessPeer(device, peer) and (node.atomics or "ATOMIC" not in attribute.name))


@api("CUcontext")
def cuDevicePrimaryCtxRetain(device):
    return primary(device).handle


@api()
def cuDevicePrimaryCtxGetState(device):
    gpu_of(device)
    return 0, int(_CONTEXT_HANDLES + device in contexts)


def end_primary(device):
    return contexts.pop(_CONTEXT_HANDLES + device, None)


@api("CUcontext")
def cuCtxCreate(*arguments):
    context = Context(arguments[-1], _OWN_CONTEXT_HANDLES + next(_serials))
    contexts[context.handle] = context
    _thread.stack.append(context)
    return context.handle


@api()
def cuCtxDestroy(handle):
    if current_or_none() is contexts.pop(handle):
        _thread.stack.pop()


@api()
def cuCtxGetId(handle):
    return by_handle(handle).serial


@api("CUcontext")
def cuCtxGetCurrent():
    return _thread.stack[-1].handle if _thread.stack else 0


@api("CUdevice")
def cuCtxGetDevice():
    if not _thread.stack:
        raise Refused("INVALID_CONTEXT")
    return current().ordinal


@api()
def cuCtxSetCurrent(handle):
    _thread.stack[-1:] = [by_handle(handle)] if handle else []


@api()
def cuCtxPushCurrent(handle):
    _thread.stack.append(by_handle(handle))


@api("CUcontext")
def cuCtxPopCurrent():
    handle = current().handle
    _thread.stack.pop()
    return handle


def by_handle(handle):
    if handle not in contexts:
        raise violation(f"{handle:#x} is not a context", "INVALID_CONTEXT")
    return contexts[handle]
