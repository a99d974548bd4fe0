"""The steps of real programs that are timed, and who takes part in each. workloads.py has their code."""

from typing import NamedTuple

from .cases import KIB, MIB

OURS = "mpigpushare"
ARRAYS = 64  # in a list
RESULTS = 1000  # that are kept
RESULT_BYTES = 256 * KIB
GROUP_BYTES = 4 * KIB  # of a second Group's allreduce

_PEERS = ("staged", "mpi", "nccl")
_LARGEST_STAGED = 16 * MIB


class Step(NamedTuple):
    title: str
    peers: tuple[str, ...] = ()
    size: int | None = None  # if it has only one


STEPS = {
    "compute": Step("no communication"),
    "repeated": Step("the same allreduce, in a kept array", _PEERS),
    "new-length": Step("a new length each time", _PEERS),
    "temporary": Step("a temporary, in place", _PEERS),
    "allocator": Step("the same with `cupy_allocator`"),
    "new-result": Step("a temporary, with a new result"),
    "same-counts": Step("`alltoallv`, the same counts", _PEERS),
    "new-counts": Step("`alltoallv`, new counts each time", _PEERS),
    "list": Step(f"{ARRAYS} arrays in one call", ("nccl",)),
    "one-array": Step("one array of their size"),
    "list-plan": Step(f"{ARRAYS} arrays in one plan"),
    "one-array-plan": Step("one array of their size, in a plan"),
    "dropped-results": Step("a result that is dropped", size=RESULT_BYTES),
    "kept-results": Step(f"{RESULTS:,} results, all kept", size=RESULT_BYTES),
    "second-group": Step("a second Group, an allreduce and `close()`", size=GROUP_BYTES),
}


def schedule(name: str, steps: list[str], sizes: list[int], *, time_sliced: bool) -> list[tuple[str, int]]:
    """Return the steps and sizes that a contender is timed on, with those of one size together."""
    if name != OURS:
        steps = [step for step in steps if name in STEPS[step].peers]
    if name == "nccl" and time_sliced:  # its kernels wait for each other: every step is the same milliseconds
        steps = [step for step in steps if step == "repeated"]
    if name == "staged":  # a larger one takes a third of a second a call
        sizes = [size for size in sizes if size <= _LARGEST_STAGED]
    pairs = [(step, size) for size in sizes for step in steps if not STEPS[step].size]
    return pairs + [(step, size) for step in steps if (size := STEPS[step].size)]
