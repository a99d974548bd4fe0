"""NVTX ranges around collectives, where the nvtx package is installed."""

from collections.abc import Callable
from typing import Any


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function whose first argument names the range. Without NVTX or a profiler, return it as it is."""
    try:
        import nvtx
    except ImportError:
        return function
    if not getattr(nvtx, "enabled", lambda: False)():
        return function
    # A profiler is there from the start of the process or never. Without one, newer releases give a dummy.
    if hasattr(nvtx, "get_domain") and type(nvtx.get_domain("mpigpushare")).__name__ == "DummyDomain":
        return function

    def call(name: str, *arguments: Any) -> Any:
        nvtx.push_range(name, domain="mpigpushare")
        try:
            return function(name, *arguments)
        finally:
            nvtx.pop_range(domain="mpigpushare")

    return call
