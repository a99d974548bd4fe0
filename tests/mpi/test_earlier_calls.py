"""A call is judged by its own arguments, as they were when it was made: never by an earlier call's."""

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs

pytestmark = pytest.mark.once


def test_a_list_may_be_changed_once_it_has_been_started(group, kit):
    arrays, bucket, root, requests = [kit.put(np.full(4, group.rank + 1.0)) for _ in range(4)], [], np.array(0), []
    for pair in (arrays[:2], arrays[2:]):
        bucket += pair
        requests.append(group.start("allreduce", bucket, bucket))
        bucket.clear()
    last = group.start("bcast", kit.put(np.array(group.rank)), root=root)
    root += 1
    assert [list(map(id, request.wait())) for request in requests] == [list(map(id, arrays[i : i + 2])) for i in (0, 2)]
    assert [kit.get(each)[0] for each in arrays] == [sum(range(group.size + 1))] * 4
    assert kit.get(last.wait()) == 0


@pytest.mark.parametrize("number", [float, np.float32, complex])
def test_a_number_that_only_equals_a_rank_or_a_tag_is_refused(group, kit, number):
    x, out, rank = kit.put(np.ones(4)), kit.put(np.ones(4)), group.rank
    calls = [
        lambda n: group.sendrecv(x, n(rank), source=rank, out=out),
        lambda n: group.sendrecv(x, rank, source=n(rank), out=out),
        lambda n: group.exchange([(x, rank, n(1))], [(out, rank, 1)]),
        lambda n: group.bcast(x, out=out, root=n(0)),
        lambda n: group.alltoallv(x[:0], [n(0)] * group.size),
    ]
    for call in calls:
        for _ in range(3):
            call(int)
        with pytest.raises(TypeError):
            call(number)


@pytest.mark.parametrize("name", ["Bcast", "Allreduce", "Sendrecv_replace"])
def test_bounds_are_those_of_the_array_at_hand(comm, gpu, name):
    """Two arrays have one address and length, but only the first is part of a longer one."""
    import cupy

    ours, whole = mgs.Comm(comm), cupy.zeros(2048, "f4")
    calls = {
        "Bcast": ours.Bcast,
        "Allreduce": lambda spec: ours.Allreduce(MPI.IN_PLACE, spec),
        "Sendrecv_replace": lambda spec: ours.Sendrecv_replace(spec, comm.rank),
    }
    for _ in range(2):
        calls[name]([whole[:1024], 2048, MPI.FLOAT])
    with pytest.raises(ValueError, match="covers bytes 0 to 8192 of a GPU array of 4096"):
        calls[name]([cupy.ndarray((1024,), "f4", whole.data), 2048, MPI.FLOAT])
