"""Many arrays in one call."""

import numpy as np
import pytest

import mpigpushare as mgs
from tests.support import counting, kits, reference
from tests.support.reference import assert_same_bits

pytestmark = pytest.mark.once
NAMES = ["allreduce", "reduce", "bcast"]
# Some of these share their arithmetic, and so a launch: complex64 and float32, int32 and uint32.
MIXED = [((3, 5), "c8"), ((7,), "f4"), ((), "i4"), ((0, 2), "f4"), ((70_001,), "f4"), ((2, 3, 4), "u4"), ((9,), "f2")]


def draw(group, layouts, seed=0):
    """Return, for each array of a list, every rank's."""
    exact = group.node.size < group.size
    return [reference.inputs(group.size, *layout, 10_000 * seed + at, exact) for at, layout in enumerate(layouts)]


def check(group, owners, name, found, inputs):
    if name == "reduce" and group.rank != group.size - 1:
        assert found is None
        return
    assert type(found) is list
    for at, (kit, array, arrays) in enumerate(zip(owners, found, inputs, strict=True)):
        assert isinstance(array, kit.array_type)
        assert_same_bits(kit.get(array), reference.result(name, arrays, group.rank, root=group.size - 1), f"array {at}")


def options(group, name):
    return reference.options(name, root=group.size - 1)


@pytest.mark.parametrize("form", ["new", "out", "in place", "tuples"])
@pytest.mark.parametrize("name", NAMES)
def test_mixed_shapes_and_dtypes(group, kit, name, form):
    xs = [kit.put(np.zeros(*layout)) for layout in MIXED]
    outs = {"new": None, "in place": xs}.get(form, [kit.put(np.zeros(*layout)) for layout in MIXED])
    if form == "tuples":
        xs, outs = tuple(xs), tuple(outs)
    for seed in range(4):  # staged, mapped, and then repeated
        inputs = draw(group, MIXED, seed)
        for x, arrays in zip(xs, inputs, strict=True):
            kit.write(x, kit.put(arrays[group.rank]))
        found = getattr(group, name)(xs, out=outs, **options(group, name))
        check(group, [kit] * len(xs), name, found, inputs)
        assert not (found and outs) or all(a is b for a, b in zip(found, outs, strict=True))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("alike", [True, False], ids=["alike on all ranks", "different on each"])
def test_mixed_libraries_on_the_host_and_the_gpu(group, world, name, alike):
    libraries = [kits.by_name(each) for each in world.host_kits() + world.gpu_kits()]
    owners = [libraries[(at + group.rank * (not alike)) % len(libraries)] for at in range(len(MIXED))]
    inputs = draw(group, MIXED)
    xs = [kit.put(arrays[group.rank]) for kit, arrays in zip(owners, inputs, strict=True)]
    for _ in range(3):
        check(group, owners, name, getattr(group, name)(xs, **options(group, name)), inputs)


@pytest.mark.parametrize("op", ["sum", "avg", "max"])
def test_the_bits_are_those_of_separate_calls(group, kit, op):
    layouts = [((301,), "f4"), ((40_001,), "f2"), ((17,), "f8"), ((5,), "f4"), *[((3,), "c8")] * (op != "max")]
    xs = [kit.put(reference.random((at, group.rank), *layout)) for at, layout in enumerate(layouts)]
    for together, x in zip(group.allreduce(xs, op=op), xs, strict=True):
        assert_same_bits(kit.get(together), kit.get(group.allreduce(x, op=op)))


@pytest.mark.parametrize("name", NAMES)
def test_empty_lists_and_lists_of_empty_arrays(group, kit, name):
    for layouts in ([], [((0,), "f4"), ((3, 0), "i4")]) * 2:
        inputs = draw(group, layouts)
        xs = [kit.put(arrays[group.rank]) for arrays in inputs]
        check(group, [kit] * len(xs), name, getattr(group, name)(xs, **options(group, name)), inputs)
        with group.plan(name, xs, root=group.size - 1) as plan:
            check(group, [kit] * len(xs), name, plan(), inputs)


@pytest.mark.one_node
def test_more_arrays_than_a_mailbox_or_a_launch_can_describe(group, kit):
    flat = kit.put(np.zeros(3 * 1250, "i4"))
    xs, expected = [flat[at : at + 2] for at in range(0, 3 * 1250, 3)], np.arange(3 * 1250, dtype="i4")
    for number in range(1, 5):
        kit.write(flat, kit.put(number * expected))
        group.allreduce(list(xs) if group.rank else xs, out=xs)
        assert_same_bits(kit.get(flat), number * np.where(expected % 3 < 2, group.size * expected, expected))


