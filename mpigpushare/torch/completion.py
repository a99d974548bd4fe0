"""The ways to complete a call that NCCL has without a word to its Work, since its calls are kernels on the GPU."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import hooks
from .channel import Channel, channels
from .work import Work


class _Thread(threading.local):
    """The call of batch_isend_irecv that the thread is in."""

    def __init__(self) -> None:
        self.batch: list[Work] = []
        self.missing = 0


_thread = _Thread()


def amend(backend: str) -> None:
    """Have a synchronize of the whole GPU complete all calls, and a wait for one message of a batch the whole batch."""
    hooks.wrap(hooks.C10D, "_check_p2p_op_list", functools.partial(_begin_batch, backend))
    if torch.backends.cuda.is_built():
        hooks.wrap("torch._C", "_cuda_synchronize", _synchronize)
        hooks.wrap("torch._C", "_accelerator_synchronizeDevice", _synchronize)


def note_message(work: Work, channel: Channel) -> Work:
    """With CPU tensors each message of a batch ends alone, as it does with gloo."""
    if _thread.missing:
        _thread.missing -= 1
        if channel.ordinal is not None:
            _thread.batch.append(work)
            work.batch = _thread.batch
        if not _thread.missing:
            end_batch()
    return work


def end_batch() -> None:
    _thread.batch, _thread.missing = [], 0


def complete_all(ordinal: int) -> None:
    """Put every call on a GPU on its stream. A callback's later calls cannot be made before it has returned."""
    on_gpu = [channel for channel in channels.copy() if channel.ordinal == ordinal]
    is_in_callback = any(channel.agenda.is_in_step() for channel in channels.copy())
    for channel in on_gpu:
        if not is_in_callback:
            channel.agenda.catch_up(channel.may_block)
    for channel in on_gpu:
        for work in channel.open.copy():
            work.finish_unasked()


def _begin_batch(backend: str, check: Callable[[Sequence[Any]], None], operations: Sequence[Any]) -> None:
    """Only a batch whose messages will all come here is counted. Else later ones would take their places."""
    check(operations)
    group = operations[0].group
    end_batch()
    if isinstance(group, dist.ProcessGroup) and group.name() == backend:
        _thread.missing = len(operations)


def _synchronize(stock: Callable[..., None], *device: Any) -> None:
    if any(channel.open or channel.agenda.unfinished for channel in channels.copy()):
        complete_all(device[0] if device else torch.cuda.current_device())
    stock(*device)
