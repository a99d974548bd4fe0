"""The ragged calls with their lists, counts and spare rows; numbers; MPI's special ranks; a message of any length."""

import itertools

import numpy as np
import pytest
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare import seam
from mpigpushare.transport import internode, staging
from tests.support import reference
from tests.support.layouts import KINDS, Placed
from tests.support.reference import RAGGED, assert_same_bits

COLUMNS = (("f8", (3,)), ("u1", ()), ("f4", (2, 1)))


class Ragged:
    """One rank's side of a ragged call on the first so many `COLUMNS`."""

    def __init__(self, group, name, scale, columns):
        ranks, rank, root = range(group.size), group.rank, scale % group.size
        counts = [[(3 * sender + receiver + 1) % 4 * scale for receiver in ranks] for sender in ranks]
        lengths = [sum(row) if name in ("scatterv", "alltoallv") else row[0] for row in counts]
        self.group, self.name, self.options, self.xs, self.expected = (
            group,
            name,
            reference.options(name, root=root),
            [],
            [],
        )
        for dtype, row in COLUMNS[:columns]:
            arrays = [reference.random(sender, (lengths[sender], *row), dtype) for sender in ranks]
            parts = reference.ragged_parts(name, arrays, counts, rank, root)
            self.xs.append(arrays[rank])
            self.expected += [np.concatenate(parts)] if parts else []
        self.received = [row[rank] for row in counts] if name == "alltoallv" else lengths
        if name in ("scatterv", "alltoallv"):
            self.options["counts"] = counts[rank] if name == "alltoallv" or rank == root else None

    def call(self, xs, outs=None, started=False):
        """Return the results as a list. One array is passed by itself."""
        options = self.options | {"out": outs[0] if outs and len(xs) == 1 else outs}
        options |= {"return_counts": True} if self.name != "scatterv" else {}
        x = xs if len(xs) > 1 else xs[0]
        found = (
            self.group.start(self.name, x, **options).wait()
            if started
            else getattr(self.group, self.name)(x, **options)
        )
        if self.name != "scatterv":
            found, received = found
            assert received == self.received
        return [] if found is None else found if len(xs) > 1 else [found]

    def check(self, kit, found):
        for array, expected in zip(found, self.expected, strict=True):
            assert type(array) is kit.array_type
            assert_same_bits(kit.get(array), expected, self.name)

    def check_with_spare_rows(self, kit, turn):
        kinds = itertools.islice(itertools.cycle(KINDS), self.group.rank + turn, None)
        spare = (self.group.rank + turn) % 3
        rooms = [np.ones((len(each) + spare, *each.shape[1:]), each.dtype) for each in self.expected]
        xs, outs = ([Placed(kit, self.group, each, next(kinds)) for each in side] for side in (self.xs, rooms))
        found = self.call([each.array for each in xs], [each.array for each in outs] or None, started=turn % 2)
        self.check(kit, found)
        for out, room, expected, result in zip(outs, rooms, self.expected, found, strict=True):
            room[: len(expected)] = expected
            out.check(room, self.name)
            assert (result is out.array) == (not spare)
            assert not len(expected) or kit.address(result) == kit.address(out.array)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_calls(group, kit, name, columns):
    for turn, scale in enumerate((0, 1, 8, 20_001)):
        case = Ragged(group, name, scale, columns)
        xs = [kit.put(each) for each in case.xs]
        for started in (False, True):
            case.check(kit, case.call(xs, started=started))
        case.check_with_spare_rows(kit, turn)


def test_ragged_lists_and_exscan_in_several_rounds(kit, monkeypatch):
    for constant in ("DEVICE_BYTES", "PINNED_BYTES"):
        monkeypatch.setattr(staging, constant, (192 << 10,))
    monkeypatch.setattr(internode, "WINDOW_BYTES", 16 << 10)
    with mgs.Group(timeout=60) as group:
        group._engine.selector.cpu.half = 96 << 10
        for turn, name in enumerate(RAGGED):
            Ragged(group, name, 15_001, 3).check_with_spare_rows(kit, turn)
            case = Ragged(group, name, 15_001, 1)
            case.check(kit, case.call([kit.put(each) for each in case.xs]))
        arrays = reference.inputs(group.size, [300_001], "i4")
        x = kit.put(arrays[group.rank])
        group.exscan(x, out=x)
        assert_same_bits(kit.get(x), reference.reduce(arrays[: group.rank or 1]))


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("name", RAGGED)
def test_x_may_be_the_first_rows_of_out(group, kit, name, columns):
    case = Ragged(group, name, 500, columns)
    wholes = [kit.put(np.resize(each, (1500 * group.size + 1, *each.shape[1:]))) for each in case.xs]
    case.check(kit, case.call([whole[: len(x)] for whole, x in zip(wholes, case.xs, strict=True)], wholes))


