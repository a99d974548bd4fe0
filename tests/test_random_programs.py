"""Seeded random programs on several Groups, streams and threads give no wrong bit, and do not hang.

TEST_SEEDS=100:200 plays those programs instead of the usual one. A seed's parity gives it two ranks or three.
"""

import os

import pytest

from tests.support import queues, random_calls

pytestmark = pytest.mark.quick(1)
_SEEDS = range(*map(int, os.environ.get("TEST_SEEDS", "1:2").split(":")))
_STEPS = 30


@pytest.mark.parametrize("seed", _SEEDS)
@pytest.mark.parametrize("hardware_queues", [1, 8])
@pytest.mark.parametrize("placement", queues.PLACEMENTS)
def test_every_result_is_as_in_numpy(gpu_node, placement, hardware_queues, seed):
    where = {"placement": placement, "queues": hardware_queues, "ranks": 2 + seed % 2}
    queues.run(random_calls.play, seed, _STEPS, node=gpu_node, **where)
