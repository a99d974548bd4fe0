"""The steps of real programs that are timed, and who takes part in each. The *workloads.py files have their code."""

from typing import NamedTuple

from .cases import KIB, MIB

OURS = "mpigpushare"
ARRAYS = 64  # in a list
RESULTS = 1000  # that are kept
RESULT_BYTES = 256 * KIB
GROUP_BYTES = 4 * KIB  # of the first allreduce on a second Group or communicator
CUBE_BYTES = 256**3 * 4

_PEERS = ("staged", "mpi", "nccl")
_LARGEST_STAGED = 16 * MIB  # a larger one takes a third of a second a call
_LARGEST_MPI_TRANSPOSE = 256 * KIB  # and so does this, row by row


class ProgramStep(NamedTuple):
    title: str
    peers: tuple[str, ...] = ()
    size: int | None = None  # if it has only one
    like: str | None = None  # the step whose peers' figures serve for this one too
    comm: bool = False  # whether mpigpushare is called through `Comm`
    direct: bool = False  # and whether that has `direct=True`


_COLLECTIVES = {
    "compute": ProgramStep("no communication"),
    "repeated": ProgramStep("the same allreduce, in a kept array", (*_PEERS, "two-level")),
    "new-length": ProgramStep("a new length each time", _PEERS),
    "temporary": ProgramStep("a temporary, in place", _PEERS),
    "allocator": ProgramStep("the same with `cupy_allocator`"),
    "new-result": ProgramStep("a temporary, with a new result"),
    "same-counts": ProgramStep("`alltoallv`, the same counts", _PEERS),
    "new-counts": ProgramStep("`alltoallv`, new counts each time", _PEERS),
    "list": ProgramStep(f"{ARRAYS} arrays in one call", ("nccl",)),
    "one-array": ProgramStep("one array of their size"),
    "list-plan": ProgramStep(f"{ARRAYS} arrays in one plan"),
    "one-array-plan": ProgramStep("one array of their size, in a plan"),
    "dropped-results": ProgramStep("a result that is dropped", size=RESULT_BYTES),
    "kept-results": ProgramStep(f"{RESULTS:,} results, all kept", size=RESULT_BYTES),
    "second-group": ProgramStep("a second Group, an allreduce and `close()`", size=GROUP_BYTES),
}
_MESSAGES = {
    "halo": ProgramStep("a halo by `exchange`, in kept arrays", _PEERS),
    "halo-temporary": ProgramStep("a halo by `exchange`, in temporaries", _PEERS),
    "halo-requests": ProgramStep("a halo by `isend` and `irecv`", like="halo"),
    "halo-plan": ProgramStep("a halo by `plan_exchange`", like="halo"),
    "halo-table": ProgramStep("a halo by a table, `notify` and `wait`", like="halo"),
    "faces": ProgramStep("six strided faces of a cube, by `exchange`", size=CUBE_BYTES),
    "flat-faces": ProgramStep("six contiguous ones, by `exchange`", size=CUBE_BYTES),
    "faces-plan": ProgramStep("six strided faces of a cube, in a plan", size=CUBE_BYTES),
    "flat-faces-plan": ProgramStep("six contiguous ones, in a plan", size=CUBE_BYTES),
    "started": ProgramStep("an allreduce by `start` and `wait`"),
}
_COMM = {
    "comm-halo": ProgramStep("a halo by `Isend` and `Irecv`", like="halo", comm=True),
    "direct-halo": ProgramStep("a halo by `Isend` and `Irecv` with `direct`", like="halo", comm=True, direct=True),
    "direct-allreduce": ProgramStep("`Allreduce` with `direct`", comm=True, direct=True),
    "direct-iallreduce": ProgramStep("`Iallreduce` and `Wait` with `direct`", comm=True, direct=True),
    "transpose": ProgramStep("a transpose by `group.alltoall`"),
    "comm-transpose": ProgramStep("a transpose by `Alltoallw`", ("mpi",), comm=True),
    "mpi-split": ProgramStep("MPI's own `Split`", size=GROUP_BYTES),
    "comm-split": ProgramStep("`Split` and a first `Allreduce`", size=GROUP_BYTES, comm=True),
}
STEPS = {**_COLLECTIVES, **_MESSAGES, **_COMM}
#: Names for several steps. `messages` also has two to compare with.
SETS = {"collectives": [*_COLLECTIVES], "messages": ["compute", *_MESSAGES, "repeated"], "comm": [*_COMM]}


def described(name: str) -> ProgramStep:
    """Return a step of a saved run, which another version may have timed and this one does not."""
    return STEPS.get(name, ProgramStep(name))


def of_peers(step: str) -> str:
    """Return the step on which peers are timed, to be compared with this one."""
    return described(step).like or step


def schedule(name: str, steps: list[str], sizes: list[int], *, time_sliced: bool) -> list[tuple[str, int]]:
    """Return the steps and sizes that a contender is timed on, with those of one size together."""
    if name != OURS:
        steps = [step for step in dict.fromkeys(map(of_peers, steps)) if name in STEPS[step].peers]
    if name == "nccl" and time_sliced:  # its kernels wait for each other: every step is the same milliseconds
        steps = [step for step in steps if step == "repeated"]
    pairs = [(step, size) for size in sizes for step in steps if not (STEPS[step].size or _is_slow(name, step, size))]
    return pairs + [(step, size) for step in steps if (size := STEPS[step].size)]


def _is_slow(name: str, step: str, size: int) -> bool:
    if name == "mpi" and step == "comm-transpose":
        return size > _LARGEST_MPI_TRANSPOSE
    return name == "staged" and size > _LARGEST_STAGED
