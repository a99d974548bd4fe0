"""Diffusion in a periodic box: each rank has a cube of it, and exchanges six faces with its neighbours at each step.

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
    grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(group.size, 3), periods=[True] * 3)
    box = np.random.default_rng(0).random([ranks * EDGE for ranks in grid.dims])
    own = tuple(slice(place * EDGE, (place + 1) * EDGE) for place in grid.coords)

    u = xp.zeros((EDGE + 2,) * 3)  # its outer layer is the halo
    inside = u[INSIDE, INSIDE, INSIDE]
    inside[...] = xp.asarray(box[own])

    # The faces are strided views. Both neighbours on an axis may be the same rank, even this one, hence the tags.
    sends, receives = [], []
    for axis in range(3):
        below, above = grid.Shift(axis, 1)
        up, down = 2 * axis, 2 * axis + 1
        sends += [(along(u, axis, -2), above, up), (along(u, axis, 1), below, down)]
        receives += [(along(u, axis, 0), below, up), (along(u, axis, -1), above, down)]

    with group.plan_exchange(sends, receives) as exchange:
        for _ in range(STEPS):
            exchange()  # ordered on the current stream, so the loop needs no synchronize
            inside[...] = sum((along(u, axis, side) for axis in range(3) for side in (BELOW, ABOVE)), inside) / 7

    for _ in range(STEPS):  # the whole box, in one process
        box = sum((np.roll(box, shift, axis) for axis in range(3) for shift in (1, -1)), box) / 7
    assert xp.allclose(inside, xp.asarray(box[own]), rtol=1e-12, atol=0)
    print(f"rank {group.rank}: {STEPS} steps are right")
