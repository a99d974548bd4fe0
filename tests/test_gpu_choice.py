"""What `device="auto"` makes of the contexts that it finds, and what it warns of."""

import importlib.util
import re
import sys
import types

import pytest

import mpigpushare as mgs
from mpigpushare.arrays import activity
from mpigpushare.node import gpu_choice, process
from mpigpushare.node.gpu_choice import Preference
from mpigpushare.node.topology import Member, Wish
from tests.simnode import Node
from tests.simnode.config import gpu_uuid
from tests.support import jobs, sharing

simulated = pytest.mark.simulated

GPUS = A, B, C, D = tuple(mgs.Device(name, "", name) for name in "ABCD")


def found_on(gpu, local_rank, started):
    """Return what a rank says that has a context on a GPU, and no array yet."""
    if gpu is A:
        return Preference(Wish(GPUS, None, local_rank), started, doubtful=A)
    return Preference(Wish(GPUS, gpu, local_rank), started, has_moved=True)


@pytest.mark.parametrize(
    ("contexts", "started", "expected"),
    [
        ({0: A, 1: A, 2: A, 3: A}, 4, [A, B, C, D]),
        ({0: A, 1: A}, 0, [A, B]),
        ({2: A, 3: A}, 4, [C, D]),
        ({3: A}, 4, [D]),
        ({0: A, 1: A, 2: B, 3: B}, 4, [A, A, B, B]),
        ({0: B, 1: A}, 2, [B, A]),
        ({0: A, 4: A}, 8, [A, A]),
        ({0: A, 1: A}, 8, [A, A]),
    ],
)
def test_a_context_on_the_first_gpu_counts_only_as_part_of_a_placement(contexts, started, expected):
    assert gpu_choice.assign([found_on(gpu, rank, started) for rank, gpu in contexts.items()]) == expected


def complaints(devices, started, visible=GPUS, elsewhere=()):
    node = [Preference(Wish(visible, device), started) for device in devices]
    members = [Member(process.me, 0, device, False) for device in devices]
    busy = [device.uuid for device in (*devices, *elsewhere) if device]
    return list(gpu_choice.complaints(node, members, range(len(devices)), busy))


def test_crowding_is_a_complaint_only_beside_an_idle_gpu():
    (crowded,) = complaints([A, A, B, C, None], 5)
    assert crowded.startswith("ranks 0, 1 on") and "1 of the 4 GPUs" in crowded
    assert len(complaints([A, A], 4)) == 1
    assert complaints([A, B], 2) == complaints([A, A, B, C, D], 5) == complaints([A, A], 2, visible=(A,)) == []
    assert complaints([A, A], 8) == complaints([A, A], 0, elsewhere=GPUS) == []


@simulated
@jobs.in_job(ranks=2, node=Node(gpus=2, mpi_context=True))
def test_direct_messages_do_not_settle_on_the_context_of_mpi():
    import cupy
    from mpi4py import MPI

    from mpigpushare.compat.direct import communicators

    comm = mgs.Comm(MPI.COMM_WORLD, direct=True)
    cupy.cuda.Device(comm.rank).use()
    x, parcels = cupy.full(1 << 17, comm.rank), communicators.by_handle[comm.handle].parcels
    comm.Sendrecv_replace(x, 1 - comm.rank)
    assert (parcels.gpu.ordinal, x.get()[:3].tolist()) == (comm.rank, [1 - comm.rank] * 3)


@simulated
@jobs.in_job(ranks=2, node=Node(gpus=2, mpi_context=True))
def test_the_context_of_mpi_is_not_the_programs_choice():
    import cupy

    from tests.simnode import control

    with sharing.warnings() as warned, mgs.Group(timeout=60) as group:
        assert (group.device.ordinal, control.current_gpu()) == (group.rank, 0)
        with mgs.Group(timeout=60) as second:
            assert second.device == group.device
        group.device.use()
        assert group.allreduce(cupy.ones(1)).get() == 2
    assert warned == []


def check_staying_on_the_first_gpu(how):
    import cupy

    if how == "an array":
        from mpi4py import MPI  # noqa: F401

        cupy.ones(1)
    else:
        cupy.cuda.Device(0).use()
    with sharing.warnings() as warned, mgs.Group(timeout=60) as group, mgs.Group(timeout=60):
        assert group.device.ordinal == 0
    assert ["1 of the 2 GPUs that they see would be idle" in each for each in warned] == [True] * (group.rank == 0)


