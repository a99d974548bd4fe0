"""The benchmark's cases, and what is recorded of them."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

NONE, OURS, PEERS = "none", "mpigpushare", ("gloo", "nccl")


class Case(NamedTuple):
    parallelism: str
    backend: str
    variant: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, self))

    @property
    def warm_up(self) -> int:
        """The steps that are not counted. DDP lays out its buckets anew in the second; a peer's steps are long."""
        return 2 if self.backend in PEERS else 5


class Step(NamedTuple):
    """One rank's step, on a clock that all ranks share. At `issued` Python had returned from it."""

    start: float
    issued: float
    end: float
    allocations: int
    loss: float


class Result(TypedDict):
    case: str
    ms: list[float]
    issue_ms: list[float]
    allocations: list[int]
    losses: list[float]
    failure: NotRequired[str]


class Run(TypedDict):
    placement: str
    description: str
    results: list[Result]


def result(case: Case, steps: Sequence[Sequence[Step]]) -> Result:
    """Merge the ranks' records. A step lasts from the first rank's start to the last rank's end."""
    counted = steps[case.warm_up :]
    starts = [min(each.start for each in ranks) for ranks in counted]
    return Result(
        case=str(case),
        ms=[1e3 * (max(each.end for each in ranks) - start) for ranks, start in zip(counted, starts, strict=True)],
        issue_ms=[1e3 * max(each.issued - each.start for each in ranks) for ranks in counted],
        allocations=[sum(each.allocations for each in ranks) for ranks in counted],
        losses=[statistics.mean(each.loss for each in ranks) for ranks in steps],
    )
