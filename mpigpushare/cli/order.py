"""A sum whose bits depend on the order of addition, and what the documented order gives."""

import collections
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ..group import Group


def addend(rank: int, count: int) -> np.ndarray[Any, Any]:
    """Return a rank's values."""
    return np.random.default_rng(rank).random(count, np.float32)


def total(group: "Group", count: int) -> np.ndarray[Any, Any]:
    """Add up each node's addends in rank order, and then the nodes' sums in the order of their first ranks."""
    nodes = collections.defaultdict(list)
    for rank, member in enumerate(group._membership.members):
        nodes[member.node].append(rank)
    sums = (functools.reduce(np.add, (addend(rank, count) for rank in ranks)) for ranks in nodes.values())
    return functools.reduce(np.add, sums)
