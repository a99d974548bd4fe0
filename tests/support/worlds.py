"""The worlds in which tests/mpi runs.

python -m tests.support.worlds WORLD [PYTEST ARGUMENTS]
"""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tests.simnode import Node

from . import jobs

VARIABLE = "TEST_WORLD"
_MOST_GPUS = 64
_COLLECTIVES = "tests/mpi/test_collectives.py"


class World(NamedTuple):
    name: str
    size: int
    node: Node | str | None = None
    placement: Sequence[int] = ()  # each rank's GPU, by its index on the node
    visible: Sequence[str] | None = None
    hosts: Sequence[int] | None = None
    mps: bool = False
    torch: bool = False  # importing it takes seconds
    tests: str = "tests/mpi"  # what runs if the arguments name no file
    quick: bool = True  # whether it takes part in a quick run

    @property
    def real(self):
        return self.node is jobs.REAL

    @property
    def simulated(self):
        return isinstance(self.node, Node)

    @property
    def nodes(self):
        return len(self.hosts or [self.size])

    @property
    def gpus(self):
        """The number of GPUs in use on the first node."""
        return len(set(self.placement[: self.hosts[0] if self.hosts else None]))

    def ordinal(self, rank):
        gpu = self.placement[rank]
        return self.visible[rank].split(",").index(str(gpu)) if self.visible else gpu

    def host_kits(self):
        return ["numpy", *["torch_cpu"] * (self.torch and not self.real and _installed("torch"))]

    def gpu_kits(self):
        if self.real:
            return [name for name in ("cupy", "torch") if _installed(name)]
        return ["cupy"] * self.simulated

    def start(self, arguments, **options):
        command = ["-m", "pytest", "--with-mpi", "-q", "-p", "no:cacheprovider", "-o", f"testpaths={self.tests}"]
        visible, env = self.visible, {VARIABLE: self.name}
        if self.real:
            env |= jobs.showing(range(max(self.placement) + 1))
            visible = visible and [jobs.showing(own.split(","))["CUDA_VISIBLE_DEVICES"] for own in visible]
        return jobs.start(
            *command,
            "--color=no",
            *arguments,
            ranks=self.size,
            node=self.node,
            visible=visible,
            hosts=self.hosts,
            env=env,
            wrapper=[jobs.ROOT / "launch/with-mps.sh"] * (self.real and self.mps),
            quiet=True,
            **options,
        )


@functools.cache
def _installed(name):
    return importlib.util.find_spec(name) is not None


WITHOUT_GPU = (
    World("host-1", 1),
    World("host-2", 2, torch=True),
    World("host-3", 3),
    World("host-5", 5, quick=False),
    World("alone-1", 1, Node(), (0,)),
    World("sliced-3", 3, Node(), (0, 0, 0)),
    World("sliced-5", 5, Node(), (0,) * 5, tests=_COLLECTIVES, quick=False),
    World("mps-2", 2, Node(mps=True, queues=1), (0, 0), mps=True),
    World("spread-4", 4, Node(gpus=4), (0, 1, 2, 3)),
    World("uneven-3", 3, Node(gpus=2, atomics=False), (0, 0, 1), visible=("0,1", "1,0", "1")),
    World("nodes-3", 3, Node(gpus=2), (0, 1, 0), hosts=(2, 1)),
)
_ON_FIRST_GPU = (
    *(World(f"real-{size}", size, jobs.REAL, (0,) * size, quick=size == 2) for size in (1, 2, 3, 4, 8)),
    World("real-5", 5, jobs.REAL, (0,) * 5, tests=_COLLECTIVES, quick=False),
    *(World(f"real-mps-{size}", size, jobs.REAL, (0,) * size, mps=True) for size in (2, 4)),
    World("real-nodes-3", 3, jobs.REAL, (0, 0, 0), hosts=(2, 1)),
)


def on_gpus(count):
    """Return the worlds of a machine with so many real GPUs. A name means the same world on every machine."""
    if count < 2:
        return _ON_FIRST_GPU
    each, pairs = tuple(range(count)), tuple(rank // 2 for rank in range(2 * min(count, 4)))
    return (
        *_ON_FIRST_GPU,
        World(f"real-spread-{count}", count, jobs.REAL, each),
        World(f"real-hidden-{count}", count, jobs.REAL, each, visible=tuple(map(str, each))),
        World("real-reordered-2", 2, jobs.REAL, (1, 0), visible=("0,1", "1,0")),  # many tests take at most 4 ranks
        World(f"real-shared-{len(pairs)}", len(pairs), jobs.REAL, pairs),
        World("real-shared-mps-4", 4, jobs.REAL, pairs[:4], mps=True, quick=False),
    )


BY_NAME = {world.name: world for count in range(1, _MOST_GPUS + 1) for world in WITHOUT_GPU + on_gpus(count)}


def table(gpu, quick):
    """Return the worlds of a run."""
    return [world for world in (on_gpus(len(jobs.real_gpus())) if gpu else WITHOUT_GPU) if world.quick or not quick]


def main(name="", *arguments):
    if name not in [world.name for world in WITHOUT_GPU]:
        names = [world.name for gpu in (False, True) for world in table(gpu, quick=False)]
        if name not in names:
            return f"{__doc__}\nWORLD is one of: {' '.join(names)}"
    with BY_NAME[name].start(arguments, capture=False) as job:
        return job.wait(1800).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
