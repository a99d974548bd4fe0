"""A step of a particle code: each rank has a slab of a periodic line, and particles that leave it go to its owner.

A particle is a row of four arrays. Every step starts from the same particles, so that its result can be checked.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from mpigpushare.cli.bench.reference import Array, Stretch
from mpigpushare.cli.bench.rig import UnavailableError
from mpigpushare.cli.bench.workloads import FLOAT, Setting, Workload

_SPEED = 0.05  # in slabs a step, at which about one particle in 25 leaves

#: Takes the arrays of the particles that leave, sorted by rank, and how many go to each. Returns those that arrive.
Migration = Callable[[list[Any], Array], list[Any]]


def in_one_call(setting: Setting) -> Workload:
    if not hasattr(setting.contender, "gatherv"):
        raise UnavailableError("this release takes no lists in alltoallv")
    return _step(setting, setting.contender.alltoallv)


def by_hand(setting: Setting) -> Workload:
    """Tell the counts once, and copy each array to the host and back around mpi4py's Alltoallv."""
    comm, cupy = MPI.COMM_WORLD, setting.module

    def migrate(leaving: list[Any], counts: Array) -> list[Any]:
        arrived, incoming = [], np.empty_like(counts)
        comm.Alltoall(counts, incoming)
        for array in leaving:
            room = np.empty((incoming.sum(), *array.shape[1:]), array.dtype)
            width = int(np.prod(array.shape[1:]))
            comm.Alltoallv([array.get(), counts * width], [room, incoming * width])
            arrived.append(cupy.asarray(room))
        return arrived

    return _step(setting, migrate)


def _particles(rank: int, count: int) -> tuple[Array, Array, Array]:
    """Return a rank's positions, velocities and identities."""
    rng = np.random.default_rng(rank)
    return rank + rng.random(count), rng.normal(0, _SPEED, (count, 3)), np.arange(rank * count, (rank + 1) * count)


def _step(setting: Setting, migrate: Migration) -> Workload:
    cupy, rank, ranks, count = setting.module, setting.rig.rank, setting.case.ranks, setting.case.count
    start, velocity, identity = map(cupy.asarray, _particles(rank, count))
    mass = setting.empty(count)

    def step() -> list[Any]:
        position = (start + velocity[:, 0]) % ranks
        owner = position.astype("i4")
        staying, leaving = cupy.flatnonzero(owner == rank), cupy.flatnonzero(owner != rank)
        leaving = leaving[cupy.argsort(owner[leaving], kind="stable")]
        counts = np.bincount(owner[leaving].get(), minlength=ranks)
        arrays = position, velocity, identity, mass
        arrived = migrate([array[leaving] for array in arrays], counts)
        return [cupy.concatenate([array[staying], new]) for array, new in zip(arrays, arrived, strict=True)]

    def weigh() -> None:
        setting.multiply(setting.x, 2, out=mass)

    def expected(result: list[Any], inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        parts = []
        for sender in rank, *(other for other in range(ranks) if other != rank):
            before, *others = _particles(sender, count)
            position = (before + others[0][:, 0]) % ranks
            is_here = position.astype("i4") == rank
            parts.append([array[is_here] for array in (position, *others, np.resize(inputs[sender], count))])
        for array, columns in zip(result, zip(*parts, strict=True), strict=True):
            words = np.concatenate(columns).reshape(-1).view(FLOAT)
            yield from setting.picked(array, words, np.arange(len(words)))

    return Workload(step, expected, before_check=weigh)
