"""Random programs on GPU arrays through Comm, against the same on host arrays through mpi4py's own communicator.

TEST_SEEDS=100:200 plays those programs instead of the usual few.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.compat.direct import messages
from mpigpushare.messages.parcels import Parcels
from tests.support.random_programs import Program

pytestmark = [pytest.mark.gpu, pytest.mark.once]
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
    monkeypatch.setattr(messages, "SMALL_BYTES", 8)
    if seed % 2:  # some messages then find no room, and are staged
        reserve = Parcels.reserve
        monkeypatch.setattr(Parcels, "reserve", lambda *given: reserve(*given) if given[1] % 3 or given[-1] else None)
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


@pytest.mark.parametrize("direct", [False, True], ids=["usual", "direct"])
def test_threads_play_at_once_as_under_mpi4py(direct, comm, world, gpu_kit, gpu, monkeypatch):
    monkeypatch.setattr(messages, "SMALL_BYTES", 8)

    def play(own, number, *on_gpus):
        with gpu.current():
            return Program(f"thread {number}", own, world.nodes, *on_gpus).play(_STEPS // 2)

    plain, ours = comm.Dup(), [mgs.Comm(comm.Dup(), direct=direct) for _ in range(3)]
    expected = [play(plain, number) for number in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(play, ours, range(3), [gpu_kit] * 3, [0.8] * 3))
    for each in (plain, *ours):
        each.Free()
    for (where, value), (_, wanted) in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
        np.testing.assert_array_equal(value, wanted, where, strict=True)
