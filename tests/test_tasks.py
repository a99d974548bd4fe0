"""The tasks of all ranks together make each result, with work that grows with the ranks."""

import itertools
import random
import sys

import pytest

from mpigpushare.algorithms import schedule, tasks
from mpigpushare.algorithms.moves import Pattern, is_handled, moves_of
from mpigpushare.algorithms.schedule import Executors
from mpigpushare.arrays import dtypes
from mpigpushare.collectives import ragged
from mpigpushare.collectives.kinds import COLLECTIVES, ROOTED, Collective, kind_of


def kind_for(name, size):
    op, root = "sum" if COLLECTIVES[name].pattern.reduces else None, size - 1 if name in ROOTED else None
    return kind_of(name, dtypes.of("float32"), op, root, size)


def attachments(rng, size, scatters):
    rows = [tuple(rng.choice([0, 1, rng.randrange(900)]) for _ in range(size)) for _ in range(size)]
    given = [(each, sum(each)) if scatters else (None, each[0]) for each in rows]
    return [word for counts, length in given for word in ragged.attachment(counts, size, length, ragged.ANY_ROWS)]


def pulled_by(rank, kind, xs, out, nbytes, counts):
    if (kind.pattern.to_root and rank != kind.root) or (kind.pattern.exclusive and not rank):
        return []
    puller = tasks.Puller(kind, rank, len(xs))
    words, width, sources, _ = puller.rows([xs[each] for each in puller.sources], out, nbytes, counts)
    rows = [words[at : at + width] for at in range(0, len(words), width)]
    return [(row[0], row[1 : 1 + sources], row[1 + sources :]) for row in rows]


def written(all_tasks, is_prefix):
    """Return, for each word that is written, the addresses from which it is made."""
    found = {}
    for length, sources, targets in all_tasks:
        for number, target in enumerate(targets):
            for at in range(0, length, 4):
                assert target + at not in found
                found[target + at] = [source + at for source in sources[: number + 1 if is_prefix else None]]
    return found


@pytest.mark.parametrize("name", COLLECTIVES)
def test_pulling_and_slicing_make_the_same_results(name):
    rng = random.Random(name)
    for executor_of, nbytes in itertools.product(
        [(0,), (0, 1), (0, 0, 0), (0, 0, 2, 2, 2), (0, 1, 2, 3)], (4, 508, 2052)
    ):
        size, executors = len(executor_of), Executors(executor_of, sorted(set(executor_of)))
        kind, counts = kind_for(name, size), None
        xs, outs = ([(side * size + rank) << 32 for rank in range(size)] for side in (0, 1))
        if kind.pattern.ragged:
            counts, nbytes = (
                ragged.settle(attachments(rng, size, kind.pattern.scatters), 0, size, kind.pattern.scatters).counts,
                4,
            )
        elif kind.pattern.scatters:
            nbytes *= size
        pulled = [task for rank in range(size) for task in pulled_by(rank, kind, xs, outs[rank], nbytes, counts)]
        sliced = [
            task
            for rank in executors.ranks
            for task in tasks.executor_tasks(kind, rank, xs, outs, nbytes, counts, executors)
        ]
        assert written(pulled, False) == written(sliced, kind.pattern.prefix)
        assert pulled or kind.pattern.ragged or (kind.pattern.exclusive and size == 1)


def test_the_work_of_a_rank_in_an_alltoallv_grows_with_the_ranks_and_not_their_square():
    def lines(size, is_staged):
        """Count the lines of Python that a rank runs, from the ranks' counts to its tasks."""
        kind, posted = kind_for("alltoallv", size), attachments(random.Random(size), size, True)
        counter = itertools.count()

        def trace(frame, event, argument):
            next(counter)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            counts = ragged.settle(posted, 1, size, True).counts
            if is_staged:
                moves_of(kind, size, 4, counts, (1,), 1)
            else:
                tasks.executor_tasks(kind, 1, [0] * size, [0] * size, 4, counts, schedule.everyone(size))
        finally:
            sys.settrace(earlier)
        return next(counter)

    for is_staged in (False, True):
        assert lines(16, is_staged) < lines(128, is_staged) <= 9 * lines(16, is_staged)


def test_the_table_has_every_pattern_that_is_handled():
    patterns = [Pattern(*flags) for flags in itertools.product((False, True), repeat=len(Pattern._fields))]
    assert set(filter(is_handled, patterns)) == {each.pattern for each in COLLECTIVES.values()}


def test_a_row_whose_pattern_is_not_handled_is_refused(monkeypatch):
    monkeypatch.setitem(COLLECTIVES, "suffix", Collective(Pattern(reduces=True, exclusive=True)))
    with pytest.raises(NotImplementedError, match="no moves for the pattern of suffix"):
        kind_of("suffix", dtypes.BY_NAME["float32"], "sum", None, 2)
