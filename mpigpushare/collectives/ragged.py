"""The first step of allgatherv and alltoallv, in which the ranks learn each other's lengths."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from ..arrays.frameworks import LIBRARIES
from . import operands
from .calls import Description
from .cluster import Cluster
from .engine import Engine
from .operands import Arguments

Counts = tuple[tuple[int, ...], ...]


def lengths(engine: Engine | Cluster, x: Any) -> Counts:
    return (_gather(engine, "allgatherv", x, lambda rows: rows),)


def matrix(engine: Engine | Cluster, x: Any, counts: Iterable[int]) -> Counts:
    size = engine.membership.world.size

    def check(rows: int) -> tuple[int, ...]:
        own = tuple(map(operator.index, counts))
        if len(own) != size or min(own) < 0 or sum(own) != rows:
            raise ValueError(f"counts must be {size} numbers, none negative, that add up to x's {rows} rows, not {own}")
        return own

    return _gather(engine, "alltoallv", x, check)


def _gather(engine: Engine | Cluster, name: str, x: Any, share: Callable[[int], object]) -> tuple[Any, ...]:
    def describe() -> Description:
        view = LIBRARIES[type(x)].read(x, 0)
        return Description(
            operands.call_of(engine.membership, Arguments(name, x, None), view), extra=share(view.shape[0])
        )

    with engine.session():
        return tuple(each.extra for each in engine.meet_again(describe))
