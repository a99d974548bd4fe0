"""A job to which time-slicing was costly is told of MPS, and no other job."""

import re

import pytest

from tests.simnode import Node
from tests.support import jobs

pytestmark = [pytest.mark.simulated, pytest.mark.quick(1)]
# A switch is made to count as a tenth of a second, so that a few calls stand for many.
PROGRAM = """
import cupy, numpy, mpigpushare as mgs
from mpi4py import MPI
from mpigpushare.node import time_slicing
time_slicing._SWITCH = 0.1
age = time_slicing._age
assert 0 < age() < 100
time_slicing._age = lambda: {seconds}
closed, left_open = mgs.Group(), mgs.Group()
for group in closed, left_open:
    group.device.use()
    group.allreduce(cupy.ones(4))
    for _ in range({calls}):
        group.allreduce({library}.ones(4))
closed.close()
MPI.Finalize()
"""


def run(node, calls=100, seconds=80, library="cupy"):
    program = PROGRAM.format(calls=calls, seconds=seconds, library=library)
    return jobs.run("-c", program, ranks=2, node=node)


def test_it_is_said_once_for_all_groups():
    [line] = run(Node()).check().stderr.splitlines()
    assert re.search(r"cost an estimated 1[01] s of this job's 80 s.* `mpigpushare mps`", line)


@pytest.mark.parametrize(
    ("node", "options"),
    [
        pytest.param(Node(mps=True), {}, id="under MPS"),
        pytest.param(Node(gpus=2), {}, id="a GPU each"),
        pytest.param(Node(), {"library": "numpy"}, id="host arrays"),
        pytest.param(Node(), {"seconds": 120}, id="under a tenth"),
        pytest.param(Node(), {"calls": 1, "seconds": 1}, id="under a second"),
    ],
)
def test_other_jobs_hear_nothing(node, options):
    assert run(node, **options).check().stderr == ""
