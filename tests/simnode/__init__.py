"""A simulated node of GPUs behind the real cuda.bindings; see docs/testing.md."""

from .config import Node

__all__ = ["Node"]
