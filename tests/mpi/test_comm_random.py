"""Random programs on GPU arrays through Comm, against the same on host arrays through mpi4py's own communicator.

TEST_SEEDS=100:200 plays those programs instead of the usual few.
"""

import os

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.compat.direct import hub
from tests.support.random_programs import Program

pytestmark = pytest.mark.gpu

_SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "0:2").split(":")))
_STEPS = 16


@pytest.fixture(scope="module", autouse=True)
def room_for_buffered_sends():
    MPI.Attach_buffer(np.empty(32 << 20, np.uint8))
    yield
    MPI.Detach_buffer()


@pytest.mark.parametrize("seed", _SEEDS)
@pytest.mark.parametrize("on_gpu", [1.0, 0.7], ids=["gpu", "mixed"])
@pytest.mark.parametrize("direct", [False, True], ids=["usual", "direct"])
def test_every_byte_and_status_is_as_under_mpi4py(seed, on_gpu, direct, comm, world, gpu_kit, monkeypatch):
    if seed % 2:  # most of these messages are so small that they might be staged
        monkeypatch.setattr(hub, "SMALL_BYTES", 0)
    plain, other = comm.Dup(), comm.Dup()
    ours = mgs.Comm(other, direct=direct)
    name = f"{seed} {on_gpu} {direct}"
    expected = Program(name, plain, world.nodes).play(_STEPS)
    found = Program(name, ours, world.nodes, gpu_kit, on_gpu).play(_STEPS)
    plain.Free()
    ours.Free()
    assert expected
    for (where, value), (_, wanted) in zip(found, expected, strict=True):
        np.testing.assert_array_equal(value, wanted, where, strict=True)
