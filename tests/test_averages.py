"""An average over nodes of unequal numbers of ranks."""

import pytest

from tests.support.jobs import in_job


@pytest.mark.simulated
@in_job(ranks=4, hosts=(1, 3))
def test_a_half_precision_average_across_nodes_cancels_exactly():
    import numpy as np

    import mpigpushare as mgs
    from tests.support.reference import BFLOAT16

    with mgs.Group(timeout=60) as group:
        for dtype in BFLOAT16, np.float16:
            x = np.full(5, [-100, 100, 0, 0][group.rank], dtype)
            assert group.allreduce(x, op="avg").tolist() == [0] * 5
