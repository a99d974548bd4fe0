"""JAX refuses to donate an array that is still exported, and then writes over one that it has donated."""

import importlib.util

import pytest

from tests.simnode import Node
from tests.support import jobs, kits

RUN = ("-m", "mpigpushare", "run")


def calls(group, comm, out):
    """Each returns the values of all ranks' x, which are equal."""
    other = 1 - group.rank

    def by_request(x):
        requests = group.isend(x, other), group.irecv(out, other)
        calls.requests = requests  # as a program may keep them
        return [request.wait() for request in requests][1]

    def by_test(x):
        calls.requests = request = group.isend(x, other)
        group.recv(out, other)
        while not request.test():
            pass
        return out

    return [
        lambda x: group.allreduce(x, out=out, op="max"),
        lambda x: group.allreduce([x], out=[out], op="max")[0],
        lambda x: group.start("allreduce", x, out, op="max").wait(),
        lambda x: group.sendrecv(x, other, source=other, out=out),
        by_request,
        by_test,
        lambda x: (comm.Allreduce(x, out, comm_max()), out)[1],
        lambda x: (comm.Sendrecv(x, other, 0, out), out)[1],
    ]


def comm_max():
    from mpi4py import MPI

    return MPI.MAX


def with_a_stand_in():
    import gc
    import weakref

    import cupy
    import numpy as np
    from mpi4py import MPI

    import mpigpushare as mgs

    class Array:
        __module__ = "jaxlib"

        def __init__(self, value):
            self.array, self.exports = cupy.full(1 << 20, value, "f4"), weakref.WeakSet()
            self.__dlpack_device__ = self.array.__dlpack_device__

        def __dlpack__(self, **options):
            self.exports.add(export := Export(self.array))
            return mgs.arrays.dlpack.write(mgs.arrays.dlpack.read(self.array, 0), export, (2, 0), None)

    class Export:
        def __init__(self, array):
            self.array = array

    gc.disable()
    kit, donating = kits.by_name("cupy"), cupy.cuda.Stream(non_blocking=True)
    with mgs.Group(timeout=30) as group:
        for value, call in enumerate(calls(group, MPI.COMM_WORLD, cupy.zeros(1 << 20, "f4")), 1):
            x = Array(value)
            kit.synchronize()
            kit.delay(0.03)
            result = call(x)
            assert not x.exports, value
            with donating:
                x.array.fill(-1)
            assert np.all(result.get() == value)
            donating.synchronize()


@pytest.mark.simulated
def test_no_export_outlasts_its_call():
    jobs.run(*RUN, "-c", f"from {__name__} import *; with_a_stand_in()", ranks=2, node=Node()).check()


def with_jax():
    import cupy
    from mpi4py import MPI

    import mpigpushare as mgs

    with mgs.Group(timeout=30) as group:
        jax, kit = kits.jax_for(group.device), kits.by_name("cupy")
        spoil = jax.jit(lambda x: -x, donate_argnums=0)
        for value, call in enumerate(calls(group, MPI.COMM_WORLD, cupy.zeros(1 << 20, "f4")), 1):
            x = jax.numpy.full(1 << 20, value, "float32")
            kit.delay(0.03)
            result = call(x)
            assert float(spoil(x)[-1]) == -value and x.is_deleted()
            assert bool((result == value).all())
        x, kept = jax.numpy.ones(1 << 20), []
        for _ in range(12):  # results are donated too
            kept.append(spoil(group.allreduce(x, op="max")))
            x = x + 1
        assert [float(each.min()) for each in kept] == [float(each.max()) for each in kept] == list(range(-1, -13, -1))


@pytest.mark.real
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_x_can_be_donated_after_any_call():
    jobs.run(*RUN, "-c", f"from {__name__} import *; with_jax()", ranks=2, node=jobs.REAL).check()
