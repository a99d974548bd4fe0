"""Every environment variable that mpigpushare reads for itself, and its logger."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("mpigpushare")


class Overrides(NamedTuple):
    """Choices that the user has taken away from the automatic rules."""

    route: str
    executors: str
    flags: str


def overrides() -> Overrides:
    return Overrides(
        route=_choice("MPIGPUSHARE_ROUTE", "auto", "host"),
        executors=_choice("MPIGPUSHARE_EXECUTORS", "auto", "all", "gpu", "one"),
        flags=_choice("MPIGPUSHARE_FLAGS", "auto", "host"),
    )


def cuda_aware() -> str:
    """Return "1" or "0" if the user says whether MPI takes device pointers, else "auto"."""
    return _choice("MPIGPUSHARE_CUDA_AWARE", "auto", "0", "1")


def cache_directory() -> Path:
    if chosen := os.environ.get("MPIGPUSHARE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mpigpushare")


def configure_logging() -> None:
    """Apply MPIGPUSHARE_LOG; without it the logger is the application's to configure."""
    level = _choice("MPIGPUSHARE_LOG", "", "debug", "info", "warning", "error")
    if not level:
        return
    log.setLevel(level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("mpigpushare[%(process)d] %(levelname)s: %(message)s"))
        log.addHandler(handler)


def _choice(name: str, default: str, *others: str) -> str:
    value = os.environ.get(name, "").lower() or default
    if value != default and value not in others:
        allowed = ", ".join(filter(None, (default, *others)))
        raise ValueError(f"{name}={os.environ[name]!r} is not one of: {allowed}")
    return value
