"""Nonlinear diffusion on a ring, in JAX: the whole run is one jitted function, and is differentiated through its halos.

    mpiexec -n 4 python examples/jax_stencil.py

It runs on the GPU if JAX can use one, else on the CPU.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np

import mpigpushare as mgs

CELLS, STEPS = 64, 20
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ranks may share a GPU


def energy_after(u, with_halo):
    """Return the energy of these cells at the end of the run."""

    def step(u, _):
        flux = jnp.diff(with_halo(u) ** 2)
        return u + 0.1 * jnp.diff(flux), None

    return (jax.lax.scan(step, u, length=STEPS)[0] ** 2).sum()


with mgs.Group() as group:
    if group.device:
        jax.config.update("jax_cuda_visible_devices", str(group.device.ordinal))
    left, right = (group.rank - 1) % group.size, (group.rank + 1) % group.size

    def with_halo(u):
        # The arrays to receive into are only templates. Both neighbours may be the same rank, hence the tags.
        first, last = u[:1], u[-1:]
        below, above = group.exchange([(last, right, 0), (first, left, 1)], [(last, left, 0), (first, right, 1)])
        return jnp.concatenate([below, u, above])

    @jax.jit
    def run(u):
        # The gradient is that of the sum of all ranks' energies.
        energy, gradient = jax.value_and_grad(energy_after)(u, with_halo)
        return group.allreduce(energy), gradient

    ring = np.random.default_rng(0).random((group.size, CELLS), np.float32)
    energy, gradient = run(ring[group.rank])

    # The whole ring, in one process.
    expected = jax.value_and_grad(energy_after)(ring.ravel(), lambda u: jnp.pad(u, 1, "wrap"))
    assert np.allclose(energy, expected[0], rtol=1e-4)
    assert np.allclose(gradient, expected[1].reshape(ring.shape)[group.rank], rtol=1e-4)
    print(f"rank {group.rank}: the gradient of {STEPS} steps is right")
