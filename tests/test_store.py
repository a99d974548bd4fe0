"""The Bootstrap over a key-value store, with threads for ranks."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import mpigpushare as mgs
from mpigpushare.node.store import OpenStoreBootstrap, StoreBootstrap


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


def test_nothing_from_an_open_store_is_unpickled():
    """Someone who reaches the store's port answers in rank 1's name."""

    class Payload:
        def __reduce__(self):
            return pytest.fail, ("it was unpickled",)

    store, forged = Store(), pickle.dumps(Payload())
    store["job/1/1"] = (len(forged).to_bytes(8, sys.byteorder) + forged).ljust(1024)
    with pytest.raises(ValueError):
        OpenStoreBootstrap(store, "job", 0, range(2), 30).private("meet")


def test_ranks_leave_an_open_store_for_one_of_their_own():
    store = Store()

    def program(rank):
        private = OpenStoreBootstrap(store, "job", rank, range(3), 30).private("meet")
        return [private.gather({b"x" * length * rank}, "meet") for length in (1, 5000)]

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(program, range(3)))
    assert found == [[[{b"x" * length * rank} for rank in range(3)] for length in (1, 5000)]] * 3
    assert not any(b"xx" in value for value in store.values())
