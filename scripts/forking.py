"""Starting ranks by a fork, which spares each the import of PyTorch."""

import ctypes
import multiprocessing
from typing import Any

_NOT_INITIALIZED = 3


def context() -> Any:
    """Return the context that forks, unless some import has initialised CUDA, which a forked process cannot use."""
    try:
        has_started = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED
    except OSError:
        has_started = False
    return multiprocessing.get_context("spawn" if has_started else "fork")
