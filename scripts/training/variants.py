"""Changes to PyTorch for the length of one case."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPCommContext


class _StagedReceive(dist.Work):
    def __init__(self, work: dist.Work, host: torch.Tensor, tensor: torch.Tensor) -> None:
        super().__init__()
        self._pending = [(work, host, tensor)]

    def wait(self, timeout: object = None) -> bool:
        while self._pending:
            work, host, tensor = self._pending.pop()
            work.wait()
            tensor.detach().copy_(host)
        return True


@contextlib.contextmanager
def staged() -> Iterator[None]:
    """Send each message of the default process group as a copy in host memory."""
    kind = type(dist.group.WORLD)
    plain_send, plain_recv = kind.send, kind.recv

    def send(group: dist.ProcessGroup, tensors: list[torch.Tensor], *arguments: int) -> dist.Work:
        return plain_send(group, [tensor.detach().to("cpu", copy=True) for tensor in tensors], *arguments)

    def recv(group: dist.ProcessGroup, tensors: list[torch.Tensor], *arguments: int) -> dist.Work:
        (tensor,) = tensors
        host = torch.empty_like(tensor, device="cpu")
        return _StagedReceive(plain_recv(group, [host], *arguments), host, tensor)

    with mock.patch.multiple(kind, send=send, recv=recv):
        yield


@contextlib.contextmanager
def one_stream() -> Iterator[None]:
    """Make FSDP2 use the current stream in place of its four side streams."""
    plain = FSDPCommContext.lazy_init

    def lazy_init(context: FSDPCommContext, device: torch.device) -> None:
        plain(context, device)
        for name in ("all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce"):
            setattr(context, f"{name}_stream", context.device_handle.current_stream())

    with mock.patch.object(FSDPCommContext, "lazy_init", lazy_init):
        yield


VARIANTS: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
    "": contextlib.nullcontext,
    "staged": staged,
    "one-stream": one_stream,
}
