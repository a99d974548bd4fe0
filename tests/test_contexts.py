"""Programs that make, keep or destroy CUDA contexts themselves."""

import contextlib
import itertools
import sys
import types

import pytest

from tests.simnode import Node
from tests.support import jobs, own_context
from tests.support.own_context import Array

pytestmark = pytest.mark.quick(1)
RUN = ("-m", "mpigpushare", "run")


def cases(context):
    """Give an x, an out, and a context in which to make a call on them."""
    from mpigpushare.cuda import driver

    side = int(driver.call("cuStreamCreate", 1))
    for length, stream, is_current in itertools.product((1000, 1 << 19), (0, side), (True, False)):
        x, out = (Array(context, length, stream) for _ in range(2))
        yield x, out, contextlib.nullcontext if is_current else own_context.popped


def through_a_group(simulated):
    import mpigpushare as mgs
    from mpigpushare.cuda import driver

    context = own_context.create()
    with mgs.Group(timeout=60) as group:
        group.device.use()
        assert int(driver.call("cuCtxGetCurrent")) == context
        other, values = 1 - group.rank, itertools.count(10, 10)
        for x, out, calling in cases(context):
            with calling():
                plan = group.plan("allreduce", x, out=out)
                halo = group.plan_exchange([(x, other)], [(out, other)])
            sums = [
                lambda: group.allreduce(x, out=out),  # noqa: B023
                lambda: group.start("allreduce", x, out).wait(),  # noqa: B023
                plan,
            ]
            swaps = [
                lambda: group.sendrecv(x, other, source=other, out=out),  # noqa: B023
                lambda: [each.wait() for each in (group.isend(x, other), group.irecv(out, other))],  # noqa: B023
                halo,
            ]
            for call in (*sums, *swaps):
                x.fill_late((value := next(values)) + group.rank, simulated)
                with calling():
                    call()
                x.fill(0)
                assert out.values() == {2 * value + 1 if call in sums else value + other}
            plan.close()
            halo.close()
    assert int(driver.call("cuCtxGetCurrent")) == context


def test_a_group_is_ordered_with_the_programs_own_context(gpu_node):
    jobs.call(through_a_group, gpu_node is not jobs.REAL, ranks=2, node=gpu_node).check()


def through_shared_memory(simulated):
    import mpigpushare as mgs

    context = own_context.create()
    with mgs.Group(timeout=60) as group:
        own, other = Array(context, 1000), 1 - group.rank
        table, events = group.share(own), sys.modules["mpi4py.MPI"].COMM_WORLD.allgather(group.event())
        theirs = Array(context, 1)
        theirs.ptr, theirs.length = table[other].ptr, own.length
        orderings = [
            group.fence,
            lambda: (group.notify(other), group.wait(other)),
            lambda: (events[group.rank].record(), group.barrier(), events[other].wait()),
        ]
        for value, order in enumerate(orderings, 1):
            own.fill_late(value, simulated) if group.rank else own.fill(value)
            order()
            assert theirs.values() == {value}
            group.barrier()


def test_ordering_covers_the_programs_own_context(gpu_node):
    jobs.call(through_shared_memory, gpu_node is not jobs.REAL, ranks=2, node=gpu_node).check()


def through_comm(simulated):
    from mpi4py import MPI

    context, comm, values = own_context.create(), MPI.COMM_WORLD, itertools.count(10, 10)
    other = 1 - comm.rank
    for (x, out, calling), is_bare in itertools.product(cases(context), (False, True)):
        a, b = ([MPI.buffer.fromaddress(y.ptr, 4 * y.length), MPI.INT] if is_bare else y for y in (x, out))
        for name in ("Allreduce", "Iallreduce", "Sendrecv"):
            x.fill_late((value := next(values)) + comm.rank, simulated)
            with calling():
                request = comm.Sendrecv(a, other, 0, b, other) if name == "Sendrecv" else getattr(comm, name)(a, b)
                if request:
                    request.Wait()
            assert out.values() == {value + other if name == "Sendrecv" else 2 * value + 1}


@pytest.mark.parametrize("flags", [(), ("--direct",)], ids=["staged", "direct"])
def test_comm_is_ordered_with_the_programs_own_context(gpu_node, flags):
    code = f"from {__name__} import through_comm; through_comm({gpu_node is not jobs.REAL})"
    jobs.run(*RUN, *flags, "-c", code, ranks=2, node=gpu_node).check()


@pytest.mark.parametrize("ending", ["", "group.close()"], ids=["open", "closed"])
@pytest.mark.parametrize("flags", [(), ("--direct",)], ids=["staged", "direct"])
def test_a_finished_program_may_reset_its_gpu(gpu_node, flags, ending):
    """As numba.cuda.close() does."""
    code = f"""
import os, cupy, mpigpushare as mgs
from mpi4py import MPI
from mpigpushare.cuda import driver
comm, group, x = MPI.COMM_WORLD, mgs.Group(timeout=60), cupy.ones(1 << 18)
for _ in range(3):
    comm.Allreduce(MPI.IN_PLACE, x)
    comm.Sendrecv_replace(x, 1 - comm.rank)
    y = group.sendrecv(group.allreduce(x), 1 - comm.rank, source=1 - comm.rank)
assert y.get()[0] == 16
comm.Barrier()
import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object((x, y, cupy.get_default_memory_pool())))
driver.call("cuDevicePrimaryCtxReset", driver.call("cuDeviceGet", 0))
{ending}
"""
    assert "mpigpushare" not in jobs.run(*RUN, *flags, "-c", code, ranks=2, node=gpu_node).check().stderr


@pytest.mark.simulated
@jobs.in_job(node=Node(gpus=2))
def test_pytorch_follows_use():
    """Once it has made a tensor on another GPU, PyTorch goes by a note of its own and not by the current context."""
    from mpigpushare.cuda import device

    chosen = []
    cuda = types.SimpleNamespace(is_initialized=lambda: False, set_device=chosen.append)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    device.visible()[0].device.use()
    cuda.is_initialized = lambda: True
    device.visible()[1].device.use()
    assert (chosen, device.current().ordinal) == ([1], 1)


@pytest.mark.simulated
@jobs.in_job(node=Node())
def test_bindings_that_hold_the_gil_are_refused():
    import cuda.bindings

    import mpigpushare as mgs

    cuda.bindings.__version__ = "12.9.0"
    with pytest.raises(mgs.CudaError, match=r"cuda-bindings 12\.9\.0 .* install 12\.9\.1"):
        mgs.Group().empty(1, "f4", memory="device")
