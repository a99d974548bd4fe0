"""Shared GPU buffers and fast, reproducible collectives for MPI jobs.

Importing this initialises neither MPI nor CUDA.
"""

import importlib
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
from .node import shutdown as _shutdown  # noqa: F401 (from here on, an uncaught exception ends the job)

if TYPE_CHECKING:
    from .calls.request import Request
    from .collectives.plan import Plan
    from .compat import Comm as Comm
    from .group import Group
    from .node.topology import Topology
    from .sharing.allocator import cupy_allocator
    from .sharing.array import SharedArray
    from .sharing.event import Event
    from .sharing.groupless import empty, export
    from .sharing.handle import Handle
    from .sharing.table import Table

__version__ = "0.2.0"

# Comm is left out, so that `import *` does not initialise MPI.
__all__ = [
    "CudaError",
    "Device",
    "Error",
    "Event",
    "Group",
    "Handle",
    "LaunchError",
    "MismatchError",
    "NotShareableError",
    "PeerFailedError",
    "Plan",
    "Request",
    "SharedArray",
    "StaleHandleError",
    "Table",
    "TimeoutError",
    "Topology",
    "UnreachableError",
    "cupy_allocator",
    "empty",
    "export",
]

# Imported at first use. Comm would initialise MPI, and the others load NumPy, which a program under
# `mpigpushare run` may want to configure first.
_MODULES = {
    "Comm": ".compat",
    "Event": ".sharing.event",
    "Group": ".group",
    "Handle": ".sharing.handle",
    "Plan": ".collectives.plan",
    "Request": ".calls.request",
    "SharedArray": ".sharing.array",
    "Table": ".sharing.table",
    "Topology": ".node.topology",
    "cupy_allocator": ".sharing.allocator",
    "empty": ".sharing.groupless",
    "export": ".sharing.groupless",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
