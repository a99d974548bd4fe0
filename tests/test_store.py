"""The Bootstrap over a key-value store, with threads for ranks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import mpigpushare as mgs
from mpigpushare.node.store import StoreBootstrap


class Store(dict):
    set, delete_key = dict.__setitem__, dict.pop

    def check(self, keys):
        return all(key in self for key in keys)

    def multi_get(self, keys):
        return [self[key] for key in keys]


def on_ranks(size, store, program):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: program(StoreBootstrap(store, "job", rank, range(size), 30)), range(size)))


def test_rounds_leave_only_the_last_in_the_store():
    store = Store()
    found = on_ranks(3, store, lambda own: [own.gather("x" * length * own.rank, "meet") for length in (1, 5000)])
    assert found == [[["", "x", "xx"], ["", "x" * 5000, "x" * 10000]]] * 3
    assert len(store) == 3


def test_parts_are_ordered_by_key_and_keep_their_world_ranks():
    def program(own):
        part = own.node().split([7, None, 7, 0], [1, 0, 0, 0])
        return part and part.gather(part.world_rank, "meet")

    assert on_ranks(4, Store(), program) == [[2, 0], None, [2, 0], [3]]


def test_the_late_ranks_are_named():
    with pytest.raises(mgs.TimeoutError, match="rank 1 is waiting for ranks 0, 2 to meet"):
        StoreBootstrap(Store(), "job", 1, range(3), 0.01).gather(None, "meet")
