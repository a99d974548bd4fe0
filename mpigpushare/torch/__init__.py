"""Importing this registers the torch.distributed backend "mpigpushare"."""

import torch.distributed as dist

from . import hooks

hooks.check()

from . import barriers, completion, joining  # noqa: E402
from .process_group import NAME, ProcessGroup  # noqa: E402

__all__: list[str] = []

dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
hooks.blame_newer_release(NAME)
joining.amend_rendezvous()
barriers.amend_monitored_barrier(NAME)
completion.amend(NAME)