def test_a_ragged_list_on_ranks_of_different_sizes_and_places(group, gpu_kit, host_kit):
    rows = [400_000 if rank == 0 else rank for rank in range(group.size)]
    for kit in (gpu_kit, host_kit if group.rank % 2 else gpu_kit):
        found = group.allgatherv([kit.put(np.full(rows[group.rank], group.rank, dtype)) for dtype in ("i4", "i1")])
        for array, dtype in zip(found, ("i4", "i1"), strict=True):
            assert_same_bits(kit.get(array), np.repeat(np.arange(group.size, dtype=dtype), rows))


def test_a_shared_array_with_rows_to_spare(group, kit):
    out = group.empty((group.size + 2, 3), "i4", memory="device" if kit.on_gpu else "host")
    found = group.allgatherv(kit.put(np.full((1, 3), group.rank, "i4")), out=out)
    assert (type(found), found.ptr) == (mgs.SharedArray, out.ptr)
    assert kit.get(kit.wrap(found)).tolist() == [[rank] * 3 for rank in range(group.size)]


def test_a_front_end_can_refuse_rows_to_spare(group):
    ones = [1] * group.size
    with pytest.raises((ValueError, mgs.PeerFailedError), match=rf"out must have shape \({group.size},\) for"):
        group.alltoallv(np.ones(group.size), seam.ExactCounts(ones, ones), out=np.ones(group.size + 1))


@pytest.mark.size(2)
@pytest.mark.parametrize("name", ["alltoallv", "allgatherv", "gatherv"])
def test_a_front_ends_counts_must_match_pair_by_pair_even_if_the_totals_do(group, kit, name):
    """Ranks 0 and 1 err in opposite ways, so that what is expected of each sender adds up too."""
    root, twos = 0 if name == "gatherv" else None, [2] * group.size
    sent = spread(group, 2) if name == "gatherv" else twos
    right = twos if root in (None, group.rank) else [0] * group.size
    is_wrong = group.rank < (1 if name == "gatherv" else 2)
    wrong = [1 + 2 * group.rank, 3 - 2 * group.rank, *twos[2:]] if is_wrong else right
    x, out = kit.put(np.ones(sum(twos) if name == "alltoallv" else 2)), kit.put(np.zeros(sum(twos)))
    with pytest.raises(ValueError if is_wrong else mgs.PeerFailedError, match=r"this one \[2, 2.*expects \[[13], [13]"):
        seam.call(group, name, x, out, root=root, counts=seam.ExactCounts(sent, wrong))
    assert not kit.get(out).any()
    seam.call(group, name, x, out, root=root, counts=seam.ExactCounts(sent, right))
    assert kit.get(out).sum() == sum(right)


def spread(group, rows):
    return [rows] + [0] * (group.size - 1)


#: What the last rank does, with an x of four rows, where the others make a good call of the same name.
BAD = {
    "rows": (
        "allgatherv",
        lambda g, x: g.allgatherv([x, x[:3]]),
        ValueError,
        r"x must have equally many rows, not \[4, 3",
    ),
    "outs' rows": (
        "allgatherv",
        lambda g, x: g.allgatherv([x, x], out=[x[:1], x[1:]]),
        ValueError,
        "equally many rows",
    ),
    "short outs": ("allgatherv", lambda g, x: g.allgatherv([x, x], out=[x[:2], x[2:]]), ValueError, "or more rows"),
    "one out": ("allgatherv", lambda g, x: g.allgatherv([x, x], out=x), TypeError, "a list alike"),
    "no arrays": ("gatherv", lambda g, x: g.gatherv([]), ValueError, "at least one array"),
    "no axis": ("gatherv", lambda g, x: g.gatherv([x, x[0, ...]]), ValueError, "array 1 .* at least one axis"),
    "root": ("gatherv", lambda g, x: g.gatherv([x, x], root=g.size), ValueError, "root must be a rank"),
    "no counts": ("scatterv", lambda g, x: g.scatterv([x, x], None, root=g.rank), ValueError, "counts must be"),
    "counts": ("scatterv", lambda g, x: g.scatterv([x, x], spread(g, 3), root=g.rank), ValueError, "add up to x's 4"),
    "return_counts": ("scatterv", lambda g, x: g.start("scatterv", x, return_counts=True).wait(), ValueError, "is for"),
    "a huge int": ("gatherv", lambda g, x: g.allreduce(1 << 63), ValueError, "must fit 64 bits"),
    "a number to copy": ("gatherv", lambda g, x: g.bcast(1.5), TypeError, "this float is not an array.*numpy.array"),
    "a planned number": ("gatherv", lambda g, x: g.plan("allreduce", 1.5), TypeError, "this float is not an array"),
}


