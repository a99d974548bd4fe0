"""The ways to complete a call that NCCL has without a word to its Work, since its calls are kernels on the GPU."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import futures, hooks
from .device_backend import DeviceBackend, backends
from .forms import Tensor
from .work import Work


class _Thread(threading.local):
    """The call of batch_isend_irecv that the thread is in."""

    def __init__(self) -> None:
        self.batch: tuple[DeviceBackend, Work] | None = None
        self.missing = 0


_thread = _Thread()


def amend(backend_name: str) -> None:
    """Have a synchronize of the whole GPU complete all calls, and a wait for one message of a batch the whole batch."""
    hooks.wrap(hooks.C10D, "_check_p2p_op_list", functools.partial(_begin_batch, backend_name))
    if torch.backends.cuda.is_built():
        hooks.wrap("torch._C", "_cuda_synchronize", _synchronize)
        hooks.wrap("torch._C", "_accelerator_synchronizeDevice", _synchronize)


def message(backend: DeviceBackend, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
    """Start a message. Those of a batch share a Work; but with CPU tensors each ends alone, as it does with gloo."""
    if _thread.missing and backend.ordinal is not None:
        _, work = _thread.batch = _thread.batch or (backend, backend.for_messages("batch", True))
        backend.add_message(work, name, tensor, peer, tag)
    else:
        work = backend.message(name, tensor, peer, tag)
    _thread.missing -= 1
    if _thread.missing <= 0:
        end_batch()
    return work


def end_batch() -> None:
    batch, _thread.batch, _thread.missing = _thread.batch, None, 0
    if batch and batch[1].requests:
        backend, work = batch
        backend.keep(work)


def complete_all(ordinal: int) -> None:
    """Put every call on a GPU on the current stream."""
    for backend in backends.copy():
        if backend.ordinal == ordinal:
            for work in backend.open.copy():
                work.finish()


def _begin_batch(backend_name: str, check: Callable[[Sequence[Any]], None], operations: Sequence[Any]) -> None:
    """Only a batch whose messages will all come here is counted. Else later ones would take their places."""
    check(operations)
    group = operations[0].group
    end_batch()
    if isinstance(group, dist.ProcessGroup) and group.name() == backend_name:
        _thread.missing = len(operations)


def _synchronize(stock: Callable[..., None], *device: Any) -> None:
    if any(backend.open for backend in backends.copy()) and not futures.thread.is_in_callback:
        complete_all(device[0] if device else torch.cuda.current_device())
    stock(*device)