def test_overlaps_are_as_if_every_x_had_been_copied_first(group, kit):
    whole = kit.put(np.zeros(600, "i4"))
    spans = [(slice(0, 100), slice(100, 200)), (slice(100, 200), slice(0, 100)), (slice(250, 350), slice(260, 360))]
    spans += [(slice(400, 500, 2), slice(400, 500, 2)), (slice(401, 500, 2), slice(401, 500, 2))]
    spans += [(slice(0, 100), slice(500, 600))]
    for seed in range(3):
        arrays = reference.inputs(group.size, [600], "i4", seed)
        kit.write(whole, kit.put(arrays[group.rank]))
        group.allreduce([whole[x] for x, _ in spans], out=[whole[out] for _, out in spans])
        expected = arrays[group.rank].copy()
        for x, out in spans:
            expected[out] = reference.reduce(arrays)[x]
        assert_same_bits(kit.get(whole), expected)


ODD_LISTS = {
    "shorter": (lambda k, xs: (xs[:2], xs[:2]), mgs.MismatchError, "a list of 3 on .*a list of 2"),
    "empty": (lambda k, xs: ([], []), mgs.MismatchError, "a list of 3 on .*a list of 0"),
    "one array": (lambda k, xs: (xs[0], xs[0]), mgs.MismatchError, "a list of 3 on .*one array"),
    "order": (lambda k, xs: (xs[::-1], xs[::-1]), mgs.MismatchError, r"shape of x\[0\]"),
    "dtype": (lambda k, xs: ([*xs[:2], k.put(np.ones(6, "u4"))], None), mgs.MismatchError, r"dtype of x\[2\]"),
    "not an array": (lambda k, xs: ([*xs[:2], "text"], None), TypeError, "array 2 of the list"),
    "too few outs": (lambda k, xs: (xs, xs[:2]), ValueError, "out must have 3 arrays"),
    "one out": (lambda k, xs: (xs, xs[0]), TypeError, "a list alike"),
    "an out's shape": (lambda k, xs: (xs, xs[::-1]), ValueError, "array 0 of the list: out must have shape"),
    "outs overlap": (lambda k, xs: (xs, [xs[2][:4], *xs[1:]]), ValueError, r"out\[0\] and out\[2\] share memory"),
}


@pytest.mark.size(2)
def test_a_list_that_differs_or_is_bad_on_one_rank_raises_everywhere_and_writes_nothing(group, kit):
    xs = [kit.put(np.zeros(length, "i4")) for length in (4, 5, 6)]
    for odd, error, message in ODD_LISTS.values():
        for _ in range(3):
            group.allreduce(xs, out=xs, op="max")
        for x in xs:
            kit.write(x, group.rank)
        is_odd = group.rank == group.size - 1
        x, out = odd(kit, xs) if is_odd else (xs, xs)
        with pytest.raises(error if is_odd or error is mgs.MismatchError else mgs.PeerFailedError, match=message):
            group.allreduce(x, out=out, op="max")
        assert all((kit.get(x) == group.rank).all() for x in xs)


@pytest.mark.parametrize("name", NAMES)
def test_a_plan_of_a_list(group, kit, world, name):
    xs = [kit.put(np.zeros(*layout)) for layout in MIXED]
    given = list(xs)
    with group.plan(name, given, root=group.size - 1) as plan:
        given.clear()
        assert plan.capturable == (kit.on_gpu and world.nodes == 1)
        found = plan()
        for seed, run in enumerate([plan, kit.capture(plan) if plan.capturable else plan, plan]):
            inputs = draw(group, MIXED, seed)
            for x, arrays in zip(xs, inputs, strict=True):
                kit.write(x, kit.put(arrays[group.rank]))
            run()
            check(group, [kit] * len(xs), name, found, inputs)


def test_a_plan_does_not_depend_on_the_list_that_it_returns(group, kit):
    with group.plan("allreduce", [kit.put(np.ones(3, "i4")), kit.put(np.ones(4, "i4"))]) as plan:
        for _ in range(2):
            found = plan()
            assert [kit.get(found.pop()).tolist() for _ in range(2)] == [[group.size] * 4, [group.size] * 3]


@pytest.mark.one_node
@pytest.mark.size(2)
@pytest.mark.parametrize("kept", [True, False], ids=["kept", "temporaries"])
def test_64_arrays_are_one_agreement_and_few_launches(group, gpu_kit, sim, kept):
    group.trim()  # which forgets the temporaries of other tests
    xs = []
    for _ in range(4):
        xs = xs if xs and kept else [gpu_kit.put(np.ones(100 + at, "i4")) for at in range(64)]
        before = counting.meetings(group)
        with counting.driver_calls(sim, "launches", "cuMemcpyAsync") as work:
            group.allreduce(xs, out=xs, op="max")
            gpu_kit.synchronize()
    assert counting.meetings(group) - before == 1
    assert work.total() <= (2 if kept else 4)