@pytest.mark.once
@pytest.mark.parametrize("case", BAD)
def test_bad_input_raises_on_every_rank(group, kit, case):
    (name, bad, error, message), x, last = BAD[case], kit.put(np.arange(4)), group.size - 1
    options = reference.options(name, root=last) | ({"counts": None} if name == "scatterv" else {})
    with pytest.raises(error if group.rank == last else mgs.PeerFailedError, match=message):
        bad(group, x) if group.rank == last else getattr(group, name)([x, x], **options)
    assert kit.get(x).tolist() == [0, 1, 2, 3]
    assert group.allreduce(1) == group.size


@pytest.mark.once
def test_bad_lists_and_numbers_differ_between_ranks(group):
    if group.size > 1:
        with pytest.raises(mgs.MismatchError, match=r"a row's shape of x\[1\] is"):
            group.allgatherv([np.ones(2), np.ones((2, group.rank + 1))])
        with pytest.raises(mgs.MismatchError, match="dtype is int64 on rank 0, float64"):
            group.allreduce(0.5 if group.rank else 0)


def test_python_numbers_give_python_numbers(group):
    rank, size = group.rank, group.size
    cases = [
        (group.allreduce(1.5e-3 * (rank + 1), op="min"), 1.5e-3),
        (group.allreduce((1 << 60) + rank, op=MPI.MAX), (1 << 60) + size - 1),
        (group.allreduce(1j), size * 1j),
        (group.allreduce(True), size),
        (group.allreduce(rank == 0, op="lor"), True),
        (group.allreduce(rank, op="avg"), (size - 1) / 2),
        (group.reduce(2, root=size - 1), 2 * size if rank == size - 1 else None),
        (group.scan(2), 2 * rank + 2),
        (group.exscan(rank + 1), sum(range(rank + 1)) if rank else None),
        (group.start("exscan", 0.5).wait(), 0.5 * rank if rank else None),
    ]
    for found, expected in cases:
        assert (type(found), found) == (type(expected), expected)


@pytest.mark.parametrize(("dtype", "op"), [("f2", "avg"), ("f4", "avg"), ("i2", "land"), ("f8", "max")])
def test_exscan_of_other_operations(group, kit, dtype, op):
    arrays = reference.inputs(group.size, [1003], dtype, exact=True)
    found = group.start("exscan", kit.put(arrays[group.rank]), op=op).wait()
    if group.rank:
        assert_same_bits(kit.get(found), reference.result("exscan", arrays, group.rank, op))
    else:
        assert found is None


def test_a_line_of_ranks_ends_in_proc_null(group, kit):
    rank = group.rank
    left, right = rank - 1 if rank else MPI.PROC_NULL, rank + 1 if rank + 1 < group.size else MPI.PROC_NULL
    x, outs = kit.put(np.full(5, rank)), [kit.put(np.full(5, -9)) for _ in range(2)]
    sends, receives = [(x, right), (x, left)], [(outs[0], left), (outs[1], right)]

    def one_by_one():
        for entry in sends:
            group.send(*entry)
        return [group.recv(*entry) for entry in receives]

    def by_requests():
        requests = [group.irecv(*entry) for entry in receives] + [group.isend(*entry) for entry in sends]
        found = [each.wait() for each in requests]
        assert [each.source for each in requests] == [left, right, None, None]
        return found[:2]

    def shifted():
        return [group.sendrecv(x, right, source=left, out=outs[0]), group.sendrecv(x, left, source=right, out=outs[1])]

    with group.plan_exchange(sends, receives) as plan:
        for call in (lambda: group.exchange(sends, receives), plan, one_by_one, by_requests, shifted):
            for found, out, (_, peer) in zip(call(), outs, receives, strict=True):
                assert found is out
                assert kit.get(out).tolist() == [-9 if peer == MPI.PROC_NULL else peer] * 5
                kit.write(out, -9)
    found = group.sendrecv(x, right, source=left)
    assert kit.get(found).tolist() == [left] * 5 if rank else found is None
    assert group.recv(None, MPI.PROC_NULL, like=x) is None
    assert group.isend(None, MPI.PROC_NULL).test()
    assert group.sendrecv(None, MPI.PROC_NULL, source=MPI.PROC_NULL) is None


