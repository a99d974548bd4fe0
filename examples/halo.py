"""Diffusion on a ring: each rank reads its neighbours' edge cells straight from their memory.

    mpiexec -n 4 python examples/halo.py

It uses CuPy where there is a GPU, else NumPy.
"""

import numpy as np

import mpigpushare as mgs

CELLS, STEPS = 1024, 20

with mgs.Group() as group:
    if group.device:
        import cupy as xp

        group.device.use()
        wrap = xp.from_dlpack
    else:
        xp, wrap = np, np.asarray
    start = np.random.default_rng(0).random(group.size * CELLS)
    own = slice(group.rank * CELLS, (group.rank + 1) * CELLS)

    # Two rows: a step reads one and writes the other. Columns 0 and -1 are the halo.
    shared = group.empty((2, CELLS + 2), "float64")
    u = wrap(shared)
    u[0, 1:-1] = xp.asarray(start[own])
    table = group.share(shared)
    neighbours = (group.rank - 1) % group.size, (group.rank + 1) % group.size
    left, right = (wrap(table[rank]) for rank in neighbours)

    for step in range(STEPS):
        old, new = step % 2, 1 - step % 2
        # A notify says both "my old row is written" and "I have read the row that you will overwrite".
        for rank in neighbours:
            group.notify(rank)
        for rank in neighbours:
            group.wait(rank)
        u[old, 0], u[old, -1] = left[old, -2], right[old, 1]
        u[new, 1:-1] = (u[old, :-2] + u[old, 1:-1] + u[old, 2:]) / 3

    expected = start
    for _ in range(STEPS):
        expected = (np.roll(expected, 1) + expected + np.roll(expected, -1)) / 3
    assert xp.allclose(u[STEPS % 2, 1:-1], xp.asarray(expected[own]), rtol=1e-12, atol=0)
    print(f"rank {group.rank}: {STEPS} steps are right")
