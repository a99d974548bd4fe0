"""What the program's array libraries are doing on a GPU, which a context alone does not show."""

import sys
from collections.abc import Callable
from typing import Any

from ..cuda import streams
from ..cuda.device import Gpu
from . import private

# By module. None of these starts its library. JAX and Numba have no public way to ask.
_TESTS: dict[str, Callable[[Any], object]] = {
    "cupy": lambda cupy: cupy.get_default_memory_pool().total_bytes(),
    "torch": lambda torch: torch.cuda.is_initialized(),
    "jax": lambda _: private.find("jax._src.xla_bridge", "backends_are_initialized")(),
    "numba.cuda": lambda _: private.find("numba.cuda.cudadrv.driver", "driver.is_initialized"),
}


def has_library_on_gpu() -> bool:
    """Say whether CuPy has allocated on the current GPU, or PyTorch, JAX or Numba has started."""
    return any(test(module) for name, test in _TESTS.items() if (module := sys.modules.get(name)))


def captured_stream(gpu: Gpu) -> int:
    """Return this thread's current stream in CuPy or PyTorch if that is being captured in a graph, and else 0."""
    if cupy := sys.modules.get("cupy"):
        handle = cupy.cuda.get_current_stream(gpu.ordinal).ptr
        if streams.is_capturing(gpu, handle):
            return int(handle)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        handle = torch._C._cuda_getCurrentRawStream(gpu.ordinal)
        return int(handle) if streams.is_capturing(gpu, handle) else 0
    return 0


def is_tracing() -> bool:
    """Say whether JAX is tracing a function on this thread."""
    return "jax" in sys.modules and not private.find("jax._src.core", "trace_state_clean")()
