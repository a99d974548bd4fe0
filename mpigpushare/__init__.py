"""Shared GPU buffers and fast, reproducible collectives for MPI jobs.

Importing this initialises neither MPI nor CUDA.
"""

from typing import TYPE_CHECKING, Any

from .cuda.device import Device
from .errors import (
    CudaError,
    Error,
    LaunchError,
    MismatchError,
    NotShareableError,
    PeerFailedError,
    StaleHandleError,
    TimeoutError,
    UnreachableError,
)
from .group import Group
from .sharing.array import SharedArray
from .sharing.handle import Handle
from .sharing.table import Table

if TYPE_CHECKING:
    from .compat import Comm as Comm

__version__ = "0.1.0"

# Comm is left out, so that `import *` does not initialise MPI.
__all__ = [
    "CudaError",
    "Device",
    "Error",
    "Group",
    "Handle",
    "LaunchError",
    "MismatchError",
    "NotShareableError",
    "PeerFailedError",
    "SharedArray",
    "StaleHandleError",
    "Table",
    "TimeoutError",
    "UnreachableError",
]


def __getattr__(name: str) -> Any:
    if name != "Comm":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .compat import Comm  # it derives from MPI.Intracomm, and importing that initialises MPI

    return Comm