def test_a_plan_in_which_some_ranks_have_only_proc_null(group, kit):
    x, out = kit.put(np.arange(5)), kit.put(np.zeros(5, int))
    peer = MPI.PROC_NULL if group.rank else 0
    with group.plan_exchange([(x, peer)], [(out, peer), (None, MPI.PROC_NULL)]) as plan:
        assert plan()[0] is out
        assert kit.get(out).sum() == (0 if group.rank else 10)


def test_any_source(group, kit):
    group.send(kit.put(np.full(group.rank + 1, group.rank)), 0, tag=1)
    group.send(kit.put(np.array([group.rank])), 0, tag=2)
    if group.rank == 0:
        like, ranks = kit.put(np.zeros(1, int)), range(group.size)
        found = [kit.get(group.recv(None, MPI.ANY_SOURCE, tag=1, like=like)).tolist() for _ in ranks]
        assert sorted(found) == [[rank] * (rank + 1) for rank in ranks]
        for _ in ranks:
            request = group.irecv(like, MPI.ANY_SOURCE, tag=2)
            assert kit.get(request.wait()) == request.source


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (7,), (5, 2, 3), (700_001, 1)], ids=str)
def test_a_message_of_unknown_length_has_the_shape_that_was_sent(group, kit, host_kit, shape):
    arrays, size = reference.inputs(group.size, shape, "f4"), group.size
    for sender, receiver, rows in ((kit, kit, 0), (host_kit, kit, 2), (kit, host_kit, 2)):
        request = group.isend(sender.put(arrays[group.rank]), (group.rank + 1) % size)
        found = group.recv(None, (group.rank - 1) % size, like=receiver.put(np.ones(rows, "f4")))
        request.wait()
        assert type(found) is receiver.array_type
        assert_same_bits(receiver.get(found), arrays[group.rank - 1])


def test_a_message_of_unknown_length_keeps_its_place_and_may_hold_records(group):
    records = np.zeros((2, 3), [("id", "i8"), ("mass", "f4")])
    first = group.irecv(np.zeros(1), group.rank)
    for x in (np.ones(1), records, records[0]):
        group.send(x, group.rank)
    assert [group.recv(None, None, like=records).shape for _ in range(2)] == [(2, 3), (3,)]
    assert first.wait() == 1


@pytest.mark.once
def test_bad_messages(group, kit):
    x, own = kit.put(np.ones(4, "f4")), group.rank
    for call, error, message in (
        (lambda: group.send(x, MPI.ANY_SOURCE), ValueError, "dest must be a rank.*which is MPI.ANY_SOURCE"),
        (lambda: group.exchange([(x, MPI.PROC_NULL), (1.5, own)], []), TypeError, r"sends\[1\]: this float"),
        (lambda: group.plan_exchange([], [(x, MPI.ANY_SOURCE)]), ValueError, "must name their ranks"),
        (lambda: group.recv(None, own), TypeError, "like=x"),
        (lambda: group.recv(x, own, like=x), ValueError, "not both"),
        (lambda: group.recv(None, own, like=1.5), TypeError, "this float is not an array"),
        (lambda: group.recv(None, group.size, like=x), ValueError, "source must be a rank"),
    ):
        with pytest.raises(error, match=message):
            call()
    group.send(kit.put(np.ones((2, 2), "i4")), own)
    with pytest.raises(mgs.MismatchError, match=r"sent 4 elements of int32, but .* float32"):
        group.recv(None, own, like=x)
    assert group.allreduce(1) == group.size
