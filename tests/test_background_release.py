"""Memory that a thread of ours lets go of while the program captures a graph, or after it has reset its GPU.

Each case has a job of its own, so that the release is that thread's first work.
"""

import ctypes
import time

import numpy as np
import pytest

from tests.support import jobs, kits

pytestmark = pytest.mark.quick(1)
_RELEASE_SECONDS = 0.5


def mapped_array(group, kit):
    """Rank 1's, which rank 0 maps. It is really freed when the package lets go of it."""
    with kit.allocator("unpooled"):
        x = kit.put(np.ones(1 << 18))
    for _ in range(3):
        group.allreduce(x, out=x)
    if group.rank == 0:
        keep_for_ever(x)
    return x


def graph(group, kit):
    x = kit.put(np.ones(1 << 18))
    keep_for_ever(x)
    return kit.capture(lambda: group.allreduce(x, out=x))


def shared_array(group, kit):
    import mpigpushare as mgs

    return mgs.empty(1 << 18, "f4")


def keep_for_ever(anything):
    """CuPy could not free its memory after a reset."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(anything))


def set_up(make):
    """Return a Group, a kit, and a list with the only reference to what a function has made."""
    import mpigpushare as mgs

    group = mgs.Group(timeout=60)
    group.device.use()
    kit = kits.by_name("cupy")
    keep_for_ever((kit, kit.xp.get_default_memory_pool()))
    held = [globals()[make](group, kit)]
    kit.synchronize()
    group.barrier()
    return group, kit, held


def release_in_a_capture(make):
    group, kit, held = set_up(make)
    x = kit.put(np.zeros(1))
    if make == "graph":  # destroying it during a capture would be the program's own fault
        held.clear()

    def while_it_is_released():
        held.clear()
        time.sleep(_RELEASE_SECONDS)
        kit.write(x, 2)

    kit.capture(while_it_is_released)()
    assert kit.get(x)[0] == 2
    group.close()


def release_after_a_reset(make):
    """Rank 0 resets. What falls due is its mapping of rank 1's array, or what it has dropped just before."""
    from mpi4py import MPI

    from mpigpushare.cuda import driver
    from mpigpushare.sharing import deferred

    group, _, held = set_up(make)
    if group.rank == 0:
        with deferred.lock:  # or the release could come first
            held.clear()
            driver.call("cuDevicePrimaryCtxReset", driver.call("cuDeviceGet", 0))
    MPI.COMM_WORLD.Barrier()
    held.clear()
    time.sleep(_RELEASE_SECONDS)
    group.close()


@pytest.mark.parametrize("make", ["mapped_array", "graph", "shared_array"])
@pytest.mark.parametrize("program", [release_in_a_capture, release_after_a_reset])
def test_a_release_in_the_background(gpu_node, program, make):
    assert "mpigpushare" not in jobs.call(program, make, ranks=2, node=gpu_node).check().stderr


def set_up_in_a_capture():
    """A Group's first call tries its routes, and unmaps what it has tried. Rank 0 is capturing by then."""
    from mpi4py import MPI

    import mpigpushare as mgs

    with mgs.Group(timeout=60) as group:
        group.device.use()
        kit = kits.by_name("cupy")
        x, y = kit.put(np.ones(1000)), kit.put(np.zeros(1))

        def while_it_is_set_up():
            MPI.COMM_WORLD.Barrier()
            MPI.COMM_WORLD.Barrier()
            kit.write(y, 2)

        if group.rank == 0:
            request = group.start("allreduce", x)
            kit.capture(while_it_is_set_up)()
            total = request.wait()
        else:
            MPI.COMM_WORLD.Barrier()
            total = group.allreduce(x)
            MPI.COMM_WORLD.Barrier()
        assert (kit.get(total)[0], kit.get(y)[0]) == (2, 0 if group.rank else 2)


def test_a_started_first_call_spoils_no_capture(gpu_node):
    jobs.call(set_up_in_a_capture, ranks=2, node=gpu_node).check()
