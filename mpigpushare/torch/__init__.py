"""Importing this registers the torch.distributed backend "mpigpushare"."""

import torch.distributed as dist

from . import barriers, joining
from .process_group import NAME, ProcessGroup

__all__: list[str] = []

dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
joining.amend_rendezvous()
barriers.amend_monitored_barrier(NAME)
