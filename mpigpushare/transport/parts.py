"""What a transport is given, and what it returns."""

from collections.abc import Sequence
from typing import NamedTuple

from ..arrays.view import View
from ..cuda import steps
from ..cuda.steps import Step


class Part(NamedTuple):
    """One x and its out. A call has one part, or one for each array of a list. Pairs are of X and OUT."""

    nbytes: int  # of x, or in a ragged call of one row
    views: tuple[View | None, View | None]  # this rank's; None where it reads or writes nothing
    accesses: tuple[Sequence[int], Sequence[int]]  # every rank's
    offsets: tuple[Sequence[int], Sequence[int]]  # every rank's, in its registration


class Program(NamedTuple):
    """One rank's work in a call."""

    run: Step
    route: str  # for the statistics
    weight: int = 1  # a measure of the memory that it takes to keep


NOTHING = Program(steps.chain([]), "nothing to move")
