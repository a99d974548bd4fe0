"""Short runs of the soak."""

import re

import pytest

from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.simulated
PLACES = {
    "host": {"ranks": 3},
    "sliced": {"ranks": 3, "node": Node()},
    "spread": {"ranks": 2, "node": Node(gpus=2)},
    "nodes": {"ranks": 3, "hosts": (2, 1)},
}


@pytest.mark.quick(0)
@pytest.mark.parametrize(("seed", "place"), list(enumerate(PLACES)))
def test_every_result_is_right_and_nothing_grows(seed, place):
    output = jobs.run("-m", "tests.soak", "--calls=1500", f"--seed={seed}", timeout=400, **PLACES[place]).check().stdout
    assert int(re.search(r"(\d+) calls, all right; memory and descriptors flat", output)[1]) >= 1500


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        ("out if out is not None else real(self, x, **options)", "elements differ"),
        ("(os.dup(0), real(self, x, out=out, **options))[1]", "NOT FLAT: descriptors"),
    ],
    ids=["stale result", "leak"],
)
def test_it_notices(sabotage, complaint):
    code = f"""
import os, sys, mpigpushare as mgs, tests.soak
real = mgs.Group.allreduce
mgs.Group.allreduce = lambda self, x, out=None, **options: {sabotage}
sys.exit(int(tests.soak.main()))
"""
    result = jobs.run("-c", code, "--calls=300", ranks=1)
    assert result.returncode != 0 and complaint in result.stdout + result.stderr, str(result)
