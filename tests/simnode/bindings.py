"""Putting the simulated driver and compiler in the place of the bindings' functions."""

import ctypes
import functools
import os
import re
import sys
import traceback

from . import devices, events, faults, modules, pages, pointers, state, streams, transfers, virtual  # noqa: F401
from .state import Refused, api, counts, node, violation

_HANDLE = re.compile(
    r"CU(deviceptr|device|context|stream|event|module|function|graph|graphExec|userObject|memGeneric\w+)"
)
_BEFORE_INIT = ("cuInit", "cuDriverGetVersion", "cuGetProcAddress")
_WORD, _UINT = ctypes.c_uint64, ctypes.c_uint
_forked = False


def _storing(kind, function):
    """Turn a function's result into a last argument that points to it."""

    def store(*arguments):
        kind.from_address(arguments[-1]).value = function(*arguments[:-1])

    return store


def _exchange_capture_mode(address):
    mode = ctypes.c_int.from_address(address)
    mode.value = streams.cuThreadExchangeStreamCaptureMode(mode.value)


_ENTRY_POINTS = {
    "cuCtxGetCurrent": (_storing(_WORD, devices.cuCtxGetCurrent), _WORD),
    "cuDeviceGetUuid": (devices.write_uuid, _WORD, ctypes.c_int),
    "cuEventQuery": (events.cuEventQuery, _WORD),
    "cuEventRecord": (events.cuEventRecord, _WORD, _WORD),
    "cuGraphLaunch": (streams.cuGraphLaunch, _WORD, _WORD),
    "cuLaunchKernelEx": (modules.launch, _WORD, _WORD, _WORD, _WORD),
    "cuMemcpyAsync": (transfers.cuMemcpyAsync, _WORD, _WORD, _WORD, _WORD),
    "cuPointerGetAttributes": (pointers.write_attributes, _UINT, _WORD, _WORD, _WORD),
    "cuStreamBatchMemOp": (transfers.queue_batch, _WORD, _UINT, _WORD, _UINT),
    "cuStreamGetFlags": (_storing(_UINT, streams.cuStreamGetFlags), _WORD, _WORD),
    "cuStreamGetId": (_storing(ctypes.c_ulonglong, streams.cuStreamGetId), _WORD, _WORD),
    "cuStreamIsCapturing": (_storing(ctypes.c_int, streams.cuStreamIsCapturing), _WORD, _WORD),
    "cuStreamQuery": (streams.cuStreamQuery, _WORD),
    "cuThreadExchangeStreamCaptureMode": (_exchange_capture_mode, _WORD),
}


def _invoke(name, function, arguments):
    """Return the name of the status, and the result."""
    counts[name] += 1
    try:
        if name.startswith("cu") and (_forked or not (devices.visible or name in _BEFORE_INIT)):
            raise Refused("NOT_INITIALIZED")
        for fault in faults.active:
            fault.check(name)
        if function is None:
            raise violation(f"{name} is not simulated", "NOT_SUPPORTED")
        return "SUCCESS", function(*arguments)
    except Refused as refusal:
        return refusal.status, None
    except Exception:
        return violation(f"{name} failed:\n{traceback.format_exc()}", "INVALID_INPUT").status, None


@functools.cache
def _status(module, name):
    prefix, kind = ("CUDA", module.CUresult) if hasattr(module, "CUresult") else ("NVRTC", module.nvrtcResult)
    if name == "SUCCESS":
        return kind(0)
    return kind.__members__.get(f"{prefix}_ERROR_{name}") or kind(1)


@functools.cache
def _is_handle(kind):
    return bool(_HANDLE.fullmatch(kind.__name__))


def _typed(kind, value):
    if not isinstance(value, bytes):
        return kind(value)
    handle = kind()
    ctypes.memmove(handle.getPtr(), value, len(value))
    return handle


def _binding(module, name):
    function, returns = state.functions.get(name, (None, None))

    def call(*arguments):
        if not node.driver and name.startswith("cu"):
            raise RuntimeError("Failed to dlopen libcuda.so.1")
        arguments = [int(each) if _is_handle(type(each)) else each for each in arguments]
        status, result = _invoke(name, function, arguments)
        results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
        if results and returns:
            results[0] = _typed(getattr(module, returns), results[0])
        return _status(module, status), *(results if status == "SUCCESS" else [None])

    return call


_callbacks = {}  # functools.cache would drop the first of two that threads made at once, while its address is in use


def _callback(name):
    (function, *types), driver = _ENTRY_POINTS[name], sys.modules["cuda.bindings.driver"]
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(
        lambda *arguments: int(_status(driver, _invoke(name, function, arguments)[0]))
    )
    return _callbacks.setdefault(name, callback)


@api()
def cuGetProcAddress(name, version, flags):
    if name.decode() not in _ENTRY_POINTS:
        raise violation(f"the entry point {name.decode()} is not simulated", "NOT_FOUND")
    return ctypes.cast(_callback(name.decode()), ctypes.c_void_p).value, 0


def _after_fork():
    global _forked
    _forked = bool(devices.visible)
    state.violations.clear()


def replace(module):
    for name in list(vars(module)):
        if re.match("(cu|nvrtc)[A-Z]", name) and not isinstance(getattr(module, name), type):
            setattr(module, name, _binding(module, name))


sys.setswitchinterval(2e-4)  # a busy main thread must not hold up the streams
os.register_at_fork(after_in_child=_after_fork)
pages.arena()  # now, so that its descriptor is never taken for a leak
