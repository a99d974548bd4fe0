"""What one process can find out alone. None of it makes a CUDA context."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
from typing import Any

from ... import __version__
from ...cuda import compiler, device, driver
from ...errors import CudaError
from ...node import process

_PACKAGES = ("mpi4py", "numpy", "cuda-bindings")


def versions() -> dict[str, str | None]:
    return {
        "mpigpushare": __version__,
        "python": platform.python_version(),
        **{name: _installed(name) for name in _PACKAGES},
    }


def of_this_rank(rank: int) -> dict[str, Any]:
    absence = driver.absence()
    return {
        "rank": rank,
        "host": process.me.host,
        "gpu": None,  # a Group has to choose it
        "mps": False,
        "visible_gpus": len(device.visible()),
        "no_gpu": absence,
        "driver": driver.release(),
        "cuda": None if absence else driver.version(),
        "nvrtc": _nvrtc(),
        "dev_shm": _dev_shm(),
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("MPIGPUSHARE_") or name == "CUDA_VISIBLE_DEVICES"
        },
    }


def _installed(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _nvrtc() -> str | None:
    with contextlib.suppress(CudaError):
        return compiler.version()
    return None


def _dev_shm() -> dict[str, int] | None:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return {"total_bytes": usage.total, "free_bytes": usage.free}
    return None