@simulated
@pytest.mark.parametrize("how", ["an array", "before MPI"])
def test_the_programs_own_choice_is_kept_with_one_warning(how):
    jobs.call(check_staying_on_the_first_gpu, how, ranks=2, node=Node(gpus=2, mpi_context=True)).check()


@simulated
@jobs.in_job(ranks=2, node=Node(gpus=2, exclusive=True, prohibited=[0]))
def test_compute_modes():
    with sharing.warnings() as warned, mgs.Group(timeout=60) as group:
        assert group.device.ordinal == 1
        assert ["exclusive compute mode, so only one" in each for each in warned] == [True] * (group.rank == 0)
        if group.rank == 0:
            group.device.use()
        group.barrier()
        if group.rank == 1:
            with pytest.raises(mgs.CudaError, match=r"exclusive compute mode, and another process has it.*under MPS"):
                group.device.use()
    with mgs.Group(device=0, timeout=60) as group, pytest.raises(mgs.CudaError, match="prohibited compute mode"):
        group.device.use()


def test_an_exclusive_gpu_can_be_shared_under_mps():
    node, members = [Preference(Wish((A,), A), exclusive=(A,))] * 2, [Member(process.me, 0, A, True)] * 2
    assert list(gpu_choice.complaints(node, members, range(2), [A.uuid])) == []


@simulated
@jobs.in_job(ranks=2, node=Node(gpus=2, mig=True), visible=["0", "1"])
def test_two_mig_instances_of_a_card_are_two_devices():
    with mgs.Group(timeout=60) as group:
        assert group.device.uuid == gpu_uuid(group.rank)


@pytest.mark.parametrize("started", [False, True])
def test_a_library_counts_once_it_has_started(monkeypatch, started):
    space = types.SimpleNamespace
    libraries = {
        "torch": space(cuda=space(is_initialized=lambda: started)),
        "jax": space(),
        "numba.cuda": space(),
    }
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", space(backends_are_initialized=lambda: started))
    monkeypatch.setitem(sys.modules, "numba.cuda.cudadrv.driver", space(driver=space(is_initialized=started)))
    for name, module in libraries.items():
        for other in libraries:
            monkeypatch.setitem(sys.modules, other, module if other == name else None)
        assert activity.has_library_on_gpu() == started


def test_a_release_of_jax_without_our_hook_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(__version__="9.1.0"))
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", types.SimpleNamespace())
    with pytest.raises(mgs.Error, match=r"JAX 9\.1\.0: it has no jax\._src\.xla_bridge\.backends_are_initialized"):
        activity.has_library_on_gpu()


FOR_JAX = re.search(r"jax\.config.*", (jobs.ROOT / "docs/jax.md").read_text())[0]


class Jax:
    """As JAX does, it allocates on the first of the GPUs that it is configured for, whatever is current."""

    def __init__(self):
        self.settings = {"jax_cuda_visible_devices": "0"}
        self.config = types.SimpleNamespace(update=self.settings.__setitem__)

    def ones(self):
        import cupy

        with cupy.cuda.Device(int(self.settings["jax_cuda_visible_devices"])):
            return cupy.ones(1)


@simulated
@jobs.in_job(node=Node(gpus=2))
def test_the_error_and_the_manual_each_have_a_way_for_jax():
    with mgs.Group(device=1, timeout=60) as group:
        group.device.use()
        sys.modules["jax"] = Jax()
        with pytest.raises(ValueError, match="JAX ignores") as raised:
            group.allreduce(Jax().ones())
        for way in (re.search(r"jax\.config\.update\(.*?\)", str(raised.value))[0], FOR_JAX):
            exec(way, {"jax": (jax := Jax()), "group": group})
            assert group.allreduce(jax.ones()).get() == 1


def check_jax():
    import jax

    with mgs.Group(timeout=60) as group:
        exec(FOR_JAX, {"jax": jax, "group": group})
        assert [device.local_hardware_id for device in jax.local_devices()] == [group.device.ordinal]
        total = group.allreduce(jax.numpy.full(5, group.rank + 1.0))
        assert (total.device, total.tolist()) == (jax.local_devices()[0], [3.0] * 5)


@pytest.mark.real
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_the_way_for_jax_on_real_gpus():
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **jobs.showing([0, 1])}
    jobs.call(check_jax, ranks=2, node=jobs.REAL, env=env).check()
