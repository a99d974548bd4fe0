"""The quick run's choice of tests leaves out only what its tables say."""

from types import SimpleNamespace

import pytest

from tests.support import jobs, selection, worlds

GPU, ONE_CASE = pytest.mark.gpu.mark, pytest.mark.quick(1).mark


class Case:
    """As much of a pytest item as the selection reads."""

    def __init__(self, name, number, markers=(), kit=None):
        self.nodeid, self.number, self.markers = f"tests/{name}[{number}]", number, markers
        self.callspec = SimpleNamespace(params={"kit": kit} if kit else {})
        self.fixturenames = list(self.callspec.params)

    def iter_markers(self):
        return self.markers

    def get_closest_marker(self, name):
        return next((each for each in self.markers if each.name == name), None)


def deal(name, count, gpu=False, **needs):
    """Return the numbers of the cases that each world of a quick run takes."""
    shares = {}
    for world in worlds.table(gpu, quick=True):
        cases = [Case(name, number, **needs) for number in range(count)]
        if share := selection.share_of(world, [case for case in cases if selection.suits(case, world)]):
            shares[world.name] = [case.number for case in share]
    return shares


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_new_test_runs_in_every_world_that_suits_it_and_each_case_on_several_ranks(count, gpu):
    shares = deal("mpi/test_new.py::test_new", count, gpu, markers=[GPU])
    assert list(shares) == [world.name for world in worlds.table(gpu, quick=True) if world.placement]
    on_several = [share for name, share in shares.items() if worlds.BY_NAME[name].size > 1]
    assert {number for share in on_several for number in share} == set(range(count))
    assert sum(map(len, shares.values())) < count + len(shares)


@pytest.mark.parametrize("count", [1, 40])
def test_a_test_that_depends_little_on_placement_runs_each_case_once(count):
    shares = deal("mpi/test_new.py::test_new", count, markers=[pytest.mark.once.mark])
    assert sorted(number for share in shares.values() for number in share) == list(range(count))


def test_host_arrays_go_to_a_world_with_a_gpu_only_if_they_must():
    name = "mpi/test_new.py::test_new"
    assert list(deal(name, 9, kit="numpy")) == ["host-1", "host-2", "host-3"]
    shares = deal(name, 9, kit="numpy", markers=[pytest.mark.several_nodes.mark])
    assert {world: sorted(share) for world, share in shares.items()} == {"nodes-3": list(range(9))}


def test_outside_the_worlds_only_marked_tests_are_sampled():
    new, marked = ([Case("test_new.py::test_new", n, markers) for n in range(5)] for markers in ([], [ONE_CASE]))
    assert set(selection.sample(new)) == set(new)
    assert len(selection.sample(marked)) == 1


def test_one_gpu_has_only_worlds_on_it():
    names = "real-1 real-2 real-3 real-4 real-8 real-5 real-mps-2 real-mps-4 real-nodes-3"
    assert [world.name for world in worlds.on_gpus(1)] == names.split()
    assert {(world.gpus, world.visible) for world in worlds.on_gpus(1)} == {(1, None)}


@pytest.mark.parametrize("count", [2, 3, 4, 8, 16])
def test_a_quick_run_uses_every_gpu_in_several_placements(count):
    table = worlds.on_gpus(count)
    assert table[: len(worlds.on_gpus(1))] == worlds.on_gpus(1)
    assert [worlds.BY_NAME[name] for name in dict.fromkeys(world.name for world in table)] == list(table)
    assert all(len(world.placement) == world.size and max(world.placement) < count for world in table)
    quick = [world for world in table if world.quick]
    ordinals = [[*map(world.ordinal, range(count))] for world in quick if world.gpus == world.size == count]
    assert list(range(count)) in ordinals and [0] * count in ordinals
    assert any(world.size == 2 * world.gpus > 2 for world in quick)


def test_a_real_world_shows_its_ranks_the_runs_own_gpus(monkeypatch):
    monkeypatch.setattr(jobs, "real_gpus", lambda: ["c", "a", "b"])
    monkeypatch.setattr(jobs, "start", lambda *_, env, visible, **others: (env["CUDA_VISIBLE_DEVICES"], visible))
    assert {world.name: world.start([]) for world in worlds.on_gpus(3)[-6:]} == {
        "real-nodes-3": ("c", None),
        "real-spread-3": ("c,a,b", None),
        "real-hidden-3": ("c,a,b", ["c", "a", "b"]),
        "real-reordered-2": ("c,a", ["c,a", "a,c"]),
        "real-shared-6": ("c,a,b", None),
        "real-shared-mps-4": ("c,a", None),
    }
    assert jobs.environment(jobs.REAL)["CUDA_VISIBLE_DEVICES"] == "c"
    monkeypatch.setattr(jobs, "real_gpus", lambda: ["a"])
    assert jobs.showing([0]) == {}
