"""The backend's ranges in torch.profiler."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

#: Says whether a profiler records this thread.
is_on = torch.autograd._profiler_enabled
_OFF = contextlib.nullcontext()


def of_call(name: str, tensors: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Return the range of a call, named as NCCL's, with the shapes of its tensors."""
    return _range(name, tensors) if is_on() else _OFF


def of_wait(name: str) -> contextlib.AbstractContextManager[None]:
    """Return the range in which a started call waits for the other ranks, and queues its kernels."""
    return _range(f"wait:{name}", ()) if is_on() else _OFF


@contextlib.contextmanager
def _range(name: str, tensors: Sequence[Any]) -> Iterator[None]:
    handle = torch.autograd._record_function_with_args_enter(f"mpigpushare:{name}", *tensors)
    try:
        yield
    finally:
        torch.autograd._record_function_with_args_exit(handle)
