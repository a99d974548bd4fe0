"""What crosses between nodes, and what does not."""

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.node import process
from mpigpushare.sharing import imports
from mpigpushare.transport import internode

pytestmark = pytest.mark.several_nodes
LENGTH = 30_000


@pytest.fixture
def sent(monkeypatch):
    sizes, transfer = [], internode._Call._message

    def counted(self, verb, data, node, tag):
        assert isinstance(data, np.ndarray)
        sizes.extend([data.nbytes] * (verb == "Isend"))
        return transfer(self, verb, data, node, tag)

    monkeypatch.setattr(internode._Call, "_message", counted)
    return sizes


# In arrays of LENGTH, over both nodes, of which the first has two ranks and the second one.
CROSSING = {"allreduce": 2, "reduce": 1, "bcast": 1, "scan": 1, "allgather": 3, "gather": 1}
CROSSING_BY_RANK = {"reduce_scatter": 3, "scatter": 1, "alltoall": 4}


@pytest.mark.parametrize("name", [*CROSSING, *CROSSING_BY_RANK])
def test_only_one_nodes_worth_crosses(group, kit, comm, sent, name):
    getattr(group, name)(kit.put(np.ones(LENGTH if name in CROSSING else (group.size, LENGTH), "f4")))
    assert comm.allreduce(sum(sent)) == (CROSSING | CROSSING_BY_RANK)[name] * 4 * LENGTH


def test_nothing_is_mapped_across_nodes(group, kit):
    x = kit.put(np.ones(LENGTH, "f4"))
    for _ in range(3):
        assert (kit.get(group.allreduce(x)) == group.size).all()
    assert all(process.on_this_node[key[0]] for key in imports._mappings)


@pytest.mark.parametrize("name", ["allreduce", "scan", "allgather", "alltoall", "reduce_scatter"])
def test_ranks_that_alternate_between_nodes(group, kit, comm, name):
    from tests.support import reference

    order = comm.Split(0, (0, 2, 1)[comm.rank])
    with mgs.Group(order, timeout=60) as mixed:
        arrays = reference.inputs(3, (3, 1001), "f2", exact=True)
        options = reference.options(name, "avg")
        found = kit.get(getattr(mixed, name)(kit.put(arrays[mixed.rank]), **options))
        reference.assert_same_bits(found, reference.result(name, arrays, mixed.rank, "avg"))
    order.Free()


def test_the_result_is_the_same_on_every_rank(group, kit, comm):
    x = np.random.default_rng(group.rank).standard_normal(LENGTH).astype("f4")
    found = kit.get(group.allreduce(kit.put(x)))
    assert len(set(comm.allgather(found.tobytes()))) == 1
    assert np.allclose(found, comm.allreduce(x), atol=1e-5)


def test_the_node_group_sums_over_the_node_alone(group, world):
    assert group.node.allreduce(np.ones(1)) == group.node.size == world.hosts[group.rank // 2]
