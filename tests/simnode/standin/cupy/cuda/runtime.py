"""The CUDA runtime's errors and current device, as in cupy.cuda.runtime."""

import contextlib

from tests.simnode import bindings, devices, state, streams  # noqa: F401

errorMemoryAllocation = 2
streamCaptureModeGlobal = streams.GLOBAL
_STATUSES = {"INVALID_VALUE": 1, "OUT_OF_MEMORY": 2, "INSUFFICIENT_DRIVER": 35, "NO_DEVICE": 100}
_UNKNOWN = 999


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(status)
        self.status = status


@contextlib.contextmanager
def _translated():
    try:
        yield
    except state.Refused as refusal:
        raise CUDARuntimeError(_STATUSES.get(refusal.status, _UNKNOWN)) from refusal


def _initialize():
    if not state.node.driver:
        raise CUDARuntimeError(_STATUSES["INSUFFICIENT_DRIVER"])
    if not devices.visible:
        with _translated():
            devices.cuInit(0)


def getDevice():
    _initialize()
    context = devices.current_or_none()
    return context.ordinal if context else 0


def getDeviceCount():
    _initialize()
    return len(devices.visible)
