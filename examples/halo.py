"""Diffusion in a box with cold walls: each rank has a cube of it, and exchanges faces with its neighbours at each step.

    mpiexec -n 4 python examples/halo.py

It uses CuPy where there is a GPU, else NumPy.
"""

import numpy as np
from mpi4py import MPI

import mpigpushare as mgs

EDGE, STEPS = 32, 20
INSIDE, BELOW, ABOVE = slice(1, -1), slice(None, -2), slice(2, None)


def along(u, axis, index):
    """Return a view of u that has this index along one axis, and leaves out the halo along the others."""
    return u[tuple(index if each == axis else INSIDE for each in range(3))]


with mgs.Group() as group:
    if group.device:
        import cupy as xp

        group.device.use()
    else:
        xp = np
    grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(group.size, 3), periods=[False] * 3)
    box = np.random.default_rng(0).random([ranks * EDGE for ranks in grid.dims])
    own = tuple(slice(place * EDGE, (place + 1) * EDGE) for place in grid.coords)

    u = xp.zeros((EDGE + 2,) * 3)  # its outer layer is the halo, which stays zero at a wall
    inside = u[INSIDE, INSIDE, INSIDE]
    inside[...] = xp.asarray(box[own])

    # The faces are strided views. Beyond a wall the neighbour is MPI.PROC_NULL, and nothing moves.
    sends, receives = [], []
    for axis in range(3):
        below, above = grid.Shift(axis, 1)
        sends += [(along(u, axis, -2), above), (along(u, axis, 1), below)]
        receives += [(along(u, axis, 0), below), (along(u, axis, -1), above)]

    with group.plan_exchange(sends, receives) as exchange:
        for _ in range(STEPS):
            exchange()  # ordered on the current stream, so the loop needs no synchronize
            inside[...] = sum((along(u, axis, side) for axis in range(3) for side in (BELOW, ABOVE)), inside) / 7

    for _ in range(STEPS):  # the whole box, in one process
        walled = np.pad(box, 1)
        box = sum((along(walled, axis, side) for axis in range(3) for side in (BELOW, ABOVE)), box) / 7
    assert xp.allclose(inside, xp.asarray(box[own]), rtol=1e-12, atol=0)
    print(f"rank {group.rank}: {STEPS} steps are right")
