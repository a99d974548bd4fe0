"""The quick way to an executor's tasks gives those of the general one, with work that grows with the ranks."""

import itertools
import random
import struct
import sys

import pytest

from mpigpushare.algorithms import schedule
from mpigpushare.algorithms.moves import moves_of
from mpigpushare.algorithms.schedule import Executors, Share
from mpigpushare.algorithms.tasks import TaskWords, unit_moves
from mpigpushare.arrays import dtypes
from mpigpushare.collectives import ragged
from mpigpushare.collectives.table import COLLECTIVES, ROOTED, kind_of


def kind_for(name, size):
    op, root = "sum" if COLLECTIVES[name].pattern.folds else None, size - 1 if name in ROOTED else None
    return kind_of(name, dtypes.of("float32"), op, root, size)


def attachments(rng, size, scatters):
    rows = [tuple(rng.choice([0, 1, rng.randrange(900)]) for _ in range(size)) for _ in range(size)]
    numbers = [
        ragged.attachment(each if scatters else None, size, sum(each) if scatters else each[0], -1, -1) for each in rows
    ]
    return b"".join(struct.pack(f"{len(each)}q", *each) for each in numbers)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_task_words_are_the_moves_of_the_collective(name):
    rng, compared = random.Random(name), 0
    for executor_of in [(0,), (0, 1), (0, 0, 0), (0, 1, 2), (0, 0, 2, 2, 2), (0, 1, 2, 3, 4)]:
        size, executors = len(executor_of), Executors(executor_of, sorted(set(executor_of)))
        kind, homes = kind_for(name, size), range(size)
        ends = [(rng.getrandbits(40), rng.random() < 0.7) for _ in range(2 * size)]
        for index, rank in enumerate(executors.ranks):
            tasks = None
            for nbytes in (4, 508, 512, 4 * rng.randrange(1, 1 << 20)):
                counts, scatters = None, kind.pattern.scatters
                if kind.pattern.ragged:
                    counts = ragged.settle(attachments(rng, size, scatters), rank, size, scatters).counts
                elif scatters:
                    nbytes *= size
                moves = unit_moves(kind, size, executors, rank)
                tasks = tasks or TaskWords(kind, moves, ends, counts, (index, len(executors.ranks)))
                offsets = [rng.getrandbits(20) for _ in ends]
                words, total = tasks.words([*offsets, 0], nbytes, counts)
                width = 1 + tasks.sources + tasks.targets
                found = [words[at : at + width] for at in range(0, len(words), width) if words[at]]

                at = [base + offset * is_used for (base, is_used), offset in zip(ends, offsets, strict=True)]
                share = Share(moves_of(kind, size, nbytes, counts, homes), 0, ((), ()), (at[:size], at[size:]))
                expected = [[length, *x, *out] for length, x, out in schedule.direct_tasks([share], executors, rank)]
                assert sorted(found) == sorted(expected)
                assert total >= sum(task[0] for task in expected)
                compared += len(expected)
    assert compared


def test_the_work_of_a_rank_in_an_alltoallv_grows_with_the_ranks_and_not_their_square():
    def lines(size, is_staged):
        """Count the lines of Python that a rank runs, from the ranks' counts to its tasks."""
        kind, posted = kind_for("alltoallv", size), attachments(random.Random(size), size, True)
        ends, counter = [(0, True)] * 2 * size, itertools.count()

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
                moves = unit_moves(kind, size, schedule.everyone(size), 1)
                TaskWords(kind, moves, ends, counts).words([0] * (2 * size + 1), 4, counts)
        finally:
            sys.settrace(earlier)
        return next(counter)

    for is_staged in (False, True):
        assert lines(16, is_staged) < lines(128, is_staged) <= 9 * lines(16, is_staged)
