"""An exception that every rank raises and catches outside the Group's block costs no result, and fails no job."""

import time

import numpy as np
import pytest

from tests.support import queues

pytestmark = pytest.mark.quick(1)
LENGTH, LATE = 1 << 18, 1.2


class Converged(Exception):
    pass


def leave_by_an_exception(library, late):
    """The late rank's GPU is behind, so the last call is still queued when the first rank leaves."""
    with pytest.raises(Converged) as caught, queues.groups(1, library) as (kit, group):
        x, total = (kit.put(np.ones(LENGTH, "f4")) for _ in range(2))
        for _ in range(3):
            group.allreduce(x, out=total)
        kit.write(x, 5)
        if kit.on_gpu and group.rank == late:
            kit.delay(LATE + 0.3)
        group.allreduce(x, out=total)
        if group.rank == late:
            time.sleep(LATE)
        raise Converged
    np.testing.assert_array_equal(kit.get(total), 10)
    assert not hasattr(caught.value, "__notes__")
    with queues.groups(1, library) as (kit, group):
        np.testing.assert_array_equal(kit.get(group.allreduce(total)), 20)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("placement", queues.PLACEMENTS)
def test_one_rank_leaves_a_second_later(gpu_node, placement, late):
    queues.run(leave_by_an_exception, "cupy", late, node=gpu_node, placement=placement)


def test_one_rank_leaves_a_second_later_without_a_gpu():
    queues.run(leave_by_an_exception, "numpy", 0, node=None)
