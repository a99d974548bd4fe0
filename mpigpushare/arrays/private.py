"""The names that we need of other libraries, and that those do not promise to keep."""

import functools
import importlib
import sys
from typing import Any

from ..errors import Error

_TITLES = {"torch": "PyTorch", "jax": "JAX", "numba": "Numba"}


def find(module: str, name: str) -> Any:
    """Return a dotted name in a module of a library that is in use. If its release lacks that, name the release."""
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        raise unsupported(module.partition(".")[0], f"it has no {module}.{name}") from None


def unsupported(package: str, reason: str) -> Error:
    """Return the error for a release that is too new or too old."""
    return Error(
        f"mpigpushare does not work with {_TITLES[package]} {sys.modules[package].__version__}: {reason}. "
        "Install a release that mpigpushare's README lists, or update mpigpushare"
    )
