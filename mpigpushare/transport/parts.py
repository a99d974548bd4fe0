"""What a transport is given, and what it returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..algorithms.moves import Counts
from ..algorithms.tasks import Offsets
from ..arrays.view import View
from ..cuda import steps
from ..cuda.steps import Step

#: The bytes of x, or in a ragged call of one row; and those of this rank's x and out.
Extent = tuple[int, int, int]


class Part(NamedTuple):
    """One x and its out. A call has one part, or one for each array of a list. Pairs are of X and OUT."""

    nbytes: int  # of x, or in a ragged call of one row
    views: tuple[View | None, View | None]  # this rank's; None where it reads or writes nothing
    accesses: tuple[Sequence[int], Sequence[int]]  # every rank's
    offsets: tuple[Sequence[int], Sequence[int]]  # every rank's: in its registration, or else its address


class Program(NamedTuple):
    """One rank's work in a call."""

    run: Step
    route: str  # for the statistics
    weight: int = 1  # a measure of the memory that it takes to keep
    early: Step | None = None  # its beginning, which a repeated call may queue while the nodes agree


class Launcher(NamedTuple):
    """One rank's work in any call of one round that has the same kind and accesses, and a similar size."""

    #: Takes the call's offsets, extent and counts, and whether the step will be repeated.
    bind: Callable[[Offsets, Extent, Counts | None, bool], Step]
    route: str


NOTHING = Program(steps.chain([]), "nothing to move")
