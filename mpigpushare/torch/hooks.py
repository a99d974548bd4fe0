"""The private names of PyTorch's on which the backend rests, and what is said of a release that differs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..arrays import private

#: The releases that have been run.
OLDEST, NEWEST = "2.11", "2.16"
C10D = "torch.distributed.distributed_c10d"
_USED = {
    "torch._C": ("_current_graph_task_id", "_distributed_c10d._register_work"),
    "torch.autograd": (
        "Variable._execution_engine.queue_callback",
        "_profiler_enabled",
        "_record_function_with_args_enter",
        "_record_function_with_args_exit",
    ),
    "torch.distributed.rendezvous": ("_rendezvous_handlers",),
    C10D: ("_resolve_process_group", "_world.pg_map"),
}


def check() -> None:
    """Raise now what would otherwise be an AttributeError in the middle of a job."""
    if _release(torch.__version__) < _release(OLDEST):
        raise private.unsupported("torch", f"the backend needs {OLDEST} or later")
    for module, names in _USED.items():
        for name in names:
            private.find(module, name)
    if torch.backends.cuda.is_built():
        private.find("torch._C", "_cuda_getCurrentRawStream")


def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a private function by a wrapper, which gets that function as its first argument."""
    stock = private.find(module, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(sys.modules[module], name, wrapped)


def blame_newer_release(backend: str) -> None:
    """Have a release that is newer than the backend named, if it cannot make a process group with that."""

    def make_group(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except (AttributeError, RuntimeError, TypeError) as error:
            is_ours = any(isinstance(each, str) and backend in each for each in (*args, *kwargs.values()))
            if not is_ours or _release(torch.__version__) <= _release(NEWEST):
                raise
            reason = f"the newest that has been run is {NEWEST}, and this one could not make a process group ({error})"
            raise private.unsupported("torch", reason) from error

    wrap(C10D, "_new_process_group_helper", make_group)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
