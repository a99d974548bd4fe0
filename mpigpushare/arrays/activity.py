"""Whether the program has put an array library on a GPU, which a context alone does not show."""

import sys
from collections.abc import Callable
from typing import Any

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
